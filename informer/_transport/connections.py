"""ConnectionPool: a Transport's connections that use the same certificates, on one event loop.

An aiohttp session does the pooling. This module adds what aiohttp lacks:

- A request is never sent a second time unless the Transport asks for that.
- A request's `before_send` check runs at the last moment, when the request has its connection.
- Idle connections can be closed while others are in use.
- The pool closes itself when it is no longer used, so that its loop's thread can end too.
- A forked child lets go of the sockets.

A pool's state is changed only on the pool's loop, and needs no lock.
"""

from __future__ import annotations

import asyncio
import io
import os
import socket
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.http import HttpProcessingError
from urllib3.util.ssl_match_hostname import CertificateError, match_hostname
from yarl import URL

from informer._runtime import fork
from informer._runtime.loop_thread import LoopThread, replace_with_null
from informer._transport.admission import FileBudget
from informer._transport.errors import CLOSED, CUT, ENDLESS, NOT_HTTP, BadReply
from informer._transport.request import PIECE_BYTES, Request
from informer._transport.route import STEP_SECONDS, Route, connect_through_proxy, look_up, tls_name

# Runs the calls of clients, and the writes of Leases. No user code runs on it, not even a log handler.
IO_THREAD = LoopThread("io")
# Runs the lists and watches of every informer.
REFLECTOR_THREAD = LoopThread("reflectors")

# How long an idle connection is kept while an informer runs. Load balancers commonly drop one after a minute.
_KEEP_ALIVE_SECONDS = 50.0
# How long an unused pool is kept while no informer runs. An event loop's thread can end only after its pools
# have closed.
_LINGER_SECONDS = 2.0
# How many connections for lists and watches a pool opens at once. On a busy machine, hundreds of simultaneous
# TLS handshakes would time out.
_HANDSHAKES_AT_ONCE = 20
# aiohttp warns of a body that is larger than this, unless the body is given as a file.
_LARGE_BODY = 1024 * 1024
# This placeholder makes aiohttp put the whole URL in the request line, as a plain HTTP proxy requires.
# Nothing connects to the placeholder, because _Connector connects to the real proxy.
_ANY_PROXY = URL("http://proxy.invalid")


class _AttemptFailed(Exception):
    """Wraps a connection's error, so that aiohttp does not recognise the error and send the request again."""


_AIOHTTP_ERRORS = (aiohttp.ClientError, HttpProcessingError)
# What a failed connection can raise. UnicodeError comes from a host name with an empty or overlong label.
CONNECTION_ERRORS = (_AttemptFailed, *_AIOHTTP_ERRORS, OSError, CertificateError, UnicodeError)


@dataclass(eq=False, slots=True)
class Attempt:
    """One try of a request, on one connection."""

    request: Request
    connection: Any = None  # the asyncio transport, which is set just before the request is written
    is_reused: bool = False  # whether the connection has carried an earlier request
    response: aiohttp.ClientResponse | None = None

    def has_succeeded(self) -> bool:
        return self.response is not None and self.response.status < 300


# The attempt that the running task is sending. aiohttp has no argument that would pass it to the connector.
_attempt: ContextVar[Attempt] = ContextVar("informer_attempt")


