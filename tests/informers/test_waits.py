"""wait_until: by key, and for one object."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import InformerFactory, NotFound, SyncError
from informer._runtime.waiting import Wakeup
from tests.support.controllers import problems
from tests.support.objects import Gate, Widgets, config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def is_done(obj):
    return obj.at("data.n") == "done"


def finish(client, obj):
    return client.patch(obj, {"data": {"n": "done"}})


@pytest.fixture
def lagging(fake_cluster):
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client, sync_timeout=20) as factory:
        informer = factory.informer("configmaps", namespace="default")
        informer.wait_for_sync()
        eventually(lambda: any(each.is_watch for each in proxy.requests))
        yield informer, proxy


def test_a_wait_by_key_is_asked_about_every_state_in_order_however_slow_it_is(client, config_maps):
    gate, asked = Gate(), []

    def test(obj):
        asked.append(obj and obj.at("data.n"))
        gate()
        return asked[-1] == "last"

    with ThreadPoolExecutor() as pool:
        waited = pool.submit(config_maps.wait_until, "a", test)
        gate.wait_until_reached()
        client.delete(finish(client, client.create(config_map("a"))))
        config_maps.wait_for_write(last := client.create(config_map("a", data={"n": "last"})))
        gate.open()

    assert (asked, waited.result()) == ([None, "0", "done", None, "last"], last)


def test_a_wait_for_an_object_sees_no_earlier_state_no_absence_and_no_other_uid(client, lagging):
    informer, proxy = lagging
    informer.wait_for_write(predecessor := finish(client, client.create(config_map("a"))))
    proxy.hold_watches()
    client.delete(predecessor)
    obj = client.patch(finish(client, client.create(config_map("a"))), {"data": {"n": "again"}})
    asked = []

    with pytest.raises(SyncError):
        informer.wait_until(obj, asked.append, 0)
    with ThreadPoolExecutor() as pool:
        waited = pool.submit(
            informer.wait_until, obj.to_dict(), lambda each: asked.append(each) or is_done(each)
        )
        proxy.heal()
        eventually(lambda: asked)
        done = finish(client, obj)

    assert (asked, waited.result()) == ([obj, done], done)


def test_a_wait_for_an_object_begins_at_the_state_that_is_cached_at_the_call(client, config_maps):
    obj = client.create(config_map("a"))
    config_maps.wait_for_write(later := client.patch(finish(client, obj), {"data": {"n": "later"}}))
    asked = []

    with pytest.raises(SyncError):
        config_maps.wait_until(obj, lambda each: asked.append(each) or is_done(each), 0)

    assert asked == [later]


def test_an_object_that_goes_without_passing_is_not_found_though_a_successor_passes(client, config_maps):
    obj, asked = client.create(config_map("a")), threading.Event()

    with ThreadPoolExecutor() as pool:
        waited = pool.submit(config_maps.wait_until, obj, lambda each: asked.set() or is_done(each))
        assert asked.wait(20)
        client.delete(obj)
        client.create(config_map("a", data={"n": "done"}))

    with pytest.raises(NotFound, match="default/a never reached"):
        waited.result()


def test_the_state_that_comes_only_with_the_delete_counts(client, config_maps):
    obj, asked = client.create(config_map("a")), []

    with ThreadPoolExecutor() as pool:
        waited = pool.submit(config_maps.wait_until, obj, lambda each: asked.append(each) or each != obj)
        eventually(lambda: asked)
        client.delete(obj)

    assert waited.result().uid == obj.uid and int(waited.result().resource_version) > int(
        obj.resource_version
    )


def test_an_end_before_the_call_is_remembered_for_a_minute(clock, client, config_maps):
    obj = client.create(config_map("a"))
    client.delete(finish(client, obj))
    config_maps.wait_for_write(client.create(config_map("a")))

    assert is_done(config_maps.wait_until(obj, is_done))
    clock.advance(61)
    with pytest.raises(NotFound):
        config_maps.wait_until(obj, is_done)


def test_a_deleted_secret_is_never_remembered(client, factory):
    secrets = factory.informer("secrets")
    secrets.wait_for_write(
        obj := client.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}})
    )
    client.delete(obj)
    secrets.wait_for_delete(obj)

    with pytest.raises(NotFound):
        secrets.wait_until(obj, bool)


def test_an_object_whose_whole_life_a_relist_steps_over_is_not_found(fake_cluster, client, lagging):
    informer, proxy = lagging
    proxy.silence_watches()
    client.delete(obj := client.create(config_map("a")))
    fake_cluster.expire_history()

    async def main():
        waited = asyncio.create_task(informer.wait_until_async(obj, is_done))
        await asyncio.sleep(0)
        proxy.cut()
        await waited

    with pytest.raises(NotFound):
        asyncio.run(main())


def test_it_waits_for_the_objects_namespace_to_join(client, factory):
    informer = factory.informer("configmaps", namespace_selector="team=data")
    informer.wait_for_sync()
    obj = client.create(config_map("a", namespace := new_namespace(client), data={"n": "done"}))

    async def main():
        waited = asyncio.create_task(informer.wait_until_async(obj, is_done))
        await asyncio.sleep(0)
        client.patch(client.get("namespaces", namespace), {"metadata": {"labels": {"team": "data"}}})
        return await waited

    assert asyncio.run(main()) == obj


@pytest.mark.parametrize("wait", ["wait_until", "wait_for_write"])
def test_it_waits_for_a_kind_that_somebody_else_has_only_just_installed(fake_cluster, client, wait):
    widgets = Widgets()
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        informer = factory.informer(widgets.name, optional=True)
        informer.wait_for_sync()
        proxy.hold_watches(lambda request: request.path.endswith("/customresourcedefinitions"))
        obj = client.create(widgets.install(client).body("a"))

        informer.wait_until(obj, bool) if wait == "wait_until" else informer.wait_for_write(obj)

        assert informer.list() == [obj]


@pytest.mark.parametrize("wait", ["wait_until", "wait_for_write"])
def test_it_waits_for_a_namespace_that_has_only_just_been_labelled_again(fake_cluster, client, wait):
    def label(value):
        client.patch(client.get("namespaces", "default"), {"metadata": {"labels": {"team": value}}})

    label("data")
    obj = client.create(config_map("a"))
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        informer = factory.informer("configmaps", namespace_selector="team=data")
        informer.wait_for_sync()
        label(None)
        eventually(lambda: informer.namespaces == [])
        proxy.delay_watches(0.3)
        label("data")

        informer.wait_until(obj, bool) if wait == "wait_until" else informer.wait_for_write(obj)

        assert informer.list() == [obj]


def test_it_waits_with_a_warning_for_an_object_that_is_not_selected_yet(client, factory, caplog):
    informer = factory.informer("configmaps", label_selector="app=x")
    obj = client.create(config_map("a"))
    informer.wait_for_write(client.create(config_map("later", labels={"app": "x"})))

    with pytest.raises(SyncError):
        informer.wait_until(obj, bool, 0)
    assert ["does not select" in each for each in problems(caplog)] == [True]
    labelled = client.patch(obj, {"metadata": {"labels": {"app": "x"}}})
    assert informer.wait_until(obj, bool) == labelled


@pytest.mark.parametrize(
    ("options", "make", "words"),
    [
        ({}, lambda client: config_map("a"), "no UID"),
        ({"namespace": "kube-public"}, lambda client: client.create(config_map("a")), "never select"),
        (
            {"field_selector": "metadata.name=b"},
            lambda client: client.create(config_map("a")),
            "never select",
        ),
        ({}, lambda client: client.get("namespaces", "default"), "never be in it"),
    ],
)
def test_an_object_that_can_never_come_is_refused(client, factory, options, make, words):
    with pytest.raises(ValueError, match=words):
        factory.informer("configmaps", **options).wait_until(make(client), bool)


def test_a_change_wakes_only_those_who_wait_for_its_key(client, config_maps, monkeypatch):
    other, asked, woken = client.create(config_map("other")), [], []
    config_maps.wait_for_write(other)
    ring = Wakeup.wake
    monkeypatch.setattr(Wakeup, "wake", lambda bell: (woken.append(bell), ring(bell)))
    with ThreadPoolExecutor(20) as pool:
        for number in range(20):
            target = other if number % 2 else "other"
            pool.submit(config_maps.wait_until, target, lambda obj: asked.append(obj) or is_done(obj))
        eventually(lambda: len(asked) == 20)
        woken.clear()

        client.create(config_map("a"))
        eventually(lambda: "a" in config_maps)

        count = len(set(woken))
        finish(client, other)
    assert count < 5


@pytest.mark.parametrize("on", ["threads", "a loop"])
def test_a_thousand_jobs_that_end_and_are_deleted_at_once_with_names_reused_are_all_awaited_rightly(
    real_cluster, namespace, on
):
    client, lanes, each_lane = real_cluster.client, 20, 50

    def run_job(obj, succeeds):
        client.delete(finish(client, obj) if succeeds else obj)

    def launch(lane, number):
        obj = client.create(config_map(f"job-{lane}", namespace))
        return obj, cluster_side.submit(run_job, obj, number % 5 != 0)

    def on_a_thread(lane):
        for number in range(each_lane):
            obj, job = launch(lane, number)
            try:
                yield informer.wait_until(obj, is_done).uid == obj.uid
            except NotFound:
                yield None
            job.result()

    async def on_the_loop(lane):
        found = []
        for number in range(each_lane):
            obj, job = await asyncio.to_thread(launch, lane, number)
            waited = asyncio.gather(informer.wait_until_async(obj, is_done), return_exceptions=True)
            await asyncio.wrap_future(job)
            [result] = await waited
            found.append(None if isinstance(result, NotFound) else result.uid == obj.uid)
        return found

    async def main():
        return await asyncio.gather(*map(on_the_loop, range(lanes)))

    with (
        InformerFactory(client) as factory,
        ThreadPoolExecutor(lanes) as cluster_side,
        ThreadPoolExecutor(lanes) as callers,
    ):
        informer = factory.informer("configmaps", namespace=namespace)
        informer.wait_for_sync()
        on_threads = on == "threads" and list(callers.map(lambda lane: list(on_a_thread(lane)), range(lanes)))
        results = on_threads or asyncio.run(main())

    assert results == [[True if number % 5 else None for number in range(each_lane)]] * lanes
