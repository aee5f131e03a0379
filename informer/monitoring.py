"""Readiness and metrics, for a service that has its own probes and its own Prometheus registry."""

from __future__ import annotations

from typing import TYPE_CHECKING

from informer._manager import parts as _parts
from informer._model import errors

if TYPE_CHECKING:
    from informer._manager.metrics import PartsCollector as Collector

__all__ = ["collector", "problems"]


def problems(*parts: _parts.Part) -> list[str]:
    """What `/readyz` of `run(*parts)` would name. Empty means ready. This never waits."""
    return _parts.Parts("problems", parts).problems()


def collector(*parts: _parts.Part) -> Collector:
    """What `/metrics` of `run(*parts)` serves, as a collector to register. Needs the `metrics` extra."""
    sorted_parts = _parts.Parts("collector", parts)
    try:
        from informer._manager.metrics import PartsCollector
    except ImportError:
        raise errors.ConfigError("metrics need prometheus-client: install kube-informer[metrics]") from None
    return PartsCollector(sorted_parts)
