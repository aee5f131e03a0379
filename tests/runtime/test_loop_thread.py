"""The threads that run the library's loops, at awkward moments."""

import asyncio
import contextvars
import logging
import subprocess
import sys
import threading

import pytest

from informer._runtime.log import log
from informer._runtime.loop_thread import LoopThread
from informer._runtime.single_flight import SingleFlight
from informer._transport.connections import REFLECTOR_THREAD
from tests.support.waiting import eventually
from tests.transport.calls import run_program


def test_a_job_does_not_inherit_the_context_of_whoever_submits_it():
    variable = contextvars.ContextVar("variable", default="unset")

    async def read():
        return variable.get()

    def submit():
        variable.set("a reconcile's")
        return LoopThread("test").submit(read())

    assert contextvars.Context().run(submit).block() == "unset"


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
def test_an_exit_raised_in_a_job_reaches_its_caller_and_spares_the_other_jobs(error):
    def hook(cancel):
        raise error

    thread = LoopThread("test")
    other = thread.submit(asyncio.sleep(60))

    with pytest.raises(error):
        thread.submit(SingleFlight("login").run(None, hook)).block()

    assert not other.done
    other.cancel()
    eventually(lambda: other.done and not thread.is_ending())


def test_an_interrupt_while_the_thread_starts_is_raised_and_leaves_no_thread(monkeypatch):
    start, started = threading.Thread.start, []

    def start_and_be_interrupted(thread):
        start(thread)
        started.append(thread)
        thread.join(0.2)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_and_be_interrupted)
        with pytest.raises(KeyboardInterrupt):
            LoopThread("test").submit(asyncio.sleep(0))

    eventually(lambda: not started[0].is_alive())


INTERRUPTED_SUBMITS = """
import asyncio, itertools, sys, threading, warnings
from informer._runtime.loop_thread import LoopThread

def interrupt(frame, event, argument):  # These events are where Python runs signal handlers.
    if event in ("call", "c_return") and next(steps) == step:
        raise KeyboardInterrupt

warnings.filterwarnings("ignore", "coroutine .* was never awaited")
sys.unraisablehook = lambda _: None  # A half-made event loop complains when it is collected.
for step in itertools.count():
    steps, thread, coroutine = itertools.count(), LoopThread("test"), asyncio.sleep(0)
    try:
        sys.setprofile(interrupt)
        thread.submit(coroutine)
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    for each in threading.enumerate():
        if each.name == "informer test" and each.is_alive():
            each.join(30)
            assert not each.is_alive(), f"an interrupt at step {step} has left the thread running"
    if next(steps) <= step:
        break
print(step)
"""


def test_an_interrupt_at_any_step_of_a_submit_is_raised_and_leaves_no_thread():
    # An interrupt inside the module `threading` can leave a lock held, so this needs a process of its own.
    assert int(run_program(INTERRUPTED_SUBMITS)) > 50


def test_a_finalizer_that_uses_a_client_does_not_hang_the_exit(fake_cluster):
    program = """
import os, sys, informer
class Owner:
    def __init__(self):
        self.client = informer.Client.from_kubeconfig(sys.argv[1])
        self.client.list("cm")
    def __del__(self, write=os.write):
        self.client.close()
        try:
            self.client.list("cm", timeout=1)
        except RuntimeError as error:
            write(1, str(error).encode())
owner = Owner()
"""
    command = [sys.executable, "-c", program, fake_cluster.kubeconfig]

    done = subprocess.run(command, capture_output=True, text=True, timeout=20)

    assert (done.returncode, done.stderr) == (0, "")
    assert "Python is exiting" in done.stdout


def test_a_blocked_log_handler_does_not_stop_the_reflectors_loop():
    released, handled = threading.Event(), threading.Event()

    class Blocked(logging.Handler):
        def emit(self, record):
            released.wait(5)
            handled.set()

    async def warn():
        log.warning("a watch broke")
        return handled.is_set()

    logging.getLogger("informer").addHandler(handler := Blocked())
    try:
        assert not REFLECTOR_THREAD.submit(warn()).block()
    finally:
        released.set()
        assert handled.wait(5)
        logging.getLogger("informer").removeHandler(handler)
