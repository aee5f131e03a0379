"""Timers, and the Watchdog that uses them to warn of users' code that does not return.

One thread runs the timers of the whole process. It lives for as long as any Timers object is open.

_lock guards _shared and the fields of each _Scheduler. No callback runs under it.
"""

from __future__ import annotations

import asyncio
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeAlias

from informer._model.delta import Delta
from informer._runtime import clock, fork
from informer._runtime.log import about_cluster, current_cluster, log
from informer._runtime.threads import LibraryThread
from informer._runtime.waiting import Wakeup

Callback: TypeAlias = Callable[[], object]

_lock = fork.lock()


class _Scheduler:
    def __init__(self) -> None:
        self.due: dict[Timers, dict[Callback, float]] = {}
        self.wake_at = math.inf
        self.wakeup = Wakeup()
        self.thread = LibraryThread("timers", self._run)
        fork.register(self)

    def after_fork(self) -> None:
        self.due = {}

    def _run(self) -> None:
        while self._call_what_is_due():
            self.wakeup.wait_until(self.wake_at)

    def _call_what_is_due(self) -> bool:
        """Returns False once every Timers object is closed, so that the thread can end."""
        with _lock:
            if not self.due:
                return False
            now, ready, self.wake_at = clock.now(), [], math.inf
            for timers, moments in self.due.items():
                for callback, moment in list(moments.items()):
                    if moment <= now:
                        del moments[callback]
                        ready.append((callback, timers.cluster))
                    else:
                        self.wake_at = min(self.wake_at, moment)
        for callback, cluster in ready:
            with about_cluster(cluster):
                try:
                    callback()
                except BaseException:
                    log.exception("unexpected error in a timer of the library")
        return True


_shared: _Scheduler | None = None


class Timers:
    """The timers of one owner. Their callbacks are the library's own, and must not block.

    The constructor raises RuntimeError if the thread for timers cannot be started.
    """

    def __init__(self) -> None:
        global _shared
        self.cluster = current_cluster.get()  # for what the callbacks log
        self._was_last = False
        with _lock:
            if _shared is None or not _shared.due:
                _shared = _Scheduler()
            self._scheduler = _shared
            _shared.due[self] = {}

    def set(self, callback: Callback, moment: float) -> None:
        """Call `callback` once, at that moment. Setting the same callback again moves its moment."""
        scheduler = self._scheduler
        with _lock:
            if self in scheduler.due:
                scheduler.due[self][callback] = moment
                if moment < scheduler.wake_at:
                    scheduler.wakeup.wake()

    def clear(self, callback: Callback) -> None:
        with _lock:
            self._scheduler.due.get(self, {}).pop(callback, None)

    def close(self) -> None:
        with _lock:
            if self._scheduler.due.pop(self, None) is not None and not self._scheduler.due:
                self._was_last = True
                self._scheduler.wakeup.wake()

    def is_running(self) -> bool:
        """Whether this object was the last to be closed, and the shared thread has yet to end."""
        return self._was_last and self._scheduler.thread.is_running()


FIRST_WARNING = 60.0


class Watchdog:
    """Warns of a call that has not returned after a minute, and again whenever its age has doubled.

    A Watchdog watches one call at a time, and the warning shows that call's stack. There is no lock. `start`
    sets _call before it reads _armed, and the timer's callback `_look` clears _armed before it reads _call.
    So either `start` or `_look` always sets the timer for a new call.
    """

    def __init__(self, timers: Timers, what: str, **fields: object) -> None:
        self.task: asyncio.Task[Any] | None = None  # The owner sets this if the calls run in a task.
        # Called when a call becomes overdue, and again when that call returns.
        self.on_overdue_change: Callable[[], None] = lambda: None
        self._timers = timers
        self._what = what
        self._fields = fields
        self._call: tuple[object, float, int] | None = None  # its subject, its start and its thread
        self._overdue: object = None
        self._armed = False

    def start(self, subject: object = None) -> None:
        """Begin to watch a call. `subject` is the key or the Delta that the call is about, if any."""
        self._call = call = subject, clock.now(), threading.get_ident()
        if not self._armed:
            self._armed = True
            self._timers.set(self._look, call[1] + FIRST_WARNING)

    def stop(self) -> None:
        call, self._call = self._call, None
        if call is not None and call is self._overdue:
            self._overdue, self._armed = None, False
            self.on_overdue_change()
            log.info(f"{self._what} has returned at last", **self._about(call))

    def close(self) -> None:
        """Clear the timer, which would otherwise keep this Watchdog in memory until it fires."""
        self._timers.clear(self._look)

    @property
    def overdue(self) -> str | None:
        """A message for the owner's status if the running call has been logged as overdue. Otherwise None."""
        call = self._call
        if call is None or call is not self._overdue:
            return None
        return f"{self._what} has not returned for {clock.now() - call[1]:.0f} s: the log has its stack"

    def _look(self) -> None:
        self._armed = False
        if (call := self._call) is None:
            return
        self._armed = True
        _, began, thread = call
        age = clock.now() - began
        self._timers.set(self._look, began + (FIRST_WARNING if age < FIRST_WARNING else 2 * age))
        if age >= FIRST_WARNING:
            self._overdue = call
            self.on_overdue_change()
            log.warning(f"{self._what} has not returned", **self._about(call), stack=self._stack(thread))
            # The call has just returned. Check again now, so that the next call is warned of after the first
            # interval, and not after the doubled one.
            if self._call is not call:
                self._timers.set(self._look, clock.now())

    def _about(self, call: tuple[object, float, int]) -> dict[str, object]:
        subject = call[0].object.key if isinstance(call[0], Delta) else call[0]
        key = {"key": subject} if isinstance(subject, str) else {}
        return {**self._fields, **key, "seconds": round(clock.now() - call[1])}

    def _stack(self, thread: int) -> str:
        coroutine = None if self.task is None else self.task.get_coro()
        if coroutine is not None and not getattr(coroutine, "cr_running", True):
            return "".join(traceback.StackSummary.extract(_awaiting(coroutine)).format()).rstrip()
        frame = sys._current_frames().get(thread)  # noqa: SLF001 - documented, whatever its name suggests
        return "" if frame is None else "".join(traceback.format_stack(frame)).rstrip()


def _awaiting(coroutine: object) -> Iterator[tuple[FrameType, int]]:
    """The frames of a suspended coroutine, and of all that it awaits. Task.get_stack gives only the first."""
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame, frame.f_lineno
        coroutine = getattr(coroutine, "cr_await", None)
