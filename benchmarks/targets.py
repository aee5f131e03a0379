"""The targets, each as a figure worked out from medians and the most that it may be."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.results import CLIENT_GO, KUBERNETES_ASYNCIO, LIGHTKUBE, OFFICIAL, Results


@dataclass(frozen=True)
class Verdict:
    label: str
    limit: float
    figure: float | None  # None if it was not measured.


def verdicts(results: Results) -> Iterator[Verdict]:
    median = results.median

    def to_peer(part: str, key: str, peer: str) -> Callable[[], float]:
        return lambda: median(part, key) / median(part, key, peer)

    def to_async_peers(key: str) -> Callable[[], float]:
        return lambda: max(to_peer("writes", key, peer)() for peer in (LIGHTKUBE, KUBERNETES_ASYNCIO))

    def to_row(part: str, key: str, other: str) -> Callable[[], float]:
        return lambda: median(part, key) / median(part, other)

    def growth(part: str, key: str) -> Callable[[], float]:
        return to_row(part, f"{key} many", f"{key} few")

    def peak(key: str) -> Callable[[], float]:
        return lambda: (median("replay", key) - median("replay", "page")) / median("replay", "steady")

    def short_of_linear(count: int) -> Callable[[], float]:
        return lambda: count * median("shards", f"wait {count}") / median("shards", "wait 1")

    def alone(part: str, key: str) -> Callable[[], float]:
        return lambda: median(part, key)

    targets = [
        ("Sync CPU ÷ kube-controller-manager's", 1, to_peer("pods", "cpu", CLIENT_GO)),
        ("Sync CPU ÷ the official informer's", 0.1, to_peer("pods", "cpu", OFFICIAL)),
        ("Cache memory ÷ kube-controller-manager's", 0.05, to_peer("pods", "memory", CLIENT_GO)),
        (
            "Cache memory after three changes of each Pod ÷ before",
            1.5,
            to_row("churn", "memory aged", "memory new"),
        ),
        ("Busy: sync ÷ an idle sync", 3, to_row("busy", "sync busy", "sync idle")),
        ("Busy: time for 3,000 events, s", 1, lambda: 3000 / median("busy", "events busy")),
        ("Peak in a sync, less one page ÷ steady memory", 1.5, peak("sync peak")),
        ("Peak in a relist, less one page ÷ steady memory", 1.5, peak("relist peak")),
        ("Event CPU, one at a time ÷ the official informer's", 0.2, to_peer("watch", "single", OFFICIAL)),
        ("Event CPU, in a burst ÷ the official informer's", 0.2, to_peer("watch", "burst", OFFICIAL)),
        ("`get`, large cache ÷ small", 2, growth("lookups", "get")),
        ("`by_index`, large cache ÷ small", 2, growth("lookups", "by_index")),
        ("Replay ÷ a fresh sync", 0.1, to_row("replay", "replay", "sync")),
        ("A new leader's replay ÷ a fresh sync", 0.5, to_row("replay", "leader", "sync")),
        ("Ten times the Pods: growth in CPU for each", 1.3, growth("scale", "cpu")),
        ("Ten times the Pods: growth in memory for each", 1.3, growth("scale", "memory")),
        ("The whole process with the most Pods, MiB", 220, alone("scale", "total many")),
        ("Ten times the namespaces: growth in CPU for each", 1.3, growth("namespaces", "cpu")),
        ("Ten times the namespaces: growth in memory for each", 1.3, growth("namespaces", "memory")),
        ("Ten times the namespaces: growth in a catch-up for each", 1.3, growth("namespaces", "catch-up")),
        ("Namespaces by label ÷ the same as a list", 1.3, to_row("namespaces", "by label", "cpu many")),
        ("Threads with the most namespaces", 10, alone("namespaces", "threads many")),
        ("Threads with an informer set over all the CRDs", 10, alone("crds", "threads")),
        ("Ten times the clusters: growth in CPU for each object", 1.3, growth("clusters", "cpu")),
        ("Ten times the clusters: growth in memory for each object", 1.3, growth("clusters", "memory")),
        ("Threads with the most clusters", 15, alone("clusters", "threads many")),
        ("A page ÷ sorting all objects", 0.2, to_row("namespaces", "page", "sort")),
        ("Held async writes ÷ the faster peer's", 1, to_async_peers("held")),
        ("CPU for an async write ÷ the thriftier peer's", 1, to_async_peers("cpu")),
        ("An event beside many waiters ÷ beside none", 1.2, to_row("waiters", "many", "none")),
        ("Threads for many async reconciles", 9, alone("waiters", "threads")),
        (
            "Longest hold of an event loop, ms",
            50,
            lambda: max(median("waiters", key) for key in ("cache", "write", "list")),
        ),
        ("A steady operator's requests", 0, alone("operator", "steady requests")),
        (
            "Memory of an operator that uses `fetch` ÷ with a whole informer",
            1 / 3,
            to_row("fetch", "memory fetch", "memory whole"),
        ),
        ("A steady operator's requests, with `fetch`", 0, alone("fetch", "steady requests")),
        ("Clean handover, ms", 100, alone("handover", "handover")),
        *(
            (
                f"Linear speed-up ÷ that of {count} replicas whose reconciles wait",
                1 / 0.85,
                short_of_linear(count),
            )
            for count in (2, 4, 8)
        ),
        (
            "Reconciles that compute: time with two replicas ÷ with one",
            1 / 1.6,
            to_row("shards", "compute 2", "compute 1"),
        ),
        ("Longest pause of a key that moves in a join or a leave, ms", 1000, alone("shards", "moved")),
        ("Shards that stay, but are interrupted by a join or a leave", 0, alone("shards", "interrupted")),
        ("Requests a second from three idle replicas with 16 shards", 15, alone("shards", "requests")),
        ("Idle CPU of each of them, % of a core", 2, alone("shards", "idle")),
        ("Idle CPU of the informer set, % of a core", 2, alone("crds", "idle")),
        ("A fresh FakeCluster, ms", 50, alone("startup", "fake")),
    ]
    for label, limit, compute in targets:
        try:
            figure = compute()
        except (KeyError, ZeroDivisionError):
            figure = None
        # A negative figure means that noise outweighed what was subtracted from.
        yield Verdict(label, limit, figure if figure is not None and figure >= 0 else None)
