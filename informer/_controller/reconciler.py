"""One turn for one key: the finalizer's steps, and the calls of the user's methods."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from informer._controller.finalizer_keeper import FinalizerKeeper
from informer._controller.work import Work
from informer._informers.informer import Informer
from informer._model import checks
from informer._model.errors import NotLeader
from informer._model.object import Object
from informer._runtime.cancellation import Cancelled

_LOOP_POLL = 0.1


@dataclass(frozen=True)
class Requeue:
    """Return it to be called again in `after` seconds, or sooner if the object changes."""

    after: float = 0

    def __post_init__(self) -> None:
        checks.seconds("after", self.after, zero=True)


class Methods(Protocol):
    def reconcile(self, key: str, obj: Object | None, /) -> Any: ...
    def finalize(self, obj: Object, /) -> Any: ...
    def needs_finalizer(self, obj: Object, /) -> bool: ...


class LoopClosed(Cancelled):
    pass


class Interrupted(Exception):
    """An async method was cancelled, as happens to every task when `asyncio.run` ends."""


class Reconciler:
    def __init__(self, methods: Methods, informer: Informer, finalizer: FinalizerKeeper | None) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.stopping = False
        self._methods = methods
        self._informer = informer
        self._finalizer = finalizer

    @property
    def is_async(self) -> bool:
        return checks.is_async(self._methods.reconcile) or checks.is_async(self._methods.finalize)

    def run(self, work: Work) -> Requeue | None:
        finalizer, unfinished = self._finalizer, list[Requeue]()

        def finalize(obj: Object) -> bool:
            result = self._call(work, self._methods.finalize, obj)
            if result is not None:
                unfinished.append(result)
            return result is None

        if finalizer is not None:
            finalizer.release_departed(work.key, finalize)
        obj = self._informer._indexer.get(work.key)
        if finalizer is not None and obj is not None:
            if obj.deleting:
                if finalizer.is_on(obj) and finalize(obj):
                    finalizer.remove(obj)
                return next(iter(unfinished), None)
            if not finalizer.settle(obj, self._methods.needs_finalizer(obj)):
                return Requeue()
        return unfinished[0] if unfinished else self._call(work, self._methods.reconcile, work.key, obj)

    def _call(self, work: Work, method: Callable[..., Any], *args: object) -> Requeue | None:
        def begin() -> Any:
            if self.stopping:
                raise Cancelled
            if work.term is not None and not work.term.active:
                raise NotLeader(f"leadership was lost before {method.__name__} could begin")
            return method(*args)

        work.in_callback = True
        try:
            result = self._on_loop(begin) if checks.is_async(method) else begin()
        finally:
            work.in_callback = False
        if result is not None and not isinstance(result, Requeue):
            raise TypeError(
                f"{method.__name__} returns None or Requeue(after=...), not {type(result).__name__}"
            )
        return result

    def _on_loop(self, begin: Callable[[], Any]) -> Any:
        """The worker's thread waits, so that the loop runs nothing but the user's coroutine."""
        assert self.loop is not None

        async def call() -> Any:
            try:
                return await begin()
            except SystemExit as error:  # it would tear down the loop
                raise RuntimeError("sys.exit() was called in a reconcile") from error

        coroutine = call()
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        except RuntimeError:
            coroutine.close()
            raise LoopClosed from None
        # Not result(timeout), which could not be told from a TimeoutError of the coroutine's own.
        finished = threading.Event()
        future.add_done_callback(lambda _: finished.set())
        while not finished.wait(_LOOP_POLL):
            # A loop that only stands still may be run again, but a stop cannot wait for that.
            if self.loop.is_closed() or (self.stopping and not self.loop.is_running()):
                if not self.loop.is_closed():
                    future.cancel()
                elif inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                    coroutine.close()
                raise LoopClosed
        if future.cancelled():
            raise Interrupted
        return future.result()
