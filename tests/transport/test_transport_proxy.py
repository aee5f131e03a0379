"""Proxies, and other ways in which the address is not simply the server's."""

import base64
import contextlib

import pytest
import trustme

from informer import Client, ConfigError, InformerFactory, Unreachable
from tests.support.scripted import TOKEN, Call, SocksProxy, added, chunk, inline_certificate
from tests.support.waiting import eventually
from tests.transport.calls import PATH, get

pytestmark = pytest.mark.usefixtures("either_client")


@pytest.mark.parametrize(("suffix", "prefix"), [("/", ""), ("/k8s/c-1", "/k8s/c-1"), ("/a/", "/a")])
def test_a_server_url_may_have_a_path_or_a_trailing_slash(api, kubeconfig, suffix, prefix):
    server = api()

    get(Client.from_kubeconfig(kubeconfig(server.url + suffix)))

    assert server.calls[0].target == prefix + PATH


def test_tls_server_name_is_the_name_that_is_checked(api, kubeconfig, ca):
    server = api(ca=ca, name="api.test")
    path = kubeconfig(server.url, ca=ca, cluster={"tls-server-name": "api.test"})

    assert get(Client.from_kubeconfig(path)).name == "a"


def test_turning_verification_off_is_obeyed_and_logged(api, kubeconfig, ca, caplog):
    path = kubeconfig(api(ca=ca).url, cluster={"insecure-skip-tls-verify": True})

    assert get(Client.from_kubeconfig(path)).name == "a"
    assert "verification off" in caplog.text


@pytest.mark.parametrize("secure", [False, True], ids=["http proxy", "https proxy"])
def test_proxy_url_tunnels_with_its_password_whatever_no_proxy_says(
    api, serve, kubeconfig, ca, monkeypatch, secure
):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = api(ca=ca)
    proxy = serve(Call.tunnel, ca=ca if secure else None)
    path = kubeconfig(server.url, ca=ca, cluster={"proxy-url": proxy.url.replace("//", "//ann:p%40ss@")})

    with InformerFactory(Client.from_kubeconfig(path)) as factory:
        informer = factory.informer("configmaps")
        # The watch is left open: its data must not get stuck between the two layers of TLS.
        watch = server.watch()
        for number in range(999):
            watch.send(chunk(added(f"n{number}", number + 2)))
        eventually(lambda: len(informer) == 999)

    connect = proxy.calls[0]
    assert (connect.method, connect.token, server.calls[0].token) == ("CONNECT", "", TOKEN)
    assert connect.headers["proxy-authorization"] == "Basic " + base64.b64encode(b"ann:p@ss").decode()
    assert "proxy-authorization" not in server.calls[0].headers


def test_proxy_url_holds_for_a_client_that_the_kubernetes_package_loaded(api, serve, kubeconfig, ca):
    from kubernetes.config import new_client_from_config

    proxy = serve(Call.tunnel)
    path = kubeconfig(api(ca=ca).url, ca=ca, cluster={"proxy-url": proxy.url})

    assert get(Client(new_client_from_config(str(path)))).name == "a"
    assert len(proxy.calls) == 1


def test_a_plain_server_is_asked_for_by_its_whole_url(api, kubeconfig):
    server, proxy = api(), api()

    get(Client.from_kubeconfig(kubeconfig(f"{server.url}/base", cluster={"proxy-url": proxy.url})))

    assert (proxy.calls[0].target, server.calls) == (f"{server.url}/base{PATH}", [])


@pytest.mark.parametrize(
    ("url", "proxied"),
    [
        ("https://api.test", True),
        ("https://a.corp.test", False),
        ("https://192.0.2.7", False),
        ("https://127.0.0.1", False),
    ],
)
def test_the_proxy_variables_spare_no_proxy_and_loopback(kubeconfig, monkeypatch, url, proxied):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", ".corp.test,192.0.2.0/24")

    proxy = Client.from_kubeconfig(kubeconfig(url)).api_client.configuration.proxy

    assert proxy == ("http://127.0.0.1:3128" if proxied else None)


