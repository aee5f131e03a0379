"""Listener: what one handler or stream is to be told next: replay, changes and resyncs, term by term.

A Listener never blocks and has no thread. Whoever delivers calls take(), finish(), and waits for `wake`.

_lock guards which sink is on the indexer, _run, _term, _caught_up and `closed`. It is taken before the
indexer's lock. No user code runs while it is held.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from informer._delivery.cache import AnyCache
from informer._delivery.delta_queue import DeltaQueue, Marker
from informer._delivery.filters import Filter
from informer._delivery.recent_deletes import RecentDeletes
from informer._model import checks
from informer._model.delta import ADDED, MODIFIED, Cause, Delta
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.log import log
from informer._runtime.term import START_PATIENCE, Leadership, NeedsStarting, Term, check_leadership
from informer._runtime.waiting import Notifier
from informer._store.indexer import Sink
from informer._watch.awaited import Ticket, at_once


class Hidden(Enum):
    """Something was taken that the handler does not see. It lets an event loop breathe between many."""

    HIDDEN = auto()


@dataclass(frozen=True)
class ListenerOptions:
    leader: Leadership | None = None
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
        checks.plain_function("where", self.where)
        checks.plain_function("predicate", self.predicate)
        checks.optional_seconds("resync", self.resync)
        checks.optional_seconds("replay_deletes_within", self.replay_deletes_within, zero=True)
        if self.max_backlog is not None:
            checks.count("max_backlog", self.max_backlog, least=0)


@dataclass
class _Run:
    """From one replay to the end of its term."""

    term: Term | None
    queue: DeltaQueue
    filter: Filter | None
    markers_left: int = 2
    replayed: bool = False
    resync_at: float = math.inf


class Listener:
    """Subclasses deliver: they override `wake`, and `is_running` if they call user code."""

    def __init__(self, cache: AnyCache, options: ListenerOptions, name: str) -> None:
        self.cache = cache
        self.name = name  # for the log
        self.closed = False
        self.error: Exception | None = None  # why it closed, unless it was asked to
        self.merged = 0
        self.filters = options.where is not None or options.predicate is not None  # so take() runs user code
        self.progress = Notifier()  # told when a replay ends, the queue runs dry, or it closes
        self.settling = Notifier()  # told whenever `is_settled` may have become true
        self.progress.add(self.settling.notify)
        # Set where deltas are only passed on: whether what they were passed to has dealt with them.
        self.downstream_idle: Callable[[], bool] = at_once
        self._options = options
        self._indexer = cache.store
        self._lock = threading.RLock()
        self._sink: Sink | None = None
        self._run: _Run | None = None
        self._term: Term | None = None
        self._heard_of_leadership = False
        self._caught_up: Ticket | None = None
        self._unsubscribe: Callable[[], None] | None = None
        self._delivering: _Run | None = None
        self._spell_from = 0  # the count of merged deltas when it had last caught up
        self._warned_of_spell = False
        self._missed: RecentDeletes | None = None
        if options.leader is not None and options.replay and options.replay_deletes_within:
            self._missed = RecentDeletes(
                self._indexer.identity, options.replay_deletes_within, leaves=options.replay_leaves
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
            with self._lock:
                self._use_sink(self._missed)
            self.cache.state_changes.add(self._begin_if_caught_up)
            self.cache.timers.set(self._check_elector, clock.after(START_PATIENCE))
            self._unsubscribe = leader.subscribe(lambda *_: self._follow(leader.current(), reported=True))
            self._follow(leader.current(), reported=False)
            if self.closed:  # meanwhile, and so too early to undo the above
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

    def _check_elector(self) -> None:
        elector = getattr(self._options.leader, "_inner_", None)
        if not self._indexer.synced:  # programs often wait for that before they start it
            self.cache.timers.set(self._check_elector, clock.after(START_PATIENCE))
        elif isinstance(elector, NeedsStarting):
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
                self._caught_up = self.cache.catch_up_for(term) if wait else at_once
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
        options, identity = self._options, self._indexer.identity
        snapshot = options.replay or options.where is not None
        queue = DeltaQueue(
            identity,
            options.max_backlog,
            self._on_deltas,
            self._count,
            snapshot=snapshot,
            missed=self._missed,
        )
        if not self.closed:
            self._run = _Run(
                self._term,
                queue,
                Filter(identity, options.where, options.predicate) if self.filters else None,
            )
            self._use_sink(queue)

    def _count(self, merged: int) -> None:
        """Runs under the lock that readers take, which therefore guards both counts."""
        self.merged += merged
        self.cache.merged += merged

    def _on_deltas(self) -> None:
        self.wake()
        if self.merged != self._spell_from and not self._warned_of_spell:
            self._warned_of_spell = True
            log.warning(
                "a handler or stream has fallen behind, so its deltas are merged and it misses steps; "
                "make it faster, or raise max_backlog",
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
            if self._warned_of_spell:
                self._spell_from, self._warned_of_spell = self.merged, False
            self.progress.notify()
            return None
        outgoing = run.queue.outgoing
        item = self._visible(run, outgoing[0])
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

    def finish(self) -> None:
        run, self._delivering = self._delivering, None
        if run is not None:
            if run.term is not None:
                run.term.leave()
            if not run.replayed and not run.markers_left:
                self._end_replay(run)

    def _visible(self, run: _Run, item: Delta | Object | Marker) -> Delta | Marker | Hidden:
        if type(item) is Delta:
            delta = item
        elif isinstance(item, Marker):
            run.markers_left -= 1
            if self._options.replay:
                return item
            if item is Marker.REPLAY_ENDS:
                self._end_replay(run)
            return Hidden.HIDDEN
        else:
            assert isinstance(item, Object)
            delta = (
                Delta(MODIFIED, item, item, Cause.RESYNC)
                if run.replayed
                else Delta(ADDED, item, None, Cause.REPLAY)
            )
        seen = delta if run.filter is None else run.filter.apply(delta)
        # With replay=False the snapshot is there only to teach `where` what already matches.
        return seen if seen is not None and (run.replayed or self._options.replay) else Hidden.HIDDEN

    def _end_replay(self, run: _Run) -> None:
        run.replayed = True
        run.resync_at = clock.after(self._options.resync)
        self.progress.notify()

    def _refill(self, run: _Run) -> bool:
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
