"""The library's logger: structlog round the stdlib logger `informer`, with no global configuration."""

from __future__ import annotations

import logging
from collections.abc import MutableMapping
from typing import Any

import structlog

_render_fields = structlog.processors.LogfmtRenderer(bool_as_flag=False)


def _to_stdlib(logger: Any, method: str, event: MutableMapping[str, Any]) -> dict[str, Any]:
    """Put the fields in the message for people, and in `record.fields` for JSON formatters."""
    exc_info = event.pop("exc_info", None)
    message = event.pop("event")
    if event:
        message = f"{message} {_render_fields(logger, method, event)}"
    return {"msg": message, "exc_info": exc_info, "extra": {"fields": dict(event)}}


log = structlog.stdlib.BoundLogger(
    logging.getLogger("informer"), processors=[structlog.stdlib.filter_by_level, _to_stdlib], context={}
)
