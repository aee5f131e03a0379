"""What one replica knows of the Leases of shards and members, from a watch or, failing that, from lists.

The watch's thread calls hear(). It shares only _news and _heard with the replica's thread, and each use of
those dicts is a single atomic step.
"""

from __future__ import annotations

from collections.abc import Callable

from informer._election.lease import Stored, list_leases
from informer._election.shards import formats
from informer._election.shards.roster import Roster
from informer._election.shards.settings import ShardsConfig
from informer._election.shards.shard import Shard
from informer._model.names import is_at_least
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation


class LeaseView:
    def __init__(self, config: ShardsConfig, wake: Callable[[], object]) -> None:
        self.shards = [Shard(config, number) for number in range(config.count)]
        self.roster = Roster(config)
        self.has_layout_news = False
        self._config = config
        self._wake = wake
        self._every_shard = dict(enumerate(self.shards))  # with those of layouts that had more
        self._news: dict[str, tuple[Stored, bool, float]] = {}
        self._heard: dict[str, tuple[str, object]] = {}  # the last version, and what a renewal leaves alone

    def hear(self, stored: Stored, gone: bool) -> None:
        """A mere renewal wakes nobody: with 100 replicas, there are 200 of them each second."""
        metadata, record = stored["metadata"], stored.get("spec") or {}
        name, gist = metadata["name"], (record.get("holderIdentity"), metadata.get("annotations"))
        _, gist_before = self._heard.get(name, ("", None))
        if gone:
            self._heard.pop(name, None)
        else:
            self._heard[name] = metadata["resourceVersion"], gist
        if name != self._config.name:
            self._news[name] = stored, gone, clock.now()
        if gone or gist != gist_before:
            self.has_layout_news |= name == self._config.name
            self._wake()

    def take_news(self) -> bool:
        """True if a Lease of ours has been deleted. Its renewal makes sure of that, and makes it anew."""
        ours_is_gone = False
        for name in list(self._news):
            stored, gone, at = self._news.pop(name)
            if formats.is_member_lease(self._config.name, name):
                self.roster.observe(name, None if gone else stored, at)
                ours_is_gone |= gone and name == self.roster.own_name
            elif (shard := self._shard(name)) is None:
                continue
            elif not gone:
                shard.lease.observe_if_newer(stored, at)
            elif shard.lease.ours:
                ours_is_gone = True
            elif not is_at_least(shard.lease.version, stored["metadata"]["resourceVersion"]):
                shard.lease.observe(stored, at)
                shard.lease.observe_gone()
        return ours_is_gone

    def is_behind(self) -> bool:
        """Whether the watch has yet to bring the last renewal of our own member Lease."""
        heard, _ = self._heard.get(self.roster.own_name, (None, None))
        return not is_at_least(heard, self.roster.own.version or "")

    def relist(self, deadline: float, cancel: Cancellation | None) -> None:
        config = self._config
        selector = formats.group_selector(config.name)
        leases = list_leases(config.client.transport, config.namespace, selector, deadline, cancel)
        now = clock.now()
        members = {name: each for name, each in leases.items() if formats.is_member_lease(config.name, name)}
        self.roster.listed(members, now)
        found = {shard: stored for name, stored in leases.items() if (shard := self._shard(name)) is not None}
        for shard in self._every_shard.values():
            if shard in found:
                shard.lease.observe(found[shard], now)
            elif not shard.lease.ours:
                shard.lease.observe_gone()

    def no_shard_is_held(self, deadline: float) -> bool:
        """By a consistent list. One that expires while the list is on its way may have been renewed."""
        sent_at = clock.now()
        self.relist(deadline, None)
        return all(shard.lease.free_at <= sent_at for shard in self._every_shard.values())

    def _shard(self, name: str) -> Shard | None:
        if (number := formats.shard_number(self._config.name, name)) is None:
            return None
        if number not in self._every_shard:
            self._every_shard[number] = Shard(self._config, number)
        return self._every_shard[number]
