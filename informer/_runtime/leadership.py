"""What `leader=` means to handlers, streams and controllers.

They see all three cases in the same way, as a TermSource: a changing table from shards to Terms.

    no leader       one shard, which is always held
    a Leadership    one shard, which is held while this process leads
    Shards          many shards, each held by one replica at a time
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Protocol, TypeAlias, runtime_checkable

from informer._runtime import clock, fork
from informer._runtime.term import ENDLESS_TERM, Call, ShardTerm, Term
from informer._runtime.timers import Timers
from informer._runtime.waiting import Notifier

Terms: TypeAlias = Mapping[int, Term]
_ALWAYS_HELD: Terms = {0: ENDLESS_TERM}

# A handler, controller or caller that has waited this many seconds for an elector checks whether that elector
# has been started.
START_GRACE_SECONDS = 5.0
# Notified when something waits for an elector that nobody has started, so that run() can start that elector.
elector_is_missing = Notifier()


@runtime_checkable
class Leadership(Protocol):
    """The protocol that `leader=` accepts. `LeaderElector` implements it, and so can a class of your own.

    Create a new `Term` each time that you win your lock, and call `end()` on the Term when you lose the lock.
    After each win and each loss, call the callbacks that were passed to `subscribe`.

    If your lock is the kind that must be renewed, create the Term with a deadline, and call `extend()` after
    each renewal. To hand over cleanly, call `close()`, `wait_idle()` and `end()` on the Term, and then
    release your lock.
    """

    def current(self) -> Term | None:
        """The Term (the period of leadership) that is in progress, or None if this process does not lead."""
        ...

    def subscribe(self, callback: Callable[[Term | None], None], /) -> Callable[[], None]:
        """Call `callback(current())` after each change of leadership, one call at a time.

        Returns the function that unsubscribes.
        """
        ...


class NonBlockingSubscriber:
    """Wraps a callback of the library's own, to tell a LeaderElector that the callback never blocks.

    The elector may then call it directly, on the thread that renews the Lease.
    """

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def __call__(self, *term: object) -> None:
        self._callback()


class TermSource:
    """Says which shards this process holds.

    This base class serves when there is no `leader=`. There is then one shard, which is always held.
    """

    count = 1  # how many shards there are
    is_sharded = False

    def __init__(self) -> None:
        # Each handler and controller adds a function here. Given a shard's number, the function returns the
        # delete events in that shard that have yet to be handled. A replica calls these functions, on any
        # thread, before it hands the shard over to another replica.
        self.pending_deletes: dict[Callable[[int], Iterable[Hashable]], None] = {}

    def terms(self) -> Terms:
        """Return the Term (the period of leadership) of each shard that this process holds.

        The returned mapping is never modified, so a Term in it may have expired. This method can call a
        user's Leadership object, so the caller must hold no lock.
        """
        return _ALWAYS_HELD

    def shard_of(self, key: str) -> int:
        return 0

    def subscribe(self, callback: Callable[[Terms], object]) -> Callable[[], object]:
        """Call `callback(terms())` now and after each change, one call at a time.

        Returns the function that unsubscribes.
        """
        callback(self.terms())
        return lambda: None

    def win_of(self, term: Term) -> Term | None:
        """Return the Term that stands for the election win in which `term` began.

        A cache is checked against the server once for each win, and shards that were gained together share a
        win. The result is None if there is no election.
        """
        return None

    def begin_call(self, term: Term, call: Call) -> bool:
        """Enter `term` for a handler or a reconcile. After True, call `term.leave()`."""
        return term.enter()

    def pause_end(self, term: Term) -> float | None:
        """Return the moment at which `term`, which has refused a call, will admit calls again.

        A shard's Term refuses calls for a while when the shard is to be handed over. The result is None if
        `term` will never admit another call.
        """
        return None

    def is_starting(self) -> bool:
        """Whether this replica has been started, and has yet to make its first try for shards."""
        return False

    def warn_if_not_started(self) -> None:
        """Log a warning if nobody has started the elector or the Shards."""

    def expect_a_start(self, timers: Timers, has_synced: Callable[[], bool]) -> Callable[[], None]:
        """Call `warn_if_not_started` in a few seconds. Returns a function that cancels this check.

        Programs often wait for their caches to sync before they start their elector. So the check is put off
        until `has_synced()` is true.
        """

        def check() -> None:
            if has_synced():
                self.warn_if_not_started()
            else:
                timers.set(check, clock.after(START_GRACE_SECONDS))

        timers.set(check, clock.after(START_GRACE_SECONDS))
        return lambda: timers.clear(check)


class _LeaderTerms(TermSource):
    def __init__(self, leader: Leadership) -> None:
        super().__init__()
        self._leader = leader

    def terms(self) -> Terms:
        return {} if (term := self._leader.current()) is None else {0: term}

    def subscribe(self, callback: Callable[[Terms], object]) -> Callable[[], object]:
        lock = fork.lock()  # guards has_changed, and orders the calls of `callback`
        has_changed = False

        def tell(*, of_a_change: bool) -> None:
            nonlocal has_changed
            terms = self.terms()  # Read before locking, as the Leadership may hold a lock of its own.
            with lock:
                # Skip the initial call if a change has been reported already, because the terms that the
                # initial call has read may be out of date.
                if of_a_change or not has_changed:
                    has_changed |= of_a_change
                    callback(terms)

        unsubscribe = self._leader.subscribe(NonBlockingSubscriber(lambda: tell(of_a_change=True)))
        tell(of_a_change=False)
        return unsubscribe if callable(unsubscribe) else lambda: None

    def win_of(self, term: Term) -> Term:
        return term

    def warn_if_not_started(self) -> None:
        # A LeaderElector has a `_candidate`. A user's own Leadership has none.
        if warn := getattr(getattr(self._leader, "_candidate", None), "warn_if_not_started", None):
            warn()


class Sharding(TermSource):
    """The TermSource of `Shards`. Packages that may not import `Shards` use this base class instead."""

    is_sharded = True

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        # Notified after the result of `terms()` or `is_starting()` has changed. It is also notified when a
        # handover is cancelled, so that a shard admits calls again.
        self.changes = Notifier()

    @abstractmethod
    def terms(self) -> Mapping[int, ShardTerm]:
        """The Term of each shard that this replica holds."""

    @abstractmethod
    def has_tried(self) -> bool:
        """Whether this replica has been started, and has made its first try for shards."""

    def subscribe(self, callback: Callable[[Terms], object]) -> Callable[[], object]:
        lock = fork.lock()  # orders the calls of `callback`

        def tell() -> None:
            with lock:
                callback(self.terms())

        self.changes.add(tell)
        tell()
        return lambda: self.changes.remove(tell)

    def win_of(self, term: Term) -> Term:
        assert isinstance(term, ShardTerm)
        return term.win

    def begin_call(self, term: Term, call: Call) -> bool:
        assert isinstance(term, ShardTerm)
        return term.begin_call(call)

    def pause_end(self, term: Term) -> float | None:
        assert isinstance(term, ShardTerm)
        return term.paused_until if term.is_open else None


class Sharded(Protocol):
    """Stands for `Shards` in the type annotations of packages that may not import `_leaderelection`."""

    @property
    def _candidate(self) -> Sharding: ...


def sharding_of(leader: object) -> Sharding | None:
    candidate = getattr(leader, "_candidate", None)
    return candidate if isinstance(candidate, Sharding) else None


def term_source_of(leader: Leadership | Sharded | None) -> TermSource:
    if leader is None:
        return TermSource()
    if (sharding := sharding_of(leader)) is not None:
        return sharding
    assert isinstance(leader, Leadership)
    return _LeaderTerms(leader)


def check_leadership(leader: object) -> None:
    if leader is not None and not isinstance(leader, Leadership) and sharding_of(leader) is None:
        raise TypeError(
            "leader must be a LeaderElector or Shards, or have the current() and subscribe() of Leadership"
        )
