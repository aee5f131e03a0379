"""Kubernetes Events, sent in the background, with repeats folded into a count.

_lock guards _pending and _thread. _sent belongs to the sending thread, which runs only while there is work.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from cachetools import TTLCache

from informer._client.client import Client
from informer._model.conditions import timestamp
from informer._model.errors import Forbidden, NotFound
from informer._model.object import Object
from informer._model.resource import Resource, url_path
from informer._runtime.cancellation import Cancelled
from informer._runtime.fronts import inner
from informer._runtime.lifetime import is_alive, spawn
from informer._runtime.retry import Backoff
from informer._watch.status import Faults

_EVENTS = Resource("", "v1", "events", "Event")
_MAX_PENDING = 1000
_MAX_MESSAGE = 1024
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
        self._lock = threading.Lock()
        self._pending: dict[_Occurrence, int] = {}
        self._thread: threading.Thread | None = None
        self._sending = False
        self._sent: TTLCache[_Occurrence, tuple[str, int]] = TTLCache(4096, _FOLD_SECONDS)
        self._faults = Faults("recording Events", Backoff(), outcome="dropping them")

    def record(self, obj: Object, type: str, reason: str, message: str) -> None:
        occurrence = _Occurrence(
            obj.api_version, obj.kind, obj.namespace, obj.name, obj.uid, type, reason, message[:_MAX_MESSAGE]
        )
        with self._lock:
            if occurrence in self._pending or len(self._pending) < _MAX_PENDING:
                self._pending[occurrence] = self._pending.get(occurrence, 0) + 1
            if not self._sending:
                self._sending = True
                self._thread = spawn("events", self._send_all)

    def is_idle(self) -> bool:
        return not self._sending

    def is_running(self) -> bool:
        with self._lock:
            return is_alive(self._thread)

    def _send_all(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self._sending = False
                    break
                occurrence = next(iter(self._pending))
                times = self._pending.pop(occurrence)
            try:
                self._send(occurrence, times)
                self._faults.recovered(controller=self._component)
            except Cancelled:
                continue
            except Exception as error:
                if not _is_for_a_terminating_namespace(error):
                    self._faults.failed(error, controller=self._component)
        self._on_idle()

    def _send(self, occurrence: _Occurrence, times: int) -> None:
        namespace, now = occurrence.namespace or "default", timestamp()
        if (sent := self._sent.get(occurrence)) is not None:
            name, count = sent[0], sent[1] + times
            path, patch = url_path(_EVENTS, namespace, name), {"count": count, "lastTimestamp": now}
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
            "message": occurrence.message,
            "source": {"component": self._component},
            "reportingComponent": self._component,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": times,
        }
        inner(self._client).send("POST", _EVENTS, url_path(_EVENTS, namespace), event)
        self._sent[occurrence] = name, times


def _is_for_a_terminating_namespace(error: Exception) -> bool:
    """Such a refusal is no fault: it meets every `finalize` that records while its namespace is deleted."""
    causes = error.details.get("causes") or () if isinstance(error, Forbidden) else ()
    return any(cause.get("reason") == "NamespaceTerminating" for cause in causes)
