"""Fixtures for the tests of the transport and of logins."""

import contextlib
import subprocess

import pytest
import trustme

from informer.testing._control_plane import programs
from informer.testing._plugin import skip_or_fail
from tests.support.scripted import FakePlugin, Server, document, replace, transport_for


@pytest.fixture
def ca():
    return trustme.CA()


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(Server(*args, **options)))


@pytest.fixture
def kubeconfig(tmp_path):
    """Writes the test's kubeconfig, or writes it again."""
    return lambda *args, **options: replace(tmp_path / "kube" / "config", document(*args, **options))


@pytest.fixture(params=["http", "https"])
def talk(request, serve, kubeconfig, ca):
    """Gives a scripted server and a Transport to it, with and without TLS."""

    def talk(*answer):
        server = serve(*answer, ca=ca if request.param == "https" else None)
        return server, transport_for(kubeconfig(server.url, ca=ca))

    return talk


@pytest.fixture
def plugin(tmp_path):
    plugin = FakePlugin(tmp_path / "plugin")
    yield plugin
    plugin.hold.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def kubectl_reaches():
    """Whether kubectl, with that kubeconfig, gets a good answer."""
    try:
        kubectl = programs.find("kubectl")
    except programs.Unavailable as error:
        skip_or_fail(error)

    def reaches(path):
        command = [kubectl, "--kubeconfig", path, "get", "--raw", "/x"]
        return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode

    return reaches
