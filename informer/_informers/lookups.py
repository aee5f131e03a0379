"""What an Informer does with the names and objects that callers give it: keys, pages and waits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

from informer._cache.catch_up import AwaitedWrite, Purpose
from informer._cache.indexer import KeyOrder
from informer._cache.shared_cache import SharedCache
from informer._cache.waiters import Waiters
from informer._informers.one_kind import OneKind
from informer._informers.until import Until, UntilKey, UntilObject
from informer._model import selectors, validation
from informer._model.body import Body, as_object
from informer._model.object import Object
from informer._model.selectors import Selector
from informer._model.validation import check_namespace
from informer._runtime import clock
from informer._runtime.waiting import Timeout, Wait


class Lookups:
    def __init__(self, cache: SharedCache[OneKind]) -> None:
        self._cache = cache
        self._scope = cache.scope
        self._namespaces = cache.scope.spec.selection.namespaces
        self._waiters = Waiters(cache)
        self._order: KeyOrder | None = None

    def page(
        self, namespace: str | None, labels: Selector | None, after: str | None, limit: int | None
    ) -> list[Object]:
        if not isinstance(after, str | None):
            raise TypeError(
                f"`after` is the key of the last object of the page before, not {type(after).__name__}"
            )
        if limit is not None:
            validation.count("limit", limit, least=0)
        selector = selectors.label_selector(labels)
        prefix = "" if namespace is None else f"{check_namespace(namespace)}/"
        store = self._cache.read(namespace)
        order = self._order = self._order or KeyOrder(store)
        if not selector.requirements:
            return order.page(prefix, after, limit)
        return list(
            islice((obj for obj in order.page(prefix, after, None) if selector.matches(obj.labels)), limit)
        )

    def write(self, written: Body, timeout: Timeout) -> Wait:
        obj, key = self._own(written)
        if not obj.resource_version:
            raise ValueError("wait_for_write takes what a write returned, which has a resourceVersion")
        return self._cache.wait_for(
            self._shows(obj, key), timeout, f"show the write to {key}", self._cache.changes
        )

    @contextmanager
    def delete(self, deleted: Body, timeout: Timeout) -> Iterator[Wait]:
        obj, key = self._own(deleted)
        is_shown = self._shows(obj, key, gone=True)
        with self._waiters.waiter(key) as waiter, ExitStack() as listening:
            waiter.news.add(waiter.states.clear)  # only the latest state matters
            listens_to_all = False

            def is_gone() -> bool:
                nonlocal listens_to_all
                cached = self._cache.store.get(key)
                if not listens_to_all and (cached is None or cached.uid != obj.uid):
                    listens_to_all = True  # all that is left to wait for is the cache's version
                    listening.enter_context(self._cache.changes.listening(waiter.news.notify))
                return is_shown() and self._scope.has_listed(key)

            yield self._cache.wait_for(
                is_gone, timeout, f"lose {key}", [waiter.news, self._cache.state_changes]
            )

    @contextmanager
    def until(
        self, target: str | Body, test: Callable[..., object], timeout: Timeout
    ) -> Iterator[tuple[Wait, Until]]:
        validation.plain_function("test", test)
        if isinstance(target, str):
            until: Until = UntilKey(
                self._cache, self._waiters, test, functools.partial(self._scope.key_of, target, None)
            )
        else:
            obj, key = self._own(target)
            self._check_selectable(obj, key)
            until = UntilObject(self._cache, self._waiters, test, obj, key, self._shows(obj, key))
        with until:
            yield (
                self._cache.wait_for(
                    until.passes, timeout, f"show {until.key} in the awaited state", until.news
                ),
                until,
            )

    def _own(self, body: Body) -> tuple[Object, str]:
        obj, resource = as_object(body), self._scope.kind.resource
        if resource is not None and obj.kind and obj.kind != resource.kind:
            raise ValueError(f"this is the informer of {resource}, and {obj!r} will never be in it")
        if obj.namespace is None and self._namespaces is None:
            return obj, self._scope.key_of(obj.name, self._scope.settings.client.login.namespace)
        return obj, self._scope.key_of(obj.name, obj.namespace)

    def _check_selectable(self, obj: Object, key: str) -> None:
        if not obj.uid or not obj.resource_version:
            raise ValueError(
                f"{obj!r} has no UID or no resourceVersion: pass what a create or a read returned, or the key"
            )
        # Labels and other fields may yet change.
        fixed = {"metadata.name": obj.name, "metadata.namespace": obj.namespace or ""}
        fields = self._scope.spec.selection.fields.requirements
        if (self._namespaces is not None and obj.namespace not in self._namespaces) or any(
            (fixed[field] == value) != equal for field, equal, value in fields if field in fixed
        ):
            raise ValueError(
                f"the informer of {self._scope.describe()} can never select {key}: use one that does"
            )

    def _shows(self, obj: Object, key: str, *, gone: bool = False) -> Callable[[], bool]:
        kind, asked_at, write = self._scope.kind, clock.now(), None

        def is_shown() -> bool:
            nonlocal write
            if kind.resource is None:  # an optional informer has not heard of it yet
                return self._scope.is_still_absent(asked_at)
            write = write or AwaitedWrite(kind.resource, obj, gone=gone, key=key, purpose=Purpose.WAIT)
            return self._cache.has_seen(write)

        return is_shown
