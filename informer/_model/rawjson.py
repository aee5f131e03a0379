"""Splitting JSON into its members without building them.

msgspec recurses, and gives up at about a thousand levels. The API server stores objects ten times as
deep, and one of those must not stop an informer, so a slower scanner with no recursion stands behind it.
"""

from __future__ import annotations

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


class Malformed(ValueError):
    """The bytes are not the JSON that was expected. The message never quotes them."""


def members(text: bytes | bytearray | Raw) -> Members:
    """The members of a JSON object. They point into `text`, and keep all of it alive."""
    try:
        return _decode_members(text)
    except RecursionError:
        parts = list(_split(text, b"{}"))
        names = [decode(name) for name in parts[::2]]
        if len(parts) % 2 or not all(isinstance(name, str) for name in names):
            raise Malformed("an object has a member with no name") from None
        return dict(zip(names, parts[1::2], strict=True))
    except ValueError as error:
        raise malformed(error) from None


def elements(text: Raw) -> list[Raw]:
    """The elements of a JSON array."""
    try:
        return _decode_elements(text)
    except RecursionError:
        return list(_split(text, b"[]"))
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


def _split(text: bytes | bytearray | Raw, brackets: bytes) -> Iterator[Raw]:
    data = bytes(text).strip()
    if data[:1] + data[-1:] != brackets:
        raise Malformed("the JSON is cut short or of the wrong type")
    depth, start = 0, 1
    for token in _TOKEN.finditer(data):
        first = data[token.start()]
        if first in b"[{":
            depth += 1
            if depth > MAX_NESTING:
                raise Malformed(f"the JSON is nested deeper than the limit of {MAX_NESTING} levels")
        elif first in b"]}":
            depth -= 1
        if depth == 0 or (depth == 1 and first in b",:"):
            yield Raw(data[start : token.start()].strip())
            start = token.end()
        if depth == 0:
            break
    if depth or start != len(data):
        raise Malformed("the JSON's brackets do not match")
