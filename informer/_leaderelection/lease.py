"""One Lease, as one candidate reads and writes it. The rules are client-go's, so the two can share a Lease.

- The "record" is the Lease's `spec`. A candidate "claims" the Lease by writing its own name into the record.
- Every write is conditional on the resourceVersion that was last seen, so only one of two rivals can win.
- The times in the record are never compared with a clock. A holder counts as alive for the record's duration
  after we last saw the record change, on our own monotonic clock.

Each `deadline` is a moment on that clock. There is no lock, because one thread at a time changes a Lease.
"""

from __future__ import annotations

import math
import re
import socket
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self, TypeAlias

import msgspec

from informer._client.client import ApiClient, Client, RestClient, as_client
from informer._model import validation
from informer._model.errors import AlreadyExists, Conflict, NotFound, Unreachable
from informer._model.resource import Resource, url_path
from informer._model.validation import check_namespace, is_at_least, is_subdomain
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._transport.channel import BlockingChannel, run_inline
from informer._transport.request import Request
from informer._transport.transport import Transport

LEASES = Resource("coordination.k8s.io", "v1", "leases", "Lease")
# How long the release of a Lease may take. It is short, so that stop() is prompt even if the server hangs.
RELEASE_TIMEOUT = 0.75

LeaseBody: TypeAlias = dict[str, Any]  # a whole Lease object, as the server sends it


@dataclass(frozen=True)
class LeaseConfig:
    """The settings that LeaderElector and Shards have in common."""

    client: RestClient
    namespace: str
    name: str
    identity: str  # This is empty if each process is to generate its own identity.
    lease_duration: float
    renew_deadline: float
    retry_period: float

    @classmethod
    def from_arguments(
        cls,
        name: str,
        namespace: str | None,
        identity: str | None,
        client: Client | ApiClient | None,
        lease_duration: float,
        renew_deadline: float,
        retry_period: float,
        **subclass_fields: Any,
    ) -> Self:
        """Check the arguments that a user gave to LeaderElector or Shards, and fill in the defaults."""
        if not isinstance(name, str) or not is_subdomain(name):
            raise ValueError(f"{name!r} cannot name a Lease: use lower-case letters, digits, '-' and '.'")
        if identity is not None and (not isinstance(identity, str) or not identity):
            raise ValueError("identity is a string that no other candidate has; leave it out to get one")
        validation.seconds("lease_duration", lease_duration)
        validation.seconds("renew_deadline", renew_deadline)
        validation.seconds("retry_period", retry_period)
        if not lease_duration > renew_deadline > 1.2 * retry_period:
            raise ValueError(
                "a leader must step down before others take over, and have time to retry: choose "
                f"lease_duration ({lease_duration}) > renew_deadline ({renew_deadline}) "
                f"> 1.2 * retry_period ({retry_period})"
            )
        api = as_client(client)
        namespace = check_namespace(api.namespace if namespace is None else namespace)
        timings = lease_duration, renew_deadline, retry_period
        rest = api._rest.sibling(for_leases=True)
        return cls(rest, namespace, name, identity or "", *timings, **subclass_fields)

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def with_identity(self) -> Self:
        """If no identity was given, generate one from the host name and a random suffix."""
        return replace(self, identity=self.identity or f"{socket.gethostname()}_{uuid.uuid4().hex[:12]}")


def without_random_suffix(identity: str) -> str:
    """The part of an identity that stays the same when its container is restarted."""
    return re.sub(r"_[0-9a-f]{12}\Z", "", identity)


