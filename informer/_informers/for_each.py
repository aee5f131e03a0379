"""The context that `for_each` keeps entered for one kind, on a thread of its own."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
)
from typing import Any, NamedTuple, TypeAlias

from informer._cache.shared_cache import Subscriber
from informer._informers.informer import Informer
from informer._informers.pool import InformerPool
from informer._model import validation
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.log import log
from informer._runtime.loop_context import LoopContext
from informer._runtime.retry import Backoff
from informer._runtime.runnable import STOP_TIMEOUT
from informer._runtime.threads import LibraryThread, PerThread, this_thread
from informer._runtime.timers import Watchdog
from informer._runtime.waiting import NeedsEventLoop, Notifier, Wait

Context: TypeAlias = AbstractContextManager[object] | AbstractAsyncContextManager[object] | None
Setup: TypeAlias = Callable[[Informer], Context | Awaitable[Context]]


class ForEach(NamedTuple):
    setup: Setup
    loop: asyncio.AbstractEventLoop | None  # the one on which for_each was called


_this_thread = PerThread(set_stop=lambda: None)


def parent_of_this_thread() -> CancelScope | None:
    """On a child's thread, what stops its set."""
    set_stop: CancelScope | None = _this_thread.set_stop
    return set_stop


class Child:
    def __init__(
        self,
        pool: InformerPool,
        informer: Informer,
        for_each: ForEach,
        before: Child | None,
        set_stop: CancelScope,
    ) -> None:
        """`before` is the child of the kind's last installation, whose exit must be over first."""
        self._pool = pool
        self._informer = informer
        self._setup, self._loop = for_each
        self._before = before
        self._set_stop = set_stop
        self._ended = CancelScope()
        self._gone = False
        self._last_failure: str | None = None
        self._cache = informer._cache
        self._name = self._cache.scope.name
        self._watchdog = Watchdog(self._cache.timers, "a setup or an exit of for_each", resource=self._name)
        pool.hold_again(informer)
        try:
            self._thread = LibraryThread(f"for_each {self._name}", self._run)
        except BaseException:
            pool.release(informer)
            raise

    def end(self, *, gone: bool) -> None:
        self._gone = gone
        self._ended.cancel()

    def is_running(self) -> bool:
        return self._thread.is_running()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        _this_thread.set_stop = self._set_stop
        if self._before is not None:
            self._before.join()
            self._before = None
        backoff = Backoff()
        try:
            while True:
                self._ended.check()
                self._hold_once(CancelScope(parent=self._ended))
                self._ended.sleep(backoff.next())
        except Cancelled:
            if not self._ended.cancelled:
                log.info("the event loop of for_each has ended, and its context with it", resource=self._name)
        finally:
            self._watchdog.close()
            self._pool.release(self._informer)

    def _hold_once(self, held: CancelScope) -> None:
        """Returns at the end, or if the context fails. Raises Cancelled if its event loop has ended."""
        others, has_entered = self._cache.subscribers(), False
        this_thread.runs_callbacks = True
        self._watchdog.start()
        try:
            with ExitStack() as entered:
                self._enter(entered, held)
                has_entered = True
                self._watchdog.stop()
                this_thread.runs_callbacks = False  # so that the exit waits for a controller's work to end
                held.wait()
                if self._gone:
                    self._wait_for_last_deletes(others)
                self._watchdog.start()
        except Cancelled:
            raise
        except BaseException as error:
            if has_entered:
                log.exception("exiting the context of for_each failed", resource=self._name)
            elif repr(error) != self._last_failure and not self._ended.cancelled:
                log.exception("setup of for_each failed; retrying", resource=self._name)
            self._last_failure = repr(error)
        finally:
            self._watchdog.stop()

    def _enter(self, entered: ExitStack, held: CancelScope) -> None:
        context: Any
        if validation.is_async(self._setup):
            context = _awaited(self._setup, self._informer)
        elif (context := self._setup(self._informer)) is None:
            return
        if isinstance(context, AbstractAsyncContextManager):
            if isinstance(context, AbstractContextManager):
                try:
                    entered.enter_context(context)
                    return
                except NeedsEventLoop:  # as a Controller with async methods says
                    pass
            if self._loop is None:
                raise TypeError("the context is async, so call for_each from a coroutine, to give it a loop")
            context = LoopContext(self._loop, context, held)
        entered.enter_context(context)

    def _wait_for_last_deletes(self, others: list[Subscriber]) -> None:
        """`others` were there before `setup`, so they are not this child's, and need not keep up."""
        own, set_stops = [each for each in self._cache.subscribers() if each not in others], Notifier()

        def dealt_with() -> bool:
            return self._set_stop.cancelled or all(each.is_settled() for each in own)

        with self._set_stop.on_cancel(set_stops.notify):
            if not Wait([set_stops, *(each.settling for each in own)], dealt_with, STOP_TIMEOUT).block():
                log.warning(
                    "the last deletes have not been dealt with; exiting the context of for_each anyway",
                    resource=self._name,
                    seconds=STOP_TIMEOUT,
                )


@asynccontextmanager
async def _awaited(setup: Callable[[Informer], Any], informer: Informer) -> AsyncIterator[None]:
    async with AsyncExitStack() as entered:
        context = await setup(informer)
        if isinstance(context, AbstractAsyncContextManager):
            await entered.enter_async_context(context)
        elif context is not None:
            entered.enter_context(context)
        yield
