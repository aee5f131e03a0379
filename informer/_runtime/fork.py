"""What a forked child must undo. It has a copy of its parent's memory and sockets, but none of its threads.

_registry_lock guards the three sets. It is held across a fork, and so are the locks from `held_across()`.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Protocol, TypeAlias

Lock: TypeAlias = "threading.Lock"


class Heir(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, on its only thread. It must not block, log, or touch the parent's sockets."""


_registry_lock = threading.RLock()
_heirs: weakref.WeakSet[Heir] = weakref.WeakSet()
_freed: weakref.WeakSet[Lock] = weakref.WeakSet()
_held: weakref.WeakSet[Lock] = weakref.WeakSet()
_holding: list[Lock] = []


def lock() -> Lock:
    """A lock that is free in a forked child, even if one of the parent's threads was holding it."""
    return _register(_freed)


def held_across() -> Lock:
    """A lock that a fork waits for, so that the child never finds what it guards half changed.

    Whoever holds it must not run user code or wait.
    """
    return _register(_held)


def tell(heir: Heir) -> None:
    """Call `heir.after_fork()` in each child that is forked while it lives."""
    with _registry_lock:
        _heirs.add(heir)


def _register(locks: weakref.WeakSet[Lock]) -> Lock:
    new = threading.Lock()
    with _registry_lock:
        locks.add(new)
    return new


def _before() -> None:
    _registry_lock.acquire()
    for each in list(_held):
        each.acquire()
        _holding.append(each)


def _release() -> None:
    while _holding:
        _holding.pop().release()
    _registry_lock.release()


def _in_child() -> None:
    _release()
    for each in list(_freed):
        if each.locked():
            each.release()
    for heir in list(_heirs):
        heir.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
