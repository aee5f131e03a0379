"""`namespace_selector`: namespaces that come and go."""

import threading

import pytest

from informer import SyncError, adopt, finalizers
from tests.support.controllers import FINALIZER, Scripted
from tests.support.kinds import Account, filled, kinds_of, names, own_label, recorded, uninstall
from tests.support.objects import ManualLeadership, Recorder, config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


class Tenants:
    def __init__(self, client):
        self.client, self.label = client, own_label()

    def new(self, *objects, selected=True, name=None):
        if name is None:
            name = new_namespace(self.client)
        else:
            self.client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        for each in objects:
            self.client.create(config_map(each, name, labels=self.label))
        self.select(name, selected)
        return name

    def select(self, name, selected=True):
        labels = self.label if selected else dict.fromkeys(self.label)
        self.client.patch(self.client.get("namespaces", name), {"metadata": {"labels": labels}})

    def delete(self, name):
        self.client.delete(self.client.get("namespaces", name))
        eventually(lambda: name not in names(self.client.list("namespaces")), timeout=60)

    def informer(self, factory, kind="configmaps"):
        return factory.informer(kind, namespace_selector=self.label, label_selector=self.label)


@pytest.fixture
def tenants(fake_cluster):
    return Tenants(fake_cluster.client)


def test_namespaces_join_with_a_replay_leave_by_filter_and_are_deleted_for_real(cluster, factory_for):
    tenants = Tenants(cluster.client)
    first, later = tenants.new("a"), tenants.new("b", selected=False)
    informer = tenants.informer(factory_for(cluster))
    recorder = recorded(informer)
    assert (informer.namespaces, informer.skipped) == ([first], {})

    tenants.select(later)
    recorder.wait_for(2)
    eventually(lambda: informer.namespaces == sorted([first, later]))
    tenants.select(first, False)
    recorder.wait_for(3)
    # Held until its object's delete has come: the two watches have no order, and it could overtake that.
    held = finalizers.add(cluster.client, cluster.client.get("namespaces", later), FINALIZER)
    cluster.client.delete(held)

    assert recorder.wait_for(4) == [
        ("ADDED", "a", "replay"),
        ("ADDED", "b", "replay"),
        ("DELETED", "a", "filter"),
        ("DELETED", "b", "watch"),
    ]
    finalizers.remove(cluster.client, cluster.client.get("namespaces", later), FINALIZER)
    eventually(lambda: informer.namespaces == [])
    assert (informer.status.state, informer.list()) == ("watching", [])


def test_a_namespace_whose_deletion_overtakes_its_objects_deletes_them_by_relist(
    fake_cluster, tenants, factory_for
):
    name = tenants.new("a")
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        proxy.fail_next(500, times=1000, match=lambda request: request.is_watch and name in request.path)
        recorder = recorded(informer := tenants.informer(factory))

        tenants.delete(name)

        eventually(lambda: informer.namespaces == [])
        assert recorder.wait_for(2) == [("ADDED", "a", "replay"), ("DELETED", "a", "relist")]


def test_what_happens_to_namespaces_during_an_outage_is_told_apart_afterwards(
    fake_cluster, tenants, factory_for
):
    relabelled, deleted, remade = tenants.new("relabelled"), tenants.new("deleted"), tenants.new("old")
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        recorder = recorded(informer := tenants.informer(factory))
        proxy.partition()
        proxy.cut()
        tenants.select(relabelled, False)
        tenants.delete(deleted)
        tenants.delete(remade)
        tenants.new("new", name=remade)
        fake_cluster.expire_history()

        proxy.heal()

        assert sorted(recorder.wait_for(7)[3:]) == [
            ("ADDED", "new", "relist"),
            ("DELETED", "deleted", "relist"),
            ("DELETED", "old", "relist"),
            ("DELETED", "relabelled", "filter"),
        ]
        eventually(lambda: informer.namespaces == [remade])


