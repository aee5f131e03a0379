"""Turns failed connections and refused requests into errors. Nothing here opens a socket."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Mapping

from urllib3.util.ssl_match_hostname import CertificateError

from informer._auth.credentials import Credentials, Refused
from informer._http.status import reply_error
from informer._model.errors import ApiError, Unreachable
from informer._model.text import printable

# UnicodeError is what a host name with an empty or overlong label raises.
FAILURES = (OSError, CertificateError, UnicodeError)

CLOSED = "the connection was closed with no reply"
CUT = "the connection was cut in the middle of the reply"
NOT_HTTP = "the reply is not valid HTTP"
ENDLESS = "the reply's headers have no end"


class BadReply(OSError):
    """What came is not a usable HTTP reply."""


class ProxyRefusal(OSError):
    """The proxy would not connect us."""


def was_cut_short(error: BaseException) -> bool:
    """Whether a reply began well and did not end, so that asking for less may help."""
    return bool(vars(error).get("_was_cut_short"))


def silence(seconds: float) -> TimeoutError:
    return TimeoutError(f"timed out after {seconds:g} s of silence")


def refusal(
    code: int, headers: Mapping[bytes, bytes], body: bytes, context: str, credentials: Credentials
) -> ApiError:
    # A gateway's error page may quote the request's headers. A very short token would match any text.
    token = (credentials.authorization or "").rpartition(" ")[2]
    if len(token) >= 8:
        body = body.replace(token.encode(), b"[token]")
    return reply_error(code, headers, body, context)


def blames_credentials(error: BaseException, credentials: Credentials) -> Refused:
    """Whether other credentials might do. If so the request was not carried out, and can be sent again."""
    if isinstance(error, ApiError):
        return Refused.REQUEST if error.status == 401 else Refused.NO
    alert = (getattr(error, "reason", None) or "") if isinstance(error, ssl.SSLError) else ""
    alert = alert.partition("_ALERT_")[2]  # An alert is the other side's verdict.
    about_ours = "CERTIFICATE" in alert or alert == "UNKNOWN_CA"
    return Refused.HANDSHAKE if about_ours and credentials.cert_file else Refused.NO


def explain(
    error: BaseException, context: str, server: str, *, maybe_applied: bool = False, had_begun: bool = False
) -> Unreachable:
    cause = printable(getattr(error, "strerror", None) or str(error) or type(error).__name__, 300)
    if isinstance(error, ssl.SSLCertVerificationError | CertificateError):
        cause = f"its TLS certificate is not trusted ({getattr(error, 'verify_message', cause)})"
        remedy = "Check certificate-authority and tls-server-name in the kubeconfig."
    elif had_begun and not isinstance(error, TimeoutError | BadReply):
        cause = CUT
        remedy = (
            "Check the network. The server also cuts any reply but a watch's after 60 s, so ask for less."
        )
    elif isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        cause = f"TLS failed ({getattr(error, 'reason', None) or cause})"
        remedy = "Check that the address serves https, and that it accepts the client certificate."
    elif isinstance(error, socket.gaierror | UnicodeError):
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
    elif isinstance(error, ProxyRefusal):
        remedy = "Check proxy-url or HTTPS_PROXY, and the proxy's credentials."
    else:
        remedy = "Check that the server is running and that this address leads to it."
    if maybe_applied:
        remedy += " The write may have been applied."
    failure = Unreachable(f"{context}: no usable answer from {server}: {cause}. {remedy}")
    vars(failure)["_was_cut_short"] = had_begun and not isinstance(error, BadReply)
    return failure
