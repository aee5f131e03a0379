"""This library as a service uses it: many waiters, many async reconciles, and pages."""

from __future__ import annotations

import asyncio
import random
import threading

from benchmarks.contenders.ours import Ours
from benchmarks.contenders.protocol import serve, timed
from informer import Controller, InformerFactory, Object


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
                *(self.informer.wait_until_async(f"other/{n}", never, None) for n in range(count))
            )

        threading.Thread(target=asyncio.run, args=(wait(),), daemon=True).start()
        all_wait.wait()

    def threads_for_reconciles(self, count: int) -> int:
        """Of the whole process, while so many reconciles are running."""

        async def main() -> int:
            all_in = asyncio.Barrier(count + 1)

            class Waiting(Controller):
                async def reconcile(self, key: str, obj: Object | None) -> None:
                    if key.startswith("other/"):
                        await all_in.wait()

            async with Waiting(self.informer, workers=count) as controller:
                for number in range(count):
                    controller.enqueue(f"other/{number}")
                await all_in.wait()
                return threading.active_count()

        return asyncio.run(main())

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
