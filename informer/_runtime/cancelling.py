"""How long one request may still wait. It goes by real time, as the timeouts of its socket do.

A signal that ends sleeps and requests in other threads.

_lock guards _callbacks and is held while they run, so that none runs after its `with` has ended.
They are ours, never block, and take no lock but that of a child.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext, suppress

from informer._runtime import clock, fork
from informer._runtime.waiting import Bell, Notifier


class Cancelled(Exception):
    """The work was cancelled. This never reaches a user."""


class Cancellation:
    def __init__(self) -> None:
        self.cancelled = False
        self._lock = threading.RLock()
        self._callbacks: list[Callable[[], object]] = []
        fork.tell(self)

    def after_fork(self) -> None:
        # The callbacks shut down sockets that the parent is still reading.
        self._lock, self._callbacks = threading.RLock(), []

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            while self._callbacks:
                self._callbacks.pop()()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    def wait(self, until: float = math.inf) -> None:
        """Return at the cancel, or at that moment on the clock."""
        bell = Bell()
        with self.on_cancel(bell.ring):
            while not self.cancelled and clock.now() < until:
                bell.wait_until(until)

    def sleep(self, seconds: float) -> None:
        """Sleep, or raise Cancelled as soon as that is asked for."""
        self.wait(clock.after(seconds))
        self.check()

    @contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, a cancel calls `callback`; at once, if it has already come."""
        with self._lock:
            if self.cancelled:
                callback()
            else:
                self._callbacks.append(callback)
        try:
            yield
        finally:
            with self._lock:
                if callback in self._callbacks:
                    self._callbacks.remove(callback)

    @contextmanager
    def child(self) -> Iterator[Cancellation]:
        """A cancellation that follows this one, and can also be cancelled alone."""
        child = Cancellation()
        with self.on_cancel(child.cancel):
            yield child


class Deadline:
    __slots__ = ("_end", "cancel", "seconds")

    def __init__(self, seconds: float, cancel: Cancellation | None = None) -> None:
        self.seconds = seconds
        self.cancel = cancel
        self._end = time.monotonic() + seconds

    @property
    def cancelled(self) -> bool:
        return self.cancel is not None and self.cancel.cancelled

    def ends_within(self, seconds: float) -> bool:
        return self._end - time.monotonic() <= seconds

    def left(self) -> float:
        """The seconds that remain. Raises Cancelled or TimeoutError when there are none."""
        if self.cancel is not None:
            self.cancel.check()
        left = self._end - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"timed out after {self.seconds:g} s")
        # The system's waits overflow on very long times, and every caller waits in a loop.
        return left if left < 86400 else 86400

    def on_cancel(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        return nullcontext() if self.cancel is None else self.cancel.on_cancel(callback)

    def wait_for(self, done: Callable[[], bool], changes: Notifier) -> None:
        """Return once `done()` is true, asking again at each change. Raises as `left` does."""
        bell = Bell()
        with changes.listening(bell.ring), self.on_cancel(bell.ring):
            while not done():
                bell.wait(self.left())

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Interrupts what is awaited within it, at the end or at a cancel, and raises as `left` does."""
        self.left()
        loop = asyncio.get_running_loop()
        limit = asyncio.timeout(None if self._end == math.inf else self._end - time.monotonic())

        def interrupt() -> None:
            with suppress(RuntimeError):  # The block has ended, or is being interrupted already.
                limit.reschedule(0)

        def wake() -> None:
            with suppress(RuntimeError):  # The loop was closed under the waiter.
                loop.call_soon_threadsafe(interrupt)

        try:
            async with limit:
                with self.on_cancel(wake):
                    yield
        except TimeoutError:
            if not limit.expired():
                raise
        if limit.expired():
            self._end = -math.inf  # A loop's timer may be a little early.
            self.left()
