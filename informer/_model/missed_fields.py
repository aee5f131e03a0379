"""Refusing a class with which `to_model` would give a default although the object has the value.

A field that is simply absent from the object is no fault. It is one only if the object has the field under
another spelling, or one level further down than the class looks for it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Set
from typing import Any

import msgspec

from informer._model import official, own_models, rawjson
from informer._model.rawjson import Members

HOW_FIELDS_ARE_READ = (
    "The class describes the whole object, so the fields of the spec go in a class under a field `spec`. "
    "Names are matched as they are spelled in a manifest, after the class's own renames and aliases."
)

_PLAIN = (str, int, float, type(None))
_TYPE_FIELDS = {"apiVersion", "kind"}
_COMMON_FIELDS = {*_TYPE_FIELDS, "metadata", "spec", "status"}


def check(model: Any, text: bytes) -> None:
    """`model` was read from `text`, which is a whole object."""
    cls: Any = type(model)
    if not official.is_model(cls):
        _check(model, text, is_top=True)
    elif "kind" not in cls.attribute_map:  # a part of an object, such as V1ServiceSpec
        _check_level(cls, cls.attribute_map, cls.attribute_map, rawjson.members(text), is_top=True)


def _check(value: Any, text: Any, *, is_top: bool = False) -> None:
    if own_models.is_root_model(value):
        value = value.root
    cls: type = type(value)
    first = bytes(memoryview(text)[:1])
    pairs: Iterable[tuple[Any, Any]] = ()
    if first == b"[" and isinstance(value, list | tuple | deque):
        pairs = zip(value, rawjson.elements(text), strict=False)
    elif first == b"[" and isinstance(value, Set):  # The order is lost, so one item stands for its class.
        items = {type(each): each for each in value}.values()
        pairs = ((each, part) for each in items for part in rawjson.elements(text))
    elif first == b"{" and isinstance(value, dict):
        members = rawjson.members(text)
        by_text = {str(getattr(key, "value", key)): each for key, each in value.items()}
        pairs = ((each, members[key]) for key, each in by_text.items() if key in members)
    elif first == b"{" and (names := own_models.field_names(cls)):
        members, filled = rawjson.members(text), set[str]()
        if own_models.is_pydantic(cls):
            names, filled = _pydantic_names(value, members)
        if missing := {name: key for name, key in names.items() if key not in members and name not in filled}:
            _check_spelling(cls, names, missing, members)
            _check_level(cls, names, missing, members, is_top=is_top)
        pairs = ((getattr(value, name, None), members[key]) for name, key in names.items() if key in members)
    for each, part in pairs:
        if not isinstance(each, _PLAIN):
            _check(each, part)


def _pydantic_names(model: Any, members: Members) -> tuple[dict[str, str], set[str]]:
    """The key that each field reads, and the fields that have been given a value."""
    names, filled = {}, set(model.model_fields_set)
    for name, field in type(model).model_fields.items():
        choices = getattr(field.validation_alias, "choices", [field.validation_alias or name])
        keys = [each for each in choices if isinstance(each, str)]
        if not keys:  # an AliasPath, which says exactly where to look
            continue
        if name in filled:  # perhaps by its own name, which a class can allow beside the alias
            keys.append(name)
        names[name] = next((key for key in keys if key in members), keys[0])
    return names, filled


def _check_spelling(
    cls: type, names: Mapping[str, str], missing: Mapping[str, str], members: Members
) -> None:
    unread = {_letters(key): key for key in members.keys() - names.values()}
    # A field that was renamed to a different word on purpose is not meant to read its own name.
    missed = {name: unread[_letters(key)] for name, key in missing.items() if _letters(key) in unread}
    if not missed:
        return
    key = next(iter(missed.values()))
    if own_models.is_pydantic(cls):
        remedy = f'give the field Field(alias="{key}"), or the class an alias_generator'
    elif issubclass(cls, msgspec.Struct):
        remedy = f'give the field msgspec.field(name="{key}"), or the class rename="camel"'
    else:
        remedy = f"name the field {key}"
    which = ", ".join(f"{cls.__name__}.{name} does not read {key}" for name, key in missed.items())
    raise ValueError(f"{which}, so to_model would give a default in place of the object's value: {remedy}")


def _check_level(
    cls: type, names: Mapping[str, str], missing: Mapping[str, str], members: Members, *, is_top: bool
) -> None:
    """Refuse a class that describes a section of the object, such as its spec, instead of the object."""
    reads_nothing = not (members.keys() & names.values()) - _TYPE_FIELDS
    if not is_top and not reads_nothing:
        return
    wanted = {_letters(key): name for name, key in missing.items() if key not in _COMMON_FIELDS}
    unread = members.keys() - names.values()
    for section in sorted(unread if is_top and reads_nothing else unread & {"spec"}, key="spec".__ne__):
        if bytes(memoryview(members[section])[:1]) != b"{":
            continue
        for key in rawjson.members(members[section]):
            if name := wanted.get(_letters(key)):
                raise ValueError(
                    f"{cls.__name__}.{name} does not read {section}.{key}, so to_model would give a default "
                    f"in place of the object's value: {cls.__name__} describes the {section}, so use a class "
                    f"that has a field `{section}: {cls.__name__}`"
                )


def _letters(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()
