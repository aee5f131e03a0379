"""Leases and finalizer marks as 0.1.0 wrote them. The files in fixtures/stored are never written again."""

import json
from pathlib import Path

import pytest

from informer import InformerFactory, LeaderElector
from tests.support.controllers import Scripted
from tests.support.objects import Widgets, config_map
from tests.support.operators import Plain, secret
from tests.support.waiting import eventually

FIXTURES = Path(__file__).parents[1] / "fixtures" / "stored"


def restore(client, namespace, name):
    stored = json.loads((FIXTURES / f"{name}.json").read_text())
    return client.create(
        {**stored, "metadata": {"name": stored["metadata"]["name"], "namespace": namespace}}
    ), stored


def test_a_held_lease_is_respected_until_it_expires_and_then_written_in_the_same_form(
    frozen_clock, real_cluster, namespace
):
    client = real_cluster.client
    _, stored = restore(client, namespace, "lease-held")
    with LeaderElector("lock", namespace=namespace, identity="replica-b", client=client) as elector:
        eventually(lambda: elector.leader == "replica-a")
        frozen_clock.advance(14)
        assert elector.leader == "replica-a"

        frozen_clock.advance(1)

        eventually(lambda: elector.is_leader)
        record = client.get("leases", "lock", namespace)["spec"]
    assert record.keys() == stored["spec"].keys()
    assert (record["holderIdentity"], record["leaseTransitions"]) == ("replica-b", 1)


def test_a_released_lease_is_taken_at_once_and_released_in_the_same_form(
    frozen_clock, real_cluster, namespace
):
    client = real_cluster.client
    _, stored = restore(client, namespace, "lease-released")

    with LeaderElector("lock", namespace=namespace, client=client) as elector:
        eventually(lambda: elector.is_leader)

    record, same = client.get("leases", "lock", namespace)["spec"], ("holderIdentity", "leaseDurationSeconds")
    assert record.keys() == stored["spec"].keys()
    assert [record[field] for field in same] == [stored["spec"][field] for field in same]


@pytest.mark.parametrize("which", [0, 1], ids=["short name", "long name"])
def test_a_mark_still_keeps_off_a_finalizer_that_a_person_took_off(real_cluster, namespace, which):
    client = real_cluster.client
    obj, stored = restore(client, namespace, "marked")
    metadata = stored["metadata"]
    marks = {name: uid.replace(metadata["uid"], obj.uid) for name, uid in metadata["annotations"].items()}
    marked = client.patch(obj, {"metadata": {"annotations": marks}})

    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        with Scripted(
            informer, finalizer=metadata["finalizers"][which], restore_finalizer=False
        ) as controller:
            controller.wait_idle()

    assert (obj.key, marked) in controller.calls
    assert client.get("configmaps", obj.name, namespace) == marked


def test_a_stored_condition_is_not_written_again(fake_cluster):
    client, widgets = fake_cluster.client, Widgets()
    fake_cluster.install_crd(widgets.crd)
    status = json.loads((FIXTURES / "condition.json").read_text())
    stored = client.patch(client.create(widgets.body("a", "default")), status, subresource="status")

    with (
        InformerFactory(client) as factory,
        Scripted(factory.informer(widgets.name), condition="Ready") as controller,
    ):
        controller.wait_idle()

    assert controller.calls == [(stored.key, stored)]
    assert client.get(widgets.name, "a") == stored


def test_a_labelled_child_is_recognised_written_in_the_same_form_and_deleted_with_its_owner(fake_cluster):
    client = fake_cluster.client
    owner, text = client.create(config_map("blog")), (FIXTURES / "labelled-child.json").read_text()
    stored = client.create(json.loads(text.replace("3d0c5a52-7c1e-4b8f-9a46-1f2e8b7d6c90", owner.uid)))
    body = {**secret("blog-tls"), "metadata": {"name": "blog-tls", "namespace": "kube-public"}}

    with InformerFactory(client) as factory:
        operator = Plain(factory.informer("configmaps"), None, finalizer="example.com/sites")
        with operator.owns(factory.informer("secrets")):
            operator.wait_idle()
            assert operator.children(owner) == [stored]
            written = operator.ensure(body, owner)
            client.delete(owner)
            operator.wait_idle()

    assert (written.labels, written.annotations) == (stored.labels, stored.annotations)
    assert client.list("secrets", "kube-public") == []
