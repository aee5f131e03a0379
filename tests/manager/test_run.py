"""run() and run_async(). Each runs on the main thread, while the test's story runs on another."""

import asyncio
import contextlib
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from informer import (
    ConfigError,
    Controller,
    InformerFactory,
    LeaderElector,
    Requeue,
    SyncError,
    run,
    run_async,
)
from informer._controller.controller import engine_of
from informer._runtime.threads import this_thread
from tests.support.controllers import Scripted
from tests.support.objects import Gate, config_map
from tests.support.probes import fetch, listening_ports
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


@pytest.fixture
def client(fake_cluster):
    fake_cluster.client.create(config_map("a"))
    return fake_cluster.client


@pytest.fixture(autouse=True)
def stray_signals():
    """Catches the signals that come when no run() is there for them, and checks that it is put back."""
    caught = []

    def catch(number, frame):
        caught.append(number)

    before = {number: signal.signal(number, catch) for number in (signal.SIGTERM, signal.SIGINT)}
    yield catch
    assert [signal.signal(number, handler) for number, handler in before.items()] == [catch, catch]


def send(number=signal.SIGTERM):
    signal.pthread_kill(threading.main_thread().ident, number)


def serving(story, *parts, runner=run):
    """Runs the parts, tells `story(get)` meanwhile, and then sends SIGTERM."""
    before, idle_handler = listening_ports(), signal.getsignal(signal.SIGTERM)

    def tell():
        try:
            eventually(
                lambda: signal.getsignal(signal.SIGTERM) is not idle_handler or listening_ports() - before
            )
            [port] = listening_ports() - before
            return story(lambda path: fetch(port, path))
        finally:
            eventually(lambda: signal.getsignal(signal.SIGTERM) is not idle_handler or ended.is_set())
            send()

    ended = threading.Event()
    with ThreadPoolExecutor() as pool:
        told = pool.submit(tell)
        try:
            runner(*parts, port=0, host="127.0.0.1")
        finally:
            ended.set()
    assert listening_ports() == before
    return told.result()


def in_asyncio(*parts, **options):
    asyncio.run(run_async(*parts, **options))


