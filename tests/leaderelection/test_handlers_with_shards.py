"""Handlers, streams and sets with `leader=shards`."""

import asyncio
import threading

import pytest

from informer import AsyncEventHandler, EventHandler, InformerFactory, SyncError
from tests.leaderelection.conftest import name_in, wait_for_shares
from tests.support.controllers import problems
from tests.support.objects import config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


class Diary(EventHandler):
    def __init__(self):
        self.calls = []

    def on_delta(self, delta):
        self.calls.append((delta.type.value, delta.object.name))

    def on_shard_gained(self, shard):
        self.calls.append(("gained", shard))

    def on_shard_lost(self, shard):
        self.calls.append(("lost", shard))

    def on_synced(self):
        self.calls.append("synced")


def one_in_each(client, shards, count=4):
    return [client.create(config_map(name_in(shards, {shard}))) for shard in range(count)]


def test_each_gain_is_a_replay_and_a_loss_is_no_delete(client, maps, new_shards):
    a, b, diary = new_shards(), new_shards(), Diary()
    objects = one_in_each(client, a)
    subscription = maps.add_handler(diary, leader=a)
    with pytest.raises(SyncError, match="holds no shard"):
        subscription.wait_for_sync(0)
    a.start()
    subscription.wait_for_sync()
    replays = [[("gained", shard), ("ADDED", obj.name), "synced"] for shard, obj in enumerate(objects)]
    assert diary.calls == [call for replay in replays for call in replay]

    diary.calls.clear()
    b.start()
    wait_for_shares([a, b], 2, 2)
    for obj in objects:
        client.patch(obj, {"data": {"n": "2"}})
    expected = {("lost", shard) for shard in b.held} | {("MODIFIED", objects[shard].name) for shard in a.held}
    eventually(lambda: set(diary.calls) == expected)

    diary.calls.clear()
    first, second = sorted(b.held)
    client.delete(objects[first])
    maps.wait_for_delete(objects[first])
    b.stop()
    eventually(lambda: diary.calls.count("synced") == 2)
    replays = [[("gained", first), ("DELETED", objects[first].name), "synced"], replays[second]]
    assert sorted([diary.calls[:3], diary.calls[3:]]) == replays


def test_shards_gained_together_share_one_catch_up_which_comes_before_the_replay(fake_cluster, new_shards):
    # Claims that cannot be begun within one retry_period are left for a second gain.
    shards, diaries = new_shards(count=16, retry_period=8), [Diary(), Diary()]
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        maps = factory.informer("configmaps", namespace="default")
        subscriptions = [maps.add_handler(diary, leader=shards) for diary in diaries]
        maps.wait_for_sync()
        proxy.hold_watches()
        fake_cluster.client.create(config_map("late"))
        before = len(proxy.requests)
        shards.start()
        eventually(lambda: any(not each.is_watch for each in proxy.requests[before:]))
        assert (len(shards.held), diaries[0].calls) == (16, [])

        proxy.heal()

        for each in subscriptions:
            each.wait_for_sync()
        at = diaries[0].calls.index(("ADDED", "late"))
        assert diaries[0].calls[at - 1] == ("gained", shards.shard_of("default/late"))
        assert sum(not each.is_watch for each in proxy.requests[before:]) == 1


def test_a_long_replay_does_not_hold_up_the_shards_that_are_running(client, maps, new_shards):
    shards, seen = new_shards(count=2), []
    early = client.create(config_map(name_in(shards, {0})))
    for number in range(20):
        client.create(config_map(name_in(shards, {1}, f"many{number}")))

    def handle(delta):
        seen.append(delta.type.value)
        if len(seen) == 2:
            maps.wait_for_write(client.patch(early, {"data": {"n": "2"}}))

    subscription = maps.add_handler(handle, leader=shards)
    shards.start()
    subscription.wait_for_sync()

    assert "MODIFIED" in seen[:5]


