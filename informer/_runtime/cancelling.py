"""CancelScope: ends sleeps and requests in other threads, at a cancel or a deadline, like Go's context.

There is no lock. `cancel()` sets the flag before it calls the callbacks, and a waiter adds its callback
before it reads the flag, so no cancel is missed. A callback may be called twice, and must not block.
"""

from __future__ import annotations

import asyncio
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from informer._runtime import clock
from informer._runtime.waiting import Notifier, Wait, Wakeup

_LONGEST_WAIT = 86400.0  # The system's waits overflow on very long times.


class Cancelled(Exception):
    """The work was cancelled. This exception never reaches a user."""


class CancelScope:
    """Cancels a piece of work. A scope is cancelled by its own `cancel()`, or by that of its `parent`.

    `seconds` is the time limit of a request, which `left`, `wait_for` and `enforced` obey. It is real time,
    like the timeout of a socket, so a test that moves the library's clock does not end requests.
    """

    __slots__ = ("_began", "_cancels", "_end", "_is_cancelled", "_parent", "seconds")

    def __init__(self, seconds: float = math.inf, parent: CancelScope | None = None) -> None:
        self.seconds = seconds
        self._began = time.monotonic()
        self._end = self._began + seconds
        self._parent = parent
        self._is_cancelled = False
        # The Notifier of this scope, followed by those of its parent and all further ancestors.
        self._cancels: tuple[Notifier, ...] = (Notifier(), *(parent._cancels if parent else ()))  # noqa: SLF001

    @property
    def cancelled(self) -> bool:
        return self._is_cancelled or (self._parent is not None and self._parent.cancelled)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._cancels[0].notify()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    @contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if the scope is cancelled during the block, or has been cancelled already."""
        listener = functools.partial(callback)  # Two blocks that pass the same callback stay apart.
        try:
            for notifier in self._cancels:
                notifier.add(listener)
            if self.cancelled:
                callback()
            yield
        finally:
            for notifier in self._cancels:
                notifier.remove(listener)

    # Sleeping, by the library's clock

    def wait(self, until: float = math.inf) -> None:
        """Block until this CancelScope is cancelled, or until the library's clock reaches `until`."""
        Wait(self._cancels, lambda: self.cancelled, until - clock.now()).block()

    def sleep(self, seconds: float) -> None:
        """Sleep, but raise Cancelled as soon as the scope is cancelled."""
        self.wait(clock.after(seconds))
        self.check()

    async def sleep_async(self, seconds: float) -> None:
        await Wait(self._cancels, lambda: self.cancelled, seconds).suspend()
        self.check()

    # The time limit

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def ends_within(self, seconds: float) -> bool:
        return self._end - time.monotonic() <= seconds

    def left(self) -> float:
        """Return the seconds left of the time limit, capped at a day.

        Raises Cancelled after a cancel, and TimeoutError if the time is up.
        """
        self.check()
        if (left := self._end - time.monotonic()) <= 0:
            raise TimeoutError(f"timed out after {self.seconds:g} s")
        return min(left, _LONGEST_WAIT)

    def wait_for(self, done: Callable[[], bool], changes: Notifier) -> None:
        """Block until `done()` is true, testing it whenever `changes` is notified.

        Raises Cancelled after a cancel, and TimeoutError at the time limit.
        """
        wakeup = Wakeup()
        with changes.listening(wakeup.wake), self.on_cancel(wakeup.wake):
            while not done():
                wakeup.wait(self.left())

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Interrupt what the block awaits, with Cancelled at a cancel or TimeoutError at the time limit."""
        self.left()
        loop = asyncio.get_running_loop()
        limit = asyncio.timeout(None if self._end == math.inf else self._end - time.monotonic())

        def interrupt() -> None:
            with suppress(RuntimeError):  # The block has ended, or is being interrupted already.
                limit.reschedule(0)

        def wake() -> None:
            with suppress(RuntimeError):  # The waiter's event loop has been closed.
                loop.call_soon_threadsafe(interrupt)

        try:
            async with limit:
                with self.on_cancel(wake):
                    yield
        except TimeoutError:
            if not limit.expired():
                raise
        if limit.expired():
            self._end = -math.inf  # The loop's timer can fire a little early, and left() must raise.
            self.left()
