"""A set's handler with `leader=`."""

from tests.support.kinds import filled, names, own_label, uninstall
from tests.support.objects import ManualLeadership, Recorder
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def test_each_term_replays_every_kind_after_the_deletes_of_one_that_went(fake_cluster, factory):
    label, leadership, recorder = own_label(), ManualLeadership(), Recorder()
    filled(fake_cluster.client, "stays", labels=label)
    going = filled(fake_cluster.client, "goes", labels=label)
    kinds = factory.informer_set(crd_selector=label)
    subscription = kinds.add_handler(recorder, leader=leadership)
    kinds.wait_for_sync()
    assert recorder.deltas == []

    leadership.win()
    subscription.wait_for_sync()
    assert sorted(recorder.story) == [("ADDED", "goes", "replay"), ("ADDED", "stays", "replay")]
    leadership.lose()
    uninstall(fake_cluster.client, going)
    eventually(lambda: len(kinds.resources) == 1)
    leadership.win()
    subscription.wait_for_sync()

    assert recorder.story[2:] == [("DELETED", "goes", "replay"), ("ADDED", "stays", "replay")]


def test_a_standby_whose_watches_were_silent_replays_the_kinds_and_objects_of_the_server(
    fake_cluster, factory_for
):
    client, label, leadership, recorder = fake_cluster.client, own_label(), ManualLeadership(), Recorder()
    known = filled(client, "seen", labels=label)
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        kinds = factory.informer_set(crd_selector=label)
        replayed = []
        recorder.on_synced = lambda: replayed.extend(recorder.objects.values())
        subscription = kinds.add_handler(recorder, leader=leadership)
        kinds.wait_for_sync()
        eventually(lambda: sum(bool(each.watch) for each in list(proxy._connections)) == 2)
        proxy.silence_watches()
        client.create(known.body("unseen"))
        filled(client, "of-an-unseen-kind", labels=label)

        leadership.win()
        subscription.wait_for_sync()

        assert names(replayed) == ["of-an-unseen-kind", "seen", "unseen"]


def test_a_forbidden_kind_does_not_hold_up_the_replay(fake_cluster, factory):
    widgets, leadership, recorder = filled(fake_cluster.client, "a"), ManualLeadership(), Recorder()
    fake_cluster.fail_next(403, times=1000, resource="secrets")
    leadership.win()

    factory.informer_set(["secrets", widgets.name]).add_handler(recorder, leader=leadership).wait_for_sync()

    assert recorder.story == [("ADDED", "a", "replay")]