def test_a_running_call_keeps_its_own_shard_and_its_loss_is_told_after_it(client, maps, new_shards):
    a, b, entered, go_on = new_shards(), new_shards(), threading.Event(), threading.Event()

    class Slow(Diary):
        def on_delta(self, delta):
            entered.set()
            go_on.wait(20)
            super().on_delta(delta)

    subscription = maps.add_handler(diary := Slow(), leader=a)
    a.start()
    subscription.wait_for_sync()
    obj = client.create(config_map(name_in(a, {2})))
    assert entered.wait(20)
    b.start()
    stopping = threading.Thread(target=a.stop)
    stopping.start()

    eventually(lambda: b.held == {0, 1, 3})
    assert a.held == {2}
    go_on.set()
    stopping.join()
    wait_for_shares([b], 4)
    eventually(lambda: ("lost", 2) in diary.calls)
    assert diary.calls.index(("ADDED", obj.name)) < diary.calls.index(("lost", 2))


def test_where_resync_and_replay_work_shard_by_shard(client, maps, new_shards):
    a, b = new_shards(), new_shards()
    objects = one_in_each(client, a)
    a.start(), b.start()
    wait_for_shares([a, b], 2, 2)
    first, second = (objects[shard] for shard in sorted(a.held))

    with maps.deltas(leader=a, where=lambda obj: obj.name != first.name, resync=0.01) as stream:
        deltas = [stream.get() for _ in range(4)]
    assert [(each.cause, each.object.name) for each in deltas] == [
        (cause, second.name) for cause in ["replay", "resync", "resync", "resync"]
    ]

    maps.add_handler(diary := Diary(), leader=a, replay=False).wait_for_sync()
    client.delete(first)
    eventually(lambda: len(diary.calls) == 3)
    assert diary.calls == [*(("gained", shard) for shard in sorted(a.held)), ("DELETED", first.name)]


def test_a_stream_that_falls_behind_is_merged_and_says_so(client, maps, new_shards, caplog):
    with new_shards() as shards, maps.deltas(leader=shards, max_backlog=2) as stream:
        obj = client.create(config_map("busy"))
        assert stream.get().object.name == "busy"
        for number in range(10):
            maps.wait_for_write(client.patch(obj, {"data": {"step": str(number)}}))

        assert (stream.get().object.at("data.step"), stream.merged, stream.backlog) == ("9", 9, 0)
        assert eventually(lambda: sum("fallen behind" in each for each in problems(caplog))) == 1


def test_a_set_and_an_async_handler_work(client, factory, new_shards):
    shards, calls = new_shards(count=1), []
    client.create(config_map("same"))
    client.create(config_map("same") | {"kind": "Secret", "data": {}})

    class Async(AsyncEventHandler):
        async def on_add(self, obj):
            calls.append(obj.kind)

        async def on_shard_lost(self, shard):
            calls.append(shard)
            lost.set()

    async def main():
        both = factory.informer_set(["configmaps", "secrets"], namespace="default")
        async with both.add_handler(Async(), leader=shards) as subscription:
            async with shards:
                await subscription.wait_for_sync_async()
            await asyncio.wait_for(lost.wait(), 20)

    lost = asyncio.Event()
    asyncio.run(main())

    assert (sorted(calls[:2]), calls[2:]) == (["ConfigMap", "Secret"], [0])


def test_a_handler_that_overrides_on_replay_is_refused(maps, new_shards):
    class Forgetful(EventHandler):
        def on_replay(self): ...

    with pytest.raises(TypeError, match="on_shard_gained"):
        maps.add_handler(Forgetful(), leader=new_shards())


def test_shards_that_nobody_starts_are_warned_of(clock, maps, new_shards, caplog):
    maps.add_handler(Diary(), leader=new_shards())
    maps.wait_for_sync()

    clock.advance(6)

    eventually(lambda: any("have not been started" in each for each in problems(caplog)))
