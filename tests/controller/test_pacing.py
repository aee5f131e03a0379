"""reconcile_timeout, debounce and max_per_second, on a clock that moves only when it is told to."""

import asyncio

import pytest

from informer import Controller, InformerFactory, Requeue, SyncError
from informer._controller.controller import engine_of
from informer._runtime import clock as library_clock
from tests.support.controllers import Scripted, problems
from tests.support.objects import Gate, config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("frozen_clock")


def cached(client, maps, name):
    obj = client.create(config_map(name))
    eventually(lambda: maps.synced and obj.key in maps)
    return obj


def has_heard(controller, obj):
    engine = engine_of(controller)
    eventually(
        lambda: engine.cache.store.get(obj.key) == obj and all(each.is_idle() for each in engine._listeners)
    )


def rests(controller):
    """Returns once no key is in a worker, and none may begin before the clock moves."""
    engine = engine_of(controller)
    queue = engine.queue

    def is_resting():
        held_back = not len(queue) or library_clock.now() < queue._last_taken + queue._interval
        return held_back and not queue.working_for()

    eventually(is_resting)
    return controller.names


def change(controller, client, obj, value):
    has_heard(controller, client.patch(obj, {"data": {"n": str(value)}}))


def test_a_burst_of_changes_is_one_reconcile_and_the_first_sync_does_not_wait(frozen_clock, client, maps):
    obj = cached(client, maps, "a")
    with Scripted(maps, debounce=4) as controller:
        controller.wait_for(1)
        for value in range(1, 4):
            change(controller, client, obj, value)
            controller.enqueue(obj)
            frozen_clock.advance(1)
        assert rests(controller) == ["a"]
        assert not engine_of(controller).is_idle()

        frozen_clock.advance(1)

        controller.wait_for(2)
        eventually(engine_of(controller).is_idle)
    assert [each["data"]["n"] for _, each in controller.calls] == ["0", "3"]


def test_a_steady_stream_of_changes_starves_nothing(frozen_clock, client, maps):
    obj = cached(client, maps, "a")
    with Scripted(maps, debounce=2) as controller:
        controller.wait_for(1)
        for value in range(1, 7):
            change(controller, client, obj, value)
            frozen_clock.advance(1)
            rests(controller)
    assert [each["data"]["n"] for _, each in controller.calls] == ["0", "2", "4", "6"]


def test_a_change_during_a_reconcile_waits_from_when_it_came(frozen_clock, client, maps):
    obj, gate = cached(client, maps, "a"), Gate()
    with Scripted(maps, gate, debounce=4) as controller:
        gate.wait_until_reached()
        change(controller, client, obj, 1)
        frozen_clock.advance(3)
        gate.open()
        assert rests(controller) == ["a"]

        frozen_clock.advance(1)

        assert rests(controller) == ["a", "a"]


@pytest.mark.parametrize("result", [Requeue(after=20), ValueError()])
def test_a_debounced_change_overtakes_a_requeue_or_a_backoff(frozen_clock, client, maps, result):
    def reconcile(self, key, obj):
        if isinstance(result, Exception):
            raise result
        return result

    obj = cached(client, maps, "a")
    controller = Scripted(maps, reconcile, debounce=2)
    engine_of(controller).queue._first_delay = 20
    with controller:
        controller.wait_for(1)
        change(controller, client, obj, 1)
        frozen_clock.advance(1)
        assert rests(controller) == ["a"]

        frozen_clock.advance(1)

        assert rests(controller) == ["a", "a"]


def test_debounce_delays_no_requeue_and_a_resync_does_not_cut_it_short(frozen_clock, client, maps):
    obj = cached(client, maps, "a")
    with Scripted(
        maps, lambda self, *_: Requeue() if len(self.calls) < 3 else None, debounce=5, resync=2
    ) as each:
        each.wait_for(3)
        change(each, client, obj, 1)
        frozen_clock.advance(4)
        change(each, client, obj, 2)
        assert len(rests(each)) == 3

        frozen_clock.advance(1)

        each.wait_for(4)


def test_the_rate_holds_over_all_keys_workers_requeues_and_retries(frozen_clock, client, maps):
    def reconcile(self, key, obj):
        if key == "default/a":
            raise ValueError
        return Requeue() if key == "default/b" else None

    for name in "abcd":
        cached(client, maps, name)
    with Scripted(maps, reconcile, workers=4, max_per_second=4) as controller:
        controller.wait_for(1)
        for eighths in range(1, 17):
            frozen_clock.advance(1 / 8)
            assert len(rests(controller)) == 1 + eighths // 2
        frozen_clock.advance(5)  # a pause saves nothing up
        assert len(rests(controller)) == 10


