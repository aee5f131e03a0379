"""`Controller.explain` finds each state that a key can be in, and names what holds the key back."""

import itertools
import re

import pytest

from informer import InformerFactory, Requeue, Shards, TerminalError, adopt, predicates
from informer._controller import key_record
from informer._controller.controller import engine_of
from tests.support.controllers import Scripted
from tests.support.objects import Gate, ManualLeadership, config_map
from tests.support.operators import secret
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("one_replay")

KEY = "default/a"
_numbers = map(str, itertools.count(1))


def says(controller, *parts, key=KEY):
    """Wait until the explanation of `key` has all of `parts`, and return it."""
    seen = []

    def has_all():
        seen[:] = [controller.explain(key)]
        return all(part in seen[0] for part in parts)

    try:
        eventually(has_all)
    except AssertionError:
        raise AssertionError(f"{seen[0]!r} lacks one of {parts}") from None
    return seen[0]


def raises(error):
    def reconcile(self, key, obj):
        raise error

    return reconcile


def touch(client, obj):
    return client.patch(obj, {"data": {"n": next(_numbers)}})


@pytest.fixture
def proxy(fake_cluster):
    with FaultProxy(fake_cluster) as proxy:
        yield proxy


def test_a_controller_that_is_not_started_or_is_stopped_says_so(maps):
    controller = Scripted(maps)
    assert "scripted has not been started" in controller.explain(KEY)
    with controller:
        pass
    assert controller.explain(KEY).endswith("the controller scripted is stopped.")


def test_a_controller_that_stopped_by_itself_gives_the_cause(factory, maps, obj):
    with Scripted(maps) as controller:
        controller.wait_idle()
        factory.remove(maps)
        says(controller, "scripted is stopped: ", "configmaps")


def test_a_running_key_and_the_key_that_is_queued_behind_it(frozen_clock, client, maps, obj):
    gate = Gate()
    with Scripted(maps, gate) as controller:
        gate.wait_until_reached()
        frozen_clock.advance(12)
        assert controller.explain(obj) == "default/a has been running for 12 s (reason: replay)."

        client.create(config_map("b"))
        touch(client, obj)

        says(controller, "running", "A change or an enqueue has come since")
        assert controller.explain("default/b") == (
            "default/b is queued (reason: ConfigMap default/b was added), and waits for a free worker."
        )
        gate.open()


def test_an_idle_key_gives_its_last_result(frozen_clock, maps, obj):
    with Scripted(maps) as controller:
        says(controller, "succeeded")
        frozen_clock.advance(30)
        says(controller, "default/a is idle. Its last reconcile, 30 s ago, succeeded.")


def test_a_key_that_is_not_in_the_cache(client, factory):
    obj = client.create(config_map("a"))
    with Scripted(factory.informer("configmaps", namespace="default")) as controller:
        controller.wait_idle()
        assert controller.explain("never") == "default/never is idle. It is not in the cache."
        assert "does not watch its namespace" in controller.explain("elsewhere/a")
        client.delete(obj)
        says(controller, "is idle", "not in the cache", "succeeded")


def test_a_key_that_backs_off_names_its_error_but_does_not_quote_it(frozen_clock, maps, obj):
    controller = Scripted(maps, raises(KeyError("hunter2")))
    engine_of(controller).queue._first_delay = 20
    with controller:
        says(controller, "backing off after 1 failure, and is retried in 20 s")
        frozen_clock.advance(20)

        text = says(controller, "backing off after 2 failures, and is retried in 40 s")

    assert text.endswith("failed with KeyError.")


def test_a_refusal_by_the_server_is_named_by_its_status(frozen_clock, maps, obj):
    with Scripted(maps, lambda self, key, obj: self.client.get("secrets", "missing")) as controller:
        says(controller, "backing off", "failed with NotFound (404 NotFound).")


def test_a_reconcile_that_ran_out_of_time(frozen_clock, maps, obj):
    with Scripted(maps, lambda *_: frozen_clock.advance(6), reconcile_timeout=5) as controller:
        says(controller, "backing off", "took longer than reconcile_timeout")


def test_a_key_that_waits_for_a_terminating_namespace(frozen_clock, client, maps, obj):
    going = client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "going"}})
    client.create(config_map("stays", "going", finalizers=["example.com/stay"]))
    client.delete(going)

    def reconcile(self, key, obj):
        self.client.create(config_map("child", "going"))

    with Scripted(maps, reconcile) as controller:
        says(controller, "is retried in 300 s", "a namespace is being deleted")


