"""The queue between the cache and one handler, for one term.

1. The cache calls put() for each change. put() never waits for the handler.
2. Deltas gather in _incoming. Once more than max_backlog wait, they gather in _merged instead, where an
   update is merged into the object's earlier add or update. Adds and deletes stay.
3. The handler's side takes from `outgoing`, and calls refill() when that is empty. Deltas for one key leave
   in the order in which they came.

Two things would still grow with the number of events, so each has a BacklogLimit: objects that came and went,
and the merged states that `where` has yet to see.

_lock guards _incoming, _merged, _merged_count and additions to `outgoing`, from which only the consumer
takes. It may be taken under the indexer's lock, never the other way round. No user code runs under it.

BacklogLimit: the limit on the deltas that one subscription keeps, although its queues are being merged.

A subscription has one queue for each term, and with Shards many at once. Each queue has a Share of the
BacklogLimit. A Share stops counting when its term ends, because its deltas will never be delivered.

BacklogLimit.lock guards the fields of the BacklogLimit and of all its Shares. It may be taken under the
indexer's lock and a queue's. Only a Term's lock is taken under it.

The deletes that a standby has seen lately, which nobody may have been leading to handle.

_lock guards _deleted and _has_timer. It may be taken under the indexer's lock, never the other way round.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Container, Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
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
    def __init__(self) -> None:
        self.lock = fork.lock()
        self._shares: weakref.WeakSet[Share] = weakref.WeakSet()

    def share(self, term: Term | None) -> Share:
        share = Share(self, term)
        with self.lock:
            self._shares.add(share)
        return share

    def has_room(self, size: int) -> bool:
        """Call with the lock held."""
        count = 1
        for share in self._shares:
            if share.sizes and (share.term is None or share.term.active):
                count += len(share.sizes)
                size += share.bytes
        return count <= _MOST_DELTAS and size <= _MOST_BYTES


class Share:
    def __init__(self, limit: BacklogLimit, term: Term | None) -> None:
        self._limit = limit
        self.term = term
        self.sizes: dict[int, int] = {}  # by the id() of each delta, which its queue keeps alive
        self.bytes = 0

    def hold(self, delta: Delta, size: int) -> bool:
        """Count `delta` in, or return False if the subscription has no room for it."""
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
        """Count `delta` out, if it was counted in."""
        if self.sizes:
            with self._limit.lock:
                self.bytes -= self.sizes.pop(id(delta), 0)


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


class Marker(Enum):
    REPLAY_BEGINS = auto()
    REPLAY_ENDS = auto()
    SHARD_GAINED = auto()
    SHARD_LOST = auto()


@dataclass(slots=True)
class MergedSteps:
    """An add or update and the updates after it, which count as one delta.

    To a subscription with `where`, any update may be an add or a delete. Only the handler's side may call
    `where` to find out, so the steps are kept until then.
    """

    deltas: list[Delta]


# A bare Object stands for its add in a replay or its update in a resync, and costs a tenth of the memory.
Item: TypeAlias = Delta | MergedSteps | Object | Marker


def merge(earlier: Delta, update: Delta) -> Delta:
    return Delta(earlier.type, update.object, earlier.old, update.cause)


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
        short_lived: Share,
        steps: Share | None,
    ) -> None:
        """`steps` is None for a subscription with no `where`."""
        self.wake = wake
        self._count_merged = count_merged
        self.outgoing: deque[Item] = deque()
        self.short_lived = short_lived  # holds the delete of each object whose add is waiting too
        self._steps = steps  # holds all but the first delta of each MergedSteps
        self._identity = identity
        self._max_backlog = max_backlog
        self._snapshot = snapshot
        self._missed = missed
        self._lock = fork.lock()
        self._incoming: list[Delta] = []
        self._merged: dict[Hashable, list[Delta | MergedSteps]] = {}
        self._merged_count = 0  # of the items in all the lists of _merged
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
                self._merged_count += len(self._incoming) - dropped
                self._incoming.clear()
                if dropped:
                    self._count_merged(dropped)

    def _merge(self, delta: Delta) -> int:
        """Add `delta` to what waits for its key. Returns how many deltas that drops."""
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
            if self._steps is None:  # the delete carries the last state, so the update is not needed
                pending[-1] = delta
                return 1
        elif not self.short_lived.hold(delta, max(map(sys.getsizeof, (steps[-1].object, delta.object)))):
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
        """For the consumer, who is about to drop `steps` from the head of `outgoing`: deliver these next."""
        self._release(steps.deltas)
        with self._lock:
            for delta in reversed(deltas):
                self.outgoing.insert(1, delta)

    def refill(self, resync: Mapping[Hashable, Object] | None = None) -> None:
        """Call when `outgoing` is empty. A resync follows all that is pending, so it is never older."""
        with self._lock:
            if self._merged:
                self.outgoing.extend(chain.from_iterable(self._merged.values()))
                self._merged, self._merged_count = {}, 0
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
            return max(len(self.outgoing) - markers_left, 0) + len(self._incoming) + self._merged_count

    def is_empty(self) -> bool:
        with self._lock:
            return not (self.outgoing or self._incoming or self._merged)

    def undelivered(self) -> list[Delta]:
        """Every delete that is waiting, among other deltas."""
        with self._lock:
            items = chain(self.outgoing.copy(), *self._merged.values(), self._incoming)
            return [item for item in items if isinstance(item, Delta)]
