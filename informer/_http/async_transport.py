"""Requests to the API server from an event loop. The loop never waits, and a request takes no thread.

Each loop has a pool of its own. _pools needs no lock: only a loop's own thread adds its entry, and each use
of the dict is one atomic step.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from informer._auth.credentials import LOGIN_SECONDS, Credentials, Refused, no_credentials
from informer._auth.login import Login
from informer._http.content import MAX_REFUSAL_BYTES, MAX_REPLY_BYTES, WholeBody
from informer._http.errands import Errands
from informer._http.failures import FAILURES, BadReply, blames_credentials
from informer._http.headers import ServerWarnings, check_head, request_headers, user_agent
from informer._http.request import Request, Setback, send_logged_in
from informer._http.route import Route, Router
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.deadline import Deadline

if TYPE_CHECKING:
    from informer._http.async_pool import LoopPool

Consume: TypeAlias = Callable[[bytes], object]
_Pools: TypeAlias = "dict[asyncio.AbstractEventLoop, LoopPool]"


class AsyncTransport:
    def __init__(self, login: Login, router: Router, warnings: ServerWarnings) -> None:
        self._login = login
        self._router = router
        self._warnings = warnings
        self._errands = Errands()
        self._new_pool: Callable[[Route, Errands], LoopPool] | None = None  # set once aiohttp is imported
        self._pools: _Pools = {}
        self._leaders: dict[Hashable, asyncio.Event] = {}
        weakref.finalize(self, _close_all, self._pools).atexit = False

    async def fetch(self, request: Request, max_bytes: int = MAX_REPLY_BYTES) -> bytes:
        """The body of a successful reply."""
        body = WholeBody(max_bytes)
        await self.download(request, body.add)
        return body.join()

    async def download(self, request: Request, consume: Consume) -> None:
        """Give the body to `consume` as it arrives. Other tasks get a turn between its pieces."""
        keeper = self._login.keeper
        credentials = keeper.at_hand() or await self._log_in(request, None, keeper.current)

        async def renew(refused: Credentials, how: Refused) -> Credentials:
            key = (refused.authorization, refused.cert_file, how)
            return await self._log_in(request, key, partial(keeper.renew, refused, how))

        await send_logged_in(keeper, credentials, partial(self._send, request, consume), renew)

    @asynccontextmanager
    async def behind_first(self, key: Hashable, deadline: Deadline) -> AsyncIterator[None]:
        """Of this loop's tasks that come with the same key, the others wait until the first has left."""
        key = (asyncio.get_running_loop(), key)
        if (left := self._leaders.get(key)) is not None:
            with suppress(TimeoutError):  # its first request will say so
                async with deadline.enforced():
                    await left.wait()
            yield
            return
        left = self._leaders[key] = asyncio.Event()
        try:
            yield
        finally:
            del self._leaders[key]
            left.set()

    def close_idle(self) -> None:
        """From any thread. Requests in flight finish, and their connections are then closed too."""
        _close_all(self._pools)

    def close(self) -> None:
        self.close_idle()
        self._errands.abandon()

    async def _log_in(
        self, request: Request, key: Hashable, fetch: Callable[[Deadline], Credentials]
    ) -> Credentials:
        deadline = request.login_deadline()
        try:
            async with deadline.enforced():
                return await self._errands.run(
                    "login", key, lambda cancel: fetch(Deadline(LOGIN_SECONDS, cancel))
                )
        except Cancelled:  # a stop, as against one task's cancel or timeout
            self._errands.abandon()
            raise
        except TimeoutError:
            pass
        raise no_credentials(deadline.seconds)

    async def _pool_for(self, credentials: Credentials, deadline: Deadline) -> LoopPool:
        route = self._router.at_hand(credentials)
        if route is None or self._new_pool is None:
            async with deadline.enforced():
                key = repr(credentials.tls)
                route = await self._errands.run("setup", key, partial(self._set_up, credentials))
        assert self._new_pool is not None
        loop = asyncio.get_running_loop()
        pool = self._pools.get(loop)
        # A connection keeps the certificate that it began with.
        if pool is None or pool.retired or pool.route is not route:
            for other in self._pools.copy():
                if (other is loop or other.is_closed()) and (old := self._pools.pop(other, None)):
                    old.close()
            pool = self._pools[loop] = self._new_pool(route, self._errands)
        return pool

    def _set_up(self, credentials: Credentials, cancel: Cancellation) -> Route:
        """All that a first request needs from the disk."""
        from informer._http.async_dial import prepare
        from informer._http.async_pool import LoopPool

        route = self._router.route_for(credentials)
        prepare(route)
        user_agent()
        self._new_pool = LoopPool
        return route

    async def _send(self, request: Request, consume: Consume, credentials: Credentials) -> Setback | None:
        deadline = request.server_deadline()
        try:
            pool = await self._pool_for(credentials, deadline)
        except TimeoutError as error:
            return Setback(request.broken(error, self._router.server, sent=False))
        route, target = pool.route, request.target(pool.route)
        headers = request_headers(self._login, route, credentials, request.headers())
        check_head(request.method, target, headers)
        with pool.in_use():
            for is_first in (True, False):
                trip, refusal = pool.trip(request), WholeBody(MAX_REFUSAL_BYTES)
                try:
                    async with deadline.enforced(), trip:
                        await trip.begin(target, headers)
                        if b"warning" in trip.headers:
                            self._warnings.report(trip.headers[b"warning"], str(request))
                        await trip.read(consume if trip.status < 300 else refusal.add)
                except FAILURES as error:
                    if trip.status >= 300:  # The code still tells, but half a body is not quoted.
                        return request.refused(trip.status, trip.headers, b"", credentials)
                    if not isinstance(error, BadReply):
                        # What broke this connection has probably broken the idle ones.
                        pool.close_idle()
                    if is_first and trip.kept and not trip.answered and request.may_resend(error):
                        continue
                    failure = request.broken(error, route.description, sent=trip.sent)
                    return Setback(
                        failure, Refused.NO if trip.kept else blames_credentials(error, credentials)
                    )
                break
        if trip.status < 300:
            return None
        return request.refused(trip.status, trip.headers, refusal.join(), credentials)


def _close_all(pools: _Pools) -> None:
    for loop in pools.copy():
        if pool := pools.pop(loop, None):
            pool.close()
