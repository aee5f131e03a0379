"""The way to a server: its address, proxy and TLS contexts. Nothing here opens a socket.

Router._lock is held while a Route is made, and guards writes to _latest.
"""

from __future__ import annotations

import socket
import ssl
from typing import Any
from urllib.parse import quote, urlsplit

from urllib3.util import parse_url

from informer._auth.address import host_and_port, plain_url
from informer._auth.credentials import Credentials
from informer._auth.pem import PemFile
from informer._auth.proxy import proxy_of
from informer._auth.tls import tls_context
from informer._runtime import fork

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
        fork.tell(self)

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
