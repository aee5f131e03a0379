"""Says why a connection failed, and what to do about it."""

from __future__ import annotations

import http.client
import socket
import ssl

import urllib3.exceptions

from informer._http.wire import BadReply
from informer._model.errors import ConfigError, InformerError, Unreachable
from informer._model.text import printable

FAILURES = (
    OSError,
    http.client.HTTPException,
    urllib3.exceptions.HTTPError,
    urllib3.util.ssl_match_hostname.CertificateError,
)

_UNUSABLE_FILE = ("PEM lib", "KEY_VALUES_MISMATCH", "NO_CERTIFICATE_OR_CRL_FOUND", "key is encrypted")


def explain(error: BaseException, context: str, server: str, *, maybe_applied: bool = False) -> InformerError:
    while isinstance(error, urllib3.exceptions.HTTPError) and error.__cause__ is not None:
        error = error.__cause__
    cause = printable(getattr(error, "strerror", None) or str(error) or type(error).__name__, 300)
    if isinstance(error, FileNotFoundError | IsADirectoryError) or any(s in cause for s in _UNUSABLE_FILE):
        return ConfigError(
            f"{context}: the CA, client certificate or key for {server} cannot be loaded: {cause}. "
            "Each must exist as unencrypted PEM, and the key must belong to the certificate."
        )
    if isinstance(error, ssl.SSLCertVerificationError | urllib3.util.ssl_match_hostname.CertificateError):
        cause = f"its TLS certificate is not trusted ({getattr(error, 'verify_message', cause)})"
        remedy = "Check certificate-authority and tls-server-name in the kubeconfig."
    elif isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        cause = f"TLS failed ({getattr(error, 'reason', None) or cause})"
        remedy = "Check that the address serves https, and that it accepts the client certificate."
    elif isinstance(error, socket.gaierror):
        cause = f"the name was not found ({cause})"
        remedy = "Check the address, DNS and any VPN."
    elif isinstance(error, TimeoutError):
        cause = cause if cause.startswith("timed out after") else "timed out"
        remedy = "Check the network and the server's load, or allow more time."
    elif isinstance(error, BadReply):
        remedy = (
            "Ask for less at a time, with a selector or smaller pages."
            if "limit" in cause
            else "Check that the address is an API server, and any proxy on the way."
        )
    elif isinstance(error, http.client.HTTPException) or cause.startswith("Tunnel"):
        remedy = "Check proxy-url or HTTPS_PROXY, and the proxy's credentials."
    else:
        remedy = "Check that the server is running and that this address leads to it."
    if maybe_applied:
        remedy += " The write may have been applied."
    return Unreachable(f"{context}: no usable answer from {server}: {cause}. {remedy}")
