"""One HTTP/1.1 exchange on an open socket.

http.client reads a chunk at a time in Python and restarts its timeout with every byte. Here llhttp
parses whatever has arrived in one call, and every wait is measured against the request's deadline.
Failures are OSErrors, whose text quotes nothing that was sent or received.
"""

from __future__ import annotations

import math
import select
import ssl
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import httptools
from urllib3.util import wait_for_read

from informer._http.content import MAX_FRAMING_BYTES, PIECE_BYTES, Inflater, WholeBody, inflater_for
from informer._http.failures import CLOSED, CUT, ENDLESS, NOT_HTTP, BadReply, silence
from informer._http.headers import check_head
from informer._http.tls_stream import Stream, receive
from informer._runtime.deadline import Deadline

# The larger is for a backlog, and leaves room in a piece for what was left of the last TLS record.
_READ_BYTES, _BACKLOG_READ_BYTES = 64 * 1024, PIECE_BYTES - 40 * 1024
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

    def __init__(self, sock: Stream, deadline: Deadline, idle_timeout: float | None = None) -> None:
        self._sock = sock
        self._deadline = deadline
        self._idle_timeout = idle_timeout or math.inf
        self._readable = _poller(sock)
        self._message = ReplyParser()
        self._framing_bytes = 0
        self._in_backlog = self._has_ended = False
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
        return message.complete and message.keep_alive and self._failure is None and not self._has_ended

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
        """Wait for data, then parse all that has arrived, up to about a piece. False at the end."""
        if self._failure is not None:
            raise self._failure
        message, size = self._message, 0
        while not (size or self._has_ended or self._failure):
            # Each system call lets go of the GIL, so a backlog is read in few and without asking first.
            if self._in_backlog:
                self._deadline.left()
            else:
                self._wait()
            try:
                for data in receive(self._sock, _BACKLOG_READ_BYTES if self._in_backlog else _READ_BYTES):
                    size += len(data)
                    self._has_ended |= not data
                    message.parser.feed_data(data)
            except BlockingIOError:
                pass
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._failure = BadReply(NOT_HTTP)
            except OSError as error:
                # What came before the failure is delivered first.
                self._failure = error.with_traceback(None)
            self._in_backlog = size > _READ_BYTES // 2
        if size:
            self.answered = True
            self._framing_bytes = 0 if message.body else self._framing_bytes + size
            if self._framing_bytes > MAX_FRAMING_BYTES:
                raise BadReply(ENDLESS)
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
