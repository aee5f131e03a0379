"""The store: objects, their indexes, and the queues that hear of each change.

_lock guards _objects, the contents of buckets, _sinks, _copies and _synced. Readers take it, and so does a
new subscription for its snapshot, which is why a replay has no gap and no duplicate. No user code runs
under it.

write_lock orders writers and add_index, and guards _indexes and _followers. Index functions run under it.
It is taken before _lock, and an informer's is taken before that of a set which follows it.

Partition: one reflector's share of an Indexer, so that its work costs only what it holds.

The indexer's write lock guards _keys and changes to `version`.

KeyOrder: an indexer's keys in order, so that a page of objects does not cost a sort of them all.

It is made at the first request for a page. The indexer's lock guards _keys.
"""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol, TypeAlias

from informer._cache.index import Bucket, Index
from informer._model.delta import ADDED, DELETED, MODIFIED, Cause, Delta
from informer._model.object import Object, share_key
from informer._runtime import fork

Identity: TypeAlias = Callable[[Object], Hashable]
Change: TypeAlias = tuple[Object, bool]  # an object, and whether it is gone
Follower: TypeAlias = Callable[[list[Change], Cause], None]


class Sink(Protocol):
    """`start` and `put` are called under the readers' lock, and `wake` after it."""

    def start(self, objects: Mapping[Hashable, Object]) -> None: ...
    def put(self, deltas: list[Delta]) -> None: ...
    def wake(self) -> None: ...


