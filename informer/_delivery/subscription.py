"""Subscription: the public front of a handler's Listener."""

from __future__ import annotations

from informer._delivery.delivery import HandlerListener
from informer._model.errors import SyncError
from informer._runtime.fronts import overridable
from informer._runtime.stopping import STOP_TIMEOUT, Stoppable, stop
from informer._runtime.waiting import Default, Demand, Timeout, Wait, resolve_timeout


class Subscription(Stoppable):
    """One handler's place on an informer. Leaving its `with` or `async with` cancels it."""

    _inner_: HandlerListener

    def __init__(self, listener: HandlerListener) -> None:
        self._inner_ = listener

    @property
    def backlog(self) -> int:
        """How many deltas wait for the handler."""
        return self._inner_.backlog()

    @overridable
    def merged(self) -> int:
        """How many deltas the handler has missed, because it was more than `max_backlog` behind."""
        return self._inner_.merged

    def wait_for_sync(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until the handler has had its replay; with `leader=`, that of the present term."""
        listener = self._inner_
        if listener.is_current() and not listener.closed and not listener.replayed():
            raise SyncError(
                "waiting here would block the handler that is waited for: "
                "use `await subscription.wait_for_sync_async()`, or on_synced()"
            )
        _replay(listener, timeout).block()

    async def wait_for_sync_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        await _replay(self._inner_, timeout).suspend()

    def cancel(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more calls, and wait up to `timeout` for a running one."""
        stop(self._inner_, timeout)

    def __repr__(self) -> str:
        return repr(self._inner_)


def _replay(listener: HandlerListener, timeout: Timeout) -> Demand:
    seconds = resolve_timeout(timeout, listener.cache.sync_timeout)

    def done() -> bool:
        if listener.closed:
            raise SyncError(f"{listener!r} was cancelled: {listener.why_closed()}")
        return listener.replayed()

    return Demand(
        Wait(listener.progress, done, seconds),
        lambda: SyncError(f"{listener!r} had no replay within {seconds:g} s: {listener.why_not_replayed()}"),
    )
