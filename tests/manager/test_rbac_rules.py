"""Which parts `rbac_rules` covers, and the form of its rules. A real server proves the rights elsewhere."""

import contextlib

import pytest

from informer import (
    EVERYTHING,
    Client,
    Controller,
    InformerError,
    InformerFactory,
    LeaderElector,
    Shards,
    UnknownResource,
    monitoring,
)
from informer._client import rights
from tests.support.objects import Widgets, config_map
from tests.support.rights import rights_in

LEASES = "leases.coordination.k8s.io"
EVENTS = {"create events", "patch events"}
ELECTOR = {f"create {LEASES}", *(f"{verb} {LEASES} boss" for verb in ("get", "list", "update", "watch"))}


class Idle(Controller):
    def reconcile(self, key, obj):
        pass


@pytest.fixture
def factory(fake_cluster):
    with InformerFactory() as factory:
        yield factory


def needs(*parts):
    return rights_in(monitoring.rbac_rules(*parts))


def watching(*kinds):
    return {f"{verb} {kind}" for kind in kinds for verb in ("list", "watch")}


def test_rules_are_merged_and_sorted_and_outlast_the_parts(factory):
    for kind in ("deploy", "svc", "cm", "pods"):
        factory.informer(kind)
    factory.client.list("cm")
    factory.client.delete(factory.client.create(config_map("a", "default")))
    factory.stop()

    assert monitoring.rbac_rules(factory) == [
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["create", "delete", "list", "watch"]},
        {"apiGroups": [""], "resources": ["pods", "services"], "verbs": ["list", "watch"]},
        {"apiGroups": ["apps"], "resources": ["deployments"], "verbs": ["list", "watch"]},
    ]


def test_a_controller_covers_only_its_own_informers_options_and_calls_even_if_it_never_ran(factory):
    factory.informer("pods")
    factory.client.list("nodes")
    options = {"finalizer": "example.com/a", "condition": "Ready", "leader": LeaderElector("boss")}
    controller = Idle(factory.informer("services"), name="test", **options)
    controller.owns(factory.informer("secrets"))
    controller.client.list("namespaces")

    writes = {"get services", "patch services", "patch services/status"}
    own = watching("services", "secrets") | writes | EVENTS | ELECTOR | {"list namespaces"}
    assert needs(controller) == own
    assert needs(factory) == own | watching("pods") | {"list nodes"}


def test_an_informer_a_handler_and_a_stream_cover_their_cache_its_fetches_and_its_leaders(factory):
    factory.informer("pods")
    secrets = factory.informer("secrets", metadata_only=True)
    assert needs(secrets) == watching("secrets")

    handler = secrets.add_handler(lambda delta: None, leader=LeaderElector("boss"))
    assert secrets.fetch("default/absent") is None

    with secrets.deltas() as stream:
        for part in (secrets, handler, stream):
            assert needs(part) == watching("secrets") | {"get secrets"} | ELECTOR


def test_fetch_on_a_whole_informer_needs_no_get(factory):
    secrets = factory.informer("secrets")
    secrets.fetch("default/absent")

    assert needs(secrets) == watching("secrets")


def test_a_call_counts_even_if_it_fails_and_only_for_its_own_client(fake_cluster):
    with Client() as client, Client() as other:
        with pytest.raises(InformerError):
            client.get("secrets", "absent")

        assert (needs(client), needs(other, contextlib.nullcontext())) == ({"get secrets"}, set())


def test_a_right_by_name_is_left_out_if_another_rule_grants_it_for_every_name(fake_cluster):
    shards = Shards("boss", count=2)

    assert needs(LeaderElector("boss")) == ELECTOR
    assert needs(LeaderElector("boss"), shards) == needs(shards)


def test_a_set_of_everything_is_waited_for(factory):
    assert needs(factory.informer_set(EVERYTHING, metadata_only=True)) >= watching("pods", "jobs.batch")


def test_a_kind_that_is_not_installed_needs_its_full_name_and_may_get_either_form_of_status(factory):
    kind = "gadgets.example.com"
    controller = Idle(factory.informer(kind, optional=True), name="test", condition="Ready")
    assert needs(controller) >= watching(kind) | {f"patch {kind}", f"patch {kind}/status"}

    with pytest.raises(UnknownResource, match="install its CRD first, or name the kind in full"):
        needs(factory.informer("Gizmo", optional=True))


@pytest.mark.parametrize(
    ("kind", "plural", "is_deleted"),
    [("Secret", "secrets", True), ("PersistentVolumeClaim", "persistentvolumeclaims", False)],
)
def test_recreate_is_not_granted_delete_on_a_kind_that_it_never_deletes(
    fake_cluster, factory, kind, plural, is_deleted
):
    owner = fake_cluster.client.create(config_map("owner", "default"))
    controller = Idle(factory.informer("configmaps"), name="test")

    controller.ensure(
        {"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}}, owner, if_exists="recreate"
    )

    assert (f"delete {plural}" in needs(controller)) == is_deleted


def test_a_child_that_is_never_changed_needs_no_right_to_its_crd(fake_cluster, factory):
    widgets, scale = Widgets(), {"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"}
    widgets.crd["spec"]["versions"][0]["subresources"] = {"scale": scale}
    fake_cluster.install_crd(widgets.crd)
    owner = fake_cluster.client.create(config_map("owner", "default"))
    controller = Idle(factory.informer("configmaps"), name="test")

    controller.ensure(widgets.body("a", "default"), owner, if_exists="keep")
    before = needs(controller)
    controller.ensure(widgets.body("b", "default"), owner)

    assert needs(controller) - before == {
        f"get customresourcedefinitions.apiextensions.k8s.io {widgets.name}"
    }


def test_a_record_that_is_full_raises_rather_than_give_too_few_rules(fake_cluster, monkeypatch):
    monkeypatch.setattr(rights, "_MOST_NOTES", 1)
    with Client() as client:
        client.list("pods")
        assert needs(client) == {"list pods"}
        client.list("secrets")

        with pytest.raises(InformerError, match="after a shorter run"):
            needs(client)
