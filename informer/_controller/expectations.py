"""Keeps a key from its next reconcile until the caches show what its last one wrote.

A waiting key is simply not given back to the queue, so it takes no worker. If a write has not shown after
MAX_WAIT, the cache is made to catch up with the server, and the key waits until the write shows or the
catch-up ends. A reconcile that ran before then would create its children a second time.

_lock guards _held.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, Purpose
from informer._cache.shared_cache import AnyCache
from informer._controller.work import Work
from informer._runtime import clock, fork
from informer._runtime.log import log
from informer._runtime.retry import WarningLimiter

MAX_WAIT = 30.0


@dataclass
class _Expectation:
    cache: AnyCache
    request: CatchUpRequest
    is_met: DoneCheck
    write: str  # names the write for people


@dataclass
class _Held:
    expectations: deque[_Expectation]  # to be met in this order
    catch_up_at: float


class Expectations:
    def __init__(
        self,
        controller: str,
        caches: Callable[[str | None], list[AnyCache]],
        release: Callable[[str], None],
        wake: Callable[[], None],
    ) -> None:
        """`caches` returns the controller's caches that hold objects of the cluster with the given name.

        `release` lets a key be reconciled again. `wake` asks the owner to call `sweep` soon.
        """
        self._controller = controller
        self._caches = caches
        self._release = release
        self._wake = wake
        self._lock = fork.lock()
        self._held: dict[str, _Held] = {}
        self._warnings = WarningLimiter()

    def hold(self, work: Work) -> None:
        """Release the key of a finished reconcile, now or once every cache shows its writes."""
        if not work.writes and not work.unanswered and not work.writes_elsewhere:
            self._release(work.key)
            return
        expectations: deque[_Expectation] = deque()
        caches = self._caches(work.cluster)
        writes = [(write, caches) for write in work.writes]
        # A write to another server can be matched with a cache only by the name of its cluster.
        writes += [
            (write, self._caches(write.object.cluster))
            for write in work.writes_elsewhere
            if write.object.cluster not in (None, work.cluster)
        ]
        for write, showing in writes:
            awaited = AwaitedWrite(write.resource, write.object, gone=write.gone)
            name = f"write to {write.resource.kind} {write.object.key}"
            expectations += (
                _Expectation(each, awaited.request, functools.partial(each.has_seen, awaited), name)
                for each in showing
            )
        for resource, namespace in work.unanswered:
            request = CatchUpRequest(Purpose.FAILED_WRITE, resource, namespace, work.cluster)
            name = f"create of a {resource.kind}, which got no reply"
            expectations += (_Expectation(each, request, each.catch_up(request), name) for each in caches)
        work.writes.clear()
        work.writes_elsewhere.clear()
        if _are_met(expectations):
            self._release(work.key)
            return
        with self._lock:
            self._held[work.key] = _Held(expectations, clock.after(MAX_WAIT))
        self._wake()

    def why_held(self, key: str) -> str | None:
        """Say which write `key` is waiting for, or return None if it waits for none. This takes no lock."""
        try:
            first = self._held[key].expectations[0]
        except LookupError:
            return None
        return f"it waits for the informer of {first.cache.scope.name} to show its {first.write}"

    def on_change(self) -> None:
        if self._held:
            self._wake()

    def sweep(self) -> float:
        """Release the keys whose writes the caches now show. Returns the moment for the next call."""
        with self._lock:
            held = list(self._held.items())
        return min((self._look_at(key, each) for key, each in held), default=math.inf)

    def _look_at(self, key: str, held: _Held) -> float:
        if clock.now() >= held.catch_up_at and not _are_met(held.expectations):
            held.catch_up_at = math.inf
            self._warn(key, held.expectations[0].cache)
        if not _are_met(held.expectations, or_caught_up=held.catch_up_at == math.inf):
            return held.catch_up_at
        with self._lock:
            del self._held[key]
        self._release(key)
        return math.inf

    def _warn(self, key: str, cache: AnyCache) -> None:
        if self._warnings.allows():
            log.warning(
                "the cache does not show a reconcile's writes yet; the key waits until it has caught up",
                controller=self._controller,
                key=key,
                resource=cache.scope.name,
                seconds=MAX_WAIT,
            )


def _are_met(expectations: deque[_Expectation], *, or_caught_up: bool = False) -> bool:
    """Remove the expectations that are met, in order, and return whether none is left.

    With `or_caught_up`, a cache that has caught up with the server also counts. A restore from a backup may
    have undone a write, and then that write would never show.
    """
    while expectations:
        first = expectations[0]
        if not first.is_met() and not (or_caught_up and first.cache.catch_up(first.request)()):
            return False
        expectations.popleft()
    return True
