"""Slow plugins, and plugins beside other credentials."""

import json
import os
import pty
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trustme
from kubernetes.client import CoreApi

from informer import Client, InformerFactory, SyncError
from informer._client import discovery
from informer._client.list_watch import ListerWatcher
from informer._config import exec_plugin
from informer._model.errors import ApiError, ConfigError, Unreachable
from tests.support.control_plane import admin_token, ca_path
from tests.support.login_fixtures import CONFIG_MAP, another_request_for_credentials, ask_for_informer, read
from tests.support.scripted import accepting, document, inline_certificate, replace
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("either_client")


def outlast(plugin, seconds):
    """Let the plugin's next run end only once a deadline of that length, begun before it, has passed."""
    eventually(lambda: plugin.runs)
    end = time.monotonic() + seconds
    eventually(lambda: time.monotonic() > end)
    plugin.hold.unlink()


def test_a_slow_login_does_not_use_up_discoverys_time(real_cluster, plugin, tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "_TIMEOUT", 1)
    cluster = {"certificate-authority": str(ca_path(real_cluster))}
    client = Client.from_kubeconfig(
        replace(tmp_path / "config", document(real_cluster.url, plugin.user, cluster=cluster))
    )
    plugin.issue(token=admin_token(real_cluster))
    plugin.hold.touch()

    with ThreadPoolExecutor() as pool:
        found = pool.submit(client.list, "namespaces")
        outlast(plugin, 1.2)

        assert "default" in [each.name for each in found.result()]
    assert len(plugin.runs) == 1


@pytest.mark.parametrize("after_a_401", [False, True])
def test_a_slow_login_does_not_use_up_a_lists_time(serve, kubeconfig, plugin, monkeypatch, after_a_401):
    monkeypatch.setattr(ListerWatcher, "idle_timeout", 1)
    server = serve()
    client = Client.from_kubeconfig(kubeconfig(server.url, plugin.user))
    if after_a_401:
        read(client)
        replace(plugin.folder / "runs", "")
    listed = {"kind": "ConfigMapList", "metadata": {"resourceVersion": "1"}, "items": [CONFIG_MAP]}
    server.answer = lambda call: call.reply(200, listed) if call.token == "second" else call.reply(401)
    plugin.issue(token="second")
    plugin.hold.touch()

    with ThreadPoolExecutor() as pool:
        pool.submit(outlast, plugin, 1.1)
        assert [each.name for each in client.list("configmaps")] == ["ok"]


def test_calls_that_time_out_leave_a_slow_plugin_running(serve, kubeconfig, plugin):
    client = Client.from_kubeconfig(kubeconfig(serve().url, plugin.user))
    plugin.hold.touch()

    def runs_after_a_timeout():  # A call whose time is up before it reaches the I/O thread starts no plugin.
        with pytest.raises(TimeoutError, match="No credentials came"):
            read(client, timeout=0.01)
        return plugin.runs

    for _ in range(3):
        eventually(runs_after_a_timeout)
    plugin.hold.unlink()

    assert (read(client), len(plugin.runs)) == ("ok", 1)


def test_a_stop_leaves_the_plugin_to_another_request_that_waits_for_it(
    serve, kubeconfig, plugin, either_client
):
    client = Client.from_kubeconfig(kubeconfig(serve().url, plugin.user))
    plugin.hold.touch()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask_for_informer, factory := InformerFactory(client), either_client)
        eventually(lambda: plugin.runs)
        with another_request_for_credentials(client):
            second = pool.submit(read, client, timeout=20)
        factory.stop()
        assert type(first.exception(5)) is SyncError
        plugin.hold.unlink()

        assert (second.result(), len(plugin.runs)) == ("ok", 1)


def test_a_plugin_that_hangs_is_logged_and_then_ended(serve, kubeconfig, plugin, monkeypatch, caplog):
    monkeypatch.setattr(exec_plugin, "_WARN_AFTER_SECONDS", 0.01)
    monkeypatch.setattr(exec_plugin, "PLUGIN_SECONDS", 0.2)
    plugin.hold.touch()

    with pytest.raises(ConfigError, match=r"did not finish in 0\.2 s"):
        read(Client.from_kubeconfig(kubeconfig(serve().url, plugin.user)))

    assert "waiting for a credential plugin" in caplog.text
    assert not any(map(psutil.pid_exists, plugin.runs))


