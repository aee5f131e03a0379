"""Free loopback ports, kept free for as long as the system allows."""

from __future__ import annotations

import socket
import sys
from collections.abc import Callable

from informer.testing._control_plane.processes import PortTaken

_TRIES = 5


class Ports:
    """Hands out ports, and on Linux holds them until close().

    There a socket that is bound but not listening keeps the system from giving its port to anyone else, yet
    lets our server bind it, and refuses connections while that server is down for a restart.
    """

    def __init__(self) -> None:
        self._held: list[socket.socket] = []

    def take(self) -> int:
        holder = socket.socket()
        self._held.append(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port: int = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        return port

    def close(self) -> None:
        while self._held:
            self._held.pop().close()


def despite_races(start_on_new_ports: Callable[[], None]) -> None:
    """Call it again if somebody else got to a port first."""
    for _ in range(_TRIES - 1):
        try:
            return start_on_new_ports()
        except PortTaken:
            continue
    return start_on_new_ports()
