"""A handler that is far behind misses updates, and still hears of every object that came and went."""

import asyncio
import contextlib

import pytest

from informer import InformerFactory, Shards
from tests.contract.player import Player, body, event, in_pieces
from tests.support.controllers import problems
from tests.support.objects import Gate, ManualLeadership, Recorder, config_map, new_namespace
from tests.support.waiting import eventually

MIB = 1024 * 1024


class Script:
    """Plays events to an informer, and waits until its cache has had them."""

    def __init__(self, player, informer):
        self.player, self.informer, self.version = player, informer, 1

    def event(self, kind, name, uid=None, data=b"{}"):
        self.version += 1
        return event(kind, body(name, self.version, uid=uid, data=data))

    def come_and_go(self, count, *, name=None, size=0):
        data = b'{"n":"%b"}' % (b"x" * size)

        def events():
            for _ in range(count):
                uid = f"uid-{self.version}"
                yield self.event("ADDED", name or uid, uid, data)
                yield self.event("DELETED", name or uid, uid, data)

        self.play(events(), 2 * count, 1 if size else 200)

    def play(self, events, count, at_once=200):
        goal = str(self.version + count)
        self.player.play(in_pieces(events, at_once))
        eventually(lambda: self.informer.status.resource_version == goal, timeout=120)


@pytest.fixture
def script(tmp_path):
    player = Player(tmp_path)
    with player.informer() as informer:
        yield Script(player, informer)


def read_all(stream):
    recorder = Recorder()
    while stream.backlog:
        recorder.on_delta(stream.get())
    assert recorder.faults == []
    return recorder.deltas


@pytest.mark.parametrize("name", [None, "reused"])
@pytest.mark.parametrize("where", [None, lambda obj: True])
def test_a_blocked_handler_hears_of_every_object_that_came_and_went(script, caplog, name, where):
    recorder, gate = Recorder(), Gate()
    recorder.on_synced = gate
    subscription = script.informer.add_handler(recorder, where=where)
    gate.wait_until_reached()
    script.come_and_go(5600, name=name)
    gate.open()

    assert (subscription.merged, problems(caplog)) == (0, [])
    recorder.wait_for(11_200)
    assert [delta.type for delta in recorder.deltas] == ["ADDED", "DELETED"] * 5600
    assert len({delta.object.uid for delta in recorder.deltas}) == 5600


def test_a_blocked_async_handler_hears_of_them_too(cluster):
    client, namespace, seen = cluster.client, new_namespace(cluster.client), []

    async def main():
        free = asyncio.Event()

        async def handle(delta):
            await free.wait()
            seen.append((delta.type, delta.object.uid))

        async with InformerFactory(client) as factory:
            informer = await factory.informer_async("configmaps", namespace=namespace)
            await informer.add_handler(handle, max_backlog=0).wait_for_sync_async()
            objects = []
            for _ in range(3):
                objects.append(await client.create_async(config_map("a", namespace)))
                await client.delete_async(objects[-1])
            await informer.wait_for_delete_async(objects[-1])
            free.set()
            await asyncio.to_thread(eventually, lambda: len(seen) == 6)
        return objects

    objects = asyncio.run(main())

    assert seen == [(kind, obj.uid) for obj in objects for kind in ("ADDED", "DELETED")]


