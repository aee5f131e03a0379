"""`InformerSet.for_each`: keeps a user's context manager entered for each member of an InformerSet.

A member is a kind, or a cluster if the set belongs to a Fleet. Each pair of a setup and a member has a
thread, which does this:

1. It waits until the context of the previous member with this name has exited.
2. It calls `setup(informer)`, and enters the context that is returned. If either raises, it retries with
   backoff.
3. It sleeps until the member leaves the set, or the set stops.
4. If the kind was uninstalled, it waits for the context's handlers to deal with the last deletes.
5. It exits the context, and releases its reference to the shared informer.

An async setup or context runs as a task on the event loop that called `for_each`. The thread waits for that
task through a _LoopContext.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    suppress,
)
from typing import Any, NamedTuple, TypeAlias

from informer._cache.shared_cache import Subscriber
from informer._informers.informer import Informer
from informer._informers.pool import InformerPool
from informer._model import validation
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.log import about_cluster, log
from informer._runtime.retry import Backoff
from informer._runtime.runnable import RECHECK_SECONDS, STOP_TIMEOUT
from informer._runtime.threads import LibraryThread, PerThread, this_thread
from informer._runtime.timers import Watchdog
from informer._runtime.waiting import NeedsEventLoop, Notifier, Wait

Context: TypeAlias = AbstractContextManager[object] | AbstractAsyncContextManager[object] | None
Setup: TypeAlias = Callable[[Informer], Context | Awaitable[Context]]


class _SetupAndLoop(NamedTuple):
    setup: Setup
    loop: asyncio.AbstractEventLoop | None  # the event loop on which for_each was called, if any


# Each context manager of `for_each` has a thread. On that thread, `set_stop` is the CancelScope that is
# cancelled when the context's InformerSet stops, and `context` is the thread's _MemberContext.
_this_thread = PerThread(set_stop=lambda: None, context=lambda: None)


class ForEach:
    """The context managers that `for_each` runs for one InformerSet: one for each setup and each member.

    There is no lock. Any thread may call `add`, and only the set's thread changes the other fields.
    """

    def __init__(self, set_stop: CancelScope) -> None:
        """`set_stop` is cancelled when the InformerSet begins to stop."""
        self._set_stop = set_stop
        self._setups: list[_SetupAndLoop] = []
        # Both are keyed by the member's name and the position of the setup in _setups. A name can be given
        # to another member before a context has exited, so one key can have several ending contexts.
        self._running: dict[tuple[str, int], _MemberContext] = {}
        self._ending: list[tuple[tuple[str, int], _MemberContext]] = []  # oldest first

    def add(self, setup: Setup, loop: asyncio.AbstractEventLoop | None) -> None:
        self._setups.append(_SetupAndLoop(setup, loop))

    def start_missing(self, name: str, pool: InformerPool, informer: Informer) -> None:
        """Start a thread for each `for_each` setup that has none for the member `name`."""
        for number, setup in enumerate(self._setups):
            if (key := (name, number)) not in self._running:
                previous = next((each for at, each in reversed(self._ending) if at == key), None)
                with about_cluster(informer.cluster):
                    self._running[key] = _MemberContext(pool, informer, setup, previous, self._set_stop)

    def forget_ended(self) -> None:
        self._ending = [(key, context) for key, context in self._ending if context.thread.is_running()]

    def end(self, name: str, *, gone: bool) -> None:
        """Ask the `for_each` contexts of the member `name` to exit.

        `gone` means that the kind was uninstalled. The contexts then wait until its last deletes are handled.
        """
        for key in [key for key in self._running if key[0] == name]:
            context = self._running.pop(key)
            self._ending.append((key, context))
            context.end(gone=gone)

    def join(self) -> None:
        """Wait for the thread of every `for_each` context that has been asked to exit."""
        for _, context in self._ending:
            context.thread.join()

    def is_ending(self, pool: InformerPool) -> bool:
        """Whether a context on an informer of `pool` is still exiting. The caller's own does not count."""
        ending = (each for _, each in self._ending if each is not _this_thread.context)
        return any(each.pool is pool and each.thread.is_running() for each in ending)

    def is_current_thread(self) -> bool:
        """Whether the caller runs on the thread of one of this InformerSet's `for_each` contexts."""
        return _this_thread.set_stop is self._set_stop


