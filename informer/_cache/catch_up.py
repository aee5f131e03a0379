"""CatchUp: proves, on request, that one reflector's objects are as new as a consistent read.

The read is a list of metadata, in a task beside the watch, and serves every request made before it began.
The watch then has to close the Gap between that list and the store. Only a watch that delivers nothing
meanwhile is renewed, and if that does not help either, the reflector lists afresh.

_lock guards all fields that change. It is taken under the store's write lock, never the other way round.

What a cache can be asked to come as far as: a consistent read, or one write.

Gap: how a store differs from a consistent list, until watch events have closed the difference.

The list has only metadata. Going on with the watch, rather than taking the list's word, means that handlers
which were already running still see every step.

The check for a server that was restored from a backup, and so has gone back in time.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Protocol, TypeAlias

from informer._cache.indexer import Change, Partition
from informer._cache.reflector_context import Assignment
from informer._client.list_watch import ListerWatcher, Pager
from informer._model.errors import ApiError, NotFound
from informer._model.object import Head, Object, ends_deletion, read_head
from informer._model.rawjson import Malformed, Members
from informer._model.resource import Resource, url_path
from informer._model.selectors import FieldRequirement, Selection
from informer._model.validation import is_at_least, is_before, object_key
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import log
from informer._runtime.retry import Backoff, FailureTracker, drop_locals, retry_after

# Tells whether what was asked for has come. It is cheap, never blocks, and stays true once it is.
DoneCheck: TypeAlias = Callable[[], bool]

# Numbers the requests for a catch-up and the reads that serve them, to tell which came first.
next_number = itertools.count(1).__next__


def already_done() -> bool:
    """The DoneCheck of what is there already."""
    return True


class Purpose(IntEnum):
    FAILED_WRITE = 0  # or any other of a reconcile's. These can come without end, so reads are rationed
    WAIT = 1
    NEW_LEADER = 2


@dataclass(frozen=True)
class CatchUpRequest:
    """Asks that a cache match a consistent read begun after now: all of it, or one kind in one namespace."""

    purpose: Purpose
    resource: Resource | None = None
    namespace: str | None = None
    number: int = field(default_factory=next_number)
    at: float = field(default_factory=lambda: clock.now())


class AwaitedWrite:
    def __init__(
        self,
        resource: Resource,
        obj: Object,
        *,
        gone: bool = False,
        key: str | None = None,
        purpose: Purpose = Purpose.FAILED_WRITE,
    ) -> None:
        """`key` is for a body that lacks its namespace."""
        self.resource = resource
        self.object = obj
        self.key = key
        self.gone = gone or ends_deletion(obj)  # the reply to that write has the old resourceVersion
        # For a cache that has to ask the server whether the kind or the namespace belongs in it.
        self.request = CatchUpRequest(purpose, resource, (key or obj.key).rpartition("/")[0] or None)
        self._selected: dict[Selection, bool] = {}

    def is_shown(self, version: str | None, cached: Object | None, selection: Selection) -> bool:
        """Whether a store shows it. Read its `version` before `cached`: it moves after the objects."""
        written = self.object
        passed = is_at_least(version, written.resource_version)
        if cached is not None and (not written.uid or cached.uid == written.uid):
            return not self.gone and (
                passed or is_at_least(cached.resource_version, written.resource_version)
            )
        # It is absent: removed already, or its add is still to come. If versions cannot tell, assume removed.
        if passed or not written.resource_version.isdecimal() or (self.gone and version == ""):
            return True
        if selection not in self._selected:
            self._selected[selection] = selection.includes(written)
        return not self._selected[selection]


class Gap:
    def __init__(
        self, listed: dict[Hashable, str], listed_at: str, cached: Mapping[Hashable, Object], cached_at: str
    ) -> None:
        """`listed` has each key's resourceVersion on the server, and is used up."""
        self.listed_at = listed_at
        self.cached_at = cached_at
        # Where the two differ: the server's version, or None if it has no such object.
        self._wanted: dict[Hashable, str | None] = {}
        self.contradicts = False  # the server's past is not the one that the watch has reported
        store_is_ahead = self._has_passed(cached_at)
        for key, obj in cached.items():
            if (version := listed.pop(key, None)) != obj.resource_version:
                self._wanted[key] = version
                # A store that has passed the list may differ only in what it changed afterwards.
                self.contradicts |= store_is_ahead and is_at_least(listed_at, obj.resource_version)
        self._wanted.update(listed)
        if listed_at and not is_before(listed_at, cached_at):
            self.contradicts |= any(each and is_at_least(cached_at, each) for each in self._wanted.values())
        self._open = set() if store_is_ahead else set(self._wanted)

    def _has_passed(self, version: str) -> bool:
        return bool(self.listed_at) and is_at_least(version, self.listed_at)

    def forgive(self, keys: Iterable[Hashable], cached: Mapping[Hashable, Object]) -> None:
        """These changed while the list was read, so the store may be ahead of it rather than behind."""
        for key in keys:
            obj, wanted = cached.get(key), self._wanted.get(key)
            if obj is None or wanted is None or not is_before(obj.resource_version, wanted):
                self._open.discard(key)

    def narrow(self, changes: list[Change], version: str) -> None:
        """Take in the events that have brought the store to `version`."""
        if self._has_passed(version):
            self._open.clear()
        elif not version or version != self.cached_at:  # otherwise they came before the comparison
            for obj, gone in changes:
                if self._wanted.get(obj.key) == (None if gone else obj.resource_version):
                    self._open.discard(obj.key)
                elif version:
                    self._open.add(obj.key)

    @property
    def closed(self) -> bool:
        return not self._open


