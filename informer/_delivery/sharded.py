"""ShardedListener: a Listener that has one Run for each shard that this replica holds.

Shards take turns, so the replay of a new one does not stop the others. Replays come one after another, so
that each `on_synced` belongs to the `on_shard_gained` before it. While a shard pauses for a handover, its
Run keeps its queue and is passed over, so a shard that stays goes on exactly where it was.

_shards_lock guards the tables and queues of shards. It is taken before the indexer's lock, and no user code
runs while it is held. The cache's writer does without it: it only reads _running, and appends to _ready.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from informer._delivery.cache import AnyCache
from informer._delivery.delta_queue import Marker
from informer._delivery.listener import Listener
from informer._delivery.recent_deletes import RecentDeletes
from informer._delivery.run import Hidden, ListenerOptions, Run
from informer._model.delta import DELETED, Delta
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.fence import OPEN, Fence
from informer._runtime.term import ShardTerm, Term, sharding_of
from informer._watch.awaited import Ticket, at_once


@dataclass(eq=False)
class _ShardRun:
    shard: int
    term: ShardTerm
    run: Run
    has_begun: bool = False  # the replays before its own are over
    is_announced: bool = False  # so its loss has to be announced too
    is_ready: bool = True  # it is in _ready, or must not be put there yet
    # The head of its queue as the handler is to see it. A pause keeps it, since filters must run only once.
    next_item: Delta | Marker | Hidden | None = None


@dataclass(slots=True)
class _HandlerCall:
    began: float
    finished: bool = False


class ShardedListener(Listener):
    def __init__(self, cache: AnyCache, options: ListenerOptions, name: str) -> None:
        super().__init__(cache, options, name)
        sharding = sharding_of(options.leader)
        assert sharding is not None
        self._sharding = sharding
        self._shard_options = options
        self._shards_lock = threading.RLock()
        self._known: Mapping[int, ShardTerm] = {}
        self._catching_up: dict[int, Ticket] = {}
        self._running: dict[int, _ShardRun] = {}
        self._replays: deque[_ShardRun] = deque()
        self._ready: deque[_ShardRun] = deque()
        self._paused: set[_ShardRun] = set()
        self._lost: deque[int] = deque()
        self._deletes: dict[int, RecentDeletes | None] = {}  # for each shard, while it is not running here
        self._in_delivery: _ShardRun | Marker | None = None
        self._latest_call = _HandlerCall(0.0, finished=True)
        self._next_resync = math.inf
        self._shard_sink = _ShardSink(self)

    def open(self) -> None:
        self.cache.store.swap_sink(None, self._shard_sink)
        self.cache.state_changes.add(self._begin_caught_up)
        self._sharding.changes.add(self._follow_shards)
        self._sharding.debtors[self._deletes_owed] = None
        self.expect_a_start()
        self._follow_shards()
        if self.closed:  # meanwhile, and so too early to undo the above
            self._let_go()

    def begin_stop(self, error: Exception | None = None) -> None:
        super().begin_stop(error)
        self._let_go()

    def abandon(self, error: Exception) -> None:
        super().abandon(error)
        self._shards_lock, self._in_delivery = threading.RLock(), None
        self._sharding.changes.remove(self._follow_shards)
        self._sharding.debtors.pop(self._deletes_owed, None)

    def _let_go(self) -> None:
        self._sharding.changes.remove(self._follow_shards)
        self._sharding.debtors.pop(self._deletes_owed, None)
        self.cache.state_changes.remove(self._begin_caught_up)
        with self._shards_lock:
            self.cache.store.swap_sink(self._shard_sink, None)
            for table in (self._catching_up, self._running, self._replays, self._ready, self._deletes):
                table.clear()
            self._paused.clear()

    # Gains and losses

    def _follow_shards(self) -> None:
        # Without a replay, whatever the catch-up found would be lost.
        waits = self._shard_options.catch_up and self._shard_options.replay
        with self._shards_lock:
            if self.closed:
                return
            before, self._known = self._known, self._sharding.terms()
            for shard, term in before.items():
                if self._known.get(shard) is not term:
                    self._end(shard)
            for shard, term in self._known.items():
                if before.get(shard) is not term:
                    self._hold_deletes(shard, True)
                    self._catching_up[shard] = self.cache.catch_up_for(term.win) if waits else at_once
        self._begin_caught_up()
        self.wake()
        self.progress.notify()

    def _begin_caught_up(self) -> None:
        if not self._catching_up or not self.cache.store.synced:
            return
        with self._shards_lock:
            gained = {
                shard: _ShardRun(shard, term, self.new_run(term, self._deletes_of(shard)))
                for shard, term in sorted(self._known.items())
                if shard in self._catching_up and self._catching_up[shard]()
            }
            if not gained:
                return
            objects: dict[Hashable, Object] = {}

            def begin(cached: Mapping[Hashable, Object]) -> None:
                if self._shard_options.replay or self._shard_options.where is not None:
                    objects.update(cached)
                self._running.update(gained)

            self.cache.store.between_changes(begin)
            by_shard = self._by_shard(objects)
            for shard, each in gained.items():
                each.run.queue.start(by_shard[shard])
                self._replays.append(each)
                del self._catching_up[shard]
            self._next_resync = min(self._next_resync, clock.after(self._shard_options.resync))
        self.wake()

    def _end(self, shard: int) -> None:
        self._catching_up.pop(shard, None)
        self._hold_deletes(shard, False)
        if (ended := self._running.get(shard)) is not None:
            self.cache.store.between_changes(lambda _: self._stop_routing(shard))
            if (deletes := self._deletes_of(shard)) is not None:
                deletes.put(ended.run.queue.undelivered())
            if ended.is_announced:
                self._lost.append(shard)

    def _deletes_owed(self, shard: int) -> list[Hashable]:
        """It takes no lock of ours, which the renewal of Leases would have to wait for."""
        recent = self._deletes.get(shard) if shard in self._catching_up else None
        deltas = recent.peek() if recent else []
        if (running := self._running.get(shard)) is not None:
            deltas += running.run.queue.undelivered()
        return [delta.object.uid for delta in deltas if delta.type is DELETED]

    def _stop_routing(self, shard: int) -> None:
        del self._running[shard]

    def _deletes_of(self, shard: int) -> RecentDeletes | None:
        if shard in self._deletes:
            return self._deletes.get(shard)
        return self._deletes.setdefault(shard, self.new_recent_deletes())

    def _hold_deletes(self, shard: int, held: bool) -> None:
        if (deletes := self._deletes_of(shard)) is not None:
            deletes.hold(held)

    def _by_shard(self, objects: Mapping[Hashable, Object]) -> defaultdict[int, dict[Hashable, Object]]:
        """Hashing takes a while, so this runs on a copy, and not under the lock that readers take."""
        by_shard: defaultdict[int, dict[Hashable, Object]] = defaultdict(dict)
        for identity, obj in objects.items():
            by_shard[self._sharding.shard_of(obj.key)][identity] = obj
        return by_shard

    def route(self, deltas: list[Delta]) -> Iterable[RecentDeletes]:
        """Runs under the lock that readers take. Returns the records of deletes that it has added to."""
        by_shard: defaultdict[int, list[Delta]] = defaultdict(list)
        for delta in deltas:
            if self._running or delta.type is DELETED:
                by_shard[self._sharding.shard_of(delta.object.key)].append(delta)
        added_to = []
        for shard, its_deltas in by_shard.items():
            if (each := self._running.get(shard)) is not None:
                each.run.queue.put(its_deltas)
                self._make_ready(each)
            elif any(delta.type is DELETED for delta in its_deltas) and (deletes := self._deletes_of(shard)):
                deletes.put(its_deltas)
                added_to.append(deletes)
        return added_to

    def _make_ready(self, each: _ShardRun) -> None:
        if not each.is_ready:
            each.is_ready = True
            self._ready.append(each)

    # Delivering

    def take(self) -> Delta | Marker | Hidden | None:
        with self._shards_lock:
            if self._lost and not self.closed:
                self.shard, self._in_delivery = self._lost.popleft(), Marker.SHARD_LOST
                return Marker.SHARD_LOST
            each = None if self.closed else self._next_in_turn()
        if each is None:
            self.note_empty()
            return None
        outgoing = each.run.queue.outgoing
        begins = outgoing[0] is Marker.REPLAY_BEGINS
        item = each.run.visible(outgoing[0]) if each.next_item is None else each.next_item
        if isinstance(item, Hidden) and not begins:
            outgoing.popleft()
            return item
        with self._shards_lock:
            if self._running.get(each.shard) is not each:
                return Hidden.HIDDEN
            if not each.term.begin_call(call := _HandlerCall(clock.now())):
                if each.term.is_open:
                    each.next_item = item
                    self._paused.add(each)
                else:
                    self._end(each.shard)
                return Hidden.HIDDEN
            each.next_item, self._latest_call = None, call
            self.shard, self._in_delivery, each.is_announced = each.shard, each, True
            outgoing.popleft()
        return Marker.SHARD_GAINED if begins else item

    def finish(self) -> None:
        each, self._in_delivery = self._in_delivery, None
        if isinstance(each, _ShardRun):
            self._latest_call.finished = True
            each.term.leave()
            if not each.run.replayed and not each.run.markers_left:
                each.run.end_replay()

    def _next_in_turn(self) -> _ShardRun | None:
        replays = self._replays
        while replays and (replays[0].run.replayed or self._running.get(replays[0].shard) is not replays[0]):
            replays.popleft()
        if replays and not replays[0].has_begun:
            replays[0].has_begun = True
            self._ready.append(replays[0])
        if clock.now() >= self._next_resync:
            self._resync()
        if self._paused:
            self._resume()
        while self._ready:
            each = self._ready.popleft()
            if each in self._paused:  # it stays marked as ready, so that only _resume brings it back
                continue
            each.is_ready = False  # before looking, so that a delta which comes just now is not overlooked
            if self._running.get(each.shard) is not each:
                continue
            if not each.run.queue.outgoing:
                each.run.queue.refill()
            if each.run.queue.outgoing:
                self._make_ready(each)
                return each
        return None

    def _resume(self) -> None:
        for each in list(self._paused):
            if clock.now() >= each.term.paused_until or self._running.get(each.shard) is not each:
                self._paused.remove(each)
                self._ready.append(each)

    def _resync(self) -> None:
        """One pass over the cache serves all shards, except those still busy with their last one."""
        self._next_resync = clock.after(self._shard_options.resync if self._running else None)
        due = [each for each in self._running.values() if each.run.replayed and not _is_resyncing(each.run)]
        objects: dict[Hashable, Object] = {}

        def read(cached: Mapping[Hashable, Object]) -> None:
            objects.update(cached)
            for each in due:
                each.run.queue.refill()

        if due:
            self.cache.store.between_changes(read)
        by_shard = self._by_shard(objects)
        for each in due:
            each.run.queue.add_resync(by_shard[each.shard].values())
            self._make_ready(each)

    # Status

    @property
    def delivering(self) -> bool:
        return self._in_delivery is not None

    def fence(self) -> Fence | None:
        """`on_shard_lost` comes after its term, and is never refused."""
        each = self._in_delivery
        return Fence(each.term) if isinstance(each, _ShardRun) else OPEN

    def resync_at(self) -> float:
        """When time alone gives it something to deliver: a resync, or the end of a shard's pause."""
        return min([self._next_resync, *(each.term.paused_until for each in self._paused.copy())])

    def _runs(self) -> list[Run]:
        return [each.run for each in list(self._running.values())]

    def replayed(self, term: Term | None = None) -> bool:
        """Whether it holds shards, and has had the replays of them all."""
        with self._shards_lock:
            runs = self._runs()
            return bool(runs) and not self._is_behind() and all(run.replayed for run in runs)

    def _is_behind(self) -> bool:
        return bool(self._catching_up) or self._known != self._sharding.terms()

    def backlog(self) -> int:
        return sum(run.queue.backlog(run.markers_left) for run in self._runs())

    def is_idle(self) -> bool:
        with self._shards_lock:
            if self._sharding.is_starting() or self._is_behind() or self._lost or self.delivering:
                return False
            return all(run.replayed and run.queue.is_empty() for run in self._runs())

    def why_not_replayed(self) -> str:
        if not self._known:
            return "this replica holds no shard, and so gets no replay"
        if self._catching_up:
            return self.cache.why_behind()
        return f"its handler is busy, with {self.backlog()} deltas to go"


def _is_resyncing(run: Run) -> bool:
    return bool(run.queue.outgoing) and isinstance(run.queue.outgoing[-1], Object)


class _ShardSink:
    """The one Sink of a ShardedListener."""

    def __init__(self, listener: ShardedListener) -> None:
        self._listener = listener
        self._added_to: Iterable[RecentDeletes] = ()

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        pass

    def put(self, deltas: list[Delta]) -> None:
        self._added_to = self._listener.route(deltas)

    def wake(self) -> None:
        for deletes in self._added_to:
            deletes.wake()
        self._listener.on_deltas()
