"""One reconcile as a piece of work, and the client that ties writes to it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from informer._client.client import Client
from informer._model.errors import ApiError, NotLeader, Unreachable
from informer._model.object import Object
from informer._model.resource import Resource
from informer._runtime.cancellation import Cancellation
from informer._runtime.term import Term


@dataclass(eq=False)
class Work:
    key: str
    term: Term | None
    in_callback: bool = False
    finished: bool = False  # a task that it started may live on, and is still held to its term
    # Each write in order: the kind, the object, and whether it removed the object. The last alone would not
    # do, as an object that was made and removed is absent from a cache that has seen neither.
    writes: list[tuple[str, Object, bool]] = field(default_factory=list)
    # The kinds of which an object may have been created, under a name that we were never told.
    unanswered: set[str] = field(default_factory=set)


current_work: ContextVar[Work | None] = ContextVar("informer_work", default=None)


class WorkClient(Client):
    """Refuses the writes of work whose term is over, and notes the others."""

    def __init__(
        self, client: Client, running: Callable[[], list[Work]], cancel: Cancellation | None = None
    ) -> None:
        vars(self).update(vars(client))
        self._running = running
        self._cancel = cancel

    def _works(self) -> list[Work]:
        # A thread that a reconcile started has no context of ours, so it is held to all that are running.
        work = current_work.get()
        return self._running() if work is None else [work]

    def _request(self, method: str, path: str, body: bytes | None, **options: Any) -> bytes:
        for work in self._works() if method != "GET" else ():
            if work.term is not None and not work.term.active:
                raise NotLeader(
                    f"{method} {path} was not sent: leadership was lost while reconciling {work.key}"
                )
        return super()._request(method, path, body, **options)

    def _write(
        self, method: str, resource: Resource, path: str, body: Any, *args: Any, **options: Any
    ) -> Object:
        try:
            return super()._write(method, resource, path, body, *args, **options)
        except (Unreachable, ApiError) as error:
            refused = isinstance(error, ApiError) and error.status < 500
            if method == "POST" and not refused and not body["metadata"].get("name"):
                for work in self._works():
                    work.unanswered.add(str(resource))
            raise

    def _wrote(self, resource: Resource, obj: Object, *, gone: bool = False) -> None:
        for work in self._works():
            if not work.finished:
                work.writes.append((str(resource), obj, gone))
