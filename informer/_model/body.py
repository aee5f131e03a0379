"""The bodies that are written to the server, and the helpers that build parts of them.

A caller may pass an Object, a dict or a model as a body. Each is first copied into plain dicts in wire
spelling, which means with the field names of a manifest. `adopt` adds an owner reference to a body, and
`set_condition` builds the conditions of a status. A Write is the record of a body that the server accepted.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar, Protocol, TypeAlias

import msgspec

from informer._model import models, write_checks
from informer._model.object import Object, ends_deletion, wire_copy
from informer._model.resource import Resource, ResourceName


class OfficialModel(Protocol):
    attribute_map: ClassVar[dict[str, str]]


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class PydanticModel(Protocol):
    def model_dump(self) -> dict[str, Any]: ...


Body: TypeAlias = Mapping[str, Any] | OfficialModel | msgspec.Struct | Dataclass | PydanticModel


def plain_dict(value: Body, what: str) -> dict[str, Any]:
    """A private copy in wire spelling. A model's fields that are None are left out."""
    is_own = models.is_own_model(value)
    if isinstance(value, Mapping) or is_own or models.is_model(type(value)):
        copy = wire_copy(value)
        if isinstance(copy := models.without_nones(value, copy) if is_own else copy, dict):
            return copy
    raise TypeError(f"expected an Object, a dict or a model for {what}, not {type(value).__name__}")


def wire_dict(body: Body) -> dict[str, Any]:
    """`plain_dict` for a whole object, which always has `metadata`."""
    if isinstance(body, Object):
        return body.to_dict()
    copy = plain_dict(body, "the object")
    if not isinstance(copy.setdefault("metadata", {}), dict):
        raise ValueError("the object's metadata must be a dict, such as {'name': 'settings'}")
    return write_checks.with_marks_of(body, copy)


def as_object(body: Body) -> Object:
    return body if isinstance(body, Object) else Object.from_dict(wire_dict(body))


def spelling_of(body: Body, api_version: str | None, kind: str | None) -> ResourceName:
    if api_version and kind:
        if not isinstance(api_version, str) or not isinstance(kind, str):
            raise TypeError("the object's 'apiVersion' and 'kind' must be strings")
        return ResourceName.of_kind(api_version, kind)
    if models.is_model(type(body)):  # the official client leaves both unset on the items of a list
        return ResourceName.of(type(body))
    raise ValueError("the object needs 'apiVersion' and 'kind', in that spelling")


# Owner references


def adopt(body: Body, owner: Body) -> dict[str, Any]:
    """A copy of `body` that `owner` controls: it is deleted with `owner`, and `Controller.owns` sees it.

    It gets the owner's namespace if it has none. What Kubernetes would not honour is a ValueError: an
    owner with no UID or in another namespace, or a second controller. Pass the result to `create`.
    `apply` refuses it, since that would take over any object of the same name: use `Controller.ensure`.
    """
    parent, child = as_object(owner), wire_dict(body)
    metadata = child["metadata"]
    if not parent.uid:
        raise ValueError(f"the owner {parent.key} has no UID: pass it as the server returned it")
    if not parent.api_version or not parent.kind:
        raise ValueError(f"the owner {parent.key} needs its apiVersion and kind")
    if parent.namespace is not None:
        if not metadata.get("namespace") and metadata.get("uid"):
            raise ValueError(f"a cluster-scoped object cannot belong to {parent!r}: use a finalizer instead")
        metadata["namespace"] = metadata.get("namespace") or parent.namespace
        if metadata["namespace"] != parent.namespace:
            raise ValueError(
                f"an object in {metadata['namespace']!r} cannot belong to {parent!r}, which is in another "
                "namespace: Kubernetes would delete it as an orphan. Use a finalizer instead"
            )
    others = [each for each in metadata.get("ownerReferences") or () if each.get("uid") != parent.uid]
    for each in others:
        if each.get("controller"):
            raise ValueError(
                f"it is already controlled by {each.get('kind')} {each.get('name')}, and an object can have "
                "only one controller: remove that reference first"
            )
    reference = {
        "apiVersion": parent.api_version,
        "kind": parent.kind,
        "name": parent.name,
        "uid": parent.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    metadata["ownerReferences"] = [*others, write_checks.ADOPTED.put_on(reference)]
    return child


def controller_of(obj: Object) -> Mapping[str, Any] | None:
    """The reference to the owner that controls it."""
    return next((each for each in obj.at("metadata.ownerReferences") or () if each.get("controller")), None)


def check_owners_of_cluster_scoped(metadata: dict[str, Any]) -> None:
    """`adopt` cannot know a kind's scope, and the server would drop the namespace and keep the reference."""
    if metadata.get("namespace") and metadata.get("ownerReferences"):
        raise ValueError(
            f"{metadata.get('name') or 'the object'} is cluster-scoped, so it cannot belong to an owner in "
            f"namespace {metadata['namespace']!r} and would never be collected: use a finalizer instead"
        )


# Conditions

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


# Accepted writes


@dataclass(frozen=True)
class Write:
    resource: Resource
    object: Object  # as the server replied
    gone: bool = False  # the write removed it
    sent: Any = field(default=None, repr=False)  # the body or the patch, which may hold Secret data

    @property
    def mark(self) -> Hashable:
        return echo_mark(self.object, self.gone or ends_deletion(self.object))


def echo_mark(obj: Object, gone: bool) -> Hashable:
    """What a write and its echo have in common. A delete's reply need not have the final resourceVersion."""
    return obj.uid, None if gone else obj.resource_version
