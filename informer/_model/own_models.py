"""Users' own models: msgspec Structs, dataclasses and pydantic models.

A field's name on the wire is what the class says it is, after its renames and aliases. None is guessed.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from informer._model import official


def is_own_model(value: object) -> bool:
    cls: type = type(value)
    return _wire_names(cls) is not None


def is_pydantic(cls: type) -> bool:
    return hasattr(cls, "model_dump") and hasattr(cls, "model_fields")


def is_root_model(value: object) -> bool:
    """Whether it is a pydantic RootModel, which stands for the value in its field `root`."""
    return is_pydantic(type(value)) and getattr(value, "__pydantic_root_model__", False)


def dump_pydantic(model: Any, *, keep_nones: bool) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=not keep_nones)


@functools.lru_cache(maxsize=1024)
def _wire_names(cls: Any) -> dict[str, str] | None:
    """By attribute. None if it is no such model."""
    if official.is_model(cls):
        return None
    if issubclass(cls, msgspec.Struct):
        return dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
    if is_pydantic(cls):
        aliases = {name: field.validation_alias for name, field in cls.model_fields.items()}
        return {name: alias if isinstance(alias, str) else name for name, alias in aliases.items()}
    if dataclasses.is_dataclass(cls):
        return {field.name: field.name for field in dataclasses.fields(cls)}
    return None


def field_names(cls: Any) -> dict[str, str] | None:
    """Wire names by attribute, also for an attrs class, which msgspec reads and writes inside a body."""
    if attributes := getattr(cls, "__attrs_attrs__", None):
        return {each.name: each.name for each in attributes if not each.name.startswith("_")}
    return _wire_names(cls)


def without_nones(value: Any, wire: Any) -> Any:
    """`wire`, which is `value` as decoded JSON, less the fields of models that are None."""
    cls: type = type(value)
    if (names := _wire_names(cls)) is not None and is_pydantic(cls):
        return dump_pydantic(value, keep_nones=False)
    if isinstance(wire, list) and isinstance(value, list | tuple):
        return list(map(without_nones, value, wire))
    if isinstance(wire, dict):
        inside = value if isinstance(value, dict) else {}
        for key, each in fields_of(value, names).items() if names else inside.items():
            if names and each is None:
                wire.pop(key, None)
            elif key in wire:
                wire[key] = without_nones(each, wire[key])
            elif key in ("apiVersion", "kind") and isinstance(each, str):  # left out by omit_defaults
                wire[key] = each
    return wire


def fields_of(model: object, names: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(model, name, None) for name, key in names.items()}


def pydantic_fields(model: Any) -> dict[str, Any]:
    """What a pydantic model writes, by wire name, before its serializers have run."""
    cls = type(model)
    names = {
        name: each.serialization_alias or name for name, each in cls.model_fields.items() if not each.exclude
    }
    names |= {name: each.alias or name for name, each in cls.model_computed_fields.items()}
    return fields_of(model, names) | (model.model_extra or {})
