"""InformerFactory: hands out informers, and shares each between the callers who ask for the same."""

from __future__ import annotations

from collections.abc import Iterable

from informer._client.client import ApiClient, Client, as_client
from informer._client.reader import Transform
from informer._http.channel import AsyncChannel, BlockingChannel
from informer._http.inline import run_inline
from informer._informers.holdings import Holdings
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet
from informer._informers.kind_choice import Everything, KindChoice
from informer._model import checks, selectors
from informer._model.resource import ResourceLike, ResourceName
from informer._model.selection import Selection
from informer._model.selectors import Selector
from informer._runtime.fronts import inner
from informer._runtime.stopping import STOP_TIMEOUT, Stoppable, stop
from informer._runtime.waiting import Default, Timeout
from informer._watch.options import CacheSpec, Settings


class InformerFactory(Stoppable):
    """Makes informers and owns them. Leaving its `with` or `async with` stops them all.

    A connection that goes silent is replaced within `watch_timeout` and a few seconds. Lists are read
    `page_size` objects at a time. `sync_timeout` is the timeout of every wait that is given none.
    """

    _inner_: Holdings

    def __init__(
        self,
        client: Client | ApiClient | None = None,
        *,
        watch_timeout: float = 60,
        page_size: int = 500,
        sync_timeout: float | None = 60,
    ) -> None:
        checks.seconds("watch_timeout", watch_timeout)
        checks.count("page_size", page_size)
        checks.optional_seconds("sync_timeout", sync_timeout, zero=True)
        given, client = client, as_client(client)
        settings = Settings(inner(client).sibling(), watch_timeout, page_size, sync_timeout)
        self._inner_ = Holdings(client, settings, owns_client=client is not given)

    @property
    def client(self) -> Client:
        return self._inner_.client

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
            self._inner_.resolve(BlockingChannel, spelling := ResourceName.of(resource), optional)
        )
        return self._inner_.informer(spelling, found, spec)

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
        found = await self._inner_.resolve(AsyncChannel, spelling := ResourceName.of(resource), optional)
        return await self._inner_.informer_async(spelling, found, spec)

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
            run_inline(self._inner_.resolve(BlockingChannel, spelling, optional))
        return InformerSet(self._inner_.informer_set(choice, spec))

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
            await self._inner_.resolve(AsyncChannel, spelling, optional)
        return InformerSet(self._inner_.informer_set(choice, spec))

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until every informer and set has synced, in `timeout` altogether."""
        for cache, demand in self._inner_.first_syncs(timeout):
            with self._inner_.unless_removed(cache):
                cache.block(demand)

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        for cache, demand in self._inner_.first_syncs(timeout):
            with self._inner_.unless_removed(cache):
                await demand.suspend()

    def remove(self, informer: Informer) -> None:
        """Give up one caller's hold. The informer, and all handlers on it, stop with the last."""
        self._inner_.remove(informer)

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Stop every informer and handler, and wait up to `timeout` for callbacks that are running."""
        stop(self._inner_, timeout)

    def __repr__(self) -> str:
        return repr(self._inner_)


def _spec(
    selection: Selection,
    metadata_only: bool,
    transform: Transform | None,
    keep_managed_fields: bool,
    namespace_selector: Selector | None,
) -> CacheSpec:
    checks.plain_function("transform", transform)
    if namespace_selector is not None and selection.namespaces is not None:
        raise ValueError("give either `namespace` or `namespace_selector`, not both")
    labels = None if namespace_selector is None else selectors.label_selector(namespace_selector)
    return CacheSpec(selection, bool(metadata_only), transform, bool(keep_managed_fields), labels)
