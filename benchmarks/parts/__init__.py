"""The parts of the suite, in the order in which they run. Each gives one table."""

from collections.abc import Callable

from benchmarks.lab import Lab
from benchmarks.parts import (
    busy,
    cache,
    churn,
    clusters,
    crds,
    namespaces,
    operators,
    scale,
    services,
    shards,
    startup,
    sync,
    transfer,
    watch,
)
from benchmarks.results import Table

PARTS: dict[str, Callable[[Lab], Table]] = {
    "pods": sync.pods,  # First, because client-go needs a run on the empty cluster.
    "secrets": sync.secrets,
    "custom": sync.custom,
    "watch": watch.events,
    "handlers": watch.handlers,
    "writes": services.writes,
    "waiters": services.waiters,
    "scan": cache.scan,
    "replay": cache.replay,
    "busy": busy.busy,
    "churn": churn.churn,
    "scale": scale.scale,
    "lookups": scale.lookups,
    "pages": transfer.pages,
    "streaming": transfer.streaming,
    "operator": operators.children,
    "fetch": operators.fetch,
    "namespaces": namespaces.many,
    "crds": crds.many,
    "clusters": clusters.many,
    "handover": startup.handover,
    "shards": shards.shards,
    "startup": startup.startup,
}
PEERS_ONLY = {"streaming"}  # It does not run the library.
