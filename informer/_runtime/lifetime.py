"""Starting our threads, and the one way in which everything stops."""

from __future__ import annotations

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Protocol, Self

from informer._model import checks
from informer._runtime.log import log
from informer._runtime.waiting import on_event_loop

STOP_TIMEOUT = 30.0
_POLL = 0.002


class _ThreadRole(threading.local):
    # Set where user code is called back. A stop from there must not wait: it might wait for itself.
    calls_back = False
    # Set on a reflector's thread, which must not wait for a cache: it might be the one that fills it.
    fills_cache = False


role = _ThreadRole()


def spawn(name: str, target: Callable[[], object], *, fills_cache: bool = False) -> threading.Thread:
    def run() -> None:
        role.calls_back, role.fills_cache = True, fills_cache
        target()

    thread = threading.Thread(target=run, name=f"informer {name}", daemon=True)
    thread.start()
    return thread


def is_alive(thread: threading.Thread | None) -> bool:
    return thread is not None and thread.is_alive() and thread is not threading.current_thread()


class Stoppable(ABC):
    @abstractmethod
    def _begin_stop(self) -> None:
        """Ask everything to end. This does not block, and may be called again."""

    @abstractmethod
    def _is_running(self) -> bool:
        """Whether a thread or a callback has yet to end."""

    def _stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        checks.optional_seconds("timeout", timeout, zero=True)
        self._begin_stop()
        if not role.calls_back and not on_event_loop():
            self._join(timeout)

    def _join(self, timeout: float | None = STOP_TIMEOUT) -> None:
        for pause in self._pauses(timeout):
            time.sleep(pause)

    async def _join_async(self, timeout: float | None = STOP_TIMEOUT) -> None:
        for pause in self._pauses(timeout):
            await asyncio.sleep(pause)

    def _pauses(self, timeout: float | None) -> Iterator[float]:
        began = time.monotonic()
        while self._is_running():
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                log.warning("gave up waiting for a callback to end", stopping=repr(self), seconds=timeout)
                return
            yield min(max(_POLL, waited / 10), 0.05)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self._begin_stop()
        await self._join_async()


class _Part(Protocol):
    def _begin_stop(self) -> None: ...
    def _is_running(self) -> bool: ...


class Stopping(Stoppable):
    """Stops what its users must not be able to stop, such as a shared informer."""

    def __init__(self, part: _Part) -> None:
        self._part = part

    def _begin_stop(self) -> None:
        self._part._begin_stop()

    def _is_running(self) -> bool:
        return self._part._is_running()

    def __repr__(self) -> str:
        return repr(self._part)
