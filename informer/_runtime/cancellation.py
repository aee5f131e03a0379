"""A signal that ends sleeps and requests in other threads.

_lock guards _callbacks and is held while they run, so that none runs after its `with` has ended.
They are ours, never block, and take no lock but that of a child.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Cancelled(Exception):
    """The work was cancelled. This never reaches a user."""


class Cancellation:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._event = threading.Event()
        self._callbacks: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        return self._event.is_set()

    def cancel(self) -> None:
        with self._lock:
            self._event.set()
            while self._callbacks:
                self._callbacks.pop()()

    def check(self) -> None:
        if self._event.is_set():
            raise Cancelled

    def wait(self) -> None:
        self._event.wait()

    def sleep(self, seconds: float) -> None:
        """Sleep, or raise Cancelled as soon as that is asked for."""
        if self._event.wait(seconds):
            raise Cancelled

    @contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, a cancel calls `callback`; at once, if it has already come."""
        with self._lock:
            if self._event.is_set():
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
