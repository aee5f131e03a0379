"""One candidate's dealings with a Lease, by the same rules as client-go. For one thread.

Times in the record are never compared with a clock. A holder counts as alive for the record's duration
after we last saw the record change, on our own monotonic clock.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias

import msgspec

from informer._model.errors import AlreadyExists, Conflict, NotFound, Unreachable
from informer._model.resource import Resource, url_path
from informer._model.validation import is_at_least
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._transport.channel import BlockingChannel, run_inline
from informer._transport.request import Request
from informer._transport.transport import Transport

LEASES = Resource("coordination.k8s.io", "v1", "leases", "Lease")

Stored: TypeAlias = dict[str, Any]  # a Lease as the server has it


def _micro_time() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")  # the server takes exactly six digits


class Lease:
    def __init__(
        self,
        transport: Transport,
        namespace: str,
        name: str,
        identity: str,
        duration: float,
        *,
        shared: bool = False,
    ) -> None:
        """A `shared` Lease is held by all who have that identity, and any of them renews it."""
        self.marks: dict[str, dict[str, str]] = {}  # "labels" and "annotations" to go with each write
        self._shared = shared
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
    def record(self) -> Mapping[str, Any]:
        return self._record

    @property
    def metadata(self) -> Mapping[str, Any]:
        return {} if self._stored is None else dict(self._stored["metadata"])

    @property
    def ours(self) -> bool:
        record = self._record
        return record.get("holderIdentity") == self._identity and (
            self._shared or record.get("acquireTime") in self._acquire_times
        )

    @property
    def holder(self) -> str | None:
        """Who holds it, unless that has expired."""
        return self._record.get("holderIdentity") or None if self.expires_in() > 0 else None

    @property
    def expires_at(self) -> float:
        duration: float = self._record.get("leaseDurationSeconds") or self._duration
        return self._changed_at + duration

    def expires_in(self) -> float:
        return self.expires_at - clock.now()

    @property
    def free_at(self) -> float:
        """From when it may be taken, if it does not change before."""
        is_claimed = self._record if self._stored is None else self._record.get("holderIdentity")
        return self.expires_at if is_claimed else -math.inf

    @property
    def is_free(self) -> bool:
        return clock.now() >= self.free_at

    def read(self, deadline: float, cancel: CancelScope | None, *, holding: bool = False) -> None:
        """`holding` says that our last renewal is recent, so that nobody else can have taken it."""
        try:
            self.observe(self._send("GET", None, deadline, cancel), clock.now())
        except NotFound:
            self.observe_gone(holding=holding)
        self.maybe_ours = self.ours

    def observe(self, stored: Stored, at: float) -> None:
        """Take in what the server had at some moment up to `at`."""
        record = stored.get("spec") or {}
        if record != self._record:
            self._changed_at, self._record = at, record
            if not self.ours:  # should a restored backup show an old claim of ours, it is void
                self._acquire_times = []
        self._stored = stored

    def observe_if_newer(self, stored: Stored, at: float) -> None:
        """For what a watch brings, which may lag behind our own requests."""
        if not is_at_least(self.version, stored["metadata"]["resourceVersion"]):
            self.observe(stored, at)

    def observe_gone(self, *, holding: bool = False) -> None:
        if not holding and (self._stored is not None or self.ours):
            # Anybody may have won it unseen, and renewed it up to the moment when it went.
            duration = max(self._record.get("leaseDurationSeconds") or 0, self._duration)
            holder = "" if self.ours else self._record.get("holderIdentity")
            self._record = {**self._record, "holderIdentity": holder, "leaseDurationSeconds": duration}
            self._changed_at, self._acquire_times = clock.now(), []
        self._stored = None

    def renew_or_acquire(
        self, deadline: float, cancel: CancelScope, held_until: float, may_acquire: Callable[[], bool]
    ) -> float | None:
        """Returns when the write that worked was sent: others may count the duration from that early.

        Up to `held_until` nobody else can have taken it. `may_acquire` is asked whenever it is not ours.
        """
        must_read = deadline > held_until
        for _ in range(3):
            if must_read:
                self.read(deadline, cancel, holding=deadline <= held_until)
            if not self.ours:
                held_until = 0.0
                if not may_acquire() or not self.is_free:
                    return None
            sent_at = clock.now()
            if self.claim(deadline, cancel):
                return sent_at
            must_read = True
        return None

    def claim(self, deadline: float, cancel: CancelScope) -> bool:
        """Acquire or renew it. False if it has changed since it was read."""
        now = _micro_time()
        record = {**self._record, "renewTime": now, "leaseDurationSeconds": self._duration}
        if self._shared and self.ours:  # another holder may be counting on the longer one
            record["leaseDurationSeconds"] = max(
                self._duration, self._record.get("leaseDurationSeconds") or 0
            )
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
            if not self.vacate(deadline):
                self.read(deadline, None)
        self.maybe_ours = False

    def vacate(self, deadline: float) -> bool:
        """Write that nobody holds it. False if it has changed since it was read."""
        record = {**self._record, "holderIdentity": "", "leaseDurationSeconds": 1, "renewTime": _micro_time()}
        return self._write(record, deadline, None)

    def delete(self, deadline: float, cancel: CancelScope | None) -> bool:
        """False if it has changed since it was read."""
        options = {"preconditions": {"resourceVersion": self.version}}
        try:
            with suppress(NotFound):
                self._request("DELETE", options, deadline, cancel)
        except Conflict:
            return False
        self.observe_gone()
        self.maybe_ours = False
        return True

    def rehearse(self, deadline: float, cancel: CancelScope) -> None:
        """Raise unless this account may get, create, update and delete it. Nothing is stored."""
        body, dry_run = self._body({}, None), {"dryRun": "All"}
        with suppress(AlreadyExists):
            self._request("POST", body, deadline, cancel, dry_run)
        with suppress(NotFound):
            self._request("GET", None, deadline, cancel)
        # The server checks the right first, and only then finds that there is no such version.
        body["metadata"]["resourceVersion"] = "1"
        with suppress(NotFound, Conflict):
            self._request("PUT", body, deadline, cancel, dry_run)
        with suppress(NotFound, Conflict):
            options = {"dryRun": ["All"], "preconditions": {"resourceVersion": "1"}}
            self._request("DELETE", options, deadline, cancel, dry_run)

    def _body(self, record: dict[str, Any], stored: Stored | None) -> Stored:
        metadata: dict[str, Any] = {"name": self._name} if stored is None else dict(stored["metadata"])
        for field, marks in self.marks.items():
            metadata[field] = {**(metadata.get(field) or {}), **marks}
        new = {"apiVersion": LEASES.api_version, "kind": LEASES.kind}
        return {**new, **(stored or {}), "metadata": metadata, "spec": record}

    def _write(self, record: dict[str, Any], deadline: float, cancel: CancelScope | None) -> bool:
        method = "POST" if self._stored is None else "PUT"
        try:
            self.observe(self._send(method, self._body(record, self._stored), deadline, cancel), clock.now())
        except (Conflict, AlreadyExists):
            return False
        except NotFound:
            if method == "POST":  # the namespace is missing
                raise
            return False
        return True

    def _send(self, method: str, body: object, deadline: float, cancel: CancelScope | None) -> Stored:
        return _decode(
            self._request(method, body, deadline, cancel), LEASES.kind, f"{method} {self._path(method)}"
        )

    def _path(self, method: str) -> str:
        return url_path(LEASES, self._namespace, None if method == "POST" else self._name)

    def _request(
        self,
        method: str,
        body: object,
        deadline: float,
        cancel: CancelScope | None,
        query: Mapping[str, str] | None = None,
    ) -> bytes:
        path, text = self._path(method), None if body is None else msgspec.json.encode(body)
        return _fetch(self._transport, Request(method, path, query, text), deadline, cancel)


def _fetch(transport: Transport, request: Request, deadline: float, cancel: CancelScope | None) -> bytes:
    return run_inline(BlockingChannel(transport, cancel, _time_left(deadline, str(request))).fetch(request))


def list_leases(
    transport: Transport, namespace: str, selector: str, deadline: float, cancel: CancelScope | None
) -> dict[str, Stored]:
    """By name, from a consistent read."""
    path = url_path(LEASES, namespace, None)
    reply = _fetch(transport, Request("GET", path, {"labelSelector": selector}), deadline, cancel)
    items = _decode(reply, "LeaseList", f"GET {path}").get("items") or ()
    return {item["metadata"]["name"]: item for item in items}


def _time_left(deadline: float, request: str) -> float:
    if (left := deadline - clock.now()) <= 0:
        raise Unreachable(f"{request}: the server did not answer in time")
    return left


def _decode(reply: bytes, kind: str, request: str) -> dict[str, Any]:
    try:
        found = msgspec.json.decode(reply, type=dict[str, Any])
    except ValueError:
        found = {}
    # Some other JSON would pass for a Lease that nobody holds, or for a renewal.
    if found.get("kind") != kind or "metadata" not in found:
        raise Unreachable(f"{request}: the reply is not a {kind}. Check any proxy on the way")
    return found
