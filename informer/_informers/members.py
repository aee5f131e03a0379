"""MemberLoop: adds and removes the members of a cache, and skips the unreadable ones.

An InformerSet uses it for its kinds, and an informer with a `namespace_selector` for its namespaces. The set
of a Fleet uses it for its clusters, and what is said here of a namespace or kind holds for a cluster too.

Each time that the loop is woken, its thread makes one pass:

1. Ask the owner which members are wanted.
2. Remove the members that are no longer wanted, and start the missing ones.
3. Decide which members are skipped. No sync or catch-up waits for a skipped member, and it keeps retrying.
4. Complete the checks that callers of `after_next_pass` are waiting for.

A member is skipped at once if it is forbidden. Otherwise it is skipped after failing for 5 s, or after its
first list has brought nothing for 20 s. Only what happens while the server is answering other requests
counts. If an outage skipped every member, the cache would pass for synced and empty.

There is no lock. Only the loop's thread changes the fields, except that any thread may append to _requests.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from informer._cache.catch_up import DoneCheck
from informer._cache.reflector_state import ReflectorStatus, State
from informer._cache.shared_cache import AnyCache, Member
from informer._model.delta import Cause
from informer._model.errors import Forbidden, SyncError
from informer._runtime import clock
from informer._runtime.log import log
from informer._runtime.runnable import ControlLoop
from informer._runtime.threads import LibraryThread

T = TypeVar("T")

# A namespace or kind must fail for this long before the cache stops waiting for it. Shorter failures are
# normal, because a busy server throttles and drops connections.
_FAILING_SECONDS = 5.0
# The cache stops waiting for a namespace or kind whose first list brings nothing for this long. Otherwise a
# list that hangs would fail only after the wait for the sync has timed out.
_SILENT_SECONDS = 20.0


@dataclass(frozen=True)
class Wanted(Generic[T]):
    """The members (namespaces or kinds) that a cache should have now."""

    members: Mapping[str, T]  # each member's name, with what `start_member` needs to start it
    skipped: Mapping[str, str] = field(default_factory=dict)  # the members known to be unreadable, and why
    deleted: Collection[str] = ()  # the namespaces that were deleted, rather than only deselected


class MemberOwner(Protocol[T]):
    """Tells a MemberLoop which members (namespaces or kinds) a cache should have, and starts them.

    The loop calls these methods on its own thread.
    """

    @property
    def cache(self) -> AnyCache: ...

    def wanted(self) -> Wanted[T] | None:
        """Return the namespaces or kinds that the cache should cover, or None if that is not known yet."""

    def start_member(self, name: str, details: T) -> Member: ...

    def server_answered_at(self, needed: float) -> float | None:
        """Return the latest moment at which the server was seen to work, or None if it is failing now.

        If that moment is before `needed`, ask the server again, and wake the loop when it has answered.
        """

    def after_pass(self) -> None:
        """Called at the end of each pass of the MemberLoop in which `wanted` did not return None."""


@dataclass
class _PendingCatchUp:
    """One call of `after_next_pass`."""

    is_ready: DoneCheck
    is_done: bool = False


@dataclass
class _MemberFailure:
    """A series of failed requests by one reflector, during which the server was seen to work."""

    began_at: float  # the reflector's `failing_since`, which tells one series from the next
    server_up_at: float  # when the server was first seen to work during this series
    count: int  # how many requests had failed by then
    # The series has lasted long enough for the cache to stop waiting for this reflector.
    is_confirmed: bool = False


class MemberLoop(Generic[T]):
    def __init__(self, owner: MemberOwner[T], noun: str, activity: str, **log_fields: object) -> None:
        """For the log, `noun` is "kind", "namespace" or "cluster", and `activity` names the loop's work."""
        # One pass has finished, so the cache has every namespace or kind that its first sync waits for.
        self.is_known = False
        self._owner = owner
        self._noun = noun
        self._log_fields = log_fields
        self._loop = ControlLoop(activity, **log_fields)
        self.wake = self._loop.wake
        self.stopping = self._loop.cancel
        self._thread: LibraryThread | None = None
        self._requests: deque[_PendingCatchUp] = deque()
        self._failures: dict[tuple[str, str | None], _MemberFailure] = {}  # by member and namespace
        self._next_pass_at = math.inf  # when time alone may change which members are skipped

    def start(self, thread_name: str, held: ExitStack, clean_up: Callable[[], object] = lambda: None) -> None:
        """Start the thread. At its end it calls `clean_up`, and then exits the contexts in `held`."""
        self._thread = self._loop.start(thread_name, self._sync, held, self._owner.cache.begin_stop, clean_up)

    def begin_stop(self) -> None:
        self._loop.end()

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_running()

    @property
    def error(self) -> Exception | None:
        """What the loop's latest pass over the namespaces or kinds raised, or None if it succeeded."""
        return self._loop.error

    def after_next_pass(self, is_ready: DoneCheck) -> DoneCheck:
        """Return a check that turns true at the end of the first pass that begins with `is_ready()` true.

        A pass adds and removes the cache's namespaces or kinds. The caller must see that the loop is woken
        whenever `is_ready` may have turned true.
        """
        request = _PendingCatchUp(is_ready)
        self._requests.append(request)
        self.wake()
        return lambda: request.is_done

    def _sync(self) -> float:
        """Add, remove and skip namespaces or kinds as needed. Return when to do so again at the latest."""
        owner, self._next_pass_at = self._owner, math.inf
        ready = [each for each in self._requests.copy() if each.is_ready()]
        if (wanted := owner.wanted()) is not None:
            try:
                self._add_and_remove(wanted)
            except SyncError:  # The factory is stopping, and is about to end this loop.
                return math.inf
            owner.cache.skip(self._members_to_skip(wanted.skipped))
            self.is_known = True
            for request in ready:
                request.is_done = True
            for _ in range(len(self._requests)):
                if not (request := self._requests.popleft()).is_done:
                    self._requests.append(request)
        owner.cache.note_state()
        if wanted is not None:
            owner.after_pass()
        return self._next_pass_at

    def _add_and_remove(self, wanted: Wanted[T]) -> None:
        cache = self._owner.cache
        unwanted = [name for name in cache.members if name not in wanted.members]
        cache.remove({name: Cause.RELIST if name in wanted.deleted else Cause.FILTER for name in unwanted})
        started = {}
        try:
            for name, details in wanted.members.items():
                if name not in cache.members:
                    started[name] = self._owner.start_member(name, details)
        finally:  # Even if one member cannot start, the cache must know the others, so that it can stop them.
            cache.add(started)

    def _members_to_skip(self, known_to_owner: Mapping[str, str]) -> dict[str, str]:
        """Return each namespace or kind that the cache should not wait for now, with the reason."""
        cache, skipped = self._owner.cache, dict(known_to_owner)
        # Leave out the watch of the Namespaces themselves. Its failure is not the fault of any one namespace
        # or kind.
        statuses = {
            str(name): [each for each in member.statuses() if not each.is_auxiliary]
            for name, member in cache.members.items()
        }
        failing = {(name, s.namespace): s for name, own in statuses.items() for s in own if s.failures}
        self._failures = {key: each for key, each in self._failures.items() if key in failing}
        for (name, _), status in failing.items():
            if status.error is not None and self._fails_alone(name, status):
                skipped[name] = status.explain()
        any_has_listed = any(each.resource_version is not None for own in statuses.values() for each in own)
        for name, own in statuses.items():
            if name in skipped or cache.members[name].is_listed() or not self._is_silent(own, any_has_listed):
                continue
            skipped[name] = f"the server has not answered the list within {_SILENT_SECONDS:g} s"
            if name not in cache.skipped:
                fields = {**self._log_fields, self._noun: name}
                log.warning(f"a {self._noun} does not answer; going on without it", **fields)
        return skipped

    def _fails_alone(self, name: str, status: ReflectorStatus) -> bool:
        """Whether a failing reflector of the namespace or kind `name` has a lasting fault of its own.

        To rule out an outage, the server must be seen to work, then the reflector must fail again, and the
        server must still work _FAILING_SECONDS later. A 403 does not need those seconds.
        """
        is_forbidden = isinstance(status.error, Forbidden)
        # A server that is starting refuses everyone. So a 403 is enough by itself only before the first list.
        # After that list there are cached objects, and if the cache stopped waiting for this reflector, a new
        # leader could act on them while they are stale.
        if is_forbidden and status.resource_version is None:
            return True
        key = name, status.namespace
        failure = self._failures.get(key)
        if failure is None or failure.began_at != status.failing_since:
            if self._has_server_answered_since(status.failing_since):
                self._failures[key] = _MemberFailure(status.failing_since, clock.now(), status.failures)
            return False
        if not failure.is_confirmed:
            lasting_at = failure.server_up_at + (0 if is_forbidden else _FAILING_SECONDS)
            if self._owner.server_answered_at(-math.inf) is None:  # Start counting again after the outage.
                del self._failures[key]
            elif status.failures > failure.count:
                failure.is_confirmed = self._has_server_answered_since(lasting_at)
        return failure.is_confirmed

    def _is_silent(self, statuses: list[ReflectorStatus], any_has_listed: bool) -> bool:
        """Whether a namespace's or kind's first list has brought nothing for _SILENT_SECONDS.

        The answer is False unless the server is seen to work. `statuses` are those of that namespace's or
        kind's reflectors. `any_has_listed` says whether any reflector of the whole cache has listed.
        """
        waiting = [each for each in statuses if each.resource_version is None]
        if not waiting or any(each.received or each.state is not State.STARTING for each in waiting):
            return False
        if not self.has_been_silent(max(each.contact_at for each in waiting)):
            return False
        if not any_has_listed:  # No list at all has been answered, so the fault may be the server's.
            self._next_pass_at = min(self._next_pass_at, clock.after(_FAILING_SECONDS))
        return any_has_listed

    def has_been_silent(self, since: float) -> bool:
        """Whether a member that has not answered since `since` should be skipped. Call this during a pass."""
        return self._has_server_answered_since(since + _SILENT_SECONDS)

    def _has_server_answered_since(self, moment: float) -> bool:
        """Whether the server was seen to work at `moment` or later.

        If `moment` is in the future, return False, and have the loop run again at that moment.
        """
        if clock.now() < moment:
            self._next_pass_at = min(self._next_pass_at, moment)
            return False
        answered_at = self._owner.server_answered_at(moment)
        return answered_at is not None and answered_at >= moment
