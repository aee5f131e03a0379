"""The two ways to run a turn: on the worker's own thread, or as a task on the controller's event loop.

TimeLimit: a controller's `reconcile_timeout`.

A turn's requests go by `Work.deadline`. This cancels its task, and judges its result. There is no lock: each
entry of _alarms is made before its turn begins, and removed when that has ended.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import functools
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from structlog.contextvars import bind_contextvars

from informer._controller.reconciler import Reconciler, Requeue
from informer._controller.work import Work
from informer._model.errors import NotLeader
from informer._runtime import clock, fork
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import current_reconcile, log
from informer._runtime.term import current_fence
from informer._runtime.threads import Executor, endings
from informer._runtime.timers import Timers, Watchdog

TurnResult: TypeAlias = Requeue | BaseException | None
Finish: TypeAlias = Callable[[Work, TurnResult], None]


class Interrupted(Exception):
    """The turn's task was cancelled, as happens to every task when `asyncio.run` ends."""


class LoopEnded(Cancelled):
    pass


async def _at_once(call: Callable[[], Any]) -> Any:
    return call()


def run_here(reconciler: Reconciler, work: Work, watchdog: Watchdog, finish: Finish) -> None:
    token = current_fence.set(work)
    logging_token = current_reconcile.set((reconciler.name, work.key))
    bind_contextvars(controller=reconciler.name, key=work.key)  # until this worker's next turn
    watchdog.start(work.key)
    try:
        reconciler.turn(work, _at_once).send(None)
        raise AssertionError("a turn without async methods has suspended")
    except StopIteration as end:
        result: TurnResult = end.value
    except BaseException as error:
        # Python wraps a StopIteration that passes through a coroutine.
        result = error.__cause__ if isinstance(error.__cause__, StopIteration) else error
    watchdog.stop()
    current_fence.reset(token)
    current_reconcile.reset(logging_token)
    finish(work, result)


@dataclass
class _Flight:
    watchdog: Watchdog
    coroutine: Coroutine[Any, Any, None] | None = None
    task: concurrent.futures.Future[None] | None = None
    on_thread: concurrent.futures.Future[Any] | None = None  # its latest step that blocks
    begun: bool = False


