"""Certificates and keys, and TLS contexts that trust what kubectl trusts, on every version of Python.

A certificate or a key is either a path or inline data. Inline data stays in memory, so that a process that is
killed leaves no key behind. It is written to disk in two cases: for the moment in which `ssl` loads a key,
and for the kubernetes package, which accepts only paths.

_lock guards _known and each InlineFile's _path.
"""

from __future__ import annotations

import hashlib
import os
import re
import ssl
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from informer._model.errors import ConfigError
from informer._runtime import fork

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")

_lock = fork.lock()
_known: dict[bytes, InlineFile] = {}


class InlineFile:
    """The content of a PEM file, from a kubeconfig's `-data` field or from a plugin."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._path = ""

    def __repr__(self) -> str:
        return f"<InlineFile {hashlib.sha256(self.data).hexdigest()[:16]}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InlineFile) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def lasting_path(self) -> str:
        """The path of a private file with this content. The file lasts as long as this object."""
        with _lock:
            if not os.path.exists(self._path):  # The file is not written yet, or was cleaned out of /tmp.
                self._path = _write(self.data)
                weakref.finalize(self, _remove, self._path, os.getpid())
            return self._path


PemFile: TypeAlias = str | InlineFile  # a str is a path


class TlsFiles(NamedTuple):
    """A CA, a client certificate and its key, under the names that a Configuration has for them."""

    ssl_ca_cert: PemFile | None = None
    cert_file: PemFile | None = None
    key_file: PemFile | None = None


def inline_file(data: bytes) -> InlineFile:
    """Return the InlineFile for this data. Equal data always gives the same instance.

    The instance is kept until the process exits, and so is any temporary file that it has written. A program
    may have copied that file's path from a Configuration.
    """
    with _lock:
        return _known.setdefault(data, InlineFile(data))


def content(file: PemFile) -> bytes:
    return file.data if isinstance(file, InlineFile) else Path(file).read_bytes()


@contextmanager
def on_disk(file: PemFile) -> Iterator[str]:
    """Give a path for `file`. Inline data is written to a temporary file, which is removed afterwards."""
    if not isinstance(file, InlineFile):
        yield file
        return
    path = _write(file.data)
    try:
        yield path
    finally:
        _remove(path, os.getpid())


def _write(data: bytes) -> str:
    path = ""
    try:
        descriptor, path = tempfile.mkstemp(prefix="informer-", suffix=".pem")
        with open(descriptor, "wb") as file:
            file.write(data)
        return path
    except OSError as error:
        _remove(path, os.getpid())
        raise ConfigError(
            f"A certificate cannot be prepared ({error.strerror}). Inline data needs a writable "
            "temporary directory: set TMPDIR."
        ) from None


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's files alone.
        with suppress(OSError):
            os.remove(path)


def tls_context(
    server: str,
    ca_file: PemFile | None,
    cert_file: PemFile | None = None,
    key_file: PemFile | None = None,
    *,
    ca_data: str | bytes | None = None,
    verify: bool = True,
) -> ssl.SSLContext:
    """Make a client's TLS context. If no CA is given, the context trusts the system's roots.

    `server` is used only in the error message.
    """
    # ssl.create_default_context() is avoided, because from Python 3.13 it refuses the CAs of older EKS and
    # GKE clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The CA need not be a root.
    context.hostname_checks_common_name = False
    context.post_handshake_auth = True
    context.set_alpn_protocols(["http/1.1"])
    _allow_1024_bit_rsa(context)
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
                # Without `password`, OpenSSL would prompt on the terminal if the key is encrypted.
                context.load_cert_chain(cert_path, key_path, password="")
        return context
    except OSError as error:
        cause = error.strerror or str(error)
    raise ConfigError(
        f"The CA, client certificate or key for {server} cannot be loaded: {cause}. "
        "Each must exist as unencrypted PEM, and the key must belong to the certificate."
    )


def _allow_1024_bit_rsa(context: ssl.SSLContext) -> None:
    """Accept RSA keys from 1024 bits, as kubectl does, by lowering OpenSSL's security level to 1.

    This is not done before OpenSSL 3, where level 1 also accepts SHA-1 signatures, which kubectl refuses.
    Level 1 accepts weak Diffie-Hellman groups too, so the DHE ciphers are removed. kubectl has none of them.
    """
    if ssl.OPENSSL_VERSION_INFO >= (3,) and context.security_level == 2:
        names = [cipher["name"] for cipher in context.get_ciphers() if cipher["kea"] != "kx-dhe"]
        context.set_ciphers(":".join([*names, "@SECLEVEL=1"]))


def _trust(context: ssl.SSLContext, bundle: PemFile) -> None:
    """Trust each readable certificate in the bundle. Like kubectl, skip whatever else the bundle holds."""
    for certificate in _CERTIFICATE.findall(content(bundle)):
        with suppress(ssl.SSLError):
            context.load_verify_locations(cadata=certificate.decode())
    if not context.cert_store_stats()["x509"]:
        raise OSError("the CA holds no certificate")


def _trust_system(context: ssl.SSLContext) -> None:
    context.load_default_certs()
    # In SSL_CERT_DIR, OpenSSL finds only the files that are named by their hash. kubectl reads every file
    # there, so load them all.
    folders = [folder for folder in os.environ.get("SSL_CERT_DIR", "").split(os.pathsep) if folder]
    for path in {file.resolve() for folder in folders for file in Path(folder).glob("*")}:
        with suppress(OSError):
            context.load_verify_locations(path)
