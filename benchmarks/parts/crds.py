"""An informer set over many CRDs."""

from __future__ import annotations

import time
from contextlib import ExitStack

from benchmarks import data
from benchmarks.lab import Lab
from benchmarks.progress import say
from benchmarks.results import MIB, OURS, Table


def many(lab: Lab) -> Table:
    lab.close()  # For a server with no Pods.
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
    with ExitStack() as running:
        meters = []
        for _ in lab.rounds():
            own = running.enter_context(lab.start(OURS))
            with own.meter.measuring() as usage:
                own.call("sync_crds", count=count, selector="bench=set")
            table.add("sync", "Time to sync, s", usage.wall)
            table.add("threads", "Threads", own.meter.threads())
            table.add("memory", "Memory, MiB", usage.memory / MIB)
            meters.append(own.meter)
        # The processes of all rounds idle side by side, so that one wait gives every sample.
        seconds = lab.sizes.idle_seconds
        say(f"  idling for {seconds} s")
        before = [meter.cpu() for meter in meters]
        time.sleep(seconds)
        for meter, cpu in zip(meters, before, strict=True):
            share = (meter.cpu() - cpu) / seconds
            table.add("idle", f"Idle CPU over {seconds} s, % of a core", share * 100)
    lab.close()  # So many kinds would slow the discovery in later parts.
    return table
