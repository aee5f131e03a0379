"""InformerSet: one informer for each kind that matches, and one cache over them all.

The set has an Indexer of its own, which follows those of its members and holds the same Objects. So its
indexes and handlers leave no trace on informers that other callers share. One thread compares the members
with discovery, and only that thread changes _members, _skipped, _children, _ending and _catching_up;
the first two are replaced whole, so readers need no lock. The inherited _lock also guards _setups.
"""

from __future__ import annotations

import builtins
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from informer._client.discovery import RESTMapper
from informer._delivery.view import CacheView
from informer._informers.child import Child, Setup, parent_of_this_thread
from informer._informers.informer import Informer
from informer._informers.kind_choice import KindChoice, Wanted, can_be_cached
from informer._informers.kind_monitor import KindMonitor
from informer._informers.pool import InformerPool
from informer._informers.set_member import Member
from informer._model import checks
from informer._model.errors import SyncError
from informer._model.object import Object
from informer._model.resource import Resource, ResourceName
from informer._runtime.cancellation import Cancellation
from informer._runtime.fronts import inner
from informer._runtime.lifetime import STOP_TIMEOUT, Stoppable, Stopping, is_alive, spawn
from informer._runtime.log import log
from informer._runtime.waiting import Bell
from informer._watch.options import Request
from informer._watch.status import State

_LOOK_AGAIN = 1.0  # while a list is awaited, for silence rings no bell


@dataclass
class _CatchUp:
    """A consistent read of the whole set: of discovery, of the CRDs' labels, and of each kind."""

    asked_at: float
    crds: Callable[[], bool] | None = None
    kinds: dict[Member, Callable[[], bool]] = field(default_factory=dict)
    done: bool = False

    def knows_kinds(self, mapper: RESTMapper) -> bool:
        return mapper.read_at >= self.asked_at and (self.crds is None or self.crds())


def _identity(obj: Object) -> tuple[tuple[str, str], str]:
    return obj._type.group_kind, obj._key


