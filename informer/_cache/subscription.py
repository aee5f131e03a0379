"""Subscription: the public front of a handler's Listener.

The two ways to call a handler: on a thread of its own, or on the event loop that added it.
"""

from __future__ import annotations

import asyncio
import inspect
import math
import threading
from typing import Any

from informer._cache.delta_queue import Marker
from informer._cache.handlers import Callbacks
from informer._cache.listener import Hidden, Listener, ListenerOptions, ShardedListener
from informer._cache.shared_cache import AnyCache
from informer._model.delta import Delta
from informer._model.errors import SyncError
from informer._runtime import clock
from informer._runtime.leadership import sharding_of
from informer._runtime.log import log
from informer._runtime.runnable import STOP_TIMEOUT, Runnable, stop, stop_at_exit
from informer._runtime.term import current_fence
from informer._runtime.threads import LibraryThread, endings
from informer._runtime.timers import Watchdog
from informer._runtime.waiting import Default, Timeout, Wait, Wakeup, resolve_timeout, running_loop

# How long deliveries may keep an event loop to themselves.
LOOP_SLICE = 0.002

_METHOD_FOR = {
    Marker.REPLAY_BEGINS: "on_replay",
    Marker.REPLAY_ENDS: "on_synced",
    Marker.SHARD_GAINED: "on_shard_gained",
    Marker.SHARD_LOST: "on_shard_lost",
}


class HandlerListener(Listener):
    def __init__(self, cache: AnyCache, options: ListenerOptions, callbacks: Callbacks) -> None:
        super().__init__(cache, options, callbacks.name)
        self._callbacks: Callbacks | None = callbacks
        self._watchdog = Watchdog(cache.timers, "a handler", handler=self.name, resource=cache.scope.name)

    def __repr__(self) -> str:
        return f"<Subscription to {self.cache!r}>"

    def is_current(self) -> bool:
        """Whether blocking here would block the handler."""
        raise NotImplementedError

    def _take(self) -> Delta | Marker | Hidden | None:
        self._watchdog.start()  # for `where` and `predicate`
        item = self.take()
        self._watchdog.stop()
        return item

    def _call(self, item: Delta | Marker) -> Any:
        assert self._callbacks is not None
        self._watchdog.start(item)
        if self._options.leader is not None:
            current_fence.set(self.fence())
        if isinstance(item, Delta):
            return self._callbacks.on_delta(item)
        if item is Marker.SHARD_GAINED:
            return self._callbacks.on_shard_gained(self.shard)
        if item is Marker.SHARD_LOST:
            return self._callbacks.on_shard_lost(self.shard)
        return self._callbacks.on_replay() if item is Marker.REPLAY_BEGINS else self._callbacks.on_synced()


def listener_for(cache: AnyCache, options: ListenerOptions, callbacks: Callbacks) -> HandlerListener:
    if sharding_of(options.leader) is not None:
        return (_ShardedLoopListener if callbacks.is_async else _ShardedThreadListener)(
            cache, options, callbacks
        )
    return (LoopListener if callbacks.is_async else ThreadListener)(cache, options, callbacks)


def _log_failure(item: Delta | Marker) -> None:
    if isinstance(item, Delta):
        log.exception("handler failed", kind=item.object.kind, key=item.object.key, type=item.type.value)
    else:
        log.exception("handler failed", method=_METHOD_FOR[item])


class ThreadListener(HandlerListener):
    def __init__(self, cache: AnyCache, options: ListenerOptions, callbacks: Callbacks) -> None:
        super().__init__(cache, options, callbacks)
        self._wakeup = Wakeup()
        self._thread = LibraryThread("handler", self._deliver, self.begin_stop)
        stop_at_exit(self)

    def wake(self) -> None:
        self._wakeup.wake()

    def is_current(self) -> bool:
        return self._thread.is_current

    def is_running(self) -> bool:
        return self._thread.is_running()

    def _deliver(self) -> None:
        take, watchdog = self._take if self.filters else self.take, self._watchdog
        while not self.closed:
            item = take()
            if item is None:
                self._wakeup.wait_until(self.resync_at())
            elif not isinstance(item, Hidden):
                try:
                    result = self._call(item)
                    if result is not None and inspect.iscoroutine(result):
                        result.close()
                        raise TypeError("the handler returned a coroutine: make it an `async def` itself")
                except BaseException:
                    _log_failure(item)
                finally:
                    watchdog.stop()
                    self.finish()
        self._callbacks = None  # the cache may list this listener for a while yet
        watchdog.close()


