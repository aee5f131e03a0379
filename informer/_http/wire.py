"""One HTTP/1.1 exchange on an open socket.

http.client reads a chunk at a time in Python and restarts its timeout with every byte. Here llhttp
parses whatever has arrived in one call, and every wait is measured against the request's deadline.
Failures are OSErrors, whose text quotes nothing that was sent or received.
"""

from __future__ import annotations

import math
import re
import select
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import httptools
from urllib3.util import wait_for_read, wait_for_write

from informer._http.failures import BadReply
from informer._model.errors import ConfigError
from informer._runtime.deadline import Deadline

try:
    from isal import isal_zlib as zlib  # Twice as fast, but not built for every processor.
except ImportError:
    import zlib  # type: ignore[no-redef]

# Large enough to spread the cost of a call, small enough to stay in the processor's cache.
PIECE_BYTES = 256 * 1024
_READ_BYTES = 64 * 1024
# Headers, chunk sizes and trailers that may come in a row with no byte of body.
_MAX_FRAMING_BYTES = 1024 * 1024
_MAX_WARNING_BYTES = 16 * 1024
# Events count as a flood after so many reads in a row, each within _GATHER_SECONDS of the last.
_FLOOD_STREAK = 8
_GATHER_SECONDS = 0.001

_is_target = re.compile(r"[!-~]+").fullmatch
_is_header_name = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch


def encode_head(method: str, target: str, headers: Iterable[tuple[str, str]]) -> bytes:
    if not method.isalpha() or not _is_target(target):
        raise ValueError(f"{method!r} {target!r} is not a method and a quoted path")
    lines = [f"{method} {target} HTTP/1.1"]
    for name, value in headers:
        if not _is_header_name(name) or "\n" in value or "\r" in value or "\0" in value:
            raise ConfigError(
                f"The request header {name[:40]!r} holds a line break or another character that HTTP "
                "forbids. Correct the token or the header where it is configured."
            )
        lines.append(f"{name}: {value}")
    lines.append("\r\n")
    return "\r\n".join(lines).encode(errors="replace")


class _Message:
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
        name = name.lower()
        if name == b"warning" and name in self.headers:
            value = (self.headers[name] + b", " + value)[:_MAX_WARNING_BYTES]
        self.headers[name] = value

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
        self._message = _Message()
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
                raise ConnectionResetError("the connection was closed with no reply")
        self.status = self._message.status

    def pieces(self) -> Iterator[bytes]:
        encoding = self.headers.get(b"content-encoding", b"identity").strip().lower()
        if encoding == b"gzip":
            return _inflate(self._raw_pieces())
        if encoding != b"identity":
            raise BadReply("the reply has a Content-Encoding that was not asked for")
        return self._raw_pieces()

    def read(self, max_bytes: int) -> bytes:
        pieces, size = [], 0
        for piece in self.pieces():
            size += len(piece)
            if size > max_bytes:
                raise BadReply(f"the reply is larger than the limit of {max_bytes:,} bytes")
            pieces.append(piece)
        return b"".join(pieces)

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
                    raise ConnectionResetError("the connection was cut in the middle of the reply")
                # This reply ends where the connection does, so make sure that we did not end it.
                self._deadline.left()
                return

    def _receive(self) -> bool:
        """Wait for data, then parse all that has arrived, up to about a piece. False at the end.

        It asks the kernel before each read, because a TLS read that finds nothing costs far more.
        """
        if self._failure is not None:
            raise self._failure
        message, readable = self._message, self._readable
        size = 0
        while True:
            if not size and not self._buffered:
                self._wait()
            try:
                data = self._sock.recv(_READ_BYTES)
                if not data:
                    break
                size += len(data)
                message.parser.feed_data(data)
                self._buffered = self._buffers
            except (ssl.SSLWantReadError, BlockingIOError):
                self._buffered = False
            except ssl.SSLWantWriteError:
                wait_for_write(self._sock, self._deadline.left())
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._failure = BadReply("the reply is not valid HTTP")
                break
            except OSError as error:
                # What came before the failure is delivered first.
                self._failure = error.with_traceback(None)
                break
            if size and (message.complete or size > PIECE_BYTES - _READ_BYTES or not readable(0)):
                break
        if size:
            self.answered = True
            self._framing_bytes = 0 if message.body else self._framing_bytes + size
            if self._framing_bytes > _MAX_FRAMING_BYTES:
                raise BadReply("the reply's headers have no end")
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
                raise TimeoutError(f"timed out after {self._idle_timeout:g} s of silence")
            wait = self._deadline.left()


def _poller(sock: Any) -> Callable[[float], object]:
    """A function that waits so many milliseconds for data, and is true if there is some."""
    if not hasattr(select, "poll"):
        return lambda milliseconds: wait_for_read(sock, milliseconds / 1000)
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return poll.poll


def _inflate(pieces: Iterator[bytes]) -> Iterator[bytes]:
    inflater = None
    for data in pieces:
        more = True
        while more:
            if inflater is None:
                inflater = zlib.decompressobj(wbits=31)
            try:
                piece = inflater.decompress(data, PIECE_BYTES)
            except zlib.error:  # type: ignore[misc]  # The stubs of isal type it as an instance.
                raise BadReply("the reply's gzip data is corrupt") from None
            if inflater.eof:
                # A gzip body may have several members.
                data, inflater = inflater.unused_data, None
                more = bool(data)
            else:
                data = inflater.unconsumed_tail
                more = bool(data) or len(piece) == PIECE_BYTES
            if piece:
                yield piece
    if inflater is not None:
        raise BadReply("the reply's gzip data is cut short")
