"""One reconcile as a piece of work, and the client that ties writes to it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from informer._api.cancellation import Cancellation
from informer._api.client import Client
from informer._cache.leadership import Term
from informer._model.errors import ApiError, NotLeader, Unreachable
from informer._model.object import Object
from informer._model.resource import Resource


@dataclass(eq=False)
class Work:
    key: str
    term: Term | None
    in_callback: bool = False
    # The last write to each object, by kind and key, and whether it removed the object.
    writes: dict[tuple[str, str], tuple[Object, bool]] = field(default_factory=dict)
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

    def _request(
        self, method: str, resource: Resource, path: str, body: bytes | None, **options: Any
    ) -> bytes:
        works = self._works() if method != "GET" else []
        for work in works:
            if work.term is not None and not work.term.active:
                raise NotLeader(
                    f"{method} {path} was not sent: leadership was lost while reconciling {work.key}"
                )
        try:
            return super()._request(method, resource, path, body, **options)
        except (Unreachable, ApiError) as error:
            refused = isinstance(error, ApiError) and error.status < 500
            if method == "POST" and not refused and b'"generateName"' in (body or b""):
                for work in works:
                    work.unanswered.add(str(resource))
            raise

    def _wrote(self, resource: Resource, obj: Object, *, gone: bool = False) -> None:
        for work in self._works():
            work.writes[str(resource), obj.key] = obj, gone
