"""Informer.fetch: whole objects through a metadata-only informer."""

import asyncio
import base64
import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import (
    ApiError,
    Client,
    Controller,
    Forbidden,
    InformerFactory,
    NotFound,
    Object,
    SyncError,
    Unreachable,
)
from informer._informers import fetcher
from tests.runtime.test_fork import in_a_child
from tests.support.controllers import Scripted
from tests.support.objects import Gate, config_map, grant, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def is_get(request):
    return request.method == "GET" and "/secrets/" in request.path


def password(secret):
    return secret and base64.b64decode(secret["data"]["password"]).decode()


class Scene:
    """A namespace with the Secret "a", and a metadata-only informer that reaches it through a proxy."""

    def __init__(self, client, proxy, factory):
        self.client, self.proxy, self.factory = client, proxy, factory
        self.namespace = new_namespace(client)
        self.first = self.write("one")
        self.secrets = self.informer(metadata_only=True, label_selector="!hidden")

    def informer(self, **options):
        informer = self.factory.informer("secrets", namespace=self.namespace, **options)
        informer.wait_for_sync()
        eventually(lambda: informer.status.state == "watching")
        return informer

    def write(self, text, name="a", **metadata):
        metadata = {"name": name, "namespace": self.namespace, **metadata}
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"password": text}}
        return self.client.apply(body, field_manager="test")

    def gets(self):
        return len(list(filter(is_get, self.proxy.requests)))

    def hold_next_get(self):
        self.proxy.before_next(is_get, gate := Gate())
        return gate

    def answer_next_get_with(self, obj):
        self.proxy.fail_next(200, match=is_get, body=obj.to_dict())

    def wait_for_callers(self, count):
        flights = self.secrets._cache.scope.fetcher._flights
        eventually(lambda: sum(len(each.callers) for each in list(flights.values())) == count)

    def whole_secrets_in_memory(self):
        gc.collect()
        objects = [each for each in gc.get_objects() if type(each) is Object and each is not self.first]
        return [each.name for each in objects if each.namespace == self.namespace and not each.partial]


@pytest.fixture
def scene(real_cluster, proxy):
    with InformerFactory(proxy.client, sync_timeout=20) as factory:
        yield Scene(real_cluster.client, proxy, factory)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_an_object_is_read_once_for_each_version_and_an_absent_one_never(scene):
    secrets = scene.secrets
    assert secrets.fetch("missing") is None
    fetched = secrets.fetch("a")
    assert (password(fetched), fetched.partial, secrets.get("a").partial) == ("one", False, True)
    assert secrets.fetch(f"{scene.namespace}/a") is secrets.fetch("a", scene.namespace) is fetched
    secrets.relist()
    secrets.wait_for_write(scene.write("other", "b"))
    assert (secrets.fetch("a"), scene.gets()) == (fetched, 1)

    secrets.wait_for_write(scene.write("two"))
    assert [password(secrets.fetch("a")), password(asyncio.run(secrets.fetch_async("a")))] == ["two", "two"]
    assert scene.gets() == 2
    with pytest.raises(ValueError, match="outside this informer"):
        secrets.fetch("elsewhere/a")


def test_fetch_async_awaits_the_first_sync_and_takes_cluster_scoped_kinds(cluster):
    async def main(factory):
        return await factory.informer("namespaces", metadata_only=True).fetch_async("default")

    with InformerFactory(cluster.client) as factory:
        assert asyncio.run(main(factory)).at("status.phase") == "Active"


def test_on_a_whole_informer_it_is_get(scene):
    whole = scene.informer(transform=lambda secret: {"type": secret["type"]})
    assert whole.fetch("a") is asyncio.run(whole.fetch_async("a")) is whole.get("a")
    assert (whole.fetch("missing"), scene.gets()) == (None, 0)


def test_a_transform_of_the_metadata_leaves_the_fetched_object_whole(scene):
    scene.write("two", labels={"a": "b"})
    bare = scene.informer(metadata_only=True, transform=lambda _: {"metadata": {}}, label_selector="a=b")
    assert (bare.get("a").labels, bare.fetch("a").labels, password(bare.fetch("a"))) == (
        {},
        {"a": "b"},
        "two",
    )
    assert "managedFields" not in bare.fetch("a")["metadata"]
    assert scene.informer(metadata_only=True, keep_managed_fields=True).fetch("a")["metadata"][
        "managedFields"
    ]


def test_threads_and_event_loops_share_one_request(scene, pool):
    async def many():
        return await asyncio.gather(*(scene.secrets.fetch_async("a") for _ in range(10)))

    gate = scene.hold_next_get()
    calls = [pool.submit(lambda: [scene.secrets.fetch("a")]) for _ in range(4)]
    calls += [pool.submit(asyncio.run, many()) for _ in range(2)]
    scene.wait_for_callers(24)
    gate.open()
    assert [password(each) for call in calls for each in call.result()] == ["one"] * 24
    assert scene.gets() == 1


