"""What the library needs once gevent has patched a program, so that its threads are greenlets.

- Python allows one running event loop to a real thread. So the running loop is swapped at each switch.
  Otherwise every greenlet would see the library's loop as the running one.
- Greenlets, unlike threads, live on in a forked child. The library's are never resumed there, or the child
  would renew its parent's Lease.

gevent is used only if the program has imported it. Only one greenlet runs at a time, so there is no lock.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

_ours: weakref.WeakSet[Any] = weakref.WeakSet()
# In a forked child, this keeps the parent's greenlets alive. If they were garbage collected, they would run
# their `finally` blocks.
_inherited: set[Any] = set()
_loops: weakref.WeakKeyDictionary[Any, asyncio.AbstractEventLoop] = weakref.WeakKeyDictionary()
_traced_hubs: weakref.WeakSet[Any] = weakref.WeakSet()


def is_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def current() -> Any:
    """The thread or the greenlet that is running."""
    return sys.modules["gevent"].getcurrent() if is_patched() else threading.current_thread()


def is_inherited(greenlet: object) -> bool:
    return greenlet in _inherited


def spawn(target: Callable[[], object]) -> Any:
    """Start a greenlet without switching to any other, which `Thread.start` would do.

    The caller may hold a lock that was made before gevent's patch. Another greenlet that waited for such a
    lock would block the whole process.
    """
    gevent = sys.modules["gevent"]
    if (hub := gevent.get_hub()) not in _traced_hubs:
        _traced_hubs.add(hub)
        _trace_switches(hub)
    _ours.add(greenlet := gevent.spawn(target))
    return greenlet


def _trace_switches(hub: Any) -> None:
    """Hook gevent's switches, so that each greenlet sees only its own running event loop.

    In a forked child, the hook also keeps the library's greenlets from the parent from ever running.
    """

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if (loop := asyncio._get_running_loop()) is not None:  # noqa: SLF001 - asyncio exports it
            _loops[origin] = loop
        asyncio._set_running_loop(_loops.pop(target, None))  # noqa: SLF001
        if earlier is not None:
            earlier(event, greenlets)
        while target in _inherited:
            asyncio._set_running_loop(None)  # noqa: SLF001
            hub.switch()

    earlier = sys.modules["greenlet"].settrace(on_switch)


def _in_child() -> None:
    _inherited.update(each for each in _ours if each is not current())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
