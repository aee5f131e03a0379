"""Watches. Writers only queue a change; the connection's own thread filters, encodes and sends it."""

from __future__ import annotations

import contextlib
import selectors
import socket
import time
from collections.abc import Iterator, Mapping

import msgspec

from informer.testing._fake.conversion import to_served
from informer.testing._fake.documents import Document, with_metadata
from informer.testing._fake.kinds import Kind
from informer.testing._fake.query import flag, integer, requested_version
from informer.testing._fake.selection import SelectionPredicate
from informer.testing._fake.status import Failure, invalid_options, not_allowed
from informer.testing._fake.storage import Store, StoredChange

# The real server's timings.
_DEFAULT_TIMEOUT = 1800
_BOOKMARK_INTERVAL = 60
_LAST_BOOKMARK_LEAD = 2

_MAX_BACKLOG = 100_000  # a client this far behind is not reading, and its watch ends
_CHUNK_EVENTS = 256


class Watch:
    """One open watch. Make it under the store's lock, which also guards `_pending` and `_ended`."""

    def __init__(
        self,
        store: Store,
        kind: Kind,
        selection: SelectionPredicate,
        query: Mapping[str, str],
        *,
        metadata_only: bool,
    ) -> None:
        _check_options(query)
        self._store, self._kind, self._selection = store, kind, selection
        self._table = table = store.tables[kind.table]
        self._metadata_only = metadata_only
        self._bookmarks = flag(query, "allowWatchBookmarks")
        self._deadline = time.monotonic() + (integer(query, "timeoutSeconds") or _DEFAULT_TIMEOUT)
        self._pending: list[StoredChange] = []
        self._first: list[tuple[str, Document]] = []
        self._ended = False
        self.cut = False  # end with no final chunk, as a broken connection does

        version = requested_version(query)
        asked = "sendInitialEvents" in query
        if flag(query, "sendInitialEvents") if asked else not version:
            keys, objects = table.as_of(version := store.version)
            self._first = [("ADDED", self._show(objects[k])) for k in keys if selection.matches(objects[k])]
            if asked and self._bookmarks:
                self._first.append(self._bookmark(version, annotations={"k8s.io/initial-events-end": "true"}))
        elif not version:
            version = store.version
        elif version < table.floor:
            expired = Failure(410, f"too old resource version: {version} ({table.floor})")
            self._first, self._ended = [("ERROR", expired.status)], True
        else:
            self._pending = table.changes_after(version)
        self._start = self._seen = version
        self._marked = self._pending[-1].version if self._pending else version  # a bookmark must be newer

        # A socket rather than a condition, so that one wait also notices the client hanging up.
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        if not self._ended:
            table.watchers.add(self)

    def offer(self, change: StoredChange) -> None:
        # A watch from a version still to come misses what leads up to it, as on the real server.
        if self._ended or change.version <= self._start:
            return
        self._pending.append(change)
        if len(self._pending) >= _MAX_BACKLOG:
            self.end()
        elif len(self._pending) == 1:
            self._ring()

    def end(self, *, cut: bool = False) -> None:
        self._ended, self.cut = True, cut
        self._ring()

    def close(self) -> None:
        with self._store.lock:
            self._table.watchers.discard(self)
        self._alarm.close()
        self._bell.close()

    def chunks(self, client: socket.socket) -> Iterator[bytes]:
        """Encoded events, until the watch ends or times out or the client hangs up."""
        events, self._first = self._first, []
        bookmark_at = self._next_bookmark()
        with selectors.DefaultSelector() as waiting:
            waiting.register(client, selectors.EVENT_READ)
            waiting.register(self._alarm, selectors.EVENT_READ)
            while True:
                with self._store.lock:
                    changes, self._pending, ended = self._pending, [], self._ended
                events += filter(None, map(self._event, changes))
                now = time.monotonic()
                if now >= bookmark_at:
                    bookmark_at = self._next_bookmark()
                    if self._bookmarks and self._seen > self._marked:
                        events.append(self._bookmark(self._seen))
                        self._marked = self._seen
                yield from _encode(events)
                if ended or now >= self._deadline:
                    return
                events = []
                for ready, _ in waiting.select(bookmark_at - now):
                    if ready.fileobj is client:
                        self.cut = True
                        return
                    self._alarm.recv(4096)

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):  # full, so it has rung already
            self._bell.send(b"!")

    def _next_bookmark(self) -> float:
        now, last = time.monotonic(), self._deadline - _LAST_BOOKMARK_LEAD
        return min(now + _BOOKMARK_INTERVAL, last) if now < last else self._deadline

    def _event(self, change: StoredChange) -> tuple[str, Document] | None:
        self._seen = change.version
        before = change.old if change.old and self._selection.matches(change.old) else None
        if change.new and self._selection.matches(change.new):
            return "MODIFIED" if before else "ADDED", self._show(change.new)
        if before:
            return "DELETED", self._show(with_metadata(before, resourceVersion=str(change.version)))
        return None

    def _bookmark(self, version: int, **metadata: Document) -> tuple[str, Document]:
        return "BOOKMARK", self._show({"metadata": {"resourceVersion": str(version), **metadata}})

    def _show(self, obj: Document) -> Document:
        return to_served(self._kind, obj, metadata_only=self._metadata_only)


def _encode(events: list[tuple[str, Document]]) -> Iterator[bytes]:
    for start in range(0, len(events), _CHUNK_EVENTS):
        yield b"".join(
            msgspec.json.encode({"type": type_, "object": obj}) + b"\n"
            for type_, obj in events[start : start + _CHUNK_EVENTS]
        )


def _check_options(query: Mapping[str, str]) -> None:
    field = "resourceVersionMatch"
    if "sendInitialEvents" in query:
        if query.get(field) != "NotOlderThan":
            why = f"sendInitialEvents requires setting {field} to NotOlderThan"
            raise invalid_options("ListOptions", not_allowed(field, why))
    elif query.get(field):
        why = f"{field} is forbidden for watch unless sendInitialEvents is provided"
        raise invalid_options("ListOptions", not_allowed(field, why))
