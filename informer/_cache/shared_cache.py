"""SharedCache: the one thing that holds objects and deals out deltas.

A changing set of feeders fills it, and its Scope says which. Informers, sets, controllers, electors and
metrics all use the methods here, and cannot tell what feeds it.

_lock guards _subscribers, _wins and `stopped`. A listener's lock may be held when it is taken.
The tables of feeders are replaced whole, by the scope alone, so readers need no lock.

What a SharedCache asks of those that fill it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, Purpose, already_done
from informer._cache.indexer import Identity, Indexer
from informer._cache.reflector_state import CATCHING_UP, InformerStatus, ReflectorStatus, State
from informer._model.delta import Cause
from informer._model.errors import Forbidden, SyncError
from informer._model.object import Object, group_kind
from informer._model.resource import Resource
from informer._model.validation import version_order
from informer._runtime import clock, fork
from informer._runtime.runnable import Stoppable
from informer._runtime.term import Term, current_fence
from informer._runtime.threads import endings, this_thread
from informer._runtime.timers import Timers
from informer._runtime.waiting import Default, Notifier, Timeout, Wait, on_event_loop, resolve_timeout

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


class Feeder(Stoppable, Protocol):
    """Keeps one place of a cache up to date: a Reflector for a namespace, or a set's member for a kind."""

    def is_listed(self) -> bool:
        """Whether its first list is in the store."""

    def is_absent(self) -> bool:
        """Whether its kind is not served."""

    def catch_up(self, request: CatchUpRequest) -> DoneCheck: ...

    def has_seen(self, write: AwaitedWrite, store: Indexer) -> bool: ...

    def statuses(self) -> list[ReflectorStatus]: ...

    def retire(self, cause: Cause) -> None:
        """Stop, and take its objects out of the store."""


class Scope(Stoppable, Protocol):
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

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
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
    """A DoneCheck that is true once each feeder's is, though feeders come and go meanwhile.

    It goes on from the first that was false, so asking it after each of n answers costs n, not n².
    Threads that race here only repeat some of each other's work.
    """

    def __init__(
        self, feeders: Callable[[], Mapping[Hashable, Feeder]], ask: Callable[[Feeder], DoneCheck]
    ) -> None:
        self._feeders = feeders
        self._ask = ask
        self._progress: tuple[object, dict[Feeder, DoneCheck], list[DoneCheck], int] = None, {}, [], 0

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


_WORST_FIRST = (State.STOPPED, State.RETRYING, State.STARTING, State.WATCHING, State.ABSENT)


class Subscriber(Stoppable, Protocol):
    """A Listener, as far as the cache and those who ask it need to know."""

    closed: bool
    settling: Notifier

    @property
    def delivering(self) -> bool: ...
    def open(self) -> None: ...
    def begin_stop(self, error: Exception | None = None) -> None: ...
    def abandon(self, error: Exception) -> None: ...
    def backlog(self) -> int: ...
    def is_settled(self) -> bool: ...


S = TypeVar("S", bound=Scope, covariant=True)
L = TypeVar("L", bound=Subscriber)


