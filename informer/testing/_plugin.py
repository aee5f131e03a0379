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
    """A new `FakeCluster` for each test. During the test, it is the default cluster.

    - During the test, `Client()`, `InformerFactory()` and `Client.from_kubeconfig()` with no path connect to
      the test's cluster. If the test changes `KUBECONFIG` to another cluster, they raise `ConfigError`
      instead of connecting.
    - If a `Client()` or an `InformerFactory()` was created before the test, for example at import, its calls
      raise `ConfigError`. Its running informers are stopped for good.
    - `load_kube_config()`, `new_client_from_config()` and the default `Configuration` lead to the test's
      cluster. That is true for `kubernetes`, `kubernetes.aio` and `kubernetes_asyncio`.
    - The official APIs, such as `CoreV1Api`, raise `ConfigError` if their `ApiClient` was created before the
      test and points to your own cluster, that is, one that your default kubeconfig or the default
      `Configuration` named before the test began.
    - `load_incluster_config()` raises, as it does outside a Pod.
    - Other processes inherit a `KUBECONFIG` that names the test's cluster.

    A plain `Client(ApiClient())` behaves like `Client()`.

    **Two kinds of client can still reach your own cluster.** One is `Client.from_kubeconfig(path)`. The other
    is `Client(api_client)`, where `api_client` has a `Configuration` other than the default one. For example,
    a `Client(new_client_from_config())` that was created at import reaches your own cluster. Write `Client()`
    instead.
    """
    from informer.testing._default_cluster import as_default
    from informer.testing._fake.cluster import FakeCluster

    with FakeCluster() as cluster, as_default(cluster.kubeconfig):
        yield cluster


@pytest.fixture
def real_cluster(_informer_control_plane: ControlPlane) -> Iterator[ControlPlane]:
    """A running `ControlPlane`. During the test, it is the default cluster, as described for `fake_cluster`.

    Tests in one process share the cluster and see each other's objects, so give each test its own namespace.
    If the control plane's programs are not available, the test is skipped. If the environment variable CI is
    true, the test fails instead.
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
