"""Triggers: turns deltas into queued keys, and tells others' changes from the echoes of a key's own writes.

An echo is the watch event of a write that the key's own reconcile made. Only somebody else's change is queued
as fresh work, and only such a change cuts a failure's backoff short. An echo can arrive before the reply to
its write, so the deltas that arrive during a reconcile are judged when the reconcile ends.

_lock guards the other fields. The locks of the queue and of HotLoops are taken under it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

from informer._controller.hot_loops import HotLoops, changed_nothing
from informer._controller.outcomes import Outcome
from informer._controller.work import Work, current_work
from informer._controller.workqueue import KeyQueue, Lane
from informer._model.body import Write, echo_mark
from informer._model.delta import DELETED, Cause, Delta
from informer._runtime import clock, fork

# Bounds on what is remembered. Past them an echo is taken for somebody else's change, which costs one
# early reconcile.
_MOST_DURING_A_RECONCILE = 1000
_MOST_OF_A_FAILING_KEY = 64
_MOST_OF_THE_REST = 4096
# Writes through another library cannot be recognised, so their echoes look like others' changes.
# After many failures in a row, a key therefore waits a little even if its object changes.
_MANY_FAILURES, _LEAST_BACKOFF = 10, 1.0


class Triggers:
    def __init__(self, queue: KeyQueue[str], hot_loops: HotLoops, debounce: float) -> None:
        self._queue = queue
        self._hot_loops = hot_loops
        self._debounce = debounce
        self._lock = fork.lock()
        # For each key that is being reconciled: the arguments for _judge.
        self._arrived: dict[str, list[tuple[Delta, bool, float]]] = {}
        self._failing: dict[str, dict[Hashable, Write]] = {}  # the latest writes of each key that failed
        self._not_before: dict[str, float] = {}  # for those of _failing that fail again and again
        self._terminal: set[str] = set()  # those of _failing for which no retry is coming
        # The writes of reconciles that succeeded, as hashes so that no body is kept. Each has the round of a
        # hot loop that its echo would begin.
        self._succeeded: OrderedDict[int, int] = OrderedDict()

    def on_delta(self, key: str, delta: Delta, is_own: bool) -> None:
        """`is_own`: the delta comes from the controller's own informer."""
        with self._lock:
            arrived = self._arrived.get(key)
            if arrived is not None and len(arrived) < _MOST_DURING_A_RECONCILE:
                arrived.append((delta, is_own, clock.now()))
            else:
                self._judge(key, delta, is_own, clock.now())

    def on_enqueue(self, key: str) -> None:
        work = current_work()
        is_requeue = work is not None and work.key == key
        if work is not None and is_requeue:
            work.echo_rounds = None
        self._queue.add_at(key, Lane.AGAIN if is_requeue else Lane.FRESH, clock.after(self._debounce))

    def begin(self, work: Work) -> None:
        with self._lock:
            self._arrived[work.key] = []
            rounds = self._hot_loops.take_echo_rounds(work.key)
        if rounds and self._queue.lane_of(work.key) is not Lane.FRESH:
            work.echo_rounds = rounds

    def end(self, work: Work, outcome: Outcome) -> None:
        key = work.key
        # Reversed, so that a write wins over a later one that changed nothing and got the same reply.
        writes = work.writes_elsewhere + work.writes
        own = {each.mark: each for each in reversed(writes)} if writes else {}
        with self._lock:
            earlier = self._failing.pop(key, None) or {}
            self._terminal.discard(key)
            self._not_before.pop(key, None)
            if outcome.failed and self._queue.failures(key) >= _MANY_FAILURES:
                self._not_before[key] = clock.after(_LEAST_BACKOFF)
            if own:
                self._hot_loops.wrote(key, own.values())
            # A terminal key with no object may never come again, so it is kept only if echoes are due.
            if outcome.failed and (outcome is Outcome.ERROR or work.object or own):
                self._failing[key] = dict(list(earlier.items())[-_MOST_OF_A_FAILING_KEY:]) | own
                if outcome is Outcome.TERMINAL:
                    self._terminal.add(key)
            elif own or earlier:
                # A key that has asked to run again at once is a workflow of many steps, and no hot loop.
                before = None if outcome is Outcome.REQUEUE else work.echo_rounds
                next_round = 1 if before is None else before + 1
                self._succeeded.update({hash((key, mark)): next_round for mark in (*earlier, *own)})
                while len(self._succeeded) > _MOST_OF_THE_REST:
                    self._succeeded.popitem(last=False)
            for arrival in self._arrived.pop(key):
                self._judge(key, *arrival)

    def failing(self) -> list[str]:
        """The keys whose last reconcile failed, including those for which no retry is coming."""
        with self._lock:
            return list(self._failing)

    def forget(self, key: str) -> None:
        """Drop what is kept for a key that has moved to another replica. It may hold Secret data."""
        with self._lock:
            self._failing.pop(key, None)
            self._terminal.discard(key)
            self._not_before.pop(key, None)
            self._hot_loops.take_echo_rounds(key)

    def _judge(self, key: str, delta: Delta, is_own: bool, arrived_at: float) -> None:
        if delta.cause is Cause.REPLAY:
            self._queue.add(key, Lane.BACKGROUND)
        elif delta.cause is Cause.RESYNC:
            if key not in self._failing or key in self._terminal:
                self._queue.add_unless_waiting(key, Lane.BACKGROUND)
        else:
            lane, echo_round = self._classify(key, delta)
            held_until = self._hot_loops.hold_until(key, delta, is_own=is_own, echo_round=echo_round)
            if lane is not None:
                self._queue.add_at(
                    key, lane, max(arrived_at + self._debounce, held_until, self._not_before.get(key, 0))
                )

    def _classify(self, key: str, delta: Delta) -> tuple[Lane | None, int]:
        """The lane in which to queue the key, and the round of a hot loop that the delta would begin.

        The lane is None for an echo to a key that has failed. The round is 0 unless the delta is an echo.
        """
        if delta.cause is not Cause.WATCH:  # after a relist, one delta may stand for several writes
            return Lane.FRESH, 0
        mark, own_writes = echo_mark(delta.object, delta.type is DELETED), self._failing.get(key)
        if own_writes is not None and mark in own_writes:
            return Lane.FRESH if changed_nothing(own_writes[mark], delta.old) else None, 0
        if echo_round := self._succeeded.get(hash((key, mark)), 0):
            return (Lane.AGAIN, echo_round) if own_writes is None else (None, 0)
        return Lane.FRESH, 0
