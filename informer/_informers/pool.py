"""The informers of one factory, and who holds each.

_lock guards _holds, _stopping and `closed`. The locks of a ServedKind and of the monitors are taken under it.
"""

from __future__ import annotations

import threading
import weakref

from informer._informers.informer import Informer
from informer._informers.kind_monitor import KindMonitors
from informer._model.errors import SyncError
from informer._model.resource import Resource, ResourceName
from informer._watch.options import Request, Settings
from informer._watch.served_kind import ServedKind
from informer._watch.status import State


class InformerPool:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.monitors = KindMonitors(settings)
        self.closed = False
        self._lock = threading.Lock()
        self._holds: dict[Informer, int] = {}
        self._stopping: weakref.WeakSet[Informer] = weakref.WeakSet()  # their threads keep them here

    def check_open(self) -> None:
        if self.closed:
            raise SyncError("this InformerFactory is stopped: make a new one")

    def acquire(self, spelling: ResourceName, resource: Resource | None, request: Request) -> Informer:
        with self._lock:
            self.check_open()
            for informer in self._holds:
                if informer._request == request and informer._kind.share(spelling, resource):
                    self._holds[informer] += 1
                    if resource is not None and informer.status.state is State.ABSENT:
                        self.monitors.look()  # this caller has seen the kind: do not wait for the next poll
                    return informer
            kind = ServedKind(spelling, resource)
            kind.share(spelling, resource)
            informer = Informer(self.settings, kind, request, self.monitors.wait_for)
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
            self._stopping.add(informer)
        informer._begin_stop()
        return True

    def informers(self) -> list[Informer]:
        with self._lock:
            return list(self._holds)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._stopping.update(self._holds)
            self._holds.clear()
            stopping = list(self._stopping)
        for informer in stopping:
            informer._begin_stop()

    def is_running(self) -> bool:
        with self._lock:
            stopping = list(self._stopping)
        return any(informer._is_running() for informer in stopping)
