"""A signal that ends sleeps and requests in other threads.

_lock guards _callbacks and is held while they run, so that none runs after its `with` has ended.
They are ours, never block, and take no lock but that of a child.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from informer._runtime import clock, fork
from informer._runtime.waiting import Bell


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
