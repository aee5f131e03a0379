"""run(): start the parts of a process in order, wait for a signal, and stop them in order."""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    contextmanager,
)
from typing import Any

from informer._controller.controller import Controller, engine_of
from informer._delivery.delivery import LoopListener
from informer._delivery.subscription import Subscription
from informer._delivery.view import CacheView
from informer._election.elector import LeaderElector
from informer._election.shards.shards import Shards
from informer._informers.factory import InformerFactory
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet
from informer._manager import health
from informer._manager.parts import Part, Parts
from informer._manager.signals import Signals
from informer._model import checks
from informer._runtime import clock
from informer._runtime.fronts import inner
from informer._runtime.threads import endings, role
from informer._runtime.waiting import Notifier, Wait, on_event_loop


def run(*parts: Part, port: int | None = None, host: str = "") -> None:
    """Sync the caches, start the controllers, and stand for election. Returns after SIGTERM or SIGINT.

    It then lets running work finish, releases the Lease, and stops everything. The parts are factories,
    controllers, electors and other context managers, in any order; a controller's elector need not be named.
    With `port` it serves /healthz, /readyz and /metrics, on every interface unless `host` names one.
    Raises `SyncError` if a cache does not sync within its factory's `sync_timeout`.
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
        for part in () if process.signalled else process.starters:
            stack.enter_context(part)
        stack.callback(process.begin_stop)
        process.working().block()


async def run_async(*parts: Part, port: int | None = None, host: str = "") -> None:
    """`run()` for programs with async parts. Cancelling it stops them as a signal does."""
    process = _Process(parts)
    with process.serving(host, port):
        async with AsyncExitStack() as stack:
            for owner in process.owners:
                await stack.enter_async_context(owner)
            stack.callback(process.begin_stop)
            await process.syncing().suspend()
            for part in () if process.signalled else process.starters:
                if isinstance(part, AbstractAsyncContextManager):
                    await stack.enter_async_context(part)
                else:
                    stack.enter_context(part)
            stack.callback(process.begin_stop)
            await process.working().suspend()


def _is_async(part: Part) -> bool:
    if isinstance(part, Controller):
        return engine_of(part).reconciler.is_async
    if isinstance(part, Subscription):
        return isinstance(inner(part), LoopListener)
    return not isinstance(part, AbstractContextManager | Informer)


class _Process:
    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts = Parts("run", parts)
        self.signalled = False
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
        self.starters: list[Any] = [*others, *self.parts.electors, *self.parts.shards]
        for candidacy in self.parts.candidacies():
            candidacy.expects_start = True

    @contextmanager
    def serving(self, host: str, port: int | None) -> Iterator[None]:
        with ExitStack() as stack:
            if port is not None:
                if checks.count("port", port, least=0) > 65535:
                    raise ValueError(f"a port is at most 65535, not {port}")
                routes = {"/healthz": self._live, "/readyz": self._readiness, "/metrics": self._metrics}
                stack.enter_context(health.serve(host, port, routes))
            if threading.current_thread() is threading.main_thread():
                stack.callback(setattr, role, "calls_back", role.calls_back)
                stack.enter_context(Signals(self._on_signal, self._news.notify))
            yield

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signalled and number == signal.SIGINT:  # a second Ctrl-C does not wait for running work
            role.calls_back = True  # so that every stop on the way out only begins
            raise KeyboardInterrupt
        self.signalled = True
        self._news.notify()

    def _is_over(self) -> bool:
        self.signalled |= any(factory.pool.closed for factory in self.parts.factories)
        return self.signalled

    def syncing(self) -> Wait:
        due = math.inf

        def has_synced() -> bool:
            nonlocal due
            if self._is_over():
                return True
            unsynced = [cache for cache in self.parts.caches() if not cache.store.synced]
            due = math.inf
            for cache in unsynced:
                cache.state_changes.add(self._news.notify)
                cache.check_running()
                deadline = math.inf if cache.sync_timeout is None else self._began + cache.sync_timeout
                if clock.now() >= deadline:
                    raise cache.first_sync().error()
                due = min(due, deadline)
            return all(cache.store.synced for cache in unsynced)

        return Wait([self._news, endings], has_synced, due=lambda: due)

    def working(self) -> Wait:
        self._ready = not self._is_over()
        return Wait([self._news, endings], self._is_over)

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
