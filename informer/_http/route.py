"""The way to a server: its URL, proxy and TLS settings, as the kubernetes package applies them."""

from __future__ import annotations

import copy
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import quote, urlsplit

from urllib3.util import parse_url

from informer._auth.address import add_proxy_login, plain_url, rest_client
from informer._runtime.deadline import Deadline

CONNECT_TIMEOUT = 10.0

# Probes keep an idle watch alive in a load balancer's table, and find a dead peer in about a minute.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _TCP_OPTIONS.items()
    if hasattr(socket, name)
]


def shut_down(sock: Any) -> None:
    """Wake whoever waits on a socket. It works below TLS, whose state belongs to the reading thread."""
    with suppress(OSError):
        socket.socket.shutdown(getattr(sock, "socket", sock), socket.SHUT_RDWR)


class Route:
    """Opens sockets to one server. The CA and the client certificate are read anew for each."""

    def __init__(self, configuration: Any) -> None:
        configuration = copy.copy(configuration)
        self.url = plain_url(configuration.host)
        add_proxy_login(configuration)
        parts = urlsplit(self.url)
        if parts.scheme == "http":
            configuration.tls_server_name = configuration.assert_hostname = None
        manager = rest_client(configuration).pool_manager
        self._pool = manager.connection_from_url(self.url)
        # Set on the pool, because version 33 of the package does not pass them on.
        self._pool.conn_kw["socket_options"] = (
            getattr(configuration, "socket_options", None) or _SOCKET_OPTIONS
        )
        self._tunnels = manager.proxy is not None and parts.scheme == "https"
        self.proxy: str | None = manager.proxy and manager.proxy.netloc
        self.prefix = quote(parts.path, safe="/%:@")
        self.headers = {"host": parse_url(self.url).netloc or ""}
        if manager.proxy is not None and not self._tunnels:
            self.prefix = f"http://{self.headers['host']}{self.prefix}"
            self.headers.update(manager.proxy_headers)

    def connect(self, deadline: Deadline) -> Any:
        """A socket that is ready for a request.

        urllib3's public calls give no hold on a socket before the reply's headers have come, and so no
        way to cancel. Hence `_new_conn` and `_prepare_proxy`, the two steps that its own `urlopen` takes.
        """
        connection = self._pool._new_conn()
        connection.timeout = min(CONNECT_TIMEOUT, deadline.left())
        open_tcp: Callable[[], socket.socket] = connection._new_conn
        with ExitStack() as until_connected:

            def open_cancellable_tcp() -> socket.socket:
                connection.sock = sock = open_tcp()
                sock.settimeout(min(CONNECT_TIMEOUT, deadline.left()))
                if deadline.cancel is not None:
                    # Wrapping a socket in TLS detaches it, so a cancel needs a descriptor of its own.
                    twin = until_connected.enter_context(socket.fromfd(sock.fileno(), sock.family, sock.type))
                    until_connected.enter_context(deadline.cancel.on_cancel(lambda: shut_down(twin)))
                return sock

            connection._new_conn = open_cancellable_tcp
            try:
                if self._tunnels:
                    self._pool._prepare_proxy(connection)
                else:
                    connection.connect()
            except BaseException:
                connection.close()
                raise
            finally:
                del connection._new_conn
        return connection.sock
