"""One shard, as one replica has it: its Lease and its Terms. For one thread at a time."""

from __future__ import annotations

from collections.abc import Hashable

from informer._election.shards import formats
from informer._election.shards.settings import ShardsConfig
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation
from informer._runtime.term import ShardTerm

_DRAIN_SECONDS = 60.0


class Shard:
    def __init__(self, config: ShardsConfig, number: int) -> None:
        self.number = number
        self.lease = config.labelled_lease(formats.shard_lease(config.name, number))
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

    def renew(self, cancel: Cancellation) -> None:
        self._hold(cancel, may_acquire=False)

    def claim(self, cancel: Cancellation) -> None:
        self._hold(cancel, may_acquire=True)

    def release(self, deadline: float) -> None:
        self.held_until = 0.0
        self.lease.release(deadline)
        if self.lease.ours:  # it was deleted, so there was nothing to write to
            self.lease.observe_gone()

    def _hold(self, cancel: Cancellation, *, may_acquire: bool) -> None:
        config = self._config
        deadline = config.deadline(self.held_until)
        sent_at = self.lease.renew_or_acquire(deadline, cancel, self.held_until, lambda: may_acquire)
        if sent_at is not None:
            self.held_until = sent_at + config.renew_deadline
