"""KeyOrder: an indexer's keys in order, so that a page of objects does not cost a sort of them all.

It is made at the first request for a page. The indexer's lock guards _keys.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Hashable, Mapping

from informer._model.delta import ADDED, DELETED, Delta
from informer._model.object import Object
from informer._store.indexer import Indexer

# After so many deltas at once, one sort is cheaper than making room for each.
_SORT_AFRESH = 1000


class KeyOrder:
    """A Sink of the indexer."""

    def __init__(self, indexer: Indexer) -> None:
        self._indexer = indexer
        self._keys: list[str] | None = None
        indexer.swap_sink(None, self)

    def page(self, prefix: str, after: str | None, limit: int | None) -> list[Object]:
        """The first objects whose keys begin with `prefix` and come after `after`."""
        found: list[Object] = []

        def read(objects: Mapping[Hashable, Object]) -> None:
            keys = self._keys = sorted(map(str, objects)) if self._keys is None else self._keys
            first = max(bisect_left(keys, prefix), 0 if after is None else bisect_right(keys, after))
            end = bisect_right(keys, prefix, key=lambda key: key[: len(prefix)])
            found.extend(
                map(objects.__getitem__, keys[first : end if limit is None else min(end, first + limit)])
            )

        self._indexer.between_changes(read)
        return found

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        pass

    def put(self, deltas: list[Delta]) -> None:
        if (keys := self._keys) is None or len(deltas) > _SORT_AFRESH:
            self._keys = None
            return
        for delta in deltas:
            if delta.type is ADDED:
                insort(keys, delta.object.key)
            elif delta.type is DELETED:
                del keys[bisect_left(keys, delta.object.key)]

    def wake(self) -> None:
        pass
