"""Partition: one reflector's share of an Indexer, so that its work costs only what it holds.

The indexer's write lock guards _keys and changes to `version`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from informer._model.delta import Cause
from informer._model.object import Object
from informer._store.indexer import Change, Indexer


class Partition:
    def __init__(self, indexer: Indexer, *, whole: bool) -> None:
        """With `whole`, nobody else ever writes to the indexer, so all its keys are this partition's."""
        # The store shows every write up to this resourceVersion. None before a list, "" if lists have none.
        self.version: str | None = None
        self.get = indexer.get
        self.is_being_written = indexer.is_being_written
        self._indexer = indexer
        # A list takes a fifth of a set's memory. Keys that have gone are weeded out once it has doubled.
        self._keys: list[Hashable] | None = None if whole else []
        self._weed_at = 0
        self._retired = False

    @contextmanager
    def held_still(self) -> Iterator[Mapping[Hashable, Object]]:
        """Its objects by key. They and `version` do not change within the block, which must be brief."""
        with self._indexer.write_lock:
            yield self._own()

    def keys(self) -> list[Hashable]:
        with self.held_still() as objects:
            return list(objects)

    def find(self, keys: Iterable[Hashable]) -> list[Object]:
        """The objects of those keys that it still holds."""
        with self._indexer.write_lock:
            return [obj for obj in map(self._indexer.objects.get, keys) if obj is not None]

    def _own(self) -> Mapping[Hashable, Object]:
        everything = self._indexer.objects
        if self._keys is None:
            return everything
        own = {key: obj for key in self._keys if (obj := everything.get(key)) is not None}
        self._keys, self._weed_at = list(own), 2 * len(own) + 16
        return own

    def apply(self, changes: list[Change], cause: Cause, version: str | None) -> None:
        with self._indexer.write_lock:
            if self._retired:
                return
            if self._keys is not None:
                if len(self._keys) > self._weed_at:
                    self._own()
                self._keys += [key for obj, _ in changes if (key := obj.key) not in self._indexer.objects]
            sinks = self._indexer.write(changes, cause)
            self.version = version
        for sink in sinks:
            sink.wake()

    def replace(self, objects: Mapping[str, Object], cause: Cause, version: str | None) -> None:
        """Make `objects` all that it holds, in one step."""
        with self.held_still() as held:
            changes = [(old, True) for key, old in held.items() if key not in objects]
        self.apply(changes + [(obj, False) for obj in objects.values()], cause, version)

    def retire(self, cause: Cause) -> None:
        """Take its objects away, and ignore whatever its reflector may still be about to write."""
        with self._indexer.write_lock:
            self.replace({}, cause, None)
            self._retired = True
