"""Keeps a key from its next reconcile until the caches show what its last one wrote.

A waiting key is simply not given back to the queue, so it takes no worker. _lock guards _held.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from informer._controller.work import Work
from informer._informers.informer import Informer
from informer._runtime.log import log
from informer._runtime.waiting import Bell

MAX_WAIT = 30.0


class Expectations:
    def __init__(self, controller: str, release: Callable[[str], None]) -> None:
        self.bell = Bell()
        self._controller = controller
        self._release = release
        self._lock = threading.Lock()
        self._held: dict[str, tuple[deque[Callable[[], bool]], float]] = {}

    def hold(self, work: Work, informers: Callable[[], list[Informer]]) -> None:
        tests: deque[Callable[[], bool]] = deque()  # to be passed in this order
        for informer in informers() if work.writes or work.unanswered else ():
            name = str(informer._kind)
            if name in work.unanswered:
                tests.append(informer._catch_up())
            for kind, obj, gone in work.writes:
                if kind == name:
                    tests.append(informer._shows(obj, obj.key, gone=gone))
        work.writes.clear()
        if all(shown() for shown in tests):
            self._release(work.key)
            return
        with self._lock:
            self._held[work.key] = tests, time.monotonic() + MAX_WAIT
        self.bell.ring()

    def on_change(self) -> None:
        if self._held:
            self.bell.ring()

    def sweep(self) -> float | None:
        """Release the keys that need wait no longer. Returns the time until one must be, if any is left."""
        with self._lock:
            held = list(self._held.items())
        soonest = None
        for key, (tests, deadline) in held:
            while tests and tests[0]():
                tests.popleft()
            left = deadline - time.monotonic()
            if tests and left > 0:
                soonest = left if soonest is None else soonest
                continue
            if tests:
                log.warning(
                    "the cache does not show a reconcile's writes yet; going on without them",
                    controller=self._controller,
                    key=key,
                    seconds=MAX_WAIT,
                )
            with self._lock:
                del self._held[key]
            self._release(key)
        return soonest
