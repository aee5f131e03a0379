"""DeltaStream: a Listener that its reader pulls from.

_take_lock guards taking from the Listener, so that several readers each get whole deltas. `where` runs
under it.
"""

from __future__ import annotations

import asyncio
import math
import threading
from typing import Self

from informer._cache.delta_queue import Marker
from informer._cache.listener import Listener, ListenerOptions, ShardedListener
from informer._cache.shared_cache import AnyCache
from informer._cache.subscription import LOOP_SLICE
from informer._model.delta import ADDED, Cause, Delta
from informer._model.errors import StreamClosed, SyncError
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.leadership import sharding_of
from informer._runtime.log import log
from informer._runtime.runnable import Runnable
from informer._runtime.waiting import Default, Notifier, Timeout, Wait, resolve_timeout

# A reader that is told so often that the stream is closed has taken that for a timeout.
_ASKS_OF_A_SPINNING_READER = 3


class StreamListener(Listener):
    def __init__(self, cache: AnyCache, options: ListenerOptions) -> None:
        super().__init__(cache, options, "a stream")
        self._take_lock = threading.RLock()
        self._arrivals = Notifier()
        self._asks_when_closed = 0
        self._has_replay_to_take = options.leader is None and options.replay
        self._replay: list[Object] = []  # so far, should a snapshot be cut short

    def __repr__(self) -> str:
        return f"<DeltaStream of {self.cache!r}>"

    def wake(self) -> None:
        self._arrivals.notify()

    def is_settled(self) -> bool:
        return not self.backlog()

    def snapshot(self, timeout: Timeout, within: float) -> tuple[Wait, list[Object]]:
        """The list is whole once the wait is met."""
        seconds = resolve_timeout(timeout, self.cache.sync_timeout)
        if not self._has_replay_to_take:
            raise ValueError(
                "a snapshot is the replay of a stream that has not been read yet, and has neither leader= "
                "nor replay=False: open another with deltas()"
            )

        def is_whole() -> bool:
            give_way_at = clock.now() + within
            with self._take_lock:
                while not self.replayed() and clock.now() < give_way_at and (item := self.take()) is not None:
                    if isinstance(item, Delta | Marker):
                        self.finish()
                    if isinstance(item, Delta):
                        self._replay.append(item.object)
                if self.replayed():
                    self._has_replay_to_take, self._replay = False, []
                    return True
            if self.closed:
                self.require(None, seconds)
            return False

        def due() -> float:
            return 0 if self.cache.store.synced else math.inf

        def error() -> SyncError:
            return SyncError(f"{self!r} had no replay within {seconds:g} s: {self.cache.why_behind()}")

        # Once the cache has synced, the replay is there, and only takes a moment to read.
        patience = None if self.cache.store.synced else seconds
        return Wait(self._arrivals, is_whole, patience, due, error), self._replay

    def next(self, timeout: float | None) -> Delta | None:
        found: list[Delta] = []
        if not self._take(found, math.inf):
            Wait(self._arrivals, lambda: self._take(found, math.inf), timeout, self.resync_at).block()
        return found[0] if found else None

    async def next_async(self, timeout: float | None) -> Delta | None:
        await asyncio.sleep(0)  # before taking, so that a reader who is cancelled here loses nothing
        found: list[Delta] = []
        if not self._take(found, LOOP_SLICE):
            wait = Wait(self._arrivals, lambda: self._take(found, LOOP_SLICE), timeout, self.resync_at)
            await wait.suspend()
        return found[0] if found else None

    def require(self, delta: Delta | None, seconds: float | None) -> Delta:
        if delta is not None:
            return delta
        if not self.closed:
            cause = "" if self.replayed() else f": {self.why_not_replayed()}"
            raise SyncError(f"{self!r} had no delta within {seconds:g} s{cause}")
        self._asks_when_closed += 1
        if self._asks_when_closed == _ASKS_OF_A_SPINNING_READER:
            log.warning(
                "a closed stream is asked again and again; leave the loop on StreamClosed",
                resource=self.cache.scope.name,
            )
        raise StreamClosed(f"{self!r} is closed, and nothing more can come: {self.why_closed()}")

    def _take(self, found: list[Delta], within: float) -> bool:
        """True once there is a delta in `found`, or there never will be."""
        if self.closed:
            return True
        give_way_at = clock.now() + within
        with self._take_lock:
            self._has_replay_to_take = False
            if self._replay:  # taken for a snapshot that was cancelled, and not to be lost
                found.append(Delta(ADDED, self._replay.pop(), None, Cause.REPLAY))
                return True
            while (item := self.take()) is not None:
                if isinstance(item, Delta | Marker):
                    self.finish()
                if isinstance(item, Delta):
                    found.append(item)
                    self.settling.notify()
                    return True
                if clock.now() > give_way_at and self.backlog():
                    self.wake()  # so that the reader comes back once its event loop has had a turn
                    break
        return self.closed


class _ShardedStreamListener(StreamListener, ShardedListener):
    pass


def stream_listener(cache: AnyCache, options: ListenerOptions) -> StreamListener:
    return (StreamListener if sharding_of(options.leader) is None else _ShardedStreamListener)(cache, options)


class DeltaStream(Runnable):
    """Deltas for `for` and `async for`, which end when it is closed or its informer stops.

    With `leader=`, a delta is handed out only while leading, but the elector does not wait for the work
    that you then do with it.
    """

    _listener: StreamListener

    def __init__(self, listener: StreamListener) -> None:
        super().__init__(listener)
        self._listener = listener

    @property
    def backlog(self) -> int:
        """How many deltas wait to be read."""
        return self._listener.backlog()

    @property
    def merged(self) -> int:
        """How many deltas the reader has missed, because it was more than `max_backlog` behind."""
        return self._listener.merged

    def get(self, timeout: Timeout = Default.TIMEOUT) -> Delta:
        """The next delta. Raises `SyncError` if none comes in time, and `StreamClosed` if none ever will."""
        seconds = resolve_timeout(timeout, self._listener.cache.sync_timeout)
        return self._listener.require(self._listener.next(seconds), seconds)

    async def get_async(self, timeout: Timeout = Default.TIMEOUT) -> Delta:
        seconds = resolve_timeout(timeout, self._listener.cache.sync_timeout)
        return self._listener.require(await self._listener.next_async(seconds), seconds)

    def snapshot(self, timeout: Timeout = Default.TIMEOUT) -> list[Object]:
        """Take the replay as one list. The stream goes on with the changes after it.

        A ValueError after any other read, with `leader=` or with `replay=False`.
        """
        wait, objects = self._listener.snapshot(timeout, math.inf)
        wait.block()
        return objects

    async def snapshot_async(self, timeout: Timeout = Default.TIMEOUT) -> list[Object]:
        wait, objects = self._listener.snapshot(timeout, LOOP_SLICE)
        await wait.suspend()
        return objects

    def close(self) -> None:
        """End the stream, and drop what it still holds."""
        self._listener.begin_stop()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if (delta := self._listener.next(None)) is None:
            raise StopIteration
        return delta

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if (delta := await self._listener.next_async(None)) is None:
            raise StopAsyncIteration
        return delta

    def __repr__(self) -> str:
        return repr(self._listener)
