"""informer.finalizers, on the real server."""

import pytest

from informer import ApiError, Client, Forbidden, InformerFactory, NotFound, finalizers
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import Widgets, config_map, new_namespace
from tests.support.waiting import eventually

A, B = "example.com/a", "example.com/b"


@pytest.fixture
def client(real_cluster):
    return real_cluster.client


def held_by(client, obj):
    return list(client.get("configmaps", obj.name, obj.namespace).finalizers)


def test_add_from_a_stale_copy_keeps_what_others_added_and_can_be_repeated(client, namespace):
    stale = client.create(config_map("a", namespace))
    finalizers.add(client, stale, B)

    added = finalizers.add(client, stale, A)

    assert list(added.finalizers) == [B, A]
    assert finalizers.add(client, stale, A) == added


def test_remove_from_a_stale_copy_does_not_put_back_what_another_removed(client, namespace):
    stale = client.delete(client.create(config_map("a", namespace, finalizers=[A, B])))
    assert list(finalizers.remove(client, stale, B).finalizers) == [A]

    assert finalizers.remove(client, stale, A) is None
    assert client.list("configmaps", namespace) == []
    assert finalizers.remove(client, stale, A) is None


def test_remove_from_a_stale_copy_keeps_what_another_added(client, namespace):
    stale = client.create(config_map("a", namespace, finalizers=[A]))
    client.patch(stale, {"metadata": {"finalizers": [B, A]}})

    assert list(finalizers.remove(client, stale, A).finalizers) == [B]


def test_a_stale_copy_that_shows_nothing_to_do_is_not_believed(client, namespace):
    without = client.create(config_map("a", namespace))
    with_it = finalizers.add(client, without, A)

    assert not finalizers.remove(client, without, A).finalizers
    assert list(finalizers.add(client, with_it, A).finalizers) == [A]


def test_a_successor_of_the_same_name_is_never_touched(client, namespace):
    old = client.create(config_map("a", namespace, finalizers=[A]))
    client.delete(finalizers.remove(client, old, A))
    successor = client.create(config_map("a", namespace, finalizers=[A]))

    assert finalizers.remove(client, old, A) is None
    with pytest.raises(NotFound):
        finalizers.add(client, old, B)
    assert client.get("configmaps", "a", namespace) == successor


def test_an_object_that_is_being_deleted_takes_no_finalizer(client, namespace):
    stale = client.create(config_map("a", namespace, finalizers=[B]))
    deleting = client.delete(stale)

    assert finalizers.add(client, stale, A) == deleting


def test_a_change_elsewhere_in_the_object_costs_no_second_request(client, proxy, namespace):
    stale = client.create(config_map("a", namespace))
    client.patch(stale, {"data": {"n": "1"}})

    assert finalizers.add(proxy.client, stale, A)["data"] == {"n": "1"}
    assert [request.method for request in proxy.requests if "configmaps" in request.path] == ["PATCH"]


def test_a_name_that_cannot_be_a_finalizer_is_an_error(client, namespace):
    obj = client.create(config_map("a", namespace))

    with pytest.raises(ValueError, match=r"example\.com/cleanup"):
        finalizers.add(client, obj, "not a name")
    with pytest.raises(ValueError, match=r"example\.com/cleanup"):
        finalizers.remove(client, obj, "")
    with pytest.raises(ApiError, match="finalizer"):
        finalizers.add(client, obj, "no-domain")
    assert held_by(client, obj) == []


def test_find_stuck_searches_every_kind_for_what_has_been_held_long_enough(client, namespace):
    widgets, elsewhere = Widgets().install(client), new_namespace(client)
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole"}
    bodies = [
        config_map("held", namespace, finalizers=[A]),
        widgets.body("held", namespace, finalizers=[A]),
        config_map("held", elsewhere, finalizers=[A]),
        {**role, "metadata": {"name": namespace, "finalizers": [A]}},
    ]
    held = [client.delete(client.create(body)) for body in bodies]
    live = client.create(config_map("live", namespace, finalizers=[A]))

    def found(*args, **options):
        return {obj.uid for obj in finalizers.find_stuck(client, *args, **options)}

    assert found(namespace) == set()
    assert found(namespace, older_than=0.001) == {obj.uid for obj in held[:2]}
    assert found(older_than=0) & {obj.uid for obj in [*held, live]} == {obj.uid for obj in held}
    for obj in held:
        finalizers.remove(client, obj, A)


def test_find_stuck_says_which_kinds_it_could_not_search(fake_cluster, caplog):
    client = fake_cluster.client
    held = client.delete(client.create(config_map("held", finalizers=[A])))
    fake_cluster.fail_next(403, resource="secrets")

    assert [obj.uid for obj in finalizers.find_stuck(client, older_than=0)] == [held.uid]
    assert problems(caplog) == ["some kinds could not be searched for stuck objects kinds=secrets"]


def test_find_stuck_raises_if_it_may_search_nothing(real_cluster, namespace):
    nobody = Client.from_kubeconfig(real_cluster.kubeconfig_for(namespace, "nobody"))

    with pytest.raises(Forbidden):
        finalizers.find_stuck(nobody, namespace)


@pytest.mark.timeout(300)
def test_only_a_finalizer_traps_a_namespace_and_find_stuck_and_remove_free_it(client):
    free, trapped = new_namespace(client), new_namespace(client)
    for namespace, finalizer in ((free, None), (trapped, FINALIZER)):
        client.create(config_map("a", namespace))
        with InformerFactory(client) as factory:
            maps = factory.informer("configmaps", namespace=namespace)
            with Scripted(maps, finalizer=finalizer) as controller:
                controller.wait_idle()
        client.delete(client.get("namespaces", namespace))

    def conditions(name):
        """None once the namespace is gone."""
        for namespace in client.list("namespaces", field_selector={"metadata.name": name}):
            return [each["reason"] for each in namespace.at("status.conditions") or ()]
        return None

    eventually(lambda: conditions(free) is None, timeout=90)
    eventually(lambda: "SomeFinalizersRemain" in conditions(trapped), timeout=90)
    [stuck] = finalizers.find_stuck(client, trapped, older_than=0)
    assert (stuck.kind, stuck.name, list(stuck.finalizers)) == ("ConfigMap", "a", [FINALIZER])

    assert finalizers.remove(client, stuck, FINALIZER) is None
    eventually(lambda: conditions(trapped) is None, timeout=90)
