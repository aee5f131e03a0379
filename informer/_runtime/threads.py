"""The library's own threads: one for a long task, or an Executor for many short ones.

No thread ends by an exception without saying so in the log.
"""

from __future__ import annotations

import functools
import math
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from informer._model.errors import InformerError
from informer._runtime import fork, greenlets
from informer._runtime.log import about_cluster, current_cluster, log, log_handoffs, new_context
from informer._runtime.waiting import Notifier, Wait, Wakeup

T = TypeVar("T")

# Notified whenever a thread or a task of the library ends, so that a stop can wait without polling.
endings = Notifier()

# How long `Executor.hand_off` waits for a job before its caller goes on.
_HAND_OFF_SECONDS = 0.25


class PerThread:
    """Like `threading.local`, but it also keeps greenlets apart if gevent patches after it was made.

    Each keyword names an attribute, and gives the function that makes its first value.
    """

    def __init__(self, **defaults: Callable[[], Any]) -> None:
        vars(self).update(_defaults=defaults, _values=weakref.WeakKeyDictionary())

    def __getattr__(self, name: str) -> Any:
        if name not in self._defaults:
            raise AttributeError(name)
        values = self._values.setdefault(greenlets.current(), {})
        return values[name] if name in values else values.setdefault(name, self._defaults[name]())

    def __setattr__(self, name: str, value: object) -> None:
        self._values.setdefault(greenlets.current(), {})[name] = value


class _ThisThread(PerThread):
    # True on a thread that calls users' code. A stop() from there must not wait, or it could wait for itself.
    runs_callbacks: bool
    # True on a thread that fills a cache. Such a thread must not wait for any cache to sync, because it could
    # be waiting for the very cache that it fills.
    fills_cache: bool
    # The parts that this thread has asked to stop, and could not wait for.
    unawaited_stops: weakref.WeakSet[Any]

    def after_fork(self) -> None:
        self.runs_callbacks = self.fills_cache = False


this_thread = _ThisThread(runs_callbacks=bool, fills_cache=bool, unawaited_stops=weakref.WeakSet)
fork.register(this_thread)


def report_death(name: str, error: BaseException, on_death: Callable[[Exception], object] | None) -> None:
    """Log that a thread or a task has raised, and give `on_death` an error to show in its owner's status."""
    if on_death is not None:
        on_death(InformerError(f"the thread {name!r} ended with {type(error).__name__}"))
    log.error("a thread of the library has ended unasked", thread=name, exc_info=error)


class LibraryThread:
    """A daemon thread that starts at once.

    If the constructor raises, `target` never runs. The error is a RuntimeError if the system cannot start
    another thread. If `target` raises, `report_death` is called. With `must_not_block`, another thread runs
    the log handlers for this thread's records, because a handler may block.
    """

    def __init__(
        self,
        name: str,
        target: Callable[[], object],
        on_death: Callable[[Exception], object] | None = None,
        *,
        fills_cache: bool = False,
        must_not_block: bool = False,
    ) -> None:
        def run() -> None:
            this_thread.runs_callbacks, this_thread.fills_cache = True, fills_cache
            if must_not_block:
                log_handoffs[greenlets.current()] = log_executor.hand_off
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
        # Run in a new context. Some versions of Python give a new thread a copy of its starter's context
        # variables, which may be those of a reconcile.
        run_in_context = functools.partial(new_context().run, run)
        if self._is_greenlet:
            self._thread = greenlets.spawn(run_in_context)
        else:
            self._start(name, run_in_context)

    def _start(self, name: str, run: Callable[[], None]) -> None:
        # Thread.start() can raise KeyboardInterrupt after the thread has begun. The caller then has no way to
        # stop that thread, so the thread runs only once it knows that start() has returned.
        # The lock `starting` guards no data. The new thread waits for this lock until start() has ended. The
        # lock is released by a `with` block, because a Ctrl-C could interrupt a call in a `finally` block.
        starting, has_started = threading.Lock(), False

        def run_if_started() -> None:
            starting.acquire()
            if has_started:
                run()
            if greenlets.is_patched():
                # gevent has patched the program since this thread began, which changed the thread's ident.
                # This call registers the new ident. Otherwise the thread ends with a KeyError on stderr.
                threading.current_thread()

        self._thread = threading.Thread(target=run_if_started, name=f"informer {name}", daemon=True)
        handled_before = sys.exception()
        try:
            with starting:
                self._thread.start()
                has_started = True
        except RuntimeError as error:
            # Thread.start() waits on a Condition. A Ctrl-C at the wrong moment leaves that Condition
            # unlocked, and Python then replaces the KeyboardInterrupt with "release unlocked lock".
            if error.__context__ is None or error.__context__ is handled_before:
                raise
            raise error.__context__ from None

    @property
    def is_current(self) -> bool:
        return self._thread is greenlets.current()

    def is_running(self) -> bool:
        """Whether the thread has yet to end.

        A call from the thread itself returns False, so that the thread never waits for its own end.
        """
        if self.is_current:
            return False
        if self._is_greenlet:
            return not self._finished and not greenlets.is_inherited(self._thread)
        if self._finished:
            self._thread.join()  # The thread has only a few instructions left.
        return bool(self._thread.is_alive())

    def join(self, timeout: float | None = None) -> None:
        if self.is_running():
            self._thread.join(timeout)


