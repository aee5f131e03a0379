"""What the library reports about its requests: a count for /metrics, a DEBUG line and a span.

The Transport counts each request on the loop that sends it. The line and the span run user code, so an
Observation makes them on the side of the caller. Neither holds a body, a query or the server's message.

_lock guards _reported and the counts in every RequestCounter. No other lock is taken under it.
"""

from __future__ import annotations

import weakref
from collections import Counter
from urllib.parse import urlsplit

from informer._runtime import clock, fork
from informer._runtime.log import is_debugging, log
from informer._runtime.tracing import Span, is_tracing
from informer._transport.request import Request

_lock = fork.lock()
_reported: weakref.WeakSet[RequestCounter] = weakref.WeakSet()


def host_of(server: str) -> str:
    """Return the host and port in a server's URL. A user name, a password and a path are left out."""
    return urlsplit(server).netloc.rpartition("@")[2]


def code_label(status: int) -> str:
    """Return the label `code` for an HTTP status. 0 means no reply, and is shown as in client-go."""
    return str(status or "<error>")


class RequestCounter:
    """Counts requests for /metrics. A named factory has its own counter, which ends with the factory."""

    def __init__(self, cluster: str | None) -> None:
        self._cluster = cluster
        self.counts: Counter[tuple[str, str, str, str | None]] = Counter()
        with _lock:
            _reported.add(self)

    def count(self, status: int, method: str, server: str) -> None:
        labels = code_label(status), method, host_of(server), self._cluster
        with _lock:
            self.counts[labels] += 1

    def stop_reporting(self) -> None:
        with _lock:
            _reported.discard(self)


UNNAMED_REQUESTS = RequestCounter(None)  # for every request of the process that is not a named factory's


def request_counts() -> Counter[tuple[str, str, str, str | None]]:
    """How many requests this process has made, by status code, method, host and cluster."""
    total: Counter[tuple[str, str, str, str | None]] = Counter()
    with _lock:
        for each in _reported:
            total.update(each.counts)
    return total


class Observation:
    """Follows one request. Make it before the request is sent, and wait for the reply in its `with` block."""

    def __init__(self, request: Request, server: str, *, is_traced: bool) -> None:
        self._request, self._server, self._began = request, server, clock.now()
        self._span = None
        if is_traced and is_tracing():
            url = urlsplit(server)
            attributes: dict[str, str | int] = {
                "http.request.method": request.method,
                "url.full": f"{url.scheme}://{host_of(server)}{url.path.rstrip('/')}{request.path}",
                "server.address": url.hostname or "",
                "server.port": url.port or (80 if url.scheme == "http" else 443),
            }
            self._span = Span(request.method, attributes, is_request=True)
            request.trace_headers = self._span.headers()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        request = self._request
        if self._span is not None:
            self._span.end({"http.response.status_code": request.status} if request.status else {}, error)
        # GeneratorExit comes from the garbage collector, on a thread that may hold any lock.
        if is_debugging() and not isinstance(error, GeneratorExit):
            is_watch = "watch" in (request.query or ())
            log.debug(
                "a watch was requested" if is_watch else "a request has ended",
                method=request.method,
                host=host_of(self._server),
                path=request.path,
                status=request.status or "none",
                seconds=round(clock.now() - self._began, 4),
                **({} if error is None else {"error": type(error).__name__}),
            )
