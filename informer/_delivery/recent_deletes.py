"""The deletes that a standby has seen lately, which nobody may have been leading to handle.

_lock guards _deleted. It may be taken under the indexer's lock, never the other way round.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Container, Hashable, Mapping

from cachetools import TTLCache

from informer._model.delta import DELETED, Cause, Delta
from informer._model.object import Object
from informer._store.indexer import Identity

_MOST = 150_000  # every Pod of the largest cluster


class RecentDeletes:
    def __init__(self, identity: Identity, within: float) -> None:
        self._identity = identity
        self._lock = threading.Lock()
        self._won_at: float | None = None
        self._deleted: TTLCache[Hashable, Object] = TTLCache(_MOST, within, timer=self._now)

    def _now(self) -> float:
        return self._won_at or time.monotonic()

    def hold(self, held: bool) -> None:
        """While held, nothing expires: the window ends at the win, however long the catch-up takes."""
        self._won_at = time.monotonic() if held else None

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        pass

    def wake(self) -> None:
        pass

    def put(self, deltas: list[Delta]) -> None:
        with self._lock:
            self._deleted.expire()
            for delta in deltas:
                if delta.type is DELETED and delta.cause is not Cause.FILTER:
                    self._deleted[self._identity(delta.object), delta.object.uid] = delta.object

    def take(self, in_use: Container[Hashable]) -> list[Delta]:
        with self._lock:
            deleted = list(self._deleted.values())
            self._deleted.clear()
        return [
            Delta(DELETED, obj, None, Cause.REPLAY) for obj in deleted if self._identity(obj) not in in_use
        ]
