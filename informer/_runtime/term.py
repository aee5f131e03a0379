"""What handlers and controllers know of leadership.

Term._lock guards all of a Term's fields. No other lock is taken under it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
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


class ShardTerm(Term):
    """The Term of one shard. Those that began together have the same `win`, and share a catch-up."""

    def __init__(self, deadline: float, win: Term, on_leave: Callable[[], object]) -> None:
        """`on_leave` is called when work leaves after `close()`."""
        super().__init__(deadline)
        self.win = win
        self._on_leave = on_leave

    def leave(self) -> None:
        super().leave()
        if self._closed:
            self._on_leave()

    @property
    def is_idle(self) -> bool:
        return self._work == 0


class Sharding(ABC):
    """What stands behind `Shards`, as far as listeners and controllers need to know."""

    changes: Notifier  # told after `terms` or `is_starting` has changed
    # Each gives the deletes in a shard that a handler or controller has yet to deal with. Any thread asks.
    debtors: dict[Callable[[int], Iterable[Hashable]], None]

    @abstractmethod
    def terms(self) -> Mapping[int, ShardTerm]:
        """By shard. It is replaced, never changed, and may have a Term that has just run out."""

    @abstractmethod
    def shard_of(self, key: str) -> int: ...

    @abstractmethod
    def is_starting(self) -> bool:
        """Whether it has been started, and has yet to make its first try for shards."""

    @abstractmethod
    def has_tried(self) -> bool:
        """Whether it has been started, and has made that try."""

    @abstractmethod
    def warn_if_not_started(self) -> None: ...


class Sharded(Protocol):
    """`Shards`, for the annotations of the layers below it."""

    @property
    def _inner_(self) -> Sharding: ...


def sharding_of(leader: object) -> Sharding | None:
    behind = getattr(leader, "_inner_", None)
    return behind if isinstance(behind, Sharding) else None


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
    if leader is not None and not isinstance(leader, Leadership) and sharding_of(leader) is None:
        raise TypeError(
            "leader must be a LeaderElector or Shards, or have the current() and subscribe() of Leadership"
        )
