"""The one way in which everything stops: ask first, and then wait if this thread may.

A part that runs for as long as anybody holds it.
"""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Generic, Protocol, Self, TypeVar

from informer._model import validation
from informer._runtime import clock, fork
from informer._runtime.log import fall_silent, log
from informer._runtime.threads import PerThread, endings, role
from informer._runtime.waiting import Wait, on_event_loop

STOP_TIMEOUT = 30.0
_EXIT_TIMEOUT = 1.0
# An event loop that halts in the middle of a callback tells nobody, so a stop looks again this often.
LOOK_AGAIN = 0.25


class Part(Protocol):
    def begin_stop(self) -> None:
        """Ask everything to end. This does not block, and may be called again."""

    def is_running(self) -> bool:
        """Whether a thread or a callback has yet to end. Whoever makes it false tells `endings`."""


class _Unawaited(PerThread):
    """The stops that this thread has begun and could not wait for."""

    parts: weakref.WeakSet[Part]


unawaited = _Unawaited(parts=weakref.WeakSet)


def may_block() -> bool:
    return not role.calls_back and not on_event_loop()


def stop(part: Part, timeout: float | None = STOP_TIMEOUT) -> None:
    validation.optional_seconds("timeout", timeout, zero=True)
    part.begin_stop()
    if may_block():
        join(part, timeout)
    else:
        unawaited.parts.add(part)


async def stop_async(part: Part) -> None:
    part.begin_stop()
    if not await _end_of(part, STOP_TIMEOUT).suspend():
        _give_up(part, STOP_TIMEOUT)


def join(part: Part, timeout: float | None = STOP_TIMEOUT) -> None:
    if not _end_of(part, timeout).block():
        _give_up(part, timeout)


@contextmanager
def stopped_on_failure(part: Part) -> Iterator[None]:
    """For the rest of a start, which may fail for want of a thread: nothing is to stay half made."""
    try:
        yield
    except BaseException:
        stop(part)
        raise


def _end_of(part: Part, timeout: float | None) -> Wait:
    return Wait(endings, lambda: not part.is_running(), timeout, lambda: clock.after(LOOK_AGAIN))


def _give_up(part: Part, timeout: float | None) -> None:
    log.warning("gave up waiting for a callback to end", stopping=repr(part), seconds=timeout)


class Stoppable:
    """For a public class whose `with` stops its inner part."""

    _inner_: Part

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        stop(self._inner_)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await stop_async(self._inner_)


_callers_lock = fork.lock()  # guards _callers
_callers: weakref.WeakSet[Part] = weakref.WeakSet()


def stop_at_exit(part: Part) -> None:
    """For what calls user code. Python aborts if it exits while a daemon thread is printing."""
    with _callers_lock:
        _callers.add(part)


@atexit.register
def _stop_callers() -> None:
    with _callers_lock:
        parts = list(_callers)
    for part in parts:
        part.begin_stop()
    Wait(endings, lambda: not any(part.is_running() for part in parts), _EXIT_TIMEOUT).block()
    fall_silent()


P = TypeVar("P", bound=Part)


class WhileHeld(Generic[P]):
    """_lock guards `running` and _holders."""

    def __init__(self, start: Callable[[], P]) -> None:
        self._start = start
        self.after_fork()
        fork.tell(self)

    def after_fork(self) -> None:
        self.running: P | None = None
        self._lock = threading.Lock()
        self._holders = 0

    @contextmanager
    def hold(self) -> Iterator[P]:
        """The last holder to leave stops it, and waits for that."""
        part = self._enter()
        try:
            yield part
        finally:
            if self._leave():
                part.begin_stop()
                join(part)

    @asynccontextmanager
    async def hold_async(self) -> AsyncIterator[P]:
        part = self._enter()
        try:
            yield part
        finally:
            if self._leave():
                await stop_async(part)

    def _enter(self) -> P:
        with self._lock:
            part = self.running = self._start() if self.running is None else self.running
            self._holders += 1
        return part

    def _leave(self) -> bool:
        """Whether that was the last holder."""
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self.running = None
            return not self._holders
