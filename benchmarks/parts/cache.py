"""Work on a cache that is already full."""

from __future__ import annotations

import msgspec

from benchmarks.data import NAMESPACES
from benchmarks.lab import Lab
from benchmarks.results import FLOOR, MIB, OURS, Table

_SCANS = {
    "labels": "Label selector, µs for each Pod",
    "field": "One field, `at()`, µs for each Pod",
    "dict": "As a dict, `to_dict()`, µs for each Pod",
    "model": "As a model, `to_model()`, µs for each Pod",
}
_PAGE = 500  # The default page_size.


def scan(lab: Lab) -> Table:
    count = len(lab.server.few_pods)
    note = "A peer that already holds that form hands out its own shared object; ours is a private copy."
    table = Table(f"What laziness costs: a scan of {count:,} Pods", note)
    for name in lab.pythons:
        if name != FLOOR:
            with lab.start(name) as contender:
                contender.sync(count, namespace=NAMESPACES[0])
                for _ in range(lab.sizes.rounds):
                    for key, seconds in contender.call("scan").items():
                        table.add(key, _SCANS[key], seconds / count * 1e6, name)
    return table


def replay(lab: Lab) -> Table:
    count = len(lab.server.pods)
    table = Table(f"Replay, relist and reconciles, with {count:,} Pods")
    for _ in lab.rounds():
        with lab.start(OURS) as own:
            sync = own.sync(count)
            with own.meter.measuring() as relist:
                own.call("relist")
            relist_peak = relist.baseline + relist.peak - sync.baseline
            for key, label, figure in (
                ("sync", "Fresh sync, ms", sync.wall * 1e3),
                ("replay", "Replay to a late handler, ms", own.call("best_of", measure="replay") * 1e3),
                ("leader", "Election, catch-up and replay, ms", own.call("lead") * 1e3),
                (
                    "reconciles",
                    "Empty reconciles a second, one worker",
                    count / own.call("best_of", measure="reconcile"),
                ),
                ("relist cpu", "Relist, CPU for each Pod, µs", relist.cpu / count * 1e6),
                ("steady", "Memory after the sync, MiB", sync.memory / MIB),
                ("sync peak", "Peak in the sync, MiB", sync.peak / MIB),
                ("relist peak", "Peak in a relist, MiB", relist_peak / MIB),
            ):
                table.add(key, label, figure)
    page = len(msgspec.json.encode(lab.server.pods)) / count * min(_PAGE, count)
    table.add("page", "One page of JSON, MiB", page / MIB)
    return table
