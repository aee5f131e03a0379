import asyncio
import threading

import pytest

from informer import AsyncEventHandler, InformerFactory, SyncError
from tests.support.objects import config_map
from tests.support.waiting import eventually


def test_an_async_handler_runs_on_its_loop_one_call_at_a_time(client):
    calls = []

    class Handler(AsyncEventHandler):
        async def on_add(self, obj):
            calls.append(("begin", obj.name, threading.current_thread()))
            await asyncio.sleep(0.001)
            calls.append(("end", obj.name, threading.current_thread()))

        async def on_delete(self, obj):
            deleted.set()

    async def main():
        async with client, InformerFactory(client) as factory:
            subscription = factory.informer("configmaps").add_handler(Handler())
            with pytest.raises(SyncError, match="wait_for_sync_async"):
                subscription.wait_for_sync()
            await subscription.wait_for_sync_async()
            await asyncio.to_thread(client.delete, a)
            await asyncio.wait_for(deleted.wait(), 20)
        return [thread for thread in threading.enumerate() if thread.name.startswith("informer")]

    a, _, deleted = client.create(config_map("a")), client.create(config_map("b")), asyncio.Event()

    assert asyncio.run(main()) == []
    assert calls == [(step, name, threading.current_thread()) for name in "ab" for step in ("begin", "end")]


def test_each_wait_has_an_awaitable_twin(client, factory):
    async def main():
        informer = factory.informer("configmaps", namespace="default")
        await factory.wait_for_sync_async()
        await informer.wait_for_sync_async()
        with pytest.raises(SyncError):
            await informer.wait_until_async("a", bool, timeout=0.01)
        appeared = asyncio.create_task(informer.wait_until_async("a", bool))
        await informer.wait_for_write_async(obj := await asyncio.to_thread(client.create, config_map("a")))
        assert await appeared == informer.get("a") == obj
        await asyncio.to_thread(client.delete, obj)
        await informer.wait_for_delete_async(obj)
        return informer.list()

    assert asyncio.run(main()) == []


def test_async_for_loses_nothing_when_a_read_is_cancelled(client, config_maps):
    async def main():
        async with config_maps.deltas() as stream:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.01)
            for name in "ab":
                await asyncio.to_thread(client.create, config_map(name))
            names = [(await stream.get_async()).object.name]
            async for delta in stream:
                names.append(delta.object.name)
                stream.close()
        return names

    assert asyncio.run(main()) == ["a", "b"]


def test_a_long_replay_lets_other_tasks_run(client, config_maps):
    for number in range(50):
        config_maps.wait_for_write(client.create(config_map(f"c{number}")))
    seen = []

    async def never_awaits(delta):
        seen.append(delta)
        threading.Event().wait(0.001)

    async def main():
        async with config_maps.add_handler(never_awaits):
            while not seen:
                await asyncio.sleep(0)
            return len(seen)

    assert asyncio.run(main()) < 50


def test_an_async_handler_goes_on_after_errors_and_gets_resyncs(client, config_maps, caplog):
    config_maps.wait_for_write(client.create(config_map("a")))
    errors, causes = [RuntimeError, asyncio.CancelledError], []

    async def main():
        done = asyncio.Event()

        async def handler(delta):
            causes.append(delta.cause)
            if errors:
                raise errors.pop()
            done.set()

        async with config_maps.add_handler(handler, resync=0.01):
            await asyncio.wait_for(done.wait(), 20)

    asyncio.run(main())

    assert causes[:3] == ["replay", "resync", "resync"]
    assert caplog.text.count("handler failed") == 2


def test_a_closed_loop_ends_its_subscription_quietly(client, config_maps, caplog):
    async def handler(delta): ...

    async def add():
        subscription = config_maps.add_handler(handler)
        await subscription.wait_for_sync_async()
        return subscription

    subscription = asyncio.run(add())
    config_maps.wait_for_write(client.create(config_map("a")))

    eventually(lambda: not config_maps._cache.subscribers())
    assert subscription.backlog == 0 and caplog.text == ""
