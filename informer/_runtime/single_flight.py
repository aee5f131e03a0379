"""SingleFlight: runs a blocking job on a thread, once for all the callers that want it at the same time.

It is for work that must not run on an event loop, such as a login or a DNS lookup. asyncio's default
executor will not do. The program may have filled it, and it takes no work once the main thread has returned.

_lock guards _flights and _waiters.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from informer._runtime import fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.threads import Executor, Future
from informer._runtime.waiting import on_event_loop

T = TypeVar("T")


class SingleFlight(Generic[T]):
    """Callers that pass the same key while a job is running share that job's outcome.

    A job goes on when its callers stop waiting. Otherwise requests with short timeouts would never see a slow
    login finish. With `max_threads=1`, jobs with different keys run one after another.
    """

    def __init__(self, thread_name: str, max_threads: float = math.inf) -> None:
        self._executor = Executor(thread_name, max_threads)
        self._lock = fork.lock()
        self.after_fork()
        fork.register(self)

    def after_fork(self) -> None:
        self._flights: dict[Hashable, tuple[Future[T], CancelScope]] = {}
        self._waiters: set[object] = set()

    async def run(self, key: Hashable, job: Callable[[CancelScope], T]) -> T:
        """Await the result of the job that is running for `key`. If none is running, start `job`.

        `job` is passed a CancelScope, and should end when that is cancelled.
        """
        with self._joined(key, job) as future:
            await future.wait().suspend()
        return _outcome(future)

    def run_blocking(self, key: Hashable, job: Callable[[CancelScope], T], scope: CancelScope) -> T:
        """Like `run`, but blocks the calling thread. The wait ends at the cancel or time limit of `scope`."""
        with self._joined(key, job) as future:
            scope.wait_for(lambda: future.done, future.finished)
        return _outcome(future)

    def cancel_if_unwanted(self) -> None:
        """If no caller is waiting for any job, cancel the CancelScope of every job."""
        with self._lock:
            if self._waiters or not self._flights:
                return
            flights, self._flights = self._flights, {}
        for _, scope in flights.values():
            scope.cancel()
        if not on_event_loop():
            self._executor.close(0.5)  # Give the jobs a moment to end. Some cannot be interrupted.

    @contextmanager
    def _joined(self, key: Hashable, job: Callable[[CancelScope], T]) -> Iterator[Future[T]]:
        """Find or start the job for `key`, and count the caller as a waiter for the length of the block."""
        waiter = object()
        try:
            with self._lock:
                self._forget_finished()
                if key not in self._flights:
                    scope = CancelScope()
                    self._flights[key] = self._executor.submit_or_run(lambda: job(scope)), scope
                future, _ = self._flights[key]
                self._waiters.add(waiter)
            yield future
        finally:
            with self._lock:
                self._waiters.discard(waiter)
                self._forget_finished()

    def _forget_finished(self) -> None:
        self._flights = {key: flight for key, flight in self._flights.items() if not flight[0].done}


def _outcome(future: Future[T]) -> T:
    if future.error is not None:
        raise copy.copy(future.error)  # Each waiter raises a copy, so that they do not share a traceback.
    return future.result()
