"""Kubernetes Events, sent in the background, with repeats folded into a count.

_lock guards _pending, _sending and _overflows. The rest belongs to the sending thread, which runs only while
there is work.

How many Events one object may get for one reason, by client-go's figures. For one thread.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from informer._client.client import Client
from informer._model.conditions import timestamp
from informer._model.errors import Forbidden, NotFound
from informer._model.object import Object
from informer._model.resource import Resource, url_path
from informer._model.validation import object_key
from informer._runtime import clock, fork
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import log
from informer._runtime.retry import Backoff, FailureTracker
from informer._runtime.threads import Executor

_BURST = 25
_REFILL_SECONDS = 300.0
# From so many different messages on, with no pause as long as this, they go into one Event.
_COMBINE_FROM = 10
_COMBINE_WITHIN = 600.0


class Allowance:
    def __init__(self) -> None:
        self._tokens = float(_BURST)
        self._counted_at = self._last_at = clock.now()
        self._messages: set[str] = set()
        self._dropped: dict[str, int] = {}  # occurrences that the next request for a message is to count
        self._has_dropped = False

    def is_combining(self, message: str) -> bool:
        if clock.now() - self._last_at > _COMBINE_WITHIN:
            self._messages.clear()
            self._dropped.clear()
        self._last_at = clock.now()
        if len(self._messages) < _COMBINE_FROM - 1:
            self._messages.add(message)
        return message not in self._messages

    def spend(self, message: str, times: int) -> int:
        """How many occurrences to report now, or 0 if the ration is used up."""
        now = clock.now()
        self._tokens = min(self._tokens + (now - self._counted_at) / _REFILL_SECONDS, _BURST)
        self._counted_at, times = now, times + self._dropped.pop(message, 0)
        if self._tokens < 1:
            self._dropped[message] = times
            return 0
        self._has_dropped &= self._tokens < _BURST
        self._tokens -= 1
        return times

    def is_first_drop(self) -> bool:
        """Since the ration was last full."""
        first, self._has_dropped = not self._has_dropped, True
        return first


class EventRation:
    def __init__(self) -> None:
        self._allowances: LRUCache[Hashable, Allowance] = LRUCache(4096)

    def of(self, subject: Hashable) -> Allowance:
        return self._allowances.setdefault(subject, Allowance())


_EVENTS = Resource("", "v1", "events", "Event")
_MAX_PENDING = 1000
_MAX_MESSAGE_BYTES = 1024
_COMBINED = "(combined from similar events): "
_FOLD_SECONDS = 3600  # how long the server keeps an Event


class _Occurrence(NamedTuple):
    api_version: str
    kind: str
    namespace: str | None
    name: str
    uid: str
    type: str
    reason: str
    message: str


class EventRecorder:
    def __init__(self, client: Client, component: str, on_idle: Callable[[], None]) -> None:
        self._client = client
        self._component = component
        self._on_idle = on_idle
        self._threads = Executor("events", 1)
        self._sent: TTLCache[_Occurrence, tuple[str, int]] = TTLCache(
            4096, _FOLD_SECONDS, lambda: clock.now()
        )
        self._ration = EventRation()
        self._faults = FailureTracker("recording Events", Backoff(), outcome="dropping them")
        self.after_fork()
        fork.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[_Occurrence, int] = {}
        self._sending = self._overflows = False

    def record(self, obj: Object, type: str, reason: str, message: str) -> None:
        occurrence = _Occurrence(
            obj.api_version, obj.kind, obj.namespace, obj.name, obj.uid, type, reason, _cut(message)
        )
        with self._lock:
            fits = occurrence in self._pending or len(self._pending) < _MAX_PENDING
            must_warn, self._overflows = not fits and not self._overflows, self._overflows or not fits
            if not self._sending:
                self._threads.run_in_background(self._send_all)
                self._sending = True
            if fits:
                self._pending[occurrence] = self._pending.get(occurrence, 0) + 1
        if must_warn:
            log.warning("Events come faster than they can be sent; dropping some", controller=self._component)

    def is_idle(self) -> bool:
        return not self._sending

    def is_running(self) -> bool:
        return self._threads.is_running()

    def _send_all(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self._sending = self._overflows = False
                    break
                occurrence = next(iter(self._pending))
                times = self._pending.pop(occurrence)
            try:
                self._send_within_ration(occurrence, times)
            except Cancelled:
                with self._lock:
                    dropped, self._pending = len(self._pending) + 1, {}
                log.info(
                    "the controller stopped before its Events were sent",
                    controller=self._component,
                    dropped=dropped,
                )
            except Exception as error:
                if not _is_for_a_terminating_namespace(error):
                    self._faults.failed(error, controller=self._component)
        self._on_idle()

    def _send_within_ration(self, occurrence: _Occurrence, times: int) -> None:
        subject, message = occurrence._replace(message=""), occurrence.message
        allowance = self._ration.of(subject)
        if allowance.is_combining(message):
            occurrence, message = subject._replace(message=_COMBINED), _cut(_COMBINED + message)
        if (times := allowance.spend(occurrence.message, times)) > 0:
            self._send(occurrence, message, times)
            self._faults.recovered(controller=self._component)
        elif allowance.is_first_drop():
            log.warning(
                "too many Events about one object for one reason; from now on one in 5 minutes is sent",
                controller=self._component,
                kind=subject.kind,
                key=object_key(subject.namespace, subject.name),
                reason=subject.reason,
            )

    def _send(self, occurrence: _Occurrence, message: str, times: int) -> None:
        namespace, now = occurrence.namespace or "default", timestamp()
        if (sent := self._sent.get(occurrence)) is not None:
            name, count = sent[0], sent[1] + times
            path = url_path(_EVENTS, namespace, name)
            patch = {"count": count, "lastTimestamp": now, "message": message}
            try:
                self._client._rest.send(
                    "PATCH", _EVENTS, path, patch, content_type="application/merge-patch+json"
                )
                self._sent[occurrence] = name, count
                return
            except NotFound:
                pass
        stem = re.sub("[^a-z0-9]+", "-", occurrence.name[:200].lower()).strip("-")  # a Role's may hold more
        name = f"{stem or 'event'}.{time.time_ns():x}"
        involved = dict(zip(("apiVersion", "kind", "namespace", "name", "uid"), occurrence, strict=False))
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": name},
            "involvedObject": {field: value for field, value in involved.items() if value},
            "type": occurrence.type,
            "reason": occurrence.reason,
            "message": message,
            "source": {"component": self._component},
            "reportingComponent": self._component,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": times,
        }
        self._client._rest.send("POST", _EVENTS, url_path(_EVENTS, namespace), event)
        self._sent[occurrence] = name, times


def _cut(message: str) -> str:
    """The server counts bytes."""
    return message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")


def _is_for_a_terminating_namespace(error: Exception) -> bool:
    """Such a refusal is no fault: it meets every `finalize` that records while its namespace is deleted."""
    causes = error.details.get("causes") or () if isinstance(error, Forbidden) else ()
    return any(cause.get("reason") == "NamespaceTerminating" for cause in causes)
