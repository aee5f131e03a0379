"""Field ownership: keeps `metadata.managedFields` up to date, and merges server-side applies.

An object's managedFields are the only record of who owns which field. Every write goes the same way.

1. The entries are decoded into a set of paths for each manager.
2. An apply is merged into the object. Then the fields that its manager has stopped sending are removed,
   unless another manager owns them too.
3. All managers lose the fields that the write changed or removed.
4. An apply's manager owns exactly the fields that it sent. Any other write adds the fields that it changed
   to those that its manager already owns.
5. The entries are encoded into the object again.

The rules are those of the real server's library, structured-merge-diff, with its oddities: null stands for an
empty map or list, and a map or list that loses its last member becomes null.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from informer.testing._fake.decoding import to_served
from informer.testing._fake.kinds import PODS, Document, Kind
from informer.testing._fake.messages import Failure, cannot_imitate
from informer.testing._fake.patching import merge_key
from informer.testing._fake.schema import child_schema
from informer.testing._fake.storage import dig, same, timestamp, with_metadata, without

# The steps that lead to a field, spelled as in fieldsV1: "f:name" is a field or a key of a map,
# 'k:{"name":"a"}' is the list item that has those keys, and 'v:"a"' is the list item that is that value.
Path = tuple[str, ...]

_OWNABLE_METADATA = ("generateName", "labels", "annotations", "finalizers", "ownerReferences")
# In built-in kinds, a map under one of these names is owned as a whole. So is each map in such a list.
_ATOMIC_MAPS = {
    *("selector", "nodeSelector", "labelSelector", "podSelector", "namespaceSelector"),
    *("ownerReferences", "roleRef", "involvedObject", "regarding", "related", "imagePullSecrets", "secrets"),
    *("configMapKeyRef", "secretKeyRef", "fieldRef", "resourceFieldRef"),
}
# The top-level fields that Go gives even an empty built-in object. They do not count as changed when an
# object is created, so the creator does not come to own them.
_ZERO_VALUES: Document = {
    **{name: {} for name in ("spec", "status", "involvedObject", "source")},
    **dict.fromkeys(("firstTimestamp", "lastTimestamp", "eventTime")),
    **dict.fromkeys(("reportingComponent", "reportingInstance"), ""),
}
_ABSENT = object()


class Manager(NamedTuple):
    """What identifies an entry of managedFields. One name can have several entries."""

    name: str
    operation: str
    subresource: str
    update_version: str = ""  # Updates have an entry for each apiVersion. Applies share one entry.


class _ManagerEntry(NamedTuple):
    paths: frozenset[Path]
    api_version: str
    time: str | None


Entries = dict[Manager, _ManagerEntry]


def record_update(
    kind: Kind, old: Document | None, new: Document, manager: str, subresource: str = ""
) -> Document:
    """Return `new` with the managedFields that it has after a create, update or patch by `manager`.

    `old` is the stored object, or None for a create. The client may send managedFields of its own in `new`,
    except to a subresource. Valid entries then replace the stored ones, and `[{}]` clears them.
    """
    sent = None if subresource else new["metadata"].get("managedFields")
    entries = {} if sent == [{}] else _decode(sent) or _decode(dig(old, "metadata", "managedFields"))
    # An existing object that has no entries is not tracked until somebody applies to it.
    if entries or old is None:
        entries = _after_update(kind, entries, old, new, manager, subresource)
    return with_metadata(new, managedFields=_encode(entries))


def apply(
    kind: Kind, old: Document | None, wanted: Document, manager: str, subresource: str, *, force: bool
) -> Document:
    """Return the object, with its managedFields, once `manager` has applied `wanted` to the stored `old`."""
    current = to_served(kind, old) if old else {}
    have, want = _fields(kind, current), _fields(kind, wanted)
    for path, field in want.items():
        if field.has_parts and len(field.shape.split(field.value) or ()) < len(field.value):
            raise Failure(500, f"{_dotted(path)}: duplicate entries for one key", reason="")

    entries = _decode(dig(old, "metadata", "managedFields"))
    if old and not entries:
        entries = _after_update(kind, {}, None, old, "before-first-apply", subresource)
    applier = Manager(manager, "Apply", subresource)
    previous = entries.pop(applier, None)
    claimed = _writable(kind, subresource, _claims(want))
    owned_by_others = {path for entry in entries.values() for path in entry.paths}

    result = _merge(_root(kind), current, wanted)
    if previous:
        result = _prune(kind, result, previous.paths, claimed | owned_by_others)
    now = _fields(kind, result)
    changed = _writable(kind, subresource, _changed(have, now))
    if not force and (contested := changed & owned_by_others):
        names = ", ".join(sorted(set(map(_dotted, contested))))
        raise cannot_imitate(f"field ownership conflicts, and another writer set {names}", "Apply with force")

    entries = _disown(entries, changed | _writable(kind, subresource, have.keys() - now.keys()))
    # An apply that changes no value keeps its entry's time. If the entry is new, it gets no time at all.
    time = timestamp() if not same(current, result) else previous.time if previous else None
    entries[applier] = _ManagerEntry(claimed, kind.api_version, time)
    return with_metadata(result, managedFields=_encode(entries))


def owners_of_view(obj: Document, names: tuple[str, ...], in_view: tuple[str, ...]) -> list[Document]:
    """Return the managedFields of a view, such as a Scale, that shows the field `names` at `in_view`."""
    path, shown = _path_of(names), frozenset({_path_of(in_view)})
    entries = _decode(obj["metadata"].get("managedFields"))
    return _encode(
        {who: entry._replace(paths=shown) for who, entry in entries.items() if path in entry.paths}
    )


def owners_from_view(
    kind: Kind, obj: Document, names: tuple[str, ...], view: Document, in_view: tuple[str, ...]
) -> list[Document]:
    """Return the managedFields of `obj`, with the field `names` given to the owners of `in_view`."""
    path = frozenset({_path_of(names)})
    before = _decode(obj["metadata"].get("managedFields"))
    owners, entries = {who for who in before if path <= before[who].paths}, _disown(before, path)
    for who, entry in _decode(view["metadata"].get("managedFields")).items():
        # As on the real server, an owner keeps the field for as long as it owns anything in the view.
        if _path_of(in_view) in entry.paths or who in owners:
            if who.subresource == "scale":  # Its entry names the object's apiVersion, and not the view's.
                who = who._replace(update_version=who.update_version and kind.api_version)
                entry = entry._replace(api_version=kind.api_version)
            entries[who] = entry._replace(paths=entries[who].paths | path if who in entries else path)
    return _encode(entries)


def _path_of(names: tuple[str, ...]) -> Path:
    return tuple(f"f:{name}" for name in names)


def without_times(obj: Document) -> Document:
    """Return `obj` in a form that compares equal if only the times in its managedFields differ."""
    entries = (without(entry, "time") for entry in obj["metadata"].get("managedFields", ()))
    return with_metadata(obj, managedFields=sorted(map(_json, entries)))


def _after_update(
    kind: Kind, entries: Entries, old: Document | None, new: Document, manager: str, subresource: str
) -> Entries:
    """Give `manager` the fields in which `new` differs from `old`, and take them from all other managers."""
    empty = {name: zero for name, zero in _ZERO_VALUES.items() if name in kind.fields}
    before, after = _fields(kind, to_served(kind, old or empty)), _fields(kind, to_served(kind, new))
    changed = _writable(kind, subresource, _changed(before, after))
    entries = _disown(entries, changed | _writable(kind, subresource, before.keys() - after.keys()))
    if changed:
        updater = Manager(manager, "Update", subresource, kind.api_version)
        kept = entries[updater].paths if updater in entries else frozenset()
        entries[updater] = _ManagerEntry(kept | changed, kind.api_version, timestamp())
    return entries


def _disown(entries: Entries, paths: frozenset[Path]) -> Entries:
    return {manager: entry._replace(paths=entry.paths - paths) for manager, entry in entries.items()}


def _writable(kind: Kind, subresource: str, paths: Iterable[Path]) -> frozenset[Path]:
    """Leave out the paths that a write to this subresource, or to the object itself, cannot change."""
    ignored: list[Path]
    if subresource != "status":
        ignored = [("f:status",)] if kind.has_status else []
    elif kind is PODS:
        ignored = [("f:spec",), ("f:metadata", "f:ownerReferences")]
    elif kind.name == "deployments.apps":
        ignored = [("f:spec",), ("f:metadata", "f:labels")]
    else:
        # A custom object's status endpoint stores no change of metadata, yet the manager comes to own it.
        ignored = [("f:spec",)]
    return frozenset(path for path in paths if path[:1] not in ignored and path[:2] not in ignored)


# Reading and writing managedFields


def _decode(managed_fields: list[Document] | None) -> Entries:
    """Read an object's managedFields. If any entry is invalid, the result is empty, as on the real server."""
    entries = {}
    for entry in managed_fields or ():
        operation, version = entry.get("operation", ""), entry.get("apiVersion", "")
        if operation not in ("Apply", "Update") or not version or entry.get("fieldsType") != "FieldsV1":
            return {}
        try:
            paths = frozenset(_paths_in(entry.get("fieldsV1", {})))
        except ValueError:
            return {}
        update_version = version if operation == "Update" else ""
        manager = Manager(entry.get("manager", ""), operation, entry.get("subresource", ""), update_version)
        entries[manager] = _ManagerEntry(paths, version, entry.get("time"))
    return entries


