"""Opens a connection through a proxy. This is the one place that goes beyond aiohttp's documented API.

aiohttp has no SOCKS. Through an HTTP proxy, it would show the user's certificate to an https proxy, and
expect the proxy to have the cluster's `tls-server-name`. So the way through the proxy is made here, and the
result is handed to aiohttp's own protocol class, which is not documented.
"""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Callable
from typing import Any

import aiohappyeyeballs
from aiohttp.client_proto import ResponseHandler

from informer._config.proxy import Proxy, host_and_port
from informer._transport.errands import Errands
from informer._transport.errors import CLOSED, ENDLESS, NOT_HTTP, BadReply, ProxyRefusal
from informer._transport.request import Route, check_head

STEP_SECONDS = 10.0  # for connecting, for a proxy's tunnel, and for a TLS handshake
_MAX_ANSWER_BYTES = 64 * 1024
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")


def tls_name(name: str) -> str:
    """Certificates hold neither a name's final dot, nor the zone of an IPv6 address."""
    return name.strip("[]").rstrip(".").partition("%")[0]


async def look_up(errands: Errands, host: str, port: int) -> list[Any]:
    """Not on asyncio's default executor, which takes no work once the main thread has returned."""
    return await errands.run(
        "lookup", (host, port), lambda cancel: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    )


async def through_proxy(
    route: Route, proxy: Proxy, errands: Errands, new_socket: Callable[[Any], socket.socket]
) -> ResponseHandler:
    loop, (host, port) = asyncio.get_running_loop(), host_and_port(f"{proxy.scheme}://{proxy.address}")
    addresses = await look_up(errands, host, port)
    async with asyncio.timeout(STEP_SECONDS):
        sock = await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=0.25, socket_factory=new_socket
        )
    # Until the server has proven who it is, nothing that comes may reach aiohttp.
    prelude = _Prelude()
    transport: Any = None
    try:
        async with asyncio.timeout(STEP_SECONDS):
            name = tls_name(host) if route.proxy_tls else None
            transport, _ = await loop.create_connection(
                lambda: prelude, sock=sock, ssl=route.proxy_tls, server_hostname=name
            )
        async with asyncio.timeout(STEP_SECONDS):
            if proxy.is_socks:
                await _ask_socks(route, proxy, transport, prelude)
            elif route.tls:
                await _ask_http(route, transport, prelude)
        if route.tls:
            async with asyncio.timeout(STEP_SECONDS):
                name = tls_name(route.server_name)
                transport = await loop.start_tls(transport, prelude, route.tls, server_hostname=name)
        if prelude.failure is not None:
            raise prelude.failure
    except BaseException:
        sock.close() if transport is None else transport.abort()
        raise
    protocol = ResponseHandler(loop)
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    return protocol


class _Prelude(asyncio.Protocol):
    """Holds a connection while it is being set up, and keeps what the proxy says."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self.answer = asyncio.StreamReader(_MAX_ANSWER_BYTES)
        self._room = _MAX_ANSWER_BYTES * 2

    def data_received(self, data: bytes) -> None:
        if self._room > 0:
            self._room -= len(data)
            self.answer.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.failure, self._room = exc or ConnectionResetError(CLOSED), 0
        self.answer.feed_eof()


async def _ask_http(route: Route, transport: asyncio.Transport, prelude: _Prelude) -> None:
    target = f"[{route.host}]:{route.port}" if ":" in route.host else f"{route.host}:{route.port}"
    headers = {"host": target} | route.proxy_headers
    check_head("CONNECT", target, headers.items())
    lines = [f"CONNECT {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    transport.write("\r\n".join(lines).encode())
    try:
        status = _STATUS_LINE.match(await prelude.answer.readuntil(b"\r\n\r\n"))
    except asyncio.IncompleteReadError as error:
        raise BadReply(NOT_HTTP) if error.partial else prelude.failure or BadReply(CLOSED) from None
    except asyncio.LimitOverrunError:
        raise BadReply(ENDLESS) from None
    if status is None:
        raise BadReply(NOT_HTTP)
    if int(status[1]) >= 300:
        raise ProxyRefusal(f"the proxy refused the tunnel with HTTP {int(status[1])}")


async def _ask_socks(route: Route, proxy: Proxy, transport: asyncio.Transport, prelude: _Prelude) -> None:
    """The proxy resolves the server's name. socksio writes and reads the messages, and does no I/O."""
    from socksio import SOCKSError, socks5

    connection, (name, password) = socks5.SOCKS5Connection(), proxy.name_and_password

    async def ask(request: Any, answer_bytes: int | None) -> Any:
        connection.send(request)
        transport.write(connection.data_to_send())
        answer = await prelude.answer.readexactly(answer_bytes or 5)
        if answer_bytes is None:  # the rest is an address of the given type, and a port
            answer += await prelude.answer.readexactly({1: 3, 4: 15}.get(answer[3], answer[4]) + 2)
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
