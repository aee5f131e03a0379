"""Listener: what one handler or stream is to be told next: replay, changes and resyncs, term by term.

A Listener never blocks and has no thread. Whoever delivers calls take(), finish(), and waits for `wake`.

_lock guards which sink is on the indexer, _run, _term, _caught_up and `closed`. It is taken before the
indexer's lock. No user code runs while it is held.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from informer._delivery.backlog_limit import BacklogLimit
from informer._delivery.cache import AnyCache
from informer._delivery.delta_queue import DeltaQueue, Marker
from informer._delivery.filters import Filter
from informer._delivery.recent_deletes import RecentDeletes
from informer._delivery.run import Hidden, ListenerOptions, Run
from informer._model.delta import Delta
from informer._runtime import clock
from informer._runtime.faults import WarningRation
from informer._runtime.fence import Fence
from informer._runtime.log import log
from informer._runtime.term import START_PATIENCE, Leadership, NeedsStarting, OwnSubscriber, Term
from informer._runtime.waiting import Notifier
from informer._store.indexer import Sink
from informer._watch.awaited import Ticket, at_once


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
        self.downstream_idle: Callable[[], bool] = at_once
        self._options = options
        self._indexer = cache.store
        self._lock = threading.RLock()
        self._sink: Sink | None = None
        self._run: Run | None = None
        self._term: Term | None = None
        self._heard_of_leadership = False
        self._caught_up: Ticket | None = None
        self._unsubscribe: Callable[[], None] | None = None
        self._delivering: Run | None = None
        self._spell_from = 0  # the count of merged deltas when it had last caught up
        self._warned_of_spell = False
        self._warnings = WarningRation()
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
                OwnSubscriber(lambda: self._follow(leader.current(), reported=True))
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
        self.cache.timers.set(self._check_elector, clock.after(START_PATIENCE))

    def _check_elector(self) -> None:
        elector = getattr(self._options.leader, "_inner_", None)
        if not self._indexer.synced:  # programs often wait for that before they start it
            self.expect_a_start()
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
            if self._warnings.take():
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