def test_a_key_with_a_terminal_error(maps, obj):
    with Scripted(maps, raises(TerminalError("no such\nplan"))) as controller:
        says(controller, "idle until something changes", "failed with TerminalError (no such plan)")


def test_a_key_that_waits_for_its_requeue(frozen_clock, maps, obj):
    with Scripted(maps, lambda *_: Requeue(60, reason="Starting", message="hunter2")) as controller:
        says(controller, "is held: its Requeue is due in 60 s")
        frozen_clock.advance(15)
        assert controller.explain(KEY) == (
            "default/a is held: its Requeue is due in 45 s. "
            "Its last reconcile, 15 s ago, asked for a Requeue after 60 s (Starting)."
        )


def test_a_debounced_key_even_if_a_later_requeue_is_set(frozen_clock, client, maps, obj):
    with Scripted(maps, lambda *_: Requeue(60), debounce=4) as controller:
        says(controller, "Requeue is due")
        touch(client, obj)
        says(controller, "(reason: ConfigMap default/a was modified)", "debounce, so it waits 4 s more")


def test_a_key_that_waits_for_the_rate_limit(frozen_clock, maps, obj):
    with Scripted(maps, max_per_second=0.1) as controller:
        says(controller, "succeeded")
        controller.enqueue(KEY)
        says(controller, "is held (reason: enqueue)", "max_per_second")


def test_a_change_to_a_key_that_has_failed_many_times(frozen_clock, client, maps, obj):
    controller = Scripted(maps, raises(ValueError()))
    engine_of(controller).queue._first_delay = 100
    with controller:
        for failures in range(1, 11):
            says(controller, f"backing off after {failures} failure")
            touch(client, obj)
        says(controller, "it has failed 10 or more times in a row, so it waits 1 s more")


def test_a_key_that_its_own_writes_keep_waking(frozen_clock, maps, obj):
    with Scripted(maps, lambda self, key, obj: touch(self.client, obj) and None) as controller:
        eventually(lambda: "keep waking" in controller.explain(KEY) or frozen_clock.advance(0.0002))
        says(controller, "was modified by this key's reconcile", "its own writes keep waking it, so it waits")


def test_a_key_whose_change_another_writer_keeps_undoing(frozen_clock, maps, obj):
    def wants(value):
        def reconcile(self, key, obj):
            if obj.at("data.n") != value:
                self.client.patch(obj, {"data": {"n": value}})

        return reconcile

    with Scripted(maps, wants("red"), name="red") as red, Scripted(maps, wants("blue"), name="blue") as blue:
        eventually(
            lambda: (
                "another writer keeps undoing its change" in red.explain(KEY) + blue.explain(KEY)
                or frozen_clock.advance(0.0002)
            )
        )


def test_a_key_whose_condition_cannot_be_written(frozen_clock, fake_cluster, client, factory):
    client.create(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "a"}, "spec": {"ports": [{"port": 1}]}}
    )
    fake_cluster.fail_next(403, times=100, method="PATCH")
    with Scripted(factory.informer("services"), condition="Ready", name="sites") as controller:
        says(controller, "writing its condition failed, and is retried in", "succeeded")


def test_a_key_that_waits_for_an_informer_to_sync(fake_cluster, factory, maps, obj):
    fake_cluster.fail_next(403, times=10**6, resource="secrets")
    with Scripted(maps).owns(factory.informer("secrets")) as controller:
        says(controller, "waits for the informer of secrets to sync", "Forbidden (403")


