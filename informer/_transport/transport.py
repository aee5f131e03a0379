"""Transport: sends a request to the API server, with current credentials, a time limit and a way to cancel.

`Transport.open` and the Reply that it returns run on one of the library's event loops. Other threads and
loops get there through a Channel. For each request, `open` does this:

1. It gets credentials. Whatever might block, such as a plugin, runs on another thread.
2. It waits until the limits in admission.py let the request through.
3. It sends the request, and waits for the reply's headers.
4. It returns the Reply if the status is a success, and otherwise raises.

A request is sent a second time in only two cases. One is that the server refused its credentials, and new
ones could be had. The other is a GET on a reused connection that the server had closed.

There is no lock. Each loop's entry in _pools is set only by that loop's own thread.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import NamedTuple, Self

from informer._config.credentials import Credentials
from informer._config.login import Login
from informer._runtime import fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.loop_thread import Job, LoopThread
from informer._transport.admission import FileBudget, admissions_by_server
from informer._transport.connections import CONNECTION_ERRORS, IO_THREAD, Attempt, ConnectionPool, cause_of
from informer._transport.errors import BadReply, is_certificate_refusal, reply_error
from informer._transport.observing import UNNAMED_REQUESTS
from informer._transport.request import (
    MAX_REFUSAL_BYTES,
    Request,
    ServerWarnings,
    WholeBody,
    check_head,
    inflater_for,
)
from informer._transport.route import Route, RouteCache

_MAX_WARNING_BYTES = 16 * 1024
# After a read of less than _SMALL_READ_BYTES in a large reply, reading pauses for _COLLECT_SECONDS.
_SMALL_READ_BYTES, _COLLECT_SECONDS = 32 * 1024, 0.012


class Reply:
    """The server's reply to one attempt. It must be closed, on the loop that sent the request."""

    def __init__(
        self, pool: ConnectionPool, attempt: Attempt, scope: CancelScope, cleanup: ExitStack
    ) -> None:
        """`scope` can cancel the reading of the reply, and sets its time limit.

        `cleanup` frees what the request has acquired, such as its connection. `close` runs `cleanup`.
        """
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.is_whole = False  # whether the body has been read to its end
        self._pool = pool
        self._attempt = attempt
        self._scope = scope
        self._cleanup = cleanup

    async def begin(self, target: str, headers: list[tuple[str, str]]) -> None:
        """Send the request, and wait for the reply's status and headers."""
        self._cleanup.callback(lambda: self._pool.finish(self._attempt, is_whole=self.is_whole))
        response = await self._pool.send(self._attempt, target, headers)
        self.status, self._content = response.status, response.content
        for name, value in response.raw_headers:
            if (name := name.lower()) == b"warning" and name in self.headers:
                value = (self.headers[name] + b", " + value)[:_MAX_WARNING_BYTES]
            self.headers[name] = value

    async def read(self) -> bytes:
        """Wait for more of the body, and return it still compressed, or b"" at the end of the body.

        Call this within `reading()`.
        """
        data = await self._content.readany()
        self.is_whole = self._content.at_eof()
        return data

    def has_arrived(self) -> bool:
        """Whether the whole body has been received, so that reading it can neither wait nor fail."""
        return self._content.is_eof() and self._content.exception() is None

    async def read_up_to(self, max_bytes: int) -> list[bytes]:
        """Read to the end of the body, or until at least `max_bytes` have come."""
        pieces, size = [], 0
        while size < max_bytes and not self.is_whole:
            pieces.append(data := await self.read())
            size += len(data)
            if len(data) < _SMALL_READ_BYTES < size and not self._content.is_eof():
                await self._let_data_collect()
        return pieces

    async def _let_data_collect(self) -> None:
        """Stop reading the socket for a moment, so that the next read is a larger one.

        The server sends a compressed list in many small pieces, and waking up for each piece wastes CPU.
        """
        if not (connection := self._attempt.connection).is_closing():
            connection.pause_reading()
            await asyncio.sleep(_COLLECT_SECONDS)
        if not connection.is_closing():
            connection.resume_reading()

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[None]:
        """End the `async with` block if the request times out or is cancelled.

        A timeout or a broken connection raises Unreachable.
        """
        try:
            async with self._scope.enforced():
                yield
            return
        except CONNECTION_ERRORS as error:
            cause = self.note_failure(error)
        failure = self.error_for(cause)
        try:
            raise failure
        finally:
            failure.__context__ = None  # aiohttp's error holds the request's headers, and so the token.

    def note_failure(self, error: BaseException) -> Exception:
        """Return an error's cause, without aiohttp's wrappers. If the network failed, close idle connections.

        The idle connections are probably broken too, and each would cost a later request a timeout.
        """
        cause = cause_of(error, self._attempt)
        if not isinstance(cause, BadReply):
            self._pool.close_idle()
        return cause

    def error_for(self, cause: Exception) -> Exception:
        """The error that the caller sees when the connection has failed with `cause`."""
        attempt, server = self._attempt, self._pool.route.description
        return attempt.request.connection_error(
            cause, server, was_sent=attempt.connection is not None, reply_began=self.status > 0
        )

    def close(self) -> None:
        self._cleanup.close()


