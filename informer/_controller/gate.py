"""ShardGate: lets a controller work only on the keys of the shards that this replica holds.

An object in any shard may map to a key of ours, so the controller's listeners hear of every change, and
keys are sorted out after the mapping. A shard that is gained opens once each informer has caught up and
has been gone through for that shard's keys. That happens on the gate's own thread, beside the listeners.
While a shard pauses for a handover its keys are parked, and if the shard stays they are queued again.

_lock guards _known, _gains, _open, _parked and _owed. The queue's lock is taken under it.

StaleGate: keeps a key from being reconciled on a cache that is known to be stale.

A part of a cache is stale from the moment that its list or watch fails until it has caught up with the
server again. Which keys wait depends on the part:

    all namespaces of a kind    every key
    one namespace               that namespace's keys, cluster-scoped keys, and the mapped keys
    a kind that a set skips     only the mapped keys, if the set found the kind by discovery

The mapped keys are those to which the part's cached objects lead, through owns, watches or references. They
are found again when a key changes, since its object may have gained or dropped a reference. The keys of a
namespace also wait while that namespace is joining or leaving a cache.

A waiting key is not given back to the queue, so it takes no worker.

_lock guards _parked, _warned, and the replacing of _stale. No user code runs under it. _mapping_lock lets one
worker at a time find the mapped keys, which runs the user's to_keys.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain

from informer._cache.catch_up import DoneCheck
from informer._cache.delta_queue import RecentDeletes
from informer._cache.shared_cache import AnyCache, StalePart
from informer._controller.options import Source
from informer._controller.work import Work
from informer._controller.workqueue import KeyQueue, Lane
from informer._model.delta import ADDED, DELETED, Cause, Delta
from informer._model.object import Object
from informer._runtime import clock, fork
from informer._runtime.leadership import START_GRACE_SECONDS, Sharding
from informer._runtime.log import log, log_user_error
from informer._runtime.runnable import ControlLoop
from informer._runtime.term import ShardTerm
from informer._runtime.threads import LibraryThread, this_thread

_DELETES_WITHIN = 60  # as for a leader


def warn_if_foreign(controller: str, sharding: Sharding, key: str) -> bool:
    if (shard := sharding.shard_of(key)) in sharding.terms() or not sharding.has_tried():
        return False
    log.warning(
        "enqueue() was given a key of a shard that this replica does not hold, so it waits until it does; "
        "to reach the replica that holds it, change the object",
        controller=controller,
        key=key,
        shard=shard,
    )
    return True


class _GatedSource:
    def __init__(self, source: Source, sharding: Sharding) -> None:
        self.cache = source.cache
        self.deletes = RecentDeletes(
            self.cache.store.identity, _DELETES_WITHIN, self.cache.timers, leaves=source.replay_leaves
        )
        self._source = source
        self._sharding = sharding

    def keys_in(self, shards: Container[int], delta: Delta) -> list[str]:
        shard_of = self._sharding.shard_of
        # For the controller's own informer the mapping also makes a note, which only a reconcile clears.
        if self._source.is_own and shard_of(delta.object.key) not in shards:
            return []
        keys = list(self._source.keys_of(delta))
        return keys if self._source.is_own else [key for key in keys if shard_of(key) in shards]


@dataclass(eq=False)
class _Gain:
    """Shards that have yet to be given their keys from one informer."""

    terms: dict[int, ShardTerm]
    source: _GatedSource
    deletes: list[Delta]  # as they were at the win, however long the catch-up takes
    caught_up: DoneCheck


class ShardGate:
    def __init__(
        self,
        controller: str,
        sharding: Sharding,
        queue: KeyQueue[str],
        failing: Callable[[], list[str]],
        on_progress: Callable[[], None],
    ) -> None:
        self._controller = controller
        self._sharding = sharding
        self._queue = queue
        self._failing = failing
        self._on_progress = on_progress
        self._lock = fork.lock()
        self._sources: list[_GatedSource] = []
        self._known: dict[int, ShardTerm] = {}
        self._gains: list[_Gain] = []
        self._open: dict[int, ShardTerm] = {}
        self._parked: defaultdict[int, dict[str, Lane]] = defaultdict(dict)
        self._owed: defaultdict[int, set[str]] = defaultdict(set)  # keys that a delete has queued
        self._loop = ControlLoop("a controller's shards", controller=controller)
        self._check_start_at = clock.after(START_GRACE_SECONDS)

    def add_source(
        self, source: Source, subscribe: Callable[[Callable[[Delta], Iterable[str]]], None]
    ) -> None:
        """`subscribe` is given the mapping for the source's listener, which need not replay."""
        gated = _GatedSource(source, self._sharding)

        def keys_of(delta: Delta) -> Iterable[str]:
            # Record a delete before reading our shards, so that a shard gained in between still sees it.
            if delta.type is DELETED:
                gated.deletes.put([delta])
                gated.deletes.wake()
            held = self._sharding.terms()
            keys = gated.keys_in(held, delta) if held else []
            if delta.type is DELETED:
                self._owe(keys)
            return keys

        subscribe(keys_of)
        source.cache.state_changes.add(self._wake_if_gaining)
        with self._lock:
            self._sources.append(gated)
            self._open.clear()
            self._begin_gains(self._known, [gated])
        self._loop.wake()

    def start(self, on_death: Callable[[Exception], object]) -> LibraryThread:
        self._sharding.changes.add(self._loop.wake)
        self._sharding.pending_deletes[self._deletes_owed] = None
        return self._loop.start(f"controller shards {self._controller}", self._turn, ExitStack(), on_death)

    def begin_stop(self) -> None:
        self._sharding.changes.remove(self._loop.wake)
        self._sharding.pending_deletes.pop(self._deletes_owed, None)
        for source in self._sources:
            source.cache.state_changes.remove(self._wake_if_gaining)
        self._loop.end()

    def admit(self, key: str) -> Work | None:
        """For a key that a worker has taken: work that has entered its Term. Else the key waits here."""
        shard = self._sharding.shard_of(key)
        with self._lock:
            if (term := self._open.get(shard)) is not None:
                if term.begin_call(work := Work(key, term, clock.now())):
                    self._owed[shard].discard(key)
                    return work
                if shard not in self._parked:
                    self._loop.wake()  # so that the gate's thread waits for the end of the pause
            self._park(shard, key, self._queue.lane_of(key))
        self._queue.forget(key)
        return None

    def is_idle(self) -> bool:
        if self._sharding.is_starting():
            return False
        with self._lock:
            return self._open == self._sharding.terms() and self._open.keys().isdisjoint(self._parked)

    def _owe(self, keys: list[str]) -> None:
        with self._lock:
            for key in keys:
                self._owed[self._sharding.shard_of(key)].add(key)

    def _deletes_owed(self, shard: int) -> list[str]:
        with self._lock:
            return list(self._owed[shard])

    def _park(self, shard: int, key: str, lane: Lane) -> None:
        parked = self._parked[shard]
        parked[key] = min(lane, parked.get(key, lane))

    def _wake_if_gaining(self) -> None:
        if self._gains:
            self._loop.wake()

    def _turn(self) -> float:
        this_thread.fills_cache = False  # a user's mapping may read a cache, and wait for its sync
        self._follow()
        for gain in list(self._gains):
            if gain.source.cache.store.synced and gain.caught_up():
                self._find_keys(gain)
        self._open_what_is_ready()
        next_pause_ends = self._queue_parked_keys()
        self._on_progress()
        if clock.now() >= self._check_start_at:
            synced = all(source.cache.store.synced for source in self._sources)
            self._check_start_at = math.inf if synced else clock.after(START_GRACE_SECONDS)
            if synced:  # programs often wait for that before they start their Shards
                self._sharding.warn_if_not_started()
        return min(self._check_start_at, next_pause_ends)

    def _follow(self) -> None:
        with self._lock:
            before, self._known = self._known, dict(self._sharding.terms())
            lost = {shard for shard, term in before.items() if self._known.get(shard) is not term}
            for shard in lost:
                self._open.pop(shard, None)
                self._owed.pop(shard, None)
                for gain in self._gains:
                    gain.terms.pop(shard, None)
            self._gains = [gain for gain in self._gains if gain.terms]
            gained = {shard: term for shard, term in self._known.items() if before.get(shard) is not term}
            self._begin_gains(gained, self._sources)
        for key in self._failing() if lost else ():
            if self._sharding.shard_of(key) in lost:  # its retry would count as work until it fell due
                self._queue.add(key, Lane.AGAIN)

    def _begin_gains(self, terms: dict[int, ShardTerm], sources: list[_GatedSource]) -> None:
        for win in {term.win for term in terms.values()}:
            for source in sources:
                together = {shard: term for shard, term in terms.items() if term.win is win}
                gain = _Gain(together, source, source.deletes.peek(), source.cache.catch_up_for(win))
                self._gains.append(gain)

    def _find_keys(self, gain: _Gain) -> None:
        source = gain.source
        keys: list[str] = []
        adds = (Delta(ADDED, obj, None, Cause.REPLAY) for obj in source.cache.store.snapshot())
        # A delete that the listener has yet to handle will find the shard held.
        for delta in chain(gain.deletes, adds):
            if self._loop.cancel.cancelled:
                return
            try:
                keys += (found := source.keys_in(gain.terms, delta))
                if delta.type is DELETED:
                    self._owe(found)
            except BaseException:
                log_user_error("to_keys failed", controller=self._controller, key=delta.object.key)
        shards = [self._sharding.shard_of(key) for key in keys]
        with self._lock:
            for shard, key in zip(shards, keys, strict=True):
                self._park(shard, key, Lane.BACKGROUND)
            self._gains.remove(gain)

    def _open_what_is_ready(self) -> None:
        with self._lock:
            waiting = {shard for gain in self._gains for shard in gain.terms}
            for shard in sorted(self._known.keys() - waiting - self._open.keys()):
                self._open[shard] = self._known[shard]

    def _queue_parked_keys(self) -> float:
        """Queue the keys of the shards that admit work, and return when the next pause ends."""
        due = math.inf
        with self._lock:
            for shard in sorted(self._open.keys() & self._parked.keys()):
                term = self._open[shard]
                if clock.now() < (paused_until := term.paused_until):
                    due = min(due, paused_until)
                elif term.is_open:
                    for key, lane in self._parked.pop(shard).items():
                        self._queue.add(key, lane)
        return due


