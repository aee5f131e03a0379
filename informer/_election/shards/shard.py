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
        self.owed: set[Hashable] = set()  # deletes from before the latest member came
        self._owed_to: list[str] = []
        self._owed_until = 0.0
        self._config = config
        self._terms_at_work: list[ShardTerm] = []  # also those that are over

    @property
    def is_idle(self) -> bool:
        return all(term.is_idle for term in self._terms_at_work)

    @property
    def awaits_a_term(self) -> bool:
        return self.term is None and self.lease.ours and not self.giving_up and clock.now() < self.held_until

    def begin(self, term: ShardTerm) -> None:
        self._terms_at_work = [each for each in self._terms_at_work if not each.is_idle] + [term]
        self.term, self._owed_to = term, []

    def may_move(self, deletes_owed: set[Hashable], members: list[str]) -> bool:
        """A newcomer has not seen the deletes from before its start, so those are dealt with here first."""
        if members != self._owed_to:
            self.owed, self._owed_to, self._owed_until = deletes_owed, members, clock.after(_DRAIN_SECONDS)
        self.owed &= deletes_owed
        return not self.owed or clock.now() >= self._owed_until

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
