"""WorkQueue: the public front of a KeyQueue.

Durations counted into buckets, kept whether or not anybody exports them. Its owner's lock guards it.

KeyQueue: the keys that need work, each at most once and in at most one worker.

_lock guards every field. It has no thread: delays fall due when a worker asks for a key.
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

# The bounds that controller-runtime uses, so that quantiles compare.
QUEUE_BOUNDS = tuple(10.0**power for power in range(-8, 4))
RECONCILE_BOUNDS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9),
    *(1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5, 6, 7, 8, 9, 10, 15, 20, 25, 30, 40, 50, 60),
)


class Histogram:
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


Key = TypeVar("Key", bound=Hashable)

_IN_A_ROW = 10  # keys from one lane, and then one from a later lane has its turn


class Lane(IntEnum):
    FRESH = 0  # somebody has changed something
    AGAIN = 1  # retries, requeues, and the echoes of a reconcile's own writes
    BACKGROUND = 2  # replays and resyncs


class KeyQueue(Generic[Key]):
    def __init__(self, first_delay: float = 0.005, max_delay: float = 300, interval: float = 0) -> None:
        """`get` gives at most one key in `interval` seconds."""
        self.first_delay, self.max_delay = first_delay, max_delay
        self.adds = self.retries = 0
        self.waited, self.worked = Histogram(QUEUE_BOUNDS), Histogram(QUEUE_BOUNDS)
        self.idle_workers: set[Wakeup] = set()
        self._lock = fork.lock()
        self._ready: dict[Key, Lane] = {}
        self._lanes: list[OrderedDict[Key, float]] = [OrderedDict() for _ in Lane]  # with when each got ready
        self._streaks = [0 for _ in Lane]
        self._working: dict[Key, tuple[float, Lane]] = {}
        self._dirty: dict[Key, Lane] = {}  # added while in a worker
        self._due: dict[Key, float] = {}
        self._timers: list[tuple[float, int, Key]] = []  # a heap; entries that _due contradicts are dead
        self._tiebreak = itertools.count()
        self._failures: dict[Key, int] = {}
        self._waiting: dict[Key, Lane] = {}  # those of _due that have work already, and the lane for it
        self._interval = interval
        self._last_taken = -math.inf
        self._shut_down = False

    def add(self, key: Key, lane: Lane) -> None:
        with self._lock:
            self._add(key, lane)

    def add_at(self, key: Key, lane: Lane, moment: float) -> None:
        """`add` at that moment, unless the key is or will be ready sooner. Meanwhile it counts as work."""
        with self._lock:
            if moment <= clock.now() or key in self._ready or key in self._dirty:
                self._add(key, lane)
            elif not self._shut_down:
                self._waiting[key] = min(lane, self._waiting.get(key, lane))
                self._set_due(key, moment)

    def add_unless_waiting(self, key: Key, lane: Lane) -> None:
        """`add`, but a wait that `add_at` began goes on."""
        with self._lock:
            if key not in self._waiting:
                self._add(key, lane)

    def add_after(self, key: Key, delay: float) -> None:
        with self._lock:
            self._add_after(key, delay)

    def retry(self, key: Key) -> float:
        with self._lock:
            failures = self._failures.get(key, 0)
            self._failures[key] = failures + 1
            self.retries += 1
            delay: float = min(self.first_delay * 2 ** min(failures, 64), self.max_delay)
            self._add_after(key, delay)
            return delay

    def forget(self, key: Key) -> None:
        if self._failures:
            with self._lock:
                self._failures.pop(key, None)
                _shrink(self._failures)

    def failures(self, key: Key) -> int:
        with self._lock:
            return self._failures.get(key, 0)

    def get(self, timeout: float | None = None) -> Key | None:
        deadline, wakeup = clock.after(timeout), None
        try:
            while True:
                with self._lock:
                    next_due = self._release_due()
                    if self._ready and clock.now() >= (next_due := self._last_taken + self._interval):
                        return self._take()
                    if self._shut_down or clock.now() >= deadline:
                        return None
                    wakeup = wakeup or Wakeup()
                    self.idle_workers.add(wakeup)
                wakeup.wait_until(min(deadline, next_due))
        finally:
            if wakeup is not None:
                with self._lock:
                    self.idle_workers.discard(wakeup)
                    if self._ready or self._due:  # it may have been woken for these, and is leaving them
                        self._wake_one()

    def lane_of(self, key: Key) -> Lane:
        """Where a key that is in a worker came from."""
        with self._lock:
            return self._working[key][1]

    def refund(self, key: Key) -> None:
        """No reconcile began for this key, so the next need not wait out the interval."""
        with self._lock:
            if self._interval and self._working[key][0] == self._last_taken:
                self._last_taken = -math.inf
                self._wake_one()

    def done(self, key: Key) -> None:
        with self._lock:
            if key not in self._working:
                raise ValueError(f"{key!r} is not being worked on: call done() once for each get()")
            self.worked.observe(clock.now() - self._working.pop(key)[0])
            if key in self._dirty:
                self._make_ready(key, self._dirty.pop(key))

    def shutdown(self) -> None:
        with self._lock:
            self._shut_down = True
            self._timers.clear()
            tables: list[dict[Key, Any]] = [self._ready, *self._lanes, self._dirty, self._due, self._failures]
            for pending in (*tables, self._waiting):
                pending.clear()
            while self.idle_workers:
                self._wake_one()

    def __len__(self) -> int:
        with self._lock:
            self._release_due()
            return len(self._ready)

    def idle_at(self, *, count_pending: bool) -> int | None:
        """None while busy; else a number that changes with each add. A key that awaits a retry is busy."""
        with self._lock:
            self._release_due()
            pending = self._ready or self._failures or self._waiting
            return None if self._working or (count_pending and pending) else self.adds

    def failing(self) -> list[Key]:
        with self._lock:
            return list(self._failures)

    def working_for(self) -> list[float]:
        with self._lock:
            return [clock.now() - began for began, _ in self._working.values()]

    def _add(self, key: Key, lane: Lane) -> None:
        if self._shut_down:
            return
        if self._due.pop(key, None) is not None:
            lane = min(lane, self._waiting.pop(key, lane))
            _shrink(self._waiting)
            _shrink(self._due)
            self._drop_dead_timers()
        if key in self._working:
            self.adds += key not in self._dirty
            self._dirty[key] = min(lane, self._dirty.get(key, lane))
        elif (before := self._ready.get(key)) is None:
            self.adds += 1
            self._make_ready(key, lane)
        elif lane < before:
            self._ready[key], self._lanes[lane][key] = lane, self._lanes[before].pop(key)
            _shrink(self._lanes[before])

    def _make_ready(self, key: Key, lane: Lane) -> None:
        self._ready[key], self._lanes[lane][key] = lane, clock.now()
        self._wake_one()

    def _wake_one(self) -> None:
        if self.idle_workers:
            self.idle_workers.pop().wake()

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
        """Make ready what has fallen due, and return when the next does."""
        while self._timers:
            due, _, key = self._timers[0]
            if self._due.get(key) == due and due > clock.now():
                return due
            heapq.heappop(self._timers)
            if self._due.get(key) == due:
                self._add(key, Lane.AGAIN)
        return math.inf

    def _take(self) -> Key:
        behind = len(self._ready)
        for number, lane in enumerate(self._lanes):
            behind -= len(lane)
            if lane and (not behind or self._streaks[number] < _IN_A_ROW):
                self._streaks[number] = self._streaks[number] + 1 if behind else 0
                break
            self._streaks[number] = 0
        key, ready_at = lane.popitem(last=False)
        now = self._last_taken = clock.now()
        self._working[key] = now, self._ready.pop(key)
        _shrink(lane)
        _shrink(self._ready)
        self.waited.observe(now - ready_at)
        return key


def _shrink(table: dict[Key, Any]) -> None:
    """A dict that is emptied key by key keeps the room of its fullest moment."""
    if not table:
        table.clear()


class WorkQueue(Generic[Key]):
    """A thread-safe queue of keys. Workers call `get()`, do the work, and call `done(key)`.

    A key has one entry, however often it is added. One that is added while a worker has it comes out again
    after `done`. `retry` waits `first_delay`, and twice as long each time, up to `max_delay`. Fresh keys come
    before those whose delay is over, and those before the rest; none starves.
    """

    def __init__(self, *, first_delay: float = 0.005, max_delay: float = 300) -> None:
        self._queue: KeyQueue[Key] = KeyQueue(
            validation.seconds("first_delay", first_delay), validation.seconds("max_delay", max_delay)
        )

    def add(self, key: Key, *, fresh: bool = True) -> None:
        """Make `key` ready now. With `fresh=False` it yields to fresh keys, but never starves."""
        self._queue.add(_checked(key), Lane.FRESH if fresh else Lane.BACKGROUND)

    def add_after(self, key: Key, delay: float) -> None:
        """Make `key` ready in `delay` seconds, unless it is or will be sooner."""
        self._queue.add_after(_checked(key), validation.seconds("delay", delay, zero=True))

    def retry(self, key: Key) -> float:
        """Count a failure, and add `key` after its backoff, which is returned."""
        return self._queue.retry(_checked(key))

    def forget(self, key: Key) -> None:
        """Reset the backoff of `key`. Call it after a success."""
        self._queue.forget(key)

    def failures(self, key: Key) -> int:
        """How often `key` has been retried since it was last forgotten."""
        return self._queue.failures(key)

    def get(self, timeout: float | None = None) -> Key | None:
        """The next key, which is yours until `done`. None if the time runs out or the queue is shut down."""
        return self._queue.get(validation.optional_seconds("timeout", timeout, zero=True))

    def done(self, key: Key) -> None:
        """Give back a key that `get` handed out."""
        self._queue.done(key)

    def shutdown(self) -> None:
        """Drop what is pending, ignore later adds, and make every `get` return None."""
        self._queue.shutdown()

    def __len__(self) -> int:
        """How many keys are ready: not those in a worker, nor those whose delay is still running."""
        return len(self._queue)


def _checked(key: Key) -> Key:
    if key is None:
        raise ValueError("None cannot be a key: get() returns it to say that there is no key")
    return key
