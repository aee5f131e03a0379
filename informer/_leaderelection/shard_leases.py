"""The names, labels and annotations of the Leases that Shards use, and the settings of a replica.

    <name>                   The layout's Lease. Its holder is the layout, such as "shards:16:key".
    <name>-shard-<n>         A shard's Lease. Its holder is the replica that works on that shard.
    <name>-member-<digest>   A member's Lease, which shows that one replica is alive.

All of these, and the hash that maps a key to its shard, are stored formats. They must never change, because
replicas of different versions run together during a rolling update.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from hashlib import blake2b

from informer._leaderelection.lease import Lease, LeaseConfig
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope

GROUP_LABEL = "kube-informer/shards"  # The Leases of shards and of members have this label.
# On a replica's member Lease, this gives the replica's `count` and `by`, in the form "shards:16:key".
LAYOUT_ANNOTATION = "kube-informer/layout"
# On a replica's member Lease, this counts how often the replica has asked for a share of the shards. At "0"
# the replica is given no shards.
ASKS_ANNOTATION = "kube-informer/asks"

MOST_SHARDS = 256
_DIGEST_LENGTH = 16
LONGEST_NAME = 253 - len("-member-") - _DIGEST_LENGTH


def shard_of(key: str, count: int, by: str) -> int:
    text = key if by == "key" else key.partition("/")[0]
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "big") % count


def parse_layout(holder: str) -> tuple[int, str] | None:
    """The `count` and `by` in a holder such as "shards:16:key". Returns None for any other holder."""
    found = re.fullmatch(r"shards:([1-9][0-9]{0,2}):(.+)", holder)
    return None if found is None else (int(found[1]), found[2])


def shard_lease(name: str, shard: int) -> str:
    return f"{name}-shard-{shard}"


def shard_number(name: str, lease: str) -> int | None:
    """The n in the Lease name "<name>-shard-<n>". Returns None if `lease` does not have that form."""
    digits = lease.removeprefix(f"{name}-shard-")
    return int(digits) if digits.isdecimal() and shard_lease(name, int(digits)) == lease else None


def member_lease(name: str, identity: str) -> str:
    return f"{name}-member-{_digest(identity)}"


def is_member_lease(name: str, lease: str) -> bool:
    return lease[:-_DIGEST_LENGTH] == f"{name}-member-"


def group_label(name: str) -> str:
    """Return `name` as the value of a label. A name of over 63 characters is cut, and given a digest."""
    return name if len(name) <= 63 else f"{name[:46]}-{_digest(name)}"


def group_selector(name: str) -> str:
    return f"{GROUP_LABEL}={group_label(name)}"


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=_DIGEST_LENGTH // 2).hexdigest()


@dataclass(frozen=True)
class ShardsConfig(LeaseConfig):
    count: int
    by: str

    @property
    def layout(self) -> str:
        """How keys are mapped to shards, such as "shards:16:key".

        The replicas write this as the holder of the Lease that they all hold together.
        """
        return f"shards:{self.count}:{self.by}"

    @property
    def response_time(self) -> float:
        """The time in which a healthy member renews its Lease and notices a free shard, even by polling."""
        return 2 * self.retry_period

    def request_deadline(self, held_until: float = 0.0) -> float:
        """The deadline for a request that is sent now. It is no later than a `held_until` in the future.

        It is well short of `renew_deadline`, so that there is time to retry after a dead connection.
        """
        now = clock.now()
        deadline = now + max(self.retry_period, self.renew_deadline / 3)
        return min(deadline, held_until) if held_until > now else deadline

    def labelled_lease(self, name: str) -> Lease:
        """A Lease for a shard or a member, whose writes add the label by which replicas list and watch it."""
        lease = Lease(self, name)
        lease.extra_metadata["labels"] = {GROUP_LABEL: group_label(self.name)}
        return lease

    def check_rights(self, cancel: CancelScope) -> None:
        """Raise unless dry runs show that this account may write the Lease of a shard."""
        self.labelled_lease(shard_lease(self.name, 0)).check_rights(self.request_deadline(), cancel)
