"""Indexer: the store of one cache, with its indexes. It turns each change into deltas for the handlers.

1. A reflector hands a batch of changes to its Partition, which is its share of the Indexer.
2. The Indexer compares each change with the cached object. That gives an add, an update, a delete or nothing.
3. It runs the index functions, under write_lock alone.
4. Under _lock it updates the objects and the indexes, and calls `put` on every Sink. The usual Sink is a
   handler's delta queue.
5. It passes the changes on to its followers, such as the Indexer of an InformerSet.
6. With the locks released, each Sink is woken.

_lock guards _objects, the contents of the index buckets, _sinks, _copies and _synced. Readers take it, so no
user code runs under it. A new Sink gets its snapshot of the objects under _lock too, so the Sink misses no
change and gets none twice.

write_lock lets one writer in at a time, and guards _indexes and _followers. It is taken before _lock. An
informer's write_lock is taken before that of an InformerSet which copies the informer's objects.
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
    """Receives the deltas of an Indexer. Its methods must not block, or run user code."""

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        """Receive the objects that are cached before the first `put`. The Indexer's read lock is held."""

    def put(self, deltas: list[Delta]) -> None:
        """Receive the deltas of one batch of changes. The Indexer's read lock is held."""

    def wake(self) -> None:
        """Wake whoever consumes what `start` or `put` has received. The Indexer's read lock is not held."""


