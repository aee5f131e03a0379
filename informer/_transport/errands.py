"""Work that would block an event loop: a login, a TLS context, a first import, looking up a name.

All who want the same thing at the same time share one thread, whichever loops they are on. The loop's own
executor is not used: the program may have filled it, and a login can take minutes.

_lock guards _running and each errand's `waiters`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from informer._runtime import fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.threads import Executor, Future
from informer._runtime.waiting import on_event_loop

T = TypeVar("T")


@dataclass
class _Errand:
    executor: Executor
    future: Future[Any]
    cancel: CancelScope
    waiters: int = 0


class Errands:
    def __init__(self) -> None:
        self._lock = fork.lock()
        self._running: dict[Hashable, _Errand] = {}
        fork.register(self)

    def after_fork(self) -> None:
        self._running = {}

    async def run(self, name: str, key: Hashable, work: Callable[[CancelScope], T]) -> T:
        """It goes on if its waiters leave, or requests with short timeouts would never see a login finish."""
        key = (name, key)
        with self._lock:
            errand = self._running.get(key)
            if errand is None or errand.future.done:
                executor, cancel = Executor(name), CancelScope()
                errand = self._running[key] = _Errand(
                    executor, executor.submit_or_run(lambda: work(cancel)), cancel
                )
            errand.waiters += 1
        try:
            await errand.future.wait().suspend()
        finally:
            with self._lock:
                errand.waiters -= 1
                if errand.future.done and self._running.get(key) is errand:
                    del self._running[key]
        if errand.future.error is not None:
            raise copy.copy(errand.future.error)  # so that each waiter has a traceback of its own
        result: T = errand.future.result()
        return result

    def abandon(self) -> None:
        """Tell those that nobody waits for to end."""
        with self._lock:
            unwanted = [
                self._running.pop(key) for key, each in list(self._running.items()) if not each.waiters
            ]
        for errand in unwanted:
            errand.cancel.cancel()
            if not on_event_loop():
                errand.executor.close(0.5)
