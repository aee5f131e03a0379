"""The library's logger: structlog round the stdlib logger `informer`, with no global configuration."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import MutableMapping
from typing import Any

import structlog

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


log = structlog.stdlib.BoundLogger(
    logging.getLogger("informer"), processors=[structlog.stdlib.filter_by_level, _to_stdlib], context={}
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
    logging.getLogger("informer").addFilter(lambda record: not threading.current_thread().daemon)
