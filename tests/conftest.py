"""Fixtures for the whole suite. `fake_cluster` and `real_cluster` come from the library's own plugin."""

import contextlib
import gc
import os
import signal
import sys
import tempfile
import threading
import time
import uuid

import platformdirs
import pytest

from informer._runtime import clock as library_clock
from informer._transport import connections
from informer.testing._plugin import start_or_skip
from tests.support.clock import ManualClock
from tests.support.proxy import FaultProxy

pytest_plugins = ["pytester"]


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if interval := os.environ.get("INFORMER_SWITCH_INTERVAL"):
        sys.setswitchinterval(float(interval))
    # Before collection, because the kubernetes package reads KUBECONFIG when it is imported.
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
        os.environ.pop(name, None)
    # Each test gets another HOME, but the installed control plane should stay where it is.
    os.environ.setdefault("XDG_CACHE_HOME", platformdirs.user_cache_dir())


def proxy_variables():
    return [name for name in os.environ if name.lower().endswith("_proxy")]


@pytest.fixture(scope="session", autouse=True)
def _install_while_the_proxy_is_still_set():
    if proxy_variables():
        from informer.testing._control_plane import programs

        with contextlib.suppress(programs.Unavailable):  # The tests that need them will say so.
            for name in ("etcd", "kube-apiserver", "kube-controller-manager"):
                programs.find(name)


@pytest.fixture(autouse=True)
def _nothing_ambient():
    """No test can reach the developer's cluster or proxy, nor a default that another test loaded."""
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", home)
        for name in proxy_variables():
            patch.delenv(name)
        yield
    if client := sys.modules.get("kubernetes.client"):
        client.Configuration._default = client.ApiClient._default = None
    # If this test was the first to import the package, it has remembered this test's KUBECONFIG.
    for name in ("kubernetes.config", "kubernetes.config.kube_config"):
        if module := sys.modules.get(name):
            module.KUBE_CONFIG_DEFAULT_LOCATION = "~/.kube/config"


def _close_idle_connections():
    """Those of a client that nobody has closed would keep their thread for a few seconds more."""

    async def close(thread):
        for user in list(thread._running().users):
            if isinstance(user, connections.ConnectionPool):
                user.close_idle()

    for thread in (connections.IO_THREAD, connections.REFLECTOR_THREAD):
        if thread._current is not None:
            thread.submit(close(thread)).block()


@pytest.fixture(autouse=True)
def _no_thread_left():
    before = set(threading.enumerate())
    yield
    deadline = time.monotonic() + 5  # A stop that began in a callback ends a moment later.
    while left := [t for t in set(threading.enumerate()) - before if t.name.startswith("informer")]:
        if time.monotonic() > deadline:
            pytest.fail(f"threads outlived the test: {sorted(t.name for t in left)}", pytrace=False)
        _close_idle_connections()
        time.sleep(0.005)


@pytest.fixture
def no_collections():
    """For tests that decode up to the recursion limit.

    Python 3.11 collects garbage inside a decoder too, where leftover finalizers would have no stack.
    """
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def clock():
    """The library's clock, which runs as usual and jumps at `advance`. Ask for it before other fixtures."""
    with library_clock.replaced_by(manual := ManualClock()):
        yield manual


@pytest.fixture
def frozen_clock():
    """The library's clock, which moves only at `advance`."""
    with library_clock.replaced_by(manual := ManualClock(frozen=True)):
        yield manual


@pytest.fixture
def namespace(real_cluster):
    """The name of a fresh namespace on `real_cluster`."""
    # It is not deleted: the namespace controller would spend the next test's CPU on emptying it.
    name = f"test-{uuid.uuid4().hex[:10]}"
    real_cluster._running.apiserver.endpoint.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    return name


@pytest.fixture
def own_cluster():
    """Starts private ControlPlanes, for tests that restart them or need other flags."""
    from informer.testing import ControlPlane

    with contextlib.ExitStack() as stack:

        def start(*, controller_manager=False, **options):
            cluster = ControlPlane(controller_manager=controller_manager, **options)
            return stack.enter_context(start_or_skip(cluster))

        yield start


@pytest.fixture(params=["fake", "real"])
def cluster(request):
    """Runs the test on both clusters."""
    return request.getfixturevalue(f"{request.param}_cluster")


@pytest.fixture
def proxy(real_cluster):
    with FaultProxy(real_cluster) as proxy:
        yield proxy