@on_a_loop
async def test_a_blocking_call_can_join_the_request_of_a_task_on_its_own_loop(scene):
    gate = scene.hold_next_get()
    task = asyncio.create_task(scene.secrets.fetch_async("a"))
    await asyncio.to_thread(gate.wait_until_reached)
    threading.Thread(target=lambda: (scene.wait_for_callers(2), gate.open())).start()
    assert scene.secrets.fetch("a") is await task
    assert scene.gets() == 1


@on_a_loop
async def test_a_request_outlives_a_cancelled_caller_but_not_the_last_one(scene):
    gate = scene.hold_next_get()
    first, second = (asyncio.create_task(scene.secrets.fetch_async("a")) for _ in range(2))
    await asyncio.to_thread(gate.wait_until_reached)
    first.cancel()
    await asyncio.wait([first])
    gate.open()
    assert (password(await second), scene.gets()) == ("one", 1)

    await scene.secrets.wait_for_write_async(scene.write("two"))
    gate = scene.hold_next_get()
    only = asyncio.create_task(scene.secrets.fetch_async("a"))
    await asyncio.to_thread(gate.wait_until_reached)
    only.cancel()
    await asyncio.wait([only])
    assert password(await scene.secrets.fetch_async("a")) == "two"
    gate.open()


def test_a_newer_state_than_the_cache_has_is_returned_and_not_read_again(scene):
    scene.proxy.hold_watches()
    scene.write("two")
    latest = scene.write("three")
    assert [password(scene.secrets.fetch("a")) for _ in range(2)] == ["three", "three"]
    scene.proxy.heal()
    scene.secrets.wait_for_write(latest)
    assert (password(scene.secrets.fetch("a")), scene.gets()) == ("three", 1)


@pytest.mark.parametrize("how", ["deleted", "unselected"])
def test_an_object_that_has_left_on_the_server_is_none_until_it_returns(scene, how):
    scene.proxy.hold_watches()
    if how == "deleted":
        scene.client.delete(scene.first)
    else:
        scene.write("two", labels={"hidden": "yes"})
    assert (scene.secrets.fetch("a"), scene.secrets.fetch("a"), scene.gets()) == (None, None, 1)
    scene.proxy.heal()
    scene.secrets.wait_for_write(scene.write("three"))
    assert password(scene.secrets.fetch("a")) == "three"


@pytest.mark.parametrize("change", ["updated", "replaced", "deleted"])
def test_a_reply_that_the_cache_has_overtaken_is_neither_returned_nor_kept(scene, pool, monkeypatch, change):
    read, arrived, release = fetcher.Fetcher._read, threading.Event(), threading.Event()

    async def slow_read(self, flight):
        reply = await read(self, flight)
        arrived.set()
        await asyncio.to_thread(release.wait, 20)
        return reply

    monkeypatch.setattr(fetcher.Fetcher, "_read", slow_read)
    early = pool.submit(scene.secrets.fetch, "a")
    assert arrived.wait(20)
    if change != "updated":
        scene.client.delete(scene.first)
        scene.secrets.wait_for_delete(scene.first)
    if change != "deleted":
        scene.secrets.wait_for_write(scene.write("two"))
    late = pool.submit(scene.secrets.fetch, "a")
    scene.wait_for_callers(1 if change == "deleted" else 2)
    release.set()
    expected = ([None, None], [], 1) if change == "deleted" else (["two", "two"], ["a"], 2)
    passwords = [password(early.result()), password(late.result())]
    assert (passwords, scene.whole_secrets_in_memory(), scene.gets()) == expected


def test_a_server_that_is_behind_the_cache_is_an_error(scene):
    scene.secrets.wait_for_write(scene.write("two"))
    for _ in range(3):
        scene.answer_next_get_with(scene.first)
    with pytest.raises(SyncError, match="older resourceVersion"):
        scene.secrets.fetch("a")
    assert password(scene.secrets.fetch("a")) == "two"


def test_a_state_that_a_relist_does_not_confirm_is_read_again(scene):
    lost = scene.first.to_dict()
    lost["metadata"]["resourceVersion"] = "999999999"
    scene.proxy.fail_next(200, match=is_get, body=lost)
    assert scene.secrets.fetch("a").resource_version == "999999999"
    scene.secrets.relist()
    eventually(lambda: scene.secrets.fetch("a").resource_version == scene.first.resource_version)


@pytest.mark.parametrize("end", ["change", "delete", "stop"])
def test_the_data_of_a_secret_does_not_linger(scene, end):
    scene.secrets.fetch("a")
    assert scene.whole_secrets_in_memory() == ["a"]
    if end == "change":
        scene.secrets.wait_for_write(scene.write("two"))
    elif end == "delete":
        scene.client.delete(scene.first)
        scene.secrets.wait_for_delete(scene.first)
    else:
        scene.factory.remove(scene.secrets)
    assert scene.whole_secrets_in_memory() == []


