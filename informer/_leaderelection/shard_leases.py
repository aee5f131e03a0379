"""One shard, as one replica has it: its Lease and its Terms. For one thread at a time.

What replicas of all versions must agree on. Everything here is a stored format, and never changes.

What one replica is set up with, and the times that follow from that.

The Lease `<name>`, which all the replicas of one layout hold together. For one thread.

It keeps a LeaderElector of that name, or replicas that map keys to shards in another way, from working at
the same time as these.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from informer._leaderelection.candidate import LeaseConfig
from informer._leaderelection.lease import Lease
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.term import ShardTerm

GROUP_LABEL = "kube-informer/shards"  # on the Leases of shards and members
LAYOUT_ANNOTATION = "kube-informer/layout"  # on a member's Lease: the layout that it works in
# On a member's Lease: how often it has asked for its share. At "0" it is not given one.
ASKS_ANNOTATION = "kube-informer/asks"

MOST_SHARDS = 256
LONGEST_NAME = 253 - len("-member-") - 16


def shard_of(key: str, count: int, by: str) -> int:
    text = key if by == "key" else key.partition("/")[0]
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "big") % count


def layout_holder(count: int, by: str) -> str:
    return f"shards:{count}:{by}"


def parse_layout(holder: str) -> tuple[int, str] | None:
    found = re.fullmatch(r"shards:([1-9][0-9]{0,2}):(.+)", holder)
    return None if found is None else (int(found[1]), found[2])


def shard_lease(name: str, shard: int) -> str:
    return f"{name}-shard-{shard}"


def shard_number(name: str, lease: str) -> int | None:
    """None if `lease` is not the name of a shard's Lease."""
    digits = lease.removeprefix(f"{name}-shard-")
    return int(digits) if digits.isdecimal() and shard_lease(name, int(digits)) == lease else None


def member_lease(name: str, identity: str) -> str:
    return f"{name}-member-{_digest(identity)}"


def is_member_lease(name: str, lease: str) -> bool:
    return lease[:-16] == f"{name}-member-"


def group_label(name: str) -> str:
    """A label's value has 63 characters at most."""
    return name if len(name) <= 63 else f"{name[:46]}-{_digest(name)}"


def group_selector(name: str) -> str:
    return f"{GROUP_LABEL}={group_label(name)}"


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class ShardsConfig(LeaseConfig):
    count: int
    by: str

    @property
    def layout(self) -> str:
        return layout_holder(self.count, self.by)

    @property
    def good_time(self) -> float:
        """Within this every live member renews its Lease, and notices a free shard even with no watch."""
        return 2 * self.retry_period

    def deadline(self, held_until: float = 0.0) -> float:
        """For a request. It leaves time to try again, so that one dead connection does not cost a term."""
        now = clock.now()
        deadline = now + max(self.retry_period, self.renew_deadline / 3)
        return min(deadline, held_until) if held_until > now else deadline

    def labelled_lease(self, name: str) -> Lease:
        lease = Lease(self.client.transport, self.namespace, name, self.identity, self.lease_duration)
        lease.marks["labels"] = {GROUP_LABEL: group_label(self.name)}
        return lease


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

    def keep(self, cancel: CancelScope, *, working: bool, may_acquire: bool) -> None:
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

    def write(self, cancel: CancelScope, *, working: bool) -> bool:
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

    def _read(self, cancel: CancelScope, working: bool) -> None:
        lease, sent_at, deadline = self.lease, clock.now(), self._deadline(working)
        lease.read(deadline, cancel, holding=working and deadline <= self.held_until)
        (before, asked_at), self._last_seen = self._last_seen, (lease.record, sent_at)
        lasts_long_enough = (lease.record.get("leaseDurationSeconds") or 0) >= self._config.lease_duration
        if not lease.ours:
            self.held_until = 0.0
        elif lease.record != before and lasts_long_enough:
            # We do not know when it was renewed, only that it was after we last asked.
            self.held_until = max(self.held_until, asked_at + self._config.renew_deadline)

    def _claim(self, cancel: CancelScope, working: bool) -> bool:
        sent_at = clock.now()
        if not self.lease.claim(self._deadline(working), cancel):
            return False
        self._last_seen = self.lease.record, sent_at
        self.held_until = sent_at + self._config.renew_deadline
        return True

    def _deadline(self, working: bool) -> float:
        return self._config.deadline(self.held_until if working else 0.0)


