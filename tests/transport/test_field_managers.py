"""Whom the server records as the author of a controller's writes."""

import pytest
from kubernetes.client import CoreV1Api

from informer import Controller, InformerFactory
from tests.support.objects import config_map
from tests.support.waiting import eventually


def managers(model):
    return {entry.manager for entry in model.metadata.managed_fields}


@pytest.mark.parametrize("verb", ["create", "update", "patch"])
def test_a_write_by_a_controllers_client_goes_under_its_name(real_cluster, namespace, either_client, verb):
    client, body = real_cluster.client, config_map("target", namespace, data={"n": "1"})
    client.create(config_map("trigger", namespace, labels={"trigger": "yes"}))
    if verb != "create":
        client.create(config_map("target", namespace))

    class Sites(Controller):
        def reconcile(self, key, obj):
            getattr(self.client, verb)(*([body, {"data": body["data"]}] if verb == "patch" else [body]))

    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps", namespace=namespace, label_selector="trigger")
        with Sites(informer, name="sites") as controller:
            controller.wait_idle(20)

    assert "sites" in managers(CoreV1Api(client.api_client).read_namespaced_config_map("target", namespace))


def test_a_controllers_finalizer_and_events_go_under_its_name(real_cluster, namespace):
    client, official = real_cluster.client, CoreV1Api(real_cluster.api_client)
    client.create(config_map("a", namespace))

    class Sites(Controller):
        def reconcile(self, key, obj):
            self.record(obj, "Seen", "The site was seen.")

        def finalize(self, obj):
            pass

    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        with Sites(informer, name="sites", finalizer="example.com/sites"):
            event, *_ = eventually(lambda: official.list_namespaced_event(namespace).items)

    assert "sites" in managers(official.read_namespaced_config_map("a", namespace))
    assert managers(event) == {"sites"}
