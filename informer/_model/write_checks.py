"""Two checks that stop a write from silently storing something other than what the program meant.

The first check is about where a body came from. A body that was copied from a partial Object (one that is
metadata-only or transformed), or made by `adopt`, is unsafe in some writes. Such a body is marked when it is
made, and the Client looks for the mark before it writes.

A mark on a dict has to survive `dict(body)`, `{**body}`, `copy` and `deepcopy`. The body must also stay made
of plain dicts and strings, because `yaml.safe_dump` and msgspec accept nothing else. So the mark is the
identity of a key: a string that equals "uid", say, but is a separate object that only this module hands out.
A copy of a dict holds the same key objects, and assigning to a key keeps the key object. The mark is lost
only if the dict is serialised or pickled.

A mark on an official model is an extra entry in the instance's `__dict__`, which copies and pickles keep. A
user's pydantic model might take an extra entry for a field, so its `__dict__` is marked like any other dict.

The second check is about the values in a body. JSON would silently change bytes, NaN and very large integers,
for example. `check_values` finds such a value. Its error names the field, and never shows the value, which
may be Secret data.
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

# Where a body came from

# Under this key, an official model's __dict__ says whether `to_model` made the model from a metadata-only or
# transformed Object. A model that did not come from `to_model` lacks the key.
_READ_AS_PARTIAL = "_informer_partial"


class _KeyMark:
    """Marks a dict by replacing some of its keys with equal strings that are recognised by their identity."""

    def __init__(self, *keys: str) -> None:
        self._keys = {key: "".join(list(key)) for key in keys}  # join() makes a new string object.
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
ADOPTED = _KeyMark("controller", "blockOwnerDeletion")  # Identifies an owner reference that `adopt` added.


def mark_model(model: object, *, partial: bool) -> None:
    """Record in `model` that `to_model` made it, and whether from a metadata-only or transformed Object.

    Nothing is recorded in a msgspec Struct or a dataclass.
    """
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
    """Whether the body or its metadata was taken from a metadata-only or transformed Object."""
    return _is_marked(body, PARTIAL_BODY) or _is_marked(_metadata_of(body), PARTIAL_METADATA)


def is_partial_copy(body: object) -> bool:
    """Whether both the body and its metadata were taken from a metadata-only or transformed Object.

    Such a body is a copy of that Object, and not a new object that only borrows a part of it.
    """
    return _is_marked(body, PARTIAL_BODY) and _is_marked(_metadata_of(body), PARTIAL_METADATA)


def adopted_references(body: object) -> list[Any]:
    """Return the body's owner references that `adopt` made."""
    return list(filter(ADOPTED.is_on, _references_of(body)))


def with_marks_of(source: object, copy: dict[str, Any]) -> dict[str, Any]:
    """Return `copy` with the hidden marks that record where the body `source` came from.

    The marks show that a body came from `adopt`, or from a metadata-only or transformed Object. `copy` was
    made from `source` through JSON, which loses them.
    """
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


# The values in a body

_BINARY = (bytes, bytearray, memoryview)
_BINARY_TYPES = frozenset(_BINARY)
_ALWAYS_SAFE = frozenset({str, bool, type(None)})
_MASK = "**********"  # pydantic writes this in place of a SecretStr.
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19  # An integer that does not fit in 64 bits has at least this many digits.

_Path = tuple[Any, ...]


class _Place(NamedTuple):
    """Where a value is in a body."""

    path: _Path = ()
    declared_binary: bool = False  # True if the value is in a model's field whose type mentions `bytes`.
    pydantic_model: Any = None  # The outermost pydantic model that contains the value, and so serialises it.
    depth_of_model: int = 0  # How many steps of `path` lead to `pydantic_model`.


def is_plain(body: object, text: bytes, decoded: object) -> bool:
    """Whether `body` is so ordinary that the slower `check_values` can be skipped.

    `text` is the body as JSON, and `decoded` is that text decoded again. An ordinary body equals `decoded`,
    and has no run of digits that is long enough to be an integer beyond 64 bits.
    """
    try:
        is_equal = isinstance(body, dict | list) and body == decoded
    except RecursionError:
        return False
    return is_equal and _LONG_NUMBER not in text.translate(_DIGITS_AS_ZEROS)