_DRAIN_SECONDS = 60.0


class Shard:
    def __init__(self, config: ShardsConfig, number: int) -> None:
        self.number = number
        self.lease = config.labelled_lease(shard_lease(config.name, number))
        self.term: ShardTerm | None = None
        self.held_until = 0.0
        self.giving_up = False  # it starts no more work, and is released once the last has left
        self.tried_at = -1.0  # when a request for it was last made
        self.has_failed = False  # in that request
        self.owed: set[Hashable] = set()  # the waiting deletes that the next holder may not know of
        self._owed_to: list[str] = []
        self._owed_until = 0.0
        self._config = config
        self._terms_at_work: list[ShardTerm] = []  # also those that are over

    @property
    def is_idle(self) -> bool:
        return all(term.is_idle for term in self._terms_at_work)

    @property
    def has_work_of_a_lost_term(self) -> bool:
        """Such work keeps the Lease from being released, whatever the present Term does."""
        return any(term is not self.term and not term.is_idle for term in self._terms_at_work)

    @property
    def awaits_a_term(self) -> bool:
        return self.term is None and self.lease.ours and not self.giving_up and clock.now() < self.held_until

    def begin(self, term: ShardTerm) -> None:
        self._terms_at_work = [each for each in self._terms_at_work if not each.is_idle] + [term]
        self.term, self._owed_to, self.owed = term, [], set()

    def may_move(self, deletes_owed: set[Hashable], members: list[str]) -> bool:
        """Whether a handover may be tried now. Deletes that the next holder cannot know of come first.

        A newcomer has not seen the deletes from before its start. It has also forgotten the deletes that
        waited here behind a long call, so the time allowed for those counts from the end of that call.
        """
        if members != self._owed_to or (self.term is not None and self.term.has_long_call):
            self.owed, self._owed_to, self._owed_until = deletes_owed, members, clock.after(_DRAIN_SECONDS)
        self.owed &= deletes_owed
        return not self.owed or clock.now() >= self._owed_until

    def cost_of_moving(self) -> tuple[int, ...]:
        """Sorts first the shards that can move soonest, and with the least harm."""
        term = self.term
        if term is None:
            return bool(self.owed), False, -self.number
        return bool(self.owed), True, not self.is_idle, not term.can_drain, not term.is_to_move, -self.number

    def hand_over(self) -> None:
        """Give the shard up once no work runs in it. Until then, `keep()` takes this back."""
        if self.term is not None:
            self.term.hand_over()
        elif self.is_idle:
            self.giving_up = True

    def keep(self) -> bool:
        """True if calls that a handover was holding back can now begin."""
        return self.term is not None and self.term.keep()

    def end_term(self) -> None:
        term, self.term = self.term, None
        if term is not None:
            term.end()
            term.close()

    def give_up(self) -> None:
        self.giving_up = True
        if self.term is not None:
            self.term.close()

    def renew(self, cancel: CancelScope) -> None:
        self._hold(cancel, may_acquire=False)

    def claim(self, cancel: CancelScope) -> None:
        self._hold(cancel, may_acquire=True)

    def release(self, deadline: float) -> None:
        self.held_until = 0.0
        self.lease.release(deadline)
        if self.lease.ours:  # it was deleted, so there was nothing to write to
            self.lease.observe_gone()

    def _hold(self, cancel: CancelScope, *, may_acquire: bool) -> None:
        config = self._config
        deadline = config.deadline(self.held_until)
        sent_at = self.lease.renew_or_acquire(deadline, cancel, self.held_until, lambda: may_acquire)
        if sent_at is not None:
            self.held_until = sent_at + config.renew_deadline
