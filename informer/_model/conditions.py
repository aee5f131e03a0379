"""Status conditions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

# What the server takes in a standard condition. For built-in kinds it counts bytes.
_MAX_MESSAGE_BYTES = 32 * 1024
_MAX_REASON_BYTES = 1024
_CUT = " ...[cut]... "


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
    A message or reason that the server would refuse as too long is cut. With no `observed_generation`, an
    earlier one stays only while status, reason and message do.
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
    if isinstance(message, str):
        message = _fit_message(message)
    if isinstance(reason, str) and len(reason.encode()) > _MAX_REASON_BYTES:
        reason = reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore").rstrip(",:")
    before = condition.get("status"), condition.get("reason"), condition.get("message") or ""
    if before != (text, reason, message or ""):
        condition.pop("observedGeneration", None)
    condition.update(status=text, reason=reason, message=message)
    if observed_generation is not None:
        condition["observedGeneration"] = observed_generation
    return result


def _fit_message(message: str) -> str:
    """Cut out the middle, since a traceback has its cause at the end."""
    data = message.encode(
        errors="backslashreplace"
    )  # a file's name in an error can hold half a surrogate pair
    if len(data) <= _MAX_MESSAGE_BYTES:
        return data.decode()
    half = (_MAX_MESSAGE_BYTES - len(_CUT)) // 2
    return data[:half].decode(errors="ignore") + _CUT + data[-half:].decode(errors="ignore")
