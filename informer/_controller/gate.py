"""TermGate: lets a controller work only on the keys of the shards that this replica holds.

A leader holds the one shard that there is, and so does a controller with no leader: see
_runtime/leadership.py.

An object in any shard may map to a key in a shard that this replica holds. So the controller's listeners hear
of every change, and the keys are sorted into shards after the mapping.

1. A shard is gained. Each informer catches up with the server.
2. A separate thread scans each informer, which maps every cached object and every recent delete to keys.
   From the start of that scan on, the informer's listener maps its changes for the shard too.
3. When all informers are scanned, the shard is "open". Its keys are queued, and `admit` lets them be
   reconciled.
4. A key that `admit` refuses is "parked": it is kept outside the queue. It is queued again when its shard
   next opens, or when the shard stays with this replica after its work was paused for a handover.

_lock guards _held, _parked, _lost, _sources, and each source's `shards`. The queue's lock is taken under it.
No user code runs under it.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import chain

from informer._cache.catch_up import DoneCheck, already_done
from informer._cache.delta_queue import RecentDeletes
from informer._cache.handlers import Callbacks
from informer._cache.listener import Listener, ListenerOptions
from informer._cache.subscription import subscribe
from informer._controller.sources import Source
from informer._controller.stale_gate import StaleGate, name_fault
from informer._controller.triggers import Triggers
from informer._controller.work import Work
from informer._controller.workqueue import ControllerQueue, Priority
from informer._model.delta import ADDED, DELETED, Cause, Delta
from informer._runtime import clock, fork
from informer._runtime.leadership import Terms, TermSource
from informer._runtime.log import log_user_error
from informer._runtime.term import Term
from informer._runtime.threads import Executor, Future
from informer._runtime.timers import Timers, Watchdog
from informer._runtime.waiting import Wait

# A new leader also reconciles the keys of objects that were deleted within this many seconds. The value
# equals the default of a handler's `replay_deletes_within`.
_DELETES_WITHIN = 60
# A new leader scans each cache, to queue all of its keys. The scan then lets the informer's listener finish
# its backlog, or a change that the scan has seen would cause a second reconcile. The scan waits for at most
# this many seconds, since an extra reconcile does no harm.
_WAIT_FOR_LISTENER = 1.0


class _GatedSource:
    """One source of keys, with its listener."""

    def __init__(
        self,
        source: Source,
        controller: str,
        on_delta: Callable[[_GatedSource, Delta], None],
        on_hidden: Callable[[_GatedSource, Delta], None],
    ) -> None:
        self._on_hidden = on_hidden
        self.source = source
        self.cache = cache = source.cache
        self.shards: frozenset[int] = frozenset()  # the shards whose keys the listener queues
        self.scan: Future[None] | None = None  # the latest scan
        self.deletes = RecentDeletes(
            cache.store.identity, _DELETES_WITHIN, cache.timers, with_leaves=source.replay_leaves
        )
        predicate = None if source.predicate is None else self._passes
        self.listener = subscribe(
            cache,
            ListenerOptions(predicate=predicate, resync=source.resync, replay=False),
            Callbacks(lambda delta: on_delta(self, delta), f"the controller {controller}"),
        )._listener

    def _passes(self, delta: Delta) -> bool:
        """Ask the user's predicate, unless no shard is held, since the delta then queues no key anyway."""
        assert self.source.predicate is not None
        if not self.shards or self.source.predicate(delta):
            return True
        self._on_hidden(self, delta)
        return False


@dataclass(eq=False)
class _HeldShard:
    term: Term
    # The sources whose cached objects have yet to be mapped to keys for this shard. Each has a check that
    # tells whether its cache has caught up with the server, which must happen first.
    unscanned: dict[_GatedSource, DoneCheck] = field(default_factory=dict)
    # True once the Term has refused a reconcile, because the shard is being handed over or given up.
    has_refused: bool = False
    # The keys that a delete event has queued, and whose reconcile has not begun yet.
    deleted_keys: set[str] = field(default_factory=set)


