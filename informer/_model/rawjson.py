"""Splitting JSON into its members without building them.

msgspec recurses, and gives up at about a thousand levels. The API server stores objects ten times as
deep, and one of those must not stop an informer, so a slower scanner with no recursion stands behind it.
msgspec also refuses text that is not valid Unicode. The server stores that too, and `mend` repairs it.

The few fields of the metadata that are parsed for every object, and repairing objects that are odd.

Paths to fields, such as `spec.containers[*].image`, and reading one out of JSON bytes.

Keys often have dots, as in `data.app.conf`. So where a path that is written with dots finds nothing, the rest
of the path is tried as one key, in each map on the way.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, TypeAlias, TypedDict

import msgspec
from msgspec import Raw

from informer._model.errors import printable

MAX_NESTING = 12_000  # the API server refuses more than 10,000

Members = dict[str, Raw]

_decode_members = msgspec.json.Decoder(Members).decode
_decode_elements = msgspec.json.Decoder(list[Raw]).decode
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{},:]', re.DOTALL)
_CLOSER = dict(zip(b"[{", b"]}", strict=True))
# An escaped backslash or a whole surrogate pair, which stay; or, as group 1, half a pair.
_SURROGATE = re.compile(
    rb"\\(?:\\|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # as the "surrogateescape" handler decodes one
_REPLACEMENT = rb"\uFFFD"  # Go writes its escapes in lower case, so this one shows where we mended


class Malformed(ValueError):
    """The bytes are not the JSON that was expected. The message never quotes them."""


class Mended(dict[str, Raw]):
    """The members of an object in which `mend` has replaced something."""


def mend(text: bytes) -> bytes:
    """Put U+FFFD for half a surrogate pair and for each byte that is not UTF-8, as Go's decoder does."""
    if not is_utf8(text):
        decoded = text.decode(errors="surrogateescape")
        text = _BAD_BYTE.sub(lambda _: _REPLACEMENT.decode(), decoded).encode()
    return _SURROGATE.sub(lambda found: _REPLACEMENT if found[1] else found[0], text)


def is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False


def members(text: bytes | memoryview | Raw) -> Members:
    """The members of a JSON object. They point into `text`, and keep all of it alive."""
    try:
        return _decode_members(text)
    except (ValueError, RecursionError):
        pass
    mended = mend(original := bytes(text))
    try:
        found = _decode_members(mended)
    except RecursionError:
        found = _deep_members(mended)
    except ValueError as error:
        raise malformed(error) from None
    return found if mended == original else Mended(found)


def mended_members(part: bytes) -> Members:
    """`members` of one part of a text that may have been mended as a whole."""
    return Mended(members(part)) if _REPLACEMENT in part else members(part)


def elements(text: Raw) -> list[Raw]:
    """The elements of a JSON array."""
    try:
        return _decode_elements(text)
    except RecursionError:
        return _deep_elements(text)
    except ValueError as error:
        raise malformed(error) from None


def decode(text: bytes | Raw) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise malformed(error) from None


def malformed(error: Exception) -> Malformed:
    if isinstance(error, RecursionError):
        return Malformed("the JSON is nested too deeply for Python to build it")
    return Malformed(str(error) if isinstance(error, msgspec.MsgspecError) else "the JSON is not UTF-8")


def _deep_members(text: bytes | memoryview | Raw) -> Members:
    parts = list(_split(text, b"{}", b":,"))
    names = [decode(name) for name in parts[::2]]
    if len(parts) % 2 or not all(isinstance(name, str) for name in names):
        raise Malformed("an object has a member with no name")
    return dict(zip(names, parts[1::2], strict=True))


def _deep_elements(text: Raw) -> list[Raw]:
    return list(_split(text, b"[]", b","))


