"""The life cycle that every part shares: factories, subscriptions, controllers, electors and clients.

1. A start either succeeds, or raises and leaves no thread behind.
2. A stop has two steps. `begin_stop()` asks everything to end, and never blocks. Then the caller waits until
   `is_running()` is false. A callback or an event loop must not block, so there a stop takes only step one.
3. A part that stops without being asked keeps the cause in its `error`, where `run()` and /readyz find it.
4. In a forked child, a part that was running counts as stopped, with an `error` that says why.

A Ctrl-C is put off until a start, or the first step of a stop, is complete.
"""

from __future__ import annotations

import atexit
import signal
import threading
import weakref
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Generic, Protocol, Self, TypeVar

from informer._model import validation
from informer._runtime import clock, fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import fall_silent, log
from informer._runtime.retry import Backoff, FailureTracker
from informer._runtime.threads import LibraryThread, endings, this_thread
from informer._runtime.waiting import Wait, Wakeup, on_event_loop

STOP_TIMEOUT = 30.0
_EXIT_TIMEOUT = 1.0
# A stop that is waiting for callbacks to end checks again at this interval, even if it was not notified. That
# is because an event loop that halts in the middle of a callback notifies nobody.
RECHECK_SECONDS = 0.25


class Stoppable(Protocol):
    def begin_stop(self) -> None:
        """Ask everything to end. This does not block, and may be called again."""

    def is_running(self) -> bool:
        """Whether a thread or a callback of this part has yet to end.

        The code that makes the answer false must notify the `endings` Notifier, which wakes a waiting stop.
        """


class Runnable:
    """The base of the public classes that work in `with` and in `async with`.

    A subclass defines `__exit__` as a call of its public `stop`, `cancel` or `close`. `async with` calls
    `__exit__` too. On an event loop that call only begins the stop, so `__aexit__` then awaits the end.
    """

    def __init__(self, part: Stoppable) -> None:
        self.__part = part

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *exc_info: object) -> None:
        """Stop the part."""

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__(*exc_info)
        await join_async(self.__part)


