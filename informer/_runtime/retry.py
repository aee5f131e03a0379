"""How long to wait after a failure, and trying a request again."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import tenacity

from informer._model.errors import ApiError, Unreachable
from informer._runtime.cancellation import Cancellation

T = TypeVar("T")

_MAX_RETRY_AFTER = 10.0  # a call that blocks its caller gives up rather than wait longer


def _jittered(first: float, longest: float) -> Callable[[tenacity.RetryCallState], float]:
    """Doubling from `first` to `longest`; each wait is between half of that and all of it."""
    fixed = tenacity.wait_exponential(multiplier=first / 2, max=longest / 2)
    return fixed + tenacity.wait_random_exponential(multiplier=first / 2, max=longest / 2)


class Backoff:
    """The delays of a loop that never gives up."""

    def __init__(self, first: float = 0.25, longest: float = 30.0) -> None:
        self._wait = _jittered(first, longest)
        self._state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})

    def next(self) -> float:
        delay = self._wait(self._state)
        self._state.prepare_for_next_attempt()
        return delay

    def reset(self) -> None:
        self._state.attempt_number = 1


def retry_after(error: BaseException | None) -> float:
    return (error.retry_after or 0.0) if isinstance(error, ApiError) else 0.0


def is_passing(error: BaseException) -> bool:
    """Whether a fault may well be over in a moment."""
    if isinstance(error, ApiError):
        return error.status == 429 or error.status >= 500
    return isinstance(error, Unreachable)


def with_retries(
    call: Callable[[], T],
    *,
    when: Callable[[BaseException], bool],
    tries: int,
    first: float = 0.1,
    longest: float = 1.0,
    cancel: Cancellation | None = None,
) -> T:
    backoff = _jittered(first, longest)

    def wait(state: tenacity.RetryCallState) -> float:
        return max(backoff(state), retry_after(state.outcome.exception() if state.outcome else None))

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: when(error) and retry_after(error) <= _MAX_RETRY_AFTER
        ),
        stop=tenacity.stop_after_attempt(tries),
        wait=wait,
        sleep=lambda seconds: (cancel or Cancellation()).sleep(seconds),
        reraise=True,
    )(call)
