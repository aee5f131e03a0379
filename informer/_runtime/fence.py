"""Fence: ties the writes of some work to the term of leadership in which that work began.

Whoever calls user code for a leader puts a Fence into `current_fence`. Every Client asks that Fence before it
sends a write. A task inherits the Fence of the code that made it. A thread does not, and the library's own
threads, such as the elector's, have none.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from informer._model.errors import NotLeader
from informer._model.resource import Resource
from informer._model.write import Write
from informer._runtime.term import Term


class Fence:
    __slots__ = ("term",)

    def __init__(self, term: Term | None) -> None:
        """With no term it refuses nothing."""
        self.term = term

    def time_left(self) -> float | None:
        """The most seconds that a call may take from now, reads included. Raises if there are none."""
        return None

    def before_read(self, cache: Any, namespace: str | None) -> None:
        """The work is about to read that SharedCache, in one namespace or in all."""

    def before_write(self, request: str) -> None:
        """Raises to keep the request from being sent."""
        if self.term is not None and not self.term.active:
            raise NotLeader(f"{request} was not sent: the term in which this work began is over")

    def before_send(self, request: str) -> None:
        """The same, once the request has its connection. This runs on the I/O thread, and no user code."""
        self.before_write(request)

    def wrote(self, host: str, write: Write) -> None:
        """The API server at `host` has accepted that write."""

    def may_have_created(self, host: str, resource: Resource, namespace: str | None) -> None:
        """A create with `generateName` got no answer, so an object may exist whose name we do not know."""


# For the callbacks that are told of a loss, which may write through a controller's client all the same.
OPEN = Fence(None)

current_fence: ContextVar[Fence | None] = ContextVar("informer_fence", default=None)