class _MemberContext:
    """A thread that calls one `for_each` setup for one member, and keeps the returned context entered."""

    def __init__(
        self,
        pool: InformerPool,
        informer: Informer,
        setup: _SetupAndLoop,
        previous: _MemberContext | None,
        set_stop: CancelScope,
    ) -> None:
        """`previous` is the context of the previous member with this name, which has to exit first."""
        self.pool = pool
        self._informer = informer
        self._setup, self._loop = setup
        self._previous = previous
        self._set_stop = set_stop
        self._ended = CancelScope()
        self._gone = False  # The context is ending because its kind has been uninstalled.
        self._last_failure: str | None = None  # the repr of the latest error, so that a repeat is not logged
        self._cache = informer._cache
        self._name = self._cache.scope.name
        self._watchdog = Watchdog(self._cache.timers, "a setup or an exit of for_each", resource=self._name)
        pool.hold_again(informer)
        try:
            self.thread = LibraryThread(f"for_each {self._name}", self._run)
        except BaseException:
            pool.release(informer)
            raise

    def end(self, *, gone: bool) -> None:
        self._gone = gone
        self._ended.cancel()

    def _run(self) -> None:
        _this_thread.set_stop, _this_thread.context = self._set_stop, self
        if self._previous is not None:
            self._previous.thread.join()
            self._previous = None
        backoff = Backoff()
        try:
            while not self.pool.closed:  # The factory of a removed cluster stops before its contexts end.
                self._ended.check()
                self._enter_and_wait(CancelScope(parent=self._ended))
                self._ended.sleep(backoff.next())
        except Cancelled:
            if not self._ended.cancelled:
                log.info("the event loop of for_each has ended, and its context with it", resource=self._name)
        finally:
            # The context and its thread refer to each other. Clear this reference so that both are freed.
            _this_thread.context = None
            self._watchdog.close()
            self.pool.release(self._informer)

    def _enter_and_wait(self, until: CancelScope) -> None:
        """Enter the user's context, wait until `until` is cancelled, and exit the context.

        An exception from the user's code is logged. Raises Cancelled if the context's event loop has ended.
        """
        others, has_entered = self._cache.subscribers(), False
        this_thread.runs_callbacks = True
        self._watchdog.start()
        try:
            with ExitStack() as entered:
                self._enter(entered, until)
                has_entered = True
                self._watchdog.stop()
                # The context's exit may call stop(). Allow that call to wait for running reconciles.
                this_thread.runs_callbacks = False
                until.wait()
                if self._gone:
                    self._wait_for_last_deletes(others)
                self._watchdog.start()
        except Cancelled:
            raise
        except BaseException as error:
            if has_entered:
                log.exception("exiting the context of for_each failed", resource=self._name)
            elif repr(error) != self._last_failure and not (self._ended.cancelled or self.pool.closed):
                log.exception("setup of for_each failed; retrying", resource=self._name)
            self._last_failure = repr(error)
        finally:
            self._watchdog.stop()

    def _enter(self, entered: ExitStack, until: CancelScope) -> None:
        """Call the user's setup function, and enter the context manager that it returns on `entered`.

        The context is entered on this thread if possible, and otherwise on the event loop of `for_each`.
        """
        context: Any
        if validation.is_async(self._setup):
            context = _async_setup_context(self._setup, self._informer)
        elif (context := self._setup(self._informer)) is None:
            return
        if isinstance(context, AbstractAsyncContextManager):
            if isinstance(context, AbstractContextManager):
                try:
                    entered.enter_context(context)
                    return
                except NeedsEventLoop:  # Enter it on the loop instead. An async Controller raises this.
                    pass
            if self._loop is None:
                raise TypeError("the context is async, so call for_each from a coroutine, to give it a loop")
            context = _LoopContext(self._loop, context, until)
        entered.enter_context(context)

    def _wait_for_last_deletes(self, others: list[Subscriber]) -> None:
        """Wait until the handlers and controllers that the setup added have nothing left to do.

        `others` are the subscribers from before the setup ran, and are not waited for. The wait also ends
        when the InformerSet stops.
        """
        own, set_stops = [each for each in self._cache.subscribers() if each not in others], Notifier()

        def are_handled() -> bool:
            return self._set_stop.cancelled or all(each.is_settled() for each in own)

        with self._set_stop.on_cancel(set_stops.notify):
            if not Wait([set_stops, *(each.settling for each in own)], are_handled, STOP_TIMEOUT).block():
                log.warning(
                    "the last deletes have not been dealt with; exiting the context of for_each anyway",
                    resource=self._name,
                    seconds=STOP_TIMEOUT,
                )


