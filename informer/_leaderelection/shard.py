"""One shard as one replica sees it: its Lease, its Terms, and whether it can be handed over.

A shard that this replica works on goes through these steps:

1. `claim` acquires the Lease, and `renew` keeps it.
2. `begin_term` lets work start.
3. `hand_over` closes the Term once no work runs in it, and `cancel_handover` takes that back. `give_up`
   closes the Term at once, and cannot be taken back.
4. When all work has ended, `end_term` and `release` leave the shard free for another replica.

There is no lock, because one thread at a time uses a Shard.
"""

from __future__ import annotations

from collections.abc import Hashable

from informer._leaderelection.shard_leases import ShardsConfig, shard_lease
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.term import ShardTerm

# A handover waits at most this many seconds for handlers and controllers to handle the pending deletes.
_LONGEST_WAIT_FOR_DELETES = 60.0


class Shard:
    def __init__(self, config: ShardsConfig, number: int) -> None:
        self.number = number
        self.lease = config.labelled_lease(shard_lease(config.name, number))
        self.term: ShardTerm | None = None
        self.held_until = 0.0  # No other replica can take the Lease before this moment.
        self.giving_up = False  # If true, no new work starts, and the Lease is released when the work ends.
        # `last_round` is the start of the retry period in which we last sent a request for the Lease.
        # `has_failed` says whether that request failed.
        self.last_round = -1.0
        self.has_failed = False
        # The delete events in this shard that have not been handled yet, and that the shard's next holder may
        # not have seen. They delay a handover.
        self.blocking_deletes: set[Hashable] = set()
        self._deletes_block_until = 0.0
        self._known_members: list[str] = []  # the members at the time when `blocking_deletes` was filled
        self._config = config
        self._terms_with_work: list[ShardTerm] = []  # the latest Term, and earlier ones that still had work

    @property
    def is_idle(self) -> bool:
        """Whether no work runs in the shard, under its present Term or under an earlier Term."""
        return all(term.is_idle for term in self._terms_with_work)

    @property
    def has_work_of_a_lost_term(self) -> bool:
        """Whether work from an earlier Term still runs. Such work prevents the release of the Lease."""
        return any(term is not self.term and not term.is_idle for term in self._terms_with_work)

    @property
    def needs_a_term(self) -> bool:
        return self.term is None and self.lease.ours and not self.giving_up and clock.now() < self.held_until

    def begin_term(self, term: ShardTerm) -> None:
        self._terms_with_work = [each for each in self._terms_with_work if not each.is_idle] + [term]
        self.term, self._known_members, self.blocking_deletes = term, [], set()

    def end_term(self) -> None:
        term, self.term = self.term, None
        if term is not None:
            term.end()
            term.close()

    # Handing over

    def may_move(self, pending_deletes: set[Hashable], members: list[str]) -> bool:
        """Whether a handover may begin, or must wait until this replica has handled some delete events.

        A new replica has not seen the deletes from before its start, so it could not handle them. So when the
        list of replicas in `members` changes, the deletes that are pending at that moment block the handover,
        for a limited time. The other replicas also forget a delete after a while. So while a long-running
        call keeps deletes waiting here, they block the handover too, and the time limit starts again.
        """
        if members != self._known_members or (self.term is not None and self.term.has_long_call):
            self.blocking_deletes, self._known_members = pending_deletes, members
            self._deletes_block_until = clock.after(_LONGEST_WAIT_FOR_DELETES)
        self.blocking_deletes &= pending_deletes
        return not self.blocking_deletes or clock.now() >= self._deletes_block_until

    def cost_of_moving(self) -> tuple[int, ...]:
        """A sort key that puts first the shards which can be handed over soonest, and with the least harm."""
        term, has_deletes = self.term, bool(self.blocking_deletes)
        if term is None:
            return has_deletes, False, -self.number
        return has_deletes, True, not self.is_idle, not term.can_drain, not term.is_to_move, -self.number

    def hand_over(self) -> None:
        """Give the shard up once no work runs in it. Until then, `cancel_handover` can take this back."""
        if self.term is not None:
            self.term.hand_over()
        elif self.is_idle:
            self.giving_up = True

    def cancel_handover(self) -> bool:
        """Returns True if the handover had paused the shard's calls, which can now begin again."""
        return self.term is not None and self.term.keep()

    def give_up(self) -> None:
        self.giving_up = True
        if self.term is not None:
            self.term.close()

    # Requests

    def renew(self, cancel: CancelScope) -> None:
        self._hold(cancel, may_acquire=False)

    def claim(self, cancel: CancelScope) -> None:
        self._hold(cancel, may_acquire=True)

    def release(self, deadline: float) -> None:
        self.held_until = 0.0
        self.lease.release(deadline)
        if self.lease.ours:  # The Lease has been deleted, so no release could be written. Drop our claim.
            self.lease.observe_deletion()

    def _hold(self, cancel: CancelScope, *, may_acquire: bool) -> None:
        deadline = self._config.request_deadline(self.held_until)
        if until := self.lease.renew_or_acquire(deadline, cancel, self.held_until, lambda: may_acquire):
            self.held_until = until
