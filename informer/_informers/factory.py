"""InformerFactory: hands out Informers and InformerSets. Callers with equal arguments share an Informer.

The factory checks the arguments and looks the kind up in discovery. Its InformerPool holds all the state.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from informer._cache.reflector_context import CacheSpec, Settings
from informer._cache.shared_cache import AnyCache
from informer._client import rights
from informer._client.client import ApiClient, Client, as_client
from informer._client.decoder import Transform
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet, ManyKinds
from informer._informers.kinds import Everything, KindChoice, can_be_cached
from informer._informers.pool import InformerPool
from informer._model import selectors, validation
from informer._model.errors import SyncError, UnknownResource
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.selectors import Selection, Selector
from informer._runtime.cancelling import Cancelled
from informer._runtime.runnable import STOP_TIMEOUT, Runnable, interrupts_deferred, stop
from informer._runtime.waiting import Default, Timeout, Wait, resolve_timeout
from informer._transport.channel import AsyncChannel, BlockingChannel, run_inline

# An informer on more namespaces than this is started on a thread, so that it does not block an event loop.
_MOST_NAMESPACES_ON_A_LOOP = 20


class InformerFactory(Runnable):
    """Makes informers and owns them. Leaving its `with` or `async with` stops them all.

    A connection that goes silent is replaced within `watch_timeout` and a few seconds. Lists are read
    `page_size` objects at a time. `sync_timeout` is the timeout of every wait that is given none.
    """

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
        self._pool = InformerPool(client, settings, owns_client=client is not given)
        super().__init__(self._pool)

    @property
    def client(self) -> Client:
        return self._pool.client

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
        """Return the running informer for these arguments. Callers with equal arguments share it.

        `namespace` is a name, a list of names, or None for all namespaces. Instead, `namespace_selector` can
        pick namespaces by their labels, now and later. `transform` maps each received object's dict to what
        is cached; of the metadata it can change only labels and annotations. With `optional`, the informer of
        a kind that is not installed is synced and empty until the kind is installed. This call blocks only
        for discovery.
        """
        selection = Selection.of(namespace, label_selector, field_selector)
        spec = _spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
        spelling = ResourceName.of(resource)
        found = run_inline(self._resolve(BlockingChannel, spelling, optional))
        return self._acquire(spelling, found, spec, optional)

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
        spelling = ResourceName.of(resource)
        found = await self._resolve(AsyncChannel, spelling, optional)
        if len(selection.namespaces or ()) <= _MOST_NAMESPACES_ON_A_LOOP:
            return self._acquire(spelling, found, spec, optional)
        starting = asyncio.ensure_future(asyncio.to_thread(self._acquire, spelling, found, spec, optional))

        def release(_: object) -> None:
            if not starting.cancelled() and starting.exception() is None:
                self.remove(starting.result())

        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:  # The thread goes on, so release the informer when it has started.
            starting.add_done_callback(release)
            raise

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
        """Return an InformerSet, which has one informer for each kind that matches, now or later.

        Give either `resources` (a list, or `EVERYTHING`) or `crd_selector` (CRDs by label). A listed kind
        that is not installed joins when it is installed; with `optional=False` this call raises
        `UnknownResource` instead. The other options are those of `informer`. With `namespace` or
        `namespace_selector`, a cluster-scoped kind joins only if it is listed in `resources`.
        """
        choice = KindChoice(resources, crd_selector, exclude)
        selection = Selection.of(namespace, label_selector, field_selector)
        spec = _spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
        for spelling in () if optional else choice.listed:
            run_inline(self._resolve(BlockingChannel, spelling, optional))
        return self._start_set(choice, spec)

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
            await self._resolve(AsyncChannel, spelling, optional)
        return self._start_set(choice, spec)

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until every Informer and InformerSet has synced. `timeout` is for all of them together."""
        for cache, wait in self._first_syncs(timeout):
            with self._unless_removed(cache):
                cache.block(wait)

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        for cache, wait in self._first_syncs(timeout):
            with self._unless_removed(cache):
                await wait.suspend()

    def remove(self, informer: Informer) -> None:
        """Undo one call of `informer()`. When its last user is gone, the informer and its handlers stop."""
        if not isinstance(informer, Informer) or informer._cache.scope.settings is not self._pool.settings:
            raise ValueError("remove takes an informer that this factory handed out")
        if self._pool.release(informer, for_caller=True):
            stop(informer._cache)

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Stop every informer and handler, and wait up to `timeout` for callbacks that are running."""
        stop(self._pool, timeout)

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return repr(self._pool)

    async def _resolve(
        self, channel: type[BlockingChannel | AsyncChannel], spelling: ResourceName, optional: bool
    ) -> Resource | None:
        """Look a kind up in discovery. If it is not installed, raise, or with `optional` return None."""
        self._pool.check_open()
        client = self._pool.settings.client
        try:
            through = channel(client.transport, self._pool.stopping)
            return await client.discovery.resolve_through(through, spelling, wait=not optional)
        except UnknownResource:
            if optional:
                return None
            raise
        except Cancelled:
            raise SyncError("the InformerFactory was stopped during discovery") from None

    def _acquire(
        self, spelling: ResourceName, found: Resource | None, spec: CacheSpec, optional: bool
    ) -> Informer:
        """Check that the kind can be cached as `spec` asks, and count one more caller of its informer."""
        if found is not None and not can_be_cached(found):
            raise ValueError(f"{found} cannot be listed and watched, so there can be no informer of them")
        if found is not None and not found.namespaced and spec.names_namespaces:
            option = "namespace" if spec.namespace_labels is None else "namespace_selector"
            raise ValueError(f"{found} are cluster-scoped: leave out `{option}`")
        with interrupts_deferred():
            informer = self._pool.acquire(spelling, found, spec, for_caller=True)
            if optional and (found is None or "." in found.group):  # The group of a custom kind has a dot.
                informer._cache.rights.note(rights.FOLLOWING_KINDS)
            return informer

    def _start_set(self, choice: KindChoice, spec: CacheSpec) -> InformerSet:
        with interrupts_deferred():
            return InformerSet(self._pool.add_set(lambda: ManyKinds(self._pool, choice, spec).cache))

    def _first_syncs(self, timeout: Timeout) -> list[tuple[AnyCache, Wait]]:
        """Return each cache with a Wait for its sync. All the Waits count `timeout` from now."""
        self._pool.check_open()
        seconds = resolve_timeout(timeout, self._pool.settings.sync_timeout)
        return [(cache, cache.first_sync(seconds)) for cache in self._pool.caches()]

    @contextmanager
    def _unless_removed(self, cache: AnyCache) -> Iterator[None]:
        """Suppress the SyncError of a wait on `cache` if the program has meanwhile stopped that one cache."""
        try:
            yield
        except SyncError:
            if self._pool.closed or not cache.stopped or cache.error:
                raise


def _spec(
    selection: Selection,
    metadata_only: bool,
    transform: Transform | None,
    keep_managed_fields: bool,
    namespace_selector: Selector | None,
) -> CacheSpec:
    """Check the options that Informers and InformerSets have in common, and return them as a CacheSpec."""
    validation.plain_function("transform", transform)
    if namespace_selector is not None and selection.namespaces is not None:
        raise ValueError("give either `namespace` or `namespace_selector`, not both")
    labels = None if namespace_selector is None else selectors.label_selector(namespace_selector)
    return CacheSpec(selection, bool(metadata_only), transform, bool(keep_managed_fields), labels)
