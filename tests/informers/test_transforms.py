"""What a transformed or metadata-only cache holds."""

import itertools
import pickle

import pytest

from informer import InformerFactory, finalizers
from tests.support.kinds import recorded
from tests.support.objects import Widgets, config_map, new_namespace
from tests.support.waiting import eventually

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def numbered():
    """A transform that never gives the same result twice."""
    numbers = itertools.count()
    return lambda body: {**body, "number": next(numbers)}


@pytest.mark.parametrize("make_transform", [lambda: dict, numbered], ids=["steady", "never the same"])
def test_a_relist_shows_a_new_default_through_a_transform_and_updates_nothing_else(cluster, make_transform):
    client, widgets = cluster.client, Widgets()
    fields = {"size": {"type": "integer"}, "colour": {"type": "string"}}
    schema = {"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}}
    widgets.crd["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": schema}
    widgets.install(client)
    client.create(widgets.body("plain"))
    client.create(widgets.body("listed", spec={"colour": "blue"}))
    with InformerFactory(client) as factory:
        informer = factory.informer(widgets.name, transform=make_transform())
        recorder = recorded(informer)
        informer.wait_for_write(client.create(widgets.body("watched", spec={"colour": "blue"})))

        fields["colour"]["default"] = "red"
        client.patch(widgets.crd, {"spec": {"versions": widgets.crd["spec"]["versions"]}})
        eventually(lambda: [each.at("spec.colour") for each in client.list(widgets.name)].count("red"))
        informer.relist()
        informer.wait_until("default/plain", lambda obj: obj.at("spec.colour") == "red", timeout=20)
        client.create(widgets.body("last"))

        eventually(lambda: "default/last" in recorder.objects)
    assert [each for each in recorder.story if each[0] != "ADDED"] == [("MODIFIED", "plain", "relist")]


def applied_secret(name, namespace, **metadata):
    """As `kubectl apply` leaves it."""
    annotations = {LAST_APPLIED: '{"stringData":{"password":"hunter2"}}', "team": "a"}
    metadata = {"name": name, "namespace": namespace, "annotations": annotations, **metadata}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"password": "hunter2"}}


def remove_it_by_hand(body):
    del body["metadata"]["annotations"][LAST_APPLIED]
    return {"metadata": body["metadata"]}


@pytest.mark.parametrize(
    ("options", "annotations"),
    [
        ({"metadata_only": True}, {"team": "a"}),
        ({"metadata_only": True, "transform": dict}, {"team": "a"}),
        ({"transform": lambda body: {"metadata": body["metadata"]}}, {"team": "a"}),
        ({"transform": lambda body: {"type": body["type"]}}, {"team": "a"}),
        ({"transform": remove_it_by_hand}, {"team": "a"}),
        ({"transform": lambda body: body["nope"]}, {}),
    ],
)
def test_a_partial_secret_lacks_the_copy_that_kubectl_apply_keeps(cluster, options, annotations):
    client, namespace = cluster.client, new_namespace(cluster.client)
    client.create(applied_secret("listed", namespace))
    with InformerFactory(client) as factory:
        informer = factory.informer("secrets", namespace=namespace, **options)
        informer_set = factory.informer_set(["secrets"], namespace=namespace, **options)
        factory.wait_for_sync()
        client.create(applied_secret("watched", namespace))
        eventually(lambda: len(informer) == len(informer_set) == 2)

        for obj in (*informer, *informer_set):
            assert obj.annotations == annotations
            assert b"hunter2" not in pickle.dumps(obj)


def test_a_stuck_secret_lacks_it_too_and_whole_secrets_and_other_kinds_keep_it(cluster):
    client, namespace = cluster.client, new_namespace(cluster.client)
    held = {"finalizers": ["example.com/f"]}
    client.delete(client.create(applied_secret("a", namespace, **held)))
    client.delete(client.create(config_map("a", namespace, annotations={LAST_APPLIED: "{}"}, **held)))

    stuck = {obj.kind: obj for obj in finalizers.find_stuck(client, namespace, older_than=0)}

    assert stuck["Secret"].annotations == {"team": "a"}
    assert stuck["ConfigMap"].annotations == {LAST_APPLIED: "{}"}
    assert LAST_APPLIED in client.get("secrets", "a", namespace).annotations
