"""Controllers, for_each and run() with `leader=shards`."""

import asyncio
import gc
import threading

import pytest

from informer import Controller, InformerFactory, NotLeader, Object, TerminalError, adopt, monitoring, run
from tests.leaderelection.conftest import name_in, wait_for_shares
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import Gate, config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def secret(name, **metadata):
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": "default", **metadata},
    }


def two_replicas(new_shards):
    a, b = new_shards(), new_shards()
    a.start(), b.start()
    wait_for_shares([a, b], 2, 2)
    return a, b


def test_each_key_is_reconciled_by_its_holder_alone_and_once_more_when_it_moves(
    client, maps, new_shards, stack
):
    keys = [client.create(config_map(f"map-{number}")).key for number in range(30)]
    a, b = two_replicas(new_shards)
    first, second = (stack.enter_context(Scripted(maps, leader=each, workers=3)) for each in (a, b))
    for controller, shards in ((first, a), (second, b)):
        controller.wait_idle()
        assert sorted(key for key, _ in controller.calls) == sorted(filter(shards.term_of, keys))

    b.stop()
    wait_for_shares([a], 4)
    first.wait_idle()

    assert sorted(key for key, _ in first.calls) == sorted(keys)


def test_a_child_that_is_as_wanted_costs_no_write_in_later_reconciles_of_the_term(fake_cluster, new_shards):
    owner = fake_cluster.client.create(config_map("owner"))

    def reconcile(self, key, obj):
        self.ensure(secret("child"), obj)

    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory, new_shards() as shards:
        maps, secrets = (factory.informer(kind, namespace="default") for kind in ("configmaps", "secrets"))
        with Scripted(maps, reconcile, leader=shards, name="steady").owns(secrets) as controller:
            controller.wait_idle()
            calls, requests = len(controller.calls), len(proxy.requests)

            controller.enqueue(owner)
            controller.wait_idle()

            assert len(controller.calls) == calls + 1
            assert [each for each in proxy.requests[requests:] if each.method != "GET"] == []


def test_wait_idle_just_after_the_start_waits_for_the_first_shards(client, maps, new_shards):
    client.create(config_map("a"))
    with new_shards() as shards, Scripted(maps, leader=shards) as controller:
        controller.wait_idle()

        assert controller.names == ["a"]


def test_a_key_is_sharded_after_it_has_been_mapped(client, factory, maps, new_shards):
    a, b = two_replicas(new_shards)
    owner = client.create(config_map(name_in(a, a.held), data={"secret": name_in(a, b.held, "named")}))
    secrets = factory.informer("secrets", namespace="default")
    with Scripted(maps, leader=a).owns(secrets) as controller:
        controller.wait_idle()
        controller.references(secrets, "data.secret")  # after the start, which must not reconcile it again
        controller.wait_idle()

        client.create(adopt(secret(name_in(a, b.held, "child")), owner))
        controller.wait_idle()
        client.create(secret(owner.at("data.secret")))
        controller.wait_idle()

        assert controller.names == [owner.name] * 3


def test_a_gain_brings_the_keys_that_cached_and_lately_deleted_objects_map_to(
    client, factory, maps, new_shards
):
    a, b = two_replicas(new_shards)
    deleted, of_cached, of_deleted = (name_in(a, b.held, prefix) for prefix in "xyz")
    secrets = factory.informer("secrets", namespace="default")
    with Scripted(maps, leader=a).watches(secrets, lambda obj: f"default/{obj.labels['for']}") as controller:
        controller.wait_idle()
        client.delete(client.create(config_map(deleted)))
        client.create(secret(name_in(a, a.held, "kept"), labels={"for": of_cached}))
        client.delete(client.create(secret(name_in(a, a.held, "gone"), labels={"for": of_deleted})))
        controller.wait_idle()
        assert controller.names == []

        b.stop()
        wait_for_shares([a], 4)
        controller.wait_idle()

        assert sorted(controller.names) == [deleted, of_cached, of_deleted]


def test_the_new_holder_sees_the_old_holders_writes_and_other_shards_go_on_meanwhile(
    fake_cluster, new_shards
):
    client, (a, b) = fake_cluster.client, two_replicas(new_shards)
    moving, staying = (client.create(config_map(name_in(a, each.held))) for each in (b, a))
    with (
        FaultProxy(fake_cluster) as proxy,
        InformerFactory(proxy.client) as factory,
        Scripted(factory.informer("configmaps", namespace="default"), leader=a) as controller,
    ):
        controller.wait_idle()
        proxy.hold_watches()
        client.patch(moving, {"data": {"by": "b"}})
        b.stop()
        wait_for_shares([a], 4)
        controller.enqueue(moving)
        controller.enqueue(staying)
        eventually(lambda: controller.names == [staying.name] * 2)

        proxy.heal()

        controller.wait_idle()
        assert {obj.at("data.by") for key, obj in controller.calls if key == moving.key} == {"b"}


