"""A plain informer whose kind is not there yet, goes, returns, or changes its version."""

import pytest

from informer import ApiError, UnknownResource
from informer._runtime import retry
from tests.support.kinds import Account, filled, names, own_label, recorded, serve_only, uninstall
from tests.support.objects import Widgets
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def test_an_informer_delivers_the_last_deletes_turns_absent_and_resumes(
    cluster, factory_for, complaints, caplog
):
    widgets = filled(cluster.client, "old")
    informer = factory_for(cluster).informer(widgets.name)
    informer.add_index("size", "spec.size")
    recorder = recorded(informer)
    informer.wait_for_write(cluster.client.patch(widgets.body("old"), {"spec": {"size": 2}}))
    caplog.clear()  # a busy server turns away the first watches of a new kind

    uninstall(cluster.client, widgets)
    eventually(lambda: informer.status.state == "absent")

    assert (informer.list(), informer.index_values("size"), informer.status.last_error) == ([], [], None)
    assert ["no longer served" in line for line in complaints(widgets.name)] == [True]
    widgets.install(cluster.client)
    cluster.client.create(widgets.body("new"))
    story = [(type, name) for type, name, _ in recorder.wait_for(4)]
    assert story == [("ADDED", "old"), ("MODIFIED", "old"), ("DELETED", "old"), ("ADDED", "new")]


def test_an_optional_kind_is_synced_and_empty_until_it_comes(fake_cluster, factory, complaints):
    widgets = Widgets()
    informer = factory.informer(widgets.name, optional=True)
    recorder = recorded(informer)
    eventually(lambda: informer.status.state == "absent")
    assert informer.list() == []
    assert informer.get("default/a") is None
    with pytest.raises(UnknownResource, match="has not been installed"):
        _ = informer.resource

    fake_cluster.client.create(widgets.install(fake_cluster.client).body("a"))

    assert recorder.wait_for(1)[0][:2] == ("ADDED", "a")
    assert informer.resource.kind == "Widget"
    assert factory.informer(f"Widget.{widgets.group}") is informer
    assert complaints() == []


def test_a_kind_that_is_not_installed_is_an_error_unless_optional(factory):
    with pytest.raises(UnknownResource, match="install its CRD"):
        factory.informer(Widgets().name)


def test_a_caller_who_has_seen_an_optional_kind_spares_it_the_wait_for_a_poll(
    fake_cluster, factory, monkeypatch
):
    monkeypatch.setattr("informer._informers.kinds.POLL_SECONDS_WITHOUT_CRDS", 3600)
    fake_cluster.fail_next(403, times=1000, resource="customresourcedefinitions", method="GET")
    widgets = Widgets()
    informer = factory.informer(widgets.name, optional=True)
    eventually(lambda: (monitor := factory._pool.kinds.running) and monitor.mapper)
    fake_cluster.client.create(widgets.install(fake_cluster.client).body("a"))

    assert factory.informer(widgets.name) is informer

    eventually(lambda: names(informer) == ["a"])


def test_an_account_that_may_not_watch_crds_finds_an_install_by_polling(
    real_cluster, factory_for, quick_polls
):
    widgets, account = Widgets(), Account(real_cluster)
    account.grant(widgets.name)
    informer = factory_for(account.client).informer(widgets.name, optional=True)
    eventually(lambda: informer.status.state == "absent")

    widgets.install(real_cluster.client)

    eventually(lambda: informer.status.state == "watching")
    assert not account.may("watch", "customresourcedefinitions.apiextensions.k8s.io")


def test_a_change_of_version_is_not_a_delete(cluster, factory_for, complaints):
    widgets = Widgets(versions=("v1beta1", "v1"))
    widgets.crd["spec"]["versions"][1]["served"] = False
    cluster.client.create(widgets.install(cluster.client).body("a"))
    informer = factory_for(cluster).informer(widgets.name)
    recorder = recorded(informer)

    serve_only(cluster.client, widgets, "v1")

    assert recorder.wait_for(2) == [("ADDED", "a", "replay"), ("MODIFIED", "a", "relist")]
    assert informer.resource.version == "v1"
    assert informer.get("default/a").api_version == f"{widgets.group}/v1"
    assert complaints("no longer served") == []