def test_putting_a_finalizer_on_does_not_use_up_the_rate(client, maps):
    cached(client, maps, "a")
    with Scripted(maps, finalizer="example.com/a", max_per_second=0.001) as controller:
        controller.wait_for(1)
    assert controller.names == ["a"]


def test_wait_idle_waits_for_keys_that_are_held_back(clock, client, maps):
    with Scripted(maps, debounce=20, max_per_second=0.05, reconcile_timeout=1) as controller:
        controller.wait_idle()
        has_heard(controller, [client.create(config_map(name)) for name in "ab"][-1])
        for done in ([], ["a"]):
            assert rests(controller) == done
            with pytest.raises(SyncError, match="it still has work"):
                controller.wait_idle(0.3)
            clock.advance(20)
        controller.wait_idle()
    assert controller.names == ["a", "b"]
    assert engine_of(controller).results == {"success": 2}  # the time in the queue is not the reconcile's


def test_a_plain_reconcile_that_returns_too_late_has_failed(frozen_clock, client, maps, caplog):
    cached(client, maps, "a")
    times = [9, 10, 0]

    def reconcile(self, key, obj):
        frozen_clock.advance(times.pop(0))
        return Requeue() if times else None

    with Scripted(maps, reconcile, reconcile_timeout=10) as controller:
        controller.wait_for(2)
        rests(controller)
        frozen_clock.advance(1)
        controller.wait_for(3)
    assert engine_of(controller).results == {"requeue": 1, "error": 1, "success": 1}
    assert len(problems(caplog)) == 1
    assert "TimeoutError: it took longer than reconcile_timeout, 10 s" in caplog.text


def test_the_requests_of_a_late_reconcile_raise_and_are_not_sent(frozen_clock, client, maps):
    obj, errors = cached(client, maps, "a"), []

    def reconcile(self, key, obj):
        self.client.get("cm", "a")
        frozen_clock.advance(10)
        for request in (lambda: self.client.get("cm", "a"), lambda: self.client.delete(obj, timeout=99)):
            with pytest.raises(TimeoutError, match="reconcile_timeout") as raised:
                request()
            errors.append(raised)

    with Scripted(maps, reconcile, reconcile_timeout=10) as controller:
        eventually(lambda: len(errors) == 2)
        rests(controller)
        assert controller.client.get("cm", "a") == obj  # outside a reconcile there is no limit


def test_a_request_that_hangs_ends_with_the_reconciles_time(clock, fake_cluster, caplog):
    def reconcile(self, key, obj):
        clock.advance(19.8)
        proxy.partition()
        try:
            self.client.get("cm", "a")
        finally:
            proxy.heal()

    fake_cluster.client.create(config_map("a"))
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:  # noqa: SIM117
        with Scripted(factory.informer("cm"), reconcile, reconcile_timeout=20):
            eventually(lambda: "longer than reconcile_timeout" in caplog.text)
    assert 'self.client.get("cm", "a")' in caplog.text


@pytest.mark.parametrize("swallows", [False, True])
def test_an_async_reconcile_is_cancelled_at_its_timeout_and_retried(
    frozen_clock, client, maps, caplog, swallows
):
    cached(client, maps, "a")
    calls = []

    class Slow(Controller):
        async def reconcile(self, key, obj):
            calls.append(key)
            try:
                if len(calls) == 1:
                    frozen_clock.advance(10)
                    await asyncio.Event().wait()
            except asyncio.CancelledError:
                if not swallows:
                    raise

    async def main():
        async with Slow(maps, reconcile_timeout=10, debounce=5, max_per_second=1) as controller:
            results = engine_of(controller).results
            await asyncio.to_thread(eventually, lambda: results["error"])
            frozen_clock.advance(1)
            await asyncio.to_thread(eventually, lambda: results["success"])

    asyncio.run(main())
    assert len(calls) == 2
    assert "longer than reconcile_timeout" in caplog.text
    assert ("await asyncio.Event().wait()" in caplog.text) is not swallows


@pytest.mark.parametrize("option", ["reconcile_timeout", "debounce", "max_per_second"])
@pytest.mark.parametrize("value", [-1, float("nan"), "1", True])
def test_a_bad_value_is_refused_by_name(maps, option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        Scripted(maps, **{option: value})
