"""HTTP/1.1 on loopback: one thread accepts, and one serves each connection."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

import msgspec

from informer.testing._fake.messages import ApiReply, ApiRequest
from informer.testing._fake.watch import Watch

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class FakeServer:
    """Listens from construction until `stop()`."""

    def __init__(self, answer: Callable[[ApiRequest], ApiReply]) -> None:
        self.answer = answer
        self.pid = os.getpid()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self._listener.setblocking(False)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._alarm, self._bell = socket.socketpair()
        self._lock = threading.Lock()  # guards _connections, so that none is shut down while it closes
        self._connections: set[socket.socket] = set()
        self._threads: list[threading.Thread] = []  # the acceptor's own, until it has ended
        self._acceptor = threading.Thread(target=self._accept, name="fake-cluster-accept", daemon=True)
        self._acceptor.start()

    def stop(self) -> None:
        self._bell.send(b"!")
        self._acceptor.join()
        _shut(self._listener)
        for own in (self._listener, self._alarm, self._bell):
            own.close()
        with self._lock:
            for connection in self._connections:
                _shut(connection)
        for thread in self._threads:
            thread.join()

    def _accept(self) -> None:
        with selectors.DefaultSelector() as waiting:
            waiting.register(self._listener, selectors.EVENT_READ)
            waiting.register(self._alarm, selectors.EVENT_READ)
            while all(ready.fileobj is self._listener for ready, _ in waiting.select()):
                try:
                    connection, address = self._listener.accept()
                except OSError:  # the client gave up first
                    continue
                with self._lock:
                    self._connections.add(connection)
                thread = threading.Thread(
                    target=self._serve, args=(connection, address), name="fake-cluster-serve", daemon=True
                )
                thread.start()
                self._threads = [thread, *(other for other in self._threads if other.is_alive())]

    def _serve(self, connection: socket.socket, address: tuple[str, int]) -> None:
        try:
            with contextlib.suppress(OSError):  # a client may hang up at any moment
                connection.setblocking(True)
                _RequestHandler(connection, address, self)  # type: ignore[arg-type]
        finally:
            with self._lock:
                self._connections.discard(connection)
                _shut(connection)
                connection.close()


def _shut(own: socket.socket) -> None:
    """Unlike close(), this also ends it while a forked child holds a copy."""
    with contextlib.suppress(OSError):
        own.shutdown(socket.SHUT_RDWR)


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FakeServer  # type: ignore[assignment]

    def log_message(self, format: str, *args: Any) -> None:
        """Keep quiet: `FakeCluster.requests` is the log."""

    def _exchange(self) -> None:
        try:
            body = self._read_body()
        except ValueError:
            self.send_error(400, "The body does not have the length that the request states")
            return
        reply = self.server.answer(
            ApiRequest(
                self.command,
                self.path,
                accept=self.headers.get("Accept", ""),
                content_type=self.headers.get("Content-Type", ""),
                user_agent=self.headers.get("User-Agent", ""),
                body=body,
            )
        )
        if isinstance(reply.body, Watch):
            with contextlib.closing(reply.body):
                self._stream(reply, reply.body)
        else:
            content = reply.body if isinstance(reply.body, bytes) else msgspec.json.encode(reply.body) + b"\n"
            head = _head(reply, f"Content-Length: {len(content)}")
            self.connection.sendall(head if self.command == "HEAD" else head + content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = do_OPTIONS = _exchange

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self._read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            chunks.append(self._read(size))
            self.rfile.readline()
        while self.rfile.readline().strip():  # trailers
            pass
        return b"".join(chunks)

    def _read(self, size: int) -> bytes:
        data = self.rfile.read(max(size, 0))
        if len(data) != size:
            raise ValueError
        return data

    def _stream(self, reply: ApiReply, watch: Watch) -> None:
        self.connection.sendall(_head(reply, "Transfer-Encoding: chunked"))
        for chunk in watch.chunks(self.connection):
            self.connection.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if watch.cut:
            self.close_connection = True
        else:
            self.connection.sendall(b"0\r\n\r\n")


def _head(reply: ApiReply, framing: str) -> bytes:
    lines = [
        f"HTTP/1.1 {reply.code} {_PHRASES.get(reply.code, 'Failed')}",
        f"Content-Type: {reply.content_type}",
        *(f"{name}: {value}" for name, value in reply.headers),
        framing,
    ]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()
