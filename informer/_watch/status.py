"""How an informer is doing, and reporting a fault once however often it is met."""

from __future__ import annotations

import time
import traceback
from dataclasses import dataclass
from enum import StrEnum

from informer._model.errors import InformerError, NotFound
from informer._runtime.log import log
from informer._runtime.retry import Backoff, is_passing

_LASTING_AFTER = 3


class State(StrEnum):
    """`starting`, `watching`, `retrying` (the cache is kept), `absent` (no such kind) or `stopped`."""

    STARTING = "starting"
    WATCHING = "watching"
    RETRYING = "retrying"
    ABSENT = "absent"
    STOPPED = "stopped"


@dataclass(frozen=True)
class InformerStatus:
    """An informer at one moment. With several namespaces, each field is that of the one doing worst.

    `last_error` is None again once a watch is open. `seconds_since_contact` reaches `watch_timeout` on a
    healthy informer whose objects do not change.
    """

    state: State
    last_error: Exception | None
    resource_version: str | None
    seconds_since_contact: float


def drop_locals(error: BaseException | None) -> None:
    """An error that is kept would keep its frames' variables too: a page, or half a list."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class Faults:
    """The failures in a row of one loop. Only that loop's thread changes it."""

    def __init__(
        self, activity: str, backoff: Backoff, *, quiet: bool = False, outcome: str = "retrying"
    ) -> None:
        self.count = 0
        self.since = 0.0
        self._activity = activity
        self._backoff = backoff
        self._quiet = quiet
        self._outcome = outcome
        self._logged: set[object] = set()

    def failed(self, error: Exception, **fields: object) -> float:
        """Note a failure, and return how long to wait."""
        if not self.count:
            self.since = time.monotonic()
        self.count += 1
        may_pass = is_passing(error) or isinstance(error, NotFound)
        fault = "outage" if may_pass else (type(error), getattr(error, "status", None))
        if fault not in self._logged and (not may_pass or self.count >= _LASTING_AFTER):
            self._logged.add(fault)
            if not isinstance(error, InformerError):
                log.error(f"unexpected error in {self._activity}; {self._outcome}", exc_info=error, **fields)
            elif not self._quiet:
                log.warning(f"{self._activity} fails; {self._outcome}", error=str(error), **fields)
        return self._backoff.next()

    def recovered(self, **fields: object) -> None:
        if self._logged and not self._quiet:
            log.info(f"{self._activity} works again", **fields)
        self.reset()

    def reset(self) -> None:
        self.count = 0
        self._logged.clear()
        self._backoff.reset()
