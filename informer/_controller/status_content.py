"""What `set_status` has to send, given what is stored: others' conditions, and observedGeneration. No I/O."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, TypeAlias

Status: TypeAlias = dict[str, Any]


def conditions_by_type(status: Any) -> dict[str, dict[str, Any]]:
    """Items with no type are left out: they are not conditions that can be told apart."""
    conditions = status.get("conditions") if isinstance(status, dict) else None
    return {
        each["type"]: each
        for each in (conditions if isinstance(conditions, list) else ())
        if isinstance(each, dict) and isinstance(each.get("type"), str)
    }


def with_other_conditions(wanted: Status, stored: Any) -> Status:
    """`wanted` with the stored conditions of all other types. Each type keeps its place in the list."""
    ours = conditions_by_type(wanted)
    untyped = [each for each in wanted.get("conditions") or () if each not in ours.values()]
    return {**wanted, "conditions": [*(conditions_by_type(stored) | ours).values(), *untyped]}


def with_conditions_as_stored(wanted: Status, stored: Any, types: Container[str]) -> Status:
    """`wanted`, but its conditions of those types are as stored, or are left out if they are not stored."""
    now, passed = conditions_by_type(stored), conditions_by_type(wanted)
    conditions = [now.get(name) if name in types else each for name, each in passed.items()]
    return {**wanted, "conditions": [each for each in conditions if each is not None]}


def stamped(status: Status, observed: range, generation: int | None) -> Status:
    """`status` with `generation` in each observedGeneration whose value is in `observed`. None removes them.

    That is the status's own field and those of its conditions. One that lies deeper may be another object's.
    """

    def stamp(fields: Any) -> Any:
        value = fields.get("observedGeneration") if isinstance(fields, dict) else None
        if not isinstance(value, int | str) or not str(value).isdecimal() or int(value) not in observed:
            return fields
        if generation is None:
            return {name: each for name, each in fields.items() if name != "observedGeneration"}
        return {**fields, "observedGeneration": str(generation) if isinstance(value, str) else generation}

    result: Status = stamp(status)
    if isinstance(conditions := status.get("conditions"), list):
        return {**result, "conditions": [stamp(each) for each in conditions]}
    return result


def holds(stored: Any, wanted: Any) -> bool:
    """Whether `stored` has all of `wanted`. It may have more fields, and conditions of more types."""
    if isinstance(wanted, Mapping):
        fields = stored if isinstance(stored, dict) else {}
        return all(holds(fields.get(name), each) for name, each in wanted.items())
    if not isinstance(wanted, list) or not isinstance(stored, list):
        return bool(stored == wanted)
    if len(stored) == len(wanted) and all(map(holds, stored, wanted)):
        return True
    return all(
        isinstance(each, dict) and "type" in each and any(holds(item, each) for item in stored)
        for each in wanted
    )
