"""Catch-ups: proving, on request, that a reflector's objects are as new as a consistent read of the server.

A watch can lag without any sign. So a new leader, or a controller after a fault, asks for a catch-up.

1. `CatchUp.ask` records the request, and returns a DoneCheck.
2. A task lists the metadata of the objects, while the watch goes on. One such read serves all the requests
   that were made before it began.
3. The list is compared with the store. The differences are a Gap.
4. Watch events close the Gap, and the DoneCheck turns true. The list itself is never stored, so running
   handlers still see every change.
5. If the watch stays silent while the Gap is open, it is reopened. If that does not help, the reflector lists
   again.

Two related checks are here too. AwaitedWrite tells whether a cache shows one write. `went_back` tells whether
the server was restored from a backup.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Protocol, TypeAlias

from informer._cache.indexer import Change, Partition
from informer._cache.reflector_context import ReflectorConfig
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

# A function that tells whether a request has been fulfilled. It is cheap, never blocks, and stays true.
DoneCheck: TypeAlias = Callable[[], bool]

# One counter numbers the requests to catch up with the server, and the lists that serve them. A list serves
# each request that has a lower number.
next_number = itertools.count(1).__next__


def already_done() -> bool:
    """The DoneCheck for a request that needs no waiting."""
    return True


class Purpose(IntEnum):
    """Why a cache is asked to catch up with the server. This decides how urgent the request is."""

    FAILED_WRITE = 0  # Any request from a reconcile. Such requests can be endless, so they are rate limited.
    WAIT = 1  # A caller is waiting, or a cache has to be verified after a fault.
    NEW_LEADER = 2


@dataclass(frozen=True)
class CatchUpRequest:
    """Asks a cache to match a consistent read that begins after this request was made.

    With `resource`, the request covers only that kind in `namespace`. Otherwise it covers the whole cache.
    """

    purpose: Purpose
    resource: Resource | None = None
    namespace: str | None = None
    cluster: str | None = None  # With `resource`, this picks one cluster in the InformerSet of a Fleet.
    number: int = field(default_factory=next_number)
    at: float = field(default_factory=lambda: clock.now())


class AwaitedWrite:
    """A write that the server has accepted, and that somebody wants to see in a cache."""

    def __init__(
        self,
        resource: Resource,
        obj: Object,
        *,
        gone: bool = False,
        key: str | None = None,
        purpose: Purpose = Purpose.FAILED_WRITE,
    ) -> None:
        """`obj` is the server's reply, and `gone` says that the write deleted it.

        Pass `key` if `obj` lacks its namespace.
        """
        self.resource = resource
        self.object = obj
        self.key = key
        # A write that removes the last finalizer deletes the object, but its reply has the old version.
        self.gone = gone or ends_deletion(obj)
        # A cache that lacks the written kind or namespace uses this request to check with the server whether
        # that kind or namespace belongs in the cache.
        namespace = (key or obj.key).rpartition("/")[0] or None
        self.request = CatchUpRequest(purpose, resource, namespace, obj.cluster)
        self._selected: dict[Selection, bool] = {}  # whether each informer's selectors match the object

    def is_shown(self, version: str | None, cached: Object | None, selection: Selection) -> bool:
        """Whether a store shows this write or a later one, or never will because of `selection`.

        `version` is the store's resourceVersion, and `cached` is its object with the written key. Read
        `version` first, because a store updates its objects before its version.
        """
        written = self.object
        passed = is_at_least(version, written.resource_version)
        if cached is not None and (not written.uid or cached.uid == written.uid):
            return not self.gone and (
                passed or is_at_least(cached.resource_version, written.resource_version)
            )
        # The object is not cached. Either it has been removed again, or its add event is still to come.
        # If the resourceVersions cannot be compared, assume that it has been removed.
        if passed or not written.resource_version.isdecimal() or (self.gone and version == ""):
            return True
        # No add event will ever come for an object that the informer's selectors leave out.
        if selection not in self._selected:
            self._selected[selection] = selection.includes(written)
        return not self._selected[selection]


class Gap:
    """The differences between a store and a consistent list, which watch events have yet to remove."""

    def __init__(
        self, listed: dict[Hashable, str], listed_at: str, cached: Mapping[Hashable, Object], cached_at: str
    ) -> None:
        """`listed` maps each key on the server to its resourceVersion. This method removes entries from it.

        `listed_at` and `cached_at` are the resourceVersions of the whole list and of the store.
        """
        self.listed_at = listed_at
        self.cached_at = cached_at
        # For each key on which the list and the store differ: the listed version, or None if not listed.
        self._differences: dict[Hashable, str | None] = {}
        # True if no watch event can explain a difference, as after a restore from a backup.
        self.contradicts = False
        store_is_ahead = self._has_passed(cached_at)
        for key, obj in cached.items():
            if (version := listed.pop(key, None)) != obj.resource_version:
                self._differences[key] = version
                # If the store is newer than the list, only objects that changed after the list may differ.
                self.contradicts |= store_is_ahead and is_at_least(listed_at, obj.resource_version)
        self._differences.update(listed)
        # If the store is not newer than the list, a listed object is a contradiction when the store lacks its
        # version although the watch is already past that version.
        if listed_at and not is_before(listed_at, cached_at):
            self.contradicts |= any(
                each and is_at_least(cached_at, each) for each in self._differences.values()
            )
        # The keys for which the watch has yet to deliver an event.
        self._pending = set() if store_is_ahead else set(self._differences)

    def _has_passed(self, version: str) -> bool:
        """Whether a store at `version` is at least as new as the list."""
        return bool(self.listed_at) and is_at_least(version, self.listed_at)

    def accept_newer(self, keys: Iterable[Hashable], cached: Mapping[Hashable, Object]) -> None:
        """Stop waiting for these keys, unless the cached object is known to be older than the listed one.

        The watch changed these keys while the list was being read, so the store may be ahead of the list.
        """
        for key in keys:
            obj, wanted = cached.get(key), self._differences.get(key)
            if obj is None or wanted is None or not is_before(obj.resource_version, wanted):
                self._pending.discard(key)

    def narrow(self, changes: list[Change], version: str) -> None:
        """Update the pending keys for watch events that have brought the store to `version`."""
        if self._has_passed(version):
            self._pending.clear()
        # Skip events that leave the version at `cached_at`. The store had them when the Gap was computed.
        elif not version or version != self.cached_at:
            for obj, gone in changes:
                if self._differences.get(obj.key) == (None if gone else obj.resource_version):
                    self._pending.discard(obj.key)
                elif version:
                    self._pending.add(obj.key)

    @property
    def closed(self) -> bool:
        return not self._pending


# A catch-up lists the objects' metadata to check the store. Unless the catch-up is urgent, such lists begin
# at least a second apart, and take at most a third of the time.
_MIN_READ_INTERVAL = 1.0
_PAUSE_PER_SECOND_OF_READING = 2.0
# These apply while a list of metadata has shown changes that the watch has yet to deliver. A watch that is
# silent for the first number of seconds is reopened. If the new watch is silent for the second number, the
# reflector lists again.
_SILENCE = (1.0, 3.0)
_SILENCE_IF_NOT_URGENT = (5.0, 5.0)
# A new leader checks its cache against the server. If the watch then delivers nothing for this many seconds,
# the watch is reopened, because its connection may be dead.
_SILENCE_AFTER_A_WIN = 2.0


class Watcher(Protocol):
    """The methods of a Reflector that its CatchUp calls."""

    def lister(self) -> ListerWatcher: ...
    def reconnect(self) -> None: ...
    def end_backoff(self) -> None: ...
    def relist(self, *, restored: bool = False) -> None: ...
    def log_fields(self) -> dict[str, str]: ...


@dataclass
class _OpenGap:
    gap: Gap
    number: int  # the number that `next_number` gave to the list of metadata which found the gap
    silent_since: float
    renewed: bool = False  # The watch has been reopened once because of its silence.


class CatchUp:
    """Checks on request that one reflector's store is up to date, and tells the caller once it is.

    A "read" here is a consistent list of the objects' metadata, which is compared with the store.

    _lock guards all fields that change. It may be taken under the store's write lock, never the other way
    round.
    """

    def __init__(self, watcher: Watcher, partition: Partition, config: ReflectorConfig) -> None:
        # Why the latest list of metadata failed, if a request still waits for one.
        self.error: Exception | None = None
        self._watcher = watcher
        self._partition = partition
        self._config = config
        self._timers = config.timers
        self._pager = Pager(config.settings.page_size)
        self.faults = FailureTracker("the informer's catch-up", Backoff(), quiet=config.quiet)
        self._lock = threading.Lock()
        self._requested = dict.fromkeys(Purpose, -1)  # the latest request number for each purpose
        self._matched = 0  # the number of the latest list from the server that the store has matched
        # True while no list of metadata is needed, because the reflector is about to make a full list, or
        # because its kind is not installed.
        self._list_is_due = True
        self._reading = False
        # The keys that the watch changed during the present list of metadata. They are recorded only if the
        # server's lists have no resourceVersion.
        self._changed_during_read: set[Hashable] = set()
        self._open_gap: _OpenGap | None = None
        self._retry_at = self._rate_limit_until = 0.0
        self._version_at_win: str | None = None
        self._needed_for_trust: CatchUpRequest | None = None  # set by distrust()

    def distrust(self) -> None:
        """Record that the store may have missed events.

        The store is not checked against the server until `is_trusted` is called.
        """
        self._needed_for_trust = CatchUpRequest(Purpose.WAIT)

    def is_trusted(self) -> bool:
        """Whether the store has matched a list from the server since the latest `distrust()`.

        If it has not, this call schedules such a list.
        """
        request = self._needed_for_trust
        return request is None or self.ask(request)()

    def ask(self, request: CatchUpRequest) -> DoneCheck:
        """Schedule a list of metadata for `request`. Repeating a request schedules nothing new.

        The returned check turns true once the store matches a list that began after the request.
        """
        with self._lock:
            is_new = request.number > max(self._matched, self._requested[request.purpose])
            if is_new:
                self._requested[request.purpose] = request.number
                self._schedule()
        if is_new and request.purpose is not Purpose.FAILED_WRITE:
            self._watcher.end_backoff()
        return lambda: self._matched > request.number

    def list_begins(self) -> int:
        """Record that the reflector is about to list, and return the number to pass to `listed`.

        That full list serves all earlier catch-up requests, so they need no list of metadata.
        """
        with self._lock:
            self._list_is_due, self._open_gap = True, None
        return next_number()

    def listed(self, number: int) -> None:
        """Record that the reflector has stored the list which `list_begins` gave this number."""
        with self._lock:
            self._list_is_due = False
            self._match(number)

    def watched(self, changes: list[Change], version: str) -> bool:
        """Record watch events that have been stored.

        Return True if they remove the last differences between the store and the latest list of metadata.
        """
        if self._open_gap is None and (version or not self._reading):
            return False
        with self._lock:
            if self._reading and not version:
                self._changed_during_read.update(obj.key for obj, _ in changes)
            if (current := self._open_gap) is None:
                return False
            current.gap.narrow(changes, version)
            # If the watch is silent for too long while the gap is open, the reflector lists again. Events
            # restart that timer only if versions can be compared. Otherwise a busy watch that never closes
            # the gap would put the relist off for ever.
            if version.isdecimal():
                current.silent_since = clock.now()
            if current.gap.closed:
                self._open_gap = None
                self._match(current.number)
            return current.gap.closed

    def _is_needed(self) -> bool:
        return max(self._requested.values()) > self._matched

    def _is_urgent(self) -> bool:
        return max(self._requested[Purpose.WAIT], self._requested[Purpose.NEW_LEADER]) > self._matched

    def _match(self, number: int) -> None:
        """Record that the store now matches the list from the server that has this number."""
        self._matched = max(self._matched, number)
        if not self._is_needed() and not self._reading:
            self.error = None
            self.faults.reset()
        self._schedule()

    def _schedule(self) -> None:
        if (moment := self._next_step_at()) is not None:
            self._timers.set(self._take_step, moment)

    def _next_step_at(self) -> float | None:
        """Return when to list the metadata, or to act on a silent watch. None means that neither is due."""
        if self._open_gap is not None:
            silence = _SILENCE if self._is_urgent() else _SILENCE_IF_NOT_URGENT
            return self._open_gap.silent_since + silence[self._open_gap.renewed]
        if self._reading or self._list_is_due or not self._is_needed():
            return None
        return self._retry_at if self._is_urgent() else max(self._retry_at, self._rate_limit_until)

    def _take_step(self) -> None:
        """Called by the timer. List the metadata, reopen a silent watch or ask for a relist, as is due."""
        action: Callable[[], None] | None = None
        with self._lock:
            moment, gap = self._next_step_at(), self._open_gap
            if moment is None or moment > clock.now():
                pass
            elif gap is None:
                self._reading = True
                action = self._begin_read
            elif not gap.renewed:
                gap.renewed, gap.silent_since = True, clock.now()
                action = self._watcher.reconnect
            else:
                self._open_gap, self._list_is_due = None, True
                action = self._watcher.relist
            self._schedule()
        if action is not None:
            action()

    def _begin_read(self) -> None:
        try:
            self._config.tasks.start(self._read())
        except RuntimeError as error:
            self._end_read(clock.now(), error)

    async def _read(self) -> None:
        began, failure = clock.now(), None
        try:
            async with self._config.tasks.catch_up_reads:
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
        await self._config.tasks.run_on_worker(
            lambda: self._compare(number, version_before, listed, listed_at)
        )

    def _compare(
        self, number: int, version_before: str | None, listed: dict[Hashable, str], listed_at: str
    ) -> None:
        """Compare a finished list of metadata with the store.

        If they agree, the waiting requests are done. If watch events can explain the differences, wait for
        those events. If the server seems to have been restored from a backup, ask for a relist.

        `version_before` is the store's version when the list began. A list that is older than that version
        comes from a restored server.
        """
        with self._partition.locked() as cached:
            version = self._partition.version
            # The kind is not installed, or was not when the list began.
            if version is None or version_before is None:
                return
            gap = Gap(listed, listed_at, cached, version)
            restored = gap.contradicts or is_before(listed_at, version_before)
            with self._lock:
                gap.accept_newer(self._changed_during_read, cached)
                if self._requested[Purpose.NEW_LEADER] > self._matched and is_before(version, listed_at):
                    self._version_at_win = version
                    self._timers.set(self._renew_if_silent, clock.after(_SILENCE_AFTER_A_WIN))
                if restored:
                    self._list_is_due = True
                elif gap.closed:
                    self._match(number)
                elif not self._list_is_due:
                    self._open_gap = _OpenGap(gap, number, clock.now())
        if restored:
            log.warning("the cache contradicts the server; listing afresh", **self._watcher.log_fields())
            self._watcher.relist(restored=True)

    def _renew_if_silent(self) -> None:
        """Reopen the watch if it has delivered nothing since a new leader checked the store."""
        if self._open_gap is None and self._partition.version == self._version_at_win:
            self._watcher.reconnect()

    def _end_read(self, began: float, error: Exception | None) -> None:
        """Record how a list of metadata has ended, and schedule another if a request is still waiting."""
        now, delay, was_failing = clock.now(), 0.0, self.error is not None
        if error is None:
            self.faults.recovered(**self._watcher.log_fields())
        else:
            delay = max(self.faults.failed(error, **self._watcher.log_fields()), retry_after(error))
            drop_locals(error)
            self.distrust()
            if isinstance(error, NotFound):  # A new watch will find out whether the kind has gone or moved.
                self._watcher.reconnect()
        with self._lock:
            self._reading, self.error = False, error if self._is_needed() else None
            self._changed_during_read.clear()
            self._retry_at = now + delay
            self._rate_limit_until = max(
                began + _MIN_READ_INTERVAL, now + _PAUSE_PER_SECOND_OF_READING * (now - began)
            )
            self._schedule()
        self._config.on_state_change(was_failing or error is not None)


# A list at an old resourceVersion is worth retrying after these HTTP statuses. Any other error status means
# that the server cannot list at that version.
_TRANSIENT_STATUSES = (429, 502, 503)


async def went_back(lister: ListerWatcher, resource: Resource, version: str, newest: Object | None) -> bool:
    """Whether the server has been restored from a backup that is older than `version`.

    A restored server accepts a watch from `version` without complaint, so there are two checks. First, the
    server's present version must not be behind `version`. Second, the server must have `newest`, which is the
    most recently changed object in the cache, or must have had it at `version`.
    """
    if newest is not None:
        by_name = str(FieldRequirement("metadata.name", True, newest.name))
        selector = ",".join(filter(None, [lister.query.get("fieldSelector"), by_name]))
        path = url_path(resource, newest.namespace)
        lister = replace(lister, path=path, query={**lister.query, "fieldSelector": selector})
    lister = replace(lister, metadata_only=True)

    async def read(**query: str) -> tuple[str, bool]:
        """List one object. Return the list's version, and whether the list has `newest` unchanged."""
        heads: list[Head] = []
        page = lister.ask_for_page({"limit": "1", **query})
        meta = await lister.read_page(page, lambda item: heads.append(read_head(item)))
        found = {(head.uid or "", head.resource_version) for head in heads}
        return meta.resource_version, newest is None or (newest.uid, newest.resource_version) in found

    try:
        now_at, agrees = await read()
    except ApiError as error:
        if error.status == 400:  # This is an aggregated API that cannot select by name.
            return False
        raise
    if is_before(now_at, version):
        return True
    try:
        return not agrees and not (await read(resourceVersion=version, resourceVersionMatch="Exact"))[1]
    except ApiError as error:
        if error.status in _TRANSIENT_STATUSES:
            raise
        return False
