"""How much work a run does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    rounds: int
    pods: int
    others: int  # Secrets, and as many custom objects.
    events: int  # In one round. They must fit in the socket buffers of a paused client.
    page_sizes: tuple[int, ...]
    scale: tuple[int, int]
    lookups: tuple[int, int]
    handovers: int
    crds: int
    idle_seconds: float
    namespaces: tuple[int, int]
    in_each_namespace: int
    owners: int
    referenced: tuple[int, int]  # How many Secrets an operator refers to, and how many there are.
    clusters: tuple[int, int]
    in_each_cluster: int


# The idle time is longer than watch_timeout, so that it includes renewing every watch.
FULL = Sizes(
    3,
    10_000,
    2_000,
    200,
    (100, 500, 2_500),
    (15_000, 150_000),
    (1_000, 100_000),
    15,
    200,
    65,
    (50, 500),
    200,
    1_000,
    (100, 10_000),
    (10, 100),
    1_000,
)
QUICK = Sizes(
    1, 200, 50, 10, (50, 500), (200, 2_000), (100, 1_000), 2, 5, 0.5, (2, 20), 10, 20, (5, 200), (2, 6), 20
)
