"""CatchUp: proves, on request, that one reflector's objects are as new as a consistent read.

The read is a list of metadata, in a task beside the watch, and serves every request made before it began.
The watch then has to close the Gap between that list and the store. Only a watch that delivers nothing
meanwhile is renewed, and if that does not help either, the reflector lists afresh.

_lock guards all fields that change. It is taken under the store's write lock, never the other way round.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Protocol

from informer._client.lister_watcher import ListerWatcher, Pager
from informer._model.errors import NotFound
from informer._model.names import is_before, object_key
from informer._model.object import read_head
from informer._model.rawjson import Malformed, Members
from informer._runtime import clock
from informer._runtime.cancellation import Cancelled
from informer._runtime.faults import Faults, drop_locals
from informer._runtime.log import log
from informer._runtime.retry import Backoff, retry_after
from informer._store.indexer import Change
from informer._store.partition import Partition
from informer._watch.assignment import Assignment
from informer._watch.awaited import CatchUpRequest, Purpose, Ticket, next_number
from informer._watch.gap import Gap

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
        self.faults = Faults("the informer's catch-up", Backoff(), quiet=assignment.quiet)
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

    def ask(self, request: CatchUpRequest) -> Ticket:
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
