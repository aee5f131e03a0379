"""The library's own threads. None ends unasked without saying so."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from informer._model.errors import InformerError
from informer._runtime import fork
from informer._runtime.log import log
from informer._runtime.waiting import Notifier

# Told whenever a thread or a task of ours ends, so that a stop can wait without polling.
endings = Notifier()


class _Role(threading.local):
    # Set where user code is called back. A stop from there must not wait: it might wait for itself.
    calls_back = False
    # Set on a thread that fills a cache. It must not wait for a cache: that might be its own.
    fills_cache = False

    def after_fork(self) -> None:
        self.calls_back = self.fills_cache = False


role = _Role()
fork.tell(role)


class OwnThread:
    """A daemon thread, started at once. Raises RuntimeError if the system has none to give.

    Should `target` raise, that is logged, and `on_death` is given an error to show in its owner's status.
    """

    def __init__(
        self,
        name: str,
        target: Callable[[], object],
        on_death: Callable[[Exception], object] | None = None,
        *,
        fills_cache: bool = False,
    ) -> None:
        def run() -> None:
            role.calls_back, role.fills_cache = True, fills_cache
            try:
                target()
            except BaseException as error:
                if on_death is not None:
                    on_death(InformerError(f"the thread {name!r} ended with {type(error).__name__}"))
                log.error("a thread of the library has ended unasked", thread=name, exc_info=error)
            finally:
                self._finished = True
                endings.notify()

        self._finished = False
        self._thread = threading.Thread(target=run, name=f"informer {name}", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def is_running(self) -> bool:
        """False on the thread itself, which could never see its own end."""
        if self.is_current:
            return False
        if self._finished:
            self._thread.join()  # it has only a few instructions left
        return self._thread.is_alive()

    def join(self, timeout: float | None = None) -> None:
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
