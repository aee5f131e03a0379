"""An informer set over many CRDs."""

from __future__ import annotations

import time

from benchmarks import data
from benchmarks.lab import Lab
from benchmarks.progress import say
from benchmarks.results import MIB, OURS, Table


def many(lab: Lab) -> Table:
    count = lab.sizes.crds
    crds = [data.crd(f"Kind{n}", f"group{n // 10}.example.com", {"bench": "set"}) for n in range(count)]
    lab.server.install(crds)

    def create(number: int) -> None:
        spec = crds[number]["spec"]
        body = {
            "apiVersion": f"{spec['group']}/v1",
            "kind": spec["names"]["kind"],
            "metadata": {"name": "one"},
        }
        lab.server.send(
            "POST", f"/apis/{spec['group']}/v1/namespaces/default/{spec['names']['plural']}", body
        )

    lab.server.fill("custom objects", count, create)
    table = Table(f"An informer set over {count} CRDs", "One object of each kind, and one handler.")
    for number in lab.rounds():
        with lab.start(OURS) as ours:
            with ours.meter.measuring() as usage:
                ours.call("sync_crds", count=count, selector="bench=set")
            table.add("sync", "Time to sync, s", usage.wall)
            table.add("threads", "Threads", ours.meter.threads())
            table.add("memory", "Memory, MiB", usage.memory / MIB)
            if number == 0:
                say(f"  idling for {lab.sizes.idle_seconds} s")
                with ours.meter.measuring() as idle:
                    time.sleep(lab.sizes.idle_seconds)
                label = f"Idle CPU over {lab.sizes.idle_seconds} s, % of a core"
                table.add("idle", label, idle.cpu / idle.wall * 100)
    lab.close()  # So many kinds would slow the discovery in later parts.
    return table
