"""What a forked child must undo. It has a copy of its parent's memory and sockets, but none of its threads.

_registry_lock guards the two sets, and is held across a fork.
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


def lock() -> Lock:
    """A lock that is free in a forked child, even if one of the parent's threads was holding it."""
    new = threading.Lock()
    with _registry_lock:
        _freed.add(new)
    return new


def tell(heir: Heir) -> None:
    """Call `heir.after_fork()` in each child that is forked while it lives."""
    with _registry_lock:
        _heirs.add(heir)


def _in_child() -> None:
    _registry_lock.release()
    for each in list(_freed):
        if each.locked():
            each.release()
    for heir in list(_heirs):
        heir.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_registry_lock.acquire, after_in_parent=_registry_lock.release, after_in_child=_in_child
    )