class Future(Generic[T]):
    """The outcome of one job of an Executor.

    Unlike the standard Future it has no lock that a fork could leave held. The job's thread stores the
    outcome first, and only then sets `done`.
    """

    _value: T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self.finished = Notifier()
        self._cluster = current_cluster.get()

    def wait(self) -> Wait:
        return Wait(self.finished, lambda: self.done)

    def result(self) -> T:
        """Return the finished job's value, or raise its error."""
        if self.error is not None:
            raise self.error
        return self._value

    def run(self, job: Callable[[], T]) -> None:
        try:
            with about_cluster(self._cluster):
                self._value = job()
        except BaseException as error:
            self.error = error

    def finish(self) -> None:
        self.done = True
        self.finished.notify()


class Executor:
    """Runs jobs in the order of their submission, on up to `max_threads` threads.

    A thread is started when none is free, and ends when it has had no job for `idle_seconds`. Unlike
    ThreadPoolExecutor, it still works after the main thread has returned, and in a forked child.

    _lock guards _threads, _thread_count, _unfinished, and additions to _jobs. No job runs under it.
    """

    def __init__(
        self,
        name: str,
        max_threads: float = math.inf,
        *,
        idle_seconds: float = 0,
        fills_cache: bool = False,
        must_not_block: bool = False,
    ) -> None:
        self._name = name
        self._max_threads = max_threads
        self._idle_seconds = idle_seconds
        self._fills_cache = fills_cache
        self._must_not_block = must_not_block
        self.after_fork()
        fork.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        # A None in this queue wakes a thread, so that it checks at once whether it is still needed.
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[LibraryThread] = []
        self._thread_count = 0  # the threads that will still take a job
        self._unfinished = 0  # the jobs that are waiting or running
        # The latest job that `hand_off` was asked to wait for. It needs no lock, since a race costs one wait.
        self._last_awaited: Future[None] | None = None

    def start_threads(self) -> None:
        """Start all `max_threads` threads now, so that no later job fails because a thread cannot start."""
        with self._lock:
            while self._thread_count < self._max_threads:
                self._add_thread()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queue `job`. If no thread is running and none can be started, raise RuntimeError instead."""
        future: Future[T] = Future()
        with self._lock:
            if self._thread_count <= self._unfinished and self._thread_count < self._max_threads:
                try:
                    self._add_thread()
                except RuntimeError:
                    if not self._thread_count:
                        raise
            self._unfinished += 1
            self._jobs.put((job, future))
        return future

    def submit_or_run(self, job: Callable[[], T]) -> Future[T]:
        """Like `submit`, but if no thread can be started, the job runs on the caller's thread."""
        try:
            return self.submit(job)
        except RuntimeError:
            future: Future[T] = Future()
        future.run(job)
        future.finish()
        return future

    def run_in_background(self, job: Callable[[], object]) -> Future[None]:
        """Like `submit`, for a job whose outcome nobody reads. An exception in it is logged."""
        return self.submit(lambda: self._run_and_log(job))

    def hand_off(self, job: Callable[[], object], wait: bool = True) -> None:
        """Run users' code on the executor, for a caller that must not block for long.

        The thread that renews a Lease is such a caller. This waits a moment for `job` to end, so that a quick
        job seems to be an ordinary call. It does not wait at all if `wait` is false, or while a job that was
        handed off with `wait` is unfinished.
        """
        future = self.submit_or_run(lambda: self._run_and_log(job))
        if not wait:
            return
        earlier, self._last_awaited, ended = self._last_awaited, future, Wakeup()
        future.finished.add(ended.wake)
        if (earlier is None or earlier.done) and not future.done:
            ended.wait(_HAND_OFF_SECONDS)

    def is_running(self) -> bool:
        with self._lock:
            threads = list(self._threads)
        return any(thread.is_running() for thread in threads)

    def is_ending(self) -> bool:
        """Whether all the jobs have finished, and a thread has yet to end."""
        return not self._unfinished and self.is_running()

    def close(self, timeout: float | None = None) -> None:
        """End the threads as soon as they have no job, and wait up to `timeout` for each."""
        with self._lock:
            threads, self._idle_seconds = list(self._threads), 0
            for _ in range(self._thread_count):
                self._jobs.put(None)
        for thread in threads:
            thread.join(timeout)

    def _add_thread(self) -> None:
        thread = LibraryThread(
            self._name, self._work, fills_cache=self._fills_cache, must_not_block=self._must_not_block
        )
        self._thread_count += 1
        self._threads.append(thread)
        if len(self._threads) > 2 * self._thread_count:
            self._threads = [each for each in self._threads if each.is_current or each.is_running()]

    def _work(self) -> None:
        while True:
            if not self._run_next_job():
                with self._lock:
                    if self._thread_count > self._unfinished:  # The other threads are enough.
                        self._thread_count -= 1
                        return

    def _run_next_job(self) -> bool:
        """Run one queued job.

        Returns False if no job came within `idle_seconds`, or `close` woke the thread.
        """
        try:
            if (entry := self._jobs.get(self._idle_seconds > 0, self._idle_seconds)) is None:
                return False
        except queue.Empty:
            return False
        job, future = entry
        future.run(job)
        with self._lock:
            # Count the job as finished before waking its submitter. A job that is submitted next then reuses
            # this thread, and does not start another.
            self._unfinished -= 1
        future.finish()
        return True

    def _run_and_log(self, job: Callable[[], object]) -> None:
        try:
            job()
        except BaseException:
            log.exception("unexpected error in a thread of the library", thread=self._name)


# Runs the log handlers for the threads that must not block.
log_executor = Executor("log", 1)
