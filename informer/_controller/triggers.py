"""Triggers: decides when a delta queues its key, and at which priority. It owns the KeyRecords.

An "echo" is the watch event of a write that the key's own reconcile made. An echo is queued at a lower
priority than somebody else's change, and does not cut a failure's backoff short. An echo can arrive before
the reply to its write, so the deltas that arrive during a reconcile are classified when the reconcile ends.
The echo of a write of the controller's condition does not queue the key at all.

_lock guards _records, their fields, _echoes_due, _condition_echoes and _lines. The locks of the queue and of
HotLoops are taken under it. A log handler may block, or call `enqueue`. So a DEBUG line is only noted under
the lock, and is logged after the lock is released. A worker may have begun the key's reconcile by then.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from typing import TypeAlias

from cachetools import LRUCache

from informer._controller.hot_loops import HotLoops, changed_nothing
from informer._controller.key_record import Delay, HiddenUpdate, KeyRecord, KeyRecords, Reconcile, with_reason
from informer._controller.outcomes import Outcome
from informer._controller.results import NOT_RECONCILED_YET, Result
from informer._controller.work import Work, current_work
from informer._controller.workqueue import ControllerQueue, Priority
from informer._model.body import echo_mark
from informer._model.delta import ADDED, DELETED, MODIFIED, Cause, Delta
from informer._runtime import clock, fork
from informer._runtime.log import is_debugging, log, reconcile_in_log

_Line: TypeAlias = tuple[str, dict[str, str]]  # the message and the fields of a DEBUG line

# Limits on what is remembered in order to recognise the watch events of a reconcile's own writes. Past a
# limit, such an event is taken for somebody else's change, which costs one early reconcile.
_MOST_ARRIVALS = 1000
_MOST_FAILED_WRITES = 64
_MOST_ECHOES_DUE = 4096
# Writes through another library cannot be recognised, so their watch events look like somebody else's
# changes, and would cut every backoff short. So after _MANY_FAILURES failures in a row, a key waits at least
# _LEAST_BACKOFF seconds, even if its object changes.
_MANY_FAILURES, _LEAST_BACKOFF = 10, 1.0

_VERBS = {ADDED: "added", MODIFIED: "modified", DELETED: "deleted"}
_DEBOUNCED = "the controller has a debounce"
_KEEPS_FAILING = f"it has failed {_MANY_FAILURES} or more times in a row"


class Triggers:
    def __init__(
        self,
        controller: str,
        records: KeyRecords,
        queue: ControllerQueue,
        hot_loops: HotLoops,
        debounce: float,
    ) -> None:
        self._controller = controller
        self._queue = queue
        self._hot_loops = hot_loops
        self._debounce = debounce
        self._lock = fork.lock()
        self._records = records
        # The watch events that are expected for the writes of successful reconciles. Each maps to how many
        # times in a row the key's own writes will then have woken it. An event may never come, so the table
        # is bounded, and holds only a hash for each event.
        self._echoes_due: OrderedDict[int, int] = OrderedDict()
        # The watch events that are expected for writes of the controller's condition. Each is a hash of the
        # key, the cluster, and the object's resourceVersions before and after the write.
        self._condition_echoes: LRUCache[int, bool] = LRUCache(_MOST_ECHOES_DUE)
        self._has_condition_echoes = False  # Asking the LRUCache for each delta would be slow.
        self._lines: tuple[_Line, ...] = ()  # Whoever adds lines takes them out before releasing the lock.

    def on_delta(self, key: str, delta: Delta, is_own: bool) -> None:
        """Queue `key` for a delta. `is_own` says that the delta is about the key's own object."""
        with self._lock:
            record = self._records.active.get(key)
            if record is not None and record.arrivals is not None and len(record.arrivals) < _MOST_ARRIVALS:
                record.arrivals.append((delta, is_own, clock.now()))
            else:
                self._queue_for(key, delta, is_own, clock.now())
            lines, self._lines = self._lines, ()
        if lines:
            self._log(lines)

    def on_enqueue(self, key: str) -> None:
        work = current_work()
        is_requeue = work is not None and work.key == key
        if work is not None and is_requeue:
            work.echo_rounds = None
        with self._lock:
            record = self._records.activate(key)
            self._add_reason(key, record, "enqueue")
            priority = Priority.REQUEUE if is_requeue else Priority.FRESH
            if self._debounce:
                self._add_later(key, record, priority, Delay(clock.after(self._debounce), _DEBOUNCED))
            else:
                self._queue.add_now(key, priority)
            lines, self._lines = self._lines, ()
        if lines:
            self._log(lines)

    def on_replay(self, keys: list[str]) -> None:
        """Note that a scan of the caches has found these keys. The caller queues them."""
        for key in dict.fromkeys(keys):
            with self._lock:
                self._add_reason(key, self._records.activate(key), "replay")
                lines, self._lines = self._lines, ()
            if lines:
                self._log(lines)

    def on_hidden(self, keys: list[str], delta: Delta) -> None:
        """Note that a predicate has kept `delta` from queueing `keys`. With no keys, only log the delta."""
        hidden = HiddenUpdate(clock.now(), f"{delta.object.kind} {delta.object.key}")
        with self._lock:
            for key in keys:
                record = self._records.activate(key)
                record.hidden = hidden
                self._records.retire_if_idle(key, record)
        if is_debugging():
            for about in [{"key": key} for key in keys] or [{}]:
                log.debug(
                    "a predicate hid an update", controller=self._controller, **about, object=hidden.object
                )

    def begin(self, work: Work) -> None:
        key = work.key
        with self._lock:
            record = work.record = self._records.active.get(key) or self._records.activate(key)
            # The reasons are missing only if a scan found the key just as its previous reconcile began.
            reasons = record.next_reasons(work.began) or ("replay",)
            record.began = work.began
            record.running = work.reconcile = Reconcile(self._controller, key, record.failures, reasons)
            is_woken = bool(record.reasons)
            if self._queue.is_added_again(key):
                # The latest reason came after the worker took the key, so it causes another reconcile too.
                record.reasons = record.reasons[-1:]
            else:
                record.reasons, record.delay = (), None
            record.arrivals, record.hidden = [], None
            echo_loop, record.echo_loop = record.echo_loop, None
            unshown, record.unshown = record.unshown, None
        if unshown is not None:
            if is_woken or work.term is not unshown.term or clock.now() >= unshown.due:
                self._queue.forget(work.key)  # The failed writes of the condition were not failed reconciles.
            else:
                work.unshown = unshown
        if echo_loop is not None and self._queue.priority_of(work.key) is not Priority.FRESH:
            work.echo_rounds = echo_loop.rounds

    def end(self, work: Work, result: Result, outcome: Outcome) -> None:
        key, record = work.key, work.record
        # Index the writes by `mark`, which matches a write to its watch event. A write that changes nothing
        # has the same mark as the write before it. The list is reversed so that the earlier write is kept.
        writes = work.writes_elsewhere + work.writes
        own = {each.mark: each for each in reversed(writes)} if writes else {}
        with self._lock:
            earlier, record.failed_writes = record.failed_writes or {}, None
            record.is_terminal = outcome is Outcome.TERMINAL
            keeps_failing = outcome.failed and self._queue.failures(key) >= _MANY_FAILURES
            record.not_before = clock.after(_LEAST_BACKOFF) if keeps_failing else 0.0
            for versions in work.condition_writes:
                self._condition_echoes[hash((key, work.cluster, *versions))] = True
                self._has_condition_echoes = True
            if own:
                self._hot_loops.wrote(key, own.values())
            # Remember the writes of a failed reconcile, so that their watch events do not cut the backoff
            # short. A key with a TerminalError and no object may never be queued again, so it is remembered
            # only if it has written something.
            if outcome.failed and (outcome is Outcome.ERROR or work.object or own):
                record.failed_writes = dict(list(earlier.items())[-_MOST_FAILED_WRITES:]) | own
            elif own or earlier:
                # A reconcile that returns Requeue() is one step of a longer workflow. So start again at
                # counting how often the key's own writes have woken it.
                before = None if outcome is Outcome.REQUEUE else work.echo_rounds
                next_round = 1 if before is None else before + 1
                self._echoes_due.update({hash((key, mark)): next_round for mark in (*earlier, *own)})
                while len(self._echoes_due) > _MOST_ECHOES_DUE:
                    self._echoes_due.popitem(last=False)
            arrivals, record.arrivals = record.arrivals or (), None
            if result is NOT_RECONCILED_YET:  # The user's method has yet to be called for these reasons.
                record.reasons = functools.reduce(with_reason, record.reasons, work.reconcile.reasons)
            for arrival in arrivals:
                self._queue_for(key, *arrival)
            record.running = None
            self._records.retire_if_idle(key, record)
            lines, self._lines = self._lines, ()
        if lines:
            self._log(lines)

    def failing(self) -> list[str]:
        """The keys whose last reconcile failed, including those for which no retry is coming."""
        with self._lock:
            return [key for key, record in self._records.active.items() if record.failed_writes is not None]

    def forget(self, key: str) -> None:
        """Drop the history of a key that this replica no longer works on. Its writes may hold Secret data.

        The key's reasons are kept, because the key is reconciled if its shard comes back.
        """
        with self._lock:
            if (record := self._records.active.get(key)) is not None:
                self._records.active[key] = KeyRecord(record.next_reasons(clock.now()))
                record.failed_writes = record.unshown = None  # A finished Work may still refer to the record.

    def _queue_for(self, key: str, delta: Delta, is_own: bool, arrived_at: float) -> None:
        record = self._records.activate(key)
        if delta.cause is Cause.REPLAY:
            self._add_reason(key, record, "replay")
            self._queue.add_now(key, Priority.BACKGROUND)
        elif delta.cause is Cause.RESYNC:
            if record.failed_writes is None or record.is_terminal:  # A resync does not cut a backoff short.
                self._add_reason(key, record, "resync")
                self._queue.add_unless_debounced(key, Priority.BACKGROUND)
        else:
            priority, echo_round = self._classify(key, record, delta)
            delay = self._hot_loops.delay_for(key, record, delta, is_own=is_own, echo_round=echo_round)
            if priority is None:
                self._records.retire_if_idle(key, record)
                return
            change = f"{delta.object.kind} {delta.object.key} was {_VERBS[delta.type]}"
            self._add_reason(key, record, f"{change} by this key's reconcile" if echo_round else change)
            if delay or self._debounce or record.not_before:
                others = (
                    Delay(arrived_at + self._debounce, _DEBOUNCED),
                    Delay(record.not_before, _KEEPS_FAILING),
                )
                self._add_later(key, record, priority, max(delay, *others) if delay else max(others))
            else:
                self._queue.add_now(key, priority)

    def _add_reason(self, key: str, record: KeyRecord, reason: str) -> None:
        record.reasons = with_reason(record.reasons, reason) if record.reasons else (reason,)
        if is_debugging():
            self._lines += (("a key is queued", {"key": key, "reason": reason}),)

    def _log(self, lines: tuple[_Line, ...]) -> None:
        # If a reconcile has enqueued another key, the line is about that other key.
        token = reconcile_in_log.set(None)
        try:
            for message, fields in lines:
                log.debug(message, controller=self._controller, **fields)
        finally:
            reconcile_in_log.reset(token)

    def _add_later(self, key: str, record: KeyRecord, priority: Priority, delay: Delay) -> None:
        """Make `key` ready when `delay` ends, unless the key is ready already or is due sooner."""
        self._queue.add_at(key, priority, delay.until)
        if self._queue.due_of(key) == delay.until:
            record.delay = delay
            if is_debugging():
                self._lines += (("a key is held", {"key": key, "why": delay.describe(clock.now())}),)

    def _classify(self, key: str, record: KeyRecord, delta: Delta) -> tuple[Priority | None, int]:
        """Return the priority at which `delta` queues `key`, and a count that is used to detect hot loops.

        The priority is None, so the key is not queued, if the key has failed and `delta` is the event of its
        own write, or if `delta` holds only our write of the condition. The count is 0 unless `delta` is the
        event of a successful reconcile's own write. Then it says how many times in a row such events will
        have woken the key.
        """
        if delta.cause is not Cause.WATCH:  # After a relist, one delta may stand for several writes.
            return Priority.FRESH, 0
        if self._has_condition_echoes and delta.old is not None and delta.object.key == key:
            versions = delta.old.resource_version, delta.object.resource_version
            if hash((key, delta.object.cluster, *versions)) in self._condition_echoes:
                return None, 0
        if not (failed_writes := record.failed_writes) and not self._echoes_due:
            return Priority.FRESH, 0
        mark = echo_mark(delta.object, delta.type is DELETED)
        if failed_writes is not None and mark in failed_writes:
            return Priority.FRESH if changed_nothing(failed_writes[mark], delta.old) else None, 0
        if echo_round := self._echoes_due.get(hash((key, mark)), 0):
            return (Priority.REQUEUE, echo_round) if failed_writes is None else (None, 0)
        return Priority.FRESH, 0
