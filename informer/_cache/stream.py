"""DeltaStream: its readers take deltas from a Listener themselves, so it needs no thread.

_take_lock lets one reader at a time take from the Listener, and guards _snapshot and _can_snapshot. `where`
and `predicate` run under it.
"""

from __future__ import annotations

import asyncio
import math
import threading
from typing import Self

from informer._cache.delta_queue import Marker
from informer._cache.listener import Listener, ListenerOptions
from informer._cache.shared_cache import AnyCache
from informer._cache.subscription import LOOP_SLICE
from informer._model.delta import ADDED, Cause, Delta
from informer._model.errors import StreamClosed, SyncError
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.log import log
from informer._runtime.runnable import Runnable
from informer._runtime.waiting import Default, Notifier, Timeout, Wait, resolve_timeout

# A reader that reads a closed stream this often has probably mistaken StreamClosed for a timeout.
_READS_OF_A_SPINNING_READER = 3


class DeltaStream(Runnable):
    """A stream of deltas for `for` and `async for`. Get one from `Informer.deltas`.

    The loop ends when the stream is closed or its informer stops.

    With `leader=`, the stream delivers deltas only while this replica leads. An elector that stops does not
    wait for the work that you do with a delta. That work may therefore overlap with the next leader's.
    """

    def __init__(self, cache: AnyCache, options: ListenerOptions) -> None:
        self._arrivals = Notifier()
        self._listener = _StreamListener(cache, options, "a stream", "DeltaStream of", self._arrivals.notify)
        super().__init__(self._listener)
        self._take_lock = threading.RLock()
        self._reads_when_closed = 0
        self._can_snapshot = options.leader is None and options.replay
        self._snapshot: list[Object] = []  # what an unfinished snapshot has taken so far
        cache.subscribe(self._listener)

    @property
    def backlog(self) -> int:
        """The number of deltas that are waiting to be read."""
        return self._listener.backlog()

    @property
    def merged(self) -> int:
        """The number of deltas that were merged or dropped because more than `max_backlog` were waiting."""
        return self._listener.merged

    def get(self, timeout: Timeout = Default.TIMEOUT) -> Delta:
        """Return the next delta.

        Raises `SyncError` if no delta comes in time, and `StreamClosed` if the stream is closed.
        """
        seconds = resolve_timeout(timeout, self._listener.cache.sync_timeout)
        if (delta := self._next(seconds)) is None:
            raise self._why_no_delta(seconds)
        return delta

    async def get_async(self, timeout: Timeout = Default.TIMEOUT) -> Delta:
        seconds = resolve_timeout(timeout, self._listener.cache.sync_timeout)
        if (delta := await self._next_async(seconds)) is None:
            raise self._why_no_delta(seconds)
        return delta

    def snapshot(self, timeout: Timeout = Default.TIMEOUT) -> list[Object]:
        """Return the stream's initial adds as one list of objects. The stream goes on with later changes.

        Raises ValueError if the stream has been read already, or was opened with `leader=` or `replay=False`.
        """
        objects = self._snapshot
        self._whole_snapshot(timeout, math.inf).block()
        return objects

    async def snapshot_async(self, timeout: Timeout = Default.TIMEOUT) -> list[Object]:
        objects = self._snapshot
        await self._whole_snapshot(timeout, LOOP_SLICE).suspend()
        return objects

    def close(self) -> None:
        """End the stream, and drop the deltas that have not been read."""
        self._listener.begin_stop()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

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
        return repr(self._listener)

    def _whole_snapshot(self, timeout: Timeout, time_slice: float) -> Wait:
        """Return a Wait that moves the objects of the stream's initial adds into _snapshot.

        The Wait yields to the event loop after each `time_slice` seconds of that work.
        """
        listener, cache = self._listener, self._listener.cache
        seconds = resolve_timeout(timeout, cache.sync_timeout)
        if not self._can_snapshot:
            raise ValueError(
                "a snapshot is the replay of a stream that has not been read yet, and has neither leader= "
                "nor replay=False: open another with deltas()"
            )

        def is_whole() -> bool:
            yield_at = clock.after(time_slice)
            with self._take_lock:
                is_over = listener.replayed()
                while not is_over and clock.now() < yield_at and (item := listener.take()) is not None:
                    listener.finish()
                    if isinstance(item, Delta):
                        self._snapshot.append(item.object)
                    else:
                        is_over = item is Marker.REPLAY_ENDS
                if is_over:
                    self._can_snapshot, self._snapshot = False, []
                    return True
            if listener.closed:
                raise self._why_no_delta(seconds)
            return False

        def error() -> SyncError:
            return cache.sync_error(f"{self!r} had no replay within {seconds:g} s: {cache.why_behind()}")

        # Once the cache has synced, all the initial adds are queued. Nothing remains to wait for, so no
        # timeout applies.
        limit = None if cache.store.synced else seconds
        return Wait(self._arrivals, is_whole, limit, lambda: 0 if cache.store.synced else math.inf, error)

    def _next(self, timeout: float | None) -> Delta | None:
        found: list[Delta] = []
        if not self._take(found, math.inf):
            Wait(
                self._arrivals, lambda: self._take(found, math.inf), timeout, self._listener.next_due
            ).block()
        return found[0] if found else None

    async def _next_async(self, timeout: float | None) -> Delta | None:
        await asyncio.sleep(0)  # Yield before taking, so that a reader who is cancelled here loses nothing.
        found: list[Delta] = []
        if not self._take(found, LOOP_SLICE):
            wait = Wait(
                self._arrivals, lambda: self._take(found, LOOP_SLICE), timeout, self._listener.next_due
            )
            await wait.suspend()
        return found[0] if found else None

    def _take(self, found: list[Delta], time_slice: float) -> bool:
        """Append the next delta to `found`. Returns True if there was one, or if the stream is closed."""
        listener = self._listener
        if listener.closed:
            return True
        yield_at = clock.now() + time_slice
        with self._take_lock:
            self._can_snapshot = False
            # A snapshot() that was interrupted took these objects, and they must still be delivered.
            if self._snapshot:
                found.append(Delta(ADDED, self._snapshot.pop(), None, Cause.REPLAY))
                return True
            while (item := listener.take()) is not None:
                listener.finish()
                if isinstance(item, Delta):
                    found.append(item)
                    listener.settling.notify()
                    return True
                if clock.now() > yield_at and listener.backlog():
                    self._arrivals.notify()  # This brings the reader back after its event loop has run.
                    break
        return listener.closed

    def _why_no_delta(self, seconds: float | None) -> Exception:
        listener = self._listener
        if not listener.closed:
            cause = "" if listener.replayed() else f": {listener.why_not_replayed()}"
            return listener.cache.sync_error(f"{self!r} had no delta within {seconds:g} s{cause}")
        self._reads_when_closed += 1
        if self._reads_when_closed == _READS_OF_A_SPINNING_READER:
            log.warning(
                "a closed stream is asked again and again; leave the loop on StreamClosed",
                resource=listener.cache.scope.name,
                cluster=listener.cache.cluster,
            )
        return StreamClosed(f"{self!r} is closed, and nothing more can come: {listener.why_closed()}")


class _StreamListener(Listener):
    def is_settled(self) -> bool:
        """Whether every delta has been read.

        A Marker, such as REPLAY_ENDS, does not count, because it stays queued until the next read.
        """
        return not self.backlog()
