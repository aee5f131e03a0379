"""Splitting the reply to a list into items as it arrives, so that a reply of any size fits in memory.

The buffer always holds the reply's opening, up to `"items":[`, and then the items not yet handed out. When
it is full, the whole items are cut out of it. What is left at the end is a list like any other, only shorter.
"""

from __future__ import annotations

import mmap
import re
from collections.abc import Callable
from typing import Any

import msgspec

from informer._model import rawjson
from informer._model.rawjson import Malformed, Members

# A page of ordinary objects fits, so the next page is asked for before any of its items is taken.
WINDOW_BYTES = 8 * 1024 * 1024
_SMALL_BYTES = 256 * 1024
_CLOSING = b"]}"
_ITEMS = re.compile(rb'"items"\s*:\s*\[\s*')
_FIRST_KEYS = re.compile(rb'\s*(\{.{0,200}?"metadata")', re.DOTALL)
_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+(?:([\[{])|[\]}](\s*,)?)', re.DOTALL)


class TooLarge(Exception):
    """More than the limit has arrived without the end of an item."""


class ListMeta(msgspec.Struct, rename={"resource_version": "resourceVersion", "token": "continue"}):
    resource_version: str = ""
    token: str | None = None


class Page(msgspec.Struct):
    items: list[Members] | None
    metadata: ListMeta = msgspec.field(default_factory=ListMeta)


_decode_page = msgspec.json.Decoder(Page).decode


class ListParser:
    """Reads one reply after another, and holds at most `limit` bytes. It does no I/O."""

    def __init__(self, limit: int, window: int | None = None) -> None:
        self._limit, self._window = limit, window or WINDOW_BYTES
        self._buffer: Any = bytearray()
        self.begin()

    @staticmethod
    def _reserve(size: int) -> mmap.mmap:
        # Mapped, because malloc would keep the memory after the list. It costs nothing until written to.
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)

    def begin(self) -> None:
        self._size, self._full_at = 0, min(self._window, self._limit)

    def feed(self, piece: bytes, take: Callable[[Members], object]) -> None:
        """`take` must copy what it keeps of an item, which points into the buffer."""
        if self._size + len(piece) > self._full_at:
            self._hand_out(take)
            # Doubling keeps an item that is larger than the window from being searched again and again.
            self._full_at = min(max(self._window, 2 * self._size), self._limit)
        end = self._size + len(piece)
        if end > self._limit:
            raise TooLarge
        if end > len(self._buffer):
            larger = bytearray(2 * end) if end <= _SMALL_BYTES else self._reserve(max(self._full_at, end))
            larger[: self._size] = memoryview(self._buffer)[: self._size]
            self._buffer = larger
        self._buffer[self._size : end] = piece
        self._size = end

    def finish(
        self, take: Callable[[Members], object], on_metadata: Callable[[ListMeta], object] = id
    ) -> ListMeta:
        """`on_metadata` is called before the last items are taken, so that the next page can be asked for."""
        page = _parse(memoryview(self._buffer)[: self._size])
        on_metadata(page.metadata)
        for item in page.items or ():
            take(item)
        return page.metadata

    def _hand_out(self, take: Callable[[Members], object]) -> None:
        opening = _ITEMS.search(self._buffer, 0, self._size)
        if opening is None:
            return
        start = opening.end()
        # The text before a comma parses as a list only if that comma is between two items. So a guess
        # proves itself, and saves the search for brackets, which is several times slower than parsing.
        for find_comma, parse in ((self._guess_comma, _decode_page), (self._last_comma, _parse)):
            if (comma := find_comma(start)) < 0:
                continue
            end = comma + len(_CLOSING)
            covered, self._buffer[comma:end] = self._buffer[comma:end], _CLOSING
            try:
                page = parse(memoryview(self._buffer)[:end])
            except (msgspec.MsgspecError, UnicodeError, RecursionError):
                continue
            finally:
                self._buffer[comma:end] = covered
            for item in page.items or ():
                take(item)
            rest = self._buffer[comma + 1 : self._size]
            self._size = start + len(rest)
            self._buffer[start : self._size] = rest
            return

    def _guess_comma(self, start: int) -> int:
        """The last comma before what begins as the first item does, or -1."""
        first = _FIRST_KEYS.match(self._buffer, start, self._size)
        return int(self._buffer.rfind(b"," + first[1], start, self._size)) if first else -1

    def _last_comma(self, start: int) -> int:
        """The last comma between two items, or -1."""
        comma, depth, position = -1, 0, start
        while depth >= 0 and (found := _NEXT_BRACKET.match(self._buffer, position, self._size - 1)):
            position = found.end()
            depth += 1 if found[1] else -1
            if depth == 0 and found[2]:
                comma = position - 1
        return comma


def _parse(text: memoryview) -> Page:
    try:
        return _decode_page(text)
    except (ValueError, RecursionError):
        pass  # One item may be to blame, so take them one by one.
    fields = rawjson.members(text)
    if "items" not in fields:
        raise Malformed("it has no items")
    try:
        meta = msgspec.json.decode(fields.get("metadata", b"{}"), type=ListMeta)
    except (ValueError, RecursionError) as error:
        raise rawjson.malformed(error) from None
    # What is not even a JSON object becomes an item with no metadata, and is left out as such.
    items = map(bytes, rawjson.elements(fields["items"]))
    return Page([rawjson.mended_members(item) if item[:1] == b"{" else {} for item in items], meta)
