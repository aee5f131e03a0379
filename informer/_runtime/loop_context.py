"""LoopContext: lets a thread hold an async context that lives on an event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

from informer._runtime import clock
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.runnable import RECHECK_SECONDS
from informer._runtime.waiting import Notifier, Wait


class LoopContext:
    """One task enters and exits it, as task groups and timeouts need. The two sides share only flags."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        context: AbstractAsyncContextManager[object],
        held: CancelScope,
    ) -> None:
        """Cancelling `held` cuts the entering short. It is cancelled here if the context ends by itself."""
        self._loop = loop
        self._context = context
        self._held = held
        self._news = Notifier()
        self._leave = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._entered = self._over = False
        self._error: BaseException | None = None

    def __enter__(self) -> None:
        self._on_loop(self._begin)
        with self._held.on_cancel(lambda: self._on_loop(self._cancel_entering)):
            self._wait(lambda: self._entered or self._over)
        if not self._entered:
            self._raise_error()

    def __exit__(self, *exc_info: object) -> None:
        self._on_loop(self._leave.set)
        self._wait(lambda: self._over)
        if self._error is not None:
            self._raise_error()

    def _raise_error(self) -> None:
        if self._error is None or isinstance(self._error, asyncio.CancelledError):
            raise Cancelled  # we asked for that, or the loop is shutting down
        raise self._error

    def _wait(self, done: Callable[[], bool]) -> None:
        def is_over() -> bool:
            # A loop that only stands still may be run again, but a stop cannot wait for that.
            halted = self._loop.is_closed() or (self._held.cancelled and not self._loop.is_running())
            return done() or halted

        Wait(self._news, is_over, due=lambda: clock.after(RECHECK_SECONDS)).block()

    def _on_loop(self, call: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # it is closed, which _wait finds out
            self._loop.call_soon_threadsafe(call)

    def _begin(self) -> None:
        self._task = self._loop.create_task(self._hold(), name="informer for_each")
        self._task.add_done_callback(self._end)

    def _cancel_entering(self) -> None:
        if self._task is not None and not self._entered:
            self._task.cancel()

    async def _hold(self) -> None:
        try:
            async with self._context:
                self._entered = True
                self._news.notify()
                await self._leave.wait()
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # SystemExit too, which would tear down the loop
            self._error = error

    def _end(self, task: object) -> None:
        self._over = True
        self._news.notify()
        if self._entered:
            self._held.cancel()