def test_a_named_version_that_is_no_longer_served_keeps_its_cache(fake_cluster, factory):
    widgets = filled(fake_cluster.client, "a", versions=("v1beta1", "v1"))
    informer = factory.informer(f"widgets.v1beta1.{widgets.group}")
    informer.wait_for_sync()

    serve_only(fake_cluster.client, widgets, "v1")

    eventually(lambda: getattr(informer.status.last_error, "status", None) == 404)
    assert (informer.resource.version, names(informer)) == ("v1beta1", ["a"])


def test_a_404_alone_is_not_an_uninstall(fake_cluster, factory, either_discovery):
    widgets = filled(fake_cluster.client, "a")
    recorder = recorded(factory.informer(widgets.name))

    fake_cluster.fail_next(404, times=2, resource="widgets", method="GET")
    fake_cluster.drop_watches()
    fake_cluster.client.create(widgets.body("b"))

    assert [entry[:2] for entry in recorder.wait_for(2)] == [("ADDED", "a"), ("ADDED", "b")]


@pytest.mark.parametrize(("path", "status"), [("/apis", 500), ("/apis/{}/v1", 503), ("/apis/{}/v1", 404)])
def test_a_404_while_discovery_fails_is_not_an_uninstall(
    fake_cluster, factory_for, monkeypatch, path, status
):
    monkeypatch.setattr("informer._client.discovery._AGGREGATED", "application/json")
    widgets = filled(fake_cluster.client, "a")
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        informer = factory.informer(widgets.name)
        recorder = recorded(informer)

        def discovery(request):
            return request.path == path.format(widgets.group)

        proxy.fail_next(status, times=1000, match=discovery)
        proxy.fail_next(404, times=1000, match=lambda request: request.path.endswith("/widgets"))
        proxy.requests.clear()
        proxy.cut()
        eventually(lambda: sum(map(discovery, proxy.requests)) >= 2)
        proxy.forget_faults()
        fake_cluster.client.create(widgets.body("b"))

        assert [entry[:2] for entry in recorder.wait_for(2)] == [("ADDED", "a"), ("ADDED", "b")]


def test_an_uninstall_that_takes_the_rights_along_is_noticed(real_cluster, factory_for, monkeypatch):
    monkeypatch.setattr(retry, "LASTING_REFUSAL", 0.2)
    widgets, account = filled(real_cluster.client, "a"), Account(real_cluster)
    binding = account.grant(widgets.name)
    factory = factory_for(account.client)
    informer, kinds = factory.informer(widgets.name), factory.informer_set([widgets.name])
    factory.wait_for_sync()

    real_cluster.client.delete(binding)
    eventually(lambda: not account.may("watch", widgets.name))
    uninstall(real_cluster.client, widgets)

    eventually(lambda: informer.status.state == "absent" and kinds.resources == [])
    assert informer.list() == kinds.list() == []


def test_rights_that_go_alone_do_not_empty_the_cache(fake_cluster, factory, monkeypatch):
    monkeypatch.setattr(retry, "LASTING_REFUSAL", 0)
    widgets = filled(fake_cluster.client, "a")
    informer = factory.informer(widgets.name)
    informer.wait_for_sync()

    fake_cluster.fail_next(403, times=1000, resource="widgets")
    fake_cluster.drop_watches()

    eventually(lambda: isinstance(error := informer.status.last_error, ApiError) and error.status == 403)
    assert names(informer) == ["a"]


def test_a_crd_made_anew_while_the_connection_is_down_ends_with_the_right_cache(
    real_cluster, proxy, factory_for
):
    client, label = real_cluster.client, own_label()
    widgets = filled(client, "lost", "reused", labels=label)
    factory = factory_for(proxy)
    views = factory.informer(widgets.name), factory.informer_set(crd_selector=label, metadata_only=True)
    recorders = [recorded(view) for view in views]
    for view in views:
        view.add_index("uid", "metadata.uid")

    proxy.partition()
    proxy.silence_watches()
    uninstall(client, widgets)
    widgets.install(client)
    uids = sorted(client.create(widgets.body(name)).uid for name in ("reused", "new"))
    proxy.cut()
    proxy.heal()

    for view, recorder in zip(views, recorders, strict=True):
        assert sorted(entry[:2] for entry in recorder.wait_for(6)[2:]) == [
            ("ADDED", "new"),
            ("ADDED", "reused"),
            ("DELETED", "lost"),
            ("DELETED", "reused"),
        ]
        assert sorted(view.index_values("uid")) == sorted(obj.uid for obj in view) == uids