def test_enqueue_of_another_replicas_key_waits_for_its_shard_and_warns_once(maps, new_shards, caplog):
    a, b = two_replicas(new_shards)
    names = [name_in(a, b.held, prefix) for prefix in "xy"]
    with Scripted(maps, leader=a) as controller:
        for name in names:
            controller.enqueue(f"default/{name}")
        controller.wait_idle()
        assert (controller.names, len(problems(caplog))) == ([], 1)

        b.stop()

        eventually(lambda: sorted(controller.names) == names)


def test_a_slow_reconcile_holds_up_its_own_shard_only(client, maps, new_shards):
    a, b, go_on = new_shards(), new_shards(), threading.Event()
    client.create(config_map(name_in(a, {3})))
    with Scripted(maps, lambda *_: go_on.wait(20) and None, leader=a) as controller:
        a.start()
        controller.wait_for(1)
        b.start()
        wait_for_shares([a, b], 2, 2)
        assert 3 in a.held
        stopping = threading.Thread(target=a.stop)
        stopping.start()

        eventually(lambda: b.held == {0, 1, 2})
        go_on.set()
        stopping.join()
        wait_for_shares([b], 4)


def test_writes_are_refused_once_the_keys_own_shard_is_lost(client, maps, new_shards):
    shards, outcomes, go_on = new_shards(count=2), {}, threading.Event()
    lost, kept = (client.create(config_map(name_in(shards, {shard}))) for shard in (0, 1))

    def reconcile(self, key, obj):
        go_on.wait(20)
        if key == lost.key:  # so that the other key writes while this reconcile is still running
            eventually(lambda: kept.key in outcomes)
        try:
            outcomes.setdefault(key, self.client.patch(obj, {"data": {"done": "yes"}}).at("data.done"))
        except NotLeader as error:
            outcomes[key] = type(error)

    with shards, Scripted(maps, reconcile, leader=shards, workers=2) as controller:
        controller.wait_for(2)
        client.patch(client.get("leases", "app-shard-0", "default"), {"spec": {"holderIdentity": "a person"}})
        eventually(lambda: shards.held == {1})
        go_on.set()
        controller.wait_idle()

    assert outcomes == {lost.key: NotLeader, kept.key: "yes"}


def test_a_failing_key_that_has_moved_is_no_longer_work_here(frozen_clock, client, maps, new_shards):
    shards = new_shards(count=1)
    client.create(config_map("a"))
    with shards, Scripted(maps, lambda *_: 1 / 0, leader=shards) as controller:
        eventually(lambda: frozen_clock.advance(0.001) or controller.calls)
        shards.stop()

        eventually(lambda: frozen_clock.advance(0.0001) or controller._Controller__engine.is_idle())


def test_a_deletion_that_began_on_one_replica_is_finalized_on_the_next(client, maps, new_shards):
    a, b = new_shards(), new_shards()
    obj = client.create(config_map("a"))
    with Scripted(maps, leader=b, finalizer=FINALIZER) as second:
        with a, Scripted(maps, leader=a, finalizer=FINALIZER) as first:
            first.wait_idle()
        client.delete(obj)
        b.start()

        maps.wait_for_delete(obj)
        assert (first.finalized, [each.name for each in second.finalized]) == ([], ["a"])


def test_an_async_controller_and_for_each_work(client, factory, new_shards):
    a, b = two_replicas(new_shards)
    mine, theirs = (name_in(a, each.held) for each in (a, b))
    for name in (mine, theirs):
        client.create(config_map(name))
        client.create(secret(name))
    seen = []

    class Async(Controller):
        async def reconcile(self, key, obj):
            seen.append((obj.kind, obj.name))

    class Plain(Controller):
        def reconcile(self, key, obj):
            seen.append((obj.kind, obj.name))

    async def main():
        async with Async(
            factory.informer("configmaps", namespace="default"), leader=a, workers=5
        ) as controller:
            await controller.wait_idle_async()

    asyncio.run(main())
    both = factory.informer_set(["configmaps", "secrets"], namespace="default")
    both.for_each(lambda informer: Plain(informer, leader=a))

    eventually(lambda: sorted(seen) == [("ConfigMap", mine), ("ConfigMap", mine), ("Secret", mine)])


