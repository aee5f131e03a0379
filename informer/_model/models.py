"""Converting between JSON and model classes. There are two sorts of model.

An official model is a class such as V1Pod, from the kubernetes package or from kubernetes_asyncio. The newer
ones are pydantic models, and the older ones are plain classes. All of them list their fields in
`openapi_types` and `attribute_map`. The conversion is done here, because neither package's converter can
handle the other's models. The kubernetes package is slow to import, so it is imported only when needed.

An own model is a user's msgspec Struct, dataclass or pydantic model. The wire name of a field, which is its
name in the JSON, is whatever the class declares through renames and aliases. It is never guessed.

After `to_model`, `check_no_field_was_missed` refuses a class that would silently give a default in place of a
value that the object has.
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
# Group 1 is the type of the items in "list[V1Pod]", "dict(str, V1Pod)" and "Dict[str, V1Pod]".
_CONTAINER = re.compile(r"(?:list\[|dict[(\[]str, ?)(.*).", re.IGNORECASE)
# The server accepts these time fields only with exactly six decimal places. They are listed here, because the
# kubernetes package's models give them the same type as any other time.
_MICRO_TIMES = frozenset({"acquireTime", "eventTime", "lastObservedTime", "pingTime", "renewTime"})
# Under this key, a model's __dict__ holds the object's fields that the model's class is too old to have.
# Those fields are written back with the model, so that an update does not erase them.
_CARRIED = "_informer_newer_fields"


# Official models


@functools.lru_cache(maxsize=1024)
def has_models(group: str) -> bool:
    """Whether the kubernetes package has models for this API group.

    The suffix ".k8s.io" is not enough to tell, because the groups of many CRDs have that suffix too.
    """
    from kubernetes import client

    if "." in group and not group.endswith(".k8s.io"):
        return False
    words = (group or "core").removesuffix(".k8s.io").split(".")
    return words == ["meta"] or hasattr(client, "".join(map(str.capitalize, words)) + "Api")


def is_model(cls: type) -> bool:
    """Whether `cls` is an official model, such as V1Pod."""
    return hasattr(cls, "openapi_types") and hasattr(cls, "attribute_map")


def kind_of_model(cls: type) -> tuple[str, str, str]:
    """Split a model's name, such as CoreV1Event, into group prefix, version and kind. Most have no prefix."""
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
    # A class with no `kind` field models only a part of some object, and has this name by coincidence.
    if "kind" not in getattr(found, "attribute_map", ()) or not has_models(group):
        raise TypeError(
            f"the kubernetes package has no model for {kind} of {api_version}: "
            "pass to_model() a dataclass, msgspec Struct or pydantic model, or use to_dict()"
        )
    return cast(type, found)


def build_model(cls: type, text: bytes) -> Any:
    """Make an instance of `cls` from an object's JSON. `cls` is a class like V1Pod, or a user's class."""
    if is_model(cls):
        model = _model_of(cls, data := msgspec.json.decode(text))
        for part, _, fields in _lacking(model, data):
            vars(part)[_CARRIED] = fields
        return model
    if hasattr(cls, "model_validate_json"):
        return cls.model_validate_json(text)
    return msgspec.json.decode(text, type=cls)


def fields_lacking_in(cls: type, data: dict[str, Any]) -> list[tuple[str | int, ...]]:
    """Return the path of each field in `data` that the official model `cls` is too old to have."""
    return [(*path, key) for _, path, fields in _lacking(_model_of(cls, data), data) for key in fields]


def _lacking(model: Any, data: dict[str, Any]) -> list[tuple[Any, tuple[str | int, ...], dict[str, Any]]]:
    """Find the fields of `data` that were dropped when `model` was built from it.

    Each result is a tuple of three: the model that dropped fields, the path to that model, and the dropped
    fields. The model is either `model` itself or a model nested in it.
    """
    found = []
    parts: list[tuple[Any, Any, tuple[str | int, ...]]] = [(model, data, ())]
    for part, fields, path in parts:  # The loop appends nested models to `parts`, and so visits them too.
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
    """Map the JSON name of each field of an official model to the name of its Python attribute."""
    if hasattr(cls, "model_validate"):
        return _pydantic_attributes(cls)
    return {key: name for name, key in cls.attribute_map.items()}


@functools.lru_cache(maxsize=4096)
def _pydantic_attributes(cls: Any) -> dict[str, str]:
    """Map JSON names to attribute names. Unlike `attribute_map`, this includes the fields of a subclass."""
    return {
        field.serialization_alias or field.alias or name: name for name, field in cls.model_fields.items()
    }


@functools.lru_cache(maxsize=4096)
def field_model(cls: Any, key: str) -> tuple[type | None, bool]:
    """Return the model class of the field `key` of `cls`, and whether that field is a map.

    For a list or a map, the class is that of the items. The class is None if the values are not models.
    Raises KeyError if `cls` has no such field.
    """
    declared = cls.openapi_types[{key: name for name, key in cls.attribute_map.items()}[key]]
    inside = _CONTAINER.fullmatch(declared)
    found = _class_named(cls, inside[1] if inside else declared)
    return found if found and is_model(found) else None, declared.lower().startswith("dict")


def _model_of(cls: Any, data: dict[str, Any]) -> Any:
    """Build the official model `cls` from `data`.

    The server sends null for some fields that the models require. The model's validation is then bypassed,
    and those fields become None.
    """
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
        faults = cast(Any, error).errors()  # The error is pydantic's ValidationError.
        # Ignore two validation errors that come from mistakes in the model's class, and not in the data. One
        # is a null in a required field. The other is a field that is typed as a dict but may hold any JSON,
        # such as a ControllerRevision's data.
        if not all(each["input"] is None or each["type"] == "dict_type" for each in faults):
            raise
    return cls.model_construct(**values)


