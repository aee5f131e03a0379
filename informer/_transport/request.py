"""A request to the API server, and the decoding of its reply's body and warnings. Nothing here does I/O."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from cachetools import LRUCache

from informer._config.credentials import LOGIN_SECONDS, Credentials
from informer._config.login import Login
from informer._model.errors import ConfigError, printable
from informer._runtime import fork
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.log import log
from informer._transport.errors import BadReply, is_about_secrets, unreachable

try:
    from isal import isal_zlib as zlib  # isal is twice as fast as zlib, but is not built for every processor.
except ImportError:
    import zlib  # type: ignore[no-redef]

JSON = "application/json"
# A body is inflated in pieces of this size. Smaller pieces would take more calls, and larger pieces would not
# fit in the processor's cache.
PIECE_BYTES = 256 * 1024
MAX_REPLY_BYTES = 256 * 1024 * 1024
# An error reply can quote the whole request with escapes, and the server accepts requests of up to 3 MiB.
MAX_REFUSAL_BYTES = 16 * 1024 * 1024

_SERVER_SECONDS = 60.0  # the API server's own time limit for a request
_NEVER_CANCELLED = CancelScope()

_WARNING = re.compile(r'\d{3} \S+ "((?:[^"\\]|\\.)*)"')
_is_target = re.compile(r"[!-~]+").fullmatch
_is_header_name = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch
_find_control = re.compile(r"[\0-\x08\n-\x1f\x7f]").search


@dataclass(repr=False)
class Request:
    """One HTTP request, and the limits on how long it may take."""

    method: str
    path: str  # already quoted
    query: Mapping[str, str] | None = None
    body: bytes | None = None
    content_type: str = JSON
    accept: str = JSON
    gzip: bool = True
    # The caller's CancelScope, which can cancel the request. Its time limit covers both getting credentials
    # and the server's reply.
    scope: CancelScope = _NEVER_CANCELLED
    # The time limit for the server's reply alone, in seconds. It starts once there are credentials, because
    # an interactive login can take minutes.
    server_timeout: float | None = None
    # Seconds for which the server may send nothing.
    idle_timeout: float | None = None
    # Called once there are credentials and a connection. It may raise, to keep the request from being sent.
    before_send: Callable[[], object] | None = None
    # The replies' Warning headers. The caller logs them, because no log handler may run on the I/O thread.
    warnings: bytes = b""
    trace_headers: Mapping[str, str] | None = None  # These let the server continue the caller's trace.
    status: int = 0  # the status of the reply, or 0 while no reply has come

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    def target(self, prefix: str) -> str:
        """The path and query for the request line, after `prefix`."""
        return prefix + self.path + (f"?{urlencode(self.query)}" if self.query else "")

    def headers(
        self, login: Login, credentials: Credentials, route_headers: Mapping[str, str]
    ) -> list[tuple[str, str]]:
        """All the headers to send. They are a list, because Impersonate-Group can occur more than once."""
        headers = {**route_headers, **login.extra_headers(), "accept": self.accept}
        headers["accept-encoding"] = "gzip" if self.gzip and login.compression else "identity"
        headers.update(self.trace_headers or ())
        if credentials.authorization:
            headers["authorization"] = credentials.authorization
        if self.body is not None:
            headers["content-type"] = self.content_type
        if self.body is not None or self.method in ("POST", "PUT", "PATCH"):
            headers["content-length"] = str(len(self.body or b""))
        for name, _ in login.impersonation:
            headers.pop(name.lower(), None)
        return [*headers.items(), *login.impersonation]

    def login_scope(self) -> CancelScope:
        """Return the CancelScope that limits the wait for credentials.

        Its time limit is the caller's, or LOGIN_SECONDS if the caller has set none.
        """
        return self.scope if self.scope.seconds < math.inf else CancelScope(LOGIN_SECONDS, self.scope)

    def server_scope(self) -> CancelScope:
        """Return the CancelScope that limits the exchange with the server.

        Its time limit is the caller's or `server_timeout`, whichever ends first. If neither is set, the limit
        is a minute.
        """
        if self.scope.seconds < math.inf and self.scope.ends_within(self.server_timeout or math.inf):
            return self.scope
        return CancelScope(self.server_timeout or _SERVER_SECONDS, self.scope)

    def may_resend(self, error: Exception) -> bool:
        """Whether to resend this request after a reused connection failed with `error` before replying."""
        return self.method == "GET" and not isinstance(error, TimeoutError | BadReply)

    def connection_error(
        self, cause: Exception, server: str, *, was_sent: bool, reply_began: bool = False
    ) -> Exception:
        """The error to raise when this request's connection has failed: Unreachable, or Cancelled."""
        if self.scope.cancelled:
            return Cancelled()
        maybe_applied = was_sent and self.method != "GET"
        return unreachable(cause, str(self), server, maybe_applied=maybe_applied, reply_began=reply_began)


