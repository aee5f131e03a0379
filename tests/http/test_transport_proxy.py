"""Proxies, and other ways in which the address is not simply the server's."""

import base64
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from informer._auth.login import api_client_login, kubeconfig_login
from informer._http.transport import Transport
from informer._model.errors import ConfigError, Unreachable
from informer._runtime.cancellation import Cancellation, Cancelled
from tests.support.scripted import CHUNKED, TOKEN, Call, SocksProxy, chunk, transport_for

pytestmark = pytest.mark.usefixtures("either_transport")


@pytest.mark.parametrize(
    ("suffix", "target"), [("/", "/api"), ("/k8s/c-1", "/k8s/c-1/api"), ("/a/", "/a/api")]
)
def test_a_server_url_may_have_a_path_or_a_trailing_slash(serve, kubeconfig, suffix, target):
    server = serve()

    transport_for(kubeconfig(server.url + suffix)).request("GET", "/api")

    assert server.calls[0].target == target


def test_tls_server_name_is_the_name_that_is_checked(serve, kubeconfig, ca):
    server = serve(ca=ca, name="api.test")
    path = kubeconfig(server.url, ca=ca, cluster={"tls-server-name": "api.test"})

    assert transport_for(path).request("GET", "/x") == b"ok"


def test_turning_verification_off_is_obeyed_and_logged(serve, kubeconfig, ca, caplog):
    path = kubeconfig(serve(ca=ca).url, cluster={"insecure-skip-tls-verify": True})

    assert transport_for(path).request("GET", "/x") == b"ok"
    assert "verification off" in caplog.text


@pytest.mark.parametrize("secure", [False, True], ids=["http proxy", "https proxy"])
def test_proxy_url_tunnels_with_its_password_whatever_no_proxy_says(
    serve, kubeconfig, ca, monkeypatch, secure
):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    # The stream is left open: its data must not get stuck between the two layers of TLS.
    server = serve(
        lambda call: [call.send(CHUNKED), *(call.send(chunk(b"a" * 99)) for _ in range(999))], ca=ca
    )
    proxy = serve(Call.tunnel, ca=ca if secure else None)
    path = kubeconfig(server.url, ca=ca, cluster={"proxy-url": proxy.url.replace("//", "//ann:p%40ss@")})

    with transport_for(path).stream("/x", timeout=20) as pieces:
        size = 0
        while size < 99 * 999:
            size += len(next(pieces))

    [connect] = proxy.calls
    assert (connect.method, connect.token, server.calls[0].token) == ("CONNECT", "", TOKEN)
    assert connect.headers["proxy-authorization"] == "Basic " + base64.b64encode(b"ann:p@ss").decode()
    assert "proxy-authorization" not in server.calls[0].headers


def test_proxy_url_holds_for_a_client_that_the_kubernetes_package_loaded(serve, kubeconfig, ca):
    from kubernetes.config import new_client_from_config

    proxy = serve(Call.tunnel)
    path = kubeconfig(serve(ca=ca).url, ca=ca, cluster={"proxy-url": proxy.url})

    assert Transport(api_client_login(new_client_from_config(str(path)))).request("GET", "/x") == b"ok"
    assert len(proxy.calls) == 1


def test_a_plain_server_is_asked_for_by_its_whole_url(serve, kubeconfig):
    server, proxy = serve(), serve()

    transport_for(kubeconfig(f"{server.url}/base", cluster={"proxy-url": proxy.url})).request("GET", "/x")

    assert (proxy.calls[0].target, server.calls) == (f"{server.url}/base/x", [])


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

    proxy = kubeconfig_login(kubeconfig(url), None).configuration.proxy

    assert proxy == ("http://127.0.0.1:3128" if proxied else None)


def test_a_proxys_refusal_names_the_proxy_but_not_its_password(serve, kubeconfig, ca):
    proxy = serve(lambda call: call.reply(407))
    path = kubeconfig(serve(ca=ca).url, ca=ca, cluster={"proxy-url": proxy.url.replace("//", "//a:hunter2@")})

    with pytest.raises(Unreachable, match=rf"proxy 127.0.0.1:{proxy.port}\).*407.*proxy-url") as caught:
        transport_for(path).request("GET", "/x")

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("url", ["ftp://a:hunter2@127.0.0.1", "http://a:hunter2@127.0.0.1:port"])
def test_an_unusable_proxy_url_is_a_config_error(kubeconfig, url):
    with pytest.raises(ConfigError, match="proxy's URL") as caught:
        kubeconfig_login(kubeconfig("https://127.0.0.1:1", cluster={"proxy-url": url}), None)

    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
def test_a_socks_proxy_resolves_the_name_for_us_and_for_the_official_api(serve, kubeconfig, ca, secure):
    from kubernetes.client import CoreApi

    server = serve(ca=ca if secure else None, name="localhost")
    with contextlib.closing(SocksProxy()) as proxy:
        cluster = {"proxy-url": f"socks5://ann:p%40ss@127.0.0.1:{proxy.port}"}
        login = kubeconfig_login(
            kubeconfig(server.url.replace("127.0.0.1", "localhost"), ca=ca, cluster=cluster), None
        )

        Transport(login).request("GET", "/x")
        CoreApi(login.api_client).get_api_versions(_preload_content=False).read()

    assert proxy.calls == [(b"ann", b"p@ss", b"localhost")] * 2
    assert [call.target for call in server.calls] == ["/x", "/api/"]


def test_a_cancel_ends_the_wait_for_a_silent_socks_proxy(kubeconfig):
    cancel = Cancellation()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(20)
        cluster = {"proxy-url": f"socks5://127.0.0.1:{listener.getsockname()[1]}"}
        transport = transport_for(kubeconfig("https://127.0.0.1:1", cluster=cluster))
        pending = pool.submit(transport.request, "GET", "/x", cancel=cancel)
        with listener.accept()[0] as peer:
            peer.recv(1)

            cancel.cancel()

            assert type(pending.exception(5)) is Cancelled


def test_an_untrusted_https_proxy_is_not_sent_its_password(serve, kubeconfig, ca):
    proxy = serve(Call.tunnel, ca=trustme.CA())
    path = kubeconfig(serve(ca=ca).url, ca=ca, cluster={"proxy-url": proxy.url.replace("//", "//a:b@")})

    with pytest.raises(Unreachable, match="not trusted"):
        transport_for(path).request("GET", "/x")

    assert not proxy.calls


@pytest.mark.parametrize("no_proxy", ["other.test", "127.0.0.1"])
def test_a_configuration_keeps_its_own_proxy_headers_and_no_proxy(serve, no_proxy):
    from kubernetes.client import ApiClient, Configuration

    server, proxy = serve(), serve()
    configuration = Configuration(server.url)
    configuration.proxy, configuration.no_proxy = proxy.url, no_proxy
    configuration.proxy_headers = {"X-Team": "shop"}

    Transport(api_client_login(ApiClient(configuration))).request("GET", "/x")

    seen = [[call.headers.get("x-team") for call in each.calls] for each in (proxy, server)]
    assert seen == ([["shop"], []] if no_proxy == "other.test" else [[], [None]])
