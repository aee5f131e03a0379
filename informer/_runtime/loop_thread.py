"""LoopThread: an event loop on a thread of the library's own, which runs while it has users.

1. `submit` starts the thread if need be, and runs a coroutine on its loop as a Job.
2. The caller blocks on the Job, or awaits it from any other loop. If the caller is interrupted, the Job is
   cancelled.
3. The users of the loop are its Jobs, and whatever has called `hold`. The thread ends with the last of them.

A forked child starts a thread of its own, and never runs the parent's loop. The Jobs that were unfinished at
the fork fail in the child.

_lock guards _current, _ending, and the users of each _RunningLoop. No coroutine runs under it.
"""

from __future__ import annotations

import asyncio
import os
import selectors
import sys
import tempfile
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

import aiofastnet

from informer._model.errors import ConfigError, Unreachable
from informer._runtime import fork, greenlets
from informer._runtime.log import new_context
from informer._runtime.threads import LibraryThread, endings
from informer._runtime.waiting import Notifier, Wakeup

T = TypeVar("T")

# In a forked child, this keeps the parent's loops and tasks alive. If they were garbage collected, they would
# close the parent's connections.
_inherited: list[object] = []


class _Exit(Exception):
    """Wraps a task's SystemExit or KeyboardInterrupt, either of which would make asyncio end the loop."""


