"""What may shorten a failure's backoff, and what goes first."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import InformerFactory, Requeue, adopt
from informer._controller.controller import engine_of
from tests.support.controllers import FINALIZER, Scripted
from tests.support.objects import Gate, config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

counts = itertools.count(1)


def slow_to_retry(controller):
    engine_of(controller).queue._first_delay = 300
    return controller


def settle(controller, client, *informers):
    """Returns once the controller has dealt with every change that was made before."""
    for informer in informers:
        name = f"fence-{next(counts)}"
        client.create(config_map(name) | {"kind": informer.resource.kind, "data": {}})
        eventually(lambda name=name: name in controller.names)
    controller.drain()


def count_up(client, obj):
    client.patch(obj, {"data": {"n": str(next(counts))}})


def child_of(obj):
    return adopt({"apiVersion": "v1", "kind": "Secret", "metadata": {"generateName": "child-"}}, obj)


OWN_WRITES = {
    "a patch": lambda self, other, obj: count_up(self.client, obj),
    "an update": lambda self, other, obj: self.client.update({**obj, "data": {"n": str(next(counts))}}),
    "two patches": lambda self, other, obj: [count_up(self.client, obj) for _ in range(2)],
    "a patch, and one that changes nothing": lambda self, other, obj: (
        count_up(self.client, obj),
        self.client.patch(obj, {"metadata": {"name": "a"}}),
    ),
    "through another client": lambda self, other, obj: count_up(other, obj),
    "a child": lambda self, other, obj: self.client.create(child_of(obj)),
    "a child that it deletes": lambda self, other, obj: self.client.delete(self.client.create(child_of(obj))),
}


@pytest.mark.parametrize("write", OWN_WRITES)
def test_only_somebody_elses_change_shortens_a_failures_backoff(client, factory, maps, write):
    def reconcile(self, key, obj):
        if key == "default/a":
            OWN_WRITES[write](self, client, obj)
            raise ValueError

    obj, secrets = client.create(config_map("a")), factory.informer("secrets")
    controller = slow_to_retry(Scripted(maps, reconcile)).owns(secrets)
    with controller.watches(secrets, lambda each: each.key if each.name.startswith("fence") else None):
        controller.wait_for(1)
        controller.drain()
        settle(controller, client, maps, secrets)
        assert controller.names.count("a") == 1

        client.patch(obj, {"metadata": {"labels": {"by": "somebody-else"}}})

        eventually(lambda: controller.names.count("a") == 2)


def test_a_failing_key_whose_writes_cannot_be_recognised_still_gets_some_rest(frozen_clock, client, maps):
    def reconcile(self, key, obj):
        if key == "default/a":
            writer.submit(count_up, client, obj).result()  # that thread knows nothing of this reconcile
            raise ValueError

    client.create(config_map("a"))
    with ThreadPoolExecutor(1) as writer, Scripted(maps, reconcile) as controller:
        controller.wait_for(10)
        controller.drain()
        settle(controller, client, maps)
        assert controller.names.count("a") == 10

        frozen_clock.advance(1)

        eventually(lambda: controller.names.count("a") == 11)


def test_a_resync_does_not_shorten_a_failures_backoff(client, maps):
    for name in ("failing", "fine"):
        client.create(config_map(name))

    with slow_to_retry(
        Scripted(maps, lambda self, key, obj: 1 / (obj.name == "fine") and None, resync=0.01)
    ) as it:
        eventually(lambda: it.names.count("fine") >= 5)

    assert it.names.count("failing") == 1


def test_a_change_by_another_is_not_taken_for_the_echo_of_a_write_that_changed_nothing(fake_cluster, client):
    gate, obj = Gate(), client.create(config_map("a", data={"state": "failed"}))

    def reconcile(self, key, obj):
        gate()
        self.client.patch(obj, {"data": {"state": "failed"}})  # its reply has the other's resourceVersion
        proxy.heal()
        raise ValueError

    with (
        FaultProxy(fake_cluster) as proxy,
        InformerFactory(proxy.client) as factory,
        slow_to_retry(Scripted(factory.informer("configmaps"), reconcile)) as controller,
    ):
        gate.wait_until_reached()
        proxy.hold_watches()
        client.patch(obj, {"data": {"spec": "mended"}})
        gate.open()

        controller.wait_for(2)


def test_after_a_success_its_own_write_still_brings_a_reconcile(client, maps):
    client.create(config_map("a"))

    with Scripted(
        maps, lambda self, key, obj: self.client.patch(obj, {"data": {"n": "1"}}) and None
    ) as controller:
        controller.wait_idle()

    assert [obj["data"]["n"] for _, obj in controller.calls] == ["0", "1"]


def fail(self, obj):
    raise ValueError


BUSY = {
    "fail": fail,
    "requeue": lambda self, obj: Requeue(),
    "enqueue": lambda self, obj: self.enqueue(obj),
    "write and requeue": lambda self, obj: count_up(self.client, obj) or Requeue(),
}


@pytest.mark.parametrize("busy", BUSY)
def test_a_real_change_goes_before_keys_that_come_again_without_pause(client, maps, busy):
    keys, gate = 60, Gate()
    for number in range(keys):
        client.create(config_map(f"busy-{number}"))

    def reconcile(self, key, obj):
        if len(set(self.names)) == keys and len(self.calls) >= 3 * keys and not stopped_at:
            stopped_at.append(len(self.calls))
            gate()
        if obj.name == "new":
            return None
        return BUSY[busy](self, obj)

    stopped_at, controller = [], Scripted(maps, reconcile)
    queue = engine_of(controller).queue
    queue._max_delay = 0.001
    with controller:
        gate.wait_until_reached()
        eventually(lambda: len(queue) == keys - 1)
        client.create(config_map("new"))
        eventually(lambda: len(queue) == keys)
        gate.open()

        eventually(lambda: "new" in controller.names)

    assert controller.names.index("new") == stopped_at[0]


def test_a_new_object_stays_first_in_line_while_it_gets_its_finalizer(client, maps):
    gate = Gate()

    def reconcile(self, key, obj):
        if key == "default/gate":
            gate()
        elif obj is None:  # a key that comes again; it lets the cache show the finalizer before the next
            eventually(lambda: len(queue) == 30 or "new" in self.names)
            return Requeue()
        return None

    controller = Scripted(maps, reconcile, finalizer=FINALIZER)
    queue = engine_of(controller).queue
    with controller:
        controller.enqueue("default/gate")
        gate.wait_until_reached()
        for number in range(30):
            queue.add_after(f"default/busy-{number}", 0)
        client.create(config_map("new"))
        eventually(lambda: len(queue) == 31)
        gate.open()

        eventually(lambda: "new" in controller.names)

    assert controller.names.index("new") <= 2


def test_an_informer_that_is_added_late_does_not_reset_a_backoff(frozen_clock, client, factory, maps, caplog):
    def fail(self, key, obj):
        raise ValueError

    def retries():
        return [
            each.fields["retry_in"] for each in caplog.records if "retry_in" in getattr(each, "fields", ())
        ]

    caplog.set_level("DEBUG", "informer")
    client.create(config_map("a"))
    with Scripted(maps, fail) as controller:
        eventually(retries)
        secrets = factory.informer("secrets")
        gate = Gate()
        client.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}})
        eventually(lambda: len(secrets))
        controller.watches(secrets, lambda obj: gate())
        gate.wait_until_reached()
        frozen_clock.advance(1)
        eventually(lambda: engine_of(controller)._gate._parked)
        gate.open()
        eventually(lambda: len(retries()) >= 2 or frozen_clock.advance(0.001))

    assert retries()[:2] == [0.005, 0.01]
