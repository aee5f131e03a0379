"""Channel: how one call, or one reflector, reaches the loop on which its requests run.

Each operation of the client is written once, as a coroutine over a Channel. An AsyncChannel suspends that
coroutine. A BlockingChannel blocks instead, so that `run_inline` can run it with no loop. Either way, only
the exchange with the server runs on the library's loop. The caller inflates and parses the reply.

Lets blocking code run the coroutines that it shares with async code.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import Any, TypeVar

from informer._model.errors import ConfigError, TimedOut, Unreachable
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.loop_thread import Job
from informer._runtime.retry import with_retries
from informer._transport.connections import IO_THREAD
from informer._transport.errors import BadReply
from informer._transport.request import (
    MAX_REPLY_BYTES,
    PIECE_BYTES,
    READ_AHEAD_BYTES,
    Inflater,
    Request,
    WholeBody,
    inflater_for,
)
from informer._transport.transport import Reply, Transport

T = TypeVar("T")


def run_inline(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on this thread, with no loop. What it awaits must block, and never suspend."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    coroutine.close()
    raise RuntimeError("blocking code awaited something that needs an event loop")


class Channel(ABC):
    """`timeout` counts from now, and covers everything that is done through it."""

    thread = IO_THREAD
    bytes_at_once: int | None = None  # the most of a list to work on in one go, if others have to wait

    def __init__(
        self, transport: Transport, cancel: CancelScope | None = None, timeout: float | None = None
    ) -> None:
        transport.check_allowed()  # also for a call that needs no request, as discovery is cached
        self.transport = transport
        self.cancel = cancel
        self.deadline = None if timeout is None else CancelScope(timeout, cancel)
        self._until = None if timeout is None else clock.after(timeout)

    async def fetch(self, request: Request) -> bytes:
        """The body of a successful reply."""
        body = WholeBody(MAX_REPLY_BYTES)
        await Download(self, request).pass_to(body.add, is_light=True)
        return body.join()

    async def with_retries(
        self,
        call: Callable[[], Awaitable[T]],
        *,
        when: Callable[[BaseException], bool],
        tries: int,
        first: float = 0.1,
        longest: float = 1.0,
    ) -> T:
        limit = None if self.deadline is None or self._until is None else (self.deadline.seconds, self._until)
        return await with_retries(call, self._sleep, when, tries, (first, longest), limit)

    @abstractmethod
    def behind_first(self, key: Hashable) -> AbstractAsyncContextManager[None]:
        """For work that a crowd of tasks would otherwise all begin at once. The first goes ahead alone."""

    @abstractmethod
    async def wait_for(self, job: Job[T]) -> T: ...

    @abstractmethod
    async def work_through(self, steps: Iterator[None], *, is_light: bool) -> None:
        """Take the steps of working on a reply. `is_light` says that they run no user code, and are few."""

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...


class BlockingChannel(Channel):
    def behind_first(self, key: Hashable) -> AbstractAsyncContextManager[None]:
        return nullcontext()  # Threads are few.

    async def wait_for(self, job: Job[T]) -> T:
        try:
            return job.block()
        except KeyboardInterrupt:
            with suppress(Exception, asyncio.CancelledError):
                job.block()  # It has been cancelled, and must have let go of a login that it was waiting for.
            self.transport.abandon_login()
            raise

    async def work_through(self, steps: Iterator[None], *, is_light: bool) -> None:
        for _ in steps:
            pass

    async def _sleep(self, seconds: float) -> None:
        (self.cancel or CancelScope()).sleep(seconds)


# For each loop and key, what tells that the first task has left. Each use of the dict is one atomic step.
_first_tasks: dict[Hashable, asyncio.Event] = {}


class AsyncChannel(Channel):
    bytes_at_once: int | None = 2 * PIECE_BYTES

    @asynccontextmanager
    async def behind_first(self, key: Hashable) -> AsyncIterator[None]:
        key = (asyncio.get_running_loop(), key)
        if (left := _first_tasks.get(key)) is not None:
            with suppress(TimeoutError):  # its first request will say so
                async with (self.deadline or CancelScope(parent=self.cancel)).enforced():
                    await left.wait()
            yield
            return
        left = _first_tasks[key] = asyncio.Event()
        try:
            yield
        finally:
            del _first_tasks[key]
            left.set()

    async def wait_for(self, job: Job[T]) -> T:
        return await job.suspend()

    async def work_through(self, steps: Iterator[None], *, is_light: bool) -> None:
        for _ in steps:
            await asyncio.sleep(0)

    async def _sleep(self, seconds: float) -> None:
        await (self.cancel or CancelScope()).sleep_async(seconds)


class Download:
    """A request that is sent at once, and whose reply is read ahead of whoever works on it.

    The reply is held as it came, compressed. So slow work on it does not keep the server waiting, unless the
    reply is larger than READ_AHEAD_BYTES.
    """

    def __init__(self, channel: Channel, request: Request) -> None:
        request.cancel, request.whole = channel.cancel, channel.deadline
        self._channel = channel
        self._request = request
        self._reply: Reply | None = None
        self._inflater: Inflater | None = None
        self._is_open = False  # the reply is waiting for the next `_read`, and so has to be closed
        self._job = channel.thread.submit(self._read())

    async def pass_to(
        self,
        consume: Callable[[bytes], object],
        finish: Callable[[], object] = lambda: None,
        *,
        is_light: bool = False,
    ) -> None:
        """Call `consume` with each piece of the inflated body, and then `finish`."""
        channel, request = self._channel, self._request
        try:
            while True:
                portion = await channel.wait_for(self._job)
                is_last = not self._is_open
                await channel.work_through(self._steps(portion, consume, finish, is_last), is_light=is_light)
                if is_last:
                    return
                self._job = channel.thread.submit(self._read())
        except BadReply as error:
            failure = request.broken(error, channel.transport.host, sent=True)
        except (Unreachable, ConfigError) as error:
            if channel.deadline is None or not channel.deadline.ends_within(0):
                raise
            failure = TimedOut(str(error))
        finally:
            self.abandon()
            if request.warnings:
                channel.transport.warnings.report(request.warnings, str(request))
        raise failure

    def abandon(self) -> None:
        if not self._job.done:
            self._job.cancel()
        if not self._job.done or self._is_open:
            self._channel.thread.submit(self._close())

    def _steps(
        self,
        portion: list[bytes],
        consume: Callable[[bytes], object],
        finish: Callable[[], object],
        is_last: bool,
    ) -> Iterator[None]:
        inflater, since_pause = self._inflater, 0
        portion.reverse()
        while portion:
            data = portion.pop()
            for piece in inflater.feed(data) if inflater else (data,):
                if since_pause >= PIECE_BYTES:
                    since_pause = 0
                    yield
                consume(piece)
                since_pause += len(piece)
        if is_last:
            if inflater:
                inflater.finish()
            finish()

    # On the library's loop

    async def _read(self) -> list[bytes]:
        channel, self._is_open = self._channel, False
        reply = self._reply or await channel.transport.open(channel.thread, self._request)
        try:
            if self._reply is None:
                self._reply, self._inflater = reply, inflater_for(reply.headers)
            if reply.has_arrived():
                return await reply.gather(READ_AHEAD_BYTES)
            async with reply.reading():
                portion = await reply.gather(READ_AHEAD_BYTES)
            self._is_open = not reply.is_whole
            return portion
        finally:
            if not self._is_open:
                reply.close()

    async def _close(self) -> None:
        if self._is_open and self._reply is not None:
            self._is_open = False
            self._reply.close()