class Lease:
    """What we last saw of one Lease, and the requests that read and write it."""

    def __init__(self, config: LeaseConfig, name: str, shared_identity: str | None = None) -> None:
        """With a `shared_identity`, every process that uses that identity holds the Lease, and renews it."""
        # The "labels" and "annotations" that each write adds to the Lease's metadata.
        self.extra_metadata: dict[str, dict[str, str]] = {}
        # True while the Lease is ours, and also after a claim that got no reply and so may have succeeded.
        self.maybe_ours = False
        self.record: Mapping[str, Any] = {}  # The last spec that we saw. It is kept if the Lease is deleted.
        self._config = config
        self._name = name
        self._is_shared = shared_identity is not None
        self._identity = shared_identity or config.identity
        self._duration = math.ceil(config.lease_duration)
        self._body: LeaseBody | None = None  # None if the Lease does not exist, or has not been read
        self._changed_at = 0.0  # when we last saw the record change
        # The acquireTime of each of our latest claims. They distinguish our claims from those of another
        # process with the same identity.
        self._acquire_times: list[str] = []

    @property
    def version(self) -> str | None:
        """The resourceVersion. It is None if the Lease does not exist, or has not been read."""
        return None if self._body is None else str(self._body["metadata"].get("resourceVersion"))

    @property
    def annotations(self) -> Mapping[str, str]:
        return {} if self._body is None else self._body["metadata"].get("annotations") or {}

    @property
    def named_holder(self) -> str:
        """The holder that the record names, even if the Lease has expired. It is empty after a release."""
        return self.record.get("holderIdentity") or ""

    @property
    def holder(self) -> str | None:
        """Who holds the Lease. It is None if the Lease has been released, or has expired."""
        return self.named_holder or None if clock.now() < self.expires_at else None

    @property
    def ours(self) -> bool:
        """Whether the record shows a claim of ours. That claim may have expired."""
        return self.named_holder == self._identity and (
            self._is_shared or self.record.get("acquireTime") in self._acquire_times
        )

    @property
    def expires_at(self) -> float:
        duration: float = self.record.get("leaseDurationSeconds") or self._duration
        return self._changed_at + duration

    @property
    def free_at(self) -> float:
        """The moment from which the Lease may be claimed, unless its record changes before then.

        A Lease that we saw and that was then deleted must expire first, because its holder may still work.
        """
        may_be_held = self.record if self._body is None else self.named_holder
        return self.expires_at if may_be_held else -math.inf

    @property
    def is_free(self) -> bool:
        return clock.now() >= self.free_at

    # Recording what the server has

    def observe(self, body: LeaseBody, seen_at: float) -> None:
        """Record a state of the Lease that reached us at `seen_at`."""
        record = body.get("spec") or {}
        if record != self.record:
            self._changed_at, self.record = seen_at, record
            if not self.ours:
                # Forget our earlier claims. Otherwise the Lease would count as ours if etcd were restored
                # from a backup that shows one of them.
                self._acquire_times = []
        self._body = body

    def observe_if_newer(self, body: LeaseBody, seen_at: float) -> None:
        """Record a watch event, unless one of our own requests has shown that state or a later one."""
        if not is_at_least(self.version, body["metadata"]["resourceVersion"]):
            self.observe(body, seen_at)

    def observe_deletion(self, *, holding: bool = False) -> None:
        """Record that the Lease does not exist.

        `holding` says that our last renewal is so recent that no rival can have taken the Lease.
        """
        if not holding and (self._body is not None or self.ours):
            # A rival may have won the Lease without our seeing it, and renewed it until the deletion.
            # So drop our own claim, and wait for a whole duration from now.
            duration = max(self.record.get("leaseDurationSeconds") or 0, self._duration)
            holder = "" if self.ours else self.named_holder
            self.record = {**self.record, "holderIdentity": holder, "leaseDurationSeconds": duration}
            self._changed_at, self._acquire_times = clock.now(), []
        self._body = None

    # Requests

    def read(self, deadline: float, cancel: CancelScope | None, *, holding: bool = False) -> None:
        """Read the Lease from the server.

        `holding` says that our last renewal is so recent that no rival can have taken the Lease.
        """
        try:
            self.observe(self._fetch_lease("GET", None, deadline, cancel), clock.now())
        except NotFound:
            self.observe_deletion(holding=holding)
        self.maybe_ours = self.ours

    def renew_or_acquire(
        self, deadline: float, cancel: CancelScope, held_until: float, may_acquire: Callable[[], bool]
    ) -> float | None:
        """Renew the Lease if it is ours, or acquire it if it is free and `may_acquire()` agrees.

        No rival can take the Lease before `held_until`, so until then a renewal needs no read.
        Returns the new `held_until`, or None if we did not get the Lease.
        """
        must_read = deadline > held_until
        for _ in range(3):
            if must_read:
                self.read(deadline, cancel, holding=deadline <= held_until)
            if not self.ours:
                held_until = 0.0
                if not may_acquire() or not self.is_free:
                    return None
            # Count from before the request, because rivals can see the write before we get the reply.
            sent_at = clock.now()
            if self.claim(deadline, cancel):
                return sent_at + self._config.renew_deadline
            must_read = True
        return None

    def claim(self, deadline: float, cancel: CancelScope) -> bool:
        """Write that we hold the Lease. Returns False if the Lease has changed since we last saw it."""
        now = _micro_time()
        record = {**self.record, "renewTime": now, "leaseDurationSeconds": self._duration}
        if not self.ours:
            self._acquire_times = [*self._acquire_times[-7:], now]
            transitions = (self.record.get("leaseTransitions") or 0) + bool(self.record)
            record.update(holderIdentity=self._identity, acquireTime=now, leaseTransitions=transitions)
        elif self._is_shared:
            # Never shorten the duration, because another of the holders may be relying on the longer one.
            record["leaseDurationSeconds"] = max(self._duration, self.record.get("leaseDurationSeconds") or 0)
        self.maybe_ours = True
        return self._write(record, deadline, cancel)

    def release(self, deadline: float) -> None:
        """Clear the holder, if the Lease is still ours."""
        if not self.ours:
            self.read(deadline, None)
        while self.ours and self._body is not None:
            if not self.clear_holder(deadline):
                self.read(deadline, None)
        self.maybe_ours = False

    def clear_holder(self, deadline: float) -> bool:
        """Write that nobody holds the Lease. Returns False if the Lease has changed since we last saw it."""
        record = {**self.record, "holderIdentity": "", "leaseDurationSeconds": 1, "renewTime": _micro_time()}
        return self._write(record, deadline, None)

    def delete(self, deadline: float, cancel: CancelScope | None) -> bool:
        """Delete the Lease. Returns False, and deletes nothing, if it has changed since we last saw it."""
        options = {"preconditions": {"resourceVersion": self.version}}
        try:
            with suppress(NotFound):
                self._request("DELETE", options, deadline, cancel)
        except Conflict:
            return False
        self.observe_deletion()
        self.maybe_ours = False
        return True

    def check_rights(self, deadline: float, cancel: CancelScope) -> None:
        """Raise unless this account may get, create, update and delete the Lease. The writes are dry runs."""
        body, dry_run = self._body_with({}, None), {"dryRun": "All"}
        with suppress(AlreadyExists):
            self._request("POST", body, deadline, cancel, dry_run)
        with suppress(NotFound):
            self._request("GET", None, deadline, cancel)
        # A wrong resourceVersion will do, because the server checks the account's rights before the version.
        body["metadata"]["resourceVersion"] = "1"
        with suppress(NotFound, Conflict):
            self._request("PUT", body, deadline, cancel, dry_run)
        with suppress(NotFound, Conflict):
            options = {"dryRun": ["All"], "preconditions": {"resourceVersion": "1"}}
            self._request("DELETE", options, deadline, cancel, dry_run)

    def _body_with(self, record: dict[str, Any], existing: LeaseBody | None) -> LeaseBody:
        """A Lease to send, with `record` as its spec. The other fields of an `existing` Lease are kept."""
        metadata: dict[str, Any] = {"name": self._name} if existing is None else dict(existing["metadata"])
        for field, extra in self.extra_metadata.items():
            metadata[field] = {**(metadata.get(field) or {}), **extra}
        kind = {"apiVersion": LEASES.api_version, "kind": LEASES.kind}
        return {**kind, **(existing or {}), "metadata": metadata, "spec": record}

    def _write(self, record: dict[str, Any], deadline: float, cancel: CancelScope | None) -> bool:
        """Create or update the Lease. Returns False if somebody else has created, changed or deleted it."""
        method, body = "POST" if self._body is None else "PUT", self._body_with(record, self._body)
        try:
            self.observe(self._fetch_lease(method, body, deadline, cancel), clock.now())
        except (Conflict, AlreadyExists):
            return False
        except NotFound:
            if method == "POST":  # For a create, NotFound means that the namespace is missing.
                raise
            return False
        return True

    def _fetch_lease(
        self, method: str, body: object, deadline: float, cancel: CancelScope | None
    ) -> LeaseBody:
        reply = self._request(method, body, deadline, cancel)
        return _decode(reply, LEASES.kind, f"{method} {self._path(method)}")

    def _path(self, method: str) -> str:
        return url_path(LEASES, self._config.namespace, None if method == "POST" else self._name)

    def _request(
        self,
        method: str,
        body: object,
        deadline: float,
        cancel: CancelScope | None,
        query: Mapping[str, str] | None = None,
    ) -> bytes:
        path, text = self._path(method), None if body is None else msgspec.json.encode(body)
        return _fetch(self._config.client.transport, Request(method, path, query, text), deadline, cancel)