# Reads for failed writes begin a second apart or more, and take at most a third of the time.
_RATION = 1.0
_REST_FOR_EACH_SECOND = 2.0
# How long a watch that owes events may be silent before it is renewed, and then before a list replaces it.
_SILENCE = (1.0, 3.0)
_SILENCE_IF_RATIONED = (5.0, 5.0)
# A new leader should not find out a minute later that its watch was dead all along.
_SILENCE_AFTER_A_WIN = 2.0


class Watcher(Protocol):
    """What a CatchUp needs of its reflector."""

    def lister(self) -> ListerWatcher: ...
    def reconnect(self) -> None: ...
    def end_backoff(self) -> None: ...
    def relist(self, *, restored: bool = False) -> None: ...
    def log_fields(self) -> dict[str, str]: ...


@dataclass
class _OpenGap:
    gap: Gap
    number: int  # of the read that found it
    silent_since: float
    renewed: bool = False


class CatchUp:
    def __init__(self, watcher: Watcher, partition: Partition, assignment: Assignment) -> None:
        self.error: Exception | None = None  # of the last read, while another is still needed
        self._watcher = watcher
        self._partition = partition
        self._assignment = assignment
        self._timers = assignment.timers
        self._pager = Pager(assignment.settings.page_size)
        self.faults = FailureTracker("the informer's catch-up", Backoff(), quiet=assignment.quiet)
        self._lock = threading.Lock()
        self._asked = dict.fromkeys(Purpose, -1)  # the number of the latest request for each
        self._matched = 0  # the number of the latest read that the store has matched
        self._list_is_due = True  # the reflector's own list will serve, or there is nothing to read
        self._reading = False
        self._touched: set[Hashable] = set()  # during a read, by a watch whose versions prove nothing
        self._open: _OpenGap | None = None
        self._retry_at = self._ration_at = 0.0
        self._version_at_win: str | None = None
        self._doubt: CatchUpRequest | None = None  # the store is trusted again once this has been served

    def doubt(self) -> None:
        """Events may be missing from the store. This costs no read until somebody calls `is_trusted`."""
        self._doubt = CatchUpRequest(Purpose.WAIT)

    def is_trusted(self) -> bool:
        """Whether the store has matched a read that began after the latest `doubt`. If not, asks for one."""
        doubt = self._doubt
        return doubt is None or self.ask(doubt)()

    def ask(self, request: CatchUpRequest) -> DoneCheck:
        """Asking again with the same request costs nothing."""
        with self._lock:
            is_new = request.number > max(self._matched, self._asked[request.purpose])
            if is_new:
                self._asked[request.purpose] = request.number
                self._plan()
        if is_new and request.purpose is not Purpose.FAILED_WRITE:
            self._watcher.end_backoff()
        return lambda: self._matched > request.number

    def list_begins(self) -> int:
        """The reflector is about to list. Returns the number of that read."""
        with self._lock:
            self._list_is_due, self._open = True, None
        return next_number()

    def listed(self, number: int) -> None:
        with self._lock:
            self._list_is_due = False
            self._match(number)

    def watched(self, changes: list[Change], version: str) -> bool:
        """The watch has brought these. True if that ends a catch-up."""
        if self._open is None and (version or not self._reading):
            return False
        with self._lock:
            if self._reading and not version:
                self._touched.update(obj.key for obj, _ in changes)
            if (current := self._open) is None:
                return False
            current.gap.narrow(changes, version)
            if version.isdecimal():  # otherwise even a busy watch may never be seen to pass the list
                current.silent_since = clock.now()
            if current.gap.closed:
                self._open = None
                self._match(current.number)
            return current.gap.closed

    def _is_needed(self) -> bool:
        return max(self._asked.values()) > self._matched

    def _is_urgent(self) -> bool:
        return max(self._asked[Purpose.WAIT], self._asked[Purpose.NEW_LEADER]) > self._matched

    def _match(self, number: int) -> None:
        self._matched = max(self._matched, number)
        if not self._is_needed() and not self._reading:
            self.error = None
            self.faults.reset()
        self._plan()

    def _plan(self) -> None:
        if (moment := self._next_step_at()) is not None:
            self._timers.set(self._take_step, moment)

    def _next_step_at(self) -> float | None:
        if self._open is not None:
            silence = _SILENCE if self._is_urgent() else _SILENCE_IF_RATIONED
            return self._open.silent_since + silence[self._open.renewed]
        if self._reading or self._list_is_due or not self._is_needed():
            return None
        return self._retry_at if self._is_urgent() else max(self._retry_at, self._ration_at)

    def _take_step(self) -> None:
        step: Callable[[], None] | None = None
        with self._lock:
            moment = self._next_step_at()
            if moment is None or moment > clock.now():
                pass
            elif self._open is None:
                self._reading, step = True, self._begin_read
            elif not self._open.renewed:
                self._open.renewed, self._open.silent_since, step = True, clock.now(), self._watcher.reconnect
            else:
                self._open, self._list_is_due, step = None, True, self._watcher.relist
            self._plan()
        if step is not None:
            step()

    def _begin_read(self) -> None:
        try:
            self._assignment.tasks.start(self._read())
        except RuntimeError as error:
            self._end_read(clock.now(), error)

    async def _read(self) -> None:
        began, failure = clock.now(), None
        try:
            async with self._assignment.tasks.catch_up_reads:
                began = clock.now()
                await self._list_metadata()
        except Cancelled:
            return
        except Exception as error:
            failure = error
        self._end_read(began, failure)

    async def _list_metadata(self) -> None:
        number, version_before = next_number(), self._partition.version
        listed: dict[Hashable, str] = {}

        def take(item: Members) -> None:
            if not (head := read_head(item)).name:
                raise Malformed("an item has no name")
            listed[object_key(head.namespace, head.name)] = head.resource_version or ""

        def start() -> Callable[[Members], None]:
            listed.clear()
            return take

        listed_at = await self._pager.read_all(replace(self._watcher.lister(), metadata_only=True), start)
        await self._assignment.tasks.compute(lambda: self._compare(number, version_before, listed, listed_at))

    def _compare(
        self, number: int, version_before: str | None, listed: dict[Hashable, str], listed_at: str
    ) -> None:
        with self._partition.held_still() as cached:
            version = self._partition.version
            if version is None or version_before is None:  # the kind has gone meanwhile
                return
            gap = Gap(listed, listed_at, cached, version)
            restored = gap.contradicts or is_before(listed_at, version_before)
            with self._lock:
                gap.forgive(self._touched, cached)
                if self._asked[Purpose.NEW_LEADER] > self._matched and is_before(version, listed_at):
                    self._version_at_win = version
                    self._timers.set(self._renew_if_silent, clock.after(_SILENCE_AFTER_A_WIN))
                if restored:
                    self._list_is_due = True
                elif gap.closed:
                    self._match(number)
                elif not self._list_is_due:
                    self._open = _OpenGap(gap, number, clock.now())
        if restored:
            log.warning("the cache contradicts the server; listing afresh", **self._watcher.log_fields())
            self._watcher.relist(restored=True)

    def _renew_if_silent(self) -> None:
        if self._open is None and self._partition.version == self._version_at_win:
            self._watcher.reconnect()

    def _end_read(self, began: float, error: Exception | None) -> None:
        now, delay, was_failing = clock.now(), 0.0, self.error is not None
        if error is None:
            self.faults.recovered(**self._watcher.log_fields())
        else:
            delay = max(self.faults.failed(error, **self._watcher.log_fields()), retry_after(error))
            drop_locals(error)
            self.doubt()
            if isinstance(error, NotFound):  # the next watch finds out whether the kind has gone or moved
                self._watcher.reconnect()
        with self._lock:
            self._reading, self.error = False, error if self._is_needed() else None
            self._touched.clear()
            self._retry_at = now + delay
            self._ration_at = max(began + _RATION, now + _REST_FOR_EACH_SECOND * (now - began))
            self._plan()
        self._assignment.on_state_change(was_failing or error is not None)


