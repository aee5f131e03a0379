"""Server-side apply: who set which field, so that a field goes when its last manager leaves it out.

It follows the real server's library, structured-merge-diff, oddities included: null stands for an empty map
or list, and a map or list that loses its last member becomes null. Only objects that have been applied to
are tracked. All other writes count as one nameless manager, which is why a conflict can be noticed but not
reported as the real server would.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from informer.testing._fake.documents import Document, same, without
from informer.testing._fake.kinds import Kind
from informer.testing._fake.schema import child_schema, conform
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

    def declares(self, step: str | Item) -> bool:
        """Whether the step is a field that the type names, not a key of a map or an item of a list."""
        if isinstance(step, Item):
            return False
        return not self.child(step).custom or step in self.schema.get("properties", ())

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


class _Field(NamedTuple):
    value: Any
    shape: _Shape
    has_parts: bool  # a map or list whose members, of which it has some, are owned one by one
    declared: bool


Fields = dict[Path, _Field]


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
    have, want = _fields(kind, current or {}), _fields(kind, wanted)
    for path, field in want.items():
        if field.has_parts and len(field.shape.split(field.value) or ()) < len(field.value):
            raise Failure(500, f"{_dotted(path)}: duplicate entries for one key", reason="")
    if managers is None:
        managers = {_OTHER_WRITES: frozenset(_changed(_fields(kind, _first_status(kind)), have))}
    if kind.custom and not any(managers.values()):
        managers = {_OTHER_WRITES: frozenset(have)}  # the real server calls this one "before-first-apply"
    before, mine, others = managers.get(manager), _claims(want), without(managers, manager)

    result = _merge(_root(kind), current or {}, wanted)
    if before:
        result = _prune(kind, result, before, mine.union(*others.values()))
    now = _fields(kind, result)
    changed = _changed(have, now)
    if not force and (contested := {path for paths in others.values() for path in paths & changed}):
        fields = ", ".join(sorted(set(map(_dotted, contested))))
        raise cannot_imitate(
            f"field ownership conflicts, and another writer set {fields}", "Apply with force"
        )
    lost = changed | (have.keys() - now.keys())
    return result, {name: paths - lost for name, paths in others.items()} | {manager: mine}


def after_update(kind: Kind, managers: Managers, old: Document, new: Document) -> Managers:
    """An ordinary write takes over the fields that it changes."""
    before, after = _fields(kind, old), _fields(kind, new)
    changed = _changed(before, after)
    result = {name: paths - changed - (before.keys() - after.keys()) for name, paths in managers.items()}
    result[_OTHER_WRITES] = result.get(_OTHER_WRITES, frozenset()) | changed
    return result


def differ(before: Managers | None, after: Managers, applier: str) -> bool:
    """Whether an apply changed who owns what. `before` is None if it was the object's first."""
    if before is None:
        return bool(after[applier])
    return any(paths != before.get(name, frozenset()) for name, paths in after.items())


def _root(kind: Kind) -> _Shape:
    return _Shape(kind.custom, kind.schema or {})


def _dotted(path: Path) -> str:
    return ".".join(step for step in path if isinstance(step, str))


def _first_status(kind: Kind) -> Document:
    """What the server gives a new object, which belongs to nobody."""
    if kind.schema is not None and kind.has_status:
        return {"status": conform(kind.schema, {}, []).get("status")}
    return {"status": FIRST_STATUS.get(kind.name, {})}


def _fields(kind: Kind, obj: Document) -> Fields:
    """Every place in the object that can be owned, at any depth."""

    def walk(shape: _Shape, parts: dict[Any, Any], path: Path) -> Iterator[tuple[Path, _Field]]:
        for step, value in parts.items():
            child = shape.child(step)
            inner = child.split(value) or {}
            yield (*path, step), _Field(value, child, bool(inner), shape.declares(step))
            yield from walk(child, inner, (*path, step))

    metadata = {key: value for key, value in obj.get("metadata", {}).items() if key in _MANAGED_METADATA}
    found = dict(walk(_root(kind), {**without(obj, "apiVersion", "kind"), "metadata": metadata}, ()))
    del found[("metadata",)]
    return found


def _claims(fields: Fields) -> frozenset[Path]:
    """What applying these fields claims: all but the declared ones that only hold others."""
    return frozenset(
        path
        for path, field in fields.items()
        if not field.declared or not (field.has_parts or field.shape.split(field.value) == {} != field.value)
    )


def _changed(before: Fields, after: Fields) -> set[Path]:
    def is_new(old: _Field, new: _Field) -> bool:
        if (
            old.has_parts or new.has_parts
        ):  # then it is the parts that change, unless a plain value takes over
            return not all(field.has_parts or field.value in (None, {}, []) for field in (old, new))
        return not same(old.value, new.value)

    return {path for path, field in after.items() if path not in before or is_new(before[path], field)}


def _prune(kind: Kind, merged: Document, before: frozenset[Path], claimed: frozenset[Path]) -> Any:
    """Remove what the manager applied before and nobody claims now, with whatever is inside it."""
    fields = _fields(kind, merged)

    def with_holders(paths: Iterable[Path]) -> set[Path]:
        holders = {path[:end] for path in paths for end in range(1, len(path))}
        return {*paths, *(path for path in holders if path in fields and fields[path].declared)}

    def left_without(gone: set[Path]) -> set[Path]:
        return with_holders(_claims(_fields(kind, _remove(_root(kind), merged, (), gone))))

    present, released = with_holders(_claims(fields)), with_holders(before)
    unclaimed = present - left_without(released) - with_holders(claimed)
    return _remove(_root(kind), merged, (), (present - left_without(unclaimed)) & released)


def _merge(shape: _Shape, current: Any, wanted: Any) -> Any:
    have, want = shape.split(current), shape.split(wanted)
    if have and wanted is None:
        return current
    if have is None or want is None or type(current) is not type(wanted):
        return wanted
    merged = have | {step: _merge(shape.child(step), have.get(step, _ABSENT), want[step]) for step in want}
    if isinstance(wanted, dict):
        return merged
    # The applied items take their places in the applied order; other items stay where they are.
    order = iter(want)
    return [merged[next(order) if step in want else step] for step in merged]


def _remove(shape: _Shape, value: Any, path: Path, gone: set[Path]) -> Any:
    if not (parts := shape.split(value)):
        return value
    left = {
        step: _remove(shape.child(step), part, (*path, step), gone)
        for step, part in parts.items()
        if (*path, step) not in gone
    }
    return (left if isinstance(value, dict) else list(left.values())) or None
