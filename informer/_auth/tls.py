"""TLS contexts that trust what kubectl trusts, on every Python."""

from __future__ import annotations

import os
import re
import ssl
from contextlib import suppress
from pathlib import Path

from informer._auth.pem import PemFile, content, on_disk
from informer._model.errors import ConfigError

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")


def tls_context(
    server: str,
    ca_file: PemFile | None,
    cert_file: PemFile | None = None,
    key_file: PemFile | None = None,
    *,
    ca_data: str | bytes | None = None,
    verify: bool = True,
) -> ssl.SSLContext:
    """A context for any number of connections. With no CA, it trusts what the system does."""
    # Not create_default_context(): from Python 3.13 that refuses the CAs of older EKS and GKE clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The CA need not be a root.
    context.hostname_checks_common_name = False
    context.post_handshake_auth = True
    context.set_alpn_protocols(["http/1.1"])
    _allow_gos_key_sizes(context)
    try:
        if key_log := os.environ.get("SSLKEYLOGFILE"):
            context.keylog_filename = key_log
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif not (ca_file or ca_data):
            _trust_system(context)
        if verify and ca_file:
            _trust(context, ca_file)
        if verify and ca_data:
            context.load_verify_locations(cadata=ca_data)
        if cert_file:
            with on_disk(cert_file) as cert_path, on_disk(key_file or cert_path) as key_path:
                # With no password given, OpenSSL would ask the terminal for that of an encrypted key.
                context.load_cert_chain(cert_path, key_path, password="")
        return context
    except OSError as error:
        cause = error.strerror or str(error)
    raise ConfigError(
        f"The CA, client certificate or key for {server} cannot be loaded: {cause}. "
        "Each must exist as unencrypted PEM, and the key must belong to the certificate."
    )


def _allow_gos_key_sizes(context: ssl.SSLContext) -> None:
    """Go takes RSA keys from 1024 bits, as OpenSSL does at level 1.

    Before OpenSSL 3 that level also took SHA-1 signatures, which Go refuses. It would let in weak
    Diffie-Hellman groups too, so those ciphers, which Go does not have, are left out.
    """
    if ssl.OPENSSL_VERSION_INFO >= (3,) and context.security_level == 2:
        names = [cipher["name"] for cipher in context.get_ciphers() if cipher["kea"] != "kx-dhe"]
        context.set_ciphers(":".join([*names, "@SECLEVEL=1"]))


def _trust(context: ssl.SSLContext, bundle: PemFile) -> None:
    """Like Go, take each certificate that can be read, and skip whatever else the bundle holds."""
    for certificate in _CERTIFICATE.findall(content(bundle)):
        with suppress(ssl.SSLError):
            context.load_verify_locations(cadata=certificate.decode())
    if not context.cert_store_stats()["x509"]:
        raise OSError("the CA holds no certificate")


def _trust_system(context: ssl.SSLContext) -> None:
    context.load_default_certs()
    # In these folders OpenSSL finds only files that are named by their hash. Go reads all.
    folders = [folder for folder in os.environ.get("SSL_CERT_DIR", "").split(os.pathsep) if folder]
    for path in {file.resolve() for folder in folders for file in Path(folder).glob("*")}:
        with suppress(OSError):
            context.load_verify_locations(path)