def test_a_proxys_refusal_names_the_proxy_but_not_its_password(api, serve, kubeconfig, ca):
    proxy = serve(lambda call: call.reply(407))
    path = kubeconfig(api(ca=ca).url, ca=ca, cluster={"proxy-url": proxy.url.replace("//", "//a:hunter2@")})

    with pytest.raises(Unreachable, match=rf"proxy 127.0.0.1:{proxy.port}\).*407.*proxy-url") as caught:
        get(Client.from_kubeconfig(path))

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("url", ["ftp://a:hunter2@127.0.0.1", "http://a:hunter2@127.0.0.1:port"])
def test_an_unusable_proxy_url_is_a_config_error(kubeconfig, url):
    with pytest.raises(ConfigError, match="proxy's URL") as caught:
        Client.from_kubeconfig(kubeconfig("https://127.0.0.1:1", cluster={"proxy-url": url}))

    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
def test_a_socks_proxy_resolves_the_name_for_us_and_for_the_official_api(api, kubeconfig, ca, secure):
    from kubernetes.client import CoreV1Api

    server = api(ca=ca if secure else None, name="localhost")
    with contextlib.closing(SocksProxy()) as proxy:
        cluster = {"proxy-url": f"socks5://ann:p%40ss@127.0.0.1:{proxy.port}"}
        client = Client.from_kubeconfig(
            kubeconfig(server.url.replace("127.0.0.1", "localhost"), ca=ca, cluster=cluster)
        )

        get(client)
        CoreV1Api(client.api_client).read_namespaced_config_map("a", "shop", _preload_content=False).read()

    assert proxy.calls == [(b"ann", b"p@ss", b"localhost")] * 2
    assert [call.target for call in server.calls] == [PATH] * 2


def test_an_untrusted_https_proxy_is_not_sent_its_password(api, serve, kubeconfig, ca):
    proxy = serve(Call.tunnel, ca=trustme.CA())
    path = kubeconfig(api(ca=ca).url, ca=ca, cluster={"proxy-url": proxy.url.replace("//", "//a:b@")})

    with pytest.raises(Unreachable, match="not trusted"):
        get(Client.from_kubeconfig(path))

    assert not proxy.calls


@pytest.mark.parametrize("no_proxy", ["other.test", "127.0.0.1"])
def test_a_configuration_keeps_its_own_proxy_headers_and_no_proxy(api, no_proxy):
    from kubernetes.client import ApiClient, Configuration

    server, proxy = api(), api()
    configuration = Configuration(server.url)
    configuration.proxy, configuration.no_proxy = proxy.url, no_proxy
    configuration.proxy_headers = {"X-Team": "shop"}

    get(Client(ApiClient(configuration)))

    seen = [[call.headers.get("x-team") for call in each.calls] for each in (proxy, server)]
    assert seen == ([["shop"], []] if no_proxy == "other.test" else [[], [None]])


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_tls_server_name_is_the_name_that_is_checked_through_a_proxy(api, serve, connect, ca, scheme):
    server = api(ca=ca, name="api.test")
    with contextlib.closing(SocksProxy()) as socks:
        proxy = socks if scheme == "socks5" else serve(Call.tunnel, ca=ca if scheme == "https" else None)
        cluster = {"proxy-url": f"{scheme}://a:b@127.0.0.1:{proxy.port}", "tls-server-name": "api.test"}

        assert get(connect(server.url, ca=ca, cluster=cluster)).name == "a"

    assert proxy.calls


def test_an_https_proxy_is_not_shown_the_client_certificate(api, serve, connect, ca):
    server, proxy = api(ca=ca, client_ca=ca), serve(Call.tunnel, ca=ca, client_ca=ca)

    get(
        connect(server.url, inline_certificate(ca.issue_cert("ann")), ca=ca, cluster={"proxy-url": proxy.url})
    )

    assert (server.calls[0].certified_as, proxy.calls[0].certified_as) == ("ann", None)
