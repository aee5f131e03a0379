"""What one replica is set up with, and the times that follow from that."""

from __future__ import annotations

from dataclasses import dataclass

from informer._election.config import LeaseConfig
from informer._election.lease import Lease
from informer._election.shards import formats
from informer._runtime import clock


@dataclass(frozen=True)
class ShardsConfig(LeaseConfig):
    count: int
    by: str

    @property
    def layout(self) -> str:
        return formats.layout_holder(self.count, self.by)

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
        lease.marks["labels"] = {formats.GROUP_LABEL: formats.group_label(self.name)}
        return lease
