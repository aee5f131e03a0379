"""The queue between the cache and one handler, for one shard in one Term (period of leadership).

1. The cache calls put() for each change. put() never waits for the handler.
2. Deltas gather in _incoming. Once more than max_backlog are waiting, they gather in _merged instead, where
   an update is merged into the object's earlier add or update. Adds and deletes stay.
3. The handler's side takes from `outgoing`, and calls refill() when that is empty. Deltas for one key leave
   in the order in which they came.

Two things would still grow with the number of events: objects that came and went, and the merged states that
`where` has yet to test. Each of them has a BacklogLimit.

A shard that this replica does not own has no queue. A RecentDeletes remembers that shard's deletes for the
next Term.

Each of the three classes has one lock, which guards its fields. Only the consumer takes from `outgoing`, and
it needs no lock for that. These locks may be taken under the indexer's lock, and a BacklogLimit's under a
queue's, never the other way round. No user code runs under any of them.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Container, Hashable
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from typing import TypeAlias

from cachetools import TTLCache

from informer._cache.indexer import Identity
from informer._model.delta import ADDED, DELETED, Cause, Delta
from informer._model.object import Object
from informer._runtime import clock, fork
from informer._runtime.log import log
from informer._runtime.term import Term
from informer._runtime.timers import Timers

_MOST_DELTAS = 100_000
_MOST_BYTES = 128 * 1024 * 1024


class BacklogLimit:
    """Limits the number and total size of the extra deltas kept for one handler that has fallen behind.

    The extra deltas are those that the handler's queues keep although they are merging updates.

    Each queue counts its deltas in a Share. A Share stops counting when its Term (period of leadership) ends,
    because its deltas will never be delivered.
    """

    def __init__(self) -> None:
        self.lock = fork.lock()
        self._shares: weakref.WeakSet[Share] = weakref.WeakSet()

    def share(self, term: Term) -> Share:
        share = Share(self, term)
        with self.lock:
            self._shares.add(share)
        return share

    def has_room(self, size: int) -> bool:
        """Whether one more delta of `size` bytes fits within the limit. Call this with `lock` held."""
        count = 1
        for share in self._shares:
            if share.sizes and share.term.active:
                count += len(share.sizes)
                size += share.bytes
        return count <= _MOST_DELTAS and size <= _MOST_BYTES


class Share:
    """The deltas that one queue counts against a BacklogLimit."""

    def __init__(self, limit: BacklogLimit, term: Term) -> None:
        self._limit = limit
        self.term = term
        self.sizes: dict[int, int] = {}  # by the id() of each delta, which is unique while it is queued
        self.bytes = 0

    def hold(self, delta: Delta, size: int) -> bool:
        """Count `delta` against the BacklogLimit and return True, or return False if it does not fit."""
        with self._limit.lock:
            if not self._limit.has_room(size):
                return False
            self.sizes[id(delta)] = size
            self.bytes += size
            return True

    def replace(self, held: Delta, successor: Delta) -> None:
        with self._limit.lock:
            self.sizes[id(successor)] = self.sizes.pop(id(held))

    def release(self, delta: Delta) -> None:
        """Stop counting `delta`. This does nothing if `hold` never counted it."""
        if self.sizes:
            with self._limit.lock:
                self.bytes -= self.sizes.pop(id(delta), 0)


_MOST_RECENT_DELETES = 150_000  # This is as many Pods as the largest supported cluster has.


class RecentDeletes:
    """Remembers the deletes of the last `within` seconds, for a replica that is not leading.

    Perhaps no replica was leading to handle those deletes, so they are delivered if this one takes over.
    """

    def __init__(
        self, identity: Identity, within: float, timers: Timers, *, with_leaves: bool = False
    ) -> None:
        """With `with_leaves`, also remember objects that left the cache without being deleted.

        An object leaves in that way when its namespace or its kind is no longer selected.
        """
        self._identity = identity
        self._within = within
        self._timers = timers
        self._with_leaves = with_leaves
        self._lock = threading.Lock()
        self._has_timer = self._is_full = False
        self._frozen_at: float | None = None
        self._deleted: TTLCache[Hashable, Delta] = TTLCache(_MOST_RECENT_DELETES, within, timer=self._now)

    def _now(self) -> float:
        return self._frozen_at or clock.now()

    def freeze(self, is_frozen: bool) -> None:
        """Stop or restart the clock by which the remembered deletes expire.

        A new leader stops the clock while its cache catches up with the server, so that no delete expires
        before it can be delivered.
        """
        self._frozen_at = self._now() if is_frozen else None
        self.put([])

    def put(self, deltas: list[Delta]) -> None:
        """Remember the deletes among `deltas`, and drop those that have expired."""
        with self._lock:
            self._deleted.expire()
            was_full = self._is_full
            for delta in deltas:
                if delta.type is DELETED and (self._with_leaves or delta.cause is not Cause.FILTER):
                    self._is_full = len(self._deleted) >= _MOST_RECENT_DELETES
                    cause = Cause.FILTER if delta.cause is Cause.FILTER else Cause.REPLAY
                    key = self._identity(delta.object), delta.object.uid
                    self._deleted[key] = Delta(DELETED, delta.object, None, cause)
            if self._is_full and not was_full:  # The indexer's lock may be held, so another thread logs.
                self._timers.set(_warn_of_forgotten_deletes, clock.now())
            if self._deleted and not self._has_timer and self._frozen_at is None:
                self._has_timer = True
                self._timers.set(self._expire, clock.after(self._within))

    def _expire(self) -> None:
        """Drop the expired deletes. A timer calls this, so that a deleted Secret cannot stay in memory."""
        with self._lock:
            self._has_timer = False
        self.put([])

    def peek(self) -> list[Delta]:
        with self._lock:
            return list(self._deleted.values())

    def take(self, cached: Container[Hashable]) -> list[Delta]:
        """Forget all the remembered deletes, and return them, except those whose keys are in `cached`."""
        with self._lock:
            deleted = list(self._deleted.values())
            self._deleted.clear()
        return [delta for delta in deleted if self._identity(delta.object) not in cached]


def _warn_of_forgotten_deletes() -> None:
    log.warning(
        "a standby has seen more deletes than it can remember; forgetting the oldest",
        most=_MOST_RECENT_DELETES,
    )


class Marker(Enum):
    """Something other than a delta that a handler is told. The value is the name of the handler's method."""

    REPLAY_BEGINS = "on_replay"
    REPLAY_ENDS = "on_synced"
    SHARD_GAINED = "on_shard_gained"
    SHARD_LOST = "on_shard_lost"


