"""What a change costs on its way to a handler, and how long it takes."""

from __future__ import annotations

import itertools
import statistics
import time
import uuid

from benchmarks import client_go
from benchmarks.data import NAMESPACES
from benchmarks.lab import Lab
from benchmarks.meter import Meter
from benchmarks.remote import Remote
from benchmarks.results import CLIENT_GO, OURS, Table


def write(lab: Lab) -> list[float]:
    """Change Pods one after another, and return when each request was sent."""
    sent = []
    for name in itertools.islice(itertools.cycle(lab.server.few_pods), lab.sizes.events):
        patch = {"metadata": {"annotations": {"touched": uuid.uuid4().hex[:8]}}}
        sent.append(time.monotonic())
        lab.server.send("PATCH", f"/api/v1/namespaces/{NAMESPACES[0]}/pods/{name}", patch)
    return sent


def one_round(lab: Lab, meter: Meter, remote: Remote | None, *, backlog: bool) -> tuple[float, list[float]]:
    """The CPU for each event in µs, and each one's delay in ms. client-go has no `remote` to ask."""
    if remote:
        remote.call("expect", count=lab.sizes.events)
    with meter.measuring() as usage:
        if backlog:
            with meter.paused():
                sent = write(lab)
        else:
            sent = write(lab)
        if remote:
            remote.call("wait")
    delays = [(b - a) * 1e3 for a, b in zip(sent, remote.call("arrivals"), strict=True)] if remote else []
    return usage.cpu / len(sent) * 1e6, delays


def _measure(lab: Lab, table: Table, name: str, meter: Meter, remote: Remote | None) -> None:
    single, delays = one_round(lab, meter, remote, backlog=False)
    burst, _ = one_round(lab, meter, remote, backlog=True)
    table.add("single", "CPU for each event, one at a time, µs", single, name)
    table.add("burst", "CPU for each event, in a burst, µs", burst, name)
    if delays:
        table.add("median", "Write to handler, median, ms", statistics.median(delays), name)
        worst = statistics.quantiles(delays, n=100, method="inclusive")[-1]
        table.add("p99", "Write to handler, 99th percentile, ms", worst, name)


def events(lab: Lab) -> Table:
    count = len(lab.server.few_pods)
    table = Table(
        "Watch events", "The delay includes the server's work on the write: compare with the floor."
    )
    for _ in lab.rounds():
        for name in lab.pythons:
            with lab.start(name) as remote:
                remote.sync(count, namespace=NAMESPACES[0])
                _measure(lab, table, name, remote.meter, remote)
        if lab.with_peers:
            with client_go.running(lab.server.cluster) as (meter, _):
                _measure(lab, table, CLIENT_GO, meter, None)
    return table


def handlers(lab: Lab) -> Table:
    table = Table("Many handlers on one informer", "Events come one at a time.")
    for _ in lab.rounds():
        for number in (1, 10, 100):
            with lab.start(OURS) as remote:
                remote.sync(len(lab.server.few_pods), namespace=NAMESPACES[0], handlers=number)
                cpu, delays = one_round(lab, remote.meter, remote, backlog=False)
            table.add(f"cpu {number}", f"With {number}: CPU for each event, µs", cpu)
            label = f"With {number}: write to the last handler, median, ms"
            table.add(f"delay {number}", label, statistics.median(delays))
    return table
