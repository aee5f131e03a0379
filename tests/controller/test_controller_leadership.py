import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import InformerFactory, LeaderElector, NotLeader
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import Gate, ManualLeadership, config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


@pytest.fixture
def leader():
    return ManualLeadership()


def test_a_standby_does_nothing_and_each_term_starts_with_every_key(client, maps, leader):
    client.create(config_map("a"))
    b = client.create(config_map("b"))
    with Scripted(maps, leader=leader) as controller:
        controller.enqueue("default/asked-for")
        controller.wait_idle()
        assert controller.calls == []

        leader.win()
        controller.wait_idle()
        assert sorted(controller.names) == ["a", "asked-for", "b"]

        leader.lose()
        controller.calls.clear()
        client.delete(b)
        client.create(config_map("c"))
        controller.enqueue("default/a")
        controller.wait_idle()
        assert controller.calls == []

        leader.win()
        controller.wait_idle()

    assert set(controller.names) == {"a", "b", "c"}
    assert ("default/b", None) in controller.calls
    assert leader.callbacks == []


def test_a_new_leader_reconciles_nothing_from_a_cache_that_lags(fake_cluster, client, leader):
    obj = client.create(config_map("a"))
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        maps = factory.informer("configmaps")
        maps.wait_for_sync()
        proxy.hold_watches()
        changed = client.patch(obj, {"data": {"n": "1"}})
        with Scripted(maps, leader=leader) as controller:
            controller.enqueue(obj)
            leader.win()
            eventually(
                lambda: sum(r.path.endswith("configmaps") and not r.is_watch for r in proxy.requests) > 1
            )
            proxy.heal()
            controller.wait_idle()

    assert controller.calls == [("default/a", changed)]


WRITES = {
    "create": lambda client, obj: client.create(config_map("new")),
    "update": lambda client, obj: client.update(obj.to_dict()),
    "apply": lambda client, obj: client.apply(config_map("new"), field_manager="test"),
    "patch": lambda client, obj: client.patch(obj, {"data": {"n": "1"}}),
    "delete": lambda client, obj: client.delete(obj),
}


@pytest.mark.parametrize("then", ["lose", "win"])
@pytest.mark.parametrize("place", ["in the worker", "in a thread of its own"])
def test_the_writes_of_a_lost_term_are_refused_even_after_a_new_win(
    fake_cluster, client, maps, leader, then, place
):
    gate, outcomes = Gate(), {}

    def try_everything(client, obj):
        for name, write in {**WRITES, "get": lambda client, obj: client.get("cm", "a")}.items():
            try:
                outcomes[name] = write(client, obj)
            except NotLeader:
                outcomes[name] = NotLeader

    def reconcile(self, key, obj):
        if len(self.calls) == 1:
            gate()
            if place == "in the worker":
                return try_everything(self.client, obj)
            with ThreadPoolExecutor() as pool:
                pool.submit(try_everything, self.client, obj)
        return None

    obj = client.create(config_map("a"))
    fake_cluster.requests.clear()
    leader.win()
    with Scripted(maps, reconcile, leader=leader, workers=2):
        gate.wait_until_reached()
        getattr(leader, then)()
        gate.open()
        eventually(lambda: "get" in outcomes)

    assert outcomes == {**dict.fromkeys(WRITES, NotLeader), "get": obj}
    assert {request.method for request in fake_cluster.requests} == {"GET"}


def refuses_work(term):
    if has_entered := term.enter():
        term.leave()
    return not has_entered


def test_a_key_still_running_from_the_old_term_is_done_again_in_the_new_but_not_at_once(
    client, maps, leader, caplog
):
    gate = Gate()

    def reconcile(self, key, obj):
        if key == "default/a":
            gate()
            self.client.patch(obj, {"data": {"n": "done"}})

    obj = client.create(config_map("a"))
    leader.win()
    with Scripted(maps, reconcile, leader=leader, workers=2) as controller:
        gate.wait_until_reached()
        leader.win()
        controller.drain()
        assert controller.names == ["a"]
        gate.open()
        controller.wait_idle()

    assert maps.get(obj.key)["data"] == {"n": "done"}
    assert problems(caplog) == []


def test_a_finalize_that_outlives_its_term_leaves_the_finalizer_on(client, maps, leader):
    gate = Gate()
    client.delete(client.create(config_map("a", finalizers=[FINALIZER])))
    leader.win()
    with Scripted(maps, finalize=gate, finalizer=FINALIZER, leader=leader) as controller:
        gate.wait_until_reached()
        leader.lose()
        gate.open()
        controller.wait_idle()
        assert list(client.get("cm", "a").finalizers) == [FINALIZER]

        leader.win()
        controller.wait_idle()

    assert (len(controller.finalized), client.list("cm")) == (2, [])


def test_a_stopping_elector_keeps_the_lease_until_the_running_reconcile_has_written(client, maps):
    gate, holders = Gate(), []

    def reconcile(self, key, obj):
        gate()
        holders.append(client.get("leases", "test").at("spec.holderIdentity"))
        self.client.patch(obj, {"data": {"n": "done"}})

    client.create(config_map("a"))
    client.create(config_map("b"))
    with (
        LeaderElector("test", client=client) as elector,
        Scripted(maps, reconcile, leader=elector),
    ):
        gate.wait_until_reached()
        stopping = threading.Thread(target=elector.stop)
        stopping.start()
        eventually(lambda: refuses_work(elector.current()))
        gate.open()
        stopping.join()

    assert holders == [elector.identity]
    assert sorted(obj.at("data.n") for obj in client.list("cm")) == ["0", "done"]
    assert not client.get("leases", "test").at("spec.holderIdentity")


def test_a_standby_is_idle_even_with_a_debounced_key(maps):
    with Scripted(maps, leader=ManualLeadership(), debounce=3600) as controller:
        controller.enqueue("default/a")

        controller.wait_idle(10)

    assert controller.calls == []
