"""No reconcile starts on a cache that is failing, or that has not caught up since it failed."""

import asyncio
import contextlib

import pytest

from informer import EVERYTHING, Controller, InformerFactory, Shards, SyncError
from tests.support.controllers import Scripted, problems
from tests.support.kinds import own_label
from tests.support.objects import Gate, ManualLeadership, Widgets, config_map, new_namespace
from tests.support.operators import secret
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def client(real_cluster):
    return real_cluster.client


@pytest.fixture
def factory(proxy):
    with InformerFactory(proxy.client) as factory:
        yield factory


class Outage:
    """Makes the reads of one path fail, while all else works."""

    def __init__(self, proxy, clock, ending, status=500):
        self._proxy, self._clock, self._ending = proxy, clock, ending
        self._is_on = True
        eventually(lambda: any(each.is_watch and self.concerns(each) for each in proxy.requests))
        proxy.fail_next(status, times=10**6, match=lambda request: self._is_on and self.concerns(request))
        proxy.cut_watches(self.concerns)

    def concerns(self, request):
        return request.method == "GET" and request.path.endswith(self._ending)

    def until(self, condition):
        """Moves the clock through backoffs."""
        return eventually(lambda: condition() or self._clock.advance(0.2))

    def end(self):
        self._is_on = False


def pod(name, namespace, uses):
    spec = {
        "containers": [{"name": "a", "image": "a"}],
        "volumes": [{"name": "a", "secret": {"secretName": uses}}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace},
        "spec": spec,
    }


def secret_in(namespace, name):
    return {**secret(name), "metadata": {"name": name, "namespace": namespace}}


def secret_of(pod):
    return f"{pod.namespace}/{pod.at('spec.volumes[0].secret.secretName')}"


def delete_unless_used(pods):
    def reconcile(self, key, obj):
        if obj is not None and key not in map(secret_of, pods.list()):
            self.client.delete(obj)

    return reconcile


@pytest.fixture(params=["no leader", "a leader", "shards"])
def leader(request, client, namespace):
    if request.param == "shards":
        with Shards(
            "sweeper", namespace=namespace, client=client, count=2, lease_duration=4000, renew_deadline=3000
        ) as shards:
            yield shards
    else:
        leadership = ManualLeadership()
        leadership.win()
        yield leadership if request.param == "a leader" else None


@pytest.mark.parametrize("holder", ["informer", "informer_set"])
def test_a_secret_in_use_is_not_deleted_while_the_pods_fail_nor_before_they_have_caught_up(
    clock, client, proxy, factory, namespace, leader, holder
):
    secrets = factory.informer("secrets", namespace=namespace)
    pods = factory.informer("pods", namespace=namespace)
    watched = pods if holder == "informer" else factory.informer_set(["pods"], namespace=namespace)
    with Scripted(secrets, delete_unless_used(watched), leader=leader).watches(
        watched, secret_of
    ) as controller:
        controller.wait_idle()
        outage = Outage(proxy, clock, "/pods")
        outage.until(lambda: pods.status.state == "retrying")
        client.create(pod("web", namespace, uses="used"))
        for name in ("used", "unused"):
            secrets.wait_for_write(client.create(secret_in(namespace, name)))
        with pytest.raises(SyncError):
            controller.wait_idle(0.2)
        assert controller.calls == []

        proxy.hold_watches(outage.concerns)  # so that the watch opens, and yet brings nothing
        outage.end()
        outage.until(lambda: controller.calls)
        proxy.heal()
        controller.wait_idle()

    assert [each.name for each in client.list("secrets", namespace)] == ["used"]


def test_a_cache_whose_watch_has_expired_is_not_acted_on_until_it_has_listed_again(
    client, proxy, factory, namespace
):
    secrets, pods = (factory.informer(each, namespace=namespace) for each in ("secrets", "pods"))
    gate = Gate()

    def is_for_pods(request):
        return request.path.endswith("/pods")

    with Scripted(secrets, delete_unless_used(pods)).watches(pods, secret_of) as controller:
        pods.wait_for_write(client.create(pod("first", namespace, uses="other")))
        controller.wait_idle()
        proxy.fail_next(410, match=lambda request: is_for_pods(request) and request.is_watch)
        proxy.before_next(lambda request: is_for_pods(request) and not request.is_watch, gate)
        proxy.cut_watches(is_for_pods)
        gate.wait_until_reached()
        try:
            client.create(pod("web", namespace, uses="used"))
            secrets.wait_for_write(client.create(secret_in(namespace, "used")))
            with pytest.raises(SyncError):
                controller.wait_idle(0.2)
        finally:
            gate.open()
        controller.wait_idle()

    assert [each.name for each in client.list("secrets", namespace)] == ["used"]


