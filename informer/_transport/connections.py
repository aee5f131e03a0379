"""Connections: an aiohttp session for one Transport and one Route, on one of the library's loops.

aiohttp pools the connections. This adds what it lacks:

- A request is never sent twice unasked, and is checked once more when it has its connection.
- Idle connections can be closed while others are in use.
- The session ends by itself when it is no longer used, so that its loop's thread can end too.
- A forked child lets go of the sockets.

Everything here runs on the loop, and needs no lock.
"""

from __future__ import annotations

import asyncio
import io
import os
import socket
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.http import HttpProcessingError
from urllib3.util.ssl_match_hostname import match_hostname
from yarl import URL

from informer._runtime import fork
from informer._runtime.loop_thread import LoopThread, replace_with_null
from informer._transport.errands import Errands
from informer._transport.errors import CLOSED, CUT, ENDLESS, NOT_HTTP, BadReply, silence
from informer._transport.request import PIECE_BYTES, Request, Route
from informer._transport.tunnel import STEP_SECONDS, look_up, through_proxy, tls_name

# Runs the calls of clients, and the writes of Leases. No user code runs on it, not even a log handler.
IO_THREAD = LoopThread("io")
# Runs the lists and watches of every informer.
REFLECTOR_THREAD = LoopThread("reflectors")

# Less than the minute after which load balancers commonly drop an idle connection.
_KEEP_ALIVE_SECONDS = 50.0
# In a program with no informer and no elector, the connections and their thread end after this long.
_LINGER_SECONDS = 2.0
_HANDSHAKES_AT_ONCE = 20  # of an informer's; hundreds at once time out on a loaded machine
_LARGE_BODY = 1024 * 1024  # above this, aiohttp warns unless the body is a file
_ANY_PROXY = URL("http://proxy.invalid")  # makes aiohttp send the whole URL; the connector goes by the Route

AIOHTTP_ERRORS = (aiohttp.ClientError, HttpProcessingError)


@dataclass(eq=False, slots=True)
class Attempt:
    """One try of a request, on one connection."""

    request: Request
    connection: Any = None  # the asyncio transport, from the moment at which the request may be sent
    is_reused: bool = False
    response: aiohttp.ClientResponse | None = None


_attempt: ContextVar[Attempt] = ContextVar("informer_attempt")


class FileBudget:
    """All the calls on the I/O thread may together take half of the files that the process may open."""

    def __init__(self) -> None:
        most_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
        self.most = most_files // 2 if most_files > 0 else 1 << 20
        self.calls = asyncio.Semaphore(self.most)
        self.users: set[Connections] = set()

    def make_room(self, asker: Connections) -> None:
        """Before a new connection: other clients' idle connections count against the budget too."""
        if sum(each.size for each in self.users) > self.most:
            for each in self.users - {asker}:
                each.close_idle()


class Connections:
    def __init__(self, thread: LoopThread, route: Route, errands: Errands, budget: FileBudget | None) -> None:
        self.route = route
        self.is_retired = False  # it takes no new request, and ends after the last
        self.loop = asyncio.get_running_loop()
        self._budget = budget
        self._requests = 0
        self._busy: dict[Any, Attempt] = {}
        self._idle: set[Any] = set()
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._timer: asyncio.TimerHandle | None = None
        self._idle_since = 0.0
        self._closing: asyncio.Task[None] | None = None
        self._handshakes = (
            asyncio.Semaphore(_HANDSHAKES_AT_ONCE) if thread is REFLECTOR_THREAD else nullcontext()
        )
        host = f"[{route.host}]" if ":" in route.host else route.host
        self._origin = f"{'https' if route.tls else 'http'}://{host}:{route.port}"
        self._session = aiohttp.ClientSession(
            connector=_Connector(self, errands),
            middlewares=[_no_second_attempt],
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["content-type"],
            read_bufsize=PIECE_BYTES,
            max_field_size=64 * 1024,
            max_headers=2048,  # Each of the server's warnings is one.
        )
        self._release_loop = thread.hold(self)
        if budget is not None:
            budget.users.add(self)
        fork.register(self)

    def after_fork(self) -> None:
        for sock in list(self._sockets):
            if sock.fileno() >= 0:
                replace_with_null(sock.fileno())

    @property
    def size(self) -> int:
        """How many connections are open or being opened, at most."""
        return self._requests + len(self._idle)

    # Requests

    async def send(
        self, attempt: Attempt, target: str, headers: list[tuple[str, str]]
    ) -> aiohttp.ClientResponse:
        """Returns once the reply's headers have come. Call `finish` afterwards, whatever the outcome."""
        request, route, is_whole_url = attempt.request, self.route, not target.startswith("/")
        self._requests += 1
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
        connection = attempt.connection
        # aiohttp takes a connection back at the end of the reply, so another request may have it by now.
        is_still_ours = self._busy.get(connection) is attempt
        if is_still_ours:
            del self._busy[connection]
            # A polite close would go on sending a cancelled write, and wait for a server that may be gone.
            if not is_whole or self.is_retired:
                connection.abort()
        if attempt.response is not None:
            attempt.response.release()
        if is_still_ours:
            connection.abort() if connection.is_closing() else self._idle.add(connection)
        self._requests -= 1
        if not self._requests:
            self._idle_since = self.loop.time()
            self._end_if_unused()

    def note_connection(self, connection: Any) -> None:
        attempt = _attempt.get()
        attempt.is_reused = connection in self._idle or connection in self._busy
        self._busy.pop(connection, None)
        self._idle.add(connection)  # in case the request is refused now
        if attempt.request.before_send is not None:
            attempt.request.before_send()
        self._idle.discard(connection)
        self._busy[connection], attempt.connection = attempt, connection

    def note_closed(self, connection: Any, closed: asyncio.Future[None]) -> None:
        """After junk in the middle of a body, aiohttp hangs up but leaves the body's reader waiting."""
        if not closed.cancelled():
            closed.exception()  # or asyncio would log it
        attempt = self._busy.get(connection)
        body = attempt.response.content if attempt and attempt.response else None
        if body is not None and not body.is_eof() and body.exception() is None:
            body.set_exception(BadReply(NOT_HTTP))

    async def open_connection(self, connect: Callable[[], Any]) -> Any:
        self._idle = {each for each in self._idle if not each.is_closing()}
        if self._budget is not None:
            self._budget.make_room(self)
        async with self._handshakes:
            return await connect()

    def new_socket(self, address: Any) -> socket.socket:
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
        self._end_if_unused()

    @property
    def is_open(self) -> bool:
        return self._closing is None or not self._closing.done()

    async def wait_if_closing(self) -> None:
        if self._closing is not None:
            await self._closing

    def _end_if_unused(self) -> None:
        if self._requests or self._closing is not None:
            return
        if self.is_retired or all(each.is_closing() for each in self._idle):
            self.is_retired, self._closing = True, self.loop.create_task(self._close())
        elif self._timer is None:
            self._timer = self.loop.call_later(_LINGER_SECONDS, self._look_at_idle)

    def _look_at_idle(self) -> None:
        self._timer = None
        limit = _KEEP_ALIVE_SECONDS if REFLECTOR_THREAD.has_jobs() else _LINGER_SECONDS
        if not self._requests and self.loop.time() >= self._idle_since + limit:
            self.is_retired = True
        self._end_if_unused()

    async def _close(self) -> None:
        try:
            self.close_idle()
            if self._timer is not None:
                self._timer.cancel()
            if self._budget is not None:
                self._budget.users.discard(self)
            await self._session.close()
        finally:
            self._release_loop()


