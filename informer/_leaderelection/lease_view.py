"""What one replica knows of the Leases of all shards and members.

1. The watches call `on_event` on their own thread. It stores the latest event of each Lease, and wakes the
   replica if the event is more than a renewal.
2. The replica calls `apply_events` on its thread, which updates each Shard and the Membership.
3. When the watch lags or is refused, the replica calls `relist` instead.

The two threads share only _pending, _last_watched and `layout_has_changed`. There is no lock, because each
use of those dicts is a single atomic step.
"""

from __future__ import annotations

from collections.abc import Callable

from informer._leaderelection.lease import LeaseBody, list_leases
from informer._leaderelection.membership import Membership
from informer._leaderelection.shard import Shard
from informer._leaderelection.shard_leases import ShardsConfig, group_selector, is_member_lease, shard_number
from informer._model.validation import is_at_least
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope


class LeaseView:
    def __init__(self, config: ShardsConfig, wake: Callable[[], object]) -> None:
        self.shards = [Shard(config, number) for number in range(config.count)]
        self.membership = Membership(config)
        # True if the watch has shown a change to the Lease that all replicas hold together. The replica then
        # reads that Lease in its next sync.
        self.layout_has_changed = False
        self._config = config
        self._wake = wake
        # All shards by number. This includes any with numbers beyond our `count`, whose Leases were made by
        # replicas with a greater `count`.
        self._all_shards = dict(enumerate(self.shards))
        # For each Lease, the latest event not yet applied: the Lease, whether it was deleted, and the time.
        self._pending: dict[str, tuple[LeaseBody, bool, float]] = {}
        # What the watch last showed of each Lease: the resourceVersion, and the holder and annotations.
        self._last_watched: dict[str, tuple[str, object]] = {}

    def on_event(self, body: LeaseBody, is_deleted: bool) -> None:
        """Store a watch event. A mere renewal does not wake the replica, as hundreds can come each second."""
        metadata, record = body["metadata"], body.get("spec") or {}
        name, state = metadata["name"], (record.get("holderIdentity"), metadata.get("annotations"))
        _, previous_state = self._last_watched.get(name, ("", None))
        if is_deleted:
            self._last_watched.pop(name, None)
        else:
            self._last_watched[name] = metadata["resourceVersion"], state
        is_layout = name == self._config.name
        if not is_layout:
            self._pending[name] = body, is_deleted, clock.now()
        if is_deleted or state != previous_state:
            if is_layout:
                self.layout_has_changed = True
            self._wake()

    def apply_events(self) -> bool:
        """Apply the stored watch events. Returns True if a Lease that this replica holds was deleted.

        The caller should then renew its Leases at once, which creates the deleted Lease again.
        """
        ours_was_deleted = False
        for name in list(self._pending):
            body, is_deleted, seen_at = self._pending.pop(name)
            if is_member_lease(self._config.name, name):
                self.membership.observe(name, None if is_deleted else body, seen_at)
                ours_was_deleted |= is_deleted and name == self.membership.own_name
            elif (shard := self._shard_of_lease(name)) is None:
                continue
            elif not is_deleted:
                shard.lease.observe_if_newer(body, seen_at)
            elif shard.lease.ours:
                ours_was_deleted = True
            elif not is_at_least(shard.lease.version, body["metadata"]["resourceVersion"]):
                shard.lease.observe(body, seen_at)
                shard.lease.observe_deletion()
        return ours_was_deleted

    def watch_is_behind(self) -> bool:
        """Whether the watch has yet to show the last renewal of the Lease that says this replica is alive."""
        version, _ = self._last_watched.get(self.membership.own_name, (None, None))
        return not is_at_least(version, self.membership.own_lease.version or "")

    def relist(self, deadline: float, cancel: CancelScope | None) -> None:
        group = self._config.name
        leases = list_leases(self._config, group_selector(group), deadline, cancel)
        now = clock.now()
        members = {name: body for name, body in leases.items() if is_member_lease(group, name)}
        self.membership.observe_list(members, now)
        listed = {self._shard_of_lease(name): body for name, body in leases.items()}
        for shard in self._all_shards.values():
            if shard in listed:
                shard.lease.observe(listed[shard], now)
            elif not shard.lease.ours:
                shard.lease.observe_deletion()

    def no_shard_is_held(self, deadline: float) -> bool:
        """List the Leases, and return whether every shard was free at the moment when the list was requested.

        A Lease that expires during the request counts as held, because the list may lack its latest renewal.
        """
        sent_at = clock.now()
        self.relist(deadline, None)
        return all(shard.lease.free_at <= sent_at for shard in self._all_shards.values())

    def _shard_of_lease(self, name: str) -> Shard | None:
        """The Shard whose Lease has that name, or None if the name is not that of a shard's Lease."""
        if (number := shard_number(self._config.name, name)) is None:
            return None
        if number not in self._all_shards:
            self._all_shards[number] = Shard(self._config, number)
        return self._all_shards[number]
