"""A key waits until the caches show what its last reconcile wrote. All of it is on the real server."""

import threading

import pytest

from informer import InformerFactory, Requeue, adopt, finalizers
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import Widgets, config_map
from tests.support.waiting import eventually

OURS = {"ours": "yes"}


@pytest.fixture
def client(real_cluster):
    return real_cluster.client


@pytest.fixture
def factory(proxy):
    with InformerFactory(proxy.client) as factory:
        yield factory


@pytest.fixture
def maps(factory, namespace):
    return factory.informer("configmaps", namespace=namespace, label_selector=OURS)


@pytest.fixture
def secrets(factory, namespace):
    return factory.informer("secrets", namespace=namespace, label_selector=OURS)


@pytest.fixture
def owner(client, namespace):
    return client.create(config_map("owner", namespace, labels=OURS))


@pytest.fixture
def secret(namespace):
    def body(labels=OURS, **metadata):
        metadata = {"namespace": namespace, "labels": labels, **(metadata or {"name": "s"})}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}

    return body


@pytest.fixture
def second_look(proxy, owner, maps, secrets, caplog):
    """Runs `write` in a reconcile while the watches are held. Gives the Secrets that the next one sees."""

    def run(write, *, waits=True):
        seen = []

        def reconcile(self, key, obj):
            if len(self.calls) > 1:
                return seen.append(secrets.list())
            write(self.client)
            return Requeue()

        maps.wait_for_sync()
        secrets.wait_for_sync()
        proxy.hold_watches()
        with Scripted(maps, reconcile).owns(secrets) as controller:
            controller.wait_for(1)
            controller.drain()  # which also shows that the wait takes no worker
            assert bool(seen) is not waits
            proxy.heal()
            eventually(lambda: seen)
        assert problems(caplog) == []
        return seen[0]

    return run


@pytest.fixture
def existing(client, secrets, secret):
    def create(**metadata):
        obj = client.create(secret(name="s", **metadata))
        secrets.wait_for_write(obj)
        return obj

    return create


def ensure_a_child(secrets, secret):
    def reconcile(self, key, obj):
        if not secrets.list():
            self.client.create(adopt(secret(generateName="child-"), obj))
            return Requeue()
        return None

    return reconcile


def test_behind_a_delayed_watch_one_child_is_made_and_made_again_once_deleted(
    client, proxy, namespace, owner, maps, secrets, secret
):
    proxy.delay_watches(0.5)
    with Scripted(maps, ensure_a_child(secrets, secret), workers=4).owns(secrets) as controller:
        controller.wait_idle()
        [first] = client.list("secrets", namespace)

        client.delete(first)
        controller.wait_idle()
        [second] = client.list("secrets", namespace)

    assert second.uid != first.uid
    assert sum(request.method == "POST" for request in proxy.requests) == 2


def test_a_requeued_reconcile_sees_the_status_that_it_wrote(client, proxy, factory, namespace):
    def count_up(self, key, obj):
        if len(self.calls) == 1:
            self.client.patch(obj, {"status": {"n": 1}}, subresource="status")
            return Requeue()
        return None

    widgets = Widgets().install(client)
    client.create(widgets.body("w", namespace))
    proxy.delay_watches(1)
    with Scripted(factory.informer(widgets.name), count_up) as controller:
        controller.wait_for(2)

    assert controller.calls[1][1].at("status.n") == 1


def test_a_create_is_waited_for(second_look, secret):
    assert len(second_look(lambda client: client.create(secret()))) == 1


def test_a_write_from_a_thread_that_the_reconcile_started_is_waited_for(second_look, secret):
    def write(client):
        thread = threading.Thread(target=client.create, args=[secret()])
        thread.start()
        thread.join()

    assert len(second_look(write)) == 1


@pytest.mark.parametrize("by", ["object", "name"])
def test_a_delete_is_waited_for(second_look, existing, secret, by):
    obj = existing()

    assert second_look(lambda client: client.delete(obj if by == "object" else secret())) == []


