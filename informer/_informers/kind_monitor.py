"""Learns when kinds come and go, for as long as anybody needs to know.

It watches CRDs and reads discovery after each change. It also polls discovery, for aggregated APIs and for
accounts that may not watch CRDs.

KindMonitors._lock guards _running and _holders.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from informer._client.discovery import RESTMapper
from informer._informers.informer import Informer
from informer._model.delta import Cause
from informer._model.errors import Forbidden
from informer._model.resource import Resource, ResourceName
from informer._model.selection import Selection
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.fronts import inner
from informer._runtime.lifetime import Stoppable, is_alive, spawn
from informer._runtime.retry import Backoff, retry_after
from informer._runtime.waiting import Bell, Notifier, Wait
from informer._store.indexer import Change
from informer._watch.options import Request, Settings
from informer._watch.served_kind import ServedKind
from informer._watch.status import Faults, State

_CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition", False)
POLL_SECONDS = 30.0
POLL_SECONDS_WITHOUT_CRDS = 10.0
# Discovery follows a CRD with a short lag, so it is read several times after a change, ever more rarely.
_FIRST_LOOK = 0.05
_LAST_LOOK = 4.0


def _labels_only(crd: dict[str, object]) -> dict[str, object]:
    """`kubectl apply` leaves a copy of the whole schema in an annotation."""
    metadata = crd["metadata"]
    assert isinstance(metadata, dict)
    return {"metadata": {"labels": metadata.get("labels")}}


class KindMonitor(Stoppable):
    def __init__(self, settings: Settings) -> None:
        self.mapper: RESTMapper | None = None
        self.error: Exception | None = None
        self.changes = Notifier()
        self._client = settings.client
        self._cancel = Cancellation()
        self._bell = Bell()
        self._changed_at = time.monotonic() - _LAST_LOOK
        self._asked = False
        self.crds = Informer(
            settings, ServedKind(ResourceName.of(_CRDS), _CRDS), Request(Selection(), True, _labels_only)
        )
        self.crds._indexer.follow(self._on_crds)
        self.crds._changes.add(self.changes.notify)
        self._thread = spawn("discovery", self._run)

    def _on_crds(self, changes: list[Change], cause: Cause) -> None:
        if changes:
            self._changed_at = time.monotonic()
            self.look()

    def look(self) -> None:
        self._asked = True
        self._bell.ring()

    def _run(self) -> None:
        faults = Faults("discovery", Backoff(longest=POLL_SECONDS_WITHOUT_CRDS))
        with suppress(Cancelled):
            while True:
                self._asked, began, rest = False, time.monotonic(), _FIRST_LOOK
                try:
                    self.mapper, self.error = inner(self._client).discovery.refresh(self._cancel), None
                    faults.recovered()
                    # While CRDs change without pause, a large discovery must not be read without pause.
                    pause, rest = self._pause(), max(rest, min(time.monotonic() - began, _LAST_LOOK))
                except Cancelled:
                    raise
                except Exception as error:
                    self.error = error
                    pause, rest = faults.failed(error), max(rest, retry_after(error))
                self.changes.notify()
                self._cancel.sleep(rest)
                if not self._asked:
                    self._bell.wait(pause)
                self._cancel.check()
                self._poll_crds()
        inner(self._client).transport.close_idle()

    def _poll_crds(self) -> None:
        """For an account that may list CRDs but not watch them."""
        for reflector in self.crds._reflectors.values():
            if reflector.listed and isinstance(reflector.last_error, Forbidden):
                reflector.relist()

    def _pause(self) -> float:
        since_change = time.monotonic() - self._changed_at
        if since_change < _LAST_LOOK:
            return since_change
        return POLL_SECONDS if self.crds.status.state is State.WATCHING else POLL_SECONDS_WITHOUT_CRDS

    def _begin_stop(self) -> None:
        self._cancel.cancel()
        self._bell.ring()
        self.crds._begin_stop()

    def _is_running(self) -> bool:
        return is_alive(self._thread) or self.crds._is_running()


class KindMonitors:
    """One monitor for a factory, which runs while it is held."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._running: KindMonitor | None = None
        self._holders = 0

    @contextmanager
    def hold(self) -> Iterator[KindMonitor]:
        with self._lock:
            if self._running is None:
                self._running = KindMonitor(self._settings)
            else:
                self._running.look()
            monitor = self._running
            self._holders += 1
        try:
            yield monitor
        finally:
            with self._lock:
                self._holders -= 1
                last = not self._holders
                if last:
                    self._running = None
            if last:
                monitor._begin_stop()
                monitor._join()

    def look(self) -> None:
        with self._lock:
            if self._running is not None:
                self._running.look()

    def wait_for(self, kind: ServedKind, since: float, stop: Cancellation) -> None:
        """Return once discovery that was read after `since` shows the kind."""
        with self.hold() as monitor, stop.on_cancel(monitor.changes.notify):

            def served() -> bool:
                stop.check()
                mapper = monitor.mapper
                return mapper is not None and mapper.read_at > since and kind.find(mapper)

            Wait(monitor.changes, served, None).block()
