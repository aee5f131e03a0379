"""How a connection reaches the API server: the address, the TLS contexts, and the way through a proxy.

aiohttp's own support for proxies is not used. It has no SOCKS, it would show the user's certificate to an
https proxy, and it would expect the proxy to have the cluster's `tls-server-name`. So `connect_through_proxy`
makes the connection, and hands it to aiohttp's protocol class, which is not a documented part of aiohttp.
"""

from __future__ import annotations

import asyncio
import functools
import re
import socket
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

import aiohappyeyeballs
from aiohttp.client_proto import ResponseHandler
from urllib3.util import parse_url

from informer._config.credentials import Credentials
from informer._config.proxy import Proxy, host_and_port, plain_url, proxy_of
from informer._config.tls import PemFile, tls_context
from informer._runtime import fork
from informer._runtime.single_flight import SingleFlight
from informer._transport.errors import CLOSED, ENDLESS, NOT_HTTP, BadReply, ProxyRefusal
from informer._transport.request import check_head

STEP_SECONDS = 10.0  # the time limit for each of connecting, opening a proxy's tunnel, and a TLS handshake
_MAX_ANSWER_BYTES = 64 * 1024
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")

# TCP keep-alive probes stop a load balancer from dropping an idle watch. They also find a dead peer in about
# a minute.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _TCP_OPTIONS.items()
    if hasattr(socket, name)
]

_lookups: SingleFlight[list[Any]] = SingleFlight("lookup")


class Route:
    """How to connect to the API server: its address, the proxy, the TLS contexts and common headers.

    All connections with the same certificates share one Route. A Route never changes.
    """

    def __init__(self, configuration: Any, credentials: Credentials) -> None:
        url = plain_url(configuration.host)
        secure = url.startswith("https:")
        self.host, self.port = host_and_port(url)
        self.address = f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
        self.socket_options = getattr(configuration, "socket_options", None) or _SOCKET_OPTIONS
        self.proxy = proxy = proxy_of(configuration)
        self.description = f"{url} (through the proxy {proxy.address})" if proxy else url

        def context(*client_files: PemFile | None) -> ssl.SSLContext:
            ca_data, verify = getattr(configuration, "ca_cert_data", None), configuration.verify_ssl
            return tls_context(url, credentials.ca_file, *client_files, ca_data=ca_data, verify=verify)

        self.tls = context(credentials.cert_file, credentials.key_file) if secure else None
        self.server_name: str = configuration.tls_server_name or self.host
        # A Configuration's `assert_hostname` can turn the check of the server's name off (False), or give
        # another name. If it gives another name, connections.py checks the certificate against that name
        # after the TLS handshake.
        self.asserted_name: str | None = None
        if self.tls and configuration.assert_hostname not in (None, True, ""):
            self.tls.check_hostname = False
            self.asserted_name = (configuration.verify_ssl and configuration.assert_hostname) or None

        self.proxy_tls: ssl.SSLContext | None = None
        if proxy and proxy.scheme == "https":
            self.proxy_tls = getattr(configuration, "proxy_ssl_context", None) or context()
        given = {name.lower(): str(value) for name, value in (configuration.proxy_headers or {}).items()}
        self.proxy_headers = proxy.headers | given if proxy else {}

        # Each request's path is appended to `prefix`, and each request's headers are added to `headers`.
        self.prefix = quote(urlsplit(url).path, safe="/%:@")
        self.headers = {"host": parse_url(url).netloc or "", "user-agent": _user_agent()}
        if proxy and not proxy.is_socks and not secure:
            # Without TLS there is no tunnel: the proxy is sent each request, with its whole URL.
            self.prefix = f"http://{self.headers['host']}{self.prefix}"
            self.headers.update(self.proxy_headers)


class RouteCache:
    """Keeps one Route, the settings and TLS contexts for new connections, until the certificates change.

    Loading certificates costs far more than a TLS handshake. There is no lock, because loads run one at a
    time, and only a load replaces _latest.
    """

    def __init__(self, configuration: Any) -> None:
        self._configuration = configuration
        self._loads: SingleFlight[Route] = SingleFlight("setup", max_threads=1)
        self._latest: tuple[object, Route] | None = None
        fork.register(self)

    def after_fork(self) -> None:
        # Drop the cached TLS contexts, because a thread of the parent may have held a lock inside them.
        self._latest = None

    def cached(self, credentials: Credentials) -> Route | None:
        """The connection settings for these credentials, or None if their certificates are not loaded yet."""
        latest = self._latest
        return latest[1] if latest and latest[0] == _route_key(credentials) else None

    async def load(self, credentials: Credentials) -> Route:
        """Make the connection settings for these credentials. Another thread reads the certificate files."""

        def load(scope: object) -> Route:
            route = self.cached(credentials) or Route(self._configuration, credentials)
            self._latest = _route_key(credentials), route
            return route

        return await self._loads.run(credentials.tls_key, load)

    def cancel_unwanted_load(self) -> None:
        """If certificates are being loaded and no request needs them, wait briefly for that thread to end."""
        self._loads.cancel_if_unwanted()


def _route_key(credentials: Credentials) -> object:
    # ssl.SSLContext is part of the key, because gevent's monkey patch replaces that class. aiohttp ignores a
    # context that was made from the old class.
    return credentials.tls_key, ssl.SSLContext


@functools.cache
def _user_agent() -> str:
    from importlib import metadata

    try:
        return f"kube-informer/{metadata.version('kube-informer')}"
    except metadata.PackageNotFoundError:
        return "kube-informer/unknown"