def _paths_in(tree: Any, path: Path = ()) -> Iterator[Path]:
    """Yield the paths that a fieldsV1 tree owns: its leaves, and the branches that are marked with "."."""
    if not isinstance(tree, dict):
        raise ValueError
    if path and (not tree or "." in tree):
        yield path
    for step, branch in tree.items():
        if step.startswith(("k:", "v:")):  # Encode again, as a client may format the JSON differently.
            yield from _paths_in(branch, (*path, step[:2] + _json(msgspec.json.decode(step[2:]))))
        elif step.startswith("f:"):
            yield from _paths_in(branch, (*path, step))
        elif step != "." and step[1:2] != ":":
            raise ValueError


def _encode(entries: Entries) -> list[Document]:
    """Write managedFields in the real server's order. A manager that owns nothing gets no entry."""
    encoded = []
    for manager in sorted(entries, key=lambda each: (each.operation, entries[each].time or "", each)):
        if paths := entries[manager].paths:
            entry = {
                "manager": manager.name,
                "operation": manager.operation,
                "apiVersion": entries[manager].api_version,
                "time": entries[manager].time,
                "fieldsType": "FieldsV1",
                "fieldsV1": _tree_of(paths),
                "subresource": manager.subresource,
            }
            encoded.append({key: value for key, value in entry.items() if value})
    return encoded


