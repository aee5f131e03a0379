"""Lists and watches, and the selectors that both take.

A list is built under the store's lock. Its continue token holds the resource version of the first page, so
all pages show the same moment.

A watch works in three steps.

1. It is created under the store's lock, with its initial events or with the changes that it has missed.
2. Each write appends a change to the watch, and wakes the thread of the watch's connection.
3. That thread filters, encodes and sends the changes, without the lock. So a slow client delays no write.
"""

from __future__ import annotations

import base64
import contextlib
import selectors
import socket
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping

import msgspec

from informer._model.selectors import field_selector, label_selector
from informer.testing._fake.decoding import from_stored, to_served
from informer.testing._fake.kinds import Document, Kind
from informer.testing._fake.messages import (
    Failure,
    invalid_options,
    not_allowed,
    not_one_of,
    query_flag,
    query_integer,
    requested_version,
)
from informer.testing._fake.storage import Store, StoredChange, dig, key_of, with_metadata

# What a field selector sees in a built-in object that leaves the field out.
_WHEN_ABSENT = {
    "spec.hostNetwork": "false",
    "spec.restartPolicy": "Always",
    "spec.schedulerName": "default-scheduler",
    "spec.type": "ClusterIP",
    "spec.unschedulable": "false",
    "status.replicas": "0",
    "status.successful": "0",
}


class SelectionPredicate:
    """The namespace and selectors of a list, watch or deletecollection request."""

    def __init__(self, kind: Kind, namespace: str | None, query: Mapping[str, str]) -> None:
        labels, fields = query.get("labelSelector", ""), query.get("fieldSelector", "")
        try:
            self._labels = label_selector(labels)
            self._fields = field_selector(fields)
        except ValueError as error:
            raise Failure(400, str(error)) from None
        self._kind = kind
        self._paths = {"metadata.name": "metadata.name", **kind.selectable}
        if kind.namespaced or not (kind.custom or kind.selectable):
            self._paths["metadata.namespace"] = "metadata.namespace"
        for requirement in self._fields.requirements:
            if requirement.field not in self._paths:
                raise Failure(400, f"field label not supported: {requirement.field}")
        self.namespace = namespace
        by_name = any(r.field == "metadata.name" and r.equal for r in self._fields.requirements)
        self.is_one_object = by_name and bool(namespace or not kind.namespaced)
        self.has_selectors = bool(labels or fields)

    def matches(self, obj: Document) -> bool:
        metadata = obj["metadata"]
        if self.namespace and metadata.get("namespace") != self.namespace:
            return False
        return not self.has_selectors or (
            self._labels.matches(metadata.get("labels", {}))
            and self._fields.matches(lambda field: self._value(obj, field))
        )

    def _value(self, obj: Document, field: str) -> str:
        """Return the text that a field selector compares with, for this field of `obj`."""
        if not field.startswith("metadata."):
            obj = from_stored(self._kind, obj)
        value = dig(obj, *self._paths[field].split("."))
        if value is None:
            if self._kind.custom:
                return ""
            value = obj["reportingComponent"] if field == "source" else _WHEN_ABSENT.get(field, "")
        return str(value).lower() if isinstance(value, bool) else str(value)


_LATEST = -1  # A continue token with this version lists the objects as they are now.


def require_reached(store: Store, version: int) -> None:
    """Answer 504 if a request names a resource version that is newer than the store's."""
    if version > store.version:
        cause = {"reason": "ResourceVersionTooLarge", "message": "Too large resource version"}
        raise Failure(
            504,
            f"Timeout: Too large resource version: {version}, current: {store.version}",
            details={"causes": [cause], "retryAfterSeconds": 1},
        )


def list_objects(
    store: Store, kind: Kind, selection: SelectionPredicate, query: Mapping[str, str], *, metadata_only: bool
) -> Document:
    """Build one page of a list. If more objects may follow, the page has a continue token."""
    table = store.tables[kind.table]
    # The real server answers resourceVersion=0 from its cache, and ignores the limit.
    limit = 0 if query.get("resourceVersion") == "0" else max(query_integer(query, "limit"), 0)
    version, after = _starting_point(store, query, limit)
    if version < table.history_start:
        if not after:
            raise Failure(410, "The resourceVersion for the provided list is too old.")
        raise Failure(
            410,
            "The provided continue parameter is too old to display a consistent list result. Start a new "
            "list, or go on inconsistently with the token in this reply.",
            metadata={"continue": _token(_LATEST, after)},
        )

    keys, objects = table.as_of(version)
    start, end = bisect_right(keys, after), len(keys)
    # A namespace's keys are sorted between "name/" and "name0", because "0" follows "/".
    if selection.namespace:
        start = max(start, bisect_left(keys, f"{selection.namespace}/"))
        end = bisect_left(keys, f"{selection.namespace}0")
    items: list[Document] = []
    metadata: Document = {"resourceVersion": str(version)}
    for position in range(start, end):
        if limit and len(items) == limit and not selection.is_one_object:
            metadata["continue"] = _token(version, key_of(items[-1]))
            if not selection.has_selectors:
                metadata["remainingItemCount"] = end - position
            break
        if selection.matches(objects[keys[position]]):
            items.append(objects[keys[position]])
    return as_list(kind, items, metadata, metadata_only=metadata_only)