class Indexer:
    def __init__(self, identity: Identity) -> None:
        """`identity` gives the key under which an object is stored."""
        self.identity = identity
        self._lock = self.read_lock = fork.lock()  # A Sink may guard its own state with read_lock.
        self.write_lock = threading.RLock()
        self._objects: dict[Hashable, Object] = {}
        self.objects: Mapping[Hashable, Object] = self._objects  # Hold either lock to use this.
        self._indexes: dict[str, Index] = {}
        self._sinks: tuple[Sink, ...] = ()
        self._followers: tuple[Follower, ...] = ()
        self._synced = False
        self._indexing = False  # An index function is running.
        self._has_functions = False  # This is set before the first index function runs, and never cleared.
        # The indexers of the InformerSets that copy this indexer's objects.
        self._copies: tuple[Indexer, ...] = ()

    def runs_user_code(self) -> bool:
        """Whether a write may have to run an index function, or wait for one."""
        return self._has_functions or any(each.runs_user_code() for each in self._copies)

    def try_write_locks(self) -> list[threading.RLock]:
        """Acquire every lock that a write needs, if the write will neither wait nor run user code.

        The locks are the write locks of this indexer and of each InformerSet's indexer that copies its
        objects. The caller must release them. While they are held, no index function can be added. If the
        write would wait or run user code, return an empty list, with no lock held.
        """
        held: list[threading.RLock] = []

        def acquire(indexer: Indexer) -> bool:
            if not indexer.write_lock.acquire(blocking=False):
                return False
            held.append(indexer.write_lock)
            return not indexer.runs_user_code()

        # Read _copies only after taking this indexer's write lock. While that lock is held, no further
        # InformerSet can begin to receive this indexer's changes.
        if acquire(self) and all(map(acquire, self._copies)):
            return held
        for lock in held:
            lock.release()
        return []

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
        """Build `index` over the cached objects. Adding an equal index again does nothing."""
        if index.is_function:
            self._has_functions = True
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
                    index.move(key, obj, index.buckets_for_change(key, obj, self._as_new))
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
        """Store `changes` in one step, and send the sinks a delta for each one that alters the cache."""
        with self.write_lock:
            sinks = self.write(changes, cause)
        for sink in sinks:
            sink.wake()

    def write(self, changes: list[Change], cause: Cause) -> tuple[Sink, ...]:
        """Like `apply`, for a caller that holds write_lock. The caller must wake the returned sinks."""
        deltas, final = self._compare(changes, cause)
        if not deltas:
            return ()
        indexes = self._indexes.values()
        new_buckets = self._run_index_functions(final, deltas) if indexes else ()
        objects = self._objects
        with self._lock:
            for key, obj in final.items():
                if obj is None:
                    objects.pop(key, None)
                else:
                    objects[key] = obj
            for index, of_index in new_buckets:
                for (key, obj), buckets in zip(final.items(), of_index, strict=True):
                    index.move(key, obj, buckets)
            sinks = self._sinks if self._synced else ()
            for sink in sinks:
                sink.put(deltas)
        for index in indexes:
            index.prune()
        for follower in self._followers:
            follower(changes, cause)
        return sinks

    def _run_index_functions(
        self, final: dict[Hashable, Object | None], deltas: list[Delta]
    ) -> list[tuple[Index, list[tuple[Bucket, ...]]]]:
        """Return a pair for each index: the index, and the new buckets of each entry of `final`, in order."""
        by_key: dict[Hashable, list[Delta]] = {}

        def history(key: Hashable) -> list[Delta]:
            # Build this at first use, because only a failed index function or transform needs it.
            if not by_key:
                for delta in deltas:
                    by_key.setdefault(self.identity(delta.object), []).append(delta)
            return by_key[key]

        self._indexing = True
        # Run all the indexes on one object before the next, so that its body is decompressed only once.
        new_buckets: list[tuple[Index, list[tuple[Bucket, ...]]]] = [
            (index, []) for index in self._indexes.values()
        ]
        for key, obj in final.items():
            for index, of_index in new_buckets:
                of_index.append(index.buckets_for_change(key, obj, history))
        self._indexing = False
        return new_buckets

    def _compare(
        self, changes: Iterable[Change], cause: Cause
    ) -> tuple[list[Delta], dict[Hashable, Object | None]]:
        """Return the deltas that `changes` amount to, and the final state of each key that they change.

        The final state of a deleted key is None. Nothing is stored yet.
        """
        objects, identity = self._objects, self.identity
        deltas: list[Delta] = []
        final: dict[Hashable, Object | None] = {}
        for obj, gone in changes:
            key = identity(obj)
            old = final[key] if key in final else objects.get(key)
            if old is not None and old.uid != obj.uid:  # The name now belongs to another object.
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
        """Record that the first list is complete, and give each waiting sink the cached objects."""
        with self._lock:
            sinks = () if self._synced else self._sinks
            for sink in sinks:
                sink.start(self._objects)
            self._synced = True
        for sink in sinks:
            sink.wake()

    def swap_sink(self, old: Sink | None, new: Sink | None) -> None:
        """Remove the sink `old` and add the sink `new`, so that each change goes to exactly one of them.

        Either may be None. `new` is started at once, or at the first sync if that is still to come.
        """
        with self._lock:
            self._sinks = tuple(sink for sink in (*self._sinks, new) if sink is not None and sink is not old)
            if new is not None and self._synced:
                new.start(self._objects)

    def between_changes(self, visit: Callable[[Mapping[Hashable, Object]], None]) -> None:
        """Call `visit` with the cached objects, under the lock that readers take. `visit` must be quick."""
        with self._lock:
            visit(self._objects)

    def copy_to(self, other: Indexer) -> None:
        """Copy the cached objects, and every later change, into `other`, which is an InformerSet's store."""
        # Add `other` to _copies first, so that try_write_locks() knows of it before any change is passed on.
        with self._lock:
            self._copies += (other,)
        self.follow(other.apply)

    def stop_copying_to(self, other: Indexer) -> None:
        """Undo `copy_to`, and take this indexer's objects out of `other`."""
        self.unfollow(other.apply)
        with self._lock:
            self._copies = tuple(each for each in self._copies if each is not other)

    def follow(self, follower: Follower) -> None:
        """Call `follower` with the cached objects now, and later with each batch of changes.

        The follower runs on the writer's thread, under write_lock.
        """
        with self.write_lock:
            follower([(obj, False) for obj in self._objects.values()], Cause.REPLAY)
            self._followers += (follower,)

    def unfollow(self, follower: Follower) -> None:
        """Stop calling `follower`, after one last call that reports every cached object as gone."""
        with self.write_lock:
            self._followers = tuple(each for each in self._followers if each != follower)
            follower([(obj, True) for obj in self._objects.values()], Cause.FILTER)


