"""Splitting JSON into its members without building them.

msgspec recurses, and gives up at about a thousand levels. The API server stores objects ten times as
deep, and one of those must not stop an informer, so a slower scanner with no recursion stands behind it.
msgspec also refuses text that is not valid Unicode. The server stores that too, and `mend` repairs it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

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