def _tree_of(paths: frozenset[Path]) -> Document:
    """Build a fieldsV1 tree. A path that is owned and also has owned paths below it is marked with "."."""
    tree: Document = {}
    for path in sorted(paths):
        parent = tree
        for step in path[:-1]:
            if parent.get(step) == {}:  # Sorting put this shorter path first, as a leaf.
                parent[step]["."] = {}
            parent = parent.setdefault(step, {})
        parent[path[-1]] = {}
    return tree


def _json(value: Any) -> str:
    return msgspec.json.encode(value, order="sorted").decode()


def _dotted(path: Path) -> str:
    return ".".join(step[2:] for step in path if step.startswith("f:"))


# Taking an object apart into fields


class _Shape(NamedTuple):
    """A position in an object, with the rules by which an apply merges the value at that position."""

    custom: bool  # True if a CRD's schema rules here, and False if the rules of built-in kinds do.
    schema: Document
    names: tuple[str, ...] = ()  # The field names that lead here, without the steps into lists.

    def child(self, step: str) -> _Shape:
        if not step.startswith("f:"):
            return _Shape(self.custom, self.schema.get("items", {}), self.names)
        name = step[2:]
        # The metadata of a custom object follows the built-in rules.
        custom = self.custom and (bool(self.names) or name != "metadata")
        return _Shape(custom, child_schema(self.schema, name) or {}, (*self.names, name))

    def split(self, value: Any) -> dict[str, Any] | None:
        """Return the items of a map or list, or None if the value is owned as a whole.

        Each item is keyed by its name in fieldsV1, such as "f:name" or 'k:{"name":"a"}'.
        """
        if isinstance(value, dict):
            if self.custom:
                atomic = self.schema.get("x-kubernetes-map-type") == "atomic"
            else:
                atomic = bool(self.names) and self.names[-1] in _ATOMIC_MAPS
            return None if atomic else {f"f:{name}": member for name, member in value.items()}
        if not isinstance(value, list) or (keys := self._list_keys()) is None:
            return None
        return {self._step_to(item, keys): item for item in value}

    def declares(self, step: str) -> bool:
        """Whether `step`, such as "f:name", is a field of the type, and not a map's key or a list's item."""
        if not step.startswith("f:"):
            return False
        return not self.child(step).custom or step[2:] in self.schema.get("properties", ())

    def _list_keys(self) -> tuple[str, ...] | None:
        """Return the fields that identify a list's items: () for a set, and None for an atomic list."""
        if self.custom:
            merges = self.schema.get("x-kubernetes-list-type") in ("map", "set")
            return tuple(self.schema.get("x-kubernetes-list-map-keys", ())) if merges else None
        key = merge_key(self.names)
        if key is None:
            return None
        return (key, "protocol") if self.names[-1] == "ports" else (key,) if key else ()

    def _step_to(self, item: Any, keys: tuple[str, ...]) -> str:
        if not keys or not isinstance(item, dict):
            return f"v:{_json(item)}"
        # A key that the item leaves out has its default. In built-in kinds, only a port's protocol has one.
        fields = self.schema.get("items", {}).get("properties", {"protocol": {"default": "TCP"}})
        return f"k:{_json({key: item.get(key, fields.get(key, {}).get('default')) for key in keys})}"