def test_beyond_the_memory_limit_the_object_used_longest_ago_is_forgotten(scene, monkeypatch):
    monkeypatch.setattr(fetcher, "_MAX_HELD_BYTES", 35_000)
    for name in "xyz":
        scene.secrets.wait_for_write(scene.write(name * 10_000, name))
    for name in "xyxzx":
        assert password(scene.secrets.fetch(name)) == name * 10_000
    assert (sorted(scene.whole_secrets_in_memory()), scene.gets()) == (["x", "z"], 3)


def test_a_failure_reaches_every_caller_and_is_not_remembered(scene, pool):
    scene.proxy.partition()
    scene.proxy.fail_next(500, match=is_get)
    calls = [pool.submit(scene.secrets.fetch, "a") for _ in range(3)]
    scene.wait_for_callers(3)
    scene.proxy.heal()
    assert [(type(call.exception()), call.exception().status) for call in calls] == [(ApiError, 500)] * 3

    scene.proxy.fail_next(404, match=is_get, body="404 page not found")
    with pytest.raises(NotFound):  # A path that is not served does not mean that the object is gone.
        scene.secrets.fetch("a")
    assert password(scene.secrets.fetch("a")) == "one"


def test_a_missing_right_is_named(scene, real_cluster):
    grant(scene.client, scene.namespace, "reader", "", "secrets", ["list", "watch"])
    kubeconfig = real_cluster.kubeconfig_for(scene.namespace, "reader")
    with Client.from_kubeconfig(kubeconfig) as client, InformerFactory(client) as factory:
        secrets = factory.informer("secrets", namespace=scene.namespace, metadata_only=True)
        with pytest.raises(Forbidden, match='grant this account "get" on secrets'):
            secrets.fetch("a")


def test_a_stop_ends_the_wait_and_the_request(scene, pool):
    gate = scene.hold_next_get()
    call = pool.submit(scene.secrets.fetch, "a")
    gate.wait_until_reached()
    scene.factory.stop()
    with pytest.raises(SyncError, match="stopped"):
        call.result(20)
    gate.open()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_no_fetched_data_and_is_told_to_ask_the_factory_again(scene):
    def story(warnings):
        assert scene.whole_secrets_in_memory() == []
        with pytest.raises(SyncError, match="forked"):
            scene.secrets.fetch("a")

    scene.secrets.fetch("a")
    in_a_child(story)
    assert (password(scene.secrets.fetch("a")), scene.gets()) == ("one", 1)


def test_a_reconcile_timeout_ends_only_the_wait_of_that_reconcile(clock, scene, pool):
    errors = []

    def reconcile(controller, key, obj):
        try:
            scene.secrets.fetch("a")
        except Unreachable as error:
            errors.append(error)

    gate = scene.hold_next_get()
    with Scripted(scene.secrets, reconcile, reconcile_timeout=10):
        gate.wait_until_reached()
        patient = pool.submit(scene.secrets.fetch, "a")
        scene.wait_for_callers(2)
        clock.advance(11)
        eventually(lambda: errors)
        gate.open()
        assert (password(patient.result()), scene.gets()) == ("one", 1)
    assert isinstance(errors[0], TimeoutError)
    assert "reconcile_timeout" in str(errors[0])


def test_a_reconcile_does_not_get_a_fetched_object_from_a_stale_cache(scene):
    errors = []

    def reconcile(controller, key, obj):
        try:
            scene.secrets.fetch("a")
        except SyncError as error:
            errors.append(str(error))

    scene.secrets.fetch("a")
    scene.proxy.fail_next(500, times=1000, match=lambda request: "/secrets" in request.path)
    scene.proxy.cut_watches()
    eventually(lambda: scene.secrets.status.last_error)
    assert password(scene.secrets.fetch("a")) == "one"
    scene.client.create(config_map("user", scene.namespace))
    with Scripted(scene.factory.informer("configmaps", namespace=scene.namespace), reconcile):
        assert "is stale" in eventually(lambda: errors)[0]


@pytest.mark.parametrize("style", ["plain", "async"])
@on_a_loop
async def test_an_operator_follows_the_secret_that_its_object_names(cluster, style):
    seen = []

    class Plain(Controller):
        def reconcile(self, key, obj):
            seen.append(password(scene.secrets.fetch(obj["data"]["secret"])))

    class Async(Controller):
        async def reconcile(self, key, obj):
            seen.append(password(await scene.secrets.fetch_async(obj["data"]["secret"])))

    async def sees(*expected):
        await asyncio.to_thread(eventually, lambda: seen == list(expected))

    with FaultProxy(cluster) as proxy, InformerFactory(proxy.client) as factory:
        scene = Scene(cluster.client, proxy, factory)
        user = cluster.client.create(config_map("user", scene.namespace, data={"secret": "a"}))
        users = factory.informer("configmaps", namespace=scene.namespace)
        async with (Plain if style == "plain" else Async)(users).references(
            scene.secrets, "data.secret"
        ) as ours:
            await sees("one")
            ours.enqueue(user)
            await sees("one", "one")
            scene.write("two")
            await sees("one", "one", "two")
            cluster.client.delete(scene.first)
            await sees("one", "one", "two", None)
        assert scene.gets() == 2