# A request for the past that fails with one of these is worth making again. Others mean it cannot be had.
_PASSING = (429, 502, 503)


async def went_back(lister: ListerWatcher, resource: Resource, version: str, witness: Object | None) -> bool:
    """Whether the server was restored to a state from before `version`.

    It would accept a watch from there all the same. If it has already counted past `version` again, the
    `witness`, the newest cached object, tells: in the same history, the server had that object at `version`.
    """
    if witness is not None:
        by_name = str(FieldRequirement("metadata.name", True, witness.name))
        selector = ",".join(filter(None, [lister.query.get("fieldSelector"), by_name]))
        path = url_path(resource, witness.namespace)
        lister = replace(lister, path=path, query={**lister.query, "fieldSelector": selector})
    lister = replace(lister, metadata_only=True)

    async def read(**query: str) -> tuple[str, bool]:
        heads: list[Head] = []
        page = lister.ask_for_page({"limit": "1", **query})
        meta = await lister.read_page(page, lambda item: heads.append(read_head(item)))
        found = {(head.uid or "", head.resource_version) for head in heads}
        return meta.resource_version, witness is None or (witness.uid, witness.resource_version) in found

    try:
        now_at, agrees = await read()
    except ApiError as error:
        if error.status == 400:  # an aggregated API that cannot select by name
            return False
        raise
    if is_before(now_at, version):
        return True
    try:
        return not agrees and not (await read(resourceVersion=version, resourceVersionMatch="Exact"))[1]
    except ApiError as error:
        if error.status in _PASSING:
            raise
        return False