def check_head(method: str, target: str, headers: Iterable[tuple[str, str]]) -> None:
    """Raise if the request line or a header holds a character that could start another header or request."""
    if not method.isalpha() or not _is_target(target):
        raise ValueError(f"{method!r} {target!r} is not a method and a quoted path")
    for name, value in headers:
        if not _is_header_name(name) or (not value.isprintable() and _find_control(value)):
            raise ConfigError(
                f"The request header {name[:40]!r} holds a line break or another character that HTTP "
                "forbids. Correct the token or the header where it is configured."
            )


class ServerWarnings:
    """Logs each of the server's warnings once. _lock guards _logged."""

    def __init__(self) -> None:
        self._lock = fork.lock()
        self._logged: LRUCache[str, bool] = LRUCache(1000)

    def report(self, header: bytes, context: str) -> None:
        """Log each warning in a Warning header, unless it was logged before. `context` names the request."""
        for quoted in _WARNING.findall(header[:16384].decode("utf-8", "replace")):
            text = printable(re.sub(r"\\(.)", r"\1", quoted), 500)
            if is_about_secrets(context) and not text.startswith(("unknown field", "duplicate field")):
                text = "withheld, as it can quote Secret data"
            with self._lock:
                known = self._logged.get(text)
                self._logged[text] = True
            if not known:
                log.warning("The API server sent a warning", warning=text, request=context)


class Inflater:
    """Undoes gzip as the data arrives, in pieces of at most `PIECE_BYTES`."""

    def __init__(self) -> None:
        self._member: Any = None  # Inflates the current gzip stream. A body may have several in a row.

    def feed(self, data: bytes) -> Iterator[bytes]:
        more = True
        while more:
            member = self._member = self._member or zlib.decompressobj(wbits=31)
            try:
                piece = member.decompress(data, PIECE_BYTES)
            except zlib.error:  # type: ignore[misc]  # The stubs of isal type it as an instance.
                raise BadReply("the reply's gzip data is corrupt") from None
            if member.eof:
                data, self._member = member.unused_data, None
                more = bool(data)
            else:
                data = member.unconsumed_tail
                more = bool(data) or len(piece) == PIECE_BYTES
            if piece:
                yield piece

    def finish(self) -> None:
        """Call this at the end of the body. It raises if the gzip data was incomplete."""
        if self._member is not None:
            raise BadReply("the reply's gzip data is cut short")


def inflater_for(headers: Mapping[bytes, bytes]) -> Inflater | None:
    """An Inflater if the reply with these headers is compressed, and otherwise None."""
    encoding = headers.get(b"content-encoding", b"identity").strip().lower()
    if encoding not in (b"gzip", b"identity"):
        raise BadReply("the reply has a Content-Encoding that was not asked for")
    return Inflater() if encoding == b"gzip" else None


class WholeBody:
    """Collects the pieces of a body, and raises BadReply if they exceed `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._pieces: list[bytes] = []
        self._size = 0

    def add(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size > self._max_bytes:
            raise BadReply(f"the reply is larger than the limit of {self._max_bytes:,} bytes")
        self._pieces.append(piece)

    def join(self) -> bytes:
        return b"".join(self._pieces)
