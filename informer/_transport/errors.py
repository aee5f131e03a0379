"""Turns error replies and failed connections into the library's errors, with messages that are safe to log.

- An error reply becomes an ApiError. The API server often quotes the request's values in its message. So for
  Secrets the message is withheld, apart from the parts that are known to hold no values.
- A failed connection becomes Unreachable, with its likely cause and a remedy.
"""

from __future__ import annotations

import re
import socket
import ssl
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from typing import Any

from urllib3.util.ssl_match_hostname import CertificateError

from informer._model import rawjson
from informer._model.errors import ApiError, Unreachable, api_error, printable

# A Retry-After is cut to this many seconds. A longer wait is probably a proxy's mistake, and would leave a
# cache stale.
MAX_RETRY_AFTER = 300.0
_MAX_MESSAGE = 2000
_MAX_EXCERPT = 200

_SECRETS_PATH = re.compile(r"/api/v1/(watch/)?(namespaces/[^/\s]+/)?secrets\b")
# The API server's messages for these status codes never quote an object's values.
_CODES_WITHOUT_VALUES = frozenset({401, 404, 405, 406, 409, 410, 413, 415, 429, 503, 504})
_ADMISSION = re.compile(r"""admission webhook "[\w.-]+"|ValidatingAdmissionPolicy '[\w.-]+'""")
# Parts of the server's messages that explain an error, and cannot hold a Secret's values.
_PHRASES_WITHOUT_VALUES = re.compile(
    r'User "[^"]*" cannot \w+ resource "[\w/]+" in API group ""'
    r'(?: in the namespace "[\w-]+"| at the cluster scope)'
    r"|unable to create new content in namespace [\w-]+ because it is being terminated"
    r"|cannot set blockOwnerDeletion if an ownerReference refers to a resource you can't set finalizers on"
    r"|cannot set blockOwnerDeletion in this case because cannot find RESTMapping"
    r"|cannot set an ownerRef on a resource you can't delete"
    r"|exceeded quota|field is immutable|illegal base64 data|field label not supported"
    r"|unable to parse requirement|the server rejected our request due to an error in our request"
)
# Finds the name of a field that has the wrong type, in a message that comes with no causes. The patterns
# match only at the start or the end of the message, because the server quotes values in the middle.
_FIELD_OF_WRONG_TYPE = re.compile(
    r"cannot unmarshal \w+(?: [-+.\deE]+)? into Go struct field \w*\.(?P<decoded>[\w.]+) of type [\w.\[\]]+\Z"
    r"|\Afailed to create typed patch object \([^()]*\): (?:errors:\s+)?"
    r"\.(?P<applied>[\w./-]+): (?:expected \w+|(?P<unknown>field not declared in schema))"
)
# The list of unknown fields at the end of a refusal by fieldValidation=Strict. A value that the server quotes
# cannot match this, because the quotation marks inside a value are escaped.
_UNKNOWN_FIELDS = re.compile(
    r'strict decoding error: (?:(?:unknown|duplicate) field "(?:[^"\\]|\\.)*+"(?:, |\Z))++\Z'
)


def is_about_secrets(context: str) -> bool:
    """Whether `context`, which is a request line or a description in words, refers to Secrets."""
    if "/api" in context:
        return _SECRETS_PATH.search(context) is not None
    return re.search(r"\bsecrets?\b", context, re.IGNORECASE) is not None


def status_error(status: Mapping[str, Any], context: str, *, retry_after: float | None = None) -> ApiError:
    """Make the ApiError for a Kubernetes Status. `context` names the request, as in `GET /api/v1/pods`.

    If the request or the Status is about Secrets, the values that the server quotes are left out.
    """
    code = _field(status, "code", int) or 500
    phrase = responses.get(code, "")
    reason = printable(_field(status, "reason", str), 80) or phrase.replace(" ", "")
    message = _field(status, "message", str)
    details = _field(status, "details", dict)
    unknown = (
        _UNKNOWN_FIELDS.search(message) if code in (400, 422) and not _ADMISSION.search(message) else None
    )
    if is_about_secrets(context) or (
        details.get("kind") in ("secrets", "Secret") and not details.get("group")
    ):
        message, details = _without_values(code, message, details)
    if unknown:
        # Keep only the list of unknown fields. For a patch, the server quotes the whole object before it.
        message = unknown[0]
    if retry_after is None and (seconds := _field(details, "retryAfterSeconds", int)) > 0:
        retry_after = float(min(seconds, MAX_RETRY_AFTER))
    text = f"{context}: {printable(message, _MAX_MESSAGE) or phrase or 'refused'} ({code} {reason}".rstrip()
    text += ")"
    if code == 401:
        text += ". The server does not accept these credentials: log in again, or renew the token."
    elif unknown:
        text += (
            ". Spell the field as in a manifest, or add it to the CRD's schema. "
            "To let a server drop the fields that it does not know, use Client(strict=False)."
        )
    return api_error(text, code, reason, details=details, retry_after=retry_after)