class ConnectionPool:
    def __init__(self, thread: LoopThread, route: Route, budget: FileBudget | None) -> None:
        self.route = route
        self.is_retired = False  # A retired pool takes no new request, and closes after its last one.
        self.loop = asyncio.get_running_loop()
        self._budget = budget
        self._request_count = 0
        self._busy: dict[Any, Attempt] = {}
        self._idle: set[Any] = set()
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._timer: asyncio.TimerHandle | None = None
        self._idle_since = 0.0
        self._closing: asyncio.Task[None] | None = None
        self._handshakes = (
            asyncio.Semaphore(_HANDSHAKES_AT_ONCE) if thread is REFLECTOR_THREAD else nullcontext()
        )
        self._origin = f"{'https' if route.tls else 'http'}://{route.address}"
        self._session = aiohttp.ClientSession(
            connector=_Connector(self),
            middlewares=[_no_second_attempt],
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["content-type"],
            read_bufsize=PIECE_BYTES,
            max_field_size=64 * 1024,
            max_headers=2048,  # The server sends one header for each warning.
        )
        self._release_loop = thread.hold(self)
        if budget is not None:
            budget.pools.add(self)
        REFLECTOR_THREAD.job_ends.add(self._shorten_keep_alive)
        fork.register(self)

    def after_fork(self) -> None:
        for sock in list(self._sockets):
            if sock.fileno() >= 0:
                replace_with_null(sock.fileno())

    @property
    def size(self) -> int:
        """An upper bound on the connections that are open or being opened."""
        return self._request_count + len(self._idle)

    # Requests

    async def send(
        self, attempt: Attempt, target: str, headers: list[tuple[str, str]]
    ) -> aiohttp.ClientResponse:
        """Send a request, and return once the reply's headers have come. Always call `finish` afterwards."""
        request, route, is_whole_url = attempt.request, self.route, not target.startswith("/")
        self._request_count += 1
        _attempt.set(attempt)
        body = request.body
        attempt.response = await self._session.request(
            request.method,
            URL(target if is_whole_url else self._origin + target, encoded=True),
            headers=headers,
            data=io.BytesIO(body) if body and len(body) > _LARGE_BODY else body,
            allow_redirects=False,
            proxy=_ANY_PROXY if is_whole_url else None,
            ssl=route.tls or True,
            server_hostname=tls_name(route.server_name) if route.tls else None,
            timeout=aiohttp.ClientTimeout(sock_connect=STEP_SECONDS, sock_read=request.idle_timeout),
        )
        return attempt.response

    def finish(self, attempt: Attempt, *, is_whole: bool) -> None:
        """End an attempt. Its connection is kept for reuse only if the whole reply was read."""
        connection = attempt.connection
        # aiohttp reuses a connection as soon as its reply has arrived, so another request may have it by now.
        is_still_ours = self._busy.get(connection) is attempt
        if is_still_ours:
            del self._busy[connection]
            # Abort rather than close. A close would go on sending a cancelled write, and would wait for a
            # server that may be gone.
            if not is_whole or self.is_retired:
                connection.abort()
        if attempt.response is not None:
            attempt.response.release()
        if is_still_ours:
            if connection.is_closing():
                connection.abort()
            else:
                self._idle.add(connection)
        self._request_count -= 1
        if not self._request_count:
            self._idle_since = self.loop.time()
            self._close_if_unused()

    def assign_connection(self, connection: Any) -> None:
        """Record that aiohttp has chosen this connection for the running attempt, and run `before_send`."""
        attempt = _attempt.get()
        attempt.is_reused = connection in self._idle or connection in self._busy
        self._busy.pop(connection, None)
        self._idle.add(connection)  # The connection stays idle if `before_send` raises.
        if attempt.request.before_send is not None:
            attempt.request.before_send()
        self._idle.discard(connection)
        self._busy[connection], attempt.connection = attempt, connection

    def note_closed(self, connection: Any, closed: asyncio.Future[None]) -> None:
        """Fail the unfinished reply, if there is one, on a connection that has closed.

        After invalid data in the middle of a body, aiohttp disconnects but never wakes the reader.
        aiohttp has no documented way to report that. So this method is a callback of the `closed` future of
        aiohttp's protocol object.
        """
        if not closed.cancelled():
            closed.exception()  # Otherwise asyncio would log the exception as never retrieved.
        attempt = self._busy.get(connection)
        body = attempt.response.content if attempt and attempt.response else None
        if body is not None and not body.is_eof() and body.exception() is None:
            body.set_exception(BadReply(NOT_HTTP))

    async def open_connection(self, connect: Callable[[], Any]) -> Any:
        """Await `connect()`, within the limits on open files and on simultaneous handshakes."""
        self._idle = {each for each in self._idle if not each.is_closing()}
        if self._budget is not None:
            self._budget.make_room(self)
        async with self._handshakes:
            return await connect()

    def new_socket(self, address: Any) -> socket.socket:
        """Make a socket for one result of `getaddrinfo`, and remember it for `after_fork`."""
        self._sockets.add(sock := socket.socket(*address[:3]))
        try:
            for option in self.route.socket_options:
                sock.setsockopt(*option)
        except BaseException:
            sock.close()
            raise
        return sock

    # Ending

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().abort()
        self._close_if_unused()

    @property
    def is_open(self) -> bool:
        return self._closing is None or not self._closing.done()

    async def wait_if_closing(self) -> None:
        if self._closing is not None:
            await self._closing

    def _close_if_unused(self) -> None:
        """If no request is in flight, close the pool now or set a timer to close it later.

        The pool closes now if it takes no new requests (`is_retired`), or has no open connection left.
        """
        if self._request_count or self._closing is not None:
            return
        if self.is_retired or all(each.is_closing() for each in self._idle):
            self.is_retired, self._closing = True, self.loop.create_task(self._close())
        elif self._timer is None:
            self._timer = self.loop.call_at(self._idle_deadline(), self._retire_if_idle_too_long)

    def _retire_if_idle_too_long(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
        if not self._request_count and self.loop.time() >= self._idle_deadline():
            self.is_retired = True
        self._close_if_unused()

    def _idle_deadline(self) -> float:
        return self._idle_since + (_KEEP_ALIVE_SECONDS if REFLECTOR_THREAD.has_jobs() else _LINGER_SECONDS)

    def _shorten_keep_alive(self) -> None:
        """If the last informer has stopped, set the timer anew. This runs on the reflectors' thread."""
        if not REFLECTOR_THREAD.has_jobs():
            with suppress(RuntimeError):  # The pool's loop has just been closed.
                self.loop.call_soon_threadsafe(self._retire_if_idle_too_long)

    async def _close(self) -> None:
        try:
            REFLECTOR_THREAD.job_ends.remove(self._shorten_keep_alive)
            self.close_idle()
            if self._timer is not None:
                self._timer.cancel()
            if self._budget is not None:
                self._budget.pools.discard(self)
            await self._session.close()
        finally:
            self._release_loop()


class _Connector(aiohttp.TCPConnector):
    """Opens a pool's connections, directly or through a proxy, and tells the pool which request gets each."""

    def __init__(self, pool: ConnectionPool) -> None:
        super().__init__(
            limit=0,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            resolver=_Resolver(),
            use_dns_cache=False,
            socket_factory=pool.new_socket,
        )
        self._pool = pool

    async def connect(self, *args: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **options)
        try:
            self._pool.assign_connection(connection.transport)
        except BaseException:
            connection.release()
            raise
        return connection

    async def _create_connection(self, *args: Any, **options: Any) -> Any:
        """Open a new connection. Despite the underscore, aiohttp documents this method for overriding."""
        pool, route, directly = self._pool, self._pool.route, super()._create_connection
        if (proxy := route.proxy) is None:
            protocol = await pool.open_connection(lambda: directly(*args, **options))
        else:
            protocol = await pool.open_connection(
                lambda: connect_through_proxy(route, proxy, pool.new_socket)
            )
        if protocol.transport is None:
            raise protocol.exception() or ConnectionResetError(CLOSED)
        protocol.closed.add_done_callback(partial(pool.note_closed, protocol.transport))
        if route.asserted_name:
            try:
                match_hostname(protocol.transport.get_extra_info("peercert"), route.asserted_name)
            except BaseException:
                protocol.transport.abort()
                raise
        return protocol


class _Resolver(AbstractResolver):
    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_UNSPEC) -> list[ResolveResult]:
        return [
            ResolveResult(hostname=host, host=address[0], port=port, family=found, proto=protocol, flags=0)
            for found, _, protocol, _, address in await look_up(host, port)
        ]

    async def close(self) -> None:
        pass


