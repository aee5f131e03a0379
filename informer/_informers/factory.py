"""InformerFactory: hands out informers, and shares each between the callers who ask for the same.

_lock guards _sets and _own_holds.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from informer._client.client import ApiClient, Client, as_client
from informer._client.reader import Transform
from informer._delivery.view import CacheView
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet
from informer._informers.kind_choice import Everything, KindChoice, can_be_cached
from informer._informers.pool import InformerPool
from informer._model import checks
from informer._model.errors import SyncError, UnknownResource
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.selection import Selection
from informer._model.selectors import Selector
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.fronts import inner
from informer._runtime.lifetime import STOP_TIMEOUT, Stoppable, Stopping
from informer._runtime.waiting import Default, Demand, Timeout, one_after_another, resolve_timeout
from informer._watch.options import Request, Settings


class InformerFactory(Stoppable):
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
        checks.seconds("watch_timeout", watch_timeout)
        checks.count("page_size", page_size)
        checks.optional_seconds("sync_timeout", sync_timeout, zero=True)
        self._settings = Settings(as_client(client), watch_timeout, page_size, sync_timeout)
        self._pool = InformerPool(self._settings)
        self._cancel = Cancellation()
        self._lock = threading.Lock()
        self._sets: list[InformerSet] = []
        self._own_holds: Counter[Informer] = Counter()  # those of callers, as against those of sets

    @property
    def client(self) -> Client:
        return self._settings.client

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
    ) -> Informer:
        """The running informer for these arguments, shared with every caller who gives equal ones.

        `namespace` is None for all, a name, or a list of names. `transform` maps each received object's
        dict to what is cached; of the metadata it can change only labels and annotations. With `optional`,
        a kind that is not installed is synced and empty until it comes. This blocks only for discovery.
        """
        spelling = ResourceName.of(resource)
        request = _request(
            namespace, label_selector, field_selector, metadata_only, transform, keep_managed_fields
        )
        found = self._resolve(spelling, optional)
        if found is not None and not can_be_cached(found):
            raise ValueError(f"{found} cannot be listed and watched, so there can be no informer of them")
        if found is not None and not found.namespaced and namespace is not None:
            raise ValueError(f"{found} are cluster-scoped: leave out `namespace`")
        informer = self._pool.acquire(spelling, found, request)
        with self._lock:
            self._own_holds[informer] += 1
        return informer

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
    ) -> InformerSet:
        """One informer for each kind that matches, now or later.

        Give either `resources` (a list, or `EVERYTHING`) or `crd_selector` (CRDs by label). A listed kind
        that is not installed is waited for; with `optional=False` it raises `UnknownResource`. The other
        options are those of `informer`. With `namespace`, cluster-scoped kinds join only if listed by name.
        """
        choice = KindChoice(resources, crd_selector, exclude)
        request = _request(
            namespace, label_selector, field_selector, metadata_only, transform, keep_managed_fields
        )
        for spelling in () if optional else choice.listed:
            self._resolve(spelling, optional)
        with self._lock:
            self._pool.check_open()
            informer_set = InformerSet(self._pool, choice, request)
            self._sets = [each for each in self._sets if each._is_running()] + [informer_set]
        return informer_set

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until every informer and set has synced, in `timeout` altogether."""
        for view, demand in self._first_syncs(timeout):
            with self._unless_removed(view):
                view._block(demand)

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        for view, demand in self._first_syncs(timeout):
            with self._unless_removed(view):
                await demand.suspend()

    def remove(self, informer: Informer) -> None:
        """Give up one caller's hold. The informer, and all handlers on it, stop with the last."""
        if not isinstance(informer, Informer) or informer._settings is not self._settings:
            raise ValueError("remove takes an informer that this factory handed out")
        with self._lock:
            if informer not in self._own_holds:
                return
            self._own_holds -= Counter([informer])
        if self._pool.release(informer):
            Stopping(informer)._stop()

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Stop every informer and handler, and wait up to `timeout` for callbacks that are running."""
        self._stop(timeout)

    def __repr__(self) -> str:
        return f"<InformerFactory {inner(self.client).transport.host}>"

    def _resolve(self, spelling: ResourceName, optional: bool) -> Resource | None:
        self._pool.check_open()
        try:
            return inner(self.client).discovery.resolve(spelling, self._cancel, wait=not optional)
        except UnknownResource:
            if optional:
                return None
            raise
        except Cancelled:
            raise SyncError("the InformerFactory was stopped during discovery") from None

    def _views(self) -> list[CacheView]:
        """What callers hold. A set answers for its own members, some of which it may skip."""
        with self._lock:
            return [view for view in (*self._own_holds, *self._sets) if not view._stopped]

    def _first_syncs(self, timeout: Timeout) -> Iterator[tuple[CacheView, Demand]]:
        self._pool.check_open()
        seconds, views = resolve_timeout(timeout, self._settings.sync_timeout), self._views()
        return zip(views, one_after_another([view._first_sync(seconds) for view in views]), strict=True)

    @contextmanager
    def _unless_removed(self, view: CacheView) -> Iterator[None]:
        try:
            yield
        except SyncError:
            if self._pool.closed or not view._stopped:
                raise

    def _begin_stop(self) -> None:
        with self._lock:
            self._pool.closed = True
            sets = list(self._sets)
        self._cancel.cancel()
        for informer_set in sets:
            informer_set._begin_stop()
        self._pool.close()
        inner(self.client).transport.close_idle()

    def _is_running(self) -> bool:
        with self._lock:
            sets = list(self._sets)
        return self._pool.is_running() or any(each._is_running() for each in sets)


def _request(
    namespace: str | Iterable[str] | None,
    label_selector: Selector | None,
    field_selector: Selector | None,
    metadata_only: bool,
    transform: Transform | None,
    keep_managed_fields: bool,
) -> Request:
    checks.plain_function("transform", transform)
    selection = Selection.of(namespace, label_selector, field_selector)
    return Request(selection, bool(metadata_only), transform, bool(keep_managed_fields))
