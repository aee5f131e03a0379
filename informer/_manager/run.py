"""run(): start the parts of a process in order, wait for a signal or a failure, and stop them in order.

A failure stops the parts exactly as a signal does, and is raised only after the last has stopped. So a
context of the program's cleans up as usual, and cannot swallow the error.

A _Process needs no lock: other threads only set its flags, append to _unstarted, and tell _news.

Hearing of SIGTERM and SIGINT without polling.
"""

from __future__ import annotations

import math
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    contextmanager,
)
from typing import Any

from informer._cache.subscription import AsyncSubscription
from informer._cache.view import CacheView
from informer._controller.controller import Controller, engine_of
from informer._informers.factory import InformerFactory
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet
from informer._leaderelection.elector import LeaderElector
from informer._leaderelection.shards import Shards
from informer._manager import health
from informer._manager.parts import Leader, Part, Parts, candidacy_of
from informer._model import validation
from informer._runtime import clock, fork
from informer._runtime.leadership import elector_is_missing
from informer._runtime.runnable import Stoppable, stop, stop_async
from informer._runtime.threads import LibraryThread, endings, this_thread
from informer._runtime.waiting import Notifier, Wait, on_event_loop


class Signals(ExitStack):
    """Within the block, on the main thread, `handler` takes both signals.

    Python runs a handler only once the main thread wakes, and a signal that lands on another thread does not
    wake it. So a thread of ours hears of each through the wakeup socket, and calls `wake`.
    """

    def __init__(self, handler: Callable[[int, object], None], wake: Callable[[], None]) -> None:
        super().__init__()
        self._restore = ExitStack()
        reader, writer = socket.socketpair()
        with ExitStack() as undo:
            undo.enter_context(reader)
            undo.enter_context(writer).setblocking(False)

            def relay() -> None:
                while reader.recv(64):
                    wake()

            undo.callback(LibraryThread("signals", relay).join)
            undo.callback(self._end_relay, writer)
            self.push(undo.pop_all())
        self._forked = False
        self.push(self._restore)
        if (other := signal.set_wakeup_fd(writer.fileno())) != -1:  # an event loop's, which wakes it as well
            signal.set_wakeup_fd(other)
        self._restore.callback(_unset_wakeup, writer.fileno())
        for number in (signal.SIGTERM, signal.SIGINT):
            self._restore.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        fork.register(self)

    def after_fork(self) -> None:
        """Or the child could not be terminated, as its signals would go to a run() that is not there."""
        self._forked = True
        self._restore.close()

    def _end_relay(self, writer: socket.socket) -> None:
        if not self._forked:
            writer.shutdown(socket.SHUT_WR)


def _unset_wakeup(ours: int) -> None:
    if (current := signal.set_wakeup_fd(-1)) != ours:
        signal.set_wakeup_fd(current)


def run(*parts: Part, port: int | None = None, host: str = "") -> None:
    """Sync the caches, start the controllers, and stand for election. Returns after SIGTERM or SIGINT.

    It then lets running work finish, releases the Lease, and stops everything. The parts are factories,
    controllers, electors and other context managers, in any order; the elector of a controller or a handler
    need not be named. With `port` it serves /healthz, /readyz and /metrics, on every interface unless `host`
    names one.

    Raises `SyncError` if a cache does not sync within its factory's `sync_timeout`. If a part stops unasked,
    it stops the other parts in the same way, and raises an `InformerError` that names the part and the cause.
    """
    process = _Process(parts)
    if on_event_loop():
        raise TypeError("run() would block this event loop: use `await run_async(...)`")
    for part in parts:
        if _is_async(part):
            raise TypeError(
                f"{type(part).__name__} is async, which run() cannot start: use `await run_async(...)`"
            )
    with process.serving(host, port), ExitStack() as stack:
        for owner in process.owners:
            stack.enter_context(owner)
        stack.callback(process.begin_stop)
        process.syncing().block()
        while not process.is_over():
            for part in process.parts_to_start():
                stack.enter_context(part)
                stack.callback(process.begin_stop)
            process.working().block()
        for unentered in process.never_entered():
            stack.callback(stop, unentered)
        stack.callback(process.begin_stop)
    if process.failure is not None:
        raise process.failure


async def run_async(*parts: Part, port: int | None = None, host: str = "") -> None:
    """`run()` for programs with async parts. Cancelling it stops them as a signal does."""
    process = _Process(parts)
    with process.serving(host, port):
        async with AsyncExitStack() as stack:
            for owner in process.owners:
                await stack.enter_async_context(owner)
            stack.callback(process.begin_stop)
            await process.syncing().suspend()
            while not process.is_over():
                for part in process.parts_to_start():
                    if isinstance(part, AbstractAsyncContextManager):
                        await stack.enter_async_context(part)
                    else:
                        stack.enter_context(part)
                    stack.callback(process.begin_stop)
                await process.working().suspend()
            for unentered in process.never_entered():
                stack.push_async_callback(stop_async, unentered)
            stack.callback(process.begin_stop)
    if process.failure is not None:
        raise process.failure


def _is_async(part: Part) -> bool:
    if isinstance(part, Controller):
        return engine_of(part).reconciler.is_async
    return isinstance(part, AsyncSubscription) or not isinstance(part, AbstractContextManager | Informer)


