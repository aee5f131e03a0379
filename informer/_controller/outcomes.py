"""Outcomes: what follows from the result of a turn. When the key comes again, and what the log is told.

There is no lock: a key is in one worker at a time, and only that worker touches its entries.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from informer._controller.reconciler import NOT_RECONCILED_YET, Requeue
from informer._controller.recorder import EventRecorder
from informer._controller.work import Work
from informer._controller.workers import Interrupted, TurnResult
from informer._controller.workqueue import KeyQueue, Lane
from informer._model.errors import NotLeader, TerminalError
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import log

_FIRST_COUNT = 8  # failures in a row at which their count is first logged; then at each doubling
_MOST_TRACEBACKS = 5  # for one key, until it works again
_WORD_WITH_A_DIGIT = re.compile(r"\b(?=[^\W\d]*\d)\w+")


class Outcome(Enum):
    SUCCESS = auto()
    REQUEUE = auto()
    REQUEUE_AFTER = auto()
    ERROR = auto()
    TERMINAL = auto()

    def __init__(self, value: int) -> None:
        self.failed = self.name in ("ERROR", "TERMINAL")
        self.label = "error" if self.failed else self.name.lower()  # controller-runtime's, for metrics


@dataclass
class _Streak:
    """The failures of one key since it last worked."""

    began: float
    failures: int = 0
    next_count: int = _FIRST_COUNT
    ways: set[Hashable] = field(default_factory=set)  # those whose traceback has been logged
    terminal: Hashable = None  # the last TerminalError that was announced


class Outcomes:
    def __init__(self, controller: str, queue: KeyQueue[str], events: EventRecorder) -> None:
        self._controller = controller
        self._queue = queue
        self._events = events
        self._streaks: dict[str, _Streak] = {}

    def settle(self, work: Work, result: TurnResult) -> Outcome:
        """Call it while the key is still in its worker."""
        key = work.key
        if result is NOT_RECONCILED_YET:
            self._queue.forget(key)
            self._queue.refund(key)
            self._queue.add(key, self._queue.lane_of(key))
            return Outcome.REQUEUE
        if result is None or isinstance(result, Requeue):
            self._queue.forget(key)
            if (streak := self._streaks.pop(key, None)) is not None:
                log.info("reconcile works again", **self._about(key, streak))
            if result is None:
                return Outcome.SUCCESS
            self._queue.add_after(key, result.after)
            return Outcome.REQUEUE_AFTER if result.after else Outcome.REQUEUE
        if (terminal := _terminal_in(result)) is not None:
            self._queue.forget(key)
            self._give_up(work, terminal)
            return Outcome.TERMINAL
        if not isinstance(result, Cancelled):
            retry_in = self._queue.retry(key)
            if isinstance(result, NotLeader):
                log.info("leadership was lost during a reconcile", controller=self._controller, key=key)
            elif isinstance(result, Interrupted):
                log.warning(
                    "a reconcile was cancelled", controller=self._controller, key=key, retry_in=retry_in
                )
            else:
                self._log_failure(work, result, retry_in)
        return Outcome.ERROR

    def forget(self, key: str) -> None:
        self._streaks.pop(key, None)

    def _count_failure(self, key: str) -> _Streak:
        streak = self._streaks.setdefault(key, _Streak(clock.now()))
        streak.failures += 1
        return streak

    def _log_failure(self, work: Work, error: BaseException, retry_in: float) -> None:
        key, about_prune = work.key, _about_dropped_prune(work)
        streak = self._count_failure(key)
        streak.terminal = None
        text = "".join(traceback.format_exception_only(error)).strip()
        # Numbers and IDs in a message change from one try to the next, and make no new failure of it.
        places = frozenset((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
        way = places, _WORD_WITH_A_DIGIT.sub("", text), bool(about_prune)
        if way not in streak.ways and len(streak.ways) < _MOST_TRACEBACKS:
            streak.ways.add(way)
            log.error(
                "reconcile failed",
                exc_info=error,
                controller=self._controller,
                key=key,
                retry_in=retry_in,
                **about_prune,
            )
        elif streak.failures >= streak.next_count:
            streak.next_count = 2 * streak.failures
            log.error(
                "reconcile keeps failing",
                **self._about(key, streak),
                error=text,
                retry_in=retry_in,
                **about_prune,
            )
        else:
            log.debug("reconcile failed", controller=self._controller, key=key, retry_in=retry_in)

    def _give_up(self, work: Work, error: TerminalError) -> None:
        obj, streak = work.object, self._count_failure(work.key)
        if obj is None:
            del self._streaks[work.key]  # nothing may ever come for this key again
        terminal = error.reason, str(error), obj and (obj.uid, obj.generation)
        # A kind with no generation cannot show that its spec is new, so any change may be that.
        changed = obj is not None and obj.generation is None and self._queue.lane_of(work.key) is Lane.FRESH
        if terminal != streak.terminal or changed:
            streak.terminal = terminal
            log.error(
                "reconcile cannot succeed; waiting for a change",
                controller=self._controller,
                key=work.key,
                reason=error.reason,
                error=str(error),
                **_about_dropped_prune(work),
            )
            if obj is not None:
                self._events.record(obj, "Warning", error.reason, str(error))

    def _about(self, key: str, streak: _Streak) -> dict[str, object]:
        seconds = round(clock.now() - streak.began)
        return {"controller": self._controller, "key": key, "failures": streak.failures, "seconds": seconds}


def _about_dropped_prune(work: Work) -> dict[str, str]:
    """The reconcile may have failed for want of a node port or a quota that the prune would have freed."""
    if not any(each.unwanted() for each in work.pending_prunes):
        return {}
    return {"prune": "it deleted nothing, as the reconcile failed; to make room first, pass now=True"}


def _terminal_in(error: BaseException) -> TerminalError | None:
    """A TaskGroup wraps what its tasks raise. If anything else is among it, a retry may still help."""
    if isinstance(error, BaseExceptionGroup):
        found = [_terminal_in(each) for each in error.exceptions]
        return None if None in found else found[0]
    return error if isinstance(error, TerminalError) else None
