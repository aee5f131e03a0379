"""Waiting on a condition, in place of sleeping and hoping."""

import inspect
import time


def eventually(condition, timeout=20):
    """Return the first truthy value of `condition()`, or fail the test."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.001
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still {value!r} after {timeout} s: {_describe(condition)}")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return value


def _describe(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
