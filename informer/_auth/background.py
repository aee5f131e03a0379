"""A slow login step, on a thread of its own, so that it outlasts the request that began it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from informer._runtime.deadline import Deadline
from informer._runtime.waiting import Notifier

T = TypeVar("T")


class BackgroundLogin(Generic[T]):
    """It needs no lock: its thread writes the outcome, and only then sets _done."""

    _value: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._error: BaseException | None = None
        self._done = False
        self._changes = Notifier()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(work,), name="informer login", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # at a limit of threads, or while the interpreter exits
            self._run(work)

    @property
    def lost(self) -> bool:
        """Whether this is a forked child, which does not have the thread."""
        return self._pid != os.getpid()

    def wait(self, deadline: Deadline) -> None:
        deadline.wait_for(lambda: self._done, self._changes)
        self.join()

    def join(self) -> None:
        """Give a thread that is ending a moment to go."""
        if self._thread.is_alive():
            self._thread.join(0.5)

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        self._done = True
        self._changes.notify()
