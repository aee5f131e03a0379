"""Where the configuration comes from, and how logins outlive their credentials."""

import base64
import os
from pathlib import Path

import pytest
import trustme
from kubernetes import client as official
from kubernetes import config
from kubernetes.config import incluster_config

from informer import Client
from informer._model.errors import ApiError, ConfigError
from tests.support.login_fixtures import CONFIG_MAP, read
from tests.support.scripted import TOKEN, accepting, document, inline_certificate, replace

pytestmark = pytest.mark.usefixtures("either_client")

URL = "https://127.0.0.1:1"


@pytest.fixture
def pod(serve, ca, tmp_path, monkeypatch):
    """The inside of a Pod. Gives its server, with the service account's files in `folder`."""
    server = serve(ca=ca)
    server.folder = folder = tmp_path / "serviceaccount"
    replace(folder / "namespace", "pods-own")
    monkeypatch.delenv("POD_NAMESPACE", raising=False)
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
        client = Client()
        assert client.namespace == "shop"
        read(client)
        return client

    return load


def test_the_sources_are_tried_in_order(pod, tmp_path, monkeypatch):
    replace(Path.home() / ".kube/config", document(URL, namespace="home"))
    monkeypatch.setenv("KUBECONFIG", str(replace(tmp_path / "a", document(URL, namespace="variable"))))
    config.load_kube_config(str(replace(tmp_path / "b", document(URL, namespace="loaded"))))

    assert Client().namespace == "loaded"
    official.Configuration.set_default(official.Configuration())
    assert Client().namespace == "variable"
    official.Configuration.set_default(None)
    monkeypatch.setenv("KUBECONFIG", "")
    assert Client().namespace == "home"
    (Path.home() / ".kube/config").unlink()
    assert Client().namespace == "pods-own"
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    with pytest.raises(ConfigError, match="No cluster is configured"):
        Client()
    assert official.Configuration._default is None


def test_a_kubeconfig_variable_that_names_no_file_never_leads_to_another_cluster(pod, tmp_path, monkeypatch):
    replace(Path.home() / ".kube/config", document(URL))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "gone"))

    with pytest.raises(ConfigError, match=r"KUBECONFIG names no existing file.*gone"):
        Client()


def test_a_pod_without_a_token_uses_its_kubeconfig_or_says_what_it_lacks(pod):
    (pod.folder / "token").unlink()
    with pytest.raises(ConfigError, match="automountServiceAccountToken"):
        Client()

    replace(Path.home() / ".kube/config", document(URL))

    assert Client().namespace == "shop"


def only_a_context(**context):
    return {"current-context": "a", "contexts": [{"name": "a", "context": context}], "clusters": None}


@pytest.mark.parametrize(("namespace", "used"), [("shop", "shop"), (None, "pods-own")])
def test_in_a_pod_a_context_with_no_cluster_means_the_service_account(
    pod, tmp_path, monkeypatch, namespace, used
):
    path = replace(tmp_path / "config", only_a_context(cluster="", user="", namespace=namespace))
    monkeypatch.setenv("KUBECONFIG", str(path))

    for client in (Client(), Client.from_kubeconfig(path, "a")):
        read(client)
        assert (client.namespace, pod.calls[-1].token) == (used, TOKEN)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    with pytest.raises(ConfigError, match="has no cluster"):
        Client()


@pytest.mark.parametrize("content", ["", only_a_context(cluster="typo"), only_a_context(user="ann")], ids=str)
def test_a_broken_kubeconfig_in_a_pod_never_leads_to_the_pods_cluster(pod, tmp_path, content):
    with pytest.raises(ConfigError):
        Client.from_kubeconfig(replace(tmp_path / "config", content))


def test_in_a_pod_the_home_kubeconfig_wins(pod, serve):
    other = serve()
    replace(Path.home() / ".kube/config", document(other.url))

    read(Client())

    assert (len(other.calls), pod.accepted) == (1, 0)


