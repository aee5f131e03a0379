"""What callers pass for an object: an Object, a dict or an official model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, TypeAlias

from informer._model import official, rawjson
from informer._model.object import Object, to_wire_json
from informer._model.resource import ResourceName


class Model(Protocol):
    """A model of the kubernetes package."""

    attribute_map: ClassVar[dict[str, str]]


Body: TypeAlias = Mapping[str, Any] | Model


def wire_dict(body: Body) -> dict[str, Any]:
    """A private copy in wire spelling, which always has `metadata`."""
    if isinstance(body, Object):
        return body.to_dict()
    if not isinstance(body, Mapping) and not official.is_model(type(body)):
        raise TypeError(f"expected an Object, a dict or an official model, not {type(body).__name__}")
    copy: dict[str, Any] = rawjson.decode(to_wire_json(body))
    if not isinstance(copy.setdefault("metadata", {}), dict):
        raise ValueError("the object's metadata must be a dict, such as {'name': 'settings'}")
    return copy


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
