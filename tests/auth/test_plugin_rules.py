"""Slow plugins, and plugins beside other credentials."""

import json
import os
import pty
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import psutil
import pytest
import trustme
from kubernetes.client import CoreApi

from informer import Client
from informer._auth import plugin as plugin_module
from informer._auth.login import kubeconfig_login
from informer._client import discovery
from informer._model.errors import ConfigError, Forbidden
from informer._runtime.cancellation import Cancellation, Cancelled
from tests.support.scripted import (
    TOKEN,
    accepting,
    document,
    inline_certificate,
    replace,
    transport_for,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("either_transport")


def outlast(plugin, seconds):
    """Let the plugin's next run end only once a deadline of that length, begun before it, has passed."""
    eventually(lambda: plugin.runs)
    end = time.monotonic() + seconds
    eventually(lambda: time.monotonic() > end)
    plugin.hold.unlink()


def test_a_slow_login_does_not_use_up_discoverys_time(real_cluster, plugin, tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "_TIMEOUT", 1)
    cluster = {"certificate-authority": str(real_cluster._ca_file)}
    client = Client.from_kubeconfig(
        replace(tmp_path / "config", document(real_cluster.url, plugin.user, cluster=cluster))
    )
    plugin.issue(token=real_cluster._token)
    plugin.hold.touch()

    with ThreadPoolExecutor() as pool:
        found = pool.submit(client.list, "namespaces")
        outlast(plugin, 1.2)

        assert "default" in [each.name for each in found.result()]
    assert len(plugin.runs) == 1


@pytest.mark.parametrize("after_a_401", [False, True])
def test_a_slow_login_does_not_use_up_a_streams_time(serve, kubeconfig, plugin, after_a_401):
    server = serve()
    transport = transport_for(kubeconfig(server.url, plugin.user))
    if after_a_401:
        transport.request("GET", "/x")
        replace(plugin.folder / "runs", "")
    server.answer = accepting("second")
    plugin.issue(token="second")
    plugin.hold.touch()

    with ThreadPoolExecutor() as pool:
        pool.submit(outlast, plugin, 1.1)
        with transport.stream("/x", timeout=1) as pieces:
            assert list(pieces) == [b"ok"]


def test_a_backoff_leaves_a_slow_plugin_running(serve, kubeconfig, plugin):
    transport = transport_for(kubeconfig(serve().url, plugin.user))
    plugin.hold.touch()
    for _ in range(3):
        with pytest.raises(ConfigError, match="No credentials came"):
            transport.request("GET", "/x", timeout=0.01)
        eventually(lambda: plugin.runs)
        transport.close_idle()
    plugin.hold.unlink()

    assert (transport.request("GET", "/x"), len(plugin.runs)) == (b"ok", 1)


def test_a_cancel_leaves_the_plugin_to_another_request_that_waits_for_it(serve, kubeconfig, plugin):
    transport, cancel = transport_for(kubeconfig(serve().url, plugin.user)), Cancellation()
    plugin.hold.touch()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(transport.request, "GET", "/x", cancel=cancel, timeout=20)
        eventually(lambda: plugin.runs)
        second = pool.submit(transport.request, "GET", "/x", timeout=20)
        threads, errands = transport._login.keeper._waiting, transport.twin._errands._running
        eventually(lambda: 2 in (len(threads), *(each.waiters for each in errands.copy().values())))
        cancel.cancel()
        assert type(first.exception(5)) is Cancelled
        plugin.hold.unlink()

        assert (second.result(), len(plugin.runs)) == (b"ok", 1)


def test_a_plugin_that_hangs_is_logged_and_then_ended(serve, kubeconfig, plugin, monkeypatch, caplog):
    monkeypatch.setattr(plugin_module, "_WARN_AFTER_SECONDS", 0.01)
    monkeypatch.setattr(plugin_module, "PLUGIN_SECONDS", 0.2)
    plugin.hold.touch()

    with pytest.raises(ConfigError, match=r"did not finish in 0\.2 s"):
        transport_for(kubeconfig(serve().url, plugin.user)).request("GET", "/x")

    assert "waiting for a credential plugin" in caplog.text
    assert not any(map(psutil.pid_exists, plugin.runs))


def test_a_plugin_still_runs_when_no_thread_can_be_started(real_cluster, kubeconfig, plugin, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    cluster = {"certificate-authority": str(real_cluster._ca_file)}
    transport = transport_for(kubeconfig(real_cluster.url, plugin.user, cluster=cluster))
    plugin.issue(token=real_cluster._token)

    with monkeypatch.context() as patch:
        patch.setattr("threading.Thread.start", refuse)
        assert b"default" in transport.request("GET", "/api/v1/namespaces/default")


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

    transport_for(path).request("GET", "/x")

    assert kubectl_reaches(path) and not plugin.runs
    assert len({(call.token, call.certified_as) for call in server.calls}) == 1


def test_the_plugin_is_tried_when_a_real_server_refuses_the_certificate(
    own_cluster, kubeconfig, plugin, ca, tmp_path, caplog
):
    cluster = own_cluster(
        apiserver_args=[f"--client-ca-file={replace(tmp_path / 'ca', ca.cert_pem.bytes())}"]
    )
    plugin.issue(token=cluster._token)
    expired = {"not_before": datetime(2020, 1, 1), "not_after": datetime(2020, 1, 2)}

    def who(**dates):
        user = plugin.user | inline_certificate(ca.issue_cert("ann", common_name="ann", **dates))
        transport = transport_for(
            kubeconfig(cluster.url, user, cluster={"certificate-authority": str(cluster._ca_file)})
        )
        replies = [
            transport.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body=b"{}")
            for _ in range(2)
        ]
        return {json.loads(reply)["status"]["userInfo"]["username"] for reply in replies}

    assert (who(), plugin.runs) == ({"ann"}, [])
    assert "ann" not in who(**expired)
    assert len(plugin.runs) == caplog.text.count("so its plugin is used") == 1


@pytest.mark.parametrize("gives", ["a token", "a certificate"])
def test_the_plugin_is_tried_when_the_handshake_refuses_the_certificate(serve, kubeconfig, plugin, ca, gives):
    server = serve(ca=ca, client_ca=ca)
    if gives == "a certificate":
        plugin.issue(ca.issue_cert("bob"))
    user = plugin.user | inline_certificate(trustme.CA().issue_cert("ann"))

    transport_for(kubeconfig(server.url, user, ca=ca)).request("GET", "/x")

    [call] = server.calls
    assert (call.token, call.certified_as) == ((TOKEN, None) if gives == "a token" else ("", "bob"))


@pytest.mark.parametrize("taken_for", ["system:anonymous", "ann"])
def test_a_403_brings_the_plugin_only_if_the_certificate_was_ignored(
    serve, kubeconfig, plugin, ca, taken_for
):
    status = {"kind": "Status", "message": f'User "{taken_for}" cannot get path "/x"'}
    server = serve(lambda call: call.reply() if call.token else call.reply(403, status), ca=ca)
    transport = transport_for(
        kubeconfig(server.url, plugin.user | inline_certificate(ca.issue_cert("ann")), ca=ca)
    )

    if taken_for == "ann":
        with pytest.raises(Forbidden):
            transport.request("GET", "/x")
        assert not plugin.runs
    else:
        assert transport.request("GET", "/x") == b"ok"


def test_the_official_api_is_not_locked_out_by_a_stale_certificate_beside_a_plugin(
    serve, kubeconfig, plugin, ca
):
    server = serve(accepting(TOKEN), ca=ca)
    login = kubeconfig_login(
        kubeconfig(server.url, plugin.user | inline_certificate(ca.issue_cert("ann")), ca=ca), None
    )

    assert CoreApi(login.api_client).get_api_versions(_preload_content=False).read() == b"ok"


def test_null_in_a_plugins_variables_or_arguments_is_an_empty_string(serve, kubeconfig, plugin):
    plugin.user["exec"]["env"] = [{"name": "PROFILE", "value": None}]
    plugin.user["exec"]["args"].append(None)

    transport_for(kubeconfig(serve().url, plugin.user)).request("GET", "/x")

    arguments, variables = json.loads((plugin.folder / "given").read_text())
    assert (arguments, variables["PROFILE"]) == ([""], "")


def test_a_plugin_may_answer_in_yaml_as_for_kubectl(serve, kubeconfig, plugin, ca, kubectl_reaches):
    server = serve(accepting("a"), ca=ca)
    status = "{token: a, expirationTimestamp: 2100-01-01T00:00:00Z}"
    plugin.prints(f"apiVersion: {plugin.api_version}\nkind: ExecCredential\nstatus: {status}")
    plugin.user["exec"]["interactiveMode"] = "Never"
    path = kubeconfig(server.url, plugin.user, ca=ca)

    assert transport_for(path).request("GET", "/x") == b"ok"
    assert kubectl_reaches(path)


WITH_A_TERMINAL = """
import fcntl, sys, termios
from tests.support.scripted import transport_for
fcntl.ioctl(int(sys.argv[2]), termios.TIOCSCTTY, 0)
transport_for(sys.argv[1]).request("GET", "/x")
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
