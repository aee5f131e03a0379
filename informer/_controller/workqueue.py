"""WorkQueue: the keys that need work, each at most once and in at most one worker.

_changed guards every field. It has no thread: delays fall due when a worker asks for a key.
"""

from __future__ import annotations

import heapq
import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from informer._controller.histogram import QUEUE_BOUNDS, Histogram
from informer._model import checks

Key = TypeVar("Key", bound=Hashable)

_FRESH_IN_A_ROW = 10  # then one key of a replay has its turn


class WorkQueue(Generic[Key]):
    """A thread-safe queue of keys. Workers call `get()`, do the work, and call `done(key)`.

    A key has one entry, however often it is added. One that is added while a worker has it comes out again
    after `done`. `retry` waits `first_delay`, and twice as long each time, up to `max_delay`.
    """

    def __init__(self, *, first_delay: float = 0.005, max_delay: float = 300) -> None:
        self._first_delay = checks.seconds("first_delay", first_delay)
        self._max_delay = checks.seconds("max_delay", max_delay)
        self._clock = time.monotonic
        self._changed = threading.Condition(threading.Lock())
        self._fresh: OrderedDict[Key, float] = OrderedDict()  # each with the time when it became ready
        self._background: OrderedDict[Key, float] = OrderedDict()
        self._working: dict[Key, float] = {}
        self._again: dict[Key, bool] = {}  # added while in a worker; whether as fresh
        self._due: dict[Key, float] = {}
        self._timers: list[tuple[float, int, Key]] = []  # a heap; entries that _due contradicts are dead
        self._tiebreak = itertools.count()
        self._failures: dict[Key, int] = {}
        self._fresh_streak = 0
        self._shut_down = False
        self._adds = self._retries = 0
        self._waited, self._worked = Histogram(QUEUE_BOUNDS), Histogram(QUEUE_BOUNDS)

    def add(self, key: Key, *, fresh: bool = True) -> None:
        """Make `key` ready now. With `fresh=False` it yields to fresh keys, but never starves."""
        _check_key(key)
        with self._changed:
            self._add(key, fresh)

    def add_after(self, key: Key, delay: float) -> None:
        """Make `key` ready in `delay` seconds, unless it is or will be sooner."""
        _check_key(key)
        checks.seconds("delay", delay, zero=True)
        with self._changed:
            self._add_after(key, delay)

    def retry(self, key: Key) -> float:
        """Count a failure, and add `key` after its backoff, which is returned."""
        _check_key(key)
        with self._changed:
            failures = self._failures.get(key, 0)
            self._failures[key] = failures + 1
            self._retries += 1
            delay: float = min(self._first_delay * 2 ** min(failures, 64), self._max_delay)
            self._add_after(key, delay)
            return delay

    def forget(self, key: Key) -> None:
        """Reset the backoff of `key`. Call it after a success."""
        with self._changed:
            self._failures.pop(key, None)
            _shrink(self._failures)

    def failures(self, key: Key) -> int:
        """How often `key` has been retried since it was last forgotten."""
        with self._changed:
            return self._failures.get(key, 0)

    def get(self, timeout: float | None = None) -> Key | None:
        """The next key, which is yours until `done`. None if the time runs out or the queue is shut down."""
        checks.optional_seconds("timeout", timeout, zero=True)
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._changed:
            try:
                while not self._shut_down:
                    next_due = self._release_due()
                    if self._fresh or self._background:
                        return self._take()
                    left = None if deadline is None else deadline - time.monotonic()
                    if left is not None and left <= 0:
                        break
                    waits = [each for each in (left, next_due) if each is not None]
                    self._changed.wait(min(*waits, threading.TIMEOUT_MAX) if waits else None)
                return None
            finally:
                if self._due:  # another waiter takes over the watch on the clock
                    self._changed.notify()

    def done(self, key: Key) -> None:
        """Give back a key that `get` handed out."""
        with self._changed:
            began = self._working.pop(key, None)
            if began is None:
                raise ValueError(f"{key!r} is not being worked on: call done() once for each get()")
            self._worked.observe(self._clock() - began)
            if key in self._again:
                self._make_ready(key, self._again.pop(key))

    def shutdown(self) -> None:
        """Drop what is pending, ignore later adds, and make every `get` return None."""
        with self._changed:
            self._shut_down = True
            for pending in (
                self._fresh,
                self._background,
                self._again,
                self._due,
                self._timers,
                self._failures,
            ):
                pending.clear()
            self._changed.notify_all()

    def __len__(self) -> int:
        """How many keys are ready: not those in a worker, nor those whose delay is still running."""
        with self._changed:
            self._release_due()
            return len(self._fresh) + len(self._background)

    def _add(self, key: Key, fresh: bool) -> None:
        if self._shut_down:
            return
        if self._due.pop(key, None) is not None:
            _shrink(self._due)
            self._drop_dead_timers()
        if key in self._working:
            self._adds += key not in self._again
            self._again[key] = fresh or self._again.get(key, False)
        elif key in self._background:
            if fresh:
                self._fresh[key] = self._background.pop(key)
        elif key not in self._fresh:
            self._adds += 1
            self._make_ready(key, fresh)

    def _make_ready(self, key: Key, fresh: bool) -> None:
        (self._fresh if fresh else self._background)[key] = self._clock()
        self._changed.notify()

    def _add_after(self, key: Key, delay: float) -> None:
        if self._shut_down or key in self._fresh or key in self._background or key in self._again:
            return
        due = self._clock() + delay
        if key not in self._due or due < self._due[key]:
            self._due[key] = due
            heapq.heappush(self._timers, (due, next(self._tiebreak), key))
            self._drop_dead_timers()
            self._changed.notify()

    def _drop_dead_timers(self) -> None:
        if len(self._timers) > 2 * len(self._due) + 16:
            self._timers = [(due, next(self._tiebreak), key) for key, due in self._due.items()]
            heapq.heapify(self._timers)

    def _release_due(self) -> float | None:
        """Make ready what has fallen due, and return the time until the next."""
        while self._timers:
            due, _, key = self._timers[0]
            if self._due.get(key) == due and (left := due - self._clock()) > 0:
                return left
            heapq.heappop(self._timers)
            if self._due.get(key) == due:
                self._add(key, True)
        return None

    def _take(self) -> Key:
        take_fresh = bool(self._fresh) and (not self._background or self._fresh_streak < _FRESH_IN_A_ROW)
        self._fresh_streak = self._fresh_streak + 1 if take_fresh and self._background else 0
        key, ready_at = (self._fresh if take_fresh else self._background).popitem(last=False)
        _shrink(self._fresh)
        _shrink(self._background)
        now = self._working[key] = self._clock()
        self._waited.observe(now - ready_at)
        return key

    def _idle_at(self, *, count_pending: bool) -> int | None:
        """None while busy; else a number that changes with each add. A key that awaits a retry is busy."""
        with self._changed:
            self._release_due()
            pending = self._fresh or self._background or self._failures
            return None if self._working or (count_pending and pending) else self._adds

    def _failing(self) -> list[Key]:
        with self._changed:
            return list(self._failures)

    def _working_for(self) -> list[float]:
        with self._changed:
            return [self._clock() - began for began in self._working.values()]


def _shrink(table: dict[Key, Any]) -> None:
    """A dict that is emptied key by key keeps the room of its fullest moment."""
    if not table:
        table.clear()


def _check_key(key: object) -> None:
    if key is None:
        raise ValueError("None cannot be a key: get() returns it to say that there is no key")
