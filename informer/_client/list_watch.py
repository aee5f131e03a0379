"""Listing and watching one collection, like client-go's ListerWatcher and its pager.

A list:

1. The Pager asks the ListerWatcher for one page after another.
2. A ListParser splits each page into items as the bytes arrive, so a reply of any size fits in memory.
3. Each item goes to the caller's `take` function, still as JSON. decoder.py turns it into an Object.

A watch:

1. The ListerWatcher opens the request.
2. An EventFramer splits the stream into events, and yields those that arrived together as one Batch.

Each instance of these classes is used by one thread at a time, so there is no lock.
"""

from __future__ import annotations

import functools
import mmap
import re
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import msgspec

from informer._model import rawjson
from informer._model.errors import ApiError, Unreachable
from informer._model.rawjson import Malformed, Members
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.log import log
from informer._runtime.retry import is_transient
from informer._transport.channel import Channel, Download
from informer._transport.errors import was_cut_short
from informer._transport.observing import Observation
from informer._transport.request import PIECE_BYTES, Request, inflater_for
from informer._transport.transport import Reply

# Receives one item of a list. It must copy what it keeps, because the item points into a reused buffer.
Take: TypeAlias = Callable[[Members], object]

# The server accepts objects of up to 3 MiB, and JSON's escapes can make an object six times as long.
MAX_EVENT_BYTES = 32 * 1024 * 1024
# At most this much of a list's reply is in memory at once, so no single item may be larger.
MAX_PAGE_BYTES = 256 * 1024 * 1024
_PAGE_TIMEOUT = 300.0
_UNPAGED_TIMEOUT = 3600.0
_PAGE_TRIES = 4
# A watch counts as dead if the server has not ended it this many seconds after its `timeoutSeconds`.
_WATCH_GRACE = 2.0


class NotKubernetes(Unreachable):
    """The server, or a proxy in front of it, sent something that is not a list or a watch event."""


class PageTooLarge(NotKubernetes):
    """MAX_PAGE_BYTES of a list's reply arrived, and did not contain the end of an item."""


class Event(msgspec.Struct, gc=False):
    type: str
    object: Members


class Batch(list[Event]):
    """Events that arrived together."""

    # True if these events filled most of one read from the socket, so that more are probably waiting.
    is_backlog = False


_decode_event = msgspec.json.Decoder(Event).decode


