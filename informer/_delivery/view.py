"""What an Informer and an InformerSet have in common: reads, indexes and handlers over one Indexer.

_lock guards _consumers, _catch_ups and _stopped. A feed's lock may be held when it is taken.
"""

from __future__ import annotations

import builtins
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from informer._delivery.handlers import Handler, callbacks_of
from informer._delivery.listener import Listener, ListenerOptions
from informer._delivery.stream import DeltaStream
from informer._delivery.subscription import LoopSubscription, Subscription, ThreadSubscription
from informer._model import selectors
from informer._model.delta import Delta
from informer._model.errors import SyncError
from informer._model.names import check_namespace
from informer._model.object import Object
from informer._model.selectors import Selector
from informer._runtime.lifetime import role
from informer._runtime.term import Leadership, Term
from informer._runtime.waiting import Default, Demand, Notifier, Timeout, Wait, on_event_loop, resolve_timeout
from informer._store.index import Index, IndexBy
from informer._store.indexer import Identity, Indexer

if TYPE_CHECKING:
    from informer._informers.informer import Informer

Consumer = TypeVar("Consumer", Subscription, DeltaStream)


class CacheView(ABC):
    def __init__(self, identity: Identity, sync_timeout: float | None) -> None:
        self._indexer = Indexer(identity)
        self._sync_timeout = sync_timeout
        self._changes = Notifier()  # the cache moved on, or the state changed
        self._state_changes = Notifier()  # a sync, a catch-up, a fault, a stop: far rarer
        self._state_changes.add(self._changes.notify)
        self._lock = threading.Lock()
        self._consumers: dict[Listener, Subscription | DeltaStream] = {}
        self._catch_ups: weakref.WeakKeyDictionary[Term, Callable[[], bool]] = weakref.WeakKeyDictionary()
        self._stopped = False

    @abstractmethod
    def _catch_up(self) -> Callable[[], bool]:
        """Begin a consistent read. The result tells whether the cache has matched it since."""

    @abstractmethod
    def _informers(self) -> builtins.list[Informer]: ...

    @abstractmethod
    def _why_behind(self) -> str: ...

    @abstractmethod
    def _describe(self) -> str: ...

    @property
    def synced(self) -> bool:
        """Whether the first list is in the cache. It stays true through faults."""
        return self._indexer.synced

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait for the first list. Raises `SyncError`, which names the cause, if the time runs out."""
        self._block(self._first_sync(timeout))

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        await self._first_sync(timeout).suspend()

    def list(
        self, namespace: str | None = None, label_selector: Selector | None = None
    ) -> builtins.list[Object]:
        """The cached objects, in no promised order, narrowed by `namespace` and `label_selector`."""
        selector = selectors.label_selector(label_selector)
        prefix = None if namespace is None else f"{check_namespace(namespace)}/"
        objects = self._readable().snapshot()
        if prefix is not None:
            objects = [obj for obj in objects if obj._key.startswith(prefix)]
        if selector.requirements:
            # The objects of one workload have the same labels, which need to be tested only once.
            examples = {obj._labels: obj for obj in objects}
            matching = {labels for labels, obj in examples.items() if selector.matches(obj.labels)}
            objects = [obj for obj in objects if obj._labels in matching]
        return objects

    def __len__(self) -> int:
        return self._readable().count()

    def __iter__(self) -> Iterator[Object]:
        return iter(self._readable().snapshot())

    def add_index(self, name: str, by: IndexBy) -> None:
        """Index by a path, or by a function of an Object. Can be called at any time.

        None is no value; a list, set, generator or dict (its keys) is several; any other hashable is one.
        """
        self._check_running()
        self._indexer.add_index(Index(name, by))

    def by_index(self, name: str, value: Hashable) -> builtins.list[Object]:
        """The cached objects that have `value` in the index."""
        return self._readable().by_index(name, value)

    def index_values(self, name: str) -> builtins.list[Any]:
        """The values that at least one cached object has in the index."""
        return self._readable().index_values(name)

    def add_handler(
        self,
        handler: Handler,
        *,
        leader: Leadership | None = None,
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
        With `leader` it is called only while leading, and each term starts with a replay.
        """
        options = ListenerOptions(
            leader, where, predicate, resync, replay, catch_up, replay_deletes_within, max_backlog
        )
        callbacks = callbacks_of(handler)
        subscription: Subscription = (LoopSubscription if callbacks.is_async else ThreadSubscription)(
            self, options, callbacks
        )
        return self._open(subscription)

    def deltas(
        self,
        *,
        leader: Leadership | None = None,
        where: Callable[[Object], object] | None = None,
        predicate: Callable[[Delta], object] | None = None,
        resync: float | None = None,
        replay: bool = True,
        catch_up: bool = True,
        replay_deletes_within: float | None = 60,
        max_backlog: int | None = 10_000,
    ) -> DeltaStream:
        """What `add_handler` would deliver, as a stream to read. Close it when done."""
        options = ListenerOptions(
            leader, where, predicate, resync, replay, catch_up, replay_deletes_within, max_backlog
        )
        return self._open(DeltaStream(self, options))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._describe()}>"

    def _open(self, consumer: Consumer) -> Consumer:
        try:
            with self._lock:
                self._check_running()
                self._consumers[consumer._feed] = consumer
            consumer._feed.open()
        except BaseException:
            consumer._begin_stop()
            raise
        return consumer

    def _forget(self, feed: Listener) -> None:
        # A consumer whose callback is still running stays listed, so that a stop can wait for it.
        with self._lock:
            self._consumers = {
                each: consumer
                for each, consumer in self._consumers.items()
                if not each.closed or each.delivering or consumer._is_running()
            }

    def _all_consumers(self) -> builtins.list[Subscription | DeltaStream]:
        with self._lock:
            return builtins.list(self._consumers.values())

    def _catch_up_once(self, term: Term) -> Callable[[], bool]:
        with self._lock:
            if term not in self._catch_ups:
                self._catch_ups[term] = self._catch_up()
            return self._catch_ups[term]

    def _begin_stop(self) -> None:
        with self._lock:
            self._stopped = True
        for consumer in self._all_consumers():
            consumer._begin_stop()
        self._state_changes.notify()

    def _is_running(self) -> bool:
        return any(consumer._is_running() for consumer in self._all_consumers())

    def _check_running(self) -> None:
        if self._stopped:
            raise SyncError(
                f"the informer of {self._describe()} is stopped, and its cache is stale: get a new one"
            )

    def _readable(self) -> Indexer:
        if self._stopped or not self._indexer.synced:
            if on_event_loop() and not self._stopped:
                raise SyncError(
                    f"{self._describe()} has not synced, and waiting would block the event loop: "
                    "`await wait_for_sync_async()` first"
                )
            self.wait_for_sync()
        return self._indexer

    def _first_sync(self, timeout: Timeout) -> Demand:
        return self._demand(lambda: True, timeout, "sync", self._state_changes)

    def _demand(self, done: Callable[[], bool], timeout: Timeout, goal: str, notifier: Notifier) -> Demand:
        seconds = resolve_timeout(timeout, self._sync_timeout)

        def reached() -> bool:
            self._check_running()
            return self._indexer.synced and done()

        return Demand(
            Wait(notifier, reached, seconds),
            lambda: SyncError(
                f"{self._describe()} did not {goal} within {seconds:g} s: {self._why_behind()}"
            ),
        )

    def _block(self, demand: Demand) -> None:
        if not role.fills_cache:
            demand.block()
        elif not demand.wait.done():
            raise SyncError(
                f"a transform or index function cannot wait for {self._describe()}, as it holds up an "
                "informer's own thread: wait for the sync before you add it, or read in a handler"
            )
