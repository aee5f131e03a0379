"""TimeLimit: a controller's `reconcile_timeout`.

A turn's requests go by `Work.deadline`. This cancels its task, and judges its result. There is no lock: each
entry of _alarms is made before its turn begins, and removed when that has ended.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from informer._controller.runners import Interrupted, TurnResult
from informer._controller.work import Work
from informer._model.errors import NotLeader
from informer._runtime import clock
from informer._runtime.cancellation import Cancelled
from informer._runtime.log import log
from informer._runtime.timers import Timers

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
