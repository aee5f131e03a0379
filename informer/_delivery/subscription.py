"""Subscription: delivers a Listener to one handler, on a thread of its own or on an event loop."""

from __future__ import annotations

import asyncio
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any

from informer._delivery.delta_queue import Marker
from informer._delivery.handlers import Callbacks
from informer._delivery.listener import Hidden, Listener, ListenerOptions, Source
from informer._model.delta import Delta
from informer._model.errors import USER_ERRORS, SyncError
from informer._runtime.lifetime import STOP_TIMEOUT, Stoppable, is_alive, spawn
from informer._runtime.log import log
from informer._runtime.waiting import Bell, Default, Demand, Timeout, Wait, resolve_timeout, running_loop

# How long deliveries may keep an event loop to themselves.
LOOP_SLICE = 0.002


class Subscription(Stoppable):
    """One handler's place on an informer. Leaving its `with` or `async with` cancels it."""

    _feed: Listener
    _callbacks: Callbacks
    # Set by a handler that only passes deltas on: whether what it passed them to has dealt with them.
    _downstream_idle: Callable[[], bool] | None = None

    @property
    def backlog(self) -> int:
        """How many deltas wait for the handler."""
        return self._feed.backlog()

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until the handler has had its replay; with `leader=`, that of the present term."""
        if self._would_wait_for_itself() and not self._feed.replayed():
            raise SyncError(
                "waiting here would block the handler that is waited for: "
                "use `await subscription.wait_for_sync_async()`, or on_synced()"
            )
        self._replay(timeout).block()

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        await self._replay(timeout).suspend()

    def cancel(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more calls, and wait up to `timeout` for a running one."""
        self._stop(timeout)

    def __repr__(self) -> str:
        return f"<Subscription to {self._feed.source!r}>"

    def _replay(self, timeout: Timeout) -> Demand:
        feed = self._feed
        seconds = resolve_timeout(timeout, feed.source._sync_timeout)

        def done() -> bool:
            if feed.closed:
                raise SyncError(f"{self!r} was cancelled, or its informer stopped")
            return feed.replayed()

        return Demand(
            Wait(feed.progress, done, seconds),
            lambda: SyncError(f"{self!r} had no replay within {seconds:g} s: {feed.why_not_replayed()}"),
        )

    def _is_settled(self) -> bool:
        return self._feed.is_idle() and (self._downstream_idle is None or self._downstream_idle())

    def _would_wait_for_itself(self) -> bool:
        return False

    def _begin_stop(self) -> None:
        self._feed.close()

    def _is_running(self) -> bool:
        return False

    def _call(self, item: Delta | Marker) -> Any:
        if isinstance(item, Delta):
            return self._callbacks.on_delta(item)
        return self._callbacks.on_replay() if item is Marker.REPLAY_BEGINS else self._callbacks.on_synced()


def _log_failure(item: Delta | Marker) -> None:
    if isinstance(item, Delta):
        log.exception("handler failed", kind=item.object.kind, key=item.object.key, type=item.type.value)
    else:
        log.exception("handler failed", method="on_replay" if item is Marker.REPLAY_BEGINS else "on_synced")


class ThreadSubscription(Subscription):
    def __init__(self, source: Source, options: ListenerOptions, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._bell = Bell()
        self._feed = Listener(source, options, self._bell.ring)
        self._thread = spawn("handler", self._deliver)

    def _deliver(self) -> None:
        feed = self._feed
        while not feed.closed:
            item = feed.take()
            if item is None:
                self._bell.wait(feed.resync_in())
            elif not isinstance(item, Hidden):
                try:
                    result = self._call(item)
                    if result is not None and inspect.iscoroutine(result):
                        result.close()
                        raise TypeError("the handler returned a coroutine: make it an `async def` itself")
                except BaseException:
                    _log_failure(item)
                feed.finish()
        del self._callbacks  # the informer may list this subscription for a while yet

    def _would_wait_for_itself(self) -> bool:
        return threading.current_thread() is self._thread

    def _is_running(self) -> bool:
        return is_alive(self._thread)


class LoopSubscription(Subscription):
    """A task exists only while there is something to deliver, so a loop can close with none pending."""

    def __init__(self, source: Source, options: ListenerOptions, callbacks: Callbacks) -> None:
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            raise TypeError(
                "an async handler runs on the loop that adds it: add it from a coroutine"
            ) from None
        self._callbacks = callbacks
        self._feed = Listener(source, options, self._wake)
        self._woken = False
        self._task: asyncio.Task[None] | None = None
        self._resync_timer: asyncio.TimerHandle | None = None

    def _wake(self) -> None:
        try:
            if not self._woken or self._loop.is_closed():
                self._woken = True
                self._loop.call_soon_threadsafe(self._start_task)
        except RuntimeError:  # the loop is closed
            self._feed.close()
            self._feed.finish()

    def _start_task(self) -> None:
        self._woken = False
        if self._resync_timer is not None:
            self._resync_timer.cancel()
        if not self._feed.closed and (self._task is None or self._task.done()):
            self._task = self._loop.create_task(self._deliver(), name="informer handler")

    async def _deliver(self) -> None:
        feed = self._feed
        yield_at = time.monotonic() + LOOP_SLICE
        try:
            while (item := feed.take()) is not None:
                if not isinstance(item, Hidden):
                    await self._call_async(item)
                if time.monotonic() > yield_at:
                    await asyncio.sleep(0)
                    yield_at = time.monotonic() + LOOP_SLICE
        except (asyncio.CancelledError, KeyboardInterrupt):  # the loop is shutting down
            feed.close()
            raise
        if (resync_in := feed.resync_in()) is not None:
            self._resync_timer = self._loop.call_later(resync_in, self._start_task)

    async def _call_async(self, item: Delta | Marker) -> None:
        try:
            if (pending := self._call(item)) is not None:
                await pending
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            _log_failure(item)  # it was something that the handler awaited that was cancelled
        except USER_ERRORS:
            _log_failure(item)
        finally:
            self._feed.finish()

    def _would_wait_for_itself(self) -> bool:
        return running_loop() is self._loop

    def _is_running(self) -> bool:
        task = self._task
        if task is None or task.done() or not self._loop.is_running():
            return False
        return not self._would_wait_for_itself() or asyncio.current_task() is not task
