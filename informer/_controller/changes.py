"""What an event changed in an object, and whether a write of ours made that change. No I/O.

An object can be nested too deeply to compare, or hold a number that Python cannot read. `changes_by` and
`touches` then raise one of UNCOMPARABLE.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from informer._model.delta import Delta
from informer._model.object import Object
from informer._model.write import Write

Path: TypeAlias = tuple[str | int, ...]
Change: TypeAlias = tuple[Path, int]  # a field, and the hash of its new value, which may be Secret data

UNCOMPARABLE = (ValueError, RecursionError)

_NOT_CONTENT = ("apiVersion", "kind", "metadata")
_BOOKKEEPING = {("metadata", name) for name in ("resourceVersion", "generation", "managedFields")}


def changed_nothing(write: Write, old: Object | None) -> bool:
    """The reply to a write that changes nothing has the version of the last change, whoever made that."""
    sent = write.sent
    if old is None or not isinstance(sent, Mapping):
        return False
    if version := (sent.get("metadata") or {}).get("resourceVersion"):
        return bool(version == write.object.resource_version)
    try:
        return not old.partial and _holds(old.to_dict(), sent)
    except UNCOMPARABLE:
        return False


def _holds(have: Any, patch: Any) -> bool:
    if isinstance(patch, Mapping):
        return isinstance(have, dict) and all(_holds(have.get(name), value) for name, value in patch.items())
    return bool(have == patch)


def changes_by(write: Write, delta: Delta) -> set[Change]:
    """A write that changes nothing is answered with the last change's version, whoever made that."""
    sent, changes = write.sent, _changes(delta)
    if delta.old is None:
        return changes
    if not isinstance(sent, Mapping):  # a JSON patch, or a delete that a finalizer holds
        parts = {each["path"].split("/")[1] for each in sent or () if each["op"] != "test" and each["path"]}
        return {change for change in changes if change[0][0] in parts}
    if not (version := (sent.get("metadata") or {}).get("resourceVersion")):
        return {change for change in changes if _mentions(sent, change[0])}
    if version == write.object.resource_version:
        return set()
    if not changes and delta.object.partial:  # the cache does not hold the fields
        return {((name,), hash(repr(value))) for name, value in sent.items() if name not in _NOT_CONTENT}
    return changes


def _changes(delta: Delta) -> set[Change]:
    if delta.old is None:
        return {((), hash(delta.type))}
    return set(_differences(delta.old.to_dict(partial=True), delta.object.to_dict(partial=True), ()))


def _differences(old: Any, new: Any, path: Path) -> Iterator[Change]:
    if old == new or path in _BOOKKEEPING:
        return
    before, after = _parts(old), _parts(new)
    if not after and (new is not None or not before):
        yield path, hash(repr(new))
    for step in before.keys() | after.keys():
        yield from _differences(before.get(step), after.get(step), (*path, step))


def _parts(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}


def touches(delta: Delta, paths: set[Path]) -> bool:
    return delta.old is None or any(path in paths for path, _ in _changes(delta))


def _mentions(sent: Any, path: Path) -> bool:
    for step in path:
        if not isinstance(sent, Mapping):
            break
        if step not in sent:
            return False
        sent = sent[step]
    return True


def managers_of(paths: set[Path], managed_fields: list[dict[str, Any]]) -> list[str]:
    """Those who own the fields, or else what is nearest round them, such as a whole list."""
    depths = [(_depth(each.get("fieldsV1") or {}, path), each) for each in managed_fields for path in paths]
    deepest = max((depth for depth, _ in depths), default=0)
    return sorted(
        {f"the field manager {each.get('manager')}" for depth, each in depths if depth == deepest > 0}
    )


def _depth(fields: Mapping[str, Any], path: Path) -> int:
    """How many steps of `path` lead to a leaf of a fieldsV1, in which any item of a list may be the one."""
    inside = [each for name, each in fields.items() if path and (name == f"f:{path[0]}" or name[0] in "kvi")]
    below = [_depth(each, path[1:]) if each and path[1:] else None for each in inside]
    return max((1 if depth is None else depth + 1 for depth in below if depth != 0), default=0)
