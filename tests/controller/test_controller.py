import threading

import pytest

from informer import Controller, InformerFactory, Requeue, SyncError, adopt, predicates
from informer._controller.controller import engine_of
from informer._controller.gate import TermGate
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import Gate, config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def secret(name, **metadata):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, **metadata}}


def test_an_object_is_reconciled_at_the_start_on_a_change_and_as_none_once_gone(client, maps):
    obj = client.create(config_map("a"))
    with Scripted(maps) as controller:
        controller.wait_idle()
        changed = client.patch(obj, {"data": {"n": "1"}})
        controller.wait_idle()
        client.delete(obj)
        controller.wait_idle()

    assert controller.calls == [("default/a", obj), ("default/a", changed), ("default/a", None)]
    assert not changed.finalizers


@pytest.mark.parametrize("way", ["owns", "watches"])
def test_no_reconcile_starts_before_every_informer_has_synced(fake_cluster, client, way):
    client.create(config_map("a"))
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        proxy.fail_next(503, times=10_000, match=lambda request: request.path.endswith("/secrets"))
        secrets, synced = factory.informer("secrets"), []
        controller = Scripted(factory.informer("configmaps"), lambda *_: synced.append(secrets.synced))
        controller.owns(secrets) if way == "owns" else controller.watches(secrets, lambda obj: None)
        with controller:
            eventually(lambda: controller.calls or engine_of(controller)._gate._parked)
            proxy.forget_faults()
            controller.wait_idle()

    assert synced == [True]


def test_workers_run_different_keys_at_once_but_never_the_same(client, maps):
    gate = Gate()
    obj = client.create(config_map("a"))
    with Scripted(maps, lambda _, key, obj: gate() if key == "default/a" else None, workers=3) as controller:
        gate.wait_until_reached()
        for number in range(3):
            last = client.patch(obj, {"data": {"n": str(number + 1)}})
        client.create(config_map("b"))
        eventually(lambda: "b" in controller.names)
        assert controller.names == ["a", "b"]
        gate.open()
        controller.wait_idle()

    assert controller.calls[2:] == [("default/a", last)]


def retries(caplog):
    return [each for each in caplog.records if "retry_in" in getattr(each, "fields", ())]


@pytest.mark.parametrize("error", [ValueError("no"), SystemExit(1), KeyboardInterrupt(), StopIteration()])
def test_an_exception_is_logged_with_its_key_and_retried_by_the_same_worker(client, maps, caplog, error):
    def fail_twice(self, key, obj):
        if len(self.calls) <= 2:
            raise error

    caplog.set_level("DEBUG", "informer")
    client.create(config_map("a"))
    with Scripted(maps, fail_twice) as controller:
        controller.wait_idle()

    assert controller.names == ["a"] * 3
    assert [each.getMessage() for each in retries(caplog)] == [
        f"reconcile failed controller=scripted key=default/a retry_in={delay}" for delay in (0.005, 0.01)
    ]
    assert retries(caplog)[0].exc_info[1] is error


def test_a_requeue_resets_the_backoff(client, maps, caplog):
    def reconcile(self, key, obj):
        if len(self.calls) == 11:
            return Requeue(after=1)
        if len(self.calls) <= 12:
            raise ValueError
        return None

    caplog.set_level("DEBUG", "informer")
    client.create(config_map("a"))
    controller = Scripted(maps, reconcile)
    engine_of(controller).queue._max_delay = 0.02
    with controller:
        controller.wait_for(13)

    assert [each.fields["retry_in"] for each in retries(caplog)] == [0.005, 0.01, *[0.02] * 8, 0.005]


def test_a_long_requeue_counts_as_idle_and_a_change_overtakes_it(client, maps):
    obj = client.create(config_map("a"))
    with Scripted(maps, lambda *_: Requeue(after=3600)) as controller:
        controller.wait_idle()
        assert controller.names == ["a"]
        client.patch(obj, {"data": {"n": "1"}})
        controller.wait_idle()

    assert controller.names == ["a", "a"]


def test_a_result_that_is_not_a_requeue_is_an_error(client, maps, caplog):
    client.create(config_map("a"))
    with Scripted(maps, lambda self, *_: 30 if len(self.calls) == 1 else None) as controller:
        controller.wait_idle()

    assert "reconcile returns None or Requeue(after=...), not int" in caplog.text


def test_a_new_object_goes_before_the_rest_of_a_replay(client, maps):
    gate = Gate()
    for number in range(30):
        maps.wait_for_write(client.create(config_map(f"old-{number}")))
    with Scripted(maps, gate) as controller:
        gate.wait_until_reached()
        client.create(config_map("new"))
        eventually(lambda: len(engine_of(controller).queue) == 30)
        gate.open()
        controller.wait_idle()

    assert controller.names[1] == "new"