def check_values(body: object, *, skip: type) -> None:
    """Raise for the first value in `body` that JSON would change. Instances of `skip` are not looked into."""
    pending, seen = [(body, _Place())], {}
    while pending:  # Do not recurse, because a body can be nested more deeply than Python's recursion limit.
        value, place = pending.pop()
        if id(value) in seen or (type(value) not in (dict, list) and isinstance(value, skip)):
            continue
        if (parts := _parts_of(value, place)) is None:
            _check_value(value.value if isinstance(value, Enum) else value, place, body)
        else:
            seen[id(value)] = value  # Remember each container, because a body may contain itself.
            pending += reversed(parts)


def _parts_of(value: Any, place: _Place) -> list[tuple[Any, _Place]] | None:
    """Return the values inside a container or a model, each with its place. Return None for any other value.

    Strings, bools, None and small integers are left out, because JSON never changes them.
    """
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
        if type(each) not in _ALWAYS_SAFE and not (type(each) is int and each.bit_length() < 64)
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
    """Whether these bytes are safe to write, because the model that holds them defines their encoding."""
    if place.pydantic_model is not None:
        # By default, pydantic writes bytes as plain text, where Kubernetes expects base64. That is safe only
        # if `to_model` read the bytes in the same way, or if a serializer of the class encodes them.
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return not _is_written_as(place, [])
        is_read = is_from_to_model(place.pydantic_model)
        return is_read or not _is_written_as(place, [text] if text else [])
    # msgspec writes a field that is declared as bytes in base64. That is wrong for a field in which
    # Kubernetes expects plain text, and for bytes that are base64 already.
    kind = body.get("kind") if isinstance(body, Mapping) else getattr(body, "kind", None)
    holds_text = "stringData" in place.path or (kind == "ConfigMap" and place.path[:1] == ("data",))
    return place.declared_binary and not holds_text and not _is_text_in_base64(data)


def _is_text_in_base64(data: bytes) -> bool:
    """Whether `data` is the base64 of readable text. That hardly ever happens by chance."""
    try:
        decoded = base64.b64decode(data.replace(b"\n", b""), altchars=b"-_", validate=True).decode()
    except ValueError:
        return False
    return bool(decoded) and "".join(decoded.split()).isprintable()


def _would_be_rounded(number: int) -> bool:
    """Whether the server would change `number`. The server stores an integer beyond 64 bits as a float.

    A large number that came from the server has been rounded already, and so passes.
    """
    return not -(2**63) <= number < 2**63 and Decimal(repr(float(Decimal(number)))) != number


def _is_written_as(place: _Place, wrong: list[Any]) -> bool:
    """Whether the value at `place` would end up in the JSON as one of the values in `wrong`.

    Outside a pydantic model, the answer is always True. Inside one, a custom serializer may write something
    else, so the model is serialised to find out.
    """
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
            break  # A serializer has changed the structure, so search all of the part reached so far.
    return any(leaf in wrong or (isinstance(leaf, float) and str(leaf) in wrong) for leaf in _leaves(written))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


@functools.lru_cache(maxsize=1024)
def _binary_keys(cls: Any) -> frozenset[str]:
    """The JSON names of the fields whose declared type mentions bytes, as in `dict[str, bytes]`."""

    def mentions_bytes(hint: Any) -> bool:
        return hint in _BINARY or any(map(mentions_bytes, typing.get_args(hint)))

    try:
        hints = typing.get_type_hints(cls)
    except (NameError, TypeError):  # msgspec cannot resolve this class's type hints either.
        return frozenset()
    names = models.field_names(cls) or {}
    return frozenset(key for name, key in names.items() if mentions_bytes(hints.get(name)))


def _field_at(path: _Path) -> str:
    return path_text(path) or "the body"
