"""An operator on `ensure` and `prune`: its first pass, its steady state, and a restart."""

from __future__ import annotations

from benchmarks.lab import Lab
from benchmarks.results import OURS, Table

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
                own.call("prepare", namespace=namespace)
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
