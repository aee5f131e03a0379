"""An elector's two callbacks, each on a thread of its own so that it cannot hold up a renewal.

_lock guards the other fields.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable

from informer._runtime import clock
from informer._runtime.fence import Fence, current_fence
from informer._runtime.log import log
from informer._runtime.stopping import Part, unawaited
from informer._runtime.term import Term
from informer._runtime.threads import OwnThread
from informer._runtime.timers import Timers
from informer._runtime.watchdog import Watchdog

# on_started_leading may last the whole term, and need on_stopped_leading to end it.
_WAIT_FOR_STARTED = 0.25
_START_AGAIN = 0.25


class ElectionCallbacks:
    def __init__(self, lease: str, timers: Timers) -> None:
        self._lease = lease
        self._timers = timers
        self._lock = threading.Lock()
        self._unstarted: deque[tuple[Callable[[], object], Term | None]] = deque()
        self._threads: list[OwnThread] = []
        # What callbacks have asked to stop. From there a stop only begins, so we wait for it in their place.
        self._stopping: weakref.WeakSet[Part] = weakref.WeakSet()
        self._lacks_a_thread = False

    def started(self, callback: Callable[[], object] | None, term: Term) -> None:
        if callback is not None:
            self._unstarted.append((callback, term))
            self._start_threads()

    def stopped(self, callback: Callable[[], object] | None) -> None:
        if callback is not None:
            self._unstarted.append((callback, None))
            self._start_threads()

    def wait_also_for(self, parts: Iterable[Part]) -> None:
        with self._lock:
            self._stopping.update(parts)

    def is_running(self) -> bool:
        with self._lock:
            unstarted, threads = bool(self._unstarted), list(self._threads)
        if unstarted or any(thread.is_running() for thread in threads):
            return True
        with self._lock:  # read after the threads, which add to it as they end
            stopping = list(self._stopping)
        return any(part.is_running() for part in stopping)

    def _start_threads(self) -> None:
        with self._lock:
            try:
                while self._unstarted:
                    self._start(*self._unstarted[0])
                    self._unstarted.popleft()
                    self._lacks_a_thread = False
            except RuntimeError as error:
                if not self._lacks_a_thread:
                    log.warning(
                        "a leader election callback has no thread yet", lease=self._lease, error=str(error)
                    )
                self._lacks_a_thread = True
                self._timers.set(self._start_threads, clock.after(_START_AGAIN))

    def _start(self, callback: Callable[[], object], term: Term | None) -> None:
        earlier = [each for each in self._threads if each.is_running()]
        watchdog = Watchdog(self._timers, "on_stopped_leading", lease=self._lease)

        def call() -> None:
            if earlier:
                earlier[-1].join(_WAIT_FOR_STARTED if term is None else None)
            current_fence.set(Fence(term))  # with no term, as for on_stopped_leading, it refuses nothing
            try:
                if term is None:
                    watchdog.start()
                if term is None or term.active:
                    callback()
            except BaseException:
                log.exception("a leader election callback failed", lease=self._lease)
            watchdog.stop()
            self.wait_also_for(unawaited.parts)

        self._threads = [*earlier, OwnThread("elector callback", call)]
