"""InformerFactory: hands out Informers and InformerSets. Callers with equal arguments share an Informer.

The factory checks the arguments and looks the kind up in discovery. Its InformerPool holds all the state.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from informer._cache.reflector_context import CacheSpec, Settings
from informer._cache.shared_cache import AnyCache
from informer._client import rights
from informer._client.client import ApiClient, Client, as_client, client_over
from informer._client.decoder import Transform
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet, ManyKinds
from informer._informers.kinds import Everything, KindChoice, can_be_cached
from informer._informers.pool import InformerPool
from informer._model import selectors, validation
from informer._model.errors import ApiError, SyncError, UnknownResource, Unreachable
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.selectors import Selection, Selector
from informer._runtime.cancelling import Cancelled
from informer._runtime.retry import is_transient
from informer._runtime.runnable import STOP_TIMEOUT, Runnable, interrupts_deferred, stop
from informer._runtime.waiting import Default, Timeout, Wait, resolve_timeout
from informer._transport.channel import AsyncChannel, BlockingChannel, run_inline
from informer._transport.observing import RequestCounter

# An informer on more namespaces than this is started on a thread, so that it does not block an event loop.
_MOST_NAMESPACES_ON_A_LOOP = 20


class _Lookup(NamedTuple):
    resource: Resource | None  # None if the kind is not installed, or if the server has not answered
    is_answered: bool = True


class InformerFactory(Runnable):
    """Creates informers and owns them. Leaving its `with` or `async with` block stops them all.

    - `client` chooses the cluster. The default is `Client()`.
    - `name` names the cluster. The name becomes `Object.cluster`, and the `cluster` field of the library's
      log lines. A named factory's client refuses to write an Object that came from another cluster.
    - `watch_timeout` is the longest that a watch request lasts. A connection that has gone silent is replaced
      after this time, plus a few seconds. A value below 4 counts as 4, because on a shorter watch the server
      would send no bookmarks to keep the resourceVersion current.
    - `page_size` is the number of objects in each page of a list. If the server's history expires before the
      last page is read, the list is read again without pages.
    - `sync_timeout` is the default timeout of every wait for a cache, including a read's wait for the first
      sync. None means no limit.

    **Forks.** In a forked child, the inherited informers are stopped, and `informer()` starts new ones. If a
    `Client` call is in flight at the fork, only the parent gets the reply. In the child, a write then raises
    `Unreachable`, and a read may be sent again. An inherited elector gets a new identity, unless you chose
    its identity. Do not pass an informer to a `multiprocessing` pool. Pass the objects that `Informer.list`
    returns.

    **gevent.** You can use gunicorn's `--preload` with its `sync` and `gevent` worker classes. gevent may
    patch the process before or after this library is imported. If gevent patches while an informer is
    running, creating the next informer raises `ConfigError`.
    """

    def __init__(
        self,
        client: Client | ApiClient | None = None,
        *,
        name: str | None = None,
        watch_timeout: float = 60,
        page_size: int = 500,
        sync_timeout: float | None = 60,
    ) -> None:
        check_options(watch_timeout, page_size, sync_timeout)
        if name is not None:
            validation.cluster_name(name)
        given, client = client, as_client(client)
        if name is not None:  # The caller's own client stays as it is, and keeps its connections.
            client = client_over(replace(client._rest.sibling(), cluster=name))
            client._rest.transport.requests = RequestCounter(name)
        settings = Settings(client._rest.sibling(), watch_timeout, page_size, sync_timeout)
        self._pool = InformerPool(client, settings, owns_client=client is not given)
        super().__init__(self._pool)

    @property
    def client(self) -> Client:
        """The `Client` for this factory's cluster."""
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
        """Return a running informer. This call blocks only while it looks the kind up on the server.

        Callers with equivalent arguments share one informer, even if they spell the kind or a selector
        differently. Two transforms are equivalent only if they are the same function.

        - `resource` is a name such as `pods`, `po`, `Pod`, `deployments.apps` or `widgets.v1.example.com`. It
          can also be a model class such as `V1Pod`, or a `Resource`.
        - `namespace` is a name, a list of names, or None for all namespaces. A list uses one watch for each
          namespace, and needs no cluster-wide rights.
        - `namespace_selector` selects the namespaces by their labels, now and later. It cannot be combined
          with `namespace`.
        - `label_selector` is a string such as `"app=web,tier!=cache"`, a dict of labels, or a dict with
          `matchLabels` and `matchExpressions`.
        - `field_selector` is a string such as `"spec.nodeName=a"`, or a dict.
        - `metadata_only` makes the server send only metadata. `Informer.fetch` reads a whole object on
          demand.
        - `transform` gets each received object as a dict, and returns the dict to cache. Within the metadata,
          it can change only labels and annotations. It cannot change `kube-informer/owner-uid` or
          `kube-informer/owner`, which name a child's owner.
        - `keep_managed_fields` keeps `metadata.managedFields`, which is otherwise dropped.
        - `optional` accepts a kind that is not installed. While the kind is not installed, the informer
          counts as synced, and its cache is empty. With this option, the call also succeeds if the server is
          unreachable. The informer then retries, and does not sync until the server has answered.

        An empty dict as a selector raises ValueError, and so does an empty list of namespaces. Such a value
        could mean either everything or nothing.

        An ambiguous name is resolved as kubectl resolves it. A match on a plural or singular name wins over a
        match on a short name. A built-in kind wins over a custom kind. You can shorten the API group to a
        prefix, as in `roles.rbac`. There is one difference from kubectl. A short name can be combined with a
        version, so `hpa.v1.autoscaling` selects `v1`.
        """
        selection = Selection.of(namespace, label_selector, field_selector)
        spec = cache_spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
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
        spec = cache_spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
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

        Give either `resources` (a list, or `EVERYTHING`) or `crd_selector` (CRDs by label). `exclude` names
        kinds to leave out. If a kind in `resources` is not installed yet, it joins the set once it is
        installed. Here, `optional` defaults to True. With `optional=False`, this call raises
        `UnknownResource` for such a kind.

        The other options are those of `informer`. With `namespace` or `namespace_selector`, a cluster-scoped
        kind joins only if you name it in `resources`.
        """
        choice = KindChoice(resources, crd_selector, exclude)
        selection = Selection.of(namespace, label_selector, field_selector)
        spec = cache_spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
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
        spec = cache_spec(selection, metadata_only, transform, keep_managed_fields, namespace_selector)
        for spelling in () if optional else choice.listed:
            await self._resolve(AsyncChannel, spelling, optional)
        return self._start_set(choice, spec)

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until every Informer and InformerSet has synced. `timeout` is for all of them together.

        The `SyncError` names each one that has not synced, and every right that is missing.
        """
        for cache, wait in self._first_syncs(timeout):
            with self._unless_removed(cache):
                cache.block(wait)

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        for cache, wait in self._first_syncs(timeout):
            with self._unless_removed(cache):
                await wait.suspend()

    def remove(self, informer: Informer) -> None:
        """Undo one call of `informer()`.

        The informer and its handlers stop once every caller that shares the informer has removed it.
        """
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
    ) -> _Lookup:
        """Look a kind up in discovery. Without `optional`, a missing kind or a server outage raises."""
        self._pool.check_open()
        client = self._pool.settings.client
        try:
            through = channel(client.transport, self._pool.stopping)
            return _Lookup(await client.discovery.resolve_through(through, spelling, wait=not optional))
        except UnknownResource:
            if optional:
                return _Lookup(None)
            raise
        except (ApiError, Unreachable) as error:
            if optional and is_transient(error):
                return _Lookup(None, is_answered=False)
            raise
        except Cancelled:
            raise SyncError("the InformerFactory was stopped during discovery") from None

    def _acquire(self, spelling: ResourceName, lookup: _Lookup, spec: CacheSpec, optional: bool) -> Informer:
        """Check that the kind can be cached as `spec` asks, and count one more caller of its informer."""
        found = lookup.resource
        if found is not None and not can_be_cached(found):
            raise ValueError(f"{found} cannot be listed and watched, so there can be no informer of them")
        if found is not None and not found.namespaced and spec.names_namespaces:
            option = "namespace" if spec.namespace_labels is None else "namespace_selector"
            raise ValueError(f"{found} are cluster-scoped: leave out `{option}`")
        with interrupts_deferred():
            informer = self._pool.acquire(
                spelling, found, spec, for_caller=True, is_looked_up=lookup.is_answered
            )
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
        caches = self._pool.caches()
        return [(cache, cache.first_sync(seconds, caches)) for cache in caches]

    @contextmanager
    def _unless_removed(self, cache: AnyCache) -> Iterator[None]:
        """Suppress the SyncError of a wait on `cache` if the program has meanwhile stopped that one cache."""
        try:
            yield
        except SyncError:
            if self._pool.closed or not cache.stopped or cache.error:
                raise


def check_options(watch_timeout: float, page_size: int, sync_timeout: float | None) -> None:
    validation.seconds("watch_timeout", watch_timeout)
    validation.count("page_size", page_size)
    validation.optional_seconds("sync_timeout", sync_timeout, zero=True)


def cache_spec(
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
