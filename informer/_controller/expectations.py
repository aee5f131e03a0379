"""Keeps a key from its next reconcile until the caches show what its last one wrote.

A waiting key is simply not given back to the queue, so it takes no worker. So is one whose namespace is
joining or leaving a cache. _lock guards _held and _parked.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from informer._controller.work import Work
from informer._delivery.cache import AnyCache
from informer._runtime import clock, fork
from informer._runtime.log import log
from informer._watch.awaited import AwaitedWrite, CatchUpRequest, Purpose, Ticket

MAX_WAIT = 30.0


@dataclass
class _Expectation:
    cache: AnyCache
    request: CatchUpRequest
    is_met: Ticket


@dataclass
class _Held:
    expectations: deque[_Expectation]  # to be met in this order
    deadline: float


class Expectations:
    def __init__(
        self,
        controller: str,
        caches: Callable[[], list[AnyCache]],
        release: Callable[[str], None],
        wake: Callable[[], None],
    ) -> None:
        """`wake` asks for a `sweep`."""
        self._controller = controller
        self._caches = caches
        self._release = release
        self._wake = wake
        self._lock = fork.lock()
        self._held: dict[str, _Held] = {}
        self._parked: dict[str, tuple[list[str], float]] = {}  # by namespace: its keys, and when to warn
        self._warned_of_a_slow_list = False

    def hold(self, work: Work) -> None:
        if not work.writes and not work.unanswered:
            self._release(work.key)
            return
        expectations: deque[_Expectation] = deque()
        caches = self._caches()
        for write in work.writes:
            awaited = AwaitedWrite(write.resource, write.object, gone=write.gone)
            expectations += (
                _Expectation(each, awaited.request, functools.partial(each.has_seen, awaited))
                for each in caches
            )
        for resource, namespace in work.unanswered:
            request = CatchUpRequest(Purpose.FAILED_WRITE, resource, namespace)
            expectations += (_Expectation(each, request, each.catch_up(request)) for each in caches)
        work.writes.clear()
        if _are_met(expectations):
            self._release(work.key)
            return
        with self._lock:
            self._held[work.key] = _Held(expectations, clock.after(MAX_WAIT))
        self._wake()

    def park_if_unsettled(self, key: str) -> bool:
        namespace = key.rpartition("/")[0]
        if self._is_settled(namespace):
            return False
        with self._lock:
            self._parked.setdefault(namespace, ([], clock.after(MAX_WAIT)))[0].append(key)
        self._wake()
        return True

    def on_change(self) -> None:
        if self._held:
            self._wake()

    def on_state_change(self) -> None:
        if self._parked:
            self._wake()

    def sweep(self, requeue: Callable[[str], None]) -> float:
        """Release the keys that need wait no longer. Returns when the next sweep is due at the latest."""
        with self._lock:
            held, parked = list(self._held.items()), list(self._parked)
        moments = [self._look_at_held(key, each) for key, each in held]
        moments += [self._look_at_parked(namespace, requeue) for namespace in parked]
        return min(moments, default=math.inf)

    def _look_at_held(self, key: str, held: _Held) -> float:
        if not _are_met(held.expectations):
            if clock.now() < held.deadline:
                return held.deadline
            first = held.expectations[0]
            # To go on without a list that is on its way would be to create every child again.
            if first.cache.is_joining(first.request):
                if not self._warned_of_a_slow_list:
                    self._warn(
                        "a key waits for the first list of a kind that it wrote to", first.cache, key=key
                    )
                self._warned_of_a_slow_list, held.deadline = True, clock.after(MAX_WAIT)
                return held.deadline
            self._warn(
                "the cache does not show a reconcile's writes yet; going on without them",
                first.cache,
                key=key,
            )
        with self._lock:
            del self._held[key]
        self._release(key)
        return math.inf

    def _look_at_parked(self, namespace: str, requeue: Callable[[str], None]) -> float:
        settled = self._is_settled(namespace)
        with self._lock:
            keys, warn_at = self._parked.pop(namespace) if settled else self._parked[namespace]
            overdue = clock.now() >= warn_at
            if not settled:
                self._parked[namespace] = keys, math.inf if overdue else warn_at
        if settled:
            for key in keys:
                requeue(key)
        elif overdue:
            for cache in self._caches():
                if not cache.scope.is_settled_in(namespace):
                    self._warn("keys wait until their namespace can be listed", cache, namespace=namespace)
        return math.inf if settled or overdue else warn_at

    def _is_settled(self, namespace: str) -> bool:
        for cache in self._caches() if namespace else ():  # noqa: SIM110 - all() is slower, on a hot path
            if not cache.scope.is_settled_in(namespace):
                return False
        return True

    def _warn(self, message: str, cache: AnyCache, **fields: str) -> None:
        log.warning(
            message, controller=self._controller, **fields, resource=cache.scope.name, seconds=MAX_WAIT
        )


def _are_met(expectations: deque[_Expectation]) -> bool:
    while expectations and expectations[0].is_met():
        expectations.popleft()
    return not expectations