class SharedCache(Generic[S]):
    def __init__(self, scope: S, identity: Identity, sync_timeout: float | None, title: str) -> None:
        """Raises RuntimeError if no thread can be had for its timers."""
        self.scope = scope
        self.sync_timeout = sync_timeout
        self.store = Indexer(identity)
        self.changes = Notifier()  # the store has moved on, or the state has changed
        self.state_changes = Notifier()  # a sync, a catch-up, a fault, a stop: far rarer
        self.state_changes.add(self.changes.notify)
        self.feeders: Mapping[Hashable, Feeder] = {}
        self.skipped: Mapping[Hashable, str] = {}  # the places that cannot be read now, with the reason
        self.merged = 0  # deltas, over all the listeners that it has ever had
        self.stopped = False
        self.error: Exception | None = None  # why it stopped, unless it was asked to
        self.factory_is_stopped = False  # so that whatever stands on it is meant to end too
        self._title = title
        self._lock = fork.lock()
        self._awaited: Mapping[Hashable, Feeder] = {}  # the feeders that are not skipped
        self._retiring: list[Feeder] = []
        self._retired_relists = 0
        self._subscribers: dict[Subscriber, None] = {}
        self._wins: weakref.WeakKeyDictionary[Term, DoneCheck] = weakref.WeakKeyDictionary()
        self._all_listed = EveryFeeder(lambda: self._awaited, lambda feeder: feeder.is_listed)
        self._is_inherited = False  # this process was forked from the one in which the cache runs
        self.timers = Timers()
        fork.register(self)

    def __repr__(self) -> str:
        return f"<{self._title} {self.scope.describe()}>"

    # For the scope

    def add(self, feeders: Mapping[Any, Feeder]) -> None:
        if not feeders:
            return
        self._arrange({**self.feeders, **feeders}, self.skipped)
        if self.stopped:  # by a stop that came before these were listed here
            for feeder in feeders.values():
                feeder.begin_stop()

    def remove(self, places: Mapping[Any, Cause]) -> None:
        """The objects of each place leave, as deletes with that cause."""
        if not places:
            return
        leaving = [self.feeders[place] for place in places]
        self._retiring = [each for each in self._retiring if each.is_running()] + leaving
        self._retired_relists += _relists(leaving)
        for feeder, cause in zip(leaving, places.values(), strict=True):
            feeder.retire(cause)
        self._arrange(
            {place: each for place, each in self.feeders.items() if place not in places}, self.skipped
        )

    def skip(self, places: Mapping[Any, str]) -> None:
        """No sync or catch-up waits for these. They replace those that were skipped before."""
        if places != self.skipped:
            self._arrange(self.feeders, places)

    def _arrange(self, feeders: Mapping[Hashable, Feeder], skipped: Mapping[Hashable, str]) -> None:
        self._awaited = {place: feeder for place, feeder in feeders.items() if place not in skipped}
        self.feeders, self.skipped = feeders, skipped

    def note_state(self) -> None:
        """The scope and its feeders call this after whatever a sync, a catch-up or a status depends on."""
        if not self.store.synced and self.scope.is_known() and self._all_listed():
            self.store.mark_synced()
        self.state_changes.notify()

    # Reading and waiting

    def read(self, namespace: str | None = None) -> Indexer:
        """The store, once it has synced. With `namespace`, also once that namespace has been listed."""
        if self.stopped or not self.store.synced:
            if on_event_loop() and not self.stopped:
                raise SyncError(
                    f"{self.scope.describe()} has not synced, and waiting would block the event loop: first "
                    "`await wait_for_sync_async()`, or in a notebook call `wait_for_sync()`"
                )
            self.block(self.first_sync())
        if namespace is not None and self.scope.why_unlisted(namespace) is not None:
            self._wait_until_listed(namespace)
        if (fence := current_fence.get()) is not None:
            fence.before_read(self, namespace)
        return self.store

    def wait_until_current(self, namespace: str, remedy: str) -> None:
        """For a reconcile in that namespace: wait for a catch-up after a fault, or raise during the fault."""

        def is_current() -> bool:
            parts = [each for each in self.scope.stale_parts() if each.affects(namespace)]
            for part in parts:
                if part.reason != JOINING and (part.reason != CATCHING_UP or on_event_loop()):
                    raise SyncError(
                        f"the cache of {part.kind} is stale, so a reconcile may not act on it: "
                        f"{part.reason.removesuffix('.')}. {remedy}"
                    )
            return all(part.reason == JOINING for part in parts)

        if not is_current():
            self.block(self.wait_for(is_current, Default.TIMEOUT, "catch up", self.state_changes))

    def _wait_until_listed(self, namespace: str) -> None:
        def is_listed() -> bool:
            reason = self.scope.why_unlisted(namespace)
            if reason is None or (reason == JOINING and not on_event_loop()):
                return reason is None
            remedy = ", and waiting would block the event loop: try again shortly" * (reason == JOINING)
            raise SyncError(
                f'{self.scope.name} in namespace "{namespace}" have not been listed, so it is not known what '
                f"is there: {reason}{remedy}"
            )

        self.block(self.wait_for(is_listed, Default.TIMEOUT, f'list "{namespace}"', self.state_changes))

    def first_sync(self, timeout: Timeout = Default.TIMEOUT) -> Wait:
        return self.wait_for(already_done, timeout, "sync", self.state_changes)

    def wait_for(
        self, done: Callable[[], bool], timeout: Timeout, goal: str, changes: Notifier | Sequence[Notifier]
    ) -> Wait:
        """A wait for the sync and for `done`, whose errors say why the cache is behind."""
        seconds = resolve_timeout(timeout, self.sync_timeout)

        def reached() -> bool:
            self.check_running()
            return self.store.synced and done()

        return Wait(changes, reached, seconds, error=lambda: self.timeout_error(goal, seconds))

    def timeout_error(self, goal: str, seconds: float | None) -> SyncError:
        return SyncError(f"{self.scope.describe()} did not {goal} within {seconds:g} s: {self.why_behind()}")

    def block(self, wait: Wait) -> None:
        if not this_thread.fills_cache:
            wait.block()
        elif not wait.done():
            raise SyncError(
                f"a transform or index function cannot wait for {self.scope.describe()}, as it holds up an "
                "informer's own thread: wait for the sync before you add it, or read in a handler"
            )

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        """Begin the consistent reads. `state_changes` is told when the DoneCheck may have turned true."""
        feeders_are_right, done = self.scope.catch_up(request), False
        if request.resource is None:
            feeders_match: DoneCheck = EveryFeeder(lambda: self._awaited, lambda each: each.catch_up(request))
        else:
            place = self.scope.place_of(request.resource, request.namespace)

            def feeders_match() -> bool:
                feeder = self._feeder_to_wait_for(place)
                return feeder is None or feeder.catch_up(request)()

        def is_caught_up() -> bool:
            nonlocal done
            if not done:
                right = feeders_are_right()  # asked first: feeders are added before it turns true
                done = feeders_match() and right
            return done

        is_caught_up()
        return is_caught_up

    def catch_up_for(self, term: Term) -> DoneCheck:
        """One catch-up for all the listeners of a term."""
        ticket = self._wins.get(term) or self.catch_up(CatchUpRequest(Purpose.NEW_LEADER))
        with self._lock:
            return self._wins.setdefault(term, ticket)

    def has_seen(self, write: AwaitedWrite, store: Indexer | None = None) -> bool:
        """Whether it shows the write, or never will. `store` is that of a set which copies this cache."""
        if not self.scope.has_seen(write) or not self.scope.catch_up(write.request)():
            return False
        feeder = self._feeder_to_wait_for(self.scope.place_of(write.resource, write.request.namespace))
        return feeder is None or feeder.has_seen(write, store or self.store)

    def may_gain(self, request: CatchUpRequest) -> bool:
        """Whether that kind or namespace has a first list to come, or may yet turn out to belong here."""
        assert request.resource is not None
        if not self.scope.catch_up(request)():
            return True
        feeder = self._awaited.get(self.scope.place_of(request.resource, request.namespace))
        return feeder is not None and not feeder.is_listed()

    def _feeder_to_wait_for(self, place: Hashable) -> Feeder | None:
        feeder = self.feeders.get(place)
        if feeder is not None and place in self.skipped:
            return None if any(isinstance(each.error, Forbidden) for each in feeder.statuses()) else feeder
        return feeder

    # Subscribing

    def subscribe(self, listener: L) -> L:
        try:
            with self._lock:
                self.check_running()
                self._subscribers[listener] = None
            listener.open()
        except BaseException:
            listener.begin_stop()
            raise
        return listener

    def unsubscribe(self, listener: Subscriber) -> None:
        # One whose callback is still running stays listed, so that a stop can wait for it.
        ended = [
            each for each in self.subscribers() if each.closed and not (each.delivering or each.is_running())
        ]
        with self._lock:
            for each in ended:
                self._subscribers.pop(each, None)

    def subscribers(self) -> list[Subscriber]:
        with self._lock:
            return list(self._subscribers)

    # Status

    def statuses(self, *, skipped: bool = True) -> list[ReflectorStatus]:
        feeders = self.feeders if skipped else self._awaited
        return self.scope.statuses() + [each for feeder in feeders.values() for each in feeder.statuses()]

    def status(self) -> InformerStatus:
        statuses, now = self.statuses(), clock.now()
        state, error = worst_of(statuses)
        return InformerStatus(
            State.STOPPED if self.stopped else state,
            self.error or error,
            min((each.resource_version or "" for each in statuses), key=version_order, default=None) or None,
            now - min((each.contact_at for each in statuses), default=now),
        )

    def relists(self) -> int:
        return self._retired_relists + _relists(self.feeders.values())

    def why_behind(self) -> str:
        if (problem := self.error or self.scope.problem()) is not None:
            return str(problem)
        for each in self.statuses(skipped=False):
            if each.error is not None:
                return each.explain() if each.kind == self.scope.name else f"{each.kind}: {each.explain()}"
        if not self.store.synced:
            return "the server has not finished the list. Allow more time, or select fewer objects."
        status = self.status()
        return f"the informer is {status.state}, last heard from {status.seconds_since_contact:.1f} s ago"

    # Stopping

    def check_running(self) -> None:
        if self._is_inherited:
            raise SyncError(f"the informer of {self.scope.describe()} is stopped: {self.error}")
        if self.stopped:
            cause = "" if self.error is None else f" ({self.error})"
            raise SyncError(
                f"the informer of {self.scope.describe()} is stopped{cause}, "
                "and its cache is stale: get a new one"
            )

    def begin_stop(self, error: Exception | None = None) -> None:
        with self._lock:
            if self._is_inherited:  # all that there is to stop belongs to the parent
                return
            self.error, self.stopped = self.error or error, True
        for subscriber in self.subscribers():  # first, or they would see a set's objects leave
            subscriber.begin_stop(error)
        self.scope.begin_stop()
        for feeder in self.feeders.values():
            feeder.begin_stop()
        self.timers.close()
        self.state_changes.notify()
        endings.notify()

    def is_running(self) -> bool:
        parts: list[Stoppable] = [self.scope, *self.feeders.values(), *self._retiring, *self.subscribers()]
        return any(part.is_running() for part in parts) or self.timers.is_running()

    def after_fork(self) -> None:
        if not self.stopped:
            self.stopped = self._is_inherited = True
            self.error = SyncError(
                "this process was forked, and the informer runs only in the parent. Ask the factory again in "
                "the child, for instance in gunicorn's post_fork or Celery's worker_process_init"
            )
            for subscriber in self._subscribers:
                subscriber.abandon(self.error)


AnyCache: TypeAlias = SharedCache[Scope]


def worst_of(statuses: Iterable[ReflectorStatus]) -> tuple[State, Exception | None]:
    worst = min(statuses, key=lambda each: (_WORST_FIRST.index(each.state), each.error is None), default=None)
    return (State.WATCHING, None) if worst is None else (worst.state, worst.error)


def _relists(feeders: Iterable[Feeder]) -> int:
    return sum(max(status.lists - 1, 0) for feeder in feeders for status in feeder.statuses())