@pytest.mark.parametrize("named_by", ["home", "KUBECONFIG"])
@pytest.mark.parametrize(
    ("content", "namespace"),
    [
        ("", "pods-own"),
        (document(URL) | {"current-context": ""}, "pods-own"),
        (only_a_context(namespace="shop"), "shop"),
    ],
    ids=["empty", "no current context", "only a namespace"],
)
def test_in_a_pod_a_default_kubeconfig_that_chooses_no_cluster_means_the_service_account(
    pod, monkeypatch, named_by, content, namespace
):
    path = replace(Path.home() / ".kube/config", content)
    if named_by == "KUBECONFIG":
        monkeypatch.setenv("KUBECONFIG", str(path))

    read(client := Client())

    assert (client.namespace, pod.calls[0].token) == (namespace, TOKEN)


def test_in_a_pod_the_namespace_is_the_contexts_then_the_variables_then_the_accounts(
    pod, kubeconfig, monkeypatch
):
    assert Client.from_kubeconfig(kubeconfig(URL, namespace=None)).namespace == "pods-own"
    monkeypatch.setenv("POD_NAMESPACE", "variable")
    assert Client().namespace == "variable"
    assert Client.from_kubeconfig(kubeconfig(URL, namespace=None)).namespace == "variable"
    assert Client.from_kubeconfig(kubeconfig(URL, namespace="default")).namespace == "default"
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    assert Client.from_kubeconfig(kubeconfig(URL, namespace=None)).namespace == "default"


def test_in_a_pod_an_async_package_that_loaded_the_service_account_outranks_the_home_kubeconfig(
    pod, monkeypatch
):
    from kubernetes_asyncio.client import Configuration
    from kubernetes_asyncio.config.incluster_config import InClusterConfigLoader

    monkeypatch.setattr(Configuration, "_default", None)
    InClusterConfigLoader(str(pod.folder / "token"), str(pod.folder / "ca.crt")).load_and_set()
    replace(Path.home() / ".kube/config", document(URL))

    assert (read(Client()), pod.calls[0].token) == ("ok", TOKEN)


def test_only_an_api_client_is_accepted():
    with pytest.raises(TypeError, match=r"ApiClient, not .*Configuration"):
        Client(official.Configuration())


def test_a_logins_own_api_client_leads_back_to_it_and_no_repr_shows_the_token(kubeconfig):
    first = Client.from_kubeconfig(kubeconfig(URL))
    first.api_client.configuration.auth_settings()

    again = Client(first.api_client)

    found = first._rest.login
    assert (again.namespace, again._rest.login.credentials) == ("shop", found.credentials)
    assert TOKEN not in repr([first, found, vars(found), vars(found.credentials)])


@pytest.mark.parametrize("preloaded", [False, True])
def test_a_pods_token_and_ca_rotate(pod, preloaded):
    if preloaded:
        config.load_incluster_config()
    client = Client()
    read(client)

    pod.certify(new_ca := trustme.CA())
    pod.drop_connections()
    replace(pod.folder / "ca.crt", new_ca.cert_pem.bytes())
    replace(pod.folder / "token", "second")
    read(client)

    assert ([call.token for call in pod.calls], client.namespace) == ([TOKEN, "second"], "pods-own")


def test_a_token_file_is_followed_and_may_be_empty_for_a_moment(serve, kubeconfig, load, tmp_path):
    server, file = serve(), replace(tmp_path / "token", "first")
    client = load(kubeconfig(server.url, {"tokenFile": str(file)}))

    for content in ("", "second\n"):
        replace(file, content)
        read(client)

    assert [call.token for call in server.calls] == ["first", "first", "second"]


