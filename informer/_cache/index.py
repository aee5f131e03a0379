"""One index: from values to the objects that have them.

The Indexer's locks guard it. Values are hashed and compared, which may be user code, only outside the lock
that readers take: a bucket is made beforehand and dropped afterwards, and an empty one counts as absent.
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
# Gives the deltas that lead from a key's indexed state to the one that is being placed.
History: TypeAlias = Callable[[Hashable], list[Delta]]

_SEVERAL = (list, Set, Mapping, MappingView, Iterator)


def values_in(found: Any) -> Any:
    """What an index function gave, as one value or several."""
    return found if isinstance(found, _SEVERAL) else (found,)


def attempt(function: Callable[[Object], T], obj: Object) -> T | None:
    """Call user code on a state whose failure is not worth a line in the log. None if it raises."""
    try:
        return function(obj)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        return None


class Bucket:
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
        self.definition: object
        self._values_of: Callable[[Object], Any]
        if callable(by):
            validation.plain_function("an index function", by)
            self.definition = self._values_of = by
        else:
            self.definition = compile_path(by).steps
            self._values_of = lambda obj: obj.at(by)
        self.buckets: dict[Hashable, Bucket] = {}
        self._buckets_of: dict[Hashable, tuple[Bucket, ...]] = {}
        self._maybe_empty: list[Bucket] = []

    def place(self, key: Hashable, obj: Object | None, history: History) -> tuple[Bucket, ...]:
        """The buckets in which `obj` belongs. This runs the index function.

        If the function or the transform has failed for `obj`, the object keeps its earlier entries.
        """
        if obj is None:
            return ()
        if transform_failed(obj):
            return self._after(key, history(key))
        try:
            return self._buckets_for(obj)
        except BaseException:
            log_user_error("index function failed", index=self.name, kind=obj.kind, key=obj.key)
        *earlier, last = history(key)
        return () if last.old is None else self._after(key, earlier)

    def _after(self, key: Hashable, deltas: list[Delta]) -> tuple[Bucket, ...]:
        """The buckets that the key would be in, had these deltas been indexed one at a time."""
        buckets = self._buckets_of.get(key, ())
        for delta in deltas:
            if delta.old is None:  # an add or a delete, so that a successor inherits nothing
                buckets = ()
            if delta.type is not DELETED and not self._is_misled(delta, buckets):
                found = attempt(self._buckets_for, delta.object)
                buckets = buckets if found is None else found
        return buckets

    def _is_misled(self, delta: Delta, earlier: tuple[Bucket, ...]) -> bool:
        """Whether the function reads, without raising, something that a failed transform has taken away."""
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
        while self._maybe_empty:
            bucket = self._maybe_empty.pop()
            if not bucket.objects:
                self.buckets.pop(bucket.value, None)
