"""Trouble: what has gone wrong with a candidate's requests, for its log, `last_error` and /readyz."""

from __future__ import annotations

from informer._election.config import LeaseConfig
from informer._election.lease import LEASES
from informer._model.errors import ApiError, ConfigError, Forbidden, NotFound
from informer._runtime import clock
from informer._runtime.faults import Faults, drop_locals
from informer._runtime.retry import Backoff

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
        self._faults = Faults(activity, Backoff())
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
