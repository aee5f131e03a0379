"""Fleet: one named InformerFactory for each of several clusters, and the InformerSets that span them all."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import Any, Self

from informer._cache.catch_up import DoneCheck, already_done
from informer._cache.shared_cache import AnyCache, SharedCache
from informer._client.client import ApiClient, Client, RestClient, client_over
from informer._client.decoder import Transform
from informer._client.rights import RightsRecord
from informer._config.login import context_logins
from informer._informers.clusters import ManyClusters
from informer._informers.factory import InformerFactory, cache_spec, check_options
from informer._informers.informer_set import InformerSet
from informer._informers.pool import InformerPool
from informer._model import validation
from informer._model.errors import SyncError
from informer._model.resource import ResourceLike, ResourceName
from informer._model.selectors import Selection, Selector
from informer._runtime import fork
from informer._runtime.log import about_cluster
from informer._runtime.runnable import STOP_TIMEOUT, Runnable, Stoppable, interrupts_deferred, stop
from informer._runtime.threads import endings


class Fleet(Runnable, Mapping[str, InformerFactory]):
    """Several clusters, as a read-only mapping from each cluster's name to its `InformerFactory`.

    Clusters can be added and removed at any time, from any thread. Leaving the fleet's `with` or `async with`
    block stops all its informers. The options are those of `InformerFactory`, and apply to every cluster.
    """

    def __init__(
        self, *, watch_timeout: float = 60, page_size: int = 500, sync_timeout: float | None = 60
    ) -> None:
        check_options(watch_timeout, page_size, sync_timeout)
        self._sync_timeout = sync_timeout
        self._new_factory = functools.partial(
            InformerFactory, watch_timeout=watch_timeout, page_size=page_size, sync_timeout=sync_timeout
        )
        self._pool = FleetPool()
        super().__init__(self._pool)

    @classmethod
    def from_kubeconfig(
        cls,
        path: str | os.PathLike[str] | None = None,
        contexts: Iterable[str] | None = None,
        **factory_options: Any,
    ) -> Self:
        """Create a fleet with one cluster for each of `contexts`, or for every context of the kubeconfig.

        Each cluster is named after its context. `path` is as for `Client.from_kubeconfig`. No request is
        sent.

        A kubeconfig that cannot be read raises `ConfigError`, and so does a name in `contexts` that the
        kubeconfig lacks. A context that is defined wrongly does not raise. Its cluster is skipped, and
        `InformerSet.skipped` gives the reason. After you have corrected such a context, `remove` the cluster
        and `add` it again.
        """
        if isinstance(contexts, str):
            raise TypeError(f"`contexts` is a list, such as [{contexts!r}]")
        names = None if contexts is None else list(contexts)
        if names == []:
            raise ValueError("`contexts` is empty: list at least one context, or pass None for all of them")
        for name in names or ():
            validation.cluster_name(name)
        fleet = cls(**factory_options)
        for name, login in context_logins(path, names).items():
            fleet.add(name, client_over(RestClient.of(login)))
        return fleet

    def add(self, name: str, client: Client | ApiClient) -> InformerFactory:
        """Add a cluster, and return its factory. This does not wait for the cluster.

        Each cache from `Fleet.informer` delivers the cluster's objects as adds. A name that is in use raises
        ValueError.
        """
        validation.cluster_name(name)
        if client is None:
            raise TypeError("add takes the cluster's client, such as Client.from_kubeconfig(path, context)")
        factory = self._new_factory(client, name=name)
        self._pool.add(name, factory)
        return factory

    def remove(self, name: str) -> None:
        """Remove a cluster, and stop its factory. An unknown name raises KeyError.

        Each cache from `Fleet.informer` delivers the cluster's objects as deletes, with the cause `filter`.
        Whatever `InformerSet.for_each` has started for the cluster is stopped. `remove` waits until the
        deletes are queued and that work has stopped, unless you call it from a handler, a reconcile or an
        event loop.

        A handler can still get queued deltas of the cluster afterwards. `fleet[obj.cluster]` then raises
        KeyError, so use `fleet.get(obj.cluster)` in a handler.
        """
        stop(self._pool.remove(name))
        self._pool.forget_departed()

    def informer(
        self,
        resource: ResourceLike,
        *,
        namespace: str | Iterable[str] | None = None,
        label_selector: Selector | None = None,
        field_selector: Selector | None = None,
        metadata_only: bool = False,
        transform: Transform | None = None,
        keep_managed_fields: bool = False,
        optional: bool = False,
        namespace_selector: Selector | None = None,
    ) -> InformerSet:
        """Return one cache of `resource` over all the clusters, including those that are added later.

        This never blocks, and never raises because of a cluster. The options are those of
        `InformerFactory.informer`. A cluster that lacks the kind is skipped. With `optional=True`, such a
        cluster counts as empty instead.

        The cache has synced once each cluster has been listed or skipped, and at least one has been listed.
        If the fleet has no clusters, the cache syncs at once, so add the first clusters before this call.

        Each call returns a new InformerSet, but calls with equal arguments share their watches.
        """
        selection = Selection.of(namespace, label_selector, field_selector)
        spec = cache_spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
        spelling = ResourceName.of(resource)

        def start() -> SharedCache[ManyClusters]:
            return ManyClusters(
                self._pool.pools,
                spelling,
                spec,
                self._pool.rights.child(),
                optional=optional,
                sync_timeout=self._sync_timeout,
            ).cache

        with interrupts_deferred(), about_cluster(None):
            return InformerSet(self._pool.add_set(start))

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Stop the fleet's caches and factories, and wait up to `timeout` for callbacks that are running."""
        stop(self._pool, timeout)

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def __getitem__(self, name: str) -> InformerFactory:
        return self._pool.factories[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pool.factories)

    def __len__(self) -> int:
        return len(self._pool.factories)

    # Mapping's own versions look each name up again, and would raise if a cluster was removed meanwhile.

    def items(self) -> ItemsView[str, InformerFactory]:
        """The names and factories of the present clusters. Later changes do not show in the result."""
        return self._pool.factories.items()

    def values(self) -> ValuesView[InformerFactory]:
        """The factories of the present clusters. Later changes do not show in the result."""
        return self._pool.factories.values()

    # Like every other part that can be stopped, a Fleet is equal only to itself.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return repr(self._pool)


