"""Workers: threads for the work that would hold up an event loop of the library's own.

A thread is started when none is idle, and ends when it has been idle for a second. So the callers decide how
many there are, by how many jobs they run at once.

_lock guards _idle and _threads.
"""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from informer._runtime.threads import OwnThread

T = TypeVar("T")

_IDLE_SECONDS = 1.0


class Workers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Callable[[], Callable[[], object]] | None] = queue.SimpleQueue()
        self._idle = 0  # threads that wait for a job, less the jobs that are on their way to them
        self._threads: list[OwnThread] = []

    async def run(self, work: Callable[[], T]) -> T:
        """A thread cannot be interrupted, so a cancel takes effect once `work` has ended."""
        loop, ended, results, errors = asyncio.get_running_loop(), asyncio.Event(), [], []

        def job() -> Callable[[], object]:
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)
            return lambda: loop.call_soon_threadsafe(ended.set)

        with self._lock:
            if self._idle:
                self._idle -= 1
            else:
                running = [thread for thread in self._threads if thread.is_running()]
                self._threads = [*running, OwnThread("cache worker", self._work, fills_cache=True)]
        self._jobs.put(job)
        cancel = None
        while not ended.is_set():
            try:
                await ended.wait()
            except asyncio.CancelledError as error:
                cancel = error
        if errors or cancel:
            raise errors.pop() if errors else cancel  # type: ignore[misc]  # one of the two is set
        return results.pop()

    def close(self) -> None:
        """Call it when no job is running."""
        with self._lock:
            threads = self._threads
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join()

    def _work(self) -> None:
        while True:
            with suppress(queue.Empty):
                if (job := self._jobs.get(timeout=_IDLE_SECONDS)) is None:
                    return
                tell_the_caller, job = job(), None
                with self._lock:
                    self._idle += 1  # first, so that the caller's next job finds this thread
                tell_the_caller()
                continue
            with self._lock:
                if self._idle:
                    self._idle -= 1
                    return
