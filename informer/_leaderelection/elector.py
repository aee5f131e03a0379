"""LeaderElector: one leader among the processes that name the same Lease.

1. A standby reads the Lease every `retry_period`, and claims it once it has been released or has expired. A
   watch makes the standby read sooner when the Lease changes. The election also works without that watch.
2. A successful claim begins a Term, which lasts until `renew_deadline` after the claim was sent.
3. The leader renews the Lease every `retry_period`, and each renewal extends the Term.
4. If the Term runs out, or the Lease shows another holder, the leader becomes a standby again.
5. A stop closes the Term to new work. The leader goes on renewing until the running work and the callbacks
   have ended, and then releases the Lease.

Only the Campaign's thread begins a Term or sends a request. candidate.py has the start and the stop.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping

from informer._client import rights
from informer._client.client import ApiClient, Client
from informer._leaderelection.callbacks import Callback, CallbackThreads, Subscribers
from informer._leaderelection.candidate import Campaign, Candidate, LeaseErrors, LeaseHolder
from informer._leaderelection.lease import RELEASE_TIMEOUT, Lease, LeaseBody, LeaseConfig
from informer._model import validation
from informer._model.errors import InformerError
from informer._model.validation import is_at_least
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.leadership import START_GRACE_SECONDS
from informer._runtime.log import log
from informer._runtime.retry import retry_after
from informer._runtime.runnable import RECHECK_SECONDS, STOP_TIMEOUT
from informer._runtime.term import Term
from informer._runtime.threads import endings, this_thread
from informer._runtime.waiting import Wait


class _LeaderTerm(Term):
    """A Term that can wake a stop which is waiting for the work in the Term to end."""

    is_awaited = False

    def leave(self) -> None:
        super().leave()
        if self.is_awaited:
            endings.notify()


class LeaderCampaign(Campaign):
    thread_name = "elector"

    def __init__(self, candidate: LeaderCandidate, lease: Lease) -> None:
        super().__init__(candidate.config)
        self.errors = LeaseErrors("leader election", candidate.config, '"get", "create" and "update"')
        self.lease = lease
        self.term: _LeaderTerm | None = None
        self._candidate = candidate
        self._cancel = CancelScope()  # This cancels the requests of the attempt that is under way.
        self._held_until = 0.0  # No rival can take the Lease before this moment.
        self._terms_with_work: list[_LeaderTerm] = []  # the latest Term, and earlier ones that still had work
        # The Lease's resourceVersion as the watch last showed it, and as `_watch_shows_a_change` last saw it.
        self._watched_version: str | None = None
        self._checked_version: str | None = None

    def terms(self) -> Mapping[int, Term]:
        return {} if (term := self.term) is None else {0: term}

    def _open(self) -> None:
        watch = self._watch_main_lease(self._on_lease_event)
        self.callbacks = CallbackThreads(self._config.key, watch.timers)

    def _on_lease_event(self, lease: LeaseBody, is_deleted: bool) -> None:
        self._watched_version = None if is_deleted else lease["metadata"]["resourceVersion"]
        self._wakeup.wake()

    # Acquiring and renewing

    def _run_protocol(self) -> None:
        next_attempt = 0.0
        with endings.listening(self._wake_if_stopping):
            while True:
                self._cancel = CancelScope()
                if self.term is not None and not self.term.active:
                    log.warning("lost leadership: the Lease was not renewed in time", lease=self._config.key)
                    self._end_terms()
                if self.stop_by is not None and self._may_finish_stop(self.stop_by):
                    return
                if self._watch_shows_a_change() or clock.now() >= next_attempt:
                    next_attempt = self._attempt()
                    continue
                wake_at = next_attempt if self.term is None else min(next_attempt, self._held_until)
                if self.stop_by is not None:
                    wake_at = min(wake_at, self.stop_by, clock.after(RECHECK_SECONDS))
                self._wakeup.wait_until(wake_at)

    def _watch_shows_a_change(self) -> bool:
        """Whether the watch has shown a change to the Lease since the last call of this method.

        A change does not count if a reply to one of our own requests has shown it already.
        """
        version = self._watched_version
        has_changed, self._checked_version = version != self._checked_version, version
        return has_changed and (version is None or not is_at_least(self.lease.version, version))

    def _attempt(self) -> float:
        """Renew the Lease, or acquire it if it is free. Returns the moment for the next attempt."""
        config, began = self._config, clock.now()
        if (time_left := self._held_until - began) > 0:
            # Spend only half of the Term's remaining time, so that there is time to retry a dead connection.
            deadline = min(self._held_until, began + max(time_left / 2, config.retry_period))
        else:
            deadline = began + config.renew_deadline
        try:
            until = self.lease.renew_or_acquire(deadline, self._cancel, self._held_until, self._step_down)
            if until is not None:
                self._lead_until(until)
        except Cancelled:
            return 0.0
        except Exception as error:
            self.errors.failed(error)
            return max(began + config.retry_period, clock.after(retry_after(error)))
        self.errors.recovered()
        if self.lease.ours:
            return began + config.retry_period
        next_poll = clock.after(config.retry_period * random.uniform(1, 1.2))
        return next_poll if self.lease.is_free else min(next_poll, self.lease.expires_at)

    def _step_down(self) -> bool:
        """End any Term, because the Lease is not ours. Returns whether we may try to acquire the Lease."""
        if self.term is not None:
            log.warning("lost leadership: the Lease was taken", lease=self._config.key, by=self.lease.holder)
        self._end_terms()
        self._held_until = 0.0
        return self.stop_by is None

    def _lead_until(self, deadline: float) -> None:
        """Extend the Term. If there is no Term or it has run out, begin a new one, unless we are stopping."""
        self._held_until = deadline
        if self.term is not None and self.term.extend(deadline):
            return
        self._end_terms()
        if self.stop_by is None:
            self.term = term = _LeaderTerm(deadline)
            if self.stop_by is not None:  # Another thread has just begun a stop, and may have missed `term`.
                term.close()
            self._terms_with_work = [each for each in self._terms_with_work if not each.wait_idle(0)] + [term]
            log.info("became the leader", lease=self._config.key, identity=self._config.identity)
            self._candidate.announce(term)
            self.callbacks.call(self._candidate.on_started_leading, term)

    def _end_terms(self) -> None:
        term, self.term = self.term, None
        if term is not None:
            term.end()
            self._candidate.announce(None)
            self.callbacks.call(self._candidate.on_stopped_leading, None)

    # Stopping

    def _on_stop(self, stop_by: float) -> None:
        if (term := self.term) is not None:
            term.close()
        # No running work needs the Lease renewed, so cancel any request under way, which may be slow.
        if term is None or term.wait_idle(0):
            self._cancel.cancel()
        self._wakeup.wake()

    def _wake_if_stopping(self) -> None:
        if self.stop_by is not None:
            self._wakeup.wake()

    def _may_finish_stop(self, stop_by: float) -> bool:
        """During a stop, end the Term if its work has ended, and return whether the stop may finish.

        It may finish once the Term and all callbacks have ended, or when the moment `stop_by` has come.
        """
        if self.term is not None:
            self.term.close()  # The thread that asked for the stop may not have closed the Term yet.
        if not self._has_work():
            self._end_terms()
        return (self.term is None and self._is_idle()) or clock.now() >= stop_by

    def _has_work(self) -> bool:
        """Whether work still runs in any Term. From this call on, work that ends notifies `endings`."""
        for term in self._terms_with_work:
            term.is_awaited = True
        return not all(term.wait_idle(0) for term in self._terms_with_work)

    def _is_idle(self) -> bool:
        return not self._has_work() and not self.callbacks.is_running()

    def _release(self) -> None:
        if not self.lease.maybe_ours:
            return
        if self.errors.fatal is not None:
            # The election loop has crashed without waiting for the running work, so wait here. Nobody renews
            # the Lease now, so there is no point in waiting longer than the Lease lasts.
            Wait(endings, self._is_idle, min(self._config.lease_duration, STOP_TIMEOUT)).block()
        if not self._is_idle():
            log.warning("work outlasted the stop, so the Lease is left to expire", lease=self._config.key)
            return
        try:
            self.lease.release(clock.after(RELEASE_TIMEOUT))
        except InformerError as error:
            log.warning("the Lease is left to expire", lease=self._config.key, error=str(error))


class LeaderCandidate(Candidate):
    public_name = "LeaderElector"
    feature = rights.ELECTOR
    not_running_message = "the elector of the Lease {} is not running"
    not_started_warning = (
        "something waits for an elector that has not been started, and can do no work until it is; "
        "use `with elector:` or elector.start(), or pass it to run()"
    )
    campaign: LeaderCampaign | None

    def __init__(self, config: LeaseConfig, on_started: Callback | None, on_stopped: Callback | None) -> None:
        super().__init__(config)
        self.on_started_leading = on_started
        self.on_stopped_leading = on_stopped
        self.subscribers = Subscribers(config.key)

    def _new_campaign(self) -> LeaderCampaign:
        # Reuse the previous run's Lease object. If that run left its claim to expire, the claim then still
        # counts as ours.
        previous = self.campaign
        lease = Lease(self.config, self.config.name) if previous is None else previous.lease
        return LeaderCampaign(self, lease)

    def current(self) -> Term | None:
        campaign = self.campaign
        term = None if campaign is None else campaign.term
        return term if term is not None and term.active else None

    def announce(self, term: Term | None) -> None:
        """Tell the subscribers and the waiters that `term` has begun, or with None that the Term is over."""
        self._campaign_after_start()  # Wait until `self.campaign` is set, as subscribers call `current()`.
        self.subscribers.notify(term)
        self.changes.notify()

    def wait_for_leadership(self, timeout: float | None) -> Wait:
        """A Wait until this process leads, or the elector stops. It warns if nobody starts the elector."""
        validation.optional_seconds("timeout", timeout, zero=True)
        warn_at = clock.after(START_GRACE_SECONDS)

        def leads_or_has_stopped() -> bool:
            nonlocal warn_at
            if clock.now() >= warn_at:
                warn_at = math.inf
                self.warn_if_not_started()
            campaign = self.campaign
            has_stopped = self._fork_error is not None if campaign is None else campaign.stop_by is not None
            return has_stopped or self.current() is not None

        return Wait(self.changes, leads_or_has_stopped, timeout, lambda: warn_at)

    def begin_stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        with self._lock:
            campaign = self.campaign
        if campaign is not None:
            # This thread may have asked other parts to stop without waiting. Hold the Lease until they end.
            campaign.callbacks.also_wait_for(this_thread.unawaited_stops)
            campaign.begin_stop(timeout)
        self.changes.notify()

    def is_running(self) -> bool:
        return super().is_running() or self.subscribers.is_running()


class LeaderElector(LeaseHolder):
    """Competes for a `coordination.k8s.io` Lease. Start it with `run()`, `with` or `start()`.

    The leader renews the Lease every `retry_period`, and steps down if no renewal has succeeded for
    `renew_deadline`. Another candidate takes over once the Lease has not changed for `lease_duration`.
    Deleting the Lease does not shorten that wait. An elector that loses the Lease competes for it again.
    client-go candidates can share the Lease.

    The machines' clocks must run at about the same rate, but need not show the same time. A standby watches
    the Lease, so it notices a release at once. Without the right to watch Leases, it notices at its next
    poll. A process that restarts with the same `identity` waits for the Lease to expire, because it cannot
    know that the earlier process is dead.

    The two callbacks take no arguments, and run on threads of their own. If `on_started_leading` is still
    running when the term ends, its writes through any `Client` raise `NotLeader`. Writes from
    `on_stopped_leading` are never refused.
    """

    _candidate: LeaderCandidate

    def __init__(
        self,
        name: str,
        *,
        namespace: str | None = None,
        identity: str | None = None,
        client: Client | ApiClient | None = None,
        lease_duration: float = 15,
        renew_deadline: float = 10,
        retry_period: float = 2,
        on_started_leading: Callable[[], object] | None = None,
        on_stopped_leading: Callable[[], object] | None = None,
    ) -> None:
        validation.plain_function("on_started_leading", on_started_leading)
        validation.plain_function("on_stopped_leading", on_stopped_leading)
        config = LeaseConfig.from_arguments(
            name, namespace, identity, client, lease_duration, renew_deadline, retry_period
        )
        super().__init__(LeaderCandidate(config, on_started_leading, on_stopped_leading))

    @property
    def is_leader(self) -> bool:
        """Whether this process leads. It becomes false at the renew deadline, even while a request hangs."""
        return self.current() is not None

    @property
    def leader(self) -> str | None:
        """The identity of the leader as last seen, or None if there is no leader or it is not known."""
        campaign = self._candidate.campaign
        if self.is_leader:
            return self.identity
        return None if campaign is None or campaign.lease.ours else campaign.lease.holder

    def current(self) -> Term | None:
        """The Term (the period of leadership) that is in progress, or None if this process does not lead."""
        return self._candidate.current()

    def subscribe(self, callback: Callable[[Term | None], None], /) -> Callable[[], None]:
        """Call `callback` with the new Term when leadership is gained, and with None when it is lost.

        Returns the function that unsubscribes. An elector's subscribers run one at a time, on a thread that
        does not renew the Lease.
        """
        validation.plain_function("callback", callback)
        return self._candidate.subscribers.add(callback)

    def wait_until_leader(self, timeout: float | None = None) -> bool:
        """Returns True once this process leads, or False if the time runs out or the elector stops."""
        self._candidate.wait_for_leadership(timeout).block()
        return self.is_leader

    async def wait_until_leader_async(self, timeout: float | None = None) -> bool:
        await self._candidate.wait_for_leadership(timeout).suspend()
        return self.is_leader
