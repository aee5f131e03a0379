"""The bodies that are written to the server, and the helpers that build parts of them.

A caller may pass an Object, a dict or a model as a body. Each is first copied into plain dicts that have the
field names of a manifest. `adopt` adds an owner reference to a body, and `set_condition` builds the
conditions of a status. A Write is the record of a body that the server accepted.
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
    """Copy `value` into plain dicts and lists. A model's fields that are None are left out.

    `what` describes the value in an error message.
    """
    is_own = models.is_own_model(value)
    if isinstance(value, Mapping) or is_own or models.is_model(type(value)):
        copy = wire_copy(value)
        if isinstance(copy := models.without_nones(value, copy) if is_own else copy, dict):
            return copy
    raise TypeError(f"expected an Object, a dict or a model for {what}, not {type(value).__name__}")


def wire_dict(body: Body) -> dict[str, Any]:
    """Copy a whole object into plain dicts and lists. The copy always has `metadata`.

    Some writes refuse a body that came from `adopt`, or from a metadata-only or transformed Object. Such a
    body has a hidden mark, and the copy keeps that mark.
    """
    if isinstance(body, Object):
        return body.to_dict()
    copy = plain_dict(body, "the object")
    if not isinstance(copy.setdefault("metadata", {}), dict):
        raise ValueError("the object's metadata must be a dict, such as {'name': 'settings'}")
    return write_checks.with_marks_of(body, copy)


def as_object(body: Body) -> Object:
    return body if isinstance(body, Object) else Object.from_dict(wire_dict(body))


def is_of_another_cluster(body: object, cluster: str | None) -> bool:
    """Whether `body` is an Object that is known to come from a cluster other than the one named `cluster`."""
    return cluster is not None and isinstance(body, Object) and body.cluster not in (None, cluster)


def check_cluster(body: object, cluster: str | None) -> None:
    """Refuse an Object of another cluster. After a restore from one backup, even its UID could match here."""
    if is_of_another_cluster(body, cluster):
        raise ValueError(
            f'{body!r} is from another cluster than "{cluster}": use the client or informer of its own '
            "cluster, such as fleet[obj.cluster].client. To copy an object to this cluster, pass a dict"
        )


def spelling_of(body: Body, api_version: str | None, kind: str | None) -> ResourceName:
    """Name the resource of `body`, by its `api_version` and `kind` or else by its model class."""
    if api_version and kind:
        if not isinstance(api_version, str) or not isinstance(kind, str):
            raise TypeError("the object's 'apiVersion' and 'kind' must be strings")
        return ResourceName.of_kind(api_version, kind)
    if models.is_model(type(body)):  # The official client sets neither field on the items of a list.
        return ResourceName.of(type(body))
    raise ValueError("the object needs 'apiVersion' and 'kind', in that spelling")


# Owner references


def as_owner(owner: Body) -> Object:
    """Return `owner` as an Object, or raise if it lacks something by which a child must refer to it."""
    parent = as_object(owner)
    if not parent.uid:
        raise ValueError(f"the owner {parent.key} has no UID: pass it as the server returned it")
    if not parent.api_version or not parent.kind:
        raise ValueError(f"the owner {parent.key} needs its apiVersion and kind")
    return parent


def adopt(body: Body, owner: Body) -> dict[str, Any]:
    """Return a copy of `body` with an owner reference that makes `owner` its controlling owner.

    Kubernetes deletes such an object together with `owner`, and `Controller.owns` sees its changes. If the
    body has no namespace, it gets the owner's namespace.

    This raises ValueError if Kubernetes would not honour the reference. That is the case if the owner has no
    UID, if the owner is in another namespace, or if the body already has another controlling owner.

    Pass the result to `create`, or use `Controller.ensure` instead. `Client.apply` refuses the result unless
    you add an existing child's UID as `metadata.uid`. Without a UID, the apply could take over an unrelated
    object of the same name.
    """
    parent, child = as_owner(owner), wire_dict(body)
    metadata = child["metadata"]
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
    """Return the owner reference of `obj` that has `controller: true`, or None."""
    return next((each for each in obj.at("metadata.ownerReferences") or () if each.get("controller")), None)


def check_owners_of_cluster_scoped(metadata: dict[str, Any]) -> None:
    """Refuse the metadata of a cluster-scoped object if it has been given an owner in a namespace.

    `adopt` copies the owner's namespace into a body, because `adopt` cannot know that the kind is
    cluster-scoped. The server would drop that namespace and keep the owner reference, which would then never
    take effect.
    """
    if metadata.get("namespace") and metadata.get("ownerReferences"):
        raise ValueError(
            f"{metadata.get('name') or 'the object'} is cluster-scoped, so it cannot belong to an owner in "
            f"namespace {metadata['namespace']!r} and would never be collected: use a finalizer instead"
        )


# Conditions

# The server's limits for a standard condition. For built-in kinds, the limits are in bytes.
_MAX_MESSAGE_BYTES = 32 * 1024
_MAX_REASON_BYTES = 1024
_CUT = " ...[cut]... "


def timestamp() -> str:
    """Return the current time in the format of Kubernetes' timestamps."""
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
    """Return a copy of the list `conditions` in which the condition `type` is set.

    `status` is a bool, "True", "False" or "Unknown". `lastTransitionTime` changes only if `status` changes.
    If nothing changes, the result equals `conditions`. A message or a reason that is too long for the server
    is shortened. If you omit `observed_generation`, an unchanged condition keeps its `observedGeneration`,
    and a changed condition loses it.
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
    """Shorten a message that is too long by cutting out its middle. A traceback has its cause at the end."""
    # A file name in an error message can contain half a surrogate pair, which UTF-8 cannot encode.
    data = message.encode(errors="backslashreplace")
    if len(data) <= _MAX_MESSAGE_BYTES:
        return data.decode()
    half = (_MAX_MESSAGE_BYTES - len(_CUT)) // 2
    return data[:half].decode(errors="ignore") + _CUT + data[-half:].decode(errors="ignore")


# Accepted writes


@dataclass(frozen=True)
class Write:
    """One write that the server has accepted."""

    resource: Resource
    object: Object  # The object in the server's reply.
    gone: bool = False  # True if the write deleted the object.
    sent: Any = field(default=None, repr=False)  # The body or the patch. It may hold Secret data.

    @property
    def mark(self) -> Hashable:
        """The value by which the watch event that this write causes can be recognised."""
        return echo_mark(self.object, self.gone or ends_deletion(self.object))


def echo_mark(obj: Object, gone: bool) -> Hashable:
    """Return a value that is equal for a write's reply and for the watch event that the write causes.

    For a delete, the resourceVersion is left out, because the reply and the event can have different ones.
    """
    return obj.cluster, obj.uid, None if gone else obj.resource_version
