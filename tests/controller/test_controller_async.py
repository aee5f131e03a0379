import asyncio
import gc
import sys
import threading
import warnings
from itertools import groupby

import pytest

from informer import InformerFactory, NotLeader, Requeue, SyncError
from informer._controller.controller import engine_of
from tests.support.controllers import FINALIZER, FinalizesIfAsked, problems
from tests.support.objects import ManualLeadership, config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


class Async(FinalizesIfAsked):
    def __init__(self, informer, reconcile, finalize=None, **options):
        self._reconcile, self._finalize = reconcile, finalize
        super().__init__(informer, **options)

    async def reconcile(self, key, obj):
        return await self._reconcile(self, obj)

    async def finalize(self, obj):
        return await self._finalize(self, obj)


@pytest.fixture
def client(fake_cluster):
    fake_cluster.client.create(config_map("a"))
    return fake_cluster.client


def run_until_idle(controller):
    async def main():
        async with controller:
            await controller.wait_idle_async()

    asyncio.run(main())


def test_the_finalizers_steps_take_no_thread(client, maps, monkeypatch):
    async def delete(self, obj):
        if obj is not None:
            await self.client.delete_async(obj)

    async def nothing(self, obj):
        pass

    started, start = [], threading.Thread.start
    monkeypatch.setattr(
        threading.Thread, "start", lambda thread: started.append(thread.name) or start(thread)
    )
    run_until_idle(Async(maps, delete, nothing, finalizer=FINALIZER))

    assert client.list("configmaps") == []
    assert sum(name.startswith("informer worker") for name in started) == 1  # It only starts the tasks.


def test_reconcile_and_finalize_run_on_the_loop_that_entered(client, maps):
    calls = []

    async def reconcile(self, obj):
        calls.append((obj and list(obj.finalizers), asyncio.get_running_loop()))

    async def finalize(self, obj):
        calls.append(("finalize", asyncio.get_running_loop()))
        return Requeue() if calls[-2][0] != "finalize" else None

    async def main():
        async with Async(maps, reconcile, finalize, finalizer=FINALIZER) as controller:
            await controller.wait_idle_async()
            client.delete(config_map("a"))
            await controller.wait_idle_async()
        return asyncio.get_running_loop()

    loop = asyncio.run(main())

    # The change that a write of ours makes may cause one more reconcile.
    assert [step for step, _ in groupby(calls)] == [([FINALIZER], loop), ("finalize", loop), (None, loop)]
    assert calls.count(("finalize", loop)) == 2
    assert client.list("cm") == []


def test_as_many_coroutines_run_at_once_as_there_are_workers(client, maps):
    all_three, arrivals = asyncio.Barrier(3), []

    async def meet(self, obj):
        arrivals.append(await all_three.wait())

    client.create(config_map("b"))
    client.create(config_map("c"))
    run_until_idle(Async(maps, meet, workers=3))

    assert sorted(arrivals) == [0, 1, 2]


async def time_out():
    await asyncio.wait_for(asyncio.Event().wait(), 0)


async def exit_the_process():
    sys.exit(1)


async def be_cancelled():
    raise asyncio.CancelledError


@pytest.mark.parametrize("failure", [time_out, exit_the_process, be_cancelled])
def test_a_failure_is_logged_with_its_key_and_retried(maps, caplog, failure):
    calls = []

    async def reconcile(self, obj):
        calls.append(obj)
        if len(calls) == 1:
            await failure()

    run_until_idle(Async(maps, reconcile))

    assert len(calls) == 2
    assert ["key=default/a" in each for each in problems(caplog)] == [True]


def test_a_write_through_to_thread_is_waited_for(fake_cluster, client):
    seen = []

    async def reconcile(self, obj):
        seen.append(obj.at("data.n"))
        if len(seen) == 1:
            await asyncio.to_thread(self.client.patch, obj, {"data": {"n": "1"}})
            return Requeue()
        return None

    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        proxy.delay_watches(0.2)
        run_until_idle(Async(factory.informer("configmaps"), reconcile))

    assert seen[:2] == ["0", "1"]


def test_a_task_that_outlives_its_reconcile_stays_held_to_that_term(maps):
    leader, go, tasks = ManualLeadership(), asyncio.Event(), []

    async def write_later(client, obj):
        await go.wait()
        client.delete(obj)

    async def reconcile(self, obj):
        if not tasks:
            tasks.append(asyncio.create_task(write_later(self.client, obj)))

    async def main():
        leader.win()
        async with Async(maps, reconcile, leader=leader) as controller:
            await controller.wait_idle_async()
            leader.win()
            go.set()
            await tasks[0]

    with pytest.raises(NotLeader):
        asyncio.run(main())


def test_leaving_async_with_awaits_the_running_reconcile_and_keeps_the_loop_free(maps):
    began, finished = asyncio.Event(), []

    async def reconcile(self, obj):
        began.set()
        while not engine_of(self).stopped:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.15)  # longer than the worker's look at whether the loop still runs
        finished.append(obj.name)

    async def main():
        async with Async(maps, reconcile):
            await began.wait()
        return list(finished)

    assert asyncio.run(main()) == ["a"]


def test_what_would_block_the_loop_or_lacks_one_is_refused(maps):
    async def nothing(self, obj): ...

    async def main():
        async with Async(maps, nothing) as controller:
            controller.wait_idle()

    with pytest.raises(TypeError, match="async with"):
        Async(maps, nothing).start()
    with pytest.raises(SyncError, match="wait_idle_async"):
        asyncio.run(main())


@pytest.mark.parametrize("moment", ["idle", "in a reconcile"])
def test_a_controller_whose_loop_has_closed_ends_without_an_error(client, maps, caplog, moment):
    began = asyncio.Event()

    async def reconcile(self, obj):
        began.set()
        if moment == "in a reconcile":
            await asyncio.Event().wait()

    async def main():
        controller.start()
        await (controller.wait_idle_async() if moment == "idle" else began.wait())

    controller = Async(maps, reconcile)
    asyncio.run(main())
    client.create(config_map("b"))

    eventually(lambda: not engine_of(controller).is_running())
    assert [each for each in caplog.records if each.name == "informer" and each.exc_info] == []


@pytest.mark.parametrize("end", ["close the loop", "stop the controller"])
def test_a_reconcile_that_a_halted_loop_never_began_is_dropped(maps, end):
    calls, loop = [], asyncio.new_event_loop()

    async def reconcile(self, obj):
        calls.append(obj)

    async def start():
        controller.start()

    controller = Async(maps, reconcile, leader=(leader := ManualLeadership()))
    loop.run_until_complete(start())
    leader.win()
    eventually(lambda: loop._ready)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if end == "stop the controller":
            controller.stop(timeout=10)
            assert not engine_of(controller).is_running()
            loop.run_until_complete(asyncio.sleep(0.001))
        loop.close()
        eventually(lambda: not engine_of(controller).is_running())
        gc.collect()

    assert calls == []
    assert [each for each in warned if "never awaited" in str(each.message)] == []
