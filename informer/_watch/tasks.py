"""CacheTasks: one informer's work on the reflectors' loop, and what it hands to worker threads.

All informers share that loop, so nothing slow may run on it. An informer that has a transform or an index
function gets a worker whenever it needs one, and uses one at a time. The other informers need workers only
for lists, and share a few.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from informer._http.channel import AsyncChannel
from informer._http.connections import REFLECTOR_THREAD
from informer._http.transport import Transport
from informer._runtime import fork
from informer._runtime.cancellation import Cancellation
from informer._runtime.loop_thread import Job
from informer._runtime.workers import Workers

T = TypeVar("T")

_SHARED_WORKERS = 2
_MOST_CATCH_UP_READS = 16  # at once, for an informer on many namespaces


def _shared_workers() -> asyncio.Semaphore:
    return asyncio.Semaphore(_SHARED_WORKERS)


class CacheTasks:
    """_lock guards _jobs."""

    def __init__(self, runs_user_code: Callable[[], bool]) -> None:
        self.runs_user_code = runs_user_code
        self.catch_up_reads = asyncio.Semaphore(_MOST_CATCH_UP_READS)
        self._own_worker = asyncio.Lock()
        self._lock = fork.lock()
        self._jobs: list[Job[None]] = []

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        job = REFLECTOR_THREAD.submit(coroutine)
        with self._lock:
            self._jobs = [*(each for each in self._jobs if not each.done), job]

    def is_running(self) -> bool:
        with self._lock:
            return not all(each.done for each in self._jobs)

    def is_busy(self) -> bool:
        return self._own_worker.locked()

    async def compute(self, work: Callable[[], T]) -> T:
        async with self._own_worker if self.runs_user_code() else REFLECTOR_THREAD.shared(_shared_workers):
            return await REFLECTOR_THREAD.shared(Workers).run(work)


class ReflectorChannel(AsyncChannel):
    """For a reflector, which makes its requests from its own loop, and has a worker parse its lists."""

    thread = REFLECTOR_THREAD
    bytes_at_once = None

    def __init__(self, transport: Transport, cancel: Cancellation, tasks: CacheTasks) -> None:
        super().__init__(transport, cancel)
        self._tasks = tasks

    async def work_through(self, steps: Iterator[None], *, is_light: bool) -> None:
        if is_light:
            await super().work_through(steps, is_light=True)
        else:
            await self._tasks.compute(lambda: deque(steps, maxlen=0))
