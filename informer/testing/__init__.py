"""Clusters for tests: `FakeCluster` starts at once, and `ControlPlane` runs a real etcd and API server.

The pytest fixtures `fake_cluster` and `real_cluster` each provide such a cluster, and point `Client()` at it.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from informer.testing._control_plane.cluster import ControlPlane
    from informer.testing._fake.cluster import FakeCluster

__all__ = ["ControlPlane", "FakeCluster"]

# The classes are imported on first use, because pytest imports this package in every run to reach the plugin.
_MODULES = {"ControlPlane": "._control_plane.cluster", "FakeCluster": "._fake.cluster"}

if not TYPE_CHECKING:  # A type checker that saw __getattr__ would accept any misspelled name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
