"""Requests to the API server, with a deadline, a cancel and fresh credentials.

A request is sent again in two cases only: once after a 401, if the credentials have changed, and once
if it is a GET that met a kept-alive connection which the server had closed. Everything runs on the
caller's thread.

_lock guards _route, _route_key, _idle and _warned. No I/O waits while it is held.
"""

from __future__ import annotations

import functools
import os
import re
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlencode

from cachetools import LRUCache
from urllib3.util.wait import wait_for_read

from informer._auth.address import plain_url
from informer._auth.credentials import Credentials
from informer._auth.login import Login
from informer._http.failures import FAILURES, explain
from informer._http.route import Route, shut_down
from informer._http.status import is_about_secrets, reply_error
from informer._http.wire import BadReply, Exchange, encode_head
from informer._model.text import printable
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.deadline import Deadline
from informer._runtime.log import log

MAX_REPLY_BYTES = 256 * 1024 * 1024
# A refusal can quote the whole request, which the server limits to 3 MiB, with escapes.
_MAX_REFUSAL_BYTES = 16 * 1024 * 1024
_MAX_IDLE_SOCKETS = 25
# Below the idle limits of the API server (90 s) and of common load balancers (60 s), so that a write
# does not set out on a connection just as the other end closes it.
_MAX_IDLE_SECONDS = 50.0

_WARNING = re.compile(r'\d{3} \S+ "((?:[^"\\]|\\.)*)"')


@functools.cache
def _user_agent() -> str:
    from importlib import metadata

    try:
        return f"kube-informer/{metadata.version('kube-informer')}"
    except metadata.PackageNotFoundError:
        return "kube-informer/unknown"


def _close_all(idle: list[tuple[Any, float]]) -> None:
    while idle:
        idle.pop()[0].close()