def _split(text: bytes | memoryview | Raw, brackets: bytes, separators: bytes) -> Iterator[Raw]:
    """What stands between the outermost separators. Inside each part, only the brackets are checked."""
    data = bytes(text).strip()
    if data[:1] + data[-1:] != brackets:
        raise Malformed("the JSON is cut short or of the wrong type")
    closers = bytearray()
    expected = itertools.cycle(separators)
    start = 1
    for token in _TOKEN.finditer(data):
        first = data[token.start()]
        if first in _CLOSER:
            closers.append(_CLOSER[first])
            if len(closers) > MAX_NESTING:
                raise Malformed(f"the JSON is nested deeper than the limit of {MAX_NESTING} levels")
        elif first in b"]}" and first != closers.pop():
            break
        if not closers or (len(closers) == 1 and first in b",:"):
            part = data[start : token.start()].strip()
            is_empty_container = start == 1 and not closers
            if (closers and first != next(expected)) or not (part or is_empty_container):
                raise Malformed("the JSON has a ',' or ':' out of place")
            if part:
                yield Raw(part)
            start = token.end()
        if not closers:
            break
    if closers or start != len(data):
        raise Malformed("the JSON's brackets do not match")


_encode = msgspec.json.encode


class Head(msgspec.Struct, rename="camel", gc=False):
    """The part of the metadata that is parsed for every object."""

    name: str = ""
    namespace: str | None = None
    uid: str | None = None
    resource_version: str | None = None
    generation: int | None = None
    deletion_timestamp: str | None = None


decode_head = msgspec.json.Decoder(Head).decode
_FIELD_TYPES = {field.encode_name: field.type for field in msgspec.structs.fields(Head)}


def head_of(metadata: Members) -> Head:
    """Slower than `decode_head`, but it does not look at the other fields, which may be nested too deeply."""
    try:
        return decode_head(_encode({name: metadata[name] for name in _FIELD_TYPES if name in metadata}))
    except (ValueError, RecursionError) as error:
        raise malformed(error) from None


def repair(fields: Members) -> tuple[Members, list[str]]:
    """Members of which an Object can be built, and the fields of the metadata that were dropped for that."""
    fields = members(mend(_encode(fields)))
    if "metadata" not in fields:
        raise Malformed("it has no metadata")
    metadata, dropped = members(fields["metadata"]), []
    for name, right_type in _FIELD_TYPES.items():
        try:
            if name in metadata:
                msgspec.json.decode(metadata[name], type=right_type)
        except (ValueError, RecursionError):
            dropped.append(name)
            del metadata[name]
    return {**fields, "metadata": msgspec.Raw(_encode(metadata))}, dropped


FieldPath: TypeAlias = str | tuple[str | int, ...]

MISSING: Any = object()
_EACH = "[*]"
_MAX_STEPS = 64
_STRING_MAPS = (("metadata", "labels"), ("metadata", "annotations"))
_make_typed_dict: Any = TypedDict
_STEP = re.compile(
    r"""\.(?P<key>[^.\[\]]+) | (?P<each>\[\*\])
        | \[ (?: (?P<index>-?[0-9]{1,18}) | "(?P<double>[^"]*)" | '(?P<single>[^']*)' ) \]""",
    re.VERBOSE,
)


