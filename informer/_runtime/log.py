"""The library's logger: structlog round the stdlib logger `informer`, with no global configuration."""

from __future__ import annotations

import functools
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any

import structlog

from informer._runtime import greenlets

# Inside a reconcile: the name of the controller, and the key.
reconcile_in_log: ContextVar[tuple[str, str] | None] = ContextVar("informer_reconcile", default=None)

# The name of the cluster that the running code works for. The library's threads, jobs and timers inherit it
# from the code that starts them.
current_cluster: ContextVar[str | None] = ContextVar("informer_cluster", default=None)


@contextmanager
def about_cluster(name: str | None) -> Iterator[None]:
    """Add `cluster=name` to the log lines of the block, and of the threads and jobs that it starts."""
    token = current_cluster.set(name)
    try:
        yield
    finally:
        with suppress(ValueError):  # The garbage collector may close a coroutine in another context.
            current_cluster.reset(token)


def new_context() -> Context:
    """Return a context for a new thread or task. Of the caller's variables, it has only `current_cluster`."""
    context = Context()
    context.run(current_cluster.set, current_cluster.get())
    return context


_render_fields = structlog.processors.LogfmtRenderer(bool_as_flag=False)


def _add_reconcile(logger: Any, method: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """Inside a reconcile, add its `controller` and `key` to the log record.

    If the record already has a different `key`, that value moves to the field `object`.
    """
    if (reconcile := reconcile_in_log.get()) is not None:
        controller, key = reconcile
        if event.setdefault("controller", controller) == controller:
            if event.get("key", key) != key:
                event.setdefault("object", event["key"])
            event["key"] = key
    return event


def _add_cluster(logger: Any, method: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """Add the name of the current cluster, unless the record has a `cluster`. A name of None is left out."""
    if event.setdefault("cluster", current_cluster.get()) is None:
        del event["cluster"]
    return event


def _escaped(text: str) -> str:
    """Write control characters and line separators as escapes, so that a field cannot forge a log line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _to_stdlib(logger: Any, method: str, event: MutableMapping[str, Any]) -> dict[str, Any]:
    """Put the fields in the message for people, and in `record.fields` for JSON formatters."""
    exc_info = event.pop("exc_info", None)
    message = event.pop("event")
    fields = dict(event)
    stack = event.pop("stack", None)
    if event:
        message = f"{message} {_escaped(_render_fields(logger, method, event))}"
    if stack:
        message = f"{message}\n{stack}"
    return {"msg": message, "exc_info": exc_info, "extra": {"fields": fields}}


# The threads that must not wait for a log handler, each with the function that logs on another thread. That
# function's second argument says whether to wait a moment for the handler.
log_handoffs: weakref.WeakKeyDictionary[object, Callable[[Callable[[], object], bool], None]]
log_handoffs = weakref.WeakKeyDictionary()
_logger = logging.getLogger("informer")


def _hand_over(logger: Any, method: str, call: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """On a thread that must not block, pass the record to another thread, and drop it here."""
    if (run := log_handoffs.get(greenlets.current())) is None:
        return call
    if call["exc_info"] is True:
        call["exc_info"] = sys.exception()
    # Every request has a DEBUG line. With a slow handler, even short waits for those lines would add up.
    run(lambda: getattr(logger, "error" if method == "exception" else method)(**call), method != "debug")
    raise structlog.DropEvent


log = structlog.stdlib.BoundLogger(
    _logger,
    processors=[structlog.stdlib.filter_by_level, _add_reconcile, _add_cluster, _to_stdlib, _hand_over],
    context={},
)


# Tells whether DEBUG lines are logged. Asking first is many times faster than a `log.debug` that is dropped.
is_debugging = functools.partial(_logger.isEnabledFor, logging.DEBUG)


def may_run_user_code() -> bool:
    """False on the threads that must not block: those of the library's loops, and those that renew Leases."""
    return greenlets.current() not in log_handoffs


def log_user_error(message: str, **fields: object) -> None:
    """Log the exception that a user's function has just raised. Call this inside `except BaseException`.

    A KeyboardInterrupt on the main thread is the user's Ctrl-C, so it is raised again and is not logged.
    """
    error = sys.exception()
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
    log.exception(message, **fields)


def fall_silent() -> None:
    """From now on, drop the log records of daemon threads.

    Python aborts if it exits while a daemon thread is writing to stderr.
    """
    _logger.addFilter(lambda record: not threading.current_thread().daemon)
