"""Where the configuration comes from, and how logins outlive their credentials."""

import base64
import os
from pathlib import Path

import pytest
import trustme
from kubernetes import client, config
from kubernetes.config import incluster_config

from informer._auth.login import api_client_login, default_login, kubeconfig_login
from informer._http.transport import Transport
from informer._model.errors import ApiError, ConfigError
from tests.support.scripted import TOKEN, accepting, document, inline_certificate, replace, transport_for

pytestmark = pytest.mark.usefixtures("either_transport")

URL = "https://127.0.0.1:1"


@pytest.fixture
def pod(serve, ca, tmp_path, monkeypatch):
    """The inside of a Pod. Gives its server, with the service account's files in `folder`."""
    server = serve(ca=ca)
    server.folder = folder = tmp_path / "serviceaccount"
    replace(folder / "namespace", "pods-own")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(replace(folder / "token", TOKEN)))
    monkeypatch.setattr(
        incluster_config, "SERVICE_CERT_FILENAME", str(replace(folder / "ca.crt", ca.cert_pem.bytes()))
    )
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    return server


@pytest.fixture(params=["by us", "by the kubernetes package"])
def load(request, monkeypatch):
    def load(path):
        monkeypatch.setenv("KUBECONFIG", str(path))
        if request.param != "by us":
            config.load_kube_config(str(path))
        login = default_login()
        assert login.namespace == "shop"
        transport = Transport(login)
        transport.request("GET", "/x")
        return transport

    return load


def test_the_sources_are_tried_in_order(pod, tmp_path, monkeypatch):
    replace(Path.home() / ".kube/config", document(URL, namespace="home"))
    monkeypatch.setenv("KUBECONFIG", str(replace(tmp_path / "a", document(URL, namespace="variable"))))
    config.load_kube_config(str(replace(tmp_path / "b", document(URL, namespace="loaded"))))

    assert default_login().namespace == "loaded"
    client.Configuration.set_default(client.Configuration())
    assert default_login().namespace == "variable"
    client.Configuration.set_default(None)
    monkeypatch.setenv("KUBECONFIG", "")
    assert default_login().namespace == "pods-own"
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    assert default_login().namespace == "home"
    (Path.home() / ".kube/config").unlink()
    with pytest.raises(ConfigError, match="No cluster is configured"):
        default_login()
    assert client.Configuration._default is None


def test_a_kubeconfig_variable_that_names_no_file_never_leads_to_another_cluster(pod, tmp_path, monkeypatch):
    replace(Path.home() / ".kube/config", document(URL))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "gone"))

    with pytest.raises(ConfigError, match=r"KUBECONFIG names no existing file.*gone"):
        default_login()


def test_a_pod_without_a_token_uses_its_kubeconfig_or_says_what_it_lacks(pod):
    (pod.folder / "token").unlink()
    with pytest.raises(ConfigError, match="automountServiceAccountToken"):
        default_login()

    replace(Path.home() / ".kube/config", document(URL))

    assert default_login().namespace == "shop"


def only_a_context(**context):
    return {"current-context": "a", "contexts": [{"name": "a", "context": context}], "clusters": None}


@pytest.mark.parametrize(("namespace", "used"), [("shop", "shop"), (None, "pods-own")])
def test_in_a_pod_a_context_with_no_cluster_means_the_service_account(
    pod, tmp_path, monkeypatch, namespace, used
):
    path = replace(tmp_path / "config", only_a_context(cluster="", user="", namespace=namespace))
    monkeypatch.setenv("KUBECONFIG", str(path))

    for login in (default_login(), kubeconfig_login(path, "a")):
        Transport(login).request("GET", "/x")
        assert (login.namespace, pod.calls[-1].token) == (used, TOKEN)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    with pytest.raises(ConfigError, match="has no cluster"):
        default_login()


@pytest.mark.parametrize("content", ["", only_a_context(cluster="typo"), only_a_context(user="ann")], ids=str)
def test_a_broken_kubeconfig_in_a_pod_never_leads_to_the_pods_cluster(pod, tmp_path, content):
    with pytest.raises(ConfigError):
        kubeconfig_login(replace(tmp_path / "config", content), None)