def test_a_new_object_goes_before_the_rest_of_a_resync(client, maps):
    gate = Gate()
    for number in range(30):
        maps.wait_for_write(client.create(config_map(f"old-{number}")))
    with Scripted(
        maps, lambda self, *_: gate() if len(self.calls) == 31 else None, resync=0.05
    ) as controller:
        gate.wait_until_reached()
        client.create(config_map("new"))
        eventually(lambda: len(engine_of(controller).queue) == 30)
        gate.open()
        controller.wait_for(32)

    assert controller.names[31] == "new"


def test_five_objects_that_change_without_pause_do_not_starve_a_hundred(client, maps):
    def change_the_busy(self, key, obj):
        for number in range(5):
            self.enqueue(f"default/{number}")

    for number in range(100):
        client.create(config_map(str(number)))
    with Scripted(maps, change_the_busy) as controller:
        assert eventually(lambda: len(set(controller.names)) == 100)


def test_a_predicate_hides_updates_but_not_resyncs(client, maps):
    obj = client.create(config_map("a"))
    with Scripted(maps, predicate=predicates.labels_changed) as controller:
        controller.wait_idle()
        client.patch(obj, {"data": {"n": "1"}})
        controller.wait_idle()
        assert controller.names == ["a"]
        client.patch(obj, {"metadata": {"labels": {"x": "y"}}})
        controller.wait_idle()
        assert controller.names == ["a", "a"]
    with Scripted(maps, predicate=lambda delta: False, resync=0.01) as controller:
        controller.wait_for(3)


def test_owns_follows_only_controller_references_to_its_own_kind(client, factory, maps):
    a, b = client.create(config_map("a")), client.create(config_map("b"))
    other_kind = client.create(secret("a"))
    with Scripted(maps).owns(factory.informer("secrets")) as controller:
        controller.wait_idle()
        controller.calls.clear()
        client.create(adopt(secret("of-another-kind"), other_kind))
        loose = adopt(secret("not-controlled"), a)
        loose["metadata"]["ownerReferences"][0]["controller"] = False
        client.create(loose)
        child = client.create(adopt(secret("child"), b))
        controller.wait_idle()
        assert controller.names == ["b"]

        references = adopt(secret("child"), a)["metadata"]["ownerReferences"]
        client.patch(child, {"metadata": {"ownerReferences": references}})
        controller.wait_idle()

    assert sorted(controller.names[1:]) == ["a", "b"]


def test_owns_finds_a_cluster_scoped_owner(client, factory):
    owner = client.get("namespaces", "kube-public")
    with Scripted(factory.informer("namespaces")).owns(factory.informer("secrets")) as controller:
        controller.wait_idle()
        controller.calls.clear()
        client.create(adopt(secret("child"), owner))
        controller.wait_idle()

    assert controller.calls == [("kube-public", owner)]


def test_watches_can_be_added_late_and_survives_a_raising_to_keys(client, factory, maps, caplog):
    with Scripted(maps) as controller:
        controller.watches(factory.informer("secrets"), lambda obj: obj.annotations["for"].split())
        client.create(secret("bad"))
        client.create(secret("good", annotations={"for": "default/x default/y"}))
        controller.wait_idle()

    assert controller.calls == [("default/x", None), ("default/y", None)]
    assert "key=default/bad" in problems(caplog)[0]


def test_wait_idle_covers_what_follows_from_a_reconcile(client, maps):
    def make_the_next(self, key, obj):
        if int(obj.name) < 10:
            self.client.create(config_map(str(int(obj.name) + 1)))

    with Scripted(maps, make_the_next, workers=2) as controller:
        client.create(config_map("1"))
        controller.wait_idle()
        assert controller.names == [str(number) for number in range(1, 11)]


def test_wait_idle_names_the_key_that_keeps_failing(client, maps):
    client.create(config_map("a"))
    with Scripted(maps, lambda *_: 1 / 0) as controller:
        controller.wait_for(2)
        *_, idle = engine_of(controller).idleness(0)
        with pytest.raises(SyncError, match="default/a keeps failing"):
            idle.block()


def test_wait_idle_refuses_to_wait_for_what_cannot_come(client, maps, caplog):
    client.create(config_map("a"))
    controller = Scripted(maps, lambda self, *_: self.wait_idle())
    with pytest.raises(RuntimeError, match="not been started"):
        controller.wait_idle()
    with controller:
        eventually(lambda: "cannot wait for its own controller" in caplog.text)
    with pytest.raises(SyncError, match="stopped"):
        controller.wait_idle()
    with pytest.raises(RuntimeError, match="make a new one"):
        controller.start()


def test_stop_lets_the_running_reconcile_write_and_starts_no_other(client, maps):
    gate = Gate()

    def reconcile(self, key, obj):
        gate()
        self.client.create(secret("late"))

    client.create(config_map("a"))
    client.create(config_map("b"))
    with Scripted(maps, reconcile) as controller:
        gate.wait_until_reached()
        threading.Thread(
            target=lambda: (eventually(lambda: engine_of(controller).stopped), gate.open())
        ).start()
        controller.stop()

        assert [each.name for each in client.list("secrets")] == ["late"]
        assert len(controller.calls) == 1


