"""What a cache costs to hold and to read, when it is new and after its objects have changed many times."""

from __future__ import annotations

from benchmarks.lab import Lab
from benchmarks.playback import playing
from benchmarks.remote import Remote
from benchmarks.results import KIB, OURS, Table

_CHANGES_OF_EACH = 3
_READS = {
    "field": "`at()` in a scan, µs",
    "random": "a random `get` and `at()`, µs",
    "owners": "`owner_references` in a scan, µs",
}


def churn(lab: Lab) -> Table:
    count = len(lab.server.pods)
    note = "From the playback server. Each Pod changes three times, in random order."
    table = Table(f"A cache of {count:,} Pods as it ages", note)

    def measure(own: Remote, age: str, baseline: float) -> None:
        memory = (own.meter.resident() - baseline) / count / KIB
        table.add(f"memory {age}", f"{age.title()}: memory for each Pod, KiB", memory)
        for key, seconds in own.call("read").items():
            table.add(f"{key} {age}", f"{age.title()}: {_READS[key]}", seconds * 1e6)

    with playing(lab.server, in_order=True) as playback:
        playback.count = count
        events = playback.changes(_CHANGES_OF_EACH)
        for _ in lab.rounds():
            with lab.start(OURS, kubeconfig=playback.kubeconfig) as own:
                baseline = own.sync(count).baseline
                measure(own, "new", baseline)
                own.call("expect_and_read", count=len(events))
                with own.meter.measuring() as usage:
                    playback.send(events)
                    delivered = own.call("time_of_reads")
                table.add("cpu", "CPU for each change, µs", usage.cpu / len(events) * 1e6)
                table.add("delivered", "`at()` on an object just delivered, µs", delivered * 1e6)
                measure(own, "aged", baseline)
    return table
