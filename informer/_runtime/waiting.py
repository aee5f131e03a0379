"""The one way to wait: for a condition, woken by whoever changes it, from a thread or a coroutine."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import TypeAlias

from informer._model import checks
from informer._runtime import clock


class Default(Enum):
    TIMEOUT = "the factory's sync_timeout"

    def __repr__(self) -> str:
        return "..."


Timeout: TypeAlias = float | Default | None


def resolve_timeout(timeout: Timeout, default: float | None) -> float | None:
    return default if isinstance(timeout, Default) else checks.optional_seconds("timeout", timeout, zero=True)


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

    def wait(self, timeout: float | None = None) -> None:
        self._silent.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))

    def wait_until(self, moment: float = math.inf) -> None:
        """Return at a ring or at that moment on the clock, or early: the caller looks again in any case."""
        if moment == math.inf:
            self._silent.acquire()
        else:
            with clock.alarm(moment, self.ring) as seconds:
                self._silent.acquire(timeout=seconds)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def on_event_loop() -> bool:
    return running_loop() is not None


@dataclass(frozen=True)
class Wait:
    """One wait, which can be made either way. `done` runs on the waiter's side and may raise."""

    notifier: Notifier
    done: Callable[[], bool]
    timeout: float | None
    # For a condition that time alone makes true: the seconds until it may be, or None.
    due_in: Callable[[], float | None] = lambda: None

    def block(self) -> bool:
        bell = Bell()
        with self.notifier.listening(bell.ring):
            for pause in self._pauses():
                if pause is False:
                    return False
                bell.wait(pause)
        return True

    async def suspend(self) -> bool:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def ring() -> None:
            with suppress(RuntimeError):  # the loop was closed under the waiter
                loop.call_soon_threadsafe(changed.set)

        with self.notifier.listening(ring):
            for pause in self._pauses():
                if pause is False:
                    return False
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await changed.wait()
                changed.clear()
        return True

    def _pauses(self) -> Iterator[float | None]:
        """How long to wait before each new look; False once the time is up."""
        deadline = None if self.timeout is None else time.monotonic() + self.timeout
        while not self.done():
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                yield False
            yield min((each for each in (left, self.due_in()) if each is not None), default=None)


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


def one_after_another(demands: list[Demand]) -> Iterator[Demand]:
    """The same demands, each with only the time that those before it have left."""
    began = time.monotonic()
    for demand in demands:
        timeout = demand.wait.timeout
        left = None if timeout is None else timeout - (time.monotonic() - began)
        yield Demand(replace(demand.wait, timeout=left), demand.error)
