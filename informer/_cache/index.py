"""Index: maps each value of one path or index function to the objects that have that value.

The Indexer updates an index in three steps, all under its write lock.

1. `buckets_for_change` runs the index function, and creates any bucket that is missing.
2. `move` puts the object into those buckets. Only this step also runs under the lock that readers take.
3. `prune` drops the buckets that have become empty.

Hashing or comparing a value can run user code, so only steps 1 and 3 do that. A reader that finds an empty
bucket treats the value as absent.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, MappingView, Set
from typing import Any, TypeAlias, TypeVar

from informer._client.decoder import as_if_transform_failed, transform_failed
from informer._model import validation
from informer._model.delta import DELETED, Delta
from informer._model.object import Object
from informer._model.rawjson import FieldPath, compile_path
from informer._runtime.log import log_user_error

T = TypeVar("T")

IndexBy: TypeAlias = FieldPath | Callable[[Object], Any]
# Given a key, returns that key's deltas in the batch that is being stored, oldest first.
History: TypeAlias = Callable[[Hashable], list[Delta]]

_COLLECTIONS = (list, Set, Mapping, MappingView, Iterator)


def values_in(found: Any) -> Any:
    """Return an index function's result as an iterable. A string or a tuple counts as a single value."""
    return found if isinstance(found, _COLLECTIONS) else (found,)


def attempt(function: Callable[[Object], T], obj: Object) -> T | None:
    """Return `function(obj)`, or None if that user function raises. Nothing is logged."""
    try:
        return function(obj)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        return None


class Bucket:
    """The objects, by key, that have one value in an index."""

    __slots__ = ("objects", "value")

    def __init__(self, value: Hashable) -> None:
        self.value = value
        self.objects: dict[Hashable, Object] = {}


class Index:
    def __init__(self, name: str, by: IndexBy) -> None:
        if not isinstance(name, str):
            raise TypeError(f"an index's name is a string, not {type(name).__name__}")
        self.name = name
        self.is_function = callable(by)
        self.definition: object  # Two indexes with equal definitions are the same index.
        self._values_of: Callable[[Object], Any]
        if callable(by):
            validation.plain_function("an index function", by)
            self.definition = self._values_of = by
        else:
            self.definition = compile_path(by).steps
            self._values_of = lambda obj: obj.at(by)
        self.buckets: dict[Hashable, Bucket] = {}
        self._buckets_of: dict[Hashable, tuple[Bucket, ...]] = {}
        self._maybe_empty: list[Bucket] = []  # the buckets that the next prune() has to check

    def buckets_for_change(self, key: Hashable, obj: Object | None, history: History) -> tuple[Bucket, ...]:
        """Run the index function, and return the buckets in which `obj` belongs.

        `obj` is None if the object has been deleted.

        If the index function or the transform has failed for `obj`, the object keeps its earlier entries.
        """
        if obj is None:
            return ()
        if transform_failed(obj):
            return self._buckets_after(key, history(key))
        try:
            return self._buckets_for(obj)
        except BaseException:
            log_user_error(
                "index function failed", index=self.name, kind=obj.kind, key=obj.key, cluster=obj.cluster
            )
        # The index function has failed. A new object gets no entries, and a changed object keeps its earlier
        # entries.
        *earlier, last = history(key)
        return () if last.old is None else self._buckets_after(key, earlier)

    def _buckets_after(self, key: Hashable, deltas: list[Delta]) -> tuple[Bucket, ...]:
        """Return the buckets that `key` would be in if `deltas` had been indexed one at a time.

        A delta for which the index function fails leaves the buckets as they were.
        """
        buckets = self._buckets_of.get(key, ())
        for delta in deltas:
            if delta.old is None:  # An add or a delete. A new object with this key inherits no entries.
                buckets = ()
            if delta.type is not DELETED and not self._needs_dropped_fields(delta, buckets):
                found = attempt(self._buckets_for, delta.object)
                buckets = buckets if found is None else found
        return buckets

    def _needs_dropped_fields(self, delta: Delta, earlier: tuple[Bucket, ...]) -> bool:
        """Whether the transform failed for `delta`, and the index function needs a field that is now missing.

        An index function that lacks a field may return a wrong value without raising. To find out, drop the
        same fields from the object's previous state, and see whether the function still gives the `earlier`
        buckets.
        """
        if delta.old is None or not transform_failed(delta.object):
            return False
        without = attempt(self._buckets_for, as_if_transform_failed(delta.old))
        return without is not None and set(without) != set(earlier)

    def _buckets_for(self, obj: Object) -> tuple[Bucket, ...]:
        found = self._values_of(obj)
        if type(found) is str:
            return (self._bucket(found),)
        return tuple(self._bucket(value) for value in dict.fromkeys(values_in(found)) if value is not None)

    def _bucket(self, value: Hashable) -> Bucket:
        bucket = self.buckets.get(value)
        if bucket is None:
            bucket = self.buckets[value] = Bucket(value)
            self._maybe_empty.append(bucket)
        return bucket

    def move(self, key: Hashable, obj: Object | None, buckets: tuple[Bucket, ...]) -> None:
        """Take `key` out of its present buckets, and put `obj` into `buckets`. This runs no user code."""
        before = self._buckets_of.pop(key, ())
        if before != buckets:
            for bucket in before:
                del bucket.objects[key]
            self._maybe_empty += before
        if obj is not None and buckets:
            self._buckets_of[key] = buckets
            for bucket in buckets:
                bucket.objects[key] = obj

    def prune(self) -> None:
        """Drop the buckets that have become empty."""
        while self._maybe_empty:
            bucket = self._maybe_empty.pop()
            if not bucket.objects:
                self.buckets.pop(bucket.value, None)
