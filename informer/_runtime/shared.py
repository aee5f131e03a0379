"""A part that runs for as long as anybody holds it."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Generic, TypeVar

from informer._runtime import fork
from informer._runtime.stopping import Part, join, stop_async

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
