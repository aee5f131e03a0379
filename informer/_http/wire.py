"""One HTTP/1.1 exchange on an open socket.

http.client reads a chunk at a time in Python and restarts its timeout with every byte. Here llhttp
parses whatever has arrived in one call, and every wait is measured against the request's deadline.
Failures are OSErrors, whose text quotes nothing that was sent or received.
"""

from __future__ import annotations

import math
import select
import socket
import ssl
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import httptools
from urllib3.util import wait_for_read, wait_for_write

from informer._http.content import MAX_FRAMING_BYTES, PIECE_BYTES, Inflater, WholeBody, inflater_for
from informer._http.failures import CLOSED, CUT, ENDLESS, NOT_HTTP, BadReply, silence
from informer._http.headers import check_head
from informer._runtime.deadline import Deadline

_READ_BYTES = 64 * 1024
_CAREFUL_READS = 4
_MAX_WARNING_BYTES = 16 * 1024
# Events count as a flood after so many reads in a row, each within _GATHER_SECONDS of the last.
_FLOOD_STREAK = 8
_GATHER_SECONDS = 0.001


def encode_head(method: str, target: str, headers: Collection[tuple[str, str]]) -> bytes:
    check_head(method, target, headers)
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers), "\r\n"]
    return "\r\n".join(lines).encode(errors="replace")


def add_header(headers: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    name = name.lower()
    if name == b"warning" and name in headers:
        value = (headers[name] + b", " + value)[:_MAX_WARNING_BYTES]
    headers[name] = value


class ReplyParser:
    """What the parser has found so far. It calls the `on_` methods."""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.body: list[bytes] = []
        self.on_body = self.body.append
        self.parser: Any = httptools.HttpResponseParser(self)
        self.status = 0
        self.keep_alive = False
        self.complete = False

    def on_message_begin(self) -> None:
        if self.complete:
            raise BadReply

    def on_header(self, name: bytes, value: bytes) -> None:
        add_header(self.headers, name, value)

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) >= 200:
            self.status = status
            self.keep_alive = self.parser.should_keep_alive()
        else:
            self.headers.clear()

    def on_message_complete(self) -> None:
        self.complete = self.status != 0


class Exchange:
    """Call `begin`, iterate over `pieces`, and always `finish`. The socket stays the caller's."""

    def __init__(self, sock: Any, deadline: Deadline, idle_timeout: float | None = None) -> None:
        self._sock = sock
        self._deadline = deadline
        self._idle_timeout = idle_timeout or math.inf
        self._readable = _poller(sock)
        self._message = ReplyParser()
        self._framing_bytes = 0
        # TLS inside a proxy's TLS reads ahead, so it may hold data that the kernel no longer shows.
        self._buffers = not isinstance(sock, socket.socket)
        self._buffered = False
        self._woke, self._streak = -math.inf, 0
        self._failure: OSError | None = None
        self.answered = False
        self.status = 0
        self.headers = self._message.headers

    def begin(self, head: bytes, body: bytes | None) -> None:
        """Send the request, and wait for the reply's headers."""
        # A server may refuse, say with 413, and hang up before it has read the whole body.
        with suppress(ConnectionError, ssl.SSLEOFError):
            self._send(head + body if body else head)
        self._sock.settimeout(0)
        while not self._message.status:
            if not self._receive():
                raise ConnectionResetError(CLOSED)
        self.status = self._message.status

    def pieces(self) -> Iterator[bytes]:
        inflater = inflater_for(self.headers)
        return _inflate(self._raw_pieces(), inflater) if inflater else self._raw_pieces()

    def read(self, max_bytes: int) -> bytes:
        body = WholeBody(max_bytes)
        for piece in self.pieces():
            body.add(piece)
        return body.join()

    def finish(self) -> bool:
        """Whether the socket can carry another request."""
        message = self._message
        message.parser = None  # They refer to each other, and would wait for the garbage collector.
        return message.complete and message.keep_alive and self._failure is None

    def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._sock.settimeout(min(self._deadline.left(), self._idle_timeout))
            rest = rest[self._sock.send(rest) :]

    def _raw_pieces(self) -> Iterator[bytes]:
        message, body = self._message, self._message.body
        while True:
            if body:
                piece = b"".join(body)
                body.clear()
                yield piece
            if message.complete:
                return
            if not self._receive():
                if b"content-length" in self.headers or b"transfer-encoding" in self.headers:
                    raise ConnectionResetError(CUT)
                # This reply ends where the connection does, so make sure that we did not end it.
                self._deadline.left()
                return

    def _receive(self) -> bool:
        """Wait for data, then parse all that has arrived, up to about a piece. False at the end.

        It asks the kernel before the first few reads, because a TLS read that finds nothing costs far more.
        After those it is in a backlog, where asking would let go of the GIL once more for each TLS record.
        """
        if self._failure is not None:
            raise self._failure
        message, readable = self._message, self._readable
        size = reads = 0
        while True:
            if not size and not self._buffered:
                self._wait()
            try:
                data = self._sock.recv(_READ_BYTES)
                if not data:
                    break
                size, reads = size + len(data), reads + 1
                message.parser.feed_data(data)
                self._buffered = self._buffers
            except (ssl.SSLWantReadError, BlockingIOError):
                self._buffered, reads = False, 0
            except ssl.SSLWantWriteError:
                wait_for_write(self._sock, self._deadline.left())
                reads = 0
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._failure = BadReply(NOT_HTTP)
                break
            except OSError as error:
                # What came before the failure is delivered first.
                self._failure = error.with_traceback(None)
                break
            if (size and message.complete) or size > PIECE_BYTES - _READ_BYTES:
                break
            if size and reads <= _CAREFUL_READS and not readable(0):
                break
        if size:
            self.answered = True
            self._framing_bytes = 0 if message.body else self._framing_bytes + size
            if self._framing_bytes > MAX_FRAMING_BYTES:
                raise BadReply(ENDLESS)
        if self._buffered:
            self._deadline.left()
        return size > 0 or self._failure is not None

    def _wait(self) -> None:
        # Waking up costs more than reading an event, so in a flood let some gather first.
        self._streak = self._streak + 1 if time.monotonic() - self._woke < _GATHER_SECONDS else 0
        if self._streak > _FLOOD_STREAK and not self._readable(0):
            time.sleep(_GATHER_SECONDS)
        self._woke = time.monotonic()
        wait, idle = self._deadline.left(), self._idle_timeout
        while not self._readable(1000 * (wait if wait < idle else idle)):
            idle -= wait
            if idle <= 0:
                raise silence(self._idle_timeout)
            wait = self._deadline.left()


def _poller(sock: Any) -> Callable[[float], object]:
    """A function that waits so many milliseconds for data, and is true if there is some."""
    if not hasattr(select, "poll"):
        return lambda milliseconds: wait_for_read(sock, milliseconds / 1000)
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return poll.poll


def _inflate(pieces: Iterator[bytes], inflater: Inflater) -> Iterator[bytes]:
    for data in pieces:
        yield from inflater.feed(data)
    inflater.finish()
