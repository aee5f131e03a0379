"""Prometheus metrics, read from the running parts at each scrape. Needs the `metrics` extra.

Nothing is remembered between scrapes, so a part that has gone leaves no series behind. No label holds a key,
a namespace or the name of an object, because the number of series must not grow with the cluster. The
series of a named factory, and of the parts that use that factory, have the label `cluster`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import prometheus_client
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from informer._cache.reflector_state import State
from informer._cache.shared_cache import AnyCache, SharedCache
from informer._controller.engine import Engine, running_engines
from informer._controller.workqueue import Histogram
from informer._manager.health import Reply
from informer._manager.parts import Leader, Parts
from informer._transport.observing import code_label, request_counts

T = TypeVar("T")
Labels: TypeAlias = dict[str, str]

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
        engines = _named_engines()
        yield from _queue_metrics(_Series(["name", "controller"], engines))
        yield from _reconcile_metrics(_Series(["controller"], engines))
        caches = [*self._parts.caches(), *self._parts.cluster_caches()]
        origins = dict.fromkeys(origin for cache in caches for origin in cache.scope.origins())
        every_cache = dict.fromkeys([*origins, *caches])
        views = _Series(["resource"], [(each.scope.name, each.cluster, each) for each in every_cache])
        yield from _informer_metrics(views.only(origins.__contains__))
        yield from _view_metrics(views)
        yield from _leader_metrics(self._parts)
        yield _request_metric()


class _Series(Generic[T]):
    """Makes metrics that have one series for each of several parts, such as each running controller."""

    def __init__(self, label_names: Sequence[str], parts: Iterable[tuple[str, str | None, T]]) -> None:
        """Each of `parts` comes with its name and its cluster. Every label in `label_names` gets the name.

        A name that repeats in one cluster gets #2, #3 and so on, because Prometheus refuses two series with
        the same labels.
        """
        seen: Counter[tuple[str, str | None]] = Counter()
        self._parts: list[tuple[Labels, T]] = []
        for name, cluster, part in parts:
            seen[name, cluster] += 1
            value = name if (number := seen[name, cluster]) == 1 else f"{name}#{number}"
            self._parts.append((dict.fromkeys(label_names, value) | _cluster_label(cluster), part))

    def only(self, wanted: Callable[[T], bool]) -> _Series[T]:
        """Return the series of some of the parts. Each part keeps its labels."""
        some: _Series[T] = _Series([], [])
        some._parts = [(labels, part) for labels, part in self._parts if wanted(part)]
        return some

    def gauge(self, name: str, about: str, read: Callable[[T], float]) -> Metric:
        return _metric(name, about, "gauge", ((labels, read(part)) for labels, part in self._parts))

    def counter(self, name: str, about: str, read: Callable[[T], float]) -> Metric:
        return _metric(name, about, "counter", ((labels, read(part)) for labels, part in self._parts))

    def counter_by(self, label: str, name: str, about: str, read: Callable[[T], Mapping[str, int]]) -> Metric:
        """Make a counter with one more label. `read` returns a part's count for each value of that label."""
        samples = (
            (labels | {label: value}, count)
            for labels, part in self._parts
            for value, count in read(part).items()
        )
        return _metric(name, about, "counter", samples)

    def histogram(self, name: str, about: str, read: Callable[[T], Histogram]) -> Metric:
        metric = Metric(name, about, "histogram")
        for labels, part in self._parts:
            histogram = read(part)
            buckets = histogram.buckets()
            for bound, count in buckets:
                metric.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
            metric.add_sample(f"{name}_count", labels, buckets[-1][1])
            metric.add_sample(f"{name}_sum", labels, histogram.sum)
        return metric


def _cluster_label(cluster: str | None) -> Labels:
    return {} if cluster is None else {"cluster": cluster}


def _metric(name: str, about: str, kind: str, samples: Iterable[tuple[Labels, float]]) -> Metric:
    metric = Metric(name.removesuffix("_total"), about, kind)
    for labels, value in samples:
        metric.add_sample(name, labels, float(value))
    return metric


def _named_engines() -> list[tuple[str, str | None, Engine]]:
    """Return every running controller of the process, with its name and its cluster.

    Controllers that share a name in one cluster, such as those made by `for_each`, get their kind added.
    """
    engines = sorted(running_engines(), key=lambda each: (each.name, each.cache.scope.name, id(each)))
    namesakes = Counter((each.name, each.cache.cluster) for each in engines)

    def name(engine: Engine) -> str:
        is_unique = namesakes[engine.name, engine.cache.cluster] == 1
        return engine.name if is_unique else f"{engine.name}:{engine.cache.scope.name}"

    return [(name(each), each.cache.cluster, each) for each in engines]


