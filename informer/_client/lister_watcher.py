"""Listing and watching one collection: paging, and the framing of watch events."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from informer._http.transport import Transport
from informer._model import rawjson
from informer._model.errors import ApiError, Unreachable
from informer._model.rawjson import Malformed, Members
from informer._runtime.cancellation import Cancellation

T = TypeVar("T")

# The server takes requests of up to 3 MiB, and JSON's escapes can make one six times as long.
MAX_EVENT_BYTES = 32 * 1024 * 1024
MAX_PAGE_BYTES = 256 * 1024 * 1024
_FIRST_BUFFER_BYTES = 8 * 1024 * 1024
_PAGE_TIMEOUT = 300.0
# How long after `timeoutSeconds` a watch that has not ended counts as dead.
_WATCH_GRACE = 2.0


class NotKubernetes(Unreachable):
    """The server, or something in front of it, sent what is not a list or a watch event."""


class PageTooLarge(NotKubernetes):
    pass


class ListMeta(msgspec.Struct, rename={"resource_version": "resourceVersion", "token": "continue"}):
    resource_version: str = ""
    token: str | None = None


class Page(msgspec.Struct):
    metadata: ListMeta
    items: list[Members] | None


class Event(msgspec.Struct, gc=False):
    type: str
    object: Members


_decode_page = msgspec.json.Decoder(Page).decode
_decode_event = msgspec.json.Decoder(Event).decode


class _PageBuffer:
    """Holds one page after another. It is mapped, because malloc would keep the memory after the list."""

    def __init__(self) -> None:
        self._map = self._reserve(_FIRST_BUFFER_BYTES)

    @staticmethod
    def _reserve(size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # costs nothing until it is written to

    def fill(self, pieces: Iterable[bytes]) -> memoryview | None:
        """All of `pieces`, or None if they pass the limit."""
        size = 0
        for piece in pieces:
            end = size + len(piece)
            if end > MAX_PAGE_BYTES:
                return None
            if end > len(self._map):
                larger = self._reserve(min(8 * end, MAX_PAGE_BYTES))
                larger[:size] = memoryview(self._map)[:size]
                self._map = larger
            self._map[size:end] = piece
            size = end
        return memoryview(self._map)[:size]


@dataclass(frozen=True)
class ListerWatcher:
    transport: Transport
    path: str
    query: Mapping[str, str]
    metadata_only: bool = False
    cancel: Cancellation | None = None
    idle_timeout: float = 60

    def read_all(self, page_size: int | None, take: Callable[[Members], object]) -> str:
        """Give each item of a consistent list to `take`, and return the list's resourceVersion."""
        query = {"limit": str(page_size)} if page_size else {}
        tokens, buffer = set(), _PageBuffer()
        while True:
            meta = self.read_page(query, take, buffer)
            if not meta.token:
                return meta.resource_version
            if meta.token in tokens:
                raise NotKubernetes(f"GET {self.path}: the server sends the same page again and again")
            tokens.add(meta.token)
            query["continue"] = meta.token

    def read_page(
        self, query: Mapping[str, str], take: Callable[[Members], object], buffer: _PageBuffer | None = None
    ) -> ListMeta:
        """`take` must copy what it keeps of an item: the next page overwrites it."""
        buffer = buffer or _PageBuffer()
        with self.transport.stream(
            self.path,
            query={**self.query, **query},
            accept=self._accept("PartialObjectMetadataList"),
            timeout=_PAGE_TIMEOUT,
            idle_timeout=self.idle_timeout,
            cancel=self.cancel,
            gzip=True,
        ) as pieces:
            text = buffer.fill(pieces)
            if text is None:
                raise PageTooLarge(
                    f"GET {self.path}: a page is larger than the limit of {MAX_PAGE_BYTES >> 20} MiB"
                )
        with self._blame_server("list"):
            page = _parse_page(text)
            for item in page.items or ():
                take(item)
        return page.metadata

    @contextmanager
    def watch(
        self, resource_version: str, seconds: int, cancel: Cancellation
    ) -> Iterator[Iterator[list[Event]]]:
        """The events after `resource_version`, in the batches in which they arrive."""
        query = {
            **self.query,
            "watch": "true",
            "resourceVersion": resource_version,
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
        except Malformed as error:
            raise NotKubernetes(
                f"GET {self.path}: the reply is not a Kubernetes {expected}: {error}. "
                f"Check what stands between here and {self.transport.host}"
            ) from None


class Pager:
    """Reads whole lists, and remembers what size of page the server could manage. For one thread."""

    def __init__(self, page_size: int) -> None:
        self._wanted_size = page_size
        self._size: int | None = page_size

    def read_all(self, lister: ListerWatcher, start: Callable[[], Callable[[Members], object]]) -> str:
        """Read a consistent list, and return its resourceVersion.

        `start` is called each time that the list begins from the top, and returns what takes its items.
        """
        try:
            version = lister.read_all(self._size, start())
        except PageTooLarge:
            self._size = max(1, (self._size or self._wanted_size) // 8)
            raise
        except ApiError as error:
            if error.status == 410:  # paging took longer than the server keeps history, and may again
                self._size = None
            raise
        self._size = self._size or self._wanted_size
        return version


def frame_events(pieces: Iterable[bytes]) -> Iterator[list[Event]]:
    """Split a watch stream, one event to a line, however it was cut into pieces."""
    unfinished = bytearray()
    for piece in pieces:
        *lines, rest = piece.split(b"\n")
        if lines and unfinished:
            unfinished += lines[0]
            lines[0] = bytes(unfinished)
            unfinished = bytearray()
        unfinished += rest
        events = []
        try:
            for line in lines:
                if line and not line.isspace():
                    events.append(_parse_event(line))
            _check_size(unfinished)
        except Malformed:
            yield events  # what came before the junk is good
            raise
        if events:
            yield events
    if unfinished.strip():
        yield [_parse_event(bytes(unfinished))]


def _check_size(line: bytes | bytearray) -> None:
    if len(line) > MAX_EVENT_BYTES:
        raise Malformed(f"it is larger than the limit of {MAX_EVENT_BYTES >> 20} MiB")


def _parse_event(line: bytes) -> Event:
    _check_size(line)
    try:
        return _decode_event(line)
    except RecursionError:
        kind, body = _required(rawjson.members(line), "type", "object")
        return Event(str(rawjson.decode(kind)), rawjson.members(body))
    except ValueError as error:
        raise rawjson.malformed(error) from None


def _parse_page(text: memoryview) -> Page:
    try:
        try:
            return _decode_page(text)
        except RecursionError:
            meta, items = _required(rawjson.members(text), "metadata", "items")
        return Page(
            msgspec.json.decode(meta, type=ListMeta),
            [rawjson.members(item) for item in rawjson.elements(items)],
        )
    except Malformed:
        raise
    except (ValueError, RecursionError) as error:
        raise rawjson.malformed(error) from None


def _required(fields: Members, *names: str) -> list[msgspec.Raw]:
    if not fields.keys() >= set(names):
        raise Malformed(f"it lacks one of {names}")
    return [fields[name] for name in names]
