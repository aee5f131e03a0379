"""Outcomes: decides from a reconcile's result when its key is reconciled again, and what is reported.

There is no lock. A key is in one worker at a time, and only that worker touches its FailureStreak.
"""

from __future__ import annotations

import math
import re
import traceback
from enum import Enum, auto

from informer._cache.indexer import Indexer
from informer._controller.key_record import Ending, FailureStreak
from informer._controller.recorder import EventRecorder
from informer._controller.results import (
    NOT_RECONCILED_YET,
    RECONCILE_FAILED,
    SUCCEEDED,
    Requeue,
    Result,
    describe,
    leaves_of,
    summarize,
    terminal_in,
)
from informer._controller.work import Work
from informer._controller.workers import Interrupted
from informer._controller.workqueue import ControllerQueue, Priority
from informer._model.errors import NotLeader, TerminalError, is_namespace_terminating, printable
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import log

_FIRST_EVENT = 3  # From this many failures in a row, each failure is recorded as a Warning Event.
_FIRST_SUMMARY = 8  # "keeps failing" is logged at this many failures in a row, and then at each doubling.
# At most this many different tracebacks are logged for one key, until its reconcile succeeds again.
_MOST_TRACEBACKS = 5
# A namespace that is being deleted never accepts a new object again, so a quick retry cannot help.
_RETRY_IN_TERMINATING_NAMESPACE = 300.0
_MOST_SUMMARY_CHARACTERS = 400
_WORD_WITH_A_DIGIT = re.compile(r"\b(?=[^\W\d]*\d)\w+")


class Outcome(Enum):
    SUCCESS = auto()
    REQUEUE = auto()
    REQUEUE_AFTER = auto()
    ERROR = auto()
    TERMINAL = auto()

    def __init__(self, value: int) -> None:
        self.failed = self.name in ("ERROR", "TERMINAL")
        # This is the value of the label "result" in controller-runtime's metrics.
        self.label = "error" if self.failed else self.name.lower()


