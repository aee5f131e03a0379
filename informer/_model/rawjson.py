"""Reading parts of a JSON text without decoding the rest. This is what keeps Objects small and fast.

- `members` and `elements` split a JSON object or array into parts that are still JSON text.
- `decode_head` reads the few fields of the metadata that every Object needs.
- `compile_path` makes a reader for one field, given a path such as `spec.containers[*].image`.

The API server stores some objects that msgspec cannot parse, and such an object must not stop an informer.
So each fast path has a slower fallback:

- msgspec gives up at about a thousand levels of nesting, and the server allows ten thousand. `_split` scans
  such a text without recursion.
- msgspec refuses text that is not valid Unicode. `mend` replaces the invalid parts.
- A field of the metadata can have the wrong type. `repair` drops that field.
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

MAX_NESTING = 12_000  # The API server itself refuses more than 10,000 levels.

# The members of a JSON object, with each value still as JSON text.
Members = dict[str, Raw]

_encode = msgspec.json.encode
_decode_members = msgspec.json.Decoder(Members).decode
_decode_elements = msgspec.json.Decoder(list[Raw]).decode
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{},:]', re.DOTALL)
_CLOSER = dict(zip(b"[{", b"]}", strict=True))
# Group 1 matches the escape of half a surrogate pair. An escaped backslash and a whole pair are matched too,
# but only so that the search steps over them.
_SURROGATE = re.compile(
    rb"\\(?:\\|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # The "surrogateescape" handler turns invalid bytes into these.
# The server writes its escapes in lower case. So this upper-case escape shows where `mend` has replaced
# invalid Unicode.
_REPLACEMENT = rb"\uFFFD"


class Malformed(ValueError):
    """The bytes are not the JSON that was expected. The message never quotes the bytes."""


class Mended(dict[str, Raw]):
    """The fields of a JSON object in which invalid Unicode has been replaced with U+FFFD."""


def mend(text: bytes) -> bytes:
    """Replace each unpaired surrogate and each invalid UTF-8 byte with U+FFFD, as Go's decoder does."""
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
    """Split a JSON object into its top-level fields, with each value still as JSON text.

    The values point into `text`, and so keep all of `text` in memory.
    """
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
    """Split a JSON object into its fields. The object is part of a larger text that may have been repaired.

    The result has the class Mended if `mend` replaced invalid Unicode within this part.
    """
    return Mended(members(part)) if _REPLACEMENT in part else members(part)


def elements(text: Raw) -> list[Raw]:
    """Split a JSON array into its elements, each still as JSON text."""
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
    """Convert a decoder's error into a Malformed. A Unicode error is reworded, as it quotes the data."""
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
    """Split a JSON object or array at its top-level separators, without recursion.

    `brackets` are the expected first and last bytes. `separators` must occur in the given order, repeatedly.
    The parts are not validated, except that the brackets inside them must match.
    """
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


# The metadata that every Object needs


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
    """Decode the name, the UID and the other fields of Head from metadata that is split into fields.

    This is slower than `decode_head`, but it works even if another field is nested too deeply for msgspec.
    """
    try:
        return decode_head(_encode({name: metadata[name] for name in _FIELD_TYPES if name in metadata}))
    except (ValueError, RecursionError) as error:
        raise malformed(error) from None


def repair(fields: Members) -> tuple[Members, list[str]]:
    """Replace an object's invalid Unicode, and drop metadata fields that have the wrong type.

    Only the metadata fields in the class Head are checked. Returns the object's repaired top-level fields,
    and the names of the dropped fields.
    """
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


# Paths to fields

FieldPath: TypeAlias = str | tuple[str | int, ...]

