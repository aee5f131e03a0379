"""The context that `for_each` keeps entered for one kind, on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TypeAlias

from informer._delivery.cache import Subscriber
from informer._informers.informer import Informer
from informer._informers.pool import InformerPool
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.fronts import inner
from informer._runtime.log import log
from informer._runtime.retry import Backoff
from informer._runtime.stopping import STOP_TIMEOUT
from informer._runtime.threads import OwnThread, role
from informer._runtime.waiting import Notifier, Wait
from informer._runtime.watchdog import Watchdog

Setup: TypeAlias = Callable[[Informer], AbstractContextManager[object] | None]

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
        self._cache = inner(informer)
        self._name = self._cache.scope.name
        self._watchdog = Watchdog(self._cache.timers, "a setup or an exit of for_each", resource=self._name)
        pool.hold_again(informer)
        try:
            self._thread = OwnThread(f"for_each {self._name}", self._run)
        except BaseException:
            pool.release(informer)
            raise

    def end(self, *, gone: bool) -> None:
        self._gone = gone
        self._ended.cancel()

    def is_running(self) -> bool:
        return self._thread.is_running()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        _this_thread.set_stop = self._set_stop
        if self._before is not None:
            self._before.join()
            self._before = None
        try:
            with ExitStack() as entered:
                with suppress(Cancelled):
                    others = self._cache.subscribers()
                    self._enter(entered)
                    role.calls_back = False  # so that the exit waits for a controller's work to end
                    self._ended.wait()
                    if self._gone:
                        self._wait_for_last_deletes(others)
                self._watchdog.start()
        except BaseException:
            log.exception("exiting the context of for_each failed", resource=self._name)
        finally:
            self._watchdog.stop()
            self._watchdog.close()
            self._pool.release(self._informer)

    def _enter(self, entered: ExitStack) -> None:
        backoff, last_failure = Backoff(), None
        while True:
            self._ended.check()
            self._watchdog.start()
            try:
                context = self._setup(self._informer)
                if context is not None:
                    entered.enter_context(context)
                return
            except BaseException as error:
                if repr(error) != last_failure and not self._ended.cancelled:
                    log.exception("setup of for_each failed; retrying", resource=self._name)
                last_failure = repr(error)
            finally:
                self._watchdog.stop()
            self._ended.sleep(backoff.next())

    def _wait_for_last_deletes(self, others: list[Subscriber]) -> None:
        """`others` were there before `setup`, so they are not this child's, and need not keep up."""
        own, set_stops = [each for each in self._cache.subscribers() if each not in others], Notifier()

        def dealt_with() -> bool:
            return self._set_stop.cancelled or all(each.is_settled() for each in own)

        with self._set_stop.on_cancel(set_stops.notify):
            if not Wait([set_stops, *(each.settling for each in own)], dealt_with, STOP_TIMEOUT).block():
                log.warning(
                    "the last deletes have not been dealt with; exiting the context of for_each anyway",
                    resource=self._name,
                    seconds=STOP_TIMEOUT,
                )
