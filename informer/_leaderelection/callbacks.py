"""The users' functions that an elector calls. They run on other threads, so they cannot delay a renewal."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from informer._runtime import clock
from informer._runtime.leadership import NonBlockingSubscriber
from informer._runtime.log import log
from informer._runtime.runnable import Stoppable
from informer._runtime.term import Fence, Term, current_fence
from informer._runtime.threads import Executor, LibraryThread, this_thread
from informer._runtime.timers import Timers, Watchdog

Callback: TypeAlias = Callable[[], object]
Subscriber: TypeAlias = Callable[[Term | None], None]

# on_stopped_leading waits only this long for on_started_leading to return. The wait must be short, because
# on_started_leading may run until on_stopped_leading tells it to end.
_WAIT_FOR_ON_STARTED = 0.25
# If the system cannot start a thread for a callback, the start is tried again after this many seconds.
_RETRY_START_AFTER = 0.25


class CallbackThreads:
    """Calls on_started_leading and on_stopped_leading in order, each on a new thread.

    _lock guards _threads, _stopping, _lacks_a_thread, and removals from _unstarted.
    """

    def __init__(self, lease_key: str, timers: Timers) -> None:
        self._lease_key = lease_key
        self._timers = timers
        self._lock = threading.Lock()
        self._unstarted: deque[tuple[Callback, Term | None]] = deque()
        self._threads: list[LibraryThread] = []
        # The parts, such as controllers, that a callback has asked to stop. A stop() in a callback does not
        # wait for the part to end, so `is_running` counts these parts as work of that callback.
        self._stopping: weakref.WeakSet[Stoppable] = weakref.WeakSet()
        self._lacks_a_thread = False

    def call(self, callback: Callback | None, term: Term | None) -> None:
        """Have `callback` called on a new thread.

        `term` is the new Term for on_started_leading, and None for on_stopped_leading.
        """
        if callback is not None:
            self._unstarted.append((callback, term))
            self._start_threads()

    def also_wait_for(self, parts: Iterable[Stoppable]) -> None:
        """Keep `is_running` true until these parts have stopped too."""
        with self._lock:
            self._stopping.update(parts)

    def is_running(self) -> bool:
        with self._lock:
            has_unstarted, threads = bool(self._unstarted), list(self._threads)
        if has_unstarted or any(thread.is_running() for thread in threads):
            return True
        # Read _stopping only after the threads have ended, because each thread adds to it as it ends.
        with self._lock:
            stopping = list(self._stopping)
        return any(part.is_running() for part in stopping)

    def _start_threads(self) -> None:
        with self._lock:
            try:
                while self._unstarted:
                    self._start_thread(*self._unstarted[0])
                    self._unstarted.popleft()
                    self._lacks_a_thread = False
            except RuntimeError as error:
                if not self._lacks_a_thread:
                    fields = {"lease": self._lease_key, "error": str(error)}
                    log.warning("a leader election callback has no thread yet", **fields)
                self._lacks_a_thread = True
                self._timers.set(self._start_threads, clock.after(_RETRY_START_AFTER))

    def _start_thread(self, callback: Callback, term: Term | None) -> None:
        """`term` is None for on_stopped_leading. on_started_leading is skipped if its Term is over by now."""
        earlier = [thread for thread in self._threads if thread.is_running()]
        watchdog = Watchdog(self._timers, "on_stopped_leading", lease=self._lease_key)

        def run() -> None:
            if earlier:
                earlier[-1].join(_WAIT_FOR_ON_STARTED if term is None else None)
            # The Fence refuses the callback's writes once `term` is over. With no Term it refuses nothing.
            current_fence.set(Fence(term))
            try:
                if term is None:
                    watchdog.start()
                if term is None or term.active:
                    callback()
            except BaseException:
                log.exception("a leader election callback failed", lease=self._lease_key)
            watchdog.stop()
            self.also_wait_for(this_thread.unawaited_stops)

        self._threads = [*earlier, LibraryThread("elector callback", run)]


class Subscribers:
    """The functions that were given to `LeaderElector.subscribe`.

    There is no lock, because each use of the dict is a single atomic step.
    """

    def __init__(self, lease_key: str) -> None:
        self._lease_key = lease_key
        self._by_token: dict[object, Subscriber] = {}
        self._executor = Executor("elector subscribers", 1)

    def add(self, subscriber: Subscriber) -> Callable[[], None]:
        """Returns the function that removes the subscriber."""
        token = object()
        self._by_token[token] = subscriber

        def remove() -> None:
            self._by_token.pop(token, None)

        return remove

    def notify(self, term: Term | None) -> None:
        """Call the library's own subscribers on this thread, and those of users on another thread."""
        subscribers = self._by_token.copy().values()
        self._call([each for each in subscribers if isinstance(each, NonBlockingSubscriber)], term)
        if may_block := [each for each in subscribers if not isinstance(each, NonBlockingSubscriber)]:
            self._executor.hand_off(lambda: self._call(may_block, term))

    def is_running(self) -> bool:
        return self._executor.is_running()

    def _call(self, subscribers: Sequence[Subscriber], term: Term | None) -> None:
        for subscriber in subscribers:
            try:
                subscriber(term)
            except BaseException:
                log.exception("a subscriber to leadership failed", lease=self._lease_key)