def test_a_plugin_still_runs_when_no_thread_can_be_started(real_cluster, kubeconfig, plugin, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    cluster = {"certificate-authority": str(ca_path(real_cluster))}
    client = Client.from_kubeconfig(kubeconfig(real_cluster.url, plugin.user, cluster=cluster))
    plugin.issue(token=admin_token(real_cluster))
    real_cluster.client.list("namespaces")  # The threads that all clients share are running by now.

    with monkeypatch.context() as patch:
        patch.setattr("threading.Thread.start", refuse)
        assert client.get("namespaces", "default").name == "default"


@pytest.mark.parametrize("beside", ["certificate", "password", "token"])
def test_other_credentials_come_before_a_plugin_as_for_kubectl(
    serve, kubeconfig, plugin, ca, kubectl_reaches, beside
):
    server = serve(ca=ca, client_ca=ca)
    others = {
        "certificate": inline_certificate(ca.issue_cert("ann")),
        "password": {"username": "ann", "password": "pw"},
        "token": {"token": "own"},
    }
    plugin.user["exec"]["interactiveMode"] = "Never"
    path = kubeconfig(server.url, plugin.user | others[beside], ca=ca)

    read(Client.from_kubeconfig(path))

    assert kubectl_reaches(path) and not plugin.runs
    assert len({(call.token, call.certified_as) for call in server.calls}) == 1


@pytest.mark.parametrize("refusal", ["401", "anonymous", "handshake"])
def test_a_refused_certificate_never_leads_to_the_plugins_identity(serve, kubeconfig, plugin, ca, refusal):
    status = {"kind": "Status", "message": 'User "system:anonymous" cannot get configmaps'}
    server = serve(
        lambda call: call.reply() if call.token else call.reply(401 if refusal == "401" else 403, status),
        ca=ca,
        client_ca=trustme.CA() if refusal == "handshake" else ca,
    )
    path = kubeconfig(server.url, plugin.user | inline_certificate(ca.issue_cert("ann")), ca=ca)

    with pytest.raises(Unreachable if refusal == "handshake" else ApiError):
        read(Client.from_kubeconfig(path))

    assert not plugin.runs


def test_the_official_api_also_puts_a_certificate_before_a_plugin(serve, kubeconfig, plugin, ca):
    server = serve(ca=ca, client_ca=ca)
    path = kubeconfig(server.url, plugin.user | inline_certificate(ca.issue_cert("ann")), ca=ca)

    CoreApi(Client.from_kubeconfig(path).api_client).get_api_versions(_preload_content=False).read()

    assert (server.calls[0].certified_as, plugin.runs) == ("ann", [])


def test_null_in_a_plugins_variables_or_arguments_is_an_empty_string(serve, kubeconfig, plugin):
    plugin.user["exec"]["env"] = [{"name": "PROFILE", "value": None}]
    plugin.user["exec"]["args"].append(None)

    read(Client.from_kubeconfig(kubeconfig(serve().url, plugin.user)))

    arguments, variables = json.loads((plugin.folder / "given").read_text())
    assert (arguments, variables["PROFILE"]) == ([""], "")


def test_a_plugin_may_answer_in_yaml_as_for_kubectl(serve, kubeconfig, plugin, ca, kubectl_reaches):
    server = serve(accepting("a"), ca=ca)
    status = "{token: a, expirationTimestamp: 2100-01-01T00:00:00Z}"
    plugin.prints(f"apiVersion: {plugin.api_version}\nkind: ExecCredential\nstatus: {status}")
    plugin.user["exec"]["interactiveMode"] = "Never"
    path = kubeconfig(server.url, plugin.user, ca=ca)

    assert read(Client.from_kubeconfig(path)) == "ok"
    assert kubectl_reaches(path)


WITH_A_TERMINAL = """
import fcntl, sys, termios
from informer import Client
fcntl.ioctl(int(sys.argv[2]), termios.TIOCSCTTY, 0)
Client.from_kubeconfig(sys.argv[1]).get("configmaps", "ok")
"""


def test_a_plugin_can_ask_on_the_terminal_while_stdin_is_redirected(serve, kubeconfig, plugin, pytestconfig):
    server = serve()
    plugin.issue(token="%s")
    ask = f"read code </dev/tty && printf '{(plugin.folder / 'output').read_text()}' $code"
    plugin.user["exec"] |= {"command": "sh", "args": ["-c", ask]}
    keyboard, terminal = pty.openpty()

    with open(keyboard, "wb", 0), open(terminal, "rb", 0):
        os.write(keyboard, b"typed\n")
        subprocess.run(
            [sys.executable, "-c", WITH_A_TERMINAL, kubeconfig(server.url, plugin.user), str(terminal)],
            stdin=subprocess.DEVNULL,
            pass_fds=[terminal],
            start_new_session=True,
            cwd=pytestconfig.rootpath,
            check=True,
        )

    assert server.calls[0].token == "typed"
