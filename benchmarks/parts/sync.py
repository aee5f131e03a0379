"""From nothing until a handler has seen every object."""

from __future__ import annotations

import msgspec

from benchmarks import client_go
from benchmarks.data import NAMESPACES
from benchmarks.lab import Lab
from benchmarks.meter import Usage
from benchmarks.results import CLIENT_GO, FLOOR, KIB, KOPF, MIB, OFFICIAL, Table


def _record(table: Table, name: str, usage: Usage, count: int) -> None:
    table.add("cpu", "CPU for each object, µs", usage.cpu / count * 1e6, name)
    table.add("wall", "Wall time for each object, µs", usage.wall / count * 1e6, name)
    if name != FLOOR:
        table.add("memory", "Memory for each object, KiB", usage.memory / count / KIB, name)
        table.add("peak", "Peak memory for each object, KiB", usage.peak / count / KIB, name)
    table.add("baseline", "Idle baseline, MiB", usage.baseline / MIB, name)


def _kopf(lab: Lab, kind: str, count: int, namespace: str | None) -> Usage:
    # Its start-up is in every run, so subtract a run over the server's own one or two ConfigMaps.
    with lab.start(KOPF, "configmaps") as kopf:
        empty = kopf.sync(1, namespace="kube-system")
    with lab.start(KOPF, kind) as kopf:
        return kopf.sync(count, namespace=namespace).above([empty])


def _one_round(lab: Lab, table: Table, kind: str, count: int, without: str = "") -> None:
    for name in lab.pythons:
        if name == KOPF:
            namespace, share = (NAMESPACES[0], count // len(NAMESPACES)) if kind == "pods" else (None, count)
            _record(table, name, _kopf(lab, kind, share, namespace), share)
        elif name != without:
            with lab.start(name, kind) as contender:
                _record(table, name, contender.sync(count), count)


def pods(lab: Lab) -> Table:
    cluster = lab.server.cluster
    empty = [client_go.whole_run(cluster) for _ in range(lab.sizes.rounds + 2) if lab.with_peers]
    count = len(lab.server.pods)
    size = len(msgspec.json.encode(lab.server.pods)) / count
    table = Table(f"Sync of {count:,} Pods", f"A Pod is {size / 1000:.1f} kB of JSON. kopf caches a tenth.")
    for _ in lab.rounds():
        _one_round(lab, table, "pods", count)
        if lab.with_peers:
            _record(table, CLIENT_GO, client_go.whole_run(cluster).above(empty), count)
    return table


def secrets(lab: Lab) -> Table:
    lab.server.load_secrets(lab.sizes.others)
    table = Table(f"Sync of {lab.sizes.others:,} Secrets", "Their data is random.")
    for _ in lab.rounds():
        _one_round(lab, table, "secrets", lab.sizes.others)
    return table


def custom(lab: Lab) -> Table:
    lab.server.load_widgets()
    note = "The official informer cannot cache custom resources."
    table = Table(f"Sync of {lab.sizes.others:,} custom objects", note)
    for _ in lab.rounds():
        _one_round(lab, table, "widgets", lab.sizes.others, without=OFFICIAL)
    return table
