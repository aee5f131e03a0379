"""Listener: what one handler or stream is to be told next: replay, changes and resyncs, term by term.

A Listener never blocks and has no thread. Whoever delivers calls take(), finish(), and waits for `wake`.

_lock guards which sink is on the indexer, _run, _term, _caught_up and `closed`. It is taken before the
indexer's lock. No user code runs while it is held.

Run: what a handler or stream is told in one term, from its replay on.

ShardedListener: a Listener that has one Run for each shard that this replica holds.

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
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from informer._cache.catch_up import DoneCheck, already_done
from informer._cache.delta_queue import BacklogLimit, DeltaQueue, Item, Marker, MergedSteps, RecentDeletes
from informer._cache.filters import Filter
from informer._cache.indexer import Sink
from informer._cache.shared_cache import AnyCache
from informer._model import validation
from informer._model.delta import ADDED, DELETED, MODIFIED, Cause, Delta
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.leadership import (
    START_GRACE_SECONDS,
    Leadership,
    NonBlockingSubscriber,
    Sharded,
    check_leadership,
    sharding_of,
)
from informer._runtime.log import log
from informer._runtime.retry import WarningLimiter
from informer._runtime.term import NO_FENCE, Fence, ShardTerm, Term
from informer._runtime.waiting import Notifier


class Hidden(Enum):
    """Something was taken that the handler does not see. It lets an event loop breathe between many."""

    HIDDEN = auto()


@dataclass(frozen=True)
class ListenerOptions:
    leader: Leadership | Sharded | None = None
    where: Callable[[Object], object] | None = None
    predicate: Callable[[Delta], object] | None = None
    resync: float | None = None
    replay: bool = True
    catch_up: bool = True
    replay_deletes_within: float | None = 60
    max_backlog: int | None = 10_000
    replay_leaves: bool = False  # a controller must take its finalizer off what left while it stood by

    def __post_init__(self) -> None:
        check_leadership(self.leader)
        validation.plain_function("where", self.where)
        validation.plain_function("predicate", self.predicate)
        validation.optional_seconds("resync", self.resync)
        validation.optional_seconds("replay_deletes_within", self.replay_deletes_within, zero=True)
        if self.max_backlog is not None:
            validation.count("max_backlog", self.max_backlog, least=0)


@dataclass(eq=False)
class Run:
    term: Term | None
    queue: DeltaQueue
    filter: Filter | None
    options: ListenerOptions
    on_replayed: Callable[[], None]
    markers_left: int = 2
    replayed: bool = False
    resync_at: float = math.inf

    def visible(self, item: Item) -> Delta | Marker | Hidden:
        """What the handler sees of the item at the head of the queue, which the caller then removes."""
        if type(item) is Delta:
            delta = item
            if delta.type is DELETED:
                self.queue.short_lived.release(delta)
        elif isinstance(item, Marker):
            self.markers_left -= 1
            if self.options.replay:
                return item
            if item is Marker.REPLAY_ENDS:
                self.end_replay()
            return Hidden.HIDDEN
        elif type(item) is MergedSteps:
            assert self.filter is not None
            self.queue.unfold(item, self.filter.turning_points(item))
            return Hidden.HIDDEN
        else:
            assert isinstance(item, Object)
            delta = (
                Delta(MODIFIED, item, item, Cause.RESYNC)
                if self.replayed
                else Delta(ADDED, item, None, Cause.REPLAY)
            )
        seen = delta if self.filter is None else self.filter.apply(delta)
        # With replay=False the snapshot is there only to teach `where` what already matches.
        return seen if seen is not None and (self.replayed or self.options.replay) else Hidden.HIDDEN

    def end_replay(self) -> None:
        self.replayed = True
        self.resync_at = clock.after(self.options.resync)
        self.on_replayed()


class Listener:
    """Subclasses deliver: they override `wake`, and `is_running` if they call user code."""

    def __init__(self, cache: AnyCache, options: ListenerOptions, name: str) -> None:
        self.cache = cache
        self.name = name  # for the log
        self.leader = options.leader
        self.closed = False
        self.error: Exception | None = None  # why it closed, unless it was asked to
        self.merged = 0
        self.shard = 0  # which one the last SHARD_GAINED or SHARD_LOST was about
        self.filters = options.where is not None or options.predicate is not None  # so take() runs user code
        self.progress = Notifier()  # told when a replay ends, the queue runs dry, or it closes
        self.settling = Notifier()  # told whenever `is_settled` may have become true
        self.progress.add(self.settling.notify)
        # Set where deltas are only passed on: whether what they were passed to has dealt with them.
        self.downstream_idle: Callable[[], bool] = already_done
        self._options = options
        self._indexer = cache.store
        self._lock = threading.RLock()
        self._sink: Sink | None = None
        self._run: Run | None = None
        self._term: Term | None = None
        self._heard_of_leadership = False
        self._caught_up: DoneCheck | None = None
        self._unsubscribe: Callable[[], None] | None = None
        self._delivering: Run | None = None
        self._spell_from = 0  # the count of merged deltas when it had last caught up
        self._warned_of_spell = False
        self._warnings = WarningLimiter()
        # What merging keeps: objects that came and went, and the states that `where` has yet to test.
        self._short_lived = BacklogLimit()
        self._steps = None if options.where is None else BacklogLimit()
        self._missed = self.new_recent_deletes()

    def new_recent_deletes(self) -> RecentDeletes | None:
        options = self._options
        if options.leader is None or not options.replay or not options.replay_deletes_within:
            return None
        return RecentDeletes(
            self._indexer.identity,
            options.replay_deletes_within,
            self.cache.timers,
            leaves=options.replay_leaves,
        )

    def wake(self) -> None:
        """There may be something to take. Any thread calls this, and it must not block."""

    def is_running(self) -> bool:
        return False

    def open(self) -> None:
        leader = self._options.leader
        if leader is None:
            with self._lock:
                self._begin_run()
        else:
            assert isinstance(leader, Leadership)  # Shards have a listener of their own
            with self._lock:
                self._use_sink(self._missed)
            self.cache.state_changes.add(self._begin_if_caught_up)
            self.expect_a_start()
            self._unsubscribe = leader.subscribe(
                NonBlockingSubscriber(lambda: self._follow(leader.current(), reported=True))
            )
            self._follow(leader.current(), reported=False)
            if self.closed:  # by another thread, before there was a subscription for it to undo
                self._stop_listening()
        self.wake()

    def begin_stop(self, error: Exception | None = None) -> None:
        with self._lock:
            if self.closed:
                return
            self.error, self.closed = error, True
            self._run = self._caught_up = self._missed = None
            self._use_sink(None)
        self._stop_listening()
        self.cache.unsubscribe(self)
        self.wake()
        self.progress.notify()

    def abandon(self, error: Exception) -> None:
        """In a forked child, where its thread is gone and may have been holding the lock."""
        self._lock, self._delivering = threading.RLock(), None
        self._run = self._caught_up = None
        self.error, self.closed = error, True

    def _stop_listening(self) -> None:
        self.cache.state_changes.remove(self._begin_if_caught_up)
        self.cache.timers.clear(self._check_elector)
        with self._lock:
            unsubscribe, self._unsubscribe = self._unsubscribe, None
        if callable(unsubscribe):
            unsubscribe()

    def expect_a_start(self) -> None:
        """Warn in a while, if nobody has started what was given as `leader`."""
        self.cache.timers.set(self._check_elector, clock.after(START_GRACE_SECONDS))

    def _check_elector(self) -> None:
        elector = getattr(self._options.leader, "_candidate", None)
        if not self._indexer.synced:  # programs often wait for that before they start it
            self.expect_a_start()
        elif elector is not None:
            elector.warn_if_not_started()

    def _follow(self, term: Term | None, *, reported: bool) -> None:
        with self._lock:
            if self.closed or (self._heard_of_leadership and not reported):
                return
            self._heard_of_leadership = True
            if term is self._term:
                return
            self._end_run()
            self._term, self._caught_up = term, None
            if self._missed is not None:
                self._missed.hold(term is not None)
            if term is not None:
                # Without a replay, whatever the catch-up found would be lost.
                wait = self._options.catch_up and self._options.replay
                self._caught_up = self.cache.catch_up_for(term) if wait else already_done
        self._begin_if_caught_up()
        self.progress.notify()

    def _begin_if_caught_up(self) -> None:
        if self._caught_up is None:
            return
        with self._lock:
            if self._caught_up is None or not self._caught_up():
                return
            self._caught_up = None
            self._begin_run()
        self.wake()

    def _begin_run(self) -> None:
        if not self.closed:
            self._run = run = self.new_run(self._term, self._missed)
            self._use_sink(run.queue)

    def new_run(self, term: Term | None, missed: RecentDeletes | None) -> Run:
        options, identity = self._options, self._indexer.identity
        snapshot = options.replay or options.where is not None
        queue = DeltaQueue(
            identity,
            options.max_backlog,
            self.on_deltas,
            self._count,
            snapshot=snapshot,
            missed=missed,
            short_lived=self._short_lived.share(term),
            steps=None if self._steps is None else self._steps.share(term),
        )
        filters = Filter(identity, options.where, options.predicate) if self.filters else None
        return Run(term, queue, filters, options, self.progress.notify)

    def _count(self, merged: int) -> None:
        """Runs under the lock that readers take, which therefore guards both counts."""
        self.merged += merged
        self.cache.merged += merged

    def on_deltas(self) -> None:
        self.wake()
        if self.merged != self._spell_from and not self._warned_of_spell:
            self._warned_of_spell = True
            if self._warnings.allows():
                log.warning(
                    "a handler or stream has fallen behind, so its deltas are merged and it misses steps",
                    handler=self.name,
                    resource=self.cache.scope.name,
                    max_backlog=self._options.max_backlog,
                )

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            if self._missed is not None:
                self._missed.hold(False)
            self._use_sink(self._missed)
            if self._missed is not None:
                self._missed.put(run.queue.undelivered())

    def _use_sink(self, sink: Sink | None) -> None:
        if sink is None or not self.closed:
            self._indexer.swap_sink(self._sink, sink)
            self._sink = sink

    def take(self) -> Delta | Marker | Hidden | None:
        """The next thing to deliver, or None. A Delta or a Marker has entered the term: finish() it."""
        run = self._run
        if run is None or not (run.queue.outgoing or self._refill(run)):
            self.note_empty()
            return None
        outgoing = run.queue.outgoing
        item = run.visible(outgoing[0])
        if isinstance(item, Hidden):
            outgoing.popleft()
            return item
        if self._run is not run:
            return Hidden.HIDDEN
        if run.term is not None and not run.term.enter():
            with self._lock:
                if self._run is run:
                    self._end_run()
            return Hidden.HIDDEN
        # Only now does it leave the queue: a delete that is never delivered is kept for the next term.
        self._delivering = run
        outgoing.popleft()
        return item

    def note_empty(self) -> None:
        """There was nothing to take."""
        if self._warned_of_spell:
            self._spell_from, self._warned_of_spell = self.merged, False
        self.progress.notify()

    def finish(self) -> None:
        run, self._delivering = self._delivering, None
        if run is not None:
            if run.term is not None:
                run.term.leave()
            if not run.replayed and not run.markers_left:
                run.end_replay()

    def _refill(self, run: Run) -> bool:
        if not run.replayed:  # the first sync is still to come, or came just now
            return bool(run.queue.outgoing)
        if self._options.resync and clock.now() >= run.resync_at:
            run.resync_at = clock.after(self._options.resync)
            self._indexer.between_changes(run.queue.refill)
        else:
            run.queue.refill()
        return bool(run.queue.outgoing)

    @property
    def delivering(self) -> bool:
        return self._delivering is not None

    def fence(self) -> Fence | None:
        """For the call that is being delivered: what refuses its writes once its term is over."""
        run = self._delivering
        return None if run is None or run.term is None else Fence(run.term)

    def resync_at(self) -> float:
        run = self._run
        return math.inf if run is None else run.resync_at

    def replayed(self, term: Term | None = None) -> bool:
        """Whether the replay of the present term, which must be `term` if given, has been delivered."""
        run = self._run
        return run is not None and run.replayed and (term is None or run.term is term)

    def backlog(self) -> int:
        run = self._run
        return 0 if run is None else run.queue.backlog(run.markers_left)

    def is_idle(self) -> bool:
        """Whether all that there is to deliver has been. A standby is idle."""
        with self._lock:
            run = self._run
            done = self._caught_up is None if run is None else run.replayed and run.queue.is_empty()
        return done and self._delivering is None

    def is_settled(self) -> bool:
        """Whether it has dealt with all that it has been given."""
        return self.closed or (self.is_idle() and self.downstream_idle())

    def why_closed(self) -> str:
        return "it was closed, or its informer stopped" if self.error is None else str(self.error)

    def why_not_replayed(self) -> str:
        if self._options.leader is not None and self._term is None:
            return "this process is not the leader, and a standby gets no replay"
        if self._caught_up is not None or not self._indexer.synced:
            return self.cache.why_behind()
        return f"its handler is busy, with {self.backlog()} deltas to go"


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
        self._catching_up: dict[int, DoneCheck] = {}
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
        self._sharding.pending_deletes[self._deletes_owed] = None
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
        self._sharding.pending_deletes.pop(self._deletes_owed, None)

    def _let_go(self) -> None:
        self._sharding.changes.remove(self._follow_shards)
        self._sharding.pending_deletes.pop(self._deletes_owed, None)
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
                    self._catching_up[shard] = self.cache.catch_up_for(term.win) if waits else already_done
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
        return Fence(each.term) if isinstance(each, _ShardRun) else NO_FENCE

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