@pytest.mark.parametrize("has_synced", [False, True])
def test_the_error_of_an_informer_is_named_but_not_quoted(clock, caplog, proxy, has_synced):
    def break_services():
        status = {"kind": "Status", "code": 500, "reason": "InternalError", "message": "hunter2"}
        proxy.fail_next(500, times=10**6, match=lambda request: "/services" in request.path, body=status)

    caplog.set_level("DEBUG", "informer")
    if not has_synced:
        break_services()
    with InformerFactory(proxy.client) as factory:
        services = factory.informer("services", label_selector="password=hunter2")
        with Scripted(factory.informer("configmaps")).owns(services) as controller:
            if has_synced:
                controller.wait_idle()
                eventually(lambda: any(each.is_watch and "/services" in each.path for each in proxy.requests))
                break_services()
                proxy.cut_watches(lambda request: "/services" in request.path)
            eventually(lambda: "500 InternalError" in controller.explain(KEY) or clock.advance(0.2))
            controller.enqueue(KEY)
            assert "hunter2" not in says(controller, "500 InternalError")
            eventually(lambda: any(each.startswith("a key is held") for each in caplog.messages))

    debug_lines = [each for each in caplog.records if (each.name, each.levelname) == ("informer", "DEBUG")]
    assert not any("hunter2" in f"{each.getMessage()} {each.fields}" for each in debug_lines)


def test_a_key_in_a_namespace_whose_label_the_informer_has_yet_to_act_on(monkeypatch, factory):
    maps = factory.informer("configmaps", namespace_selector="tenant")
    with Scripted(maps) as controller:
        controller.wait_idle()
        controller.drain()  # The controller has now seen that no cache is stale.
        # This state lasts only a moment on a real informer.
        monkeypatch.setattr(maps._cache.scope, "is_settled_in", lambda namespace: namespace != "shop")
        controller.enqueue("shop/a")
        controller.drain()

        says(controller, "is held (reason: enqueue)", "the namespace is joining or leaving", key="shop/a")
        assert controller.calls == []


def test_a_key_in_a_namespace_that_is_joining(client, proxy):
    gate = Gate()
    with InformerFactory(proxy.client) as factory:
        maps = factory.informer("configmaps", namespace_selector="tenant")
        with Scripted(maps) as controller:
            controller.wait_idle()
            proxy.before_next(lambda request: "/shop/configmaps" in request.path, gate)
            metadata = {"name": "shop", "labels": {"tenant": "shop"}}
            client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
            gate.wait_until_reached()
            controller.enqueue("shop/a")

            says(controller, 'in namespace "shop", because the namespace is joining', key="shop/a")
            gate.open()


def test_a_key_that_waits_until_the_caches_are_mapped_to_keys(client, factory, maps, obj):
    client.create(secret("s"))
    secrets, gate = factory.informer("secrets"), Gate()
    secrets.wait_for_sync()
    with Scripted(maps).watches(secrets, gate) as controller:
        says(controller, "until the informer of secrets has caught up with the server", "mapped to keys")
        gate.open()


def test_a_key_that_waits_for_a_stale_cache(clock, fake_cluster, factory, maps, obj, caplog):
    caplog.set_level("DEBUG", "informer")
    secrets = factory.informer("secrets", namespace="default")
    with Scripted(maps).owns(secrets) as controller:
        controller.wait_idle()
        fake_cluster.client.create(secret("s"))
        eventually(lambda: "default/s" in secrets)  # The watch is open now.
        fake_cluster.fail_next(500, times=10**6, resource="secrets")
        fake_cluster.drop_watches()
        eventually(lambda: "informer of secrets" in controller.explain(KEY) or clock.advance(0.2))

        controller.enqueue(KEY)

        says(
            controller,
            "is held (reason: enqueue)",
            'secrets in namespace "default", whose cache is stale',
            "500",
        )
        eventually(lambda: any("a key is held" in each and "is stale" in each for each in caplog.messages))


def test_a_key_that_waits_for_its_write_to_show(client, proxy):
    def reconcile(self, key, obj):
        proxy.hold_watches()
        self.client.create(secret("child"))

    client.create(config_map("a"))
    with InformerFactory(proxy.client) as factory:
        maps, secrets = factory.informer("configmaps"), factory.informer("secrets")
        with Scripted(maps, reconcile).owns(secrets) as controller:
            says(controller, "waits for the informer of secrets to show its write to Secret default/child")
            proxy.heal()
            says(controller, "is idle")


def test_a_key_whose_create_got_no_reply(client, proxy):
    gate = Gate()

    def reconcile(self, key, obj):
        proxy.cut_next(0, lambda request: request.method == "POST")
        proxy.before_next(lambda request: request.method == "GET" and request.path.endswith("/secrets"), gate)
        self.client.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"generateName": "child-"}})

    with InformerFactory(proxy.client) as factory:
        maps, secrets = factory.informer("configmaps"), factory.informer("secrets")
        with Scripted(maps, reconcile).owns(secrets) as controller:
            controller.wait_idle()
            eventually(lambda: any(each.is_watch and "/secrets" in each.path for each in proxy.requests))
            client.create(config_map("a"))
            gate.wait_until_reached()
            says(controller, "informer of secrets to show its create of a Secret, which got no reply")
            gate.open()


