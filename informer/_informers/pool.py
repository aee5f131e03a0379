"""The informers of one factory, and how many hold each.

_lock guards _holds, _stopping and `closed`. The lock of a ServedKind and those of the shared monitors are
taken under it.
"""

from __future__ import annotations

import threading
import weakref

from informer._cache.reflector_context import CacheSpec, ServedKind, Settings
from informer._cache.reflector_state import State
from informer._cache.shared_cache import AnyCache
from informer._informers.informer import Informer
from informer._informers.kinds import KindMonitor, SharedKindMonitor
from informer._informers.one_kind import OneKind, private_cache
from informer._informers.selected_namespaces import NAMESPACES, SelectedNamespaces
from informer._model.errors import SyncError
from informer._model.resource import Resource, ResourceName
from informer._model.selectors import Selection
from informer._runtime import fork
from informer._runtime.runnable import RefCounted


class InformerPool:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.kinds = SharedKindMonitor(lambda: KindMonitor(settings))
        self.namespaces = RefCounted(lambda: private_cache(settings, NAMESPACES, Selection()))
        self.closed = False
        self.after_fork()
        fork.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._holds: dict[Informer, int] = {}
        self._stopping: weakref.WeakSet[AnyCache] = weakref.WeakSet()  # their threads keep them here

    def check_open(self) -> None:
        if self.closed:
            raise SyncError("this InformerFactory is stopped: make a new one")

    def acquire(self, spelling: ResourceName, resource: Resource | None, spec: CacheSpec) -> Informer:
        with self._lock:
            self.check_open()
            for informer in self._holds:
                cache = informer._cache
                if (
                    cache.scope.spec == spec
                    and not cache.stopped
                    and cache.scope.kind.share(spelling, resource)
                ):
                    self._holds[informer] += 1
                    if resource is not None and cache.status().state is State.ABSENT:
                        self.kinds.look()  # this caller has seen the kind: do not wait for the next poll
                    return informer
            kind = ServedKind(spelling, resource)
            kind.share(spelling, resource)
            if spec.namespace_labels is None:
                scope = OneKind(self.settings, kind, spec, self.kinds)
            else:
                scope = SelectedNamespaces(self.settings, kind, spec, self.kinds, self.namespaces)
            informer = Informer(scope.cache)
            self._holds[informer] = 1
            return informer

    def hold_again(self, informer: Informer) -> None:
        with self._lock:
            if informer in self._holds:
                self._holds[informer] += 1

    def release(self, informer: Informer) -> bool:
        """Whether that was the last hold, so that the informer has begun to stop."""
        with self._lock:
            if informer not in self._holds:
                return False
            self._holds[informer] -= 1
            if self._holds[informer]:
                return False
            del self._holds[informer]
            self._stopping.add(informer._cache)
        informer._cache.begin_stop()
        return True

    def informers(self) -> list[Informer]:
        with self._lock:
            return list(self._holds)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._stopping.update(each._cache for each in self._holds)
            self._holds.clear()
            stopping = list(self._stopping)
        for cache in stopping:
            cache.begin_stop()

    def is_running(self) -> bool:
        with self._lock:
            stopping = list(self._stopping)
        return any(cache.is_running() for cache in stopping)
