"""The failures in a row of one loop: how long to wait after each, and logging them once."""

from __future__ import annotations

import traceback

from informer._model.errors import InformerError, NotFound
from informer._runtime import clock
from informer._runtime.log import log
from informer._runtime.retry import Backoff, is_passing

_LASTING_AFTER = 3
_MOST_WARNINGS, _WITHIN = 3, 120.0


class WarningRation:
    """A trouble that keeps ending and beginning again must not fill the log."""

    _given_at: tuple[float, ...] = ()

    def take(self) -> bool:
        now = clock.now()
        if len(self._given_at) == _MOST_WARNINGS and now - self._given_at[0] < _WITHIN:
            return False
        self._given_at = (*self._given_at[1 - _MOST_WARNINGS :], now)
        return True


def drop_locals(error: BaseException | None) -> None:
    """An error that is kept would keep its frames' variables too: a page, or half a list."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class Faults:
    """For one thread at a time. With `quiet`, only errors that are not the server's are logged."""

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
        self._outages = WarningRation()

    def failed(self, error: Exception, **fields: object) -> float:
        """Note a failure, and return how long to wait."""
        if not self.count:
            self.since = clock.now()
        self.count += 1
        may_pass = is_passing(error) or isinstance(error, NotFound)
        fault = "outage" if may_pass else (type(error), getattr(error, "status", None))
        if fault not in self._logged and (
            not may_pass or (self.count >= _LASTING_AFTER and self._outages.take())
        ):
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
