"""Running a reconcile within its time limit, on the worker's thread or as a task on the event loop."""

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

from informer._controller.reconciler import Reconciler
from informer._controller.results import Result
from informer._controller.work import Work
from informer._model.errors import NotLeader
from informer._runtime import clock, fork
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import log, reconcile_in_log
from informer._runtime.term import current_fence
from informer._runtime.threads import Executor, endings
from informer._runtime.timers import Timers, Watchdog

Finish: TypeAlias = Callable[[Work, Result], None]

# The context variables that put the controller and the key into the user's own structlog lines. Setting them
# directly is several times faster than calling `bind_contextvars` for each reconcile.
_STRUCTLOG_CONTROLLER = contextvars.Context().run(bind_contextvars, controller=None)["controller"].var
_STRUCTLOG_KEY = contextvars.Context().run(bind_contextvars, key=None)["key"].var


class Interrupted(Exception):
    """The reconcile's task was cancelled, as happens to every task when `asyncio.run` ends."""


class LoopEnded(Cancelled):
    """The event loop has ended or halted, so the reconcile will never finish."""


async def _call_directly(call: Callable[[], Any]) -> Any:
    return call()


def run_on_this_thread(reconciler: Reconciler, work: Work, watchdog: Watchdog, finish: Finish) -> None:
    token = current_fence.set(work)
    logging_token = reconcile_in_log.set((reconciler.name, work.key))
    controller_token = _STRUCTLOG_CONTROLLER.set(reconciler.name)
    key_token = _STRUCTLOG_KEY.set(work.key)
    leave_span = work.span and work.span.make_current()
    watchdog.start(work.key)
    try:
        reconciler.process(work, _call_directly).send(None)
        raise AssertionError("a reconcile without async methods has suspended")
    except StopIteration as end:
        result: Result = end.value
    except BaseException as error:
        # Python wraps a StopIteration that passes through a coroutine in a RuntimeError, so unwrap it.
        result = error.__cause__ if isinstance(error.__cause__, StopIteration) else error
    watchdog.stop()
    current_fence.reset(token)
    reconcile_in_log.reset(logging_token)
    if leave_span:
        leave_span()
    finish(work, result)
    _STRUCTLOG_CONTROLLER.reset(controller_token)
    _STRUCTLOG_KEY.reset(key_token)


@dataclass
class _AsyncReconcile:
    watchdog: Watchdog
    coroutine: Coroutine[Any, Any, None] | None = None
    task: concurrent.futures.Future[None] | None = None
    # The latest call of a method that is not async, which runs on a thread.
    on_thread: concurrent.futures.Future[Any] | None = None
    begun: bool = False