def test_run_starts_a_controllers_shards_and_releases_them(client, factory, maps, new_shards):
    shards = new_shards()
    client.create(config_map("a"))
    controller = Scripted(maps, leader=shards)
    assert any(
        "shards of the Lease default/app are not running" in each for each in monitoring.problems(controller)
    )
    running = threading.Thread(target=run, args=(factory, controller))
    running.start()
    controller.wait_for(1)
    assert monitoring.problems(factory, controller) == []

    factory.stop()

    running.join()
    assert client.get("leases", "app", "default").at("spec.holderIdentity") == ""


@pytest.mark.parametrize("told", ["controller", "handler"])
def test_deletes_that_a_newcomer_never_saw_are_dealt_with_before_their_shards_move(
    client, maps, new_shards, told
):
    a, b, go_on, gone = new_shards(), new_shards(), threading.Event(), set()
    doomed = [client.create(config_map(name_in(a, {shard}))) for shard in range(4)]
    inside = threading.Event()

    def work(_, key, obj):
        if obj is None:
            gone.add(key)
        elif obj.name == "slow":
            inside.set()
            go_on.wait(60)

    def handle(delta):
        work(None, delta.object.key, None if delta.type == "DELETED" else delta.object)

    with (
        Scripted(maps, work, leader=a) if told == "controller" else maps.add_handler(handle, leader=a)
    ) as part:
        a.start()
        wait_for_shares([a], 4)
        part.wait_idle() if told == "controller" else part.wait_for_sync()
        client.create(config_map("slow"))
        assert inside.wait(20)
        for obj in doomed:
            client.delete(obj)
        maps.wait_for_delete(doomed[-1])
        b.start()
        # By then the holder has had several turns with the newcomer's ask before it.
        eventually(lambda: has_asked(client, b))
        renewals = set()
        eventually(lambda: renewals.add(member_lease(client, a).resource_version) or len(renewals) > 5)
        assert (b.held, gone) == (frozenset(), set())

        go_on.set()

        wait_for_shares([a, b], 2, 2)
        eventually(lambda: gone == {obj.key for obj in doomed})


def test_a_delete_that_comes_before_a_shard_has_opened_also_keeps_it_from_moving(
    client, factory, maps, new_shards
):
    a, b, gate = new_shards(), new_shards(), Gate()
    names = [name_in(a, {shard}) for shard in range(4)]
    client.create(config_map("slow"))
    doomed, secrets = client.create(secret("doomed")), factory.informer("secrets", namespace="default")
    controller = (
        Scripted(maps, leader=a).watches(maps, lambda obj: gate()).watches(secrets, lambda obj: names)
    )
    with controller, a:
        wait_for_shares([a], 4)
        gate.wait_until_reached()
        client.delete(doomed)
        secrets.wait_for_delete(doomed)
        b.start()
        eventually(lambda: has_asked(client, b))
        renewals = set()
        eventually(lambda: renewals.add(member_lease(client, a).resource_version) or len(renewals) > 5)
        held_meanwhile = b.held
        gate.open()

        assert held_meanwhile == frozenset()
        wait_for_shares([a, b], 2, 2)
        assert set(names) <= set(controller.names)


def member_lease(client, shards):
    members = (each for each in client.list("leases") if "-member-" in each.name)
    return next((each for each in members if each.at("spec.holderIdentity") == shards.identity), None)


def has_asked(client, shards):
    return (lease := member_lease(client, shards)) and lease.annotations["kube-informer/asks"] != "0"


def is_in_memory(name):
    gc.collect()
    return any(type(each) is Object and each.name == name for each in gc.get_objects())


def test_a_deleted_secret_is_let_go_though_nothing_follows_it(clock, client, factory, new_shards):
    shards = new_shards(lease_duration=1500, renew_deadline=1000)
    with shards, Scripted(factory.informer("secrets"), leader=shards) as controller:
        client.delete(client.create(secret("short-lived")))
        client.create(secret("last"))
        controller.wait_idle()
        controller.calls.clear()
        assert is_in_memory("short-lived")

        clock.advance(61)

        eventually(lambda: not is_in_memory("short-lived"))


def test_the_writes_of_a_failing_key_are_let_go_when_it_moves(client, maps, new_shards):
    a, b, tries = new_shards(count=2), new_shards(count=2), []

    def write_and_fail(controller, key, obj):
        tries.append(controller.client.apply(secret("written-in-vain"), field_manager="test").name)
        raise TerminalError("no") if len(tries) > 4 else RuntimeError()

    client.create(config_map(name_in(a, {1})))
    with Scripted(maps, write_and_fail, leader=a) as controller:
        a.start()
        eventually(lambda: len(tries) == 5)
        controller.wait_idle()
        assert is_in_memory("written-in-vain")

        b.start()

        eventually(lambda: b.held == {1} and not is_in_memory("written-in-vain"))