def test_an_async_reconcile_that_was_waiting_for_its_loop_does_not_start_on_a_failing_cache(
    clock, client, proxy, factory, namespace
):
    maps, pods = (factory.informer(each, namespace=namespace) for each in ("configmaps", "pods"))
    states = []

    class Looks(Controller):
        async def reconcile(self, key, obj):
            states.append(pods.status.state)

    async def main():
        async with Looks(maps).watches(pods, secret_of) as controller:
            await controller.wait_idle_async()
            # The loop is blocked from here on, so the reconcile is handed to it and cannot begin.
            controller.enqueue("a")
            outage = Outage(proxy, clock, "/pods")
            outage.until(lambda: pods.status.state == "retrying")
            await asyncio.sleep(0.05)
            outage.end()
            await controller.wait_idle_async()

    asyncio.run(main())

    assert states == ["watching"]


@contextlib.contextmanager
def settled(controller):
    with controller:
        controller.wait_idle()
        controller.calls.clear()
        yield controller


@pytest.mark.parametrize("chosen", ["by name", "by label", "by label in a set"])
def test_a_fault_in_one_namespace_holds_its_keys_and_those_that_its_objects_map_to(
    clock, client, proxy, factory, chosen
):
    failing, mapped, other = namespaces = [new_namespace(client) for _ in range(3)]
    label = own_label()
    for each in namespaces:
        client.patch(client.get("namespaces", each), {"metadata": {"labels": label}})
    where = {"namespace": namespaces} if chosen == "by name" else {"namespace_selector": label}
    maps, secrets = factory.informer("configmaps", **where), factory.informer("secrets", **where)
    watched = factory.informer_set(["secrets"], **where) if "set" in chosen else secrets
    client.create(secret_in(failing, "shared"))
    client.create(config_map("old", mapped, data={"secret": f"{failing}/shared"}))

    with settled(Scripted(maps).references(watched, "data.secret")) as controller:
        outage = Outage(proxy, clock, f"/{failing}/secrets", 403)
        outage.until(lambda: secrets.status.state == "retrying")
        controller.enqueue(f"{mapped}/old")
        client.create(config_map("beside", failing))
        maps.wait_for_write(client.create(config_map("new", mapped, data={"secret": f"{failing}/shared"})))
        eventually(lambda: f"{failing}/beside" in maps)
        for each in (mapped, other):
            client.create(config_map("free", each))
        controller.wait_for(2)
        assert controller.names == ["free", "free"]

        outage.end()
        outage.until(lambda: len(controller.calls) >= 5)

    assert set(controller.names) == {"free", "old", "new", "beside"}


def test_a_fault_in_one_namespace_holds_cluster_scoped_keys_and_a_long_wait_is_logged_once(
    clock, client, proxy, factory, namespace, caplog
):
    secrets = factory.informer("secrets", namespace=[namespace, new_namespace(client)])
    own = factory.informer("namespaces", field_selector={"metadata.name": "default"})

    def waits():
        return [each for each in problems(caplog) if "keys wait" in each]

    with settled(Scripted(own).watches(secrets, lambda obj: None)) as controller:
        outage = Outage(proxy, clock, f"/{namespace}/secrets", 403)
        outage.until(lambda: secrets.status.state == "retrying")
        controller.enqueue("default")
        eventually(lambda: waits() or clock.advance(5))
        clock.advance(31)
        assert controller.calls == []

        outage.end()
        controller.wait_idle()
        assert controller.names == ["default"]

    [warning] = waits()
    assert f"resource=secrets namespace={namespace}" in warning and "Grant this account" in warning


