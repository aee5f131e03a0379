"""How long one request may still wait."""

from __future__ import annotations

import time

from informer._runtime.cancellation import Cancellation

# Locks and child processes cannot be woken by a cancel, so they are waited for in steps.
_STEP = 0.05


class Deadline:
    __slots__ = ("_end", "cancel", "seconds")

    def __init__(self, seconds: float, cancel: Cancellation | None = None) -> None:
        self.seconds = seconds
        self.cancel = cancel
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        """The seconds that remain. Raises Cancelled or TimeoutError when there are none."""
        if self.cancel is not None:
            self.cancel.check()
        left = self._end - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"timed out after {self.seconds:g} s")
        # The system's waits overflow on very long times, and every caller waits in a loop.
        return left if left < 86400 else 86400

    def step(self) -> float:
        return min(self.left(), _STEP)
