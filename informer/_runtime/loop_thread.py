"""LoopThread: an event loop on a thread of the library's own, which runs while it has users.

1. `submit` starts the thread if need be, and runs a coroutine on its loop as a Job.
2. The caller blocks on the Job, or awaits it from any other loop. If the caller is interrupted, the Job is
   cancelled.
3. The users of the loop are its Jobs, and whatever has called `hold`. The thread ends with the last of them.

A forked child has none of this. It starts a thread of its own, and never touches the parent's loop.

_lock guards _current, _ending, and the users of each _Life. No coroutine runs under it.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import selectors
import sys
import tempfile
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

import aiofastnet

from informer._model.errors import ConfigError
from informer._runtime import fork, greenlets
from informer._runtime.threads import OwnThread, endings
from informer._runtime.waiting import Bell

T = TypeVar("T")

# What a forked child has inherited. If it were collected, it would close the parent's connections.
_inherited: list[object] = []


class _Exit(Exception):
    """Carries a SystemExit or a KeyboardInterrupt out of a task. asyncio would end the loop for either."""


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

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self.done = False
        self.task: asyncio.Task[T] | None = None
        self._loop = loop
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
        if self._loop is None:
            return
        with suppress(RuntimeError):  # the loop has ended, and the Job with it
            self._loop.call_soon_threadsafe(cancel_task)

    def block(self) -> T:
        try:
            bell = Bell()
            self._wake = bell.ring
            while not self.done:
                bell.wait_until()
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
            with suppress(RuntimeError):  # the caller's loop was closed under it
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
        outcomes, self._outcome = [self._outcome], None  # an error's traceback must not lead back to itself
        try:
            return outcomes.pop()()  # type: ignore[misc]  # it is set once the Job is done
        except _Exit as carrier:
            raise carrier.args[0] from None


class _Life:
    """One life of a LoopThread's thread and loop."""

    def __init__(self, name: str, on_death: Callable[[_Life], None]) -> None:
        self.is_greenlet = greenlets.is_patched()
        self.users: set[object] = set()
        self.shared: dict[Callable[[], Any], Any] = {}
        self.selector = selectors.DefaultSelector()
        self.loop = asyncio.SelectorEventLoop(self.selector)
        self._claim = threading.Lock()  # whoever takes it closes the loop
        try:
            # As on a thread that renews Leases, a blocked log handler must not hold up all the others' work.
            self.thread = OwnThread(
                name, self._run, lambda error: on_death(self), fills_cache=True, cannot_wait=True
            )
        except BaseException:
            if self._claim.acquire(blocking=False):
                self.loop.close()
            else:  # a Ctrl-C, when the thread had already begun
                self.loop.call_soon_threadsafe(self.loop.stop)
            raise

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            # aiofastnet keeps the GIL while it decrypts, but each of its handshakes writes a temporary file.
            # In a container with no writable folder, asyncio's own TLS has to do.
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
        self._current: _Life | None = None
        self._ending: list[OwnThread] = []
        fork.tell(self)

    def after_fork(self) -> None:
        if (life := self._current) is not None:
            _inherited.append(life)
            # The kernel's list of watched sockets is shared with the parent.
            if fileno := getattr(life.selector, "fileno", None):
                with suppress(OSError, ValueError):
                    replace_with_null(fileno())
        self._lock, self._current, self._ending = threading.Lock(), None, []

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Job[T]:
        """Raises RuntimeError if the thread has to be started, and cannot be."""
        if sys.is_finalizing():  # A `__del__` is calling. No other thread will run again.
            coroutine.close()
            refused: Job[T] = Job(None)
            refused.finish(_refuse_at_exit)
            return refused

        def begin() -> None:
            job.task = life.loop.create_task(_contained(coroutine))
            job.task.add_done_callback(end)

        def end(task: asyncio.Task[T]) -> None:
            coroutine.close()  # in case it was cancelled before its first step
            if not task.cancelled():
                task.exception()  # or asyncio would log it, if the caller has left
            self._leave(life, job)
            job.finish(task.result)

        with self._lock:
            try:
                if self._current is not None and self._current.is_greenlet != greenlets.is_patched():
                    self._leave_behind(self._current)
                life = self._current = self._current or _Life(self._name, self._abandon)
            except BaseException:
                coroutine.close()
                raise
            job: Job[T] = Job(life.loop)
            life.users.add(job)
            # An empty context, or a reflector would keep the fence of the reconcile that started it.
            life.loop.call_soon_threadsafe(begin, context=contextvars.Context())
        return job

    def _leave_behind(self, life: _Life) -> None:
        """gevent has patched since the thread began. It may only linger until its connections close."""
        if any(isinstance(each, Job) for each in life.users):
            raise ConfigError(
                "gevent has patched this process while an informer or a call was running: "
                "call monkey.patch_all() before starting any"
            )
        self._current = None

    def has_jobs(self) -> bool:
        with self._lock:
            return self._current is not None and any(isinstance(each, Job) for each in self._current.users)

    def is_ending(self) -> bool:
        """Whether a thread has lost its last user, and has yet to end."""
        if sys.is_finalizing():
            return False
        with self._lock:
            ending = list(self._ending)
        return any(thread.is_running() for thread in ending)

    # For code that runs on the loop

    def hold(self, user: object) -> Callable[[], None]:
        """Keep the loop running until the result is called."""
        life = self._life()
        with self._lock:
            life.users.add(user)
        return lambda: self._leave(life, user)

    def shared(self, make: Callable[[], T]) -> T:
        """The one result of `make` for this loop. Its `close`, if any, is called when the loop has ended."""
        shared = self._life().shared
        found: T = shared[make] if make in shared else shared.setdefault(make, make())
        return found

    def _life(self) -> _Life:
        assert self._current is not None  # the caller is one of its users
        return self._current

    def _leave(self, life: _Life, user: object) -> None:
        with self._lock:
            life.users.discard(user)
            if not life.users:
                life.loop.call_soon(life.loop.stop)
                if self._current is life:
                    self._current = None
                    self._ending = [*self._ending[-3:], life.thread]

    def _abandon(self, life: _Life) -> None:
        """The thread has died. Nobody may be left waiting for it."""

        def fail() -> Any:
            raise RuntimeError(f"the thread {self._name!r} has ended unasked: see the log")

        with self._lock:
            users = list(life.users)
            if self._current is life:
                self._current = None
        for user in users:
            if isinstance(user, Job):
                user.finish(fail)


def _refuse_at_exit() -> Any:
    raise RuntimeError("no request can be sent while Python is exiting: use atexit rather than __del__")


def replace_with_null(descriptor: int) -> None:
    """In a forked child: let go of what a descriptor shares with the parent, but keep its number in use."""
    with open(os.devnull, "rb") as null:
        os.dup2(null.fileno(), descriptor, inheritable=False)
