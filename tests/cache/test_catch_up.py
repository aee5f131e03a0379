"""Catch-ups, many namespaces, servers that flap, and lists that have no resourceVersion."""

import itertools
import json
import logging

import pytest

from informer import InformerFactory, Object, SyncError
from informer._cache.catch_up import Gap
from informer._runtime.retry import Backoff
from tests.contract.player import Player, body, event
from tests.support.controllers import problems
from tests.support.objects import Gate, ManualLeadership, Recorder, config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def lists(proxy):
    return [each for each in proxy.requests if each.path.endswith("/configmaps") and not each.is_watch]


def test_a_new_leader_gets_its_replay_though_every_continue_token_expires(real_cluster, proxy, namespace):
    for name in "abcde":
        real_cluster.client.create(config_map(name, namespace))
    with InformerFactory(proxy.client, page_size=2) as factory:
        informer, leader = factory.informer("configmaps", namespace=namespace), ManualLeadership()
        subscription = informer.add_handler(recorder := Recorder(), leader=leader)
        informer.wait_for_sync()
        proxy.fail_next(410, times=10**6, match=lambda request: "continue" in request.query)

        leader.win()

        subscription.wait_for_sync(20)
        assert len(recorder.objects) == 5


def test_the_watch_goes_on_while_a_catch_up_fails_and_the_status_says_why(
    real_cluster, proxy, namespace, caplog
):
    with InformerFactory(proxy.client) as factory:
        informer, leader = factory.informer("configmaps", namespace=namespace), ManualLeadership()
        subscription = informer.add_handler(print, leader=leader)
        informer.wait_for_sync()
        proxy.fail_next(403, times=10**6, match=lambda request: not request.is_watch)

        leader.win()

        eventually(lambda: informer.status.last_error)
        informer.wait_for_write(real_cluster.client.create(config_map("a", namespace)), 20)
        with pytest.raises(SyncError, match=r"403.*Grant"):
            subscription.wait_for_sync(0)
        proxy.forget_faults()
        subscription.wait_for_sync(20)
        eventually(lambda: informer.status.last_error is None)
    assert ["catch-up fails" in each for each in problems(caplog)] == [True]


def test_a_win_during_a_catch_up_is_served_by_a_later_read_which_others_share(fake_cluster):
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        informer, leaders = factory.informer("configmaps"), [ManualLeadership() for _ in range(4)]
        subscriptions = [informer.add_handler(print, leader=each) for each in leaders]
        informer.wait_for_sync()
        proxy.partition()
        leaders[0].win()
        eventually(lambda: len(lists(proxy)) == 2)

        for leader in leaders[1:]:
            leader.win()
        proxy.heal()

        for subscription in subscriptions:
            subscription.wait_for_sync(20)
        assert len(lists(proxy)) == 3


def test_a_list_or_a_catch_up_of_one_namespace_looks_at_no_object_of_the_others(fake_cluster, monkeypatch):
    client, looks = fake_cluster.client, itertools.count()
    namespaces = [new_namespace(client) for _ in range(40)]
    for namespace in namespaces:
        for name in "abc":
            client.create(config_map(name, namespace))

    def counted(read):
        return property(lambda obj: (next(looks), read(obj))[1])

    def looks_for_each_namespace(count):
        leader, before = ManualLeadership(), next(looks)
        with InformerFactory(client) as factory:
            informer = factory.informer("configmaps", namespace=namespaces[:count])
            informer.wait_for_sync()
            leader.win()
            informer.add_handler(lambda delta: None, leader=leader).wait_for_sync()
        return (next(looks) - before) / count

    for name in ("key", "namespace", "resource_version"):
        monkeypatch.setattr(Object, name, counted(getattr(Object, name).fget))

    assert looks_for_each_namespace(40) <= 1.3 * looks_for_each_namespace(4)


def stored(**versions):
    metadata = ({"name": name, "resourceVersion": str(version)} for name, version in versions.items())
    return {each["name"]: Object.from_dict({"metadata": each}) for each in metadata}


@pytest.mark.parametrize(
    ("listed", "cached", "cached_at", "verdict"),
    [
        ({"a": "5"}, stored(a=5), "7", "closed"),
        ({"a": "9"}, stored(a=5), "7", "open"),
        ({}, stored(a=5), "7", "open"),
        ({"a": "5"}, stored(a=12), "12", "closed"),
        ({"a": "5"}, stored(), "12", "closed"),
        ({"a": "6"}, stored(a=5), "7", "contradicts"),
        ({"a": "5"}, stored(), "7", "contradicts"),
        ({}, stored(a=5), "10", "contradicts"),
        ({}, stored(a=5), "12", "contradicts"),
    ],
)
def test_a_store_is_compared_with_a_list_at_version_ten(listed, cached, cached_at, verdict):
    gap = Gap(dict(listed), "10", cached, cached_at)

    assert verdict == ("contradicts" if gap.contradicts else "closed" if gap.closed else "open")


