"""The fake's etcd: the stored objects, their recent history, and the kinds that are served.

The store applies none of the API's rules. Its caller holds `Store.lock`. The helpers at the end of the module
read an object, or build a changed copy, because a stored object must never be edited.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from informer.testing._fake.kinds import BUILT_IN, Document, Kind

HISTORY = 10_000  # How many changes each table keeps. A resource version older than those is expired.

T = TypeVar("T")


class StoredChange(NamedTuple):
    """One write. `old` is None for a creation and `new` for a removal."""

    version: int
    key: str
    old: Document | None
    new: Document | None


class OpenWatch(Protocol):
    """The methods of a watch that a Table calls: `offer` hands over a change, and `end` ends the watch."""

    def offer(self, change: StoredChange) -> None: ...
    def end(self, *, cut: bool = False) -> None: ...


def key_for(namespace: str | None, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


def key_of(obj: Document) -> str:
    return key_for(obj["metadata"].get("namespace"), obj["metadata"]["name"])


class Table:
    """The objects of one resource. All versions of the resource share the table."""

    def __init__(self, kind: Kind, version: int) -> None:
        self.kind = kind  # The version of the resource that the fake's controllers write with.
        self.objects: dict[str, Document] = {}
        self.by_namespace: dict[str, dict[str, None]] = {}  # The keys in each namespace, as an ordered set.
        self.history: deque[StoredChange] = deque()
        self.history_start = version  # The history holds every change after this resource version.
        self.watchers: set[OpenWatch] = set()
        self._sorted: list[str] | None = None

    def record(self, change: StoredChange, namespace: str) -> None:
        """Carry out a change, add it to the history, and offer it to each open watch."""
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
            self.history_start = self.history.popleft().version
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
        """Return the sorted keys and the objects as they were at a resource version.

        The version must not be older than `history_start`. The caller must not edit the results.
        """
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
        self.history_start = version

    def end_watches(self, *, cut: bool = False) -> None:
        for watcher in self.watchers:
            watcher.end(cut=cut)
        self.watchers.clear()


class Store:
    """All tables. They share one counter of resource versions."""

    def __init__(self) -> None:
        # Guards the store, its tables, and the state of everything that observes or writes to it.
        self.lock = threading.Lock()
        self.version = 1
        self.tables: dict[str, Table] = {}
        self.served: dict[tuple[str, str], Kind] = {}  # By API version and plural.
        self.observers: list[Callable[[Table, StoredChange], None]] = []
        self._by_kind: dict[tuple[str, str], Kind] = {}
        for kind in BUILT_IN:
            self.tables.setdefault(kind.table, Table(kind, self.version))
        self.serve("", BUILT_IN)

    def serve(self, name: str, kinds: Iterable[Kind]) -> None:
        """Stop serving all versions of the resource `name`, and serve `kinds` instead."""
        kept = [kind for kind in self.served.values() if kind.name != name]
        self.served = {(kind.api_version, kind.plural): kind for kind in (*kept, *kinds)}
        self._by_kind = {(kind.api_version, kind.kind): kind for kind in self.served.values()}

    def resolve(self, api_version: str, kind: str) -> Kind | None:
        return self._by_kind.get((api_version, kind))

    def find(self, kind: Kind, namespace: str | None, name: str) -> Document | None:
        return self.tables[kind.table].objects.get(key_for(namespace if kind.namespaced else None, name))

    def put(self, kind: Kind, obj: Document) -> Document:
        """Store an object under the next resource version, and return it with that version set."""
        stored = with_metadata(obj, resourceVersion=str(self.version + 1))
        self._commit(kind, obj, stored)
        return stored

    def remove(self, kind: Kind, obj: Document) -> None:
        self._commit(kind, obj, None)

    def expire_history(self) -> None:
        # Use up one version, so that even the newest version that a client has seen is too old.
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


# Helpers for objects


def clone(value: T) -> T:
    copy: T = msgspec.json.decode(msgspec.json.encode(value))
    return copy


def same(left: Any, right: Any) -> bool:
    """Compare two values as JSON. Python's == is not enough, because it finds True equal to 1."""
    return bool(left == right) and (
        msgspec.json.encode(left, order="sorted") == msgspec.json.encode(right, order="sorted")
    )


def dig(value: Any, *path: str) -> Any:
    """Return the value at a path. Return None if a key is missing, or a value on the way is not a map."""
    for step in path:
        if not isinstance(value, dict):
            return None
        value = value.get(step)
    return value


def without(document: Document, *keys: str) -> Document:
    return {key: value for key, value in document.items() if key not in keys}


def with_metadata(obj: Document, **changes: Any) -> Document:
    """Return a shallow copy with these metadata fields changed. None or [] removes a field."""
    merged = {**obj["metadata"], **changes}
    return {**obj, "metadata": {key: value for key, value in merged.items() if value not in (None, [])}}


def copy_keys(source: Document, target: Document, *keys: str) -> None:
    """Copy these keys from `source` to `target`. A key that `source` lacks is removed from `target`."""
    for key in keys:
        if key in source:
            target[key] = source[key]
        else:
            target.pop(key, None)


def timestamp(seconds_later: float = 0, *, than: str | None = None) -> str:
    """Add `seconds_later` to the timestamp `than`, or to the present, and return a Kubernetes timestamp."""
    start = datetime.fromisoformat(than) if than else datetime.now(UTC)
    return (start + timedelta(seconds=seconds_later)).strftime("%Y-%m-%dT%H:%M:%SZ")


def finalizers_of(obj: Document) -> list[str]:
    finalizers: list[str] = obj["metadata"].get("finalizers", [])
    return finalizers


def owners_of(obj: Document) -> list[Document]:
    references: list[Document] = obj["metadata"].get("ownerReferences", [])
    return references


def is_deleting(obj: Document) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def with_conditions(obj: Document, *changes: tuple[str, bool, str, str]) -> Document:
    """Return a copy with these conditions set. Each is given as (type, status, reason, message).

    A condition keeps its lastTransitionTime if its status stays the same.
    """
    conditions = {condition.get("type"): condition for condition in dig(obj, "status", "conditions") or []}
    for name, holds, reason, message in changes:
        before = conditions.get(name, {})
        since = before.get("lastTransitionTime") if before.get("status") == str(holds) else None
        conditions[name] = {
            "type": name,
            "status": str(holds),
            "lastTransitionTime": since or timestamp(),
            "reason": reason,
            "message": message,
        }
    return {**obj, "status": {**obj.get("status", {}), "conditions": list(conditions.values())}}