class FleetPool:
    """Everything that one Fleet runs. Stopping the Fleet stops its pool.

    _lock guards `closed`, and changes to `factories`, _sets, _inherited and _leaving. Each of those is
    replaced whole, so readers need no lock.
    """

    def __init__(self) -> None:
        self.factories: Mapping[str, InformerFactory] = {}
        self.closed = False
        self.rights = RightsRecord()  # what the Fleet's sets and their handlers need, for `rbac_rules`
        self._lock = fork.lock()
        self._sets: list[SharedCache[ManyClusters]] = []
        # In a forked child, the parent's sets. They are reported as stopped until the child makes its own.
        self._inherited: list[AnyCache] = []
        self._leaving: list[_LeavingCluster] = []
        fork.register(self)

    def after_fork(self) -> None:
        self._inherited, self._sets, self._leaving = [*self._inherited, *self._sets], [], []

    def __repr__(self) -> str:
        return f"<Fleet of {len(self.factories)} cluster{'s' * (len(self.factories) != 1)}>"

    def pools(self) -> dict[str, InformerPool]:
        """Return the pool of each present cluster's factory, by the cluster's name."""
        return {name: factory._pool for name, factory in self.factories.items()}

    def caches(self) -> list[AnyCache]:
        """Return the caches of the Fleet's InformerSets, except those that were stopped on purpose."""
        return [each for each in (*self._sets, *self._inherited) if not each.stopped or each.error]

    def add(self, name: str, factory: InformerFactory) -> None:
        with self._lock:
            self._check_open()
            if name in self.factories:
                raise ValueError(f"the fleet has a cluster {name!r}: remove it first, or choose another name")
            self.factories = {**self.factories, name: factory}
        self._wake_sets()

    def _wake_sets(self) -> None:
        for cache in self._sets:
            cache.scope.loop.wake()

    def remove(self, name: str) -> _LeavingCluster:
        """Take a cluster out of `factories`. The caller must stop the result."""
        with self._lock:
            if name not in self.factories:
                raise KeyError(f"the fleet has no cluster {name!r}, only {sorted(self.factories)}")
            leaving = _LeavingCluster(self.factories[name]._pool, [each.scope for each in self._sets])
            self._leaving = [*self._leaving, leaving]
            self.factories = {other: each for other, each in self.factories.items() if other != name}
        return leaving

    def forget_departed(self) -> None:
        """Drop the references to the removed clusters that have stopped, so that their caches are freed."""
        with self._lock:
            self._leaving = [each for each in self._leaving if not each.has_left()]
        self._wake_sets()  # Each set drops the `for_each` contexts that have exited.

    def add_set(self, start: Callable[[], SharedCache[ManyClusters]]) -> SharedCache[ManyClusters]:
        """Call `start` to make the cache of an InformerSet, and record it so that a stop cannot miss it."""
        with self._lock:
            self._check_open()
            cache = start()
            self._sets = [*(each for each in self._sets if each.error or each.is_running()), cache]
            self._inherited = []
        return cache

    def _check_open(self) -> None:
        if self.closed:
            raise SyncError("this Fleet is stopped: make a new one")

    def begin_stop(self) -> None:
        with self._lock:
            self.closed = True
        pools = self.pools().values()
        # Mark every cache before stopping any, so that the controllers on these caches end quietly.
        caches: list[AnyCache] = [*self._sets, *(each._cache for pool in pools for each in pool.informers())]
        for cache in caches:
            cache.factory_is_stopped = True
        # The sets stop before the factories, so that their handlers do not see the clusters leave.
        parts: list[Stoppable] = [*self._sets, *pools]
        for part in parts:
            part.begin_stop()
        endings.notify()

    def is_running(self) -> bool:
        parts: list[Stoppable] = [*self._sets, *self.pools().values(), *self._leaving]
        return any(each.is_running() for each in parts)


class _LeavingCluster:
    """A removed cluster, which runs until its factory has stopped and the Fleet's sets have let go of it."""

    def __init__(self, pool: InformerPool, sets: list[ManyClusters]) -> None:
        self._pool = pool
        self._sets = sets
        # For each set, a check that its loop has made a pass without the cluster.
        self._passes: dict[ManyClusters, DoneCheck] = {}

    def __repr__(self) -> str:
        return repr(self._pool)

    def begin_stop(self) -> None:
        self._pool.begin_stop()
        self._passes = {each: each.loop.after_next_pass(already_done) for each in self._sets}

    def is_running(self) -> bool:
        return (
            any(not (done() or each.cache.stopped) for each, done in self._passes.items())
            or any(each.uses(self._pool) for each in self._sets)
            or self._pool.is_running()
        )

    def has_left(self) -> bool:
        return self._pool.closed and not self.is_running()
