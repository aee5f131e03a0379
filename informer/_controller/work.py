"""One reconcile as a piece of work, and the client that ties writes to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from informer._client.client import Client, client_over
from informer._client.rest_client import RestClient
from informer._model.errors import NotLeader, TimedOut
from informer._model.object import Object
from informer._model.resource import Resource
from informer._model.write import Write
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation
from informer._runtime.term import Term


@dataclass(eq=False, slots=True)
class Work:
    key: str
    term: Term | None
    began: float
    deadline: float = math.inf  # on the clock, by reconcile_timeout
    object: Object | None = None  # what the latest callback was given
    in_callback: bool = False
    finished: bool = False  # a task that it started may live on, and is still held to its term
    # Each write through the controller's client, in order. The last alone would not do, as an object that
    # was made and removed is absent from a cache that has seen neither.
    writes: list[Write] = field(default_factory=list)
    # Where an object may have been created, under a name that we were never told.
    unanswered: set[tuple[Resource, str | None]] = field(default_factory=set)
    # Its writes through any Client at all, whose echoes are no news to it.
    any_writes: list[Write] = field(default_factory=list)

    def note_any_write(self, write: Write) -> None:
        if not self.finished:
            self.any_writes.append(write)


current_work: ContextVar[Work | None] = ContextVar("informer_work", default=None)


class WorkObserver:
    """Refuses the requests of work whose time is up, and the writes of work whose term is over."""

    def __init__(self, running: Callable[[], list[Work]]) -> None:
        self._running = running

    def _works(self) -> list[Work]:
        # A thread that a reconcile started has no context of ours, so it is held to all that are running.
        work = current_work.get()
        return self._running() if work is None else [work]

    def time_left(self) -> float | None:
        deadline = max((work.deadline for work in self._works()), default=math.inf)
        if deadline == math.inf:
            return None
        if (left := deadline - clock.now()) <= 0:
            raise TimedOut("the request was not sent: this reconcile is past its reconcile_timeout")
        return left

    def before_write(self, request: str) -> None:
        self.time_left()
        for work in self._works():
            if work.term is not None and not work.term.active:
                raise NotLeader(f"{request} was not sent: leadership was lost while reconciling {work.key}")

    def may_have_created(self, resource: Resource, namespace: str | None) -> None:
        for work in self._works():
            work.unanswered.add((resource, namespace))

    def wrote(self, write: Write) -> None:
        for work in self._works():
            if not work.finished:
                work.writes.append(write)


def work_client(
    client: RestClient, running: Callable[[], list[Work]], cancel: Cancellation | None = None
) -> Client:
    return client_over(replace(client, cancel=cancel, observer=WorkObserver(running)))
