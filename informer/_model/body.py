"""What callers pass for an object: an Object, a dict or a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, TypeAlias

import msgspec

from informer._model import official, origin, own_models
from informer._model.object import Object, wire_copy
from informer._model.resource import ResourceName


class OfficialModel(Protocol):
    attribute_map: ClassVar[dict[str, str]]


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class PydanticModel(Protocol):
    def model_dump(self) -> dict[str, Any]: ...


Body: TypeAlias = Mapping[str, Any] | OfficialModel | msgspec.Struct | Dataclass | PydanticModel


def plain_dict(value: Body, what: str) -> dict[str, Any]:
    """A private copy in wire spelling. A model's fields that are None are left out."""
    is_own = own_models.is_own_model(value)
    if isinstance(value, Mapping) or is_own or official.is_model(type(value)):
        copy = wire_copy(value)
        if isinstance(copy := own_models.without_nones(value, copy) if is_own else copy, dict):
            return copy
    raise TypeError(f"expected an Object, a dict or a model for {what}, not {type(value).__name__}")


def wire_dict(body: Body) -> dict[str, Any]:
    """`plain_dict` for a whole object, which always has `metadata`."""
    if isinstance(body, Object):
        return body.to_dict()
    copy = plain_dict(body, "the object")
    if not isinstance(copy.setdefault("metadata", {}), dict):
        raise ValueError("the object's metadata must be a dict, such as {'name': 'settings'}")
    return origin.with_marks_of(body, copy)


def as_object(body: Body) -> Object:
    return body if isinstance(body, Object) else Object.from_dict(wire_dict(body))


def spelling_of(body: Body, api_version: str | None, kind: str | None) -> ResourceName:
    if api_version and kind:
        if not isinstance(api_version, str) or not isinstance(kind, str):
            raise TypeError("the object's 'apiVersion' and 'kind' must be strings")
        return ResourceName.of_kind(api_version, kind)
    if official.is_model(type(body)):  # the official client leaves both unset on the items of a list
        return ResourceName.of(type(body))
    raise ValueError("the object needs 'apiVersion' and 'kind', in that spelling")
