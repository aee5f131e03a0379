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
        """Whether the first list is in the cache. A later failure does not make this false again."""
        return self._cache.store.synced

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until the first list is in the cache.

        If the time runs out, this raises a `SyncError` that names the cause.
        """
        self._cache.block(self._cache.first_sync(timeout))

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        await self._cache.first_sync(timeout).suspend()

    def list(
        self, namespace: str | None = None, label_selector: Selector | None = None
    ) -> builtins.list[Object]:
        """Return the cached objects, filtered by `namespace` and `label_selector`, in no particular order."""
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
        """Add an index. `by` is a path, or a function that takes an Object. This can be called at any time.

        The value that `by` gives decides how an object is indexed:

        - With None, the object is left out of the index.
        - With a list, a set or a generator, the object is indexed under each item.
        - With a dict, the object is indexed under each key.
        - Any other hashable value, such as a string or a tuple, counts as one value.

        If the function raises, the error is logged, and the object keeps its earlier entries in the index.

        All callers that share an informer share its indexes. Adding an existing name with a different `by`
        raises ValueError.
        """
        self._cache.check_running()
        self._cache.store.add_index(Index(name, by))

    def by_index(self, name: str, value: Hashable) -> builtins.list[Object]:
        """Return the cached objects that have `value` in the index called `name`."""
        return self._cache.read().by_index(name, value)

    def index_values(self, name: str) -> builtins.list[Any]:
        """Return the values that at least one cached object has in the index called `name`."""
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
        """Give `handler` a replay of the cached objects, as adds, and then every change.

        `handler` is an `EventHandler`, an `AsyncEventHandler`, or a plain or async function that takes a
        `Delta`. While the handler works on a change, the cache may already hold a newer state.

        - `leader` is an elector or a `Shards`. The handler is then called only while this replica leads, or
          only for the shards that this replica holds. Each gain of leadership or of a shard starts a replay.
        - `where` tests an Object. An object that starts to match is delivered as an add. An object that stops
          matching is delivered as a delete, for which an `EventHandler` gets `on_leave`. If `where` raises,
          its last answer for that object is used.
        - `predicate` tests the Delta of an update, after `where`. If it returns false, the update is hidden.
          The next update's `old` is then a state that the handler has not seen. A resync is never hidden, and
          neither is the update that starts a deletion.
        - `resync` delivers every cached object again as an update, at this interval. It sends no request.
        - `replay=False` leaves out the replay.
        - `catch_up` applies only with `leader`. By default, a replay waits until the cache has been checked
          against the server. With False, the replay starts at once, from a cache that may be behind.
        - `replay_deletes_within` applies only with `leader`. A standby remembers each delete for this many
          seconds. When it becomes the leader, the handler gets those deletes first, in case the old leader
          missed them.
        - `max_backlog` is the number of waiting deltas above which each object's updates are merged. With
          None, updates are never merged, and the queue can use unlimited memory.

        While updates are being merged, the handler still learns of an object that existed only briefly, or
        that matched `where` only briefly. Each subscription keeps up to 100,000 such objects, or 128 MiB of
        them. Beyond that limit, they can be missed.

        If the informer's `transform` raises, only the object's metadata is cached. If the object matched
        `where` before, it still counts as matching, although fields are now missing.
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
        """Return a stream of the deltas that `add_handler` would deliver with the same options.

        Close the stream when you are done, because an open stream keeps collecting deltas.
        """
        options = ListenerOptions(
            leader, where, predicate, resync, replay, catch_up, replay_deletes_within, max_backlog
        )
        return DeltaStream(self._cache, options)

    def __repr__(self) -> str:
        return repr(self._cache)
