"""StaleGate: keeps a key from being reconciled on a cache that is known to be stale.

A part of a cache is stale from the moment that its list or watch fails until it has caught up with the
server again. Which keys wait depends on the part:

    all namespaces of a kind    every key
    one namespace               that namespace's keys, cluster-scoped keys, and the mapped keys
    a kind that a set skips     only the mapped keys, if the set found the kind by discovery

The mapped keys are the keys to which the part's cached objects lead, through `owns`, `watches` or
`references`. They are computed again when a key changes, since its object may have gained or dropped a
reference. The keys of a namespace also wait while that namespace is joining or leaving a cache.

A waiting key is not given back to the queue, so it takes no worker.

_lock guards _parked, _warned, and the replacing of _stale. No user code runs under it. _mapping_lock lets one
worker at a time compute the mapped keys, which runs the user's `to_keys`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from informer._cache.shared_cache import AnyCache, StalePart
from informer._controller.sources import Source
from informer._model.delta import ADDED, Cause, Delta
from informer._model.object import Object
from informer._runtime import clock, fork
from informer._runtime.log import log, log_user_error

_WARN_AFTER = 30.0


@dataclass(eq=False)
class _StaleEntry:
    """One stale part of one cache, for as long as it stays stale."""

    cache: AnyCache
    part: StalePart
    objects: list[Object] = field(default_factory=list)  # a copy of what the cache holds of that part
    must_copy_objects: bool = True
    mapped_keys: set[str] = field(default_factory=set)
    unmappable: set[str] = field(default_factory=set)  # the objects for which a failure of to_keys was logged


class StaleGate:
    def __init__(
        self,
        controller: str,
        sources: list[Source],
        caches: Callable[[], list[AnyCache]],
        wake: Callable[[], None],
    ) -> None:
        """`wake` asks for a call of `sweep`."""
        self._controller = controller
        self._sources = sources
        self._caches = caches
        self._wake = wake
        self._lock = fork.lock()
        self._mapping_lock = fork.lock()
        self._stale: list[_StaleEntry] = []
        # Each change of a cache's state makes a new token. _stale is up to date while these two are the same.
        self._latest_state, self._examined_state = object(), object()
        self._mapped_state: object = None  # the token for which the mapped keys were last computed
        self._changed_keys: set[str] = set()  # queued since that computation, which may be wrong for them
        self._parked: dict[str, float] = {}  # each waiting key, and when it began to wait
        self._warned: set[tuple[str, str | None]] = set()

    def on_state_change(self) -> None:
        self._latest_state = object()
        if self._parked:
            self._wake()

    def note(self, cache: AnyCache, delta: Delta, keys: Sequence[str]) -> None:
        """Note that `delta` has changed `cache`, so that the mapping is computed again for `keys`.

        Call this before queueing those keys.
        """
        for stale in self._stale_now():
            if stale.cache is cache and stale.part.covers(delta.object):
                stale.must_copy_objects = True
            self._changed_keys.update(keys)
            if any(key in self._parked and key in stale.mapped_keys for key in keys):
                self._wake()

    def holds(self, key: str) -> bool:
        """Whether the key must wait, going by the mapped keys that are known. This runs no user code."""
        return self._obstacle(key) is not None

    def is_stale_in(self, cache: AnyCache, namespace: str) -> bool:
        """Whether the watch that `cache` has for this one namespace is stale."""
        return any(each.cache is cache and each.part.namespace == namespace for each in self._stale_now())

    def park_if_held(self, key: str) -> bool:
        """Keep a key that a worker has taken from the queue, if it must wait. Returns whether it was kept."""
        if self._obstacle(key, by_mapping=False) is None:
            if not self._stale:
                return False
            self._find_mapped_keys(key)
            if not self.holds(key):
                return False
        with self._lock:
            self._parked[key] = clock.now()
        self._wake()
        return True

    def sweep(self, requeue: Callable[[str], None]) -> float:
        """Requeue the keys that need wait no longer. Returns when the next sweep is due at the latest."""
        with self._lock:
            parked = list(self._parked.items())
        due, overdue = math.inf, {}
        for key, since in parked:
            # A key that has changed goes back to a worker, which finds out whether it is still mapped.
            if (obstacle := self._obstacle(key, by_mapping=key not in self._changed_keys)) is None:
                with self._lock:
                    del self._parked[key]
                requeue(key)
            elif clock.now() < since + _WARN_AFTER:
                due = min(due, since + _WARN_AFTER)
            else:
                overdue[obstacle.kind, obstacle.namespace] = obstacle
        with self._lock:
            warned, self._warned = self._warned, set(overdue)
        for place in overdue.keys() - warned:
            self._warn(overdue[place])
        return due

    def why_waiting(self) -> str | None:
        """A sentence on what the longest-waiting key is waiting for. None if no key waits."""
        with self._lock:
            key = next(iter(self._parked), None)
        obstacle = None if key is None else self._obstacle(key)
        return obstacle and f"{key} waits for the informer of {obstacle.kind}: {obstacle.reason}"

    def _obstacle(self, key: str, *, by_mapping: bool = True) -> StalePart | None:
        namespace = key.rpartition("/")[0]
        for stale in self._stale_now():
            if stale.part.affects(namespace) or (by_mapping and key in stale.mapped_keys):
                return stale.part
        if namespace:
            for cache in self._caches():
                if not cache.scope.is_settled_in(namespace):
                    return StalePart(cache.scope.name, None, namespace, "the namespace is joining or leaving")
        return None

    def _stale_now(self) -> list[_StaleEntry]:
        if self._examined_state is not self._latest_state:
            with self._lock:
                if self._examined_state is not (latest := self._latest_state):
                    self._examine_caches()
                    self._examined_state = latest
        return self._stale

    def _examine_caches(self) -> None:
        before = {(each.cache, each.part.kind, each.part.namespace): each for each in self._stale}
        found = []
        for cache in self._caches():
            for part in cache.scope.stale_parts():
                stale = before.get((cache, part.kind, part.namespace)) or _StaleEntry(cache, part)
                stale.part = part
                found.append(stale)
        self._stale = found
        if not found:
            self._changed_keys.clear()

    def _find_mapped_keys(self, key: str) -> None:
        """Compute the mapped keys of every stale part, unless the last result still holds for `key`.

        The mapping can depend on the key's own object, so a change to that object makes the result out of
        date.
        """
        with self._mapping_lock:
            if self._mapped_state is self._examined_state and key not in self._changed_keys:
                return
            self._mapped_state, self._changed_keys = self._examined_state, set()
            for stale in self._stale:
                sources = [each for each in self._sources if each.cache is stale.cache and not each.is_own]
                stale.mapped_keys = {each for source in sources for each in self._map(stale, source)}
        if self._parked:
            self._wake()

    def _map(self, stale: _StaleEntry, source: Source) -> list[str]:
        if stale.must_copy_objects:
            stale.must_copy_objects = False
            stale.objects = list(filter(stale.part.covers, stale.cache.store.snapshot()))
        keys: list[str] = []
        for obj in stale.objects:
            try:
                keys += source.keys_of(Delta(ADDED, obj, None, Cause.REPLAY))
            except BaseException:
                if obj.key not in stale.unmappable:
                    stale.unmappable.add(obj.key)
                    log_user_error("to_keys failed", controller=self._controller, key=obj.key)
        return keys

    def _warn(self, part: StalePart) -> None:
        log.warning(
            "keys wait until an informer has caught up with the server",
            controller=self._controller,
            resource=part.kind,
            **({"namespace": part.namespace} if part.namespace else {}),
            reason=part.reason,
            seconds=_WARN_AFTER,
        )
