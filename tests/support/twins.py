"""Runs a test that is written with blocking calls a second time, with their async twins in their place."""

import asyncio
import contextlib
import functools
import queue
import threading

import pytest

from informer import Client, finalizers

VERBS = ("get", "list", "create", "update", "apply", "patch", "delete")


@contextlib.contextmanager
def loop_on_a_thread():
    started = queue.SimpleQueue()

    async def serve():
        started.put((asyncio.get_running_loop(), stop := asyncio.Event()))
        await stop.wait()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), name="loop", daemon=True)
    thread.start()
    loop, stop = started.get()
    complaints = []
    loop.set_exception_handler(lambda _, context: complaints.append(context))
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
    assert not complaints


def run_on(loop, function):
    def call(*args, **options):
        return asyncio.run_coroutine_threadsafe(function(*args, **options), loop).result()

    return functools.wraps(function)(call)


@pytest.fixture(params=["blocking", "async"])
def either_client(request, monkeypatch):
    """On the second run, each verb of every Client, and each edit of a finalizer, is its twin."""
    if request.param == "blocking":
        yield request.param
        return
    with loop_on_a_thread() as loop, monkeypatch.context() as patch:
        for owner, names in ((Client, VERBS), (finalizers, ("add", "remove"))):
            for name in names:
                patch.setattr(owner, name, run_on(loop, getattr(owner, f"{name}_async")))
        yield request.param
