"""Kubeconfig files as people have them."""

import json
import os

import pytest
import yaml

from informer import Client
from informer._model.errors import ConfigError
from tests.support.login_fixtures import read
from tests.support.scripted import TOKEN, document, inline_certificate, replace

URL = "https://127.0.0.1:1"

SPELLINGS = {
    "JSON": lambda d: json.dumps(d),
    "JSON with tabs and a BOM": lambda d: json.dumps(d, indent="\t").encode("utf-8-sig"),
    "BOM": lambda d: yaml.safe_dump(d).encode("utf-8-sig"),
    "CRLF": lambda d: yaml.safe_dump(d, line_break="\r\n"),
    "UTF-16": lambda d: yaml.safe_dump(d, line_break="\r\n").encode("utf-16"),
    "document markers": lambda d: f"# café\n---\n{yaml.safe_dump(d)}---\n",
    "empty fields": lambda d: yaml.safe_dump(d).replace(
        "    server:", "    proxy-url: ''\n    tls-server-name:\n    server:"
    ),
    "a number for a name": lambda d: yaml.safe_dump(d).replace(": main", ": 2024"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_logs_in(serve, ca, tmp_path, spelling):
    server = serve(ca=ca)
    client = Client.from_kubeconfig(
        replace(tmp_path / "config", SPELLINGS[spelling](document(server.url, ca=ca)))
    )

    read(client)

    assert (server.calls[0].token, client.namespace) == (TOKEN, "shop")


@pytest.mark.parametrize("name", ["007", "no", "1_000"])
def test_text_that_yaml_reads_as_something_else_is_refused_rather_than_altered(tmp_path, name):
    path = replace(tmp_path / "config", yaml.safe_dump(document(URL)).replace("shop", name))

    with pytest.raises(ConfigError, match="namespace: make it text, in quotes"):
        Client.from_kubeconfig(path)


def edited(old, new):
    return lambda url, ca: yaml.safe_dump(document(url, ca=ca)).replace(old, new)


ODD = {
    "a token like a time": edited(TOKEN, "12:30"),
    "an equals sign": edited(TOKEN, "="),
    "an empty item": edited("users:\n", "users:\n-\n"),
    "a merge key": edited(f"token: {TOKEN}", "<<: {token: merged}"),
    "names that are empty": edited(": main", ": ''"),
    "y for true": lambda url, ca: yaml.safe_dump(document(url, cluster={"insecure-skip-tls-verify": "y"})),
    "a password in the URL": lambda url, ca: document(
        url.replace("//", "//ann:p%40ss@"), inline_certificate(ca.issue_cert("ann")), ca=ca
    ),
    "plain: no scheme": lambda url, ca: document(url.removeprefix("http://"), {}),
    "plain: a missing user": lambda url, ca: document(url) | {"users": []},
}


@pytest.mark.parametrize("case", ODD)
def test_an_odd_kubeconfig_logs_in_as_it_does_for_kubectl(serve, ca, tmp_path, kubectl_reaches, case):
    server = serve(ca=None if case.startswith("plain") else ca)
    path = replace(tmp_path / "config", ODD[case](server.url, ca))

    read(Client.from_kubeconfig(path))

    assert kubectl_reaches(path)
    assert server.calls[0].token == server.calls[-1].token


def test_files_merge_as_for_kubectl(serve, tmp_path, monkeypatch):
    server = serve()
    whole = document(server.url)
    files = {
        "empty": "",
        "cluster": {"clusters": whole["clusters"], "users": None, "current-context": ""},
        "context": {"contexts": whole["contexts"], "current-context": "main"},
        "user": {"users": whole["users"]},
        "shadowed": document(URL, {"token": "other"}, namespace="other") | {"current-context": "other"},
    }
    paths = [tmp_path / "missing", "", *(replace(tmp_path / name, text) for name, text in files.items())]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))

    client = Client()
    read(client)

    assert (server.calls[0].token, client.namespace) == (TOKEN, "shop")


