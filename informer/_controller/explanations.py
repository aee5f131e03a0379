"""Tells people what is happening to a key: through `Controller.explain`, DEBUG lines and spans.

The key's KeyRecord says what queued the key, what delays it, and how its last reconcile ended. Three parts
can also keep a key back: the TermGate, the StaleGate and the Expectations. Their reasons change while a key
waits, so the record keeps no copy that could go out of date. `_why_held` asks those parts each time.

Nothing here waits for a worker, a handler or the server. The key may move on while it is being described.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from informer._cache.shared_cache import SharedCache
from informer._controller.key_record import KeyRecord, KeyRecords, duration
from informer._controller.outcomes import Outcome
from informer._controller.results import Result
from informer._controller.work import Work
from informer._controller.workqueue import ControllerQueue
from informer._informers.one_kind import OneKind
from informer._model.errors import printable
from informer._runtime import clock
from informer._runtime.log import is_debugging, log
from informer._runtime.tracing import Attributes, Span, is_tracing

_MOST_CHARACTERS = 2000


class Explanations:
    def __init__(
        self,
        controller: str,
        cache: SharedCache[OneKind],
        records: KeyRecords,
        queue: ControllerQueue,
        obstacles: Sequence[Callable[[str], str | None]],
    ) -> None:
        """Each of `obstacles` says why it keeps a key back, or returns None if it does not."""
        self._controller = controller
        self._cache = cache
        self._records = records
        self._queue = queue
        self._obstacles = obstacles

    def explain(self, key: str, backlog: int) -> str:
        """`backlog` is the number of events that the controller has yet to map to keys."""
        sentences = self._sentences(key, self._records.find(key) or KeyRecord(), backlog)
        return printable(" ".join(f"{each.rstrip('.')}." for each in sentences), _MOST_CHARACTERS)

    def log_if_held(self, key: str) -> None:
        if not is_debugging():
            return
        record = self._records.find(key) or KeyRecord()
        if record.running is None and (why := self._why_held(key, record)):
            log.debug("a key is held", controller=self._controller, key=key, why=why)

    def _sentences(self, key: str, record: KeyRecord, backlog: int) -> Iterator[str]:
        now = clock.now()
        if (running := record.running) is not None:
            yield f"{key} has been running for {duration(now - record.began)}{_queued_by(running.reasons)}"
            if record.arrivals or record.reasons:
                yield "A change or an enqueue has come since, and is dealt with when the reconcile ends"
            return
        if why := self._why_held(key, record):
            yield f"{key} is held{_queued_by(record.reasons)}: {why}"
        elif record.is_pending():
            yield f"{key} is queued{_queued_by(record.next_reasons(now))}, and waits for a free worker"
        else:
            yield f"{key} is idle{' until something changes' if record.is_terminal else ''}"
            if backlog:
                yield f"The controller has yet to look at {_count(backlog, 'event')}, which may queue it"
        store = self._cache.store
        if not self._cache.scope.spec.covers(key.rpartition("/")[0]):
            yield "It is not in the cache, because the controller's informer does not watch its namespace"
        elif store.synced and store.get(key) is None:
            yield "It is not in the cache"
        elif record.ending is None and not (why or record.is_pending()):
            yield "It is not failing, and no recent reconcile of it is remembered"
        if (ending := record.ending) is not None:
            yield f"Its last reconcile, {duration(now - ending.at)} ago, {ending.summary}"
        if (hidden := record.hidden) is not None:
            yield f"A predicate hid an update of {hidden.object} {duration(now - hidden.at)} ago"

    def _why_held(self, key: str, record: KeyRecord) -> str | None:
        """Say what keeps a key from being reconciled, other than busy workers. The key is not running."""
        for obstacle in self._obstacles:
            if why := obstacle(key):
                return why
        due, delay, ending = self._queue.due_of(key), record.delay, record.ending
        if due is not None and (left := due - clock.now()) > 0:
            if delay is not None and delay.until == due:
                return delay.describe(clock.now())
            if record.unshown is not None:
                return f"writing its condition failed, and is retried in {duration(left)}"
            if ending is not None and ending.is_retry:
                after = f" after {_count(record.failures, 'failure')}" if record.failures else ""
                return f"it is backing off{after}, and is retried in {duration(left)}"
            return f"its Requeue is due in {duration(left)}"
        if record.is_pending() and self._queue.is_rate_limited():
            return "it waits for the rate limit that max_per_second sets"
        return None


def report_begin(work: Work) -> None:
    """Log that a reconcile begins, and start its span."""
    about, work.is_reported = work.reconcile, True
    if is_debugging():
        log.debug(
            "a reconcile begins",
            controller=about.controller,
            key=about.key,
            reasons="; ".join(about.reasons),
            failures=about.failures,
        )
    if is_tracing():
        attributes: Attributes = {
            "informer.controller": about.controller,
            "informer.key": about.key,
            "informer.reasons": about.reasons,
            "informer.failures": about.failures,
            **({} if work.cluster is None else {"informer.cluster": work.cluster}),
        }
        work.span = Span(f"reconcile {about.controller}", attributes, is_request=False)


def report_end(work: Work, result: Result, outcome: Outcome) -> None:
    """Log that a reconcile has ended, and end its span."""
    if is_debugging() and (ending := work.record.ending) is not None:
        log.debug(
            "a reconcile has ended",
            controller=work.reconcile.controller,
            key=work.key,
            result=ending.summary,
            seconds=round(ending.at - work.began, 4),
        )
    if work.span is not None:
        work.span.end({"informer.result": outcome.label}, result if outcome.failed else None)


def _queued_by(reasons: tuple[str, ...]) -> str:
    return f" ({'reason' if len(reasons) == 1 else 'reasons'}: {'; '.join(reasons)})" if reasons else ""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