class Transport:
    def __init__(self, login: Login) -> None:
        self.host = plain_url(login.configuration.host)
        self._login = login
        self._lock = threading.Lock()
        self._route: Route | None = None
        self._route_key: object = None
        self._idle: list[tuple[Any, float]] = []
        self._warned: LRUCache[str, bool] = LRUCache(1000)
        weakref.finalize(self, _close_all, self._idle)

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
        timeout: float = 60,
        cancel: Cancellation | None = None,
        max_bytes: int = MAX_REPLY_BYTES,
    ) -> bytes:
        """The body of a successful reply. `path` is already quoted; `timeout` covers the whole exchange."""
        headers = {"accept": accept, "accept-encoding": "gzip"}
        if body is not None:
            headers["content-type"] = content_type
        if body is not None or method in ("POST", "PUT", "PATCH"):
            headers["content-length"] = str(len(body or b""))
        deadline = Deadline(timeout, cancel)
        with ExitStack() as held:
            exchange = self._open(held, method, path, query, headers, body, deadline, None)
            try:
                return exchange.read(max_bytes)
            except FAILURES as error:
                failure = self._failure(error, f"{method} {path}", deadline)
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
        """GET, and give the body as it arrives, in pieces that are never empty or above `PIECE_BYTES`."""
        headers = {"accept": accept, "accept-encoding": "gzip" if gzip else "identity"}
        deadline = Deadline(timeout, cancel)

        def pieces() -> Iterator[bytes]:
            try:
                yield from exchange.pieces()
                return
            except FAILURES as error:
                failure = self._failure(error, f"GET {path}", deadline)
            raise failure

        with ExitStack() as held:
            exchange = self._open(held, "GET", path, query, headers, None, deadline, idle_timeout)
            body: Any = pieces()
            held.callback(body.close)
            yield body

    def close_idle(self) -> None:
        """Close the kept-alive sockets, and end a credential plugin that nobody waits for."""
        with self._lock:
            _close_all(self._idle)
        self._login.keeper.rest()

    def _open(
        self,
        held: ExitStack,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        headers: dict[str, str],
        body: bytes | None,
        deadline: Deadline,
        idle_timeout: float | None,
    ) -> Exchange:
        """An exchange that has begun with a success. Closing `held` gives up its socket."""
        context = f"{method} {path}"
        target = f"{path}?{urlencode(query)}" if query else path
        keeper = self._login.keeper
        credentials = keeper.current(deadline)
        renewed, reuse = False, True
        while True:
            route = self._route_for(credentials)
            head = encode_head(method, route.prefix + target, self._headers(route, credentials, headers))
            kept = self._take_idle(route) if reuse else None
            exchange = None
            try:
                sock = kept or route.connect(deadline)
                exchange = Exchange(sock, deadline, idle_timeout)
                held.callback(self._release, route, sock, exchange, deadline)
                if deadline.cancel is not None:
                    held.enter_context(deadline.cancel.on_cancel(functools.partial(shut_down, sock)))
                exchange.begin(head, body)
            except FAILURES as error:
                stale = kept and exchange and not exchange.answered and not isinstance(error, TimeoutError)
                if stale and method == "GET":
                    held.close()
                    reuse = False
                    continue
                failure = self._failure(error, context, deadline, sent=exchange is not None)
                break
            if b"warning" in exchange.headers:
                self._warn(exchange.headers[b"warning"], context)
            if exchange.status < 300:
                return exchange
            failure = self._refusal(exchange, context, credentials, deadline)
            held.close()
            if exchange.status != 401:
                break
            fresh = credentials if renewed else keeper.renew(credentials, deadline)
            if fresh.same_as(credentials):
                keeper.hold_off()
                break
            credentials, renewed = fresh, True
        # Raised out here, it has no chained exception whose arguments or frames could hold a token.
        raise failure

    def _headers(self, route: Route, credentials: Credentials, own: dict[str, str]) -> list[tuple[str, str]]:
        login = self._login
        headers = {name.lower(): str(value) for name, value in route.headers.items()}
        for name, value in login.api_client.default_headers.copy().items():
            headers[name.lower()] = str(value)
        if headers.get("user-agent", "OpenAPI-Generator").startswith("OpenAPI-Generator"):
            headers["user-agent"] = _user_agent()
        if login.api_client.cookie:
            headers["cookie"] = login.api_client.cookie
        if credentials.authorization:
            headers["authorization"] = credentials.authorization
        headers.update(own)
        if not login.compression:
            headers["accept-encoding"] = "identity"
        for name, _ in login.impersonation:
            headers.pop(name.lower(), None)
        return [*headers.items(), *login.impersonation]

    def _route_for(self, credentials: Credentials) -> Route:
        # A connection keeps the certificate that it began with, and cannot be shared with a forked child.
        key = (credentials.tls, os.getpid())
        with self._lock:
            if self._route is None or key != self._route_key:
                _close_all(self._idle)
                self._route = Route(credentials.applied_to(self._login.configuration))
                self._route_key = key
            return self._route

    def _take_idle(self, route: Route) -> Any:
        with self._lock:
            while self._idle and route is self._route:
                sock, since = self._idle.pop()
                if time.monotonic() - since < _MAX_IDLE_SECONDS and not wait_for_read(sock, 0):
                    return sock
                sock.close()
        return None

    def _release(self, route: Route, sock: Any, exchange: Exchange, deadline: Deadline) -> None:
        if exchange.finish() and not (deadline.cancel and deadline.cancel.cancelled):
            with self._lock:
                if route is self._route and len(self._idle) < _MAX_IDLE_SOCKETS:
                    self._idle.append((sock, time.monotonic()))
                    return
        sock.close()

    def _failure(self, error: Exception, context: str, deadline: Deadline, sent: bool = True) -> Exception:
        if deadline.cancel is not None and deadline.cancel.cancelled:
            return Cancelled()
        with self._lock:
            if not isinstance(error, BadReply):
                # What silenced this connection has probably silenced the others, at a timeout apiece.
                _close_all(self._idle)
            proxy = self._route and self._route.proxy
        server = f"{self.host} (through the proxy {proxy})" if proxy else self.host
        return explain(error, context, server, maybe_applied=sent and not context.startswith("GET "))

    def _refusal(
        self, exchange: Exchange, context: str, credentials: Credentials, deadline: Deadline
    ) -> Exception:
        body = b""
        with suppress(*FAILURES):
            body = exchange.read(_MAX_REFUSAL_BYTES)
        if deadline.cancel is not None and deadline.cancel.cancelled:
            return Cancelled()
        # A gateway's error page may quote the request's headers. A very short token would match any text.
        token = (credentials.authorization or "").rpartition(" ")[2]
        if len(token) >= 8:
            body = body.replace(token.encode(), b"[token]")
        return reply_error(exchange.status, exchange.headers, body, context)

    def _warn(self, header: bytes, context: str) -> None:
        for quoted in _WARNING.findall(header[:16384].decode("utf-8", "replace")):
            text = printable(re.sub(r"\\(.)", r"\1", quoted), 500)
            if is_about_secrets(context) and not text.startswith(("unknown field", "duplicate field")):
                text = "withheld, as it can quote Secret data"
            with self._lock:
                known = self._warned.get(text)
                self._warned[text] = True
            if not known:
                log.warning("The API server sent a warning", warning=text, request=context)
