"""Holdings: what stands behind an InformerFactory, the informers and sets that it has handed out.

_lock guards _sets, _own_holds and _inherited.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from informer._client.client import Client
from informer._delivery.cache import AnyCache, SharedCache
from informer._http.channel import AsyncChannel, BlockingChannel
from informer._informers.informer import Informer
from informer._informers.kind_choice import KindChoice, can_be_cached
from informer._informers.many_kinds import ManyKinds
from informer._informers.pool import InformerPool
from informer._model.errors import SyncError, UnknownResource
from informer._model.resource import Resource, ResourceName
from informer._runtime import fork
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.fronts import inner
from informer._runtime.stopping import Part, stop
from informer._runtime.threads import endings
from informer._runtime.waiting import Demand, Timeout, resolve_timeout
from informer._watch.options import CacheSpec, Settings

# Starting reflectors for more namespaces than these would hold up an event loop.
_QUICK_TO_START = 20


class Holdings:
    def __init__(self, client: Client, settings: Settings, *, owns_client: bool) -> None:
        self.client = client
        self._transports = [settings.client.transport, *[inner(client).transport] * owns_client]
        self.pool = InformerPool(settings)
        self._settings = settings
        self._cancel = Cancellation()
        self._lock = fork.lock()
        self._inherited: list[AnyCache] = []  # in a forked child, until it asks for caches of its own
        self._sets: list[AnyCache] = []
        self._own_holds: Counter[Informer] = Counter()  # those of callers, as against those of sets
        fork.tell(self)

    def after_fork(self) -> None:
        self._inherited += [*map(inner, self._own_holds), *self._sets]
        self._sets, self._own_holds = [], Counter()

    def __repr__(self) -> str:
        return f"<InformerFactory {self._settings.client.transport.host}>"

    async def resolve(
        self, channel: type[BlockingChannel | AsyncChannel], spelling: ResourceName, optional: bool
    ) -> Resource | None:
        self.pool.check_open()
        try:
            client = self._settings.client
            through = channel(client.transport, self._cancel)
            return await client.discovery.resolve_through(through, spelling, wait=not optional)
        except UnknownResource:
            if optional:
                return None
            raise
        except Cancelled:
            raise SyncError("the InformerFactory was stopped during discovery") from None

    def informer(self, spelling: ResourceName, found: Resource | None, spec: CacheSpec) -> Informer:
        if found is not None and not can_be_cached(found):
            raise ValueError(f"{found} cannot be listed and watched, so there can be no informer of them")
        if found is not None and not found.namespaced and spec.names_namespaces:
            option = "namespace" if spec.namespace_labels is None else "namespace_selector"
            raise ValueError(f"{found} are cluster-scoped: leave out `{option}`")
        informer = self.pool.acquire(spelling, found, spec)
        with self._lock:
            self._own_holds[informer] += 1
            self._inherited = []
        return informer

    async def informer_async(
        self, spelling: ResourceName, found: Resource | None, spec: CacheSpec
    ) -> Informer:
        if len(spec.selection.namespaces or ()) <= _QUICK_TO_START:
            return self.informer(spelling, found, spec)
        starting = asyncio.ensure_future(asyncio.to_thread(self.informer, spelling, found, spec))

        def give_back(_: object) -> None:
            if not starting.cancelled() and starting.exception() is None:
                self.remove(starting.result())

        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(give_back)
            raise

    def informer_set(self, choice: KindChoice, spec: CacheSpec) -> SharedCache[ManyKinds]:
        with self._lock:
            self.pool.check_open()
            cache = ManyKinds(self.pool, choice, spec).cache
            self._sets = [each for each in self._sets if each.error or each.is_running()] + [cache]
            self._inherited = []
        return cache

    def remove(self, informer: Informer) -> None:
        if not isinstance(informer, Informer) or inner(informer).scope.settings is not self._settings:
            raise ValueError("remove takes an informer that this factory handed out")
        with self._lock:
            if informer not in self._own_holds:
                return
            self._own_holds -= Counter([informer])
        if self.pool.release(informer):
            stop(inner(informer))

    def caches(self) -> list[AnyCache]:
        """What callers hold, and have not stopped. A set answers for its own members."""
        with self._lock:
            caches: list[AnyCache] = [*map(inner, self._own_holds), *self._sets, *self._inherited]
        return [cache for cache in caches if not cache.stopped or cache.error]

    def first_syncs(self, timeout: Timeout) -> list[tuple[AnyCache, Demand]]:
        self.pool.check_open()
        seconds = resolve_timeout(timeout, self._settings.sync_timeout)
        return [(cache, cache.first_sync(seconds)) for cache in self.caches()]

    @contextmanager
    def unless_removed(self, cache: AnyCache) -> Iterator[None]:
        try:
            yield
        except SyncError:
            if self.pool.closed or not cache.stopped or cache.error:
                raise

    def begin_stop(self) -> None:
        with self._lock:
            self.pool.closed = True
            sets = list(self._sets)
        self._cancel.cancel()
        for cache in (*sets, *map(inner, self.pool.informers())):
            cache.factory_is_stopped = True
        for cache in sets:
            cache.begin_stop()
        self.pool.close()
        for transport in self._transports:
            transport.begin_stop()
        endings.notify()

    def is_running(self) -> bool:
        with self._lock:
            parts: list[Part] = [*self._sets, *self._transports]
        return self.pool.is_running() or any(each.is_running() for each in parts)
