"""How long to wait after a failure, and trying a request again."""

from __future__ import annotations

from collections.abc import Callable

import tenacity

from informer._model.errors import ApiError, Unreachable
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation
from informer._runtime.waiting import Notifier, Wait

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


class Retries:
    """Decides whether one call is made again, and after how long. It does no waiting itself.

    `until` is a deadline on the clock. With one, the server's `Retry-After` is obeyed however long it is and
    however often it comes, as long as the wait ends in time.
    """

    def __init__(
        self,
        when: Callable[[BaseException], bool],
        tries: int,
        backoff: Backoff,
        until: float | None = None,
    ) -> None:
        self._when = when
        self._tries_left = tries
        self._backoff = backoff
        self._until = until
        self.out_of_time = False  # whether it gave up only because of `until`

    def delay_after(self, error: BaseException) -> float | None:
        """The seconds to wait before the next try, or None to give up."""
        if not self._when(error):
            return None
        asked = retry_after(error)
        delay = max(self._backoff.next(), asked)
        if self._until is None or not asked:
            self._tries_left -= 1
        if self._tries_left <= 0:
            return None
        if self._until is None:
            return delay if asked <= _MAX_RETRY_AFTER else None
        self.out_of_time = clock.after(delay) >= self._until
        return None if self.out_of_time else delay


async def sleep_async(seconds: float, cancel: Cancellation | None) -> None:
    """`Cancellation.sleep` for a coroutine."""
    stop, news = cancel or Cancellation(), Notifier()
    with stop.on_cancel(news.notify):
        await Wait(news, lambda: stop.cancelled, seconds).suspend()
    stop.check()
