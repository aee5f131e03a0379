"""What handlers and controllers know of leadership.

Term._lock guards all of a Term's fields. No other lock is taken under it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from informer._runtime import clock, fork
from informer._runtime.waiting import Notifier, Wait


class Term:
    """One unbroken spell of leadership. Once over, it is over for good: a new win makes a new Term.

    With a `deadline` on `time.monotonic()`, it ends by itself unless it is extended in time.
    """

    def __init__(self, deadline: float | None = None) -> None:
        self._lock = fork.lock()
        self._idle = Notifier()
        self._deadline = math.inf if deadline is None else deadline
        self._closed = False
        self._work = 0

    @property
    def active(self) -> bool:
        """Whether work that has entered may still write."""
        with self._lock:
            return clock.now() < self._deadline

    def enter(self) -> bool:
        """Begin a piece of work, unless the term is closed or over. After True, call `leave()`."""
        with self._lock:
            admitted = not self._closed and clock.now() < self._deadline
            self._work += admitted
            return admitted

    def leave(self) -> None:
        """End a piece of work."""
        with self._lock:
            self._work -= 1
            idle = self._work == 0
        if idle:
            self._idle.notify()

    def extend(self, deadline: float) -> bool:
        """Move the deadline. False if the term is already over."""
        with self._lock:
            if clock.now() >= self._deadline:
                return False
            self._deadline = deadline
            return True

    def close(self) -> None:
        """Refuse new work, and let what has entered go on."""
        with self._lock:
            self._closed = True

    def end(self) -> None:
        """End the term now."""
        with self._lock:
            self._deadline = -math.inf

    def wait_idle(self, timeout: float | None = None) -> bool:
        """Wait until all work has left. False if the time ran out."""
        return Wait(self._idle, lambda: self._work == 0, timeout).block()


@runtime_checkable
class Leadership(Protocol):
    """What `leader=` takes. `LeaderElector` is one; implement these two methods to bring your own."""

    def current(self) -> Term | None:
        """The Term that this process leads in, or None on a standby."""
        ...

    def subscribe(self, callback: Callable[[Term | None], None], /) -> Callable[[], None]:
        """Call `callback(current())` after each change, one call at a time. Returns what unsubscribes."""
        ...


@runtime_checkable
class NeedsStarting(Protocol):
    """What stands behind a Leadership of the library's own, which leads only once it has been started."""

    def warn_if_not_started(self) -> None: ...


# How long a part waits for an elector before it asks whether anybody means to start that.
START_PATIENCE = 5.0


def check_leadership(leader: object) -> None:
    if leader is not None and not isinstance(leader, Leadership):
        raise TypeError("leader must be a LeaderElector, or have the current() and subscribe() of Leadership")
