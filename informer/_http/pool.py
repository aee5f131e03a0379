"""The sockets of one Transport, and which of them are free for another request.

_lock guards _route, _idle and _busy. Nothing waits while it is held.
"""

from __future__ import annotations

import weakref
from typing import Any

from urllib3.util import wait_for_read

from informer._http.dial import dial
from informer._http.route import Route
from informer._runtime import clock, fork
from informer._runtime.deadline import Deadline

_MAX_IDLE_SOCKETS = 25
# Below the idle limits of the API server (90 s) and of common load balancers (60 s), so that a write
# does not set out on a connection just as the other end closes it.
MAX_IDLE_SECONDS = 50.0


class SocketPool:
    def __init__(self) -> None:
        self._lock = fork.lock()
        self._route: Route | None = None  # of the idle sockets
        self._idle: list[tuple[Any, float]] = []
        self._busy: dict[Any, Route] = {}
        weakref.finalize(self, _close_all, self._idle)
        fork.tell(self)

    def after_fork(self) -> None:
        # Closing drops only the child's descriptor, and sends nothing. If the child kept it, the
        # connection would stay open after the parent has closed it.
        _close_all(self._idle)
        while self._busy:
            self._busy.popitem()[0].close()

    def take_idle(self, route: Route) -> Any:
        """A kept-alive socket, or None."""
        with self._lock:
            if route is not self._route:  # A connection keeps the certificate that it began with.
                _close_all(self._idle)
                self._route = route
            while self._idle:
                sock, since = self._idle.pop()
                # An idle socket has something to read only if the server has closed it.
                if clock.now() - since < MAX_IDLE_SECONDS and not wait_for_read(sock, 0):
                    self._busy[sock] = route
                    return sock
                sock.close()
        return None

    def open(self, route: Route, deadline: Deadline, *, limit_lookup: bool) -> Any:
        sock = dial(route, deadline, limit_lookup)
        with self._lock:
            self._busy[sock] = route
        return sock

    def give_back(self, sock: Any, *, reusable: bool) -> None:
        with self._lock:
            route = self._busy.pop(sock, None)
            if reusable and route and route is self._route and len(self._idle) < _MAX_IDLE_SOCKETS:
                self._idle.append((sock, clock.now()))
            else:
                sock.close()

    def close_idle(self) -> None:
        with self._lock:
            _close_all(self._idle)


def _close_all(idle: list[tuple[Any, float]]) -> None:
    while idle:
        idle.pop()[0].close()
