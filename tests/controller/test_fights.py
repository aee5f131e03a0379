"""Writers that undo each other's changes."""

import pytest

from informer import InformerFactory
from informer._controller.controller import engine_of
from informer._model.validation import is_at_least
from tests.support.controllers import Scripted, problems
from tests.support.objects import config_map, new_namespace
from tests.support.waiting import eventually

WRITES = {
    "patch": lambda self, obj, value: self.client.patch(obj, {"data": {"n": value}}),
    "apply": lambda self, obj, value: self.client.apply(
        config_map(obj.name, data={"n": value}), field_manager=value, force=True
    ),
    "JSON patch": lambda self, obj, value: self.client.patch(
        obj, [{"op": "add", "path": "/data/n", "value": value}]
    ),
    "update": lambda self, obj, value: self.client.update({**obj, "data": {"n": value}}),
}


def fights(caplog):
    return [each for each in problems(caplog) if "keeps undoing" in each]


def wants(value, write):
    def reconcile(self, key, obj):
        if obj is not None and obj.name == "a" and obj.at("data.n") != value:
            WRITES[write](self, obj, value)

    return reconcile


def longest_delay(*controllers):
    return max(
        (
            fight.loop.delay
            for each in controllers
            for fight in list(engine_of(each)._hot_loops._fights.values())
        ),
        default=0,
    )


@pytest.mark.parametrize("write", WRITES)
def test_two_controllers_that_fight_over_a_field_name_each_other_and_back_off(
    clock, client, maps, caplog, write
):
    client.create(config_map("a"))
    red, blue = (Scripted(maps, wants(name, write), name=name) for name in ("red", "blue"))
    with red, blue:
        eventually(lambda: fights(caplog))
        eventually(lambda: clock.advance(0.25) or longest_delay(red, blue) >= 4)
    assert len(red.calls) < 100
    assert 1 <= len(fights(caplog)) == len({each.split("controller=")[1][:3] for each in fights(caplog)})
    for warning in fights(caplog):
        other = "blue" if "controller=red" in warning else "red"
        assert (
            f'object="ConfigMap default/a" fields=data.n other_writer="the controller {other} for' in warning
        )


def test_in_a_fight_each_write_waits_twice_as_long_as_the_last(frozen_clock, client, maps):
    def hear_of(state):
        eventually(lambda: is_at_least(maps.get(obj.key).resource_version, state.resource_version))
        eventually(lambda: all(each.is_idle() for each in engine._listeners))

    def wait_until_it_is_ours():
        hear_of(eventually(lambda: (now := client.get("cm", "a")).at("data.n") == "ours" and now))
        eventually(lambda: not (len(queue) or queue.working_for()) or frozen_clock.advance(0.0001))

    obj = client.create(config_map("a"))
    with Scripted(maps, wants("ours", "patch")) as controller:
        engine = engine_of(controller)
        queue = engine.queue
        wait_until_it_is_ours()
        while longest_delay(controller) == 0:
            client.patch(obj, {"data": {"n": "theirs"}})
            wait_until_it_is_ours()
        for delay in (0.25, 0.5, 1):
            hear_of(client.patch(obj, {"data": {"n": "theirs"}}))
            frozen_clock.advance(delay * 0.6)
            assert (len(queue), queue.working_for(), list(queue._debounced)) == (0, [], [obj.key])
            frozen_clock.advance(delay * 0.5)
            wait_until_it_is_ours()


def test_a_writer_in_another_process_is_named_by_its_field_manager(real_cluster, caplog):
    client = real_cluster.client
    namespace = new_namespace(client)
    theirs = config_map("a", namespace, data={"n": "theirs"})
    with InformerFactory(client) as factory:
        maps = factory.informer("configmaps", namespace=namespace)
        with Scripted(maps, wants("ours", "patch")):
            maps.add_handler(lambda delta: client.apply(theirs, field_manager="helm", force=True))
            client.create(theirs)
            [warning] = eventually(lambda: fights(caplog))
    assert warning.endswith('other_writer="the field manager helm"')


def with_owner(child, owner):
    reference = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "name": owner.name,
        "uid": owner.uid,
        "controller": True,
    }
    return {**child, "metadata": {**child["metadata"], "ownerReferences": [reference]}}


def test_two_owners_that_want_one_child_are_named_and_still_hear_of_their_own_changes(
    frozen_clock, client, factory, maps, caplog
):
    def reconcile(self, key, obj):
        child = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "shared"}}
        if obj.at("data.n") == "0":
            self.client.apply(with_owner(child, obj), field_manager="both", force=True)

    owners = [client.create(config_map(name)) for name in "ab"]
    with Scripted(maps, reconcile).owns(factory.informer("secrets")) as controller:
        warning = eventually(lambda: frozen_clock.advance(0.01) or fights(caplog))[0]
        assert 'object="Secret default/shared"' in warning
        assert f"its owner ConfigMap {'b' if 'key=default/a' in warning else 'a'}" in warning

        client.patch(owners[0], {"data": {"n": "1"}})

        # The other owner may be reconciled again afterwards, so the change need not be in the last call.
        eventually(
            lambda: frozen_clock.advance(0.001) or any(obj.at("data.n") == "1" for _, obj in controller.calls)
        )


def test_a_child_that_is_deleted_as_fast_as_it_is_made_is_a_fight(client, factory, maps, caplog):
    def reconcile(self, key, obj):
        child = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "child"}}
        self.client.apply(with_owner(child, obj), field_manager="ours")

    secrets = factory.informer("secrets")
    secrets.add_handler(lambda delta: client.delete(delta.object, missing_ok=True))
    client.create(config_map("a"))
    with Scripted(maps, reconcile).owns(secrets):
        assert 'object="Secret default/child"' in eventually(lambda: fights(caplog))[0]


CALM = {
    "the same write, which changes nothing": lambda obj: {"data": {"ours": "same"}},
    "an answer to each change": lambda obj: {"data": {"ours": obj.at("data.n")}},
}


@pytest.mark.parametrize("patch", CALM)
def test_many_writes_beside_a_busy_neighbour_are_no_fight(client, maps, caplog, patch):
    obj = client.create(config_map("a"))
    with Scripted(
        maps, lambda self, key, obj: self.client.patch(obj, CALM[patch](obj)) and None
    ) as controller:
        for number in range(25):
            client.patch(obj, {"data": {"n": str(number % 2)}})
            controller.wait_idle()
        assert longest_delay(controller) == 0
    assert problems(caplog) == []


def test_drift_that_comes_now_and_then_is_no_fight(clock, client, maps, caplog):
    obj = client.create(config_map("a"))
    with Scripted(maps, wants("ours", "patch")) as controller:
        for _ in range(20):
            controller.wait_idle()
            clock.advance(3)
            client.patch(obj, {"data": {"n": "theirs"}})
    assert fights(caplog) == []
