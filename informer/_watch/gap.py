"""Gap: how a store differs from a consistent list, until watch events have closed the difference.

The list has only metadata. Going on with the watch, rather than taking the list's word, means that handlers
which were already running still see every step.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from informer._model.names import is_at_least, is_before
from informer._model.object import Object
from informer._store.indexer import Change


class Gap:
    def __init__(
        self, listed: dict[Hashable, str], listed_at: str, cached: Mapping[Hashable, Object], cached_at: str
    ) -> None:
        """`listed` has each key's resourceVersion on the server, and is used up."""
        self.listed_at = listed_at
        self.cached_at = cached_at
        # Where the two differ: the server's version, or None if it has no such object.
        self._wanted: dict[Hashable, str | None] = {}
        self.contradicts = False  # the server's past is not the one that the watch has reported
        store_is_ahead = self._has_passed(cached_at)
        for key, obj in cached.items():
            if (version := listed.pop(key, None)) != obj.resource_version:
                self._wanted[key] = version
                # A store that has passed the list may differ only in what it changed afterwards.
                self.contradicts |= store_is_ahead and is_at_least(listed_at, obj.resource_version)
        self._wanted.update(listed)
        if listed_at and not is_before(listed_at, cached_at):
            self.contradicts |= any(each and is_at_least(cached_at, each) for each in self._wanted.values())
        self._open = set() if store_is_ahead else set(self._wanted)

    def _has_passed(self, version: str) -> bool:
        return bool(self.listed_at) and is_at_least(version, self.listed_at)

    def forgive(self, keys: Iterable[Hashable], cached: Mapping[Hashable, Object]) -> None:
        """These changed while the list was read, so the store may be ahead of it rather than behind."""
        for key in keys:
            obj, wanted = cached.get(key), self._wanted.get(key)
            if obj is None or wanted is None or not is_before(obj.resource_version, wanted):
                self._open.discard(key)

    def narrow(self, changes: list[Change], version: str) -> None:
        """Take in the events that have brought the store to `version`."""
        if self._has_passed(version):
            self._open.clear()
        elif not version or version != self.cached_at:  # otherwise they came before the comparison
            for obj, gone in changes:
                if self._wanted.get(obj.key) == (None if gone else obj.resource_version):
                    self._open.discard(obj.key)
                elif version:
                    self._open.add(obj.key)

    @property
    def closed(self) -> bool:
        return not self._open
