"""The exceptions that the library raises.

Text from elsewhere, made safe for a log or an error.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def printable(text: str, limit: int) -> str:
    """One line with no control characters, so that a server cannot forge log lines."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: limit * 8]).split())
    return line if len(line) <= limit else line[:limit] + "..."


# What user code may raise without ending the thread that called it.
USER_ERRORS = (Exception, SystemExit)


class InformerError(Exception):
    """The base of every error of this library. Bad arguments raise ValueError or TypeError instead."""


class ConfigError(InformerError):
    """There is no usable way to reach a cluster or to log in, or the process is set up wrongly."""


class UnknownResource(InformerError):
    """The cluster serves no resource of that name."""


class SyncError(InformerError, TimeoutError):
    """A cache did not reach the awaited state in time, or cannot: it is stopped, or waiting would block."""


class StreamClosed(SyncError):
    """A stream has nothing more to give, ever: it was closed, or its informer stopped."""


class Unreachable(InformerError):
    """The API server gave no usable answer: the connection failed, was cut, or carried something else."""


class TimedOut(Unreachable, TimeoutError):
    """A call did not end within its `timeout`."""


class NotLeader(InformerError):
    """A write was refused because the term of leadership in which its work began is over."""


class TerminalError(InformerError):
    """Raise it from `reconcile` or `finalize` when trying again cannot help.

    It is logged without a traceback, and recorded as a Warning Event with `reason`. The key then waits until
    somebody else changes something, or a resync comes.
    """

    def __init__(self, message: str, *, reason: str = "Failed") -> None:
        if not isinstance(reason, str) or not reason:
            raise TypeError(f"reason is a word for the Event, such as 'NoPages', not {reason!r}")
        super().__init__(message)
        self.reason = reason


class ApiError(InformerError):
    """The API server refused a request.

    `status` is the HTTP code and `reason` the Status's reason, such as "Invalid". `details` is the
    Status's details, and `retry_after` the seconds that the server asked us to wait, if it did.
    """

    def __init__(
        self,
        message: str,
        status: int = 0,
        reason: str = "",
        *,
        details: Mapping[str, Any] | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.details: Mapping[str, Any] = details or {}
        self.retry_after = retry_after


class NotFound(ApiError):
    """404: there is no such object, or its kind is no longer served."""


class Conflict(ApiError):
    """409: the object changed since it was read, or its name now belongs to a successor."""


class NotOwned(Conflict):
    """`ensure` left an object alone, because the owner that it was given does not control it."""


class AlreadyExists(ApiError):
    """409: an object of that name exists."""


class Forbidden(ApiError):
    """403: the account lacks the right, or admission refused the request."""


def api_error(
    message: str,
    status: int,
    reason: str,
    *,
    details: Mapping[str, Any] | None = None,
    retry_after: float | None = None,
) -> ApiError:
    """The most specific error for a Status."""
    by_status = {403: Forbidden, 404: NotFound, 409: AlreadyExists if reason == "AlreadyExists" else Conflict}
    return by_status.get(status, ApiError)(message, status, reason, details=details, retry_after=retry_after)
