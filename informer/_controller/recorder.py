"""EventRecorder: sends Kubernetes Events in the background, with the same limits as client-go.

1. `record` queues an occurrence, and starts the sending thread if it is not running. It never blocks.
2. The thread combines occurrences that differ only in their message, once there are many of them.
3. The thread drops an occurrence if its object has had too many Events for that reason.
4. The first occurrence creates an Event. Each repeat raises the count of that Event.

_lock guards _pending, _sending and _overflows. Only the sending thread uses _sent, _limiters and _failures.
That thread ends when nothing is pending.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from informer._client.api_call import MERGE_PATCH
from informer._client.client import Client
from informer._model.body import timestamp
from informer._model.errors import NotFound, is_namespace_terminating
from informer._model.object import Object
from informer._model.resource import Resource, url_path
from informer._model.validation import object_key
from informer._runtime import clock, fork
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import log
from informer._runtime.retry import Backoff, FailureTracker
from informer._runtime.threads import Executor

_EVENTS = Resource("", "v1", "events", "Event")
_MAX_PENDING = 1000
_MAX_MESSAGE_BYTES = 1024
_EVENT_LIFETIME = 3600  # By default, the server deletes an Event after this many seconds.

# One object may get a burst of 25 Events for one reason, and after that one Event every five minutes.
_BURST = 25
_REFILL_SECONDS = 300.0

# Once an object has had ten different messages for one reason, the tenth and later ones are combined into one
# Event. The count starts again after _COMBINE_WITHIN seconds with no message.
_COMBINE_FROM = 10
_COMBINE_WITHIN = 600.0
_COMBINED = "(combined from similar events): "


class _RateLimiter:
    """A token bucket for the Events about one object that have one type and reason."""

    def __init__(self) -> None:
        self._tokens = float(_BURST)
        self._refilled_at = self._last_message_at = clock.now()
        self._messages: set[str] = set()  # The recent messages that have an Event of their own.
        self._dropped: dict[str, int] = {}  # For each message, how many occurrences have not been reported.
        self._has_dropped = False

    def should_combine(self, message: str) -> bool:
        """Whether `message` goes into the combined Event, because there have been too many other messages."""
        if clock.now() - self._last_message_at > _COMBINE_WITHIN:
            self._messages.clear()
            self._dropped.clear()
        self._last_message_at = clock.now()
        if len(self._messages) < _COMBINE_FROM - 1:
            self._messages.add(message)
        return message not in self._messages

    def take_token(self, message: str, times: int) -> int:
        """Return how many occurrences of `message` to report now, or 0 if no token is left.

        If no token is left, the occurrences are added to the next report of the same message.
        """
        now = clock.now()
        self._tokens = min(self._tokens + (now - self._refilled_at) / _REFILL_SECONDS, _BURST)
        self._refilled_at, times = now, times + self._dropped.pop(message, 0)
        if self._tokens < 1:
            self._dropped[message] = times
            return 0
        self._has_dropped &= self._tokens < _BURST
        self._tokens -= 1
        return times

    def is_first_drop(self) -> bool:
        """Note that an Event was dropped. Return True if it is the first since the bucket was last full."""
        first, self._has_dropped = not self._has_dropped, True
        return first


class _Occurrence(NamedTuple):
    """One call of `record`. Equal occurrences are counted in the same Event."""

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
        # The name and the count of the Event that was sent for each occurrence.
        self._sent: TTLCache[_Occurrence, tuple[str, int]] = TTLCache(
            4096, _EVENT_LIFETIME, lambda: clock.now()
        )
        self._limiters: LRUCache[_Occurrence, _RateLimiter] = LRUCache(4096)
        self._failures = FailureTracker("recording Events", Backoff(), outcome="dropping them")
        self.after_fork()
        fork.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[_Occurrence, int] = {}  # How many times each waiting occurrence was recorded.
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
                self._send_if_allowed(occurrence, times)
            except Cancelled:
                with self._lock:
                    dropped, self._pending = len(self._pending) + 1, {}
                log.info(
                    "the controller stopped before its Events were sent",
                    controller=self._component,
                    dropped=dropped,
                )
            except Exception as error:
                # It is normal for `finalize` to record an Event during the deletion of a namespace.
                if not is_namespace_terminating(error):
                    self._failures.failed(error, controller=self._component)
        self._on_idle()

    def _send_if_allowed(self, occurrence: _Occurrence, times: int) -> None:
        subject, message = occurrence._replace(message=""), occurrence.message
        limiter = self._limiters.setdefault(subject, _RateLimiter())
        if limiter.should_combine(message):
            occurrence, message = subject._replace(message=_COMBINED), _cut(_COMBINED + message)
        if (times := limiter.take_token(occurrence.message, times)) > 0:
            self._send(occurrence, message, times)
            self._failures.recovered(controller=self._component)
        elif limiter.is_first_drop():
            log.warning(
                "too many Events about one object for one reason; from now on one in 5 minutes is sent",
                controller=self._component,
                kind=subject.kind,
                key=object_key(subject.namespace, subject.name),
                reason=subject.reason,
            )

    def _send(self, occurrence: _Occurrence, message: str, times: int) -> None:
        """Add `times` to the count of the occurrence's Event, or create the Event if the server has none."""
        namespace, now = occurrence.namespace or "default", timestamp()
        if (sent := self._sent.get(occurrence)) is not None:
            name, count = sent[0], sent[1] + times
            path = url_path(_EVENTS, namespace, name)
            patch = {"count": count, "lastTimestamp": now, "message": message}
            with suppress(NotFound):
                self._client._rest.send("PATCH", _EVENTS, path, patch, MERGE_PATCH)
                self._sent[occurrence] = name, count
                return
        # The Event is named after the object. Some names, such as a Role's, have characters that an Event's
        # name may not have.
        stem = re.sub("[^a-z0-9]+", "-", occurrence.name[:200].lower()).strip("-")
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
    """Shorten `message` to the server's limit, which is in bytes and not in characters."""
    return message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
