"""A slow step, such as a login, on a thread of its own, so that it outlasts the request that began it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Generic, TypeVar

from informer._runtime.deadline import Deadline
from informer._runtime.threads import OwnThread
from informer._runtime.waiting import Notifier, Wait

T = TypeVar("T")


class Background(Generic[T]):
    """It needs no lock: its thread writes the outcome, and only then sets `done`."""

    _value: T

    def __init__(self, name: str, work: Callable[[], T]) -> None:
        self.error: BaseException | None = None
        self.done = False
        self._changes = Notifier()
        self._pid = os.getpid()
        self._thread: OwnThread | None = None
        try:
            self._thread = OwnThread(name, lambda: self._run(work))
        except RuntimeError:  # at a limit of threads, or while the interpreter exits
            self._run(work)

    @property
    def lost(self) -> bool:
        """Whether this is a forked child, which does not have the thread."""
        return self._pid != os.getpid()

    def wait(self, deadline: Deadline) -> None:
        deadline.wait_for(lambda: self.done, self._changes)
        self.join()

    async def suspend(self) -> None:
        await Wait(self._changes, lambda: self.done, None).suspend()

    def join(self) -> None:
        """Give a thread that is ending a moment to go."""
        if self._thread is not None:
            self._thread.join(0.5)

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self._value

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self.error = error
        self.done = True
        self._changes.notify()
