"""The deletes that a standby has seen lately, which nobody may have been leading to handle.

_lock guards _deleted and _has_timer. It may be taken under the indexer's lock, never the other way round.
"""

from __future__ import annotations

import threading
from collections.abc import Container, Hashable, Mapping

from cachetools import TTLCache

from informer._model.delta import DELETED, Cause, Delta
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.log import log
from informer._runtime.timers import Timers
from informer._store.indexer import Identity

_MOST = 150_000  # every Pod of the largest cluster


class RecentDeletes:
    def __init__(self, identity: Identity, within: float, timers: Timers, *, leaves: bool) -> None:
        """With `leaves`, objects whose namespace or kind has left the cache count too."""
        self._leaves = leaves
        self._overflows = self._warned = False
        self._identity = identity
        self._lock = threading.Lock()
        self._timers, self._within, self._has_timer = timers, within, False
        self._won_at: float | None = None
        self._deleted: TTLCache[Hashable, Delta] = TTLCache(_MOST, within, timer=self._now)

    def _now(self) -> float:
        return self._won_at or clock.now()

    def hold(self, held: bool) -> None:
        """While held, nothing expires: the window ends at the win, however long the catch-up takes."""
        self._won_at = clock.now() if held else None
        self.put([])

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        pass

    def wake(self) -> None:
        if self._overflows and not self._warned:
            log.warning(
                "a standby has seen more deletes than it can remember; forgetting the oldest", most=_MOST
            )
        self._warned = self._overflows

    def put(self, deltas: list[Delta]) -> None:
        with self._lock:
            self._deleted.expire()
            for delta in deltas:
                if delta.type is DELETED and (self._leaves or delta.cause is not Cause.FILTER):
                    self._overflows = len(self._deleted) >= _MOST
                    cause = Cause.FILTER if delta.cause is Cause.FILTER else Cause.REPLAY
                    key = self._identity(delta.object), delta.object.uid
                    self._deleted[key] = Delta(DELETED, delta.object, None, cause)
            if self._deleted and not self._has_timer and self._won_at is None:
                self._has_timer = True
                self._timers.set(self._expire, clock.after(self._within))

    def _expire(self) -> None:
        """A deleted Secret must not stay just because no other delete follows it."""
        with self._lock:
            self._has_timer = False
        self.put([])

    def peek(self) -> list[Delta]:
        with self._lock:
            return list(self._deleted.values())

    def take(self, in_use: Container[Hashable]) -> list[Delta]:
        with self._lock:
            deleted = list(self._deleted.values())
            self._deleted.clear()
        return [delta for delta in deleted if self._identity(delta.object) not in in_use]
