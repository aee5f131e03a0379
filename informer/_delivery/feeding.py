"""What a SharedCache asks of those that fill it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from informer._model.delta import Cause
from informer._model.object import Object, group_kind
from informer._model.resource import Resource
from informer._runtime.stopping import Part
from informer._store.indexer import Indexer
from informer._watch.awaited import AwaitedWrite, CatchUpRequest, Ticket
from informer._watch.status import ReflectorStatus

# What `Scope.why_unlisted` says of a namespace that has not failed, so that a read can wait for it.
JOINING = "its first list is under way"


class StalePart(NamedTuple):
    """A part of a cache that is known not to match the server: one kind, in one namespace or in all."""

    kind: str
    resource: Resource | None  # None if the kind has never been found
    namespace: str | None
    reason: str
    # True for a skipped kind that a set has found by itself. The program never asked for that kind by name.
    is_dispensable: bool = False

    def affects(self, namespace: str) -> bool:
        """Whether work on that namespace must wait. Work on a cluster-scoped object has the empty string."""
        return not self.is_dispensable and (self.namespace in (None, namespace) or not namespace)

    def covers(self, obj: Object) -> bool:
        return (
            self.resource is not None
            and group_kind(obj) == (self.resource.group, self.resource.kind)
            and self.namespace in (None, obj.namespace)
        )


class Feeder(Part, Protocol):
    """Keeps one place of a cache up to date: a Reflector for a namespace, or a set's member for a kind."""

    def is_listed(self) -> bool:
        """Whether its first list is in the store."""

    def is_absent(self) -> bool:
        """Whether its kind is not served."""

    def catch_up(self, request: CatchUpRequest) -> Ticket: ...

    def has_seen(self, write: AwaitedWrite, store: Indexer) -> bool: ...

    def statuses(self) -> list[ReflectorStatus]: ...

    def retire(self, cause: Cause) -> None:
        """Stop, and take its objects out of the store."""


class Scope(Part, Protocol):
    """Decides which feeders a cache has, and adds and removes them while it runs."""

    @property
    def name(self) -> str:
        """A short name, for logs and metrics."""

    def describe(self) -> str:
        """What the cache holds, for errors."""

    def place_of(self, resource: Resource, namespace: str | None) -> Hashable:
        """The place of the feeder that would bring such objects. It may be one that no feeder has."""

    def is_known(self) -> bool:
        """Whether it has added the feeders that the first sync has to wait for."""

    def catch_up(self, request: CatchUpRequest) -> Ticket:
        """True once the cache has the feeders that it should have had at the time of the request."""

    def has_seen(self, write: AwaitedWrite) -> bool:
        """For a write to what the scope goes by, such as a namespace: whether it has acted on that."""

    def is_settled_in(self, namespace: str) -> bool:
        """False while that namespace is joining or leaving, so that its objects are not all there."""

    def why_unlisted(self, namespace: str) -> str | None:
        """None if an object that is not cached in that namespace is really absent, or is not selected.

        Raises ValueError if the cache can never hold that namespace.
        """

    def stale_parts(self) -> list[StalePart]:
        """What is failing or has not caught up since it failed, and the namespaces that are joining.

        Asking begins those catch-ups. The cache's `state_changes` is told when the answer may have changed.
        """

    def statuses(self) -> list[ReflectorStatus]:
        """Of the reflectors that it cannot do without, apart from the feeders."""

    def origins(self) -> Sequence[Any]:
        """The SharedCaches whose reflectors fill this one: itself, or those that a set copies."""

    def problem(self) -> str | None:
        """What keeps it from knowing the right feeders."""


class EveryFeeder:
    """A Ticket that is true once each feeder's is, though feeders come and go meanwhile.

    It goes on from the first that was false, so asking it after each of n answers costs n, not n².
    Threads that race here only repeat some of each other's work.
    """

    def __init__(
        self, feeders: Callable[[], Mapping[Hashable, Feeder]], ask: Callable[[Feeder], Ticket]
    ) -> None:
        self._feeders = feeders
        self._ask = ask
        self._progress: tuple[object, dict[Feeder, Ticket], list[Ticket], int] = None, {}, [], 0

    def __call__(self) -> bool:
        feeders = self._feeders()
        asked_of, tickets, in_order, passed = self._progress
        if feeders is not asked_of:
            tickets = {each: tickets.get(each) or self._ask(each) for each in feeders.values()}
            in_order, passed = list(tickets.values()), 0
        while passed < len(in_order) and in_order[passed]():
            passed += 1
        self._progress = feeders, tickets, in_order, passed
        return passed == len(in_order)
