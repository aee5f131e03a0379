"""A few threads that make a replica's requests side by side.

One after another, the renewals of 256 shards could take longer than a Term lasts: on a distant server, or
beside workers that compute and so keep the interpreter to themselves.
"""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence

from informer._runtime.threads import OwnThread

_THREADS = 4


class Crew:
    def __init__(self, name: str) -> None:
        """Raises RuntimeError, and leaves nothing running, if it cannot have its threads."""
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._threads: list[OwnThread] = []
        try:
            for _ in range(_THREADS):
                self._threads.append(OwnThread(name, self._work, cannot_wait=True))
        except BaseException:
            self.close()
            raise

    def run_all(self, jobs: Sequence[Callable[[], None]]) -> None:
        """For one thread. What a job raises is raised here, once all have ended."""
        for job in jobs:
            self._jobs.put(job)
        for error in [self._outcomes.get() for _ in jobs]:
            if error is not None:
                raise error

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except BaseException as error:
                self._outcomes.put(error)
            else:
                self._outcomes.put(None)
