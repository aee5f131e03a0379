"""The layout's Lease, which all the replicas with the same `count` and `by` hold together.

A "layout" is a `count` and a `by`, which together map keys to shards. While the replicas hold this Lease, a
LeaderElector of the same name does no work. Nor do replicas with another layout, which would map the same key
to another shard.

1. Any replica acquires the Lease when it is free, and writes the layout as its holder.
2. Each replica reads the Lease in every round, and renews it unless another replica has just done so.
3. A replica that has claimed shards writes the Lease itself before it works on them.
4. A replica that stops reads the Lease, lists the shards, and releases the Lease if no shard is held.

A claim can come too late for the list of step 4. The write of step 3 then either makes that release conflict,
or fails because the release came first. So no shard is ever worked on under a released Lease.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from informer._leaderelection.lease import Lease
from informer._leaderelection.shard_leases import ShardsConfig
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope

# A write is tried this many times, because the renewals of other replicas can make it conflict.
_TRIES = 4


class Layout:
    """One replica's use of the Lease that all replicas with the same `count` and `by` hold together.

    In each method, `working` says whether this replica is working on any shard.
    """

    def __init__(self, config: ShardsConfig) -> None:
        self.lease = Lease(config, config.name, shared_identity=config.layout)
        self.held_until = 0.0  # The Lease is known to be ours until this moment, so no Term may last longer.
        self._config = config
        # The record as our last request showed it, and the moment at which that request was sent.
        self._last_seen: tuple[Mapping[str, Any], float] = {}, -math.inf

    def keep(self, cancel: CancelScope, *, working: bool, may_acquire: bool) -> None:
        """Acquire the Lease if it is free. If it is ours, renew it, unless another replica just did."""
        for _ in range(_TRIES):
            self._read(cancel, working)
            if self.lease.ours:
                if self._was_just_renewed():
                    return
            # The Lease is not ours. A replica that is working must end its shards' Terms before it acquires
            # the Lease again, because somebody else may have held the Lease in between.
            elif working or not may_acquire or not self.lease.is_free:
                return
            if self._claim(cancel, working):
                return

    def write(self, cancel: CancelScope, *, working: bool) -> bool:
        """Renew the Lease with a write of our own.

        If another replica is just releasing the Lease, this write makes that release fail with a conflict.

        Returns False if the Lease is no longer ours, or every try has conflicted.
        """
        for attempt in range(_TRIES):
            if attempt or self.lease.version is None:
                self._read(cancel, working)
            if not self.lease.ours:
                return False
            if self._claim(cancel, working):
                return True
        return False

    def release(self, deadline: Callable[[], float], no_shard_is_held: Callable[[], bool]) -> None:
        """Release the Lease if no replica holds a shard.

        The Lease must be read before the shards are checked. A replica that claims a shard after the check
        writes this Lease before it works, and that write makes our release conflict.
        """
        for _ in range(_TRIES):
            self.lease.read(deadline(), None)
            if not self.lease.ours or not no_shard_is_held() or self.lease.clear_holder(deadline()):
                return

    def _was_just_renewed(self) -> bool:
        """Whether the Lease was renewed so recently that this replica can skip its own renewal.

        A renewal is skipped only if at least three more retry periods remain before the deadline.
        """
        config = self._config
        age = clock.now() - (self.held_until - config.renew_deadline)
        max_age = min(1.5 * config.retry_period, config.renew_deadline - 3 * config.retry_period)
        return self.lease.version is not None and age <= max_age

    def _read(self, cancel: CancelScope, working: bool) -> None:
        """Read the Lease, and extend `held_until` if another replica has renewed it."""
        lease, sent_at, deadline = self.lease, clock.now(), self._deadline(working)
        lease.read(deadline, cancel, holding=working and deadline <= self.held_until)
        (previous_record, previous_sent_at), self._last_seen = self._last_seen, (lease.record, sent_at)
        lasts_long_enough = (lease.record.get("leaseDurationSeconds") or 0) >= self._config.lease_duration
        if not lease.ours:
            self.held_until = 0.0
        elif lease.record != previous_record and lasts_long_enough:
            # Another replica has renewed the Lease. We know only that it did so after our previous request
            # was sent, so count from that request.
            self.held_until = max(self.held_until, previous_sent_at + self._config.renew_deadline)

    def _claim(self, cancel: CancelScope, working: bool) -> bool:
        sent_at = clock.now()
        if not self.lease.claim(self._deadline(working), cancel):
            return False
        self._last_seen = self.lease.record, sent_at
        self.held_until = sent_at + self._config.renew_deadline
        return True

    def _deadline(self, working: bool) -> float:
        return self._config.request_deadline(self.held_until if working else 0.0)