class Indexer:
    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self._lock = fork.lock()
        self.write_lock = threading.RLock()
        self._objects: dict[Hashable, Object] = {}
        self.objects: Mapping[Hashable, Object] = self._objects  # for whoever holds the write lock
        self._indexes: dict[str, Index] = {}
        self._sinks: tuple[Sink, ...] = ()
        self._followers: tuple[Follower, ...] = ()
        self._synced = False
        self._indexing = False
        self._has_functions = False  # set before the first index function runs
        self._copies: tuple[Indexer, ...] = ()  # the stores of the sets that follow this one

    def runs_user_code(self) -> bool:
        """Whether a write may have to run an index function, or wait for one."""
        return self._has_functions or any(each.runs_user_code() for each in self._copies)

    def is_being_written(self) -> bool:
        """Whether another thread holds the write lock, as for a relist or a new index."""
        if is_free := self.write_lock.acquire(blocking=False):
            self.write_lock.release()
        return not is_free

    @property
    def synced(self) -> bool:
        return self._synced

    def get(self, key: Hashable) -> Object | None:
        with self._lock:
            return self._objects.get(key)

    def snapshot(self) -> list[Object]:
        with self._lock:
            return list(self._objects.values())

    def count(self) -> int:
        with self._lock:
            return len(self._objects)

    def by_index(self, name: str, value: Hashable) -> list[Object]:
        bucket = self._index(name).buckets.get(value)
        if bucket is None:
            return []
        with self._lock:
            return list(bucket.objects.values())

    def index_values(self, name: str) -> list[Hashable]:
        index = self._index(name)
        with self._lock:
            return [bucket.value for bucket in list(index.buckets.values()) if bucket.objects]

    def _index(self, name: str) -> Index:
        indexes = self._indexes
        if name not in indexes:
            raise ValueError(f"there is no index {name!r}, only {sorted(indexes)}: call add_index first")
        return indexes[name]

    def add_index(self, index: Index) -> None:
        self._has_functions |= index.is_function
        with self.write_lock:
            if self._indexing:
                raise RuntimeError("an index function cannot add an index")
            if (existing := self._indexes.get(index.name)) is not None:
                if existing.definition != index.definition:
                    raise ValueError(
                        f"the index {index.name!r} exists with another definition. An informer is shared "
                        "between callers: choose another name, or pass the same path or function"
                    )
                return
            self._indexing = True
            try:
                for key, obj in self._objects.items():
                    index.move(key, obj, index.place(key, obj, self._as_new))
            finally:
                self._indexing = False
            index.prune()
            self._indexes = {**self._indexes, index.name: index}

    def _as_new(self, key: Hashable) -> list[Delta]:
        return [Delta(ADDED, self._objects[key])]

    def remove_index(self, name: str) -> None:
        with self.write_lock:
            self._indexes = {other: index for other, index in self._indexes.items() if other != name}

    def apply(self, changes: list[Change], cause: Cause) -> None:
        """Make these changes in one step, and tell of those that are real."""
        with self.write_lock:
            sinks = self.write(changes, cause)
        for sink in sinks:
            sink.wake()

    def write(self, changes: list[Change], cause: Cause) -> tuple[Sink, ...]:
        """`apply` for a caller who holds the write lock, and afterwards wakes the sinks."""
        deltas, final = self._compare(changes, cause)
        if not deltas:
            return ()
        indexes = self._indexes.values()
        places = self._place(final, deltas) if indexes else ()
        objects = self._objects
        with self._lock:
            for key, obj in final.items():
                if obj is None:
                    objects.pop(key, None)
                else:
                    objects[key] = obj
            for index, placed in places:
                for (key, obj), buckets in zip(final.items(), placed, strict=True):
                    index.move(key, obj, buckets)
            sinks = self._sinks if self._synced else ()
            for sink in sinks:
                sink.put(deltas)
        for index in indexes:
            index.prune()
        for follower in self._followers:
            follower(changes, cause)
        return sinks

    def _place(
        self, final: dict[Hashable, Object | None], deltas: list[Delta]
    ) -> list[tuple[Index, list[tuple[Bucket, ...]]]]:
        by_key: dict[Hashable, list[Delta]] = {}

        def history(key: Hashable) -> list[Delta]:
            if not by_key:  # it is needed only after a failure
                for delta in deltas:
                    by_key.setdefault(self.identity(delta.object), []).append(delta)
            return by_key[key]

        self._indexing = True
        # Object by object, so that each block is unpacked once however many indexes there are.
        places: list[tuple[Index, list[tuple[Bucket, ...]]]] = [
            (index, []) for index in self._indexes.values()
        ]
        for key, obj in final.items():
            for index, placed in places:
                placed.append(index.place(key, obj, history))
        self._indexing = False
        return places

    def _compare(
        self, changes: Iterable[Change], cause: Cause
    ) -> tuple[list[Delta], dict[Hashable, Object | None]]:
        objects, identity = self._objects, self.identity
        deltas: list[Delta] = []
        final: dict[Hashable, Object | None] = {}
        for obj, gone in changes:
            key = identity(obj)
            old = final[key] if key in final else objects.get(key)
            if old is not None and old.uid != obj.uid:
                deltas.append(Delta(DELETED, old, None, cause))
                old = final[key] = None
            if gone:
                if old is not None:
                    deltas.append(Delta(DELETED, obj, None, cause))
                    final[key] = None
            elif old is None:
                deltas.append(Delta(ADDED, obj, None, cause))
                final[key] = obj
            elif old is not obj and (old.resource_version != obj.resource_version or old != obj):
                share_key(obj, old)
                deltas.append(Delta(MODIFIED, obj, old, cause))
                final[key] = obj
        return deltas, final

    def mark_synced(self) -> None:
        with self._lock:
            sinks = () if self._synced else self._sinks
            for sink in sinks:
                sink.start(self._objects)
            self._synced = True
        for sink in sinks:
            sink.wake()

    def swap_sink(self, old: Sink | None, new: Sink | None) -> None:
        """Each change goes to exactly one of the two. `new` starts now, or at the first sync."""
        with self._lock:
            self._sinks = tuple(sink for sink in (*self._sinks, new) if sink is not None and sink is not old)
            if new is not None and self._synced:
                new.start(self._objects)

    def between_changes(self, visit: Callable[[Mapping[Hashable, Object]], None]) -> None:
        with self._lock:
            visit(self._objects)

    def copy_to(self, other: Indexer) -> None:
        """Keep a set's store up to date with this one."""
        with self._lock:  # first, so that no loop waits for the write lock while the set indexes the objects
            self._copies += (other,)
        self.follow(other.apply)

    def stop_copying_to(self, other: Indexer) -> None:
        self.unfollow(other.apply)
        with self._lock:
            self._copies = tuple(each for each in self._copies if each is not other)

    def follow(self, follower: Follower) -> None:
        """Give `follower` the cache and then each change, on the writer's side."""
        with self.write_lock:
            follower([(obj, False) for obj in self._objects.values()], Cause.REPLAY)
            self._followers += (follower,)

    def unfollow(self, follower: Follower) -> None:
        """Stop that, and tell `follower` that whatever is cached has left its view."""
        with self.write_lock:
            self._followers = tuple(each for each in self._followers if each != follower)
            follower([(obj, True) for obj in self._objects.values()], Cause.FILTER)


