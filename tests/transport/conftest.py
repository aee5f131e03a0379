import contextlib

import pytest

from informer import Client
from tests.support.control_plane import admin_token, ca_path
from tests.support.login_fixtures import ca, kubeconfig, plugin, serve  # noqa: F401
from tests.support.proxy import Link
from tests.support.scripted import ApiServer
from tests.support.twins import either_client  # noqa: F401


@pytest.fixture
def api():
    """Starts scripted servers that answer discovery."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(ApiServer(*args, **options)))


@pytest.fixture
def connect(kubeconfig):  # noqa: F811
    """Gives a Client for a kubeconfig with these settings, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            Client.from_kubeconfig(kubeconfig(*args, **options))
        )


@pytest.fixture(params=["http", "https"])
def talk(request, api, connect, ca):  # noqa: F811
    """Gives a scripted server and a Client of it, with and without TLS."""

    def talk(*answer):
        server = api(*answer, ca=ca if request.param == "https" else None)
        return server, connect(server.url, ca=ca)

    return talk


@pytest.fixture
def link_to(connect):
    """Gives a Link to a ControlPlane, and an administrator's Client that goes through the Link."""
    with contextlib.ExitStack() as stack:

        def link_to(cluster, **options):
            link = stack.enter_context(contextlib.closing(Link(cluster, **options)))
            trust = {"certificate-authority": str(ca_path(cluster))}
            return link, connect(link.url, {"token": admin_token(cluster)}, cluster=trust)

        yield link_to