@pytest.mark.parametrize("watch", ["refused", "silent"])
@pytest.mark.parametrize("taken_over", ["a shard", "the lead"])
def test_a_replica_that_cannot_list_a_namespace_does_not_prune_there_after_a_takeover(
    clock, client, proxy, factory, namespace, watch, taken_over
):
    label = own_label()
    client.patch(client.get("namespaces", namespace), {"metadata": {"labels": label}})
    healthy = client.patch(
        client.get("namespaces", new_namespace(client)), {"metadata": {"labels": label}}
    ).name
    owner = client.create(config_map("owner", namespace, data={"a": "1"}))
    client.create(config_map("elsewhere", healthy))
    maps, secrets = (factory.informer(each, namespace_selector=label) for each in ("configmaps", "secrets"))

    def reconcile(self, key, obj):
        self.prune(obj, keep=[self.ensure(secret(name), obj) for name in obj["data"]])

    factory.wait_for_sync()
    ending = f"/{namespace}/configmaps"
    if watch == "refused":
        outage = Outage(proxy, clock, ending, 403)
        outage.until(lambda: namespace in maps.skipped)
    else:
        proxy.hold_watches(lambda request: request.path.endswith(ending))
        proxy.fail_next(403, times=10**6, match=lambda each: each.path.endswith(ending) and not each.is_watch)
    owner = client.patch(owner, {"data": {"b": "2"}})
    with InformerFactory(client) as direct:
        before = Scripted(direct.informer("configmaps", namespace=namespace), name="sites")
        secrets.wait_for_write([before.ensure(secret(name), owner) for name in "ab"][-1])

    leader = ManualLeadership()
    leader.win()
    shards = Shards(
        "sites", namespace=healthy, client=client, count=1, lease_duration=4000, renew_deadline=3000
    )
    chosen = shards if taken_over == "a shard" else leader
    with shards, Scripted(maps, reconcile, name="sites", leader=chosen).owns(secrets) as controller:
        eventually(lambda: "elsewhere" in controller.names or clock.advance(0.2))
        controller.drain()
        assert "owner" not in controller.names
        with pytest.raises(SyncError, match="/owner waits for the informer of configmaps"):
            controller.wait_idle(3)

    assert [each.name for each in client.list("secrets", namespace)] == ["a", "b"]


@pytest.mark.parametrize(("finds", "goes_on"), [("everything", True), ("by label", True), ("listed", False)])
def test_a_skipped_kind_holds_only_its_mapped_keys_unless_it_was_asked_for_by_name(
    clock, fake_cluster, finds, goes_on
):
    client, label = fake_cluster.client, own_label()
    widgets = Widgets(labels=label).install(client)
    client.create(widgets.body("mapped"))
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        choice = {"everything": {"resources": EVERYTHING}, "listed": {"resources": [widgets.name]}}
        kinds = factory.informer_set(**choice.get(finds, {"crd_selector": label}))
        controller = Scripted(factory.informer("configmaps"))
        with settled(controller.watches(kinds, lambda obj: obj.key if obj.kind == "Widget" else None)):
            outage = Outage(proxy, clock, "/widgets", 403)
            outage.until(lambda: widgets.name in kinds.skipped)
            for name in ("mapped", "free"):
                controller.enqueue(f"default/{name}")
            with pytest.raises(SyncError):
                controller.wait_idle(0.2)
            if goes_on:
                controller.wait_for(1)
            assert controller.names == ["free"] * goes_on

            outage.end()
            outage.until(lambda: len(controller.calls) == 2)


def test_every_key_waits_while_the_namespaces_themselves_cannot_be_followed(
    clock, client, proxy, factory, namespace
):
    label = own_label()
    maps, secrets = (
        factory.informer("configmaps", namespace=namespace),
        factory.informer("secrets", namespace_selector=label),
    )
    seen = []
    with settled(
        Scripted(maps, lambda *_: seen.append(len(secrets))).watches(secrets, lambda obj: None)
    ) as controller:
        outage = Outage(proxy, clock, "/namespaces")
        outage.until(lambda: secrets.status.state == "retrying")
        client.create(secret_in(namespace, "a"))
        client.patch(client.get("namespaces", namespace), {"metadata": {"labels": label}})
        controller.enqueue("a")
        with pytest.raises(SyncError):
            controller.wait_idle(0.2)

        outage.end()
        outage.until(lambda: seen)

    assert seen == [1]


def test_keys_wait_while_a_transform_hangs(clock, client, factory, namespace):
    gate = Gate()
    secrets = factory.informer("secrets", namespace=namespace, transform=lambda body: gate() or body)
    seen = []
    controller = Scripted(
        factory.informer("configmaps", namespace=namespace), lambda *_: seen.append(len(secrets))
    )
    with settled(controller.watches(secrets, lambda obj: None)):
        client.create(secret_in(namespace, "a"))
        gate.wait_until_reached()
        try:
            client.create(secret_in(namespace, "b"))
            eventually(lambda: secrets.status.state == "retrying" or clock.advance(10))
            controller.enqueue("a")
            with pytest.raises(SyncError):
                controller.wait_idle(0.2)
        finally:
            gate.open()
        controller.wait_for(1)

    assert seen == [2]


