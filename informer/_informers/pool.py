"""InformerPool: everything that one factory runs. Stopping the factory stops its pool.

An informer is shared, so the pool counts the references that keep it running, which are called holds. A
caller of `factory.informer`, an InformerSet, and a context of `for_each` each take one hold. The informer
stops when the last hold is released.

_lock guards `closed`, _holds, _stopping, and changes to _caller_holds, _sets and _inherited. Those three are
replaced whole, so `caches` needs no lock, and never waits while an informer starts. The locks of a ServedKind
and of the shared monitors may be taken under _lock.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from informer._cache.reflector_context import CacheSpec, ServedKind, Settings
from informer._cache.reflector_state import State
from informer._cache.shared_cache import AnyCache
from informer._client import rights
from informer._client.client import Client
from informer._informers.informer import Informer
from informer._informers.kinds import KindMonitor, SharedKindMonitor
from informer._informers.one_kind import NAMESPACES, OneKind, SelectedNamespaces, private_cache
from informer._model.errors import SyncError
from informer._model.resource import Resource, ResourceName
from informer._model.selectors import Selection
from informer._runtime import fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import about_cluster
from informer._runtime.runnable import RefCounted, Stoppable
from informer._runtime.threads import endings

C = TypeVar("C", bound=AnyCache)


class InformerPool:
    def __init__(self, client: Client, settings: Settings, *, owns_client: bool) -> None:
        """With `owns_client`, a stop also closes the connections of `client`."""
        self.client = client
        self.settings = settings
        self.kinds = SharedKindMonitor(lambda: KindMonitor(settings))
        self.namespaces = RefCounted(lambda: private_cache(settings, NAMESPACES, Selection()))
        self.closed = False
        self.stopping = CancelScope()  # A stop cancels this, which ends the callers' reads of discovery.
        self._transports = [settings.client.transport, *[client._rest.transport] * owns_client]
        self._lock = fork.lock()
        self._holds: dict[Informer, int] = {}
        # How many references to each informer came from `factory.informer`. `factory.remove` may release only
        # these.
        self._caller_holds: Counter[Informer] = Counter()
        self._sets: list[AnyCache] = []
        # The caches that have begun to stop. A cache stays in this WeakSet until its threads have ended,
        # because those threads refer to it.
        self._stopping: weakref.WeakSet[AnyCache] = weakref.WeakSet()
        # In a forked child, the parent's caches. They are reported as stopped until the child makes its own.
        self._inherited: list[AnyCache] = []
        fork.register(self)

    def after_fork(self) -> None:
        self._inherited += [*(each._cache for each in self._caller_holds), *self._sets]
        self._holds, self._caller_holds, self._sets, self._stopping = {}, Counter(), [], weakref.WeakSet()

    def __repr__(self) -> str:
        return f"<InformerFactory {self.settings.client.transport.host}{self.settings.in_cluster}>"

    def check_open(self) -> None:
        if self.closed:
            raise SyncError("this InformerFactory is stopped: make a new one")

    def acquire(
        self,
        spelling: ResourceName,
        resource: Resource | None,
        spec: CacheSpec,
        *,
        for_caller: bool = False,
        is_looked_up: bool = True,
    ) -> Informer:
        """Return the informer for this kind and spec, and count a reference that keeps it running.

        The informer is started if there is none to share. `spelling` is the kind's name as the caller wrote
        it. `resource` is what discovery found for that name, or None if the kind is not installed. With
        `is_looked_up=False`, `resource` is None, and the informer looks the kind up by itself.
        """
        with self._lock, about_cluster(self.settings.client.cluster):
            self.check_open()
            if (informer := self._find(spelling, resource, spec, is_looked_up)) is None:
                informer = self._start(spelling, resource, spec, is_looked_up)
            self._holds[informer] = self._holds.get(informer, 0) + 1
            if for_caller:
                self._caller_holds, self._inherited = self._caller_holds + Counter([informer]), []
        return informer

    def _find(
        self, spelling: ResourceName, resource: Resource | None, spec: CacheSpec, is_looked_up: bool
    ) -> Informer | None:
        for informer in self._holds:
            cache = informer._cache
            if (
                cache.scope.spec == spec
                and not cache.stopped
                and cache.scope.kind.share(spelling, resource, is_looked_up)
            ):
                if resource is not None and cache.status().state is State.ABSENT:
                    self.kinds.refresh()  # This caller has found the kind, so do not wait for the next poll.
                return informer
        return None

    def _start(
        self, spelling: ResourceName, resource: Resource | None, spec: CacheSpec, is_looked_up: bool
    ) -> Informer:
        kind = ServedKind(spelling, resource, is_looked_up)
        kind.share(spelling, resource)  # This records whether the first caller has named a version.
        if spec.namespace_labels is None:
            cache = OneKind(self.settings, kind, spec, self.kinds).cache
        else:
            cache = SelectedNamespaces(self.settings, kind, spec, self.kinds, self.namespaces).cache
            cache.rights.note(rights.NAMESPACE_SELECTOR)
        cache.rights.note(rights.INFORMER, kind.best_name)
        return Informer(cache)

    def hold_again(self, informer: Informer) -> None:
        """Count one more reference that keeps `informer` running, unless the pool has stopped it already."""
        with self._lock:
            if informer in self._holds:
                self._holds[informer] += 1

    def release(self, informer: Informer, *, for_caller: bool = False) -> bool:
        """Release one reference to `informer`. If it was the last, begin to stop it and return True.

        With `for_caller`, only a reference that was acquired `for_caller` is released, never an
        InformerSet's.
        """
        if self.closed:  # A context of `for_each` may have used the client while it exited, after the stop.
            for transport in self._transports:
                transport.begin_stop()
        with self._lock:
            if informer not in self._holds or (for_caller and informer not in self._caller_holds):
                return False
            if for_caller:
                self._caller_holds = self._caller_holds - Counter([informer])
            self._holds[informer] -= 1
            if self._holds[informer]:
                return False
            del self._holds[informer]
            self._stopping.add(informer._cache)
        informer._cache.begin_stop()
        return True

    def add_set(self, start: Callable[[], C]) -> C:
        """Call `start` to make the cache of an InformerSet, and record it so that a stop cannot miss it."""
        with self._lock, about_cluster(self.settings.client.cluster):
            self.check_open()
            cache = start()
            self._sets = [*(each for each in self._sets if each.error or each.is_running()), cache]
            self._inherited = []
        return cache

    def informers(self) -> list[Informer]:
        """Return every informer that is in use, whether by a caller or by an InformerSet."""
        with self._lock:
            return list(self._holds)

    def caches(self) -> list[AnyCache]:
        """Return the caches of the Informers and InformerSets that callers have asked for.

        A cache that was stopped on purpose is left out. A cache that an error stopped is included.
        """
        caches: list[AnyCache] = [each._cache for each in self._caller_holds]
        return [each for each in (*caches, *self._sets, *self._inherited) if not each.stopped or each.error]

    def begin_stop(self) -> None:
        with self._lock:
            self.closed = True
            self._stopping.update(each._cache for each in self._holds)
            running: list[AnyCache] = [*self._sets, *(each._cache for each in self._holds)]
            self._holds.clear()
        self.stopping.cancel()
        if self.settings.client.cluster is not None:
            self.settings.client.transport.requests.stop_reporting()
        for cache in running:
            cache.factory_is_stopped = True
        for cache in running:  # The InformerSets stop first, before the informers whose objects they copy.
            cache.begin_stop()
        for transport in self._transports:
            transport.begin_stop()
        endings.notify()

    def is_running(self) -> bool:
        with self._lock:
            parts: list[Stoppable] = [*self._stopping, *self._sets, *self._transports]
        return any(each.is_running() for each in parts)
