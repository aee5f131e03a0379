"""Credentials cross no network in clear text. No test here sends a request beyond loopback."""

import pytest
from kubernetes import client as official
from kubernetes import config

from informer import Client, ConfigError
from tests.support.login_fixtures import read
from tests.support.scripted import TOKEN, inline_certificate

FAR = "http://api.test:8080"
CAUSE = "plain HTTP.*https://"


@pytest.mark.parametrize("server", [FAR, "api.test:6443", "HTTP://192.0.2.7"])
@pytest.mark.parametrize("kind", ["token", "tokenFile", "username", "exec", "auth-provider", "certificate"])
def test_a_kubeconfig_with_credentials_for_a_plain_server_is_refused(kubeconfig, plugin, ca, server, kind):
    others = {
        "exec": plugin.user,
        "auth-provider": {"auth-provider": {"name": "oidc"}},
        "certificate": inline_certificate(ca.issue_cert("ann")),
    }

    with pytest.raises(ConfigError, match=CAUSE):
        Client.from_kubeconfig(kubeconfig(server, others.get(kind, {kind: TOKEN})))


def test_a_loopback_server_behind_a_distant_proxy_gets_no_credentials(kubeconfig):
    path = kubeconfig("http://127.0.0.1:1", cluster={"proxy-url": "http://proxy.test"})

    with pytest.raises(ConfigError, match=CAUSE):
        Client.from_kubeconfig(path)


def test_what_the_kubernetes_package_loaded_is_refused_too(kubeconfig):
    config.load_kube_config(str(kubeconfig(FAR)))

    with pytest.raises(ConfigError, match=CAUSE):
        Client()


@pytest.mark.parametrize("given_as", ["api_key", "header"])
def test_a_hand_made_configuration_is_refused_too(serve, given_as):
    proxy, configuration = serve(), official.Configuration(FAR)
    configuration.proxy = proxy.url
    api_client = official.ApiClient(configuration)
    if given_as == "header":
        api_client.set_default_header("Authorization", TOKEN)
    else:
        configuration.api_key = {"authorization": TOKEN, "BearerToken": TOKEN}

    with pytest.raises(ConfigError, match=CAUSE):
        read(Client(api_client))

    assert not proxy.accepted


def test_a_token_that_is_added_to_the_kubeconfig_later_is_not_sent(serve, kubeconfig, caplog):
    proxy = serve()
    client = Client.from_kubeconfig(kubeconfig(FAR, {}, cluster={"proxy-url": proxy.url}))
    kubeconfig(FAR, cluster={"proxy-url": proxy.url})

    read(client)

    assert proxy.calls[0].token == ""
    assert "plain HTTP" in caplog.text


@pytest.mark.parametrize("address", ["http://127.0.0.1", "http://localhost", "127.0.0.1"])
def test_a_loopback_server_may_have_credentials(serve, kubeconfig, address):
    server = serve()

    read(Client.from_kubeconfig(kubeconfig(f"{address}:{server.port}")))

    assert server.calls[0].token == TOKEN


def test_impersonation_is_no_credential(serve, kubeconfig):
    proxy = serve()

    read(Client.from_kubeconfig(kubeconfig(FAR, {"as": "ann"}, cluster={"proxy-url": proxy.url})))

    assert proxy.calls[0].headers["impersonate-user"] == "ann"


def test_a_proxy_that_no_proxy_rules_out_does_not_count(serve):
    server = serve()
    configuration = official.Configuration(server.url, dict.fromkeys(("authorization", "BearerToken"), TOKEN))
    configuration.proxy, configuration.no_proxy = "http://0.0.0.0:1", "127.0.0.1"

    read(Client(official.ApiClient(configuration)))

    assert server.calls[0].token == TOKEN
