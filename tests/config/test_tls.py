"""Which certificates are trusted. Where kubectl is at hand, it is given the same kubeconfig."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from kubernetes import client as official
from kubernetes import config

from informer import Client
from informer._model.errors import ConfigError, Unreachable
from tests.support.login_fixtures import read
from tests.support.scripted import inline_certificate, replace

pytestmark = pytest.mark.usefixtures("either_client")

LOOPBACK = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
IS_CA = x509.BasicConstraints(ca=True, path_length=None)
FOR_CLIENTS = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH])
DAMAGED = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


def certificate(name, issuer, *extensions, days=(-1, 1), key=None):
    """With no key identifiers or key usage, and nothing marked critical, as older clusters have them."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    begins, ends = (datetime.now(UTC) + timedelta(each) for each in days)
    builder = x509.CertificateBuilder(
        issuer.subject if issuer else subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        begins,
        ends,
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    pem = builder.sign(issuer.key if issuer else key, hashes.SHA256()).public_bytes(
        serialization.Encoding.PEM
    )
    return SimpleNamespace(key=key, subject=subject, pem=pem, chain=pem + (issuer.chain if issuer else b""))


def authority(issuer=None, **options):
    return certificate("intermediate" if issuer else "kubernetes", issuer, IS_CA, **options)


def served_by(issuer, *extensions, **options):
    return certificate("api.test", issuer, *(extensions or [LOOPBACK]), **options)


def names(*dns_names):
    return x509.SubjectAlternativeName([x509.DNSName(name) for name in dns_names])


# Each gives the kubeconfig's CA, the server's certificate, and perhaps a tls-server-name.
ACCEPTED = {
    "a CA with no key identifiers": lambda: ((ca := authority()).pem, served_by(ca)),
    "an intermediate alone": lambda: ((ca := authority(authority())).pem, served_by(ca)),
    "the root of a chain": lambda: ((ca := authority()).pem, served_by(authority(ca))),
    "the server's own certificate": lambda: ((own := served_by(authority())).pem, own),
    "a self-signed server": lambda: ((own := served_by(None)).pem, own),
    "a damaged certificate in the bundle": lambda: (DAMAGED + (ca := authority()).pem, served_by(ca)),
    "comments and CRLF": lambda: (
        "# é\n".encode() + (ca := authority()).pem.replace(b"\n", b"\r\n"),
        served_by(ca),
    ),
    "a wildcard": lambda: ((ca := authority()).pem, served_by(ca, names("*.corp.test")), "api.corp.test"),
    "a final dot": lambda: ((ca := authority()).pem, served_by(ca, names("api.test")), "API.test."),
    "a CA of 1024 bits": lambda: (
        (ca := authority(key=rsa.generate_private_key(65537, 1024))).pem,
        served_by(ca),
    ),
}
REFUSED = {
    "another CA of the same name": lambda: (authority().pem, served_by(authority())),
    "a sibling intermediate": lambda: (authority(root := authority()).pem, served_by(authority(root))),
    "an expired server": lambda: ((ca := authority()).pem, served_by(ca, days=(-2, -1))),
    "a server not yet valid": lambda: ((ca := authority()).pem, served_by(ca, days=(1, 2))),
    "an expired CA": lambda: ((ca := authority(days=(-2, -1))).pem, served_by(ca)),
    "an expired intermediate": lambda: ((ca := authority(authority(), days=(-2, -1))).pem, served_by(ca)),
    "another name": lambda: ((ca := authority()).pem, served_by(ca, names("other.test"))),
    "a common name alone": lambda: ((ca := authority()).pem, certificate("api.test", ca), "api.test"),
    "half a wildcard": lambda: (
        (ca := authority()).pem,
        served_by(ca, names("a*.corp.test")),
        "api.corp.test",
    ),
    "a client's certificate": lambda: ((ca := authority()).pem, served_by(ca, LOOPBACK, FOR_CLIENTS)),
    "an issuer that is no CA": lambda: (
        (ca := authority()).pem,
        served_by(certificate("node", ca, LOOPBACK)),
    ),
    "a trusted one that is no CA": lambda: ((ca := certificate("node", None, LOOPBACK)).pem, served_by(ca)),
}


@pytest.fixture
def scene(serve, kubeconfig, ca, tmp_path):
    """Gives a server with that certificate, and a kubeconfig with that CA."""

    def scene(trusted, own, server_name=None):
        key = own.key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        server = serve(ca=ca)
        server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.tls.set_ciphers("DEFAULT:@SECLEVEL=0")
        server.tls.load_cert_chain(replace(tmp_path / "server.pem", own.chain + key))
        ca_file = trusted and str(replace(tmp_path / "ca.pem", trusted))
        cluster = {"certificate-authority": ca_file, "tls-server-name": server_name}
        return server, kubeconfig(server.url, cluster=cluster)

    return scene


@pytest.mark.parametrize("case", ACCEPTED)
def test_what_kubectl_trusts_is_trusted_by_us_and_by_the_official_api(scene, case):
    server, path = scene(*ACCEPTED[case]())
    client = Client.from_kubeconfig(path)

    read(client)
    official.CoreApi(client.api_client).get_api_versions(_preload_content=False).read()

    assert len(server.calls) == 2


@pytest.mark.parametrize("case", REFUSED)
def test_what_kubectl_distrusts_is_sent_nothing(scene, case):
    server, path = scene(*REFUSED[case]())

    with pytest.raises(Unreachable, match="not trusted"):
        read(Client.from_kubeconfig(path))

    assert not server.calls


@pytest.mark.parametrize("case", ACCEPTED | REFUSED)
def test_kubectl_agrees_about_each_certificate(scene, kubectl_reaches, case):
    _, path = scene(*(ACCEPTED | REFUSED)[case]())

    assert kubectl_reaches(path) == (case in ACCEPTED)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_the_systems_trust_applies_only_where_no_ca_is_named(scene, tmp_path, monkeypatch, variable):
    own = served_by(ca := authority())
    file = replace(tmp_path / "roots/company.crt", ca.pem)
    monkeypatch.setenv(variable, str(file if variable == "SSL_CERT_FILE" else file.parent))
    server, path = scene(None, own)
    client = Client.from_kubeconfig(path)

    read(client)
    official.CoreApi(client.api_client).get_api_versions(_preload_content=False).read()

    assert len(server.calls) == 2
    with pytest.raises(Unreachable, match="not trusted"):
        read(Client.from_kubeconfig(scene(authority().pem, own)[1]))


@pytest.mark.parametrize("login", ["token", "certificate"])
def test_a_ca_beside_insecure_skip_tls_verify_is_refused_after_the_kubernetes_package_loaded_it(
    kubeconfig, ca, monkeypatch, login
):
    user = inline_certificate(ca.issue_cert("ann")) if login == "certificate" else None
    path = kubeconfig("https://127.0.0.1:1", user, ca=ca, cluster={"insecure-skip-tls-verify": True})
    monkeypatch.setenv("KUBECONFIG", str(path))

    with pytest.raises(ConfigError, match="insecure-skip-tls-verify"):
        Client(config.new_client_from_config(str(path)))


@pytest.mark.parametrize(
    ("asserted", "trusted"), [(False, True), ("api.test", True), ("b.test", False), (None, False)]
)
def test_a_configurations_assert_hostname_is_obeyed(serve, ca, tmp_path, asserted, trusted):
    server = serve(ca=ca, name="api.test")
    configuration = official.Configuration(server.url)
    configuration.ssl_ca_cert = str(replace(tmp_path / "ca", ca.cert_pem.bytes()))
    configuration.assert_hostname = asserted
    client = Client(official.ApiClient(configuration))

    if trusted:
        assert read(client) == "ok"
    else:
        with pytest.raises(Unreachable, match="not trusted"):
            read(client)


def test_an_encrypted_key_is_an_error_and_not_a_prompt(serve, kubeconfig, ca, tmp_path):
    own = served_by(None)
    key = own.key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"pw"),
    )
    pem = str(replace(tmp_path / "client.pem", own.pem + key))
    path = kubeconfig(serve(ca=ca).url, {"client-certificate": pem, "client-key": pem}, ca=ca)

    with pytest.raises(ConfigError, match="unencrypted PEM"):
        read(Client.from_kubeconfig(path))


def test_the_certificates_are_loaded_once_for_all_connections(serve, kubeconfig, ca, monkeypatch):
    server = serve(lambda call: call.reply(headers=[("Connection", "close")]), ca=ca)
    client, loads = Client.from_kubeconfig(kubeconfig(server.url, ca=ca)), []
    load = ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(
        ssl.SSLContext, "load_verify_locations", lambda *args, **named: loads.append(load(*args, **named))
    )

    for _ in range(5):
        read(client)

    assert (server.accepted, len(loads)) == (5, 1)