def test_a_namespace_in_a_pods_home_kubeconfig_moves_nothing_and_is_warned_of(pod, caplog):
    replace(Path.home() / ".kube/config", only_a_context(namespace="shop"))

    assert default_login().namespace == "pods-own"
    assert "ignores the namespace in ~/.kube/config" in caplog.text


def test_only_an_api_client_is_accepted():
    with pytest.raises(TypeError, match=r"ApiClient, not .*Configuration"):
        api_client_login(client.Configuration())


def test_a_logins_own_api_client_leads_back_to_it_and_no_repr_shows_the_token(kubeconfig):
    login = kubeconfig_login(kubeconfig(URL), None)
    login.api_client.configuration.auth_settings()

    again = api_client_login(login.api_client)

    assert (again.namespace, again.keeper) == ("shop", login.keeper)
    assert TOKEN not in repr([login, Transport(login), vars(login), vars(login.keeper)])


@pytest.mark.parametrize("preloaded", [False, True])
def test_a_pods_token_and_ca_rotate(pod, preloaded):
    if preloaded:
        config.load_incluster_config()
    login = default_login()
    transport = Transport(login)
    transport.request("GET", "/x")

    pod.certify(new_ca := trustme.CA())
    pod.drop_connections()
    replace(pod.folder / "ca.crt", new_ca.cert_pem.bytes())
    replace(pod.folder / "token", "second")
    transport.request("GET", "/x")

    assert ([call.token for call in pod.calls], login.namespace) == ([TOKEN, "second"], "pods-own")


def test_a_token_file_is_followed_and_may_be_empty_for_a_moment(serve, kubeconfig, load, tmp_path):
    server, file = serve(), replace(tmp_path / "token", "first")
    transport = load(kubeconfig(server.url, {"tokenFile": str(file)}))

    for content in ("", "second\n"):
        replace(file, content)
        transport.request("GET", "/x")

    assert [call.token for call in server.calls] == ["first", "first", "second"]


def test_a_401_finds_a_change_that_left_no_trace_on_the_file(serve, kubeconfig, load, tmp_path):
    server, file = serve(), replace(tmp_path / "token", "one")
    transport = load(kubeconfig(server.url, {"tokenFile": str(file)}))
    before = file.stat()
    file.write_text("two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    server.answer = accepting("two")

    transport.request("POST", "/x", body=b"{}")

    assert [(call.token, call.body) for call in server.calls[1:]] == [("one", b"{}"), ("two", b"{}")]


def test_a_401_with_nothing_new_to_try_is_not_repeated(serve, kubeconfig):
    server = serve(accepting())

    with pytest.raises(ApiError, match=r"401 Unauthorized.*log in again"):
        transport_for(kubeconfig(server.url)).request("GET", "/x")

    assert len(server.calls) == 1


def test_a_rewritten_kubeconfig_brings_its_new_token_and_ca(serve, kubeconfig, load, ca):
    server = serve(ca=ca)
    transport = load(kubeconfig(server.url, ca=ca))
    server.certify(new_ca := trustme.CA())
    server.drop_connections()

    kubeconfig(server.url, {"token": "second"}, ca=new_ca)
    transport.request("GET", "/x")

    assert server.calls[-1].token == "second"


def test_a_changed_password_is_followed(serve, kubeconfig, load):
    server = serve()
    transport = load(kubeconfig(server.url, {"username": "ann", "password": "one"}))

    kubeconfig(server.url, {"username": "ann", "password": "two"})
    transport.request("GET", "/x")

    sent = [base64.b64decode(call.token.removeprefix("Basic ")) for call in server.calls]
    assert sent == [b"ann:one", b"ann:two"]


@pytest.mark.parametrize("where", ["inline", "in files"])
def test_a_new_client_certificate_is_used_at_once(serve, kubeconfig, load, ca, tmp_path, where):
    server, pem = serve(ca=ca, client_ca=ca), tmp_path / "client.pem"

    def certify(name):
        leaf = ca.issue_cert(name)
        if where == "inline":
            return kubeconfig(server.url, inline_certificate(leaf), ca=ca)
        replace(pem, leaf.private_key_and_cert_chain_pem.bytes())
        return path

    path = kubeconfig(server.url, {"client-certificate": str(pem), "client-key": str(pem)}, ca=ca)
    transport = load(certify("first"))
    certify("second")
    transport.request("GET", "/x")

    assert [call.certified_as for call in server.calls] == ["first", "second"]


def test_a_certificate_that_is_not_the_kubeconfigs_takes_nothing_from_it(
    kubeconfig, ca, tmp_path, monkeypatch
):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig(URL, inline_certificate(ca.issue_cert("ann")), ca=ca)))
    other = replace(tmp_path / "other", document(URL, inline_certificate(ca.issue_cert("bob")), ca=ca))

    assert api_client_login(config.new_client_from_config(str(other))).namespace == "default"


