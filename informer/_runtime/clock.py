"""The one clock by which the library measures durations and waits. Tests put another in its place.

Write `clock.now()`, never `from clock import now`, so that a test's clock is seen. Only the timeouts of
requests and child processes go by real time.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol


class Clock(Protocol):
    def now(self) -> float: ...

    def alarm(self, moment: float, wake: Callable[[], object]) -> AbstractContextManager[float]:
        """Yield how many real seconds to sleep until `moment`. Call `wake` if the clock jumps meanwhile."""
        ...


def _real_alarm(moment: float, wake: Callable[[], object]) -> AbstractContextManager[float]:
    return nullcontext(min(max(moment - time.monotonic(), 0), threading.TIMEOUT_MAX))


now: Callable[[], float] = time.monotonic
alarm: Callable[[float, Callable[[], object]], AbstractContextManager[float]] = _real_alarm


def after(seconds: float | None) -> float:
    """The moment on the clock that is so many seconds from now. For None it is infinity."""
    return float("inf") if seconds is None else now() + seconds


@contextmanager
def replaced_by(clock: Clock) -> Iterator[None]:
    global now, alarm
    before = now, alarm
    now, alarm = clock.now, clock.alarm
    try:
        yield
    finally:
        now, alarm = before