def test_a_server_that_keeps_flapping_loses_nothing_and_does_not_fill_the_log(
    real_cluster, proxy, namespace, monkeypatch, caplog
):
    monkeypatch.setattr(Backoff, "next", lambda self: 0.01)
    caplog.set_level(logging.INFO, "informer")
    with InformerFactory(proxy.client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        informer.add_handler(recorder := Recorder()).wait_for_sync()
        for number in range(12):
            proxy.refuse()
            real_cluster.client.create(config_map(str(number), namespace))
            errors = []
            eventually(
                lambda errors=errors: errors.append(informer.status.last_error) or len(set(errors)) > 4
            )
            proxy.heal()
            assert recorder.wait_for(number + 1)[-1] == ("ADDED", str(number), "watch")

    outages = [record.levelname for record in caplog.records if "list or watch" in record.message]
    assert outages == ["WARNING", "INFO"] * 3 and len(caplog.records) <= 7


def test_a_watch_that_is_cut_again_and_again_gets_one_warning(real_cluster, proxy, namespace, caplog):
    with InformerFactory(proxy.client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        informer.wait_for_sync()
        for number in range(25):
            informer.wait_for_write(real_cluster.client.create(config_map(str(number), namespace)))
            proxy.cut()

    assert ["keeps breaking" in each for each in problems(caplog)] == [True]


def test_an_informer_that_cannot_keep_up_shows_what_it_has_read_and_says_that_it_is_behind(
    clock, tmp_path, caplog
):
    player, gate, count = Player(tmp_path), Gate(), itertools.count()

    def slow(obj):
        clock.advance(1)
        if next(count) == 20:
            gate()
        return obj

    with player.informer(transform=slow) as informer:
        player.play([b"".join(event("ADDED", body(str(number), number + 2)) for number in range(30))])
        gate.wait_until_reached()
        status, cached = informer.status, len(informer)
        gate.open()

        assert (cached, status.state, "faster than it takes them" in str(status.last_error)) == (
            20,
            "watching",
            True,
        )
        eventually(lambda: len(informer) == 30 and informer.status.last_error is None)
    assert ["its cache is behind" in each for each in problems(caplog)] == [True]


class Unversioned:
    """Serves lists with no resourceVersion, as OpenShift does for its projects."""

    def __init__(self, folder):
        self.player, self.objects, self.after_a_list = Player(folder), {"a": 1, "b": 2}, lambda: None
        self.player.list = self.list

    def list(self, call):
        items = [json.loads(body(name, version)) for name, version in self.objects.items()]
        self.after_a_list()
        return [json.dumps({"metadata": {}, "items": items}).encode()]

    def watches(self):
        return [each.target for each in self.player.calls if "watch=true" in each.target]


def test_a_list_with_no_version_syncs_follows_changes_and_is_read_again_after_a_break(tmp_path):
    server = Unversioned(tmp_path)
    with server.player.informer() as informer:
        informer.add_handler(recorder := Recorder()).wait_for_sync()
        eventually(lambda: sum("configmaps" in each.target for each in server.player.calls) == 3)

        def one_watch():
            yield event("ADDED", body("b", 2)) + event("ADDED", body("a", 1))  # it begins by repeating them
            server.objects["a"] = 3
            yield event("MODIFIED", body("a", 3))
            eventually(lambda: len(recorder.deltas) == 3)
            del server.objects["b"]
            raise ConnectionError

        server.player.play(one_watch())

        assert recorder.wait_for(4)[2:] == [("MODIFIED", "a", "watch"), ("DELETED", "b", "relist")]
        assert not any("resourceVersion" in each for each in server.watches())


def test_a_change_between_a_list_with_no_version_and_its_watch_is_not_missed(tmp_path):
    server = Unversioned(tmp_path)
    server.after_a_list = lambda: server.objects.pop("b", None)

    with server.player.informer() as informer:
        informer.wait_until("default/b", lambda obj: obj is None, 20)


def test_a_change_during_the_check_of_a_list_with_no_version_brings_no_further_list(tmp_path):
    server, leader, began = Unversioned(tmp_path), ManualLeadership(), []

    def change():
        version = server.objects["a"] = 10 + len(began)
        began.append(version)
        server.player.play([event("MODIFIED", body("a", version))])
        informer.wait_until("default/a", lambda obj: obj.resource_version == str(version), 20)

    with server.player.informer() as informer:
        eventually(lambda: sum("configmaps" in each.target for each in server.player.calls) == 3)
        subscription = informer.add_handler(print, leader=leader)
        server.after_a_list = change

        leader.win()

        subscription.wait_for_sync(20)
        assert len(server.watches()) == 1
