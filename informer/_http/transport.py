"""Blocking requests to the API server, with a deadline, a cancel and fresh credentials.

A request is sent again in two cases only: once after its credentials were refused, if there are others, and
once if it is a GET that met a kept-alive connection which the server had closed. The exchange runs on the
caller's thread.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from informer._auth.address import plain_url
from informer._auth.credentials import LOGIN_SECONDS, Credentials, Refused
from informer._auth.login import Login
from informer._http.dial import shut_down
from informer._http.failures import FAILURES, BadReply, blames_credentials, explain, refusal
from informer._http.headers import ServerWarnings, request_headers
from informer._http.pool import SocketPool
from informer._http.route import Route, Router
from informer._http.wire import Exchange, encode_head
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.deadline import Deadline

MAX_REPLY_BYTES = 256 * 1024 * 1024
# A refusal can quote the whole request, which the server limits to 3 MiB, with escapes.
_MAX_REFUSAL_BYTES = 16 * 1024 * 1024


@dataclass(repr=False)
class _Request:
    method: str
    path: str
    query: Mapping[str, str] | None
    headers: dict[str, str]
    body: bytes | None
    cancel: Cancellation | None
    server_timeout: float
    whole: Deadline | None = None  # if given, the one deadline for the login and the server together
    idle_timeout: float | None = None

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    def deadline(self, seconds: float) -> Deadline:
        """For the step that begins now."""
        return self.whole or Deadline(seconds, self.cancel)


class Transport:
    def __init__(self, login: Login) -> None:
        self.host = plain_url(login.configuration.host)
        self._login = login
        self._router = Router(login.configuration)
        self._pool = SocketPool()
        self._warnings = ServerWarnings()

    def __repr__(self) -> str:
        return f"<Transport {self.host}>"

    def request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: bytes | None = None,
        content_type: str = "application/json",
        accept: str = "application/json",
        timeout: float | None = None,
        server_timeout: float = 60,
        cancel: Cancellation | None = None,
        max_bytes: int = MAX_REPLY_BYTES,
    ) -> bytes:
        """The body of a successful reply. `path` is already quoted.

        `timeout` covers the whole call. Without it the server has `server_timeout`, which begins once
        there are credentials: a person may take minutes to log in.
        """
        headers = {"accept": accept, "accept-encoding": "gzip"}
        if body is not None:
            headers["content-type"] = content_type
        if body is not None or method in ("POST", "PUT", "PATCH"):
            headers["content-length"] = str(len(body or b""))
        whole = None if timeout is None else Deadline(timeout, cancel)
        request = _Request(method, path, query, headers, body, cancel, server_timeout, whole)
        with ExitStack() as held:
            exchange, route = self._open(held, request)
            try:
                return exchange.read(max_bytes)
            except FAILURES as error:
                failure = self._failure(error, request, route)
        raise failure

    @contextmanager
    def stream(
        self,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        accept: str = "application/json",
        timeout: float,
        idle_timeout: float | None = None,
        cancel: Cancellation | None = None,
        gzip: bool = False,
    ) -> Iterator[Iterator[bytes]]:
        """GET, and give the body as it arrives, in pieces that are never empty or above `PIECE_BYTES`.

        `timeout` begins once there are credentials.
        """
        headers = {"accept": accept, "accept-encoding": "gzip" if gzip else "identity"}
        request = _Request("GET", path, query, headers, None, cancel, timeout, idle_timeout=idle_timeout)

        def pieces() -> Iterator[bytes]:
            try:
                yield from exchange.pieces()
                return
            except FAILURES as error:
                failure = self._failure(error, request, route)
            raise failure

        with ExitStack() as held:
            exchange, route = self._open(held, request)
            body: Any = pieces()
            held.callback(body.close)
            yield body

    def close_idle(self) -> None:
        """Close the kept-alive sockets."""
        self._pool.close_idle()

    def close(self) -> None:
        """For a stop: also end a credential plugin that nobody waits for. The Transport stays usable."""
        self.close_idle()
        self._login.keeper.abandon()

    def _open(self, held: ExitStack, request: _Request) -> tuple[Exchange, Route]:
        """An exchange that has begun with a success. Closing `held` gives up its socket."""
        keeper = self._login.keeper
        credentials = keeper.current(request.deadline(LOGIN_SECONDS))
        renewed = False
        while True:
            route = self._router.route_for(credentials)
            outcome = self._send(held, request, route, credentials)
            if isinstance(outcome, Exchange):
                return outcome, route
            held.close()
            failure, refused = outcome
            if not refused:
                break
            fresh = (
                credentials
                if renewed
                else keeper.renew(credentials, refused, request.deadline(LOGIN_SECONDS))
            )
            if fresh.same_as(credentials):
                keeper.hold_off()
                break
            credentials, renewed = fresh, True
        # Raised out here, it has no chained exception whose arguments or frames could hold a token.
        raise failure

    def _send(
        self, held: ExitStack, request: _Request, route: Route, credentials: Credentials
    ) -> Exchange | tuple[Exception, Refused]:
        """The exchange if it is a success. Else the error, and whether the credentials are to blame."""
        deadline = request.deadline(request.server_timeout)
        target = route.prefix + request.path + (f"?{urlencode(request.query)}" if request.query else "")
        head = encode_head(
            request.method, target, request_headers(self._login, route, credentials, request.headers)
        )
        kept = self._pool.take_idle(route)
        while True:
            exchange = None
            try:
                sock = kept or self._pool.open(route, deadline)
                exchange = Exchange(sock, deadline, request.idle_timeout)
                held.callback(self._release, sock, exchange, deadline)
                held.enter_context(deadline.on_cancel(functools.partial(shut_down, sock)))
                exchange.begin(head, request.body)
                break
            except FAILURES as error:
                stale = kept and exchange and not exchange.answered and not isinstance(error, TimeoutError)
                if not (stale and request.method == "GET"):
                    failure = self._failure(error, request, route, sent=exchange is not None)
                    return failure, Refused.NO if kept else blames_credentials(error, credentials)
            held.close()
            kept = None
        if b"warning" in exchange.headers:
            self._warnings.report(exchange.headers[b"warning"], str(request))
        if exchange.status < 300:
            return exchange
        body = b""
        with suppress(*FAILURES):
            body = exchange.read(_MAX_REFUSAL_BYTES)
        if deadline.cancelled:
            return Cancelled(), Refused.NO
        failure = refusal(exchange.status, exchange.headers, body, str(request), credentials)
        return failure, blames_credentials(failure, credentials)

    def _release(self, sock: Any, exchange: Exchange, deadline: Deadline) -> None:
        self._pool.give_back(sock, reusable=exchange.finish() and not deadline.cancelled)

    def _failure(self, error: Exception, request: _Request, route: Route, sent: bool = True) -> Exception:
        if request.cancel is not None and request.cancel.cancelled:
            return Cancelled()
        if not isinstance(error, BadReply):
            # What broke this connection has probably broken the idle ones, which would each cost a timeout.
            self._pool.close_idle()
        return explain(error, str(request), route.description, maybe_applied=sent and request.method != "GET")
