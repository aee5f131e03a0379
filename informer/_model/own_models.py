"""Users' own models: msgspec Structs, dataclasses and pydantic models.

A field's name on the wire is what the class says it is, after its renames and aliases. None is guessed.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from informer._model import official, rawjson

_PLAIN = (str, int, float, type(None))

_warned: weakref.WeakSet[type] = weakref.WeakSet()


def is_own_model(value: object) -> bool:
    cls: type = type(value)
    return _wire_names(cls) is not None


def is_pydantic(cls: type) -> bool:
    return hasattr(cls, "model_dump") and hasattr(cls, "model_fields")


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


def without_nones(value: Any, wire: Any) -> Any:
    """`wire`, which is `value` as decoded JSON, less the fields of models that are None."""
    cls: type = type(value)
    if (names := _wire_names(cls)) is not None and is_pydantic(cls):
        return dump_pydantic(value, keep_nones=False)
    if isinstance(wire, list) and isinstance(value, list | tuple):
        return list(map(without_nones, value, wire))
    if isinstance(wire, dict):
        inside = value if isinstance(value, dict) else {}
        for key, each in _fields(value, names).items() if names else inside.items():
            if names and each is None:
                wire.pop(key, None)
            elif key in wire:
                wire[key] = without_nones(each, wire[key])
            elif key in ("apiVersion", "kind") and isinstance(each, str):  # left out by omit_defaults
                wire[key] = each
    return wire


def _fields(model: object, names: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(model, name, None) for name, key in names.items()}


def warn_of_missed_fields(value: Any, text: Any) -> None:
    """`value` was read from the JSON `text`. Tell of a field that it missed only by its spelling."""
    cls: type = type(value)
    first = bytes(memoryview(text)[:1])
    pairs: Iterable[tuple[Any, Any]] = ()
    if first == b"[" and isinstance(value, list | tuple):
        pairs = zip(value, rawjson.elements(text), strict=False)
    elif first == b"{" and ((names := _wire_names(cls)) or isinstance(value, dict)):
        members = rawjson.members(text)
        if names and cls not in _warned and names.values() - members.keys():
            _warn_of_lookalikes(value, names, members)
        inside = _fields(value, names) if names else value
        pairs = ((each, members[key]) for key, each in inside.items() if key in members)
    for each, part in pairs:
        if not isinstance(each, _PLAIN):
            warn_of_missed_fields(each, part)


def _warn_of_lookalikes(model: Any, names: Mapping[str, str], members: Mapping[str, Any]) -> None:
    cls = type(model)
    unread = {_letters(key): key for key in members.keys() - names.values()}
    was_set = getattr(model, "model_fields_set", ())  # pydantic has other ways to fill a field
    missed = {
        name: unread[_letters(name)]
        for name, key in names.items()
        if key not in members and name not in was_set and _letters(name) in unread
    }
    if not missed:
        return
    _warned.add(cls)
    name, key = next(iter(missed.items()))
    if is_pydantic(cls):
        remedy = f'give the field Field(alias="{key}"), or the class an alias_generator'
    elif issubclass(cls, msgspec.Struct):
        remedy = f'give the field msgspec.field(name="{key}"), or the class rename="camel"'
    else:
        remedy = f"name the field {key}"
    which = ", ".join(f"{cls.__name__}.{name} is not {key}" for name, key in missed.items())
    logging.getLogger("informer").warning(
        f"to_model left {cls.__name__}.{name} at its default, as names are never guessed ({which}): {remedy}",
        extra={"fields": {"model": cls.__name__}},
    )


def _letters(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()
