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
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from typing import TypeAlias

from informer._delivery.backlog_limit import Share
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
