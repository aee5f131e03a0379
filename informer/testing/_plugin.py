"""The pytest fixtures `fake_cluster` and `real_cluster`.

pytest loads this module in every project that has the library installed, so at import it needs nothing but
pytest and the standard library.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

import pytest

if TYPE_CHECKING:
    from informer.testing._control_plane.cluster import ControlPlane
    from informer.testing._fake.cluster import FakeCluster


@pytest.fixture
def fake_cluster() -> Iterator[FakeCluster]:
    """A fresh in-process API server. During the test, `Client()` connects to it."""
    from informer.testing._default_cluster import as_default
    from informer.testing._fake.cluster import FakeCluster

    with FakeCluster() as cluster, as_default(cluster.kubeconfig):
        yield cluster


@pytest.fixture
def real_cluster(_informer_control_plane: ControlPlane) -> Iterator[ControlPlane]:
    """A real control plane. During the test, `Client()` connects to it.

    Tests in one process share the cluster and see each other's objects, so give each test its own namespace.
    If the control plane's programs are not available, the test is skipped. It fails instead if the
    environment variable CI is true.
    """
    from informer.testing._default_cluster import as_default

    cluster = _informer_control_plane
    # An earlier test may have stopped the cluster or its API server.
    start_or_skip(cluster).start_apiserver()
    if (client := cluster._running.client) is not None:  # noqa: SLF001 - this package's own class
        client._rest.rights.clear()  # The calls of earlier tests must not show in `rbac_rules`.
    with as_default(cluster.kubeconfig):
        yield cluster


@pytest.fixture(scope="session")
def _informer_control_plane() -> Iterator[ControlPlane]:
    """The ControlPlane that all tests of a process share."""
    from informer.testing._control_plane.cluster import ControlPlane
    from informer.testing._control_plane.programs import NoControllerManager, Unavailable

    try:
        cluster = ControlPlane().start()
    except NoControllerManager:
        warnings.warn(
            "kube-controller-manager was not found, so real_cluster has no garbage collector and never "
            "finishes deleting a namespace. To have both, put that program on PATH or in KUBEBUILDER_ASSETS.",
            stacklevel=1,
        )
        cluster = start_or_skip(ControlPlane(controller_manager=False))
    except Unavailable as error:
        skip_or_fail(error)
    with cluster:
        yield cluster


def start_or_skip(cluster: ControlPlane) -> ControlPlane:
    """Start the cluster. If this machine cannot run one, skip the test, or fail it in CI."""
    from informer.testing._control_plane.programs import Unavailable

    try:
        return cluster.start()
    except Unavailable as error:
        skip_or_fail(error)


def skip_or_fail(error: Exception) -> NoReturn:
    """Skip the test, or raise `error` in CI, where nobody would notice that the test never runs."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        raise error
    pytest.skip(str(error))