class InformerSet(CacheView, Stoppable):
    """The informers of several kinds, which follows installs, uninstalls and changes of version.

    Reads, indexes and handlers cover all its kinds. Get one from `InformerFactory.informer_set`.
    """

    def __init__(self, pool: InformerPool, choice: KindChoice, request: Request) -> None:
        super().__init__(_identity, pool.settings.sync_timeout)
        self._pool = pool
        self._choice = choice
        self._request = request
        self._cancel = Cancellation()
        self._bell = Bell()
        self._monitor: KindMonitor | None = None
        self._members: dict[str, Member] = {}
        self._skipped: dict[str, str] = {}
        self._setups: tuple[Setup, ...] = ()
        self._children: dict[tuple[str, int], Child] = {}
        self._ending: dict[tuple[str, int], Child] = {}
        self._asked: deque[_CatchUp] = deque()
        self._catching_up: list[_CatchUp] = []
        self._thread = spawn("set", self._run, fills_cache=True)

    @property
    def resources(self) -> builtins.list[Resource]:
        """The kinds whose objects are in the set now."""
        return sorted((each.informer.resource for each in self._members.values() if each.followed), key=str)

    @property
    def skipped(self) -> dict[str, str]:
        """The kinds that match but cannot be read now, by full name, with the reason. Each is retried."""
        return dict(self._skipped)

    def for_each(self, setup: Setup) -> None:
        """Call `setup(informer)` for each kind, now and later, and enter the context that it returns.

        When the kind goes, its last deletes are delivered and the context is exited. Each kind has a thread
        for this. A `setup` that raises is logged and tried again.
        """
        if setup is None:
            raise TypeError("setup is a function from an Informer to a context manager")
        checks.plain_function("setup", setup)
        with self._lock:
            self._check_running()
            self._setups += (setup,)
        self._bell.ring()

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Exit the contexts, cancel the set's handlers, and stop the informers that nobody else holds."""
        self._stop(timeout)

    def _run(self) -> None:
        with self._pool.monitors.hold() as monitor, monitor.changes.listening(self._bell.ring):
            self._monitor = monitor
            # What a shared monitor read before may lack a CRD that the set's maker has just installed.
            first = self._ask_for_kinds(monitor, _CatchUp(time.monotonic()))
            while not self._cancel.cancelled:
                while self._asked:
                    self._catching_up.append(self._ask_for_kinds(monitor, self._asked.popleft()))
                if (mapper := monitor.mapper) is not None and first.knows_kinds(mapper):
                    self._reconcile_safely(mapper, monitor)
                self._bell.wait(_LOOK_AGAIN if self._awaited() else None)
            self._wind_up()

    def _ask_for_kinds(self, monitor: KindMonitor, catch_up: _CatchUp) -> _CatchUp:
        monitor.look()
        if self._choice.crd_selector is not None:
            catch_up.crds = monitor.crds._catch_up()
        return catch_up

    def _reconcile_safely(self, mapper: RESTMapper, monitor: KindMonitor) -> None:
        try:
            due = [each for each in self._catching_up if each.knows_kinds(mapper)]
            self._reconcile(mapper, monitor)
            self._advance_catch_ups(due)
            self._state_changes.notify()
        except SyncError:
            pass  # the factory is stopping
        except Exception:
            log.exception("unexpected error in an informer set", set=self._describe())

    def _reconcile(self, mapper: RESTMapper, monitor: KindMonitor) -> None:
        crds = monitor.crds._indexer.snapshot()
        taken = {each.spelling: each.resource for each in self._members.values()}
        wanted, skipped = self._choice.wanted(mapper, crds, taken), self._choice.missing(mapper, crds)
        for name, member in self._members.items():
            member.note_state()
            if name not in wanted and self._has_left(name, member, mapper, monitor.crds):
                self._drop(name)
                self._bell.ring()  # its spelling may mean another kind now
        self._admit(wanted, mapper, skipped)
        for name, member in self._members.items():
            if member.is_absent():
                self._retire(name, gone=True)
            elif not member.followed and member.is_listed():
                member.informer._indexer.follow(self._indexer.apply)
                member.followed = True
            if (fault := member.own_fault(mapper, monitor)) is not None:
                skipped[name] = fault
        if self._informers():  # if no kind has answered, the fault is the server's
            for name, member in self._members.items():
                if name not in skipped and (fault := member.silence(mapper, monitor)) is not None:
                    skipped[name] = fault
        self._skipped = skipped
        self._start_children()
        if not self._awaited():
            self._indexer.mark_synced()

    def _awaited(self) -> bool:
        return not all(each.followed or name in self._skipped for name, each in self._members.items())

    def _admit(self, wanted: Wanted, mapper: RESTMapper, skipped: dict[str, str]) -> None:
        # An informer that has found its kind gone has read discovery, perhaps later than the monitor.
        latest = inner(self._pool.settings.client).discovery.cached() or mapper
        for name, (spelling, resource) in wanted.items():
            if not can_be_cached(resource):
                skipped[name] = f"{resource} cannot be listed and watched"
            elif name not in self._members:
                if latest is mapper or latest.versions_of(resource):
                    self._add(name, spelling, resource)
                else:
                    skipped[name] = f"discovery no longer shows {resource}"
            elif (informer := self._members[name].informer)._kind.prefer(resource, mapper):
                informer._reconnect()

    def _advance_catch_ups(self, due: list[_CatchUp]) -> None:
        """`due` are those for which the members are known to be the right ones."""
        members = [each for name, each in self._members.items() if name not in self._skipped]
        for catch_up in due:
            for member in members:
                if member not in catch_up.kinds:
                    catch_up.kinds[member] = member.informer._catch_up()
            catch_up.done = all(each.followed and catch_up.kinds[each]() for each in members)
            if catch_up.done:
                catch_up.kinds.clear()
        self._catching_up = [each for each in self._catching_up if not each.done]

    def _has_left(self, name: str, member: Member, mapper: RESTMapper, crds: Informer) -> bool:
        """For a member that discovery and the CRDs no longer speak for."""
        if member.is_absent():
            return True
        crd, versions = crds._indexer.get(name), mapper.versions_of(member.resource)
        if (crd is not None and not self._choice.selects(crd)) or any(
            map(self._choice.excludes, versions[:1])
        ):
            return True
        if not mapper.knows(member.resource.group):
            return False
        # Discovery alone may be wrong, as while a server starts. The kind's own answer settles it.
        if member.asked_at < mapper.read_at:
            member.asked_at = mapper.read_at
            member.informer._reconnect()
        return not member.followed

    def _add(self, name: str, spelling: ResourceName, resource: Resource) -> None:
        request = self._request
        if not resource.namespaced and request.selection.namespaces is not None:
            if not self._choice.listed:
                return
            request = replace(request, selection=replace(request.selection, namespaces=None))
        informer = self._pool.acquire(spelling, resource, request)
        member = Member(informer, spelling, resource, self._wake)
        informer._state_changes.add(member.on_state_change)
        self._members = {**self._members, name: member}

    def _wake(self, news: bool) -> None:
        if news or self._catching_up:
            self._bell.ring()

    def _retire(self, name: str, *, gone: bool) -> None:
        member = self._members[name]
        if member.followed:
            member.informer._indexer.unfollow(self._indexer.apply)
            member.followed = False
            for key in [key for key in self._children if key[0] == name]:
                self._ending[key] = self._children.pop(key)
                self._ending[key].end(gone=gone)

    def _drop(self, name: str) -> None:
        member = self._members[name]
        self._retire(name, gone=member.is_absent())
        self._members = {other: each for other, each in self._members.items() if other != name}
        member.informer._state_changes.remove(member.on_state_change)
        self._pool.release(member.informer)

    def _start_children(self) -> None:
        self._ending = {key: child for key, child in self._ending.items() if child.is_running()}
        for number, setup in enumerate(self._setups):
            for name, member in self._members.items():
                if member.followed and (name, number) not in self._children:
                    before = self._ending.pop((name, number), None)
                    self._children[name, number] = Child(
                        self._pool, member.informer, setup, before, self._cancel
                    )

    def _wind_up(self) -> None:
        informers = [member.informer for member in self._members.values()]
        for name in self._members:
            self._drop(name)
        for child in self._ending.values():
            child.join()
        for informer in informers:
            if informer._stopped:
                Stopping(informer)._join()

    def _catch_up(self) -> Callable[[], bool]:
        catch_up = _CatchUp(time.monotonic())
        self._asked.append(catch_up)
        self._bell.ring()
        return lambda: catch_up.done

    def _informers(self) -> builtins.list[Informer]:
        return [each.informer for each in self._members.values() if each.followed]

    def _describe(self) -> str:
        return str(self._choice)

    def _why_behind(self) -> str:
        monitor = self._monitor
        if monitor is not None and monitor.error is not None:
            return f"discovery fails: {monitor.error}"
        if monitor is not None and self._choice.crd_selector is not None and monitor.crds.status.last_error:
            return f"the CRDs cannot be read: {monitor.crds._why_behind()}"
        for name, member in self._members.items():
            if name not in self._skipped and member.informer.status.state is not State.WATCHING:
                return f"{name}: {member.informer._why_behind()}"
        return "the server has not answered yet"

    def _begin_stop(self) -> None:
        super()._begin_stop()  # first, or the handlers would see every object leave
        self._cancel.cancel()
        self._bell.ring()

    def _is_running(self) -> bool:
        # The set's thread waits for its children, so a child that stops the set must not wait for that.
        outside = parent_of_this_thread() is not self._cancel
        return (outside and is_alive(self._thread)) or super()._is_running()