class Startable(Runnable):
    """A Runnable that does nothing until it is started. Entering its `with` starts it."""

    @abstractmethod
    def start(self) -> None:
        """Begin the part's work, and return without waiting for that work."""

    @abstractmethod
    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """End the part's work, and wait up to `timeout` seconds for its threads."""

    def __enter__(self) -> Self:
        try:
            self.start()
        except KeyboardInterrupt:  # The start may be complete, and `with` will not call __exit__.
            self.stop()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Put off the KeyboardInterrupt of a Ctrl-C until the block has ended.

    Otherwise the interrupt could come after a thread has been started, but before that thread has been
    recorded for `stop()` to find. The block must not wait for anything slow.
    """
    interrupts: list[int] = []
    is_deferring = False
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            # signal() raises ValueError off the main thread. Only the main thread gets a KeyboardInterrupt,
            # so there is then nothing to defer.
            with suppress(ValueError):
                signal.signal(signal.SIGINT, lambda number, frame: interrupts.append(number))
                is_deferring = True
        yield
    finally:
        if is_deferring:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupts:
            raise KeyboardInterrupt


def may_block() -> bool:
    return not this_thread.runs_callbacks and not on_event_loop()


def stop(part: Stoppable, timeout: float | None = STOP_TIMEOUT) -> None:
    """Begin to stop `part`, and wait up to `timeout` for its end if this thread may block."""
    validation.optional_seconds("timeout", timeout, zero=True)
    with interrupts_deferred():
        part.begin_stop()
    if may_block():
        join(part, timeout)
    else:
        this_thread.unawaited_stops.add(part)


async def stop_async(part: Stoppable) -> None:
    part.begin_stop()
    await join_async(part)


def join(part: Stoppable, timeout: float | None = STOP_TIMEOUT) -> None:
    if not _end_of(part, timeout).block():
        _give_up(part, timeout)


async def join_async(part: Stoppable) -> None:
    if not await _end_of(part, STOP_TIMEOUT).suspend():
        _give_up(part, STOP_TIMEOUT)


@contextmanager
def stopped_on_failure(part: Stoppable) -> Iterator[None]:
    """Stop `part` if the block raises. This undoes a start whose later steps fail."""
    try:
        yield
    except BaseException:
        stop(part)
        raise


def _end_of(part: Stoppable, timeout: float | None) -> Wait:
    return Wait(endings, lambda: not part.is_running(), timeout, lambda: clock.after(RECHECK_SECONDS))


def _give_up(part: Stoppable, timeout: float | None) -> None:
    log.warning("gave up waiting for a callback to end", stopping=repr(part), seconds=timeout)


_exit_lock = fork.lock()  # guards _to_stop_at_exit
_to_stop_at_exit: weakref.WeakSet[Stoppable] = weakref.WeakSet()


def stop_at_exit(part: Stoppable) -> None:
    """Have `part` stopped when Python exits. Every part that calls users' code on a thread needs this.

    Python aborts if it exits while a daemon thread is printing.
    """
    with _exit_lock:
        _to_stop_at_exit.add(part)


@atexit.register
def _stop_all_at_exit() -> None:
    with _exit_lock:
        parts = list(_to_stop_at_exit)
    for part in parts:
        part.begin_stop()
    Wait(endings, lambda: not any(part.is_running() for part in parts), _EXIT_TIMEOUT).block()
    fall_silent()


P = TypeVar("P", bound=Stoppable)


class RefCounted(Generic[P]):
    """A shared part that runs while any `hold()` block is open. The first starts it, and the last stops it.

    _lock guards `running` and _holders.
    """

    def __init__(self, start: Callable[[], P]) -> None:
        self._start = start
        self.after_fork()
        fork.register(self)

    def after_fork(self) -> None:
        self.running: P | None = None
        self._lock = threading.Lock()
        self._holders = 0

    @contextmanager
    def hold(self) -> Iterator[P]:
        """Keep the part running during the block. The last block to end stops the part, and waits for it."""
        part = self._add_holder()
        try:
            yield part
        finally:
            if self._remove_holder():
                part.begin_stop()
                join(part)

    @asynccontextmanager
    async def hold_async(self) -> AsyncIterator[P]:
        part = self._add_holder()
        try:
            yield part
        finally:
            if self._remove_holder():
                await stop_async(part)

    def _add_holder(self) -> P:
        with self._lock:
            part = self.running = self._start() if self.running is None else self.running
            self._holders += 1
        return part

    def _remove_holder(self) -> bool:
        """Returns True if no holder is left."""
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self.running = None
            return not self._holders


# A ControlLoop pauses after each call of its `sync` function, in proportion to how long the call took. So
# wake-ups are batched, and the loop does not use all the CPU.
_PAUSE_PER_SECOND_OF_WORK = 4.0
_LONGEST_PAUSE = 0.1


class ControlLoop:
    """A thread that calls a `sync` function whenever it is woken, and retries with backoff if that raises."""

    def __init__(self, activity: str, **log_fields: object) -> None:
        self.error: Exception | None = None  # what the latest call of `sync` raised, if anything
        self.cancel = CancelScope()
        self._log_fields = log_fields
        self._wakeup = Wakeup()
        self._failures = FailureTracker(activity, Backoff())
        self.wake = self._wakeup.wake

    def start(
        self,
        name: str,
        sync: Callable[[], float],
        held: ExitStack,
        on_death: Callable[[Exception], object],
        clean_up: Callable[[], object] = lambda: None,
    ) -> LibraryThread:
        """Start a thread that calls `sync` again and again, until `end()` is called.

        `sync` returns the moment by which it must be called again. When the thread ends, it calls `clean_up`
        and then exits the contexts in `held`. If the thread cannot start, those contexts stay in `held`.
        """
        taken_over = held.pop_all()

        def run() -> None:
            with taken_over:
                try:
                    self._run(sync)
                finally:
                    clean_up()

        try:
            return LibraryThread(name, run, on_death, fills_cache=True)
        except BaseException:
            held.push(taken_over)
            raise

    def _run(self, sync: Callable[[], float]) -> None:
        while not self.cancel.cancelled:
            began = clock.now()
            try:
                due, self.error = sync(), None
                self._failures.recovered(**self._log_fields)
            except Exception as error:
                if self.cancel.cancelled:
                    return
                due, self.error = clock.after(self._failures.failed(error, **self._log_fields)), error
            pause = min(_PAUSE_PER_SECOND_OF_WORK * (clock.now() - began), _LONGEST_PAUSE)
            self.cancel.wait(clock.after(pause))
            self._wakeup.wait_until(due)

    def end(self) -> None:
        self.cancel.cancel()
        self._wakeup.wake()