class Outcomes:
    def __init__(
        self, controller: str, queue: ControllerQueue, events: EventRecorder, store: Indexer
    ) -> None:
        self._store = store
        self._controller = controller
        self._queue = queue
        self._events = events

    def settle(self, work: Work, result: Result) -> Outcome:
        """Queue the key again if `result` calls for that. Call this while the key is still in its worker."""
        record = work.record
        if result is None and record.streak is None and record.unshown is None:  # the common case
            self._queue.forget(work.key)
            record.ending = Ending(clock.now(), SUCCEEDED, math.inf, False)
            return Outcome.SUCCESS
        outcome = self._settle(work, result)
        if work.record.unshown is not None:
            if outcome is Outcome.ERROR:
                work.record.unshown = None  # The retry of the reconcile will write the condition.
            else:
                self._retry(work)
        summary = summarize(result)
        if outcome.failed:
            summary = printable(summary + _note_on_failure(work, result), _MOST_SUMMARY_CHARACTERS)
        is_retry = outcome.failed or work.record.unshown is not None
        work.record.ending = Ending(clock.now(), summary, work.due, is_retry)
        return outcome

    def _retry(self, work: Work) -> float:
        """Queue the key again after its backoff, and return that delay."""
        now = clock.now()
        delay = self._queue.retry(work.key)
        work.due = min(work.due, now + delay)
        return delay

    def _queue_after(self, work: Work, delay: float) -> None:
        work.due = clock.after(delay)
        self._queue.add_after(work.key, delay)

    def _reset_backoff(self, work: Work) -> None:
        """Reset the key's backoff, unless it is counting failed writes of the condition."""
        if work.unshown is None or work.record.unshown is None:
            self._queue.forget(work.key)

    def _settle(self, work: Work, result: Result) -> Outcome:
        key = work.key
        if result is NOT_RECONCILED_YET:
            self._queue.forget(key)
            self._queue.refund(key)
            self._queue.add_now(key, self._queue.priority_of(key))
            return Outcome.REQUEUE
        if result is None or isinstance(result, Requeue):
            self._reset_backoff(work)
            if (streak := work.record.streak) is not None:
                work.record.streak = None
                if streak.failures:
                    log.info("reconcile works again", **self._about(key, streak))
            if result is None:
                return Outcome.SUCCESS
            self._queue_after(work, result.after)
            return Outcome.REQUEUE_AFTER if result.after else Outcome.REQUEUE
        if (terminal := terminal_in(result)) is not None:
            self._reset_backoff(work)
            if work.unshown is None:  # Otherwise the error is an earlier one, and has been reported.
                self._give_up(work, terminal)
            return Outcome.TERMINAL
        if all(map(is_namespace_terminating, leaves_of(result))):
            self._wait_for_namespace(work, result)
        elif not isinstance(result, Cancelled):
            retry_in = self._retry(work)
            if isinstance(result, NotLeader):
                log.info("leadership was lost during a reconcile", controller=self._controller, key=key)
            elif isinstance(result, Interrupted):
                log.warning(
                    "a reconcile was cancelled", controller=self._controller, key=key, retry_in=retry_in
                )
            else:
                self._log_failure(work, result, retry_in)
        return Outcome.ERROR

    def _wait_for_namespace(self, work: Work, error: BaseException) -> None:
        """Retry much later, and log once. The deletion of a namespace is no fault of the controller's."""
        self._queue.forget(work.key)
        self._queue_after(work, _RETRY_IN_TERMINATING_NAMESPACE)
        streak = _streak_of(work)
        if not streak.has_logged_namespace:
            streak.has_logged_namespace = True
            log.info(
                "a reconcile cannot create an object, because its namespace is being deleted",
                controller=self._controller,
                key=work.key,
                error=str(leaves_of(error)[0]),
                retry_in=_RETRY_IN_TERMINATING_NAMESPACE,
            )

    def _log_failure(self, work: Work, error: BaseException, retry_in: float) -> None:
        key, about_prune = work.key, _about_dropped_prune(work)
        streak = _count_failure(work)
        streak.terminal = None
        if streak.failures >= _FIRST_EVENT and (obj := work.object or self._store.get(key)) is not None:
            self._events.record(obj, "Warning", RECONCILE_FAILED, describe(error))
        text = "".join(traceback.format_exception_only(error)).strip()
        # The signature decides whether this failure has been logged before. Numbers and IDs are left out of
        # it, since they differ between tries of the same failure.
        places = frozenset((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
        signature = places, _WORD_WITH_A_DIGIT.sub("", text), bool(about_prune)
        if signature not in streak.tracebacks and len(streak.tracebacks) < _MOST_TRACEBACKS:
            streak.tracebacks.add(signature)
            log.error(
                "reconcile failed",
                exc_info=error,
                controller=self._controller,
                key=key,
                retry_in=retry_in,
                **about_prune,
            )
        elif streak.failures >= streak.next_summary:
            streak.next_summary = 2 * streak.failures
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
        obj, streak = work.object, _count_failure(work)
        if obj is None:
            # The object is gone and its key may never be queued again, so keep no record of its failures.
            work.record.streak = None
        terminal = error.reason, str(error), obj and (obj.uid, obj.generation)
        # Log the same error again if the spec has changed. For a kind that has no generation, any change to
        # the object may be a change of its spec.
        changed = (
            obj is not None and obj.generation is None and self._queue.priority_of(work.key) is Priority.FRESH
        )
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

    def _about(self, key: str, streak: FailureStreak) -> dict[str, object]:
        seconds = round(clock.now() - streak.began)
        return {"controller": self._controller, "key": key, "failures": streak.failures, "seconds": seconds}


def _note_on_failure(work: Work, error: Result) -> str:
    """Name the cause of a failure whose class alone would be misleading."""
    if isinstance(error, TimeoutError) and work.deadline < math.inf:
        return ", as it took longer than reconcile_timeout"
    if error is not None and is_namespace_terminating(error):
        return ", as a namespace is being deleted"
    return ""


def _streak_of(work: Work) -> FailureStreak:
    work.record.streak = work.record.streak or FailureStreak(clock.now(), _FIRST_SUMMARY)
    return work.record.streak


def _count_failure(work: Work) -> FailureStreak:
    streak = _streak_of(work)
    streak.failures += 1
    return streak


def _about_dropped_prune(work: Work) -> dict[str, str]:
    """Return a hint for the log, if the failed reconcile called `prune` and so left children undeleted.

    The deletes of `prune` are made only if the reconcile returns. But the reconcile may have failed for lack
    of a node port or a quota that those deletes would have freed.
    """
    if not any(each.unwanted() for each in work.pending_prunes):
        return {}
    return {"prune": "it deleted nothing, as the reconcile failed; to make room first, pass now=True"}
