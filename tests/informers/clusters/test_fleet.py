"""A Fleet's set follows clusters as they are added and removed, and never mixes up their objects."""

import asyncio
import contextlib
import gc
import threading
import weakref
from types import SimpleNamespace

import psutil
import pytest

from informer import Controller, Fleet, InformerFactory, SyncError, monitoring, run_async
from tests.support.fleets import FleetRecorder, places, versions
from tests.support.objects import Gate, ManualLeadership, Widgets, config_map
from tests.support.waiting import eventually


def test_clusters_bring_adds_when_they_join_and_take_their_objects_when_they_leave(fleet, join):
    join("europe", "a")
    maps = fleet.informer("cm", namespace="default")
    maps.add_index("name", "metadata.name")
    maps.add_handler(seen := FleetRecorder()).wait_for_sync()
    assert places(maps) == ["europe:a"]

    join("asia", "a", "b")
    eventually(lambda: places(seen.objects) == ["asia:a", "asia:b", "europe:a"])
    assert places(maps.by_index("name", "a")) == ["asia:a", "europe:a"]
    assert [str(each) for each in maps.resources] == ["configmaps"]

    fleet.remove("europe")
    assert places(maps.list("default")) == ["asia:a", "asia:b"]
    assert (list(fleet), maps.skipped, places(maps.by_index("name", "a"))) == (["asia"], {}, ["asia:a"])
    assert seen.of["europe"].wait_for(2) == [("ADDED", "a", "replay"), ("DELETED", "a", "filter")]


def test_a_name_can_be_given_to_another_cluster_before_the_set_has_noticed_the_removal(
    fleet, join, new_cluster
):
    join("europe", "old")
    maps, successor, gate = fleet.informer("configmaps", namespace="default"), new_cluster("new"), Gate()
    maps.add_index("slow", lambda obj: gate() if obj.name == "slow" else None)
    maps.add_handler(seen := FleetRecorder()).wait_for_sync()
    join("asia", "slow")
    gate.wait_until_reached()  # The set's thread is busy with the objects of asia.

    async def replace():  # On an event loop, remove() does not wait.
        fleet.remove("europe")
        fleet.add("europe", successor.client)

    asyncio.run(replace())
    gate.open()

    eventually(lambda: places(seen.objects) == ["asia:slow", "europe:new"])


@pytest.fixture
def twins(monkeypatch, join):
    """Two clusters as if restored from one backup. Their objects have equal keys, UIDs and versions."""
    clusters = [join("europe"), join("asia")]
    for name in "ab":
        with monkeypatch.context() as patch:
            patch.setattr("uuid.uuid4", lambda name=name: f"uid-of-{name}")
            first, second = (each.client.create(config_map(name)) for each in clusters)
        assert (first.uid, first.resource_version) == (second.uid, second.resource_version)
    return SimpleNamespace(europe=clusters[0], asia=clusters[1])


def test_twins_are_kept_apart_in_the_store_the_indexes_and_a_queue_that_merges(fleet, twins):
    maps, gate = fleet.informer("configmaps", namespace="default"), Gate()
    maps.add_index("uid", "metadata.uid")
    seen = FleetRecorder()
    maps.add_handler(lambda delta: (gate(), seen.on_delta(delta)), max_backlog=0, where=lambda obj: True)
    gate.wait_until_reached()

    for number in "12":
        for cluster in (twins.europe, twins.asia):
            cluster.client.update(config_map("a", data={"n": number}))
    twins.europe.client.delete(config_map("b"))
    right = sorted(
        each
        for name, cluster in vars(twins).items()
        for each in versions(cluster.client.list("configmaps", namespace="default"), name)
    )
    eventually(lambda: versions(maps) == right)
    gate.open()

    eventually(lambda: versions(seen.objects) == right)
    assert places(maps.by_index("uid", "uid-of-a")) == ["asia:a", "europe:a"]
    assert places(maps.by_index("uid", "uid-of-b")) == ["asia:b"]


