"""The shard protocol, as one replica runs it.

There are three kinds of Lease. All replicas hold the layout's Lease together, each replica holds a member
Lease of its own, and each shard has a Lease. A "round" begins every `retry_period`, and renews each once.

`sync()` runs at the start of each round, when a Lease expires, and when a watch or a Term wakes the replica:

1. Before its first write, the replica checks with dry runs that it has all the rights that it needs.
2. It acquires or renews the layout's Lease (layout.py). If a leader or another layout holds that Lease, the
   replica gives up its shards and its member Lease, and stands by.
3. It acquires or renews its member Lease, and in time asks for a share (membership.py).
4. It works out the shares (balance.py), and begins to hand over the shards above its own share (shard.py).
5. It releases the shards that it has handed over, renews its other shards, and claims free shards.
6. If it has claimed any shards, it writes the layout's Lease, and then begins a Term for each of them.

After `begin_stop()`, a sync closes all Terms, deletes the member Lease, and releases each shard as soon as
the work in that shard has ended. The last replica to stop also releases the layout's Lease.

Three invariants keep two replicas from working on one key:

- A shard's Term lasts only as long as both the shard's Lease and the layout's Lease are known to be ours.
- A Term begins only after we have claimed the shard, and then written the layout's Lease.
- A shard's Lease is released only when the work of all its Terms has ended.

A Replica has no thread and never sleeps, so a simulation can run hundreds. It has no lock either. One thread
calls `sync()`. Other threads call `begin_stop()`, and read `terms`, `members`, `has_rights` and `errors`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

from informer._leaderelection.balance import Balancer, Plan
from informer._leaderelection.candidate import LeaseErrors
from informer._leaderelection.layout import Layout
from informer._leaderelection.lease import RELEASE_TIMEOUT
from informer._leaderelection.lease_view import LeaseView
from informer._leaderelection.shard import Shard
from informer._leaderelection.shard_leases import ShardsConfig
from informer._model.errors import InformerError, Unreachable
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.log import log
from informer._runtime.retry import retry_after
from informer._runtime.term import ShardTerm, Term

_NEEDED_VERBS = '"get", "list", "watch", "create", "update" and "delete"'


class Replica:
    def __init__(
        self,
        config: ShardsConfig,
        run_all: Callable[[Sequence[Callable[[], None]]], None],
        wake: Callable[[], object],
        announce: Callable[[], object],
        pending_deletes: Callable[[int], set[Hashable]],
    ) -> None:
        """The caller supplies four functions:

        - `run_all(jobs)` runs the jobs in any order or concurrently, and returns when all have ended.
        - `wake()` makes the caller call `sync()` soon.
        - `announce()` tells handlers and controllers that `terms` has changed, or that calls which were held
          back for a handover may begin again.
        - `pending_deletes(shard)` gives the deletes in a shard that have yet to be handled.
        """
        self.terms: Mapping[int, ShardTerm] = {}  # This is replaced whole, because other threads read it.
        self.members: list[str] = []
        self.has_rights = False
        self.has_stopped = False
        self.errors = LeaseErrors("sharding", config, _NEEDED_VERBS)
        self.view = LeaseView(config, wake)
        self._config = config
        self._run_all = run_all
        self._wake = wake
        self._announce = announce
        self._pending_deletes = pending_deletes
        self._layout = Layout(config)
        self._membership = self.view.membership
        self._shards = self.view.shards
        self._balancer = Balancer(config.identity, config.count, config.response_time)
        self._is_standing_by = False
        self._stop_by: float | None = None

        self._round_began = -math.inf
        self._next_round = 0.0
        self._backoff_until = 0.0  # After a failure, no renewal or claim is sent before this moment.
        self._next_expiry = math.inf  # the next moment at which any of the Leases expires
        self._listed_at = -math.inf

        # Each sync resets these three.
        self._cancel = CancelScope()
        self._sync_errors: list[Exception] = []
        self._sync_again = False

    def sync(self) -> float:
        """Send the requests that are due, and update the Terms. Returns when the next sync is due."""
        self._cancel, self._sync_errors, self._sync_again = CancelScope(), [], False
        now = clock.now()
        if self.view.apply_events():
            self._next_round = min(self._next_round, now)
        if is_new_round := now >= max(self._next_round, self._backoff_until):
            self._round_began, self._next_round = now, now + self._config.retry_period
        self._update_terms()
        try:
            if self._stop_by is not None:
                self._sync_while_stopping(is_new_round, self._stop_by)
            elif now >= self._backoff_until:
                self._sync_while_running(is_new_round)
        except Cancelled:
            self._sync_again = True
        except Exception as error:
            self._sync_errors.append(error)
            self._backoff_until = self._next_round
        self._update_terms()
        if errors := self._sync_errors:
            self._backoff_until = max(self._backoff_until, clock.after(max(map(retry_after, errors))))
            self.errors.failed(errors[0])
        elif is_new_round:
            self.errors.recovered()
        return self._schedule_next_sync(now)

    def _schedule_next_sync(self, sync_began: float) -> float:
        """Return the first moment at which a request is due, a Term runs out, or the stop times out."""
        leases = [self._layout.lease, *self._membership.leases(), *(shard.lease for shard in self._shards)]
        expiries = (lease.free_at for lease in leases)
        self._next_expiry = min((each for each in expiries if each > sync_began), default=math.inf)
        next_request = sync_began if self._sync_again else min(self._next_round, self._next_expiry)
        term_ends = [self._term_deadline(self._shards[number]) for number in self.terms]
        return min(max(next_request, self._backoff_until), self._stop_by or math.inf, *term_ends)

    def _attempt(self, request: Callable[[], object]) -> bool:
        """Send a request whose failure is recorded but must not end the sync. Returns True on success."""
        try:
            request()
        except Cancelled:
            self._sync_again = True
        except Exception as error:
            self._sync_errors.append(error)
        else:
            return True
        return False

    def _own_shards(self) -> list[Shard]:
        return [shard for shard in self._shards if shard.lease.ours]

    # The steps of the protocol

    def _sync_while_running(self, is_new_round: bool) -> None:
        if not self.has_rights:
            # Check the account's rights before any write. Otherwise a replica that lacks a right could hold
            # the shared Lease, and so block the other replicas, or a LeaderElector of the same name.
            self._relist()
            self._config.check_rights(self._cancel)
            self.has_rights = True
        has_expiry = clock.now() >= self._next_expiry
        # A Lease may only seem to have expired because our watch has stalled, so list the Leases to be sure.
        # One list in each lease_duration is enough, even when many Leases expire in a row.
        if has_expiry and clock.now() >= self._listed_at + self._config.lease_duration:
            self._attempt(self._relist)

        layout_lease = self._layout.lease
        if is_new_round or has_expiry or self.view.layout_has_changed:
            self._keep_layout()
            if layout_lease.ours:
                self._keep_membership()
        if (
            not layout_lease.ours
            and layout_lease.holder is not None
            and self._membership.own_lease.maybe_ours
        ):
            self._leave_membership()

        if layout_lease.ours and self._membership.is_member:
            to_claim = self._balance()
        else:
            to_claim, self.members, own = [], [], self._own_shards()
            if layout_lease.ours:
                self._hand_over(own, len(own))
            else:
                self._give_up(own)
        self._write_shard_leases(to_claim)
        self._begin_terms()

    def _relist(self) -> None:
        self.view.relist(self._config.request_deadline(), self._cancel)
        self._listed_at = clock.now()

    def _keep_layout(self) -> None:
        """Acquire or renew the Lease that all replicas hold together. If it is lost, end all Terms."""
        self.view.layout_has_changed, was_working = False, bool(self.terms)
        self._layout.keep(self._cancel, working=was_working, may_acquire=self._stop_by is None)
        self._update_terms()
        lease, was_standing_by = self._layout.lease, self._is_standing_by
        if was_working and not lease.ours and lease.is_free:
            self.view.layout_has_changed = True  # The Terms have ended, so we may now acquire the Lease.
        self._sync_again |= self.view.layout_has_changed
        self._is_standing_by = not lease.ours and lease.holder is not None
        if self._is_standing_by and not was_standing_by:
            fields = {"lease": self._config.key, "holder": lease.holder, "ours": self._config.layout}
            log.info("standing by while a leader or another layout of shards is at work", **fields)

    def _keep_membership(self) -> None:
        if not self._membership.is_member or self.view.watch_is_behind():
            self._attempt(self._relist)
        if self._attempt(lambda: self._membership.renew(self._cancel)):
            self._attempt(lambda: self._membership.delete_one_expired_lease(self._cancel))

    def _leave_membership(self) -> None:
        self._attempt(lambda: self._membership.leave(self._config.request_deadline()))

    def _balance(self) -> list[Shard]:
        """Begin to hand over the shards above our share. Returns the free shards that we should claim."""
        plan, others_have_asked = self._plan()
        if self._membership.should_ask(others_have_asked, is_below_share=plan.surplus < 0):
            self._attempt(lambda: self._membership.ask_for_a_share(self._cancel))
            plan, _ = self._plan()
        self._update_terms()  # A Term may have closed itself for a handover while we were sending requests.
        own = self._own_shards()
        for shard in own:
            if shard.giving_up and shard.has_work_of_a_lost_term and shard.term is None:
                # Work from an earlier Term prevents the release of the Lease. So keep the shard, and let it
                # have a new Term.
                shard.giving_up = False
        kept = [shard for shard in own if not shard.giving_up]
        movable = []
        if (excess := plan.surplus - (len(own) - len(kept))) > 0:
            movable = [
                each for each in kept if each.may_move(self._pending_deletes(each.number), self.members)
            ]
        self._hand_over(movable, excess)
        return [self._shards[number] for number in plan.claim]

    def _plan(self) -> tuple[Plan, bool]:
        """Update `members`, and work out which shards to claim and how many to give up.

        Returns that Plan, and whether any other replica has asked for a share of the shards.
        """
        now, me = clock.now(), self._config.identity
        free, holders = [], []
        for shard in self._shards:
            if shard.lease.ours or now < shard.lease.free_at:
                holders.append(shard.lease.named_holder)
            else:
                free.append(shard.number)
        peers = self._membership.live_peers(set(holders))
        self.members = sorted({me, *peers})
        asks = {member: ask for member, ask in peers.items() if ask is not None}
        others_have_asked = bool(asks)
        if self._membership.own_ask is not None:
            asks[me] = self._membership.own_ask
        return self._balancer.plan(now, asks, holders, free), others_have_asked

    def _hand_over(self, movable: list[Shard], count: int) -> None:
        """Begin to hand over up to `count` of the `movable` shards, and cancel every other handover."""
        releasable = (shard for shard in movable if not shard.has_work_of_a_lost_term)
        chosen = sorted(releasable, key=Shard.cost_of_moving)[:count]
        resumed = [shard for shard in self._own_shards() if shard not in chosen and shard.cancel_handover()]
        for shard in chosen:
            shard.hand_over()
        if resumed:
            self._announce()
        self._update_terms()

    def _give_up(self, shards: list[Shard]) -> None:
        """Let no new work start in these shards. Each is released once its running work has ended."""
        for shard in shards:
            shard.give_up()
        self._update_terms()

    def _write_shard_leases(self, to_claim: list[Shard]) -> None:
        """Release the shards that we have given up, renew our other shards, and claim those in `to_claim`.

        A request that cannot begin within one `retry_period` is left for the next sync. Otherwise slow
        requests for many shards could delay the renewal of the Lease that all replicas hold together, without
        which no shard may be worked on.
        """
        begin_by = clock.after(self._config.retry_period)

        def send(shard: Shard, request: Callable[[], None]) -> None:
            if clock.now() >= begin_by:
                self._sync_again = True
            else:
                shard.has_failed = not self._attempt(request)
                shard.last_round = self._round_began

        def release(shard: Shard) -> None:
            shard.release(self._config.request_deadline())

        def may_try(shard: Shard) -> bool:
            """A shard whose request has failed is not tried again until the next `retry_period` begins."""
            return not shard.has_failed or shard.last_round < self._round_began

        requests: list[tuple[Shard, Callable[[], None]]] = []
        for shard in sorted(filter(may_try, self._own_shards()), key=lambda each: each.held_until):
            if shard.giving_up and shard.term is None and shard.is_idle:
                requests.append((shard, partial(release, shard)))
            elif shard.last_round < self._round_began:
                requests.append((shard, partial(shard.renew, self._cancel)))
        requests += [(shard, partial(shard.claim, self._cancel)) for shard in filter(may_try, to_claim)]
        self._run_all([partial(send, shard, request) for shard, request in requests])
        self._update_terms()

    # Terms

    def _term_deadline(self, shard: Shard) -> float:
        return min(shard.held_until, self._layout.held_until)

    def _begin_terms(self) -> None:
        """Begin a Term for each shard that we have claimed, and that has no Term yet.

        The Lease that all replicas hold together is written first, so that no other replica can release it.
        """
        claimed = [shard for shard in self._shards if shard.needs_a_term]
        if not claimed or self._stop_by is not None:
            return
        if not self._layout.write(self._cancel, working=bool(self.terms)):
            self._sync_again = self.view.layout_has_changed = True
            return
        # The shards that are gained together share this object. A cache is then checked against the server
        # once for all of them, and not once for each.
        win = Term()
        for shard in claimed:
            shard.begin_term(ShardTerm(self._term_deadline(shard), win, self._wake))
        log.info("gained shards", lease=self._config.key, shards=_numbers(claimed))
        self._publish_terms()
        if self._stop_by is not None:  # A stop has just begun on another thread, and missed these Terms.
            self._give_up(claimed)

    def _update_terms(self) -> None:
        """Extend each shard's Term, and end the Terms of the shards that are lost or handed over.

        A Term lasts only while both its shard's Lease and the Lease that all replicas share are ours.
        """
        handed_over, lost = [], []
        for shard in self._shards:
            if not shard.lease.ours:
                shard.held_until, shard.giving_up = 0.0, False
            if shard.term is None:
                continue
            deadline = self._term_deadline(shard)
            has_closed_to_move = shard.term.is_to_move and not shard.term.is_open
            if not shard.term.extend(deadline) or clock.now() >= deadline:
                lost.append(shard)
            elif (shard.giving_up or has_closed_to_move) and shard.is_idle:
                shard.giving_up = True
                handed_over.append(shard)
                if has_closed_to_move and shard.blocking_deletes:
                    log.warning(
                        "a shard moves with deletes that its next holder may never have seen",
                        lease=self._config.key,
                        shard=shard.number,
                        deletes=len(shard.blocking_deletes),
                    )
        for shard in (*handed_over, *lost):
            shard.end_term()
        if handed_over:
            log.info("handing over shards", lease=self._config.key, shards=_numbers(handed_over))
        if lost:
            fields = {"lease": self._config.key, "shards": _numbers(lost)}
            log.warning("lost shards: a Lease was taken, or not renewed in time", **fields)
        if handed_over or lost:
            self._sync_again = True
            self._publish_terms()

    def end_terms(self) -> None:
        for shard in self._shards:
            shard.end_term()
        self.members = []
        self._publish_terms()

    def _publish_terms(self) -> None:
        self.terms = {shard.number: shard.term for shard in self._shards if shard.term is not None}
        self._announce()

    # Stopping

    def begin_stop(self, stop_by: float) -> None:
        """Let no new work start, and give the running work until `stop_by`. Any thread may call this."""
        if self._stop_by is None:
            self._stop_by = stop_by
            terms = self.terms.values()
            for term in terms:
                term.close()
            if all(term.is_idle for term in terms):
                # No running work needs a Lease renewed, so cancel any request under way, which may be slow.
                self._cancel.cancel()
            self._wake()

    def _sync_while_stopping(self, is_new_round: bool, stop_by: float) -> None:
        """Release each shard whose work has ended, and go on renewing the shards in which work still runs."""
        self._give_up(self._own_shards())
        if all(shard.is_idle for shard in self._shards) or clock.now() >= stop_by:
            self.finish_stop()
        elif clock.now() >= self._backoff_until:
            if is_new_round:
                self._keep_layout()
            self._leave_membership()
            self._write_shard_leases([])

    def finish_stop(self) -> None:
        """End every Term, and release our Leases. A shard in which work still runs is left to expire."""
        self.has_stopped = True
        self.end_terms()
        errors: list[InformerError] = []
        deadline = partial(clock.after, RELEASE_TIMEOUT)

        def attempt(request: Callable[[], object]) -> None:
            """Once the server has been unreachable, skip the other requests, so that the stop is prompt."""
            try:
                if not any(isinstance(error, Unreachable) for error in errors):
                    request()
            except InformerError as error:
                errors.append(error)

        def release(shard: Shard) -> None:
            attempt(lambda: shard.release(deadline()))

        # Delete the member Lease first, so that the others do not offer the released shards back to us.
        attempt(lambda: self._membership.leave(deadline()))
        ours = [shard for shard in self._shards if shard.lease.ours or shard.lease.maybe_ours]
        busy = [shard for shard in ours if not shard.is_idle]
        self._run_all([partial(release, shard) for shard in ours if shard not in busy])
        if busy:
            fields = {"lease": self._config.key, "shards": _numbers(busy)}
            log.warning("work outlasted the stop, so its shards' Leases are left to expire", **fields)
        elif self._layout.lease.maybe_ours:
            attempt(lambda: self._layout.release(deadline, lambda: self.view.no_shard_is_held(deadline())))
        if errors:
            log.warning("Leases are left to expire", lease=self._config.key, error=str(errors[0]))


def _numbers(shards: list[Shard]) -> str:
    return ",".join(str(shard.number) for shard in shards)