def samples(text):
    return {
        (sample.name, *sorted(f"{name}={value}" for name, value in sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@pytest.mark.parametrize("runner", [run, in_asyncio])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_work_then_releases_the_lease_and_stops_everything(
    client, factory, maps, runner, number
):
    gate, elector, holders = Gate(), LeaderElector("test", client=client), []

    def holder():
        return client.get("leases", "test").at("spec.holderIdentity")

    def reconcile(self, key, obj):
        gate()
        self.client.patch(obj, {"data": {"n": "done"}})
        holders.append(holder())

    def story(get):
        gate.wait_until_reached()
        send(number)
        eventually(lambda: engine_of(controller).stopped)
        probes = get("/healthz")[0], get("/readyz")[0]
        gate.open()
        return probes

    controller = Scripted(maps, reconcile, leader=elector)  # so the elector need not be named

    assert serving(story, controller, factory, runner=runner) == (200, 503)
    assert (holders, bool(holder())) == ([elector.identity], False)
    assert client.get("cm", "a")["data"] == {"n": "done"}
    assert maps.status.state == "stopped"
    assert not engine_of(controller).is_running()


def test_a_second_ctrl_c_does_not_wait_for_running_work(client, factory, maps, caplog):
    gate = Gate()
    controller = Scripted(maps, gate, leader=LeaderElector("test", client=client))

    def story(get):
        gate.wait_until_reached()
        send(signal.SIGINT)
        eventually(lambda: engine_of(controller).stopped)
        send(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        serving(story, factory, controller)
    gate.open()

    assert "gave up waiting" not in caplog.text
    assert not this_thread.runs_callbacks


def test_nothing_starts_and_it_is_not_ready_until_the_caches_have_synced(client, factory, maps):
    release = Gate()
    factory.informer("configmaps", transform=lambda body: release() or body)
    controller = Scripted(maps)

    def story(get):
        maps.wait_for_sync()
        early = get("/healthz"), get("/readyz"), list(controller.calls), client.list("leases")
        release.open()
        eventually(lambda: get("/readyz") == (200, "ok\n"))
        return early

    early = serving(story, LeaderElector("test", client=client), controller, factory)

    assert early == ((200, "ok\n"), (503, "not synced: configmaps\n"), [], [])


def test_a_reconcile_that_is_stuck_a_minute_past_its_timeout_fails_healthz(clock, factory, maps, caplog):
    gate = Gate()
    controller = Scripted(maps, gate, reconcile_timeout=100)

    def story(get):
        gate.wait_until_reached()
        clock.advance(130)
        late = get("/healthz")
        clock.advance(30)
        stuck = get("/healthz")
        eventually(lambda: "only a restart can end it" in caplog.text)
        gate.open()
        eventually(lambda: get("/healthz")[0] == 200)
        return late, stuck

    assert serving(story, factory, controller) == (
        (200, "ok\n"),
        (503, "the controller scripted is stuck on default/a, past its reconcile_timeout\n"),
    )


def test_a_cache_that_does_not_sync_in_time_is_an_error_with_its_cause(fake_cluster):
    fake_cluster.fail_next(403, times=1000, resource="secrets")
    factory = InformerFactory(sync_timeout=0.05)
    secrets = factory.informer("secrets")
    eventually(lambda: secrets.status.last_error)

    with pytest.raises(SyncError, match='Grant this account "list" and "watch" on secrets'):
        run(factory)
    assert secrets.status.state == "stopped"


def test_a_signal_ends_the_wait_for_a_sync(fake_cluster, client, factory):
    fake_cluster.fail_next(403, times=1000, resource="secrets")
    controller = Scripted(factory.informer("secrets"))

    assert serving(lambda get: get("/readyz")[0], factory, controller) == 503
    assert not engine_of(controller).started


def test_a_standby_is_ready_and_losing_the_server_fails_no_probe(fake_cluster, client):
    with LeaderElector("test", client=client) as leader, FaultProxy(fake_cluster) as proxy:
        leader.wait_until_leader(20)
        factory, standby = InformerFactory(proxy.client), LeaderElector("test", client=proxy.client)
        maps = factory.informer("configmaps")

        def story(get):
            eventually(lambda: get("/readyz")[0] == 200 and standby.leader == leader.identity)
            assert samples(get("/metrics")[1])["leader_election_master_status", "name=test"] == 0
            proxy.refuse()
            eventually(lambda: maps.status.state == "retrying")
            return [get(path)[0] for path in ("/healthz", "/readyz?verbose", "/metrics", "/other")]

        assert serving(story, factory, Scripted(maps, leader=standby), standby) == [200, 200, 200, 404]


def test_the_metrics_have_controller_runtimes_names_and_true_values(client, factory, maps):
    def reconcile(self, key, obj):
        if len(self.calls) == 1:
            raise ValueError
        return Requeue(after=0.001) if len(self.calls) == 2 else None

    controller = Scripted(maps, reconcile, leader=LeaderElector("test", client=client), name="m", workers=2)

    def story(get):
        controller.wait_for(3)
        controller.wait_idle()
        maps.relist()
        eventually(lambda: samples(get("/metrics")[1])["informer_relists_total", "resource=configmaps"])
        return samples(get("/metrics")[1])

    found = serving(story, factory, controller)

    queue, total = ("controller=m", "name=m"), ("controller_runtime_reconcile_total", "controller=m")
    expected = {
        ("workqueue_depth", *queue): 0,
        ("workqueue_adds_total", *queue): 3,
        ("workqueue_retries_total", *queue): 1,
        ("workqueue_queue_duration_seconds_count", *queue): 3,
        ("workqueue_work_duration_seconds_bucket", "controller=m", "le=+Inf", "name=m"): 3,
        ("workqueue_unfinished_work_seconds", *queue): 0,
        ("workqueue_longest_running_processor_seconds", *queue): 0,
        (*total, "result=success"): 1,
        (*total, "result=error"): 1,
        (*total, "result=requeue_after"): 1,
        (*total, "result=requeue"): 0,
        ("controller_runtime_reconcile_errors_total", "controller=m"): 1,
        ("controller_runtime_reconcile_time_seconds_count", "controller=m"): 3,
        ("controller_runtime_max_concurrent_reconciles", "controller=m"): 2,
        ("controller_runtime_active_workers", "controller=m"): 0,
        ("leader_election_master_status", "name=test"): 1,
        ("informer_cache_objects", "resource=configmaps"): 1,
        ("informer_handler_backlog", "resource=configmaps"): 0,
        ("informer_relists_total", "resource=configmaps"): 1,
    }
    assert {series: found.get(series) for series in expected} == expected
    assert found["informer_seconds_since_contact", "resource=configmaps"] >= 0
    assert any(name == "python_info" for name, *_ in found)  # from the default registry


def test_parts_of_the_same_name_get_series_of_their_own(factory, maps):
    controllers = [Scripted(maps), Scripted(factory.informer("secrets")), Scripted(maps)]
    factory.informer("configmaps", namespace="kube-system")

    def story(get):
        eventually(lambda: get("/readyz")[0] == 200)
        return samples(get("/metrics")[1])

    found = serving(story, factory, *controllers)

    def labels(metric):
        return sorted(series[1].partition("=")[2] for series in found if series[0] == metric)

    assert labels("workqueue_depth") == ["scripted:configmaps", "scripted:configmaps#2", "scripted:secrets"]
    assert labels("informer_cache_objects") == ["configmaps", "configmaps#2", "secrets"]


def test_without_the_extra_the_metrics_say_what_to_install(factory, monkeypatch):
    monkeypatch.delitem(sys.modules, "informer._manager.metrics", raising=False)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)

    status, text = serving(lambda get: get("/metrics"), factory)

    assert (status, "kube-informer[metrics]" in text) == (501, True)


@pytest.mark.parametrize("runner", [run, in_asyncio])
def test_a_port_in_use_is_a_clear_error_before_anything_starts(factory, maps, runner):
    controller = Scripted(maps)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"port {port} .* in use. Stop what uses it"):
            runner(factory, controller, port=port, host="127.0.0.1")

    assert not engine_of(controller).started


def test_other_contexts_are_entered_after_the_sync_and_exited_before_the_factory(factory, maps):
    states = []

    @contextlib.contextmanager
    def context():
        states.append(maps.synced)
        send()
        yield
        states.append(len(maps))

    run(context(), factory)

    assert states == [True, 1]


def test_off_the_main_thread_it_ends_when_the_factory_is_stopped(factory, maps):
    controller = Scripted(maps)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, factory, controller)
        controller.wait_for(1)
        factory.stop()

    assert running.result() is None


class Waiting(Controller):
    finished = False

    async def reconcile(self, key, obj):
        self.began.set()
        while not engine_of(self).stopped:
            await asyncio.sleep(0.001)
        self.finished = True


def test_cancelling_run_async_finishes_async_work_as_a_signal_does(factory, maps):
    controller = Waiting(maps)
    controller.began = asyncio.Event()

    async def main():
        task = asyncio.create_task(run_async(factory, controller))
        await controller.began.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), controller.finished

    assert asyncio.run(main()) == (True, True)
    assert maps.status.state == "stopped"


class ForgetsSuper(Controller):
    def __init__(self): ...


async def run_on_a_loop(factory):
    run(factory)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda factory, maps: run(), ValueError, "name the parts"),
        (lambda factory, maps: run([factory]), TypeError, "context managers"),
        (lambda factory, maps: run(factory, Scripted), TypeError, "context managers"),
        (lambda factory, maps: run(factory, ForgetsSuper()), TypeError, "super"),
        (lambda factory, maps: run(factory, Waiting(maps)), TypeError, "run_async"),
        (lambda factory, maps: asyncio.run(run_on_a_loop(factory)), TypeError, "run_async"),
        (lambda factory, maps: run(factory, port="80", host="127.0.0.1"), TypeError, "port"),
        (lambda factory, maps: run(factory, port=70_000, host="127.0.0.1"), ValueError, "65535"),
    ],
)
def test_bad_arguments_raise_at_the_call(factory, maps, misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(factory, maps)