def test_a_new_leader_hears_of_each_twin_that_was_deleted(fleet, twins):
    maps, leader, seen = fleet.informer("configmaps", namespace="default"), ManualLeadership(), []
    maps.wait_for_sync()
    maps.add_handler(seen.append, leader=leader, replay_deletes_within=3600)
    for cluster, name in [(twins.europe, "a"), (twins.asia, "a"), (twins.europe, "b")]:
        cluster.client.delete(config_map(name))
    eventually(lambda: places(maps) == ["asia:b"])

    leader.win()

    eventually(lambda: any(delta.type == "ADDED" for delta in seen))
    assert places(d.object for d in seen if d.type == "DELETED") == ["asia:a", "europe:a", "europe:b"]


def test_a_wait_for_a_write_is_not_ended_by_the_same_write_to_a_twin(fleet, twins):
    maps = fleet.informer("configmaps", namespace="default")
    maps.wait_for_sync()
    informer = fleet["europe"].informer("configmaps", namespace="default")
    twins.europe.proxy.hold_watches()
    own, other = (fleet[name].client.update(config_map("a", data={"n": "1"})) for name in ("europe", "asia"))
    assert own.resource_version == other.resource_version
    eventually(lambda: other in maps.list())

    with pytest.raises(SyncError):
        informer.wait_for_write(own, timeout=0)
    twins.europe.proxy.heal()
    informer.wait_for_write(own)


@pytest.mark.parametrize("home", ["europe", "asia"])
def test_a_controller_that_watches_the_fleet_waits_for_its_write_in_the_written_cluster_only(
    fleet, twins, home
):
    maps, runs = fleet.informer("configmaps", namespace="default"), []

    class Writer(Controller):
        def reconcile(self, key, obj):
            runs.append({each.cluster: each["data"]["n"] for each in maps if each.name == "a"})
            if len(runs) == 1:
                fleet["europe"].client.update(config_map("a", data={"n": "own"}))
                self.enqueue(key)

    own = fleet[home].informer("namespaces", field_selector="metadata.name=default")
    maps.wait_for_sync()
    twins.europe.proxy.hold_watches(lambda request: request.path.endswith("/configmaps"))
    twins.asia.client.update(config_map("a", data={"n": "twin"}))  # This takes the version of the write.
    eventually(lambda: any(each["data"]["n"] == "twin" for each in maps))
    twins.asia.proxy.hold_watches()

    with Writer(own).watches(maps, lambda obj: None) as controller:
        eventually(lambda: "waits for the informer of configmaps to show" in controller.explain("default"))
        assert len(runs) == 1
        twins.europe.proxy.heal()
        eventually(lambda: len(runs) == 2)

    assert runs[1] == {"europe": "own", "asia": "twin"}


def test_a_fleets_set_cannot_hold_a_controllers_children(fleet, join):
    class Idle(Controller):
        def reconcile(self, key, obj):
            pass

    with InformerFactory(join("europe").client) as unnamed:
        for factory in (unnamed, fleet["europe"]):
            with pytest.raises(ValueError, match="use watches"):
                Idle(factory.informer("configmaps")).owns(fleet.informer("secrets"))


