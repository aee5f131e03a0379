"""A forked child has connections of its own, and leaves its parent's alone."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from kubernetes import client

from informer._auth.login import api_client_login
from informer._http.transport import Transport
from informer._model.errors import Unreachable
from informer._runtime.cancellation import Cancellation
from tests.support.scripted import CHUNKED, chunk, transport_for
from tests.support.waiting import eventually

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


def test_a_child_that_cancels_and_closes_everything_leaves_its_parents_connections_working(talk):
    server, transport = talk(lambda call: call.send(CHUNKED) if call.target == "/watch" else call.reply())
    cancel = Cancellation()

    def work():
        assert transport.request("GET", "/child") == b"ok"
        cancel.cancel()
        transport.close_idle()

    with transport.stream("/watch", timeout=20, cancel=cancel) as pieces:
        transport.request("GET", "/before")
        with child(work):
            pass
        transport.request("POST", "/after")
        watch, before, childs, after = server.calls
        watch.send(chunk(b"event"))

        assert next(pieces) == b"event"
    assert before.sock is after.sock is not childs.sock


def test_a_child_cannot_read_its_parents_stream(talk):
    server, transport = talk(lambda call: call.send(CHUNKED))

    def work():
        with pytest.raises(Unreachable):
            next(pieces)

    with transport.stream("/watch", timeout=20) as pieces:
        server.calls[0].send(chunk(b"event"))
        with child(work):
            pass

        assert next(pieces) == b"event"


def test_a_child_does_not_hold_open_what_its_parent_has_closed(talk):
    server, transport = talk(lambda call: call.send(CHUNKED) if call.target == "/watch" else call.reply())
    watch = transport.stream("/watch", timeout=20)
    watch.__enter__()
    transport.request("GET", "/x")

    with child(lambda: None):
        watch.__exit__(None, None, None)
        transport.close_idle()

        eventually(lambda: not server.open)


def test_a_child_runs_its_own_plugin_while_its_parents_is_still_running(serve, kubeconfig, plugin):
    transport = transport_for(kubeconfig(serve().url, plugin.user))
    plugin.hold.touch()

    def work():
        transport.close()
        assert transport.request("GET", "/child") == b"ok"

    with ThreadPoolExecutor() as pool:
        parents = pool.submit(transport.request, "GET", "/parent", timeout=60)
        eventually(lambda: plugin.runs)
        with child(work):
            try:
                eventually(lambda: len(plugin.runs) == 2)
            finally:
                plugin.hold.unlink()

        assert parents.result() == b"ok"


def test_a_child_does_not_wait_for_a_hook_that_its_parent_is_running(serve):
    entered, leave, parent = threading.Event(), threading.Event(), os.getpid()
    configuration = client.Configuration(serve().url, {"authorization": "a", "BearerToken": "a"})
    configuration.refresh_api_key_hook = lambda _: os.getpid() == parent and (entered.set(), leave.wait(30))
    transport = Transport(api_client_login(client.ApiClient(configuration)))

    with ThreadPoolExecutor() as pool:
        parents = pool.submit(transport.request, "GET", "/parent")
        entered.wait(20)
        with child(lambda: transport.request("GET", "/child", timeout=10)):
            leave.set()

        assert parents.result() == b"ok"
