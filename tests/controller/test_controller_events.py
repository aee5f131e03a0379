import pytest

from informer import InformerFactory
from informer._controller import recorder
from tests.support.controllers import Scripted, problems
from tests.support.objects import config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


@pytest.fixture
def client(real_cluster):
    return real_cluster.client


@pytest.fixture
def controller(client, namespace):
    with (
        InformerFactory(client) as factory,
        Scripted(factory.informer("configmaps", namespace=namespace), name="mirror") as controller,
    ):
        yield controller


def test_repeats_are_folded_into_one_event_with_a_count(client, namespace, controller):
    obj = client.create(config_map("a", namespace))
    for _ in range(2):
        for _ in range(50):
            controller.record(obj, "Copied", "to b")
        controller.wait_idle()
    controller.record(obj, "Copied", "x" * 5000, type="Warning")
    controller.wait_idle()

    folded, other = sorted(client.list("events", namespace), key=lambda event: event["type"])
    assert (folded["reason"], folded["message"], folded["count"]) == ("Copied", "to b", 100)
    assert (folded["source"], folded.at("involvedObject.uid")) == ({"component": "mirror"}, obj.uid)
    assert (other["type"], other["count"], len(other["message"])) == ("Warning", 1, 1024)


def test_an_event_that_has_expired_is_made_anew_and_a_successor_gets_its_own(client, namespace, controller):
    obj = client.create(config_map("a", namespace))
    controller.record(obj, "Copied", "to b")
    controller.wait_idle()
    client.delete(client.list("events", namespace)[0])
    client.delete(obj)
    successor = client.create(config_map("a", namespace))

    controller.record(obj, "Copied", "to b")
    controller.record(successor, "Copied", "to b")
    controller.wait_idle()

    counts = {each.at("involvedObject.uid"): each["count"] for each in client.list("events", namespace)}
    assert counts == {obj.uid: 1, successor.uid: 1}


def test_a_cluster_scoped_object_with_a_long_odd_name_gets_its_event_in_default(
    client, namespace, controller
):
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole"}
    obj = client.create({**role, "metadata": {"name": f"Odd:{namespace}:{'x' * 230}"}})
    controller.record(obj, "Seen", "it")
    controller.wait_idle()

    assert len(client.list("events", "default", field_selector={"involvedObject.uid": obj.uid})) == 1


def test_a_terminating_namespace_refusing_events_is_not_a_fault(client, controller, caplog):
    namespace = client.get("namespaces", new_namespace(client))
    obj = client.create(config_map("a", namespace.name))
    client.delete(namespace)

    def refused_as_terminating():  # admission learns of the deletion a moment later
        before = len(client.list("events", namespace.name))
        controller.record(obj, "Seen", str(before))
        controller.wait_idle()
        return len(client.list("events", namespace.name)) <= before

    eventually(refused_as_terminating)
    assert problems(caplog) == []


def test_a_missing_right_is_logged_once_and_fails_no_reconcile(fake_cluster, caplog):
    fake_cluster.fail_next(403, times=100, resource="events")
    for name in "abc":
        fake_cluster.client.create(config_map(name))
    with InformerFactory() as factory:
        maps = factory.informer("configmaps")
        with Scripted(maps, lambda self, key, obj: self.record(obj, "Seen", "it")) as controller:
            controller.wait_idle()

    assert len(controller.calls) == 3
    assert ["recording Events fails" in each for each in problems(caplog)] == [True]


def test_while_the_server_hangs_record_returns_and_keeps_only_so_many(fake_cluster, monkeypatch):
    monkeypatch.setattr(recorder, "_MAX_PENDING", 5)
    obj = fake_cluster.client.create(config_map("a"))
    with (
        FaultProxy(fake_cluster) as proxy,
        InformerFactory(proxy.client) as factory,
        Scripted(factory.informer("configmaps")) as controller,
    ):
        proxy.partition()
        controller.record(obj, "Seen", "first")
        eventually(lambda: any(request.method == "POST" for request in proxy.requests))
        for number in range(50):
            controller.record(obj, "Seen", str(number))
        proxy.heal()
        controller.wait_idle()

    assert len(fake_cluster.client.list("events")) == 6
