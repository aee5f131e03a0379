"""Listing and watching one collection: paging, and the framing of watch events.

Splitting the reply to a list into items as it arrives, so that a reply of any size fits in memory.

The buffer always holds the reply's opening, up to `"items":[`, and then the items not yet handed out. When
it is full, the whole items are cut out of it. What is left at the end is a list like any other, only shorter.
"""

from __future__ import annotations

import functools
import mmap
import re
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
from informer._transport.request import PIECE_BYTES, Request, inflater_for
from informer._transport.transport import Reply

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


Take: TypeAlias = Callable[[Members], object]

# The server takes requests of up to 3 MiB, and JSON's escapes can make one six times as long.
MAX_EVENT_BYTES = 32 * 1024 * 1024
MAX_PAGE_BYTES = 256 * 1024 * 1024  # what is held of a reply at once, and so the largest item of a list
_PAGE_TIMEOUT = 300.0
_UNPAGED_TIMEOUT = 3600.0
_PAGE_TRIES = 4
# How long after `timeoutSeconds` a watch that has not ended counts as dead.
_WATCH_GRACE = 2.0
_NEVER_CANCELLED = CancelScope()


class NotKubernetes(Unreachable):
    """The server, or something in front of it, sent what is not a list or a watch event."""


class PageTooLarge(NotKubernetes):
    """A reply went on past the limit without the end of an item."""


class Event(msgspec.Struct, gc=False):
    type: str
    object: Members


class Batch(list[Event]):
    """Events that arrived together."""

    is_backlog = False  # so many were waiting that one read could hardly hold them


_decode_event = msgspec.json.Decoder(Event).decode


