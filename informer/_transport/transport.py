"""Transport: sends requests to the API server, with a deadline, a cancel and fresh credentials.

`open` and a Reply run on one of the library's loops. A Channel is how other threads and loops get there.

1. Get credentials. Whatever might block, such as a plugin, runs on a thread of its own.
2. Wait for a turn: for a share of the process's files, and for a write, behind any late Lease.
3. Send the request. It is sent again in two cases only: once after its credentials were refused, if there
   are others, and once if it is a GET on a kept connection that the server had closed.

There is no lock. Only a loop's own thread sets its entry of _connections.

Keeps a program's own writes from costing it a Lease.

The API server queues a Lease's renewal with the same account's other requests. If hundreds of slow writes are
ahead of it, the renewal comes too late. So while Leases are being written to a server, the number of other
writes in flight to that server is limited. The limit grows after a renewal that was on time, and halves
when one is late. The limit grows slowly, so that it is never far too high before a late renewal lowers it.

Everything here runs on the I/O thread, and needs no lock.
"""

from __future__ import annotations

import asyncio
import copy
import math
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Self

from informer._config.credentials import LOGIN_SECONDS, Credentials, Refused, no_credentials
from informer._config.login import Login
from informer._runtime import fork
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.loop_thread import Job, LoopThread
from informer._transport.connections import (
    AIOHTTP_ERRORS,
    IO_THREAD,
    Attempt,
    Broken,
    Connections,
    FileBudget,
    cause_of,
)
from informer._transport.errands import Errands
from informer._transport.errors import FAILURES, BadReply, blames_credentials
from informer._transport.request import (
    MAX_REFUSAL_BYTES,
    Request,
    Route,
    Router,
    ServerWarnings,
    Setback,
    WholeBody,
    check_head,
    inflater_for,
    request_headers,
    user_agent,
)

_FIRST_LIMIT, _LEAST_LIMIT = 16, 4
_GROWTH = 1.25
# A renewal is late once this share of its time has gone.
_LATE_AFTER = 0.1
# The limit ends so many renewal deadlines after the last write of a Lease.
_LASTS_FOR = 2


