"""Kubernetes Events, sent in the background, with repeats folded into a count.

_lock guards _pending, _sending and _overflows. The rest belongs to the sending thread, which runs only while
there is work.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from cachetools import TTLCache

from informer._client.client import Client
from informer._controller.event_ration import EventRation
from informer._model.conditions import timestamp
from informer._model.errors import Forbidden, NotFound
from informer._model.names import object_key
from informer._model.object import Object
from informer._model.resource import Resource, url_path
from informer._runtime import clock, fork
from informer._runtime.cancellation import Cancelled
from informer._runtime.faults import Faults
from informer._runtime.fronts import inner
from informer._runtime.log import log
from informer._runtime.retry import Backoff
from informer._runtime.threads import OnDemandThreads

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
        self._threads = OnDemandThreads("events", 1)
        self._sent: TTLCache[_Occurrence, tuple[str, int]] = TTLCache(
            4096, _FOLD_SECONDS, lambda: clock.now()
        )
        self._ration = EventRation()
        self._faults = Faults("recording Events", Backoff(), outcome="dropping them")
        self.after_fork()
        fork.tell(self)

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
                self._threads.submit(self._send_all)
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
                inner(self._client).send(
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
        inner(self._client).send("POST", _EVENTS, url_path(_EVENTS, namespace), event)
        self._sent[occurrence] = name, times


def _cut(message: str) -> str:
    """The server counts bytes."""
    return message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")


def _is_for_a_terminating_namespace(error: Exception) -> bool:
    """Such a refusal is no fault: it meets every `finalize` that records while its namespace is deleted."""
    causes = error.details.get("causes") or () if isinstance(error, Forbidden) else ()
    return any(cause.get("reason") == "NamespaceTerminating" for cause in causes)
