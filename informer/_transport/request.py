"""One request, and the errors in which it can end. Nothing here opens a socket.

The way to a server: its address, proxy and TLS contexts. Nothing here opens a socket.

Router._lock is held while a Route is made, and guards writes to _latest.

The headers of a request, and the warnings among those of a reply. Nothing here opens a socket.

The body of a reply: its compression, and the limits on its size. Nothing here opens a socket.
"""

from __future__ import annotations

import functools
import math
import re
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from cachetools import LRUCache
from urllib3.util import parse_url

from informer._config.credentials import LOGIN_SECONDS, Credentials, Refused
from informer._config.login import Login
from informer._config.proxy import host_and_port, plain_url, proxy_of
from informer._config.tls import PemFile, tls_context
from informer._model.errors import ConfigError, printable
from informer._runtime import fork
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.log import log
from informer._transport.errors import BadReply, blames_credentials, explain, is_about_secrets, refusal

# Probes keep an idle watch alive in a load balancer's table, and find a dead peer in about a minute.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _TCP_OPTIONS.items()
    if hasattr(socket, name)
]


class Route:
    """What all connections with the same certificates share. It never changes."""

    def __init__(self, configuration: Any, credentials: Credentials) -> None:
        url = plain_url(configuration.host)
        secure = url.startswith("https:")
        self.host, self.port = host_and_port(url)
        self.socket_options = getattr(configuration, "socket_options", None) or _SOCKET_OPTIONS
        self.proxy = proxy = proxy_of(configuration)
        self.description = f"{url} (through the proxy {proxy.address})" if proxy else url

        def context(*client_files: PemFile | None) -> ssl.SSLContext:
            ca_data, verify = getattr(configuration, "ca_cert_data", None), configuration.verify_ssl
            return tls_context(url, credentials.ca_file, *client_files, ca_data=ca_data, verify=verify)

        self.tls = context(credentials.cert_file, credentials.key_file) if secure else None
        self.server_name: str = configuration.tls_server_name or self.host
        # A Configuration's assert_hostname is False for no check, or a name to check in place of that one.
        self.asserted_name: str | None = None
        if self.tls and configuration.assert_hostname not in (None, True, ""):
            self.tls.check_hostname = False
            self.asserted_name = (configuration.verify_ssl and configuration.assert_hostname) or None

        self.proxy_tls: ssl.SSLContext | None = None
        if proxy and proxy.scheme == "https":
            self.proxy_tls = getattr(configuration, "proxy_ssl_context", None) or context()
        given = {name.lower(): str(value) for name, value in (configuration.proxy_headers or {}).items()}
        self.proxy_headers = proxy.headers | given if proxy else {}

        self.prefix = quote(urlsplit(url).path, safe="/%:@")
        self.headers = {"host": parse_url(url).netloc or ""}
        if proxy and not proxy.is_socks and not secure:
            # Without TLS there is no tunnel: the proxy is sent each request, with its whole URL.
            self.prefix = f"http://{self.headers['host']}{self.prefix}"
            self.headers.update(self.proxy_headers)


class Router:
    """Keeps one Route until the certificates change, since loading them costs far more than a handshake."""

    def __init__(self, configuration: Any) -> None:
        self.server = plain_url(configuration.host)
        self._configuration = configuration
        self._lock = fork.lock()
        self._latest: tuple[object, Route] | None = None
        fork.register(self)

    def after_fork(self) -> None:
        # One of the parent's threads may have held a lock inside the TLS context.
        self._latest = None

    def at_hand(self, credentials: Credentials) -> Route | None:
        """The Route, if it takes no waiting."""
        latest = self._latest
        return latest[1] if latest and latest[0] == (credentials.tls, ssl.SSLContext) else None

    def route_for(self, credentials: Credentials) -> Route:
        with self._lock:
            route = self.at_hand(credentials) or Route(self._configuration, credentials)
            # gevent replaces the class, and aiohttp would ignore a context of the old one.
            self._latest = (credentials.tls, ssl.SSLContext), route
            return route


JSON = "application/json"
_SERVER_SECONDS = 60.0  # the API server's own limit for a request


class Setback(NamedTuple):
    error: Exception
    refused: Refused = Refused.NO  # whether the credentials are to blame


@dataclass(repr=False)
class Request:
    """`path` is already quoted.

    `whole` bounds the login and the server together. `server_timeout` begins once there are credentials, as
    a person may take minutes to log in. With neither, the server has a minute.
    """

    method: str
    path: str
    query: Mapping[str, str] | None = None
    body: bytes | None = None
    content_type: str = JSON
    accept: str = JSON
    gzip: bool = True
    cancel: CancelScope | None = None
    whole: CancelScope | None = None
    server_timeout: float | None = None
    idle_timeout: float | None = None
    # Called once there are credentials and a connection. It may raise, to keep the request from being sent.
    before_send: Callable[[], object] | None = None
    warnings: bytes = b""  # the server's, for the caller to log: no log handler may run on the I/O thread

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    def target(self, route: Route) -> str:
        return route.prefix + self.path + (f"?{urlencode(self.query)}" if self.query else "")

    def headers(self) -> dict[str, str]:
        headers = {"accept": self.accept, "accept-encoding": "gzip" if self.gzip else "identity"}
        if self.body is not None:
            headers["content-type"] = self.content_type
        if self.body is not None or self.method in ("POST", "PUT", "PATCH"):
            headers["content-length"] = str(len(self.body or b""))
        return headers

    def login_deadline(self) -> CancelScope:
        return self.whole or CancelScope(LOGIN_SECONDS, self.cancel)

    def server_deadline(self) -> CancelScope:
        if self.whole and self.whole.ends_within(self.server_timeout or math.inf):
            return self.whole
        return CancelScope(self.server_timeout or _SERVER_SECONDS, self.cancel)

    def may_resend(self, error: Exception) -> bool:
        """After a kept-alive connection broke before any byte of a reply."""
        return self.method == "GET" and not isinstance(error, TimeoutError | BadReply)

    def broken(self, error: Exception, server: str, *, sent: bool, status: int = 0) -> Exception:
        """What to raise for a connection that failed. `status` is the reply's, if that had begun."""
        if self.cancel is not None and self.cancel.cancelled:
            return Cancelled()
        return explain(
            error, str(self), server, maybe_applied=sent and self.method != "GET", had_begun=status > 0
        )

    def refused(
        self, status: int, headers: Mapping[bytes, bytes], body: bytes, credentials: Credentials
    ) -> Setback:
        if self.cancel is not None and self.cancel.cancelled:
            return Setback(Cancelled())
        error = refusal(status, headers, body, str(self), credentials)
        return Setback(error, blames_credentials(error, credentials))