def test_a_namespace_that_cannot_be_read_is_skipped_with_the_reason_and_retried(
    real_cluster, factory_for, complaints
):
    tenants, account = Tenants(real_cluster.client), Account(real_cluster)
    readable, forbidden = tenants.new("a"), tenants.new("b")
    account.grant("namespaces")
    account.grant("configmaps", readable)

    informer = tenants.informer(factory_for(account.client))

    assert (names(informer), informer.namespaces, list(informer.skipped)) == (["a"], [readable], [forbidden])
    assert f'"list" and "watch" on configmaps in "{forbidden}"' in informer.skipped[forbidden]
    recorder = recorded(informer)
    account.grant("configmaps", forbidden)
    assert recorder.wait_for(2)[1] == ("ADDED", "b", "replay")
    eventually(lambda: informer.skipped == {})
    assert len(complaints(forbidden)) == 1


def test_a_namespace_whose_list_hangs_holds_up_the_sync_only_for_a_while(
    clock, fake_cluster, tenants, factory_for
):
    fine, hanging, free = tenants.new("a"), tenants.new("b"), threading.Event()
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy, sync_timeout=None) as factory:
        proxy.before_next(lambda request: hanging in request.path, lambda: free.wait(60))
        informer = tenants.informer(factory)
        try:
            eventually(lambda: informer.namespaces == [fine])
            assert not informer.synced

            clock.advance(21)

            eventually(lambda: informer.synced)
            assert "has not answered" in informer.skipped[hanging]
        finally:
            free.set()
        eventually(lambda: names(informer) == ["a", "b"] and not informer.skipped)


@pytest.mark.parametrize("holder", ["informer", "informer_set"])
def test_without_the_right_to_list_namespaces_it_never_passes_for_empty(
    real_cluster, factory_for, complaints, holder
):
    factory, kinds = (
        factory_for(Account(real_cluster).client),
        "configmaps" if holder == "informer" else ["configmaps"],
    )

    view = getattr(factory, holder)(kinds, namespace_selector="a=b")

    eventually(lambda: complaints("namespaces cannot be followed"))
    with pytest.raises(SyncError, match='"list" and "watch" on namespaces across the cluster'):
        view.wait_for_sync(0)


def test_a_new_leaders_catch_up_covers_the_namespaces(fake_cluster, tenants, factory_for):
    leaving, joining, leader = (
        tenants.new("leaving"),
        tenants.new("joining", selected=False),
        ManualLeadership(),
    )
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        informer = tenants.informer(factory)
        subscription = informer.add_handler(recorder := Recorder(), leader=leader)
        eventually(lambda: sum(each.is_watch for each in proxy.requests) == 2)
        proxy.silence_watches()
        tenants.select(leaving, False)
        tenants.select(joining)

        leader.win()

        subscription.wait_for_sync()
        assert recorder.story == [("ADDED", "joining", "replay")]


def test_a_namespace_whose_rights_have_gone_does_not_keep_a_new_leader_from_the_others(
    fake_cluster, tenants, factory_for
):
    tenants.new("a")
    revoked, leader = tenants.new("b"), ManualLeadership()
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        informer = tenants.informer(factory)
        subscription = informer.add_handler(Recorder(), leader=leader)
        eventually(lambda: sum(each.is_watch for each in proxy.requests) == 3)
        proxy.fail_next(403, times=10**6, match=lambda request: revoked in request.path)

        leader.win()

        subscription.wait_for_sync()
        assert (list(informer.skipped), names(informer)) == ([revoked], ["a", "b"])


@pytest.mark.parametrize("moment", ["in a term", "between terms"])
def test_relabelling_takes_the_finalizer_off_and_never_looks_like_a_deletion(cluster, factory_for, moment):
    tenants, leader, client = Tenants(cluster.client), ManualLeadership(), cluster.client
    namespace = tenants.new("a")
    informer = factory_for(cluster).informer("configmaps", namespace_selector=tenants.label)
    leader.win()
    with Scripted(informer, finalizer=FINALIZER, leader=leader) as controller:
        eventually(lambda: client.get("configmaps", "a", namespace).finalizers)
        controller.wait_idle()
        if moment == "between terms":
            leader.lose()

        tenants.select(namespace, False)
        eventually(lambda: informer.namespaces == [])
        if moment == "between terms":
            leader.win()

        eventually(lambda: not client.get("configmaps", "a", namespace).finalizers)
        controller.wait_idle()
    assert controller.finalized == []


