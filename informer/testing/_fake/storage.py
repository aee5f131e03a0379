"""Objects, their recent history and the kinds that are served. It applies no rules of the API."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from informer.testing._fake.documents import Document, with_metadata
from informer.testing._fake.kinds import BUILT_IN, Kind

HISTORY = 10_000  # changes kept for each resource; older resource versions are expired


class StoredChange(NamedTuple):
    """One write. `old` is None for a creation and `new` for a removal."""

    version: int
    key: str
    old: Document | None
    new: Document | None


class OpenWatch(Protocol):
    def offer(self, change: StoredChange) -> None: ...
    def end(self, *, cut: bool = False) -> None: ...


def key_for(namespace: str | None, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


def key_of(obj: Document) -> str:
    return key_for(obj["metadata"].get("namespace"), obj["metadata"]["name"])


class Table:
    """The objects of one resource, whichever version they are read at."""

    def __init__(self, kind: Kind, version: int) -> None:
        self.kind = kind  # the one that controllers write through
        self.objects: dict[str, Document] = {}
        self.by_namespace: dict[str, dict[str, None]] = {}  # ordered sets of keys
        self.history: deque[StoredChange] = deque()
        self.floor = version  # every change after this one is in the history
        self.watchers: set[OpenWatch] = set()
        self._sorted: list[str] | None = None

    def record(self, change: StoredChange, namespace: str) -> None:
        if change.new is None:
            del self.objects[change.key]
            del self.by_namespace[namespace][change.key]
            if not self.by_namespace[namespace]:
                del self.by_namespace[namespace]
        else:
            self.objects[change.key] = change.new
            self.by_namespace.setdefault(namespace, {})[change.key] = None
        if change.old is None or change.new is None:
            self._sorted = None
        self.history.append(change)
        if len(self.history) > HISTORY:
            self.floor = self.history.popleft().version
        for watcher in self.watchers:
            watcher.offer(change)

    def changes_after(self, version: int) -> list[StoredChange]:
        changes = []
        for change in reversed(self.history):
            if change.version <= version:
                break
            changes.append(change)
        return changes[::-1]

    def as_of(self, version: int) -> tuple[list[str], dict[str, Document]]:
        """The sorted keys and the objects at a version that is not below the floor."""
        later = self.changes_after(version)
        if not later:
            if self._sorted is None:
                self._sorted = sorted(self.objects)
            return self._sorted, self.objects
        objects = dict(self.objects)
        for change in reversed(later):
            if change.old is None:
                del objects[change.key]
            else:
                objects[change.key] = change.old
        return sorted(objects), objects

    def forget_history(self, version: int) -> None:
        self.history.clear()
        self.floor = version

    def end_watches(self, *, cut: bool = False) -> None:
        for watcher in self.watchers:
            watcher.end(cut=cut)
        self.watchers.clear()


class Store:
    """All tables, on one counter of resource versions."""

    def __init__(self) -> None:
        # Guards the store, its tables, and the state of everything that observes or writes to it.
        self.lock = threading.Lock()
        self.version = 1
        self.tables: dict[str, Table] = {}
        self.served: dict[tuple[str, str], Kind] = {}  # by API version and plural
        self.observers: list[Callable[[Table, StoredChange], None]] = []
        self._by_kind: dict[tuple[str, str], Kind] = {}
        for kind in BUILT_IN:
            self.tables.setdefault(kind.table, Table(kind, self.version))
        self.serve("", BUILT_IN)

    def serve(self, name: str, kinds: Iterable[Kind]) -> None:
        """Serve these kinds in place of the versions that the resource `name` had."""
        kept = [kind for kind in self.served.values() if kind.name != name]
        self.served = {(kind.api_version, kind.plural): kind for kind in (*kept, *kinds)}
        self._by_kind = {(kind.api_version, kind.kind): kind for kind in self.served.values()}

    def resolve(self, api_version: str, kind: str) -> Kind | None:
        return self._by_kind.get((api_version, kind))

    def find(self, kind: Kind, namespace: str | None, name: str) -> Document | None:
        return self.tables[kind.table].objects.get(key_for(namespace if kind.namespaced else None, name))

    def put(self, kind: Kind, obj: Document) -> Document:
        """Store an object under the next resource version, and return it so."""
        stored = with_metadata(obj, resourceVersion=str(self.version + 1))
        self._commit(kind, obj, stored)
        return stored

    def remove(self, kind: Kind, obj: Document) -> None:
        self._commit(kind, obj, None)

    def expire_history(self) -> None:
        # The step makes even the newest version that anyone has seen too old.
        self.version += 1
        for table in self.tables.values():
            table.forget_history(self.version)

    def _commit(self, kind: Kind, obj: Document, new: Document | None) -> None:
        self.version += 1
        table, key = self.tables[kind.table], key_of(obj)
        change = StoredChange(self.version, key, table.objects.get(key), new)
        table.record(change, obj["metadata"].get("namespace", ""))
        for observe in self.observers:
            observe(table, change)