class WriteAdmission:
    """For one server."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit = math.inf
        self._in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._adjusted_at = -math.inf
        self._expiry: asyncio.TimerHandle | None = None

    async def enter(self) -> None:
        """For a write that is not a Lease's. Call `leave` when its reply has come."""
        if self._in_flight < self._limit and not self._waiting:
            self._in_flight += 1
            return
        self._waiting.append(admitted := self._loop.create_future())
        try:
            await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():  # it was admitted at the last moment
                self.leave()
            raise

    def leave(self) -> None:
        self._in_flight -= 1
        self._admit()

    @contextmanager
    def lease_write(self, seconds: float) -> Iterator[None]:
        """Write a Lease within this block. `seconds` is the time that the write has to succeed."""
        began = self._loop.time()
        if self._expiry is None:
            self._limit = max(_FIRST_LIMIT, self._in_flight)
        else:
            self._expiry.cancel()
        self._expiry = self._loop.call_later(_LASTS_FOR * max(seconds, 1), self._end_limit)
        late = self._loop.call_later(_LATE_AFTER * seconds, self._halve, began)
        try:
            yield
        finally:
            late.cancel()
        # Shards write many Leases at once, and all of those count as one renewal.
        is_next_round = began > self._adjusted_at + _LATE_AFTER * seconds
        if self._loop.time() < late.when() and is_next_round and self._waiting:
            self._adjust(_GROWTH * self._limit)

    def _halve(self, began: float) -> None:
        if began > self._adjusted_at and self._in_flight > _LEAST_LIMIT:
            self._adjust(max(_LEAST_LIMIT, min(self._limit, self._in_flight) // 2))

    def _end_limit(self) -> None:
        self._expiry = None
        self._adjust(math.inf)

    def _adjust(self, limit: float) -> None:
        self._limit, self._adjusted_at = limit, self._loop.time()
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._in_flight < self._limit:
            if not (admitted := self._waiting.popleft()).cancelled():
                self._in_flight += 1
                admitted.set_result(None)


_BROKEN = (Broken, *AIOHTTP_ERRORS, *FAILURES)
_MAX_WARNING_BYTES = 16 * 1024
_TRICKLE_BYTES, _COLLECT_SECONDS = 32 * 1024, 0.012


def _admissions() -> defaultdict[str, WriteAdmission]:
    """By server, since an elector and a controller seldom share a client."""
    return defaultdict(WriteAdmission)


class Reply:
    """A reply whose headers have come. It must be closed, on its loop."""

    def __init__(
        self, connections: Connections, request: Request, deadline: CancelScope, held: ExitStack
    ) -> None:
        """`held` has what the request must give back when it ends."""
        self.deadline = deadline
        self.attempt = Attempt(request)
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.is_whole = False
        self._held = held
        self._connections = connections

    async def begin(self, target: str, headers: list[tuple[str, str]]) -> None:
        self._held.callback(lambda: self._connections.finish(self.attempt, is_whole=self.is_whole))
        response = await self._connections.send(self.attempt, target, headers)
        self.status, self._content = response.status, response.content
        for name, value in response.raw_headers:
            if (name := name.lower()) == b"warning" and name in self.headers:
                value = (self.headers[name] + b", " + value)[:_MAX_WARNING_BYTES]
            self.headers[name] = value

    async def read(self) -> bytes:
        """All of the body that has arrived, still compressed. Empty at its end. Call it within `reading`."""
        data = await self._content.readany()
        self.is_whole = self._content.at_eof()
        return data

    def has_arrived(self) -> bool:
        """Whether the whole body is here, so that reading it cannot wait or fail."""
        return self._content.is_eof() and self._content.exception() is None

    async def gather(self, most_bytes: int) -> list[bytes]:
        """Read on to the end of the body, or until so many bytes have come."""
        pieces, size = [], 0
        while size < most_bytes and not self.is_whole:
            pieces.append(data := await self.read())
            size += len(data)
            if len(data) < _TRICKLE_BYTES < size and not self._content.is_eof():
                await self._let_data_collect()
        return pieces

    async def _let_data_collect(self) -> None:
        """The server sends a list in small records as it compresses it. To wake for each costs more CPU."""
        if not (connection := self.attempt.connection).is_closing():
            connection.pause_reading()
            await asyncio.sleep(_COLLECT_SECONDS)
        if not connection.is_closing():
            connection.resume_reading()

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[None]:
        """Within it, the deadline and the cancel interrupt, and a broken connection is `Unreachable`."""
        try:
            async with self.deadline.enforced():
                yield
            return
        except _BROKEN as error:
            cause = self.note_failure(error)
        failure = self.failure(cause)
        try:
            raise failure
        finally:
            failure.__context__ = None  # aiohttp's error holds the request's headers

    def note_failure(self, error: BaseException) -> Exception:
        cause = cause_of(error, self.attempt)
        if not isinstance(cause, BadReply):
            self.close_idle_connections()
        return cause

    def close_idle_connections(self) -> None:
        """What broke this connection has probably broken the idle ones, which would each cost a timeout."""
        self._connections.close_idle()

    def failure(self, cause: Exception) -> Exception:
        attempt, server = self.attempt, self._connections.route.description
        return attempt.request.broken(cause, server, sent=attempt.connection is not None, status=self.status)

    def close(self) -> None:
        self._held.close()


class Transport:
    def __init__(self, login: Login) -> None:
        self._login = login
        self.check_allowed = login.check_allowed
        self._router = Router(login.configuration)
        self.host = self._router.server
        self.warnings = ServerWarnings()
        self._errands = Errands()
        self._is_for_leases = False
        self._begin()

    def _begin(self) -> None:
        self._connections: dict[LoopThread, Connections] = {}
        self._closing: dict[LoopThread, Job[None]] = {}
        fork.register(self)

    def after_fork(self) -> None:
        self._connections, self._closing = {}, {}

    def __repr__(self) -> str:
        return f"<Transport {self.host}>"

    def sibling(self, *, for_leases: bool = False) -> Self:
        """The same login with connections of its own, which a factory or an elector closes when it stops.

        The requests of a Transport `for_leases` never wait behind others.
        """
        sibling = copy.copy(self)
        sibling._is_for_leases = for_leases  # noqa: SLF001 - our own class
        sibling._begin()  # noqa: SLF001
        return sibling

    # Closing, from any thread. The Transport stays usable.

    def begin_stop(self) -> None:
        """Calls in flight finish. A credential plugin that nobody waits for is ended."""
        for thread, connections in self._connections.copy().items():
            if connections.is_open:
                self._closing[thread] = thread.submit(self.close_idle_on(thread, retire=True))
        self.abandon_login()

    def abandon_login(self) -> None:
        self._errands.abandon()
        self._login.keeper.abandon()

    def is_running(self) -> bool:
        """Whether it is still closing, or a thread that it was the last to use has yet to end."""
        is_closing = any(not job.done for job in self._closing.copy().values())
        return is_closing or any(thread.is_ending() for thread in self._connections.copy())

    async def close_idle_on(self, thread: LoopThread, *, retire: bool = False) -> None:
        """On the loop of `thread`. With `retire`, those in use are closed too when their calls end."""
        connections = self._on_this_loop(thread)
        if connections is not None and connections.is_open:
            connections.is_retired |= retire
            connections.close_idle()
            await connections.wait_if_closing()

    # Requests, on the loop of `thread`

    async def open(self, thread: LoopThread, request: Request) -> Reply:
        """A reply that has begun with a success."""
        self.check_allowed()
        keeper, has_renewed = self._login.keeper, False
        credentials = keeper.at_hand() or await self._log_in(request, None, keeper.current)
        while isinstance(outcome := await self._send(thread, request, credentials), Setback):
            if outcome.refused and not has_renewed:
                key = credentials.authorization, repr(credentials.tls), outcome.refused
                fresh = await self._log_in(request, key, partial(keeper.renew, credentials, outcome.refused))
                if not fresh.same_as(credentials):
                    credentials, has_renewed = fresh, True
                    continue
            if outcome.refused:
                keeper.hold_off()
            # Raised out here, it has no chained exception whose arguments or frames could hold a token.
            raise outcome.error
        return outcome

    async def _log_in(
        self, request: Request, key: Hashable, fetch: Callable[[CancelScope], Credentials]
    ) -> Credentials:
        deadline = request.login_deadline()
        try:
            async with deadline.enforced():
                return await self._errands.run(
                    "login", key, lambda cancel: fetch(CancelScope(LOGIN_SECONDS, cancel))
                )
        except Cancelled:  # a stop, as against one task's cancel or timeout
            self._errands.abandon()
            raise
        except TimeoutError:
            pass
        raise no_credentials(deadline.seconds)

    async def _send(self, thread: LoopThread, request: Request, credentials: Credentials) -> Reply | Setback:
        deadline = request.server_deadline()
        for is_first in (True, False):
            reply, held, is_handed_over = None, ExitStack(), False
            try:
                async with deadline.enforced():
                    route = self._router.at_hand(credentials) or await self._load_route(credentials)
                    headers = request_headers(self._login, route, credentials, request.headers())
                    check_head(request.method, target := request.target(route), headers)
                    await self._wait_for_turn(thread, request, deadline, held)
                    reply = Reply(self._connections_on(thread, route), request, deadline, held)
                    await reply.begin(target, headers)
                    request.warnings += reply.headers.get(b"warning", b"")
                    if reply.status >= 300:
                        return request.refused(
                            reply.status, reply.headers, await _refusal_body(reply), credentials
                        )
                is_handed_over = True
                return reply
            except asyncio.CancelledError:
                # A caller's own timeout is all that there is to show that the kept connections are dead.
                if reply is not None and reply.attempt.is_reused and not reply.status:
                    reply.close_idle_connections()
                raise
            except _BROKEN as error:
                if reply is None:
                    return Setback(request.broken(error, self.host, sent=False))
                cause = reply.note_failure(error)
            finally:
                if not is_handed_over:
                    held.close()
            if reply.status >= 300:  # The code still tells, but half a body is not quoted.
                return request.refused(reply.status, reply.headers, b"", credentials)
            if not (is_first and reply.attempt.is_reused and request.may_resend(cause)):
                break
        assert reply is not None
        blame = Refused.NO if reply.attempt.is_reused else blames_credentials(cause, credentials)
        return Setback(reply.failure(cause), blame)

    async def _load_route(self, credentials: Credentials) -> Route:
        def load(cancel: CancelScope) -> Route:
            user_agent()  # which reads from the disk too
            return self._router.route_for(credentials)

        return await self._errands.run("setup", repr(credentials.tls), load)

    async def _wait_for_turn(
        self, thread: LoopThread, request: Request, deadline: CancelScope, held: ExitStack
    ) -> None:
        if thread is not IO_THREAD:
            return
        if request.method != "GET":
            admission = thread.shared(_admissions)[self.host]
            if self._is_for_leases:
                held.enter_context(admission.lease_write(deadline.seconds))
            else:
                await admission.enter()
                held.callback(admission.leave)
        if not self._is_for_leases:
            await (calls := thread.shared(FileBudget).calls).acquire()
            held.callback(calls.release)

    def _on_this_loop(self, thread: LoopThread) -> Connections | None:
        """Not those of an earlier loop of that thread."""
        connections = self._connections.get(thread)
        return connections if connections and connections.loop is asyncio.get_running_loop() else None

    def _connections_on(self, thread: LoopThread, route: Route) -> Connections:
        connections = self._on_this_loop(thread)
        # A connection keeps the certificate that it began with.
        if connections is None or connections.is_retired or connections.route is not route:
            if connections is not None and connections.is_open:
                connections.is_retired = True
                connections.close_idle()
            budget = thread.shared(FileBudget) if thread is IO_THREAD and not self._is_for_leases else None
            connections = self._connections[thread] = Connections(thread, route, self._errands, budget)
        return connections


async def _refusal_body(reply: Reply) -> bytes:
    body = WholeBody(MAX_REFUSAL_BYTES)
    with suppress(BadReply):
        inflater = inflater_for(reply.headers)
        for data in await reply.gather(MAX_REFUSAL_BYTES + 1):
            for piece in inflater.feed(data) if inflater else [data]:
                body.add(piece)
        return body.join()
    return b""