def test_a_401_finds_a_change_that_left_no_trace_on_the_file(serve, kubeconfig, load, tmp_path):
    server, file = serve(), replace(tmp_path / "token", "one")
    client = load(kubeconfig(server.url, {"tokenFile": str(file)}))
    before = file.stat()
    file.write_text("two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    server.answer = accepting("two")

    client.create(CONFIG_MAP | {"metadata": {"name": "ok"}})

    _, refused, repeated = server.calls
    assert (refused.token, repeated.token) == ("one", "two")
    assert b"ConfigMap" in refused.body and repeated.body == refused.body


def test_a_401_with_nothing_new_to_try_is_not_repeated(serve, kubeconfig):
    server = serve(accepting())

    with pytest.raises(ApiError, match=r"401 Unauthorized.*log in again"):
        read(Client.from_kubeconfig(kubeconfig(server.url)))

    assert len(server.calls) == 1


def test_a_rewritten_kubeconfig_brings_its_new_token_and_ca(serve, kubeconfig, load, ca):
    server = serve(ca=ca)
    client = load(kubeconfig(server.url, ca=ca))
    server.certify(new_ca := trustme.CA())
    server.drop_connections()

    kubeconfig(server.url, {"token": "second"}, ca=new_ca)
    read(client)

    assert server.calls[-1].token == "second"


def test_a_changed_password_is_followed(serve, kubeconfig, load):
    server = serve()
    client = load(kubeconfig(server.url, {"username": "ann", "password": "one"}))

    kubeconfig(server.url, {"username": "ann", "password": "two"})
    read(client)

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
    client = load(certify("first"))
    certify("second")
    read(client)

    assert [call.certified_as for call in server.calls] == ["first", "second"]


def test_a_certificate_that_is_not_the_kubeconfigs_takes_nothing_from_it(
    kubeconfig, ca, tmp_path, monkeypatch
):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig(URL, inline_certificate(ca.issue_cert("ann")), ca=ca)))
    other = replace(tmp_path / "other", document(URL, inline_certificate(ca.issue_cert("bob")), ca=ca))

    assert Client(config.new_client_from_config(str(other))).namespace == "default"


def test_inline_certificates_survive_the_cleaning_of_temporary_files(serve, kubeconfig, load, ca):
    server = serve(ca=ca, client_ca=ca)
    client = load(kubeconfig(server.url, inline_certificate(ca.issue_cert("ann")), ca=ca))
    client.close()
    configuration = client.api_client.configuration
    for path in (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file):
        os.remove(path)

    read(client)

    assert server.calls[-1].certified_as == "ann"


@pytest.mark.parametrize("change", ["current-context", "context", "server", "half written", "deleted"])
def test_a_changed_kubeconfig_never_leads_to_another_cluster_or_user(serve, kubeconfig, load, change):
    server, elsewhere = serve(), serve()
    path = kubeconfig(server.url)
    client = load(path)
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
    read(client)

    assert ([call.token for call in server.calls], elsewhere.accepted) == ([TOKEN, TOKEN], 0)


def test_a_ca_set_by_hand_outranks_the_kubeconfigs(serve, kubeconfig, ca, tmp_path):
    api_client = config.new_client_from_config(str(kubeconfig(serve(ca=ca).url, ca=trustme.CA())))
    api_client.configuration.ssl_ca_cert = str(replace(tmp_path / "ca", ca.cert_pem.bytes()))

    assert read(Client(api_client)) == "ok"


def test_a_kubeconfig_given_as_a_dict_keeps_its_namespace(serve):
    server = serve()
    client = Client(config.new_client_from_config_dict(document(server.url)))

    read(client)

    assert (client.namespace, server.calls[0].token) == ("shop", TOKEN)


def test_a_kubeconfig_that_only_the_kubernetes_package_accepts_works_once_it_has_loaded_it(serve, kubeconfig):
    server = serve()
    api_client = config.new_client_from_config(str(kubeconfig(server.url, {"token": 12345})))

    read(Client(api_client))

    assert server.calls[0].token == "12345"


def test_a_hand_made_configuration_is_consulted_for_each_request(serve):
    server, tokens = serve(), ["first"]
    configuration = official.Configuration(server.url, {"authorization": ""}, {"authorization": "Bearer"})
    configuration.refresh_api_key_hook = lambda c: c.api_key.update(authorization=tokens[0])
    client = Client(official.ApiClient(configuration))

    read(client)
    tokens[0] = "second"
    read(client)
    tokens.clear()

    assert [call.token for call in server.calls] == ["first", "second"]
    with pytest.raises(ConfigError, match="refresh_api_key_hook raised IndexError"):
        read(client)