def test_a_delete_that_a_finalizer_holds_is_waited_for_only_until_it_has_begun(second_look, existing):
    obj = existing(finalizers=[FINALIZER])

    assert [each.deleting for each in second_look(lambda client: client.delete(obj))] == [True]


def test_removing_the_last_finalizer_is_waited_for(client, second_look, secrets, existing):
    obj = client.delete(existing(finalizers=[FINALIZER]))
    secrets.wait_for_write(obj)

    assert second_look(lambda client: finalizers.remove(client, obj, FINALIZER)) == []


def test_a_write_that_leaves_the_selection_is_waited_for(second_look, existing):
    obj = existing()

    assert second_look(lambda client: client.patch(obj, {"metadata": {"labels": None}})) == []


def test_a_successor_is_waited_for(second_look, existing, secret):
    obj = existing()

    [seen] = second_look(lambda client: (client.delete(obj), client.create(secret())))
    assert seen.uid != obj.uid


def test_a_successor_outside_the_selection_does_not_hide_the_delete(second_look, existing, secret):
    obj = existing()

    assert second_look(lambda client: (client.delete(obj), client.create(secret(labels={})))) == []


def test_an_object_that_came_and_went_in_one_reconcile_is_not_seen_later(second_look, secret):
    assert second_look(lambda client: (client.create(secret()), client.delete(secret()))) == []


def test_a_write_that_changes_nothing_is_not_waited_for(second_look, existing):
    obj = existing()

    assert second_look(lambda client: client.patch(obj, {"metadata": {"labels": OURS}}), waits=False) == [obj]


def test_objects_that_no_informer_holds_are_not_waited_for(second_look, secret, namespace):
    def write(client):
        unselected = client.create(secret(labels={}))
        client.delete(client.patch(unselected, {"stringData": {"a": "b"}}))
        client.create(secret(generateName=f"{namespace}-", namespace="default"))
        client.create({**secret(), "kind": "ServiceAccount"})
        client.delete(secret(name="missing"), missing_ok=True)

    assert second_look(write, waits=False) == []


def test_a_create_whose_answer_is_lost_does_not_lead_to_a_second_child(
    client, proxy, namespace, owner, maps, secrets, secret, caplog
):
    maps.wait_for_sync()
    secrets.wait_for_sync()
    proxy.hold_watches()
    proxy.cut_next(10, match=lambda request: request.method == "POST")
    with Scripted(maps, ensure_a_child(secrets, secret)).owns(secrets) as controller:
        eventually(lambda: "Unreachable" in caplog.text)
        controller.enqueue(owner)
        controller.drain()
        proxy.heal()
        controller.wait_idle()

    assert len(client.list("secrets", namespace)) == 1


def test_a_reconcile_that_raises_after_its_write_still_waits(proxy, owner, maps, secrets, secret):
    def create_and_fail(self, key, obj):
        if not secrets.list():
            self.client.create(secret(generateName="child-"))
            raise ValueError

    secrets.wait_for_sync()
    proxy.hold_watches()
    with Scripted(maps, create_and_fail).owns(secrets) as controller:
        controller.wait_for(1)
        controller.enqueue(owner)
        controller.drain()

    assert len(controller.calls) == 1


def test_a_write_that_the_watch_does_not_bring_is_fetched_and_never_made_twice(
    clock, client, proxy, namespace, owner, maps, secrets, secret, caplog
):
    secrets.wait_for_sync()
    proxy.hold_watches()
    with Scripted(maps, ensure_a_child(secrets, secret)).owns(secrets) as controller:
        controller.wait_for(1)
        controller.drain()
        clock.advance(31)
        eventually(lambda: len(controller.calls) > 1 or clock.advance(0.5))
        controller.drain()

    assert len(client.list("secrets", namespace)) == 1
    [warning] = [each for each in problems(caplog) if "does not show a reconcile's writes" in each]
    assert f"key={owner.key}" in warning
