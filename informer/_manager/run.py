"""run(): start the parts of a process in order, wait for a signal, and stop them in order."""

from __future__ import annotations

import asyncio
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    contextmanager,
)
from typing import Any, TypeAlias

from informer._controller.controller import Controller, engine_of
from informer._delivery.subscription import LoopSubscription
from informer._delivery.view import CacheView
from informer._election.elector import LeaderElector
from informer._informers.factory import InformerFactory
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet
from informer._manager import health
from informer._model import checks
from informer._runtime.lifetime import role
from informer._runtime.waiting import Default, on_event_loop

Part: TypeAlias = AbstractContextManager[Any] | AbstractAsyncContextManager[Any] | Informer

_POLL = 0.02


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
        while process.is_syncing():
            time.sleep(_POLL)
        for part in () if process.signalled else process.starters:
            stack.enter_context(part)
        stack.callback(process.begin_stop)
        while process.is_serving():
            time.sleep(_POLL)


async def run_async(*parts: Part, port: int | None = None, host: str = "") -> None:
    """`run()` for programs with async parts. Cancelling it stops them as a signal does."""
    process = _Process(parts)
    with process.serving(host, port):
        async with AsyncExitStack() as stack:
            for owner in process.owners:
                await stack.enter_async_context(owner)
            stack.callback(process.begin_stop)
            while process.is_syncing():
                await asyncio.sleep(_POLL)
            for part in () if process.signalled else process.starters:
                if isinstance(part, AbstractAsyncContextManager):
                    await stack.enter_async_context(part)
                else:
                    stack.enter_context(part)
            stack.callback(process.begin_stop)
            while process.is_serving():
                await asyncio.sleep(_POLL)


def _is_async(part: Part) -> bool:
    if isinstance(part, Controller):
        return engine_of(part).reconciler.is_async
    return isinstance(part, LoopSubscription) or not isinstance(part, AbstractContextManager | Informer)


class _Process:
    def __init__(self, parts: tuple[Part, ...]) -> None:
        if not parts:
            raise ValueError("name the parts to run, such as run(factory, controller, elector)")
        for part in parts:
            if not isinstance(part, AbstractContextManager | AbstractAsyncContextManager | Informer):
                raise TypeError(
                    f"run takes factories, controllers, electors and context managers, not {part!r}"
                )
        self.signalled = False
        self._began = time.monotonic()
        self._ready = False
        self._engines = [engine_of(part) for part in parts if isinstance(part, Controller)]
        self._factories = [part for part in parts if isinstance(part, InformerFactory)]
        self._named_views = [part for part in parts if isinstance(part, CacheView)]
        leaders = (*parts, *(engine.leader for engine in self._engines))
        self._electors = list(dict.fromkeys(each for each in leaders if isinstance(each, LeaderElector)))
        self.owners: list[Any] = [
            *self._factories,
            *(part for part in parts if isinstance(part, InformerSet)),
        ]
        others = [part for part in parts if not isinstance(part, InformerFactory | CacheView | LeaderElector)]
        self.starters: list[Any] = [*others, *self._electors]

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
                for number in (signal.SIGTERM, signal.SIGINT):
                    stack.callback(
                        signal.signal, number, signal.signal(number, self._on_signal) or signal.SIG_DFL
                    )
            yield

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signalled and number == signal.SIGINT:  # a second Ctrl-C does not wait for running work
            role.calls_back = True  # so that every stop on the way out only begins
            raise KeyboardInterrupt
        self.signalled = True

    def _views(self) -> list[CacheView]:
        views = [*self._named_views, *(view for each in self._factories for view in each._views())]
        views += [view for engine in self._engines for view in engine.views()]
        return [view for view in dict.fromkeys(views) if not view._stopped]

    def _is_over(self) -> bool:
        return self.signalled or any(factory._pool.closed for factory in self._factories)

    def is_syncing(self) -> bool:
        if self._is_over():
            self.signalled = True
            return False
        unsynced = [view for view in self._views() if not view.synced]
        for view in unsynced:
            if view._sync_timeout is not None and time.monotonic() - self._began > view._sync_timeout:
                raise view._first_sync(Default.TIMEOUT).error()
        return bool(unsynced)

    def is_serving(self) -> bool:
        self._ready = not self._is_over()
        return self._ready

    def begin_stop(self) -> None:
        """All at once, so that none starts new work while another is being waited for."""
        self._ready = False
        for part in (*self._electors, *self._engines):
            part._begin_stop()

    def _live(self) -> health.Reply:
        # A restart would not bring the API server back, and would cost the warm cache.
        return health.text(200, "ok")

    def _readiness(self) -> health.Reply:
        if unsynced := [view._describe() for view in self._views() if not view.synced]:
            return health.text(503, f"not synced: {'; '.join(unsynced)}")
        return health.text(200, "ok") if self._ready else health.text(503, "starting or stopping")

    def _metrics(self) -> health.Reply:
        try:
            from informer._manager.metrics import scrape
        except ImportError:
            return health.text(501, "metrics need prometheus-client: install kube-informer[metrics]")
        informers = [informer for view in self._views() for informer in view._informers()]
        return scrape(list(dict.fromkeys(informers)), self._electors)
