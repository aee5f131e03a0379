"""The pytest fixtures `fake_cluster` and `real_cluster`.

pytest loads this module in every project that has the library installed, so at import it needs nothing but
pytest and the standard library.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import pytest

if TYPE_CHECKING:
    from informer.testing._control_plane.cluster import ControlPlane
    from informer.testing._fake.cluster import FakeCluster


@pytest.fixture
def fake_cluster() -> Iterator[FakeCluster]:
    """A fresh in-process API server, which is also the default client during the test."""
    from informer.testing._fake.cluster import FakeCluster

    with FakeCluster() as cluster, _as_default(cluster.kubeconfig):
        yield cluster


@pytest.fixture
def real_cluster(_informer_control_plane: ControlPlane) -> Iterator[ControlPlane]:
    """A real control plane, which is also the default client during the test.

    Tests in one process share it and see each other's objects, so give each a namespace of its own. Where
    its programs cannot be had the test is skipped, or fails if the variable CI is true.
    """
    cluster = _informer_control_plane
    # An earlier test may have left it down.
    start_or_skip(cluster).start_apiserver()
    with _as_default(cluster.kubeconfig):
        yield cluster


@pytest.fixture(scope="session")
def _informer_control_plane() -> Iterator[ControlPlane]:
    from informer.testing._control_plane.cluster import ControlPlane

    with start_or_skip(ControlPlane()) as cluster:
        yield cluster


def start_or_skip(cluster: ControlPlane) -> ControlPlane:
    from informer.testing._control_plane.programs import Unavailable

    try:
        return cluster.start()
    except Unavailable as error:
        skip_or_fail(error)


def skip_or_fail(error: Exception) -> NoReturn:
    """In CI a skip would pass for success, and nobody would notice that these tests never run."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        raise error
    pytest.skip(str(error))


@contextmanager
def _as_default(kubeconfig: Path) -> Iterator[None]:
    """Make every usual way of finding a cluster lead to this one."""
    # Imported before KUBECONFIG changes, or the package would remember ours for good.
    from kubernetes import client, config

    configuration = client.Configuration()
    config.load_kube_config(str(kubeconfig), client_configuration=configuration)
    configuration.proxy = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(kubeconfig))
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        patch.delenv("KUBERNETES_SERVICE_PORT", raising=False)
        if any(name.lower().endswith("_proxy") for name in os.environ):
            bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
            if bypassed != "*":
                for name in ("no_proxy", "NO_PROXY"):
                    patch.setenv(name, f"{bypassed},127.0.0.1" if bypassed else "127.0.0.1")
        patch.setattr(client.Configuration, "_default", configuration)
        patch.setattr(client.ApiClient, "_default", None, raising=False)
        for package in ("kubernetes.config", "kubernetes.aio.config"):
            for name in (package, f"{package}.kube_config"):
                if module := sys.modules.get(name):
                    patch.setattr(module, "KUBE_CONFIG_DEFAULT_LOCATION", str(kubeconfig), raising=False)
        yield
