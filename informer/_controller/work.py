"""Work: one reconcile of one key. It holds the one list of what that reconcile wrote."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from informer._cache.shared_cache import AnyCache
from informer._controller.key_record import KeyRecord, Reconcile, UnshownResult
from informer._model.body import Write
from informer._model.errors import NotLeader, TimedOut
from informer._model.object import Object, with_cluster
from informer._model.resource import Resource
from informer._runtime import clock
from informer._runtime.leadership import TermSource
from informer._runtime.term import Fence, Term, current_fence
from informer._runtime.tracing import Span

Place: TypeAlias = tuple[tuple[str, str], str]  # an object's group and kind, and its key


class PendingPrune(NamedTuple):
    """A call of `prune` that waits for its reconcile to return."""

    # Returns the children that the prune would delete, leaving out those that were ensured so far.
    unwanted: Callable[[], list[Object]]
    take_effect: Callable[[], Awaitable[None]]


@dataclass(eq=False, slots=True)
class Work(Fence):
    """One reconcile of one key.

    While the user's code runs, this Work is in the context variable `current_fence`. Every Client then asks
    it before a write, and tells it of the result.
    """

    key: str
    term: Term
    began: float
    # Triggers.begin sets the next two fields.
    record: KeyRecord = field(init=False, repr=False)
    reconcile: Reconcile = field(init=False, repr=False)
    is_reported: bool = False  # DEBUG lines or traces were switched on when the reconcile began.
    span: Span | None = None
    due: float = math.inf  # when the reconcile's result asks for the next reconcile
    host: str = ""  # the API server of the controller's informers
    cluster: str | None = None  # the name of their factory
    # The caches of the controller's informers. Before the reconcile began, they were checked not to be stale
    # for this key.
    caches: Sequence[AnyCache] = ()
    # Tells whether one of the controller's caches is stale in a namespace. The check before the reconcile
    # covered only the key's own namespace.
    is_stale_in: Callable[[AnyCache, str], bool] = lambda cache, namespace: False
    # The reads of other caches that were found not to be stale, each as a cache and a namespace.
    checked_reads: frozenset[tuple[AnyCache, str]] = frozenset()
    deadline: float = math.inf  # when reconcile_timeout runs out, on the library's clock
    object: Object | None = None  # what reconcile or finalize was last given
    in_callback: bool = False
    # True once the reconcile has ended. A task that it started may live on, and may still write only while
    # `term` lasts.
    finished: bool = False
    # Each write to the server at `host`, in order. The last write to an object would not be enough: an object
    # that was created and then deleted is also absent from a cache that has seen neither write.
    writes: list[Write] = field(default_factory=list)
    # The resource and namespace of each create with `generateName` that got no reply. An object of unknown
    # name may exist there.
    unanswered: set[tuple[Resource, str | None]] = field(default_factory=set)
    # The children that the reconcile has passed to `ensure`. Each value is None until the server has replied.
    ensured: dict[Place, Object | None] = field(default_factory=dict)
    # How many times in a row the key has been woken by nothing but the watch events of its own writes. It is
    # None if the reconcile has enqueued its own key, which counts as a Requeue.
    echo_rounds: int | None = 0
    is_reconciling: bool = False  # True while `reconcile` runs. It is False while `finalize` runs.
    pending_prunes: list[PendingPrune] = field(default_factory=list)
    # The reconcile's writes to servers other than `host`. The key waits only for those whose cluster has a
    # name. The watch events of all are recognised as the key's own, as two addresses may lead to one cluster.
    writes_elsewhere: list[Write] = field(default_factory=list)
    # When the reconcile ended and the write of the controller's condition began, if there is such a write.
    returned_at: float = math.inf
    # The object's resourceVersion before and after each write of the controller's condition.
    condition_writes: list[tuple[str, str]] = field(default_factory=list)
    # If this is set, the key is not reconciled. Only the condition for this earlier result is written.
    unshown: UnshownResult | None = None

    def drop_objects(self) -> None:
        """Free the objects of a finished reconcile, since a task that it started can keep this Work alive."""
        self.object = self.unshown = None
        self.ensured.clear()
        self.pending_prunes.clear()

    def before_read(self, cache: AnyCache, namespace: str | None) -> None:
        """Wait or raise if the reconcile is about to read a stale cache.

        The controller's own caches were checked for the key's namespace before the reconcile began. So only
        reads of other caches, or of other namespaces, are checked here.
        """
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
        if not self.term.active:
            raise NotLeader(f"{request} was not sent: leadership was lost while reconciling {self.key}")

    def wrote(self, host: str, write: Write) -> None:
        if self.cluster is not None and host == self.host and write.object.cluster != self.cluster:
            # Another client has made the write. Its watch event will have our name for the cluster.
            write = replace(write, object=with_cluster(write.object, self.cluster))
        if not self.finished:
            (self.writes if host == self.host else self.writes_elsewhere).append(write)

    def may_have_created(self, host: str, resource: Resource, namespace: str | None) -> None:
        if host == self.host:
            self.unanswered.add((resource, namespace))


def current_work() -> Work | None:
    fence = current_fence.get()
    return fence if isinstance(fence, Work) else None


def current_reconcile() -> Reconcile | None:
    """Describe the running call of `reconcile` or `finalize`, or return None outside such a call.

    `controller` is the controller's name, and `key` is the key. `failures` counts the key's failures in a row
    before this call. `reasons` has up to five texts that say what queued the key. Each is a change, such as
    "Secret shop/tls was modified", or one of "replay", "resync", "enqueue", "requeue" and "retry".

    The result is kept in a context variable. So the tasks that the call starts, and `asyncio.to_thread`, see
    it too, until the call has ended. A plain thread does not see it.
    """
    work = current_work()
    return None if work is None or work.finished else work.reconcile


class ControllerFence(Fence):
    """Checks each request of `Controller.client` against reconcile_timeout and the loss of leadership.

    A thread that a reconcile starts does not inherit that reconcile's Fence. The thread could belong to any
    running reconcile, so all of them must allow its write. If no reconcile is running, the thread may write
    only while the controller leads, or holds a shard.
    """

    def __init__(self, running: Callable[[], list[Work]], terms: TermSource) -> None:
        super().__init__(None)
        self._running = running
        self._terms = terms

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
        if not self._fences() and not any(term.active for term in self._terms.terms().values()):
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
