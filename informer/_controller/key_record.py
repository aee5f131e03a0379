"""KeyRecord: what a controller remembers about a key, including why the key is queued or delayed.

`Controller.explain`, `current_reconcile`, the DEBUG lines and the span of a reconcile all read this record.

The lock of Triggers guards KeyRecords, and the fields of each record unless the field says otherwise.
explanations.py reads them with no lock, so the values that it reads are replaced and never changed.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from informer._controller.results import Result
from informer._model.body import Write
from informer._model.delta import Delta
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.term import Term

# The first and the longest delay, in seconds, for a key that its own writes keep waking.
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 60.0
_MOST_REASONS = 5
_MOST_IDLE = 4096  # Only this many idle keys are remembered.


class Reconcile(msgspec.Struct, frozen=True, gc=False):
    """One call of `reconcile` or `finalize`, as `current_reconcile()` describes it."""

    controller: str
    key: str
    failures: int
    reasons: tuple[str, ...]


class Ending(msgspec.Struct, frozen=True, gc=False):
    """How a reconcile ended."""

    at: float
    summary: str  # such as "succeeded" or "failed with ValueError"
    due: float  # when the result asks for the next reconcile, or infinity if it asks for none
    is_retry: bool  # True if that next reconcile follows a failure, and False if it follows a Requeue


class Delay(NamedTuple):
    """Why a change does not make its key ready at once."""

    until: float
    why: str

    def describe(self, now: float) -> str:
        return f"{self.why}, so it waits {duration(self.until - now)} more"


class HiddenUpdate(NamedTuple):
    """An update that a predicate kept from queueing the key."""

    at: float
    object: str  # the kind and key of the object that was updated


@dataclass
class LoopRounds:
    """Counts how often in a row a key's own writes have woken it, and gives the delay for the next time."""

    limit: int  # the count from which the key is delayed
    rounds: int = 0
    hold_until: float = 0.0

    @property
    def is_hot(self) -> bool:
        return self.rounds >= self.limit

    @property
    def delay(self) -> float:
        past = min(self.rounds - self.limit, 32)
        return min(_FIRST_DELAY * 2.0**past, _LONGEST_DELAY) if self.is_hot else 0.0

    def reach(self, rounds: int) -> None:
        self.rounds = rounds
        self.hold_until = clock.after(self.delay) if self.is_hot else 0.0


@dataclass
class FailureStreak:
    """What has been logged of a key's failures since its last success."""

    began: float
    next_summary: int  # the count of failures at which "keeps failing" is logged next
    failures: int = 0
    tracebacks: set[Hashable] = field(default_factory=set)  # a signature of each traceback that was logged
    terminal: Hashable = None  # a signature of the last TerminalError that was logged
    has_logged_namespace: bool = False  # whether a refusal by a terminating namespace was logged


class UnshownResult(NamedTuple):
    """The result of a reconcile, kept because writing it to the object's condition has failed."""

    object: Object  # what the reconcile was given
    result: Result
    due: float  # when the result itself asks for the next reconcile
    term: Term


@dataclass(eq=False, slots=True)
class KeyRecord:
    # What has queued the key since its last reconcile began. A retry or a Requeue is in `ending` instead.
    reasons: tuple[str, ...] = ()
    delay: Delay | None = None  # Of the delays that those reasons were given, this one ends first.
    hidden: HiddenUpdate | None = None  # the latest since the last reconcile began
    running: Reconcile | None = None
    began: float = 0.0  # when the latest reconcile began
    ending: Ending | None = None  # Only the key's worker sets this.
    # The deltas that have arrived during the running reconcile, or None between reconciles. Each comes with
    # whether it is about the key's own object, and the moment when it arrived.
    arrivals: list[tuple[Delta, bool, float]] | None = None
    # None unless the last reconcile failed. Then it has the key's latest writes, by the `echo_mark` that
    # matches a write to its watch event.
    failed_writes: dict[Hashable, Write] | None = None
    is_terminal: bool = False  # The last reconcile raised TerminalError, so no retry is coming.
    not_before: float = 0.0  # Even a change does not queue the key before this moment.
    streak: FailureStreak | None = None  # Only the key's worker changes this.
    echo_loop: LoopRounds | None = None  # set while the watch event of its own write has the key queued
    unshown: UnshownResult | None = None  # Only the key's worker changes this.

    @property
    def failures(self) -> int:
        """How many of the key's reconciles have failed in a row."""
        return 0 if (streak := self.streak) is None else streak.failures

    def is_pending(self) -> bool:
        """Whether another reconcile of the key is coming, even if nothing more changes."""
        return bool(self.reasons) or (self.ending is not None and self.ending.due < math.inf)

    def next_reasons(self, now: float) -> tuple[str, ...]:
        """The reasons of a reconcile that begins at `now`.

        A retry or a Requeue is among them, unless something else has queued the key before it was due.
        """
        ending, reasons = self.ending, self.reasons
        if ending is not None and ending.due < math.inf and (now >= ending.due or not reasons):
            return with_reason(reasons, "retry" if ending.is_retry else "requeue")
        return reasons


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{round(max(seconds, 0), 3):.2g} s"


def with_reason(reasons: tuple[str, ...], reason: str) -> tuple[str, ...]:
    """Add `reason` unless it is there already. Of too many reasons, the first few and the latest are kept."""
    return reasons if reason in reasons else (*reasons[: _MOST_REASONS - 1], reason)


class KeyRecords:
    """The records of one controller's keys.

    A record is active while its key is queued, held, running or failing. After that it serves only `explain`,
    and is dropped once _MOST_IDLE other keys have become idle.
    """

    def __init__(self) -> None:
        self.active: dict[str, KeyRecord] = {}
        self._idle: OrderedDict[str, KeyRecord] = OrderedDict()

    def find(self, key: str) -> KeyRecord | None:
        """Return the record of `key`, if there is one. This needs no lock."""
        # Look in `active` twice, in case the record moves there between the first two look-ups.
        return self.active.get(key) or self._idle.get(key) or self.active.get(key)

    def activate(self, key: str) -> KeyRecord:
        """Return the record of `key`, or a new one. It is kept until `retire_if_idle` finds it idle."""
        if (record := self.active.get(key)) is None:
            record = self.active[key] = self._idle.get(key) or KeyRecord()
            self._idle.pop(key, None)
        return record

    def retire_if_idle(self, key: str, record: KeyRecord) -> None:
        """Let `record` be dropped in time, if the controller would work as well without it."""
        is_failing = record.failed_writes is not None or record.streak or record.unshown
        if is_failing or record.running or record.echo_loop or record.is_pending():
            return
        active, idle = self.active, self._idle
        idle[key] = record
        del active[key]
        if not active:
            active.clear()  # A dict that was emptied key by key keeps its size until clear().
        if len(idle) > _MOST_IDLE:
            idle.popitem(False)
