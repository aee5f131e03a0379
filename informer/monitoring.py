"""Readiness and metrics for a service that has its own probes and registry, and the rights that it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from informer._manager import parts as _parts
from informer._manager import rbac as _rbac
from informer._model import errors

if TYPE_CHECKING:
    from informer._manager.metrics import PartsCollector as Collector

__all__ = ["collector", "problems", "rbac_rules"]


def problems(*parts: _parts.Part) -> list[str]:
    """Return the reasons why `parts` are not ready, or an empty list if they are ready.

    These are the reasons that `/readyz` would list under `run(*parts)`. This call never waits.

    A `Fleet` is ready once its sets have synced. A cluster that is down or refuses the login is no reason by
    itself, and neither is an informer from one cluster's own factory, unless you pass that factory too.
    """
    return _parts.Parts("problems", parts).problems()


def collector(*parts: _parts.Part) -> Collector:
    """Return a Prometheus collector of the metrics of `parts`, to register in your own registry.

    These are the metrics that `/metrics` would serve under `run(*parts)`. This needs the `metrics` extra.

    The collector follows a `Fleet` as clusters are added and removed. Each cluster's series have the label
    `cluster`. The fleet's set has no such label, and its `informer_skipped` counts the skipped clusters.
    """
    sorted_parts = _parts.Parts("collector", parts)
    try:
        from informer._manager.metrics import PartsCollector
    except ImportError:
        raise errors.ConfigError("metrics need prometheus-client: install kube-informer[metrics]") from None
    return PartsCollector(sorted_parts)


def rbac_rules(*parts: _parts.Part) -> list[dict[str, Any]]:
    """Return the `rules` of a Role or ClusterRole that `parts` need, merged and sorted.

    The rules cover the informers, Leases, finalizers, conditions and Events of `parts`. They also cover every
    call made so far through the parts' clients, including the requests that such a call sends only in a race
    or after a failure. Call this at the end of a test, and compare the result with your manifest. The parts
    may have stopped by then.

    A part is anything that `run` takes, including a `Client`. A factory covers its informers, the controllers
    on those informers, and `factory.client`. A controller covers its informers, its leader and its own
    `client`. An informer, a set, a handler or a stream covers the watches of its cache, calls of `fetch`, and
    the Leases of that cache's handlers. A context manager of your own adds no rules.

    A `Fleet` covers its sets, and the factory of each cluster that it has now. The result is one list of
    rules for all the clusters.

    After `InformerFactory(client)`, `factory.client` is that same client. If a test also creates its objects
    through that client, those calls count as the factory's. Write `InformerFactory()` in the test, or pass
    only the controller.

    A set of `EVERYTHING` or with `crd_selector` gives the kinds that have matched so far, so this call waits
    until such a set knows its kinds. It also waits for a fleet's set to sync.

    Raises `UnknownResource` if a kind is not installed and its name does not show its plural and its group.
    """
    return _rbac.rules_for(parts)
