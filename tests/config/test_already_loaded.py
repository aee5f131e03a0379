"""A Client acts as the identity, and on the cluster, that another package has been configured with."""

import asyncio
import importlib.util

import pytest
from kubernetes import client as official
from kubernetes import config

from informer import Client, ConfigError, Forbidden
from tests.support.control_plane import admin_token, ca_path
from tests.support.login_fixtures import read
from tests.support.scripted import TOKEN, document, inline_certificate, replace


@pytest.fixture
def default_kubeconfig(tmp_path, monkeypatch):
    """Writes the documents as one file, which KUBECONFIG names. The first has the current context."""

    def write(first, *others):
        for key in ("clusters", "users", "contexts"):
            first[key] += [item for other in others for item in other[key]]
        monkeypatch.setenv("KUBECONFIG", str(path := replace(tmp_path / "default", first)))
        return str(path)

    return write


@pytest.fixture(params=["kubernetes_asyncio", "kubernetes.aio"])
def load_async(request, monkeypatch):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"this version of the kubernetes package has no {request.param}")
    monkeypatch.setattr(importlib.import_module(f"{request.param}.client").Configuration, "_default", None)
    loaders = importlib.import_module(f"{request.param}.config")
    return lambda path, context=None: asyncio.run(loaders.load_kube_config(str(path), context))


def test_a_loaded_user_who_acts_as_nobody_cannot_delete(real_cluster, namespace, kubeconfig):
    body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "namespace": namespace}}
    created = real_cluster.client.create(body)
    cluster = {"certificate-authority": str(ca_path(real_cluster))}
    path = kubeconfig(real_cluster.url, {"token": admin_token(real_cluster), "as": "nobody"}, cluster=cluster)
    config.load_kube_config(str(path))

    with pytest.raises(Forbidden, match="nobody"):
        Client().delete(created)


@pytest.mark.parametrize("way", ["the default", "an ApiClient", "the default's api_client"])
@pytest.mark.parametrize("login", ["token", "number", "certificate", "plugin", "none"])
def test_impersonation_holds_for_every_kind_of_login(serve, ca, plugin, default_kubeconfig, login, way):
    server = serve(ca=ca, client_ca=ca)
    users = {
        "token": {"token": TOKEN},
        "number": {"token": 12345},
        "certificate": inline_certificate(ca.issue_cert("ann")),
        "plugin": plugin.user,
        "none": {},
    }
    path = default_kubeconfig(
        document(server.url, users[login] | {"as": "nobody", "as-groups": ["a"]}, ca=ca)
    )

    if way == "an ApiClient":
        read(Client(config.new_client_from_config(path)))
    else:
        config.load_kube_config(path)
        if way == "the default":
            read(Client())
        else:
            official.CoreV1Api(Client().api_client).list_node(_preload_content=False).read()

    headers = server.calls[0].headers
    assert (headers.get("impersonate-user"), headers.get("impersonate-group")) == ("nobody", "a")


def test_a_programs_own_impersonation_outranks_the_kubeconfigs(serve, kubeconfig):
    server = serve()
    api_client = config.new_client_from_config(str(kubeconfig(server.url, {"token": TOKEN, "as": "nobody"})))
    api_client.set_default_header("Impersonate-User", "ann")

    read(Client(api_client))

    assert server.calls[0].headers["impersonate-user"] == "ann"


@pytest.mark.parametrize("doubt", ["two contexts share the certificate", "a plugin gave the certificate"])
def test_impersonation_that_may_or_may_not_apply_is_a_config_error(
    serve, ca, plugin, default_kubeconfig, doubt
):
    url, leaf = serve(ca=ca).url, ca.issue_cert("ann")
    plugin.issue(leaf)
    user = plugin.user if "plugin" in doubt else inline_certificate(leaf)
    documents = document(url, user, ca=ca), document(url, user | {"as": "nobody"}, ca=ca, name="limited")
    config.load_kube_config(default_kubeconfig(*documents), "limited")

    with pytest.raises(ConfigError, match=r"limited.*from_kubeconfig"):
        Client()


def test_new_credentials_are_not_used_without_the_impersonation_that_came_with_them(
    serve, kubeconfig, caplog
):
    server = serve()
    client = Client.from_kubeconfig(kubeconfig(server.url))

    kubeconfig(server.url, {"token": "admin", "as": "nobody"})
    read(client)

    assert server.calls[0].token == TOKEN and "Restart" in caplog.text


@pytest.mark.parametrize("context", ["main", "other-cluster", "other-user"])
def test_the_context_that_an_async_package_loaded_is_used(serve, default_kubeconfig, load_async, context):
    main, other = serve(), serve()
    path = default_kubeconfig(
        document(main.url, {"token": "main"}),
        document(other.url, {"token": "other-cluster"}, name="other-cluster"),
        document(main.url, {"token": "other-user"}, name="other-user"),
    )
    load_async(path, context)

    read(Client())

    assert [call.token for call in (other if context == "other-cluster" else main).calls] == [context]


@pytest.mark.parametrize("same_server", [False, True])
def test_an_async_package_that_was_configured_from_elsewhere_is_a_config_error(
    serve, kubeconfig, default_kubeconfig, load_async, same_server
):
    main, other = serve(), serve()
    default_kubeconfig(document(main.url))
    load_async(kubeconfig((main if same_server else other).url, {"token": "other"}))

    with pytest.raises(ConfigError, match=r"kubernetes(_asyncio|\.aio).*from_kubeconfig"):
        Client()
