"""Subscription: takes deltas from a Listener and calls a handler, on its own thread or on an event loop."""

from __future__ import annotations

import asyncio
import inspect
import math
import threading
from abc import abstractmethod
from typing import Any

from informer._cache.delta_queue import Marker
from informer._cache.handlers import Callbacks
from informer._cache.listener import Hidden, Listener, ListenerOptions
from informer._cache.shared_cache import AnyCache
from informer._model.delta import Delta
from informer._model.errors import SyncError
from informer._runtime import clock
from informer._runtime.log import about_cluster, log
from informer._runtime.runnable import STOP_TIMEOUT, Runnable, interrupts_deferred, stop, stop_at_exit
from informer._runtime.term import current_fence
from informer._runtime.threads import LibraryThread, endings
from informer._runtime.timers import Watchdog
from informer._runtime.waiting import Default, Timeout, Wait, Wakeup, resolve_timeout, running_loop

# How many seconds deliveries may keep an event loop busy before they yield to its other tasks.
LOOP_SLICE = 0.002


def subscribe(cache: AnyCache, options: ListenerOptions, callbacks: Callbacks) -> Subscription:
    with interrupts_deferred(), about_cluster(cache.cluster):
        subscription = (AsyncSubscription if callbacks.is_async else _ThreadSubscription)(
            cache, options, callbacks
        )
        cache.subscribe(subscription._listener)
    return subscription


class Subscription(Runnable):
    """The registration of one handler, as returned by `Informer.add_handler`.

    Leaving its `with` or `async with` block cancels the subscription.
    """

    def __init__(self, cache: AnyCache, options: ListenerOptions, callbacks: Callbacks) -> None:
        self._listener = Listener(
            cache, options, callbacks.name, "Subscription to", self._wake, self._is_running
        )
        super().__init__(self._listener)
        self._callbacks: Callbacks | None = callbacks
        self._watchdog = Watchdog(
            cache.timers, "a handler", handler=callbacks.name, resource=cache.scope.name
        )

    @property
    def backlog(self) -> int:
        """The number of deltas that are waiting for the handler."""
        return self._listener.backlog()

    @property
    def merged(self) -> int:
        """The number of deltas that were merged or dropped because more than `max_backlog` were waiting."""
        return self._listener.merged

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until the handler has received every object that was already cached, as an add.

        With `leader=`, this waits for the adds that follow the latest gain of leadership.
        """
        if self._would_block_the_handler() and not self._listener.closed and not self._listener.replayed():
            raise SyncError(
                "waiting here would block the handler that is waited for: "
                "use `await subscription.wait_for_sync_async()`, or on_synced()"
            )
        self._replay(timeout).block()

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        await self._replay(timeout).suspend()

    def cancel(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more calls of the handler, and wait up to `timeout` for a call that is running."""
        stop(self._listener, timeout)

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        return repr(self._listener)

    def _replay(self, timeout: Timeout) -> Wait:
        listener = self._listener
        seconds = resolve_timeout(timeout, listener.cache.sync_timeout)

        def done() -> bool:
            if listener.closed:
                raise SyncError(f"{self!r} was cancelled: {listener.why_closed()}")
            return listener.replayed()

        def error() -> SyncError:
            why = listener.why_not_replayed()
            return listener.cache.sync_error(f"{self!r} had no replay within {seconds:g} s: {why}")

        return Wait(listener.progress, done, seconds, error=error)

    def _take_watched(self) -> Delta | Marker | Hidden | None:
        """Call `Listener.take`, and let the watchdog warn if the user's `where` or `predicate` hangs."""
        self._watchdog.start()
        item = self._listener.take()
        self._watchdog.stop()
        return item

    def _call(self, item: Delta | Marker) -> Any:
        """Call the handler's method for `item`. For an async handler, the caller awaits the result."""
        assert self._callbacks is not None
        self._watchdog.start(item)
        if self._listener.leader is not None:
            current_fence.set(self._listener.fence())
        if isinstance(item, Delta):
            return self._callbacks.on_delta(item)
        if (method := self._callbacks.on_marker.get(item)) is None:
            return None
        return method(self._listener.shard) if item in (Marker.SHARD_GAINED, Marker.SHARD_LOST) else method()

    @abstractmethod
    def _wake(self) -> None:
        """Wake the handler's thread or task. Any thread may call this method, so it must not block."""

    @abstractmethod
    def _is_running(self) -> bool:
        """Whether the handler's thread or task has yet to end."""

    @abstractmethod
    def _would_block_the_handler(self) -> bool:
        """Whether the caller is on the handler's own thread or event loop."""