@dataclass(slots=True)
class MergedSteps:
    """An add or update and the updates after it, which count as one delta.

    For a subscription with a `where` filter, any update may turn out to be an add or a delete. Only the
    handler's own thread or task may call `where` to find out, so every step is kept until then.
    """

    deltas: list[Delta]


# What a queue holds. A snapshot of the cache, for a new handler or a resync, is queued as bare Objects, which
# take a tenth of the memory of Deltas.
Item: TypeAlias = Delta | MergedSteps | Object | Marker


def merge(earlier: Delta, update: Delta) -> Delta:
    return Delta(earlier.type, update.object, earlier.old, update.cause)


class DeltaQueue:
    def __init__(
        self,
        identity: Identity,
        max_backlog: int | None,
        count_merged: Callable[[int], None],
        short_lived: Share,
        steps: Share | None,
    ) -> None:
        """`short_lived` and `steps` limit what the queue keeps while it is merging updates.

        `steps` is None for a subscription with no `where` filter.
        """
        self._count_merged = count_merged
        self.outgoing: deque[Item] = deque()
        self.short_lived = short_lived  # counts the delete of each object whose add is waiting too
        self._steps = steps  # counts all but the first delta of each MergedSteps
        self._identity = identity
        self._max_backlog = max_backlog
        self._lock = fork.lock()
        self._incoming: list[Delta] = []
        self._merged: dict[Hashable, list[Delta | MergedSteps]] = {}
        self._merged_count = 0  # of the items in all the lists of _merged
        # How many items at the end of `outgoing` belong to a snapshot of the whole cache.
        self._snapshot_size = 0

    def add_replay(self, missed_deletes: list[Delta], objects: list[Object]) -> None:
        items: list[Item] = [Marker.REPLAY_BEGINS, *missed_deletes, *objects, Marker.REPLAY_ENDS]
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
                self._merged_count += len(self._incoming) - dropped
                self._incoming.clear()
                if dropped:
                    self._count_merged(dropped)

    def _merge(self, delta: Delta) -> int:
        """Merge `delta` into the deltas that are queued for its key. Return how many deltas are dropped."""
        key = self._identity(delta.object)
        pending = self._merged.setdefault(key, [])
        if not pending or delta.type is ADDED:
            pending.append(delta)
            return 0
        if delta.type is not DELETED:
            pending[-1] = self._with_update(pending[-1], delta)
            return 1
        last = pending[-1]
        steps = last.deltas if isinstance(last, MergedSteps) else [last]
        if steps[0].type is not ADDED:
            if self._steps is None:  # The delete carries the last state, so the update is not needed.
                pending[-1] = delta
                return 1
        elif not self.short_lived.hold(delta, max(map(sys.getsizeof, (steps[-1].object, delta.object)))):
            # The object's add is still queued, and the backlog limit has no room for its delete. Drop both,
            # so that the handler never hears of the object.
            self._release(steps)
            pending.pop()
            if not pending:
                del self._merged[key]
            return 2
        pending.append(delta)
        return 0

    def _with_update(self, last: Delta | MergedSteps, update: Delta) -> Delta | MergedSteps:
        if self._steps is not None and self._steps.hold(update, sys.getsizeof(update.object)):
            last = MergedSteps([last]) if isinstance(last, Delta) else last
            last.deltas.append(update)
            return last
        if isinstance(last, Delta):
            return merge(last, update)
        assert self._steps is not None
        replaced = last.deltas.pop()
        last.deltas.append(merge(replaced, update))
        self._steps.replace(replaced, last.deltas[-1])
        return last

    def _release(self, steps: list[Delta]) -> None:
        if self._steps is not None:
            for delta in steps:
                self._steps.release(delta)

    def unfold(self, steps: MergedSteps, deltas: list[Delta]) -> None:
        """Insert `deltas` right behind `steps`, the head of `outgoing`. The consumer then pops `steps`."""
        self._release(steps.deltas)
        with self._lock:
            for delta in reversed(deltas):
                self.outgoing.insert(1, delta)

    def refill(self) -> None:
        """Move all the waiting deltas to `outgoing`. Only the consumer calls this."""
        with self._lock:
            if self._merged:
                self.outgoing.extend(chain.from_iterable(self._merged.values()))
                self._merged, self._merged_count = {}, 0
            self.outgoing.extend(self._incoming)
            self._incoming.clear()
            self._snapshot_size = 0

    def add_resync(self, objects: Collection[Object]) -> None:
        """Queue `objects` for a resync.

        The consumer must have called `refill` at the moment when it read `objects` from the cache, so that
        older deltas are delivered first.
        """
        with self._lock:
            self._snapshot_size = len(objects)
            self.outgoing.extend(objects)

    def is_resyncing(self) -> bool:
        return bool(self.outgoing) and isinstance(self.outgoing[-1], Object)

    def backlog(self, markers_left: int) -> int:
        with self._lock:
            return max(len(self.outgoing) - markers_left, 0) + len(self._incoming) + self._merged_count

    def is_empty(self) -> bool:
        with self._lock:
            return not (self.outgoing or self._incoming or self._merged)

    def undelivered(self) -> list[Delta]:
        """The waiting deltas, apart from those inside a MergedSteps. Every waiting delete is among them."""
        with self._lock:
            items = chain(self.outgoing.copy(), *self._merged.values(), self._incoming)
            return [item for item in items if isinstance(item, Delta)]
