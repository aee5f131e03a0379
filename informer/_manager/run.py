"""run(): start the parts of a process in order, wait for a signal or a failure, and stop them in order.

1. Serve the probes, and take over SIGTERM and SIGINT.
2. Enter the factories and the InformerSets, and wait until their caches have synced.
3. Enter the controllers and the other context managers, and then the electors.
4. Wait for a signal, or for a part to stop unasked.
5. Tell all controllers and electors to stop, and then exit the parts in reverse order.

A failure stops the parts exactly as a signal does, and is raised only after the last part has stopped. So the
program's own context managers clean up as usual, and cannot swallow the error.

A _Process needs no lock. Other threads only set its flags, append to _unstarted, and notify _changes.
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
from informer._informers.fleet import Fleet
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet
from informer._leaderelection.elector import LeaderElector
from informer._leaderelection.shards import Shards
from informer._manager import health
from informer._manager.parts import Leader, Part, Parts
from informer._model import validation
from informer._runtime import clock, fork
from informer._runtime.leadership import elector_is_missing
from informer._runtime.runnable import Stoppable, stop, stop_async
from informer._runtime.threads import LibraryThread, endings, this_thread
from informer._runtime.waiting import Notifier, Wait, on_event_loop


class Signals(ExitStack):
    """Within its `with` block, `handler` gets SIGTERM and SIGINT. Use it on the main thread.

    Python runs a signal handler only when the main thread wakes, and a signal that the kernel delivers to
    another thread does not wake it. So a thread of ours reads Python's wakeup socket, and calls `wake` for
    each signal.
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
        # If an event loop has set a wakeup socket already, keep the loop's socket, which also wakes the main
        # thread.
        if (other := signal.set_wakeup_fd(writer.fileno())) != -1:
            signal.set_wakeup_fd(other)
        self._restore.callback(_unset_wakeup, writer.fileno())
        for number in (signal.SIGTERM, signal.SIGINT):
            self._restore.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        fork.register(self)

    def after_fork(self) -> None:
        """Restore the earlier signal handlers in a forked child.

        run() is not running in the child, so with our handlers the child would ignore SIGTERM.
        """
        self._forked = True
        self._restore.close()

    def _end_relay(self, writer: socket.socket) -> None:
        if not self._forked:
            writer.shutdown(socket.SHUT_WR)


def _unset_wakeup(ours: int) -> None:
    """Unset Python's wakeup socket, unless somebody has replaced ours with another."""
    if (current := signal.set_wakeup_fd(-1)) != ours:
        signal.set_wakeup_fd(current)


