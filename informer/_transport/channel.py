"""Channel: how one call, or one reflector, reaches the event loop on which its requests are sent.

Each operation of the client is written once, as a coroutine that is given a Channel. With an AsyncChannel,
that coroutine suspends while it waits. With a BlockingChannel it blocks the thread instead, and so
`run_inline` can run it with no event loop.

A request goes through a Channel as a Download:

1. A Job on the library's loop sends the request, and reads the body while it is still compressed.
2. The caller waits for the Job, and then inflates and parses the body on its own side.
3. If the body is larger than READ_AHEAD_BYTES, another Job reads the next part, and so on.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import Any, TypeVar

from informer._model.errors import ConfigError, TimedOut, Unreachable
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.loop_thread import Job
from informer._runtime.retry import with_retries
from informer._transport.connections import IO_THREAD
from informer._transport.errors import BadReply
from informer._transport.observing import Observation
from informer._transport.request import (
    MAX_REPLY_BYTES,
    PIECE_BYTES,
    Inflater,
    Request,
    WholeBody,
    inflater_for,
)
from informer._transport.transport import Reply, Transport

T = TypeVar("T")

# The most compressed bytes of one reply that are read before the caller works on any of them.
READ_AHEAD_BYTES = 64 * 1024 * 1024


def run_inline(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on this thread, with no event loop. The coroutine may block, but must never suspend."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    coroutine.close()
    raise RuntimeError("blocking code awaited something that needs an event loop")


class Channel(ABC):
    """Passes the requests of one call, or of one reflector, to the event loop that sends them.

    `timeout` counts from the making of the Channel, and covers all its requests and retries together.
    """

    thread = IO_THREAD  # the thread whose loop sends the requests
    # The most bytes of a list to parse in one step, during which no other task on the event loop can run.
    # None means that the parser's default applies.
    bytes_at_once: int | None = None
    # For a Channel that is used where no span can be made: the headers of a span that was made elsewhere.
    trace_headers: Mapping[str, str] | None = None

    def __init__(
        self, transport: Transport, cancel: CancelScope | None = None, timeout: float | None = None
    ) -> None:
        # Check here as well as for each request, because a call may be answered from cached discovery.
        transport.check_allowed()
        self.transport = transport
        self.timeout = timeout
        self.scope = (cancel or CancelScope()) if timeout is None else CancelScope(timeout, cancel)
        # `self.scope` measures the timeout in real time. Retries wait by the library's clock, which a test
        # can replace, so they need a deadline on that clock too.
        self._deadline = clock.after(timeout)

    async def fetch(self, request: Request) -> bytes:
        """Send a request, and return the whole body of the reply. Raises unless the request succeeded."""
        body = WholeBody(MAX_REPLY_BYTES)
        await Download(self, request).pass_to(body.add, is_light=True)
        return body.join()

    def with_retries(
        self,
        call: Callable[[], Awaitable[T]],
        *,
        when: Callable[[BaseException], bool],
        tries: int,
        first: float = 0.1,
        longest: float = 1.0,
    ) -> Coroutine[Any, Any, T]:
        """Await `call()` up to `tries` times, for as long as `when(error)` is true and there is time left.

        The delay between tries doubles from `first` to `longest` seconds.
        """
        return with_retries(
            call,
            when=when,
            tries=tries,
            first_delay=first,
            longest_delay=longest,
            sleep=self._sleep,
            timeout=self.timeout,
            deadline=self._deadline,
        )

    @abstractmethod
    def behind_first(self, key: Hashable) -> AbstractAsyncContextManager[None]:
        """Make tasks that enter with the same `key` wait until the first of them has left its block.

        Use this around work whose result is cached, so that many tasks do not all repeat that work.
        """

    @abstractmethod
    async def wait_for(self, job: Job[T]) -> T:
        """Wait here until `job`, a coroutine that runs on the I/O thread, has ended. Return its result."""

    @abstractmethod
    async def work_through(self, steps: Iterator[None], *, is_light: bool) -> None:
        """Run the iterator `steps` to its end. Each step inflates and parses part of a reply.

        `is_light` says that the steps are few and run no user code, so they need no worker thread.
        """

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...


class BlockingChannel(Channel):
    """A Channel for blocking calls. Its coroutines never suspend."""

    def behind_first(self, key: Hashable) -> AbstractAsyncContextManager[None]:
        return nullcontext()  # No thread waits for another. Threads are few, so repeated work costs little.

    async def wait_for(self, job: Job[T]) -> T:
        try:
            return job.block()
        except KeyboardInterrupt:
            # Ctrl-C should also end a running credential plugin, but a plugin is ended only if no request is
            # waiting for it. So first wait for the end of this job, which the interrupt has cancelled.
            with suppress(Exception, asyncio.CancelledError):
                job.block()
            self.transport.cancel_unwanted_login()
            raise

    async def work_through(self, steps: Iterator[None], *, is_light: bool) -> None:
        for _ in steps:
            pass

    async def _sleep(self, seconds: float) -> None:
        self.scope.sleep(seconds)


# Maps an event loop and a key of `behind_first` to the Event on which later tasks wait. The Event is set when
# the first task leaves its `async with` block. There is no lock, because each use of the dict is a single
# atomic step.
_first_tasks: dict[Hashable, asyncio.Event] = {}


class AsyncChannel(Channel):
    """A Channel for async calls, on any event loop."""

    bytes_at_once: int | None = 2 * PIECE_BYTES

    @asynccontextmanager
    async def behind_first(self, key: Hashable) -> AsyncIterator[None]:
        key = (asyncio.get_running_loop(), key)
        if (first_has_left := _first_tasks.get(key)) is not None:
            with suppress(TimeoutError):  # After a timeout, the caller's next request raises a better error.
                async with self.scope.enforced():
                    await first_has_left.wait()
            yield
            return
        first_has_left = _first_tasks[key] = asyncio.Event()
        try:
            yield
        finally:
            del _first_tasks[key]
            first_has_left.set()

    async def wait_for(self, job: Job[T]) -> T:
        return await job.suspend()

    async def work_through(self, steps: Iterator[None], *, is_light: bool) -> None:
        for _ in steps:
            await asyncio.sleep(0)

    async def _sleep(self, seconds: float) -> None:
        await self.scope.sleep_async(seconds)


class Download:
    """A request that is sent as soon as the Download is made, and whose reply is read ahead of its use.

    Up to READ_AHEAD_BYTES of the reply are kept, still compressed. So a caller that parses slowly does not
    keep the server waiting.
    """

    def __init__(self, channel: Channel, request: Request) -> None:
        request.scope, request.trace_headers = channel.scope, channel.trace_headers
        # The lists of informers and the requests for Leases are part of no caller's work, and get no span.
        is_traced = channel.thread is IO_THREAD and not channel.transport.is_for_leases
        self._observation = Observation(request, channel.transport.host, is_traced=is_traced)
        self._channel = channel
        self._request = request
        self._reply: Reply | None = None
        self._inflater: Inflater | None = None
        # True between two reads of a large body. No read is running then, so `abandon` has to close the
        # reply.
        self._has_more = False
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
        with self._observation:
            try:
                while True:
                    chunks = await channel.wait_for(self._job)
                    is_last = not self._has_more
                    await channel.work_through(
                        self._steps(chunks, consume, finish, is_last), is_light=is_light
                    )
                    if is_last:
                        return
                    self._job = channel.thread.submit(self._read())
            except BadReply as error:
                failure = request.connection_error(error, channel.transport.host, was_sent=True)
            except (Unreachable, ConfigError) as error:
                if channel.timeout is None or not channel.scope.ends_within(0):
                    raise
                failure = TimedOut(str(error))
            finally:
                self.abandon()
                if request.warnings:
                    channel.transport.warnings.report(request.warnings, str(request))
            raise failure

    def discard(self, error: BaseException | None) -> None:
        """Give up a Download whose `pass_to` will never be called, because `error` has ended the call."""
        self.abandon()
        self._observation.end(error)

    def abandon(self) -> None:
        """Stop reading the reply, and free its connection.

        This must take no lock. It is also called when Python's garbage collector closes an unfinished
        coroutine. That can happen on any thread, while that thread holds any lock.
        """
        if not self._job.done:
            self._job.cancel()
        if not self._job.done or self._has_more:
            self._job.call_soon(self._close_reply)

    def _steps(
        self,
        chunks: list[bytes],
        consume: Callable[[bytes], object],
        finish: Callable[[], object],
        is_last: bool,
    ) -> Iterator[None]:
        """Inflate `chunks` into `consume`, and yield after each PIECE_BYTES so that other tasks can run."""
        inflater, since_yield = self._inflater, 0
        chunks.reverse()  # Chunks are popped from the end, so that each is freed once it has been used.
        while chunks:
            data = chunks.pop()
            for piece in inflater.feed(data) if inflater else (data,):
                if since_yield >= PIECE_BYTES:
                    since_yield = 0
                    yield
                consume(piece)
                since_yield += len(piece)
        if is_last:
            if inflater:
                inflater.finish()
            finish()

    # On the library's loop

    async def _read(self) -> list[bytes]:
        """Send the request if that is not done yet, and read the next part of the body."""
        channel, self._has_more = self._channel, False
        reply = self._reply or await channel.transport.open(channel.thread, self._request)
        try:
            if self._reply is None:
                self._reply, self._inflater = reply, inflater_for(reply.headers)
            if reply.has_arrived():
                return await reply.read_up_to(READ_AHEAD_BYTES)
            async with reply.reading():
                chunks = await reply.read_up_to(READ_AHEAD_BYTES)
            self._has_more = not reply.is_whole
            return chunks
        finally:
            if not self._has_more:
                reply.close()

    def _close_reply(self) -> None:
        if self._has_more and self._reply is not None:
            self._has_more = False
            self._reply.close()
