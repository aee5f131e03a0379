"""Large caches, filled from the playback server."""

from __future__ import annotations

from benchmarks.lab import Lab
from benchmarks.playback import playing
from benchmarks.results import KIB, MIB, OURS, Table


def scale(lab: Lab) -> Table:
    table = Table("Ten times the Pods", "From the playback server, over plain HTTP.")
    with playing(lab.server) as playback:
        for _ in lab.rounds():
            for key, count in zip(("few", "many"), lab.sizes.scale, strict=True):
                playback.count, pods = count, f"{count:,} Pods"
                with lab.start(OURS, kubeconfig=playback.kubeconfig) as own:
                    usage = own.sync(count)
                for row, label, figure in (
                    ("cpu", "CPU for each, µs", usage.cpu / count * 1e6),
                    ("memory", "memory for each, KiB", usage.memory / count / KIB),
                    ("total", "the whole process at its peak, MiB", (usage.baseline + usage.peak) / MIB),
                ):
                    table.add(f"{row} {key}", f"{pods}: {label}", figure)
    return table


def lookups(lab: Lab) -> Table:
    table = Table("Lookups", "Random keys, and an index by node with 30 Pods on each.")
    with playing(lab.server) as playback:
        for key, count in zip(("few", "many"), lab.sizes.lookups, strict=True):
            playback.count = count
            with lab.start(OURS, kubeconfig=playback.kubeconfig) as own:
                own.sync(count)
                for seconds in own.call("look_up", rounds=lab.sizes.rounds + 2):
                    for method, each in seconds.items():
                        label = f"{count:,} Pods: `{method}`, ns for each result"
                        table.add(f"{method} {key}", label, each * 1e9)
    return table
