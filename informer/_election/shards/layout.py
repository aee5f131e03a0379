"""The Lease `<name>`, which all the replicas of one layout hold together. For one thread.

It keeps a LeaderElector of that name, or replicas that map keys to shards in another way, from working at
the same time as these.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from informer._election.lease import Lease
from informer._election.shards.settings import ShardsConfig
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation

_TRIES = 4  # of a write that others' renewals may get in the way of


class Layout:
    def __init__(self, config: ShardsConfig) -> None:
        self.lease = Lease(
            config.client.transport,
            config.namespace,
            config.name,
            config.layout,
            config.lease_duration,
            shared=True,
        )
        self.held_until = 0.0  # no Term may last longer
        self._config = config
        # The record as our last request showed it, and when that request was sent.
        self._last_seen: tuple[Mapping[str, Any], float] = {}, -math.inf

    def keep(self, cancel: Cancellation, *, working: bool, may_acquire: bool) -> None:
        """Take it if it is free, and renew it unless another member has just done so."""
        for _ in range(_TRIES):
            self._read(cancel, working)
            if self.lease.ours:
                if self._is_fresh():
                    return
            # A Term does not survive a break, so it has to be ended before the Lease is taken again.
            elif working or not may_acquire or not self.lease.is_free:
                return
            if self._claim(cancel, working):
                return

    def write(self, cancel: Cancellation, *, working: bool) -> bool:
        """Renew it ourselves, which fails any release that began before we claimed our shards."""
        for attempt in range(_TRIES):
            if attempt or self.lease.version is None:
                self._read(cancel, working)
            if not self.lease.ours:
                return False
            if self._claim(cancel, working):
                return True
        return False

    def release(self, deadline: Callable[[], float], no_shard_is_held: Callable[[], bool]) -> None:
        """The order matters. Whoever claims a shard too late to be found writes this Lease before working."""
        for _ in range(_TRIES):
            self.lease.read(deadline(), None)
            if not self.lease.ours or not no_shard_is_held() or self.lease.vacate(deadline()):
                return

    def _is_fresh(self) -> bool:
        config = self._config
        age = clock.now() - (self.held_until - config.renew_deadline)
        oldest = min(1.5 * config.retry_period, config.renew_deadline - 3 * config.retry_period)
        return self.lease.version is not None and age <= oldest

    def _read(self, cancel: Cancellation, working: bool) -> None:
        lease, sent_at, deadline = self.lease, clock.now(), self._deadline(working)
        lease.read(deadline, cancel, holding=working and deadline <= self.held_until)
        (before, asked_at), self._last_seen = self._last_seen, (lease.record, sent_at)
        lasts_long_enough = (lease.record.get("leaseDurationSeconds") or 0) >= self._config.lease_duration
        if not lease.ours:
            self.held_until = 0.0
        elif lease.record != before and lasts_long_enough:
            # We do not know when it was renewed, only that it was after we last asked.
            self.held_until = max(self.held_until, asked_at + self._config.renew_deadline)

    def _claim(self, cancel: Cancellation, working: bool) -> bool:
        sent_at = clock.now()
        if not self.lease.claim(self._deadline(working), cancel):
            return False
        self._last_seen = self.lease.record, sent_at
        self.held_until = sent_at + self._config.renew_deadline
        return True

    def _deadline(self, working: bool) -> float:
        return self._config.deadline(self.held_until if working else 0.0)
