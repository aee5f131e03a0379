"""To and from the models of the kubernetes package, which is imported only when one is asked for.

Its newer models are pydantic's. Its older ones, and those of kubernetes_asyncio, are plain classes. All list
their fields in `openapi_types` and `attribute_map`, and no package's own converter copes with another's.

Users' own models: msgspec Structs, dataclasses and pydantic models.

A field's name on the wire is what the class says it is, after its renames and aliases. None is guessed.

Refusing a class with which `to_model` would give a default although the object has the value.

A field that is simply absent from the object is no fault. It is one only if the object has the field under
another spelling, or one level further down than the class looks for it.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from datetime import UTC, date, datetime
from types import SimpleNamespace
from typing import Any, cast

import msgspec

from informer._model import rawjson
from informer._model.rawjson import Members
from informer._model.validation import split_api_version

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
    if is_model(cls):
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
    if not is_model(cls):
        _check(model, text, is_top=True)
    elif "kind" not in cls.attribute_map:  # a part of an object, such as V1ServiceSpec
        _check_level(cls, cls.attribute_map, cls.attribute_map, rawjson.members(text), is_top=True)


def _check(value: Any, text: Any, *, is_top: bool = False) -> None:
    if is_root_model(value):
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
    elif first == b"{" and (names := field_names(cls)):
        members, filled = rawjson.members(text), set[str]()
        if is_pydantic(cls):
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
    if is_pydantic(cls):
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