def test_a_key_on_a_standby_keeps_its_reasons_for_the_next_term(maps, obj):
    leader, gate = ManualLeadership(), Gate()
    with Scripted(maps, gate, leader=leader) as controller:
        assert "this replica is a standby" in controller.explain(KEY)
        controller.enqueue(KEY)
        eventually(lambda: engine_of(controller)._gate._parked)
        says(controller, "is held (reason: enqueue): this replica is a standby")

        leader.win()

        says(controller, "running", "(reasons: enqueue; replay)")
        gate.open()


def test_a_key_of_a_leader_that_is_stepping_down(maps, obj):
    leader = ManualLeadership()
    leader.win()
    with Scripted(maps, leader=leader) as controller:
        controller.wait_idle()
        leader.term.close()
        controller.enqueue(KEY)
        says(controller, "this replica is handing leadership over")


def test_a_key_in_a_shard_of_another_replica(client, maps, obj):
    def replica():
        return Shards(
            "app", count=2, client=client, lease_duration=4000, renew_deadline=3000, retry_period=0.1
        )

    with replica() as ours, replica() as theirs, Scripted(maps, leader=ours) as controller:
        eventually(lambda: len(ours.held) == len(theirs.held) == 1)
        keys = {ours.shard_of(key): key for key in (f"default/{number}" for number in range(20))}
        [here], [there] = ours.held, theirs.held

        says(controller, f"it is in shard {there}, which this replica does not hold", key=keys[there])
        says(controller, "is idle", key=keys[here])

        engine_of(controller)._terms.terms()[here].close()
        controller.enqueue(keys[here])
        says(controller, f"this replica is handing shard {here} over", key=keys[here])


def test_an_update_that_a_predicate_hid_until_the_next_reconcile(client, maps, obj):
    with Scripted(maps, predicate=predicates.labels_changed) as controller:
        controller.wait_idle()
        touch(client, obj)
        says(controller, "is idle", "A predicate hid an update of ConfigMap default/a")

        controller.enqueue(KEY)
        controller.wait_idle()

        assert "predicate" not in controller.explain(KEY)


@pytest.mark.parametrize("link", ["owns", "references"])
def test_a_hidden_update_of_a_related_object(client, factory, maps, obj, link):
    child, controller = client.create(adopt(secret("s"), obj)), Scripted(maps)
    by = [lambda obj: "s"] if link == "references" else []
    with getattr(controller, link)(factory.informer("secrets"), *by, predicate=lambda delta: False):
        controller.wait_idle()
        client.patch(child, {"stringData": {"password": "hunter2"}})
        says(controller, "A predicate hid an update of Secret default/s")


def test_events_that_the_controller_has_not_reached(client, maps, obj):
    gate = Gate()
    with Scripted(maps, predicate=gate) as controller:
        controller.wait_idle()
        touch(client, obj)
        gate.wait_until_reached()
        client.create(config_map("b"))
        assert re.search(
            r"look at \d events?, which may queue it", says(controller, "look at", key="default/b")
        )
        gate.open()


def test_only_the_latest_idle_keys_are_remembered_but_every_failing_key(monkeypatch, client, maps, obj):
    def reconcile(self, key, obj):
        if key == "default/bad":
            raise TerminalError("no")

    monkeypatch.setattr(key_record, "_MOST_IDLE", 2)
    client.create(config_map("bad"))
    with Scripted(maps, reconcile) as controller:
        controller.wait_idle()
        controller.drain()
        controller.wait_idle()
        assert "no recent reconcile of it is remembered" in controller.explain(KEY)
        assert "TerminalError" in controller.explain("default/bad")


@pytest.mark.parametrize(
    ("key", "error", "words"), [(3, TypeError, "a key is"), ("a", ValueError, "namespace/a")]
)
def test_what_is_not_a_key_is_refused(maps, obj, key, error, words):
    with pytest.raises(error, match=words):
        Scripted(maps).explain(key)
