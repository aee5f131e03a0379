"""One reconcile as a piece of work, and the fence that ties a controller's client to its work."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from informer._cache.shared_cache import AnyCache
from informer._model.body import Write
from informer._model.errors import NotLeader, TimedOut
from informer._model.object import Object
from informer._model.resource import Resource
from informer._runtime import clock
from informer._runtime.term import Fence, Term, current_fence

Place: TypeAlias = tuple[tuple[str, str], str]  # an object's group and kind, and its key


class PendingPrune(NamedTuple):
    """A call of `prune` that waits for its reconcile to return."""

    unwanted: Callable[[], list[Object]]  # what it would delete, going by what was ensured so far
    take_effect: Callable[[], Awaitable[None]]


@dataclass(eq=False, slots=True)
class Work(Fence):
    """While the user's code runs, this is the `current_fence`, so it hears of writes through any Client."""

    key: str
    term: Term | None
    began: float
    host: str = ""  # the API server of the controller's informers
    caches: Sequence[AnyCache] = ()  # those informers' caches, for which the key has waited already
    # Whether one of those caches is stale in a namespace. The key has waited only for its own namespace.
    is_stale_in: Callable[[AnyCache, str], bool] = lambda cache, namespace: False
    checked_reads: frozenset[tuple[AnyCache, str]] = frozenset()  # other caches found current, by namespace
    deadline: float = math.inf  # on the clock, by reconcile_timeout
    object: Object | None = None  # what the latest callback was given
    in_callback: bool = False
    finished: bool = False  # a task that it started may live on, and is still held to its term
    # Each write to that server, in order. The last alone would not do, as an object that was
    # made and removed is absent from a cache that has seen neither.
    writes: list[Write] = field(default_factory=list)
    # Where an object may have been created, under a name that we were never told.
    unanswered: set[tuple[Resource, str | None]] = field(default_factory=set)
    # The children that it has passed to `ensure`. Each is None until the server has replied.
    ensured: dict[Place, Object | None] = field(default_factory=dict)
    # How many times in a row the events of its own writes, and nothing else, have woken the key.
    # None if the reconcile has enqueued its own key, which counts as a Requeue.
    echo_rounds: int | None = 0
    is_reconciling: bool = False  # `reconcile` is running, as against `finalize`
    pending_prunes: list[PendingPrune] = field(default_factory=list)
    # Its writes to other server addresses. The key does not wait for them. Their events are still recognised
    # as its own, since two addresses may lead to one cluster.
    writes_elsewhere: list[Write] = field(default_factory=list)

    def before_read(self, cache: AnyCache, namespace: str | None) -> None:
        if self.finished:
            return
        if cache not in self.caches:
            read = cache, namespace or self.key.rpartition("/")[0]
            if read not in self.checked_reads:
                cache.wait_until_current(read[1], "Give that informer to watches(), so that keys wait for it")
                self.checked_reads |= {read}
        elif namespace and self.is_stale_in(cache, namespace) and not self.key.startswith(f"{namespace}/"):
            cache.wait_until_current(namespace, "The key will be retried")

    def before_write(self, request: str) -> None:
        if self.term is not None and not self.term.active:
            raise NotLeader(f"{request} was not sent: leadership was lost while reconciling {self.key}")

    def wrote(self, host: str, write: Write) -> None:
        if not self.finished:
            (self.writes if host == self.host else self.writes_elsewhere).append(write)

    def may_have_created(self, host: str, resource: Resource, namespace: str | None) -> None:
        if host == self.host:
            self.unanswered.add((resource, namespace))


def current_work() -> Work | None:
    fence = current_fence.get()
    return fence if isinstance(fence, Work) else None


class ControllerFence(Fence):
    """The fence of `Controller.client`. It adds reconcile_timeout, and answers for threads with no Fence.

    Such a thread may have been started by any of the reconciles that are running, so it is held to all of
    them. If none is running, it may write only while the controller holds a term.
    """

    def __init__(self, running: Callable[[], list[Work]], may_work: Callable[[], bool]) -> None:
        super().__init__(None)
        self._running = running
        self._may_work = may_work

    def _fences(self) -> Sequence[Fence]:
        fence = current_fence.get()
        return self._running() if fence is None else [fence]

    def time_left(self) -> float | None:
        deadlines = [each.deadline for each in self._fences() if isinstance(each, Work)]
        if (deadline := max(deadlines, default=math.inf)) == math.inf:
            return None
        if (left := deadline - clock.now()) <= 0:
            raise TimedOut("the request was not sent: this reconcile is past its reconcile_timeout")
        return left

    def before_write(self, request: str) -> None:
        if not self._fences() and not self._may_work():
            raise NotLeader(
                f"{request} was not sent: the controller does not lead. For a write that every replica "
                "should make, use factory.client"
            )
        self.before_send(request)

    def before_send(self, request: str) -> None:
        self.time_left()
        for fence in self._fences():
            fence.before_write(request)

    def wrote(self, host: str, write: Write) -> None:
        for fence in self._fences():
            fence.wrote(host, write)

    def may_have_created(self, host: str, resource: Resource, namespace: str | None) -> None:
        for fence in self._fences():
            fence.may_have_created(host, resource, namespace)