@asynccontextmanager
async def _async_setup_context(setup: Callable[[Informer], Any], informer: Informer) -> AsyncIterator[None]:
    """Await an async setup, and keep the context that it returns entered, whether plain or async."""
    async with AsyncExitStack() as entered:
        context = await setup(informer)
        if isinstance(context, AbstractAsyncContextManager):
            await entered.enter_async_context(context)
        elif context is not None:
            entered.enter_context(context)
        yield


class _LoopContext:
    """A plain context manager for a thread, which keeps an async context entered on an event loop.

    One task both enters and exits the async context, because task groups and timeouts need that. There is no
    lock, since the thread and the task share only flags.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        context: AbstractAsyncContextManager[object],
        until: CancelScope,
    ) -> None:
        """Cancelling `until` interrupts a `context` that is still being entered.

        Once `context` has been entered, the end of the task that entered it cancels `until`.
        """
        self._loop = loop
        self._context = context
        self._until = until
        self._changes = Notifier()
        self._leave = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._entered = self._over = False
        self._error: BaseException | None = None

    def __enter__(self) -> None:
        self._on_loop(self._begin)
        with self._until.on_cancel(lambda: self._on_loop(self._cancel_entering)):
            self._wait(lambda: self._entered or self._over)
        if not self._entered:
            self._raise_error()

    def __exit__(self, *exc_info: object) -> None:
        self._on_loop(self._leave.set)
        self._wait(lambda: self._over)
        if self._error is not None:
            self._raise_error()

    def _raise_error(self) -> None:
        if self._error is None or isinstance(self._error, asyncio.CancelledError):
            raise Cancelled  # We cancelled the task ourselves, or the event loop is shutting down.
        raise self._error

    def _wait(self, done: Callable[[], bool]) -> None:
        """Block until `done()` is true, or until the event loop has ended and can never make it true."""

        def is_over() -> bool:
            # A loop that is not running may be run again later. Keep waiting for it, except during a stop.
            halted = self._loop.is_closed() or (self._until.cancelled and not self._loop.is_running())
            return done() or halted

        Wait(self._changes, is_over, due=lambda: clock.after(RECHECK_SECONDS)).block()

    def _on_loop(self, call: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop is closed, and _wait will notice that.
            self._loop.call_soon_threadsafe(call)

    def _begin(self) -> None:
        self._task = self._loop.create_task(self._hold(), name="informer for_each")
        self._task.add_done_callback(self._end)

    def _cancel_entering(self) -> None:
        if self._task is not None and not self._entered:
            self._task.cancel()

    async def _hold(self) -> None:
        try:
            async with self._context:
                self._entered = True
                self._changes.notify()
                await self._leave.wait()
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # Catch SystemExit too, because it would end the whole event loop.
            self._error = error

    def _end(self, task: object) -> None:
        self._over = True
        self._changes.notify()
        if self._entered:
            self._until.cancel()