class TermGate:
    def __init__(
        self,
        controller: str,
        terms: TermSource,
        queue: ControllerQueue,
        triggers: Triggers,
        stale_gate: StaleGate,
        wake: Callable[[], None],
        on_progress: Callable[[], None],
    ) -> None:
        """`wake` asks for a call of `sweep`. `on_progress` is called when `is_idle` may have become true."""
        self._controller = controller
        self._terms = terms
        self._queue = queue
        self._triggers = triggers
        self._stale_gate = stale_gate
        self._on_progress = on_progress
        self._lock = fork.lock()
        self._sources: list[_GatedSource] = []
        self._held: dict[int, _HeldShard] = {}
        self._parked: defaultdict[int, dict[str, Priority]] = defaultdict(dict)
        self._lost: set[int] = set()  # the shards that were lost since the last sweep
        # True while any held shard is waiting for a source's cached objects to be mapped to keys.
        self._is_scanning = False
        self._ask_for_sweep = wake
        self._must_sweep = self._is_stopped = False
        self._sweep_at = math.inf
        self._undo_start: list[Callable[[], object]] = []
        # Scans run the user's to_keys, which may be slow. So they get a thread, for as long as they last.
        self._scans = Executor(f"scan {controller}", 1)

    def add_source(self, source: Source) -> Listener:
        """Begin to listen to `source`. No reconcile begins until its cached objects are mapped to keys."""
        gated = _GatedSource(source, self._controller, self._on_delta, self._on_hidden)
        source.cache.state_changes.add(self._wake_if_scanning)
        with self._lock:
            self._sources.append(gated)
            for shard in self._held.values():
                self._request_scan(shard, gated)
        self._wake()
        return gated.listener

    def start(self, timers: Timers) -> None:
        terms = self._terms
        terms.pending_deletes[self._deleted_keys] = None
        self._undo_start.append(terms.expect_a_start(timers, self._has_synced))
        self._undo_start.append(terms.subscribe(self._follow_terms))

    def begin_stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            undo, self._undo_start = self._undo_start, []
        for source in self._sources:
            source.listener.begin_stop()
            source.cache.state_changes.remove(self._wake_if_scanning)
        self._terms.pending_deletes.pop(self._deleted_keys, None)
        for step in undo:
            step()

    def is_running(self) -> bool:
        return self._scans.is_running()

    def admit(self, key: str) -> Work | None:
        """Return the Work for a reconcile of `key`, if this replica may work in the key's shard now.

        Otherwise return None, and set the key aside until work in that shard is allowed.
        """
        number = self._terms.shard_of(key)
        with self._lock:
            if (shard := self._held.get(number)) is not None and not shard.unscanned:
                if self._terms.begin_call(shard.term, work := Work(key, shard.term, clock.now())):
                    shard.deleted_keys.discard(key)
                    # A scan may have found this key too. The reconcile that begins now answers that as well.
                    if parked := self._parked.get(number):
                        parked.pop(key, None)
                    self._queue.drop_background_add(key)
                    return work
                if not shard.has_refused:
                    shard.has_refused = True
                    # The shard's work may only be paused for a handover. Ask for a call of `sweep`, which
                    # queues the key again when that pause ends.
                    self._wake()
            self._park(number, key, self._queue.priority_of(key))
        return None

    def holds_shard_of(self, key: str) -> bool:
        return self._terms.shard_of(key) in self._held

    def why_held(self, key: str) -> str | None:
        """Say why `admit` would refuse `key` now, or return None if it would not. This takes no lock."""
        number = self._terms.shard_of(key)
        if (shard := self._held.get(number)) is None or not shard.term.active:
            if self._terms.is_sharded:
                return f"it is in shard {number}, which this replica does not hold"
            return "this replica is a standby, and only the leader reconciles"
        caches = [source.cache for source in list(shard.unscanned)]
        for cache in caches:
            if not cache.store.synced:
                cause = name_fault(cache) or "its first list has not ended"
                return f"it waits for the informer of {cache.scope.name} to sync: {cause}"
        if caches:
            return (
                f"it waits until the informer of {caches[0].scope.name} has caught up with the server, and "
                "its objects have been mapped to keys"
            )
        if shard.has_refused:
            what = f"shard {number}" if self._terms.is_sharded else "leadership"
            return f"this replica is handing {what} over"
        return None

    def is_idle(self) -> bool:
        """Whether every held shard is ready for reconciles, and none of its keys is still set aside."""
        terms = self._terms.terms()
        with self._lock:
            return not self._terms.is_starting() and all(
                (shard := self._held.get(number)) is not None
                and shard.term is term
                and not shard.unscanned
                and number not in self._parked
                for number, term in terms.items()
            )

    def _has_synced(self) -> bool:
        return all(source.cache.store.synced for source in self._sources)

    def _park(self, number: int, key: str, priority: Priority) -> None:
        parked = self._parked[number]
        parked[key] = min(priority, parked.get(key, priority))

    # From deltas to keys

    def _on_delta(self, source: _GatedSource, delta: Delta) -> None:
        shards = source.shards
        if delta.type is DELETED and len(shards) < self._terms.count:
            # Record the delete for the shards that this replica may gain later, and only then read the shards
            # again. If a shard is gained in between, its scan of the recent deletes then finds this one.
            source.deletes.put([delta])
            # With Shards, also queue keys in held shards whose scan of the cache has not begun. The delete
            # then counts as unhandled there, which delays a handover of the shard.
            shards = frozenset(self._held) if self._terms.is_sharded else source.shards
        for key in self._keys_in(shards, source, delta):
            self._triggers.on_delta(key, delta, source.source.is_own)

    def _on_hidden(self, gated: _GatedSource, delta: Delta) -> None:
        """Note an update that a predicate has hidden. The user's `to_keys` is never called for it."""
        source, shard_of = gated.source, self._terms.shard_of
        if source.runs_user_code:
            self._triggers.on_hidden([], delta)
            return
        keys = [delta.object.key] if source.is_own else source.keys_of(delta)
        if ours := [key for key in keys if shard_of(key) in gated.shards]:
            self._triggers.on_hidden(ours, delta)

    def _keys_in(self, numbers: Collection[int], gated: _GatedSource, delta: Delta) -> list[str]:
        """Return the keys to which `delta` maps in the shards `numbers`. This runs the user's `to_keys`."""
        source, shard_of = gated.source, self._terms.shard_of
        if source.is_own:
            # Test the shard before calling keys_of. For the controller's own informer, keys_of also remembers
            # deleted objects for the finalizer, and only a reconcile on this replica forgets them again.
            keys = list(source.keys_of(delta)) if shard_of(delta.object.key) in numbers else []
        else:
            keys = [key for key in source.keys_of(delta) if shard_of(key) in numbers] if numbers else []
        self._stale_gate.note(source.cache, delta, keys)
        if delta.type is DELETED:
            with self._lock:
                for key in keys:
                    if (shard := self._held.get(shard_of(key))) is not None:
                        shard.deleted_keys.add(key)
        return keys

    def _deleted_keys(self, number: int) -> list[str]:
        with self._lock:
            return list(self._held[number].deleted_keys) if number in self._held else []

    # Gaining and losing shards

    def _follow_terms(self, terms: Terms) -> None:
        with self._lock:
            lost = {number for number, shard in self._held.items() if terms.get(number) is not shard.term}
            self._held = {number: shard for number, shard in self._held.items() if number not in lost}
            self._lost |= lost
            for source in self._sources:
                source.shards -= lost
            for number in terms.keys() - self._held.keys():
                self._held[number] = shard = _HeldShard(terms[number])
                for source in self._sources:
                    self._request_scan(shard, source)
        self._wake()

    def _request_scan(self, shard: _HeldShard, source: _GatedSource) -> None:
        self._is_scanning = True
        source.deletes.freeze(True)
        win = self._terms.win_of(shard.term)
        shard.unscanned[source] = already_done if win is None else source.cache.catch_up_for(win)

    def _wake(self) -> None:
        self._must_sweep = True
        self._ask_for_sweep()

    def _wake_if_scanning(self) -> None:
        if self._is_scanning:
            self._wake()

    def sweep(self) -> float:
        """Begin to find the keys of newly gained shards, and queue the keys that waited for their shard.

        The controller's supervisor thread calls this. Returns the moment by which it must be called again.
        """
        if self._is_stopped:
            return math.inf
        if not self._must_sweep and clock.now() < self._sweep_at:
            return self._sweep_at
        self._must_sweep, self._sweep_at = False, -math.inf  # If this raises, the next call sweeps again.
        self._drop_retries_of_lost_shards()
        for source in list(self._sources):
            if (source.scan is None or source.scan.done) and (shards := self._ready_to_scan(source)):
                source.scan = self._scans.run_in_background(functools.partial(self._scan, source, shards))
                source.scan.finished.add(self._wake)
                if source.scan.done:  # The scan may have ended before `_wake` was added above.
                    self._wake()
        with self._lock:
            unscanned = {source for shard in self._held.values() for source in shard.unscanned}
            self._is_scanning = bool(unscanned)
            for source in set(self._sources) - unscanned:
                source.deletes.freeze(False)
            self._sweep_at = self._queue_parked_keys()
        self._on_progress()
        return self._sweep_at

    def _drop_retries_of_lost_shards(self) -> None:
        """Queue the failing keys of lost shards now, so that a worker takes them and sets them aside.

        Otherwise each key would count as work for `wait_idle` until its next retry, and the record of its
        writes would stay in memory.
        """
        with self._lock:
            lost, self._lost = self._lost - self._held.keys(), set()
        for key in self._triggers.failing() if lost else ():
            if self._terms.shard_of(key) in lost:
                self._queue.add_now(key, Priority.REQUEUE)

    def _ready_to_scan(self, source: _GatedSource) -> dict[int, _HeldShard]:
        with self._lock:
            waiting = {number: shard for number, shard in self._held.items() if source in shard.unscanned}
        shards = {number: shard for number, shard in waiting.items() if shard.unscanned[source]()}
        return shards if source.cache.store.synced else {}

    def _scan(self, source: _GatedSource, shards: dict[int, _HeldShard]) -> None:
        """Map the source's cached objects and recent deletes to the keys that belong to `shards`.

        The keys are set aside, and are queued once every source has been scanned for their shard.
        """
        with self._lock:
            source.shards |= {number for number, shard in shards.items() if self._held.get(number) is shard}
        # Keep the deletes if there are other shards, for which a later scan may need them.
        deletes = source.deletes.take(()) if self._terms.count == 1 else source.deletes.peek()
        adds = (Delta(ADDED, obj, None, Cause.REPLAY) for obj in source.cache.store.snapshot())
        keys: list[str] = []
        watchdog = Watchdog(source.cache.timers, "to_keys", controller=self._controller)
        for delta in chain(deletes, adds):
            if self._is_stopped:
                break
            watchdog.start(delta)
            try:
                keys += self._keys_in(shards, source, delta)
            except BaseException:
                log_user_error("to_keys failed", controller=self._controller, key=delta.object.key)
            watchdog.stop()
        watchdog.close()
        listener = source.listener
        Wait(listener.progress, lambda: listener.closed or listener.is_idle(), _WAIT_FOR_LISTENER).block()
        self._triggers.on_replay(keys)
        numbers = [self._terms.shard_of(key) for key in keys]
        with self._lock:
            for number, key in zip(numbers, keys, strict=True):
                self._park(number, key, Priority.BACKGROUND)
            for shard in shards.values():
                del shard.unscanned[source]

    def _queue_parked_keys(self) -> float:
        """Queue the keys that were set aside, in each shard that now allows reconciles.

        Returns the next moment at which a shard that is paused for a handover will allow them again.
        """
        due = math.inf
        for number in sorted(self._held.keys() & self._parked.keys()):
            shard = self._held[number]
            admits_at = self._terms.pause_end(shard.term) if shard.has_refused else -math.inf
            if shard.unscanned or admits_at is None:
                continue
            if clock.now() < admits_at:
                due = min(due, admits_at)
                continue
            shard.has_refused = False
            for key, priority in self._parked.pop(number).items():
                self._queue.add_now(key, priority)
        return due
