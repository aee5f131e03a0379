"""Candidate: what stands behind a LeaderElector, through all its campaigns.

_lock guards `campaign` and _subscribers. No callback runs while it is held.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from informer._election.campaign import Campaign, ElectionConfig
from informer._model import checks
from informer._model.errors import InformerError
from informer._runtime import clock, fork
from informer._runtime.log import log
from informer._runtime.stopping import STOP_TIMEOUT, unawaited
from informer._runtime.term import START_PATIENCE, OwnSubscriber, Term, elector_is_missing
from informer._runtime.threads import Sideline
from informer._runtime.waiting import Notifier, Wait


class Candidate:
    def __init__(self, config: ElectionConfig) -> None:
        """With no identity in `config`, each process makes up its own."""
        self._given = config
        self.config = config.with_identity()
        self.campaign: Campaign | None = None
        self.expects_start = False  # run() will start it
        self._has_warned = False
        self._forked: Exception | None = None
        self._lock = fork.lock()
        self._subscribers: dict[object, Callable[[Term | None], None]] = {}
        self._changes = Notifier()
        self._sideline = Sideline("elector subscribers")
        fork.tell(self)

    def __repr__(self) -> str:
        return f"<LeaderElector {self.config.key} as {self.config.identity}>"

    def after_fork(self) -> None:
        campaign, self.campaign, self.config = self.campaign, None, self._given.with_identity()
        if campaign is not None:
            self._forked = InformerError("this process was forked, and the elector runs only in the parent")
            if (term := campaign.term) is not None:
                term.end()

    def current(self) -> Term | None:
        campaign = self.campaign
        term = None if campaign is None else campaign.term
        return term if term is not None and term.active else None

    def last_error(self) -> Exception | None:
        campaign = self.campaign
        return self._forked if campaign is None else campaign.trouble.error

    def failure(self) -> Exception | None:
        """Why it has stopped unasked."""
        campaign = self.campaign
        return None if campaign is None else campaign.trouble.death

    def problem(self) -> str | None:
        if (campaign := self.campaign) is not None:
            return campaign.trouble.problem()
        return f"the elector of the Lease {self.config.key} is not running: {self._forked or 'not started'}"

    def subscribe(self, callback: Callable[[Term | None], None]) -> Callable[[], None]:
        token = object()
        with self._lock:
            self._subscribers[token] = callback

        def unsubscribe() -> None:
            with self._lock:
                self._subscribers.pop(token, None)

        return unsubscribe

    def start(self) -> None:
        with self._lock:
            if self.campaign is None or self.campaign.stop_by is not None:
                self.campaign = Campaign(self.config, self._announce, self.campaign)

    def win(self, timeout: float | None) -> Wait:
        warn_at = clock.after(START_PATIENCE)

        def settled() -> bool:
            nonlocal warn_at
            if clock.now() >= warn_at:
                warn_at = math.inf
                self.warn_if_not_started()
            campaign = self.campaign
            stopped = self._forked is not None if campaign is None else campaign.stop_by is not None
            return stopped or self.current() is not None

        return Wait(
            self._changes, settled, checks.optional_seconds("timeout", timeout, zero=True), lambda: warn_at
        )

    def is_forgotten(self) -> bool:
        """Whether it has never been started, and no run() is about to start it."""
        return self.campaign is None and not self.expects_start

    def warn_if_not_started(self) -> None:
        if self.is_forgotten():
            elector_is_missing.notify()
        if self.is_forgotten() and not self._has_warned:
            self._has_warned = True
            log.warning(
                "something waits for an elector that has not been started, and can do no work until it is; "
                "use `with elector:` or elector.start(), or pass it to run()",
                lease=self.config.key,
            )

    def begin_stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        with self._lock:
            campaign = self.campaign
        if campaign is not None:
            campaign.begin_stop(timeout, unawaited.parts)
        self._changes.notify()

    def is_running(self) -> bool:
        with self._lock:
            campaign = self.campaign
        return (campaign is not None and campaign.is_running()) or self._sideline.is_running()

    def _announce(self, term: Term | None) -> None:
        with self._lock:  # also waits for start() to have noted the campaign that is calling
            subscribers = list(self._subscribers.values())
        self._tell([each for each in subscribers if isinstance(each, OwnSubscriber)], term)
        if others := [each for each in subscribers if not isinstance(each, OwnSubscriber)]:
            self._sideline.run(lambda: self._tell(others, term))
        self._changes.notify()

    def _tell(self, subscribers: Sequence[Callable[[Term | None], None]], term: Term | None) -> None:
        for subscriber in subscribers:
            try:
                subscriber(term)
            except BaseException:
                log.exception("a subscriber to leadership failed", lease=self.config.key)
