"""TLS on a blocking socket, or inside a proxy's TLS, that keeps up beside a thread that computes.

An SSLSocket makes system calls for each record with the GIL let go, and a watch event is two records. A
thread that computes takes the GIL each time, for 5 ms. Here one system call brings many records, and each is
decrypted in memory, which is over before that thread has woken up.
"""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from informer._http.spacing import Spacing

_PLAIN_BYTES = 16 * 1024  # the most that a record holds
_RECORD_BYTES = _PLAIN_BYTES + 512


class TlsStream:
    """For one thread. Nothing that could be read stays behind in it, so poll() on the socket is enough."""

    def __init__(self, below: Stream, context: ssl.SSLContext, name: str) -> None:
        self.socket: socket.socket = below.socket if isinstance(below, TlsStream) else below
        self.fileno, self.settimeout, self.close = (
            self.socket.fileno,
            self.socket.settimeout,
            self.socket.close,
        )
        self._below = below
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=name)
        self.getpeercert = self._tls.getpeercert
        self._spacing = Spacing()

    def shake_hands(self, seconds_left: Callable[[], float]) -> None:
        while True:
            self.settimeout(seconds_left())
            try:
                self._tls.do_handshake()
                return
            except ssl.SSLWantReadError:
                pass
            finally:
                with suppress(ConnectionError):  # the next read has the reason, such as an alert
                    self._flush()
            for data in receive(self._below, _RECORD_BYTES):
                if data:
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()

    def send(self, data: memoryview) -> int:
        self.sendall(record := data[:_PLAIN_BYTES])
        return len(record)

    def sendall(self, data: bytes | memoryview) -> None:
        """The socket's timeout covers all of it."""
        while data:
            data = data[self._tls.write(data) :]
        self._flush()

    def records(self, size: int) -> Iterator[bytes]:
        self._spacing.begin()
        for data in receive(self._below, size):
            if not data:
                yield b""
            yield from self._decrypt(memoryview(data))
        self._flush()  # the other side may have asked for new keys

    def _decrypt(self, rest: memoryview) -> Iterator[bytes]:
        incoming, read = self._incoming, self._tls.read
        while rest or incoming.pending:
            if rest and incoming.pending < _RECORD_BYTES:  # a little at a time, as its buffer never shrinks
                rest = rest[incoming.write(rest[:_RECORD_BYTES]) :]
            try:
                plain = read(_PLAIN_BYTES)
            except ssl.SSLWantReadError:
                continue
            yield plain
            if not plain:
                return
            if incoming.pending:
                self._spacing.before_next()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._below.sendall(self._outgoing.read())


Stream = socket.socket | TlsStream


def receive(stream: Stream, size: int) -> Iterable[bytes]:
    """What one read of so many bytes from the kernel brings, which may be nothing. b"" is the end."""
    return stream.records(size) if isinstance(stream, TlsStream) else (stream.recv(size),)