_WARNING = re.compile(r'\d{3} \S+ "((?:[^"\\]|\\.)*)"')
_is_target = re.compile(r"[!-~]+").fullmatch
_is_header_name = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch
_find_control = re.compile(r"[\0-\x08\n-\x1f\x7f]").search


def check_head(method: str, target: str, headers: Iterable[tuple[str, str]]) -> None:
    if not method.isalpha() or not _is_target(target):
        raise ValueError(f"{method!r} {target!r} is not a method and a quoted path")
    for name, value in headers:
        if not _is_header_name(name) or (not value.isprintable() and _find_control(value)):
            raise ConfigError(
                f"The request header {name[:40]!r} holds a line break or another character that HTTP "
                "forbids. Correct the token or the header where it is configured."
            )


def request_headers(
    login: Login, route: Route, credentials: Credentials, own: dict[str, str]
) -> list[tuple[str, str]]:
    """A list, because Impersonate-Group may come more than once."""
    headers = {**route.headers, "user-agent": user_agent(), **login.extra_headers()}
    if credentials.authorization:
        headers["authorization"] = credentials.authorization
    headers.update(own)
    if not login.compression:
        headers["accept-encoding"] = "identity"
    for name, _ in login.impersonation:
        headers.pop(name.lower(), None)
    return [*headers.items(), *login.impersonation]


@functools.cache
def user_agent() -> str:
    from importlib import metadata

    try:
        return f"kube-informer/{metadata.version('kube-informer')}"
    except metadata.PackageNotFoundError:
        return "kube-informer/unknown"


class ServerWarnings:
    """Logs each of the server's warnings once. _lock guards _logged."""

    def __init__(self) -> None:
        self.after_fork()
        fork.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._logged: LRUCache[str, bool] = LRUCache(1000)

    def report(self, header: bytes, context: str) -> None:
        for quoted in _WARNING.findall(header[:16384].decode("utf-8", "replace")):
            text = printable(re.sub(r"\\(.)", r"\1", quoted), 500)
            if is_about_secrets(context) and not text.startswith(("unknown field", "duplicate field")):
                text = "withheld, as it can quote Secret data"
            with self._lock:
                known = self._logged.get(text)
                self._logged[text] = True
            if not known:
                log.warning("The API server sent a warning", warning=text, request=context)


try:
    from isal import isal_zlib as zlib  # Twice as fast, but not built for every processor.
except ImportError:
    import zlib  # type: ignore[no-redef]

# Large enough to spread the cost of a call, small enough to stay in the processor's cache.
PIECE_BYTES = 256 * 1024
MAX_REPLY_BYTES = 256 * 1024 * 1024
# A refusal can quote the whole request, which the server limits to 3 MiB, with escapes.
MAX_REFUSAL_BYTES = 16 * 1024 * 1024
# The most of one reply that is held, as it came, before any of it is worked on.
READ_AHEAD_BYTES = 64 * 1024 * 1024


class Inflater:
    """Undoes gzip as the data arrives, in pieces of at most `PIECE_BYTES`."""

    def __init__(self) -> None:
        self._member: Any = None  # A gzip body may have several members.

    def feed(self, data: bytes) -> Iterator[bytes]:
        more = True
        while more:
            member = self._member = self._member or zlib.decompressobj(wbits=31)
            try:
                piece = member.decompress(data, PIECE_BYTES)
            except zlib.error:  # type: ignore[misc]  # The stubs of isal type it as an instance.
                raise BadReply("the reply's gzip data is corrupt") from None
            if member.eof:
                data, self._member = member.unused_data, None
                more = bool(data)
            else:
                data = member.unconsumed_tail
                more = bool(data) or len(piece) == PIECE_BYTES
            if piece:
                yield piece

    def finish(self) -> None:
        if self._member is not None:
            raise BadReply("the reply's gzip data is cut short")


def inflater_for(headers: Mapping[bytes, bytes]) -> Inflater | None:
    encoding = headers.get(b"content-encoding", b"identity").strip().lower()
    if encoding not in (b"gzip", b"identity"):
        raise BadReply("the reply has a Content-Encoding that was not asked for")
    return Inflater() if encoding == b"gzip" else None


class WholeBody:
    """Gathers the pieces of a body, up to a limit."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._pieces: list[bytes] = []
        self._size = 0

    def add(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size > self._max_bytes:
            raise BadReply(f"the reply is larger than the limit of {self._max_bytes:,} bytes")
        self._pieces.append(piece)

    def join(self) -> bytes:
        return b"".join(self._pieces)
