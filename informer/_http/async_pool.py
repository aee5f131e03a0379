"""The aiohttp session of one Transport on one loop, and the trips that requests make on it.

Importing this module imports aiohttp, which is slow. A pool belongs to its loop's thread, but for `close`.
Nobody has to close one: it ends with its Transport, its loop or the process, whichever goes first.
"""

from __future__ import annotations

import asyncio
import atexit
import io
import os
import socket
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from urllib3.util import wait_for_read
from yarl import URL

from informer._http.async_dial import dial
from informer._http.content import MAX_FRAMING_BYTES, PIECE_BYTES, inflater_for
from informer._http.dial import shut_down
from informer._http.errands import Errands
from informer._http.failures import CLOSED, CUT, ENDLESS, NOT_HTTP, BadReply, silence
from informer._http.inline import run_inline
from informer._http.pool import MAX_IDLE_SECONDS
from informer._http.request import Request
from informer._http.route import Route
from informer._http.wire import add_header
from informer._runtime import fork
from informer._runtime.waiting import running_loop

# The connector goes by the Route and the Host header is given, so aiohttp's URLs need no real host.
_SERVER = "http://server.invalid"
_PROXY = URL("http://proxy.invalid")
_LARGE_BODY = 1024 * 1024  # above this, aiohttp warns unless the body is a file
_MAX_IDLE_LINKS = 256  # asyncio keeps a buffer of 256 KiB for each that has TLS
_NO_TIMEOUT = aiohttp.ClientTimeout()

# Keeps each pool until it has ended: asyncio and aiohttp warn of whatever is collected while open.
# Each use is one atomic step.
_open: dict[LoopPool, bool] = {}
_trip: ContextVar[Trip] = ContextVar("informer_trip")


class _Link(ResponseHandler):
    """One connection. It remembers what aiohttp's errors leave out."""

    def __init__(self, idle: set[_Link]) -> None:
        super().__init__(asyncio.get_running_loop())
        self._idle = idle
        self.sock: socket.socket | None = None
        self.used = self.orphaned = False
        self.received = 0
        self.failure: BaseException | None = None

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        super().data_received(data)

    def set_exception(self, exc: BaseException, *cause: BaseException) -> None:
        if isinstance(exc, HttpProcessingError):
            self.failure = BadReply(ENDLESS if exc.message.startswith(("Too many", "Got more")) else NOT_HTTP)
        super().set_exception(exc, *cause)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._idle.discard(self)
        self.failure = self.failure or exc
        if not self.orphaned:
            super().connection_lost(exc)

    def close(self) -> None:
        # A polite close would go on sending a cancelled write, and wait for a server that may be gone.
        self.abort()

    def become_idle(self) -> None:
        if len(self._idle) >= _MAX_IDLE_LINKS:
            self.force_close()
        elif self.is_connected():
            self._idle.add(self)