@dataclass(frozen=True)
class ListerWatcher:
    """Sends the list and watch requests for one URL path and one set of selectors."""

    channel: Channel
    path: str
    query: Mapping[str, str]
    metadata_only: bool = False
    idle_timeout: float | None = 60  # A list fails if the server sends nothing for this many seconds.

    def ask_for_page(self, query: Mapping[str, str]) -> Download:
        """Send the request for one page, without waiting. Pass the result to `read_page`."""
        request = Request("GET", self.path, {**self.query, **query}, idle_timeout=self.idle_timeout)
        request.accept = self._accept("PartialObjectMetadataList")
        if self.channel.timeout is None:
            request.server_timeout = _PAGE_TIMEOUT if "limit" in query else _UNPAGED_TIMEOUT
        return Download(self.channel, request)

    async def read_page(
        self,
        page: Download,
        take: Take,
        parser: ListParser | None = None,
        on_metadata: Callable[[ListMeta], object] = id,
    ) -> ListMeta:
        """Pass each item of `page` to `take`, and return the list's metadata.

        If `take` raises Malformed, that item is logged and left out.
        """
        cancel, found = self.channel.scope, []
        parser = parser or ListParser(MAX_PAGE_BYTES)
        parser.begin()

        def take_or_skip(item: Members) -> None:
            if cancel.cancelled:
                raise Cancelled
            try:
                take(item)
            except Malformed as error:
                _warn_of_item(self.channel.transport.host, self.path, str(error))

        def keep_metadata(metadata: ListMeta) -> None:
            found.append(metadata)
            on_metadata(metadata)

        with self._explain_bad_reply("list"):
            # Use partial() and not lambdas. A lambda would appear in an error's traceback, and its closure
            # would keep the parser's buffer in memory for as long as the error is kept.
            await page.pass_to(
                partial(parser.feed, take=take_or_skip), partial(parser.finish, take_or_skip, keep_metadata)
            )
        return found[0]

    @asynccontextmanager
    async def watch(
        self, resource_version: str, seconds: int, cancel: CancelScope
    ) -> AsyncIterator[AsyncIterator[Batch]]:
        """Open a watch, and give the batches of events that come after `resource_version`.

        If `resource_version` is "", the server begins with an ADDED event for each existing object. This
        method must be used on the event loop that sends the requests, which is that of `self.channel.thread`.
        """
        query = {
            **self.query,
            "watch": "true",
            **({"resourceVersion": resource_version} if resource_version else {}),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        request = Request("GET", self.path, query, accept=self._accept("PartialObjectMetadata"), gzip=False)
        request.scope, request.server_timeout = cancel, seconds + _WATCH_GRACE
        transport = self.channel.transport
        with Observation(request, transport.host, is_traced=False):
            reply = await transport.open(self.channel.thread, request)
        with closing(reply), self._explain_bad_reply("watch event"):
            transport.warnings.report(request.warnings, str(request))
            async with reply.reading(), aclosing(_batches_of(reply)) as batches:
                yield batches

    def _accept(self, kind: str) -> str:
        if self.metadata_only:
            return f"application/json;as={kind};g=meta.k8s.io;v=v1,application/json"
        return "application/json"

    @contextmanager
    def _explain_bad_reply(self, expected: str) -> Iterator[None]:
        """Turn a parser's error in the block into an error that names the request and the server."""
        try:
            yield
        except TooLarge:
            raise PageTooLarge(
                f"GET {self.path}: an item is larger than the limit of {MAX_PAGE_BYTES >> 20} MiB. "
                f"Check what stands between here and {self.channel.transport.host}"
            ) from None
        except Malformed as error:
            raise NotKubernetes(
                f"GET {self.path}: the reply is not a Kubernetes {expected}: {error}. "
                f"Check what stands between here and {self.channel.transport.host}"
            ) from None


@functools.lru_cache(maxsize=4096)  # The cache stops every relist from logging the same warning.
def _warn_of_item(host: str, path: str, reason: str) -> None:
    log.warning("an item of a list is not an object, and is left out", path=path, reason=reason)


class Pager:
    """Reads whole lists in pages, one list at a time.

    The page size shrinks when a page is too large or too slow, and grows back after each successful list.
    """

    def __init__(self, page_size: int) -> None:
        self._largest_size = self._size = page_size

    async def read_all(self, lister: ListerWatcher, start: Callable[[], Take]) -> str:
        """Read a consistent list, and return its resourceVersion, or "" if it has none.

        `start` returns the function that takes the items. If the continue token expires, the list begins
        again without paging. `start` is then called a second time, and must discard the earlier items.
        """
        try:
            version = await self._read_pages(lister, start())
            self._size = min(2 * self._size, self._largest_size)
            return version
        except PageTooLarge:
            # The parser's buffer filled up before an item ended. A smaller page may fit in the buffer whole.
            self._size = max(1, self._size // 8)
            raise
        except ApiError as error:
            if error.status != 410:
                raise
        log.info("paging took longer than the server keeps history; listing in one reply", path=lister.path)
        parser = ListParser(MAX_PAGE_BYTES, lister.channel.bytes_at_once)
        return (await lister.read_page(lister.ask_for_page({}), start(), parser)).resource_version

    async def _read_pages(self, lister: ListerWatcher, take: Take) -> str:
        """Read all pages. The next page is requested while the current page's items are being taken."""
        parser = ListParser(MAX_PAGE_BYTES, lister.channel.bytes_at_once)
        token: str | None = None
        tokens: set[str] = set()
        prefetched: list[Download] = []
        # How many items after `token` were passed to `take` already, by a try that then failed. The server
        # sends them again in the same order, so the next try skips that many.
        to_skip = 0

        def ask(token: str | None) -> Download:
            return lister.ask_for_page({"limit": str(self._size)} | ({"continue": token} if token else {}))

        def ask_for_next(metadata: ListMeta) -> None:
            if metadata.token in tokens:
                raise NotKubernetes(f"GET {lister.path}: the server sends the same page again and again")
            if metadata.token:
                tokens.add(metadata.token)
                prefetched.append(ask(metadata.token))

        async def read_page() -> ListMeta:
            nonlocal to_skip
            seen = 0

            def take_if_new(item: Members) -> None:
                nonlocal seen
                seen += 1
                if seen > to_skip:
                    take(item)  # noqa: F821 - `take` is deleted only after the last page

            page = prefetched.pop() if prefetched else ask(token)
            try:
                metadata = await lister.read_page(page, take_if_new, parser, ask_for_next)  # noqa: F821
            except Unreachable as error:
                to_skip = max(to_skip, seen)
                if was_cut_short(error):  # The server cuts off any reply after a minute.
                    self._size = max(1, self._size // 4)
                raise
            to_skip = max(0, to_skip - seen)
            return metadata

        def should_retry(error: BaseException) -> bool:
            if token is None:
                # Asking for the first page again starts a new list, from a later snapshot. That is safe only
                # if no item of the earlier snapshot has been passed to `take`.
                return was_cut_short(error) and not to_skip
            return is_transient(error) and not isinstance(error, NotKubernetes)

        try:
            while True:
                metadata = await lister.channel.with_retries(read_page, when=should_retry, tries=_PAGE_TRIES)
                if not (token := metadata.token):
                    return metadata.resource_version
        finally:
            for page in prefetched:
                page.discard(sys.exception())
            # An error's traceback keeps the closures above alive. Without this `del`, they would keep the
            # parser's buffer and all the items taken so far in memory.
            del parser, take


# Splitting a page into items

# The usual size of a ListParser's buffer. A whole page of ordinary objects fits in it. So the parser learns
# the page's continue token, and the next page is requested, before any item is processed.
WINDOW_BYTES = 8 * 1024 * 1024
_SMALL_BYTES = 256 * 1024
_CLOSING = b"]}"
_ITEMS = re.compile(rb'"items"\s*:\s*\[\s*')
_FIRST_KEYS = re.compile(rb'\s*(\{.{0,200}?"metadata")', re.DOTALL)
_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+(?:([\[{])|[\]}](\s*,)?)', re.DOTALL)


class TooLarge(Exception):
    """A ListParser's buffer has reached its limit, and does not contain the end of an item."""


class ListMeta(msgspec.Struct, rename={"resource_version": "resourceVersion", "token": "continue"}):
    resource_version: str = ""
    token: str | None = None


class Page(msgspec.Struct):
    items: list[Members] | None
    metadata: ListMeta = msgspec.field(default_factory=ListMeta)


_decode_page = msgspec.json.Decoder(Page).decode


class ListParser:
    """Splits the reply to a list into items, and holds at most `limit` bytes at a time. It does no I/O.

    For each reply, call `begin`, then `feed` with each piece, and then `finish`.

    The buffer always holds the reply's opening, up to `"items":[`, followed by the items not yet passed to
    `take`. When the buffer reaches `window` bytes, the complete items are passed on and removed. So what is
    left at the end is still a valid list, only a shorter one.
    """

    def __init__(self, limit: int, window: int | None = None) -> None:
        self._limit, self._window = limit, window or WINDOW_BYTES
        self._buffer: Any = bytearray()
        self.begin()

    @staticmethod
    def _reserve(size: int) -> mmap.mmap:
        # Use mmap, so that the memory goes back to the system after the list. malloc would keep it.
        # The mapped pages cost nothing until they are written to.
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)

    def begin(self) -> None:
        self._size, self._full_at = 0, min(self._window, self._limit)

    def feed(self, piece: bytes, take: Callable[[Members], object]) -> None:
        """Add `piece` to the buffer. If the buffer is full, first pass its complete items to `take`."""
        if self._size + len(piece) > self._full_at:
            self._take_whole_items(take)
            # If an unfinished item still fills the buffer, wait until the buffer has doubled. Otherwise
            # every new piece would start another search through that item.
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
        """Pass the remaining items to `take`, and return the list's metadata.

        `on_metadata` is called with the metadata first, so that it can request the next page meanwhile.
        """
        page = _parse(memoryview(self._buffer)[: self._size])
        on_metadata(page.metadata)
        for item in page.items or ():
            take(item)
        return page.metadata

    def _take_whole_items(self, take: Callable[[Members], object]) -> None:
        """Pass the complete items in the buffer to `take`, and remove them from the buffer."""
        opening = _ITEMS.search(self._buffer, 0, self._size)
        if opening is None:
            return
        start = opening.end()
        # Overwrite the comma after the last complete item with "]}", and parse the buffer up to there.
        # First only guess which comma that is. A wrong guess is harmless, because the text then fails to
        # parse. Only after a wrong guess count the brackets, which is several times slower than parsing.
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
        """Guess the position of the last comma between two items, or return -1.

        Items usually begin with the same text. So look for the last comma that is followed by the text with
        which the first item begins.
        """
        first = _FIRST_KEYS.match(self._buffer, start, self._size)
        return int(self._buffer.rfind(b"," + first[1], start, self._size)) if first else -1

    def _last_comma(self, start: int) -> int:
        """Find the position of the last comma between two items by counting brackets, or return -1."""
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
        pass  # The cause may be a single odd item. Parse the items separately, so that the others survive.
    fields = rawjson.members(text)
    if "items" not in fields:
        raise Malformed("it has no items")
    try:
        meta = msgspec.json.decode(fields.get("metadata", b"{}"), type=ListMeta)
    except (ValueError, RecursionError) as error:
        raise rawjson.malformed(error) from None
    # An item that is not a JSON object becomes an empty dict, which is later skipped for having no metadata.
    items = map(bytes, rawjson.elements(fields["items"]))
    return Page([rawjson.mended_members(item) if item[:1] == b"{" else {} for item in items], meta)


# Splitting a watch stream into events


async def _batches_of(reply: Reply) -> AsyncGenerator[Batch]:
    framer, inflater = EventFramer(), inflater_for(reply.headers)
    while data := await reply.read():
        for piece in inflater.feed(data) if inflater else (data,):
            for events in framer.feed(piece):
                yield events
    for events in framer.finish():
        yield events


class EventFramer:
    """Splits a watch stream into events. Each line is one event, and a piece may end inside a line."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, piece: bytes) -> Iterator[Batch]:
        events, start = Batch(), 0
        try:
            while (end := piece.find(b"\n", start)) >= 0:  # On long lines, find() is faster than split().
                line, start = piece[start:end], end + 1
                if self._unfinished:
                    line, self._unfinished = b"".join((self._unfinished, line)), bytearray()
                if line and not line.isspace():
                    events.append(_parse_event(line))
            if start < len(piece):
                self._unfinished += piece[start:]
                _check_size(self._unfinished)
        except Malformed:
            yield events  # The events before the malformed line are valid, so deliver them first.
            raise
        if events:
            if len(piece) > PIECE_BYTES // 2 and len(events) > 1:
                events.is_backlog = True
            yield events

    def finish(self) -> Iterator[Batch]:
        if self._unfinished.strip():
            yield Batch([_parse_event(bytes(self._unfinished))])


def _check_size(line: bytes | bytearray) -> None:
    if len(line) > MAX_EVENT_BYTES:
        raise Malformed(f"it is larger than the limit of {MAX_EVENT_BYTES >> 20} MiB")


def _parse_event(line: bytes) -> Event:
    _check_size(line)
    try:
        return _decode_event(line)
    except (ValueError, RecursionError):
        # This slower parser copes with deep nesting and invalid Unicode. Other faults raise Malformed.
        fields = rawjson.members(line)
    if "type" not in fields or "object" not in fields or bytes(fields["type"])[:1] != b'"':
        raise Malformed("it lacks a type or an object")
    return Event(rawjson.decode(fields["type"]), rawjson.mended_members(bytes(fields["object"])))