def as_list(kind: Kind, items: list[Document], metadata: Document, *, metadata_only: bool) -> Document:
    """Wrap stored objects in the List that a client receives."""
    if kind.custom and not metadata_only:
        metadata = {"continue": "", **metadata}
    served = [to_served(kind, item, metadata_only=metadata_only, in_list=True) for item in items]
    return {
        "kind": "PartialObjectMetadataList" if metadata_only else kind.list_kind,
        "apiVersion": "meta.k8s.io/v1" if metadata_only else kind.api_version,
        "metadata": metadata,
        "items": (served or None) if metadata_only else served,
    }


def _starting_point(store: Store, query: Mapping[str, str], limit: int) -> tuple[int, str]:
    """Return the resource version to list at, and the key after which the page starts."""
    _check_list_options(query)
    version, match = requested_version(query), query.get("resourceVersionMatch")
    if token := query.get("continue"):
        if version:
            raise Failure(400, "specifying resource version is not allowed when using continue")
        try:
            version, after = msgspec.json.decode(base64.urlsafe_b64decode(token), type=tuple[int, str])
        except ValueError:
            raise Failure(400, "invalid continue token: this server did not issue it") from None
        require_reached(store, version)
        return store.version if version == _LATEST else version, after
    require_reached(store, version)
    exact = match == "Exact" or (version and limit and not match)
    return version if exact else store.version, ""


def _check_list_options(query: Mapping[str, str]) -> None:
    field, causes = "resourceVersionMatch", []
    if match := query.get(field):
        if not query.get("resourceVersion"):
            causes.append(not_allowed(field, f"{field} is forbidden unless resourceVersion is provided"))
        if query.get("continue"):
            causes.append(not_allowed(field, f"{field} is forbidden when continue is provided"))
        if match not in ("Exact", "NotOlderThan"):
            causes.append(not_one_of(field, ("Exact", "NotOlderThan", "")))
        if match == "Exact" and query.get("resourceVersion") == "0":
            causes.append(not_allowed(field, f'{field} "exact" is forbidden for resourceVersion "0"'))
    if "sendInitialEvents" in query:
        causes.append(not_allowed("sendInitialEvents", "sendInitialEvents is forbidden for list"))
    if causes:
        raise invalid_options("ListOptions", *causes)


def _token(version: int, after: str) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode((version, after))).decode()


# These times are the real server's, in seconds.
_DEFAULT_TIMEOUT = 1800
_BOOKMARK_INTERVAL = 60
_LAST_BOOKMARK_LEAD = 2

_MAX_BACKLOG = 100_000  # A watch with this many unsent changes is ended, because its client is not reading.
_CHUNK_EVENTS = 256


