"""The library's own threads. None ends unasked without saying so.

Workers: threads for the work that would hold up an event loop of the library's own.

A thread is started when none is idle, and ends when it has been idle for a second. So the callers decide how
many there are, by how many jobs they run at once.

_lock guards _idle and _threads.
"""

from __future__ import annotations

import asyncio
import contextvars
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from informer._model.errors import InformerError
from informer._runtime import fork, greenlets
from informer._runtime.log import log, threads_that_cannot_wait
from informer._runtime.waiting import Bell, Notifier

# Told whenever a thread or a task of ours ends, so that a stop can wait without polling.
endings = Notifier()

# How long `Sideline.run` waits for a job, before its caller goes on without it.
_PATIENCE_SECONDS = 0.25


class PerThread:
    """Like `threading.local`, but it also tells greenlets apart if gevent patches after it was made."""

    def __init__(self, **defaults: Callable[[], Any]) -> None:
        vars(self).update(_defaults=defaults, _values=weakref.WeakKeyDictionary())

    def __getattr__(self, name: str) -> Any:
        if name not in self._defaults:
            raise AttributeError(name)
        values = self._values.setdefault(greenlets.current(), {})
        return values[name] if name in values else values.setdefault(name, self._defaults[name]())

    def __setattr__(self, name: str, value: object) -> None:
        self._values.setdefault(greenlets.current(), {})[name] = value


class _Role(PerThread):
    # Set where user code is called back. A stop from there must not wait: it might wait for itself.
    calls_back: bool
    # Set on a thread that fills a cache. It must not wait for a cache: that might be its own.
    fills_cache: bool

    def after_fork(self) -> None:
        self.calls_back = self.fills_cache = False


role = _Role(calls_back=bool, fills_cache=bool)
fork.tell(role)


def report_death(name: str, error: BaseException, on_death: Callable[[Exception], object] | None) -> None:
    """For a thread or a task that has raised. `on_death` shows the error in its owner's status."""
    if on_death is not None:
        on_death(InformerError(f"the thread {name!r} ended with {type(error).__name__}"))
    log.error("a thread of the library has ended unasked", thread=name, exc_info=error)


class OwnThread:
    """A daemon thread, started at once. Raises RuntimeError if the system has none to give.

    Should `target` raise, that is logged, and `on_death` is given an error to show in its owner's status.
    With `cannot_wait`, the thread's log records are handled on another thread, in case a handler blocks.
    """

    def __init__(
        self,
        name: str,
        target: Callable[[], object],
        on_death: Callable[[Exception], object] | None = None,
        *,
        fills_cache: bool = False,
        cannot_wait: bool = False,
    ) -> None:
        def run() -> None:
            role.calls_back, role.fills_cache = True, fills_cache
            if cannot_wait:
                threads_that_cannot_wait[greenlets.current()] = log_sideline.run
            try:
                target()
            except BaseException as error:
                report_death(name, error, on_death)
            finally:
                self._finished = True
                endings.notify()

        self._finished = False
        self._is_greenlet = greenlets.is_patched()
        self._thread: Any
        if self._is_greenlet:
            self._thread = greenlets.spawn(run)
            return
        # An empty context, since some Pythons would pass on that of the reconcile which starts the thread.
        self._thread = threading.Thread(
            target=contextvars.Context().run, args=[run], name=f"informer {name}", daemon=True
        )
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return self._thread is greenlets.current()

    def is_running(self) -> bool:
        """False on the thread itself, which could never see its own end."""
        if self.is_current:
            return False
        if self._is_greenlet:
            return not self._finished and not greenlets.is_inherited(self._thread)
        if self._finished:
            self._thread.join()  # it has only a few instructions left
        return bool(self._thread.is_alive())

    def join(self, timeout: float | None = None) -> None:
        if self.is_running():
            self._thread.join(timeout)


class OnDemandThreads:
    """Runs jobs in order on up to `most` threads, which exist only while there are jobs.

    _lock guards the other fields.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self.after_fork()
        fork.tell(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._threads: list[OwnThread] = []
        self._working = 0

    def submit(self, job: Callable[[], object]) -> None:
        """Raises RuntimeError, and keeps nothing, if there is no thread and none can be started."""
        with self._lock:
            if self._working < self._most:
                try:
                    thread = OwnThread(self._name, self._work)
                except RuntimeError:
                    if not self._working:
                        raise
                else:
                    self._working += 1
                    self._threads.append(thread)
                    if len(self._threads) > 2 * self._working:
                        self._threads = [
                            each for each in self._threads if each.is_current or each.is_running()
                        ]
            self._jobs.append(job)

    def is_running(self) -> bool:
        with self._lock:
            threads = list(self._threads)
        return any(thread.is_running() for thread in threads)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._working -= 1
                    return
                job = self._jobs.popleft()
            try:
                job()
            except BaseException:
                log.exception("unexpected error in a thread of the library", thread=self._name)


class Sideline(OnDemandThreads):
    """A second thread that runs users' code in order, so that the calling thread is never blocked for long.

    The callers are the library's event loops, and the threads that renew Leases.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, 1)

    def run(self, job: Callable[[], object]) -> None:
        """Waits a moment for `job` to end, unless an earlier job has yet to."""

        def run_and_ring() -> None:
            try:
                job()
            finally:
                self._unfinished.discard(ended)
                ended.ring()

        is_next, ended = not self._unfinished, Bell()
        self._unfinished.add(ended)
        try:
            self.submit(run_and_ring)
        except RuntimeError:  # There is no thread to be had.
            run_and_ring()
        if is_next:
            ended.wait(_PATIENCE_SECONDS)

    def after_fork(self) -> None:
        super().after_fork()
        self._unfinished: set[Bell] = set()  # needs no lock, as each use is one atomic step

    def is_ending(self) -> bool:
        """Whether its thread has nothing left to do, and has yet to end."""
        return not self._unfinished and self.is_running()


log_sideline = Sideline("log")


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
