"""DeltaStream: a Listener that its reader pulls from.

_lock guards taking from the feed, so that several readers each get whole deltas. `where` runs under it.
"""

from __future__ import annotations

import asyncio
import threading
import time
from typing import Self

from informer._delivery.delta_queue import Marker
from informer._delivery.listener import Listener, ListenerOptions, Source
from informer._delivery.subscription import LOOP_SLICE
from informer._model.delta import Delta
from informer._model.errors import SyncError
from informer._runtime.lifetime import Stoppable
from informer._runtime.waiting import Default, Notifier, Timeout, Wait, resolve_timeout


class DeltaStream(Stoppable):
    """Deltas for `for` and `async for`, which end when it is closed or its informer stops.

    With `leader=`, a delta is handed out only while leading, but the elector does not wait for the work
    that you then do with it.
    """

    def __init__(self, source: Source, options: ListenerOptions) -> None:
        self._lock = threading.RLock()
        self._arrivals = Notifier()
        self._feed = Listener(source, options, self._arrivals.notify)

    @property
    def backlog(self) -> int:
        """How many deltas wait to be read."""
        return self._feed.backlog()

    def get(self, timeout: Timeout = Default.TIMEOUT) -> Delta:
        """The next delta. Raises `SyncError`, a TimeoutError, if none comes in time or the stream closes."""
        seconds = resolve_timeout(timeout, self._feed.source._sync_timeout)
        return self._require(self._next(seconds), seconds)

    async def get_async(self, timeout: Timeout = Default.TIMEOUT) -> Delta:
        seconds = resolve_timeout(timeout, self._feed.source._sync_timeout)
        return self._require(await self._next_async(seconds), seconds)

    def close(self) -> None:
        """End the stream, and drop what it still holds."""
        self._begin_stop()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if (delta := self._next(None)) is None:
            raise StopIteration
        return delta

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if (delta := await self._next_async(None)) is None:
            raise StopAsyncIteration
        return delta

    def __repr__(self) -> str:
        return f"<DeltaStream of {self._feed.source!r}>"

    def _next(self, timeout: float | None) -> Delta | None:
        found: list[Delta] = []
        if not self._take(found, None):
            Wait(self._arrivals, lambda: self._take(found, None), timeout, self._feed.resync_in).block()
        return found[0] if found else None

    async def _next_async(self, timeout: float | None) -> Delta | None:
        await asyncio.sleep(0)  # before taking, so that a reader who is cancelled here loses nothing
        found: list[Delta] = []
        if not self._take(found, LOOP_SLICE):
            await Wait(self._arrivals, lambda: self._take(found, LOOP_SLICE), timeout, self._due_in).suspend()
        return found[0] if found else None

    def _due_in(self) -> float | None:
        return 0 if self._feed.backlog() else self._feed.resync_in()

    def _take(self, found: list[Delta], within: float | None) -> bool:
        """True once there is a delta in `found`, or there never will be."""
        feed, began = self._feed, time.monotonic()
        with self._lock:
            while (item := feed.take()) is not None:
                if isinstance(item, Delta | Marker):
                    feed.finish()
                if isinstance(item, Delta):
                    found.append(item)
                    return True
                if within is not None and time.monotonic() - began > within and feed.backlog():
                    break
        return feed.closed

    def _require(self, delta: Delta | None, seconds: float | None) -> Delta:
        if delta is not None:
            return delta
        if self._feed.closed:
            raise SyncError(f"{self!r} is closed")
        cause = "" if self._feed.replayed() else f": {self._feed.why_not_replayed()}"
        raise SyncError(f"{self!r} had no delta within {seconds:g} s{cause}")

    def _begin_stop(self) -> None:
        self._feed.close()

    def _is_running(self) -> bool:
        return False
