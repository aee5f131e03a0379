"""An async reconcile takes a task, not a thread."""

import asyncio
import threading

from informer import Controller


def test_a_thousand_run_at_once_on_a_few_threads_and_never_more_than_workers(maps):
    running, most, threads, all_in = set(), [], [], asyncio.Event()

    class Many(Controller):
        async def reconcile(self, key, obj):
            running.add(key)
            most.append(len(running))
            if len(running) == 1000 and not threads:
                threads.extend(each.name for each in threading.enumerate() if "fake" not in each.name)
                all_in.set()
            await all_in.wait()
            running.remove(key)

    async def main():
        async with Many(maps, workers=1000) as controller:
            for number in range(1500):
                controller.enqueue(f"default/{number}")
            await controller.wait_idle_async()

    asyncio.run(main())

    assert (len(most), max(most)) == (1500, 1000)
    assert sum(name.startswith("informer") for name in threads) < 10
