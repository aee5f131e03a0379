"""What a forked child inherits, and that nothing it does reaches its parent."""

import faulthandler
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import Fleet, InformerFactory, LeaderElector, StreamClosed, SyncError, monitoring, run
from informer._runtime import fork
from tests.support.controllers import Scripted
from tests.support.objects import Recorder, config_map
from tests.support.probes import fetch, listening_ports
from tests.support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_a_child(story):
    """Runs `story(warnings)` in a forked child, and fails if that does."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)  # This shows where it hangs.
            handler, warnings = logging.Handler(logging.WARNING), []
            handler.emit = lambda record: warnings.append(record.getMessage())
            logging.getLogger("informer").addHandler(handler)
            story(warnings)
            writer.send("")
        except BaseException:
            writer.send(traceback.format_exc())
        finally:
            os._exit(0)
    writer.close()
    with reader:
        try:
            failure = reader.recv()
        except EOFError:
            failure = "the child has hung or crashed"
        finally:
            os.waitpid(pid, 0)
    assert not failure, failure


@pytest.fixture
def watched(proxy, real_cluster, namespace):
    obj = real_cluster.client.create(config_map("a", namespace))
    with InformerFactory(proxy.client, sync_timeout=None) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        informer.add_index("name", "metadata.name")
        informer.wait_for_write(obj := real_cluster.client.patch(obj, {"data": {"n": "1"}}))
        eventually(lambda: any(each.is_watch for each in proxy.requests))
        yield factory, informer, obj


def test_an_inherited_informer_refuses_every_read_and_its_stop_spares_the_parent(
    watched, proxy, real_cluster, namespace
):
    factory, informer, obj = watched
    subscription = informer.add_handler(recorder := Recorder())
    subscription.wait_for_sync()
    stream = informer.deltas(replay=False)
    kinds = factory.informer_set(["configmaps"], namespace=namespace)
    kinds.wait_for_sync()

    def story(warnings):
        assert informer.status.state == "stopped" and "fork" in str(informer.status.last_error)
        assert ["fork" in each for each in monitoring.problems(factory)] == [True, True]
        for use in (
            informer.list,
            lambda: informer.list(limit=1),
            lambda: informer.get("a"),
            lambda: informer.by_index("name", "a"),
            lambda: informer.index_values("name"),
            lambda: len(informer),
            lambda: next(iter(informer)),
            lambda: obj in informer,
            kinds.list,
            informer.wait_for_sync,
            lambda: informer.wait_for_write(obj),
            lambda: informer.wait_until("a", bool),
            lambda: informer.wait_until("b", bool),
            lambda: informer.wait_for_delete(obj),
            lambda: informer.add_handler(print),
            subscription.wait_for_sync,
        ):
            with pytest.raises(SyncError, match=r"forked.*Ask the factory again in the child"):
                use()
        with pytest.raises(StreamClosed, match="fork"):
            stream.get()
        subscription.cancel()
        factory.stop()
        assert warnings == []

    in_a_child(story)

    real_cluster.client.create(config_map("b", namespace))
    assert recorder.wait_for(2)[1] == ("ADDED", "b", "watch")
    assert sum(each.is_watch and "configmaps" in each.path for each in proxy.requests) == 1


def test_what_a_child_starts_works_even_from_an_inherited_factory(watched, real_cluster, namespace):
    factory, inherited, _ = watched

    def story(warnings):
        informer = factory.informer("configmaps", namespace=namespace)
        assert informer is not inherited
        elector = LeaderElector("child", namespace=namespace, client=factory.client)
        with elector, Scripted(informer, leader=elector) as controller:
            factory.client.create(config_map("from-the-child", namespace))
            eventually(lambda: "from-the-child" in controller.names)
        factory.stop()
        factory.client.close()
        assert warnings == []
        assert [each.name for each in threading.enumerate()] == [threading.current_thread().name]

    in_a_child(story)

    inherited.wait_until("from-the-child", bool, 20)


def test_an_elector_does_not_lead_in_a_child_and_its_stop_there_leaves_the_lease(watched, namespace):
    factory, informer, _ = watched
    with (
        LeaderElector("lock", namespace=namespace, client=factory.client) as elector,
        Scripted(informer, leader=elector) as controller,
    ):
        assert elector.wait_until_leader(20)
        identity, term = elector.identity, elector.current()
        controller.wait_idle()

        def story(warnings):
            assert not elector.is_leader and not term.active and not elector.wait_until_leader()
            assert "fork" in str(elector.last_error) and elector.identity != identity
            with pytest.raises(SyncError, match="fork"):
                controller.wait_idle()
            controller.stop()
            elector.stop()

        in_a_child(story)

        assert elector.current() is term
        assert factory.client.get("leases", "lock", namespace).at("spec.holderIdentity") == identity


def test_a_read_in_a_child_raises_and_never_hangs_however_busy_the_parent_was(client, config_maps):
    config_maps.add_index("n", "data.n")
    objects, done = [client.create(config_map(str(number))) for number in range(20)], threading.Event()
    config_maps.wait_for_write(objects[-1])

    def read_without_pause():
        while not done.is_set():
            config_maps.relist()
            config_maps.list()

    def story(warnings):
        for read in (lambda: config_maps.list(limit=1), lambda: config_maps.wait_until(objects[0], bool)):
            with pytest.raises(SyncError, match="forked"):
                read()

    (reader := threading.Thread(target=read_without_pause)).start()
    try:
        for _ in range(10):
            in_a_child(story)
    finally:
        done.set()
        reader.join()


def test_a_lock_is_free_in_a_child_even_if_a_thread_was_just_acquiring_it():
    lock, done = fork.lock(), threading.Event()

    def compete():
        while not done.is_set():
            with lock:
                time.sleep(0)

    def story(warnings):
        assert lock.acquire(blocking=False)

    with ThreadPoolExecutor(3) as threads:
        try:
            for _ in range(3):
                threads.submit(compete)
            for _ in range(100):  # About one fork in ten comes at the wrong moment.
                in_a_child(story)
        finally:
            done.set()


def test_a_child_of_run_can_be_terminated_and_does_not_keep_the_port(client, factory):
    before, answers = listening_ports(), []

    def story(warnings):
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and listening_ports() <= before

    class Forks:
        def __enter__(self):
            in_a_child(story)
            [port] = listening_ports() - before
            answers.append(fetch(port, "/healthz")[0])
            factory.stop()

        def __exit__(self, *exc_info): ...

    run(factory, Forks(), port=0, host="127.0.0.1")

    assert answers == [200]


def test_a_fleets_set_runs_only_in_the_parent_and_the_child_can_make_its_own(real_cluster, namespace):
    obj = real_cluster.client.create(config_map("a", namespace))
    options = {"namespace": namespace, "field_selector": "metadata.name=a"}
    with Fleet() as fleet:
        fleet.add("europe", real_cluster.client)
        inherited = fleet.informer("configmaps", **options)
        inherited.wait_for_sync()

        def story(warnings):
            with pytest.raises(SyncError, match="forked"):
                inherited.list()
            assert [each.cluster for each in fleet.informer("configmaps", **options)] == ["europe"]
            fleet.remove("europe")
            fleet.stop()

        in_a_child(story)

        real_cluster.client.delete(obj)
        eventually(lambda: not inherited.list())
        assert list(fleet) == ["europe"]
