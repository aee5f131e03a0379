"""To and from the models of the kubernetes package, which is imported only when one is asked for.

Its newer models are pydantic's. Its older ones, and those of kubernetes_asyncio, are plain classes. All list
their fields in `openapi_types` and `attribute_map`, and no package's own converter copes with another's.
"""

from __future__ import annotations

import functools
import re
import sys
from contextlib import suppress
from datetime import UTC, date, datetime
from types import SimpleNamespace
from typing import Any, cast

import msgspec

from informer._model.names import split_api_version

_MODEL_NAME = re.compile(r"(?P<prefix>[A-Z][a-z]+)?(?P<version>V\d+(?:(?:alpha|beta)\d+)?)(?P<kind>[A-Z]\w*)")
# As in "list[V1Pod]", "dict(str, V1Pod)" and "Dict[str, V1Pod]".
_CONTAINER = re.compile(r"(?:list\[|dict[(\[]str, ?)(.*).", re.IGNORECASE)
# The server takes these only with six digits after the second. The models do not say which they are.
_MICRO_TIMES = frozenset({"acquireTime", "eventTime", "lastObservedTime", "pingTime", "renewTime"})
# In a model's __dict__: the fields that the object had and the class lacks, which are written back with it.
_CARRIED = "_informer_newer_fields"


@functools.lru_cache(maxsize=1024)
def has_models(group: str) -> bool:
    """Whether the group is built in. Its name does not tell: many CRDs' groups also end in k8s.io."""
    from kubernetes import client

    if "." in group and not group.endswith(".k8s.io"):
        return False
    words = (group or "core").removesuffix(".k8s.io").split(".")
    return words == ["meta"] or hasattr(client, "".join(map(str.capitalize, words)) + "Api")


def is_model(cls: type) -> bool:
    return hasattr(cls, "openapi_types") and hasattr(cls, "attribute_map")


def kind_of_model(cls: type) -> tuple[str, str, str]:
    """The group's prefix (mostly ""), version and kind in a model's name."""
    for base in cls.__mro__:
        if is_model(base) and (name := _MODEL_NAME.fullmatch(base.__name__)):
            return name["prefix"] or "", name["version"].lower(), name["kind"]
    raise TypeError(f"{cls.__name__} is not a model of the kubernetes package, such as V1Pod")


def model_for(api_version: str, kind: str) -> type:
    from kubernetes.client import models

    group, version = split_api_version(api_version)
    name = f"{version.capitalize()}{kind}"
    prefix = (group or "core").partition(".")[0].capitalize()
    found = getattr(models, prefix + name, None) or getattr(models, name, None)
    # A class with no `kind` is a part of some other object that happens to have this name.
    if "kind" not in getattr(found, "attribute_map", ()) or not has_models(group):
        raise TypeError(
            f"the kubernetes package has no model for {kind} of {api_version}: "
            "pass to_model() a dataclass, msgspec Struct or pydantic model, or use to_dict()"
        )
    return cast(type, found)


def build_model(cls: type, text: bytes) -> Any:
    if is_model(cls):
        model = _model_of(cls, data := msgspec.json.decode(text))
        for part, _, fields in _lacking(model, data):
            vars(part)[_CARRIED] = fields
        return model
    if hasattr(cls, "model_validate_json"):
        return cls.model_validate_json(text)
    return msgspec.json.decode(text, type=cls)


def fields_lacking_in(cls: type, data: dict[str, Any]) -> list[tuple[str | int, ...]]:
    """The paths of the fields in `data` that a model of this class cannot hold, as it is older than they."""
    return [(*path, key) for _, path, fields in _lacking(_model_of(cls, data), data) for key in fields]


def _lacking(model: Any, data: dict[str, Any]) -> list[tuple[Any, tuple[str | int, ...], dict[str, Any]]]:
    """Each part of `model` that did not take all of its part of `data`, with its path and what it left."""
    found = []
    parts: list[tuple[Any, Any, tuple[str | int, ...]]] = [(model, data, ())]
    for part, fields, path in parts:  # The loop adds the inner parts to the list.
        attributes, left = _attributes_of(type(part)), {}
        for key, value in fields.items():
            held = getattr(part, attributes[key], None) if key in attributes else None
            if held is value or value is None:
                continue
            if held is None:
                left[key] = value
            elif type(value) is dict and hasattr(held, "attribute_map"):
                parts.append((held, value, (*path, key)))
            elif type(value) in (dict, list) and type(held) is type(value) and len(held) == len(value):
                for step, each in held.items() if type(held) is dict else enumerate(held):
                    if hasattr(each, "attribute_map"):
                        parts.append((each, value[step], (*path, key, step)))
        if left:
            found.append((part, path, left))
    return found