class _FailedAttempt(NamedTuple):
    """The outcome of a request that did not succeed."""

    error: Exception
    # If the server refused the credentials, it did not carry the request out, so a resend is safe.
    refuses_credentials: bool = False


class Transport:
    """Sends requests with one Login. It keeps a pool of connections on each of the library's loops."""

    def __init__(self, login: Login) -> None:
        self.host = login.server
        self.check_allowed = login.check_allowed
        self.warnings = ServerWarnings()
        self.requests = UNNAMED_REQUESTS  # A sibling counts its requests in the same place.
        self._login = login
        self._routes = RouteCache(login.configuration)
        self.is_for_leases = False
        self.after_fork()
        fork.register(self)

    def after_fork(self) -> None:
        self._pools: dict[LoopThread, ConnectionPool] = {}
        self._closing: dict[LoopThread, Job[None]] = {}

    def __repr__(self) -> str:
        return f"<Transport {self.host}>"

    def sibling(self, *, for_leases: bool = False) -> Self:
        """Make a Transport with the same login, but with its own connections, which are closed separately.

        With `for_leases`, the new Transport is exempt from the limits on writes and on open files, so that
        the renewal of a Lease never waits behind other requests.
        """
        sibling = copy.copy(self)
        vars(sibling).update(is_for_leases=for_leases, _pools={}, _closing={})
        fork.register(sibling)
        return sibling

    # Closing, from any thread. The Transport can still be used afterwards.

    def begin_stop(self) -> None:
        """Close each connection as soon as it is idle. End a credential plugin that no request waits for."""
        for thread, pool in self._pools.copy().items():
            if pool.is_open:
                self._closing[thread] = thread.submit(self.close_idle_on(thread, retire=True))
        self.cancel_unwanted_login()

    def cancel_unwanted_login(self) -> None:
        """Stop fetching credentials and loading certificates, unless a request is waiting for them."""
        self._login.credentials.cancel_unwanted_fetch()
        self._routes.cancel_unwanted_load()

    def is_running(self) -> bool:
        """Whether connections are still being closed, or an unused event loop's thread is still ending."""
        is_closing = any(not job.done for job in self._closing.copy().values())
        return is_closing or any(thread.is_ending() for thread in self._pools.copy())

    async def close_idle_on(self, thread: LoopThread, *, retire: bool = False) -> None:
        """Close this Transport's idle connections on the loop of `thread`. Await this on that loop.

        With `retire`, the connections that are in use are also closed, each when its request ends.
        """
        pool = self._existing_pool(thread)
        if pool is not None and pool.is_open:
            pool.is_retired |= retire
            pool.close_idle()
            await pool.wait_if_closing()

    # Sending, on the loop of `thread`

    async def open(self, thread: LoopThread, request: Request) -> Reply:
        """Send a request, and return its Reply once the headers have come. Raises unless it succeeded."""
        self.check_allowed()
        cache = self._login.credentials
        credentials = cache.cached() or await cache.fetch(request.login_scope())
        outcome = await self._send_and_count(thread, request, credentials)
        if isinstance(outcome, _FailedAttempt) and outcome.refuses_credentials:
            renewed = await cache.fetch(request.login_scope(), refused=credentials)
            if not renewed.same_as(credentials):
                outcome = await self._send_and_count(thread, request, renewed)
        if isinstance(outcome, Reply):
            return outcome
        if outcome.refuses_credentials:
            cache.pause_renewals()
        # The error is raised here, outside any `except`, so that it has no chained exception with a token.
        raise outcome.error

    async def _send_and_count(
        self, thread: LoopThread, request: Request, credentials: Credentials
    ) -> Reply | _FailedAttempt:
        """Send the request, and count it for /metrics unless its caller cancelled it before the reply."""
        request.status = 0
        outcome = await self._send(thread, request, credentials)
        if request.status or not request.scope.cancelled:
            self.requests.count(request.status, request.method, self.host)
        return outcome

    async def _send(
        self, thread: LoopThread, request: Request, credentials: Credentials
    ) -> Reply | _FailedAttempt:
        """Send the request with these credentials. A GET is sent again if a reused connection was dead."""
        scope = request.server_scope()
        for is_first in (True, False):
            attempt, cleanup, reply, is_returned = Attempt(request), ExitStack(), None, False
            try:
                async with scope.enforced():
                    route = self._routes.cached(credentials) or await self._routes.load(credentials)
                    headers = request.headers(self._login, credentials, route.headers)
                    check_head(request.method, target := request.target(route.prefix), headers)
                    if thread is IO_THREAD:
                        await self._wait_for_admission(attempt, scope, cleanup)
                    pool = self._pool_for(thread, route)
                    reply = Reply(pool, attempt, scope, cleanup)
                    await reply.begin(target, headers)
                    request.status = reply.status
                    request.warnings += reply.headers.get(b"warning", b"")
                    if reply.status >= 300:
                        return _refusal(request, reply, await _read_refusal(reply), credentials)
                is_returned = True  # From here on, `cleanup` is run by whoever closes the reply.
                return reply
            except asyncio.CancelledError:
                # The caller gave up before a reused connection answered. That may be the only sign that the
                # pool's connections are dead, so close the idle ones.
                if reply is not None and attempt.is_reused and not reply.status:
                    pool.close_idle()
                raise
            except CONNECTION_ERRORS as error:
                if reply is None:
                    return _FailedAttempt(request.connection_error(error, self.host, was_sent=False))
                cause = reply.note_failure(error)
            finally:
                if not is_returned:
                    cleanup.close()
            if reply.status >= 300:  # The connection broke in the body of a refusal. Report only the status.
                return _refusal(request, reply, b"", credentials)
            if not (is_first and attempt.is_reused and request.may_resend(cause)):
                break
        assert reply is not None
        showed_certificate = bool(credentials.cert_file) and not attempt.is_reused
        return _FailedAttempt(reply.error_for(cause), showed_certificate and is_certificate_refusal(cause))

    async def _wait_for_admission(self, attempt: Attempt, scope: CancelScope, cleanup: ExitStack) -> None:
        """Wait until the limits on writes and on open files let a request through.

        A request for a Lease never waits. What the request acquires here is released when `cleanup` is
        closed.
        """
        if attempt.request.method != "GET":
            admission = IO_THREAD.shared(admissions_by_server)[self.host]
            if self.is_for_leases:
                cleanup.enter_context(admission.lease_write(scope, attempt.has_succeeded))
            else:
                await admission.enter()
                cleanup.callback(admission.leave)
        if not self.is_for_leases:
            await (calls := IO_THREAD.shared(FileBudget).calls).acquire()
            cleanup.callback(calls.release)

    def _existing_pool(self, thread: LoopThread) -> ConnectionPool | None:
        """Return this Transport's connection pool on the running event loop, or None.

        `thread` gets a new loop each time that it restarts. A pool from an earlier loop is ignored.
        """
        pool = self._pools.get(thread)
        return pool if pool and pool.loop is asyncio.get_running_loop() else None

    def _pool_for(self, thread: LoopThread, route: Route) -> ConnectionPool:
        """Return the connection pool for a new request, and make a new pool if the certificates changed.

        An open connection would go on using the old certificates.
        """
        pool = self._existing_pool(thread)
        if pool is None or pool.is_retired or pool.route is not route:
            if pool is not None and pool.is_open:
                pool.is_retired = True
                pool.close_idle()
            budget = thread.shared(FileBudget) if thread is IO_THREAD and not self.is_for_leases else None
            pool = self._pools[thread] = ConnectionPool(thread, route, budget)
        return pool


async def _read_refusal(reply: Reply) -> bytes:
    """Read and inflate the body of an error reply. A body that is corrupt or too large counts as empty."""
    body = WholeBody(MAX_REFUSAL_BYTES)
    with suppress(BadReply):
        inflater = inflater_for(reply.headers)
        for data in await reply.read_up_to(MAX_REFUSAL_BYTES + 1):
            for piece in inflater.feed(data) if inflater else [data]:
                body.add(piece)
        return body.join()
    return b""


def _refusal(request: Request, reply: Reply, body: bytes, credentials: Credentials) -> _FailedAttempt:
    """The failure for a reply whose status is not a success. A cancelled request raises Cancelled."""
    request.scope.check()
    # A gateway's error page may quote the request's headers, so hide the token. A very short token is left
    # alone, because it would match ordinary text.
    token = (credentials.authorization or "").rpartition(" ")[2]
    if len(token) >= 8:
        body = body.replace(token.encode(), b"[token]")
    return _FailedAttempt(reply_error(reply.status, reply.headers, body, str(request)), reply.status == 401)
