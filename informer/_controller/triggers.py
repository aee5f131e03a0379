"""Triggers: turns deltas into queued keys, and tells others' changes from the echoes of a key's own writes.

Only somebody else's change is fresh work, and only that cuts a failure's backoff short. An echo can arrive
before the reply to its write, so what arrives during a reconcile is judged when that ends.

_lock guards the other fields. The locks of the queue and of Fights are taken under it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

from informer._controller.fights import Fights
from informer._controller.key_queue import KeyQueue, Lane
from informer._controller.outcomes import Outcome
from informer._controller.work import Work, current_work
from informer._model.delta import DELETED, Cause, Delta
from informer._model.object import Object
from informer._model.write import Write, echo_mark
from informer._runtime import clock, fork

# Past these bounds an echo passes for somebody else's change, which costs one early reconcile.
_MOST_DURING_A_RECONCILE = 1000
_MOST_OF_A_FAILING_KEY = 64
_MOST_OF_THE_REST = 4096
# Writes through another library cannot be recognised, so a key that keeps failing always gets some rest.
_MANY_FAILURES, _LEAST_BACKOFF = 10, 1.0


class Triggers:
    def __init__(self, queue: KeyQueue[str], fights: Fights, debounce: float) -> None:
        self._queue = queue
        self._fights = fights
        self._debounce = debounce
        self._lock = fork.lock()
        # For each key that is being reconciled: the arguments for _judge.
        self._arrived: dict[str, list[tuple[Delta, bool, float]]] = {}
        self._failing: dict[str, dict[Hashable, Write]] = {}  # the latest writes of each key that failed
        self._not_before: dict[str, float] = {}  # for those of _failing that fail again and again
        self._terminal: set[str] = set()  # those of _failing for which no retry is coming
        self._succeeded: OrderedDict[int, None] = OrderedDict()  # hashes, so that no body is kept

    def on_delta(self, key: str, delta: Delta, is_own: bool) -> None:
        """`is_own`: the delta comes from the controller's own informer."""
        with self._lock:
            arrived = self._arrived.get(key)
            if arrived is not None and len(arrived) < _MOST_DURING_A_RECONCILE:
                arrived.append((delta, is_own, clock.now()))
            else:
                self._judge(key, delta, is_own, clock.now())

    def on_enqueue(self, key: str) -> None:
        work = current_work.get()
        is_requeue = work is not None and work.key == key
        self._queue.add_at(key, Lane.AGAIN if is_requeue else Lane.FRESH, clock.after(self._debounce))

    def begin(self, key: str) -> None:
        with self._lock:
            self._arrived[key] = []

    def end(self, work: Work, outcome: Outcome) -> None:
        key = work.key
        # Reversed, so that a write wins over a later one that changed nothing and got the same reply.
        writes = work.any_writes + work.writes
        own = {each.mark: each for each in reversed(writes)} if writes else {}
        with self._lock:
            earlier = self._failing.pop(key, None) or {}
            self._terminal.discard(key)
            self._not_before.pop(key, None)
            if outcome.failed and self._queue.failures(key) >= _MANY_FAILURES:
                self._not_before[key] = clock.after(_LEAST_BACKOFF)
            if own:
                self._fights.wrote(key, own.values())
            # A terminal key with no object may never come again, so it is kept only if echoes are due.
            if outcome.failed and (outcome is Outcome.ERROR or work.object or own):
                self._failing[key] = dict(list(earlier.items())[-_MOST_OF_A_FAILING_KEY:]) | own
                if outcome is Outcome.TERMINAL:
                    self._terminal.add(key)
            elif own or earlier:
                self._succeeded.update(dict.fromkeys(hash((key, mark)) for mark in (*earlier, *own)))
                while len(self._succeeded) > _MOST_OF_THE_REST:
                    self._succeeded.popitem(last=False)
            for arrival in self._arrived.pop(key):
                self._judge(key, *arrival)

    def failing(self) -> list[str]:
        """Also those for which no retry is coming."""
        with self._lock:
            return list(self._failing)

    def forget(self, key: str) -> None:
        """For a key that is another replica's now. Its writes may hold Secret data."""
        with self._lock:
            self._failing.pop(key, None)
            self._terminal.discard(key)
            self._not_before.pop(key, None)

    def _judge(self, key: str, delta: Delta, is_own: bool, arrived_at: float) -> None:
        if delta.cause is Cause.REPLAY:
            self._queue.add(key, Lane.BACKGROUND)
        elif delta.cause is Cause.RESYNC:
            if key not in self._failing or key in self._terminal:
                self._queue.add_unless_waiting(key, Lane.BACKGROUND)
        else:
            held_until = self._fights.hold_until(key, delta, is_own=is_own)
            if (lane := self._lane_for(key, delta)) is not None:
                self._queue.add_at(
                    key, lane, max(arrived_at + self._debounce, held_until, self._not_before.get(key, 0))
                )

    def _lane_for(self, key: str, delta: Delta) -> Lane | None:
        """None for an echo that comes to a key which has failed."""
        if delta.cause is not Cause.WATCH:  # after a relist, one delta may stand for several writes
            return Lane.FRESH
        mark, own_writes = echo_mark(delta.object, delta.type is DELETED), self._failing.get(key)
        if own_writes is not None and mark in own_writes:
            return Lane.FRESH if _changed_nothing(own_writes[mark], delta.old) else None
        if hash((key, mark)) in self._succeeded:
            return Lane.AGAIN if own_writes is None else None
        return Lane.FRESH


def _changed_nothing(write: Write, old: Object | None) -> bool:
    """The reply to a write that changes nothing has the version of the last change, whoever made that."""
    sent = write.sent
    if old is None or old.partial or not isinstance(sent, Mapping):
        return False
    if version := (sent.get("metadata") or {}).get("resourceVersion"):
        return bool(version == write.object.resource_version)
    return _holds(old.to_dict(), sent)


def _holds(have: Any, patch: Any) -> bool:
    if isinstance(patch, Mapping):
        return isinstance(have, dict) and all(_holds(have.get(name), value) for name, value in patch.items())
    return bool(have == patch)
