"""Finding the values in a body that JSON would silently turn into something else.

An error names the field and the remedy. It never shows the value, which may be Secret data.

Where a body came from, so that a write can refuse a body that would lose data.

A mark on a dict has to survive `dict(body)`, `{**body}`, `copy` and `deepcopy`, at any level. The body also
has to stay made of plain dicts and strings, which `yaml.safe_dump` and msgspec insist on. So the mark is the
identity of a key: a string that equals "uid", say, but is an object that only this module hands out. A copy
of a dict holds the same key objects, and assigning to a key keeps the key. Only a trip through text or a
pickle loses the mark.

A mark on an official model is an entry in the instance's `__dict__`, which copies and pickles keep. A user's
pydantic model might take such an entry for a field, so its `__dict__` is marked like any other dict.
"""

from __future__ import annotations

import base64
import functools
import math
import typing
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

from informer._model import models
from informer._model.rawjson import path_text

_READ_AS_PARTIAL = "_informer_partial"  # True, False, or absent if the model is not from to_model


class _KeyMark:
    """Marks a dict by replacing some of its keys with equal strings of our own."""

    def __init__(self, *keys: str) -> None:
        self._keys = {key: "".join(list(key)) for key in keys}  # join makes a new string object
        self._ids = set(map(id, self._keys.values()))

    def keys(self, keys: Iterable[str]) -> list[str]:
        return [self._keys.get(key, key) for key in keys]

    def put_on(self, fields: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.keys(fields), fields.values(), strict=True))

    def is_on(self, fields: object) -> bool:
        return isinstance(fields, Mapping) and not self._ids.isdisjoint(map(id, fields))


PARTIAL_BODY = _KeyMark("metadata")
PARTIAL_METADATA = _KeyMark("name", "uid", "resourceVersion")
_READ_WHOLE = _KeyMark("metadata")
ADOPTED = _KeyMark("controller", "blockOwnerDeletion")  # on the owner reference that `adopt` has added


def mark_model(model: object, *, partial: bool) -> None:
    """Note that `to_model` made this model. A Struct or dataclass has no place for a mark."""
    if models.is_model(type(model)):
        for each in (model, getattr(model, "metadata", None)):
            if hasattr(each, "__dict__"):
                vars(each)[_READ_AS_PARTIAL] = partial
    elif models.is_pydantic(type(model)):
        object.__setattr__(model, "__dict__", (PARTIAL_BODY if partial else _READ_WHOLE).put_on(vars(model)))


def is_from_to_model(model: object) -> bool:
    fields = getattr(model, "__dict__", {})
    return _READ_AS_PARTIAL in fields or _READ_WHOLE.is_on(fields) or PARTIAL_BODY.is_on(fields)


def mark_partial(body: dict[str, Any]) -> dict[str, Any]:
    return PARTIAL_BODY.put_on({**body, "metadata": PARTIAL_METADATA.put_on(body["metadata"])})


def has_partial_source(body: object) -> bool:
    """Whether the body or its metadata was taken from a partial Object."""
    return _is_marked(body, PARTIAL_BODY) or _is_marked(_metadata_of(body), PARTIAL_METADATA)


def is_partial_copy(body: object) -> bool:
    """Whether both were, so that the body is that Object, and not a new one that borrows a part of it."""
    return _is_marked(body, PARTIAL_BODY) and _is_marked(_metadata_of(body), PARTIAL_METADATA)


def is_adopted(body: object) -> bool:
    """Whether the body has an owner reference that `adopt` made."""
    return any(map(ADOPTED.is_on, _references_of(body)))


def with_marks_of(source: object, copy: dict[str, Any]) -> dict[str, Any]:
    """`copy`, which was made from `source` by way of JSON, with the marks that it lost on the way."""
    if _is_partial_model(source):
        return mark_partial(copy)
    if _is_marked(_metadata_of(source), PARTIAL_METADATA):
        copy["metadata"] = PARTIAL_METADATA.put_on(copy["metadata"])
    for place, reference in enumerate(_references_of(source)):
        if ADOPTED.is_on(reference):
            references = copy["metadata"]["ownerReferences"]
            references[place] = ADOPTED.put_on(references[place])
    return PARTIAL_BODY.put_on(copy) if PARTIAL_BODY.is_on(source) else copy


