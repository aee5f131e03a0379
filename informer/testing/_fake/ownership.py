"""Server-side apply: who set which field, so that a field goes when its last manager leaves it out.

An object is seen as its leaves: scalars, and lists or maps that are replaced whole. Only objects that have
been applied to are tracked. All other writes count as one nameless manager, which is why a conflict can be
noticed but not reported as the real server would.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from informer.testing._fake.documents import Document, same, without
from informer.testing._fake.kinds import Kind
from informer.testing._fake.schema import child_schema
from informer.testing._fake.status import Failure, cannot_imitate
from informer.testing._fake.strategic import merge_key
from informer.testing._fake.writes import FIRST_STATUS


class Item(NamedTuple):
    """A step of a path that picks an item of a merging list."""

    keys: tuple[str, ...]
    identity: str


Path = tuple[str | Item, ...]
Managers = dict[str, frozenset[Path]]

_OTHER_WRITES = ""
_MANAGED_METADATA = ("labels", "annotations", "finalizers", "ownerReferences")
_ATOMIC = ("selector", "nodeSelector", "ownerReferences", "roleRef")  # maps, in built-in kinds
_ABSENT = object()


class _Shape(NamedTuple):
    """A place in an object, with what the kind says about merging there."""

    custom: bool
    schema: Document
    names: tuple[str, ...] = ()

    def child(self, step: str | Item) -> _Shape:
        if isinstance(step, Item):
            return _Shape(self.custom, self.schema.get("items", {}), self.names)
        custom = self.custom and (bool(self.names) or step != "metadata")
        return _Shape(custom, child_schema(self.schema, step) or {}, (*self.names, step))

    def split(self, value: Any) -> dict[str | Item, Any] | None:
        """The parts of a value that merge one by one, or None for a leaf."""
        if isinstance(value, dict):
            if self.custom:
                return None if self.schema.get("x-kubernetes-map-type") == "atomic" else dict(value)
            return None if self.names and self.names[-1] in _ATOMIC else dict(value)
        if not isinstance(value, list) or (keys := self._list_keys()) is None:
            return None
        return {Item(keys, self._identity(keys, item)): item for item in value}

    def _list_keys(self) -> tuple[str, ...] | None:
        if self.custom:
            merges = self.schema.get("x-kubernetes-list-type") in ("map", "set")
            return tuple(self.schema.get("x-kubernetes-list-map-keys", ())) if merges else None
        key = merge_key(self.names)
        if key is None:
            return None
        return (key, "protocol") if self.names[-1] == "ports" else (key,) if key else ()

    def _identity(self, keys: tuple[str, ...], item: Any) -> str:
        if not keys or not isinstance(item, dict):
            return repr(item)
        fields = self.schema.get("items", {}).get("properties", {"protocol": {"default": "TCP"}})
        return repr([item.get(key, fields.get(key, {}).get("default")) for key in keys])


def apply(
    kind: Kind,
    current: Document | None,
    managers: Managers | None,
    wanted: Document,
    manager: str,
    *,
    force: bool,
) -> tuple[Document, Managers]:
    """The object and its managers once `manager` has applied `wanted`."""
    if "managedFields" in wanted["metadata"]:
        raise Failure(400, "metadata.managedFields must be nil")
    have, want = _leaves(kind, current) if current else {}, _leaves(kind, wanted)
    if managers is None:
        # The status that the server gives a new object belongs to nobody.
        first = _leaves(kind, {"metadata": {}, "status": FIRST_STATUS.get(kind.name, {})})
        managers = {_OTHER_WRITES: frozenset(path for path in have if first.get(path, _ABSENT) != have[path])}
    changed = {path for path, value in want.items() if not same(have.get(path, value), value)}
    others = without(managers, manager)
    if not force and (contested := {path for paths in others.values() for path in paths & changed}):
        fields = ", ".join(sorted({".".join(s for s in path if isinstance(s, str)) for path in contested}))
        raise cannot_imitate(
            f"field ownership conflicts, and another writer set {fields}", "Apply with force"
        )

    after = {name: paths - changed for name, paths in others.items()} | {manager: frozenset(want)}
    kept = {path[:end] for paths in after.values() for path in paths for end in range(1, len(path) + 1)}
    released = {path[:end] for path in managers.get(manager, ()) for end in range(1, len(path) + 1)}
    shape = _Shape(kind.custom, kind.schema or {})
    merged = _merge(shape, current or {}, wanted)
    return _remove(shape, merged, (), released - kept - {("metadata",)}), after


def after_update(kind: Kind, managers: Managers, old: Document, new: Document) -> Managers:
    """An ordinary write takes over the fields that it changes."""
    before, after = _leaves(kind, old), _leaves(kind, new)
    changed = {path for path in after if path not in before or not same(before[path], after[path])}
    result = {name: (paths - changed).intersection(after) for name, paths in managers.items()}
    result[_OTHER_WRITES] = result.get(_OTHER_WRITES, frozenset()) | changed
    return result


def _leaves(kind: Kind, obj: Document) -> dict[Path, Any]:
    def walk(shape: _Shape, value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        parts = shape.split(value)
        if parts is None:
            yield path, value
        elif not parts:
            yield path, None  # an empty map or list is there to be owned, but has no value to fight over
        for step, part in (parts or {}).items():
            yield from walk(shape.child(step), part, (*path, step))

    metadata = {key: value for key, value in obj["metadata"].items() if key in _MANAGED_METADATA}
    content = {**without(obj, "apiVersion", "kind"), "metadata": metadata}
    return dict(walk(_Shape(kind.custom, kind.schema or {}), content, ()))


def _merge(shape: _Shape, current: Any, wanted: Any) -> Any:
    have, want = shape.split(current), shape.split(wanted)
    if have is None or want is None or type(current) is not type(wanted):
        return wanted
    merged = have | {step: _merge(shape.child(step), have.get(step, _ABSENT), want[step]) for step in want}
    if isinstance(wanted, dict):
        return merged
    # The applied items take their places in the applied order; other items stay where they are.
    order = iter(want)
    return [merged[next(order) if step in want else step] for step in merged]


def _remove(shape: _Shape, value: Any, path: Path, gone: set[Path]) -> Any:
    parts = shape.split(value) if gone else None
    if parts is None:
        return value
    left = {
        step: _remove(shape.child(step), part, (*path, step), gone)
        for step, part in parts.items()
        if (*path, step) not in gone
    }
    return left if isinstance(value, dict) else list(left.values())
