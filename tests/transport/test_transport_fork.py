"""A forked child has connections of its own, and leaves its parent's alone."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from kubernetes.client import ApiClient, Configuration

from informer import Client, InformerFactory
from tests.support.objects import config_map
from tests.support.scripted import added, chunk, succeed
from tests.support.twins import loop_on_a_thread, run_on
from tests.support.waiting import eventually
from tests.transport.calls import get, run_program

pytestmark = pytest.mark.filterwarnings("ignore:This process.*fork:DeprecationWarning")


@contextmanager
def child(work):
    """Runs `work` in a forked child, which lives until the end of the block and must succeed."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os.close(writing)
            work()
            os.read(reading, 1)
            os._exit(0)
        finally:
            os._exit(1)
    try:
        yield
    finally:
        os.close(reading)
        os.close(writing)
        status = os.waitpid(pid, 0)[1]
    assert status == 0


def test_a_child_that_stops_and_closes_everything_leaves_its_parents_connections_working(talk):
    server, client = talk()

    def work():
        assert get(client, "child").name == "a"
        factory.stop()
        client.close()

    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps")
        watch = server.watch()
        get(client, "before")
        with child(work):
            pass
        client.create(config_map("after"))
        before, childs, after = server.calls[-3:]
        watch.send(chunk(added("a")))

        informer.wait_until("shop/a", bool, 20)
        assert server.watch() is watch
    assert before.sock is after.sock is not childs.sock


def test_a_child_takes_no_events_from_its_parents_watch(talk):
    server, client = talk()

    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps")
        watch = server.watch()
        with child(lambda: get(client, "child")):
            eventually(lambda: server.calls[-1].path.endswith("/child"))
            for number in range(100):
                watch.send(chunk(added(f"n{number}", number + 2)))
                informer.wait_until(f"shop/n{number}", bool, 20)

        assert server.watch() is watch


def test_a_child_does_not_hold_open_what_its_parent_has_closed(talk):
    server, client = talk()

    with InformerFactory(client) as factory:
        factory.informer("configmaps")
        server.watch()
        get(client)

        with child(lambda: None):
            factory.stop()
            client.close()

            eventually(lambda: not server.open)


def test_a_child_neither_uses_nor_ends_nor_holds_the_connection_of_its_parents_async_calls(talk):
    server, client = talk()

    def work():
        client.close()
        assert asyncio.run(client.get_async("configmaps", "child")).name == "a"
        client.close()

    with loop_on_a_thread() as loop:
        run_on(loop, client.get_async)("configmaps", "before")
        with child(work):
            eventually(lambda: len(server.calls) == 2)
            run_on(loop, client.create_async)(config_map("after"))
            client.close()
            eventually(lambda: not server.open)

    before, childs, after = server.calls
    assert before.sock is after.sock is not childs.sock


def test_a_child_runs_its_own_plugin_while_its_parents_is_still_running(api, connect, ca, plugin):
    client = connect(api(ca=ca).url, plugin.user, ca=ca)
    plugin.hold.touch()

    def work():
        client.close()
        assert get(client, "child").name == "a"

    with ThreadPoolExecutor() as pool:
        parents = pool.submit(get, client, "parent", timeout=60)
        eventually(lambda: plugin.runs)
        with child(work):
            try:
                eventually(lambda: len(plugin.runs) == 2)
            finally:
                plugin.hold.unlink()

        assert parents.result().name == "a"


def test_a_child_does_not_wait_for_a_hook_that_its_parent_is_running(api):
    entered, leave, parent = threading.Event(), threading.Event(), os.getpid()
    configuration = Configuration(api().url, {"authorization": "a", "BearerToken": "a"})
    configuration.refresh_api_key_hook = lambda _: os.getpid() == parent and (entered.set(), leave.wait(30))

    with Client(ApiClient(configuration)) as client, ThreadPoolExecutor() as pool:
        parents = pool.submit(get, client, "parent")
        entered.wait(20)
        with child(lambda: get(client, "child", timeout=10)):
            leave.set()

        assert parents.result().name == "a"


FORK_IN_A_SIGNAL_HANDLER = """
import os, signal, sys, warnings
from informer import Client, Unreachable

def fork(*_):
    if pid := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    signal.alarm(10)

warnings.simplefilter("ignore")
signal.signal(signal.SIGUSR1, fork)
client = Client.from_kubeconfig(sys.argv[1])
try:
    client.get("configmaps", str(os.getpid()))
except Unreachable as error:
    print(error)
print(client.get("configmaps", "a").name)
"""


def test_a_call_that_is_in_flight_at_a_fork_fails_in_the_child(api, kubeconfig):
    def signal_the_caller(call):
        if call.path.endswith("/a"):
            return succeed(call)
        os.kill(int(call.path.rpartition("/")[2]), signal.SIGUSR1)
        return call.sock.recv(1)  # No reply is sent, and the connection stays open until the caller exits.

    error, name = run_program(FORK_IN_A_SIGNAL_HANDLER, kubeconfig(api(signal_the_caller).url)).splitlines()

    assert "forked" in error and name == "a"
