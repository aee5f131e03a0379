"""Listing and watching one collection: paging, and the framing of watch events."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from informer._client.list_parser import ListMeta, ListParser, TooLarge
from informer._http.channel import BlockingChannel, Channel
from informer._http.content import PIECE_BYTES
from informer._http.inline import run_inline
from informer._http.request import Request
from informer._http.transport import Transport
from informer._model import rawjson
from informer._model.errors import ApiError, Unreachable
from informer._model.rawjson import Malformed, Members
from informer._runtime.cancellation import Cancellation
from informer._runtime.log import log
from informer._runtime.retry import is_passing

Take: TypeAlias = Callable[[Members], object]

# The server takes requests of up to 3 MiB, and JSON's escapes can make one six times as long.
MAX_EVENT_BYTES = 32 * 1024 * 1024
MAX_PAGE_BYTES = 256 * 1024 * 1024  # what is held of a reply at once, and so the largest item of a list
_PAGE_TIMEOUT = 300.0
_UNPAGED_TIMEOUT = 3600.0
_PAGE_TRIES = 4
# How long after `timeoutSeconds` a watch that has not ended counts as dead.
_WATCH_GRACE = 2.0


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
    transport: Transport
    path: str
    query: Mapping[str, str]
    metadata_only: bool = False
    cancel: Cancellation | None = None
    idle_timeout: float | None = 60

    async def read_pages(self, channel: Channel, page_size: int | None, take: Take) -> str:
        """Give each item of a consistent list to `take`. Returns its resourceVersion, or ""."""
        query = {"limit": str(page_size)} if page_size else {}
        tokens, parser = set(), ListParser(MAX_PAGE_BYTES, channel.bytes_at_once)
        meta = await self._read_page(channel, query, take, parser)
        while meta.token:
            if meta.token in tokens:
                raise NotKubernetes(f"GET {self.path}: the server sends the same page again and again")
            tokens.add(meta.token)
            meta = await self._read_later_page(channel, {**query, "continue": meta.token}, take, parser)
        return meta.resource_version

    async def _read_later_page(
        self, channel: Channel, query: Mapping[str, str], take: Take, parser: ListParser
    ) -> ListMeta:
        """A passing fault costs only this page, or a long list might never get through."""
        taken = 0

        async def attempt() -> ListMeta:
            seen = 0

            def take_new(item: Members) -> None:
                nonlocal seen, taken
                seen += 1
                if seen > taken:  # a token always gives the same items, in the same order
                    taken = seen
                    take(item)

            return await self._read_page(channel, query, take_new, parser)

        return await channel.with_retries(
            attempt,
            when=lambda error: is_passing(error) and not isinstance(error, NotKubernetes),
            tries=_PAGE_TRIES,
        )

    def read_page(self, query: Mapping[str, str], take: Take) -> ListMeta:
        """`take` must copy what it keeps of an item. If it raises Malformed, that item is left out."""
        channel = BlockingChannel(self.transport, self.cancel)
        return run_inline(self._read_page(channel, query, take, ListParser(MAX_PAGE_BYTES)))

    async def _read_page(
        self, channel: Channel, query: Mapping[str, str], take: Take, parser: ListParser
    ) -> ListMeta:
        parser.begin()

        def take_or_leave(item: Members) -> None:
            try:
                take(item)
            except Malformed as error:
                _warn_of_item(self.transport.host, self.path, str(error))

        request = Request("GET", self.path, {**self.query, **query}, idle_timeout=self.idle_timeout)
        request.accept = self._accept("PartialObjectMetadataList")
        if channel.deadline is None:
            request.server_timeout = _PAGE_TIMEOUT if "limit" in query else _UNPAGED_TIMEOUT
        with self._blame_server("list"):
            # Not a lambda: in the traceback of an error that is kept, its closure would keep the page.
            await channel.download(request, functools.partial(parser.feed, take=take_or_leave))
            return parser.finish(take_or_leave)

    @contextmanager
    def watch(self, resource_version: str, seconds: int, cancel: Cancellation) -> Iterator[Iterator[Batch]]:
        """The events after `resource_version`, in the batches in which they arrive.

        With "", the server begins with an ADDED for each object that it has.
        """
        query = {
            **self.query,
            "watch": "true",
            **({"resourceVersion": resource_version} if resource_version else {}),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        accept, timeout = self._accept("PartialObjectMetadata"), seconds + _WATCH_GRACE
        with (
            self.transport.stream(
                self.path, query=query, accept=accept, timeout=timeout, cancel=cancel
            ) as pieces,
            self._blame_server("watch event"),
        ):
            yield frame_events(pieces)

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
                f"Check what stands between here and {self.transport.host}"
            ) from None
        except Malformed as error:
            raise NotKubernetes(
                f"GET {self.path}: the reply is not a Kubernetes {expected}: {error}. "
                f"Check what stands between here and {self.transport.host}"
            ) from None


@functools.lru_cache(maxsize=4096)  # the cache keeps each relist from saying it again
def _warn_of_item(host: str, path: str, reason: str) -> None:
    log.warning("an item of a list is not an object, and is left out", path=path, reason=reason)


class Pager:
    """Reads whole lists, in pages where the server can manage that. For one thread."""

    def __init__(self, page_size: int) -> None:
        self._size = page_size

    def read_all(self, lister: ListerWatcher, start: Callable[[], Take]) -> str:
        """Read a consistent list, and return its resourceVersion, or "" if it has none.

        `start` is called each time that the list begins from the top, and returns what takes its items.
        """
        return run_inline(self.read_through(BlockingChannel(lister.transport, lister.cancel), lister, start))

    async def read_through(self, channel: Channel, lister: ListerWatcher, start: Callable[[], Take]) -> str:
        try:
            return await lister.read_pages(channel, self._size, start())
        except PageTooLarge:
            self._size = max(1, self._size // 8)  # for a reply in which no items could be told apart
            raise
        except ApiError as error:
            if error.status != 410:
                raise
        log.info("paging took longer than the server keeps history; listing in one reply", path=lister.path)
        return await lister.read_pages(channel, None, start())


def frame_events(pieces: Iterable[bytes]) -> Iterator[Batch]:
    """Split a watch stream, one event to a line, however it was cut into pieces."""
    unfinished = bytearray()
    for piece in pieces:
        events, start = Batch(), 0
        try:
            while (end := piece.find(b"\n", start)) >= 0:  # `split` looks at one byte at a time
                line, start = piece[start:end], end + 1
                if unfinished:
                    line, unfinished = b"".join((unfinished, line)), bytearray()
                if line and not line.isspace():
                    events.append(_parse_event(line))
            if start < len(piece):
                unfinished += piece[start:]
                _check_size(unfinished)
        except Malformed:
            yield events  # what came before the junk is good
            raise
        if events:
            if len(piece) > PIECE_BYTES // 2 and len(events) > 1:
                events.is_backlog = True
            yield events
    if unfinished.strip():
        yield Batch([_parse_event(bytes(unfinished))])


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
