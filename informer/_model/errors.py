"""The exceptions that the library raises, and a helper that makes a server's text safe to put in them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


class InformerError(Exception):
    """The base class of this library's errors. Bad arguments raise ValueError or TypeError instead."""


class ConfigError(InformerError):
    """There is no usable way to reach a cluster or to log in, or the process is set up wrongly."""


class UnknownResource(InformerError):
    """The cluster serves no resource of that name."""


class SyncError(InformerError, TimeoutError):
    """A wait for an informer, a handler or a controller failed.

    Usually the time ran out, or the thing that was waited for has stopped. This error is also raised where
    waiting is not allowed, as in a read of an unsynced cache on an event loop.

    If a list or watch was failing, its error is the `__cause__`.
    """


class StreamClosed(SyncError):
    """A stream will never give another delta, because it was closed or its informer has stopped."""


class Unreachable(InformerError):
    """The API server gave no usable answer: the connection failed, time ran out, or the reply was invalid."""


class TimedOut(Unreachable, TimeoutError):
    """A call did not end within its `timeout`."""


class NotLeader(InformerError):
    """A write was not sent, because this replica has lost the leadership under which the work began."""


class TerminalError(InformerError):
    """Raise it from `reconcile` or `finalize` when trying again cannot help.

    The error is logged without a traceback, and recorded as a Warning Event with `reason`. No retry is
    scheduled. Triggers such as another writer's change or a resync still reconcile the key, but the
    controller's own writes do not.
    """

    def __init__(self, message: str, *, reason: str = "Failed") -> None:
        if not isinstance(reason, str) or not reason:
            raise TypeError(f"reason is a word for the Event, such as 'NoPages', not {reason!r}")
        super().__init__(message)
        self.reason = reason


class ApiError(InformerError):
    """The API server refused a request.

    `status` is the HTTP status code. `reason` and `details` come from the Status in the server's reply. An
    example of a reason is "Invalid". `retry_after` is the number of seconds that the server asked the client
    to wait, or None.

    For a Secret, the server's message is dropped, because it can quote the Secret's data. The error still has
    the status code, and says which fields were refused and in what way.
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
    """409: the write conflicts with the object's present state.

    Usually the object has changed since it was read, or its name now belongs to another object. In an apply,
    another manager may own one of the fields.
    """


class NotOwned(Conflict):
    """`Controller.ensure` left an existing object alone, because `owner` is not its controlling owner."""


class AlreadyExists(ApiError):
    """409: an object of that name exists."""


class Forbidden(ApiError):
    """403: the account lacks the right, or admission refused the request."""


class Invalid(ApiError):
    """422: the object would not be valid. `details["causes"]` names the fields, if the server does."""


def api_error(
    message: str,
    status: int,
    reason: str,
    *,
    details: Mapping[str, Any] | None = None,
    retry_after: float | None = None,
) -> ApiError:
    """Make an error of the most specific ApiError class for this HTTP status and reason."""
    conflict = AlreadyExists if reason == "AlreadyExists" else Conflict
    by_status = {403: Forbidden, 404: NotFound, 409: conflict, 422: Invalid}
    return by_status.get(status, ApiError)(message, status, reason, details=details, retry_after=retry_after)


def is_namespace_terminating(error: BaseException) -> bool:
    """Whether the server refused to create an object because its namespace is being deleted."""
    causes = error.details.get("causes") or () if isinstance(error, Forbidden) else ()
    return any(isinstance(each, dict) and each.get("reason") == "NamespaceTerminating" for each in causes)


def join_sentences(texts: Sequence[str]) -> str:
    """Join several messages into one line, with a full stop between each and the next."""
    return " ".join([*(f"{text.removesuffix('.')}." for text in texts[:-1]), *texts[-1:]])


def printable(text: str, limit: int) -> str:
    """Return `text` as one line with no control characters, cut off after `limit` characters.

    Use this on text from a server or a plugin, so that such text cannot forge lines in a log.
    """
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: limit * 8]).split())
    return line if len(line) <= limit else line[:limit] + "..."
