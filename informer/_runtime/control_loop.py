"""A thread that brings something into line whenever it is woken."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from informer._runtime import clock
from informer._runtime.cancelling import Cancellation
from informer._runtime.retry import Backoff, Faults
from informer._runtime.threads import OwnThread
from informer._runtime.waiting import Bell

# A short rest after each turn gathers news, so that turns do not crowd out the real work.
_REST_FOR_EACH_SECOND = 4.0
_LONGEST_REST = 0.1


class ControlLoop:
    def __init__(self, activity: str, **log_fields: object) -> None:
        self._log_fields = log_fields
        self.error: Exception | None = None  # of the last turn
        self.cancel = Cancellation()
        self._bell = Bell()
        self._faults = Faults(activity, Backoff())
        self.wake = self._bell.ring

    def start(
        self,
        name: str,
        turn: Callable[[], float],
        held: ExitStack,
        on_death: Callable[[Exception], object],
        wind_up: Callable[[], object] = lambda: None,
    ) -> OwnThread:
        """Take turns until `end()`. A turn returns when the next is due, and is repeated if it raises.

        The thread takes over what is `held`. If it cannot start, that stays with the caller.
        """
        taken_over = held.pop_all()

        def run() -> None:
            with taken_over:
                try:
                    self._run(turn)
                finally:
                    wind_up()

        try:
            return OwnThread(name, run, on_death, fills_cache=True)
        except BaseException:
            held.push(taken_over)
            raise

    def _run(self, turn: Callable[[], float]) -> None:
        while not self.cancel.cancelled:
            began = clock.now()
            try:
                due, self.error = turn(), None
                self._faults.recovered(**self._log_fields)
            except Exception as error:
                if self.cancel.cancelled:
                    return
                due, self.error = clock.after(self._faults.failed(error, **self._log_fields)), error
            self.cancel.wait(clock.after(min(_REST_FOR_EACH_SECOND * (clock.now() - began), _LONGEST_REST)))
            self._bell.wait_until(due)

    def end(self) -> None:
        self.cancel.cancel()
        self._bell.ring()