class _Process:
    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts = Parts("run", parts)
        self.signalled = False
        self.failure: Exception | None = None
        self._must_check_caches = True
        self._has_started_parts = False
        self._began = clock.now()
        self._ready = False
        self._news = Notifier()
        self.owners: list[Any] = [
            *(part for part in parts if isinstance(part, InformerFactory)),
            *(part for part in parts if isinstance(part, InformerSet)),
        ]
        others = [
            part
            for part in parts
            if not isinstance(part, InformerFactory | CacheView | LeaderElector | Shards)
        ]
        self._starters: list[Any] = [*others, *self.parts.electors, *self.parts.shards]
        self._stopped_before = [engine for engine in self.parts.engines if engine.stopped]
        self._unstarted: deque[Leader] = deque()  # awaited by a handler, but never given to run()
        for candidacy in self.parts.candidacies():
            candidacy.expects_start = True

    @contextmanager
    def serving(self, host: str, port: int | None) -> Iterator[None]:
        with ExitStack() as stack:
            if port is not None:
                if validation.count("port", port, least=0) > 65535:
                    raise ValueError(f"a port is at most 65535, not {port}")
                routes = {"/healthz": self._live, "/readyz": self._readiness, "/metrics": self._metrics}
                stack.enter_context(health.serve(host, port, routes))
            if threading.current_thread() is threading.main_thread():
                stack.callback(setattr, this_thread, "runs_callbacks", this_thread.runs_callbacks)
                stack.enter_context(Signals(self._on_signal, self._news.notify))
            stack.enter_context(endings.listening(self._on_ending))
            stack.enter_context(elector_is_missing.listening(self._find_unstarted_leaders))
            for listener in self.parts.listeners:
                stack.enter_context(listener.progress.listening(self._on_listener_progress))
            yield

    def _on_ending(self) -> None:
        """The end of each async reconcile comes here too, so only a cache's own thread has caches checked."""
        if this_thread.fills_cache:
            self._must_check_caches = True
        self._news.notify()

    def _on_listener_progress(self) -> None:
        if any(listener.error is not None for listener in self.parts.listeners):
            self._news.notify()

    def _find_unstarted_leaders(self) -> None:
        for leader in self.parts.awaited_leaders():
            if (candidacy := candidacy_of(leader)).needs_start():
                candidacy.expects_start = True
                self._unstarted.append(leader)
                self._news.notify()

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signalled and number == signal.SIGINT:  # a second Ctrl-C does not wait for running work
            this_thread.runs_callbacks = True  # so that every stop on the way out only begins
            raise KeyboardInterrupt
        self.signalled = True
        self._news.notify()

    def is_over(self) -> bool:
        """Whether to stop. What fails after a stop was asked for is no failure of the run."""
        if self.signalled or self.failure is not None:
            return True
        failure = None
        if self._must_check_caches:
            self._must_check_caches = False
            failure = next(self.parts.cache_failures(), None)
        failure = next(self.parts.failures(), failure)
        self.signalled |= any(factory.closed for factory in self.parts.factories)
        if not self.signalled:
            self.failure = failure
        return self.signalled or failure is not None

    def parts_to_start(self) -> Iterator[Any]:
        """At the first call all the parts, and at each call the electors that nobody else has started."""
        if not self._has_started_parts:
            self._has_started_parts = True
            yield from (part for part in self._starters if not self._was_stopped_meanwhile(part))
            self._find_unstarted_leaders()
        while self._unstarted:
            leader = self._unstarted.popleft()
            if leader not in (*self.parts.electors, *self.parts.shards):
                self.parts.add_leader(leader)
                yield leader

    def _was_stopped_meanwhile(self, part: Part) -> bool:
        """A controller that was stopped before run() was called is a mistake, and its start says so."""
        if not isinstance(part, Controller):
            return False
        engine = engine_of(part)
        return engine.stopped and not engine.started and engine not in self._stopped_before

    def never_entered(self) -> list[Stoppable]:
        """After an end during the wait for the sync: the parts that the program may have started itself."""
        if self._has_started_parts:
            return []
        return [*self.parts.listeners, *self.parts.engines, *self.parts.candidacies()]

    def syncing(self) -> Wait:
        due = math.inf

        def has_synced() -> bool:
            nonlocal due
            if self.is_over():
                return True
            unsynced = [cache for cache in self.parts.caches() if not cache.store.synced]
            due = math.inf
            for cache in unsynced:
                cache.state_changes.add(self._news.notify)
                deadline = math.inf if cache.sync_timeout is None else self._began + cache.sync_timeout
                if clock.now() >= deadline:
                    self.failure = cache.timeout_error("sync", cache.sync_timeout)
                    return True
                due = min(due, deadline)
            return all(cache.store.synced for cache in unsynced)

        return Wait(self._news, has_synced, due=lambda: due)

    def working(self) -> Wait:
        self._ready = not self.is_over()
        return Wait(self._news, lambda: self.is_over() or bool(self._unstarted))

    def begin_stop(self) -> None:
        """All at once, so that none starts new work while another is being waited for."""
        self._ready = False
        for candidacy in self.parts.candidacies():
            candidacy.begin_stop()
        for engine in self.parts.engines:
            engine.begin_stop()
        for cache in self.parts.caches():
            cache.state_changes.remove(self._news.notify)

    def _live(self) -> health.Reply:
        # A restart would not bring the API server back, and would cost the warm cache.
        stuck = [problem for engine in self.parts.engines for problem in engine.stuck()]
        return health.text(503, "; ".join(stuck)) if stuck else health.text(200, "ok")

    def _readiness(self) -> health.Reply:
        problems = self.parts.problems()
        if not self._ready:  # what is not running yet is about to be started
            problems = [each for each in problems if each.startswith("not synced")] or [
                "starting or stopping"
            ]
        return health.text(503, "; ".join(problems)) if problems else health.text(200, "ok")

    def _metrics(self) -> health.Reply:
        try:
            from informer._manager.metrics import scrape
        except ImportError:
            return health.text(501, "metrics need prometheus-client: install kube-informer[metrics]")
        return scrape(self.parts)
