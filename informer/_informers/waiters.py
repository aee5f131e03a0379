"""The waits for one object: `wait_until`, `wait_for_delete` and `wait_for_write`.

1. A Waiter registers its key with the informer's Waiters, and is given the object's present state.
2. Waiters is a Sink of the indexer. It appends each later delta for that key to the Waiter, and wakes it. So
   a change wakes only the waiters of its own key, and no waiter misses a state.
3. The waiting thread or task goes through those states in `is_done`, where the user's `test` runs.

The indexer's read lock guards Waiters._by_key and Waiters._last_states. `start` and `put` are called under
that lock, and the other methods take it through `between_changes`.
"""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cachetools import TTLCache

from informer._cache.catch_up import AwaitedWrite, DoneCheck, Purpose
from informer._cache.shared_cache import SharedCache
from informer._informers.one_kind import OneKind
from informer._model.compression import Block
from informer._model.delta import ADDED, DELETED, Cause, Delta
from informer._model.errors import NotFound
from informer._model.object import Object, group_kind, held_body
from informer._model.validation import is_before
from informer._runtime import clock
from informer._runtime.log import log
from informer._runtime.waiting import Notifier, Timeout, Wait

# The last states of deleted objects are kept within these limits, because a Job may finish and be deleted
# before anybody begins to wait for it.
_KEEP_SECONDS = 60.0
_KEEP_BYTES = 8 * 1024 * 1024
_KEEP_OBJECTS = 1024


def write_check(cache: SharedCache[OneKind], obj: Object, key: str, *, gone: bool = False) -> DoneCheck:
    """Return a check that is true once `cache` shows the write that returned `obj`, or a later one.

    With `gone`, the check waits for the deletion of `obj` instead.
    """
    kind, asked_at, write = cache.scope.kind, clock.now(), None

    def is_shown() -> bool:
        nonlocal write
        if kind.resource is None:  # The informer was made with optional=True, and has not found its kind yet.
            return cache.scope.is_still_absent(asked_at)
        write = write or AwaitedWrite(kind.resource, obj, gone=gone, key=key, purpose=Purpose.WAIT)
        return cache.has_seen(write)

    return is_shown


class Waiters:
    """All the waiters of one informer, and the last states of its recently deleted objects."""

    def __init__(self, cache: SharedCache[OneKind]) -> None:
        self.cache = cache
        self._by_key: dict[Hashable, dict[Waiter, None]] = {}
        self._to_wake: deque[Waiter] = deque()
        self._last_states: TTLCache[str, Delta] = TTLCache(  # by UID
            _KEEP_BYTES, _KEEP_SECONDS, lambda: clock.now(), _size_of
        )
        self._must_expire = self._expiry_is_set = False
        cache.state_changes.add(self._wake_all_if_stopped)
        cache.store.swap_sink(None, self)

    def add(self, waiter: Waiter) -> None:
        """Register `waiter`, and give it its object's present state, now or at the cache's first sync."""

        def add(objects: Mapping[Hashable, Object]) -> None:
            self._by_key.setdefault(waiter.key, {})[waiter] = None
            if self.cache.store.synced:
                self._give_first_state(waiter, objects.get(waiter.key))

        self.cache.store.between_changes(add)

    def remove(self, waiter: Waiter) -> None:
        def remove(objects: object) -> None:
            del self._by_key[waiter.key][waiter]
            if not self._by_key[waiter.key]:
                del self._by_key[waiter.key]

        self.cache.store.between_changes(remove)

    def _give_first_state(self, waiter: Waiter, cached: Object | None) -> None:
        """Give `waiter` the state that its wait starts from: an add of `cached`, or None if there is none.

        If the waiter follows one UID that is not cached, it gets that UID's recent delete, or else None.
        """
        if waiter.uid is not None and (cached is None or cached.uid != waiter.uid):
            waiter.states.append(self._last_states.get(waiter.uid))
        else:
            waiter.states.append(None if cached is None else Delta(ADDED, cached))

    # The methods of a Sink

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        for key, waiters in self._by_key.items():
            for waiter in waiters:
                self._give_first_state(waiter, objects.get(key))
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
            with suppress(IndexError):  # The deque is empty. Another thread may have taken the last waiter.
                while True:
                    self._to_wake.popleft().changes.notify()
        if self._must_expire and not self._expiry_is_set:
            self._expiry_is_set = True
            self.cache.timers.set(self._expire, clock.after(_KEEP_SECONDS))

    def _expire(self) -> None:
        """Drop the expired states of deleted objects. A TTLCache expires entries only when it is used."""

        def expire(objects: object) -> None:
            self._last_states.expire()
            self._must_expire, self._expiry_is_set = bool(self._last_states), False

        self.cache.store.between_changes(expire)
        self.wake()  # This sets the timer again if any states remain.

    def _wake_all_if_stopped(self) -> None:
        def gather(objects: object) -> None:
            for waiters in self._by_key.values():
                self._to_wake += waiters

        if self.cache.stopped:
            self.cache.store.between_changes(gather)
            self.wake()


