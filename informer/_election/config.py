"""The settings that a LeaderElector and Shards have in common."""

from __future__ import annotations

import re
import socket
import uuid
from dataclasses import dataclass, replace
from typing import Self

from informer._client.rest_client import RestClient
from informer._model import checks
from informer._model.names import is_subdomain

RELEASE_TIMEOUT = 0.75  # stop() returns within a second even if the server hangs
TIME_TO_RELEASE = 2.0  # what stop() allows for that, beyond the time that it gives to running work


@dataclass(frozen=True)
class LeaseConfig:
    client: RestClient
    namespace: str
    name: str
    identity: str  # empty if each process is to make up its own
    lease_duration: float
    renew_deadline: float
    retry_period: float

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def with_identity(self) -> Self:
        return replace(self, identity=self.identity or f"{socket.gethostname()}_{uuid.uuid4().hex[:12]}")


def origin_of(identity: str) -> str:
    """The part of an identity that stays the same when its container is restarted."""
    return re.sub(r"_[0-9a-f]{12}\Z", "", identity)


def check_candidacy(
    name: str, identity: str | None, lease_duration: float, renew_deadline: float, retry_period: float
) -> None:
    if not isinstance(name, str) or not is_subdomain(name):
        raise ValueError(f"{name!r} cannot name a Lease: use lower-case letters, digits, '-' and '.'")
    if identity is not None and (not isinstance(identity, str) or not identity):
        raise ValueError("identity is a string that no other candidate has; leave it out to get one")
    checks.seconds("lease_duration", lease_duration)
    checks.seconds("renew_deadline", renew_deadline)
    checks.seconds("retry_period", retry_period)
    if not lease_duration > renew_deadline > 1.2 * retry_period:
        raise ValueError(
            "a leader must step down before others take over, and have time to retry: choose "
            f"lease_duration ({lease_duration}) > renew_deadline ({renew_deadline}) "
            f"> 1.2 * retry_period ({retry_period})"
        )