def test_a_watch_that_is_renewed_costs_a_controller_no_list(fake_cluster):
    factory = InformerFactory(fake_cluster.client, watch_timeout=1)
    with factory, settled(Scripted(factory.informer("configmaps"))) as controller:
        fake_cluster.requests.clear()
        eventually(lambda: len(fake_cluster.requests) >= 2)
        controller.drain()

    assert {each.verb for each in fake_cluster.requests} == {"watch"}


def test_a_reconcile_cannot_read_a_stale_informer_that_its_controller_was_not_given(
    clock, client, proxy, factory, namespace, caplog
):
    secrets, pods = (factory.informer(each, namespace=namespace) for each in ("secrets", "pods"))
    with settled(Scripted(secrets, delete_unless_used(pods))) as controller:
        outage = Outage(proxy, clock, "/pods")
        outage.until(lambda: pods.status.state == "retrying")
        client.create(pod("web", namespace, uses="used"))
        for name in ("used", "unused"):
            client.create(secret_in(namespace, name))
        eventually(
            lambda: "the cache of pods is stale" in caplog.text or not client.list("secrets", namespace)
        )
        assert pods.list() == []  # outside a reconcile, it is the last known state

        proxy.hold_watches(outage.concerns)
        outage.end()
        outage.until(lambda: len(client.list("secrets", namespace)) < 2)
        proxy.heal()
        controller.wait_idle()

    assert [each.name for each in client.list("secrets", namespace)] == ["used"]


def test_what_changed_during_the_list_that_ended_a_fault_is_waited_for_too(
    clock, client, proxy, factory, namespace
):
    secrets, pods = (factory.informer(each, namespace=namespace) for each in ("secrets", "pods"))
    gate = Gate()
    with settled(Scripted(secrets, delete_unless_used(pods)).watches(pods, secret_of)) as controller:
        outage = Outage(proxy, clock, "/pods")
        outage.until(lambda: pods.status.state == "retrying")
        pods.relist()
        outage.end()
        proxy.before_next(lambda request: request.is_watch and outage.concerns(request), gate)
        proxy.hold_watches(outage.concerns)
        clock.advance(31)
        gate.wait_until_reached()  # the list is in, and the watch that follows it is about to open
        client.create(pod("web", namespace, uses="used"))
        secrets.wait_for_write(client.create(secret_in(namespace, "used")))
        gate.open()
        outage.until(lambda: controller.calls)
        proxy.heal()
        controller.wait_idle()

    assert [each.name for each in client.list("secrets", namespace)] == ["used"]


def test_a_key_that_stops_referring_to_a_failing_namespace_waits_no_longer(
    clock, client, proxy, factory, namespace
):
    failing = new_namespace(client)
    maps = factory.informer("configmaps", namespace=namespace)
    secrets = factory.informer("secrets", namespace=[namespace, failing])
    client.create(secret_in(failing, "shared"))
    user = client.create(config_map("user", namespace, data={"secret": f"{failing}/shared"}))

    with settled(Scripted(maps).references(secrets, "data.secret")) as controller:
        outage = Outage(proxy, clock, f"/{failing}/secrets", 403)
        outage.until(lambda: secrets.status.state == "retrying")
        controller.enqueue("user")
        controller.drain()
        maps.wait_for_write(client.patch(user, {"data": {"unrelated": "1"}}))
        controller.drain()
        assert controller.calls == []

        client.patch(user, {"data": {"secret": "local"}})
        controller.wait_for(1)

    assert controller.calls[0][1].at("data.secret") == "local"


@pytest.mark.parametrize("holder", ["informer", "informer_set"])
def test_a_reconcile_cannot_read_another_namespace_whose_watch_is_failing(
    clock, client, proxy, factory, namespace, caplog, holder
):
    failing, seen = new_namespace(client), []
    secrets = factory.informer("secrets", namespace=[namespace, failing])
    watched = (
        secrets if holder == "informer" else factory.informer_set(["secrets"], namespace=[namespace, failing])
    )

    def reconcile(self, key, obj):
        seen.append([each.name for each in watched.list(obj["data"]["from"])])

    controller = Scripted(factory.informer("configmaps", namespace=namespace), reconcile)
    with settled(controller.watches(watched, lambda obj: None)):
        outage = Outage(proxy, clock, f"/{failing}/secrets", 403)
        outage.until(lambda: secrets.status.state == "retrying")
        client.create(secret_in(failing, "new"))
        client.create(config_map("copy", namespace, data={"from": failing}))
        eventually(lambda: seen or "the cache of secrets is stale" in caplog.text)
        assert seen == [] and "watches()" not in caplog.text.rpartition("is stale")[2]

        outage.end()
        outage.until(lambda: seen)

    assert seen[0] == ["new"]
