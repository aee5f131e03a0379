"""The one way to wait: for a condition, woken by whoever changes it, from a thread or a coroutine."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from informer._model import validation
from informer._runtime import clock


class Default(Enum):
    TIMEOUT = "the factory's sync_timeout"

    def __repr__(self) -> str:
        return "..."


Timeout: TypeAlias = float | Default | None


def resolve_timeout(timeout: Timeout, default: float | None) -> float | None:
    return (
        default
        if isinstance(timeout, Default)
        else validation.optional_seconds("timeout", timeout, zero=True)
    )


class Notifier:
    """Tells listeners that something may have changed. They are ours, and return at once.

    It needs no lock, as each use of the dict is a single atomic step.
    """

    def __init__(self) -> None:
        self._listeners: dict[Callable[[], object], None] = {}

    def notify(self) -> None:
        if self._listeners:
            for listener in self._listeners.copy():
                listener()

    def add(self, listener: Callable[[], object]) -> None:
        self._listeners[listener] = None

    def remove(self, listener: Callable[[], object]) -> None:
        self._listeners.pop(listener, None)

    @contextmanager
    def listening(self, listener: Callable[[], object]) -> Iterator[None]:
        self.add(listener)
        try:
            yield
        finally:
            self.remove(listener)


class Bell:
    """Wakes one thread. A ring that comes before the wait is kept. Far cheaper than an Event."""

    def __init__(self) -> None:
        self._silent = threading.Lock()  # guards nothing: it is held while there is no ring to answer
        self._silent.acquire()

    def ring(self) -> None:
        if self._silent.locked():
            try:  # noqa: SIM105 - this runs for every event, and suppress() is slow
                self._silent.release()
            except RuntimeError:
                pass

    def wait(self, seconds: float) -> None:
        """Goes by real time, for a wait that stands beside a socket's or a process's."""
        self._silent.acquire(timeout=seconds)

    def wait_until(self, moment: float = math.inf) -> None:
        """Return at a ring or at that moment on the clock, or early: the caller looks again in any case."""
        if moment == math.inf:
            self._silent.acquire()
        else:
            with clock.alarm(moment, self.ring) as seconds:
                self._silent.acquire(timeout=seconds)


class NeedsEventLoop(TypeError):
    """Something async was started where no event loop runs."""


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def on_event_loop() -> bool:
    return running_loop() is not None


class _LoopBell:
    """A Bell for a coroutine. Any thread may ring it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._heard = asyncio.Event()
        self._rung = False

    def ring(self) -> None:
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # the loop was closed under the waiter
                self._loop.call_soon_threadsafe(self._heard.set)

    async def wait_until(self, moment: float) -> None:
        if moment == math.inf:
            await self._heard.wait()
        else:
            with clock.alarm(moment, self.ring) as seconds, suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._heard.wait()
        self._heard.clear()
        self._rung = False


class Wait:
    """One wait, on a thread or in a coroutine, whose `timeout` counts from now.

    `done` runs on the waiter's side and may raise. It is asked after each notice from `news`, and at the
    moment that `due` gives, for a condition that time alone makes true.
    """

    def __init__(
        self,
        news: Notifier | Sequence[Notifier],
        done: Callable[[], bool],
        timeout: float | None = None,
        due: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self.done = done
        self._news = [news] if isinstance(news, Notifier) else news
        self._deadline = clock.after(timeout)
        self._due = due

    def block(self) -> bool:
        """False if the time ran out."""
        bell = Bell()
        with self._ringing(bell.ring):
            while not self.done():
                if clock.now() >= self._deadline:
                    return False
                bell.wait_until(min(self._deadline, self._due()))
        return True

    async def suspend(self) -> bool:
        bell = _LoopBell()
        with self._ringing(bell.ring):
            while not self.done():
                if clock.now() >= self._deadline:
                    return False
                await bell.wait_until(min(self._deadline, self._due()))
        return True

    def _ringing(self, ring: Callable[[], None]) -> ExitStack:
        stack = ExitStack()
        for notifier in self._news:
            notifier.add(ring)
            stack.callback(notifier.remove, ring)
        return stack


@dataclass(frozen=True)
class Demand:
    """A Wait that raises if its time runs out."""

    wait: Wait
    error: Callable[[], Exception]

    def block(self) -> None:
        if not self.wait.block():
            raise self.error()

    async def suspend(self) -> None:
        if not await self.wait.suspend():
            raise self.error()
