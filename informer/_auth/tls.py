"""TLS contexts that trust what kubectl trusts, on every Python, and files for inline certificates.

_inline_lock guards _inline.
"""

from __future__ import annotations

import os
import re
import ssl
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from informer._model.errors import ConfigError
from informer._runtime import fork

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")


class PemFile:
    """Certificates or keys, on disk because `ssl` reads keys only from files. It goes with this object."""

    def __init__(self, data: bytes) -> None:
        try:
            descriptor, self.path = tempfile.mkstemp(prefix="informer-", suffix=".pem")
            weakref.finalize(self, _remove, self.path, os.getpid())
            with open(descriptor, "wb") as file:
                file.write(data)
        except OSError as error:
            raise ConfigError(
                f"A certificate cannot be prepared ({error.strerror}). Inline data needs a writable "
                "temporary directory: set TMPDIR."
            ) from None


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's files alone.
        with suppress(OSError):
            os.remove(path)


_inline_lock = fork.lock()
_inline: dict[bytes, PemFile] = {}


def inline_file(data: bytes) -> str:
    """A file with this content. It lasts until exit, as users may copy its path from a Configuration."""
    with _inline_lock:
        if data not in _inline or not os.path.exists(_inline[data].path):
            _inline[data] = PemFile(data)
        return _inline[data].path


def tls_context(
    server: str,
    ca_file: str | None,
    cert_file: str | None = None,
    key_file: str | None = None,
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
            _trust_file(context, ca_file)
        if verify and ca_data:
            context.load_verify_locations(cadata=ca_data)
        if cert_file:
            # With no password given, OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(cert_file, key_file or None, password="")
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


def _trust_file(context: ssl.SSLContext, path: str) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        # One damaged certificate makes OpenSSL refuse a whole bundle. Go uses the others.
        for certificate in _CERTIFICATE.findall(Path(path).read_bytes()):
            with suppress(ssl.SSLError):
                context.load_verify_locations(cadata=certificate.decode())
        if not context.cert_store_stats()["x509"]:
            raise


def _trust_system(context: ssl.SSLContext) -> None:
    context.load_default_certs()
    # In these folders OpenSSL finds only files that are named by their hash. Go reads all.
    folders = [folder for folder in os.environ.get("SSL_CERT_DIR", "").split(os.pathsep) if folder]
    for path in {file.resolve() for folder in folders for file in Path(folder).glob("*")}:
        with suppress(OSError):
            context.load_verify_locations(path)
    if folders or os.environ.get("SSL_CERT_FILE") or context.cert_store_stats()["x509"]:
        return
    folder = ssl.get_default_verify_paths().capath
    if not (folder and any(Path(folder).glob("*"))):
        # A Python that sees no roots at all, such as python.org's for macOS, gets Mozilla's.
        import certifi

        context.load_verify_locations(certifi.where())
