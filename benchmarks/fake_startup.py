"""How long a fresh FakeCluster takes to answer its first request, once imported. The target is 50 ms."""

from __future__ import annotations

import statistics
import time
from contextlib import closing
from http.client import HTTPConnection

from informer.testing import FakeCluster

TARGET = 0.05


def measure(rounds: int) -> list[float]:
    """For each round, the seconds from `FakeCluster()` to a written kubeconfig and a list of namespaces."""
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        with FakeCluster() as cluster, closing(HTTPConnection(cluster.url.removeprefix("http://"))) as http:
            assert cluster.kubeconfig.exists()
            http.request("GET", "/api/v1/namespaces")
            assert b"kube-system" in http.getresponse().read()
            seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    seconds = measure(100)
    median = statistics.median(seconds)
    print(
        f"FakeCluster ready: median {median * 1000:.1f} ms, first {seconds[0] * 1000:.1f} ms, "
        f"slowest of {len(seconds)} {max(seconds) * 1000:.1f} ms (target {TARGET * 1000:.0f} ms)"
    )
    if median > TARGET:
        raise SystemExit("The median misses the target.")


if __name__ == "__main__":
    main()
