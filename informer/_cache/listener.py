"""Listener: decides what one handler or stream is told next.

A Listener treats every `leader=` as a set of shards: see leadership.py. A Term is one unbroken period in
which this replica owns a shard. The replay delivers each cached object as an add. For each shard:

1. While the shard is not held, only its deletes are remembered, in a RecentDeletes.
2. When the shard is gained, the cache first catches up with the server.
3. Then, between two changes of the cache, the shard gets a DeltaQueue that begins with the replay. From that
   moment on every change goes into that queue, so the replay has no gap and no duplicate.
4. The consumer calls `take()`, delivers the item, and calls `finish()`. A delivery is work in the shard's
   Term.
5. When the shard is lost its queue is dropped, and the deletes in that queue go back to the RecentDeletes.

Shards are served in rotation, so the replay of a new shard does not stop the others. Replays run one after
another, so that each `on_synced` belongs to the `on_shard_gained` before it. A shard that pauses for a
handover keeps its queue, and goes on exactly where it was if the handover does not happen.

A Listener has no thread and never waits. _lock guards its tables of shards. It is taken before the indexer's
lock, and no user code runs under it. _running and _only_shard change only under both locks, so the cache's
writer reads them under the indexer's lock alone, and appends to the deques _ready and _replays.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from informer._cache.catch_up import DoneCheck, already_done
from informer._cache.delta_queue import BacklogLimit, DeltaQueue, Item, Marker, MergedSteps, RecentDeletes
from informer._cache.filters import Filter
from informer._cache.shared_cache import AnyCache
from informer._model import validation
from informer._model.delta import ADDED, DELETED, MODIFIED, Cause, Delta
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.leadership import Leadership, Sharded, Terms, check_leadership, term_source_of
from informer._runtime.log import log
from informer._runtime.retry import WarningLimiter
from informer._runtime.term import NO_FENCE, Call, Fence, Term
from informer._runtime.waiting import Notifier


class Hidden(Enum):
    """What `Listener.take` returns after dealing with an item that the handler must not see.

    The consumer should call `take` again.

    Returning between such items lets an async consumer yield to its event loop.
    """

    HIDDEN = auto()


HIDDEN = Hidden.HIDDEN  # Looking a member up on its Enum is slow, and this is used for every delta.


@dataclass(frozen=True)
class ListenerOptions:
    """The options of `add_handler` and `deltas`."""

    leader: Leadership | Sharded | None = None
    where: Callable[[Object], object] | None = None
    predicate: Callable[[Delta], object] | None = None
    resync: float | None = None
    replay: bool = True
    catch_up: bool = True
    replay_deletes_within: float | None = 60
    max_backlog: int | None = 10_000

    def __post_init__(self) -> None:
        check_leadership(self.leader)
        validation.plain_function("where", self.where)
        validation.plain_function("predicate", self.predicate)
        validation.optional_seconds("resync", self.resync)
        validation.optional_seconds("replay_deletes_within", self.replay_deletes_within, zero=True)
        if self.max_backlog is not None:
            validation.count("max_backlog", self.max_backlog, least=0)


@dataclass(eq=False, slots=True)
class _ShardQueue:
    """The queue and the delivery state of one shard, for one Term: a period in which this replica owns it.

    The queue begins with the replay, which delivers each cached object of the shard as an add.
    """

    number: int
    term: Term
    queue: DeltaQueue
    filter: Filter | None
    markers_left: int = 2  # how many of REPLAY_BEGINS and REPLAY_ENDS are still queued
    is_replayed: bool = False
    may_replay: bool = False  # The shards ahead of this one have finished their replays.
    is_announced: bool = False  # The handler has had on_shard_gained, so it must get on_shard_lost too.
    is_ready: bool = True  # The shard is in Listener._ready already, or must not be put there yet.
    has_ended: bool = False
    # The head of the queue, already filtered. It is saved here while delivery pauses for a handover of the
    # shard, because `where` and `predicate` must run only once for each delta.
    next_item: Delta | Marker | Hidden | None = None


@dataclass(slots=True)
class _HandlerCall:
    began: float
    finished: bool = False


class Listener:
    def __init__(
        self,
        cache: AnyCache,
        options: ListenerOptions,
        name: str,
        title: str,
        on_ready: Callable[[], None],
        is_running: Callable[[], bool] = lambda: False,
    ) -> None:
        """`name` names the consumer in the log, and `title` in errors.

        `on_ready` is called, on any thread, when `take` may have an item to return. It must not block.
        `is_running` tells whether the consumer's thread or task has yet to end.
        """
        self.cache = cache
        self.name = name
        self.leader = options.leader
        cache.rights.note_leader(options.leader)
        self.is_running = is_running
        self.closed = False
        self.error: Exception | None = None  # the failure that closed the listener, or None if there was none
        self.merged = 0  # how many deltas were lost by merging
        self.shard = 0  # the shard that the latest SHARD_GAINED or SHARD_LOST was about
        self.has_filters = options.where is not None or options.predicate is not None
        # Notified when a shard's initial adds have all been delivered, when the queues run empty, or when the
        # listener closes.
        self.progress = Notifier()
        self.settling = Notifier()  # notified whenever `is_settled` may have become true
        self.progress.add(self.settling.notify)
        # A controller's listener only queues keys. The controller sets this function, which tells whether
        # those keys have been reconciled too.
        self.downstream_idle: Callable[[], bool] = already_done
        self._title = title
        self._on_ready = on_ready
        self._options = options
        self._indexer = cache.store
        self._source = term_source_of(options.leader)
        self._undo_open: list[Callable[[], object]] = []

        self._lock = threading.RLock()
        self._terms: Terms = {}
        # The gained shards for which the cache is still catching up with the server.
        self._catching_up: dict[int, DoneCheck] = {}
        self._running: dict[int, _ShardQueue] = {}  # the shards that have a queue
        self._only_shard: _ShardQueue | None = None  # the one running shard, unless the leader is Shards
        # The shards that have yet to deliver all their initial adds, in order.
        self._replays: deque[_ShardQueue] = deque()
        self._ready: deque[_ShardQueue] = deque()  # the shards that may have something to deliver
        # The shards whose delivery is paused while another replica may take them over.
        self._paused: set[_ShardQueue] = set()
        self._lost: deque[int] = deque()  # the lost shards for which on_shard_lost has yet to be called
        self._recent_deletes: dict[int, RecentDeletes] = {}
        self._next_resync = math.inf

        self._delivering: _ShardQueue | Marker | None = None  # between take() and finish()
        self._call: Call = _HandlerCall(0.0, finished=True)

        # A queue that is merging updates still keeps two things that could grow for ever: the add and delete
        # of each short-lived object, and the states that `where` has yet to test. Each of the two has one
        # limit for all the shards together.
        self._short_lived_limit = BacklogLimit()
        self._steps_limit = None if options.where is None else BacklogLimit()
        self._merged_when_last_empty = 0
        self._has_warned_of_merging = False
        self._warnings = WarningLimiter()

    def __repr__(self) -> str:
        return f"<{self._title} {self.cache!r}>"

    # Opening and closing

    def open(self) -> None:
        source, cache = self._source, self.cache
        self._indexer.swap_sink(None, self)
        source.pending_deletes[self._pending_deletes] = None
        undo: list[Callable[[], object]] = []
        if self.leader is not None:
            cache.state_changes.add(self._begin_caught_up_shards)
            undo.append(source.expect_a_start(cache.timers, lambda: cache.store.synced))
        undo.append(source.subscribe(self._follow_terms))
        with self._lock:
            self._undo_open = undo
        # Another thread closed the listener meanwhile, and may have missed some of the registrations above.
        if self.closed:
            self._detach()

    def begin_stop(self, error: Exception | None = None) -> None:
        with self._lock:
            if self.closed:
                return
            self.error, self.closed = error, True
        self._detach()
        self.cache.unsubscribe(self)
        self._on_ready()
        self.progress.notify()

    def _detach(self) -> None:
        with self._lock:
            self._indexer.swap_sink(self, None)
            self._drop_all_shards()
            undo, self._undo_open = self._undo_open, []
        self.cache.state_changes.remove(self._begin_caught_up_shards)
        self._source.pending_deletes.pop(self._pending_deletes, None)
        for step in undo:
            step()

    def abandon(self, error: Exception) -> None:
        """Close the listener in a forked child.

        The consumer's thread does not exist there, and may have been holding _lock, so the lock is replaced.
        """
        self._lock, self._delivering = threading.RLock(), None
        self.error, self.closed = error, True
        self._drop_all_shards()

    def _drop_all_shards(self) -> None:
        for shard in self._running.values():
            shard.has_ended = True
        self._only_shard, self._next_resync = None, math.inf
        for table in (self._catching_up, self._running, self._paused, self._recent_deletes):
            table.clear()
        for queue in (self._replays, self._ready, self._lost):
            queue.clear()

    # Gaining and losing shards

    def _follow_terms(self, terms: Terms) -> None:
        with self._lock:
            if self.closed:
                return
            before, self._terms = self._terms, terms
            for number, term in before.items():
                if terms.get(number) is not term:
                    self._end_shard(number)
            for number, term in terms.items():
                if before.get(number) is not term:
                    self._begin_catch_up(number, term)
        self._begin_caught_up_shards()
        self._on_ready()
        self.progress.notify()

    def _begin_catch_up(self, number: int, term: Term) -> None:
        if (deletes := self._recent_deletes_of(number)) is not None:
            deletes.freeze(True)
        # With replay=False, do not wait for the cache to catch up with the server. The shard has no queue
        # during that wait, and no snapshot would follow, so the changes made meanwhile would never be
        # delivered.
        win = self._source.win_of(term) if self._options.catch_up and self._options.replay else None
        self._catching_up[number] = already_done if win is None else self.cache.catch_up_for(win)

    def _begin_caught_up_shards(self) -> None:
        if not self._catching_up:
            return
        with self._lock:
            numbers = sorted(number for number, is_caught_up in self._catching_up.items() if is_caught_up())
            if self.closed or not numbers:
                return
            shards = [self._new_shard(number) for number in numbers]
            fill_queues: Callable[[], None] | None = None

            def begin_routing(cached: Mapping[Hashable, Object]) -> None:
                nonlocal fill_queues
                self._running.update((shard.number, shard) for shard in shards)
                self._only_shard = None if self._source.is_sharded else shards[0]
                if self._indexer.synced:  # Otherwise the indexer calls start() at the first sync.
                    fill_queues = self._take_snapshot(shards, cached)

            self._indexer.between_changes(begin_routing)
            if fill_queues is not None:
                fill_queues()
            for number in numbers:
                del self._catching_up[number]
        self._on_ready()

    def _new_shard(self, number: int) -> _ShardQueue:
        options, identity, term = self._options, self._indexer.identity, self._terms[number]
        steps = None if self._steps_limit is None else self._steps_limit.share(term)
        queue = DeltaQueue(
            identity, options.max_backlog, self._count_merged, self._short_lived_limit.share(term), steps
        )
        filters = Filter(identity, options.where, options.predicate) if self.has_filters else None
        return _ShardQueue(number, term, queue, filters)

    def _take_snapshot(
        self, shards: list[_ShardQueue], cached: Mapping[Hashable, Object]
    ) -> Callable[[], None]:
        """Copy the objects and remembered deletes that begin the queues of these shards.

        Call this under the indexer's lock.

        Return the function that fills the queues. That function hashes every key to find its shard, so it is
        best called after the lock is released.
        """
        # With replay=False, `where` still needs the snapshot, to learn which objects match already.
        objects = list(cached.values()) if self._options.replay or self._options.where is not None else []
        missed = [
            [] if (deletes := self._recent_deletes_of(shard.number)) is None else deletes.take(cached)
            for shard in shards
        ]

        def fill_queues() -> None:
            by_shard = self._by_shard(objects)
            for shard, deletes in zip(shards, missed, strict=True):
                shard.queue.add_replay(deletes, by_shard.get(shard.number, []))
                self._replays.append(shard)

        return fill_queues

    def _end_shard(self, number: int) -> None:
        self._catching_up.pop(number, None)
        if (deletes := self._recent_deletes_of(number)) is not None:
            deletes.freeze(False)
        if (shard := self._running.get(number)) is None:
            return

        def stop_routing(cached: object) -> None:
            del self._running[number]
            shard.has_ended, self._only_shard = True, None
            # Remove the shard here, because a stuck consumer would never do so.
            for waiting in (self._replays, self._ready):
                while shard in waiting:
                    waiting.remove(shard)

        self._indexer.between_changes(stop_routing)
        self._paused.discard(shard)
        if deletes is not None:
            deletes.put(shard.queue.undelivered())
        if shard.is_announced:
            self._lost.append(number)
        if not self._running:
            self._next_resync = math.inf

    def _recent_deletes_of(self, number: int) -> RecentDeletes | None:
        """Return the shard's RecentDeletes, or None if the options ask for no deletes to be remembered."""
        within = self._options.replay_deletes_within
        if self.leader is None or not self._options.replay or not within:
            return None
        return self._recent_deletes.get(number) or self._recent_deletes.setdefault(
            number, RecentDeletes(self._indexer.identity, within, self.cache.timers)
        )

    def _pending_deletes(self, number: int) -> list[Hashable]:
        """Return the cluster and UID of each object in one shard whose delete has yet to reach the handler.

        The thread that renews Leases calls this, so it does not take _lock.
        """
        recent = self._recent_deletes.get(number) if number in self._catching_up else None
        deltas = recent.peek() if recent else []
        if (shard := self._running.get(number)) is not None:
            deltas += shard.queue.undelivered()
        return [(delta.object.cluster, delta.object.uid) for delta in deltas if delta.type is DELETED]

    def _by_shard(self, objects: list[Object]) -> Mapping[int, list[Object]]:
        if not self._source.is_sharded:
            return {0: objects}
        by_shard = defaultdict(list)
        for obj in objects:
            by_shard[self._source.shard_of(obj.key)].append(obj)
        return by_shard

    # The indexer's Sink. `start` and `put` run under the indexer's lock, and `wake` after it.

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        if self._running:
            self._take_snapshot(list(self._running.values()), objects)()

    def put(self, deltas: list[Delta]) -> None:
        if (shard := self._only_shard) is not None:
            shard.queue.put(deltas)
            return
        by_shard = defaultdict(list)
        for delta in deltas:
            if self._running or delta.type is DELETED:
                by_shard[self._source.shard_of(delta.object.key)].append(delta)
        for number, its_deltas in by_shard.items():
            if (shard := self._running.get(number)) is not None:
                shard.queue.put(its_deltas)
                self._mark_ready(shard)
            elif any(delta.type is DELETED for delta in its_deltas) and (
                deletes := self._recent_deletes_of(number)
            ):
                deletes.put(its_deltas)

    def wake(self) -> None:
        if self._running:
            self._on_ready()
        if self.merged != self._merged_when_last_empty and not self._has_warned_of_merging:
            self._has_warned_of_merging = True
            if self._warnings.allows():
                log.warning(
                    "a handler or stream has fallen behind, so its deltas are merged and it misses steps",
                    handler=self.name,
                    resource=self.cache.scope.name,
                    cluster=self.cache.cluster,
                    max_backlog=self._options.max_backlog,
                )

    def _mark_ready(self, shard: _ShardQueue) -> None:
        if not shard.is_ready:
            shard.is_ready = True
            self._ready.append(shard)

    def _count_merged(self, merged: int) -> None:
        """Add to the listener's and the cache's counts of merged deltas. The indexer's lock guards both."""
        self.merged += merged
        self.cache.merged += merged

    # Delivering

    def take(self) -> Delta | Marker | Hidden | None:
        """Return the next item, or None if there is none. After a Delta or a Marker, call `finish()`.

        This runs `where` and `predicate`. Only one consumer may be between `take` and `finish`.
        """
        shard = self._only_shard
        if shard is None:
            with self._lock:
                if self._lost:
                    self.shard, self._delivering = self._lost.popleft(), Marker.SHARD_LOST
                    return Marker.SHARD_LOST
                shard = self._next_ready_shard()
        elif not shard.queue.outgoing and not self._refill(shard):
            shard = None
        if shard is None:
            if self._has_warned_of_merging:
                self._merged_when_last_empty, self._has_warned_of_merging = self.merged, False
            self.progress.notify()
            return None
        outgoing = shard.queue.outgoing
        item = self._as_seen(shard, outgoing[0]) if shard.next_item is None else shard.next_item
        if item is not HIDDEN:
            # Without `leader=Shards` there is only one shard. Taking from it needs no lock, because it never
            # pauses for a handover, and the handler gets no on_shard_lost for it.
            if shard is not self._only_shard or not shard.term.enter():
                return self._take_in_term(shard, item)
            self._delivering = shard
        outgoing.popleft()
        return item

    def _refill(self, shard: _ShardQueue) -> bool:
        """Refill the empty queue of the only shard, or queue a resync. Returns whether it now has items."""
        if self._options.resync and clock.now() >= self._next_resync:
            with self._lock:
                self._resync()
        elif shard.is_replayed:  # Otherwise the first sync has yet to come, and the replay with it.
            shard.queue.refill()
        return bool(shard.queue.outgoing)

    def _take_in_term(self, shard: _ShardQueue, item: Delta | Marker | Hidden) -> Delta | Marker | Hidden:
        """Register a call in the shard's Term (period of ownership), and then take `item` off the queue.

        If the Term has ended or is paused, return HIDDEN and leave `item` queued. A delete is thus not lost,
        and can be delivered in the next Term.
        """
        with self._lock:
            if shard.has_ended:
                return HIDDEN
            if not self._source.begin_call(shard.term, call := _HandlerCall(clock.now())):
                if self._source.pause_end(shard.term) is None:
                    self._end_shard(shard.number)
                else:
                    shard.next_item = item
                    self._paused.add(shard)
                return HIDDEN
            self._delivering, self._call, shard.next_item = shard, call, None
            if item is Marker.SHARD_GAINED:
                self.shard, shard.is_announced = shard.number, True
            shard.queue.outgoing.popleft()
        return item

    def finish(self) -> None:
        """Record that the item from `take` has been delivered. If `take` returned HIDDEN, do nothing."""
        shard, self._delivering = self._delivering, None
        if type(shard) is _ShardQueue:
            self._call.finished = True
            shard.term.leave()
            if not shard.is_replayed and not shard.markers_left:
                self._end_replay(shard)

    def _as_seen(self, shard: _ShardQueue, item: Item) -> Delta | Marker | Hidden:
        """Turn the item at the head of a queue into what the handler sees. The caller removes the item."""
        if type(item) is Delta:
            delta = item
            if delta.type is DELETED:
                shard.queue.short_lived.release(delta)
        elif type(item) is Marker:
            shard.markers_left -= 1
            if item is Marker.REPLAY_BEGINS and self._source.is_sharded:
                return Marker.SHARD_GAINED
            if item is Marker.REPLAY_ENDS and not self._options.replay:
                self._end_replay(shard)
            return item if self._options.replay else HIDDEN
        elif type(item) is MergedSteps:
            assert shard.filter is not None
            shard.queue.unfold(item, shard.filter.merge_between_turning_points(item))
            return HIDDEN
        else:
            assert isinstance(item, Object)
            if shard.is_replayed:
                delta = Delta(MODIFIED, item, item, Cause.RESYNC)
            else:
                delta = Delta(ADDED, item, None, Cause.REPLAY)
        seen = delta if shard.filter is None else shard.filter.apply(delta)
        return seen if seen is not None and (shard.is_replayed or self._options.replay) else HIDDEN

    def _end_replay(self, shard: _ShardQueue) -> None:
        shard.is_replayed = True
        self._next_resync = min(self._next_resync, clock.after(self._options.resync))
        self.progress.notify()

    def _next_ready_shard(self) -> _ShardQueue | None:
        """Return the next shard in the rotation that has something to deliver. Call this with _lock held."""
        while self._replays:
            first = self._replays[0]
            if not first.may_replay:
                first.may_replay = True
                self._ready.append(first)
            if not first.is_replayed:
                break
            self._replays.popleft()
        if self._options.resync and clock.now() >= self._next_resync:
            self._resync()
        if self._paused:
            self._resume_paused_shards()
        while self._ready:
            shard = self._ready.popleft()
            if shard in self._paused:
                continue
            shard.is_ready = (
                False  # Clear this before looking, so that a delta which comes now is not missed.
            )
            if not shard.queue.outgoing:
                shard.queue.refill()
            if shard.queue.outgoing:
                self._mark_ready(shard)
                return shard
        return None

    def _resume_paused_shards(self) -> None:
        for shard in list(self._paused):
            if clock.now() >= (self._source.pause_end(shard.term) or 0):
                self._paused.remove(shard)
                self._ready.append(shard)

    def _resync(self) -> None:
        """Queue a resync for each shard that has delivered its initial adds and its previous resync."""
        self._next_resync = clock.after(self._options.resync if self._running else None)
        shards = [
            each for each in self._running.values() if each.is_replayed and not each.queue.is_resyncing()
        ]
        objects: list[Object] = []

        def read(cached: Mapping[Hashable, Object]) -> None:
            objects.extend(cached.values())
            for shard in shards:  # The waiting deltas go first, so that a resync never shows an older state.
                shard.queue.refill()

        if shards:
            self._indexer.between_changes(read)
        by_shard = self._by_shard(objects)
        for shard in shards:
            shard.queue.add_resync(by_shard.get(shard.number, []))
            self._mark_ready(shard)

    def next_due(self) -> float:
        """Return when `take` must be called even if no event comes: at a resync, or when a pause ends.

        A shard's delivery pauses while another replica may take the shard over.
        """
        if not self._paused:
            return self._next_resync
        return min(
            [self._next_resync, *(self._source.pause_end(shard.term) or 0 for shard in self._paused.copy())]
        )

    def fence(self) -> Fence:
        """Return the Fence that refuses the running handler's writes once its shard or Lease is lost.

        `on_shard_lost` is called after its shard is lost, and may still write, so it gets NO_FENCE.
        """
        shard = self._delivering
        return Fence(shard.term) if isinstance(shard, _ShardQueue) else NO_FENCE

    # Status

    @property
    def delivering(self) -> bool:
        return self._delivering is not None

    def backlog(self) -> int:
        return sum(shard.queue.backlog(shard.markers_left) for shard in list(self._running.values()))

    def replayed(self) -> bool:
        """Whether this replica owns a shard, and has delivered the initial adds of each shard it owns.

        A leader, and a listener with no `leader=`, count as owning one shard.
        """
        terms = self._source.terms()
        with self._lock:
            return bool(self._running) and self._has_replayed(terms)

    def is_idle(self) -> bool:
        """Whether everything has been delivered. The listener of a replica that is not leading is idle."""
        terms = self._source.terms()
        with self._lock:
            if self._source.is_starting() or self._lost or not self._has_replayed(terms):
                return False
            return all(shard.queue.is_empty() for shard in self._running.values()) and not self.delivering

    def _has_replayed(self, terms: Terms) -> bool:
        has_followed = all(self._terms.get(number) is term for number, term in terms.items())
        return (
            has_followed
            and not self._catching_up
            and all(each.is_replayed for each in self._running.values())
        )

    def is_settled(self) -> bool:
        """Whether every delta so far has been delivered and, for a controller, reconciled too."""
        return self.closed or (self.is_idle() and self.downstream_idle())

    def why_closed(self) -> str:
        return "it was closed, or its informer stopped" if self.error is None else str(self.error)

    def why_not_replayed(self) -> str:
        if not self._terms and self._source.is_sharded:
            return "this replica holds no shard, and so gets no replay"
        if not self._terms:
            return "this process is not the leader, and a standby gets no replay"
        if self._catching_up or not self._indexer.synced:
            return self.cache.why_behind()
        return f"its handler is busy, with {self.backlog()} deltas to go"
