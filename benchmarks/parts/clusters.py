"""One set over many clusters. What it does for each object should not grow with their number."""

from __future__ import annotations

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.lab import Lab
from benchmarks.parts.namespaces import allow_many_files, fill
from benchmarks.progress import say
from benchmarks.results import OURS, Table
from informer.testing import FakeCluster


def _write_kubeconfig(path: Path, clusters: dict[str, FakeCluster]) -> None:
    config = {
        "clusters": [{"name": name, "cluster": {"server": each.url}} for name, each in clusters.items()],
        "contexts": [{"name": name, "context": {"cluster": name}} for name in clusters],
        "current-context": next(iter(clusters)),
    }
    path.write_text(json.dumps(config))


def many(lab: Lab) -> Table:
    lab.close()  # The real server is not needed, and even idle it takes CPU.
    allow_many_files()
    each = lab.sizes.in_each_cluster
    names = [f"cluster-{number}" for number in range(lab.sizes.clusters[1])]
    table = Table(f"Many clusters, of {each:,} ConfigMaps each", "From FakeClusters, over plain HTTP.")
    with ExitStack() as stack:
        clusters = {name: stack.enter_context(FakeCluster()) for name in names}
        for cluster in clusters.values():
            fill(cluster, ["tenant"], each)
        say(f"  loaded {len(names) * each:,} ConfigMaps")
        kubeconfig = Path(stack.enter_context(tempfile.TemporaryDirectory()), "kubeconfig")
        _write_kubeconfig(kubeconfig, clusters)
        for _ in lab.rounds():
            for key, count in zip(("few", "many"), lab.sizes.clusters, strict=True):
                total = count * each
                with lab.start(OURS, "configmaps", kubeconfig) as own:
                    with own.meter.measuring() as sync:
                        peak = own.call("sync_fleet", count=total, contexts=names[:count])
                    rows = [
                        ("threads", "threads", own.meter.threads()),
                        ("peak threads", "most threads during the sync", peak),
                        ("cpu", "CPU of the sync for each object, µs", sync.cpu * 1e6 / total),
                        ("memory", "memory for each object, bytes", sync.memory / total),
                    ]
                for row, label, figure in rows:
                    table.add(f"{row} {key}", f"{count} clusters: {label}", figure)
    return table