async def _no_second_attempt(request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
    """An aiohttp middleware that keeps aiohttp from repeating a request whose connection dropped.

    aiohttp would repeat even a PUT or a DELETE, which the server may have applied already.
    """
    try:
        response: aiohttp.ClientResponse = await send(request)
        return response
    except (*_AIOHTTP_ERRORS, OSError) as error:
        raise _AttemptFailed(error) from None


def cause_of(error: BaseException, attempt: Attempt) -> Exception:
    """Return an error that describes the failed connection, and is not one of aiohttp's own errors.

    aiohttp's errors hold the request's headers, which include the token.
    """
    if isinstance(error, _AttemptFailed):
        error = error.args[0]
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return error.certificate_error
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, aiohttp.SocketTimeoutError):
        return TimeoutError(f"timed out after {attempt.request.idle_timeout or 0:g} s of silence")
    if isinstance(error, TimeoutError):
        return TimeoutError() if isinstance(error, _AIOHTTP_ERRORS) else TimeoutError(*error.args[:1])
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return BadReply(ENDLESS if error.message.startswith(("Too many", "Got more")) else NOT_HTTP)
    if isinstance(error, _AIOHTTP_ERRORS):
        if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, _AIOHTTP_ERRORS):
            return error.__cause__
        return ConnectionResetError(CLOSED if attempt.response is None else CUT)
    if type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno:
        # asyncio's own message is "Connect call failed", which gives no reason. Use the system's message.
        return OSError(error.errno, os.strerror(error.errno))
    assert isinstance(error, Exception)
    return error