def test_a_deleted_namespace_has_its_objects_finalized(fake_cluster, tenants, factory):
    namespace = tenants.new("a")
    with Scripted(tenants.informer(factory), finalizer=FINALIZER) as controller:
        controller.wait_idle()

        tenants.delete(namespace)

    assert set(names(controller.finalized)) == {"a"}


@pytest.mark.parametrize("holder", ["informer", "informer_set"])
def test_a_key_waits_until_each_informer_has_listed_its_namespace(fake_cluster, tenants, factory_for, holder):
    client, namespace, free = fake_cluster.client, tenants.new("owner", selected=False), threading.Event()
    child = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "child"}}
    client.create(adopt(child, client.get("configmaps", "owner", namespace)))
    seen = []
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        kinds = "secrets" if holder == "informer" else ["secrets"]
        owners, secrets = (
            tenants.informer(factory),
            getattr(factory, holder)(kinds, namespace_selector=tenants.label),
        )
        proxy.before_next(lambda request: request.path.endswith("/secrets"), lambda: free.wait(60))
        with Scripted(owners, lambda self, key, obj: seen.append(names(secrets))).owns(secrets) as controller:
            controller.wait_idle()
            try:
                tenants.select(namespace)
                eventually(lambda: len(owners))
                controller.drain()
                controller.drain()
            finally:
                free.set()
            controller.wait_for(1)

    assert seen[0] == ["child"]


def test_a_child_in_a_namespace_that_the_reconcile_has_just_made_is_made_once(
    fake_cluster, tenants, factory_for
):
    client = fake_cluster.client
    client.create(config_map("owner"))

    def reconcile(self, key, obj):
        if not secrets.list():
            metadata = {"generateName": "tenant-", "labels": tenants.label}
            home = self.client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
            self.client.create(
                {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s", "namespace": home.name}}
            )
        if len(self.calls) < 3:
            self.enqueue(key)

    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        secrets = factory.informer("secrets", namespace_selector=tenants.label)
        proxy.delay_watches(0.2)
        with Scripted(factory.informer("configmaps"), reconcile).owns(secrets) as controller:
            controller.wait_for(3)

    assert len(client.list("secrets")) == 1


def test_a_set_follows_kinds_and_namespaces_together(fake_cluster, tenants, factory):
    client, label = fake_cluster.client, own_label()
    widgets, namespace = filled(client, "elsewhere", labels=label), tenants.new(selected=False)
    client.create(widgets.body("w", namespace))
    kinds = factory.informer_set(crd_selector=label, namespace_selector=tenants.label)
    recorder = recorded(kinds)

    for count, selected in enumerate([True, False], start=1):
        tenants.select(namespace, selected)
        recorder.wait_for(count)
    assert recorder.story == [("ADDED", "w", "replay"), ("DELETED", "w", "filter")]

    uninstall(client, widgets)
    eventually(lambda: kinds_of(kinds) == [])


def test_equal_selectors_share_an_informer_and_all_share_one_watch_of_namespaces(fake_cluster, factory):
    informer = factory.informer("configmaps", namespace_selector="a=b")

    assert factory.informer("configmaps", namespace_selector={"a": "b"}) is informer
    assert factory.informer("configmaps", namespace_selector="a=c") is not informer
    factory.wait_for_sync()
    assert sum(each.resource == "namespaces" and each.verb == "list" for each in fake_cluster.requests) == 1
    assert factory.informer("secrets").namespaces is None
    assert factory.informer("secrets", namespace=["b", "a"]).namespaces == ["a", "b"]


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [("pods", {"namespace": "default"}, "not both"), ("nodes", {}, "leave out `namespace_selector`")],
)
def test_a_selector_that_cannot_apply_is_refused(factory, kind, options, words):
    with pytest.raises(ValueError, match=words):
        factory.informer(kind, namespace_selector="a=b", **options)


def test_a_set_names_a_kind_that_is_forbidden_in_one_namespace(fake_cluster, tenants, factory_for):
    tenants.new("a")
    closed = tenants.new("b")
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        proxy.fail_next(403, times=10**6, match=lambda each: each.path.endswith(f"/{closed}/configmaps"))
        kinds = factory.informer_set(["configmaps"], namespace_selector=tenants.label)

        assert "b" not in names(kinds.list())
        assert list(kinds.skipped) == ["configmaps"] and closed in kinds.skipped["configmaps"]
