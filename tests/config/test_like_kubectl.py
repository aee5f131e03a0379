"""The same kubeconfig is given to kubectl and to a Client. They must log in alike, or both refuse it."""

import base64
import json

import pytest
import yaml

from informer import Client, ConfigError
from tests.support.login_fixtures import read
from tests.support.scripted import TOKEN, document, inline_certificate, replace

OIDC = {
    "name": "oidc",
    "config": {"idp-issuer-url": "https://127.0.0.1:1", "client-id": "a", "id-token": "b"},
}


@pytest.fixture
def scene(serve, ca, plugin, tmp_path):
    """A server, with the parts that kubeconfigs for it are made of."""
    scene, leaf = serve(ca=ca, client_ca=ca), ca.issue_cert("ann")
    plugin.user["exec"]["interactiveMode"] = "Never"
    scene.plugin, scene.certificate, scene.ca = plugin.user, inline_certificate(leaf), ca
    scene.ca_file = str(replace(tmp_path / "ca", ca.cert_pem.bytes()))
    scene.pem_file = str(replace(tmp_path / "pem", leaf.private_key_and_cert_chain_pem.bytes()))
    scene.token_file = str(replace(tmp_path / "token", "from-file\n"))
    scene.document = lambda user=None, **options: document(scene.url, user, ca=ca, **options)
    scene.text = yaml.safe_dump(scene.document())
    return scene


TAKEN = {
    "a date for a token": lambda s: s.text.replace(TOKEN, "2024-01-02"),
    "a date that does not exist": lambda s: s.text.replace(TOKEN, "2024-13-45"),
    "a time for a name": lambda s: s.text.replace(": main", ": 2024-01-02T03:04:05Z"),
    "an unknown tag": lambda s: s.text.replace(TOKEN, "!secret 123"),
    "an unknown tag on a mapping": lambda s: s.text.replace("- cluster:", "- cluster: !mine"),
    "binary": lambda s: s.text.replace(TOKEN, "!!binary " + base64.b64encode(b"abc").decode()),
    "a merge sign for a token": lambda s: s.text.replace(TOKEN, "<<"),
    "a key given twice": lambda s: s.text.replace(f"token: {TOKEN}", "token: a\n    token: b"),
    "a tab after a colon": lambda s: s.text.replace("token: ", "token:\t"),
    "old Mac line ends": lambda s: s.text.replace("\n", "\r"),
    "accents": lambda s: s.text.replace(": main", ": café").encode("utf-16"),
    "JSON with escapes": lambda s: json.dumps(s.document(name="café/a")).replace("a/", r"a\u002f"),
    "JSON with a last comma": lambda s: json.dumps(s.document())[:-1] + ",}",
    "apiVersion and kind": lambda s: s.document() | {"apiVersion": "v1", "kind": "Config"},
    "an empty kind": lambda s: s.document() | {"apiVersion": "", "kind": ""},
    "a token beside a token file": lambda s: s.document({"token": "a", "tokenFile": s.token_file}),
    "a token beside an auth-provider": lambda s: s.document({"token": "a", "auth-provider": OIDC}),
    "a password beside an auth-provider": lambda s: s.document(
        {"username": "a", "password": "b", "auth-provider": OIDC}
    ),
    "a token file beside a password": lambda s: s.document({"tokenFile": s.token_file, "password": "b"}),
    "a key with no certificate": lambda s: s.document({"token": "a", "client-key": "gone"}),
    "a certificate beside a token": lambda s: s.document(s.certificate | {"token": "a"}),
    "impersonation": lambda s: s.document(
        {"token": "a", "as": "b", "as-uid": "1", "as-groups": ["c", "d"], "as-user-extra": {"e/f": ["g"]}}
    ),
    "an empty list of groups": lambda s: s.document({"token": "a", "as-groups": [], "as-user-extra": {}}),
}
# The key is a part of the error.
REFUSED = {
    "insecure-skip-tls-verify": lambda s: s.document(cluster={"insecure-skip-tls-verify": True}),
    "certificate-authority and certificate-authority-data": lambda s: s.document(
        cluster={"certificate-authority": s.ca_file}
    ),
    "client-key and client-key-data": lambda s: s.document(s.certificate | {"client-key": s.pem_file}),
    "no client-key": lambda s: s.document({"client-certificate": s.pem_file}),
    "token and username": lambda s: s.document({"token": "a", "username": "b", "password": "c"}),
    "tokenFile and username": lambda s: s.document({"tokenFile": s.token_file, "username": "b"}),
    "exec and auth-provider": lambda s: s.document(s.plugin | {"auth-provider": OIDC}),
    "as-groups but no `as`": lambda s: s.document({"token": "a", "as-groups": ["b"]}),
    "its kind": lambda s: s.document() | {"kind": "Secret"},
    "its apiVersion": lambda s: s.document() | {"apiVersion": "v2"},
    "UTF-8": lambda s: s.text.replace(": main", ": café").encode("latin-1"),
    "a character that YAML forbids": lambda s: s.text.encode("utf-16-be"),
}


def identity(call):
    impersonation = sorted((name, value) for name, value in call.header_list if name.startswith("imp"))
    return call.token, call.certified_as, impersonation


@pytest.mark.parametrize("case", TAKEN)
def test_what_kubectl_takes_gives_the_same_identity(scene, tmp_path, kubectl_reaches, case):
    path = replace(tmp_path / "config", TAKEN[case](scene))
    assert kubectl_reaches(path)

    read(Client.from_kubeconfig(path))

    assert identity(scene.calls[-1]) == identity(scene.calls[0])


@pytest.mark.parametrize("cause", REFUSED)
def test_what_kubectl_refuses_is_a_config_error(scene, tmp_path, kubectl_reaches, cause):
    path = replace(tmp_path / "config", REFUSED[cause](scene))
    assert not kubectl_reaches(path)

    with pytest.raises(ConfigError, match=cause):
        Client.from_kubeconfig(path)
