"""Keeps a program's own writes from costing it a Lease.

The API server queues a Lease's renewal with the same account's other requests. If hundreds of slow writes are
ahead of it, the renewal comes too late. So while Leases are being written to a server, the number of other
writes in flight to that server is limited. The limit grows after a renewal that was on time, and halves
when one is late. The limit grows slowly, so that it is never far too high before a late renewal lowers it.

Everything here runs on the I/O thread, and needs no lock.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_FIRST_LIMIT, _LEAST_LIMIT = 16, 4
_GROWTH = 1.25
# A renewal is late once this share of its time has gone.
_LATE_AFTER = 0.1
# The limit ends so many renewal deadlines after the last write of a Lease.
_LASTS_FOR = 2


class WriteAdmission:
    """For one server."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit = math.inf
        self._in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._adjusted_at = -math.inf
        self._expiry: asyncio.TimerHandle | None = None

    async def enter(self) -> None:
        """For a write that is not a Lease's. Call `leave` when its reply has come."""
        if self._in_flight < self._limit and not self._waiting:
            self._in_flight += 1
            return
        self._waiting.append(admitted := self._loop.create_future())
        try:
            await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():  # it was admitted at the last moment
                self.leave()
            raise

    def leave(self) -> None:
        self._in_flight -= 1
        self._admit()

    @contextmanager
    def lease_write(self, seconds: float) -> Iterator[None]:
        """Write a Lease within this block. `seconds` is the time that the write has to succeed."""
        began = self._loop.time()
        if self._expiry is None:
            self._limit = max(_FIRST_LIMIT, self._in_flight)
        else:
            self._expiry.cancel()
        self._expiry = self._loop.call_later(_LASTS_FOR * max(seconds, 1), self._end_limit)
        late = self._loop.call_later(_LATE_AFTER * seconds, self._halve, began)
        try:
            yield
        finally:
            late.cancel()
        # Shards write many Leases at once, and all of those count as one renewal.
        is_next_round = began > self._adjusted_at + _LATE_AFTER * seconds
        if self._loop.time() < late.when() and is_next_round and self._waiting:
            self._adjust(_GROWTH * self._limit)

    def _halve(self, began: float) -> None:
        if began > self._adjusted_at and self._in_flight > _LEAST_LIMIT:
            self._adjust(max(_LEAST_LIMIT, min(self._limit, self._in_flight) // 2))

    def _end_limit(self) -> None:
        self._expiry = None
        self._adjust(math.inf)

    def _adjust(self, limit: float) -> None:
        self._limit, self._adjusted_at = limit, self._loop.time()
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._in_flight < self._limit:
            if not (admitted := self._waiting.popleft()).cancelled():
                self._in_flight += 1
                admitted.set_result(None)
