"""Decides which shards a replica should claim, and how many it should give up. It does no I/O.

1. Every member (a live replica) that has asked for a share of the shards gets an even share.
2. The free shards are offered to the members that are below their share, in the order of their names.
3. A member that leaves an offered shard unclaimed is "passed over": it is offered nothing until it asks
   again. Otherwise shards would be released again and again for a member that lives but cannot claim.
4. A shard that stays free even so is claimed by every replica, and the first write wins.

Each replica computes this by itself, and replicas that see the same Leases get the same plan. Replicas that
disagree only lose time. Safety does not depend on the plan, because a claim is a conditional write.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


def even_shares(count: int, members: Iterable[str], held: Mapping[str, int]) -> dict[str, int]:
    """Divide `count` shards evenly among `members`.

    The remainder goes first to the members that already hold an extra shard, so that the fewest shards move.
    """
    names = sorted(members)
    if not names:
        return {}
    least, remainder = divmod(count, len(names))
    names.sort(key=lambda name: held.get(name, 0) <= least)
    return {name: least + (place < remainder) for place, name in enumerate(names)}


@dataclass(frozen=True)
class Plan:
    claim: list[int]  # the free shards that this replica should claim
    surplus: int  # how many shards this replica holds above its share; negative if it is below its share


class Balancer:
    """Makes the plans of one replica. A member has `response_time` seconds to claim an offered shard."""

    def __init__(self, identity: str, count: int, response_time: float) -> None:
        self._identity = identity
        self._count = count
        self._response_time = response_time
        self._free_since: dict[int, float] = {}
        self._offered_since: dict[tuple[int, str], float] = {}  # by the shard and the member
        # For each member that left an offered shard unclaimed, and so gets no more offers: its value in
        # `asks` at that time, and how many shards it held.
        self._passed_over: dict[str, tuple[object, int]] = {}

    def plan(self, now: float, asks: Mapping[str, object], holders: Iterable[str], free: list[int]) -> Plan:
        """Decide which free shards this replica should claim, and how many shards it has too many.

        `asks` has each replica that wants a share, with a value that changes when the replica asks again.
        `holders` names the holder of each shard that is not `free`.
        """
        me, held = self._identity, Counter(holders)
        self._free_since = {shard: self._free_since.get(shard, now) for shard in free}
        # A member that left an offered shard unclaimed gets offers again once it has asked for a share again,
        # or has gained a shard.
        self._passed_over = {
            member: (ask, held_then)
            for member, (ask, held_then) in self._passed_over.items()
            if asks.get(member) == ask and held[member] <= held_then
        }
        offers, shares = self._make_offers(asks, held, free)
        ignored = (each for each in offers if now - self._offered_since.get(each, now) >= self._response_time)
        if late := {member for _, member in ignored if member != me}:
            self._passed_over.update({member: (asks[member], held[member]) for member in late})
            offers, shares = self._make_offers(asks, held, free)
        self._offered_since = {offer: self._offered_since.get(offer, now) for offer in offers}
        mine = {shard for shard, member in offers if member == me}
        overdue = {shard for shard in free if now - self._free_since[shard] >= 2 * self._response_time}
        return Plan(sorted(mine | overdue), held[me] - shares.get(me, held[me]))

    def _make_offers(
        self, asks: Mapping[str, object], held: Counter[str], free: list[int]
    ) -> tuple[list[tuple[int, str]], dict[str, int]]:
        """Returns the offers, each a free shard with the member that should claim it, and the shares.

        A member is "passed over" if it has left an offered shard unclaimed. If such a member is below its
        share, it keeps the shards that it has, and the other members divide the rest. If it is above its
        share, it is still expected to give up the excess. Otherwise the member that lacks those shards might
        never see a reason to ask for a share again.
        """
        left_out: set[str] = set()
        while True:
            to_divide = self._count - sum(held[member] for member in left_out)
            shares = even_shares(to_divide, asks.keys() - left_out, held)
            below_share = {member for member in self._passed_over if held[member] < shares.get(member, 0)}
            if not below_share:
                break
            left_out |= below_share
        takers = [member for member in sorted(shares) for _ in range(shares[member] - held[member])]
        return list(zip(free, takers, strict=False)), shares
