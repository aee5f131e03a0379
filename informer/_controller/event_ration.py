"""How many Events one object may get for one reason, by client-go's figures. For one thread."""

from __future__ import annotations

from collections.abc import Hashable

from cachetools import LRUCache

from informer._runtime import clock

_BURST = 25
_REFILL_SECONDS = 300.0
# From so many different messages on, with no pause as long as this, they go into one Event.
_COMBINE_FROM = 10
_COMBINE_WITHIN = 600.0


class Allowance:
    def __init__(self) -> None:
        self._tokens = float(_BURST)
        self._counted_at = self._last_at = clock.now()
        self._messages: set[str] = set()
        self._dropped: dict[str, int] = {}  # occurrences that the next request for a message is to count
        self._has_dropped = False

    def is_combining(self, message: str) -> bool:
        if clock.now() - self._last_at > _COMBINE_WITHIN:
            self._messages.clear()
            self._dropped.clear()
        self._last_at = clock.now()
        if len(self._messages) < _COMBINE_FROM - 1:
            self._messages.add(message)
        return message not in self._messages

    def spend(self, message: str, times: int) -> int:
        """How many occurrences to report now, or 0 if the ration is used up."""
        now = clock.now()
        self._tokens = min(self._tokens + (now - self._counted_at) / _REFILL_SECONDS, _BURST)
        self._counted_at, times = now, times + self._dropped.pop(message, 0)
        if self._tokens < 1:
            self._dropped[message] = times
            return 0
        self._has_dropped &= self._tokens < _BURST
        self._tokens -= 1
        return times

    def is_first_drop(self) -> bool:
        """Since the ration was last full."""
        first, self._has_dropped = not self._has_dropped, True
        return first


class EventRation:
    def __init__(self) -> None:
        self._allowances: LRUCache[Hashable, Allowance] = LRUCache(4096)

    def of(self, subject: Hashable) -> Allowance:
        return self._allowances.setdefault(subject, Allowance())