def _queue_metrics(each: _Series[Engine]) -> Iterator[Metric]:
    yield each.gauge("workqueue_depth", "Keys that are ready.", lambda e: len(e.queue))
    yield each.counter("workqueue_adds_total", "Keys added.", lambda e: e.queue.metrics.adds)
    yield each.counter("workqueue_retries_total", "Keys retried.", lambda e: e.queue.metrics.retries)
    yield each.histogram(
        "workqueue_queue_duration_seconds", "Wait for a worker.", lambda e: e.queue.metrics.waited
    )
    yield each.histogram(
        "workqueue_work_duration_seconds", "Time out of the queue.", lambda e: e.queue.metrics.worked
    )
    yield each.gauge(
        "workqueue_unfinished_work_seconds", "Age of all running work.", lambda e: sum(e.queue.working_for())
    )
    yield each.gauge(
        "workqueue_longest_running_processor_seconds",
        "Age of the oldest running work.",
        lambda e: max(e.queue.working_for(), default=0),
    )


def _reconcile_metrics(each: _Series[Engine]) -> Iterator[Metric]:
    yield each.counter_by(
        "result",
        "controller_runtime_reconcile_total",
        "Reconciles.",
        lambda e: {result: e.results[result] for result in _RESULTS},
    )
    yield each.counter("controller_runtime_reconcile_errors_total", "Failures.", lambda e: e.results["error"])
    yield each.counter(
        "controller_runtime_terminal_reconcile_errors_total",
        "Reconciles that raised TerminalError.",
        lambda e: e.terminal_errors,
    )
    yield each.counter(
        "controller_runtime_reconcile_timeouts_total",
        "Reconciles that ran past reconcile_timeout.",
        lambda e: e.timeouts,
    )
    yield each.histogram(
        "controller_runtime_reconcile_time_seconds", "Time to reconcile.", lambda e: e.durations
    )
    yield each.gauge("controller_runtime_max_concurrent_reconciles", "Workers.", lambda e: e.workers)
    yield each.gauge("controller_runtime_active_workers", "Busy workers.", lambda e: len(e.running_work()))


def _informer_metrics(each: _Series[SharedCache[Any]]) -> Iterator[Metric]:
    """The metrics of each Informer, including those that fill an InformerSet.

    A skipped namespace counts only in `informer_skipped`, so that one forbidden namespace neither hides an
    outage nor looks like an outage.
    """
    yield each.gauge("informer_cache_objects", "Objects in the cache.", lambda cache: cache.store.count())
    yield each.counter("informer_relists_total", "Lists after the first.", lambda cache: cache.relists())
    yield each.gauge(
        "informer_up",
        "1 while the informer is watching, or its kind is not installed, else 0.",
        lambda cache: cache.status(skipped=False).state in (State.WATCHING, State.ABSENT),
    )
    yield each.gauge(
        "informer_seconds_since_contact",
        "Time since a list or watch last worked.",
        lambda cache: cache.status(skipped=False).seconds_since_contact,
    )
    yield each.counter_by(
        "code",
        "informer_watch_errors_total",
        "Lists and watches that failed, by HTTP status.",
        lambda cache: {code_label(status): count for status, count in cache.scope.error_counts().items()},
    )


def _view_metrics(each: _Series[AnyCache]) -> Iterator[Metric]:
    """The metrics that both an Informer and an InformerSet have."""
    yield each.gauge(
        "informer_skipped",
        "Namespaces, kinds or clusters that are skipped because they cannot be read.",
        lambda cache: len(cache.skipped),
    )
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


def _leader_metrics(parts: Parts) -> Iterator[Metric]:
    def named(leader: Leader, part: T) -> tuple[str, str | None, T]:
        return leader._candidate.config.name, leader._candidate.config.client.cluster, part

    electors = _Series(["name"], [named(each, each) for each in parts.electors])
    yield electors.gauge("leader_election_master_status", "1 on the leader, else 0.", lambda e: e.is_leader)
    replicas = _Series(["name"], [named(each, each._candidate) for each in parts.shards])
    yield replicas.gauge("informer_shards_held", "Shards held here.", lambda each: len(each.held()))
    yield replicas.gauge("informer_shard_members", "Replicas that share.", lambda each: len(each.members()))


def _request_metric() -> Metric:
    samples = (
        ({"code": code, "method": method, "host": host} | _cluster_label(cluster), count)
        for (code, method, host, cluster), count in request_counts().items()
    )
    return _metric("rest_client_requests_total", "Requests to the API server.", "counter", samples)