class Partition:
    """The part of an Indexer that one reflector fills, such as the objects of one namespace.

    A relist compares the new list only with its own partition. The indexer's write_lock guards changes to
    _keys and `version`.
    """

    def __init__(self, indexer: Indexer, *, whole: bool) -> None:
        """Pass `whole=True` if nothing else writes to `indexer`. The partition then keeps no list of keys."""
        # The partition shows every write up to this resourceVersion. It is None before the first list, and
        # the empty string if the server's lists have no resourceVersion.
        self.version: str | None = None
        self.get = indexer.get
        self._indexer = indexer
        # The partition's keys, in a list because that takes a fifth of the memory of a set. The keys of
        # deleted objects stay in the list until it has doubled in length.
        self._keys: list[Hashable] | None = None if whole else []
        self._compact_at = 0
        self._retired = False

    @contextmanager
    def locked(self) -> Iterator[Mapping[Hashable, Object]]:
        """Yield the partition's objects by key. Writers wait until the block ends, so keep it brief."""
        with self._indexer.write_lock:
            yield self._own_objects()

    def snapshot(self) -> list[Object]:
        """The objects of this partition. Unlike `locked`, this never waits for a writer."""
        if self._keys is None:
            return self._indexer.snapshot()
        return [obj for obj in map(self.get, dict.fromkeys(self._keys)) if obj is not None]

    def estimated_size(self) -> int:
        """How many objects the partition holds. The count may include some that have been deleted."""
        return len(self._indexer.objects if self._keys is None else self._keys)

    def _own_objects(self) -> Mapping[Hashable, Object]:
        """Return the partition's objects by key, and drop the keys of deleted objects from _keys."""
        everything = self._indexer.objects
        if self._keys is None:
            return everything
        own = {key: obj for key in self._keys if (obj := everything.get(key)) is not None}
        self._keys, self._compact_at = list(own), 2 * len(own) + 16
        return own

    def apply(self, changes: list[Change], cause: Cause, version: str | None) -> None:
        """Store `changes`, and set the partition's resourceVersion to `version`.

        This may wait for another writer, and may run index functions, which are user code.
        """
        with self._indexer.write_lock:
            sinks = self._write(changes, cause, version)
        for sink in sinks:
            sink.wake()

    def try_apply(self, changes: list[Change], cause: Cause, version: str | None) -> bool:
        """Like `apply`, but store nothing and return False if that would wait or run user code."""
        if not (locks := self._indexer.try_write_locks()):
            return False
        try:
            sinks = self._write(changes, cause, version)
        finally:
            for lock in locks:
                lock.release()
        for sink in sinks:
            sink.wake()
        return True

    def _write(self, changes: list[Change], cause: Cause, version: str | None) -> tuple[Sink, ...]:
        if self._retired:
            return ()
        if self._keys is not None:
            if len(self._keys) > self._compact_at:
                self._own_objects()  # This drops the keys of deleted objects.
            self._keys += [key for obj, _ in changes if (key := obj.key) not in self._indexer.objects]
        sinks = self._indexer.write(changes, cause)
        self.version = version
        return sinks

    def replace(self, objects: Mapping[str, Object], cause: Cause, version: str | None) -> None:
        """Make `objects` the whole contents of the partition, in one step."""
        with self.locked() as held:
            changes = [(old, True) for key, old in held.items() if key not in objects]
        self.apply(changes + [(obj, False) for obj in objects.values()], cause, version)

    def retire(self, cause: Cause) -> None:
        """Remove the partition's objects from the store, and ignore any later write by its reflector."""
        with self._indexer.write_lock:
            self.replace({}, cause, None)
            self._retired = True


# With more deltas than this in one batch, sorting all the keys again is cheaper than inserting each.
_MAX_DELTAS_TO_INSERT = 1000


class KeyOrder:
    """Keeps an Indexer's keys sorted, so that reading one page does not sort them all.

    It is a Sink of the indexer, and the indexer's read lock guards _keys.
    """

    def __init__(self, indexer: Indexer) -> None:
        self._indexer = indexer
        self._keys: list[str] | None = None  # None means that the next page has to sort the keys.
        indexer.swap_sink(None, self)

    def page(self, prefix: str, after: str | None, limit: int | None) -> list[Object]:
        """Return up to `limit` objects, in order, whose keys begin with `prefix` and sort after `after`."""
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
        if (keys := self._keys) is None or len(deltas) > _MAX_DELTAS_TO_INSERT:
            self._keys = None
            return
        for delta in deltas:
            if delta.type is ADDED:
                insort(keys, delta.object.key)
            elif delta.type is DELETED:
                del keys[bisect_left(keys, delta.object.key)]

    def wake(self) -> None:
        pass
