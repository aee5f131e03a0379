"""How long to wait after a failure, and trying a request again.

The failures in a row of one loop: how long to wait after each, and logging them once.
"""

from __future__ import annotations

import traceback
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from informer._model.errors import ApiError, InformerError, NotFound, TimedOut, UnknownResource, Unreachable
from informer._runtime import clock
from informer._runtime.cancelling import Cancellation
from informer._runtime.log import log
from informer._runtime.waiting import Notifier, Wait

T = TypeVar("T")

_MAX_RETRY_AFTER = 10.0  # a call with no deadline gives up rather than block its caller for longer


def _jittered(first: float, longest: float) -> Callable[[tenacity.RetryCallState], float]:
    """Doubling from `first` to `longest`; each wait is between half of that and all of it."""
    fixed = tenacity.wait_exponential(multiplier=first / 2, max=longest / 2)
    return fixed + tenacity.wait_random_exponential(multiplier=first / 2, max=longest / 2)


class Backoff:
    """The delays of a loop that never gives up."""

    def __init__(self, first: float = 0.25, longest: float = 30.0) -> None:
        self._bounds = first, longest
        self._state: tenacity.RetryCallState | None = None  # made at need, as most loops never fail

    def next(self) -> float:
        state = self._state = self._state or tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        delay = _jittered(*self._bounds)(state)
        state.prepare_for_next_attempt()
        return delay

    def reset(self) -> None:
        self._state = None


def retry_after(error: BaseException | None) -> float:
    return (error.retry_after or 0.0) if isinstance(error, ApiError) else 0.0


def is_passing(error: BaseException) -> bool:
    """Whether a fault may well be over in a moment."""
    if isinstance(error, ApiError):
        return error.status == 429 or error.status >= 500
    return isinstance(error, Unreachable)


async def with_retries(
    call: Callable[[], Awaitable[T]],
    sleep: Callable[[float], Awaitable[None]],
    when: Callable[[BaseException], bool],
    tries: int,
    delays: tuple[float, float],
    limit: tuple[float, float] | None,
) -> T:
    """Make `call` up to `tries` times, for as long as `when` is true of its error.

    `limit` is the caller's timeout, and the moment on the clock at which it ends. With one, the server's
    `Retry-After` is obeyed however long it is and however often it comes, as long as the wait ends in time.
    """
    try:
        return await call()
    except Exception as error:  # Most calls work at once, and are spared the cost of setting up retries.
        first_errors = [error]
    counted = 0

    async def attempt() -> T:
        if first_errors:
            raise first_errors.pop()
        return await call()

    def error_of(state: tenacity.RetryCallState) -> BaseException | None:
        return state.outcome.exception() if state.outcome else None

    def is_worth_another(error: BaseException) -> bool:
        return isinstance(error, Exception) and not isinstance(error, TimedOut) and when(error)

    def must_stop(state: tenacity.RetryCallState) -> bool:
        nonlocal counted
        error = error_of(state)
        counted += limit is None or not retry_after(error)
        if counted >= tries or limit is None:
            return counted >= tries or retry_after(error) > _MAX_RETRY_AFTER
        is_out_of_time = clock.after(state.upcoming_sleep) >= limit[1]
        if is_out_of_time and not isinstance(error, UnknownResource):
            raise TimedOut(
                f"the timeout of {limit[0]:g} s leaves no time to try again. Allow more. "
                f"The last try gave: {error}"
            ) from error
        return is_out_of_time

    backoff = _jittered(*delays)
    retrying = tenacity.AsyncRetrying(
        sleep=sleep,
        retry=tenacity.retry_if_exception(is_worth_another),
        wait=lambda state: max(backoff(state), retry_after(error_of(state))),
        stop=must_stop,
        reraise=True,
    )
    return await retrying(attempt)


async def sleep_async(seconds: float, cancel: Cancellation | None) -> None:
    """`Cancellation.sleep` for a coroutine."""
    stop, news = cancel or Cancellation(), Notifier()
    with stop.on_cancel(news.notify):
        await Wait(news, lambda: stop.cancelled, seconds).suspend()
    stop.check()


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