def test_a_removed_cluster_leaves_no_thread_and_no_socket(fleet, join, new_cluster, caplog):
    class Marker(Controller):
        def reconcile(self, key, obj):
            self.client.patch(obj, {"data": {"cluster": obj.cluster}})

    @contextlib.contextmanager
    def setup(informer):
        client = fleet[informer.cluster].client
        with Marker(informer):
            entered.append(informer.cluster)
            yield
        client.list("namespaces")  # This opens a connection after the factory has stopped.
        exited.append(informer.cluster)

    def own_threads():  # The others are shared by all clusters, or end when they are idle.
        roles = ("for_each", "worker", "handler", "controller", "discovery")
        return {
            each
            for each in threading.enumerate()
            if each.name.startswith(tuple(f"informer {r}" for r in roles))
        }

    def sockets_to(cluster):
        port = int(cluster.proxy.url.rpartition(":")[2])
        return [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]

    def marked():
        return places(obj for obj in maps if obj["data"].get("cluster") == obj.cluster)

    entered, exited, _ = [], [], join("europe", "a")
    maps = fleet.informer("configmaps", namespace="default")
    maps.for_each(setup)
    eventually(lambda: marked() == ["europe:a"] and entered)
    before, asia = own_threads(), join("asia", "a")
    eventually(lambda: marked() == ["asia:a", "europe:a"])
    eventually(lambda: sockets_to(asia) and own_threads() - before)

    fleet.remove("asia")

    assert exited == ["asia"]
    eventually(lambda: not own_threads() - before and not sockets_to(asia))
    assert [each.getMessage() for each in caplog.records if each.levelname == "ERROR"] == []


def test_the_caches_of_removed_clusters_are_freed(fleet, join):
    class Idle(Controller):
        def reconcile(self, key, obj):
            pass

    @contextlib.contextmanager
    def setup(informer):
        secrets = fleet[informer.cluster].informer("secrets")
        with Idle(informer).owns(secrets) as controller:
            controller.wait_idle()
            stores.extend(weakref.ref(each._cache.store) for each in (informer, secrets))
            yield

    def count_stores():
        gc.collect()
        return sum(each() is not None for each in stores)

    for name in ("europe", "asia", "africa"):
        join(name, "a")
    maps, leader, stores = fleet.informer("configmaps"), ManualLeadership(), []
    maps.for_each(setup)
    leader.win()
    maps.add_handler(lambda delta: None, leader=leader).wait_for_sync()
    eventually(lambda: len(stores) == 6)

    fleet.remove("asia")
    fleet.remove("africa")

    eventually(lambda: count_stores() == 2)


def test_a_removal_waits_for_the_clusters_context_even_if_the_name_is_in_use_again(fleet, join):
    @contextlib.contextmanager
    def setup(informer):
        entered.append(informer)
        yield
        gate()

    cluster, gate, entered = join("europe", "a"), Gate(), []
    maps = fleet.informer("configmaps")
    maps.for_each(setup)
    eventually(lambda: entered)

    async def replace():
        fleet.remove("europe")
        fleet.add("europe", cluster.client)

    try:
        asyncio.run(replace())
        (removal,) = fleet._pool._leaving  # A call of remove() that may block waits for this to end.
        gate.wait_until_reached()
        eventually(lambda: places(maps) == ["europe:a"])
        join("asia", "a")  # Once its context is entered, the set has started the new context of europe.
        eventually(lambda: len(entered) == 2 and not entered[0]._cache.is_running())
        assert removal.is_running()
    finally:
        gate.open()
    eventually(lambda: len(entered) == 3 and not removal.is_running())


def test_a_setup_that_fails_because_its_cluster_has_just_been_removed_is_no_error(fleet, join, caplog):
    def setup(informer):
        if informer.cluster == "europe":
            tries.append(threading.current_thread())
            before_setup()
            informer.list()

    tries, before_setup, busy = [], Gate(), Gate()
    join("europe", "a")
    maps = fleet.informer("configmaps")
    maps.add_index("slow", lambda obj: busy() if obj.name == "slow" else None)
    maps.for_each(setup)
    before_setup.wait_until_reached()
    join("asia", "slow")
    busy.wait_until_reached()  # The set's thread cannot tell the context of the removal now.

    async def remove():
        fleet.remove("europe")

    try:
        asyncio.run(remove())
        before_setup.open()
        eventually(lambda: not tries[0].is_alive() or tries[1:])
    finally:
        busy.open()

    assert len(tries) == 1
    assert [each.getMessage() for each in caplog.records if each.levelname == "ERROR"] == []


