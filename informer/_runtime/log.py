"""The library's logger: structlog round the stdlib logger `informer`, with no global configuration."""

from __future__ import annotations

import logging
import sys
import threading
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import structlog

from informer._runtime import greenlets

_render_fields = structlog.processors.LogfmtRenderer(bool_as_flag=False)


def _to_stdlib(logger: Any, method: str, event: MutableMapping[str, Any]) -> dict[str, Any]:
    """Put the fields in the message for people, and in `record.fields` for JSON formatters."""
    exc_info = event.pop("exc_info", None)
    message = event.pop("event")
    fields = dict(event)
    stack = event.pop("stack", None)
    if event:
        message = f"{message} {_render_fields(logger, method, event)}"
    if stack:
        message = f"{message}\n{stack}"
    return {"msg": message, "exc_info": exc_info, "extra": {"fields": fields}}


# For each thread that must not wait for a log handler, what runs the handlers in its place.
threads_that_cannot_wait: weakref.WeakKeyDictionary[object, Callable[[Callable[[], object]], None]]
threads_that_cannot_wait = weakref.WeakKeyDictionary()
_logger = logging.getLogger("informer")


def _hand_over(logger: Any, method: str, call: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """The last processor. For a thread that must not block, it has another thread log the record."""
    if (run := threads_that_cannot_wait.get(greenlets.current())) is None:
        return call
    if call["exc_info"] is True:
        call["exc_info"] = sys.exception()
    run(lambda: getattr(logger, "error" if method == "exception" else method)(**call))
    raise structlog.DropEvent


log = structlog.stdlib.BoundLogger(
    _logger, processors=[structlog.stdlib.filter_by_level, _to_stdlib, _hand_over], context={}
)


def log_user_error(message: str, **fields: object) -> None:
    """Call this from `except BaseException` round user code, which may raise anything at all.

    Only a Ctrl-C goes on, and that can happen on the main thread alone.
    """
    error = sys.exception()
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
    log.exception(message, **fields)


def fall_silent() -> None:
    """For when Python exits: it aborts if a daemon thread is then in the middle of writing to stderr."""
    _logger.addFilter(lambda record: not threading.current_thread().daemon)