class CompiledPath:
    """A parsed path, with a decoder that builds what lies on it and skips the rest."""

    __slots__ = ("_decode", "_last_keys", "_only_keys", "steps")

    def __init__(self, steps: tuple[str | int, ...], last_keys: dict[int, str]) -> None:
        self.steps = steps
        self._last_keys = last_keys  # by position: the key that may stand for all the steps from there on
        self._only_keys = all(isinstance(step, str) and step != _EACH for step in steps)
        shape: Any = Any
        for position, step in reversed(list(enumerate(steps))):
            if isinstance(step, int) or step == _EACH:
                shape = list[shape]
            else:
                last_key = {last_keys[position]: Any} if position in last_keys else {}
                shape = _make_typed_dict("Step", {step: shape, **last_key}, total=False)
        self._decode = msgspec.json.Decoder(shape).decode

    def read(self, text: bytes) -> Any:
        """The value at this path, or MISSING."""
        try:
            value = self._decode(text)
        except (msgspec.ValidationError, RecursionError):
            # Something on the way has another type than the path expects, or a neighbour is very deep.
            return self.walk(msgspec.Raw(text))
        if not self._only_keys:
            return self.walk(value)
        found = value
        for step in self.steps:  # the decoder has made sure that each is taken from a dict
            if (found := found.get(step, MISSING)) is MISSING:
                return self.walk(value) if self._last_keys else MISSING
        return found

    def walk(self, value: Any, start: int = 0) -> Any:
        """Take the steps from `start` on. `value` is decoded, or Raw, which is opened one level at a time."""
        steps, under_last_key = self.steps, MISSING
        for position in range(start, len(steps)):
            step = steps[position]
            if type(value) is msgspec.Raw:
                value = _open(value)
            if isinstance(step, int):
                if not isinstance(value, list) or not -len(value) <= step < len(value):
                    return MISSING
                value = value[step]
            elif step == _EACH:
                if not isinstance(value, list):
                    return MISSING
                found = [each for item in value if (each := self.walk(item, position + 1)) is not MISSING]
                return [leaf for each in found for leaf in each] if _EACH in steps[position + 1 :] else found
            elif isinstance(value, dict):
                if position in self._last_keys:
                    under_last_key = value.get(self._last_keys[position], under_last_key)
                if (value := value.get(step, MISSING)) is MISSING:
                    value = under_last_key
                    break
            else:
                value = under_last_key
                break
        return decode(value) if type(value) is msgspec.Raw else value


def _open(text: msgspec.Raw) -> Any:
    first = bytes(memoryview(text)[:1])
    return members(text) if first == b"{" else elements(text) if first == b"[" else None


def path_text(steps: tuple[object, ...]) -> str:
    """A path as an error shows it, such as `spec.ports[0].name`."""
    text = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return printable(text.removeprefix("."), 300)


def compile_path(path: FieldPath) -> CompiledPath:
    try:
        return _compile_cached(path)
    except TypeError:
        return _compile(path)  # what cannot be hashed gets the same message as any other wrong type


def _compile(path: FieldPath) -> CompiledPath:
    steps, dotted = _parse(path) if isinstance(path, str) else (path, 0)
    if not isinstance(steps, tuple) or not all(type(step) is int or isinstance(step, str) for step in steps):
        raise TypeError("a path is a string like 'spec.nodeName', or a tuple of keys and list positions")
    if not steps or not isinstance(steps[0], str) or steps[0] == _EACH or len(steps) > _MAX_STEPS:
        raise ValueError(f"a path starts with a field, such as 'spec', and has at most {_MAX_STEPS} steps")
    # kubectl's spelling, with a backslash before each dot of a key, is understood too.
    last_keys = {
        position: ".".join(map(str, steps[position:])).replace("\\.", ".")
        for position in range(max(len(steps) - dotted, 1), len(steps) - 1)
    }
    if steps[:2] in _STRING_MAPS and 2 in last_keys:  # These hold only strings, so the rest must be the key.
        return CompiledPath((*steps[:2], last_keys[2]), {})
    return CompiledPath(steps, {} if steps[:2] in _STRING_MAPS else last_keys)


# This cache has no lock that a fork could leave held.
_compile_cached = functools.lru_cache(maxsize=512)(_compile)


def _parse(path: str) -> tuple[tuple[str | int, ...], int]:
    """The steps, and how many at the end are written with dots rather than brackets."""
    text = path if path.startswith((".", "[")) else f".{path}"
    steps: list[str | int] = []
    position = dotted = 0
    while position < len(text):
        step = _STEP.match(text, position)
        if step is None or step.lastgroup is None:
            raise ValueError(
                f"bad path {path!r}: write it like 'spec.containers[0].image' or "
                """'metadata.labels["a.b/c"]', or as a tuple of keys"""
            )
        steps.append(int(step["index"]) if step["index"] else step[step.lastgroup])
        position, dotted = step.end(), dotted + 1 if step["key"] else 0
    return tuple(steps), dotted
