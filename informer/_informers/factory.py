"""InformerFactory: hands out informers, and shares each between the callers who ask for the same.

Holdings: what stands behind an InformerFactory, the informers and sets that it has handed out.

_lock guards _sets, _own_holds and _inherited.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from informer._cache.reflector_context import CacheSpec, Settings
from informer._cache.shared_cache import AnyCache, SharedCache
from informer._client.client import ApiClient, Client, as_client
from informer._client.decoder import Transform
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet
from informer._informers.kinds import Everything, KindChoice, can_be_cached
from informer._informers.many_kinds import ManyKinds
from informer._informers.pool import InformerPool
from informer._model import selectors, validation
from informer._model.errors import SyncError, UnknownResource
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.selectors import Selection, Selector
from informer._runtime import fork
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.runnable import STOP_TIMEOUT, Runnable, Stoppable, interrupts_deferred, stop
from informer._runtime.threads import endings
from informer._runtime.waiting import Default, Timeout, Wait, resolve_timeout
from informer._transport.channel import AsyncChannel, BlockingChannel, run_inline

# Starting reflectors for more namespaces than these would hold up an event loop.
_QUICK_TO_START = 20


class Holdings:
    def __init__(self, client: Client, settings: Settings, *, owns_client: bool) -> None:
        self.client = client
        self._transports = [settings.client.transport, *[client._rest.transport] * owns_client]
        self.pool = InformerPool(settings)
        self._settings = settings
        self._cancel = CancelScope()
        self._lock = fork.lock()
        self._inherited: list[AnyCache] = []  # in a forked child, until it asks for caches of its own
        self._sets: list[AnyCache] = []
        self._own_holds: Counter[Informer] = Counter()  # those of callers, as against those of sets
        fork.register(self)

    def after_fork(self) -> None:
        self._inherited += [*(each._cache for each in self._own_holds), *self._sets]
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
        with interrupts_deferred():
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
        with interrupts_deferred(), self._lock:
            self.pool.check_open()
            cache = ManyKinds(self.pool, choice, spec).cache
            self._sets = [each for each in self._sets if each.error or each.is_running()] + [cache]
            self._inherited = []
        return cache

    def remove(self, informer: Informer) -> None:
        if not isinstance(informer, Informer) or informer._cache.scope.settings is not self._settings:
            raise ValueError("remove takes an informer that this factory handed out")
        with self._lock:
            if informer not in self._own_holds:
                return
            self._own_holds -= Counter([informer])
        if self.pool.release(informer):
            stop(informer._cache)

    def caches(self) -> list[AnyCache]:
        """What callers hold, and have not stopped. A set answers for its own members."""
        with self._lock:
            caches: list[AnyCache] = [
                *(each._cache for each in self._own_holds),
                *self._sets,
                *self._inherited,
            ]
        return [cache for cache in caches if not cache.stopped or cache.error]

    def first_syncs(self, timeout: Timeout) -> list[tuple[AnyCache, Wait]]:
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
        for cache in (*sets, *(each._cache for each in self.pool.informers())):
            cache.factory_is_stopped = True
        for cache in sets:
            cache.begin_stop()
        self.pool.close()
        for transport in self._transports:
            transport.begin_stop()
        endings.notify()

    def is_running(self) -> bool:
        with self._lock:
            parts: list[Stoppable] = [*self._sets, *self._transports]
        return self.pool.is_running() or any(each.is_running() for each in parts)


class InformerFactory(Runnable):
    """Makes informers and owns them. Leaving its `with` or `async with` stops them all.

    A connection that goes silent is replaced within `watch_timeout` and a few seconds. Lists are read
    `page_size` objects at a time. `sync_timeout` is the timeout of every wait that is given none.
    """

    _holdings: Holdings

    def __init__(
        self,
        client: Client | ApiClient | None = None,
        *,
        watch_timeout: float = 60,
        page_size: int = 500,
        sync_timeout: float | None = 60,
    ) -> None:
        validation.seconds("watch_timeout", watch_timeout)
        validation.count("page_size", page_size)
        validation.optional_seconds("sync_timeout", sync_timeout, zero=True)
        given, client = client, as_client(client)
        settings = Settings(client._rest.sibling(), watch_timeout, page_size, sync_timeout)
        self._holdings = Holdings(client, settings, owns_client=client is not given)
        super().__init__(self._holdings)

    @property
    def client(self) -> Client:
        return self._holdings.client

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
    ) -> Informer:
        """The running informer for these arguments, shared with every caller who gives equal ones.

        `namespace` is None for all, a name, or a list of names; or `namespace_selector` picks namespaces by
        their labels, now and later. `transform` maps each received object's dict to what is cached; of the
        metadata it can change only labels and annotations. With `optional`, a kind that is not installed is
        synced and empty until it comes. This blocks only for discovery.
        """
        selection = Selection.of(namespace, label_selector, field_selector)
        spec = _spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
        found = run_inline(
            self._holdings.resolve(BlockingChannel, spelling := ResourceName.of(resource), optional)
        )
        return self._holdings.informer(spelling, found, spec)

    async def informer_async(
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
    ) -> Informer:
        selection = Selection.of(namespace, label_selector, field_selector)
        spec = _spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
        found = await self._holdings.resolve(AsyncChannel, spelling := ResourceName.of(resource), optional)
        return await self._holdings.informer_async(spelling, found, spec)

    def informer_set(
        self,
        resources: Iterable[ResourceLike] | Everything | None = None,
        *,
        crd_selector: Selector | None = None,
        exclude: Iterable[ResourceLike] = (),
        namespace: str | Iterable[str] | None = None,
        label_selector: Selector | None = None,
        field_selector: Selector | None = None,
        metadata_only: bool = False,
        transform: Transform | None = None,
        keep_managed_fields: bool = False,
        optional: bool = True,
        namespace_selector: Selector | None = None,
    ) -> InformerSet:
        """One informer for each kind that matches, now or later.

        Give either `resources` (a list, or `EVERYTHING`) or `crd_selector` (CRDs by label). A listed kind
        that is not installed is waited for; with `optional=False` it raises `UnknownResource`. The other
        options are those of `informer`. If they name or select namespaces, cluster-scoped kinds join only
        if listed by name.
        """
        choice = KindChoice(resources, crd_selector, exclude)
        selection = Selection.of(namespace, label_selector, field_selector)
        spec = _spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
        for spelling in () if optional else choice.listed:
            run_inline(self._holdings.resolve(BlockingChannel, spelling, optional))
        return InformerSet(self._holdings.informer_set(choice, spec))

    async def informer_set_async(
        self,
        resources: Iterable[ResourceLike] | Everything | None = None,
        *,
        crd_selector: Selector | None = None,
        exclude: Iterable[ResourceLike] = (),
        namespace: str | Iterable[str] | None = None,
        label_selector: Selector | None = None,
        field_selector: Selector | None = None,
        metadata_only: bool = False,
        transform: Transform | None = None,
        keep_managed_fields: bool = False,
        optional: bool = True,
        namespace_selector: Selector | None = None,
    ) -> InformerSet:
        choice = KindChoice(resources, crd_selector, exclude)
        selection = Selection.of(namespace, label_selector, field_selector)
        spec = _spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
        for spelling in () if optional else choice.listed:
            await self._holdings.resolve(AsyncChannel, spelling, optional)
        return InformerSet(self._holdings.informer_set(choice, spec))

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until every informer and set has synced, in `timeout` altogether."""
        for cache, wait in self._holdings.first_syncs(timeout):
            with self._holdings.unless_removed(cache):
                cache.block(wait)

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        for cache, wait in self._holdings.first_syncs(timeout):
            with self._holdings.unless_removed(cache):
                await wait.suspend()

    def remove(self, informer: Informer) -> None:
        """Give up one caller's hold. The informer, and all handlers on it, stop with the last."""
        self._holdings.remove(informer)

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Stop every informer and handler, and wait up to `timeout` for callbacks that are running."""
        stop(self._holdings, timeout)

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return repr(self._holdings)


def _spec(
    selection: Selection,
    metadata_only: bool,
    transform: Transform | None,
    keep_managed_fields: bool,
    namespace_selector: Selector | None,
) -> CacheSpec:
    validation.plain_function("transform", transform)
    if namespace_selector is not None and selection.namespaces is not None:
        raise ValueError("give either `namespace` or `namespace_selector`, not both")
    labels = None if namespace_selector is None else selectors.label_selector(namespace_selector)
    return CacheSpec(selection, bool(metadata_only), transform, bool(keep_managed_fields), labels)
