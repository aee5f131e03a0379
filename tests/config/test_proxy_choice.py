"""Which proxy the variables choose. Of the servers named here, only the test's own is ever contacted."""

import pytest

from informer import Client, ConfigError
from tests.support.login_fixtures import read

PROXY, OTHER = "http://127.0.0.1:3128", "http://127.0.0.1:8080"

# NO_PROXY, the server, and whether Go's httpproxy package goes round the proxy.
NO_PROXY = [
    ("*", "api.corp", True),
    ("a.test, * ", "192.0.2.7", True),
    ("*.corp", "api.corp", True),
    ("*.corp", "corp", False),
    ("*corp", "api.corp", False),
    (".corp", "a.b.corp", True),
    (".api.corp", "api.corp", False),
    ("corp", "corp", True),
    ("corp", "api.corp", True),
    ("corp", "megacorp", False),
    ("API.Corp", "api.CORP", True),
    (" a.test ,, api.corp ", "api.corp", True),
    ("a.test api.corp", "api.corp", False),
    ("api.corp:6443", "api.corp:6443", True),
    ("api.corp:6443", "api.corp:443", False),
    ("api.corp:443", "api.corp", True),
    ("*.corp:6443", "api.corp:6443", True),
    ("api.corp:", "api.corp", True),
    (":443", "api.corp", False),
    ("https://api.corp", "api.corp", False),
    ("bücher.test", "api.xn--bcher-kva.test", True),
    ("xn--bcher-kva.test", "api.bücher.test", True),
    ("192.0.2.7", "192.0.2.7:6443", True),
    ("192.0.2.7:6443", "192.0.2.7:6443", True),
    ("192.0.2.7:6443", "192.0.2.7", False),
    ("2.7", "192.0.2.7", False),
    ("192.0.2.*", "192.0.2.7", False),
    ("192.0.2.9/24", "192.0.2.7", True),
    ("192.0.2.0/30", "192.0.2.7", False),
    ("192.0.2.0/24", "[::ffff:192.0.2.7]", True),
    ("192.0.2.0/99", "192.0.2.7", False),
    ("0.0.0.0/0", "api.corp", False),
    ("2001:db8::/32", "[2001:db8::7]:6443", True),
    ("2001:db8:1::/48", "[2001:db8::7]", False),
    ("2001:db8::/32", "192.0.2.7", False),
    ("2001:DB8:0::7", "[2001:db8::7]:6443", True),
    ("[2001:db8::7]:6443", "[2001:db8::7]:6443", True),
    ("[2001:db8::7]:6443", "[2001:db8::7]", False),
    ("", "localhost:6443", True),
    ("", "127.8.0.1", True),
    ("", "[::1]", True),
]


@pytest.fixture
def choice(kubeconfig, monkeypatch):
    def choice(url, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return Client.from_kubeconfig(kubeconfig(url, {})).api_client.configuration.proxy

    return choice


@pytest.mark.parametrize(("no_proxy", "server", "direct"), NO_PROXY)
def test_no_proxy_means_what_it_means_to_go(choice, caplog, no_proxy, server, direct):
    assert choice(f"https://{server}", {"HTTPS_PROXY": PROXY, "NO_PROXY": no_proxy}) == (
        None if direct else PROXY
    )
    assert not caplog.records


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({"HTTP_PROXY": PROXY}, None),
        ({"https_proxy": PROXY}, PROXY),
        ({"https_proxy": OTHER, "HTTPS_PROXY": PROXY}, PROXY),
        ({"https_proxy": "", "HTTPS_PROXY": PROXY}, PROXY),
        ({"https_proxy": PROXY, "HTTPS_PROXY": ""}, PROXY),
        ({"HTTPS_PROXY": PROXY, "no_proxy": "corp", "NO_PROXY": "other"}, PROXY),
        ({"HTTPS_PROXY": PROXY, "no_proxy": "other", "NO_PROXY": "corp"}, None),
        ({"HTTPS_PROXY": PROXY, "no_proxy": "corp", "NO_PROXY": ""}, None),
        ({"ALL_PROXY": PROXY, "all_proxy": PROXY}, None),
    ],
    ids=str,
)
def test_upper_case_wins_and_all_proxy_is_ignored(choice, caplog, variables, chosen):
    assert choice("https://api.corp", variables) == chosen
    assert not caplog.records


def test_a_plain_server_takes_http_proxy_except_under_cgi(choice):
    assert choice("http://api.corp", {"HTTP_PROXY": PROXY, "HTTPS_PROXY": OTHER}) == PROXY
    with pytest.raises(ConfigError, match="CGI"):
        choice("http://api.corp", {"REQUEST_METHOD": "GET"})


@pytest.mark.parametrize(
    "no_proxy", ["", "*", "x, *", "0.0.0.0:{port}", "0.0.0.0:1", "0.0.0.0/8", "::/0", "0.*"]
)
def test_kubectl_goes_the_same_way(serve, kubeconfig, kubectl_reaches, monkeypatch, no_proxy):
    server, proxy = serve(), serve()
    # This address leads to our own server, yet is not exempt as loopback is.
    path = kubeconfig(f"http://0.0.0.0:{server.port}", {})
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", no_proxy.format(port=server.port))

    read(Client.from_kubeconfig(path))

    assert kubectl_reaches(path)
    assert not (server.calls and proxy.calls)