async def _contained(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        raise _Exit(error) from None


class Job(Generic[T]):
    """A coroutine that runs on a LoopThread. One caller may wait for it.

    There is no lock. The loop sets `done` before it calls _wake, and the caller sets _wake before it reads
    `done`, so the caller never misses the end.
    """

    def __init__(self) -> None:
        self.done = False
        self.task: asyncio.Task[T] | None = None
        self.loop: asyncio.AbstractEventLoop | None = None  # None if no loop will ever run this Job
        self._wake: Callable[[], object] = endings.notify
        self._outcome: Callable[[], T] | None = None

    def finish(self, outcome: Callable[[], T]) -> None:
        self._outcome, self.task, self.done = outcome, None, True
        self._wake()

    def cancel(self) -> None:
        def cancel_task() -> None:
            if self.task is not None:
                self.task.cancel()

        self._wake = endings.notify
        self.call_soon(cancel_task)

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the Job's loop, unless that loop has ended. This takes no lock."""
        if self.loop is not None:
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(callback)

    def fail_after_fork(self) -> None:
        """In a forked child, end the wait for this Job, because its loop runs only in the parent."""
        _inherited.append(self.task)
        self.loop = None
        self.finish(_raise_forked)

    def block(self) -> T:
        try:
            wakeup = Wakeup()
            self._wake = wakeup.wake
            while not self.done:
                wakeup.wait_until()
        except BaseException:
            self.cancel()
            raise
        return self._result()

    async def suspend(self) -> T:
        loop = asyncio.get_running_loop()
        ended = loop.create_future()

        def end_the_wait() -> None:
            if not ended.done():
                ended.set_result(None)

        def wake() -> None:
            with suppress(RuntimeError):  # The caller's event loop has been closed.
                loop.call_soon_threadsafe(end_the_wait)

        self._wake = wake
        try:
            if not self.done:
                await ended
        except BaseException:
            self.cancel()
            raise
        return self._result()

    def _result(self) -> T:
        # Keep no reference to the outcome, or an error's traceback would form a reference cycle with this
        # Job.
        outcomes, self._outcome = [self._outcome], None
        try:
            return outcomes.pop()()  # type: ignore[misc]  # it is set once the Job is done
        except _Exit as carrier:
            raise carrier.args[0] from None


class _RunningLoop:
    """A thread and its event loop, from the first user of a LoopThread to the last."""

    def __init__(self, name: str, on_death: Callable[[_RunningLoop], None]) -> None:
        self.is_greenlet = greenlets.is_patched()
        self.users: set[object] = set()
        self.shared: dict[Callable[[], Any], Any] = {}
        self.selector = selectors.DefaultSelector()
        self.loop = asyncio.SelectorEventLoop(self.selector)
        # This lock guards no data. It decides who closes the loop: the new thread, or this constructor if it
        # is interrupted. Whichever acquires the lock first does so.
        self._claim = threading.Lock()
        try:
            # A log handler that blocked on this thread would hold up every watch and request.
            self.thread = LibraryThread(
                name, self._run, lambda error: on_death(self), fills_cache=True, must_not_block=True
            )
        except BaseException:
            if self._claim.acquire(blocking=False):
                self.loop.close()
            else:  # A signal handler raised just after the thread had begun.
                self.loop.call_soon_threadsafe(self.loop.stop)
            raise

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            # aiofastnet's TLS is preferred because it keeps the GIL while it decrypts. But each of its
            # handshakes writes a temporary file, so asyncio's own TLS is used if no such file can be made.
            with suppress(OSError), tempfile.TemporaryFile():
                aiofastnet.patch_loop(self.loop)
            self.loop.run_forever()
        finally:
            self.loop.close()
            for each in self.shared.values():
                getattr(each, "close", lambda: None)()


class LoopThread:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._current: _RunningLoop | None = None
        self._ending: list[LibraryThread] = []
        # The Jobs whose callers have yet to be woken. It needs no lock, as each use is a single atomic step.
        self._unfinished: set[Job[Any]] = set()
        self.job_ends = Notifier()
        fork.register(self)

    def after_fork(self) -> None:
        if (running := self._current) is not None:
            _inherited.append(running)
            # The epoll descriptor is shared with the parent, so the child must never change its sockets.
            if fileno := getattr(running.selector, "fileno", None):
                with suppress(OSError, ValueError):
                    replace_with_null(fileno())
        self._lock, self._current, self._ending = threading.Lock(), None, []
        self.job_ends = Notifier()  # The listeners so far belong to the parent's loops.
        while self._unfinished:
            self._unfinished.pop().fail_after_fork()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Job[T]:
        """Run `coroutine` on the loop. Raises RuntimeError if the loop's thread cannot be started."""
        job: Job[T] = Job()
        if sys.is_finalizing():  # A `__del__` is calling. No other thread will run again.
            coroutine.close()
            job.finish(_refuse_at_exit)
            return job

        def begin() -> None:
            job.task = running.loop.create_task(_contained(coroutine))
            job.task.add_done_callback(end)

        def end(task: asyncio.Task[T]) -> None:
            coroutine.close()  # The task may have been cancelled before its first step.
            if not task.cancelled():
                task.exception()  # Otherwise asyncio would log the exception if the caller has left.
            self._leave(running, job)
            job.finish(task.result)
            self._unfinished.discard(job)
            self.job_ends.notify()

        def withdraw() -> None:
            """Undo a submit that was interrupted. If `begin` was scheduled, it has run by now."""
            if job.task is not None:
                job.task.cancel()
            elif not job.done:
                coroutine.close()
                self._leave(running, job)
                self._unfinished.discard(job)

        with self._lock:
            try:
                if self._current is not None and self._current.is_greenlet != greenlets.is_patched():
                    self._leave_behind(self._current)
                running = self._current = self._current or _RunningLoop(self._name, self._abandon)
            except BaseException:
                coroutine.close()
                raise
            try:
                job.loop = running.loop
                running.users.add(job)
                self._unfinished.add(job)
                # Run in a new context. Otherwise a long-lived task, such as a watch, would inherit the
                # context variables of the reconcile that happened to start it, and so its leadership check.
                running.loop.call_soon_threadsafe(begin, context=new_context())
            except BaseException:  # After a Ctrl-C, a Job left in `users` would keep the thread for ever.
                running.loop.call_soon_threadsafe(withdraw)
                raise
        return job

    def _leave_behind(self, running: _RunningLoop) -> None:
        """Stop using a loop whose real thread began before gevent patched the process.

        That thread ends when its connections close. Raises ConfigError if the loop still runs a Job.
        """
        if any(isinstance(each, Job) for each in running.users):
            raise ConfigError(
                "gevent has patched this process while an informer or a call was running: "
                "call monkey.patch_all() before starting any"
            )
        self._current = None

    def has_jobs(self) -> bool:
        with self._lock:
            return self._current is not None and any(isinstance(each, Job) for each in self._current.users)

    def is_ending(self) -> bool:
        """Whether the thread of a loop that is no longer in use has yet to end."""
        if sys.is_finalizing():
            return False
        with self._lock:
            ending = list(self._ending)
        return any(thread.is_running() for thread in ending)

    # For code that runs on the loop

    def hold(self, user: object) -> Callable[[], None]:
        """Keep the loop running on behalf of `user`, until the returned function is called."""
        running = self._running()
        with self._lock:
            running.users.add(user)
        return lambda: self._leave(running, user)

    def shared(self, make: Callable[[], T]) -> T:
        """Call `make` once for the running loop, and return the same object to every caller.

        If the object has a `close` method, that is called when the loop has ended.
        """
        shared = self._running().shared
        found: T = shared[make] if make in shared else shared.setdefault(make, make())
        return found

    def _running(self) -> _RunningLoop:
        assert self._current is not None  # The caller runs on the loop, so the loop has a user.
        return self._current

    def _leave(self, running: _RunningLoop, user: object) -> None:
        with self._lock:
            running.users.discard(user)
            if not running.users:
                running.loop.call_soon(running.loop.stop)
                if self._current is running:
                    self._current = None
                    self._ending = [*self._ending[-3:], running.thread]

    def _abandon(self, running: _RunningLoop) -> None:
        """Fail every Job of a loop whose thread has died, so that no caller waits for ever."""

        def fail() -> Any:
            raise RuntimeError(f"the thread {self._name!r} has ended unasked: see the log")

        with self._lock:
            users = list(running.users)
            if self._current is running:
                self._current = None
        for user in users:
            if isinstance(user, Job):
                user.finish(fail)
                self._unfinished.discard(user)


def _raise_forked() -> Any:
    raise Unreachable(
        "this process was forked while the request was in flight, so only the parent gets the reply. "
        "A write may have been applied. Make the call again in the child if it needs the result"
    )


def _refuse_at_exit() -> Any:
    raise RuntimeError("no request can be sent while Python is exiting: use atexit rather than __del__")


def replace_with_null(descriptor: int) -> None:
    """Point a file descriptor at /dev/null, so that a forked child cannot disturb its parent's use of it.

    Closing it instead would free its number, which objects in the child still believe to be theirs.
    """
    with open(os.devnull, "rb") as null:
        os.dup2(null.fileno(), descriptor, inheritable=False)
