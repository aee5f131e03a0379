"""This library as a service uses it: many waiters, many async reconciles, and pages."""

from __future__ import annotations

import asyncio
import logging
import random
import threading
from functools import partial
from typing import cast

from benchmarks.contenders.ours import Ours
from benchmarks.contenders.protocol import serve, timed
from benchmarks.data import NAMESPACES
from informer import Controller, Delta, InformerFactory, Object


class Service(Ours):
    def sync_by_label(self, count: int, selector: str) -> None:
        self.factory = InformerFactory(self.client)
        self.informer = self.factory.informer(self.kind, namespace_selector=selector)
        self.informer.add_handler(self.tally(count))
        self.wait()

    def wait_for_other_keys(self, count: int) -> None:
        """Returns once they all wait, on an event loop of their own."""
        all_wait, asked = threading.Event(), []

        def never(obj: Object | None) -> None:
            asked.append(obj)
            if len(asked) == count:
                all_wait.set()

        async def wait() -> None:
            await asyncio.gather(
                *(
                    self.informer.wait_until_async(f"{NAMESPACES[0]}/absent-{n}", never, None)
                    for n in range(count)
                )
            )

        threading.Thread(target=asyncio.run, args=(wait(),), daemon=True).start()
        all_wait.wait()

    def threads_for_reconciles(self, count: int) -> int:
        """Of the whole process, while so many reconciles are running."""

        async def main() -> int:
            all_in = asyncio.Barrier(count + 1)

            class Waiting(Controller):
                async def reconcile(self, key: str, obj: Object | None) -> None:
                    if obj is None:
                        await all_in.wait()

            async with Waiting(self.informer, workers=count) as controller:
                for number in range(count):
                    controller.enqueue(f"{NAMESPACES[0]}/absent-{number}")
                await all_in.wait()
                return threading.active_count()

        return asyncio.run(main())

    def longest_holds(self, writes: int) -> dict[str, float]:
        """For each piece of work, the seconds of the loop's longest callback, as debug mode reports them."""
        client, holds = self.client, [0.0]
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": "held-"}}

        def note(record: logging.LogRecord) -> bool:
            if str(record.msg).startswith("Executing") and isinstance(record.args, tuple):
                holds.append(cast(float, record.args[-1]))
            return False

        async def cache() -> None:
            async def ignore(delta: Delta) -> None:
                pass

            async with InformerFactory(client) as factory:
                pods = await factory.informer_async(self.kind)
                await pods.add_handler(ignore).wait_for_sync_async()
                await pods.deltas().snapshot_async()

        async def write() -> None:
            async def some() -> None:
                for _ in range(writes // 10):
                    await client.create_async(body, dry_run=True)

            await asyncio.gather(*(some() for _ in range(10)))

        async def main() -> dict[str, float]:
            await client.list_async(self.kind, "kube-public")  # the first import
            asyncio.get_running_loop().slow_callback_duration = 0.001
            found = {}
            for name, work in (
                ("cache", cache),
                ("write", write),
                ("list", partial(client.list_async, self.kind)),
            ):
                await asyncio.sleep(0)
                holds[:] = [0]
                await work()
                await asyncio.sleep(0)
                found[name] = max(holds)
            return found

        logging.getLogger("asyncio").addFilter(note)
        return asyncio.run(main(), debug=True)

    def page(self) -> dict[str, float]:
        """Seconds for a page of 100 from a random place, and for the quickest way to it without `limit`."""
        informer = self.informer
        places = [obj.key for obj in random.Random(0).choices(informer.list(), k=100)]
        return {
            "first": timed(lambda: informer.list(limit=100)),
            "page": timed(lambda: [informer.list(after=key, limit=100) for key in places]) / len(places),
            "sort": timed(lambda: sorted(informer.list(), key=lambda obj: obj.key)[:100]),
        }


if __name__ == "__main__":
    serve(Service())
