"""Replica: all that one replica decides and asks of the server, turn by turn.

It has no thread, no socket and no time of its own, so a simulation can run hundreds. One thread takes the
turns. Others call begin_stop(), and read `terms`, `members`, `has_rights` and `trouble`.

What keeps a key from being worked on in two replicas:
- A shard's Term lasts only as long as both the shard's Lease and the layout's are known to be ours.
- It begins only after we have claimed the shard and then written the layout's Lease.
- A shard's Lease is released only when the work of all its Terms has left.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from informer._leaderelection import shard_leases
from informer._leaderelection.balance import Balancer, Plan
from informer._leaderelection.candidate import RELEASE_TIMEOUT, Trouble
from informer._leaderelection.membership import LeaseView
from informer._leaderelection.shard_leases import Layout, Shard, ShardsConfig
from informer._model.errors import InformerError, Unreachable
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.log import log
from informer._runtime.retry import retry_after
from informer._runtime.term import ShardTerm, Term

# Runs jobs that never raise, in any order or at once, and returns when all are done.
RunAll: TypeAlias = Callable[[Sequence[Callable[[], None]]], None]
DeletesOwed: TypeAlias = Callable[[int], set[Hashable]]  # in a shard, by its handlers and controllers

VERBS = '"get", "list", "watch", "create", "update" and "delete"'


class Replica:
    def __init__(
        self,
        config: ShardsConfig,
        run_all: RunAll,
        wake: Callable[[], object],
        announce: Callable[[], object],
        deletes_owed: DeletesOwed = lambda shard: set(),
    ) -> None:
        """`wake` asks for a turn. `announce` is called when `terms` changes or a pause is cut short."""
        self.terms: Mapping[int, ShardTerm] = {}
        self.members: list[str] = []
        self.has_rights = False
        self.stop_by: float | None = None
        self.is_over = False
        self.trouble = Trouble("sharding", config, VERBS)
        self.view = LeaseView(config, wake)
        self._config = config
        self._run_all = run_all
        self._wake = wake
        self._announce = announce
        self._deletes_owed = deletes_owed
        self._layout = Layout(config)
        self._roster = self.view.roster
        self._shards = self.view.shards
        self._balancer = Balancer(config.identity, config.count, config.good_time)
        self._cancel = CancelScope()
        self._errors: list[Exception] = []  # of this turn
        self._round_began = -math.inf  # each round renews every Lease once
        self._next_round = self._rest_until = 0.0
        self._next_expiry, self._listed_at = math.inf, -math.inf
        self._has_more_to_do = self._stands_by = False

    def begin_stop(self, stop_by: float) -> None:
        if self.stop_by is None:
            self.stop_by = stop_by
            terms = self.terms.values()
            for term in terms:
                term.close()
            if all(term.is_idle for term in terms):
                self._cancel.cancel()
            self._wake()

    def turn(self) -> float:
        """Do what is due, and return when the next turn is, unless `wake` is called before."""
        self._cancel, self._errors, self._has_more_to_do = CancelScope(), [], False
        now = clock.now()
        if self.view.take_news():
            self._next_round = min(self._next_round, now)
        if new_round := now >= max(self._next_round, self._rest_until):
            self._round_began, self._next_round = now, now + self._config.retry_period
        self._review_terms()
        try:
            if self.stop_by is not None:
                self._leave(new_round, self.stop_by)
            elif now >= self._rest_until:
                self._take_part(new_round)
        except Cancelled:
            self._has_more_to_do = True
        except Exception as error:
            self._errors.append(error)
            self._rest_until = self._next_round
        self._review_terms()
        if self._errors:
            self._rest_until = max(self._rest_until, clock.after(max(map(retry_after, self._errors))))
            self.trouble.failed(self._errors[0])
        elif new_round:
            self.trouble.recovered()
        return self._due(now)

    def end_terms(self) -> None:
        for shard in self._shards:
            shard.end_term()
        self.members = []
        self._publish()

    def _due(self, began: float) -> float:
        expiries = [self._layout.lease.free_at, *self._roster.expiries()]
        expiries += [shard.lease.free_at for shard in self._shards]
        self._next_expiry = min((each for each in expiries if each > began), default=math.inf)
        requests = began if self._has_more_to_do else min(self._next_round, self._next_expiry)
        ends = [min(self._shards[number].held_until, self._layout.held_until) for number in self.terms]
        return min(max(requests, self._rest_until), self.stop_by or math.inf, *ends)

    def _attempt(self, request: Callable[[], object]) -> bool:
        """For a request whose failure must not keep the others from being made."""
        try:
            request()
        except Cancelled:
            self._has_more_to_do = True
        except Exception as error:
            self._errors.append(error)
        else:
            return True
        return False

    # Taking part

    def _take_part(self, new_round: bool) -> None:
        if not self.has_rights:  # or it might take the layout's Lease from replicas that can work
            self._prove_rights()
        has_expiry = clock.now() >= self._next_expiry
        # It may only be our watch that has gone wrong. One list will do when many Leases expire in a row.
        if has_expiry and clock.now() >= self._listed_at + self._config.lease_duration:
            self._attempt(self._list)
        if look := new_round or has_expiry or self.view.has_layout_news:
            self._keep_layout()
        layout = self._layout.lease
        if layout.ours and look:
            self._keep_membership()
        elif not layout.ours and layout.holder is not None and self._roster.own.maybe_ours:
            self._attempt(lambda: self._roster.leave(self._config.deadline()))
        if layout.ours and self._roster.is_member:
            to_claim = self._balance()
        else:
            to_claim, self.members = [], []
            own = self._own_shards()
            if layout.ours:
                self._hand_over(own, len(own))
            else:
                self._give_up(own)
        self._tend_shards(to_claim)
        self._begin_terms()

    def _prove_rights(self) -> None:
        config = self._config
        self._list()
        config.labelled_lease(shard_leases.shard_lease(config.name, 0)).rehearse(
            config.deadline(), self._cancel
        )
        self.has_rights = True

    def _list(self) -> None:
        self.view.relist(self._config.deadline(), self._cancel)
        self._listed_at = clock.now()

    def _keep_layout(self) -> None:
        self.view.has_layout_news, was_working = False, bool(self.terms)
        self._layout.keep(self._cancel, working=was_working, may_acquire=self.stop_by is None)
        self._review_terms()
        lease, stood_by = self._layout.lease, self._stands_by
        self._stands_by = not lease.ours and lease.holder is not None
        self.view.has_layout_news |= was_working and not lease.ours and lease.is_free
        self._has_more_to_do |= self.view.has_layout_news
        if self._stands_by and not stood_by:
            fields = {"lease": self._config.key, "holder": lease.holder, "ours": self._config.layout}
            log.info("standing by while a leader or another layout of shards is at work", **fields)

    def _keep_membership(self) -> None:
        if not self._roster.is_member or self.view.is_behind():
            self._attempt(self._list)
        if self._attempt(lambda: self._roster.renew(self._cancel)):
            self._attempt(lambda: self._roster.delete_one_long_dead(self._cancel))

    def _balance(self) -> list[Shard]:
        """Give up what is above our share, and return what to claim."""
        plan, others_ask = self._plan()
        if self._roster.should_ask(others_ask, plan.surplus < 0):
            self._attempt(lambda: self._roster.ask_for_a_share(self._cancel))
            plan, _ = self._plan()
        self._review_terms()  # a Term may have closed itself during the requests of this turn
        own = self._own_shards()
        for shard in own:
            if shard.giving_up and shard.has_work_of_a_lost_term and shard.term is None:
                shard.giving_up = False  # it cannot be released yet, so it goes back to work
        kept = [shard for shard in own if not shard.giving_up]
        movable = []
        if (too_many := plan.surplus - (len(own) - len(kept))) > 0:
            movable = [each for each in kept if each.may_move(self._deletes_owed(each.number), self.members)]
        self._hand_over(movable, too_many)
        return [self._shards[number] for number in plan.claim]

    def _plan(self) -> tuple[Plan, bool]:
        now, me = clock.now(), self._config.identity
        free, holders = [], []
        for shard in self._shards:
            if shard.lease.ours or now < shard.lease.free_at:
                holders.append(shard.lease.record.get("holderIdentity") or "")
            else:
                free.append(shard.number)
        alive = self._roster.alive(set(holders))
        self.members = sorted({me, *alive})
        asks = {member: ask for member, ask in alive.items() if ask is not None}
        others_ask = bool(asks)
        if self._roster.ask is not None:
            asks[me] = self._roster.ask
        return self._balancer.plan(now, asks, holders, free), others_ask

    # Shards and their Terms

    def _own_shards(self) -> list[Shard]:
        return [shard for shard in self._shards if shard.lease.ours]

    def _hand_over(self, movable: list[Shard], count: int) -> None:
        """Try to hand over so many of these, and keep all others. Each turn chooses afresh."""
        ready = (shard for shard in movable if not shard.has_work_of_a_lost_term)
        chosen = sorted(ready, key=Shard.cost_of_moving)[:count]
        resumed = [shard for shard in self._own_shards() if shard not in chosen and shard.keep()]
        for shard in chosen:
            shard.hand_over()
        if resumed:
            self._announce()
        self._review_terms()

    def _give_up(self, shards: list[Shard]) -> None:
        for shard in shards:
            shard.give_up()
        self._review_terms()

    def _tend_shards(self, to_claim: list[Shard]) -> None:
        """Release, renew and claim. What cannot be begun soon is left, so that the layout gets its turn."""
        begin_by = clock.after(self._config.retry_period)

        def run(shard: Shard, request: Callable[[Shard], None]) -> None:
            if clock.now() >= begin_by:
                self._has_more_to_do = True
            else:
                shard.tried_at, shard.has_failed = (
                    self._round_began,
                    not self._attempt(lambda: request(shard)),
                )

        def may_try(shard: Shard) -> bool:
            return not shard.has_failed or shard.tried_at < self._round_began

        jobs = []
        for shard in sorted(filter(may_try, self._own_shards()), key=lambda each: each.held_until):
            if shard.giving_up and shard.term is None and shard.is_idle:
                jobs.append(functools.partial(run, shard, lambda it: it.release(self._config.deadline())))
            elif shard.tried_at < self._round_began:
                jobs.append(functools.partial(run, shard, lambda it: it.renew(self._cancel)))
        for shard in filter(may_try, to_claim):
            jobs.append(functools.partial(run, shard, lambda it: it.claim(self._cancel)))
        self._run_all(jobs)
        self._review_terms()

    def _begin_terms(self) -> None:
        claimed = [shard for shard in self._shards if shard.awaits_a_term]
        if not claimed or self.stop_by is not None:
            return
        if not self._layout.write(self._cancel, working=bool(self.terms)):
            self._has_more_to_do = self.view.has_layout_news = True
            return
        win = Term()
        for shard in claimed:
            shard.begin(ShardTerm(min(shard.held_until, self._layout.held_until), win, self._wake))
        log.info("gained shards", lease=self._config.key, shards=_listed(claimed))
        self._publish()
        if self.stop_by is not None:  # begin_stop came too early to see these
            self._give_up(claimed)

    def _review_terms(self) -> None:
        """Extend each Term as far as its two Leases allow, or end it."""
        handed_over, lost = [], []
        for shard in self._shards:
            if not shard.lease.ours:
                shard.held_until, shard.giving_up = 0.0, False
            if shard.term is None:
                continue
            until = min(shard.held_until, self._layout.held_until)
            has_closed_to_move = shard.term.is_to_move and not shard.term.is_open
            if not shard.term.extend(until) or clock.now() >= until:
                lost.append(shard)
            elif (shard.giving_up or has_closed_to_move) and shard.is_idle:
                shard.giving_up = True
                handed_over.append(shard)
                if has_closed_to_move and shard.owed:
                    log.warning(
                        "a shard moves with deletes that its next holder may never have seen",
                        lease=self._config.key,
                        shard=shard.number,
                        deletes=len(shard.owed),
                    )
        for shard in (*handed_over, *lost):
            shard.end_term()
        if handed_over:
            log.info("handing over shards", lease=self._config.key, shards=_listed(handed_over))
        if lost:
            fields = {"lease": self._config.key, "shards": _listed(lost)}
            log.warning("lost shards: a Lease was taken, or not renewed in time", **fields)
        if handed_over or lost:
            self._has_more_to_do = True
            self._publish()

    def _publish(self) -> None:
        self.terms = {shard.number: shard.term for shard in self._shards if shard.term is not None}
        self._announce()

    # Stopping

    def leave_now(self) -> None:
        """End every Term, and release the Leases of the shards in which no work runs."""
        self.is_over = True
        self.end_terms()
        self._release_all()

    def _leave(self, new_round: bool, stop_by: float) -> None:
        """Hand over each shard as its work ends, and keep the others' Leases meanwhile."""
        self._give_up(self._own_shards())
        if all(shard.is_idle for shard in self._shards) or clock.now() >= stop_by:
            self.leave_now()
        elif clock.now() >= self._rest_until:
            if new_round:
                self._keep_layout()
            self._attempt(lambda: self._roster.leave(self._config.deadline()))
            self._tend_shards([])

    def _release_all(self) -> None:
        errors: list[InformerError] = []

        def deadline() -> float:
            return clock.after(RELEASE_TIMEOUT)

        def attempt(request: Callable[[], object]) -> None:
            try:
                if not any(isinstance(error, Unreachable) for error in errors):
                    request()
            except InformerError as error:
                errors.append(error)

        def release(shard: Shard) -> None:
            attempt(lambda: shard.release(deadline()))

        attempt(lambda: self._roster.leave(deadline()))  # first, so that the others plan without us
        ours = [shard for shard in self._shards if shard.lease.ours or shard.lease.maybe_ours]
        busy = [shard for shard in ours if not shard.is_idle]
        self._run_all([functools.partial(release, shard) for shard in ours if shard not in busy])
        if busy:
            fields = {"lease": self._config.key, "shards": _listed(busy)}
            log.warning("work outlasted the stop, so its shards' Leases are left to expire", **fields)
        elif self._layout.lease.maybe_ours:
            attempt(lambda: self._layout.release(deadline, lambda: self.view.no_shard_is_held(deadline())))
        if errors:
            log.warning("Leases are left to expire", lease=self._config.key, error=str(errors[0]))


def _listed(shards: list[Shard]) -> str:
    return ",".join(str(shard.number) for shard in shards)
