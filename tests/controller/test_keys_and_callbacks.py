"""Keys that name no object, and methods that would never be called."""

import pytest

from informer import AsyncEventHandler, Controller, EventHandler, InformerFactory
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import config_map
from tests.support.operators import secret
from tests.support.waiting import eventually


@pytest.mark.parametrize("way", ["enqueue", "to_keys"])
def test_a_bare_name_is_resolved_as_get_would(real_cluster, namespace, way):
    obj = real_cluster.client.create(config_map("mine", namespace))
    with InformerFactory(real_cluster.client) as factory:
        maps, secrets = (factory.informer(each, namespace=namespace) for each in ("configmaps", "secrets"))
        with Scripted(maps).watches(secrets, lambda each: "mine") as controller:
            controller.wait_idle()
            if way == "enqueue":
                controller.enqueue("mine")
            else:
                real_cluster.client.create({**secret("a"), "metadata": {"name": "a", "namespace": namespace}})
            controller.wait_idle()

    assert controller.calls == [(obj.key, obj)] * 2


@pytest.mark.parametrize(
    ("kind", "bad", "good", "remedy"),
    [("configmaps", "a", "default/b", "'namespace/a'"), ("namespaces", "default/a", "b", "give the name")],
)
def test_a_key_that_cannot_be_resolved_is_an_error_and_no_reconcile(
    client, factory, caplog, kind, bad, good, remedy
):
    with Scripted(factory.informer(kind)).watches(factory.informer("secrets"), lambda obj: [bad, good]) as it:
        with pytest.raises(ValueError, match=remedy):
            it.enqueue(bad)
        client.create(secret("x"))
        it.wait_idle()

    assert [key for key, obj in it.calls if obj is None] == [good]
    assert ["to_keys failed" in each for each in problems(caplog)] == [True] and remedy in caplog.text


def test_a_key_outside_the_informers_namespaces_is_never_reconciled(client, factory, caplog):
    live = client.create(config_map("a", "kube-public"))
    maps = factory.informer("configmaps", namespace="default")
    with Scripted(maps).watches(factory.informer("configmaps"), lambda obj: obj) as controller:
        with pytest.raises(ValueError, match="outside this informer"):
            controller.enqueue(live)
        controller.wait_idle()

    assert (controller.calls, problems(caplog)) == ([], [])


def subclass(base, *names):
    async def awaited(self, *args): ...

    return type(
        "Mine", (base,), dict.fromkeys(names, awaited if base is AsyncEventHandler else lambda *args: None)
    )


def test_finalize_without_a_finalizer_is_a_type_error(maps):
    with pytest.raises(TypeError, match=r"Mine\.finalize would never be called.*finalizer="):
        subclass(Controller, "reconcile", "finalize")(maps)


@pytest.mark.parametrize("base", [EventHandler, AsyncEventHandler])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *[
            (each, "on_delete")
            for each in ("on_deleted", "onDelete", "on_remove", "on_deletion", "on_delete_async")
        ],
        *[(each, "on_update") for each in ("on_updated", "on_udpate", "on_modified", "on_change")],
        *[(each, "on_add") for each in ("on_added", "on_create")],
        ("on_sync", "on_synced"),
        ("on_shard_lose", "on_shard_lost"),
    ],
)
def test_a_near_miss_of_a_handlers_callback_is_a_type_error(maps, base, written, meant):
    mixin = subclass(base, written)
    with pytest.raises(TypeError, match=f"{written} would never be called: its spelling is {meant}"):
        maps.add_handler(subclass(mixin, "on_leave")())


@pytest.mark.parametrize(
    ("written", "meant"),
    [("finalise", "finalize"), ("finalize_async", "finalize"), ("need_finalizer", "needs_finalizer")],
)
def test_a_near_miss_of_a_controllers_callback_is_a_type_error(maps, written, meant):
    with pytest.raises(TypeError, match=f"{written} would never be called: its spelling is {meant}"):
        subclass(Controller, "reconcile", written)(maps)


def test_helpers_with_similar_names_are_left_alone(maps):
    class Handler(EventHandler):
        def on_add(self, obj):
            [self.on_deleted(each) for each in ()]

        def on_deleted(self, obj): ...
        def on_added(self, obj): ...
        def on_ready(self): ...
        def _on_updated(self): ...

    maps.add_handler(Handler()).cancel()
    operator = subclass(Controller, "reconcile", "reconcile_all", "finalize", "finalize_dns")
    assert operator(maps, finalizer=FINALIZER).informer is maps


def test_methods_that_a_handler_looks_up_by_name_are_not_taken_for_misspellings(client, maps):
    added = []

    class ByType(EventHandler):
        def on_delta(self, delta):
            getattr(self, f"on_{delta.type.lower()}")(delta.object)

        def on_added(self, obj):
            added.append(obj.name)

    maps.add_handler(ByType())
    client.create(config_map("a"))

    eventually(lambda: "a" in added)