class _Field(NamedTuple):
    value: Any
    shape: _Shape
    has_parts: bool  # True for a map or list that has members, if each member is owned separately.
    declared: bool  # True if the type names this field. False for a key of a map or an item of a list.


Fields = dict[Path, _Field]


def _root(kind: Kind) -> _Shape:
    return _Shape(kind.custom, kind.schema or {})


def _fields(kind: Kind, obj: Document) -> Fields:
    """Return every place in the object that can be owned, at any depth."""
    found: Fields = {}

    def walk(shape: _Shape, parts: dict[str, Any], path: Path) -> None:
        for step, value in parts.items():
            child = shape.child(step)
            inner = child.split(value) or {}
            found[*path, step] = _Field(value, child, bool(inner), shape.declares(step))
            walk(child, inner, (*path, step))

    metadata = {key: value for key, value in obj.get("metadata", {}).items() if key in _OWNABLE_METADATA}
    content = {**without(obj, "apiVersion", "kind"), "metadata": metadata}
    walk(_root(kind), {f"f:{name}": value for name, value in content.items()}, ())
    del found[("f:metadata",)]
    return found


def _claims(fields: Fields) -> frozenset[Path]:
    """Return the paths that a manager owns by applying these fields.

    A field that the type declares is left out if it only contains other fields, or if it is an empty list
    whose items would be owned separately.
    """
    return frozenset(
        path
        for path, field in fields.items()
        if not field.declared or not (field.has_parts or (field.value == [] and field.shape.split([]) == {}))
    )


def _changed(before: Fields, after: Fields) -> set[Path]:
    """Return the paths that were added, or whose value was replaced."""

    def is_replaced(old: _Field, new: _Field) -> bool:
        if old.has_parts or new.has_parts:
            # A map or list does not count as replaced when only its items change. It does count if a scalar
            # takes its place, or the other way round.
            return not all(field.has_parts or field.value in (None, {}, []) for field in (old, new))
        return not same(old.value, new.value)

    return {path for path, field in after.items() if path not in before or is_replaced(before[path], field)}


# Merging an apply


def _merge(shape: _Shape, current: Any, wanted: Any) -> Any:
    """Merge an applied value into the current one. Keys and items that the apply leaves out are kept."""
    have, want = shape.split(current), shape.split(wanted)
    if have and wanted is None:
        return current
    if have is None or want is None or type(current) is not type(wanted):
        return wanted
    merged = have | {step: _merge(shape.child(step), have.get(step, _ABSENT), want[step]) for step in want}
    if isinstance(wanted, dict):
        return {step[2:]: member for step, member in merged.items()}
    # The applied items are put in the applied order. All other items keep their positions.
    order = iter(want)
    return [merged[next(order) if step in want else step] for step in merged]


def _prune(kind: Kind, merged: Document, applied_before: frozenset[Path], owned: frozenset[Path]) -> Any:
    """Remove the fields that the manager applied last time and that nobody owns now, with their contents."""
    fields = _fields(kind, merged)

    def with_parents(paths: Iterable[Path]) -> set[Path]:
        parents = {path[:end] for path in paths for end in range(1, len(path))}
        return {*paths, *(path for path in parents if path in fields and fields[path].declared)}

    def left_without(gone: set[Path]) -> set[Path]:
        return with_parents(_claims(_fields(kind, _remove(_root(kind), merged, (), gone))))

    present, released = with_parents(_claims(fields)), with_parents(applied_before)
    unowned = present - left_without(released) - with_parents(owned)
    return _remove(_root(kind), merged, (), (present - left_without(unowned)) & released)


def _remove(shape: _Shape, value: Any, path: Path, gone: set[Path]) -> Any:
    """Return `value` without the paths in `gone`. A map or list that loses all its members becomes None."""
    if not (parts := shape.split(value)):
        return value
    left = {
        step: _remove(shape.child(step), part, (*path, step), gone)
        for step, part in parts.items()
        if (*path, step) not in gone
    }
    if not left:
        return None
    return {step[2:]: part for step, part in left.items()} if isinstance(value, dict) else list(left.values())