def _attributes_of(cls: Any) -> dict[str, str]:
    """A model's attributes, by wire name."""
    if hasattr(cls, "model_validate"):
        return _pydantic_attributes(cls)
    return {key: name for name, key in cls.attribute_map.items()}


@functools.lru_cache(maxsize=4096)
def _pydantic_attributes(cls: Any) -> dict[str, str]:
    """Unlike `attribute_map`, these include what a subclass has added."""
    return {
        field.serialization_alias or field.alias or name: name for name, field in cls.model_fields.items()
    }


@functools.lru_cache(maxsize=4096)
def field_model(cls: Any, key: str) -> tuple[type | None, bool]:
    """The model of the field `key`, or of its items, and whether the field is a map. KeyError if unknown."""
    declared = cls.openapi_types[{key: name for name, key in cls.attribute_map.items()}[key]]
    inside = _CONTAINER.fullmatch(declared)
    found = _class_named(cls, inside[1] if inside else declared)
    return found if found and is_model(found) else None, declared.lower().startswith("dict")


def _model_of(cls: Any, data: dict[str, Any]) -> Any:
    """The server writes null for some fields that the models require. Those become None."""
    if hasattr(cls, "from_dict"):
        with suppress(ValueError):
            return cls.from_dict(data)
    keys = {name: key for name, key in cls.attribute_map.items() if key in data}
    values = {name: _value_of(cls, cls.openapi_types[name], data[key]) for name, key in keys.items()}
    if hasattr(cls, "model_validate"):
        return _pydantic_model(cls, {keys[name]: value for name, value in values.items()})
    try:
        return cls(**values)
    except ValueError as error:
        if not any(value is None and f"`{name}`" in str(error) for name, value in values.items()):
            raise
    return cls(**values, local_vars_configuration=SimpleNamespace(client_side_validation=False))


def _pydantic_model(cls: Any, values: dict[str, Any]) -> Any:
    try:
        return cls.model_validate(values)
    except ValueError as error:
        faults = cast(Any, error).errors()  # it is pydantic's ValidationError
        # Nulls aside, a field that holds any JSON, such as a ControllerRevision's data, is typed a dict.
        if not all(each["input"] is None or each["type"] == "dict_type" for each in faults):
            raise
    return cls.model_construct(**values)


def _value_of(owner: type, declared: str | type, value: Any) -> Any:
    if value is None:
        return None
    name = declared if isinstance(declared, str) else declared.__name__
    if name in ("datetime", "date"):
        return (datetime if name == "datetime" else date).fromisoformat(value)
    if inside := _CONTAINER.fullmatch(name):
        if isinstance(value, dict):
            return {key: _value_of(owner, inside[1], each) for key, each in value.items()}
        return [_value_of(owner, inside[1], each) for each in value] if isinstance(value, list) else value
    cls = _class_named(owner, declared) if isinstance(declared, str) else declared
    return _model_of(cls, value) if cls and is_model(cls) and isinstance(value, dict) else value


@functools.lru_cache(maxsize=4096)
def _class_named(owner: type, name: str) -> type | None:
    """The model that a field of `owner` names: from the same package, or else the kubernetes package."""
    from kubernetes.client import models

    packages = [sys.modules.get(base.__module__.rpartition(".")[0]) for base in owner.__mro__]
    found = (getattr(package, name, None) for package in (*packages, models))
    return next((each for each in found if isinstance(each, type)), None)


def model_to_wire(model: Any) -> dict[str, Any]:
    """A model and the models inside it as dicts in wire spelling, without their Nones."""
    wire = dict(getattr(model, "__dict__", {}).get(_CARRIED, ()))
    for key, name in _attributes_of(type(model)).items():
        if (value := getattr(model, name)) is not None:
            wire[key] = value if type(value) is str else _field_to_wire(key, value)
    return wire


def _field_to_wire(key: str, value: Any) -> Any:
    if type(value) is list:
        return [_field_to_wire(key, each) for each in value]
    if isinstance(value, datetime) and value.tzinfo:
        return _time_text(key, value)
    return model_to_wire(value) if is_model(type(value)) else value


def _time_text(key: str, moment: datetime) -> str:
    digits = "microseconds" if key in _MICRO_TIMES else "auto"
    return moment.astimezone(UTC).isoformat(timespec=digits).replace("+00:00", "Z")
