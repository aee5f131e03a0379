"""The two forms of `wait_until`: for whatever has a key, and for one object. The waiter's side runs them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from informer._cache.shared_cache import SharedCache
from informer._cache.waiters import Waiter, Waiters
from informer._informers.one_kind import OneKind
from informer._model.delta import DELETED, Cause, Delta
from informer._model.errors import NotFound
from informer._model.object import Object
from informer._model.validation import is_before
from informer._runtime.log import log
from informer._runtime.waiting import Notifier


class Until(ExitStack):
    key: str

    def __init__(self, cache: SharedCache[OneKind], waiters: Waiters, test: Callable[[Any], object]) -> None:
        super().__init__()
        self.result: Object | None = None
        self.news = Notifier()
        self._cache = cache
        self._waiters = waiters
        self._test = test

    def passes(self) -> bool:
        raise NotImplementedError

    def _listen(self, key: str, uid: str | None = None) -> Waiter:
        self.key = key
        waiter = self.enter_context(self._waiters.waiter(key, uid))
        waiter.news.add(self.news.notify)
        return waiter


class UntilKey(Until):
    def __init__(
        self,
        cache: SharedCache[OneKind],
        waiters: Waiters,
        test: Callable[[Any], object],
        key: Callable[[], str],
    ) -> None:
        super().__init__(cache, waiters, test)
        self._key = key
        # What a name means depends on the kind, which an optional informer may learn only later.
        self._kind_is_new = cache.scope.kind.resource is None
        self._waiter = self._listen(key())
        self._is_listed = cache.scope.has_listed(self.key) and cache.store.synced
        if self._kind_is_new or not self._is_listed:
            self.enter_context(cache.state_changes.listening(self.news.notify))

    def passes(self) -> bool:
        if self._kind_is_new and (key := self._key()) != self.key:
            self._waiter = self._listen(key)
        if not self._is_listed:
            if not self._cache.scope.has_listed(self.key):
                return False
            self._is_listed, states = True, self._waiter.states
            if len(states) > 1 and states[0] is None and states[1] and states[1].cause is Cause.REPLAY:
                states.popleft()  # the object was there all along, in a namespace that had not been listed
        while self._waiter.states:
            delta = self._waiter.states.popleft()
            self.result = None if delta is None or delta.type is DELETED else delta.object
            if self._test(self.result):
                return True
        return False


class UntilObject(Until):
    def __init__(
        self,
        cache: SharedCache[OneKind],
        waiters: Waiters,
        test: Callable[[Any], object],
        obj: Object,
        key: str,
        has_arrived: Callable[[], bool],
    ) -> None:
        super().__init__(cache, waiters, test)
        self._object = obj
        self._has_arrived = has_arrived
        self._waiter = self._listen(key, obj.uid)
        # A relist can step over the object's whole life, and then no change to its key would wake us.
        self.enter_context(cache.state_changes.listening(self.news.notify))
        if not cache.scope.spec.selection.labels.matches(obj.labels):
            log.warning(
                "waiting for an object whose labels the informer does not select; it may never come",
                resource=cache.scope.name,
                key=key,
            )

    def passes(self) -> bool:
        # Asked first: otherwise the object could arrive after the states were read, and pass for gone.
        must_be_there = self.result is None and self._is_cached_if_it_exists()
        while self._waiter.states:
            delta = self._waiter.states.popleft()
            if delta is None or not self._is_about_it(delta):
                continue
            self._cache.state_changes.remove(self.news.notify)
            is_new, self.result = delta.object is not self.result, delta.object
            if is_new and self._test(delta.object):
                return True
            if delta.type is DELETED:
                raise self._gone(left=delta.cause is Cause.FILTER)
        if must_be_there and self.result is None:
            raise self._gone(left=False)
        return False

    def _is_about_it(self, delta: Delta) -> bool:
        obj, wanted = delta.object, self._object
        return obj.uid == wanted.uid and not is_before(obj.resource_version, wanted.resource_version)

    def _is_cached_if_it_exists(self) -> bool:
        scope, wanted = self._cache.scope, self._object
        if scope.has_lost(wanted.namespace):
            return self._has_arrived() and scope.has_lost(wanted.namespace)
        return scope.selects(wanted) and scope.is_settled_in(wanted.namespace or "") and self._has_arrived()

    def _gone(self, *, left: bool) -> NotFound:
        how = "its namespace is no longer selected" if left else "it was deleted, or is no longer selected"
        return NotFound(
            f"{self._cache.scope.name} {self.key} never reached the awaited state: {how}", 404, "NotFound"
        )
