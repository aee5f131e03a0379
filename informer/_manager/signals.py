"""Hearing of SIGTERM and SIGINT without polling."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack

from informer._runtime import fork
from informer._runtime.threads import OwnThread


class Signals(ExitStack):
    """Within the block, on the main thread, `handler` takes both signals.

    Python runs a handler only once the main thread wakes, and a signal that lands on another thread does not
    wake it. So a thread of ours hears of each through the wakeup socket, and calls `wake`.
    """

    def __init__(self, handler: Callable[[int, object], None], wake: Callable[[], None]) -> None:
        super().__init__()
        self._restore = ExitStack()
        reader, writer = socket.socketpair()
        with ExitStack() as undo:
            undo.enter_context(reader)
            undo.enter_context(writer).setblocking(False)

            def relay() -> None:
                while reader.recv(64):
                    wake()

            undo.callback(OwnThread("signals", relay).join)
            undo.callback(self._end_relay, writer)
            self.push(undo.pop_all())
        self._forked = False
        self.push(self._restore)
        if (other := signal.set_wakeup_fd(writer.fileno())) != -1:  # an event loop's, which wakes it as well
            signal.set_wakeup_fd(other)
        self._restore.callback(_unset_wakeup, writer.fileno())
        for number in (signal.SIGTERM, signal.SIGINT):
            self._restore.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        fork.tell(self)

    def after_fork(self) -> None:
        """Or the child could not be terminated, as its signals would go to a run() that is not there."""
        self._forked = True
        self._restore.close()

    def _end_relay(self, writer: socket.socket) -> None:
        if not self._forked:
            writer.shutdown(socket.SHUT_WR)


def _unset_wakeup(ours: int) -> None:
    if (current := signal.set_wakeup_fd(-1)) != ours:
        signal.set_wakeup_fd(current)
