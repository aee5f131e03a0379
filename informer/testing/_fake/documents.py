"""Small tools for JSON documents."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import msgspec

Document = dict[str, Any]
T = TypeVar("T")


def clone(value: T) -> T:
    copy: T = msgspec.json.decode(msgspec.json.encode(value))
    return copy


def same(left: Any, right: Any) -> bool:
    """Equality as JSON has it: Python alone holds that True == 1."""
    return bool(left == right) and (
        msgspec.json.encode(left, order="sorted") == msgspec.json.encode(right, order="sorted")
    )


def dig(value: Any, *path: str) -> Any:
    """The value at a path, or None if any step is missing or no map."""
    for step in path:
        if not isinstance(value, dict):
            return None
        value = value.get(step)
    return value


def without(document: Document, *keys: str) -> Document:
    return {key: value for key, value in document.items() if key not in keys}


def with_metadata(obj: Document, **changes: Any) -> Document:
    """A shallow copy with other metadata. None and the empty list remove a field."""
    merged = {**obj["metadata"], **changes}
    return {**obj, "metadata": {key: value for key, value in merged.items() if value not in (None, [])}}


def carry(source: Document, target: Document, *keys: str) -> None:
    """Make `target` agree with `source` on these keys, present or absent."""
    for key in keys:
        if key in source:
            target[key] = source[key]
        else:
            target.pop(key, None)


def timestamp(seconds_later: float = 0, *, than: str | None = None) -> str:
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
    """A copy with these (type, status, reason, message) among its conditions."""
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
