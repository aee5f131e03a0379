"""What a reconcile can end with, and how an error is described to those who can read the object."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from informer._model import validation
from informer._model.errors import ApiError, TerminalError, printable

# The reason of the condition and of the Event for any failure that brings no reason of its own.
RECONCILE_FAILED = "ReconcileFailed"
# What Kubernetes' standard schema for conditions accepts as a reason.
VALID_REASON = re.compile(r"[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?")
SUCCEEDED = "succeeded"
_MOST_LISTED = 5  # A description names at most this many errors, and this many fields for each.


# The fields are in a base class because a frozen dataclass refuses to set any attribute on its own instances.
# On those of a subclass it protects only the fields, so Python can still set `__traceback__` and `__notes__`.
@dataclass(frozen=True)
class _RequeueFields:
    after: float = 0
    _: KW_ONLY
    reason: str | None = None
    message: str = ""

    def __post_init__(self) -> None:
        validation.seconds("after", self.after, zero=True)
        if not isinstance(self.reason, str | None) or not isinstance(self.message, str):
            raise TypeError("a Requeue's reason and message are strings")
        if self.reason is not None and not VALID_REASON.fullmatch(self.reason):
            raise ValueError("reason is one word, such as 'WaitingForPods': put a sentence in message=")


class Requeue(_RequeueFields, Exception):
    """Return or raise this in `reconcile` or `finalize` to be called again in `after` seconds.

    If the object changes first, the call comes at once, and this delay is cancelled. A
    Requeue is not a failure. If it is raised, a pending `prune` does not take effect. Take care that an
    `except Exception` does not swallow a raised Requeue. If several tasks of a `TaskGroup` raise a Requeue,
    the shortest delay counts. If any task raises another exception, the reconcile fails instead.

    In a controller that keeps a condition, raising a Requeue sets the condition to False. Returning one sets
    the condition to False if you pass `reason`, and otherwise to True. `message` is written into that
    condition, so keep secrets out of it.
    """

    def __str__(self) -> str:
        return repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), self.after, reason=self.reason, message=self.message), ()


# The result when the user's method was not called, because only the finalizer was changed, or a cache went
# stale first. The key is queued again at the same priority.
NOT_RECONCILED_YET = Requeue()

# A Requeue here is never a failure, although it is an exception, so test for it first.
Result: TypeAlias = Requeue | BaseException | None


def leaves_of(error: BaseException) -> list[BaseException]:
    """Return the exceptions in an exception group, at any depth, or else `error` alone."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves_of(each)]
    return [error]


def requeue_in(error: BaseException) -> Requeue | None:
    """If `error` is a raised Requeue, or a group of nothing else, return a Requeue that stands for it.

    The result has the shortest of the delays, and always has a reason.
    """
    leaves = leaves_of(error)
    raised = sorted((each for each in leaves if isinstance(each, Requeue)), key=lambda each: each.after)
    if len(raised) < len(leaves):
        return None
    shown = next((each for each in raised if each.reason), raised[0])
    return Requeue(raised[0].after, reason=shown.reason or "Progressing", message=shown.message)


def terminal_in(error: BaseException) -> TerminalError | None:
    """Return `error` if it is a TerminalError, and otherwise None.

    For an exception group, return its first TerminalError, but only if all its errors are terminal. If the
    group holds any other error, a retry may still help.
    """
    leaves = leaves_of(error)
    terminal = [each for each in leaves if isinstance(each, TerminalError)]
    return terminal[0] if len(terminal) == len(leaves) else None


def describe(error: BaseException) -> str:
    """Describe a failure for an Event or a condition.

    The exception's text and the server's message are left out, because either can quote a secret.
    """
    return f"The reconcile {_summarize_failure(error)}. The controller's log has the details"


def summarize(result: Result) -> str:
    """Finish the sentence "The reconcile ...". Of an error, this reveals no more than `describe` does."""
    if result is None:
        return SUCCEEDED
    if result is NOT_RECONCILED_YET:
        return "was put off, because the finalizer had to be added or a cache went stale"
    if isinstance(result, Requeue):
        return f"asked for a Requeue after {result.after:g} s" + (
            f" ({result.reason})" if result.reason else ""
        )
    return _summarize_failure(result)


def name_errors(errors: Iterable[BaseException]) -> str:
    """Name a few of `errors`. Neither an exception's text nor the server's message is quoted."""
    return "; ".join(sorted(set(map(_describe_one, errors)))[:_MOST_LISTED])


def _summarize_failure(error: BaseException) -> str:
    return f"failed with {name_errors(each for each in leaves_of(error) if not isinstance(each, Requeue))}"


def _describe_one(error: BaseException) -> str:
    name = type(error).__name__
    if isinstance(error, TerminalError):
        return f"{name} ({error})"
    if not isinstance(error, ApiError):
        return name
    causes = error.details.get("causes")
    paths = [each.get("field") for each in causes if isinstance(each, dict)] if type(causes) is list else []
    fields = sorted({printable(each, 200) for each in paths if each and isinstance(each, str)})
    answer = printable(f"{error.status} {error.reason}", 100)
    return f"{name} ({answer} at {', '.join(fields[:_MOST_LISTED])})" if fields else f"{name} ({answer})"
