"""What operators cost: one that keeps children with `ensure` and `prune`, and one that follows Secrets."""

from __future__ import annotations

from benchmarks import data
from benchmarks.lab import Lab
from benchmarks.results import MIB, OURS, Table

# The kinds that the operator could touch. The server has requests of its own about other kinds.
_KINDS = ("configmaps", "secrets", "events")


def children(lab: Lab) -> Table:
    count, server = lab.sizes.owners, lab.server
    table = Table(
        f"An operator of {count:,} owners with 3 children each",
        "Four workers. Lists and watches are not counted as requests.",
    )
    for number in lab.rounds():
        namespace = f"operator-{number}"
        server.send("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})

        def create(owner: int, namespace: str = namespace) -> None:
            body = {"metadata": {"name": f"owner-{owner}"}, "data": {"page": f"page {owner} " * 20}}
            server.send("POST", f"/api/v1/namespaces/{namespace}/configmaps", body)

        server.fill("owners", count, create)
        for key, label in (("first", "From no children"), ("restart", "After a restart")):
            with lab.start(OURS, "configmaps", module="children") as own:
                own.call("keep_children", namespace=namespace)
                before = server.requests_about(_KINDS)
                with own.meter.measuring() as converging:
                    own.call("converge")
                converged = server.requests_about(_KINDS)
                table.add(f"{key} requests", f"{label}: requests", converged - before)
                table.add(f"{key} time", f"{label}: time to converge, s", converging.wall)
                if key == "restart":
                    with own.meter.measuring() as steady:
                        own.call("again")
                    requests = server.requests_about(_KINDS) - converged
                    table.add("steady requests", "Steady, each owner once more: requests", requests)
                    table.add("steady cpu", "Steady: CPU for a reconcile, µs", steady.cpu / count * 1e6)
    lab.close()  # So that no later part finds these objects.
    return table


def fetch(lab: Lab) -> Table:
    lab.close()  # So that the server has no Secrets but ours.
    (used, count), server = lab.sizes.referenced, lab.server
    table = Table(
        f"An operator that references {used:,} of {count:,} Secrets",
        "Four workers. Lists and watches are not counted as requests.",
    )
    server.load_secrets(count)
    for number in range(used):
        secret = data.secret(number * (count // used))["metadata"]
        body = {
            "metadata": {"name": f"user-{number}", "labels": {"uses": "secret"}},
            "data": {"secret": secret["name"]},
        }
        server.send("POST", f"/api/v1/namespaces/{secret['namespace']}/configmaps", body)
    for _ in lab.rounds():
        for key, label in (("whole", "A whole informer"), ("fetch", "Metadata and `fetch`")):
            with lab.start(OURS, "configmaps", module="references") as own:
                before = server.requests_about(_KINDS)
                with own.meter.measuring() as converging:
                    own.call("follow_secrets", metadata_only=key == "fetch")
                    own.call("converge")
                converged = server.requests_about(_KINDS)
                table.add(f"memory {key}", f"{label}: memory, MiB", converging.memory / MIB)
                table.add(f"time {key}", f"{label}: time to sync and converge, s", converging.wall)
                if key == "fetch":
                    table.add("first requests", f"{label}: requests to converge", converged - before)
                    with own.meter.measuring():  # This waits for any request that trails behind.
                        own.call("again")
                    requests = server.requests_about(_KINDS) - converged
                    table.add("steady requests", "Steady, each object once more: requests", requests)
    lab.close()  # So that no later part finds these objects.
    return table
