"""The members' Leases: who is there, and when this replica may ask for a share. For one thread.

They serve only for balance. So here, and nowhere else, times in a record are used: to tell how long a
member lived, from two readings of its own clock.

What one replica knows of the Leases of shards and members, from a watch or, failing that, from lists.

The watch's thread calls hear(). It shares only _news and _heard with the replica's thread, and each use of
those dicts is a single atomic step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from informer._leaderelection import shard_leases
from informer._leaderelection.candidate import IdentityInUse, origin_of
from informer._leaderelection.lease import Lease, Stored, list_leases
from informer._leaderelection.shard_leases import Shard, ShardsConfig
from informer._model.validation import is_at_least
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import log
from informer._runtime.retry import is_transient

# These are in units of lease_duration.
_LONGEST_PROBATION = 8
_FORGET_AFTER = 24  # by default more than the 5 minutes that a kubelet waits between restarts
_FIRST_REMINDER, _LATEST_REMINDER = 1, 16


@dataclass
class _Peer:
    lease: Lease
    has_moved: bool  # a Lease that has not been seen to change may be that of a process long dead
    layout: str | None = None
    asks: str = "0"

    @property
    def identity(self) -> str:
        return self.lease.record.get("holderIdentity") or ""


class Roster:
    def __init__(self, config: ShardsConfig) -> None:
        self.own_name = shard_leases.member_lease(config.name, config.identity)
        self.own = config.labelled_lease(self.own_name)
        self._config = config
        self._others: dict[str, _Peer] = {}
        self._has_listed = False
        self._held_until = 0.0
        self._joined_at = math.inf
        self._asks = 0
        self._short_since = math.inf
        self._reminder = _FIRST_REMINDER
        self._earlier_life: Mapping[str, Any] = {}  # the record of whoever had our identity before
        self._has_twin = False
        self._has_told_of_crash = False

    # What the others do

    def observe(self, name: str, stored: Stored | None, at: float, *, listed: bool = False) -> None:
        if name == self.own_name:
            return  # each renewal reads it
        if stored is None:
            self._others.pop(name, None)
            return
        if (member := self._others.get(name)) is None:
            member = self._others[name] = _Peer(self._config.labelled_lease(name), self._has_listed)
        before = member.lease.record
        (member.lease.observe if listed else member.lease.observe_if_newer)(stored, at)
        member.has_moved |= bool(before) and member.lease.record is not before
        annotations = member.lease.metadata.get("annotations") or {}
        member.layout = annotations.get(shard_leases.LAYOUT_ANNOTATION)
        member.asks = annotations.get(shard_leases.ASKS_ANNOTATION, "0")

    def listed(self, leases: Mapping[str, Stored], at: float) -> None:
        for name in self._others.keys() | leases.keys():
            self.observe(name, leases.get(name), at, listed=True)
        self._has_listed = True

    def alive(self, holders: Container[str]) -> dict[str, object]:
        """The other members of our layout, each with its ask, which is None if it has made none."""
        now, layout = clock.now(), self._config.layout
        return {
            each.identity: None if each.asks == "0" else (each.lease.record.get("acquireTime"), each.asks)
            for each in self._others.values()
            if each.layout == layout
            and now < each.lease.free_at
            and (each.has_moved or each.identity in holders)
        }

    def expiries(self) -> Iterable[float]:
        return (each.free_at for each in (self.own, *(member.lease for member in self._others.values())))

    def delete_one_long_dead(self, cancel: CancelScope) -> None:
        long_ago = clock.now() - _FORGET_AFTER * self._config.lease_duration
        for name, member in self._others.items():
            if member.lease.expires_at < long_ago:
                member.lease.delete(self._config.deadline(), cancel)
                del self._others[name]  # if it has changed, its next renewal brings it back
                return

    # Our own membership

    @property
    def is_member(self) -> bool:
        return self.own.ours

    @property
    def ask(self) -> int | None:
        return self._asks if self.is_member and self._asks else None

    def renew(self, cancel: CancelScope) -> None:
        """Or join. Raises IdentityInUse while another process renews the Lease of our identity."""
        config, before = self._config, self.own.record
        if not self.own.ours:
            self.own.read(config.deadline(), cancel)
            if self.own.version is None:  # no work hangs on it, so a deleted one need not expire first
                self.own = config.labelled_lease(self.own_name)
            if self.own.ours or self.own.is_free:
                self._earlier_life, self._has_twin = {} if self.own.ours else self.own.record, False
                self._joined_at = clock.now()
            else:
                self._has_twin |= bool(before) and self.own.record != before
        if self._has_twin:
            raise IdentityInUse(
                f"another process has the identity {config.identity!r} too, so this one takes no shards. "
                "Give each replica its own, or leave identity out"
            )
        if self.own.ours or self.own.is_free:
            annotations = {
                shard_leases.LAYOUT_ANNOTATION: config.layout,
                shard_leases.ASKS_ANNOTATION: str(self._asks),
            }
            self.own.marks["annotations"] = annotations
            deadline = config.deadline(self._held_until)
            if (
                sent_at := self.own.renew_or_acquire(deadline, cancel, self._held_until, lambda: True)
            ) is not None:
                self._held_until = sent_at + config.renew_deadline

    def leave(self, deadline: float) -> None:
        self._asks, self._joined_at, self._held_until = 0, math.inf, 0.0
        if self.own.maybe_ours and not self.own.ours:
            self.own.read(deadline, None)
        while self.own.ours and not self.own.delete(deadline, None):
            self.own.read(deadline, None)

    def should_ask(self, others_ask: bool, is_short: bool) -> bool:
        """Whether it is time to ask for a share, or to remind those who may have passed us over."""
        now = clock.now()
        if not self._asks:
            return not others_ask or now >= self._joined_at + self._probation()
        if not is_short:
            self._short_since, self._reminder = math.inf, _FIRST_REMINDER
        elif self._short_since == math.inf:
            self._short_since = now
        return (
            now >= self._short_since + self._config.good_time + self._reminder * self._config.lease_duration
        )

    def ask_for_a_share(self, cancel: CancelScope) -> None:
        if self._asks:
            before = self._reminder
            self._short_since, self._reminder = math.inf, min(2 * before, _LATEST_REMINDER)
            # To ask for what we cannot take would only make the others let go of it for a while.
            first_shard = shard_leases.shard_lease(self._config.name, 0)
            try:
                self._config.labelled_lease(first_shard).rehearse(self._config.deadline(), cancel)
            except Exception as error:
                if is_transient(error):
                    self._reminder = before
                raise
        self._asks += 1
        self.renew(cancel)

    def _probation(self) -> float:
        """A newcomer first shows that it stays: after a crash, for twice as long as it lasted then."""
        config, origin = self._config, origin_of(self._config.identity)
        if clock.now() < self._joined_at + config.good_time:  # too early to tell the dead from the living
            return config.good_time
        dead = [
            each.lease.record
            for each in self._others.values()
            if origin_of(each.identity) == origin and (not each.has_moved or each.lease.is_free)
        ]
        longest = _LONGEST_PROBATION * config.lease_duration
        lives = [life + config.retry_period for life in map(_lifetime, [*dead, self._earlier_life])]
        probation = min(2 * max((life for life in lives if life < 2 * longest), default=0), longest)
        if probation > config.good_time and not self._has_told_of_crash:
            self._has_told_of_crash = True
            log.info(
                "this replica crashed lately, so it waits for its share",
                lease=config.key,
                seconds=round(probation),
            )
        return probation


def _lifetime(record: Mapping[str, Any]) -> float:
    if not record.get("acquireTime") or not record.get("renewTime"):
        return math.inf
    began, ended = datetime.fromisoformat(record["acquireTime"]), datetime.fromisoformat(record["renewTime"])
    return (ended - began).total_seconds()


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
            if shard_leases.is_member_lease(self._config.name, name):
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

    def relist(self, deadline: float, cancel: CancelScope | None) -> None:
        config = self._config
        selector = shard_leases.group_selector(config.name)
        leases = list_leases(config.client.transport, config.namespace, selector, deadline, cancel)
        now = clock.now()
        members = {
            name: each for name, each in leases.items() if shard_leases.is_member_lease(config.name, name)
        }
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
        if (number := shard_leases.shard_number(self._config.name, name)) is None:
            return None
        if number not in self._every_shard:
            self._every_shard[number] = Shard(self._config, number)
        return self._every_shard[number]
