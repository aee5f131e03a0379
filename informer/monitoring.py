"""Readiness and metrics, for a service that has its own probes and its own Prometheus registry."""

from __future__ import annotations

from typing import TYPE_CHECKING

from informer._manager import parts as _parts
from informer._model import errors

if TYPE_CHECKING:
    from informer._manager.metrics import PartsCollector as Collector

__all__ = ["collector", "problems"]


def problems(*parts: _parts.Part) -> list[str]:
    """Return the reasons why `parts` are not ready, or an empty list if they are ready.

    These are the reasons that `/readyz` would list under `run(*parts)`. This call never waits.
    """
    return _parts.Parts("problems", parts).problems()


def collector(*parts: _parts.Part) -> Collector:
    """Return a Prometheus collector of the metrics of `parts`, to register in your own registry.

    These are the metrics that `/metrics` would serve under `run(*parts)`. This needs the `metrics` extra.
    """
    sorted_parts = _parts.Parts("collector", parts)
    try:
        from informer._manager.metrics import PartsCollector
    except ImportError:
        raise errors.ConfigError("metrics need prometheus-client: install kube-informer[metrics]") from None
    return PartsCollector(sorted_parts)