def test_inline_certificates_survive_the_cleaning_of_temporary_files(serve, kubeconfig, load, ca):
    server = serve(ca=ca, client_ca=ca)
    transport = load(kubeconfig(server.url, inline_certificate(ca.issue_cert("ann")), ca=ca))
    transport.close_idle()
    for path in transport._login.keeper._current.tls[0]:
        os.remove(path)

    transport.request("GET", "/x")

    assert server.calls[-1].certified_as == "ann"


@pytest.mark.parametrize("change", ["current-context", "context", "server", "half written", "deleted"])
def test_a_changed_kubeconfig_never_leads_to_another_cluster_or_user(serve, kubeconfig, load, change):
    server, elsewhere = serve(), serve()
    path = kubeconfig(server.url)
    transport = load(path)
    whole, other = document(server.url), document(elsewhere.url, {"token": "other"}, name="other")
    for key in ("clusters", "users", "contexts"):
        whole[key] += other[key]
    repointed = [{"name": "main", "context": other["contexts"][0]["context"]}]
    contents = {
        "current-context": whole | {"current-context": "other"},
        "context": whole | {"contexts": repointed},
        "server": document(elsewhere.url, {"token": "other"}),
        "half written": "clusters: [",
    }

    path.unlink() if change == "deleted" else replace(path, contents[change])
    transport.request("GET", "/x")

    assert ([call.token for call in server.calls], elsewhere.accepted) == ([TOKEN, TOKEN], 0)


def test_a_ca_set_by_hand_outranks_the_kubeconfigs(serve, kubeconfig, ca, tmp_path):
    api_client = config.new_client_from_config(str(kubeconfig(serve(ca=ca).url, ca=trustme.CA())))
    api_client.configuration.ssl_ca_cert = str(replace(tmp_path / "ca", ca.cert_pem.bytes()))

    assert Transport(api_client_login(api_client)).request("GET", "/x") == b"ok"


def test_a_kubeconfig_given_as_a_dict_keeps_its_namespace(serve):
    server = serve()
    login = api_client_login(config.new_client_from_config_dict(document(server.url)))

    Transport(login).request("GET", "/x")

    assert (login.namespace, server.calls[0].token) == ("shop", TOKEN)


def test_a_kubeconfig_that_only_the_kubernetes_package_accepts_works_once_it_has_loaded_it(serve, kubeconfig):
    server = serve()
    api_client = config.new_client_from_config(str(kubeconfig(server.url, {"token": 12345})))

    Transport(api_client_login(api_client)).request("GET", "/x")

    assert server.calls[0].token == "12345"


def test_a_hand_made_configuration_is_consulted_for_each_request(serve):
    server, tokens = serve(), ["second", "first"]
    configuration = client.Configuration(server.url, {"authorization": ""}, {"authorization": "Bearer"})
    configuration.refresh_api_key_hook = lambda c: c.api_key.update(authorization=tokens.pop())
    transport = Transport(api_client_login(client.ApiClient(configuration)))

    transport.request("GET", "/x")
    transport.request("GET", "/x")

    assert [call.token for call in server.calls] == ["first", "second"]
    with pytest.raises(ConfigError, match="refresh_api_key_hook raised IndexError"):
        transport.request("GET", "/x")
