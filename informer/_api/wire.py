"""One HTTP/1.1 exchange on an open socket.

http.client reads a chunk at a time in Python and restarts its timeout with every byte. Here llhttp
parses whatever has arrived in one call, and every wait is measured against the request's deadline.
Failures are OSErrors, whose text quotes nothing that was sent or received.
"""

from __future__ import annotations

import re
import ssl
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import httptools
from urllib3.util.wait import wait_for_read, wait_for_write

from informer._api.deadline import Deadline
from informer._model.errors import ConfigError

# Large enough to spread the cost of a call, small enough to stay in the processor's cache.
PIECE_BYTES = 256 * 1024
_READ_BYTES = 64 * 1024
# Headers, chunk sizes and trailers that may come in a row with no byte of body.
_MAX_FRAMING_BYTES = 1024 * 1024

_is_target = re.compile(r"[!-~]+").fullmatch
_is_header_name = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch


class BadReply(OSError):
    """What came is not a usable HTTP reply."""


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
    return "\r\n".join(lines).encode()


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
        self.headers[name] = self.headers[name] + b", " + value if name in self.headers else value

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
        self._idle_timeout = idle_timeout
        self._message = _Message()
        self._framing_bytes = 0
        self._drained = True
        self._failure: OSError | None = None
        self.answered = False
        self.status = 0
        self.headers = self._message.headers

    def begin(self, head: bytes, body: bytes | None) -> None:
        """Send the request, and wait for the reply's headers."""
        try:
            self._send(head + body if body else head)
        except (ConnectionError, ssl.SSLEOFError):
            # A server may refuse, say with 413, and hang up before it has read the whole body.
            self._message.keep_alive = self._drained = False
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
            self._sock.settimeout(min(self._deadline.left(), self._idle_timeout or float("inf")))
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
        """Wait for data, then parse all that has arrived, up to about a piece. False at the end."""
        if self._failure is not None:
            raise self._failure
        message = self._message
        recv, feed = self._sock.recv, message.parser.feed_data
        size = 0
        self._deadline.left()
        while size < PIECE_BYTES - _READ_BYTES and not message.complete:
            if self._drained:
                if size:
                    break
                self._wait()
                self._drained = False
            try:
                data = recv(_READ_BYTES)
                if not data:
                    break
                self.answered = True
                size += len(data)
                feed(data)
            except (ssl.SSLWantReadError, BlockingIOError):
                self._drained = True
            except ssl.SSLWantWriteError:
                wait_for_write(self._sock, self._deadline.left())
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._failure = BadReply("the reply is not valid HTTP")
                return True
            except OSError as error:
                # What came before the failure is delivered first.
                self._failure = error.with_traceback(None)
                return True
        self._framing_bytes = 0 if message.body else self._framing_bytes + size
        if self._framing_bytes > _MAX_FRAMING_BYTES:
            raise BadReply("the reply's headers have no end")
        return size > 0

    def _wait(self) -> None:
        idle = self._idle_timeout
        idle_end = float("inf") if idle is None else time.monotonic() + idle
        wait = self._deadline.left()
        while not wait_for_read(self._sock, wait if idle is None or wait < idle else idle):
            wait = self._deadline.left()
            idle = idle_end - time.monotonic()
            if idle <= 0:
                raise TimeoutError(f"timed out after {self._idle_timeout:g} s of silence")


def _inflate(pieces: Iterator[bytes]) -> Iterator[bytes]:
    inflater = None
    for data in pieces:
        more = True
        while more:
            if inflater is None:
                inflater = zlib.decompressobj(wbits=31)
            try:
                piece = inflater.decompress(data, PIECE_BYTES)
            except zlib.error:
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
