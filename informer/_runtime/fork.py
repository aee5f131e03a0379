"""Resets the library in a forked child, which has its parent's memory and sockets, but none of its threads.

_registry_lock guards _registered and _locks, and is held across a fork.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Protocol, TypeAlias

Lock: TypeAlias = "threading.Lock"


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, on its only thread. It must not block, log, or touch the parent's sockets."""


_registry_lock = threading.RLock()
_registered: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def lock() -> Lock:
    """Make a lock that is released in a forked child, where the thread that was holding it does not exist."""
    new = threading.Lock()
    with _registry_lock:
        _locks.add(new)
    return new


def register(obj: ForkAware) -> None:
    """Call `obj.after_fork()` in each forked child, for as long as `obj` exists."""
    with _registry_lock:
        _registered.add(obj)


def _in_child() -> None:
    _registry_lock.release()
    for each in list(_locks):
        # A thread can own a lock before `locked()` shows it, and `release()` then raises. So use the method
        # with which the standard library resets its own locks.
        each._at_fork_reinit()  # type: ignore[attr-defined]  # noqa: SLF001
    for obj in list(_registered):
        obj.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_registry_lock.acquire, after_in_parent=_registry_lock.release, after_in_child=_in_child
    )