def _value_of(owner: type, declared: str | type, value: Any) -> Any:
    """Convert a JSON value to the type that the model class `owner` has declared for its field."""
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
    """Find the class `name` in the package of the model `owner`, or else in the kubernetes package."""
    from kubernetes.client import models

    packages = [sys.modules.get(base.__module__.rpartition(".")[0]) for base in owner.__mro__]
    found = (getattr(package, name, None) for package in (*packages, models))
    return next((each for each in found if isinstance(each, type)), None)


def model_to_wire(model: Any) -> dict[str, Any]:
    """Convert an official model into nested dicts with the JSON field names. None values are left out."""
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


# Users' own models


def is_own_model(value: object) -> bool:
    """Whether `value` is a msgspec Struct, a dataclass or a pydantic model, and not an official model."""
    cls: type = type(value)
    return _wire_names(cls) is not None


def is_pydantic(cls: type) -> bool:
    return hasattr(cls, "model_dump") and hasattr(cls, "model_fields")


def is_root_model(value: object) -> bool:
    """Whether `value` is a pydantic RootModel, which is written as the value in its field `root`."""
    return is_pydantic(type(value)) and getattr(value, "__pydantic_root_model__", False)


def dump_pydantic(model: Any, *, keep_nones: bool) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=not keep_nones)


@functools.lru_cache(maxsize=1024)
def _wire_names(cls: Any) -> dict[str, str] | None:
    """Map each attribute of a msgspec Struct, a dataclass or a pydantic model to its JSON name.

    Return None for any other class, and for the kubernetes package's models, such as V1Pod.
    """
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
    """Map each attribute of `cls` to its JSON name, or return None if `cls` is not a user's model.

    An attrs class counts as a model here, because msgspec reads and writes one that is nested in a body.
    """
    if attributes := getattr(cls, "__attrs_attrs__", None):
        return {each.name: each.name for each in attributes if not each.name.startswith("_")}
    return _wire_names(cls)


def without_nones(value: Any, wire: Any) -> Any:
    """Remove the model fields that are None from `wire`, which is `value` converted to dicts and lists.

    A None in a plain dict is kept.
    """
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
            elif key in ("apiVersion", "kind") and isinstance(each, str):
                # A Struct with omit_defaults has left the field out, but the server needs it.
                wire[key] = each
    return wire


def fields_of(model: object, names: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(model, name, None) for name, key in names.items()}


def pydantic_fields(model: Any) -> dict[str, Any]:
    """Return the values that a pydantic model writes, by JSON name, before its serializers change them."""
    cls = type(model)
    names = {
        name: each.serialization_alias or name for name, each in cls.model_fields.items() if not each.exclude
    }
    names |= {name: each.alias or name for name, each in cls.model_computed_fields.items()}
    return fields_of(model, names) | (model.model_extra or {})


# Checking that a model has read the object's fields

HOW_FIELDS_ARE_READ = (
    "The class describes the whole object, so the fields of the spec go in a class under a field `spec`. "
    "Names are matched as they are spelled in a manifest, after the class's own renames and aliases."
)

_PLAIN = (str, int, float, type(None))
_TYPE_FIELDS = {"apiVersion", "kind"}
_COMMON_FIELDS = {*_TYPE_FIELDS, "metadata", "spec", "status"}


def check_no_field_was_missed(model: Any, text: bytes) -> None:
    """Raise ValueError if `model`, which was read from the object `text`, has a default in place of a value.

    A field that the object simply lacks is fine. This raises only if the object has the field under another
    spelling, or one level deeper than the class expects.
    """
    cls: Any = type(model)
    if not is_model(cls):
        _check(model, text, is_top=True)
    elif "kind" not in cls.attribute_map:  # The class models only a part of an object, as V1ServiceSpec does.
        _check_level(cls, cls.attribute_map, cls.attribute_map, rawjson.members(text), is_top=True)


def _check(value: Any, text: Any, *, is_top: bool = False) -> None:
    """Raise if `value`, or a model nested in it, missed a field of the JSON `text` that it was read from."""
    if is_root_model(value):
        value = value.root
    cls: type = type(value)
    first = bytes(memoryview(text)[:1])
    pairs: Iterable[tuple[Any, Any]] = ()
    if first == b"[" and isinstance(value, list | tuple | deque):
        pairs = zip(value, rawjson.elements(text), strict=False)
    elif first == b"[" and isinstance(value, Set):
        # A set has lost the array's order. So compare one item of each class with every element of the array.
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
    """Return the JSON key that each field of `model` reads, and the names of the fields that got a value."""
    names, filled = {}, set(model.model_fields_set)
    for name, field in type(model).model_fields.items():
        choices = getattr(field.validation_alias, "choices", [field.validation_alias or name])
        keys = [each for each in choices if isinstance(each, str)]
        if not keys:  # The field has an AliasPath, which says exactly where to look, so it needs no check.
            continue
        if name in filled:  # A class can allow a field to be filled by its own name as well as by its alias.
            keys.append(name)
        names[name] = next((key for key in keys if key in members), keys[0])
    return names, filled


def _check_spelling(
    cls: type, names: Mapping[str, str], missing: Mapping[str, str], members: Members
) -> None:
    """Raise if a field in `missing` matches an unread key of the object, apart from case, "_" and "-"."""
    unread = {_letters(key): key for key in members.keys() - names.values()}
    # Compare each field's JSON name, and not its attribute name. A field may have been renamed on purpose.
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