def run(*parts: Part, port: int | None = None, host: str = "") -> None:
    """Run the parts of a program until SIGTERM or SIGINT arrives.

    A part is an informer or any context manager, such as a factory, a fleet, a controller, an elector or a
    subscription. You do not have to pass an elector that a controller, a handler or a stream uses, because
    `run` finds it and starts it. If you add a handler or a controller while `run` is running, `run` starts
    its elector after 5 s, unless you have started it yourself.

    `run` waits for the caches to sync, starts the controllers, and takes part in the election. After the
    signal, it lets running work finish, releases the Lease, stops all parts, and returns. It waits up to 30 s
    for each part's running calls, one part after another. A second Ctrl-C raises KeyboardInterrupt without
    waiting. `run` also returns when you stop one of its factories. Use that to end a `run` that is not on the
    main thread, since only the main thread gets signals.

    With `port`, it serves /healthz, /readyz and /metrics. It listens on `host`, or on every interface if
    `host` is empty. If the port is in use, it raises `ConfigError` and starts nothing.

    Raises `SyncError` if a cache does not sync within its factory's `sync_timeout`. If a part stops
    unexpectedly, `run` stops the other parts. It then raises an `InformerError` that names the part and the
    cause. That error is a `SyncError` if the part is an informer or an InformerSet.

    `run` raises TypeError if a part needs an event loop, such as a controller with an async `reconcile`. Use
    `run_async` for such a part.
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
    """The async version of `run`. Cancelling it stops the parts, as a signal does."""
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
        self._changes = Notifier()
        # The parts that own caches are entered before run() waits for the caches to sync. The parts in
        # _starters are entered after that wait.
        self.owners: list[Any] = [
            *(part for part in parts if isinstance(part, InformerFactory | Fleet)),
            *(part for part in parts if isinstance(part, InformerSet)),
        ]
        others = [
            part
            for part in parts
            if not isinstance(part, InformerFactory | Fleet | CacheView | LeaderElector | Shards)
        ]
        self._starters: list[Any] = [*others, *self.parts.leaders()]
        self._stopped_before = [engine for engine in self.parts.engines if engine.stopped]
        # The electors that were given to add_handler() as `leader=`, but that nobody has started.
        self._unstarted: deque[Leader] = deque()
        for candidate in self.parts.candidates():
            candidate.expects_start = True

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
                stack.enter_context(Signals(self._on_signal, self._changes.notify))
            stack.enter_context(endings.listening(self._on_ending))
            stack.enter_context(elector_is_missing.listening(self._find_unstarted_leaders))
            for listener in self.parts.listeners:
                stack.enter_context(listener.progress.listening(self._on_listener_progress))
            yield

    def _on_ending(self) -> None:
        """A thread or a task of the library has ended, so wake run() to look for a failure.

        Checking the caches is slow, and this is also called at the end of every async reconcile. So the
        caches are checked only if the thread that has ended was filling a cache.
        """
        if this_thread.fills_cache:
            self._must_check_caches = True
        self._changes.notify()

    def _on_listener_progress(self) -> None:
        if any(listener.error is not None for listener in self.parts.listeners):
            self._changes.notify()

    def _find_unstarted_leaders(self) -> None:
        for leader in self.parts.awaited_leaders():
            if (candidate := leader._candidate).needs_start():
                candidate.expects_start = True
                self._unstarted.append(leader)
                self._changes.notify()

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signalled and number == signal.SIGINT:  # A second Ctrl-C does not wait for running work.
            # A stop does not wait on a thread that has this flag, so every remaining stop returns at once.
            this_thread.runs_callbacks = True
            raise KeyboardInterrupt
        self.signalled = True
        self._changes.notify()

    def is_over(self) -> bool:
        """Whether run() should stop.

        If a part has failed, this also sets `failure`, unless a signal came or the program stopped a factory.
        """
        if self.signalled or self.failure is not None:
            return True
        failure = None
        if self._must_check_caches:
            self._must_check_caches = False
            failure = next(self.parts.cache_failures(), None)
        failure = next(self.parts.failures(), failure)
        self.signalled |= any(factory.closed for factory in self.parts.factories)
        self.signalled |= any(fleet.closed for fleet in self.parts.fleets)
        if not self.signalled:
            self.failure = failure
        return self.signalled or failure is not None

    def parts_to_start(self) -> Iterator[Any]:
        """Yield the parts that run() should enter now.

        The first call yields the controllers, the other context managers and the electors. Every call also
        yields the electors that a handler has turned out to need, and that nobody has started.
        """
        if not self._has_started_parts:
            self._has_started_parts = True
            yield from (part for part in self._starters if not self._was_stopped_meanwhile(part))
            self._find_unstarted_leaders()
        while self._unstarted:
            leader = self._unstarted.popleft()
            if leader not in self.parts.leaders():
                self.parts.add_leader(leader)
                yield leader

    def _was_stopped_meanwhile(self, part: Part) -> bool:
        """Whether `part` is a controller that the program stopped while run() was waiting for the sync.

        run() skips such a controller. A controller that was stopped before run() was called is not skipped,
        so that starting it raises an error.
        """
        if not isinstance(part, Controller):
            return False
        engine = engine_of(part)
        return engine.stopped and not engine.started and engine not in self._stopped_before

    def never_entered(self) -> list[Stoppable]:
        """The parts that run() never entered, because it ended while waiting for the sync.

        They must still be stopped, since the program may have started them itself.
        """
        if self._has_started_parts:
            return []
        return [*self.parts.listeners, *self.parts.engines, *self.parts.candidates()]

    def syncing(self) -> Wait:
        due = math.inf

        def has_synced() -> bool:
            nonlocal due
            if self.is_over():
                return True
            unsynced = [cache for cache in self.parts.caches() if not cache.store.synced]
            due = math.inf
            for cache in unsynced:
                cache.state_changes.add(self._changes.notify)
                deadline = math.inf if cache.sync_timeout is None else self._began + cache.sync_timeout
                if clock.now() >= deadline:
                    self.failure = cache.not_synced(cache.sync_timeout, self.parts.caches())
                    return True
                due = min(due, deadline)
            return all(cache.store.synced for cache in unsynced)

        return Wait(self._changes, has_synced, due=lambda: due)

    def working(self) -> Wait:
        self._ready = not self.is_over()
        return Wait(self._changes, lambda: self.is_over() or bool(self._unstarted))

    def begin_stop(self) -> None:
        """Tell all electors and controllers to stop, without waiting for any of them.

        Otherwise one of them could begin new work while run() is waiting for another to end.
        """
        self._ready = False
        for candidate in self.parts.candidates():
            candidate.begin_stop()
        for engine in self.parts.engines:
            engine.begin_stop()
        for cache in self.parts.caches():
            cache.state_changes.remove(self._changes.notify)

    def _live(self) -> health.Reply:
        # Only a stuck reconcile fails this probe. A restart would not cure an outage of the API server.
        stuck = [problem for engine in self.parts.engines for problem in engine.stuck()]
        return health.text(503, "; ".join(stuck)) if stuck else health.text(200, "ok")

    def _readiness(self) -> health.Reply:
        problems = self.parts.problems()
        if not self._ready:  # Do not name the parts that run() is about to start, or has just stopped.
            unsynced = [each for each in problems if each.startswith("not synced")]
            problems = unsynced or ["starting or stopping"]
        return health.text(503, "; ".join(problems)) if problems else health.text(200, "ok")

    def _metrics(self) -> health.Reply:
        try:
            from informer._manager.metrics import scrape
        except ImportError:
            return health.text(501, "metrics need prometheus-client: install kube-informer[metrics]")
        return scrape(self.parts)
