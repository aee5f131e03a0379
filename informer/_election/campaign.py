"""One elector's standing for election, from start() to stop(), on one thread.

Only that thread changes the term. Other threads call begin_stop(), and read `term` and `lease.holder`.
"""

from __future__ import annotations

import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from informer._client.client import Client
from informer._election.lease import LEASES, Lease
from informer._informers.informer import Informer
from informer._model.errors import USER_ERRORS, InformerError, Unreachable
from informer._model.names import is_at_least
from informer._model.resource import ResourceName
from informer._model.selection import Selection
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.fronts import inner
from informer._runtime.lifetime import Stopping, is_alive, spawn
from informer._runtime.log import log
from informer._runtime.retry import Backoff, retry_after
from informer._runtime.term import Term
from informer._runtime.waiting import Bell
from informer._watch.options import Request, Settings
from informer._watch.served_kind import ServedKind
from informer._watch.status import Faults

_RELEASE_TIMEOUT = 0.75  # stop() returns within a second even if the server hangs
_DRAIN_POLL = 0.002
# on_started_leading may last the whole term, and need on_stopped_leading to end it.
_WAIT_FOR_STARTED = 0.25


@dataclass(frozen=True)
class ElectionConfig:
    client: Client
    namespace: str
    name: str
    identity: str
    lease_duration: float
    renew_deadline: float
    retry_period: float
    on_started_leading: Callable[[], object] | None
    on_stopped_leading: Callable[[], object] | None

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class Campaign:
    def __init__(
        self, candidacy: ElectionConfig, announce: Callable[[Term | None], None], before: Campaign | None
    ) -> None:
        self.term: Term | None = None
        self.stop_by: float | None = None
        self.lease: Lease = (
            before.lease
            if before is not None
            else Lease(
                inner(candidacy.client).transport,
                candidacy.namespace,
                candidacy.name,
                candidacy.identity,
                candidacy.lease_duration,
            )
        )
        self._candidacy = candidacy
        self._announce = announce
        self._before = before
        self._bell = Bell()
        self._attempt_cancel = Cancellation()
        self._faults = Faults("leader election", Backoff())
        self._held_until = 0.0
        self._terms_at_work: list[Term] = []
        self._callbacks: list[threading.Thread] = []
        self._watched_version: str | None = None

    def start(self) -> None:
        self.thread = spawn(f"elector {self._candidacy.name}", self._run)

    def begin_stop(self, timeout: float | None) -> None:
        if self.stop_by is None:
            self.stop_by = math.inf if timeout is None else time.monotonic() + timeout
            if (term := self.term) is not None:
                term.close()
            if term is None or term.wait_idle(0):
                self._attempt_cancel.cancel()
            self._bell.ring()

    def is_running(self) -> bool:
        return is_alive(self.thread)

    def _run(self) -> None:
        if self._before is not None:
            self._before.thread.join()
            self._before = None
        watch = self._watch_lease()
        try:
            self._stand(watch)
        finally:
            self._end_term()
            watch._begin_stop()
        self._release()
        Stopping(watch)._join()
        inner(self._candidacy.client).transport.close_idle()

    def _watch_lease(self) -> Informer:
        """The watch only says when to look. Without the right to it, or while it is silent, we poll."""
        candidacy = self._candidacy
        request = Request(Selection.of(candidacy.namespace, None, {"metadata.name": candidacy.name}), True)
        watch = Informer(Settings(candidacy.client), ServedKind(ResourceName.of(LEASES), LEASES), request)
        watch._changes.add(self._bell.ring)
        return watch

    def _stand(self, watch: Informer) -> None:
        next_try = 0.0
        while True:
            self._attempt_cancel = Cancellation()
            if self.term is not None and not self.term.active:
                log.warning("lost leadership: the Lease was not renewed in time", lease=self._candidacy.key)
                self._end_term()
            if self.stop_by is not None and self._may_leave(self.stop_by):
                return
            if self._has_news(watch) or time.monotonic() >= next_try:
                next_try = self._attempt()
                continue
            wake_at = next_try if self.term is None else min(next_try, self._held_until)
            self._bell.wait(wake_at - time.monotonic() if self.stop_by is None else _DRAIN_POLL)

    def _has_news(self, watch: Informer) -> bool:
        watched = watch._indexer.get(self._candidacy.key)
        version = None if watched is None else watched.resource_version
        changed, self._watched_version = version != self._watched_version, version
        return changed and (version is None or not is_at_least(self.lease.version, version))

    def _attempt(self) -> float:
        """Renew, or acquire if it is free. Returns when to try next."""
        candidacy, began = self._candidacy, time.monotonic()
        left = self._held_until - began
        # Half of what is left, so that one dead connection does not cost the term.
        renew_by = min(self._held_until, began + max(left / 2, candidacy.retry_period))
        try:
            self._renew_or_acquire(renew_by if left > 0 else began + candidacy.renew_deadline)
        except Cancelled:
            return 0.0
        except Exception as error:
            if isinstance(error, Unreachable):
                inner(candidacy.client).transport.close_idle()
            self._faults.failed(error, lease=candidacy.key)
            return max(began + candidacy.retry_period, time.monotonic() + retry_after(error))
        self._faults.recovered(lease=candidacy.key)
        if self.lease.ours:
            return began + candidacy.retry_period
        pause = candidacy.retry_period * random.uniform(1, 1.2)
        return time.monotonic() + (pause if self.lease.is_free else min(pause, self.lease.expires_in()))

    def _renew_or_acquire(self, deadline: float) -> None:
        lease, cancel = self.lease, self._attempt_cancel
        must_read = deadline > self._held_until
        for _ in range(3):
            if must_read:
                lease.read(deadline, cancel, holding=deadline <= self._held_until)
            if not lease.ours:
                if self.term is not None:
                    log.warning(
                        "lost leadership: the Lease was taken", lease=self._candidacy.key, by=lease.holder
                    )
                self._end_term()
                self._held_until = 0.0
                if not lease.is_free or self.stop_by is not None:
                    return
            sent_at = time.monotonic()  # others may count the lease's duration from this early
            if lease.claim(deadline, cancel):
                self._hold_until(sent_at + self._candidacy.renew_deadline)
                return
            must_read = True

    def _hold_until(self, deadline: float) -> None:
        self._held_until = deadline
        if self.term is not None and self.term.extend(deadline):
            return
        self._end_term()
        if self.stop_by is None:
            self.term = term = Term(deadline)
            if self.stop_by is not None:  # begin_stop came too early to see this term
                term.close()
            self._terms_at_work = [each for each in self._terms_at_work if not each.wait_idle(0)] + [term]
            log.info("became the leader", lease=self._candidacy.key, identity=self._candidacy.identity)
            self._announce(term)
            self._call_back(self._candidacy.on_started_leading, None, term)

    def _end_term(self) -> None:
        term, self.term = self.term, None
        if term is not None:
            term.end()
            self._announce(None)
            self._call_back(self._candidacy.on_stopped_leading, _WAIT_FOR_STARTED, None)

    def _call_back(
        self, callback: Callable[[], object] | None, patience: float | None, term: Term | None
    ) -> None:
        """On a thread of its own, so that it cannot hold up a renewal; after the callback before it."""
        if callback is None:
            return
        earlier = self._callbacks = [each for each in self._callbacks if each.is_alive()]

        def call() -> None:
            if earlier:
                earlier[-1].join(patience)
            try:
                if term is None or term.active:
                    callback()
            except USER_ERRORS:
                log.exception("a leader election callback failed", lease=self._candidacy.key)

        self._callbacks = [*earlier, spawn("elector callback", call)]

    def _may_leave(self, stop_by: float) -> bool:
        if self.term is not None:
            self.term.close()  # begin_stop may not have come that far
        if all(term.wait_idle(0) for term in self._terms_at_work):
            self._end_term()
        return (self.term is None and self._is_quiet()) or time.monotonic() >= stop_by

    def _is_quiet(self) -> bool:
        working = not all(term.wait_idle(0) for term in self._terms_at_work)
        return not working and not any(each.is_alive() for each in self._callbacks)

    def _release(self) -> None:
        if not self.lease.maybe_ours:
            return
        if not self._is_quiet():
            log.warning("work outlasted the stop, so the Lease is left to expire", lease=self._candidacy.key)
            return
        try:
            self.lease.release(time.monotonic() + _RELEASE_TIMEOUT)
        except InformerError as error:
            log.warning("the Lease is left to expire", lease=self._candidacy.key, error=str(error))