def _log_failure(item: Delta | Marker) -> None:
    if isinstance(item, Delta):
        obj = item.object
        log.exception("handler failed", kind=obj.kind, key=obj.key, type=item.type.value, cluster=obj.cluster)
    else:
        log.exception("handler failed", method=item.value)


class _ThreadSubscription(Subscription):
    def __init__(self, cache: AnyCache, options: ListenerOptions, callbacks: Callbacks) -> None:
        super().__init__(cache, options, callbacks)
        self._wakeup = Wakeup()
        self._thread = LibraryThread("handler", self._deliver, self._listener.begin_stop)
        stop_at_exit(self._listener)

    def _wake(self) -> None:
        self._wakeup.wake()

    def _is_running(self) -> bool:
        return self._thread.is_running()

    def _would_block_the_handler(self) -> bool:
        return self._thread.is_current

    def _deliver(self) -> None:
        listener, watchdog = self._listener, self._watchdog
        take = self._take_watched if listener.has_filters else listener.take
        while not listener.closed:
            item = take()
            if item is None:
                self._wakeup.wait_until(listener.next_due())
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
                    listener.finish()
        self._callbacks = None  # Free the handler now, as the cache may keep the listener for a while.
        watchdog.close()


class AsyncSubscription(Subscription):
    """Calls an async handler on the event loop that added it.

    The task that calls the handler exists only while there is something to deliver, so the loop can close
    with no task pending. _loop_ended is acquired once and never released, so that only one thread reports the
    end of the loop.
    """

    def __init__(self, cache: AnyCache, options: ListenerOptions, callbacks: Callbacks) -> None:
        if (loop := running_loop()) is None:
            raise TypeError("an async handler runs on the loop that adds it: add it from a coroutine")
        super().__init__(cache, options, callbacks)
        self._loop = loop
        self._is_woken = False
        self._loop_ended = threading.Lock()
        self._task: asyncio.Task[None] | None = None

    def _wake(self) -> None:
        try:
            if not self._is_woken or self._loop.is_closed():
                self._is_woken = True
                with about_cluster(self._listener.cache.cluster):
                    self._loop.call_soon_threadsafe(self._start_task)
        except RuntimeError:  # The loop is closed, so a call that was suspended on it will never finish.
            self._stop_for_ended_loop()
            self._watchdog.stop()
            self._listener.finish()

    def _is_running(self) -> bool:
        task = self._task
        if task is None or task.done() or not self._loop.is_running():
            return False
        return running_loop() is not self._loop or asyncio.current_task() is not task

    def _would_block_the_handler(self) -> bool:
        return running_loop() is self._loop

    def _stop_for_ended_loop(self) -> None:
        listener = self._listener
        if not listener.closed and self._loop_ended.acquire(blocking=False):
            listener.begin_stop(SyncError("its event loop has ended"))
            log.info(  # This is not a warning, because many programs end in this way.
                "the event loop of an async handler has ended, so it gets no more deltas",
                handler=listener.name,
                resource=listener.cache.scope.name,
            )

    def _start_task(self) -> None:
        self._is_woken = False
        if self._listener.closed:
            self._listener.cache.timers.clear(self._wake)
        elif self._task is None or self._task.done():
            self._task = self._watchdog.task = self._loop.create_task(
                self._deliver(), name="informer handler"
            )

    async def _deliver(self) -> None:
        # The task inherits the context of the code that woke it, so clear that code's check of leadership.
        current_fence.set(None)
        listener, yield_at = self._listener, clock.after(LOOP_SLICE)
        take = self._take_watched if listener.has_filters else listener.take
        try:
            while (item := take()) is not None:
                if not isinstance(item, Hidden):
                    await self._call_async(item)
                if clock.now() > yield_at:
                    await asyncio.sleep(0)
                    yield_at = clock.after(LOOP_SLICE)
        except (asyncio.CancelledError, KeyboardInterrupt):  # The loop is shutting down.
            self._stop_for_ended_loop()
            raise
        finally:
            if listener.closed:
                self._task = None
                endings.notify()
        if (due := listener.next_due()) != math.inf:
            listener.cache.timers.set(self._wake, due)

    async def _call_async(self, item: Delta | Marker) -> None:
        try:
            if (pending := self._call(item)) is not None:
                await pending
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            _log_failure(item)  # Our task goes on: only something that the handler awaited was cancelled.
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException:
            _log_failure(item)
        finally:
            self._watchdog.stop()
            self._listener.finish()
