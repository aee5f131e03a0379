"""Who should take and give up which shards. No I/O, no clock, no thread.

Members that see the same Leases come to the same plan. Those that do not only lose time, as nothing here
bears on safety: a shard is taken by a conditional write to its Lease.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


def shares(count: int, members: Iterable[str], held: Mapping[str, int]) -> dict[str, int]:
    """Even shares. The remainder stays with those who have it, so that no more moves than must."""
    names = sorted(members)
    if not names:
        return {}
    least, remainder = divmod(count, len(names))
    names.sort(key=lambda name: held.get(name, 0) <= least)
    return {name: least + (place < remainder) for place, name in enumerate(names)}


@dataclass(frozen=True)
class Plan:
    claim: list[int]  # the free shards that this replica should take
    surplus: int  # how many it holds above its share; negative if it is owed some


class Balancer:
    """One replica's plans. It remembers who let a free shard lie, and leaves them out until they ask again.

    Otherwise a shard would go back and forth for as long as a member renews its Lease but takes nothing.
    """

    def __init__(self, me: str, count: int, good_time: float) -> None:
        self._me = me
        self._count = count
        self._good_time = good_time
        self._free_since: dict[int, float] = {}
        self._offers: dict[tuple[int, str], float] = {}  # since when a shard has been free for that member
        self._passed_over: dict[str, tuple[object, int]] = {}  # its ask and how many it held, at that time

    def plan(self, now: float, asks: Mapping[str, object], holders: Iterable[str], free: list[int]) -> Plan:
        """`asks` has the members that want a share, each with a value that changes when it asks anew."""
        held = Counter(holders)
        self._free_since = {shard: self._free_since.get(shard, now) for shard in free}
        self._passed_over = {
            member: (ask, had)
            for member, (ask, had) in self._passed_over.items()
            if asks.get(member) == ask and held[member] <= had
        }
        offers, share = self._offer(asks, held, free)
        late = {offer[1] for offer in offers if now - self._offers.get(offer, now) >= self._good_time}
        if late := late - {self._me}:
            self._passed_over.update({member: (asks[member], held[member]) for member in late})
            offers, share = self._offer(asks, held, free)
        self._offers = {offer: self._offers.get(offer, now) for offer in offers}
        mine = {shard for shard, member in offers if member == self._me}
        forsaken = {shard for shard, since in self._free_since.items() if now - since >= 2 * self._good_time}
        return Plan(sorted(mine | forsaken), held[self._me] - share.get(self._me, held[self._me]))

    def _offer(
        self, asks: Mapping[str, object], held: Counter[str], free: list[int]
    ) -> tuple[list[tuple[int, str]], dict[str, int]]:
        skipped: set[str] = set()
        while True:
            to_share = self._count - sum(held[member] for member in skipped)
            share = shares(to_share, asks.keys() - skipped, held)
            short = {member for member in self._passed_over if held[member] < share.get(member, 0)}
            if not short:
                break
            skipped |= short
        takers = [member for member in sorted(share) for _ in range(share[member] - held[member])]
        return list(zip(free, takers, strict=False)), share