def test_only_past_100_000_such_objects_are_an_add_and_its_delete_dropped(script, caplog):
    def about_merging():  # on a slow machine, the informer also says that so many events keep it busy
        return [each for each in problems(caplog) if "a handler or stream" in each]

    with script.informer.deltas() as stream:
        script.come_and_go(100_000)
        assert (stream.backlog, stream.merged, about_merging()) == (200_000, 0, [])

        script.come_and_go(3)
        assert (stream.backlog, stream.merged) == (200_000, 6)
        [warning] = eventually(about_merging)
        assert "has fallen behind" in warning

        assert [stream.get().type for _ in range(4)] == ["ADDED", "DELETED"] * 2
        script.come_and_go(3)
        assert (stream.backlog, stream.merged) == (200_000, 8)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_subscription_keeps_128_mib_of_them_over_all_its_shards(script, fake_cluster, sharded):
    with contextlib.ExitStack() as stack:
        shards = stack.enter_context(Shards("app", count=4, client=fake_cluster.client)) if sharded else None
        eventually(lambda: not sharded or len(shards.held) == 4)
        stream = stack.enter_context(script.informer.deltas(leader=shards, max_backlog=0, catch_up=False))
        script.come_and_go(130, size=MIB)

        assert (stream.backlog, stream.merged) == (2 * 127, 2 * 3)
        assert len(read_all(stream)) == 2 * 127

        script.come_and_go(3, size=MIB)
        assert (stream.backlog, stream.merged) == (2 * 3, 2 * 3)


def test_what_an_ended_term_left_undelivered_takes_no_room_in_the_next(script):
    leadership, recorder, gate = ManualLeadership(), Recorder(), Gate()
    recorder.on_synced = gate
    leadership.win()
    options = {"max_backlog": 0, "catch_up": False, "replay_deletes_within": None}
    subscription = script.informer.add_handler(recorder, leader=leadership, **options)
    gate.wait_until_reached()
    script.come_and_go(100, size=MIB)
    leadership.win()
    script.come_and_go(100, size=MIB)
    counts = subscription.backlog, subscription.merged
    gate.open()

    assert counts == (200, 0)


@pytest.mark.parametrize(
    ("states", "is_deleted", "expected"),
    [
        ("no yes no", True, [("ADDED", 1), ("DELETED", 2)]),
        ("no yes yes", True, [("ADDED", 2), ("DELETED", 2)]),
        ("yes no", False, [("ADDED", 0), ("DELETED", 1)]),
        ("yes yes no no yes yes", False, [("ADDED", 1), ("DELETED", 3), ("ADDED", 5)]),
        ("yes yes yes", False, [("ADDED", 2)]),
        ("no no no", True, []),
    ],
)
def test_merging_hides_no_object_that_matched_where_for_a_while(cluster, states, is_deleted, expected):
    client, namespace = cluster.client, new_namespace(cluster.client)
    first, *later = [{"match": match, "step": str(step)} for step, match in enumerate(states.split())]
    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        informer.wait_for_sync()
        stream = informer.deltas(where=lambda obj: obj.at("data.match") != "no", max_backlog=0)
        obj = client.create(config_map("a", namespace, data=first))
        for data in later:
            client.patch(obj, {"data": data})
        if is_deleted:
            client.delete(obj)
        informer.wait_for_write(client.create(config_map("last", namespace)))
        assert stream.backlog == 2 + is_deleted

        seen = []
        while (delta := stream.get()).object.name != "last":
            seen.append((delta.type, int(delta.object["data"]["step"])))

    assert seen == expected


def test_an_object_that_comes_to_match_where_just_before_its_delete_is_not_hidden(client, config_maps):
    config_maps.wait_for_write(obj := client.create(config_map("a")))
    with config_maps.deltas(where=lambda obj: obj["data"]["n"] == "1", max_backlog=0) as stream:
        client.delete(client.patch(obj, {"data": {"n": "1"}}))
        config_maps.wait_for_delete(obj)

        assert [stream.get(5).type, stream.get(5).type] == ["ADDED", "DELETED"]


def test_the_states_that_are_kept_for_where_are_bounded_too(script):
    asked = []
    with script.informer.deltas(
        where=lambda obj: not asked.append(obj.resource_version), max_backlog=0
    ) as stream:
        data = b'{"n":"%b"}' % (b"x" * MIB)
        script.play((script.event("MODIFIED", "a", data=data) for _ in range(150)), 150, 1)

        assert (stream.backlog, stream.merged) == (1, 149)
        assert stream.get().object.resource_version == "151"
        assert len(set(asked)) <= 128
