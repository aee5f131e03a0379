"""What one call of the client needs from the outside world: requests, and pauses between them.

Each operation is written once, as a coroutine over a Channel. An AsyncChannel suspends it. A BlockingChannel
blocks instead, so that `run_inline` can run the same coroutine with no loop.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TypeVar

from informer._http.async_transport import Consume
from informer._http.content import PIECE_BYTES
from informer._http.request import Request
from informer._http.transport import Transport
from informer._model.errors import ConfigError, TimedOut, UnknownResource, Unreachable
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation
from informer._runtime.deadline import Deadline
from informer._runtime.retry import Backoff, Retries, sleep_async

T = TypeVar("T")


class Channel(ABC):
    """`timeout` counts from now, and covers everything that is done through it."""

    bytes_at_once: int | None = None  # the most of a list to work on in one go, if others have to wait

    def __init__(
        self, transport: Transport, cancel: Cancellation | None = None, timeout: float | None = None
    ) -> None:
        self.transport = transport
        self.cancel = cancel
        self.deadline = None if timeout is None else Deadline(timeout, cancel)
        self._until = None if timeout is None else clock.after(timeout)

    async def fetch(self, request: Request) -> bytes:
        """The body of a successful reply."""
        return await self._in_time(request, self._fetch(request))

    async def download(self, request: Request, consume: Consume) -> None:
        """Give the body to `consume` as it arrives."""
        await self._in_time(request, self._download(request, consume))

    async def with_retries(
        self,
        call: Callable[[], Awaitable[T]],
        *,
        when: Callable[[BaseException], bool],
        tries: int,
        first: float = 0.1,
        longest: float = 1.0,
    ) -> T:
        retries = None
        while True:
            try:
                return await call()
            except TimedOut:
                raise
            except Exception as error:
                retries = retries or Retries(when, tries, Backoff(first, longest), self._until)
                if (delay := retries.delay_after(error)) is None:
                    if retries.out_of_time and self.deadline and not isinstance(error, UnknownResource):
                        raise TimedOut(
                            f"the timeout of {self.deadline.seconds:g} s leaves no time to try again. "
                            f"Allow more. The last try gave: {error}"
                        ) from error
                    raise
            await self._sleep(delay)

    @abstractmethod
    def behind_first(self, key: Hashable) -> AbstractAsyncContextManager[None]:
        """For work that a crowd of tasks would otherwise all begin at once. The first goes ahead alone."""

    @abstractmethod
    async def _fetch(self, request: Request) -> bytes: ...

    @abstractmethod
    async def _download(self, request: Request, consume: Consume) -> None: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    async def _in_time(self, request: Request, exchange: Awaitable[T]) -> T:
        request.cancel, request.whole = self.cancel, self.deadline
        try:
            return await exchange
        except (Unreachable, ConfigError) as error:
            if self.deadline is None or not self.deadline.ends_within(0):
                raise
            message = str(error)
        raise TimedOut(message)


class BlockingChannel(Channel):
    def behind_first(self, key: Hashable) -> AbstractAsyncContextManager[None]:
        return nullcontext()  # Threads are few.

    async def _fetch(self, request: Request) -> bytes:
        return self.transport.fetch(request)

    async def _download(self, request: Request, consume: Consume) -> None:
        with self.transport.pieces(request) as pieces:
            for piece in pieces:
                consume(piece)

    async def _sleep(self, seconds: float) -> None:
        (self.cancel or Cancellation()).sleep(seconds)


class AsyncChannel(Channel):
    bytes_at_once = 2 * PIECE_BYTES

    def behind_first(self, key: Hashable) -> AbstractAsyncContextManager[None]:
        return self.transport.twin.behind_first(key, self.deadline or Deadline(math.inf, self.cancel))

    async def _fetch(self, request: Request) -> bytes:
        return await self.transport.twin.fetch(request)

    async def _download(self, request: Request, consume: Consume) -> None:
        await self.transport.twin.download(request, consume)

    async def _sleep(self, seconds: float) -> None:
        await sleep_async(seconds, self.cancel)
