"""One elector's standing for election, from start() to stop(), on one thread.

Only that thread changes the term. Other threads call begin_stop(), and read `term`, `trouble` and the Lease.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from informer._election.callbacks import ElectionCallbacks
from informer._election.config import RELEASE_TIMEOUT, LeaseConfig
from informer._election.lease import LEASES, Lease
from informer._election.trouble import Trouble
from informer._informers.one_kind import private_cache
from informer._model.errors import InformerError
from informer._model.names import is_at_least
from informer._model.selection import Selection
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.log import log
from informer._runtime.retry import retry_after
from informer._runtime.stopping import LOOK_AGAIN, STOP_TIMEOUT, Part, join, stopped_on_failure
from informer._runtime.term import Term
from informer._runtime.threads import OwnThread, endings, log_sideline
from informer._runtime.waiting import Bell, Wait
from informer._watch.options import Settings


@dataclass(frozen=True)
class ElectionConfig(LeaseConfig):
    on_started_leading: Callable[[], object] | None
    on_stopped_leading: Callable[[], object] | None


class _LeaseTerm(Term):
    awaited = False  # by a stop, which holds the Lease until the term's work has left

    def leave(self) -> None:
        super().leave()
        if self.awaited:
            endings.notify()


class Campaign:
    def __init__(
        self, config: ElectionConfig, announce: Callable[[Term | None], None], before: Campaign | None
    ) -> None:
        """Starts at once, but stands only when the campaign `before` it is over."""
        self.term: _LeaseTerm | None = None
        self.stop_by: float | None = None
        self.trouble = Trouble("leader election", config, '"get", "create" and "update"')
        self.lease: Lease = (
            before.lease
            if before is not None
            else Lease(
                config.client.transport, config.namespace, config.name, config.identity, config.lease_duration
            )
        )
        self._config = config
        self._announce = announce
        self._before = before
        self._bell = Bell()
        self._attempt_cancel = Cancellation()
        self._held_until = 0.0
        self._terms_at_work: list[_LeaseTerm] = []
        self._watched_version: str | None = None
        # The watch only says when to look. Without the right to it, or while it is silent, we poll.
        selection = Selection.of(config.namespace, None, {"metadata.name": config.name})
        self._watch = private_cache(Settings(config.client), LEASES, selection)
        self._watch.changes.add(self._bell.ring)
        self._callbacks = ElectionCallbacks(config.key, self._watch.timers)
        with stopped_on_failure(self._watch):
            self._thread = OwnThread(f"elector {config.name}", self._run, self._died, cannot_wait=True)

    def begin_stop(self, timeout: float | None, also_stopping: Iterable[Part] = ()) -> None:
        """The Lease is held until what is `also_stopping` has ended too."""
        self._callbacks.wait_also_for(also_stopping)
        if self.stop_by is None:
            self.stop_by = clock.after(timeout)
            if (term := self.term) is not None:
                term.close()
            if term is None or term.wait_idle(0):
                self._attempt_cancel.cancel()
            self._bell.ring()

    def is_running(self) -> bool:
        return self._thread.is_running() or log_sideline.is_ending()

    def join(self) -> None:
        self._thread.join()

    def _died(self, error: Exception) -> None:
        self.trouble.died(error)
        self.begin_stop(0)
        endings.notify()  # so that run() stops the other parts while their work is waited for here
        try:
            for term in self._terms_at_work:
                term.awaited = True
            if self.lease.maybe_ours:  # nobody renews it now, so waiting beyond its expiry is pointless
                Wait(endings, self._is_quiet, min(self._config.lease_duration, STOP_TIMEOUT)).block()
            self._wind_up()
        except Exception:
            log.exception("the Lease is left to expire", lease=self._config.key)

    def _run(self) -> None:
        try:
            if self._before is not None:
                self._before.join()
                self._before = None
            self._stand()
        finally:
            self._end_term()
            self._watch.begin_stop()
        self._wind_up()

    def _wind_up(self) -> None:
        self._release()
        join(self._watch)
        self._config.client.transport.begin_stop()
        join(self._config.client.transport)

    def _stand(self) -> None:
        next_try = 0.0
        with endings.listening(self._ring_if_stopping):
            while True:
                self._attempt_cancel = Cancellation()
                if self.term is not None and not self.term.active:
                    log.warning("lost leadership: the Lease was not renewed in time", lease=self._config.key)
                    self._end_term()
                if self.stop_by is not None and self._may_leave(self.stop_by):
                    return
                if self._has_news() or clock.now() >= next_try:
                    next_try = self._attempt()
                    continue
                wake_at = next_try if self.term is None else min(next_try, self._held_until)
                if self.stop_by is not None:
                    wake_at = min(wake_at, self.stop_by, clock.after(LOOK_AGAIN))
                self._bell.wait_until(wake_at)

    def _ring_if_stopping(self) -> None:
        if self.stop_by is not None:
            self._bell.ring()

    def _has_news(self) -> bool:
        watched = self._watch.store.get(self._config.key)
        version = None if watched is None else watched.resource_version
        changed, self._watched_version = version != self._watched_version, version
        return changed and (version is None or not is_at_least(self.lease.version, version))

    def _attempt(self) -> float:
        """Renew, or acquire if it is free. Returns when to try next."""
        config, began = self._config, clock.now()
        left = self._held_until - began
        # Half of what is left, so that one dead connection does not cost the term.
        renew_by = min(self._held_until, began + max(left / 2, config.retry_period))
        try:
            self._renew_or_acquire(renew_by if left > 0 else began + config.renew_deadline)
        except Cancelled:
            return 0.0
        except Exception as error:
            self.trouble.failed(error)
            return max(began + config.retry_period, clock.now() + retry_after(error))
        self.trouble.recovered()
        if self.lease.ours:
            return began + config.retry_period
        pause = config.retry_period * random.uniform(1, 1.2)
        return clock.now() + (pause if self.lease.is_free else min(pause, self.lease.expires_in()))

    def _renew_or_acquire(self, deadline: float) -> None:
        def step_down() -> bool:
            if self.term is not None:
                log.warning(
                    "lost leadership: the Lease was taken", lease=self._config.key, by=self.lease.holder
                )
            self._end_term()
            self._held_until = 0.0
            return self.stop_by is None

        sent_at = self.lease.renew_or_acquire(deadline, self._attempt_cancel, self._held_until, step_down)
        if sent_at is not None:
            self._hold_until(sent_at + self._config.renew_deadline)

    def _hold_until(self, deadline: float) -> None:
        self._held_until = deadline
        if self.term is not None and self.term.extend(deadline):
            return
        self._end_term()
        if self.stop_by is None:
            self.term = term = _LeaseTerm(deadline)
            if self.stop_by is not None:  # begin_stop came too early to see this term
                term.close()
            self._terms_at_work = [each for each in self._terms_at_work if not each.wait_idle(0)] + [term]
            log.info("became the leader", lease=self._config.key, identity=self._config.identity)
            self._announce(term)
            self._callbacks.started(self._config.on_started_leading, term)

    def _end_term(self) -> None:
        term, self.term = self.term, None
        if term is not None:
            term.end()
            self._announce(None)
            self._callbacks.stopped(self._config.on_stopped_leading)

    def _may_leave(self, stop_by: float) -> bool:
        if self.term is not None:
            self.term.close()  # begin_stop may not have come that far
        for term in self._terms_at_work:
            term.awaited = True
        if all(term.wait_idle(0) for term in self._terms_at_work):
            self._end_term()
        return (self.term is None and self._is_quiet()) or clock.now() >= stop_by

    def _is_quiet(self) -> bool:
        working = not all(term.wait_idle(0) for term in self._terms_at_work)
        return not working and not self._callbacks.is_running()

    def _release(self) -> None:
        if not self.lease.maybe_ours:
            return
        if not self._is_quiet():
            log.warning("work outlasted the stop, so the Lease is left to expire", lease=self._config.key)
            return
        try:
            self.lease.release(clock.now() + RELEASE_TIMEOUT)
        except InformerError as error:
            log.warning("the Lease is left to expire", lease=self._config.key, error=str(error))