def _is_worth_keeping(delete: Delta) -> bool:
    """Whether to remember a deleted object's last state for a wait that begins later.

    A Secret is not remembered. Nor is an object that only left because its namespace was deselected.
    """
    return delete.cause is not Cause.FILTER and group_kind(delete.object) != ("", "Secret")


def _size_of(delta: Delta) -> int:
    """Return how many bytes a remembered delete counts against _KEEP_BYTES.

    Each counts at least a fixed minimum, so that no more than _KEEP_OBJECTS fit.
    """
    body = held_body(delta.object)
    # Count a compressed block in full, because this object may be the last to keep it in memory.
    size = len(body.frame) if isinstance(body, Block) else sys.getsizeof(delta.object)
    return min(max(size, _KEEP_BYTES // _KEEP_OBJECTS), _KEEP_BYTES)


class Waiter:
    """One call that waits for the object with one key. With a `uid`, it follows only that object."""

    def __init__(self, waiters: Waiters, key: str, uid: str | None = None) -> None:
        self.key = key
        self.uid = uid
        self.result: Object | None = None  # the latest state that the user's test was asked about
        self.changes = Notifier()
        # The state at the start of the wait, which is None for an absent object, and then each change.
        self.states: deque[Delta | None] = deque()
        self._waiters = waiters
        self._cache = waiters.cache
        self._listening = ExitStack()

    @contextmanager
    def waiting(self, timeout: Timeout) -> Iterator[Wait]:
        """Register this waiter for the length of the block, and yield the Wait for the caller to block on."""
        with self._listening:
            self._waiters.add(self)
            self._listening.callback(self._waiters.remove, self)
            yield self._cache.wait_for(self.is_done, timeout, self._goal(), self.changes)

    @abstractmethod
    def is_done(self) -> bool:
        """Look at the states that have arrived, and return whether the wait is over."""

    def _goal(self) -> str:
        """The words that follow "did not" in the error for a timeout."""
        return f"show {self.key} in the awaited state"

    def _also_wake_on(self, notifier: Notifier) -> None:
        self._listening.enter_context(notifier.listening(self.changes.notify))


class UntilKey(Waiter):
    """`wait_until` for a key. The test sees each object that has the key, and None while there is none."""

    def __init__(self, waiters: Waiters, name: str, test: Callable[[Any], object]) -> None:
        scope = waiters.cache.scope
        super().__init__(waiters, scope.key_of(name))
        self._name = name
        self._test = test
        # The key for a name with no namespace depends on whether the kind is namespaced. An informer made
        # with optional=True learns that only when the kind is installed.
        self._key_may_change = scope.kind.resource is None
        self._is_listed = scope.has_listed(self.key) and self._cache.store.synced
        if self._key_may_change or not self._is_listed:
            self._also_wake_on(self._cache.state_changes)

    def is_done(self) -> bool:
        if self._key_may_change and (key := self._cache.scope.key_of(self._name)) != self.key:
            self._waiters.remove(self)
            self.key, self.states = key, deque()
            self._waiters.add(self)
        states = self.states
        if not self._is_listed:
            if not self._cache.scope.has_listed(self.key):
                return False
            self._is_listed = True
            # An object that came with its namespace's first list existed all along. So drop the initial None,
            # which would tell the test that the object was absent.
            if len(states) > 1 and states[0] is None and states[1] and states[1].cause is Cause.REPLAY:
                states.popleft()
        while states:
            delta = states.popleft()
            self.result = None if delta is None or delta.type is DELETED else delta.object
            if self._test(self.result):
                return True
        return False


class UntilObject(Waiter):
    """`wait_until` for one object. The test sees that UID's states, from the given resourceVersion on."""

    def __init__(self, waiters: Waiters, obj: Object, key: str, test: Callable[[Any], object]) -> None:
        super().__init__(waiters, key, obj.uid)
        self._object = obj
        self._test = test
        self._has_arrived = write_check(self._cache, obj, key)
        scope = self._cache.scope
        if not scope.spec.selection.labels.matches(obj.labels):
            log.warning(
                "waiting for an object whose labels the informer does not select; it may never come",
                resource=scope.name,
                key=key,
                cluster=self._cache.cluster,
            )
        # The object may be created and deleted between two lists, and then no delta would wake this waiter.
        self._also_wake_on(self._cache.state_changes)

    def is_done(self) -> bool:
        """Raises NotFound if the object has gone without passing the test."""
        # Ask whether the cache is current before reading the states. In the other order, an object that
        # arrives in between would seem gone.
        must_be_cached = self.result is None and self._is_cached_if_it_exists()
        while self.states:
            delta = self.states.popleft()
            if delta is None or not self._is_about_the_object(delta):
                continue
            # The object has been seen, so from now on a delta will report its deletion.
            self._cache.state_changes.remove(self.changes.notify)
            is_new, self.result = delta.object is not self.result, delta.object
            if is_new and self._test(delta.object):
                return True
            if delta.type is DELETED:
                raise self._not_found(deselected=delta.cause is Cause.FILTER)
        if must_be_cached and self.result is None:
            raise self._not_found(deselected=False)
        return False

    def _is_about_the_object(self, delta: Delta) -> bool:
        obj, wanted = delta.object, self._object
        return obj.uid == wanted.uid and not is_before(obj.resource_version, wanted.resource_version)

    def _is_cached_if_it_exists(self) -> bool:
        """Whether the cache is current enough that the object's absence would mean that it has gone."""
        scope, wanted = self._cache.scope, self._object
        if scope.has_lost(wanted.namespace):
            # The namespace may just be new. _has_arrived() waits for a fresh read of the namespaces.
            return self._has_arrived() and scope.has_lost(wanted.namespace)
        return scope.selects(wanted) and scope.is_settled_in(wanted.namespace or "") and self._has_arrived()

    def _not_found(self, *, deselected: bool) -> NotFound:
        why = "it was deleted, or is no longer selected"
        if deselected:
            why = "its namespace is no longer selected"
        message = f"{self._cache.scope.name} {self.key} never reached the awaited state: {why}"
        return NotFound(message, 404, "NotFound")


class UntilDeleted(Waiter):
    """The Waiter for `wait_for_delete`.

    The wait ends once the object is not cached, and the cache is too new for its add event to be still to
    come.
    """

    def __init__(self, waiters: Waiters, obj: Object, key: str) -> None:
        super().__init__(waiters, key)
        self.states = deque(maxlen=0)  # This wait reads the cache itself, so it keeps no states.
        self._object = obj
        self._is_shown = write_check(self._cache, obj, key, gone=True)
        self._wakes_on_every_event = False
        self._also_wake_on(self._cache.state_changes)

    def is_done(self) -> bool:
        cached = self._cache.store.get(self.key)
        if not self._wakes_on_every_event and (cached is None or cached.uid != self._object.uid):
            # The object is not cached, so the wait ends when the cache's resourceVersion passes the object's.
            # An event for any key can cause that.
            self._wakes_on_every_event = True
            self._also_wake_on(self._cache.changes)
        return self._is_shown() and self._cache.scope.has_listed(self.key)

    def _goal(self) -> str:
        return f"lose {self.key}"
