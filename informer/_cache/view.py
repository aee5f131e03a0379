"""CacheView: the public methods that an Informer and an InformerSet have in common."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from informer._cache.handlers import Handler, callbacks_of
from informer._cache.index import Index, IndexBy
from informer._cache.listener import ListenerOptions
from informer._cache.shared_cache import AnyCache
from informer._cache.stream import DeltaStream
from informer._cache.subscription import Subscription, subscribe
from informer._model import selectors
from informer._model.delta import Delta
from informer._model.object import Object, raw_labels
from informer._model.selectors import Selector
from informer._model.validation import check_namespace
from informer._runtime.leadership import Leadership, Sharded, sharding_of
from informer._runtime.waiting import Default, Timeout


class CacheView:
    _cache: AnyCache

    @property
    def synced(self) -> bool:
        """Whether the first list is in the cache. It stays true through faults."""
        return self._cache.store.synced

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait for the first list. Raises `SyncError`, which names the cause, if the time runs out."""
        self._cache.block(self._cache.first_sync(timeout))

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        await self._cache.first_sync(timeout).suspend()

    def list(
        self, namespace: str | None = None, label_selector: Selector | None = None
    ) -> builtins.list[Object]:
        """The cached objects, in no promised order, narrowed by `namespace` and `label_selector`."""
        selector = selectors.label_selector(label_selector)
        prefix = None if namespace is None else f"{check_namespace(namespace)}/"
        objects = self._cache.read(namespace).snapshot()
        if prefix is not None:
            objects = [obj for obj in objects if obj.key.startswith(prefix)]
        if selector.requirements:
            # The objects of one workload have the same labels, which need to be tested only once.
            examples = {raw_labels(obj): obj for obj in objects}
            matching = {labels for labels, obj in examples.items() if selector.matches(obj.labels)}
            objects = [obj for obj in objects if raw_labels(obj) in matching]
        return objects

    def __len__(self) -> int:
        return self._cache.read().count()

    def __iter__(self) -> Iterator[Object]:
        return iter(self._cache.read().snapshot())

    def add_index(self, name: str, by: IndexBy) -> None:
        """Index by a path, or by a function of an Object. Can be called at any time.

        If the path or function gives None, the object is not indexed. A list, set, generator or dict (its
        keys) gives several values. Any other hashable result is one value.
        """
        self._cache.check_running()
        self._cache.store.add_index(Index(name, by))

    def by_index(self, name: str, value: Hashable) -> builtins.list[Object]:
        """The cached objects that have `value` in the index."""
        return self._cache.read().by_index(name, value)

    def index_values(self, name: str) -> builtins.list[Any]:
        """The values that at least one cached object has in the index."""
        return self._cache.read().index_values(name)

    def add_handler(
        self,
        handler: Handler,
        *,
        leader: Leadership | Sharded | None = None,
        where: Callable[[Object], object] | None = None,
        predicate: Callable[[Delta], object] | None = None,
        resync: float | None = None,
        replay: bool = True,
        catch_up: bool = True,
        replay_deletes_within: float | None = 60,
        max_backlog: int | None = 10_000,
    ) -> Subscription:
        """Give `handler` each cached object as an add, and then every change.

        `handler` is an `EventHandler`, an `AsyncEventHandler`, or a plain or async function of a `Delta`.
        With `leader`, the handler is called only while this process leads, and gets the cached objects as
        adds again after each gain of leadership. With `Shards` as `leader`, the same is true for each shard's
        objects.
        """
        options = ListenerOptions(
            leader, where, predicate, resync, replay, catch_up, replay_deletes_within, max_backlog
        )
        callbacks = callbacks_of(handler, sharded=sharding_of(leader) is not None)
        return subscribe(self._cache, options, callbacks)

    def deltas(
        self,
        *,
        leader: Leadership | Sharded | None = None,
        where: Callable[[Object], object] | None = None,
        predicate: Callable[[Delta], object] | None = None,
        resync: float | None = None,
        replay: bool = True,
        catch_up: bool = True,
        replay_deletes_within: float | None = 60,
        max_backlog: int | None = 10_000,
    ) -> DeltaStream:
        """Return a stream of the deltas that `add_handler` would deliver. Close the stream when done."""
        options = ListenerOptions(
            leader, where, predicate, resync, replay, catch_up, replay_deletes_within, max_backlog
        )
        return DeltaStream(self._cache, options)

    def __repr__(self) -> str:
        return repr(self._cache)
