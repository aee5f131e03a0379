"""Sharded replicas, each a process: how the work scales, what a move costs, and what idling does."""

from __future__ import annotations

import itertools
import re
import time
import uuid
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

from benchmarks.lab import Lab
from benchmarks.remote import Remote
from benchmarks.results import OURS, Table

_NAMESPACE = "sharded"
_WORKERS = 2
_RESYNC = 0.2


class _Fleet(ExitStack):
    def __init__(self, lab: Lab, count: int, resync: float | None = None) -> None:
        super().__init__()
        self.replicas: list[Remote] = []
        self._lab, self._count = lab, count
        self._options = {"name": f"bench-{uuid.uuid4()}", "count": count, "resync": resync}

    def grow_to(self, size: int) -> None:
        while len(self.replicas) < size:
            self.replicas.append(self.enter_context(self._lab.start(OURS, "configmaps", module="replica")))
            self.replicas[-1].call("join", namespace=_NAMESPACE, workers=_WORKERS, **self._options)
        self.settle()

    def settle(self) -> None:
        deadline = time.monotonic() + 60
        while (
            sum(held := [each.call("held") for each in self.replicas]) < self._count
            or max(held) > min(held) + 1
        ):
            if time.monotonic() > deadline:
                raise RuntimeError(f"the shares are still {held}")
            time.sleep(0.1)
        for each in self.replicas:
            each.call("settle")

    def seconds_for(self, work: str) -> float:
        """To reconcile every object once."""
        began = time.monotonic() + 0.3
        for each in self.replicas:
            each.call("begin", work=work, at=began)
        return float(max(each.call("end") for each in self.replicas)) - began


def shards(lab: Lab) -> Table:
    objects = lab.sizes.pods // 10
    table = Table(
        "Shards",
        f"{objects:,} ConfigMaps in 16 shards. Each replica is a process with {_WORKERS} workers and default "
        f"timings. To show pauses, every key is resynced each {_RESYNC} s, and that time is part of each.",
    )
    lab.server.send("POST", "/api/v1/namespaces", {"metadata": {"name": _NAMESPACE}})
    path = f"/api/v1/namespaces/{_NAMESPACE}/configmaps"
    lab.server.fill(
        "ConfigMaps", objects, lambda n: lab.server.send("POST", path, {"metadata": {"name": f"map-{n}"}})
    )
    _scaling(lab, table)
    for _ in lab.rounds():
        _moves(lab, table)
    return table


def _scaling(lab: Lab, table: Table) -> None:
    with _Fleet(lab, 16) as fleet:
        for size in (1, 2, 3, 4, 8):
            fleet.grow_to(size)
            replicas = f"{size} replica{'s' * (size > 1)}"
            for _ in range(lab.sizes.rounds):
                if size == 3:
                    _idle(lab, table, fleet)
                    continue
                table.add(f"wait {size}", f"All wait 20 ms, {replicas}, s", fleet.seconds_for("wait"))
                if size <= 2:
                    table.add(f"compute {size}", f"All compute, {replicas}, s", fleet.seconds_for("compute"))


def _lease_requests(lab: Lab) -> float:
    """By the server's count, which includes the renewal of its own Lease every 10 s."""
    metrics = lab.server.send("GET", "/metrics").decode()
    return sum(
        map(float, re.findall(r'^apiserver_request_total\{.*resource="leases".*\} (\S+)$', metrics, re.M))
    )


def _idle(lab: Lab, table: Table, fleet: _Fleet) -> None:
    requests, began = _lease_requests(lab), time.monotonic()
    cpu = [each.meter.cpu() for each in fleet.replicas]
    time.sleep(min(lab.sizes.idle_seconds, 10))
    seconds = time.monotonic() - began
    most = max(each.meter.cpu() - before for each, before in zip(fleet.replicas, cpu, strict=True))
    table.add(
        "requests", "3 idle replicas: requests a second in all", (_lease_requests(lab) - requests) / seconds
    )
    table.add("idle", "3 idle replicas: CPU of the busiest, % of a core", 100 * most / seconds)


def _moves(lab: Lab, table: Table) -> None:
    with _Fleet(lab, 16, _RESYNC) as fleet:
        fleet.grow_to(3)
        everyone, began = fleet.replicas, time.monotonic()
        for each in everyone:
            each.call("forget_pauses")
        fleet.grow_to(4)
        time.sleep(2 * _RESYNC)
        everyone[0].call("leave")
        fleet.replicas = everyone[1:]
        fleet.settle()
        time.sleep(2 * _RESYNC)
        spells: dict[str, list[Any]] = defaultdict(list)
        for place, each in enumerate(everyone):
            for key, shard, first, last, pause in each.call("spells"):
                if last > began:
                    spells[key].append((first, last, pause, place, shard))
    steps = [pair for each in spells.values() for pair in itertools.pairwise(sorted(each))]
    moved = max(after[0] - before[1] for before, after in steps)
    stayed = max(each[0][2] for each in spells.values() if len(each) == 1)
    interrupted = {before[4] for before, after in steps if before[3] == after[3]}
    table.add("moved", "A join and a leave: longest gap for a key that moves, ms", 1000 * moved)
    table.add("stayed", "A join and a leave: longest gap for a key that stays, ms", 1000 * stayed)
    table.add("interrupted", "A join and a leave: shards that stay, but get a new Term", len(interrupted))
