"""Which kinds a set holds, and what its handlers and indexes see of them."""

import pytest

from informer import EVERYTHING, SyncError, UnknownResource
from tests.support.kinds import (
    Account,
    filled,
    kinds_of,
    names,
    own_label,
    recorded,
    relabel,
    serve_only,
    uninstall,
)
from tests.support.objects import Gate, Widgets, config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "exactly one"),
        ({"resources": ["pods"], "crd_selector": "a=b"}, ValueError, "exactly one"),
        ({"resources": []}, ValueError, "is empty"),
        ({"resources": "pods"}, TypeError, "is a list"),
        ({"resources": EVERYTHING, "exclude": "pods"}, TypeError, "is a list"),
        ({"crd_selector": "a in ("}, ValueError, "selector"),
        ({"resources": ["pods"], "namespace": []}, ValueError, "all or none"),
        ({"resources": ["podz"], "optional": False}, UnknownResource, "Did you mean pods"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(factory, arguments, error, message):
    with pytest.raises(error, match=message):
        factory.informer_set(**arguments)


def test_a_list_of_kinds_has_one_cache_in_which_equal_names_do_not_clash(fake_cluster, factory):
    widgets = filled(fake_cluster.client, "same")
    same = fake_cluster.client.create(config_map("same"))
    kinds = factory.informer_set(["cm", "ConfigMap", widgets.name], field_selector="metadata.name=same")
    kinds.add_index("name", "metadata.name")

    assert sorted(obj.kind for obj in kinds.by_index("name", "same")) == ["ConfigMap", "Widget"]
    assert kinds_of(kinds) == ["configmaps", widgets.name]
    fake_cluster.client.delete(same)
    eventually(lambda: [obj.kind for obj in kinds.list()] == ["Widget"])


def test_a_listed_kind_is_skipped_until_it_is_installed_and_after_it_goes(
    fake_cluster, factory, either_discovery
):
    widgets = Widgets()
    kinds = factory.informer_set(["pods", widgets.name])
    kinds.wait_for_sync()
    assert kinds_of(kinds) == ["pods"]
    assert "serves no resource" in kinds.skipped[widgets.name]

    widgets.install(fake_cluster.client)
    eventually(lambda: kinds_of(kinds) == ["pods", widgets.name] and not kinds.skipped)

    uninstall(fake_cluster.client, widgets)
    eventually(lambda: kinds_of(kinds) == ["pods"] and widgets.name in kinds.skipped)


def test_a_name_keeps_its_kind_when_one_comes_that_it_fits_better(fake_cluster, factory):
    first, better, sentinel = Widgets(), Widgets(), Widgets()
    first.crd["spec"]["names"]["shortNames"] = ["zed"]
    better.crd["spec"]["names"] = {"plural": "zeds", "singular": "zed", "kind": "Zed"}
    better.name = better.crd["metadata"]["name"] = f"zeds.{better.group}"
    first.install(fake_cluster.client)
    kinds = factory.informer_set(["zed", sentinel.name])
    kinds.wait_for_sync()

    better.install(fake_cluster.client)
    sentinel.install(fake_cluster.client)

    eventually(lambda: sentinel.name in kinds_of(kinds))
    assert set(kinds._cache.scope.members) == {first.name, sentinel.name}
    uninstall(fake_cluster.client, first)
    eventually(lambda: kinds_of(kinds) == [sentinel.name, better.name])


def test_everything_is_what_can_be_watched_but_events_and_the_excluded(fake_cluster, factory):
    widgets = filled(fake_cluster.client, "a", versions=("v1beta1", "v1"))
    kinds = factory.informer_set(EVERYTHING, exclude=["Secret", "deploy"], metadata_only=True)
    kinds.wait_for_sync()

    held = set(kinds_of(kinds))
    assert {"pods", "namespaces", widgets.name} <= held
    assert not {"events", "events.events.k8s.io", "secrets", "deployments.apps"} & held
    assert [obj.api_version for obj in kinds if obj.kind == "Widget"] == [f"{widgets.group}/v1"]
    assert kinds.skipped == {}


def test_with_a_namespace_only_listed_cluster_scoped_kinds_join(fake_cluster, factory):
    namespace = new_namespace(fake_cluster.client)
    fake_cluster.client.create(config_map("inside", namespace))
    fake_cluster.client.create(config_map("outside"))

    everything = factory.informer_set(EVERYTHING, namespace=namespace)
    listed = factory.informer_set(["configmaps", "namespaces"], namespace=namespace)

    assert names(everything) == ["inside"]
    assert {"inside", namespace} <= set(names(listed))
    assert "outside" not in names(listed)


def test_a_set_follows_the_labels_of_crds(cluster, factory_for):
    label = own_label()
    widgets = filled(cluster.client, "a")
    kinds = factory_for(cluster).informer_set(crd_selector=label)
    recorder = recorded(kinds)
    assert kinds.resources == []

    relabel(cluster.client, widgets, label)
    recorder.wait_for(1)
    relabel(cluster.client, widgets, dict.fromkeys(label))

    assert recorder.wait_for(2) == [("ADDED", "a", "replay"), ("DELETED", "a", "filter")]
    eventually(lambda: kinds.resources == [])


def test_a_selected_crd_that_serves_nothing_is_skipped(fake_cluster, factory):
    label = own_label()
    widgets = Widgets(labels=label)
    widgets.crd["spec"]["versions"][0]["served"] = False
    fake_cluster.client.create(widgets.crd)

    kinds = factory.informer_set(crd_selector=label)
    kinds.wait_for_sync()

    assert list(kinds.skipped) == [widgets.name]


def test_a_selector_of_crds_that_cannot_be_read_never_passes_for_no_kinds(fake_cluster, factory):
    fake_cluster.fail_next(403, times=1000, resource="customresourcedefinitions")
    kinds = factory.informer_set(crd_selector="a=b")
    eventually(lambda: "403" in kinds._cache.why_behind())

    with pytest.raises(SyncError, match=r"the CRDs cannot be read.*Grant"):
        kinds.wait_for_sync(0.01)


def test_the_labels_of_crds_are_polled_by_an_account_that_may_only_list_them(
    real_cluster, factory_for, quick_polls
):
    label, account = own_label(), Account(real_cluster)
    widgets = Widgets().install(real_cluster.client)
    account.grant("customresourcedefinitions.apiextensions.k8s.io", verbs=["list"])
    account.grant(widgets.name)
    kinds = factory_for(account.client).informer_set(crd_selector=label)
    kinds.wait_for_sync()

    for labels, expected in ((label, [widgets.name]), (dict.fromkeys(label), [])):
        relabel(real_cluster.client, widgets, labels)
        eventually(lambda expected=expected: kinds_of(kinds) == expected)


def test_a_set_moves_to_a_newly_preferred_version_with_no_delete(fake_cluster, factory):
    widgets = Widgets(versions=("v1beta1", "v1"))
    versions = widgets.crd["spec"]["versions"]
    versions[1]["served"] = False
    fake_cluster.client.create(widgets.install(fake_cluster.client).body("a"))
    kinds = factory.informer_set([widgets.name])
    recorder = recorded(kinds)

    versions[1]["served"] = True
    fake_cluster.client.patch(widgets.crd, {"spec": {"versions": versions}})

    assert recorder.wait_for(2) == [("ADDED", "a", "replay"), ("MODIFIED", "a", "relist")]
    assert [resource.version for resource in kinds.resources] == ["v1"]


def test_old_discovery_does_not_send_a_kind_back_to_a_version_that_has_gone(
    fake_cluster, factory, monkeypatch
):
    monkeypatch.setattr("informer._informers.kinds.POLL_SECONDS_WITHOUT_CRDS", 3600)
    fake_cluster.fail_next(403, times=1000, resource="customresourcedefinitions", method="GET")
    widgets = Widgets(versions=("v1beta1", "v1"))
    widgets.crd["spec"]["versions"][1]["served"] = False
    fake_cluster.client.create(widgets.install(fake_cluster.client).body("a"))
    kinds = factory.informer_set([widgets.name])
    recorder = recorded(kinds)

    serve_only(fake_cluster.client, widgets, "v1")
    recorder.wait_for(2)
    fake_cluster.requests.clear()
    for count, name in enumerate("bcd", start=3):
        fake_cluster.client.create(widgets.body(name))
        recorder.wait_for(count)

    assert [each.path for each in fake_cluster.requests if "v1beta1" in each.path] == []


def test_old_discovery_does_not_bring_back_a_kind_that_was_found_gone(
    fake_cluster, factory, monkeypatch, complaints
):
    label, gate = own_label(), Gate()
    widgets = filled(fake_cluster.client, "a", labels=label)
    kinds = factory.informer_set(crd_selector=label)
    kinds.wait_for_sync()
    monkeypatch.setattr(kinds._cache.scope.monitor, "_poll_crds", gate)  # holds it between two readings
    kinds._cache.scope.monitor.refresh()
    gate.wait_until_reached()
    try:
        uninstall(fake_cluster.client, widgets)
        eventually(lambda: kinds._cache.scope.members == {})
        widgets.crd["spec"]["versions"][0]["served"] = False  # as a CRD is for a moment after it is made
        fake_cluster.client.create(widgets.crd)

        eventually(lambda: widgets.name in kinds.skipped or kinds._cache.scope.members)
        assert (kinds._cache.scope.members, len(complaints("no longer served"))) == ({}, 1)
    finally:
        gate.open()


def test_a_set_shares_informers_and_never_stops_one_that_another_holds(fake_cluster, factory):
    label = own_label()
    widgets = filled(fake_cluster.client, "a", labels=label)
    mine = factory.informer(widgets.name)
    first, second = (factory.informer_set(crd_selector=label) for _ in range(2))
    first.add_index("size", "spec.size")
    factory.wait_for_sync()
    assert first._cache.scope.informers() == second._cache.scope.informers() == [mine]

    first.stop()
    relabel(fake_cluster.client, widgets, dict.fromkeys(label))
    eventually(lambda: second.resources == [])

    mine.wait_for_write(fake_cluster.client.create(widgets.body("b")))
    mine.add_index("size", "metadata.name")  # the set's index has left no trace
    factory.remove(mine)
    assert mine.status.state == "stopped"


def test_a_caller_cannot_remove_the_hold_of_a_set(fake_cluster, factory):
    kinds = factory.informer_set(["secrets"])
    kinds.wait_for_sync()
    secrets = factory.informer("secrets")

    factory.remove(secrets)
    factory.remove(secrets)

    assert secrets.status.state != "stopped"
    kinds.stop()
    assert secrets.status.state == "stopped"


def test_a_set_is_not_synced_by_a_shared_informer_that_has_yet_to_read_its_new_kind(
    fake_cluster, factory_for
):
    widgets = Widgets()
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        factory.informer(widgets.name, optional=True).wait_for_sync()
        proxy.fail_next(429, times=1000, match=lambda request: request.path.endswith("/widgets"))
        fake_cluster.install_crd(widgets.crd)
        fake_cluster.client.create(widgets.body("a"))
        eventually(lambda: sum(request.path.endswith("/widgets") for request in proxy.requests) >= 2)
        proxy.forget_faults()

        assert names(factory.informer_set([widgets.name])) == ["a"]


def test_a_stopped_set_tells_its_handlers_nothing_and_cannot_be_read(fake_cluster, factory):
    widgets = filled(fake_cluster.client, "a")
    kinds = factory.informer_set([widgets.name])
    recorder = recorded(kinds)

    kinds.stop()
    kinds.stop()

    assert recorder.story == [("ADDED", "a", "replay")]
    with pytest.raises(SyncError, match="stopped"):
        kinds.list()
    assert factory._pool.informers() == []


def test_an_index_entry_goes_in_each_of_four_ways_without_a_call_for_a_delete(fake_cluster, factory_for):
    client, calls = fake_cluster.client, []
    widgets = Widgets().install(client)
    client.create(widgets.body("uninstalled", labels={"team": "uninstalled"}))
    made = {
        name: client.create(config_map(name, labels={"team": name})) for name in ("deleted", "missed", "none")
    }

    def team(obj):
        calls.append(obj.name)
        return obj.labels.get("team")

    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        kinds = factory.informer_set(EVERYTHING, namespace="default", metadata_only=True)
        kinds.add_index("team", team)

        def wait_for_teams(*teams):
            eventually(lambda: sorted(kinds.index_values("team")) == list(teams))

        wait_for_teams("deleted", "missed", "none", "uninstalled")
        calls.clear()
        client.delete(made["deleted"])
        wait_for_teams("missed", "none", "uninstalled")

        client.patch(made["none"], {"metadata": {"labels": None}})
        wait_for_teams("missed", "uninstalled")

        uninstall(client, widgets)
        wait_for_teams("missed")

        proxy.silence_watches()
        proxy.hold_watches()
        client.delete(made["missed"])
        fake_cluster.expire_history()
        proxy.cut()
        proxy.heal()
        wait_for_teams()

        assert calls == ["none"]
        eventually(lambda: kinds._cache.store._indexes["team"].buckets == {})


def test_a_renewed_watch_does_not_wake_a_set(fake_cluster, factory):
    kinds = factory.informer_set(["pods"])
    kinds.wait_for_sync()
    pods, wakeups = factory.informer("pods")._cache, []

    def watches():
        return sum(each.verb == "watch" and each.resource == "pods" for each in fake_cluster.requests)

    def renew_twice():
        enough = watches() + 2
        eventually(lambda: pods.scope.reconnect() or watches() >= enough)

    renew_twice()
    with pods.state_changes.listening(lambda: wakeups.append(True)):
        renew_twice()

    assert not any(wakeups)
