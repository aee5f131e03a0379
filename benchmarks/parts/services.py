"""What an asyncio service needs: writes that take no thread, and waits that cost others nothing."""

from __future__ import annotations

from benchmarks.data import NAMESPACES
from benchmarks.lab import Lab
from benchmarks.parts.watch import one_round
from benchmarks.results import KUBERNETES_ASYNCIO, LIGHTKUBE, OURS, Table
from benchmarks.slow_writes import slow_writes
from informer.testing import FakeCluster

_HELD = 0.5
_ON_THE_LOOP = {
    "cache": "sync, async handler, snapshot and stop with all Pods",
    "write": "writes, ten at a time",
    "list": "`list_async` of all Pods",
}


def writes(lab: Lab) -> Table:
    count = lab.sizes.events
    table = Table(
        "Async writes",
        "Each creates a small ConfigMap, with default options. The held ones go to a FakeCluster.",
    )
    clients = {OURS: "ours"} | (
        {name: name for name in (LIGHTKUBE, KUBERNETES_ASYNCIO)} if lab.with_peers else {}
    )
    with FakeCluster() as cluster, slow_writes(cluster, _HELD) as slow:
        for _ in lab.rounds():
            for name, client in clients.items():
                with lab.start(name, client, slow, module="writers") as writer:
                    found = writer.call("all_at_once", count=count)
                table.add("held", f"{count} at once, each held {_HELD} s, s", found["seconds"], name)
                table.add("threads", "Threads in the process meanwhile", found["threads"], name)
                with lab.start(name, client, module="writers") as writer, writer.meter.measuring() as usage:
                    writer.call("one_by_one", count=count)
                table.add("cpu", "CPU for each, one at a time, µs", usage.cpu / count * 1e6, name)
    return table


def waiters(lab: Lab) -> Table:
    many, reconciles = lab.sizes.pods, lab.sizes.pods // 10
    table = Table("Waiters, async reconciles and the event loop", "Events come one at a time.")
    for _ in lab.rounds():
        for key, count in (("none", 0), ("many", many)):
            with lab.start(OURS, module="service") as service:
                service.sync(len(lab.server.few_pods), namespace=NAMESPACES[0])
                if count:
                    service.call("wait_for_other_keys", count=count)
                    service.meter.wait_until_quiet()
                cpu, _ = one_round(lab, service.meter, service, backlog=False)
                table.add(key, f"CPU for each event, beside {count:,} waiters for other keys, µs", cpu)
                if not count:
                    threads = service.call("threads_for_reconciles", count=reconciles)
                    table.add(
                        "threads",
                        f"Threads in a process with {reconciles:,} async reconciles running",
                        threads,
                    )
        with lab.start(OURS, module="service") as service:
            for key, seconds in service.call("longest_holds", writes=lab.sizes.events).items():
                table.add(key, f"Longest hold of the event loop: {_ON_THE_LOOP[key]}, ms", seconds * 1e3)
    return table