MISSING: Any = object()  # The result for a field that is absent. None would mean a JSON null.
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
    """A parsed path, with a decoder that builds only the values along the path and skips everything else.

    A key can contain dots, as "app.conf" does in `data.app.conf`. So if a step of a dotted path finds
    nothing, the remaining steps are joined and tried as a single key.
    """

    __slots__ = ("_decode", "_last_keys", "_only_keys", "steps")

    def __init__(self, steps: tuple[str | int, ...], last_keys: dict[int, str]) -> None:
        self.steps = steps
        # Maps a position in `steps` to the steps from there to the end, joined with dots into a single key.
        self._last_keys = last_keys
        self._only_keys = all(isinstance(step, str) and step != _EACH for step in steps)
        shape: Any = Any
        for position, step in reversed(list(enumerate(steps))):
            if isinstance(step, int) or step == _EACH:
                shape = list[shape]
            elif not (step + last_keys.get(position, "")).isascii():
                # msgspec takes a TypedDict's non-ASCII key for the empty key. So decode this part whole.
                shape, self._only_keys = Any, False
            else:
                last_key = {last_keys[position]: Any} if position in last_keys else {}
                shape = _make_typed_dict("Step", {step: shape, **last_key}, total=False)
        self._decode = msgspec.json.Decoder(shape).decode

    def read(self, text: bytes) -> Any:
        """Return the value at this path in the JSON `text`, or MISSING."""
        try:
            value = self._decode(text)
        except (msgspec.ValidationError, RecursionError):
            # A value along the path has an unexpected type, or another field is too deep for msgspec.
            # Fall back to the slower walk, which copes with both.
            return self.walk(msgspec.Raw(text))
        if not self._only_keys:
            return self.walk(value)
        found = value
        for step in self.steps:  # The decoder has checked that every value on the way is a dict.
            if (found := found.get(step, MISSING)) is MISSING:
                return self.walk(value) if self._last_keys else MISSING
        return found

    def walk(self, value: Any, start: int = 0) -> Any:
        """Follow the path's steps from position `start` on, and return the value that they reach, or MISSING.

        `value` is either decoded already, or raw JSON. Raw JSON is split one level at a time.
        """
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
    """Split one level of a JSON object or array. Return None for any other JSON value."""
    first = bytes(memoryview(text)[:1])
    return members(text) if first == b"{" else elements(text) if first == b"[" else None


def path_text(steps: tuple[object, ...]) -> str:
    """Format a path for an error message, such as `spec.ports[0].name`."""
    text = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return printable(text.removeprefix("."), 300)


def compile_path(path: FieldPath) -> CompiledPath:
    try:
        return _compile_cached(path)
    except TypeError:
        # lru_cache cannot hash this path. Compile it directly, so that the caller gets our own error message.
        return _compile(path)


def _compile(path: FieldPath) -> CompiledPath:
    steps, dotted = _parse(path) if isinstance(path, str) else (path, 0)
    if not isinstance(steps, tuple) or not all(type(step) is int or isinstance(step, str) for step in steps):
        raise TypeError("a path is a string like 'spec.nodeName', or a tuple of keys and list positions")
    if not steps or not isinstance(steps[0], str) or steps[0] == _EACH or len(steps) > _MAX_STEPS:
        raise ValueError(f"a path starts with a field, such as 'spec', and has at most {_MAX_STEPS} steps")
    # The last key of a path may contain dots, and has then been parsed as several steps. So for each step at
    # which such a key could begin, join the remaining steps into one key. kubectl writes a backslash before
    # each dot in a key, so such backslashes are removed.
    last_keys = {
        position: ".".join(map(str, steps[position:])).replace("\\.", ".")
        for position in range(max(len(steps) - dotted, 1), len(steps) - 1)
    }
    # Labels and annotations hold only strings, so all the steps after them must be one key.
    if steps[:2] in _STRING_MAPS and 2 in last_keys:
        return CompiledPath((*steps[:2], last_keys[2]), {})
    return CompiledPath(steps, {} if steps[:2] in _STRING_MAPS else last_keys)


# lru_cache is safe in a forked child, because it has no lock that the fork could leave held.
_compile_cached = functools.lru_cache(maxsize=512)(_compile)


def _parse(path: str) -> tuple[tuple[str | int, ...], int]:
    """Return the steps of `path`, and how many of the last steps are written with dots and not brackets."""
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
