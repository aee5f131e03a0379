"""SharedCache: an Indexer, the members that fill it, and the listeners that hear of its changes.

A member fills one part of the cache. In an Informer it is a Reflector for one namespace, or for all. In an
InformerSet it copies the objects of one kind's or one cluster's informer. The cache's Scope decides which
members there are.

1. The Scope adds and removes members, and marks those that cannot be read as skipped.
2. The members write objects to `store`, and call `note_state` when their status changes.
3. The cache has synced once every member that is not skipped has stored its first list.
4. The layers above read the store, subscribe, ask for a catch-up, or ask whether a write has arrived. They
   need not know what fills the cache.

_lock guards _subscribers, _wins and `stopped`. It may be taken under a listener's lock. Only the Scope
changes `members` and `skipped`, and it replaces each whole, so readers need no lock.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, Purpose
from informer._cache.indexer import Identity, Indexer
from informer._cache.reflector_state import CATCHING_UP, InformerStatus, ReflectorStatus, State, explain_all
from informer._client.rights import RightsRecord
from informer._model.delta import Cause
from informer._model.errors import Forbidden, SyncError, join_sentences
from informer._model.object import Object, group_kind
from informer._model.resource import Resource
from informer._model.validation import version_order
from informer._runtime import clock, fork
from informer._runtime.runnable import Stoppable
from informer._runtime.term import Term, current_fence
from informer._runtime.threads import endings, this_thread
from informer._runtime.timers import Timers
from informer._runtime.waiting import Default, Notifier, Timeout, Wait, on_event_loop, resolve_timeout

# The reason that `Scope.why_unlisted` gives for a namespace that is being listed. A read waits in that case.
JOINING = "its first list is under way"


class StalePart(NamedTuple):
    """A part of a cache that is known not to match the server: one kind, in one namespace or in all."""

    kind: str
    resource: Resource | None  # None if the kind has never been found
    namespace: str | None
    reason: str
    # True for a kind that cannot be read and that the program never asked for by name, as in an InformerSet
    # of EVERYTHING, and for one cluster of a Fleet. A key waits for such a part only if one of the part's
    # objects maps to the key.
    is_dispensable: bool = False
    cluster: str | None = None  # This is set only in the InformerSet of a Fleet.

    def affects(self, namespace: str) -> bool:
        """Whether a reconcile in `namespace` must wait for this part. Pass "" for a cluster-scoped key."""
        return not self.is_dispensable and (self.namespace in (None, namespace) or not namespace)

    def covers(self, obj: Object) -> bool:
        """Whether `obj` is of this part's kind, namespace and cluster."""
        return (
            self.resource is not None
            and group_kind(obj) == (self.resource.group, self.resource.kind)
            and self.namespace in (None, obj.namespace)
            and self.cluster in (None, obj.cluster)
        )


class Member(Stoppable, Protocol):
    """Keeps one part of a cache up to date: a namespace of an Informer, or a kind of an InformerSet."""

    def is_listed(self) -> bool:
        """Whether the member's first list is in the store."""

    def is_absent(self) -> bool:
        """Whether the member's kind is not installed."""

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        """Return a check that turns true once this member's objects match a read made after `request`.

        Repeating a request starts no new read of the server.
        """

    def has_seen(self, write: AwaitedWrite, store: Indexer) -> bool:
        """Whether `store`, which this member fills, shows the write already or will never show it."""

    def statuses(self) -> list[ReflectorStatus]:
        """Return the status of each reflector behind this member."""

    def retire(self, cause: Cause) -> None:
        """Stop, and take the member's objects out of the store."""