def reply_error(code: int, headers: Mapping[bytes, bytes], body: bytes, context: str) -> ApiError:
    """The error for a reply that is not a success, whether the API server or a proxy wrote it."""
    try:
        status = rawjson.decode(rawjson.mend(body))
    except rawjson.Malformed:
        status = None
    if 300 <= code < 400:
        status = {"message": "redirects are not followed; point the configuration at the API server itself"}
    elif not isinstance(status, dict) or status.get("kind") != "Status":
        status = {"message": "" if is_about_secrets(context) else _excerpt(body)}
    retry_after = _retry_after(headers.get(b"retry-after", b"").decode("latin-1").strip())
    return status_error({**status, "code": code}, context, retry_after=retry_after)


def _field(mapping: Mapping[str, Any], name: str, kind: type) -> Any:
    """The field's value if it has the type `kind`, and otherwise that type's empty value."""
    value = mapping.get(name)
    return value if isinstance(value, kind) else kind()


def _without_values(code: int, message: str, details: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Reduce a Status's message and details to the parts that cannot quote a Secret's values."""
    admission = _ADMISSION.search(message)
    if code in _CODES_WITHOUT_VALUES and not admission:
        return message, details
    kept: dict[str, Any] = {
        k: v for k, v in details.items() if k in ("name", "kind", "uid", "retryAfterSeconds")
    }
    causes = [
        {key: cause[key] for key in ("field", "reason") if isinstance(cause.get(key), str)}
        for cause in _field(details, "causes", list)
        if isinstance(cause, dict)
    ]
    if causes:
        kept["causes"] = causes
    parts = [": ".join(cause.values()) for cause in causes if cause]
    if not admission and (field := _FIELD_OF_WRONG_TYPE.search(message)):
        parts.append(f"{field['decoded'] or field['applied']}: {field['unknown'] or 'has the wrong type'}")
    if admission:
        parts.append(f"refused by {admission[0]}")
    elif phrase := _PHRASES_WITHOUT_VALUES.search(message):
        if code == 403:
            return phrase[0], kept
        parts.append(phrase[0])
    return "; ".join([*parts, "the server's full message is withheld, as it can quote Secret data"]), kept


def _excerpt(body: bytes) -> str:
    """The start of a body that is not a Status, such as a proxy's error page, without HTML tags."""
    text = body[:4096].decode("utf-8", "replace")
    return printable(re.sub(r"<[^<>]*>", " ", text), _MAX_EXCERPT)


def _retry_after(value: str) -> float | None:
    """The seconds in a Retry-After header, which holds a number or a date. None if it is neither."""
    try:
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
            seconds = float(value)
        elif date := parsedate_tz(value):
            seconds = mktime_tz(date) - time.time()
        else:
            return None
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0.0), MAX_RETRY_AFTER)


CLOSED = "the connection was closed with no reply"
CUT = "the connection was cut in the middle of the reply"
NOT_HTTP = "the reply is not valid HTTP"
ENDLESS = "the reply's headers have no end"


class BadReply(OSError):
    """The bytes that were received are not a usable HTTP reply."""


class ProxyRefusal(OSError):
    """The proxy refused to connect us to the server."""


_CUT_SHORT_NOTE = "The reply had begun when its connection broke or timed out."


def was_cut_short(error: BaseException) -> bool:
    """Whether `error` ended a reply that had already begun. Asking for less at a time may then help."""
    return _CUT_SHORT_NOTE in getattr(error, "__notes__", ())


def is_certificate_refusal(error: BaseException) -> bool:
    """Whether a TLS handshake failed because the server refused our client certificate."""
    reason = (getattr(error, "reason", None) or "") if isinstance(error, ssl.SSLError) else ""
    alert = reason.partition("_ALERT_")[2]  # An alert comes from the server, and not from our own checks.
    return "CERTIFICATE" in alert or alert == "UNKNOWN_CA"


def unreachable(
    error: BaseException, context: str, server: str, *, maybe_applied: bool = False, reply_began: bool = False
) -> Unreachable:
    """Make the Unreachable error for a failed connection, with its likely cause and a remedy.

    `context` names the request. `maybe_applied` says that the request was a write and was sent. `reply_began`
    says that the reply's headers had come.
    """
    cause = printable(getattr(error, "strerror", None) or str(error) or type(error).__name__, 300)
    if isinstance(error, ssl.SSLCertVerificationError | CertificateError):
        cause = f"its TLS certificate is not trusted ({getattr(error, 'verify_message', cause)})"
        remedy = "Check certificate-authority and tls-server-name in the kubeconfig."
    elif reply_began and not isinstance(error, TimeoutError | BadReply):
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
    if reply_began and not isinstance(error, BadReply):
        failure.add_note(_CUT_SHORT_NOTE)
    return failure