def _most_connections() -> int:
    """Half of the files that the process may open, or 0 for any number. Further requests wait for a turn."""
    most_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return max(200, most_files // 2) if most_files > 0 else 0


class _Connector(aiohttp.BaseConnector):
    def __init__(self, route: Route, errands: Errands) -> None:
        super().__init__(limit=_most_connections(), keepalive_timeout=MAX_IDLE_SECONDS)
        self._route = route
        self._errands = errands
        self.links: weakref.WeakSet[_Link] = weakref.WeakSet()
        self.idle: set[_Link] = set()

    async def connect(self, *args: Any, **options: Any) -> aiohttp.connector.Connection:
        trip = _trip.get()
        if trip.link is not None:
            # aiohttp would send a PUT or a DELETE again, though the first may have been applied.
            raise aiohttp.ServerDisconnectedError
        while True:
            try:
                connection = await super().connect(*args, **options)
            except Exception as error:
                trip.dial_failure = error
                raise
            link = connection.protocol
            assert isinstance(link, _Link) and link.sock is not None
            # An idle socket has something to read only if the server has closed it. The loop may not have
            # had a turn to notice.
            if not (link.used and wait_for_read(link.sock, 0)):
                break
            connection.close()
        self.idle.discard(link)
        connection.add_callback(link.become_idle)
        trip.kept, link.used, link.received = link.used, True, 0
        if trip.request.before_send is not None:
            try:
                trip.request.before_send()
            except BaseException:
                connection.release()
                raise
        trip.link = link
        return connection

    async def _create_connection(self, *args: Any, **options: Any) -> ResponseHandler:
        link = _Link(self.idle)
        self.links.add(link)
        await dial(self._route, link, self._errands, partial(setattr, link, "sock"))
        return link


class Trip:
    """One request and its reply. Within `async with`, failures are the OSErrors that wire.py would raise."""

    def __init__(self, session: aiohttp.ClientSession, request: Request) -> None:
        self.request = request
        self._session = session
        self._response: aiohttp.ClientResponse | None = None
        self.link: _Link | None = None
        self.dial_failure: Exception | None = None
        self.kept = False  # whether the connection had been used before
        self.status = 0
        self.headers: dict[bytes, bytes] = {}

    @property
    def sent(self) -> bool:
        return self.link is not None

    @property
    def answered(self) -> bool:
        return self.link is not None and self.link.received > 0

    async def __aenter__(self) -> None:
        self._token = _trip.set(self)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(ValueError):  # an abandoned coroutine is closed from another context
            _trip.reset(self._token)
        if self._response is not None:
            self._response.release()  # It closes the connection unless the whole reply has come.
        if isinstance(error, aiohttp.ClientError | HttpProcessingError):
            raise self._cause(error) from None

    async def begin(self, target: str, headers: list[tuple[str, str]]) -> None:
        """Send the request, and wait for the reply's headers."""
        request, is_whole_url = self.request, not target.startswith("/")
        body, idle = request.body, request.idle_timeout
        self._response = response = await self._session.request(
            request.method,
            URL(target if is_whole_url else _SERVER + target, encoded=True),
            headers=headers,
            data=io.BytesIO(body) if body and len(body) > _LARGE_BODY else body,
            allow_redirects=False,
            proxy=_PROXY if is_whole_url else None,
            timeout=aiohttp.ClientTimeout(sock_read=idle) if idle else _NO_TIMEOUT,
        )
        self.status = response.status
        for name, value in response.raw_headers:
            add_header(self.headers, name, value)

    async def read(self, consume: Callable[[bytes], object]) -> None:
        assert self._response is not None
        content, inflater = self._response.content, inflater_for(self.headers)
        since_pause = 0
        while data := await content.read(PIECE_BYTES):
            for piece in inflater.feed(data) if inflater else (data,):
                consume(piece)
                since_pause += len(piece)
                if since_pause >= PIECE_BYTES:
                    since_pause = 0
                    await asyncio.sleep(0)
        if inflater:
            inflater.finish()

    def _cause(self, error: Exception) -> BaseException:
        if self.dial_failure is not None:
            return self.dial_failure
        if isinstance(error, TimeoutError):
            return silence(self.request.idle_timeout or 0)
        if self.link is not None and isinstance(self.link.failure, OSError):
            return self.link.failure
        return ConnectionResetError(CUT if self.status else CLOSED)


class LoopPool:
    def __init__(self, route: Route, errands: Errands) -> None:
        self.route = route
        self.retired = False  # It takes no new request, and ends after the last one.
        self._loop = asyncio.get_running_loop()
        self._inherited = False
        self._requests = 0
        self._connector = _Connector(route, errands)
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["content-type"],
            max_field_size=MAX_FRAMING_BYTES // 16,
            max_headers=2048,  # Each of the server's warnings is one.
        )
        for other in _open.copy():
            other.end_if_loop_is_closed()
        _open[self] = True
        fork.tell(self)
        # A loop has no hook for its end, but asyncio.run() closes the async generators that were begun on it.
        self._guard = self._until_loop_ends()
        run_inline(self._guard.asend(None))

    def after_fork(self) -> None:
        # The child shares the sockets and the loop's selector with its parent. With the null device in each
        # socket's place, it holds no connection open, and nothing that it does to them reaches the parent.
        self.retired = self._inherited = True
        with open(os.devnull, "rb") as null:
            for link in list(self._connector.links):
                if link.sock is not None and link.sock.fileno() >= 0:
                    os.dup2(null.fileno(), link.sock.fileno(), inheritable=False)

    def trip(self, request: Request) -> Trip:
        return Trip(self._session, request)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if self.retired:
                self._wind_down()

    def close_idle(self) -> None:
        for link in self._connector.idle.copy():
            link.abort()

    def close(self) -> None:
        """From any thread."""
        self.retired = True
        if self._inherited or self not in _open:
            return
        if running_loop() is self._loop:
            self._wind_down()
            return
        if not self._loop.is_running():  # It may never run again, so tell the server now.
            for link in self._connector.idle.copy():
                shut_down(link.sock)
        try:
            self._loop.call_soon_threadsafe(self._wind_down)
        except RuntimeError:
            self.end_if_loop_is_closed()

    def end_if_loop_is_closed(self) -> None:
        if self._loop.is_closed():
            self._end_without_loop()

    def end_at_exit(self) -> None:
        if self._inherited or not self._loop.is_running():
            self._end_without_loop()

    async def _until_loop_ends(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            if not self.retired:
                self.close()

    def _wind_down(self) -> None:
        if self._requests:
            self.close_idle()
        elif _open.pop(self, False):
            self._end()

    def _end(self) -> None:
        self.retired = True
        self._session.detach()
        self._connector.__exit__()  # as close(), but it starts no task
        with suppress(RuntimeError):  # It is the guard that has called.
            run_inline(self._guard.aclose())

    def _end_without_loop(self) -> None:
        """asyncio's transports finish closing in callbacks, which a loop that is over would never run."""
        if not _open.pop(self, False):
            return
        loop: Any = self._loop
        callbacks: deque[Callable[[], object]] = deque()
        loop.call_soon = lambda callback, *args, context=None: callbacks.append(partial(callback, *args))
        try:
            for link in list(self._connector.links):
                link.orphaned = True  # No task of that loop may be woken.
                with suppress(RuntimeError):  # as other kinds of loop may raise
                    link.abort()
            while callbacks:
                callbacks.popleft()()
            self._end()
        finally:
            vars(loop).pop("call_soon", None)


@atexit.register
def _end_all() -> None:
    for pool in _open.copy():
        pool.end_at_exit()
