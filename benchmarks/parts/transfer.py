"""The ways to fetch a list: page sizes, gzip and streaming."""

from __future__ import annotations

from benchmarks.lab import Lab
from benchmarks.results import FLOOR, MIB, OURS, Table
from benchmarks.server import FLAGS
from tests.support.control_plane import restart_with

_WAYS = {"gzip": "Pages with gzip", "plain": "Pages without gzip", "stream": "Streaming list"}


def pages(lab: Lab) -> Table:
    count = len(lab.server.pods)
    table = Table(f"Page sizes, with {count:,} Pods")
    for _ in lab.rounds():
        for size in lab.sizes.page_sizes:
            with lab.start(OURS) as own:
                usage = own.sync(count, page_size=size)
            for row, label, figure in (
                ("cpu", "CPU for each Pod, µs", usage.cpu / count * 1e6),
                ("wall", "wall time, s", usage.wall),
                ("peak", "peak memory, MiB", usage.peak / MIB),
            ):
                table.add(f"{row} {size}", f"Pages of {size:,}: {label}", figure)
    return table


def streaming(lab: Lab) -> Table:
    count = len(lab.server.pods)
    note = (
        "Only reading the bytes. The server's watch cache is off: with this etcd, it cannot stream otherwise."
    )
    table = Table(f"Streaming lists against pages, with {count:,} Pods", note)
    restart_with(lab.server.cluster, [*FLAGS, "--watch-cache=false", "--feature-gates=WatchList=true"])
    try:
        for _ in lab.rounds():
            for way, label in _WAYS.items():
                with lab.start(FLOOR) as floor:
                    usage = floor.sync(count, way=way)
                table.add(f"cpu {way}", f"{label}: CPU for each Pod, µs", usage.cpu / count * 1e6, FLOOR)
                table.add(f"wall {way}", f"{label}: wall time, s", usage.wall, FLOOR)
    finally:
        lab.close()  # The parts after this one want an ordinary server, and no Pods.
    return table