class _Connector(aiohttp.TCPConnector):
    def __init__(self, owner: Connections, errands: Errands) -> None:
        super().__init__(
            limit=0,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            resolver=_Resolver(errands),
            use_dns_cache=False,
            socket_factory=owner.new_socket,
        )
        self._owner = owner
        self._errands = errands

    async def connect(self, *args: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **options)
        try:
            self._owner.note_connection(connection.transport)
        except BaseException:
            connection.release()
            raise
        return connection

    async def _create_connection(self, *args: Any, **options: Any) -> Any:
        """aiohttp documents this as the method for subclasses to override."""
        owner, route, directly = self._owner, self._owner.route, super()._create_connection
        if (proxy := route.proxy) is None:
            protocol = await owner.open_connection(lambda: directly(*args, **options))
        else:
            protocol = await owner.open_connection(
                lambda: through_proxy(route, proxy, self._errands, owner.new_socket)
            )
        if protocol.transport is None:
            raise protocol.exception() or ConnectionResetError(CLOSED)
        protocol.closed.add_done_callback(partial(owner.note_closed, protocol.transport))
        if route.asserted_name:
            try:
                match_hostname(protocol.transport.get_extra_info("peercert"), route.asserted_name)
            except BaseException:
                protocol.transport.abort()
                raise
        return protocol


class _Resolver(AbstractResolver):
    def __init__(self, errands: Errands) -> None:
        self._errands = errands

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_UNSPEC) -> list[ResolveResult]:
        return [
            ResolveResult(hostname=host, host=address[0], port=port, family=found, proto=protocol, flags=0)
            for found, _, protocol, _, address in await look_up(self._errands, host, port)
        ]

    async def close(self) -> None:
        pass


class Broken(Exception):
    """Carries the cause of a failed attempt past aiohttp, which would otherwise try again."""


async def _no_second_attempt(request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
    """aiohttp would send a PUT or a DELETE again when a connection drops, though it may have been applied."""
    try:
        response: aiohttp.ClientResponse = await send(request)
        return response
    except (*AIOHTTP_ERRORS, OSError) as error:
        raise Broken(error) from None


def cause_of(error: BaseException, attempt: Attempt) -> Exception:
    """The plain error behind one of aiohttp's, which would hold the request's headers."""
    if isinstance(error, Broken):
        error = error.args[0]
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return error.certificate_error
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    if isinstance(error, aiohttp.SocketTimeoutError):
        return silence(attempt.request.idle_timeout or 0)
    if isinstance(error, TimeoutError):
        return TimeoutError(*error.args[: not isinstance(error, AIOHTTP_ERRORS)])
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return BadReply(ENDLESS if error.message.startswith(("Too many", "Got more")) else NOT_HTTP)
    if isinstance(error, AIOHTTP_ERRORS):
        if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, AIOHTTP_ERRORS):
            return error.__cause__
        return ConnectionResetError(CLOSED if attempt.response is None else CUT)
    if type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno:
        return OSError(
            error.errno, os.strerror(error.errno)
        )  # asyncio's "Connect call failed" gives no reason
    assert isinstance(error, Exception)
    return error
