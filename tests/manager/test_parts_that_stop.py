"""run() ends with the cause when a part stops unasked, and starts the electors that its parts wait for."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future

import pytest

from informer import (
    Controller,
    InformerError,
    InformerFactory,
    LeaderElector,
    Shards,
    SyncError,
    monitoring,
    run,
    run_async,
)
from tests.support.controllers import Scripted, problems
from tests.support.objects import Gate, config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

# Nothing that a program can do ends one of the library's threads, so these are made to raise.
THREADS = {
    "worker": "informer._controller.workqueue.ControllerQueue.get",
    "worker before a reconcile": "informer._controller.triggers.Triggers.begin",
    "worker after a reconcile": "informer._controller.triggers.Triggers.end",
    "handler": "informer._cache.listener.Listener.finish",
    "reflector": "informer._cache.reflector.Reflector._apply",
    "set": "informer._informers.informer_set.ManyKinds.wanted",
    "namespaces": "informer._informers.one_kind.SelectedNamespaces.wanted",
    "elector": "informer._leaderelection.elector.LeaderCampaign._attempt",
    "shards": "informer._leaderelection.replica.Replica.sync",
}


class Unforeseen(BaseException):
    pass


class Program:
    """Calls run() on a thread of its own."""

    def __init__(self, runner, client, namespace, monkeypatch):
        self.client, self.namespace = client, namespace
        self.factory = InformerFactory(client)
        self.maps = self.factory.informer("configmaps", namespace=namespace, label_selector="mine")
        self.outcome = Future()
        self._runner, self._monkeypatch = runner, monkeypatch
        self._thread = None

    def leader(self, kind=LeaderElector, **options):
        defaults = {"namespace": self.namespace, "client": self.client, "retry_period": 0.1}
        return kind("lock", **defaults | ({"count": 2} if kind is Shards else {}) | options)

    def create(self, name):
        return self.client.create(config_map(name, self.namespace, labels={"mine": "yes"}))

    def holders(self):
        return {each.at("spec.holderIdentity") for each in self.client.list("leases", self.namespace)} - {""}

    def start(self, *parts):
        def call():
            try:
                self.outcome.set_result(self._runner(*parts))
            except BaseException as error:
                self.outcome.set_exception(error)

        self._thread = threading.Thread(target=call, daemon=True)
        self._thread.start()

    def run(self, *parts):
        """Returns once the parts have been started."""
        started = threading.Event()

        @contextlib.contextmanager
        def last():
            started.set()
            yield

        self.start(*parts, last())
        assert started.wait(20)
        eventually(lambda: not monitoring.problems(*parts))

    def never_sync(self):
        """Adds an informer whose list the server refuses, so that run() stays in its wait for the sync."""
        self.factory.informer("secrets", namespace=self.namespace, field_selector="no.such.field=1")

    def kill(self, thread):
        def unforeseen(*args, **options):
            raise Unforeseen

        self._monkeypatch.setattr(THREADS[thread], unforeseen)

    def expect_failure(self, words, error=InformerError):
        with pytest.raises(error, match=words):
            raise self.outcome.exception(10)
        assert self.holders() == set()

    def expect_a_clean_stop(self):
        assert not self.outcome.done()
        self.factory.stop()
        assert self.outcome.result(20) is None

    def close(self):
        self.factory.stop()
        if self._thread is not None:
            self._thread.join(20)


def in_asyncio(*parts):
    asyncio.run(run_async(*parts))


@pytest.fixture(params=[run, in_asyncio])
def program(request, real_cluster, namespace, monkeypatch):
    with contextlib.closing(Program(request.param, real_cluster.client, namespace, monkeypatch)) as program:
        yield program


@pytest.mark.parametrize("kind", [LeaderElector, Shards])
def test_a_controller_whose_informer_is_removed_ends_the_run_and_the_lease_is_released(program, kind):
    leader, exits = program.leader(kind), []
    secrets = program.factory.informer("secrets", namespace=program.namespace)
    broken, other = (
        Scripted(secrets, leader=leader, name="broken"),
        Scripted(program.maps, leader=leader, name="other"),
    )

    @contextlib.contextmanager
    def context():
        yield
        exits.append("clean")

    program.create("a")
    program.run(program.factory, context(), broken, other)
    other.wait_for(1)

    program.factory.remove(secrets)

    program.expect_failure("the controller broken has stopped.*secrets.* was stopped")
    assert (exits, program.maps.status.state) == (["clean"], "stopped")


def test_the_other_parts_stop_at_once_though_the_failed_controller_is_in_a_long_reconcile(program):
    gate, elector = Gate(), program.leader()
    program.create("a")
    broken = Scripted(program.maps, gate, leader=elector, name="broken")
    other = Scripted(program.factory.informer("secrets", namespace=program.namespace), name="other")
    program.run(program.factory, broken, other)
    gate.wait_until_reached()

    program.factory.remove(program.maps)

    try:
        with pytest.raises(SyncError, match="other is stopped"):
            eventually(other.wait_idle, timeout=10)
        assert program.holders() == {elector.identity}
    finally:
        gate.open()
    program.expect_failure("the controller broken has stopped")


@pytest.mark.parametrize("thread", ["worker", "worker before a reconcile", "worker after a reconcile"])
def test_a_worker_that_dies_ends_the_run(program, thread):
    program.run(program.factory, Scripted(program.maps, leader=program.leader(), name="broken"))
    eventually(program.holders)

    program.kill(thread)
    program.create("a")

    program.expect_failure("the controller broken has stopped.*Unforeseen")
    assert "Unforeseen" in str(program.outcome.exception().__cause__)


@pytest.mark.parametrize("given_to", ["run", "a controller", "a handler"])
@pytest.mark.parametrize(("kind", "thread"), [(LeaderElector, "elector"), (Shards, "shards")])
def test_an_elector_or_shards_whose_thread_dies_ends_the_run_and_releases_the_lease(
    program, kind, thread, given_to
):
    part = leader = program.leader(kind, **({"on_stopped_leading": list} if kind is LeaderElector else {}))
    if given_to == "a controller":
        part = Scripted(program.maps, leader=leader, name="any")
    elif given_to == "a handler":
        part = program.maps.add_handler(print, leader=leader)
    program.run(program.factory, part)
    eventually(lambda: leader.is_leader if kind is LeaderElector else len(leader.held) == 2)

    program.kill(thread)

    program.expect_failure("lock.* has stopped.*Unforeseen")


@pytest.mark.parametrize("when", ["working", "waiting for the sync"])
@pytest.mark.parametrize(
    "part",
    [
        "subscription",
        "stream",
        "named informer",
        "informer of the factory",
        "informer of a subscription",
        "informer of namespaces by label",
        "set",
        "member of a set",
    ],
)
def test_a_cache_or_a_listener_that_stops_with_an_error_ends_the_run(program, part, when):
    factory, namespace, elector = program.factory, program.namespace, program.leader()
    thread, parts = "reflector", [factory]
    with InformerFactory(program.client) as unnamed:
        if part == "subscription":
            thread, parts = "handler", [factory, program.maps.add_handler(print)]
        elif part in ("stream", "set"):
            kinds = unnamed.informer_set(["configmaps"], namespace=namespace)
            thread, parts = "set", [factory, kinds.deltas() if part == "stream" else kinds]
        elif part == "informer of namespaces by label":
            thread = "namespaces"
            factory.informer("configmaps", namespace_selector={"kubernetes.io/metadata.name": namespace})
        elif part != "informer of the factory":
            factory.remove(program.maps)
            if part == "member of a set":
                factory.informer_set(["configmaps"], namespace=namespace)
            else:
                informer = unnamed.informer("configmaps", namespace=namespace)
                parts.append(informer if part == "named informer" else informer.add_handler(print))
        factory.wait_for_sync(), unnamed.wait_for_sync()
        elector.start()
        assert elector.wait_until_leader(20)
        if when == "working":
            program.run(*parts, elector)
        else:
            program.never_sync()
            program.start(*parts, elector)

        program.kill(thread)
        program.create("a")
        if thread == "namespaces":
            program.client.patch(
                program.client.get("namespaces", namespace), {"metadata": {"labels": {"a": "b"}}}
            )
        elif thread == "set":
            unnamed.informer("configmaps", namespace=namespace).relist()

        try:
            program.expect_failure("has stopped.*Unforeseen")
        finally:
            elector.stop()


def test_a_controller_whose_informer_is_removed_during_the_wait_for_the_sync_ends_the_run(program):
    program.never_sync()
    program.start(program.factory, Scripted(program.maps, name="broken"))

    program.factory.remove(program.maps)

    program.expect_failure("the controller broken has stopped.*configmaps.* was stopped")


@pytest.mark.parametrize("part", ["controller", "subscription"])
def test_an_async_part_whose_own_event_loop_has_ended_ends_the_run(
    real_cluster, namespace, monkeypatch, part
):
    class Async(Controller):
        async def reconcile(self, key, obj): ...

    async def handle(delta): ...

    async def make():
        if part == "subscription":
            return program.maps.add_handler(handle)
        (controller := Async(program.maps, name="async")).start()
        return controller

    with contextlib.closing(Program(in_asyncio, real_cluster.client, namespace, monkeypatch)) as program:
        program.maps.wait_for_sync()
        with asyncio.Runner() as other_loop:
            made = other_loop.run(make())
            other_loop.run(made.wait_idle_async() if part == "controller" else made.wait_for_sync_async())
            program.run(program.factory, made)

        program.create("a")

        program.expect_failure("has stopped.*event loop has ended")


def test_stops_that_the_program_asks_for_do_not_end_the_run(program):
    factory, namespace, elector = program.factory, program.namespace, program.leader()
    secrets = factory.informer("secrets", namespace=namespace)
    stopped, working = Scripted(secrets, leader=elector, name="stopped"), Scripted(program.maps, name="on")
    subscription, stream = program.maps.add_handler(print), secrets.deltas()
    kinds = factory.informer_set(["services"], namespace=namespace)
    program.run(factory, stopped, working, subscription, stream, secrets, kinds)

    stopped.stop(), subscription.cancel(), kinds.stop(), elector.stop()
    factory.remove(secrets)

    program.create("a")
    working.wait_for(1)
    program.expect_a_clean_stop()


def test_a_controller_that_the_program_stops_during_the_wait_for_the_sync_is_left_out(program):
    gate, waiting = Gate(), threading.Event()
    program.create("a")
    program.factory.informer("configmaps", namespace=program.namespace, transform=lambda it: gate() or it)
    stopped, working = Scripted(program.maps, name="stopped"), Scripted(program.maps, name="on")

    class Factory(InformerFactory):
        def __enter__(self):
            waiting.set()
            return self

    program.start(Factory(program.client), program.factory, stopped, working)
    assert waiting.wait(20)

    stopped.stop()
    gate.open()

    eventually(lambda: working.calls or program.outcome.done())
    program.expect_a_clean_stop()


def test_a_child_of_for_each_that_stops_does_not_end_the_run(program, caplog):
    kinds = program.factory.informer_set(["configmaps"], namespace=program.namespace, label_selector="mine")
    kinds.for_each(lambda informer: Scripted(informer, name="child"))
    program.run(program.factory, kinds)

    program.kill("worker")
    program.create("a")

    eventually(lambda: any("a controller has stopped unasked" in each for each in problems(caplog)))
    program.maps.wait_for_write(program.create("b"))
    program.expect_a_clean_stop()


def test_an_outage_that_costs_the_lease_does_not_end_the_run(real_cluster, namespace, monkeypatch):
    with (
        FaultProxy(real_cluster) as proxy,
        contextlib.closing(Program(run, proxy.client, namespace, monkeypatch)) as program,
    ):
        elector = program.leader(lease_duration=2, renew_deadline=1)
        program.run(program.factory, Scripted(program.maps, leader=elector, name="any"))
        assert elector.wait_until_leader(20)

        proxy.refuse()
        eventually(lambda: not elector.is_leader and program.maps.status.state == "retrying")
        proxy.heal()

        assert elector.wait_until_leader(20)
        program.expect_a_clean_stop()


@pytest.mark.parametrize("kind", [LeaderElector, Shards])
def test_run_starts_and_stops_the_elector_that_a_handler_waits_for(program, kind):
    seen = []
    program.create("a")
    program.maps.add_handler(seen.append, leader=program.leader(kind))

    program.run(program.factory)

    eventually(lambda: seen, timeout=4)
    program.expect_a_clean_stop()
    assert program.holders() == set()


@pytest.mark.parametrize("kind", [LeaderElector, Shards])
def test_run_starts_the_elector_of_a_child_of_for_each_that_comes_later(clock, program, kind, caplog):
    leader, seen = program.leader(kind, lease_duration=1500, renew_deadline=1000), []
    kinds = program.factory.informer_set(["configmaps"], namespace=program.namespace, label_selector="mine")
    program.create("a")
    program.run(program.factory, kinds)

    kinds.for_each(lambda it: Scripted(it, lambda _, key, obj: seen.append(key), leader=leader, name="child"))

    eventually(lambda: seen or clock.advance(0.5), timeout=5)
    program.expect_a_clean_stop()
    assert (program.holders(), problems(caplog)) == (set(), [])


def test_a_handlers_elector_that_the_program_has_started_is_left_to_the_program(program):
    with program.leader() as elector:
        program.run(program.factory, program.maps.add_handler(print, leader=elector))
        assert elector.wait_until_leader(20)

        program.expect_a_clean_stop()

        assert elector.is_leader
