"""Trouble: what has gone wrong with a candidate's requests, for its log, `last_error` and /readyz.

The settings that a LeaderElector and Shards have in common.
"""

from __future__ import annotations

import re
import socket
import uuid
from dataclasses import dataclass, replace
from typing import Self

from informer._client.client import RestClient
from informer._leaderelection.lease import LEASES
from informer._model import validation
from informer._model.errors import ApiError, ConfigError, Forbidden, NotFound
from informer._model.validation import is_subdomain
from informer._runtime import clock
from informer._runtime.retry import Backoff, FailureTracker, drop_locals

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
    validation.seconds("lease_duration", lease_duration)
    validation.seconds("renew_deadline", renew_deadline)
    validation.seconds("retry_period", retry_period)
    if not lease_duration > renew_deadline > 1.2 * retry_period:
        raise ValueError(
            "a leader must step down before others take over, and have time to retry: choose "
            f"lease_duration ({lease_duration}) > renew_deadline ({renew_deadline}) "
            f"> 1.2 * retry_period ({retry_period})"
        )


# A starting API server refuses everyone for a moment.
_LASTING_REFUSAL = 5.0


class IdentityInUse(ConfigError):
    pass


class Trouble:
    """One thread reports to it, and any may read it."""

    def __init__(self, activity: str, config: LeaseConfig, verbs: str) -> None:
        self.error: Exception | None = None  # of the last try
        self.death: Exception | None = None  # why the thread that holds the Leases has ended unasked
        self._config = config
        self._verbs = verbs
        self._faults = FailureTracker(activity, Backoff())
        self._refused_since: float | None = None

    def failed(self, error: Exception) -> None:
        refused = isinstance(error, IdentityInUse) or (
            isinstance(error, ApiError) and 400 <= error.status < 500 and error.status not in (408, 429)
        )
        self.error, self._refused_since = error, (self._refused_since or clock.now()) if refused else None
        remedy = {"remedy": text.removeprefix(". ")} if (text := self.remedy(error)) else {}
        self._faults.failed(error, lease=self._config.key, **remedy)
        drop_locals(error)

    def recovered(self) -> None:
        self.error = self._refused_since = None
        self._faults.recovered(lease=self._config.key)

    def died(self, error: Exception) -> None:
        self.error = self.death = error

    def problem(self) -> str | None:
        """Why no replica that is set up like this one can ever work. An outage is not that."""
        error, since = self.error, self._refused_since
        if self.death is not None or (since is not None and clock.now() - since >= _LASTING_REFUSAL):
            return f"cannot use the Lease {self._config.key}: {error}{self.remedy(error)}"
        return None

    def remedy(self, error: Exception | None) -> str:
        namespace = self._config.namespace
        if isinstance(error, Forbidden):
            return f'. Grant this account {self._verbs} on {LEASES} in "{namespace}".'
        return (
            f'. Create the namespace "{namespace}", or name another.' if isinstance(error, NotFound) else ""
        )