class Partition:
    def __init__(self, indexer: Indexer, *, whole: bool) -> None:
        """With `whole`, nobody else ever writes to the indexer, so all its keys are this partition's."""
        # The store shows every write up to this resourceVersion. None before a list, "" if lists have none.
        self.version: str | None = None
        self.get = indexer.get
        self.is_being_written = indexer.is_being_written
        self._indexer = indexer
        # A list takes a fifth of a set's memory. Keys that have gone are weeded out once it has doubled.
        self._keys: list[Hashable] | None = None if whole else []
        self._weed_at = 0
        self._retired = False

    @contextmanager
    def held_still(self) -> Iterator[Mapping[Hashable, Object]]:
        """Its objects by key. They and `version` do not change within the block, which must be brief."""
        with self._indexer.write_lock:
            yield self._own()

    def snapshot(self) -> list[Object]:
        """The objects of this partition. Unlike `held_still`, this never waits for a writer."""
        if self._keys is None:
            return self._indexer.snapshot()
        return [obj for obj in map(self.get, dict.fromkeys(self._keys)) if obj is not None]

    def estimated_size(self) -> int:
        """How many objects the partition holds. The count may include some that have been deleted."""
        return len(self._indexer.objects if self._keys is None else self._keys)

    def _own(self) -> Mapping[Hashable, Object]:
        everything = self._indexer.objects
        if self._keys is None:
            return everything
        own = {key: obj for key in self._keys if (obj := everything.get(key)) is not None}
        self._keys, self._weed_at = list(own), 2 * len(own) + 16
        return own

    def apply(self, changes: list[Change], cause: Cause, version: str | None) -> None:
        with self._indexer.write_lock:
            if self._retired:
                return
            if self._keys is not None:
                if len(self._keys) > self._weed_at:
                    self._own()
                self._keys += [key for obj, _ in changes if (key := obj.key) not in self._indexer.objects]
            sinks = self._indexer.write(changes, cause)
            self.version = version
        for sink in sinks:
            sink.wake()

    def replace(self, objects: Mapping[str, Object], cause: Cause, version: str | None) -> None:
        """Make `objects` all that it holds, in one step."""
        with self.held_still() as held:
            changes = [(old, True) for key, old in held.items() if key not in objects]
        self.apply(changes + [(obj, False) for obj in objects.values()], cause, version)

    def retire(self, cause: Cause) -> None:
        """Take its objects away, and ignore whatever its reflector may still be about to write."""
        with self._indexer.write_lock:
            self.replace({}, cause, None)
            self._retired = True


# After so many deltas at once, one sort is cheaper than making room for each.
_SORT_AFRESH = 1000


class KeyOrder:
    """A Sink of the indexer."""

    def __init__(self, indexer: Indexer) -> None:
        self._indexer = indexer
        self._keys: list[str] | None = None
        indexer.swap_sink(None, self)

    def page(self, prefix: str, after: str | None, limit: int | None) -> list[Object]:
        """The first objects whose keys begin with `prefix` and come after `after`."""
        found: list[Object] = []

        def read(objects: Mapping[Hashable, Object]) -> None:
            keys = self._keys = sorted(map(str, objects)) if self._keys is None else self._keys
            first = max(bisect_left(keys, prefix), 0 if after is None else bisect_right(keys, after))
            end = bisect_right(keys, prefix, key=lambda key: key[: len(prefix)])
            found.extend(
                map(objects.__getitem__, keys[first : end if limit is None else min(end, first + limit)])
            )

        self._indexer.between_changes(read)
        return found

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        pass

    def put(self, deltas: list[Delta]) -> None:
        if (keys := self._keys) is None or len(deltas) > _SORT_AFRESH:
            self._keys = None
            return
        for delta in deltas:
            if delta.type is ADDED:
                insort(keys, delta.object.key)
            elif delta.type is DELETED:
                del keys[bisect_left(keys, delta.object.key)]

    def wake(self) -> None:
        pass
