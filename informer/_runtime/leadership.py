"""What `leader=` means to handlers, streams and controllers.

They see all three cases in the same way, as a TermSource: a changing table from shards to Terms.

    no leader       one shard, which is always held
    a Leadership    one shard, which is held while this process leads
    Shards          many shards, each held by one replica at a time
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Protocol, TypeAlias, runtime_checkable

from informer._runtime import clock, fork
from informer._runtime.term import ENDLESS_TERM, Call, ShardTerm, Term
from informer._runtime.timers import Timers
from informer._runtime.waiting import Notifier

Terms: TypeAlias = Mapping[int, Term]
_ALWAYS_HELD: Terms = {0: ENDLESS_TERM}

# How long something waits for an elector before it asks whether anybody means to start that elector.
START_GRACE_SECONDS = 5.0
# Notified when something waits for an elector that nobody has started, so that run() can start that elector.
elector_is_missing = Notifier()


@runtime_checkable
class Leadership(Protocol):
    """What `leader=` takes. `LeaderElector` is one; implement these two methods to bring your own."""

    def current(self) -> Term | None:
        """The Term that this process leads in, or None on a standby."""
        ...

    def subscribe(self, callback: Callable[[Term | None], None], /) -> Callable[[], None]:
        """Call `callback(current())` after each change, one call at a time. Returns what unsubscribes."""
        ...


class NonBlockingSubscriber:
    """Marks a subscriber of the library's own. An elector may call it on the thread that renews its Lease."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def __call__(self, *term: object) -> None:
        self._callback()


class TermSource:
    """Says which shards this process holds. This base class is the case of no leader."""

    count = 1  # how many shards there are
    is_sharded = False

    def __init__(self) -> None:
        # Handlers and controllers add a function here. Given a shard, it names the deletes that they have yet
        # to handle there. A replica asks these functions, on any thread, before it hands that shard over.
        self.pending_deletes: dict[Callable[[int], Iterable[Hashable]], None] = {}

    def terms(self) -> Terms:
        """The Term of each shard that is held. The result never changes, and a Term in it may have run out.

        This can call a user's Leadership, so hold no lock.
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
        """The win with which `term` began. A cache catches up once for each win. None if there was no win."""
        return None

    def begin_call(self, term: Term, call: Call) -> bool:
        """Enter `term` for a handler or a reconcile. After True, call `term.leave()`."""
        return term.enter()

    def pause_end(self, term: Term) -> float | None:
        """When a Term that has refused a call will admit calls again. None if it never will."""
        return None

    def is_starting(self) -> bool:
        """Whether this replica has been started, and has yet to make its first try for shards."""
        return False

    def warn_if_not_started(self) -> None:
        """Log a warning if nobody has started the elector or the Shards."""

    def expect_a_start(self, timers: Timers, has_synced: Callable[[], bool]) -> Callable[[], None]:
        """Call `warn_if_not_started` in a few seconds. Returns what calls that off.

        Programs often wait for the sync before they start their elector, so the check waits for that too.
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
                if of_a_change or not has_changed:  # Otherwise these first terms may be out of date already.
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
    """The TermSource of `Shards`. The layers below leader election know `Shards` only as this."""

    is_sharded = True

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        # Notified after `terms` or `is_starting` has changed, or the pause of a Term was cut short.
        self.changes = Notifier()

    def terms(self) -> Mapping[int, ShardTerm]:
        raise NotImplementedError

    def has_tried(self) -> bool:
        """Whether this replica has been started, and has made its first try for shards."""
        raise NotImplementedError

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
    """Stands for `Shards` in the annotations of the layers below leader election."""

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
