"""Opens a connection along a Route on an event loop, in the same steps as dial.py.

aiohttp's own way would show the user's certificate to an https proxy, and has no SOCKS.
"""

from __future__ import annotations

import asyncio
import importlib
import os
import socket
from collections.abc import Callable
from typing import Any

import httptools
from urllib3.util.ssl_match_hostname import match_hostname

from informer._auth.proxy import Proxy
from informer._http.content import MAX_FRAMING_BYTES
from informer._http.dial import STEP_SECONDS, address_of, check_tunnel, is_address, tls_name, tunnel_head
from informer._http.errands import Errands
from informer._http.failures import CLOSED, ENDLESS, NOT_HTTP, BadReply, ProxyRefusal
from informer._http.route import Route
from informer._http.wire import ReplyParser
from informer._model.errors import ConfigError


def prepare(route: Route) -> None:
    """Import what `dial` needs. It blocks."""
    importlib.import_module("encodings.idna")
    if route.proxy and route.proxy.is_socks:
        try:
            importlib.import_module("python_socks.async_.asyncio")
        except ImportError:
            raise ConfigError(
                "Async calls through a SOCKS proxy need the package python-socks. "
                "Install it, or kube-informer[socks]."
            ) from None


async def dial(
    route: Route, protocol: asyncio.Protocol, errands: Errands, opened: Callable[[socket.socket], object]
) -> None:
    """Connect `protocol` to the server. `opened` is told of each socket."""
    loop, proxy = asyncio.get_running_loop(), route.proxy
    sock = await _connect(route, errands, opened)
    # Until the server has proven who it is, nothing that comes may reach `protocol`.
    prelude = _Prelude()
    transport: Any = None
    try:
        if proxy and not proxy.is_socks:
            context, name = route.proxy_tls, address_of(proxy)[0]
        else:
            context, name = route.tls, route.server_name
        async with asyncio.timeout(STEP_SECONDS):
            transport, _ = await loop.create_connection(
                lambda: prelude, sock=sock, ssl=context, server_hostname=tls_name(name) if context else None
            )
        if proxy and not proxy.is_socks and route.tls:
            async with asyncio.timeout(STEP_SECONDS):
                transport.write(tunnel_head(route))
                check_tunnel(await prelude.status())
            async with asyncio.timeout(STEP_SECONDS):
                name = tls_name(route.server_name)
                transport = await loop.start_tls(transport, prelude, route.tls, server_hostname=name)
        if prelude.failure is not None:
            raise prelude.failure
        if route.asserted_name:
            match_hostname(transport.get_extra_info("peercert"), route.asserted_name)
    except BaseException:
        if transport is not None:
            transport.abort()
        raise
    transport.set_protocol(protocol)
    protocol.connection_made(transport)


class _Prelude(asyncio.Protocol):
    """Holds a connection while it is being set up, and reads a proxy's answer to CONNECT."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self._reply = ReplyParser()
        self._size = 0
        self._settled = asyncio.Event()

    async def status(self) -> int:
        await self._settled.wait()
        if self.failure is not None and not self._reply.status:
            raise self.failure
        return self._reply.status

    def data_received(self, data: bytes) -> None:
        self._size += len(data)
        try:
            self._reply.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.connection_lost(BadReply(NOT_HTTP))
        if self._size > MAX_FRAMING_BYTES:
            self.connection_lost(BadReply(ENDLESS))
        if self._reply.status:
            self._settled.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.failure = self.failure or exc or ConnectionResetError(CLOSED)
        self._settled.set()


async def _connect(
    route: Route, errands: Errands, opened: Callable[[socket.socket], object]
) -> socket.socket:
    """TCP to the server, to an HTTP proxy, or through a SOCKS proxy. It tries each address of the host."""
    proxy = route.proxy
    host, port = address_of(proxy) if proxy else (route.host, route.port)

    def look_up(cancel: object = None) -> list[Any]:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)

    failure = OSError("the name has no address")
    found = look_up() if is_address(host) else await errands.run("lookup", (host, port), look_up)
    for family, kind, _, _, address in found:
        sock = None
        try:
            async with asyncio.timeout(STEP_SECONDS):
                if proxy and proxy.is_socks:
                    opened(sock := await _through_socks(route, proxy, address[0], port))
                else:
                    opened(sock := socket.socket(family, kind))
                    sock.setblocking(False)
                for option in route.socket_options:
                    sock.setsockopt(*option)
                if not (proxy and proxy.is_socks):
                    await asyncio.get_running_loop().sock_connect(sock, address)
            return sock
        except BaseException as error:
            if sock is not None:
                sock.close()
            if not isinstance(error, OSError):
                raise
            # asyncio's own text, "Connect call failed", does not say why.
            failure = OSError(error.errno, os.strerror(error.errno)) if error.errno else error
    raise failure


async def _through_socks(route: Route, proxy: Proxy, host: str, port: int) -> socket.socket:
    import python_socks
    from python_socks.async_.asyncio import Proxy as SocksProxy

    version = python_socks.ProxyType.SOCKS5 if proxy.scheme == "socks5h" else python_socks.ProxyType.SOCKS4
    socks = SocksProxy(version, host, port, *proxy.name_and_password, rdns=proxy.scheme != "socks4")
    try:
        return await socks.connect(route.host, route.port)
    except (python_socks.ProxyError, python_socks.ProxyConnectionError) as error:
        raise ProxyRefusal(getattr(error, "strerror", None) or str(error)) from None
