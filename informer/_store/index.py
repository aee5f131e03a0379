"""One index: from values to the objects that have them.

The Indexer's locks guard it. Values are hashed and compared, which may be user code, only outside the lock
that readers take: a bucket is made beforehand and dropped afterwards, and an empty one counts as absent.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, MappingView, Set
from typing import Any, TypeAlias

from informer._model import checks
from informer._model.object import Object
from informer._model.paths import FieldPath, compile_path
from informer._runtime.log import log_user_error

IndexBy: TypeAlias = FieldPath | Callable[[Object], Any]

_SEVERAL = (list, Set, Mapping, MappingView, Iterator)


def values_in(found: Any) -> Any:
    """What an index function gave, as one value or several."""
    return found if isinstance(found, _SEVERAL) else (found,)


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
        self.definition: object
        self._values_of: Callable[[Object], Any]
        if callable(by):
            checks.plain_function("an index function", by)
            self.definition = self._values_of = by
        else:
            self.definition = compile_path(by).steps
            self._values_of = lambda obj: obj.at(by)
        self.buckets: dict[Hashable, Bucket] = {}
        self._buckets_of: dict[Hashable, tuple[Bucket, ...]] = {}
        self._maybe_empty: list[Bucket] = []

    def place(self, obj: Object | None) -> tuple[Bucket, ...]:
        """The buckets in which `obj` belongs. This runs the index function."""
        if obj is None:
            return ()
        try:
            found = self._values_of(obj)
            if type(found) is str:
                return (self._bucket(found),)
            values = values_in(found)
            return tuple(self._bucket(value) for value in dict.fromkeys(values) if value is not None)
        except BaseException:
            log_user_error("index function failed", index=self.name, kind=obj.kind, key=obj.key)
            return ()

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