def tls_name(name: str) -> str:
    """A host as a certificate names it: with no brackets, no final dot, and no IPv6 zone."""
    return name.strip("[]").rstrip(".").partition("%")[0]


async def look_up(host: str, port: int) -> list[Any]:
    """Run `getaddrinfo` on a thread of the library, which still works after the main thread has returned."""
    return await _lookups.run(
        (host, port), lambda scope: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    )


async def connect_through_proxy(
    route: Route, proxy: Proxy, new_socket: Callable[[Any], socket.socket]
) -> ResponseHandler:
    """Connect to the API server through `proxy`, and return aiohttp's protocol object for the connection."""
    loop, (host, port) = asyncio.get_running_loop(), host_and_port(f"{proxy.scheme}://{proxy.address}")
    addresses = await look_up(host, port)
    async with asyncio.timeout(STEP_SECONDS):
        sock = await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=0.25, socket_factory=new_socket
        )
    # aiohttp gets the connection only after the server's TLS handshake. Otherwise aiohttp could mistake bytes
    # from the proxy for the server's reply.
    setup = _SetupProtocol()
    transport: Any = None
    try:
        async with asyncio.timeout(STEP_SECONDS):
            name = tls_name(host) if route.proxy_tls else None
            transport, _ = await loop.create_connection(
                lambda: setup, sock=sock, ssl=route.proxy_tls, server_hostname=name
            )
        async with asyncio.timeout(STEP_SECONDS):
            if proxy.is_socks:
                await _open_socks_tunnel(route, proxy, transport, setup)
            elif route.tls:
                await _open_http_tunnel(route, transport, setup)
        if route.tls:
            async with asyncio.timeout(STEP_SECONDS):
                name = tls_name(route.server_name)
                transport = await loop.start_tls(transport, setup, route.tls, server_hostname=name)
        if setup.failure is not None:
            raise setup.failure
    except BaseException:
        sock.close() if transport is None else transport.abort()
        raise
    protocol = ResponseHandler(loop)
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    return protocol


class _SetupProtocol(asyncio.Protocol):
    """The protocol of a connection that is still being set up. It buffers the proxy's answers."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self.answer = asyncio.StreamReader(_MAX_ANSWER_BYTES)
        self._bytes_allowed = _MAX_ANSWER_BYTES * 2

    def data_received(self, data: bytes) -> None:
        if self._bytes_allowed > 0:
            self._bytes_allowed -= len(data)
            self.answer.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.failure, self._bytes_allowed = exc or ConnectionResetError(CLOSED), 0
        self.answer.feed_eof()


async def _open_http_tunnel(route: Route, transport: asyncio.Transport, setup: _SetupProtocol) -> None:
    """Ask an HTTP proxy to CONNECT to the server, and raise unless the proxy agrees."""
    target = route.address
    headers = {"host": target} | route.proxy_headers
    check_head("CONNECT", target, headers.items())
    lines = [f"CONNECT {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    transport.write("\r\n".join(lines).encode())
    try:
        status = _STATUS_LINE.match(await setup.answer.readuntil(b"\r\n\r\n"))
    except asyncio.IncompleteReadError as error:
        raise BadReply(NOT_HTTP) if error.partial else setup.failure or BadReply(CLOSED) from None
    except asyncio.LimitOverrunError:
        raise BadReply(ENDLESS) from None
    if status is None:
        raise BadReply(NOT_HTTP)
    if int(status[1]) >= 300:
        raise ProxyRefusal(f"the proxy refused the tunnel with HTTP {int(status[1])}")


async def _open_socks_tunnel(
    route: Route, proxy: Proxy, transport: asyncio.Transport, setup: _SetupProtocol
) -> None:
    """Ask a SOCKS5 proxy to connect to the server. The proxy resolves the server's name.

    socksio only encodes and decodes the messages, so they are sent and received here.
    """
    from socksio import SOCKSError, socks5

    connection, (name, password) = socks5.SOCKS5Connection(), proxy.name_and_password

    async def ask(request: Any, answer_bytes: int | None) -> Any:
        connection.send(request)
        transport.write(connection.data_to_send())
        answer = await setup.answer.readexactly(answer_bytes or 5)
        if (
            answer_bytes is None
        ):  # The answer ends with an address, whose length depends on its type, and a port.
            answer += await setup.answer.readexactly({1: 3, 4: 15}.get(answer[3], answer[4]) + 2)
        return connection.receive_data(answer)

    no_login, login = socks5.SOCKS5AuthMethod.NO_AUTH_REQUIRED, socks5.SOCKS5AuthMethod.USERNAME_PASSWORD
    offered = [no_login, login] if name else [no_login]
    try:
        method = (await ask(socks5.SOCKS5AuthMethodsRequest(offered), 2)).method
        credentials = socks5.SOCKS5UsernamePasswordRequest((name or "").encode(), (password or "").encode())
        if method not in offered or (method == login and not (await ask(credentials, 2)).success):
            raise ProxyRefusal("the SOCKS proxy refused the name and password, or their absence")
        connect = socks5.SOCKS5CommandRequest.from_address(
            socks5.SOCKS5Command.CONNECT, (route.host, route.port)
        )
        if (code := (await ask(connect, None)).reply_code) != socks5.SOCKS5ReplyCode.SUCCEEDED:
            raise ProxyRefusal(
                f"the SOCKS proxy refused the connection ({code.name.lower().replace('_', ' ')})"
            )
    except (SOCKSError, asyncio.IncompleteReadError):
        raise ProxyRefusal("the proxy does not answer in SOCKS5") from None
