"""A key that its own writes keep waking, and objects that are too odd to compare."""

import itertools

import pytest

from informer import InformerFactory, Requeue, adopt, monitoring
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import Widgets, config_map
from tests.support.operators import secret
from tests.support.waiting import eventually

_times = map(str, itertools.count())

WRITES = {
    "to the object": lambda self, obj: self.client.patch(obj, {"data": {"at": next(_times)}}),
    "to a child": lambda self, obj: self.ensure(secret("child", at=next(_times)), obj),
    "a new child": lambda self, obj: self.client.create(adopt(secret(f"child-{next(_times)}"), obj)),
    "to both": lambda self, obj: [WRITES[each](self, obj) for each in ("to the object", "to a child")],
}


@pytest.fixture
def running(frozen_clock, real_cluster, namespace):
    with InformerFactory(real_cluster.client) as factory:
        maps, secrets = (factory.informer(each, namespace=namespace) for each in ("configmaps", "secrets"))
        real_cluster.client.create(config_map("a", namespace))
        yield lambda reconcile: Scripted(maps, reconcile, name="sites").owns(secrets)


def loops(caplog):
    return [each for each in problems(caplog) if "keeps waking itself" in each]


def run_until(clock, condition):
    """The clock creeps, as the library's own pauses go by it."""
    eventually(lambda: condition() or clock.advance(0.0002))


@pytest.mark.parametrize("write", WRITES)
def test_after_25_echoes_a_key_waits_longer_each_time_up_to_a_minute(frozen_clock, running, caplog, write):
    began = []

    def reconcile(self, key, obj):
        began.append(frozen_clock.now())
        WRITES[write](self, obj)
        return Requeue(after=3600)

    with running(reconcile) as controller:
        run_until(frozen_clock, lambda: loops(caplog) or len(began) > 60)
        assert 26 <= len(began) < 60
        while len(began) < 60 and began[-1] - began[-2] < 59:
            count = len(began)
            eventually(
                lambda count=count: (
                    len(began) > count or frozen_clock.advance((began[-1] - began[-2]) / 4 + 0.1)
                )
            )
        assert began[-1] - began[-2] >= 59

        count = len(began)
        controller.drain()
        frozen_clock.advance(61)
        run_until(frozen_clock, lambda: len(began) > count)

    [warning] = loops(caplog)
    assert "/a object=" in warning and "return Requeue()" in warning


def test_somebody_elses_change_and_a_requeue_are_not_delayed(frozen_clock, real_cluster, running, caplog):
    def reconcile(self, key, obj):
        WRITES["to the object"](self, obj)
        return Requeue(after=0.1)

    with running(reconcile) as controller:
        run_until(frozen_clock, lambda: loops(caplog))
        began, count = frozen_clock.now(), len(controller.calls)
        eventually(lambda: len(controller.calls) >= count + 10 or frozen_clock.advance(0.05))
        assert len(controller.calls) <= count + 1 + (frozen_clock.now() - began) / 0.1

        real_cluster.client.patch(controller.calls[0][1], {"data": {"n": "theirs"}})
        eventually(lambda: controller.calls[-1][1].at("data.n") == "theirs" or frozen_clock.advance(0.00001))

    assert len(loops(caplog)) == 1


@pytest.mark.parametrize("asks", [lambda self, key: Requeue(), lambda self, key: self.enqueue(key)])
def test_a_workflow_that_asks_for_each_next_step_is_no_hot_loop(client, maps, caplog, asks):
    def reconcile(self, key, obj):
        if (step := int(obj.at("data.n"))) < 60:
            self.client.patch(obj, {"data": {"n": str(step + 1)}})
            return asks(self, key)
        return None

    client.create(config_map("a"))
    with Scripted(maps, reconcile) as controller:
        controller.wait_idle()

    assert (maps.get("default/a").at("data.n"), problems(caplog)) == ("60", [])


def test_a_write_that_changes_nothing_does_not_turn_others_changes_into_echoes(client, maps, caplog):
    def reconcile(self, key, obj):
        if len(self.calls) <= 60:
            change_as_somebody_else(obj)
        self.client.patch(obj, {"data": {"ours": "same"}})

    def change_as_somebody_else(obj):
        from kubernetes.client import CoreV1Api

        CoreV1Api(client.api_client).patch_namespaced_config_map(
            "a", "default", {"data": {"n": next(_times)}}
        )

    client.create(config_map("a", data={"ours": "same"}))
    with Scripted(maps, reconcile) as controller:
        controller.wait_for(61)

    assert problems(caplog) == []


ODD = {"nested 1,500 deep": b"[" * 1500 + b"]" * 1500, "nested 700 deep": b'{"a":' * 700 + b"1" + b"}" * 700}


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("then", ["fails", "succeeds"])
@pytest.mark.parametrize("odd", ODD)
def test_no_object_stops_a_controller_or_hides_a_change(real_cluster, namespace, caplog, odd, then):
    client = real_cluster.client
    widgets = Widgets().install(client)
    body = b'{"apiVersion":"%b/v1","kind":"Widget","metadata":{"name":"odd"},"spec":{"odd":%b}}'
    real_cluster.kubectl(
        "create",
        f"--raw=/apis/{widgets.group}/v1/namespaces/{namespace}/widgets",
        "--filename=-",
        input=(body % (widgets.group.encode(), ODD[odd])).decode(),
    )

    def reconcile(self, key, obj):
        if obj is not None and obj.name == "odd" and len(self.calls) < 10:
            self.client.patch(obj, {"spec": {"at": next(_times)}})
            if then == "fails":
                raise ValueError

    factory = InformerFactory(client)
    with factory, Scripted(factory.informer(widgets.name), reconcile, finalizer=FINALIZER) as controller:
        controller.wait_idle(20)
        assert len(controller.calls) >= 10
        client.delete(controller.calls[0][1])
        controller.wait_idle()
        assert monitoring.problems(controller) == []

    assert client.list(widgets.name) == [] and "handler failed" not in caplog.text