class LoopRunner:
    """Runs reconciles as tasks. If only one of `reconcile` and `finalize` is async, the other gets a thread.

    _lock guards _reconciles, _unfinished and _watchdogs.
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
        self._reconciles: dict[Work, _AsyncReconcile] = {}
        self._unfinished = 0
        # The idle Watchdogs. They are reused to avoid setting new timers.
        self._watchdogs: list[Watchdog] = []

    def begin(self, work: Work) -> None:
        with self._lock:
            self._unfinished += 1
            reconcile = self._reconciles[work] = _AsyncReconcile(
                self._watchdogs.pop() if self._watchdogs else self._new_watchdog()
            )
        reconcile.coroutine = self._run(work, reconcile)
        # Start the watchdog now, because a blocked event loop would never begin the task.
        reconcile.watchdog.start(work.key)
        try:
            reconcile.task = asyncio.run_coroutine_threadsafe(reconcile.coroutine, self.loop)
        except RuntimeError:
            self.abandon_if_halted(stopping=False)
        else:
            reconcile.task.add_done_callback(
                lambda _: self._complete(work, Interrupted()) if not reconcile.begun else None
            )

    def cancel(self, work: Work) -> None:
        def on_the_loop() -> None:
            reconcile = self._reconciles.get(work)
            if reconcile is not None and reconcile.watchdog.task is not None and work.returned_at == math.inf:
                reconcile.watchdog.task.cancel()

        with suppress(RuntimeError):  # The loop is closed, and the supervisor will abandon its reconciles.
            self.loop.call_soon_threadsafe(on_the_loop)

    def is_running(self) -> bool:
        return self._unfinished > 0 or self._threads.is_running()

    def abandon_if_halted(self, *, stopping: bool) -> None:
        """Give up the running reconciles if their event loop is closed.

        A loop that is neither running nor closed may be run again. So its reconciles are given up only if the
        controller is `stopping`.
        """
        closed = self.loop.is_closed()
        if closed or (stopping and not self.loop.is_running()):
            with self._lock:
                reconciles = list(self._reconciles.items())
            for work, reconcile in reconciles:
                self._complete(work, LoopEnded())
                if not closed and reconcile.task is not None:
                    reconcile.task.cancel()
                elif closed and not reconcile.begun and reconcile.coroutine is not None:
                    reconcile.coroutine.close()

    async def _run(self, work: Work, reconcile: _AsyncReconcile) -> None:
        reconcile.begun = True
        current_fence.set(work)
        reconcile_in_log.set((self._reconciler.name, work.key))
        _STRUCTLOG_CONTROLLER.set(self._reconciler.name)
        _STRUCTLOG_KEY.set(work.key)
        if work.span is not None:
            work.span.make_current()  # This affects only the task's own context, so it need not be undone.
        reconcile.watchdog.task = asyncio.current_task()
        reconcile.watchdog.start(work.key)
        try:
            self._complete(
                work, await self._reconciler.process(work, functools.partial(self._on_thread, reconcile))
            )
        except (asyncio.CancelledError, KeyboardInterrupt) as error:
            interrupted = Interrupted()
            interrupted.__cause__ = error
            self._complete(work, interrupted)
            raise
        except GeneratorExit:  # The loop was closed, and the reconcile has been abandoned already.
            raise
        except BaseException as error:  # This includes SystemExit, which would otherwise end the loop.
            self._complete(work, error)

    async def _on_thread(self, reconcile: _AsyncReconcile, call: Callable[[], Any]) -> Any:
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
        reconcile.on_thread = done
        return await asyncio.wrap_future(done)

    def _complete(self, work: Work, result: Result) -> None:
        with self._lock:
            reconcile = self._reconciles.pop(work, None)
        if reconcile is None:
            return

        def finish(_: object = None) -> None:
            reconcile.watchdog.stop()
            reconcile.watchdog.task = None
            try:
                self._finish(work, result)
            finally:
                with self._lock:
                    self._unfinished -= 1
                    self._watchdogs.append(reconcile.watchdog)
                endings.notify()

        if reconcile.on_thread is None:
            finish()
        else:
            # A thread cannot be cancelled, so finish only when the method on that thread has returned.
            reconcile.on_thread.add_done_callback(finish)


def _wrapped(error: BaseException) -> Exception:
    """Wrap an exception such as StopIteration or SystemExit, which an asyncio future cannot pass on."""
    wrapper = RuntimeError(f"{type(error).__name__} was raised")
    wrapper.__cause__ = error
    return wrapper


STUCK_AFTER = 60.0  # A reconcile counts as stuck this many seconds after its reconcile_timeout.


class TimeLimit:
    """Enforces `reconcile_timeout`. Any reconcile that ends after its deadline counts as failed.

    An async reconcile is also cancelled at its deadline. _alarms has one timer for each running reconcile. It
    needs no lock, because an entry is added before its reconcile begins and removed after that has ended.
    """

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

        def on_time_up() -> None:
            if work.finished or work.returned_at < deadline:
                return
            self._cancel(work)
            if clock.now() < deadline + STUCK_AFTER:
                self._timers.set(on_time_up, deadline + STUCK_AFTER)
            else:
                log.error(
                    "a reconcile is stuck a minute past reconcile_timeout; only a restart can end it",
                    controller=self._controller,
                    key=work.key,
                )

        self._alarms[work] = on_time_up
        self._timers.set(on_time_up, deadline)

    def end(self, work: Work, result: Result) -> Result:
        """Return `result`, or a TimeoutError in its place if it has come after the deadline."""
        self._timers.clear(self._alarms.pop(work))
        if min(clock.now(), work.returned_at) < work.deadline:
            # Lift the deadline, so that a task which the reconcile has left running may go on making
            # requests.
            work.deadline = math.inf
            return result
        if isinstance(result, Cancelled | NotLeader):
            return result
        error = TimeoutError(f"it took longer than reconcile_timeout, {self._seconds:g} s")
        if isinstance(result, BaseException):  # Its traceback shows where the time went.
            error.__cause__ = result.__cause__ if isinstance(result, Interrupted) else result
        return error

    def stuck(self) -> list[str]:
        now = clock.now()
        return [
            work.key
            for work in list(self._alarms)
            if min(now, work.returned_at) >= work.deadline + STUCK_AFTER
        ]
