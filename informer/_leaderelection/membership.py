"""The members' Leases, which say which replicas are alive and want shards.

1. A replica joins by creating a Lease of its own, which it renews in every round.
2. It first waits for a while, called its probation, so that a replica in a crash loop does not keep moving
   shards.
3. It then asks for a share, by raising the counter in the `asks` annotation of its Lease.
4. The others offer no more shards to a member that does not claim those it was offered (see balance.py). So a
   member that stays below its share asks again, at growing intervals.
5. A replica that stops deletes its Lease. The others delete a crashed replica's Lease, much later.

These Leases affect only the balance, and never safety. Only the replica's own thread uses this module.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from informer._leaderelection.candidate import IdentityInUse
from informer._leaderelection.lease import Lease, LeaseBody, without_random_suffix
from informer._leaderelection.shard_leases import (
    ASKS_ANNOTATION,
    LAYOUT_ANNOTATION,
    ShardsConfig,
    member_lease,
)
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import log
from informer._runtime.retry import is_transient

# The times below are multiples of lease_duration.
_LONGEST_PROBATION = 8
# The member Lease of a crashed replica is kept for this many lease durations after it expires. It tells the
# restarted replica how long it had run before the crash. By default the time is more than the 5 minutes that
# a kubelet waits between restarts.
_KEEP_EXPIRED_FOR = 24
# A replica that has fewer shards than its share waits at least and at most this many lease durations before
# it asks the others for its share again.
_FIRST_ASK_DELAY, _LONGEST_ASK_DELAY = 1, 16


@dataclass
class _Peer:
    """Another replica, as its member Lease shows it."""

    lease: Lease
    # Whether we have seen the Lease being created or renewed. If not, its replica may have died long ago.
    has_shown_life: bool

    @property
    def ask(self) -> object:
        """A value that changes each time that the replica asks for a share of the shards.

        It is None until the replica has asked for the first time.
        """
        count = self.lease.annotations.get(ASKS_ANNOTATION, "0")
        return None if count == "0" else (self.lease.record.get("acquireTime"), count)


class Membership:
    def __init__(self, config: ShardsConfig) -> None:
        self.own_name = member_lease(config.name, config.identity)
        self.own_lease = config.labelled_lease(self.own_name)
        self._config = config
        self._peers: dict[str, _Peer] = {}  # by the name of the Lease
        self._has_listed = False
        self._held_until = 0.0
        self._joined_at = math.inf
        self._ask_count = 0
        self._below_share_since = math.inf
        self._ask_delay = _FIRST_ASK_DELAY
        # The record that an earlier process with our identity had left in our Lease.
        self._previous_record: Mapping[str, Any] = {}
        self._identity_is_in_use = False
        self._has_logged_crash = False

    # The other members

    def observe(self, name: str, body: LeaseBody | None, seen_at: float, *, listed: bool = False) -> None:
        """Record a member's Lease from a watch event, or from a list. `body` is None if it was deleted."""
        if name == self.own_name:
            return  # `renew` keeps our own Lease up to date.
        if body is None:
            self._peers.pop(name, None)
            return
        if (peer := self._peers.get(name)) is None:
            peer = self._peers[name] = _Peer(self._config.labelled_lease(name), self._has_listed)
        before = peer.lease.record
        (peer.lease.observe if listed else peer.lease.observe_if_newer)(body, seen_at)
        peer.has_shown_life |= bool(before) and peer.lease.record is not before

    def observe_list(self, leases: Mapping[str, LeaseBody], seen_at: float) -> None:
        for name in self._peers.keys() | leases.keys():
            self.observe(name, leases.get(name), seen_at, listed=True)
        self._has_listed = True

    def live_peers(self, shard_holders: Container[str]) -> dict[str, object]:
        """The other live replicas that have the same `count` and `by` as we do, by identity.

        Each value changes whenever that replica asks for a share of the shards. It is None if the replica has
        not asked yet.
        """
        now, layout = clock.now(), self._config.layout
        return {
            peer.lease.named_holder: peer.ask
            for peer in self._peers.values()
            if peer.lease.annotations.get(LAYOUT_ANNOTATION) == layout
            and now < peer.lease.free_at
            and (peer.has_shown_life or peer.lease.named_holder in shard_holders)
        }

    def leases(self) -> list[Lease]:
        return [self.own_lease, *(peer.lease for peer in self._peers.values())]

    def delete_one_expired_lease(self, cancel: CancelScope) -> None:
        """Delete at most one member's Lease that expired long ago."""
        long_ago = clock.now() - _KEEP_EXPIRED_FOR * self._config.lease_duration
        for name, peer in self._peers.items():
            if peer.lease.expires_at < long_ago:
                peer.lease.delete(self._config.request_deadline(), cancel)
                # If the delete conflicted, the member is alive, and its next renewal adds it here again.
                del self._peers[name]
                return

    # Joining and leaving

    @property
    def is_member(self) -> bool:
        return self.own_lease.ours

    def renew(self, cancel: CancelScope) -> None:
        """Renew our member Lease, or acquire it if we have not joined yet.

        Raises IdentityInUse while another process with our identity keeps renewing that Lease.
        """
        config = self._config
        if not self.own_lease.ours:
            self._prepare_to_join(cancel)
        if self._identity_is_in_use:
            raise IdentityInUse(
                f"another process has the identity {config.identity!r} too, so this one takes no shards. "
                "Give each replica its own, or leave identity out"
            )
        if (lease := self.own_lease).ours or lease.is_free:
            annotations = {LAYOUT_ANNOTATION: config.layout, ASKS_ANNOTATION: str(self._ask_count)}
            lease.extra_metadata["annotations"] = annotations
            deadline = config.request_deadline(self._held_until)
            if until := lease.renew_or_acquire(deadline, cancel, self._held_until, lambda: True):
                self._held_until = until

    def _prepare_to_join(self, cancel: CancelScope) -> None:
        """Read our member Lease, to learn whether another process uses our identity, or has used it."""
        before = self.own_lease.record
        self.own_lease.read(self._config.request_deadline(), cancel)
        if self.own_lease.version is None:
            # Forget a deleted Lease, so that we need not wait for it to expire. No work depends on it.
            self.own_lease = self._config.labelled_lease(self.own_name)
        if (lease := self.own_lease).ours or lease.is_free:
            self._previous_record = {} if lease.ours else lease.record
            self._identity_is_in_use, self._joined_at = False, clock.now()
        elif before and lease.record != before:
            self._identity_is_in_use = True

    def leave(self, deadline: float) -> None:
        """Delete our member Lease, if we hold it."""
        self._ask_count, self._joined_at, self._held_until = 0, math.inf, 0.0
        lease = self.own_lease
        if lease.maybe_ours and not lease.ours:
            lease.read(deadline, None)
        while lease.ours and not lease.delete(deadline, None):
            lease.read(deadline, None)

    # Asking for a share

    @property
    def own_ask(self) -> int | None:
        """How often we have asked for a share. It is None if we have not asked, or are not a member."""
        return self._ask_count if self.is_member and self._ask_count else None

    def should_ask(self, others_have_asked: bool, is_below_share: bool) -> bool:
        """Whether it is time to ask for a share of the shards, for the first time or again.

        A replica that has just joined first waits for `_probation()` seconds, unless no other replica wants
        the shards. It asks again once it has been below its share for a while, because the others may have
        stopped offering it shards.
        """
        config, now = self._config, clock.now()
        if not self._ask_count:
            return not others_have_asked or now >= self._joined_at + self._probation()
        if not is_below_share:
            self._below_share_since, self._ask_delay = math.inf, _FIRST_ASK_DELAY
        elif self._below_share_since == math.inf:
            self._below_share_since = now
        return now >= self._below_share_since + config.response_time + self._ask_delay * config.lease_duration

    def ask_for_a_share(self, cancel: CancelScope) -> None:
        if self._ask_count:
            delay = self._ask_delay
            self._below_share_since, self._ask_delay = math.inf, min(2 * delay, _LONGEST_ASK_DELAY)
            try:
                # Check that we could claim a shard. Otherwise the others would release shards in vain.
                self._config.check_rights(cancel)
            except Exception as error:
                if is_transient(error):  # An outage is no reason to wait longer before the next ask.
                    self._ask_delay = delay
                raise
        self._ask_count += 1
        self.renew(cancel)

    def _probation(self) -> float:
        """How many seconds after joining this replica may first ask for a share.

        If the replica has crashed lately, the wait is twice as long as the replica had run before that crash,
        up to a limit. So a replica that keeps crashing soon after its start never gets shards.
        """
        config, own_host = self._config, without_random_suffix(self._config.identity)
        if clock.now() < self._joined_at + config.response_time:
            # Wait until every live replica has had time to renew its Lease. Before then we cannot tell which
            # Leases belong to crashed processes.
            return config.response_time
        crashed = [
            peer.lease.record
            for peer in self._peers.values()
            if without_random_suffix(peer.lease.named_holder) == own_host
            and (not peer.has_shown_life or peer.lease.is_free)
        ]
        longest = _LONGEST_PROBATION * config.lease_duration
        lives = [_lifetime(record) + config.retry_period for record in (*crashed, self._previous_record)]
        probation = min(2 * max((life for life in lives if life < 2 * longest), default=0), longest)
        if probation > config.response_time and not self._has_logged_crash:
            self._has_logged_crash = True
            fields = {"lease": config.key, "seconds": round(probation)}
            log.info("this replica crashed lately, so it waits for its share", **fields)
        return probation


def _lifetime(record: Mapping[str, Any]) -> float:
    """The seconds from a Lease's acquisition to its last renewal, or infinity if the record lacks a time.

    Both times come from the holder's own clock, so it does not matter whether that clock agrees with ours.
    """
    if not record.get("acquireTime") or not record.get("renewTime"):
        return math.inf
    began, ended = datetime.fromisoformat(record["acquireTime"]), datetime.fromisoformat(record["renewTime"])
    return (ended - began).total_seconds()