def list_leases(
    config: LeaseConfig, selector: str, deadline: float, cancel: CancelScope | None
) -> dict[str, LeaseBody]:
    """The Leases that match a label selector, by name. The read is consistent."""
    path = url_path(LEASES, config.namespace, None)
    request = Request("GET", path, {"labelSelector": selector})
    reply = _decode(_fetch(config.client.transport, request, deadline, cancel), "LeaseList", f"GET {path}")
    return {item["metadata"]["name"]: item for item in reply.get("items") or ()}


def _micro_time() -> str:
    """The present time as a Kubernetes MicroTime, which must have exactly six digits after the point."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _fetch(transport: Transport, request: Request, deadline: float, cancel: CancelScope | None) -> bytes:
    if (time_left := deadline - clock.now()) <= 0:
        raise Unreachable(f"{request}: the server did not answer in time")
    return run_inline(BlockingChannel(transport, cancel, time_left).fetch(request))


def _decode(reply: bytes, kind: str, request: str) -> dict[str, Any]:
    try:
        found = msgspec.json.decode(reply, type=dict[str, Any])
    except ValueError:
        found = {}
    # Without this check, any JSON from a proxy would look like a free Lease, or like a successful renewal.
    if found.get("kind") != kind or "metadata" not in found:
        raise Unreachable(f"{request}: the reply is not a {kind}. Check any proxy on the way")
    return found
