"""Prometheus metrics, read from the running parts at each scrape. Needs the `metrics` extra."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from informer._cache.shared_cache import AnyCache
from informer._controller.engine import Engine, running_engines
from informer._controller.workqueue import Histogram
from informer._manager.health import Reply
from informer._manager.parts import Parts

T = TypeVar("T")

_RESULTS = ("success", "error", "requeue", "requeue_after")


def scrape(parts: Parts) -> Reply:
    """The reply to /metrics: the library's metrics, and those in prometheus-client's default registry."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(PartsCollector(parts))
    body = prometheus_client.generate_latest(registry) + prometheus_client.generate_latest()
    return 200, "text/plain; version=0.0.4; charset=utf-8", body


class PartsCollector(Collector):
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def collect(self) -> Iterator[Metric]:
        engines = sorted(running_engines(), key=lambda each: (each.name, each.cache.scope.name, id(each)))
        # Controllers that share a name, such as those made by `for_each`, get their kind added to the label.
        names = Counter(each.name for each in engines)
        labelled = [(e.name if names[e.name] == 1 else f"{e.name}:{e.cache.scope.name}", e) for e in engines]
        yield from _queue_metrics(_distinct(labelled))
        yield from _reconcile_metrics(_distinct(labelled))
        caches = self._parts.caches()
        origins = dict.fromkeys(origin for cache in caches for origin in cache.scope.origins())
        named = _distinct((each.scope.name, each) for each in dict.fromkeys([*origins, *caches]))
        yield from _cache_metrics([(label, cache) for label, cache in named if cache in origins])
        yield from _handler_metrics(named)
        electors = _distinct((each._candidate.config.name, each) for each in self._parts.electors)
        family = _Families(["name"], electors)
        yield family.gauge("leader_election_master_status", "1 on the leader, else 0.", lambda e: e.is_leader)
        sharders = _Families(
            ["name"],
            _distinct(
                (each.config.name, each) for each in (shards._candidate for shards in self._parts.shards)
            ),
        )
        yield sharders.gauge("informer_shards_held", "Shards held here.", lambda each: len(each.held()))
        yield sharders.gauge(
            "informer_shard_members", "Replicas that share.", lambda each: len(each.members())
        )


def _distinct(labelled: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    """Add #2, #3 and so on to repeated labels. Prometheus refuses two series with the same labels."""
    seen: Counter[str] = Counter()
    distinct = []
    for label, part in labelled:
        seen[label] += 1
        distinct.append((label if seen[label] == 1 else f"{label}#{seen[label]}", part))
    return distinct


class _Families(Generic[T]):
    """Makes metrics with one series for each of `parts`, which are pairs of a label value and a part.

    In a part's series, every label in `label_names` has that same value.
    """

    def __init__(self, label_names: Sequence[str], parts: list[tuple[str, T]]) -> None:
        self._label_names = label_names
        self._parts = [([label] * len(label_names), part) for label, part in parts]

    def gauge(self, name: str, about: str, read: Callable[[T], float]) -> Metric:
        return self._fill(GaugeMetricFamily(name, about, labels=self._label_names), read)

    def counter(self, name: str, about: str, read: Callable[[T], float]) -> Metric:
        return self._fill(CounterMetricFamily(name, about, labels=self._label_names), read)

    def histogram(self, name: str, about: str, read: Callable[[T], Histogram]) -> Metric:
        family = HistogramMetricFamily(name, about, labels=self._label_names)
        for labels, part in self._parts:
            family.add_metric(labels, read(part).buckets(), read(part).sum)
        return family

    def _fill(self, family: GaugeMetricFamily | CounterMetricFamily, read: Callable[[T], float]) -> Metric:
        for labels, part in self._parts:
            family.add_metric(labels, float(read(part)))
        return family


def _queue_metrics(engines: list[tuple[str, Engine]]) -> Iterator[Metric]:
    each = _Families(["name", "controller"], [(label, engine.queue) for label, engine in engines])
    yield each.gauge("workqueue_depth", "Keys that are ready.", len)
    yield each.counter("workqueue_adds_total", "Keys added.", lambda queue: queue.metrics.adds)
    yield each.counter("workqueue_retries_total", "Keys retried.", lambda queue: queue.metrics.retries)
    yield each.histogram(
        "workqueue_queue_duration_seconds", "Wait for a worker.", lambda queue: queue.metrics.waited
    )
    yield each.histogram(
        "workqueue_work_duration_seconds", "Time out of the queue.", lambda queue: queue.metrics.worked
    )
    yield each.gauge(
        "workqueue_unfinished_work_seconds",
        "Age of all running work.",
        lambda queue: sum(queue.working_for()),
    )
    yield each.gauge(
        "workqueue_longest_running_processor_seconds",
        "Age of the oldest running work.",
        lambda queue: max(queue.working_for(), default=0),
    )


def _reconcile_metrics(engines: list[tuple[str, Engine]]) -> Iterator[Metric]:
    total = CounterMetricFamily(
        "controller_runtime_reconcile_total", "Reconciles.", labels=["controller", "result"]
    )
    for label, engine in engines:
        for result in _RESULTS:
            total.add_metric([label, result], engine.results[result])
    yield total
    each = _Families(["controller"], engines)
    yield each.counter("controller_runtime_reconcile_errors_total", "Failures.", lambda e: e.results["error"])
    yield each.histogram(
        "controller_runtime_reconcile_time_seconds", "Time to reconcile.", lambda e: e.durations
    )
    yield each.gauge("controller_runtime_max_concurrent_reconciles", "Workers.", lambda e: e.workers)
    yield each.gauge("controller_runtime_active_workers", "Busy workers.", lambda e: len(e.running_work()))


def _cache_metrics(caches: list[tuple[str, AnyCache]]) -> Iterator[Metric]:
    each = _Families(["resource"], caches)
    yield each.gauge("informer_cache_objects", "Objects in the cache.", lambda cache: cache.store.count())
    yield each.counter("informer_relists_total", "Lists after the first.", lambda cache: cache.relists())
    yield each.gauge(
        "informer_seconds_since_contact",
        "Time since the API server was last heard from.",
        lambda cache: cache.status().seconds_since_contact,
    )


def _handler_metrics(caches: list[tuple[str, AnyCache]]) -> Iterator[Metric]:
    each = _Families(["resource"], caches)
    yield each.gauge(
        "informer_handler_backlog",
        "Deltas that wait for the handler that is furthest behind.",
        lambda cache: max((listener.backlog() for listener in cache.subscribers()), default=0),
    )
    yield each.counter(
        "informer_handler_merged_total",
        "Deltas that handlers have missed for being too far behind.",
        lambda cache: cache.merged,
    )
