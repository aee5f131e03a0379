"""An informer in a process where another thread computes, and so wants the GIL all the time."""

from __future__ import annotations

import time

from benchmarks.data import NAMESPACES
from benchmarks.lab import Lab
from benchmarks.parts.watch import write
from benchmarks.remote import Remote
from benchmarks.results import FREE_THREADED, OURS, Table

# How the process is set up: the key of its rows, their label, and Python's switch interval.
_IDLE = ("idle", "Idle", None)
_BUSY = ("busy", "Busy", 0.005)
_TUNED = ("tuned", "Busy, switch interval 0.5 ms", 0.0005)
_SETUPS = {OURS: (_IDLE, _BUSY, _TUNED), FREE_THREADED: (_IDLE, _BUSY)}
_WORKERS = {"1 worker": (1, 0.005), "2 workers": (2, 0.005), "2 workers, switch interval 0.5 ms": (2, 0.0005)}


def _events_a_second(lab: Lab, remote: Remote) -> float:
    remote.call("expect", count=lab.sizes.events)
    with remote.meter.paused():
        write(lab)
        resumed = time.monotonic()
    remote.call("wait")
    return float(lab.sizes.events / (remote.call("arrivals")[-1] - resumed))


def busy(lab: Lab) -> Table:
    count = len(lab.server.few_pods)
    table = Table(f"Beside a thread that computes, with {count:,} Pods", "Wall time, over TLS.")
    for _ in lab.rounds():
        for name in [OURS, *[FREE_THREADED] * bool(lab.free_threaded)]:
            for key, label, interval in _SETUPS[name]:
                with lab.start(name) as own:
                    if interval:
                        own.call("compute", switch_interval=interval)
                    sync = own.call("timed_sync", count=count, namespace=NAMESPACES[0])
                    scan = own.call("scan_one_field")
                    rate = _events_a_second(lab, own)
                table.add(f"sync {key}", f"{label}: sync, ms", sync * 1e3, name)
                table.add(f"field {key}", f"{label}: `at()` in a scan, µs for each Pod", scan * 1e6, name)
                table.add(f"events {key}", f"{label}: events a second", rate, name)
            with lab.start(name) as own:
                own.sync(count, namespace=NAMESPACES[0])
                for key, (workers, interval) in _WORKERS.items():
                    seconds = own.call("reconcile_and_compute", workers=workers, switch_interval=interval)
                    table.add(key, f"Reconciles that compute, a second: {key}", count / seconds, name)
    return table