class Scope(Stoppable, Protocol):
    """Decides which namespaces or kinds a SharedCache covers, and adds and removes them while it runs.

    Each namespace or kind is filled by one Member of the cache.
    """

    @property
    def name(self) -> str:
        """A short name, for logs and metrics."""

    def describe(self) -> str:
        """Say what the cache holds, for error messages."""

    def member_name(self, request: CatchUpRequest) -> Hashable:
        """Return the key in `SharedCache.members` for a request that names a kind. It may not be in use."""

    def is_known(self) -> bool:
        """Whether the cache has been given every namespace or kind that its first sync has to wait for."""

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        """Return a check that turns true once the cache covers the right namespaces or kinds.

        Which ones are right is decided by a read of the server that was made after `request`. The check says
        nothing about their objects.
        """

    def has_seen(self, write: AwaitedWrite) -> bool:
        """For a write to a Namespace or CRD: whether the labels used for selecting show that write.

        The answer is True for any other write, and if the cache does not select namespaces or CRDs by label.
        """

    def is_always_settled(self) -> bool:
        """True if the namespaces are not picked by label, so that none ever joins or leaves the cache."""

    def is_settled_in(self, namespace: str) -> bool:
        """False while `namespace` is joining or leaving the cache, so that its objects may be incomplete."""

    def why_unlisted(self, namespace: str) -> str | None:
        """Return why `namespace` should be in the cache but has not been listed, or None.

        None means that an object which is missing there does not exist, or is not selected. Raises ValueError
        if the cache can never hold that namespace.
        """

    def stale_parts(self) -> list[StalePart]:
        """Return the namespaces or kinds whose cached objects may be behind the server.

        Those are the parts that are failing, have not been checked against the server since they failed, or
        await their first list. The call begins any check that is needed. The cache's `state_changes` is
        notified when the answer may have changed.
        """

    def statuses(self) -> list[ReflectorStatus]:
        """Return the status of any reflector that is used for selecting, such as the watch of Namespaces.

        The reflectors that fill the cache are not included.
        """

    def origins(self) -> Sequence[Any]:
        """Return the SharedCaches whose reflectors fill this cache.

        For an Informer that is its own cache. For an InformerSet it is the cache of each kind's informer.
        """

    def problem(self) -> str | None:
        """Return why it is not known which namespaces or kinds the cache should cover, or None if it is."""


class EveryMember:
    """A DoneCheck that is true once a check is true for every Member (namespace or kind) of a cache.

    Members may come and go meanwhile. Each call resumes at the first check that was false, so n calls for n
    members cost O(n) in all. There is no lock, because threads that race here only repeat some of each
    other's work.
    """

    def __init__(
        self, members: Callable[[], Mapping[Hashable, Member]], ask: Callable[[Member], DoneCheck]
    ) -> None:
        """`members` returns the present members, and `ask` returns the DoneCheck for one of them."""
        self._members = members
        self._ask = ask
        self._progress: tuple[object, dict[Member, DoneCheck], list[DoneCheck], int] = None, {}, [], 0

    def __call__(self) -> bool:
        members = self._members()
        known_members, checks, in_order, passed = self._progress
        if members is not known_members:
            checks = {each: checks.get(each) or self._ask(each) for each in members.values()}
            in_order, passed = list(checks.values()), 0
        while passed < len(in_order) and in_order[passed]():
            passed += 1
        self._progress = members, checks, in_order, passed
        return passed == len(in_order)

    def forget(self) -> None:
        """Drop the references to the members, so that a member that leaves later can be freed."""
        self._progress = None, {}, [], 0


_WORST_FIRST = (State.STOPPED, State.RETRYING, State.STARTING, State.WATCHING, State.ABSENT)