class Watch:
    """One open watch.

    The caller must hold the store's lock to create a Watch, and to call `offer` or `end`. That lock guards
    `_pending` and `_ended`.
    """

    def __init__(
        self,
        store: Store,
        kind: Kind,
        selection: SelectionPredicate,
        query: Mapping[str, str],
        *,
        metadata_only: bool,
    ) -> None:
        _check_watch_options(query)
        self._store, self._kind, self._selection = store, kind, selection
        self._table = table = store.tables[kind.table]
        self._metadata_only = metadata_only
        self._bookmarks = query_flag(query, "allowWatchBookmarks")
        self._deadline = time.monotonic() + (query_integer(query, "timeoutSeconds") or _DEFAULT_TIMEOUT)
        self._pending: list[StoredChange] = []
        self._initial_events: list[tuple[str, Document]] = []
        self._ended = False
        self.cut = False  # If True, the reply ends without its final chunk, as on a broken connection.

        version = requested_version(query)
        is_explicit = "sendInitialEvents" in query
        if query_flag(query, "sendInitialEvents") if is_explicit else not version:
            keys, objects = table.as_of(version := store.version)
            self._initial_events = [
                ("ADDED", self._served(objects[k])) for k in keys if selection.matches(objects[k])
            ]
            if is_explicit and self._bookmarks:
                self._initial_events.append(
                    self._bookmark(version, annotations={"k8s.io/initial-events-end": "true"})
                )
        elif not version:
            version = store.version
        elif version < table.history_start:
            expired = Failure(410, f"too old resource version: {version} ({table.history_start})")
            self._initial_events, self._ended = [("ERROR", expired.status)], True
        else:
            self._pending = table.changes_after(version)
        self._start = self._processed = version
        # A bookmark is only sent for a resource version that is newer than this.
        self._bookmarked = self._pending[-1].version if self._pending else version

        # Writers wake the connection's thread through a socket pair. With a socket, one select() can also
        # notice that the client has hung up.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        if not self._ended:
            table.watchers.add(self)

    def offer(self, change: StoredChange) -> None:
        """Queue a change for the connection's thread to send."""
        # A watch may start at a future resource version. It then skips all changes up to that version, as on
        # the real server.
        if self._ended or change.version <= self._start:
            return
        self._pending.append(change)
        if len(self._pending) >= _MAX_BACKLOG:
            self.end()
        elif len(self._pending) == 1:
            self._wake()

    def end(self, *, cut: bool = False) -> None:
        """End the watch after the queued changes. With `cut`, the client sees a broken connection."""
        self._ended, self.cut = True, cut
        self._wake()

    def close(self) -> None:
        with self._store.lock:
            self._table.watchers.discard(self)
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def chunks(self, client: socket.socket) -> Iterator[bytes]:
        """Yield encoded events until the watch is ended, its timeout passes, or the client hangs up."""
        events, self._initial_events = self._initial_events, []
        bookmark_at = self._next_bookmark()
        with selectors.DefaultSelector() as waiting:
            waiting.register(client, selectors.EVENT_READ)
            waiting.register(self._wakeup_reader, selectors.EVENT_READ)
            while True:
                with self._store.lock:
                    changes, self._pending, ended = self._pending, [], self._ended
                events += filter(None, map(self._event, changes))
                now = time.monotonic()
                if now >= bookmark_at:
                    bookmark_at = self._next_bookmark()
                    if self._bookmarks and self._processed > self._bookmarked:
                        events.append(self._bookmark(self._processed))
                        self._bookmarked = self._processed
                yield from _encode(events)
                if ended or now >= self._deadline:
                    return
                events = []
                for ready, _ in waiting.select(bookmark_at - now):
                    if ready.fileobj is client:
                        self.cut = True
                        return
                    self._wakeup_reader.recv(4096)

    def _wake(self) -> None:
        # If the socket's buffer is full, a wake-up is pending already.
        with contextlib.suppress(BlockingIOError):
            self._wakeup_writer.send(b"!")

    def _next_bookmark(self) -> float:
        """Return when to send the next bookmark: every minute, and shortly before the timeout.

        Once that last bookmark is past, return the time at which the watch times out.
        """
        now, last = time.monotonic(), self._deadline - _LAST_BOOKMARK_LEAD
        return min(now + _BOOKMARK_INTERVAL, last) if now < last else self._deadline

    def _event(self, change: StoredChange) -> tuple[str, Document] | None:
        """Turn a change into a watch event, or None if the selectors match neither the old nor new object.

        An object that starts to match is ADDED, and an object that stops matching is DELETED.
        """
        self._processed = change.version
        before = change.old if change.old and self._selection.matches(change.old) else None
        if change.new and self._selection.matches(change.new):
            return "MODIFIED" if before else "ADDED", self._served(change.new)
        if before:
            return "DELETED", self._served(with_metadata(before, resourceVersion=str(change.version)))
        return None

    def _bookmark(self, version: int, **metadata: Document) -> tuple[str, Document]:
        return "BOOKMARK", self._served({"metadata": {"resourceVersion": str(version), **metadata}})

    def _served(self, obj: Document) -> Document:
        return to_served(self._kind, obj, metadata_only=self._metadata_only)


def _encode(events: list[tuple[str, Document]]) -> Iterator[bytes]:
    for start in range(0, len(events), _CHUNK_EVENTS):
        yield b"".join(
            msgspec.json.encode({"type": type_, "object": obj}) + b"\n"
            for type_, obj in events[start : start + _CHUNK_EVENTS]
        )


def _check_watch_options(query: Mapping[str, str]) -> None:
    field = "resourceVersionMatch"
    if "sendInitialEvents" in query:
        if query.get(field) != "NotOlderThan":
            why = f"sendInitialEvents requires setting {field} to NotOlderThan"
            raise invalid_options("ListOptions", not_allowed(field, why))
    elif query.get(field):
        why = f"{field} is forbidden for watch unless sendInitialEvents is provided"
        raise invalid_options("ListOptions", not_allowed(field, why))
