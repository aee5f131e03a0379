"""The work queue: the keys that need work. Each is queued at most once, and is in at most one worker.

A key is in one of these states:

    delayed     in _due, until its backoff or its Requeue is over
    ready       in _ready, until a worker calls get()
    working     in _working, until that worker calls done(). If it is added meanwhile, it is also in _dirty,
                and done() makes it ready again.

_lock guards every field, though a single look-up needs no lock. The queue has no thread: a delay ends when a
worker next asks for a key.
"""

from __future__ import annotations

import heapq
import itertools
import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable
from enum import IntEnum
from itertools import accumulate
from typing import Any, Generic, TypeVar

from informer._model import validation
from informer._runtime import clock, fork
from informer._runtime.waiting import Wakeup

# The histogram buckets that controller-runtime uses, so that its dashboards show the same quantiles.
QUEUE_BOUNDS = tuple(10.0**power for power in range(-8, 4))
RECONCILE_BOUNDS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9),
    *(1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5, 6, 7, 8, 9, 10, 15, 20, 25, 30, 40, 50, 60),
)


class Histogram:
    """Durations counted into buckets, for /metrics. The lock of its owner guards it."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.sum = 0.0
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self.sum += seconds

    def buckets(self) -> list[tuple[str, float]]:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(names, accumulate(self._counts), strict=True))


class QueueMetrics:
    def __init__(self) -> None:
        self.adds = self.retries = 0
        self.waited = Histogram(QUEUE_BOUNDS)  # from ready to get()
        self.worked = Histogram(QUEUE_BOUNDS)  # from get() to done()


Key = TypeVar("Key", bound=Hashable)

# After this many keys of one priority in a row, a key of a lower priority is served, so that no key starves.
_IN_A_ROW = 10


class Priority(IntEnum):
    FRESH = 0  # somebody has changed something
    REQUEUE = 1  # retries, requeues, and the watch events of a reconcile's own writes
    BACKGROUND = 2  # resyncs, and the pass over all keys at a start or by a new leader


class WorkQueue(Generic[Key]):
    """A thread-safe queue of keys. Workers call `get()`, do the work, and call `done(key)`.

    A key is any hashable value except None. A key has one entry, however often it is added. A key that is
    added while a worker has it comes out again after `done`. `retry` delays a key by `first_delay`, and
    doubles the delay after each failure, up to `max_delay`. The queue remembers a key's failures until you
    call `forget`.

    Keys from a plain `add(key)` come out first, then keys whose delay is over, and then keys from
    `add(key, fresh=False)`. Now and then a key of lower priority goes first, so that none starves. `len()`
    counts the keys that are ready.
    """

    def __init__(self, *, first_delay: float = 0.005, max_delay: float = 300) -> None:
        self._first_delay = validation.seconds("first_delay", first_delay)
        self._max_delay = validation.seconds("max_delay", max_delay)
        self._metrics = QueueMetrics()
        self._lock = fork.lock()
        self._idle_workers: set[Wakeup] = set()
        self._ready: dict[Key, Priority] = {}
        # For each priority: its ready keys in order, each with the moment at which it became ready.
        self._by_priority: list[OrderedDict[Key, float]] = [OrderedDict() for _ in Priority]
        self._taken_in_a_row = [0 for _ in Priority]
        self._working: dict[Key, tuple[float, Priority]] = {}  # when each was taken, and its priority then
        self._dirty: dict[Key, Priority] = {}
        self._due: dict[Key, float] = {}
        self._timers: list[
            tuple[float, int, Key]
        ] = []  # a heap, in which an entry is obsolete unless _due has the same moment for its key
        self._tiebreak = itertools.count()
        self._failures: dict[Key, int] = {}
        # The delayed keys for which `add_at` was called, each with the priority that it will get.
        self._debounced: dict[Key, Priority] = {}
        self._interval = 0.0  # the least time between two keys that get() returns
        self._last_taken = -math.inf
        self._shut_down = False

    def add(self, key: Key, *, fresh: bool = True) -> None:
        """Make `key` ready now. With `fresh=False`, other keys come out first, but `key` never starves."""
        with self._lock:
            self._add(_checked(key), Priority.FRESH if fresh else Priority.BACKGROUND)

    def add_after(self, key: Key, delay: float) -> None:
        """Make `key` ready in `delay` seconds, unless it is ready already or is due sooner."""
        with self._lock:
            self._add_after(_checked(key), validation.seconds("delay", delay, zero=True))

    def retry(self, key: Key) -> float:
        """Count a failure of `key`, and make the key ready after its backoff. Returns that delay."""
        with self._lock:
            failures = self._failures.get(_checked(key), 0)
            self._failures[key] = failures + 1
            self._metrics.retries += 1
            delay: float = min(self._first_delay * 2 ** min(failures, 64), self._max_delay)
            self._add_after(key, delay)
            return delay

    def forget(self, key: Key) -> None:
        """Reset the backoff of `key`. Call it after a success."""
        if self._failures:
            with self._lock:
                self._failures.pop(key, None)
                _shrink(self._failures)

    def failures(self, key: Key) -> int:
        """How often `key` has been retried since it was last forgotten."""
        with self._lock:
            return self._failures.get(key, 0)

    def get(self, timeout: float | None = None) -> Key | None:
        """Wait for the next key, and return it. No other worker gets that key until you call `done`.

        Returns None if the time runs out or the queue is shut down.
        """
        deadline = (
            math.inf if timeout is None else clock.after(validation.seconds("timeout", timeout, zero=True))
        )
        wakeup = None
        try:
            while True:
                with self._lock:
                    next_due = self._release_due() if self._timers else math.inf
                    if self._ready and clock.now() >= (next_due := self._last_taken + self._interval):
                        return self._take()
                    if self._shut_down or clock.now() >= deadline:
                        return None
                    wakeup = wakeup or Wakeup()
                    self._idle_workers.add(wakeup)
                wakeup.wait_until(min(deadline, next_due))
        finally:
            if wakeup is not None:
                with self._lock:
                    self._idle_workers.discard(wakeup)
                    if (
                        self._ready or self._due
                    ):  # This worker may have been woken for the remaining keys, so wake another.
                        self._wake_one()

    def done(self, key: Key) -> None:
        """Give back a key that `get` handed out."""
        with self._lock:
            if key not in self._working:
                raise ValueError(f"{key!r} is not being worked on: call done() once for each get()")
            self._metrics.worked.observe(clock.now() - self._working.pop(key)[0])
            if key in self._dirty:
                self._make_ready(key, self._dirty.pop(key))

    def shutdown(self) -> None:
        """Drop what is pending, ignore later adds, and make every `get` return None."""
        with self._lock:
            self._shut_down = True
            self._timers.clear()
            tables: list[dict[Key, Any]] = [
                self._ready,
                self._dirty,
                self._due,
                self._debounced,
                self._failures,
            ]
            for table in (*tables, *self._by_priority):
                table.clear()
            while self._idle_workers:
                self._wake_one()

    def __len__(self) -> int:
        """How many keys are ready: not those in a worker, nor those whose delay is still running."""
        with self._lock:
            self._release_due()
            return len(self._ready)

    def _add(self, key: Key, priority: Priority) -> None:
        if self._shut_down:
            return
        if self._due.pop(key, None) is not None:
            priority = min(priority, self._debounced.pop(key, priority))
            _shrink(self._debounced)
            _shrink(self._due)
            self._drop_dead_timers()
        if key in self._working:
            self._metrics.adds += key not in self._dirty
            self._dirty[key] = min(priority, self._dirty.get(key, priority))
        elif (before := self._ready.get(key)) is None:
            self._metrics.adds += 1
            self._make_ready(key, priority)
        elif priority < before:
            self._ready[key], self._by_priority[priority][key] = priority, self._by_priority[before].pop(key)
            _shrink(self._by_priority[before])

    def _make_ready(self, key: Key, priority: Priority) -> None:
        self._ready[key], self._by_priority[priority][key] = priority, clock.now()
        self._wake_one()

    def _wake_one(self) -> None:
        if self._idle_workers:
            self._idle_workers.pop().wake()

    def _add_after(self, key: Key, delay: float) -> None:
        if not self._shut_down and key not in self._ready and key not in self._dirty:
            self._set_due(key, clock.now() + delay)

    def _set_due(self, key: Key, due: float) -> None:
        if key not in self._due or due < self._due[key]:
            self._due[key] = due
            heapq.heappush(self._timers, (due, next(self._tiebreak), key))
            self._drop_dead_timers()
            self._wake_one()

    def _drop_dead_timers(self) -> None:
        if len(self._timers) > 2 * len(self._due) + 16:
            self._timers = [(due, next(self._tiebreak), key) for key, due in self._due.items()]
            heapq.heapify(self._timers)

    def _release_due(self) -> float:
        """Make ready the keys whose delay is over, and return when the next delay ends."""
        while self._timers:
            due, _, key = self._timers[0]
            if self._due.get(key) == due and due > clock.now():
                return due
            heapq.heappop(self._timers)
            if self._due.get(key) == due:
                self._add(key, Priority.REQUEUE)
        return math.inf

    def _take(self) -> Key:
        """Move the next ready key to _working, and return it.

        Higher priorities come first. After _IN_A_ROW keys of one priority, one key of a lower priority is
        taken.
        """
        behind = len(self._ready)  # the ready keys of lower priorities
        for number, keys in enumerate(self._by_priority):
            behind -= len(keys)
            if keys and (not behind or self._taken_in_a_row[number] < _IN_A_ROW):
                self._taken_in_a_row[number] = self._taken_in_a_row[number] + 1 if behind else 0
                break
            self._taken_in_a_row[number] = 0
        key, ready_at = keys.popitem(last=False)
        now = self._last_taken = clock.now()
        self._working[key] = now, self._ready.pop(key)
        if not keys:
            _shrink(keys)
            _shrink(self._ready)
        self._metrics.waited.observe(now - ready_at)
        return key


def _shrink(table: dict[Key, Any]) -> None:
    """Free the memory of an empty dict. A dict that was emptied key by key keeps its size until clear()."""
    if not table:
        table.clear()


class ControllerQueue(WorkQueue[str]):
    """A WorkQueue with what a controller also needs: all three priorities, debouncing, and a rate limit."""

    def __init__(self, interval: float) -> None:
        """`get` returns at most one key in `interval` seconds."""
        super().__init__()
        self._interval = interval
        self.metrics = self._metrics

    def add_now(self, key: str, priority: Priority) -> None:
        with self._lock:
            self._add(key, priority)

    def add_at(self, key: str, priority: Priority, moment: float) -> None:
        """Make `key` ready at `moment`, unless it is ready already or is due sooner.

        Unlike a key from `add_after`, the waiting key keeps the queue from counting as idle.
        """
        with self._lock:
            if moment <= clock.now() or key in self._ready or key in self._dirty:
                self._add(key, priority)
            elif not self._shut_down:
                self._debounced[key] = min(priority, self._debounced.get(key, priority))
                self._set_due(key, moment)

    def add_unless_debounced(self, key: str, priority: Priority) -> None:
        """Make `key` ready now, unless it is waiting for the moment that `add_at` gave it."""
        with self._lock:
            if key not in self._debounced:
                self._add(key, priority)

    def drop_background_add(self, key: str) -> None:
        """Undo an add at the lowest priority that has come since a worker took `key`."""
        if key in self._dirty:
            with self._lock:
                if self._dirty.get(key) is Priority.BACKGROUND:
                    del self._dirty[key]

    def is_added_again(self, key: str) -> bool:
        """Whether `key`, which a worker has taken, has been added since."""
        return key in self._dirty or key in self._due

    def due_of(self, key: str) -> float | None:
        """When the delay of `key` ends, or None if it has no delay."""
        return self._due.get(key)

    def is_rate_limited(self) -> bool:
        """Whether it is too soon for `get` to return another key."""
        return clock.now() < self._last_taken + self._interval

    def priority_of(self, key: str) -> Priority:
        """The priority that a key had when its worker took it."""
        with self._lock:
            return self._working[key][1]

    def refund(self, key: str) -> None:
        """Do not count this key against the rate limit, because no reconcile began for it."""
        with self._lock:
            if self._interval and self._working[key][0] == self._last_taken:
                self._last_taken = -math.inf
                self._wake_one()

    def adds_if_idle(self, ignore_debounced: bool) -> int | None:
        """Return how many adds there have been so far, or None if the queue is not idle.

        The queue is not idle while a key is ready, in a worker, or waiting for a retry. A key that waits for
        its moment from `add_at` counts too, unless `ignore_debounced` is true. Two equal results show that
        the queue has been idle for the whole time between the two calls.
        """
        with self._lock:
            self._release_due()
            is_busy = (
                self._working or self._ready or self._failures or (self._debounced and not ignore_debounced)
            )
            return None if is_busy else self._metrics.adds

    def failing(self) -> list[str]:
        with self._lock:
            return list(self._failures)

    def working_for(self) -> list[float]:
        """For each key that is in a worker, how many seconds it has been there."""
        with self._lock:
            return [clock.now() - began for began, _ in self._working.values()]


def _checked(key: Key) -> Key:
    if key is None:
        raise ValueError("None cannot be a key: get() returns it to say that there is no key")
    return key
