"""Retrying: backoff, the retries of one request, and logging the failures of a loop that never gives up."""

from __future__ import annotations

import traceback
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from informer._model.errors import (
    ApiError,
    ConfigError,
    InformerError,
    NotFound,
    TimedOut,
    UnknownResource,
    Unreachable,
)
from informer._runtime import clock
from informer._runtime.log import log

T = TypeVar("T")

_MAX_RETRY_AFTER = 10.0  # A call with no timeout gives up rather than obey a longer Retry-After.


def _jittered(first: float, longest: float) -> Callable[[tenacity.RetryCallState], float]:
    """A delay that doubles from `first` to `longest`. Jitter takes up to half of it off."""
    fixed = tenacity.wait_exponential(multiplier=first / 2, max=longest / 2)
    return fixed + tenacity.wait_random_exponential(multiplier=first / 2, max=longest / 2)


class Backoff:
    """Gives the growing delays between the retries of an operation that is retried for ever."""

    def __init__(self, first: float = 0.25, longest: float = 30.0) -> None:
        self._bounds = first, longest
        self._state: tenacity.RetryCallState | None = None  # made at the first failure

    def next(self) -> float:
        state = self._state = self._state or tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        delay = _jittered(*self._bounds)(state)
        state.prepare_for_next_attempt()
        return delay

    def reset(self) -> None:
        self._state = None


def retry_after(error: BaseException | None) -> float:
    return (error.retry_after or 0.0) if isinstance(error, ApiError) else 0.0


def is_transient(error: BaseException) -> bool:
    """Whether the same request may well succeed in a moment."""
    if isinstance(error, ApiError):
        return error.status == 429 or error.status >= 500
    return isinstance(error, Unreachable)


def is_refusal(error: BaseException | None) -> bool:
    """Whether a request failed for lack of a login or of a right: a 401, a 403, or no usable credentials."""
    return isinstance(error, ConfigError) or (isinstance(error, ApiError) and error.status in (401, 403))


async def with_retries(
    call: Callable[[], Awaitable[T]],
    *,
    when: Callable[[BaseException], bool],
    tries: int,
    first_delay: float,
    longest_delay: float,
    sleep: Callable[[float], Awaitable[None]],
    timeout: float | None,
    deadline: float,
) -> T:
    """Await `call()` up to `tries` times, for as long as `when` is true of its error.

    `timeout` is the caller's time limit in seconds, and `deadline` is the moment on the clock at which that
    limit ends. With a timeout, an error that carries `Retry-After` does not count as a try. The wait that the
    server asks for is then obeyed, as long as it ends before the deadline.
    """
    try:
        return await call()
    except Exception as error:  # Most calls work at once, and are spared the cost of setting up retries.
        first_errors = [error]
    counted = 0

    async def attempt() -> T:
        if first_errors:  # The first try has been made above, so only show its error to tenacity.
            raise first_errors.pop()
        return await call()

    def error_of(state: tenacity.RetryCallState) -> BaseException | None:
        return state.outcome.exception() if state.outcome else None

    def is_worth_another(error: BaseException) -> bool:
        return isinstance(error, Exception) and not isinstance(error, TimedOut) and when(error)

    def must_stop(state: tenacity.RetryCallState) -> bool:
        nonlocal counted
        error = error_of(state)
        if timeout is None or not retry_after(error):
            counted += 1
        if counted >= tries:
            return True
        if timeout is None:
            return retry_after(error) > _MAX_RETRY_AFTER
        is_out_of_time = clock.after(state.upcoming_sleep) >= deadline
        if is_out_of_time and not isinstance(error, UnknownResource):
            raise TimedOut(
                f"the timeout of {timeout:g} s leaves no time to try again. Allow more. "
                f"The last try gave: {error}"
            ) from error
        return is_out_of_time

    backoff = _jittered(first_delay, longest_delay)
    retrying = tenacity.AsyncRetrying(
        sleep=sleep,
        retry=tenacity.retry_if_exception(is_worth_another),
        wait=lambda state: max(backoff(state), retry_after(error_of(state))),
        stop=must_stop,
        reraise=True,
    )
    return await retrying(attempt)


_LASTING_AFTER = 3  # A transient error is logged only after this many failures in a row.
_MOST_WARNINGS, _WITHIN = 3, 120.0
# Refusals count as lasting once they have gone on for this many seconds. An API server that is starting
# refuses everyone for a moment.
LASTING_REFUSAL = 5.0


class WarningLimiter:
    """Allows three warnings in two minutes, so that a fault which keeps coming back cannot fill the log."""

    _given_at: tuple[float, ...] = ()

    def allows(self) -> bool:
        now = clock.now()
        if len(self._given_at) == _MOST_WARNINGS and now - self._given_at[0] < _WITHIN:
            return False
        self._given_at = (*self._given_at[1 - _MOST_WARNINGS :], now)
        return True


def drop_locals(error: BaseException | None) -> None:
    """Clear the variables in an error's traceback. A stored error could keep a page of objects alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class FailureTracker:
    """Counts a retry loop's failures in a row, gives the backoff, and logs each kind of failure once.

    With `quiet`, only bugs are logged, which are errors of any class other than InformerError. A
    FailureTracker is not thread-safe.
    """

    def __init__(
        self, activity: str, backoff: Backoff, *, quiet: bool = False, outcome: str = "retrying"
    ) -> None:
        self.count = 0
        self.since = 0.0
        # The latest failures are refusals that span LASTING_REFUSAL seconds. A single refusal never counts,
        # however long the backoff after it is.
        self.is_refused = False
        self._refused_since: float | None = None  # when the present series of refusals began
        self._activity = activity
        self._backoff = backoff
        self._quiet = quiet
        self._outcome = outcome
        self._logged: set[object] = set()
        self._outages = WarningLimiter()

    def failed(self, error: Exception, **fields: object) -> float:
        """Note a failure, and return how long to wait."""
        if not self.count:
            self.since = clock.now()
        self.count += 1
        self._refused_since = (self._refused_since or clock.now()) if is_refusal(error) else None
        self.is_refused = self.would_refusal_be_lasting()
        is_outage = is_transient(error) or isinstance(error, NotFound)
        fault = "outage" if is_outage else (type(error), getattr(error, "status", None))
        if fault not in self._logged and (
            not is_outage or (self.count >= _LASTING_AFTER and self._outages.allows())
        ):
            self._logged.add(fault)
            if not isinstance(error, InformerError):
                log.error(f"unexpected error in {self._activity}; {self._outcome}", exc_info=error, **fields)
            elif not self._quiet:
                log.warning(f"{self._activity} fails; {self._outcome}", error=str(error), **fields)
        return self._backoff.next()

    def would_refusal_be_lasting(self) -> bool:
        """Whether a refusal at this moment would continue a series that began LASTING_REFUSAL ago."""
        return self._refused_since is not None and clock.now() - self._refused_since >= LASTING_REFUSAL

    def recovered(self, **fields: object) -> None:
        if self._logged and not self._quiet:
            log.info(f"{self._activity} works again", **fields)
        self.reset()

    def reset(self) -> None:
        self.count, self._refused_since, self.is_refused = 0, None, False
        self._logged.clear()
        self._backoff.reset()