_WARN_AFTER = 30.0


@dataclass(eq=False)
class _Hold:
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
        self._stale: list[_Hold] = []
        # Each change of a cache's state makes a new token. _stale is up to date while the two are the same.
        self._latest_state, self._examined_state = object(), object()
        self._mapped_state: object = None  # the token for which the mapped keys were last found
        self._changed_keys: set[str] = set()  # queued since then, so their mapping may be out of date
        self._parked: dict[str, float] = {}  # each waiting key, and when it began to wait
        self._warned: set[tuple[str, str | None]] = set()

    def on_state_change(self) -> None:
        self._latest_state = object()
        if self._parked:
            self._wake()

    def note(self, cache: AnyCache, delta: Delta, keys: Sequence[str]) -> None:
        """Call this before queueing the keys to which a delta of that cache has led."""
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
        """Whether that cache's watch of that one namespace is stale."""
        return any(each.cache is cache and each.part.namespace == namespace for each in self._stale_now())

    def park_if_held(self, key: str) -> bool:
        """For a key that a worker has taken from the queue. True if the gate keeps it."""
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
        """What the key that has waited longest is waiting for, if any key waits."""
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

    def _stale_now(self) -> list[_Hold]:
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
                stale = before.get((cache, part.kind, part.namespace)) or _Hold(cache, part)
                stale.part = part
                found.append(stale)
        self._stale = found
        if not found:
            self._changed_keys.clear()

    def _find_mapped_keys(self, key: str) -> None:
        """The mapping may depend on the key's own object, so it is repeated if that key has had a change."""
        with self._mapping_lock:
            if self._mapped_state is self._examined_state and key not in self._changed_keys:
                return
            self._mapped_state, self._changed_keys = self._examined_state, set()
            for stale in self._stale:
                sources = [each for each in self._sources if each.cache is stale.cache and not each.is_own]
                stale.mapped_keys = {each for source in sources for each in self._map(stale, source)}
        if self._parked:
            self._wake()

    def _map(self, stale: _Hold, source: Source) -> list[str]:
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
