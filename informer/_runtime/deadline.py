"""How long one request may still wait. It goes by real time, as the timeouts of its socket do."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from informer._runtime.cancellation import Cancellation
from informer._runtime.waiting import Bell, Notifier


class Deadline:
    __slots__ = ("_end", "cancel", "seconds")

    def __init__(self, seconds: float, cancel: Cancellation | None = None) -> None:
        self.seconds = seconds
        self.cancel = cancel
        self._end = time.monotonic() + seconds

    @property
    def cancelled(self) -> bool:
        return self.cancel is not None and self.cancel.cancelled

    def left(self) -> float:
        """The seconds that remain. Raises Cancelled or TimeoutError when there are none."""
        if self.cancel is not None:
            self.cancel.check()
        left = self._end - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"timed out after {self.seconds:g} s")
        # The system's waits overflow on very long times, and every caller waits in a loop.
        return left if left < 86400 else 86400

    def on_cancel(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        return nullcontext() if self.cancel is None else self.cancel.on_cancel(callback)

    def wait_for(self, done: Callable[[], bool], changes: Notifier) -> None:
        """Return once `done()` is true, asking again at each change. Raises as `left` does."""
        bell = Bell()
        with changes.listening(bell.ring), self.on_cancel(bell.ring):
            while not done():
                bell.wait(self.left())
