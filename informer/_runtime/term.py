"""What handlers and controllers know of leadership.

Term._changed guards all of a Term's fields. No other lock is taken under it.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Protocol, runtime_checkable


class Term:
    """One unbroken spell of leadership. Once over, it is over for good: a new win makes a new Term.

    With a `deadline` on `time.monotonic()`, it ends by itself unless it is extended in time.
    """

    def __init__(self, deadline: float | None = None) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._deadline = math.inf if deadline is None else deadline
        self._closed = False
        self._work = 0

    @property
    def active(self) -> bool:
        """Whether work that has entered may still write."""
        with self._changed:
            return time.monotonic() < self._deadline

    def enter(self) -> bool:
        """Begin a piece of work, unless the term is closed or over. After True, call `leave()`."""
        with self._changed:
            admitted = not self._closed and time.monotonic() < self._deadline
            self._work += admitted
            return admitted

    def leave(self) -> None:
        """End a piece of work."""
        with self._changed:
            self._work -= 1
            if self._closed or self._work == 0:
                self._changed.notify_all()

    def extend(self, deadline: float) -> bool:
        """Move the deadline. False if the term is already over."""
        with self._changed:
            if time.monotonic() >= self._deadline:
                return False
            self._deadline = deadline
            return True

    def close(self) -> None:
        """Refuse new work, and let what has entered go on."""
        with self._changed:
            self._closed = True

    def end(self) -> None:
        """End the term now."""
        with self._changed:
            self._deadline = -math.inf

    def wait_idle(self, timeout: float | None = None) -> bool:
        """Wait until all work has left. False if the time ran out."""
        with self._changed:
            return self._changed.wait_for(lambda: self._work == 0, timeout)


@runtime_checkable
class Leadership(Protocol):
    """What `leader=` takes. `LeaderElector` is one; implement these two methods to bring your own."""

    def current(self) -> Term | None:
        """The Term that this process leads in, or None on a standby."""
        ...

    def subscribe(self, callback: Callable[[Term | None], None], /) -> Callable[[], None]:
        """Call `callback(current())` after each change, one call at a time. Returns what unsubscribes."""
        ...


def check_leadership(leader: object) -> None:
    if leader is not None and not isinstance(leader, Leadership):
        raise TypeError("leader must be a LeaderElector, or have the current() and subscribe() of Leadership")
