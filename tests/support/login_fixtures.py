"""Fixtures for the tests of the transport and of logins."""

import asyncio
import contextlib
import subprocess
from urllib.parse import urlsplit

import pytest
import trustme

from informer.testing._control_plane import programs
from informer.testing._plugin import skip_or_fail
from tests.support.scripted import FakePlugin, Server, document, replace
from tests.support.waiting import eventually

CONFIG_MAP = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "ok", "resourceVersion": "1"}}
_CONFIG_MAPS = {"name": "configmaps", "kind": "ConfigMap", "namespaced": True, "verbs": ["list", "watch"]}
_DISCOVERY = {
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "groups": []},
    "/api/v1": {"resources": [_CONFIG_MAPS]},
}


class ApiServer(Server):
    """A scripted server that a Client can use. It answers discovery itself, and leaves that out of `calls`.

    A reply with no body given holds a ConfigMap named "ok".
    """

    def __init__(self, answer=lambda call: call.reply(), **options):
        super().__init__(answer, **options)

    @property
    def answer(self):
        return self._answer

    @answer.setter
    def answer(self, script):
        self.script = script

    def _answer(self, call):
        if found := _DISCOVERY.get(urlsplit(call.target).path):
            self.calls.remove(call)
            return call.reply(200, found)
        reply = call.reply
        call.reply = lambda code=200, body=CONFIG_MAP, headers=(): reply(code, body, headers)
        return self.script(call)


def read(client, **options):
    """Make one request to an ApiServer. Gives "ok"."""
    return client.get("configmaps", "ok", **options).name


def ask_for_informer(factory, way):
    if way == "async":
        return asyncio.run(factory.informer_async("configmaps"))
    return factory.informer("configmaps")


@contextlib.contextmanager
def another_request_for_credentials(client):
    """While one request waits for credentials, the block ends once a second has asked for them too."""
    yield
    eventually(lambda: len(client._rest.login.credentials._fetches._waiters) >= 2)


@pytest.fixture
def ca():
    return trustme.CA()


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(Server(*args, **options)))


@pytest.fixture
def serve_api():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(ApiServer(*args, **options)))


@pytest.fixture
def kubeconfig(tmp_path):
    """Writes the test's kubeconfig, or writes it again."""
    return lambda *args, **options: replace(tmp_path / "kube" / "config", document(*args, **options))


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
