"""What a CRD's schema does to its objects: pruning, defaults and validation. Rules in CEL are not run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import date
from typing import Any

from informer.testing._fake.kinds import Document
from informer.testing._fake.messages import StatusCause, bad_value, not_one_of, required
from informer.testing._fake.storage import clone

UNCHECKED_RULES = "FakeCluster does not run this CRD's x-kubernetes-validations; real_cluster does"

_ANYTHING: Document = {"x-kubernetes-preserve-unknown-fields": True, "nullable": True}
_INT_OR_STRING = "integer,string"
_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
}
_DATE_TIME = re.compile(
    r"(\d{4}-\d\d-\d\d)T([01]\d|2[0-3])(:[0-5]\d){2}(.\d+)?(Z|[+-]\d\d:\d\d)", re.I | re.A
)
# Finds a $ that ends a pattern, or ends one of its alternatives.
_FINAL_ANCHOR = re.compile(r"(?<!\\)\$(?=\)*(\||\Z))")
_SIZES: dict[type, tuple[str, str, str]] = {
    str: ("minLength", "maxLength", "FieldValueTooLong"),
    list: ("minItems", "maxItems", "FieldValueTooMany"),
    dict: ("minProperties", "maxProperties", "FieldValueTooMany"),
}


def child_schema(schema: Document, key: str) -> Document | None:
    """Return the schema of the field `key` of an object, or None if the schema has no such field."""
    found = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
    if found is True:
        return _ANYTHING
    return found if isinstance(found, dict) else None


def prune_and_default(
    schema: Document, value: Any, unknown: list[str], *, defaults: bool = True, keep_nulls: bool = False
) -> Any:
    """Return `value` with the schema's defaults, and without the fields that the schema lacks.

    The paths of the dropped fields are appended to `unknown`. A null that the schema does not allow is
    replaced by the field's default. With no default the field is dropped, unless `keep_nulls` is set.
    """

    def walk(schema: Document, value: Any, path: str) -> Any:
        if value is None and defaults and not schema.get("nullable"):
            value = clone(schema.get("default"))
        if isinstance(value, list):
            return [
                walk(schema.get("items", _ANYTHING), item, f"{path}[{i}]") for i, item in enumerate(value)
            ]
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
            return int(value)
        if not isinstance(value, dict):
            return value
        is_resource = not path or schema.get("x-kubernetes-embedded-resource")
        result = {}
        for key, item in value.items():
            child = child_schema(schema, key)
            if is_resource and key in ("apiVersion", "kind", "metadata"):
                result[key] = item
            elif child is not None:
                item = walk(child, item, _join(path, key))
                if item is not None or child.get("nullable") or keep_nulls:
                    result[key] = item
            elif schema.get("x-kubernetes-preserve-unknown-fields"):
                result[key] = walk(_ANYTHING, item, _join(path, key))
            else:
                unknown.append(_join(path, key))
        for key, child in schema.get("properties", {}).items():
            if defaults and key not in result and "default" in child:
                result[key] = walk(child, clone(child["default"]), _join(path, key))
        return result

    return walk(schema, value, "")


def wrong_types(schema: Document, value: Any, path: str = "") -> Iterator[str]:
    """Yield the path of each value whose JSON type is not the schema's. Any number passes as an integer."""
    expected = "number" if schema.get("type") == "integer" else schema.get("type", "")
    if value is not None and expected in _TYPES and type(value) not in _TYPES[expected]:
        yield path
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from wrong_types(child_schema(schema, key) or {}, item, _join(path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from wrong_types(schema.get("items", {}), item, f"{path}[{index}]")


def violations(schema: Document, value: Any, old: Any = None, path: str = "") -> Iterator[StatusCause]:
    """Yield each way in which `value` breaks its schema.

    `old` is the value before an update. A part that the update leaves unchanged is not checked again.
    """
    if (old is not None and value == old) or (value is None and schema.get("nullable")):
        return
    types = (int, str) if schema.get("x-kubernetes-int-or-string") else _TYPES.get(schema.get("type", ""))
    if types and type(value) not in types:
        expected = schema.get("type", _INT_OR_STRING)
        yield StatusCause(
            "FieldValueTypeInvalid", path, f"Invalid value: {path} in body must be of type {expected}"
        )
        return
    if schema.get("format") == "date-time" and isinstance(value, str) and not _is_date_time(value):
        yield StatusCause("FieldValueTypeInvalid", path, f"Invalid value: {path} in body must be a date-time")
    if "enum" in schema and value not in schema["enum"]:
        yield not_one_of(path, schema["enum"])
    yield from _bounds(schema, value, path)
    yield from _combinations(schema, value, path)
    if isinstance(value, dict):
        for key, item in value.items():
            if (child := child_schema(schema, key)) is not None:
                yield from violations(
                    child, item, old.get(key) if isinstance(old, dict) else None, _join(path, key)
                )
        yield from (required(_join(path, key)) for key in schema.get("required", ()) if key not in value)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from violations(schema.get("items", {}), item, None, f"{path}[{index}]")
        yield from _duplicates(schema, value, path)


def untyped_parts(schema: Document, path: str) -> Iterator[str]:
    """Yield the path of each part of a schema that has no `type`, although Kubernetes requires one."""
    if not any(
        map(schema.get, ("type", "x-kubernetes-int-or-string", "x-kubernetes-preserve-unknown-fields"))
    ):
        yield path
    for key, child in schema.get("properties", {}).items():
        yield from untyped_parts(child, f"{path}.properties[{key}]")
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from untyped_parts(schema[key], f"{path}.{key}")


def unfit_defaults(schema: Document, path: str) -> Iterator[StatusCause]:
    """Yield each way in which a `default` in a schema breaks the part of the schema that it belongs to.

    Like the real server, this does not look below `additionalProperties`, and accepts a value of any type
    for `x-kubernetes-int-or-string`.
    """
    if (default := schema.get("default")) is not None:
        unknown: list[str] = []
        # The default is wrapped, because at the top level `kind` and `metadata` would count as known fields.
        wrapper = {"properties": {"default": schema}}
        pruned = prune_and_default(wrapper, {"default": default}, unknown, defaults=False, keep_nulls=True)
        if unknown:
            yield bad_value(f"{path}.default", "must not have unknown fields")
        for cause in violations(schema, pruned["default"], None, f"{path}.default"):
            if not cause.message.endswith(_INT_OR_STRING):
                # The real server puts a dot before the index of an item in a default.
                yield cause._replace(field=cause.field.replace(f"{path}.default[", f"{path}.default.["))
    for key, child in schema.get("properties", {}).items():
        yield from unfit_defaults(child, f"{path}.properties[{key}]")
    if isinstance(schema.get("items"), dict):
        yield from unfit_defaults(schema["items"], f"{path}.items")


def has_unchecked_rules(part: Any) -> bool:
    """Whether a CRD, or any part of one, has rules in CEL."""
    if isinstance(part, dict):
        return "x-kubernetes-validations" in part or any(map(has_unchecked_rules, part.values()))
    return isinstance(part, list) and any(map(has_unchecked_rules, part))


def _is_date_time(text: str) -> bool:
    try:
        return bool((found := _DATE_TIME.fullmatch(text)) and date.fromisoformat(found[1]))
    except ValueError:
        return False


def _bounds(schema: Document, value: Any, path: str) -> Iterator[StatusCause]:
    """Check a value's length, pattern, minimum, maximum and multipleOf."""
    if type(value) in _SIZES:
        least, most, reason = _SIZES[type(value)]
        if len(value) < schema.get(least, 0):
            yield bad_value(path, f"{path} in body is below its {least} of {schema[least]}")
        if len(value) > schema.get(most, len(value)):
            yield StatusCause(reason, path, f"{path} in body is above its {most} of {schema[most]}")
    if isinstance(value, str) and "pattern" in schema:
        try:
            # In Go, $ does not match before a last line break, and \w and \d know only ASCII.
            pattern = _FINAL_ANCHOR.sub(r"\\Z", schema["pattern"])
            matches = re.search(pattern, value, re.ASCII) is not None
        except re.error:  # Python cannot compile some of Go's patterns, such as \p{L}. Those are not checked.
            matches = True
        if not matches:
            yield bad_value(path, f"{path} in body should match '{schema['pattern']}'")
    if type(value) in (int, float):
        for bound, sign, word in (("minimum", 1, "greater"), ("maximum", -1, "less")):
            if bound in schema:
                exclusive = schema.get(f"exclusive{bound.title()}")
                margin = (value - schema[bound]) * sign
                if margin < 0 or (exclusive and margin == 0):
                    relation = f"{word} than" if exclusive else f"{word} than or equal to"
                    yield bad_value(path, f"{path} in body should be {relation} {schema[bound]}")
        if schema.get("multipleOf") and not round(value / schema["multipleOf"], 9).is_integer():
            yield bad_value(path, f"{path} in body should be a multiple of {schema['multipleOf']}")


def _combinations(schema: Document, value: Any, path: str) -> Iterator[StatusCause]:
    """Check a value against the schema's allOf, anyOf, oneOf and not."""

    def fits(option: Document) -> bool:
        return not any(violations(option, value, None, path))

    for option in schema.get("allOf", ()):
        yield from violations(option, value, None, path)
    if "anyOf" in schema and not any(map(fits, schema["anyOf"])):
        yield bad_value(path, "must validate at least one schema (anyOf)")
    if "oneOf" in schema and sum(map(fits, schema["oneOf"])) != 1:
        yield bad_value(path, "must validate one and only one schema (oneOf)")
    if "not" in schema and fits(schema["not"]):
        yield bad_value(path, "must not validate the schema (not)")


def _duplicates(schema: Document, items: list[Any], path: str) -> Iterator[StatusCause]:
    """Yield a cause for each repeated item in a list whose x-kubernetes-list-type is set or map."""
    if schema.get("x-kubernetes-list-type") not in ("set", "map"):
        return
    keys, seen = schema.get("x-kubernetes-list-map-keys"), set()
    for index, item in enumerate(items):
        identity = repr([item.get(key) for key in keys] if keys and isinstance(item, dict) else item)
        if identity in seen:
            yield StatusCause("FieldValueDuplicate", f"{path}[{index}]", "Duplicate value")
        seen.add(identity)


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
