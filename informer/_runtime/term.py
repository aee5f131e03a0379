"""What handlers and controllers know of leadership.

Term._lock guards all of a Term's fields. No other lock is taken under it.

Fence: ties the writes of some work to the term of leadership in which that work began.

Whoever calls user code for a leader puts a Fence into `current_fence`. Every Client asks that Fence before it
sends a write. A task inherits the Fence of the code that made it. A thread does not, and the library's own
threads, such as the elector's, have none.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, runtime_checkable

from informer._model.body import Write
from informer._model.errors import NotLeader
from informer._model.resource import Resource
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


# How long a handover may hold back a shard's new calls. A call that has run this long is a long call.
# The rest of the ten seconds that a key may wait is left for the next holder to take the shard.
_HANDOVER_PAUSE = 7.0
# After a pause that ended without a handover, the shard works at least this long before the next pause.
_WORK_BETWEEN_PAUSES = 10.0


class Call(Protocol):
    """One call of a handler or a reconcile. Its caller sets `finished` before leaving the Term."""

    began: float
    finished: bool


class ShardTerm(Term):
    """The Term of one shard. Those that began together have the same `win`, and share a catch-up.

    A shard can be handed over only when no work runs in it. After `hand_over()`:

    1. The Term closes itself at the first moment at which it is idle.
    2. To bring that moment about it pauses: `begin_call()` refuses, and the callers keep their work.
    3. A pause that runs out changes nothing. The Term is the same, and the callers go on where they were.
    4. No pause begins while a long call runs, because that pause would most likely be in vain.

    `enter()` ignores a pause. A program that calls it takes False to mean that the shard has gone.
    """

    def __init__(self, deadline: float, win: Term, on_leave: Callable[[], object]) -> None:
        """`on_leave` is called when work leaves after the Term has closed."""
        super().__init__(deadline)
        self.win = win
        self.is_to_move = False
        self.paused_until = -math.inf  # the end of the present pause, or of the last one
        self._on_leave = on_leave
        self._calls: list[Call] = []  # those that are running, oldest first

    def begin_call(self, call: Call) -> bool:
        """`enter()` for a handler or a reconcile. After True, call `leave()`.

        If the Term still `is_open` after a refusal, try again at `paused_until` or when the shards change.
        """
        with self._lock:
            now = clock.now()
            if self._closed or now >= self._deadline:
                return False
            if self.is_to_move and self._may_pause(now):
                self.paused_until = now + _HANDOVER_PAUSE
            if now < self.paused_until:
                return False
            self._work += 1
            self._calls.append(call)
            return True

    def leave(self) -> None:
        with self._lock:
            self._work -= 1
            idle = self._work == 0
            self._calls = [] if idle else [call for call in self._calls if not call.finished]
            self._closed |= idle and self.is_to_move
        if idle:
            self._idle.notify()
        if self._closed:
            self._on_leave()

    def hand_over(self) -> None:
        """Close as soon as no work runs."""
        with self._lock:
            self.is_to_move = True
            self._closed |= self._work == 0

    def keep(self) -> bool:
        """Take back `hand_over()`, unless the Term has closed already. True if that has ended a pause."""
        with self._lock:
            if self._closed:
                return False
            now = clock.now()
            was_paused = now < self.paused_until
            self.is_to_move, self.paused_until = False, min(self.paused_until, now)
            return was_paused

    @property
    def is_open(self) -> bool:
        """Whether it will admit calls, now or after a pause. Once false, it stays false."""
        with self._lock:
            return not self._closed and clock.now() < self._deadline

    @property
    def is_idle(self) -> bool:
        return self._work == 0

    @property
    def has_long_call(self) -> bool:
        with self._lock:
            return self._has_long_call(clock.now())

    @property
    def can_drain(self) -> bool:
        """Whether it is paused for a handover, or could pause now."""
        with self._lock:
            now = clock.now()
            return now < self.paused_until or self._may_pause(now)

    def _has_long_call(self, now: float) -> bool:
        return bool(self._calls) and now >= self._calls[0].began + _HANDOVER_PAUSE

    def _may_pause(self, now: float) -> bool:
        return now >= self.paused_until + _WORK_BETWEEN_PAUSES and not self._has_long_call(now)


class Sharding(ABC):
    """What stands behind `Shards`, as far as listeners and controllers need to know."""

    changes: Notifier  # told after `terms` or `is_starting` has changed, or a Term's pause was cut short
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
# Notified when something waits for an elector that nobody has started, so that run() can start that elector.
elector_is_missing = Notifier()


def check_leadership(leader: object) -> None:
    if leader is not None and not isinstance(leader, Leadership) and sharding_of(leader) is None:
        raise TypeError(
            "leader must be a LeaderElector or Shards, or have the current() and subscribe() of Leadership"
        )


class OwnSubscriber:
    """A subscriber of the library's own. It never blocks, so it may run on the thread that renews a Lease."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def __call__(self, *term: object) -> None:
        self._callback()


class Fence:
    __slots__ = ("term",)

    def __init__(self, term: Term | None) -> None:
        """With no term it refuses nothing."""
        self.term = term

    def time_left(self) -> float | None:
        """The most seconds that a call may take from now, reads included. Raises if there are none."""
        return None

    def before_read(self, cache: Any, namespace: str | None) -> None:
        """The work is about to read that SharedCache, in one namespace or in all."""

    def before_write(self, request: str) -> None:
        """Raises to keep the request from being sent."""
        if self.term is not None and not self.term.active:
            raise NotLeader(f"{request} was not sent: the term in which this work began is over")

    def before_send(self, request: str) -> None:
        """The same, once the request has its connection. This runs on the I/O thread, and no user code."""
        self.before_write(request)

    def wrote(self, host: str, write: Write) -> None:
        """The API server at `host` has accepted that write."""

    def may_have_created(self, host: str, resource: Resource, namespace: str | None) -> None:
        """A create with `generateName` got no answer, so an object may exist whose name we do not know."""


# For the callbacks that are told of a loss, which may write through a controller's client all the same.
OPEN = Fence(None)

current_fence: ContextVar[Fence | None] = ContextVar("informer_fence", default=None)
