"""Limits on the requests that are in flight on the I/O thread.

WriteAdmission keeps a program's own writes from costing it a Lease. The API server queues a Lease's renewal
with the same account's other requests, so hundreds of slow writes can make the renewal come too late.

1. There is no limit until a Lease is written to the server.
2. From then on, only a limited number of other writes are in flight to that server. The others wait in order.
3. The limit halves when a renewal is late. It grows by a few writes when a renewal succeeds in good time
   while writes are waiting. It grows slowly, so that it is never far too high when the server slows down.
4. The limit ends when no Lease has been written for a while.

FileBudget keeps many simultaneous calls from using up the process's file descriptors.

Everything here runs on the I/O thread, and needs no lock.
"""

from __future__ import annotations

import asyncio
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from informer._runtime.cancelling import CancelScope

_FIRST_LIMIT, _LEAST_LIMIT = 16, 4
_GROWTH = 1.25
# The limit rises by at most this many writes at once. Each extra write opens a connection, and a burst of TLS
# handshakes would delay the next renewal.
_LARGEST_STEP = 8
# A Lease's renewal counts as late once this fraction of its request's timeout has passed.
_LATE_AFTER = 0.1
# The limit on writes is lifted if no Lease is written for this many times the timeout of the last Lease
# write.
_LASTS_FOR = 2


class WriteAdmission:
    """Limits the writes in flight to one server, while Leases are being written to that server."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit = math.inf
        self._in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._adjusted_at = -math.inf
        self._expiry: asyncio.TimerHandle | None = None  # The timer that lifts the limit, if there is one.

    async def enter(self) -> None:
        """Wait until a write other than a Lease's may be sent. Call `leave` when that write has ended."""
        if self._in_flight < self._limit and not self._waiting:
            self._in_flight += 1
            return
        self._waiting.append(admitted := self._loop.create_future())
        try:
            await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():  # The write was admitted just before the cancel, so free its place.
                self.leave()
            raise

    def leave(self) -> None:
        self._in_flight -= 1
        self._admit_waiting()

    @contextmanager
    def lease_write(self, scope: CancelScope, has_succeeded: Callable[[], bool]) -> Iterator[None]:
        """Time the write of a Lease that is made within the block, and adjust the limit on other writes.

        `scope` has the write's time limit. `has_succeeded` is called at the end of the block. A write that
        fails quickly must not raise the limit, because the server may be refusing it for overload.
        """
        # Count from the moment when the write was asked for. Many other writes can keep this thread so busy
        # that most of a renewal's delay comes before the renewal gets here.
        began, allowance = self._loop.time() - scope.elapsed(), _LATE_AFTER * scope.seconds
        if self._expiry is None:
            self._limit = max(_FIRST_LIMIT, self._in_flight)
        else:
            self._expiry.cancel()
        self._expiry = self._loop.call_later(_LASTS_FOR * max(scope.seconds, 1), self._end_limit)
        late = self._loop.call_at(began + allowance, self._halve, began)
        try:
            yield
        finally:
            late.cancel()
            if is_late := self._loop.time() >= late.when():
                self._halve(began)  # On a busy event loop, the write can end before the timer runs.
        # A sharded program renews many Leases at once. The limit grows only once for all of those.
        is_next_round = began > self._adjusted_at + allowance
        if has_succeeded() and not is_late and is_next_round and self._waiting:
            self._set_limit(min(_GROWTH * self._limit, self._limit + _LARGEST_STEP))

    def _halve(self, began: float) -> None:
        """Halve the limit on writes, because the Lease renewal that started at the time `began` is late.

        Do nothing if the limit has changed since then, or if only a few writes are in flight.
        """
        if began > self._adjusted_at and self._in_flight > _LEAST_LIMIT:
            self._set_limit(max(_LEAST_LIMIT, min(self._limit, self._in_flight) // 2))

    def _end_limit(self) -> None:
        self._expiry = None
        self._set_limit(math.inf)

    def _set_limit(self, limit: float) -> None:
        self._limit, self._adjusted_at = limit, self._loop.time()
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting and self._in_flight < self._limit:
            if not (admitted := self._waiting.popleft()).cancelled():
                self._in_flight += 1
                admitted.set_result(None)


def admissions_by_server() -> defaultdict[str, WriteAdmission]:
    """Make the table that has a WriteAdmission, the limit on writes, for each server.

    All clients share the table, because a Lease and the other writes often go through different clients.
    """
    return defaultdict(WriteAdmission)


class _Pool(Protocol):
    @property
    def size(self) -> int: ...

    def close_idle(self) -> None: ...


class FileBudget:
    """Lets the calls of all clients together use at most half of the files that the process may open."""

    def __init__(self) -> None:
        max_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
        self._max_connections = max_files // 2 if max_files > 0 else 1 << 20
        self.calls = asyncio.Semaphore(self._max_connections)
        self.pools: set[_Pool] = set()

    def make_room(self, pool: _Pool) -> None:
        """If all pools together have too many connections, close the idle connections of all but `pool`.

        Call this before `pool` opens a connection.
        """
        if sum(each.size for each in self.pools) > self._max_connections:
            for each in self.pools - {pool}:
                each.close_idle()
