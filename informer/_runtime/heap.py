"""Gives the memory that glibc's allocator holds unused back to the system.

glibc spreads threads over many heaps, and keeps freed memory in each. A burst of large replies, as when every
informer lists again after an outage, therefore raises the resident size for good. The next burst may use
another heap, so a long-running process would grow in steps, although it holds no more objects.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from informer._runtime import clock

_INTERVAL_SECONDS = 20.0

_next_trim = clock.after(_INTERVAL_SECONDS)  # This has no lock, because a race costs only one extra trim.


def trim_heap_if_due() -> None:
    """Trim the heaps, at most once in 20 s. It can take milliseconds, so do not call it on an event loop."""
    global _next_trim
    if clock.now() >= _next_trim:
        _next_trim = clock.after(_INTERVAL_SECONDS)
        _trim_function()()


@functools.cache
def _trim_function() -> Callable[[], object]:
    try:
        import ctypes

        return functools.partial(ctypes.CDLL(None).malloc_trim, ctypes.c_size_t(0))
    except (ImportError, AttributeError, TypeError):  # musl, macOS and Windows have no malloc_trim.
        return lambda: None