@dataclass(frozen=True)
class ListerWatcher:
    channel: Channel
    path: str
    query: Mapping[str, str]
    metadata_only: bool = False
    idle_timeout: float | None = 60

    def ask_for_page(self, query: Mapping[str, str]) -> Download:
        request = Request("GET", self.path, {**self.query, **query}, idle_timeout=self.idle_timeout)
        request.accept = self._accept("PartialObjectMetadataList")
        if self.channel.deadline is None:
            request.server_timeout = _PAGE_TIMEOUT if "limit" in query else _UNPAGED_TIMEOUT
        return Download(self.channel, request)

    async def read_page(
        self,
        page: Download,
        take: Take,
        parser: ListParser | None = None,
        on_metadata: Callable[[ListMeta], object] = id,
    ) -> ListMeta:
        """`take` must copy what it keeps of an item. If it raises Malformed, that item is left out."""
        cancel, found = self.channel.cancel or _NEVER_CANCELLED, []
        parser = parser or ListParser(MAX_PAGE_BYTES)
        parser.begin()

        def take_or_leave(item: Members) -> None:
            if cancel.cancelled:
                raise Cancelled
            try:
                take(item)
            except Malformed as error:
                _warn_of_item(self.channel.transport.host, self.path, str(error))

        def note(metadata: ListMeta) -> None:
            found.append(metadata)
            on_metadata(metadata)

        with self._blame_server("list"):
            # Not lambdas: in the traceback of an error that is kept, their closures would keep the page.
            await page.pass_to(
                partial(parser.feed, take=take_or_leave), partial(parser.finish, take_or_leave, note)
            )
        return found[0]

    @asynccontextmanager
    async def watch(
        self, resource_version: str, seconds: int, cancel: CancelScope
    ) -> AsyncIterator[AsyncIterator[Batch]]:
        """The events after `resource_version`, in the batches in which they arrive. Use it on the loop.

        With "", the server begins with an ADDED for each object that it has.
        """
        query = {
            **self.query,
            "watch": "true",
            **({"resourceVersion": resource_version} if resource_version else {}),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        request = Request("GET", self.path, query, accept=self._accept("PartialObjectMetadata"), gzip=False)
        request.cancel, request.server_timeout = cancel, seconds + _WATCH_GRACE
        transport = self.channel.transport
        reply = await transport.open(self.channel.thread, request)
        with closing(reply), self._blame_server("watch event"):
            transport.warnings.report(request.warnings, str(request))
            async with reply.reading(), aclosing(_batches_of(reply)) as batches:
                yield batches

    def _accept(self, kind: str) -> str:
        if self.metadata_only:
            return f"application/json;as={kind};g=meta.k8s.io;v=v1,application/json"
        return "application/json"

    @contextmanager
    def _blame_server(self, expected: str) -> Iterator[None]:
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


@functools.lru_cache(maxsize=4096)  # the cache keeps each relist from saying it again
def _warn_of_item(host: str, path: str, reason: str) -> None:
    log.warning("an item of a list is not an object, and is left out", path=path, reason=reason)


class Pager:
    """Reads whole lists, in pages where the server can manage that, and one list at a time."""

    def __init__(self, page_size: int) -> None:
        self._most = self._size = page_size

    async def read_all(self, lister: ListerWatcher, start: Callable[[], Take]) -> str:
        """Read a consistent list, and return its resourceVersion, or "" if it has none.

        `start` is called each time that the list begins from the top, and returns what takes its items.
        """
        try:
            version = await self._read_pages(lister, start())
            self._size = min(2 * self._size, self._most)
            return version
        except PageTooLarge:
            self._size = max(1, self._size // 8)  # for a reply in which no items could be told apart
            raise
        except ApiError as error:
            if error.status != 410:
                raise
        log.info("paging took longer than the server keeps history; listing in one reply", path=lister.path)
        parser = ListParser(MAX_PAGE_BYTES, lister.channel.bytes_at_once)
        return (await lister.read_page(lister.ask_for_page({}), start(), parser)).resource_version

    async def _read_pages(self, lister: ListerWatcher, take: Take) -> str:
        """Each page is asked for while the items of the one before are being taken."""
        parser = ListParser(MAX_PAGE_BYTES, lister.channel.bytes_at_once)
        token: str | None = None
        tokens: set[str] = set()
        asked_for: list[Download] = []
        to_skip = 0  # the items from this token on that a failed try has taken; they come in the same order

        def ask(token: str | None) -> Download:
            return lister.ask_for_page({"limit": str(self._size)} | ({"continue": token} if token else {}))

        def ask_for_next(metadata: ListMeta) -> None:
            if metadata.token in tokens:
                raise NotKubernetes(f"GET {lister.path}: the server sends the same page again and again")
            if metadata.token:
                tokens.add(metadata.token)
                asked_for.append(ask(metadata.token))

        async def read_page() -> ListMeta:
            nonlocal to_skip
            seen = 0

            def take_if_new(item: Members) -> None:
                nonlocal seen
                seen += 1
                if seen > to_skip:
                    take(item)  # noqa: F821 - it is deleted only at the end

            page = asked_for.pop() if asked_for else ask(token)
            try:
                metadata = await lister.read_page(page, take_if_new, parser, ask_for_next)  # noqa: F821
            except Unreachable as error:
                to_skip = max(to_skip, seen)
                if was_cut_short(error):  # as the server does with any reply that takes a minute
                    self._size = max(1, self._size // 4)
                raise
            to_skip = max(0, to_skip - seen)
            return metadata

        def is_worth_repeating(error: BaseException) -> bool:
            if token is None:  # Another first page would be another list, so its items must be the first.
                return was_cut_short(error) and not to_skip
            return is_transient(error) and not isinstance(error, NotKubernetes)

        try:
            while True:
                metadata = await lister.channel.with_retries(
                    read_page, when=is_worth_repeating, tries=_PAGE_TRIES
                )
                if not (token := metadata.token):
                    return metadata.resource_version
        finally:
            for page in asked_for:
                page.abandon()
            # An error's traceback keeps the functions above alive, and with them a page and half a list.
            del parser, take


async def _batches_of(reply: Reply) -> AsyncGenerator[Batch]:
    framer, inflater = EventFramer(), inflater_for(reply.headers)
    while data := await reply.read():
        for piece in inflater.feed(data) if inflater else (data,):
            for events in framer.feed(piece):
                yield events
    for events in framer.finish():
        yield events


class EventFramer:
    """Splits a watch stream, one event to a line, however it was cut into pieces."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, piece: bytes) -> Iterator[Batch]:
        events, start = Batch(), 0
        try:
            while (end := piece.find(b"\n", start)) >= 0:  # `split` looks at one byte at a time
                line, start = piece[start:end], end + 1
                if self._unfinished:
                    line, self._unfinished = b"".join((self._unfinished, line)), bytearray()
                if line and not line.isspace():
                    events.append(_parse_event(line))
            if start < len(piece):
                self._unfinished += piece[start:]
                _check_size(self._unfinished)
        except Malformed:
            yield events  # what came before the junk is good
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
        fields = rawjson.members(line)  # copes with depth and bad Unicode, or says what is wrong
    if "type" not in fields or "object" not in fields or bytes(fields["type"])[:1] != b'"':
        raise Malformed("it lacks a type or an object")
    return Event(rawjson.decode(fields["type"]), rawjson.mended_members(bytes(fields["object"])))
