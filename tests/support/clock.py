"""Clocks to put in place of the library's. The fixtures `clock` and `frozen_clock` do that."""

import contextlib
import threading
import time


class ManualClock:
    """Jumps when told to. In between it runs as real time does, unless it is frozen."""

    def __init__(self, *, frozen=False):
        self._frozen_at = float(round(time.monotonic()) + 1) if frozen else None
        self._skipped = 0.0
        self.alarms = {}  # of those who wait now: what wakes each, and the moment that it waits for

    def now(self):
        return (self._frozen_at or time.monotonic()) + self._skipped

    def advance(self, seconds):
        self._skipped += seconds
        for ring in self.alarms.copy():
            ring()

    @contextlib.contextmanager
    def alarm(self, moment, ring):
        self.alarms[ring] = moment
        try:
            left = min(max(moment - self.now(), 0), threading.TIMEOUT_MAX)
            yield threading.TIMEOUT_MAX if left and self._frozen_at else left
        finally:
            self.alarms.pop(ring, None)
