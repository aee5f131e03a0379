"""Blocking requests to the API server, with a deadline, a cancel and fresh credentials.

The exchange runs on the caller's thread.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from informer._auth.credentials import Credentials, Refused
from informer._auth.login import Login
from informer._http.async_transport import AsyncTransport
from informer._http.content import MAX_REFUSAL_BYTES, MAX_REPLY_BYTES
from informer._http.dial import shut_down
from informer._http.failures import FAILURES, BadReply, blames_credentials
from informer._http.headers import ServerWarnings, request_headers
from informer._http.inline import run_inline
from informer._http.pool import SocketPool
from informer._http.request import JSON, Request, Setback, send_logged_in
from informer._http.route import Route, Router
from informer._http.wire import Exchange, encode_head
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.deadline import Deadline


class Transport:
    def __init__(self, login: Login) -> None:
        self._login = login
        self._router = Router(login.configuration)
        self.host = self._router.server
        self._pool = SocketPool()
        self._warnings = ServerWarnings()
        self.twin = AsyncTransport(login, self._router, self._warnings)

    def __repr__(self) -> str:
        return f"<Transport {self.host}>"

    def request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: bytes | None = None,
        content_type: str = JSON,
        accept: str = JSON,
        timeout: float | None = None,
        server_timeout: float | None = None,
        cancel: Cancellation | None = None,
        max_bytes: int = MAX_REPLY_BYTES,
    ) -> bytes:
        """`fetch`, in one step. `timeout` covers the whole call."""
        whole = None if timeout is None else Deadline(timeout, cancel)
        return self.fetch(
            Request(method, path, query, body, content_type, accept, True, cancel, whole, server_timeout),
            max_bytes,
        )

    def stream(
        self,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        accept: str = JSON,
        timeout: float,
        idle_timeout: float | None = None,
        cancel: Cancellation | None = None,
        gzip: bool = False,
    ) -> AbstractContextManager[Iterator[bytes]]:
        """`pieces` of a GET, in one step. `timeout` begins once there are credentials."""
        request = Request("GET", path, query, accept=accept, gzip=gzip, cancel=cancel)
        request.server_timeout, request.idle_timeout = timeout, idle_timeout
        return self.pieces(request)

    def fetch(self, request: Request, max_bytes: int = MAX_REPLY_BYTES) -> bytes:
        """The body of a successful reply."""
        with ExitStack() as held:
            exchange, route = self._open(held, request)
            try:
                return exchange.read(max_bytes)
            except FAILURES as error:
                failure = self._failure(error, request, route)
        raise failure

    @contextmanager
    def pieces(self, request: Request) -> Iterator[Iterator[bytes]]:
        """The body as it arrives, in pieces that are never empty or above `PIECE_BYTES`."""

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
        """Close the kept-alive sockets, the async twin's too."""
        self._pool.close_idle()
        self.twin.close_idle()

    def close(self) -> None:
        """For a stop: also end a credential plugin that nobody waits for. The Transport stays usable."""
        self._pool.close_idle()
        self.twin.close()
        self._login.keeper.abandon()

    def _open(self, held: ExitStack, request: Request) -> tuple[Exchange, Route]:
        """An exchange that has begun with a success. Closing `held` gives up its socket."""
        keeper = self._login.keeper

        async def send(credentials: Credentials) -> tuple[Exchange, Route] | Setback:
            route = self._router.route_for(credentials)
            outcome = self._send(held, request, route, credentials)
            if isinstance(outcome, Exchange):
                return outcome, route
            held.close()
            return outcome

        async def renew(credentials: Credentials, how: Refused) -> Credentials:
            return keeper.renew(credentials, how, request.login_deadline())

        return run_inline(send_logged_in(keeper, keeper.current(request.login_deadline()), send, renew))

    def _send(
        self, held: ExitStack, request: Request, route: Route, credentials: Credentials
    ) -> Exchange | Setback:
        deadline = request.server_deadline()
        headers = request_headers(self._login, route, credentials, request.headers())
        head = encode_head(request.method, request.target(route), headers)
        kept = self._pool.take_idle(route)
        while True:
            exchange = None
            try:
                sock = kept or self._pool.open(route, deadline, limit_lookup=request.whole is not None)
                exchange = Exchange(sock, deadline, request.idle_timeout)
                held.callback(self._release, sock, exchange, deadline)
                held.enter_context(deadline.on_cancel(functools.partial(shut_down, sock)))
                if request.before_send is not None:
                    request.before_send()
                exchange.begin(head, request.body)
                break
            except FAILURES as error:
                if not (kept and exchange and not exchange.answered and request.may_resend(error)):
                    failure = self._failure(error, request, route, sent=exchange is not None)
                    return Setback(failure, Refused.NO if kept else blames_credentials(error, credentials))
            held.close()
            kept = None
        if b"warning" in exchange.headers:
            self._warnings.report(exchange.headers[b"warning"], str(request))
        if exchange.status < 300:
            return exchange
        body = b""
        with suppress(*FAILURES):
            body = exchange.read(MAX_REFUSAL_BYTES)
        return request.refused(exchange.status, exchange.headers, body, credentials)

    def _release(self, sock: Any, exchange: Exchange, deadline: Deadline) -> None:
        self._pool.give_back(sock, reusable=exchange.finish() and not deadline.cancelled)

    def _failure(self, error: Exception, request: Request, route: Route, sent: bool = True) -> Exception:
        failure = request.broken(error, route.description, sent=sent)
        if not isinstance(error, BadReply) and not isinstance(failure, Cancelled):
            # What broke this connection has probably broken the idle ones, which would each cost a timeout.
            self._pool.close_idle()
        return failure
