"""The HTTP server for probes and metrics."""

from __future__ import annotations

import errno
import selectors
import socket
import socketserver
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeAlias

from informer._model.errors import ConfigError
from informer._runtime import fork
from informer._runtime.log import log
from informer._runtime.threads import LibraryThread

Reply: TypeAlias = tuple[int, str, bytes]  # status, content type, body
Routes: TypeAlias = dict[str, Callable[[], Reply]]


class PortUnavailable(ConfigError, OSError):
    pass


def text(status: int, message: str) -> Reply:
    return status, "text/plain; charset=utf-8", f"{message}\n".encode()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        route = self.server.routes.get(self.path.partition("?")[0])
        try:
            status, content_type, body = (
                route() if route else text(404, f"try {', '.join(self.server.routes)}")
            )
        except Exception:
            log.exception("a probe or scrape failed", path=self.path)
            status, content_type, body = text(500, "see the log")
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    timeout = 0  # handle_request() must not wait for a client that has hung up already.

    def __init__(self, host: str, port: int, routes: Routes) -> None:
        self.routes = routes
        if ":" in host or (not host and socket.has_dualstack_ipv6()):
            self.address_family = socket.AF_INET6
        self.forked = False
        super().__init__((host, port), _Handler)
        fork.register(self)

    def after_fork(self) -> None:
        """Close the socket in a forked child, which would otherwise keep the port after its parent ends."""
        self.forked = True
        self.socket.close()

    def serve_until_readable(self, stop: socket.socket) -> None:
        """Answer requests until `stop` becomes readable. Unlike `serve_forever`, this does not poll."""
        with selectors.DefaultSelector() as selector:
            selector.register(self, selectors.EVENT_READ)
            selector.register(stop, selectors.EVENT_READ)
            while all(key.fileobj is self for key, _ in selector.select()):
                self.handle_request()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:  # Accept IPv4 too, as the kubelet may use either.
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if isinstance(sys.exception(), OSError):
            log.debug("a probe or scrape hung up", exc_info=True)
        else:
            log.exception("a probe or scrape could not be answered")


@contextmanager
def serve(host: str, port: int, routes: Routes) -> Iterator[None]:
    try:
        server = _Server(host, port, routes)
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        raise PortUnavailable(
            f"cannot serve probes and metrics on port {port}{host and f' of {host}'}: {error.strerror}. "
            + ("Stop what uses it, or pass another port=" if in_use else "Pass another port= or host=")
        ) from None
    stop_reader, stop_writer = socket.socketpair()
    with server, stop_reader, stop_writer:
        thread = LibraryThread("probes", lambda: server.serve_until_readable(stop_reader))
        try:
            yield
        finally:
            if not server.forked:
                stop_writer.send(b".")
            thread.join()
