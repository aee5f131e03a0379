"""Waiting for a condition, on a thread or in a coroutine, without polling.

1. Whoever changes something calls `notify()` on a Notifier.
2. A Wait listens to that Notifier, and tests its condition again after each notification.
3. Between tests the Wait sleeps on a Wakeup. A thread with a loop of its own, such as a handler's, uses a
   Wakeup directly.
"""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from typing import TypeAlias

from informer._model import validation
from informer._runtime import clock


class Default(Enum):
    """The default of a `timeout` argument. None cannot serve as the default, because None means no limit."""

    TIMEOUT = "the factory's sync_timeout"

    def __repr__(self) -> str:
        return "..."


Timeout: TypeAlias = float | Default | None


def resolve_timeout(timeout: Timeout, default: float | None) -> float | None:
    if isinstance(timeout, Default):
        return default
    return validation.optional_seconds("timeout", timeout, zero=True)


class Notifier:
    """Calls its listeners when something may have changed.

    The listeners are the library's own functions, and must not block. There is no lock, because each use of
    the dict is a single atomic step.
    """

    def __init__(self) -> None:
        self._listeners: dict[Callable[[], object], None] = {}

    def notify(self) -> None:
        if self._listeners:
            for listener in self._listeners.copy():
                listener()

    def add(self, listener: Callable[[], object]) -> None:
        self._listeners[listener] = None

    def remove(self, listener: Callable[[], object]) -> None:
        self._listeners.pop(listener, None)

    @contextmanager
    def listening(self, listener: Callable[[], object]) -> Iterator[None]:
        self.add(listener)
        try:
            yield
        finally:
            self.remove(listener)


class Wakeup:
    """Wakes one sleeping thread. If the thread is not asleep yet, its next sleep returns at once.

    It is like a `threading.Event` that clears itself, and it is far cheaper.
    """

    def __init__(self) -> None:
        # This lock guards nothing. It is held until wake() releases it, and a sleeper tries to acquire it.
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wake(self) -> None:
        if self._asleep.locked():
            try:  # noqa: SIM105 - this runs for every event, and suppress() is slow
                self._asleep.release()
            except RuntimeError:  # Another thread has released the lock since we looked.
                pass

    def wait(self, seconds: float) -> None:
        """Sleep until `wake()`, or for so many seconds of real time, whatever clock a test has injected."""
        self._asleep.acquire(timeout=seconds)

    def wait_until(self, moment: float = math.inf) -> None:
        """Sleep until `wake()`, or until that moment on the library's clock.

        It can return early, so the caller must test its condition again.
        """
        if moment == math.inf:
            self._asleep.acquire()
        else:
            with clock.alarm(moment, self.wake) as seconds:
                self._asleep.acquire(timeout=seconds)


class _AsyncWakeup:
    """A Wakeup for a coroutine. Any thread may call `wake()`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()
        self._is_pending = False

    def wake(self) -> None:
        if not self._is_pending:
            self._is_pending = True
            with suppress(RuntimeError):  # The waiter's event loop has been closed.
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait_until(self, moment: float) -> None:
        if moment == math.inf:
            await self._event.wait()
        else:
            with clock.alarm(moment, self.wake) as seconds, suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._event.wait()
        self._event.clear()
        self._is_pending = False


class Wait:
    """A wait until `done()` is true. A thread calls `block()`, and a coroutine awaits `suspend()`.

    `done` runs on the waiter's side, and may raise. It is called again after each notification of `changes`,
    and at the moment that `due()` gives, for a condition that time alone makes true.

    The `timeout` counts from the making of the Wait. When it runs out, the Wait raises `error()` if that was
    given, and otherwise returns False.
    """

    def __init__(
        self,
        changes: Notifier | Sequence[Notifier],
        done: Callable[[], bool],
        timeout: float | None = None,
        due: Callable[[], float] = lambda: math.inf,
        error: Callable[[], Exception] | None = None,
    ) -> None:
        self.done = done
        self._changes = [changes] if isinstance(changes, Notifier) else changes
        self._deadline = clock.after(timeout)
        self._due = due
        self._error = error

    def block(self) -> bool:
        wakeup = Wakeup()
        with self._listening(wakeup.wake):
            while not self.done():
                if self._has_timed_out():
                    return False
                wakeup.wait_until(min(self._deadline, self._due()))
        return True

    async def suspend(self) -> bool:
        wakeup = _AsyncWakeup()
        with self._listening(wakeup.wake):
            while not self.done():
                if self._has_timed_out():
                    return False
                await wakeup.wait_until(min(self._deadline, self._due()))
        return True

    def _has_timed_out(self) -> bool:
        if clock.now() < self._deadline:
            return False
        if self._error is not None:
            raise self._error()
        return True

    @contextmanager
    def _listening(self, wake: Callable[[], None]) -> Iterator[None]:
        try:
            for notifier in self._changes:
                notifier.add(wake)
            yield
        finally:
            for notifier in self._changes:
                notifier.remove(wake)


class NeedsEventLoop(TypeError):
    """Something async was started where no event loop runs."""


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def on_event_loop() -> bool:
    return running_loop() is not None