class Subscriber(Stoppable, Protocol):
    """The methods of a Listener that SharedCache, and callers of its `subscribers()`, use."""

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
    def __init__(
        self,
        scope: S,
        identity: Identity,
        sync_timeout: float | None,
        title: str,
        rights: RightsRecord | None = None,
        cluster: str | None = None,
    ) -> None:
        """Raises RuntimeError if the thread for timers cannot be started. `title` is the name in the repr."""
        self.scope = scope
        self.cluster = cluster  # the name of the cache's factory, or None if it has none or there are several
        self.sync_timeout = sync_timeout
        self.rights = rights or RightsRecord()  # what this cache and its handlers need, for `rbac_rules`
        self.store = Indexer(identity)
        self.changes = Notifier()  # Notified after each batch of events, and with each state change.
        # Notified only when the cache syncs, catches up with the server, fails, recovers or stops.
        self.state_changes = Notifier()
        self.state_changes.add(self.changes.notify)
        self.members: Mapping[Hashable, Member] = {}
        self.skipped: Mapping[Hashable, str] = {}  # the namespaces or kinds that cannot be read, and why
        self.merged = 0  # how many deltas the queues of all past and present listeners have merged
        self.stopped = False
        self.error: Exception | None = None  # the failure that stopped the cache, or None if there was none
        self.factory_is_stopped = False  # The whole factory was stopped, so controllers may end quietly.
        self._title = title
        self._lock = fork.lock()
        self._awaited: Mapping[Hashable, Member] = {}  # the members that are not skipped
        self._retiring: list[Member] = []  # removed members that may still be running
        self._retired_relists = 0  # how many relists the removed members made
        self._subscribers: dict[Subscriber, None] = {}
        self._wins: weakref.WeakKeyDictionary[Term, DoneCheck] = weakref.WeakKeyDictionary()
        self._all_listed = EveryMember(lambda: self._awaited, lambda member: member.is_listed)
        self._is_inherited = False  # This process is a forked child, and the cache runs in the parent.
        self.timers = Timers()
        fork.register(self)

    def __repr__(self) -> str:
        return f"<{self._title} {self.scope.describe()}>"

    # The methods that the Scope calls

    def add(self, members: Mapping[Any, Member]) -> None:
        if not members:
            return
        self._set_members({**self.members, **members}, self.skipped)
        if self.stopped:  # A stop that came just before this call has missed the new members.
            for member in members.values():
                member.begin_stop()

    def remove(self, causes: Mapping[Any, Cause]) -> None:
        """Remove the namespaces or kinds that are the keys of `causes`.

        The objects of each are reported as deleted, with the cause that `causes` gives.
        """
        if not causes:
            return
        leaving = [self.members[name] for name in causes]
        self._retired_relists += _relists(leaving)
        for member, cause in zip(leaving, causes.values(), strict=True):
            member.retire(cause)
        self._retiring = [each for each in (*self._retiring, *leaving) if each.is_running()]
        self._set_members(
            {name: each for name, each in self.members.items() if name not in causes}, self.skipped
        )

    def skip(self, reasons: Mapping[Any, str]) -> None:
        """Set which namespaces or kinds cannot be read, and why.

        The cache does not wait for them when it syncs, or when it catches up with the server.
        """
        if reasons != self.skipped:
            self._set_members(self.members, reasons)

    def _set_members(self, members: Mapping[Hashable, Member], skipped: Mapping[Hashable, str]) -> None:
        self._awaited = {name: member for name, member in members.items() if name not in skipped}
        self.members, self.skipped = members, skipped

    def note_state(self) -> None:
        """Mark the cache as synced if its first lists are all stored, and notify `state_changes`."""
        if not self.store.synced and self.scope.is_known() and self._all_listed():
            self.store.mark_synced()
        if self.store.synced:
            self._all_listed.forget()
        self.state_changes.notify()

    # Reading and waiting

    def read(self, namespace: str | None = None) -> Indexer:
        """Return the store, after waiting for the first sync and for `namespace` to have been listed.

        Inside a reconcile, `Fence.before_read` may also wait or raise if the cache is behind the server.
        """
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
        """Make sure that a reconcile in `namespace` does not read stale objects.

        While a list or watch is failing, raise SyncError, with `remedy` at the end of its message. Once it
        works again, wait until the cache has caught up with the server. On an event loop, which must not
        wait, raise in that case too.
        """

        def is_current() -> bool:
            parts = [each for each in self.scope.stale_parts() if each.affects(namespace)]
            for part in parts:
                if part.reason != JOINING and (part.reason != CATCHING_UP or on_event_loop()):
                    raise self.sync_error(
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
            ) from _cause_among(each for each in self.statuses() if each.namespace == namespace)

        self.block(self.wait_for(is_listed, Default.TIMEOUT, f'list "{namespace}"', self.state_changes))

    def first_sync(self, timeout: Timeout = Default.TIMEOUT, among: Sequence[AnyCache] = ()) -> Wait:
        """Return a Wait for the first sync. Its error also names the caches in `among` that are behind."""
        seconds = resolve_timeout(timeout, self.sync_timeout)

        def has_synced() -> bool:
            self.check_running()
            return self.store.synced

        return Wait(self.state_changes, has_synced, seconds, error=lambda: self.not_synced(seconds, among))

    def not_synced(self, seconds: float | None, among: Iterable[AnyCache]) -> SyncError:
        """Return the error for a first sync that has timed out.

        The error also names each cache in `among` that has not synced or is failing, so that all the missing
        rights show at once.
        """
        running = [each for each in among if each is not self and not each.stopped]
        others = [each for each in running if not each.store.synced or each.failing()]
        texts = [
            f"The cache of {each.scope.describe()} is behind too: {each.why_behind()}" for each in others
        ]
        error = SyncError(join_sentences([str(self.timeout_error("sync", seconds)), *texts]))
        error.__cause__ = _cause_among(
            self.failing() + [status for each in others for status in each.failing()]
        )
        return error

    def wait_for(
        self, done: Callable[[], bool], timeout: Timeout, goal: str, changes: Notifier | Sequence[Notifier]
    ) -> Wait:
        """Return a Wait for the first sync and then for `done`, which is tested again at each of `changes`.

        At the timeout the Wait raises SyncError, saying that the cache "did not `goal`" and why.
        """
        seconds = resolve_timeout(timeout, self.sync_timeout)

        def reached() -> bool:
            self.check_running()
            return self.store.synced and done()

        return Wait(changes, reached, seconds, error=lambda: self.timeout_error(goal, seconds))

    def timeout_error(self, goal: str, seconds: float | None) -> SyncError:
        why = self.why_behind()
        return self.sync_error(f"{self.scope.describe()} did not {goal} within {seconds:g} s: {why}")

    def sync_error(self, message: str) -> SyncError:
        """Return a SyncError whose cause is the error of a list or watch that is failing, if there is one."""
        error = SyncError(message)
        error.__cause__ = _cause_among(self.failing())
        return error

    def block(self, wait: Wait) -> None:
        """Block on `wait`. On a thread that fills a cache, raise SyncError instead if `wait` is not done.

        Such a thread could be waiting for itself.
        """
        if not this_thread.fills_cache:
            wait.block()
        elif not wait.done():
            raise SyncError(
                f"a transform or index function cannot wait for {self.scope.describe()}, as it holds up an "
                "informer's own thread: wait for the sync before you add it, or read in a handler"
            )

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        """Return a check that turns true once the cache matches a read of the server made after `request`.

        The read is scheduled at once. `state_changes` is notified whenever the check may have turned true.
        """
        members_are_right, done = self.scope.catch_up(request), False
        every_member = EveryMember(lambda: self._awaited, lambda each: each.catch_up(request))
        if request.resource is None:
            members_match: DoneCheck = every_member
        else:
            name = self.scope.member_name(request)

            def members_match() -> bool:
                member = self._member_to_wait_for(name)
                return member is None or member.catch_up(request)()

        def is_caught_up() -> bool:
            nonlocal done
            if not done:
                # Ask first whether the cache has the right namespaces or kinds. If it has, members_match()
                # cannot overlook one that is being added.
                right = members_are_right()
                if members_match() and right:
                    done = True
            if done:  # A new leader's check is kept for its whole term.
                every_member.forget()
            return done

        is_caught_up()
        return is_caught_up

    def catch_up_for(self, term: Term) -> DoneCheck:
        """Return a check that turns true once a new leader's cache has caught up with the server.

        `term` is the period of leadership that has just begun. All callers with that Term share one check.
        """
        check = self._wins.get(term) or self.catch_up(CatchUpRequest(Purpose.NEW_LEADER))
        with self._lock:
            return self._wins.setdefault(term, check)

    def has_seen(self, write: AwaitedWrite, store: Indexer | None = None) -> bool:
        """Whether the cache shows `write` already, or will never show it.

        An InformerSet keeps a copy of this cache's objects. It passes its own `store`, to have the object
        looked up there.
        """
        if not self.scope.has_seen(write) or not self.scope.catch_up(write.request)():
            return False
        member = self._member_to_wait_for(self.scope.member_name(write.request))
        return member is None or member.has_seen(write, store or self.store)

    def may_gain(self, request: CatchUpRequest) -> bool:
        """Whether the request's kind or namespace has yet to be listed, or may yet join this cache."""
        assert request.resource is not None
        if not self.scope.catch_up(request)():
            return True
        member = self._awaited.get(self.scope.member_name(request))
        return member is not None and not member.is_listed()

    def _member_to_wait_for(self, name: Hashable) -> Member | None:
        """Return the Member for this namespace or kind, or None if it has none or is skipped for a 403."""
        member = self.members.get(name)
        if member is not None and name in self.skipped:
            return None if any(isinstance(each.error, Forbidden) for each in member.statuses()) else member
        return member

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
        # A closed listener whose callback is still running stays in _subscribers, so that a stop can wait for
        # that callback.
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
        """Return the status of every reflector.

        With `skipped=False`, leave out the namespaces or kinds that are skipped because they cannot be read.
        """
        members = self.members if skipped else self._awaited
        return self.scope.statuses() + [each for member in members.values() for each in member.statuses()]

    def failing(self) -> list[ReflectorStatus]:
        """Return the status of each reflector that has an error and that the cache waits for.

        If every namespace or kind is skipped, the skipped ones are included.
        """
        return [each for each in self.statuses(skipped=not self._awaited) if each.error is not None]

    def status(self, *, skipped: bool = True) -> InformerStatus:
        """With `skipped=False`, ignore the namespaces or kinds that are skipped, unless all of them are."""
        statuses, now = self.statuses(skipped=skipped or not self._awaited), clock.now()
        state, error = worst_of(statuses)
        return InformerStatus(
            State.STOPPED if self.stopped else state,
            self.error or error,
            min((each.resource_version or "" for each in statuses), key=version_order, default=None) or None,
            now - min((each.contact_at for each in statuses), default=now),
        )

    def relists(self) -> int:
        """Return how many lists the reflectors have made after their first, including removed reflectors."""
        return self._retired_relists + _relists(self.members.values())

    def why_behind(self) -> str:
        """Return the most likely reason why a wait on this cache has not ended, for an error message."""
        if (problem := self.error or self.scope.problem()) is not None:
            return str(problem)
        if failing := self.failing():
            return explain_all(failing, self.scope.name)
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
            if self._is_inherited:  # The threads and connections belong to the parent process.
                return
            self.error, self.stopped = self.error or error, True
        # Stop the subscribers first. An InformerSet empties its store when it stops, and the subscribers must
        # not see that as deletes.
        for subscriber in self.subscribers():
            subscriber.begin_stop(error)
        self.scope.begin_stop()
        for member in self.members.values():
            member.begin_stop()
        self.timers.close()
        self.state_changes.notify()
        endings.notify()

    def is_running(self) -> bool:
        parts: list[Stoppable] = [self.scope, *self.members.values(), *self._retiring, *self.subscribers()]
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
    """Return the state and the error of the reflector that is doing worst."""
    worst = min(statuses, key=lambda each: (_WORST_FIRST.index(each.state), each.error is None), default=None)
    return (State.WATCHING, None) if worst is None else (worst.state, worst.error)


def _cause_among(statuses: Iterable[ReflectorStatus]) -> Exception | None:
    """Return the error of one of these reflectors, or None. A 403 is preferred, as it needs a fix."""
    errors = [each.error for each in statuses if each.error is not None]
    return min(errors, key=lambda error: not isinstance(error, Forbidden), default=None)


def _relists(members: Iterable[Member]) -> int:
    return sum(max(status.lists - 1, 0) for member in members for status in member.statuses())