class LoopListener(HandlerListener):
    """A task exists only while there is something to deliver, so a loop can close with none pending.

    _gone_lock is taken once and for good, by whichever thread first finds that the loop is closed.
    """

    def __init__(self, cache: AnyCache, options: ListenerOptions, callbacks: Callbacks) -> None:
        if (loop := running_loop()) is None:
            raise TypeError("an async handler runs on the loop that adds it: add it from a coroutine")
        super().__init__(cache, options, callbacks)
        self._loop = loop
        self._woken = False
        self._gone_lock = threading.Lock()
        self._task: asyncio.Task[None] | None = None

    def wake(self) -> None:
        try:
            if not self._woken or self._loop.is_closed():
                self._woken = True
                self._loop.call_soon_threadsafe(self._start_task)
        except RuntimeError:
            self._lose_loop()
            self._watchdog.stop()
            self.finish()

    def is_current(self) -> bool:
        return running_loop() is self._loop

    def is_running(self) -> bool:
        task = self._task
        if task is None or task.done() or not self._loop.is_running():
            return False
        return not self.is_current() or asyncio.current_task() is not task

    def _lose_loop(self) -> None:
        if not self.closed and self._gone_lock.acquire(blocking=False):
            self.begin_stop(SyncError("its event loop has ended"))
            log.info(  # no warning, as this is how many programs end
                "the event loop of an async handler has ended, so it gets no more deltas",
                handler=self.name,
                resource=self.cache.scope.name,
            )

    def _start_task(self) -> None:
        self._woken = False
        if self.closed:
            self.cache.timers.clear(self.wake)
        elif self._task is None or self._task.done():
            self._task = self._watchdog.task = self._loop.create_task(
                self._deliver(), name="informer handler"
            )

    async def _deliver(self) -> None:
        current_fence.set(None)  # the task has inherited the context of whoever woke it
        take, yield_at = self._take if self.filters else self.take, clock.after(LOOP_SLICE)
        try:
            while (item := take()) is not None:
                if not isinstance(item, Hidden):
                    await self._call_async(item)
                if clock.now() > yield_at:
                    await asyncio.sleep(0)
                    yield_at = clock.after(LOOP_SLICE)
        except (asyncio.CancelledError, KeyboardInterrupt):  # the loop is shutting down
            self._lose_loop()
            raise
        finally:
            if self.closed:
                self._task = None
                endings.notify()
        if self.resync_at() != math.inf:
            self.cache.timers.set(self.wake, self.resync_at())

    async def _call_async(self, item: Delta | Marker) -> None:
        try:
            if (pending := self._call(item)) is not None:
                await pending
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            _log_failure(item)  # it was something that the handler awaited that was cancelled
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException:
            _log_failure(item)
        finally:
            self._watchdog.stop()
            self.finish()


class _ShardedThreadListener(ThreadListener, ShardedListener):
    pass


class _ShardedLoopListener(LoopListener, ShardedListener):
    pass


class Subscription(Runnable):
    """One handler's place on an informer. Leaving its `with` or `async with` cancels it."""

    _listener: HandlerListener

    def __init__(self, listener: HandlerListener) -> None:
        super().__init__(listener)
        self._listener = listener

    @property
    def backlog(self) -> int:
        """How many deltas wait for the handler."""
        return self._listener.backlog()

    @property
    def merged(self) -> int:
        """How many deltas the handler has missed, because it was more than `max_backlog` behind."""
        return self._listener.merged

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until the handler has had its replay; with `leader=`, that of the present term."""
        listener = self._listener
        if listener.is_current() and not listener.closed and not listener.replayed():
            raise SyncError(
                "waiting here would block the handler that is waited for: "
                "use `await subscription.wait_for_sync_async()`, or on_synced()"
            )
        _replay(listener, timeout).block()

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        await _replay(self._listener, timeout).suspend()

    def cancel(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more calls, and wait up to `timeout` for a running one."""
        stop(self._listener, timeout)

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        return repr(self._listener)


def _replay(listener: HandlerListener, timeout: Timeout) -> Wait:
    seconds = resolve_timeout(timeout, listener.cache.sync_timeout)

    def done() -> bool:
        if listener.closed:
            raise SyncError(f"{listener!r} was cancelled: {listener.why_closed()}")
        return listener.replayed()

    return Wait(
        listener.progress,
        done,
        seconds,
        error=lambda: SyncError(
            f"{listener!r} had no replay within {seconds:g} s: {listener.why_not_replayed()}"
        ),
    )
