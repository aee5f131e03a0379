"""How long to wait after a failure, and trying a request again."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from informer._model.errors import ApiError, TimedOut, UnknownResource, Unreachable
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation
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