def _is_marked(part: object, mark: _KeyMark) -> bool:
    return mark.is_on(part) or _is_partial_model(part)


def _is_partial_model(part: object) -> bool:
    fields = getattr(part, "__dict__", None)
    return fields is not None and (bool(fields.get(_READ_AS_PARTIAL)) or PARTIAL_BODY.is_on(fields))


def _metadata_of(body: object) -> object:
    return body.get("metadata") if isinstance(body, Mapping) else getattr(body, "metadata", None)


def _references_of(body: object) -> Iterable[object]:
    metadata = _metadata_of(body) if isinstance(body, Mapping) else None
    references = metadata.get("ownerReferences") if isinstance(metadata, Mapping) else None
    return references if isinstance(references, list | tuple) else ()


_BINARY = (bytes, bytearray, memoryview)
_BINARY_TYPES = frozenset(_BINARY)
_ALWAYS_SOUND = frozenset({str, bool, type(None)})
_MASK = "**********"  # what pydantic writes in place of a secret
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19  # an integer beyond 64 bits has at least this many digits

_Path = tuple[Any, ...]


class _Place(NamedTuple):
    """Where a value is in a body."""

    path: _Path = ()
    declared_binary: bool = False  # the class that holds it has `bytes` in the type of its field
    pydantic_model: Any = None  # the outermost pydantic model round it, whose serializers write it
    depth_of_model: int = 0  # how many steps of `path` lead to that model


def is_plain(body: object, text: bytes, decoded: object) -> bool:
    """A quick test that passes ordinary bodies: they come back from JSON equal, and have no huge number."""
    try:
        is_equal = isinstance(body, dict | list) and body == decoded
    except RecursionError:
        return False
    return is_equal and _LONG_NUMBER not in text.translate(_DIGITS_AS_ZEROS)


def check(body: object, *, skip: type) -> None:
    """Raise for the first value that would not be stored as it was meant. Instances of `skip` are sound."""
    pending, seen = [(body, _Place())], {}
    while pending:  # A loop, since a body can be nested more deeply than Python recurses.
        value, place = pending.pop()
        if id(value) in seen or (type(value) not in (dict, list) and isinstance(value, skip)):
            continue
        if (parts := _parts_of(value, place)) is None:
            _check_value(value.value if isinstance(value, Enum) else value, place, body)
        else:
            seen[id(value)] = value  # A body may contain itself.
            pending += reversed(parts)


def _parts_of(value: Any, place: _Place) -> list[tuple[Any, _Place]] | None:
    """What a container or a model holds, less what is plainly sound. None for any other value."""
    cls: type = type(value)
    path, declared, model, depth = place
    binary_keys: Set[str] | None = None
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, list | tuple):
        items = enumerate(value)
    elif cls is not dict and models.is_model(cls):
        items, declared = models.model_to_wire(value).items(), False
    elif cls is dict or isinstance(value, Mapping):
        if not _BINARY_TYPES.isdisjoint(map(type, value)):
            raise TypeError(f"{_field_at(path)} has a key that is bytes: make it a string with .decode()")
        items = value.items()
    elif isinstance(value, Set | deque):
        items = enumerate(value)
    elif models.is_pydantic(cls):
        if model is None:
            model, depth = value, len(path)
        if models.is_root_model(value):
            return [(value.root, _Place(path, False, model, depth))]
        items = models.pydantic_fields(value).items()
    elif (names := models.field_names(cls)) is not None:
        items, binary_keys = models.fields_of(value, names).items(), _binary_keys(cls)
    else:
        return None
    return [
        (each, _Place((*path, key), declared if binary_keys is None else key in binary_keys, model, depth))
        for key, each in items
        if type(each) not in _ALWAYS_SOUND and not (type(each) is int and each.bit_length() < 64)
    ]


