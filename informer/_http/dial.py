"""Opens a blocking connection along a Route. Each step obeys the request's deadline and cancel."""

from __future__ import annotations

import ipaddress
import socket
import ssl
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from urllib3.util.ssl_match_hostname import match_hostname

from informer._auth.address import host_and_port
from informer._auth.background import Background
from informer._auth.proxy import Proxy
from informer._http.failures import ProxyRefusal
from informer._http.route import Route
from informer._http.tls_stream import Stream, TlsStream
from informer._http.wire import Exchange, encode_head
from informer._runtime.deadline import Deadline

STEP_SECONDS = 10.0


def shut_down(sock: Any) -> None:
    """Wake whoever waits on a socket. It works below TLS, whose state belongs to the reading thread."""
    with suppress(OSError):
        getattr(sock, "socket", sock).shutdown(socket.SHUT_RDWR)


def dial(route: Route, deadline: Deadline, limit_lookup: bool) -> Any:
    """A socket that is ready for a request. `limit_lookup` spends a thread to hold DNS to the deadline."""
    with ExitStack() as until_ready:
        sock: Any = _connect(route, deadline, until_ready, limit_lookup)
        try:
            if route.proxy and route.proxy_tls:
                sock = _handshake(sock, route.proxy_tls, address_of(route.proxy)[0], deadline)
            if route.tls:
                if route.proxy and not route.proxy.is_socks:
                    _open_tunnel(sock, route, deadline)
                sock = _handshake(sock, route.tls, route.server_name, deadline)
                if route.asserted_name:
                    match_hostname(sock.getpeercert(), route.asserted_name)
        except BaseException:
            sock.close()
            raise
    return sock


def _connect(route: Route, deadline: Deadline, until_ready: ExitStack, limit_lookup: bool) -> socket.socket:
    """TCP to the server, to an HTTP proxy, or through a SOCKS proxy. It tries each address of the host."""
    proxy = route.proxy
    host, port = address_of(proxy) if proxy else (route.host, route.port)
    failure = OSError("the name has no address")
    look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    if limit_lookup and not is_address(host):
        (lookup := Background("lookup", look_up)).wait(deadline)
        found = lookup.result()
    else:
        found = look_up()
    for family, kind, _, _, address in found:
        with ExitStack() as attempt:
            try:
                if proxy and proxy.is_socks:
                    sock = attempt.enter_context(_socks_socket(family, proxy, str(address[0]), port))
                    address = (route.host, route.port)
                else:
                    sock = attempt.enter_context(socket.socket(family, kind))
                for option in route.socket_options:
                    sock.setsockopt(*option)
                if deadline.cancel is not None:
                    # A descriptor of its own, as a failed attempt's may be closed and reused meanwhile.
                    twin = until_ready.enter_context(socket.fromfd(sock.fileno(), family, kind))
                    until_ready.enter_context(deadline.on_cancel(partial(shut_down, twin)))
                sock.settimeout(min(STEP_SECONDS, deadline.left()))
                sock.connect(address)
            except OSError as error:
                failure = error
            else:
                attempt.pop_all()
                return sock
    raise failure


def _socks_socket(family: int, proxy: Proxy, host: str, port: int) -> socket.socket:
    import socks  # type: ignore[import-untyped,import-not-found,unused-ignore]

    version = socks.SOCKS5 if proxy.scheme == "socks5h" else socks.SOCKS4
    resolves_names = proxy.scheme != "socks4"
    sock = socks.socksocket(family)
    sock.set_proxy(version, host, port, resolves_names, *proxy.name_and_password)
    return sock  # type: ignore[no-any-return,unused-ignore]


def _open_tunnel(sock: Any, route: Route, deadline: Deadline) -> None:
    exchange = Exchange(sock, deadline, STEP_SECONDS)
    try:
        exchange.begin(tunnel_head(route), None)
    finally:
        exchange.finish()
    check_tunnel(exchange.status)


def tunnel_head(route: Route) -> bytes:
    target = f"[{route.host}]:{route.port}" if ":" in route.host else f"{route.host}:{route.port}"
    return encode_head("CONNECT", target, ({"host": target} | route.proxy_headers).items())


def check_tunnel(status: int) -> None:
    if status >= 300:
        raise ProxyRefusal(f"the proxy refused the tunnel with HTTP {status}")


def is_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False


def tls_name(name: str) -> str:
    """Certificates hold neither a name's final dot, nor the zone of an IPv6 address."""
    return name.strip("[]").rstrip(".").partition("%")[0]


def _handshake(sock: Stream, context: ssl.SSLContext, name: str, deadline: Deadline) -> TlsStream:
    step, stream = Deadline(STEP_SECONDS, None), TlsStream(sock, context, tls_name(name))
    stream.shake_hands(lambda: min(step.left(), deadline.left()))
    return stream


def address_of(proxy: Proxy) -> tuple[str, int]:
    return host_and_port(f"{proxy.scheme}://{proxy.address}")
