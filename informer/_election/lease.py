"""One candidate's dealings with a Lease, by the same rules as client-go. For one thread.

Times in the record are never compared with a clock. A holder counts as alive for the record's duration
after we last saw the record change, on our own monotonic clock.
"""

from __future__ import annotations

import math
from datetime import UTC, datetime
from typing import Any

import msgspec

from informer._http.transport import Transport
from informer._model.errors import AlreadyExists, Conflict, NotFound, Unreachable
from informer._model.resource import Resource, url_path
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation

LEASES = Resource("coordination.k8s.io", "v1", "leases", "Lease")


def _micro_time() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")  # the server takes exactly six digits


class Lease:
    def __init__(
        self, transport: Transport, namespace: str, name: str, identity: str, duration: float
    ) -> None:
        self._transport = transport
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._duration = math.ceil(duration)
        self._stored: dict[str, Any] | None = None
        self._record: dict[str, Any] = {}  # the last spec seen; it outlives a deletion
        self._changed_at = 0.0
        # Of our latest claims. Another process may have been given our identity, but not these.
        self._acquire_times: list[str] = []
        self.maybe_ours = False  # also while a claim has had no answer

    @property
    def version(self) -> str | None:
        return None if self._stored is None else str(self._stored["metadata"].get("resourceVersion"))

    @property
    def ours(self) -> bool:
        record = self._record
        return (
            record.get("holderIdentity") == self._identity
            and record.get("acquireTime") in self._acquire_times
        )

    @property
    def holder(self) -> str | None:
        """Who holds it, unless that has expired."""
        return self._record.get("holderIdentity") or None if self.expires_in() > 0 else None

    def expires_in(self) -> float:
        duration: float = self._record.get("leaseDurationSeconds") or self._duration
        return self._changed_at + duration - clock.now()

    @property
    def is_free(self) -> bool:
        if self._stored is None:
            return not self._record or self.expires_in() <= 0
        return self.holder is None

    def read(self, deadline: float, cancel: Cancellation | None, *, holding: bool = False) -> None:
        """`holding` says that our last renewal is recent, so that nobody else can have taken it."""
        try:
            self._observe(self._send("GET", None, deadline, cancel))
        except NotFound:
            if not holding and (self._stored is not None or self.ours):
                # Anybody may have won it unseen, and renewed it up to the moment when it went.
                duration = max(self._record.get("leaseDurationSeconds") or 0, self._duration)
                holder = "" if self.ours else self._record.get("holderIdentity")
                self._record = {**self._record, "holderIdentity": holder, "leaseDurationSeconds": duration}
                self._changed_at, self._acquire_times = clock.now(), []
            self._stored = None
        self.maybe_ours = self.ours

    def claim(self, deadline: float, cancel: Cancellation) -> bool:
        """Acquire or renew it. False if it has changed since it was read."""
        now = _micro_time()
        record = {**self._record, "renewTime": now, "leaseDurationSeconds": self._duration}
        if not self.ours:
            self._acquire_times = [*self._acquire_times[-7:], now]
            transitions = (self._record.get("leaseTransitions") or 0) + bool(self._record)
            record.update(holderIdentity=self._identity, acquireTime=now, leaseTransitions=transitions)
        self.maybe_ours = True
        return self._write(record, deadline, cancel)

    def release(self, deadline: float) -> None:
        """Give it up, if it is still ours."""
        if not self.ours:
            self.read(deadline, None)
        while self.ours and self._stored is not None:
            record = {
                **self._record,
                "holderIdentity": "",
                "leaseDurationSeconds": 1,
                "renewTime": _micro_time(),
            }
            if not self._write(record, deadline, None):
                self.read(deadline, None)
        self.maybe_ours = False

    def _write(self, record: dict[str, Any], deadline: float, cancel: Cancellation | None) -> bool:
        new = {"apiVersion": LEASES.api_version, "kind": LEASES.kind, "metadata": {"name": self._name}}
        method, body = ("POST", new) if self._stored is None else ("PUT", self._stored)
        try:
            self._observe(self._send(method, {**body, "spec": record}, deadline, cancel))
        except (Conflict, AlreadyExists):
            return False
        except NotFound:
            if method == "POST":  # the namespace is missing
                raise
            return False
        return True

    def _observe(self, stored: dict[str, Any]) -> None:
        record = stored.get("spec") or {}
        if record != self._record:
            self._changed_at, self._record = clock.now(), record
            if not self.ours:  # should a restored backup show an old claim of ours, it is void
                self._acquire_times = []
        self._stored = stored

    def _send(
        self, method: str, body: object, deadline: float, cancel: Cancellation | None
    ) -> dict[str, Any]:
        path = url_path(LEASES, self._namespace, None if method == "POST" else self._name)
        timeout = deadline - clock.now()
        if timeout <= 0:
            raise Unreachable(f"{method} {path}: the server did not answer in time")
        text = None if body is None else msgspec.json.encode(body)
        reply = self._transport.request(method, path, body=text, timeout=timeout, cancel=cancel)
        try:
            stored = msgspec.json.decode(reply, type=dict[str, Any])
        except ValueError:
            stored = {}
        # Some other JSON would pass for a Lease that nobody holds, or for a renewal.
        if stored.get("kind") != LEASES.kind or "metadata" not in stored:
            raise Unreachable(f"{method} {path}: the reply is not a Lease. Check any proxy on the way")
        return stored
