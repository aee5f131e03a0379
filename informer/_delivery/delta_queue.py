"""The queue between the cache and one handler, for one term.

Deltas for one key leave in the order in which they came, and put() never waits for the handler. They gather
in _incoming, or in _merged once the handler is far behind, and move to _outgoing when that is empty.

_lock guards _incoming, _merged and refills of _outgoing, from which only the consumer takes. It may be taken
under the indexer's lock, never the other way round. No user code runs while it is held.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping
from enum import Enum, auto
from itertools import chain
from typing import TypeAlias

from informer._delivery.recent_deletes import RecentDeletes
from informer._model.delta import ADDED, DELETED, Delta
from informer._model.object import Object
from informer._runtime import fork
from informer._store.indexer import Identity


class Marker(Enum):
    REPLAY_BEGINS = auto()
    REPLAY_ENDS = auto()
    SHARD_GAINED = auto()
    SHARD_LOST = auto()


# A bare Object stands for its add in a replay or its update in a resync, and costs a tenth of the memory.
Item: TypeAlias = Delta | Object | Marker


class DeltaQueue:
    def __init__(
        self,
        identity: Identity,
        max_backlog: int | None,
        wake: Callable[[], None],
        count_merged: Callable[[int], None],
        *,
        snapshot: bool,
        missed: RecentDeletes | None,
    ) -> None:
        self.wake = wake
        self._count_merged = count_merged
        self.outgoing: deque[Item] = deque()
        self._identity = identity
        self._max_backlog = max_backlog
        self._snapshot = snapshot
        self._missed = missed
        self._lock = fork.lock()
        self._incoming: list[Delta] = []
        self._merged: dict[Hashable, list[Delta]] = {}
        self._snapshot_size = 0  # how much of the end of outgoing is not changes

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        items: list[Item] = [Marker.REPLAY_BEGINS]
        if self._missed is not None:
            items += self._missed.take(in_use=objects)
        if self._snapshot:
            items += objects.values()
        items.append(Marker.REPLAY_ENDS)
        with self._lock:
            self._snapshot_size = len(items)
            self.outgoing.extend(items)

    def put(self, deltas: list[Delta]) -> None:
        with self._lock:
            self._incoming += deltas
            if self._max_backlog is None:
                return
            taken = len(self.outgoing) - self._snapshot_size
            if self._merged or len(self._incoming) + max(taken, 0) > self._max_backlog:
                dropped = sum(map(self._merge, self._incoming))
                self._incoming.clear()
                if dropped:
                    self._count_merged(dropped)

    def _merge(self, delta: Delta) -> int:
        """Returns how many deltas that drops. A key keeps one, or a delete and the successor's add."""
        key = self._identity(delta.object)
        pending = self._merged.setdefault(key, [])
        if not pending or delta.type is ADDED:
            pending.append(delta)
            return 0
        last = pending.pop()
        if delta.type is not DELETED:
            pending.append(Delta(last.type, delta.object, last.old, delta.cause))
        elif last.type is not ADDED:
            pending.append(delta)
        else:  # it came and went
            if not pending:
                del self._merged[key]
            return 2
        return 1

    def refill(self, resync: Mapping[Hashable, Object] | None = None) -> None:
        """Call when `outgoing` is empty. A resync follows all that is pending, so it is never older."""
        with self._lock:
            if self._merged:
                self.outgoing.extend(chain.from_iterable(self._merged.values()))
                self._merged = {}
            self.outgoing.extend(self._incoming)
            self._incoming.clear()
            self._snapshot_size = 0
        if resync is not None:
            self.add_resync(resync.values())

    def add_resync(self, objects: Collection[Object]) -> None:
        """For the consumer, after a `refill` that was made at the moment when `objects` were read."""
        with self._lock:
            self._snapshot_size = len(objects)
            self.outgoing.extend(objects)

    def backlog(self, markers_left: int) -> int:
        with self._lock:
            merged = sum(map(len, self._merged.values()))
            return max(len(self.outgoing) - markers_left, 0) + len(self._incoming) + merged

    def is_empty(self) -> bool:
        with self._lock:
            return not (self.outgoing or self._incoming or self._merged)

    def undelivered(self) -> list[Delta]:
        with self._lock:
            items = chain(self.outgoing.copy(), *self._merged.values(), self._incoming)
            return [item for item in items if isinstance(item, Delta)]
