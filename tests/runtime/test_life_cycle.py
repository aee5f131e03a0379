"""What all the parts that can be started and stopped have in common."""

import asyncio
import itertools
import signal
import sys
import threading
from pathlib import Path

import pytest

import informer
from informer import Client, Controller, InformerFactory, LeaderElector, Shards
from tests.support.controllers import Scripted
from tests.support.objects import config_map
from tests.support.waiting import eventually

LIBRARY = str(Path(informer.__file__).parent)


def our_threads():
    """Without the I/O thread, which the test's own client keeps for its idle connections."""
    return {each.name for each in threading.enumerate() if each.name.startswith("informer")} - {"informer io"}


def start_everything(client, then=lambda: None):
    with InformerFactory(client) as factory:
        maps = factory.informer("configmaps", namespace_selector="kubernetes.io/metadata.name")
        factory.informer_set(["secrets"])
        with LeaderElector("lock", client=client) as elector, Shards("app", count=2, client=client):
            maps.add_handler(lambda delta: None, leader=elector)
            with Scripted(maps, leader=elector, workers=2):
                then()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_ctrl_c_at_any_step_of_a_start_leaves_no_thread(client):
    def calls_until_started(interrupt_at):
        calls = itertools.count(1)

        def on_event(frame, event, argument):
            if (
                event == "call"
                and frame.f_code.co_filename.startswith(LIBRARY)
                and next(calls) == interrupt_at
            ):
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        try:
            sys.setprofile(on_event)
            start_everything(client, then=lambda: sys.setprofile(None))
        finally:
            sys.setprofile(None)
        return next(calls)

    calls_until_started(None)  # This fills the caches of discovery and of imports.
    total, interrupted = calls_until_started(None), 0
    for nth in range(1, total, total // 100):
        try:
            calls_until_started(nth)
        except KeyboardInterrupt:
            interrupted += 1
        eventually(lambda: not our_threads())

    assert interrupted > 50
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_ctrl_c_just_after_any_thread_has_started_leaves_no_thread(client, monkeypatch):
    start = threading.Thread.start
    for nth in itertools.count(1):
        starts = itertools.count(1)

        def start_and_interrupt(thread, starts=starts, nth=nth):
            start(thread)
            if threading.current_thread() is threading.main_thread() and next(starts) == nth:
                raise KeyboardInterrupt

        monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
        try:
            start_everything(client)
            break
        except KeyboardInterrupt:
            eventually(lambda: not our_threads())

    assert nth > 10


def test_a_ctrl_c_in_the_middle_of_a_stop_does_not_cut_the_stop_short(client):
    class Interrupting:
        def current(self):
            return None

        def subscribe(self, callback):
            return lambda: signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), InformerFactory(client) as factory:
        factory.informer("configmaps").add_handler(print, leader=Interrupting())
        factory.informer("secrets").add_handler(print)

    eventually(lambda: not our_threads())


@pytest.mark.parametrize("kind", [InformerFactory, Controller, LeaderElector, Shards, Client])
def test_async_with_calls_the_same_stop_as_with(fake_cluster, client, config_maps, kind):
    stops, method = [], "close" if kind is Client else "stop"

    def stop(self):
        stops.append(self)
        getattr(kind, method)(self)

    def make():
        subclass = type("Mine", (kind,), {method: stop, "reconcile": lambda self, key, obj: None})
        if kind in (LeaderElector, Shards):
            return subclass("lock", client=client)
        return subclass({InformerFactory: client, Controller: config_maps}.get(kind, fake_cluster.api_client))

    async def use():
        async with make() as part:
            return part

    with make() as first:
        pass
    second = asyncio.run(use())

    assert stops == [first, second]


@pytest.mark.parametrize("is_async", [False, True])
def test_the_librarys_log_lines_inside_a_reconcile_carry_its_controller_and_key(
    client, factory, config_maps, caplog, is_async
):
    labelled = factory.informer("configmaps", label_selector="mine")
    other = client.create(config_map("other", "kube-public"))
    labelled.wait_for_sync()

    def make_the_library_warn():
        with pytest.raises(informer.SyncError):
            labelled.wait_until(other, lambda obj: True, timeout=0)

    class Plain(Controller):
        def reconcile(self, key, obj):
            if key == "default/a":
                make_the_library_warn()

    class Async(Controller):
        async def reconcile(self, key, obj):
            Plain.reconcile(self, key, obj)

    async def reconcile_once():
        async with (Async if is_async else Plain)(config_maps, name="sites") as controller:
            await controller.wait_idle_async()

    client.create(config_map("a"))
    asyncio.run(reconcile_once())
    make_the_library_warn()

    inside, *_, outside = [each.fields for each in caplog.records if "may never come" in each.getMessage()]
    assert inside == {
        "resource": "configmaps",
        "controller": "sites",
        "key": "default/a",
        "object": other.key,
    }
    assert outside == {"resource": "configmaps", "key": other.key}