def test_a_reconcile_can_stop_its_own_controller(client, maps, caplog):
    client.create(config_map("a"))
    with Scripted(maps, lambda self, *_: self.stop()) as controller:
        assert eventually(lambda: controller.calls and not engine_of(controller).is_running())

    assert problems(caplog) == []


def test_a_controller_ends_with_its_informer(factory, maps):
    controller = Scripted(maps)
    controller.start()
    factory.stop()

    assert eventually(lambda: not engine_of(controller).is_running())


@pytest.mark.parametrize("request_of", ["finalizer", "event"])
def test_stop_does_not_wait_for_a_request_of_ours_that_hangs(fake_cluster, client, caplog, request_of):
    obj = client.create(config_map("a"))
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        maps = factory.informer("configmaps")
        maps.wait_for_sync()
        proxy.partition()
        with Scripted(maps, finalizer=FINALIZER if request_of == "finalizer" else None) as controller:
            if request_of == "event":
                controller.record(obj, "Seen", "it")
            eventually(lambda: any(request.method != "GET" for request in proxy.requests))
            controller.stop(timeout=10)

            assert not engine_of(controller).is_running()
    assert problems(caplog) == []


def test_nothing_is_kept_of_keys_that_are_gone(client, factory):
    def fail_once(self, key, obj):
        if self.names.count(key.rpartition("/")[2]) == 1:
            raise ValueError

    maps = factory.informer("configmaps", label_selector="!ignored")
    with Scripted(maps, fail_once, finalizer=FINALIZER) as controller:
        objects = [client.create(config_map(str(number))) for number in range(10)]
        controller.wait_idle()
        for obj in objects:
            client.delete(obj)
        controller.wait_idle()

        engine = engine_of(controller)
        parts = (engine.queue, engine.finalizer, engine._expectations)
        assert not engine._triggers._records.active
        assert [
            each for part in parts for each in vars(part).values() if isinstance(each, dict) and each
        ] == []


class Misspelled(Controller):
    def reconcil(self, key, obj): ...


class WithoutFinalize(Controller):
    def reconcile(self, key, obj): ...


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda maps: Scripted("configmaps"), TypeError, "factory.informer"),
        (lambda maps: Scripted(maps, workers=0), ValueError, "workers"),
        (lambda maps: Scripted(maps, leader=True), TypeError, "leader"),
        (lambda maps: Scripted(maps, resync=0), ValueError, "resync"),
        (lambda maps: Scripted(maps, predicate="spec"), TypeError, "predicate"),
        (lambda maps: Scripted(maps, finalizer="not a name"), ValueError, "example.com/cleanup"),
        (lambda maps: Scripted(maps, name=7), TypeError, "name"),
        (lambda maps: Misspelled(maps), TypeError, "spelling"),
        (lambda maps: WithoutFinalize(maps, finalizer=FINALIZER).start(), TypeError, "finalize"),
        (lambda maps: Scripted(maps).owns("secrets"), TypeError, "factory.informer"),
        (lambda maps: Scripted(maps).watches(maps, None), TypeError, "to_keys"),
        (lambda maps: Scripted(maps).enqueue(("default", "a")), TypeError, "namespace/name"),
        (lambda maps: Scripted(maps).record(config_map("a"), "A", "b", type="Error"), ValueError, "Warning"),
        (lambda maps: Scripted(maps).record({"metadata": {"name": "a"}}, "A", "b"), ValueError, "kind"),
        (lambda maps: Requeue(after=-1), ValueError, "after"),
    ],
)
def test_bad_arguments_raise_at_the_call(maps, misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(maps)


@pytest.mark.usefixtures("one_replay")
def test_an_object_that_arrives_just_before_the_first_scan_is_reconciled_once(client, maps, monkeypatch):
    gate, store, take_snapshot = Gate(), maps._cache.store, type(maps._cache.store).snapshot
    scanned = threading.Event()

    def snapshot(self):
        if self is store and "scan" in threading.current_thread().name:
            maps.wait_for_write(client.create(config_map("a")))
            gate.wait_until_reached()  # The listener now has the add, and has yet to queue its key.
            scanned.set()
        return take_snapshot(self)

    def on_delta(self, *args, queue_the_keys=TermGate._on_delta):
        gate()
        queue_the_keys(self, *args)

    maps.wait_for_sync()
    monkeypatch.setattr(type(store), "snapshot", snapshot)
    monkeypatch.setattr(TermGate, "_on_delta", on_delta)
    with Scripted(maps) as controller:
        assert scanned.wait(30)
        try:
            with pytest.raises(SyncError):
                controller.wait_idle(0.2)
            assert controller.names == []
        finally:
            gate.open()
        controller.wait_idle()

    assert controller.names == ["a"]