def test_relative_paths_start_from_the_file_that_holds_them(serve, ca, tmp_path, monkeypatch):
    server, leaf = serve(ca=ca, client_ca=ca), ca.issue_cert("ann")
    replace(tmp_path / "a/ca.pem", ca.cert_pem.bytes())
    replace(tmp_path / "b/keys/ann.pem", leaf.private_key_and_cert_chain_pem.bytes())
    replace(tmp_path / "token", f"{TOKEN}\r\n".encode("utf-8-sig"))
    user = {"client-certificate": "keys/ann.pem", "client-key": "./keys/ann.pem", "tokenFile": "../token"}
    whole = document(server.url, user, cluster={"certificate-authority": "ca.pem"})
    replace(tmp_path / "b/config", {"users": whole.pop("users")})
    replace(tmp_path / "a/config", whole)
    monkeypatch.chdir(tmp_path)
    client = Client.from_kubeconfig(os.pathsep.join(["a/config", "b/config"]))
    monkeypatch.chdir(tmp_path / "b/keys")

    read(client)

    assert (server.calls[0].certified_as, server.calls[0].token) == ("ann", TOKEN)


def test_a_kubeconfig_from_a_pipe_is_read_once(serve):
    server = serve()
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        yaml.safe_dump(document(server.url), pipe)
        pipe.close()

        read(Client.from_kubeconfig(f"/dev/fd/{reading}"))

    assert server.calls[0].token == TOKEN


def test_a_named_context_wins_and_may_have_no_user_or_namespace(serve, tmp_path):
    server = serve()
    whole = document(server.url)
    whole["contexts"].append({"name": "bare", "context": {"cluster": "main"}})
    client = Client.from_kubeconfig(replace(tmp_path / "config", whole), "bare")

    read(client)

    assert client.namespace == "default"
    assert "authorization" not in server.calls[0].headers


def test_disable_compression_is_obeyed(serve, kubeconfig):
    server = serve()

    read(Client.from_kubeconfig(kubeconfig(server.url, cluster={"disable-compression": True})))

    assert server.calls[0].headers["accept-encoding"] == "identity"


WHOLE = document(URL)
BROKEN = {
    "line 3, column": f"users:\n- user:\n    token: {TOKEN}: x\n",
    "not valid YAML": f"token: *{TOKEN}",
    "line 2.*a tab": f"users:\n\ttoken: {TOKEN}",
    "is empty": "",
    "is not usable": document("https://a b:6443"),
    "not a mapping": TOKEN,
    "save it as UTF-8": f"token: {TOKEN} é".encode("latin-1"),
    "no current-context.*contexts are: main": WHOLE | {"current-context": None},
    'no context "gone"': WHOLE | {"current-context": "gone"},
    'no cluster "main"': WHOLE | {"clusters": []},
    'no user "main"': WHOLE | {"users": []},
    "users must be a list": WHOLE | {"users": {"token": TOKEN}},
    "defined twice": WHOLE | {"users": WHOLE["users"] + document(URL, {"token": "b"})["users"]},
    "has no server": document(""),
    "Write it as https": document("ftp://127.0.0.1:6443"),
    "unusable token": document(URL, {"token": [TOKEN]}),
    "unusable insecure-skip-tls-verify": document(URL, cluster={"insecure-skip-tls-verify": "false"}),
    "gone.pem, which is missing": document(URL, cluster={"certificate-authority": "gone.pem"}),
    "client-key-data .* not base64 of PEM": document(
        URL, {"client-certificate": __file__, "client-key-data": TOKEN}
    ),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_kubeconfig_names_the_cause_and_never_the_token(tmp_path, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        Client.from_kubeconfig(replace(tmp_path / "config", BROKEN[cause]))

    assert TOKEN not in str(caught.value) and caught.value.__context__ is None


def test_a_folder_a_missing_file_and_text_in_place_of_a_path_are_errors(tmp_path):
    with pytest.raises(ConfigError, match="directory"):
        Client.from_kubeconfig(tmp_path)
    with pytest.raises(ConfigError, match="gone does not exist"):
        Client.from_kubeconfig(tmp_path / "gone")
    with pytest.raises(ConfigError, match=r"^The kubeconfig was given as text"):
        Client.from_kubeconfig(yaml.safe_dump(WHOLE))


def test_a_key_that_is_not_the_certificates_is_a_config_error(serve, kubeconfig, ca, tmp_path):
    cert = replace(tmp_path / "cert", ca.issue_cert("ann").cert_chain_pems[0].bytes())
    key = replace(tmp_path / "key", ca.issue_cert("bob").private_key_pem.bytes())
    path = kubeconfig(serve(ca=ca).url, {"client-certificate": str(cert), "client-key": str(key)}, ca=ca)

    with pytest.raises(ConfigError, match="key must belong to the certificate"):
        read(Client.from_kubeconfig(path))
