"""StaleGate: keeps a key from being reconciled on a cache that is known to be stale.

A part of a cache is stale from the moment that its list or watch fails until it has caught up with the
server again. Which keys wait depends on the part:

    all namespaces of a kind    every key
    one namespace               that namespace's keys, cluster-scoped keys, and the mapped keys
    a skipped kind              only the mapped keys, if an InformerSet found the kind by discovery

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

from informer._cache.shared_cache import JOINING, AnyCache, StalePart
from informer._controller.results import name_errors
from informer._controller.sources import Source
from informer._model.delta import ADDED, Cause, Delta
from informer._model.errors import InformerError
from informer._model.object import Object
from informer._runtime import clock, fork
from informer._runtime.log import log, log_user_error

_WARN_AFTER = 30.0
_UNSETTLED = "the namespace is joining or leaving"


def name_fault(cache: AnyCache, part: StalePart | None = None) -> str | None:
    """Say how the lists and watches of `cache`, or of one part of it, are failing. None if they work.

    The errors are named and not quoted, since a reply of the server or of a proxy can hold a secret.
    """
    errors = [
        each.error
        for each in (cache.failing() if part is None else cache.statuses(skipped=True))
        if each.error is not None
        and (part is None or each.is_auxiliary or (each.kind, each.namespace) == (part.kind, part.namespace))
    ]
    if errors and type(errors[0]) is InformerError:  # The library has written this text itself.
        return str(errors[0])
    return f"its requests fail with {name_errors(errors)}" if errors else None


@dataclass(eq=False)
class _StaleEntry:
    """One stale part of one cache, such as one kind in one namespace, for as long as it stays stale."""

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
        """`wake` asks the owner to call `sweep` soon."""
        self._controller = controller
        self._sources = sources
        self._caches = caches
        self._wake = wake
        self._lock = fork.lock()
        self._mapping_lock = fork.lock()
        self._stale: list[_StaleEntry] = []
        # Each change of a cache's state puts a new object into _latest_state. _examined_state is the one for
        # which _stale was computed, so _stale is up to date while the two are the same.
        self._latest_state, self._examined_state = object(), object()
        # The latest state in which no key could be held: nothing was stale, and no namespace could join.
        self._clear_state: object = None
        # The value of _examined_state when the stale objects were last mapped to keys.
        self._mapped_state: object = None
        # The keys that were queued since that mapping, which may be out of date for them.
        self._changed_keys: set[str] = set()
        self._parked: dict[str, float] = {}  # each waiting key, and when it began to wait
        self._warned: set[tuple[str, str | None]] = set()

    def on_state_change(self) -> None:
        self._latest_state = object()
        if self._parked:
            self._wake()

    def note(self, cache: AnyCache, delta: Delta, keys: Sequence[str]) -> None:
        """Note that `delta` has changed `cache`, and is about to queue `keys`.

        Whether those keys depend on stale objects is then worked out again. Call this before queueing them.
        """
        for stale in self._stale_now():
            if stale.cache is cache and stale.part.covers(delta.object):
                stale.must_copy_objects = True
            self._changed_keys.update(keys)
            if any(key in self._parked and key in stale.mapped_keys for key in keys):
                self._wake()

    def holds(self, key: str) -> bool:
        """Whether `key` must wait because a cache that it depends on is stale.

        This runs no user code. It relies on the last mapping of the stale objects to keys.
        """
        return self._clear_state is not self._latest_state and self._obstacle(key) is not None

    def is_stale_in(self, cache: AnyCache, namespace: str) -> bool:
        """Whether the watch that `cache` has for this one namespace is stale."""
        return any(each.cache is cache and each.part.namespace == namespace for each in self._stale_now())

    def park_if_held(self, key: str) -> bool:
        """If `key` must wait for a stale cache, keep it here and return True.

        A worker calls this for each key that it takes from the queue. `sweep` queues a kept key again.
        """
        if self._clear_state is self._latest_state:
            return False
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
        """Requeue the keys that no longer have to wait for a stale cache.

        Returns the moment for the next call.
        """
        with self._lock:
            parked = list(self._parked.items())
        due, overdue = math.inf, {}
        for key, since in parked:
            # A key that has had a new event goes back to a worker, which finds out whether any stale object
            # still maps to the key.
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

    def why_held(self, key: str) -> str | None:
        """Say which stale cache keeps `key` from being reconciled, or return None if none does."""
        if (part := self._obstacle(key)) is None:
            return None
        where = f' in namespace "{part.namespace}"' if part.namespace else ""
        waits = f"it waits for the informer of {part.kind}{where}"
        if part.reason in (JOINING, _UNSETTLED):
            return f"{waits}, because {_UNSETTLED}"
        caches = [each.cache for each in self._stale if each.part is part]
        cause = next(filter(None, (name_fault(each, part) for each in caches)), None)
        return f"{waits}, whose cache is stale: {cause or 'it has yet to catch up with the server'}"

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
                    return StalePart(cache.scope.name, None, namespace, _UNSETTLED)
        return None

    def _stale_now(self) -> list[_StaleEntry]:
        if self._examined_state is not self._latest_state:
            with self._lock:
                if self._examined_state is not (latest := self._latest_state):
                    self._examine_caches()
                    self._examined_state = latest
                    if not self._stale and all(each.scope.is_always_settled() for each in self._caches()):
                        self._clear_state = latest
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
        """Map the objects in each stale part of a cache to the keys that depend on them.

        Nothing is done if the last result is still valid for `key`. The mapping can depend on the key's own
        object, so a change to that object makes the result out of date.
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
