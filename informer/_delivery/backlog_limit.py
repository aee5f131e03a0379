"""BacklogLimit: the limit on the deltas that one subscription keeps, although its queues are being merged.

A subscription has one queue for each term, and with Shards many at once. Each queue has a Share of the
BacklogLimit. A Share stops counting when its term ends, because its deltas will never be delivered.

BacklogLimit.lock guards the fields of the BacklogLimit and of all its Shares. It may be taken under the
indexer's lock and a queue's. Only a Term's lock is taken under it.
"""

from __future__ import annotations

import weakref

from informer._model.delta import Delta
from informer._runtime import fork
from informer._runtime.term import Term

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
