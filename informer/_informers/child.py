"""The context that `for_each` keeps entered for one kind, on a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TypeAlias

from informer._delivery.stream import DeltaStream
from informer._delivery.subscription import Subscription
from informer._informers.informer import Informer
from informer._informers.pool import InformerPool
from informer._model.errors import USER_ERRORS
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.lifetime import STOP_TIMEOUT, is_alive, role, spawn
from informer._runtime.log import log
from informer._runtime.retry import Backoff

Setup: TypeAlias = Callable[[Informer], AbstractContextManager[object] | None]

_POLL = 0.01
_this_thread = threading.local()


def parent_of_this_thread() -> Cancellation | None:
    """On a child's thread, what stops its set."""
    return getattr(_this_thread, "set_stop", None)


class Child:
    def __init__(
        self,
        pool: InformerPool,
        informer: Informer,
        setup: Setup,
        before: Child | None,
        set_stop: Cancellation,
    ) -> None:
        """`before` is the child of the kind's last installation, whose exit must be over first."""
        self._pool = pool
        self._informer = informer
        self._setup = setup
        self._before = before
        self._set_stop = set_stop
        self._ended = Cancellation()
        self._gone = False
        pool.hold_again(informer)
        self._thread = spawn(f"for_each {informer._kind}", self._run)

    def end(self, *, gone: bool) -> None:
        self._gone = gone
        self._ended.cancel()

    def is_running(self) -> bool:
        return is_alive(self._thread)

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        _this_thread.set_stop = self._set_stop
        if self._before is not None:
            self._before.join()
            self._before = None
        try:
            with ExitStack() as entered, suppress(Cancelled):
                others = self._informer._all_consumers()
                self._enter(entered)
                role.calls_back = False  # so that the exit waits for a controller's work to end
                self._ended.wait()
                if self._gone:
                    self._wait_for_last_deletes(others)
        except USER_ERRORS:
            log.exception("exiting the context of for_each failed", resource=str(self._informer._kind))
        finally:
            self._pool.release(self._informer)

    def _enter(self, entered: ExitStack) -> None:
        backoff, last_failure = Backoff(), None
        while True:
            self._ended.check()
            try:
                context = self._setup(self._informer)
                if context is not None:
                    entered.enter_context(context)
                return
            except USER_ERRORS as error:
                if repr(error) != last_failure and not self._ended.cancelled:
                    log.exception("setup of for_each failed; retrying", resource=str(self._informer._kind))
                last_failure = repr(error)
            self._ended.sleep(backoff.next())

    def _wait_for_last_deletes(self, others: list[Subscription | DeltaStream]) -> None:
        """`others` were there before `setup`, so they are not this child's, and need not keep up."""
        deadline = time.monotonic() + STOP_TIMEOUT
        while not all(each in others or _is_settled(each) for each in self._informer._all_consumers()):
            if time.monotonic() > deadline:
                log.warning(
                    "the last deletes have not been dealt with; exiting the context of for_each anyway",
                    resource=str(self._informer._kind),
                    seconds=STOP_TIMEOUT,
                )
                return
            self._set_stop.sleep(_POLL)


def _is_settled(consumer: Subscription | DeltaStream) -> bool:
    if consumer._feed.closed:
        return True
    return consumer._is_settled() if isinstance(consumer, Subscription) else not consumer.backlog