def _check_value(value: Any, place: _Place, body: object) -> None:
    if isinstance(value, _BINARY):
        if not _is_meant_as_bytes(bytes(value), place, body):
            raise TypeError(
                f"{_field_at(place.path)} is {type(value).__name__}, which JSON cannot hold: pass a string. "
                "Add .decode() to text and to the result of base64.b64encode(), and write other binary data "
                "as base64.b64encode(data).decode()"
            )
    elif hasattr(type(value), "get_secret_value"):
        masks = [each for each in (_MASK, str(value)) if each not in ("", value.get_secret_value())]
        if _is_written_as(place, masks):
            raise TypeError(
                f"{_field_at(place.path)} is a {type(value).__name__}, which is written as asterisks: "
                "pass its get_secret_value(), or give the model a field_serializer that returns that"
            )
    elif isinstance(value, float | Decimal):
        is_finite = value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)
        if not is_finite and _is_written_as(place, [None, str(value), "Infinity", "-Infinity", "NaN"]):
            raise ValueError(
                f"{_field_at(place.path)} is not a finite number, and JSON has no others: "
                "pass a finite number or a string, or leave the field out"
            )
    elif isinstance(value, int) and _would_be_rounded(value) and _is_written_as(place, [value]):
        raise ValueError(
            f"{_field_at(place.path)} is an integer beyond 64 bits, which the server would round: "
            "pass a string"
        )


def _is_meant_as_bytes(data: bytes, place: _Place, body: object) -> bool:
    """Whether a model's class says how to write these bytes, in the way that `to_model` reads them."""
    if place.pydantic_model is not None:
        # Unless its class says otherwise, pydantic reads and writes bytes as their text, with no base64.
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return not _is_written_as(place, [])
        is_read = is_from_to_model(place.pydantic_model)
        return is_read or not _is_written_as(place, [text] if text else [])
    # msgspec reads and writes a field that is declared as bytes in base64, which is wrong for a text field.
    kind = body.get("kind") if isinstance(body, Mapping) else getattr(body, "kind", None)
    holds_text = "stringData" in place.path or (kind == "ConfigMap" and place.path[:1] == ("data",))
    return place.declared_binary and not holds_text and not _is_text_in_base64(data)


def _is_text_in_base64(data: bytes) -> bool:
    """Raw data is hardly ever valid base64 of readable text, so such bytes have been encoded already."""
    try:
        decoded = base64.b64decode(data.replace(b"\n", b""), altchars=b"-_", validate=True).decode()
    except ValueError:
        return False
    return bool(decoded) and "".join(decoded.split()).isprintable()


def _would_be_rounded(number: int) -> bool:
    """The server keeps such a number as a float. One that it has itself sent comes through unchanged."""
    return not -(2**63) <= number < 2**63 and Decimal(repr(float(Decimal(number)))) != number


def _is_written_as(place: _Place, wrong: list[Any]) -> bool:
    """False if a pydantic model has a serializer that writes something better than `wrong` for this place."""
    if place.pydantic_model is None:
        return True
    try:
        written = models.dump_pydantic(place.pydantic_model, keep_nones=True)
    except ValueError:
        return True
    for step in place.path[place.depth_of_model :]:
        try:
            written = written[step] if isinstance(written, dict | list) else written
        except (LookupError, TypeError):
            break  # A serializer has changed the shape, so look through all that is left.
    return any(leaf in wrong or (isinstance(leaf, float) and str(leaf) in wrong) for leaf in _leaves(written))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


@functools.lru_cache(maxsize=1024)
def _binary_keys(cls: Any) -> frozenset[str]:
    """The wire names of the fields whose declared type mentions bytes, as in `dict[str, bytes]`."""

    def mentions_bytes(hint: Any) -> bool:
        return hint in _BINARY or any(map(mentions_bytes, typing.get_args(hint)))

    try:
        hints = typing.get_type_hints(cls)
    except (NameError, TypeError):  # msgspec could not read such a class either
        return frozenset()
    names = models.field_names(cls) or {}
    return frozenset(key for name, key in names.items() if mentions_bytes(hints.get(name)))


def _field_at(path: _Path) -> str:
    return path_text(path) or "the body"