def test_a_cluster_can_be_removed_from_a_handler_and_from_its_own_setup(fleet, join):
    join("europe", "a")
    join("asia", "a")
    maps, removed = fleet.informer("configmaps", namespace="default"), []
    maps.wait_for_sync()

    def remove(name):
        fleet.remove(name)
        removed.append(name)

    maps.for_each(lambda informer: remove("asia") if informer.cluster == "asia" else None)
    maps.add_handler(lambda d: (d.type, d.object.cluster) == ("ADDED", "europe") and remove("europe"))

    eventually(lambda: sorted(removed) == ["asia", "europe"] and not maps.list())


def test_a_stop_of_the_fleet_is_not_seen_as_deletes_and_ends_everything(fleet, join):
    cluster = join("europe", "a")
    maps = fleet.informer("configmaps", namespace="default")
    maps.add_handler(seen := FleetRecorder()).wait_for_sync()

    fleet.stop()

    assert places(seen.objects) == ["europe:a"]
    for use in (maps.list, lambda: fleet.add("asia", cluster.client), lambda: fleet.informer("pods")):
        with pytest.raises(SyncError, match="is stopped"):
            use()
    with pytest.raises(SyncError, match="is stopped"):
        fleet["europe"].informer("pods")


def test_a_cluster_whose_factory_is_stopped_by_hand_is_skipped(fleet, join):
    join("europe", "a")
    join("asia", "a")
    maps = fleet.informer("configmaps", namespace="default")
    maps.wait_for_sync()

    fleet["asia"].stop()

    eventually(lambda: maps.skipped == {"asia": "its factory has been stopped"})
    assert places(maps) == ["europe:a"]


def test_a_kind_that_a_cluster_lacks_is_skipped_or_with_optional_is_empty(fleet, join):
    widgets, europe = Widgets(), join("europe")
    required, optional = fleet.informer(widgets.name), fleet.informer(widgets.name, optional=True)

    assert (optional.list(), optional.skipped) == ([], {})
    eventually(lambda: "is not installed" in required.skipped.get("europe", ""))
    with pytest.raises(SyncError, match=r'cluster "europe": widgets\S+ is not installed'):
        required.wait_for_sync(0)

    widgets.install(europe.client)
    europe.client.create(widgets.body("w"))
    eventually(lambda: places(required) == places(optional) == ["europe:w"] and not required.skipped)


def test_an_empty_fleet_syncs_so_that_run_can_start_the_part_that_adds_clusters(new_cluster):
    cluster, fleet = new_cluster("a"), Fleet()
    maps = fleet.informer("configmaps", namespace="default")

    @contextlib.contextmanager
    def adds_clusters():
        assert maps.synced
        fleet.add("europe", cluster.client)
        yield

    async def main():
        running = asyncio.create_task(run_async(adds_clusters(), fleet))
        await asyncio.to_thread(eventually, lambda: running.done() or places(maps) == ["europe:a"])
        assert {"configmaps"} == {name for rule in monitoring.rbac_rules(fleet) for name in rule["resources"]}
        fleet.stop()
        await running

    asyncio.run(main())


def test_a_fleet_is_a_mapping_and_refuses_mistakes(fleet, join):
    client = join("europe").client

    assert (len(fleet), "europe" in fleet, fleet.get("asia")) == (1, True, None)
    assert dict(fleet.items()) == {"europe": fleet["europe"]} and repr(fleet) == "<Fleet of 1 cluster>"
    assert len({Fleet(), Fleet()}) == 2
    for mistake, error, text in [
        (lambda: fleet.add("europe", client), ValueError, "remove it first"),
        (lambda: fleet.add(None, client), TypeError, "a cluster's name"),
        (lambda: fleet.add("asia", None), TypeError, "the cluster's client"),
        (lambda: fleet.remove("asia"), KeyError, "no cluster 'asia'"),
        (lambda: fleet.informer("pods", label_selector="a in"), ValueError, "selector"),
        (lambda: Fleet(page_size=0), ValueError, "page_size"),
    ]:
        with pytest.raises(error, match=text):
            mistake()
    assert list(fleet) == ["europe"]
