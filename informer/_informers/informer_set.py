"""InformerSet: the public front of a cache over several kinds."""

from __future__ import annotations

import builtins

from informer._cache.shared_cache import SharedCache
from informer._cache.view import CacheView
from informer._informers.for_each import ForEach, Setup
from informer._informers.many_kinds import ManyKinds
from informer._model import validation
from informer._model.resource import Resource
from informer._runtime.runnable import STOP_TIMEOUT, Runnable, stop
from informer._runtime.waiting import running_loop


class InformerSet(CacheView, Runnable):
    """The informers of several kinds, which follows installs, uninstalls and changes of version.

    Reads, indexes and handlers cover all its kinds. Get one from `InformerFactory.informer_set`.
    """

    _cache: SharedCache[ManyKinds]

    def __init__(self, cache: SharedCache[ManyKinds]) -> None:
        super().__init__(cache)
        self._cache = cache

    @property
    def resources(self) -> builtins.list[Resource]:
        """The kinds whose objects are in the set now."""
        return sorted((informer.resource for informer in self._cache.scope.informers()), key=str)

    @property
    def skipped(self) -> dict[str, str]:
        """The kinds that match but cannot be read now, by full name, with the reason. Each is retried."""
        return {str(name): reason for name, reason in self._cache.skipped.items()}

    def for_each(self, setup: Setup) -> None:
        """Call `setup(informer)` for each kind, now and later, and enter the context that it returns.

        When the kind goes, its last deletes are delivered and the context is exited. Each kind has a thread
        for this, but an `async def` setup or an async context runs on the loop that called `for_each`. A
        `setup` that raises is logged and tried again.
        """
        if not callable(setup):
            raise TypeError("setup is a function from an Informer to a context manager")
        if validation.is_async(setup) and running_loop() is None:
            raise TypeError("an async setup runs on the loop that calls for_each: call it from a coroutine")
        self._cache.check_running()
        self._cache.scope.for_each(ForEach(setup, running_loop()))

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Exit the contexts, cancel the set's handlers, and stop the informers that nobody else holds."""
        stop(self._cache, timeout)

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
