"""`informer shards`: shows which replica holds each shard, and how long ago each Lease was renewed."""

from __future__ import annotations

import json
import logging
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime

from informer._cli import terminal
from informer._cli.arguments import Options
from informer._leaderelection import shard_leases
from informer._leaderelection.lease import LEASES
from informer._model.errors import InformerError, NotFound
from informer._model.object import Object
from informer._model.validation import is_subdomain


@dataclass(frozen=True)
class _LeaseState:
    """Who holds one Lease, and how long ago it was renewed.

    The age compares this machine's clock with a time that the holder wrote, so clock skew can distort it.
    """

    holder: str | None = None
    renewed_seconds_ago: float | None = None
    expired: bool = False

    @classmethod
    def of(cls, lease: Object | None) -> _LeaseState:
        if lease is None or not (holder := lease.at("spec.holderIdentity")):
            return cls()
        if not (renewed := lease.at("spec.renewTime")):
            return cls(holder)
        age = max((datetime.now(UTC) - datetime.fromisoformat(renewed)).total_seconds(), 0)
        return cls(holder, round(age, 1), age > (lease.at("spec.leaseDurationSeconds") or 0))

    def to_json(self) -> dict[str, object]:
        return {"holder": self.holder, "renewedSecondsAgo": self.renewed_seconds_ago, "expired": self.expired}

    @property
    def renewed(self) -> str:
        if self.renewed_seconds_ago is None:
            return "-"
        return f"{terminal.age(int(self.renewed_seconds_ago))} ago" + " (expired)" * self.expired


def run(options: Options) -> int:
    name = options.name
    if not is_subdomain(name):
        raise ValueError(f"{name!r} cannot name a Lease: pass the name that was given to Shards")
    client = options.connect()
    namespace = options.namespace or client.namespace
    with terminal.library_log(logging.WARNING):
        leases = client.list(LEASES, namespace, label_selector=shard_leases.group_selector(name))
        try:
            layout = _LeaseState.of(client.get(LEASES, name, namespace))
        except NotFound:
            if not leases:
                raise InformerError(
                    f'there are no shards named "{name}" in namespace "{namespace}": check the name, and -n'
                ) from None
            layout = _LeaseState()
    count, by = shard_leases.parse_layout(layout.holder or "") or (0, None)
    found = {
        n: _LeaseState.of(each)
        for each in leases
        if (n := shard_leases.shard_number(name, each.name)) is not None
    }
    # If the number of shards was lowered, the Leases of the higher shards still exist. Those Leases are shown
    # only while they have a holder, or if the number of shards is unknown.
    numbers = {*range(count), *(number for number, each in found.items() if each.holder or not count)}
    shards = {number: found.get(number, _LeaseState()) for number in sorted(numbers)}
    members = sorted(
        (_LeaseState.of(each) for each in leases if shard_leases.is_member_lease(name, each.name)),
        key=lambda each: each.holder or "",
    )
    held = Counter(each.holder for each in shards.values())
    if options.output:
        report = {
            "layout": {**layout.to_json(), "count": count or None, "by": by},
            "shards": [{"shard": number, **each.to_json()} for number, each in shards.items()],
            "members": [{**each.to_json(), "shards": held[each.holder]} for each in members],
        }
        print(json.dumps(report, indent=2))
        return 0
    print(terminal.escape(f"{namespace}/{name}: {_describe_layout(layout, count, by)}"))
    if shards:
        rows = [[str(number), each.holder or "-", each.renewed] for number, each in shards.items()]
        print(f"\n{terminal.table([['SHARD', 'HOLDER', 'RENEWED'], *rows])}")
    if members:
        rows = [[each.holder or "-", str(held[each.holder]), each.renewed] for each in members]
        print(f"\n{terminal.table([['MEMBER', 'SHARDS', 'RENEWED'], *rows])}")
    return 0


def _describe_layout(layout: _LeaseState, count: int, by: str | None) -> str:
    if layout.holder is None:
        return "no replica is at work"
    if by is None:
        return f"not sharded, but led by {layout.holder}, renewed {layout.renewed}"
    return f"{count} shard{'s' * (count > 1)} by {by}, renewed {layout.renewed}"
