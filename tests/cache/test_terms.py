"""Handlers with `leader=`."""

import sys

import pytest

from informer import InformerFactory, SyncError
from tests.support.objects import Gate, ManualLeadership, Recorder, config_map
from tests.support.waiting import eventually


@pytest.fixture
def leader():
    return ManualLeadership()


def lists(proxy):
    return [each for each in proxy.requests if each.path.endswith("/configmaps") and not each.is_watch]


def test_a_standby_is_not_called_and_each_term_starts_with_a_replay(client, config_maps, leader):
    subscription = config_maps.add_handler(recorder := Recorder(), leader=leader)
    obj = client.create(config_map("a"))

    for term in (1, 2):
        config_maps.wait_for_write(client.patch(obj, {"data": {"n": str(term)}}))
        assert subscription.backlog == 0
        with pytest.raises(SyncError, match="not the leader"):
            subscription.wait_for_sync(0)
        leader.win()
        subscription.wait_for_sync()
        leader.lose()

    assert recorder.story == [("ADDED", "a", "replay")] * 2
    assert [delta.object["data"]["n"] for delta in recorder.deltas] == ["1", "2"]
    assert recorder.replays == recorder.syncs == 2
    subscription.cancel()
    assert leader.callbacks == []


def test_leadership_is_checked_before_each_call(client, config_maps, leader):
    for name in "ab":
        config_maps.wait_for_write(client.create(config_map(name)))
    gate, seen = Gate(), []
    subscription = config_maps.add_handler(lambda delta: (seen.append(delta), gate()), leader=leader)
    leader.win()
    gate.wait_until_reached()

    leader.term.end()  # as when a deadline passes, before anybody is told
    assert not leader.term.wait_idle(0)
    gate.open()

    eventually(lambda: subscription.backlog == 0 and leader.term.wait_idle(0))
    assert len(seen) == 1


def test_deletes_seen_as_a_standby_come_first_unless_the_name_is_in_use_again(client, config_maps, leader):
    config_maps.add_handler(recorder := Recorder(), leader=leader, where=lambda obj: obj.name != "unwanted")
    for name in ("gone", "reused", "unwanted"):
        client.delete(client.create(config_map(name)))
    config_maps.wait_for_write(client.create(config_map("reused")))

    leader.win()
    eventually(lambda: recorder.syncs == 1)
    leader.win()
    eventually(lambda: recorder.syncs == 2)

    assert recorder.story == [("DELETED", "gone", "replay"), *[("ADDED", "reused", "replay")] * 2]


def test_only_recent_deletes_are_replayed(clock, client, config_maps, leader):
    subscription = config_maps.add_handler(recorder := Recorder(), leader=leader, replay_deletes_within=60)
    for name in ("old", "recent"):
        client.delete(obj := client.create(config_map(name)))
        config_maps.wait_for_delete(obj)
        clock.advance(40)

    leader.win()
    subscription.wait_for_sync()

    assert recorder.story == [("DELETED", "recent", "replay")]


def test_a_delete_that_was_still_queued_when_the_term_ended_is_replayed(client, config_maps, leader):
    leader.win()
    with config_maps.deltas(leader=leader, catch_up=False) as stream:
        client.delete(obj := client.create(config_map("a")))
        config_maps.wait_for_delete(obj)
        leader.lose()
        assert stream.backlog == 0
        leader.win()

        delta = stream.get()

    assert (delta.type, delta.object.name, delta.cause) == ("DELETED", "a", "replay")


@pytest.mark.parametrize("fault", ["silence_watches", "hold_watches"])
def test_a_new_leader_whose_watch_lags_replays_what_the_server_holds(
    real_cluster, proxy, namespace, leader, fault
):
    client = real_cluster.client
    changed, deleted = (client.create(config_map(name, namespace)) for name in ("changed", "deleted"))
    with InformerFactory(proxy.client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        informer.add_handler(recorder := Recorder(), leader=leader)
        informer.add_handler(hasty := Recorder(), leader=leader, catch_up=False)
        informer.wait_for_sync()
        informer.wait_for_write(changed := client.patch(changed, {"data": {"n": "seen"}}))
        getattr(proxy, fault)()
        client.patch(changed, {"data": {"n": "unseen"}})
        client.delete(deleted)
        client.create(config_map("created", namespace))
        proxy.fail_next(503, match=lambda request: not request.is_watch)

        leader.win()

        assert recorder.wait_for(3) == [
            ("DELETED", "deleted", "replay"),
            ("ADDED", "changed", "replay"),
            ("ADDED", "created", "replay"),
        ]
        assert recorder.deltas[1].object["data"] == {"n": "unseen"}
        hasty.wait_for(5)
        assert hasty.deltas[0].object == changed


def test_the_catch_up_is_one_list_of_metadata_and_costs_other_handlers_no_step(
    real_cluster, proxy, namespace, leader
):
    client = real_cluster.client
    with InformerFactory(proxy.client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        informer.add_handler(always := Recorder()).wait_for_sync()
        subscriptions = [informer.add_handler(Recorder(), leader=leader) for _ in range(3)]
        informer.wait_for_write(client.create(config_map("a", namespace)))
        proxy.silence_watches()
        client.delete(client.create(config_map("came-and-went", namespace)))

        leader.win()

        for subscription in subscriptions:
            subscription.wait_for_sync()
        assert always.wait_for(3)[1:] == [
            ("ADDED", "came-and-went", "watch"),
            ("DELETED", "came-and-went", "watch"),
        ]
        assert ["PartialObjectMetadataList" in each.headers["Accept"] for each in lists(proxy)] == [
            False,
            True,
        ]


def test_a_term_that_ends_unread_keeps_none_of_its_objects(client, config_maps):
    leader = ManualLeadership()
    obj = client.create(config_map("a"))
    config_maps.wait_for_write(obj)
    cached = config_maps.get(obj.key)
    with config_maps.deltas(leader=leader, catch_up=False):
        references = sys.getrefcount(cached)
        for _ in range(20):
            leader.win()
            leader.lose()

        assert sys.getrefcount(cached) <= references
