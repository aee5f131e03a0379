"""Status conditions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def set_condition(
    conditions: Iterable[Mapping[str, Any]] | None,
    type: str,
    status: bool | str,
    reason: str,
    message: str = "",
    *,
    observed_generation: int | None = None,
) -> list[dict[str, Any]]:
    """A new list in which the condition `type` is set. `lastTransitionTime` moves only if `status` changes.

    `status` is a bool, "True", "False" or "Unknown". If nothing changes, the result equals `conditions`.
    """
    text = str(status)
    if text not in ("True", "False", "Unknown"):
        raise ValueError(f"a condition's status is True, False or 'Unknown', not {status!r}")
    if not type or not reason:
        raise ValueError("a condition needs a type, such as 'Ready', and a reason, such as 'ChildrenCreated'")
    if isinstance(conditions, Mapping):
        raise TypeError('conditions is the list itself, such as obj.at("status.conditions")')
    result = [dict(each) for each in conditions or ()]
    condition = next((each for each in result if each.get("type") == type), None)
    if condition is None:
        result.append(condition := {"type": type})
    if condition.get("status") != text or not condition.get("lastTransitionTime"):
        condition["lastTransitionTime"] = timestamp()
    condition.update(status=text, reason=reason, message=message)
    if observed_generation is not None:
        condition["observedGeneration"] = observed_generation
    return result
