"""Notices a watch that works, but badly: it falls behind its events, or breaks again and again.

Only the reflector changes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from informer._client.lister_watcher import Batch
from informer._model.errors import InformerError
from informer._runtime import clock
from informer._runtime.log import log

_BEHIND_FOR = 10.0
_SLOWEST_READ = 2.0
_MANY_BREAKS, _WITHIN = 10, 60.0
_SPELL_ENDS_AFTER = 60.0  # with no sign of the trouble


class Pace:
    def __init__(self, log_fields: Callable[[], dict[str, str]]) -> None:
        self._log_fields = log_fields
        self._applying = False
        self._began_at = self._ended_at = 0.0  # of the latest batch
        self._behind_since = math.inf
        self._breaks: tuple[float, ...] = ()
        self._last_seen = {"behind": -math.inf, "breaks": -math.inf}

    def batch_begins(self, events: Batch) -> None:
        now = clock.now()
        waited, worked = now - self._ended_at, self._ended_at - self._began_at
        # Events that were already there cost less to read than the last ones did to apply.
        # Beside a thread that computes, reading is the slower part, and only their amount tells.
        if waited >= max(worked if len(events) > 1 else worked / 10, _SLOWEST_READ * events.is_backlog):
            self._behind_since = now
        self._applying, self._began_at = True, now

    def batch_ends(self) -> None:
        self._ended_at, self._applying = clock.now(), False
        self.warn_if_behind(self._ended_at)

    def warn_if_behind(self, now: float) -> None:
        if now - self._behind_since >= _BEHIND_FOR and self._begins_a_spell("behind"):
            log.warning(
                "events come faster than the informer takes them, so its cache is behind; "
                "select fewer objects, or let transforms, index functions and other threads compute less",
                **self._log_fields(),
            )

    def lag(self) -> Exception | None:
        now = clock.now()
        if now - self._behind_since < _BEHIND_FOR or not (self._applying or now - self._ended_at < 0.5):
            return None
        return InformerError(
            f"events have been coming faster than it takes them for {now - self._behind_since:.0f} s"
        )

    def broke(self, error: Exception) -> None:
        """For a watch that is resumed at once, and so never counts as a fault."""
        self._breaks = (*self._breaks[1 - _MANY_BREAKS :], clock.now())
        many = len(self._breaks) == _MANY_BREAKS and clock.now() - self._breaks[0] < _WITHIN
        if many and self._begins_a_spell("breaks"):
            log.warning(
                "the informer's watch keeps breaking; resuming each time",
                error=str(error),
                **self._log_fields(),
            )

    def _begins_a_spell(self, trouble: str) -> bool:
        before, self._last_seen[trouble] = self._last_seen[trouble], clock.now()
        return clock.now() - before > _SPELL_ENDS_AFTER
