"""Spacing: keeps the GIL through a run of decryptions, while another thread wants it. For one thread.

Each decryption lets go of the GIL for a few µs, and wakes the other thread. If that has only just gone back
to sleep, it wakes so fast that it finds the GIL free. A gap between the records prevents that. How long it
must be depends on the machine, so it grows while it fails.
"""

from __future__ import annotations

import sys
from time import monotonic

_SHORTEST_GAP = 50e-6
_FEWEST_RECORDS_IN_A_TURN = 5
_DECAY = 0.9


class Spacing:
    def __init__(self) -> None:
        self._gap = _SHORTEST_GAP
        self._last = self._turn_ends = 0.0

    def begin(self) -> None:
        """Before the system call that brings the records."""
        self._gap = max(self._gap * _DECAY, _SHORTEST_GAP)
        self._last, self._turn_ends = monotonic(), 0.0

    def before_next(self) -> None:
        now, turn = monotonic(), sys.getswitchinterval()
        if now - self._last > turn / 2:  # the other thread has had the GIL
            if self._last < self._turn_ends:
                self._gap = min(2 * self._gap, turn / _FEWEST_RECORDS_IN_A_TURN)
            self._turn_ends = now + turn  # no longer, or the other thread would starve
        if now < self._turn_ends:
            until = now + self._gap
            while (now := monotonic()) < until:  # a sleep would let go of the GIL
                pass
        self._last = now