class LoopRunner:
    """A turn takes a thread only for a plain `reconcile` or `finalize` beside an async one.

    _lock guards _flights, _unfinished and _watchdogs.
    """

    def __init__(
        self,
        reconciler: Reconciler,
        loop: asyncio.AbstractEventLoop,
        threads: Executor,
        finish: Finish,
        new_watchdog: Callable[[], Watchdog],
    ) -> None:
        self.loop = loop
        self._threads = threads
        self._reconciler = reconciler
        self._finish = finish
        self._new_watchdog = new_watchdog
        self._lock = fork.lock()
        self._flights: dict[Work, _Flight] = {}
        self._unfinished = 0
        self._watchdogs: list[Watchdog] = []  # not in use; each has a timer, so they are used again

    def begin(self, work: Work) -> None:
        with self._lock:
            self._unfinished += 1
            flight = self._flights[work] = _Flight(
                self._watchdogs.pop() if self._watchdogs else self._new_watchdog()
            )
        flight.coroutine = self._fly(work, flight)
        flight.watchdog.start(work.key)  # a loop that is blocked or stands still never begins it
        try:
            flight.task = asyncio.run_coroutine_threadsafe(flight.coroutine, self.loop)
        except RuntimeError:
            self.abandon_if_halted(stopping=False)
        else:
            flight.task.add_done_callback(
                lambda _: self._land(work, Interrupted()) if not flight.begun else None
            )

    def cancel(self, work: Work) -> None:
        def on_the_loop() -> None:
            flight = self._flights.get(work)
            if flight is not None and flight.watchdog.task is not None:
                flight.watchdog.task.cancel()

        with suppress(RuntimeError):  # the loop is closed, and its turns are about to be abandoned
            self.loop.call_soon_threadsafe(on_the_loop)

    def is_running(self) -> bool:
        return self._unfinished > 0 or self._threads.is_running()

    def abandon_if_halted(self, *, stopping: bool) -> None:
        """A loop that only stands still may be run again, but a stop cannot wait for that."""
        closed = self.loop.is_closed()
        if closed or (stopping and not self.loop.is_running()):
            with self._lock:
                flights = list(self._flights.items())
            for work, flight in flights:
                self._land(work, LoopEnded())
                if not closed and flight.task is not None:
                    flight.task.cancel()
                elif closed and not flight.begun and flight.coroutine is not None:
                    flight.coroutine.close()

    async def _fly(self, work: Work, flight: _Flight) -> None:
        flight.begun = True
        current_fence.set(work)
        current_reconcile.set((self._reconciler.name, work.key))
        bind_contextvars(controller=self._reconciler.name, key=work.key)
        flight.watchdog.task = asyncio.current_task()
        flight.watchdog.start(work.key)
        try:
            self._land(work, await self._reconciler.turn(work, functools.partial(self._on_thread, flight)))
        except (asyncio.CancelledError, KeyboardInterrupt) as error:
            interrupted = Interrupted()
            interrupted.__cause__ = error
            self._land(work, interrupted)
            raise
        except GeneratorExit:  # the loop was closed under it, and it has been abandoned
            raise
        except BaseException as error:  # SystemExit too, which would tear down the loop
            self._land(work, error)

    async def _on_thread(self, flight: _Flight, call: Callable[[], Any]) -> Any:
        done: concurrent.futures.Future[Any] = concurrent.futures.Future()
        context = contextvars.copy_context()

        def run() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(context.run(call))
                except BaseException as error:
                    done.set_exception(
                        error
                        if isinstance(error, Exception) and not isinstance(error, StopIteration)
                        else _wrapped(error)
                    )

        self._threads.run_in_background(run)
        flight.on_thread = done
        return await asyncio.wrap_future(done)

    def _land(self, work: Work, result: TurnResult) -> None:
        with self._lock:
            flight = self._flights.pop(work, None)
        if flight is None:
            return

        def finish(_: object = None) -> None:
            flight.watchdog.stop()
            flight.watchdog.task = None
            try:
                self._finish(work, result)
            finally:
                with self._lock:
                    self._unfinished -= 1
                    self._watchdogs.append(flight.watchdog)
                endings.notify()

        if flight.on_thread is None:
            finish()
        else:  # a thread cannot be cancelled, and the key is not free until it is done
            flight.on_thread.add_done_callback(finish)


def _wrapped(error: BaseException) -> Exception:
    """For what an asyncio future cannot carry, or would take for something else."""
    wrapper = RuntimeError(f"{type(error).__name__} was raised")
    wrapper.__cause__ = error
    return wrapper


STUCK_AFTER = 60.0  # seconds past the deadline


class TimeLimit:
    def __init__(
        self, controller: str, seconds: float, timers: Timers, cancel: Callable[[Work], None]
    ) -> None:
        self._controller = controller
        self._seconds = seconds
        self._timers = timers
        self._cancel = cancel
        self._alarms: dict[Work, Callable[[], None]] = {}

    def begin(self, work: Work) -> None:
        deadline = work.deadline = work.began + self._seconds

        def ring() -> None:
            if work.finished:
                return
            self._cancel(work)
            if clock.now() < deadline + STUCK_AFTER:
                self._timers.set(ring, deadline + STUCK_AFTER)
            else:
                log.error(
                    "a reconcile is stuck a minute past reconcile_timeout; only a restart can end it",
                    controller=self._controller,
                    key=work.key,
                )

        self._alarms[work] = ring
        self._timers.set(ring, deadline)

    def end(self, work: Work, result: TurnResult) -> TurnResult:
        """The result that counts: whatever comes too late is a failure."""
        self._timers.clear(self._alarms.pop(work))
        if clock.now() < work.deadline:
            work.deadline = math.inf  # for a task that it has left running
            return result
        if isinstance(result, Cancelled | NotLeader):
            return result
        error = TimeoutError(f"it took longer than reconcile_timeout, {self._seconds:g} s")
        if isinstance(result, BaseException):  # its traceback shows where the time went
            error.__cause__ = result.__cause__ if isinstance(result, Interrupted) else result
        return error

    def stuck(self) -> list[str]:
        now = clock.now()
        return [work.key for work in list(self._alarms) if now >= work.deadline + STUCK_AFTER]
