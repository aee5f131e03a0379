"""Those who wait for one key each. A change wakes only the waiters of its key, and none misses a state.

The indexer's lock guards _by_key and _last_states: `start` and `put` are called under it, and the rest takes
it through `between_changes`.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress

from cachetools import TTLCache

from informer._cache.shared_cache import AnyCache
from informer._model.compression import Block
from informer._model.delta import ADDED, DELETED, Cause, Delta
from informer._model.object import Object, group_kind, held_body
from informer._runtime import clock
from informer._runtime.waiting import Notifier

# A job may end and be deleted before anybody waits for it, so last states are kept for a while.
_KEEP_SECONDS = 60.0
_KEEP_BYTES = 8 * 1024 * 1024
_KEEP_OBJECTS = 1024


class Waiter:
    def __init__(self, uid: str | None) -> None:
        self.uid = uid
        self.news = Notifier()
        # The state at the start, None for an absent object, and then each change.
        self.states: deque[Delta | None] = deque()


class Waiters:
    """A Sink of the cache's indexer."""

    def __init__(self, cache: AnyCache) -> None:
        self._cache = cache
        self._by_key: dict[Hashable, dict[Waiter, None]] = {}
        self._to_wake: deque[Waiter] = deque()
        self._last_states: TTLCache[str, Delta] = TTLCache(_KEEP_BYTES, _KEEP_SECONDS, _now, _room_for)
        self._must_expire = self._expiry_is_set = False
        cache.state_changes.add(self._wake_all_if_stopped)
        cache.store.swap_sink(None, self)

    @contextmanager
    def waiter(self, key: str, uid: str | None = None) -> Iterator[Waiter]:
        waiter, store = Waiter(uid), self._cache.store

        def enter(objects: Mapping[Hashable, Object]) -> None:
            self._by_key.setdefault(key, {})[waiter] = None
            if store.synced:
                self._begin(waiter, objects.get(key))

        def leave(objects: object) -> None:
            del self._by_key[key][waiter]
            if not self._by_key[key]:
                del self._by_key[key]

        store.between_changes(enter)
        try:
            yield waiter
        finally:
            store.between_changes(leave)

    def _begin(self, waiter: Waiter, cached: Object | None) -> None:
        if waiter.uid is not None and (cached is None or cached.uid != waiter.uid):
            waiter.states.append(self._last_states.get(waiter.uid))
        else:
            waiter.states.append(None if cached is None else Delta(ADDED, cached))

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        for key, waiters in self._by_key.items():
            for waiter in waiters:
                self._begin(waiter, objects.get(key))
            self._to_wake += waiters

    def put(self, deltas: list[Delta]) -> None:
        by_key = self._by_key
        for delta in deltas:
            if delta.type is DELETED and _is_worth_keeping(delta):
                self._last_states[delta.object.uid] = delta
                self._must_expire = True
            if by_key and (waiters := by_key.get(delta.object.key)):
                for waiter in waiters:
                    waiter.states.append(delta)
                self._to_wake += waiters

    def wake(self) -> None:
        if self._to_wake:
            with suppress(IndexError):  # several reflectors may be emptying it
                while True:
                    self._to_wake.popleft().news.notify()
        if self._must_expire and not self._expiry_is_set:
            self._expiry_is_set = True
            self._cache.timers.set(self._expire, clock.after(_KEEP_SECONDS))

    def _expire(self) -> None:
        def expire(objects: object) -> None:
            self._last_states.expire()
            self._must_expire, self._expiry_is_set = bool(self._last_states), False

        self._cache.store.between_changes(expire)
        self.wake()

    def _wake_all_if_stopped(self) -> None:
        def gather(objects: object) -> None:
            for waiters in self._by_key.values():
                self._to_wake += waiters

        if self._cache.stopped:
            self._cache.store.between_changes(gather)
            self.wake()


def _is_worth_keeping(delete: Delta) -> bool:
    """Not an object that only left with its namespace, and may return with it."""
    return delete.cause is not Cause.FILTER and group_kind(delete.object) != ("", "Secret")


def _now() -> float:
    return clock.now()


def _room_for(delta: Delta) -> int:
    body = held_body(delta.object)  # it may be the last to keep a whole block
    size = len(body.frame) if isinstance(body, Block) else sys.getsizeof(delta.object)
    return min(max(size, _KEEP_BYTES // _KEEP_OBJECTS), _KEEP_BYTES)
