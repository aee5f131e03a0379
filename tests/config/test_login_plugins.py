"""Exec plugins and auth-providers."""

import base64
import contextlib
import gc
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import parse_qs

import psutil
import pytest
import trustme
import yaml
from kubernetes import client as official
from kubernetes import config

from informer import Client, InformerFactory, SyncError
from informer._model.errors import ApiError, ConfigError
from tests.support.login_fixtures import another_request_for_credentials, ask_for_informer, read
from tests.support.scripted import TOKEN, Call, SocksProxy, accepting, inline, replace
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("either_client")


def after(seconds):
    return datetime.fromtimestamp(time.time() + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def get_from_many_threads(client):
    with ThreadPoolExecutor(8) as pool:
        return [pool.submit(read, client) for _ in range(24)]


def test_a_plugin_runs_once_for_many_threads_and_again_at_expiry(serve, kubeconfig, plugin, frozen_clock):
    server = serve()
    client = Client.from_kubeconfig(kubeconfig(server.url, plugin.user))
    plugin.issue(token="first", expirationTimestamp=after(120))
    get_from_many_threads(client)
    plugin.issue(token="second")
    kubeconfig(server.url, plugin.user, namespace="an-unrelated-edit")
    read(client)

    frozen_clock.advance(121)
    get_from_many_threads(client)

    assert [call.token for call in server.calls] == ["first"] * 25 + ["second"] * 24
    assert len(plugin.runs) == 2


@pytest.mark.parametrize("preloaded", [False, True])
def test_a_401_runs_the_plugin_once_for_many_threads(serve, kubeconfig, plugin, preloaded):
    server = serve()
    path = kubeconfig(server.url, plugin.user)
    client = (Client(config.new_client_from_config(str(path)))) if preloaded else Client.from_kubeconfig(path)
    read(client)
    before = len(plugin.runs)
    plugin.issue(token="second")
    server.answer = accepting("second")

    assert {future.result() for future in get_from_many_threads(client)} == {"ok"}
    assert len(plugin.runs) == before + 1


def test_a_lasting_401_or_failure_does_not_run_the_plugin_for_each_request(
    serve, kubeconfig, plugin, frozen_clock
):
    client = Client.from_kubeconfig(kubeconfig(serve(accepting("good")).url, plugin.user))
    for _ in range(5):
        with pytest.raises(ApiError):
            read(client)
    assert len(plugin.runs) == 2

    frozen_clock.advance(2)
    plugin.prints("", exit_status=1)
    assert {type(future.exception()) for future in get_from_many_threads(client)} == {ConfigError}
    assert len(plugin.runs) == 3

    frozen_clock.advance(2)
    plugin.issue(token="good")
    assert read(client) == "ok"


def test_a_token_that_is_born_expired_is_still_kept_a_while(serve, kubeconfig, plugin, frozen_clock):
    plugin.issue(token=TOKEN, expirationTimestamp=after(-60))

    get_from_many_threads(Client.from_kubeconfig(kubeconfig(serve().url, plugin.user)))

    assert len(plugin.runs) == 1


def test_a_plugins_certificate_is_renewed_and_its_key_removed(serve, kubeconfig, plugin, ca, frozen_clock):
    server = serve(ca=ca, client_ca=ca)
    client = Client.from_kubeconfig(kubeconfig(server.url, plugin.user, ca=ca))
    key_files = []

    for name in ("first", "second"):
        plugin.issue(ca.issue_cert(name), expirationTimestamp=after(120))
        read(client)
        official.CoreApi(client.api_client).get_api_versions(_preload_content=False).read()
        key_files.append(client.api_client.configuration.key_file)
        frozen_clock.advance(121)
    gc.collect()

    assert [call.certified_as for call in server.calls] == ["first", "first", "second", "second"]
    assert not any(call.token for call in server.calls)
    assert not os.path.exists(key_files[0])
    assert os.stat(key_files[1]).st_mode & 0o077 == 0


def test_a_plugin_gets_its_arguments_variables_and_cluster(serve, kubeconfig, plugin, ca, tmp_path):
    server = serve(ca=ca)
    replace(tmp_path / "kube/bin/log-in", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n').chmod(0o700)
    spec = plugin.user["exec"]
    spec |= {"command": "./bin/log-in", "provideClusterInfo": True, "interactiveMode": "Never"}
    spec |= {"args": [*spec["args"], "a b", "7"], "env": [{"name": "PROFILE", "value": "true"}]}
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a", "n": 1}}]

    read(
        Client.from_kubeconfig(kubeconfig(server.url, plugin.user, ca=ca, cluster={"extensions": extensions}))
    )

    arguments, variables = json.loads((plugin.folder / "given").read_text())
    assert (arguments, variables["PROFILE"]) == (["a b", "7"], "true")
    assert json.loads(variables["KUBERNETES_EXEC_INFO"])["spec"] == {
        "interactive": False,
        "cluster": {
            "server": server.url,
            "certificate-authority-data": inline(ca.cert_pem),
            "config": {"audience": "a", "n": 1},
        },
    }


FAILURES = {
    "exited with status 3": lambda plugin: plugin.prints(TOKEN, exit_status=3),
    "other than an ExecCredential": lambda plugin: plugin.prints(f"token: {TOKEN}"),
    "other than an Exec": lambda plugin: plugin.issue(token=TOKEN, expirationTimestamp=TOKEN),
    "did not answer with apiVersion": lambda plugin: plugin.user["exec"].update(apiVersion="v0"),
    "nor a certificate with its key": lambda plugin: plugin.issue(clientKeyData=TOKEN),
    "cannot be started.*Ask Ann": lambda plugin: plugin.user["exec"].update(
        command="./gone", installHint="Ask Ann"
    ),
    "unusable args or env": lambda plugin: plugin.user["exec"].update(env=[TOKEN]),
    "put numbers in quotes": lambda plugin: plugin.user["exec"].update(args=[7]),
    "set command and apiVersion": lambda plugin: plugin.user["exec"].pop("command"),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failing_plugin_is_a_config_error_without_its_output(serve, kubeconfig, plugin, cause):
    server = serve()
    FAILURES[cause](plugin)

    with pytest.raises(ConfigError, match=cause) as caught:
        read(Client.from_kubeconfig(kubeconfig(server.url, plugin.user)))

    assert TOKEN not in str(caught.value) and caught.value.__context__ is None
    assert not server.calls


def test_a_stop_frees_a_waiting_thread_and_ends_the_plugin(serve, kubeconfig, plugin, either_client):
    client = Client.from_kubeconfig(kubeconfig(serve().url, plugin.user))
    plugin.hold.touch()
    first, second = InformerFactory(client), InformerFactory(client)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(ask_for_informer, first, either_client)
        [pid] = eventually(lambda: plugin.runs)
        with another_request_for_credentials(client):
            waiting = pool.submit(ask_for_informer, second, either_client)
        second.stop()
        assert type(waiting.exception(5)) is SyncError
        assert psutil.pid_exists(pid)
        first.stop()
        assert type(running.exception(5)) is SyncError

    eventually(lambda: not psutil.pid_exists(pid))


@pytest.mark.parametrize("closed", [False, True])
def test_a_slow_plugin_runs_on_for_the_next_request_until_close(serve, kubeconfig, plugin, closed):
    client = Client.from_kubeconfig(kubeconfig(serve().url, plugin.user))
    plugin.hold.touch()
    with pytest.raises(TimeoutError, match=r"No credentials came within 0\.05 s"):
        read(client, timeout=0.05)
    [pid] = eventually(lambda: plugin.runs)

    if closed:
        client.close()
        assert not psutil.pid_exists(pid)
    plugin.hold.unlink()

    assert read(client) == "ok"
    assert len(plugin.runs) == 1 + closed


def jwt(seconds, subject):
    claims = json.dumps({"exp": int(time.time() + seconds), "sub": subject}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c2ln"


@pytest.fixture
def provider(serve, ca):
    """An OIDC provider. With `rotates`, each refresh token works once."""

    def answer(call):
        if call.method == "GET":
            return call.reply(200, {"token_endpoint": f"{server.url}/realm/token"})
        if parse_qs(call.body.decode())["refresh_token"] != [server.refresh_token]:
            return call.reply(400, {"error": "invalid_grant", "error_description": call.body.decode()})
        server.issued.append(jwt(600, len(server.issued)))
        server.refresh_token += "+" * server.rotates
        return call.reply(200, {"id_token": server.issued[-1], "refresh_token": server.refresh_token})

    server = serve(answer, ca=ca)
    server.issued, server.refresh_token, server.rotates = [], TOKEN, False
    server.settings = {
        "idp-issuer-url": f"{server.url}/realm/",
        "idp-certificate-authority-data": inline(ca.cert_pem),
        "client-id": "app",
        "client-secret": "pw",
        "id-token": jwt(-5, "old"),
        "refresh-token": TOKEN,
    }
    server.user = {"auth-provider": {"name": "oidc", "config": server.settings}}
    return server


@pytest.mark.parametrize("rotates", [False, True])
def test_oidc_renews_at_expiry_and_after_a_401_and_saves_only_a_rotated_token(
    serve, kubeconfig, provider, rotates
):
    provider.rotates = rotates
    server = serve(lambda call: call.reply(200 if call.token == provider.issued[-1] else 401))
    path = kubeconfig(server.url, provider.user)
    path.chmod(0o600)
    before, client = path.read_text(), Client.from_kubeconfig(path)

    assert {future.result() for future in get_from_many_threads(client)} == {"ok"}
    provider.issued.append("revoked")
    assert read(client) == "ok"

    assert [call.target for call in provider.calls] == [
        "/realm/.well-known/openid-configuration",
        "/realm/token",
    ] * 2
    assert provider.calls[-1].token == "Basic " + base64.b64encode(b"app:pw").decode()
    saved = yaml.safe_load(path.read_text())["users"][0]["user"]["auth-provider"]["config"]
    assert saved["refresh-token"] == provider.refresh_token
    assert (path.read_text() != before) == rotates
    assert (os.listdir(path.parent), path.stat().st_mode & 0o777) == (["config"], 0o600)


def test_oidc_goes_on_when_it_cannot_save(serve, kubeconfig, provider, caplog):
    provider.rotates = True
    server = serve(lambda call: call.reply(200 if call.token == provider.issued[-1] else 401))
    path = kubeconfig(server.url, provider.user)
    lock, client = replace(path.with_suffix(".lock"), ""), Client.from_kubeconfig(path)
    read(client)
    provider.issued.append("revoked")

    assert read(client) == "ok"
    assert lock.exists() and "not saved" in caplog.text and TOKEN not in caplog.text


def test_oidc_takes_tokens_that_another_program_renewed(serve, kubeconfig, provider):
    server = serve()
    client = Client.from_kubeconfig(kubeconfig(server.url, provider.user))
    read(client)
    provider.settings |= {"id-token": jwt(300, "kubectl"), "refresh-token": "newer"}

    kubeconfig(server.url, provider.user)
    read(client)

    assert [call.token for call in server.calls] == [*provider.issued, provider.settings["id-token"]]


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("idp-certificate-authority-data", "not trusted"),
        ("refresh-token", "needs refresh-token"),
        (None, "HTTP 400"),
    ],
)
def test_a_failed_oidc_renewal_is_a_config_error(serve, kubeconfig, provider, missing, cause):
    provider.settings.pop(missing, None)
    provider.refresh_token = "another"

    with pytest.raises(ConfigError, match=cause) as caught:
        read(Client.from_kubeconfig(kubeconfig(serve().url, provider.user)))

    assert TOKEN not in str(caught.value)
    assert bool(provider.calls) == (missing is None)


def test_oidc_sends_the_secret_in_the_form_if_the_provider_wants_it_there(
    serve, kubeconfig, provider, tmp_path, monkeypatch
):
    monkeypatch.setenv("NETRC", str(replace(tmp_path / "netrc", "machine 127.0.0.1 login ann password pw")))
    answer = provider.script
    provider.answer = lambda call: call.reply(401) if call.token else answer(call)
    server = serve()

    read(Client.from_kubeconfig(kubeconfig(server.url, provider.user)))

    form = parse_qs(provider.calls[-1].body.decode())
    assert (form["client_id"], form["client_secret"]) == (["app"], ["pw"])
    assert server.calls[0].token == provider.issued[0]


@pytest.mark.parametrize("kind", ["http", "https", "socks"])
def test_oidc_reaches_its_provider_through_a_proxy(serve, kubeconfig, provider, ca, monkeypatch, kind):
    server, tunnel = serve(), serve(Call.tunnel, ca=ca if kind == "https" else None)

    with contextlib.closing(SocksProxy()) as socks:
        # The variables never apply to a loopback address, so the choice of proxy is made here.
        url = f"socks5://ann:pw@127.0.0.1:{socks.port}" if kind == "socks" else tunnel.url
        monkeypatch.setattr("informer._config.oidc.proxy_from_variables", lambda server: url)
        read(Client.from_kubeconfig(kubeconfig(server.url, provider.user)))

    assert server.calls[0].token == provider.issued[0]
    assert len(socks.calls if kind == "socks" else tunnel.calls) == 2


def test_oidc_trusts_only_the_ca_that_is_named(serve, kubeconfig, provider, ca, tmp_path, monkeypatch):
    bundle = str(replace(tmp_path / "bundle", ca.cert_pem.bytes()))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", bundle)
    monkeypatch.setenv("SSL_CERT_FILE", bundle)
    monkeypatch.setattr("requests.adapters.DEFAULT_CA_BUNDLE_PATH", bundle)
    provider.settings["idp-certificate-authority-data"] = inline(trustme.CA().cert_pem)

    with pytest.raises(ConfigError, match="not trusted"):
        read(Client.from_kubeconfig(kubeconfig(serve().url, provider.user)))
    del provider.settings["idp-certificate-authority-data"]
    assert read(Client.from_kubeconfig(kubeconfig(serve().url, provider.user))) == "ok"


@pytest.mark.parametrize("ended_by", ["a timeout", "a stop"])
def test_a_request_gives_up_on_a_slow_oidc_provider_but_its_tokens_are_not_lost(
    serve, kubeconfig, provider, either_client, ended_by
):
    answer, go_on = provider.script, threading.Event()
    provider.answer = lambda call: (go_on.wait(20), answer(call))
    provider.rotates = True
    client = Client.from_kubeconfig(kubeconfig(serve().url, provider.user))

    if ended_by == "a timeout":
        with pytest.raises(TimeoutError, match="No credentials came"):
            read(client, timeout=0.2)
    else:
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(ask_for_informer, factory := InformerFactory(client), either_client)
            eventually(lambda: provider.calls)
            factory.stop()
            assert type(waiting.exception(5)) is SyncError
    go_on.set()

    assert (read(client), len(provider.issued)) == ("ok", 1)


def test_saving_oidc_tokens_keeps_the_quotes_that_kubectl_needs(serve, kubeconfig, provider):
    provider.rotates = True
    provider.settings |= {"client-id": "1e3", "client-secret": "y"}
    path = kubeconfig(serve().url, provider.user)

    read(Client.from_kubeconfig(path))

    assert "client-id: '1e3'" in path.read_text() and "client-secret: 'y'" in path.read_text()


def test_the_gcp_provider_runs_its_command_once_and_again_after_a_401(serve, kubeconfig, plugin):
    server = serve()
    settings = {"cmd-path": sys.executable, "cmd-args": f"-IS {plugin.script}"}
    path = kubeconfig(server.url, {"auth-provider": {"name": "gcp", "config": settings}})
    before, client = path.read_text(), Client.from_kubeconfig(path)

    for token in ("first", "second"):
        plugin.prints(json.dumps({"credential": {"access_token": token, "token_expiry": after(3600)}}))
        server.answer = accepting(token)
        assert {future.result() for future in get_from_many_threads(client)} == {"ok"}

    assert (len(plugin.runs), path.read_text()) == (2, before)


def test_an_unknown_auth_provider_is_an_error_and_not_an_anonymous_login(serve, kubeconfig):
    path = kubeconfig(serve().url, {"auth-provider": {"name": "openstack", "config": {}}})

    with pytest.raises(ConfigError, match=r"openstack.*not supported.*exec plugin"):
        read(Client.from_kubeconfig(path))
