"""Learns when kinds come and go, for as long as anybody needs to know.

It watches CRDs and reads discovery after each change. It also polls discovery, for aggregated APIs and for
accounts that may not watch CRDs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

from informer._client.discovery import RESTMapper
from informer._http.channel import BlockingChannel
from informer._http.inline import run_inline
from informer._informers.one_kind import private_cache
from informer._model.delta import Cause
from informer._model.errors import Forbidden
from informer._model.resource import Resource
from informer._model.selection import Selection
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.faults import Faults
from informer._runtime.retry import Backoff, retry_after
from informer._runtime.shared import WhileHeld
from informer._runtime.stopping import stopped_on_failure
from informer._runtime.threads import OwnThread
from informer._runtime.waiting import Bell, Notifier, Wait
from informer._store.indexer import Change
from informer._watch.options import Settings
from informer._watch.served_kind import ServedKind
from informer._watch.status import State

_CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition", False)
POLL_SECONDS = 30.0
POLL_SECONDS_WITHOUT_CRDS = 10.0
# Discovery follows a CRD with a short lag, so it is read several times after a change, ever more rarely.
_FIRST_LOOK = 0.05
_LAST_LOOK = 4.0


class KindMonitor:
    def __init__(self, settings: Settings) -> None:
        self.mapper: RESTMapper | None = None
        self.error: Exception | None = None
        self.changes = Notifier()
        self._client = settings.client
        self._cancel = Cancellation()
        self._bell = Bell()
        self._changed_at = clock.now() - _LAST_LOOK
        self._began_at = 0.0  # of the latest reading
        self._asked = False
        self.crds = private_cache(settings, _CRDS, Selection())
        self.crds.store.follow(self._on_crds)
        self.crds.changes.add(self.changes.notify)
        with stopped_on_failure(self.crds):
            self._thread = OwnThread("discovery", self._run, self._died)

    def look(self, unless_since: float = math.inf) -> None:
        """Read discovery soon, unless a reading has begun since that moment."""
        if self._began_at <= unless_since:
            self._asked = True
            self._bell.ring()

    def begin_stop(self) -> None:
        self._cancel.cancel()
        self._bell.ring()
        self.crds.begin_stop()

    def is_running(self) -> bool:
        return self._thread.is_running() or self.crds.is_running()

    def _on_crds(self, changes: list[Change], cause: Cause) -> None:
        if changes:
            self._changed_at = clock.now()
            self.look()

    def _died(self, error: Exception) -> None:
        self.error = error
        self.changes.notify()

    def _run(self) -> None:
        faults = Faults("discovery", Backoff(longest=POLL_SECONDS_WITHOUT_CRDS))
        with suppress(Cancelled):
            while True:
                self._asked, self._began_at, rest = False, clock.now(), _FIRST_LOOK
                try:
                    channel = BlockingChannel(self._client.transport, self._cancel)
                    self.mapper, self.error = (
                        run_inline(self._client.discovery.refresh_through(channel)),
                        None,
                    )
                    faults.recovered()
                    # While CRDs change without pause, a large discovery must not be read without pause.
                    pause, rest = self._pause(), max(rest, min(clock.now() - self._began_at, _LAST_LOOK))
                except Cancelled:
                    raise
                except Exception as error:
                    self.error = error
                    pause, rest = faults.failed(error), max(rest, retry_after(error))
                self.changes.notify()
                self._cancel.sleep(rest)
                if not self._asked:
                    self._bell.wait_until(clock.after(pause))
                self._cancel.check()
                self._poll_crds()

    def _poll_crds(self) -> None:
        """For an account that may list CRDs but not watch them."""
        if self.crds.store.synced and isinstance(self.crds.status().last_error, Forbidden):
            self.crds.scope.relist()

    def _pause(self) -> float:
        since_change = clock.now() - self._changed_at
        if since_change < _LAST_LOOK:
            return since_change
        return POLL_SECONDS if self.crds.status().state is State.WATCHING else POLL_SECONDS_WITHOUT_CRDS


class SharedKindMonitor(WhileHeld[KindMonitor]):
    """One monitor for a factory."""

    def look(self, unless_since: float = math.inf) -> None:
        if (monitor := self.running) is not None:
            monitor.look(unless_since)

    async def wait_for(
        self, kind: ServedKind, since: float, stop: Cancellation, on_look: Callable[[], None]
    ) -> None:
        """Return once discovery that was read after `since` shows the kind."""
        async with self.hold_async() as monitor:

            def served() -> bool:
                stop.check()
                mapper = monitor.mapper
                found = mapper is not None and mapper.read_at > since and kind.find(mapper)
                if not found:
                    on_look()
                return found

            with stop.on_cancel(monitor.changes.notify):
                monitor.look(since)
                await Wait(monitor.changes, served).suspend()
