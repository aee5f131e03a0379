"""Term, one period of leadership, and the Fence that refuses writes once that period is over.

1. Whoever calls users' code for a leader first enters the Term, and leaves it when the call has returned. An
   elector releases its Lease only when all work has left.
2. During the call, `current_fence` holds a Fence for that Term. Every Client asks the Fence before a write.
3. A task inherits the Fence of the code that made it. A thread does not.

Term._lock guards all of a Term's fields. No other lock is taken under it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from informer._model.body import Write
from informer._model.errors import NotLeader
from informer._model.resource import Resource
from informer._runtime import clock, fork
from informer._runtime.waiting import Notifier, Wait


class Term:
    """One unbroken period of leadership. It never resumes: winning the election again makes a new Term.

    If a `deadline` is given, as a value of `time.monotonic()`, the Term ends at that moment unless `extend()`
    has moved the deadline.
    """

    def __init__(self, deadline: float | None = None) -> None:
        self._lock = fork.lock()
        self._idle = Notifier()
        self._deadline = math.inf if deadline is None else deadline
        self._closed = False
        self._work = 0

    @property
    def active(self) -> bool:
        """True until the Term ends. While it is true, work that began in this Term may write."""
        with self._lock:
            return clock.now() < self._deadline

    def enter(self) -> bool:
        """Begin a piece of work, and return True. Call `leave()` when that work ends.

        If the term is closed or over, this returns False, and the work must not begin.
        """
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
        """Make `enter()` refuse new work. Work that has already begun may go on."""
        with self._lock:
            self._closed = True

    def end(self) -> None:
        """End the term now."""
        with self._lock:
            self._deadline = -math.inf

    def wait_idle(self, timeout: float | None = None) -> bool:
        """Wait until every successful `enter()` has had its `leave()`. Returns False on a timeout."""
        return Wait(self._idle, lambda: self._work == 0, timeout).block()


class _EndlessTerm(Term):
    """The Term of work that has no `leader=`. It never ends, so it counts no work and takes no lock."""

    @property
    def active(self) -> bool:
        return True

    def enter(self) -> bool:
        return True

    def leave(self) -> None:
        pass


ENDLESS_TERM: Term = _EndlessTerm()

# To hand a shard over, its holder may hold back new calls of handlers and reconciles for this many seconds. A
# key may wait ten seconds in all, and the remainder is left for the next holder to take the shard. A call
# that has already run this long counts as a "long call".
_HANDOVER_PAUSE = 7.0
# If a shard's calls were held back for a handover that did not happen, the shard works for at least this many
# seconds before its calls are held back again.
_WORK_BETWEEN_PAUSES = 10.0


class Call(Protocol):
    """One call of a handler or a reconcile. Its caller sets `finished` before leaving the Term."""

    began: float
    finished: bool


class ShardTerm(Term):
    """The Term of one shard: one unbroken period in which this replica holds the shard.

    Shards that were gained together have the same `win` object, so that a cache is checked against the server
    only once for all of them.

    A shard can be handed over only when no work runs in it. After `hand_over()`:

    1. The Term closes itself at the first moment at which it is idle.
    2. To become idle, the Term pauses: `begin_call()` refuses new calls, and the callers keep their work
       queued.
    3. If the pause runs out before the Term is idle, the same Term goes on, and admits calls again.
    4. No pause begins while a call has been running for longer than a pause lasts, because the pause would
       most likely be in vain.

    `enter()` ignores a pause, because a program that calls `enter()` takes False to mean that the shard is
    lost.
    """

    def __init__(self, deadline: float, win: Term, on_leave: Callable[[], object]) -> None:
        """`on_leave` is called when work leaves after the Term has closed."""
        super().__init__(deadline)
        self.win = win
        self.is_to_move = False
        self.paused_until = -math.inf  # the end of the present pause, or of the last one
        self._on_leave = on_leave
        self._calls: list[Call] = []  # the calls that are running, oldest first

    def begin_call(self, call: Call) -> bool:
        """Like `enter()`, but it also refuses while calls are paused for a handover of the shard.

        After True, call `leave()`. If the Term still `is_open` after a refusal, try again at `paused_until`
        or when the shards change.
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
        """Have the Term close itself as soon as no work runs in it."""
        with self._lock:
            self.is_to_move = True
            self._closed |= self._work == 0

    def keep(self) -> bool:
        """Cancel `hand_over()`, unless the Term has closed already.

        Returns True if new calls were being held back for the handover, and may now begin again.
        """
        with self._lock:
            if self._closed:
                return False
            now = clock.now()
            was_paused = now < self.paused_until
            self.is_to_move, self.paused_until = False, min(self.paused_until, now)
            return was_paused

    @property
    def is_open(self) -> bool:
        """Whether the Term admits calls, or will after a pause for a handover. Once false, it stays false."""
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
        """Whether new calls are being held back for a handover, or could be held back from now on."""
        with self._lock:
            now = clock.now()
            return now < self.paused_until or self._may_pause(now)

    def _has_long_call(self, now: float) -> bool:
        return bool(self._calls) and now >= self._calls[0].began + _HANDOVER_PAUSE

    def _may_pause(self, now: float) -> bool:
        return now >= self.paused_until + _WORK_BETWEEN_PAUSES and not self._has_long_call(now)


class Fence:
    """A guard that a Client consults before each write, to stop work whose leadership has ended.

    A Fence is also told what the work reads and writes.
    """

    __slots__ = ("term",)

    deadline: float = math.inf  # when the work has to end, on the library's clock

    def __init__(self, term: Term | None = None) -> None:
        """`term` is the period of leadership that the work belongs to. With None, no write is refused."""
        self.term = ENDLESS_TERM if term is None else term

    def time_left(self) -> float | None:
        """How many seconds any request of this work may take, or None for no limit. Raises if none remain."""
        return None

    def before_read(self, cache: Any, namespace: str | None) -> None:
        """Called before the work reads the SharedCache `cache`, in one namespace or in all."""

    def before_write(self, request: str) -> None:
        """Called before a write is begun. It raises to keep the request from being sent."""
        if not self.term.active:
            raise NotLeader(f"{request} was not sent: the term in which this work began is over")

    def before_send(self, request: str) -> None:
        """Repeats the check of `before_write` once the request has a connection.

        This runs on the I/O thread, so it must not block.
        """
        self.before_write(request)

    def wrote(self, host: str, write: Write) -> None:
        """Called when the API server at `host` has accepted a write."""

    def may_have_created(self, host: str, resource: Resource, namespace: str | None) -> None:
        """Called when a create with `generateName` got no reply, so an object of unknown name may exist."""


# A Fence that allows every write. It is for callbacks such as on_shard_lost, which run after leadership has
# ended.
NO_FENCE = Fence(None)

current_fence: ContextVar[Fence | None] = ContextVar("informer_fence", default=None)
