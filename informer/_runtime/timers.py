"""Calls at a moment on the clock. One thread makes them all, and lives while any Timers is open.

_lock guards _shared and the fields of each _Scheduler. No callback runs under it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from informer._runtime import clock, fork
from informer._runtime.log import log
from informer._runtime.threads import OwnThread
from informer._runtime.waiting import Bell

Callback: TypeAlias = Callable[[], object]

_lock = fork.lock()


class _Scheduler:
    def __init__(self) -> None:
        self.due: dict[Timers, dict[Callback, float]] = {}
        self.wake_at = math.inf
        self.bell = Bell()
        self.thread = OwnThread("timers", self._run)
        fork.tell(self)

    def after_fork(self) -> None:
        self.due = {}

    def _run(self) -> None:
        while self._call_what_is_due():
            self.bell.wait_until(self.wake_at)

    def _call_what_is_due(self) -> bool:
        """False once every Timers is closed."""
        with _lock:
            if not self.due:
                return False
            now, ready, self.wake_at = clock.now(), [], math.inf
            for moments in self.due.values():
                for callback, moment in list(moments.items()):
                    if moment <= now:
                        del moments[callback]
                        ready.append(callback)
                    else:
                        self.wake_at = min(self.wake_at, moment)
        for callback in ready:
            try:
                callback()
            except BaseException:
                log.exception("unexpected error in a timer of the library")
        return True


_shared: _Scheduler | None = None


class Timers:
    """One owner's timers. Callbacks are ours, and return at once. Raises RuntimeError if it has no thread."""

    def __init__(self) -> None:
        global _shared
        self._was_last = False
        with _lock:
            if _shared is None or not _shared.due:
                _shared = _Scheduler()
            self._scheduler = _shared
            _shared.due[self] = {}

    def set(self, callback: Callback, moment: float) -> None:
        """Call it once, at that moment. Setting the same callback again moves its moment."""
        scheduler = self._scheduler
        with _lock:
            if self in scheduler.due:
                scheduler.due[self][callback] = moment
                if moment < scheduler.wake_at:
                    scheduler.bell.ring()

    def clear(self, callback: Callback) -> None:
        with _lock:
            self._scheduler.due.get(self, {}).pop(callback, None)

    def close(self) -> None:
        with _lock:
            if self._scheduler.due.pop(self, None) is not None and not self._scheduler.due:
                self._was_last = True
                self._scheduler.bell.ring()

    def is_running(self) -> bool:
        """For the last owner to close: whether the thread has yet to end."""
        return self._was_last and self._scheduler.thread.is_running()
