"""ManyKinds: the Scope of an InformerSet. It has one feeder for each kind that matches.

Each feeder copies the factory's informer of that kind, Object for Object, so the set's indexes and handlers
leave no trace on informers that other callers share.

One thread compares the members with discovery, and only it changes the fields here. Others append to _asked
and _setups, and read `members`, which is replaced whole.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, Purpose, already_done
from informer._cache.reflector_context import CacheSpec
from informer._cache.reflector_state import ReflectorStatus
from informer._cache.shared_cache import JOINING, AnyCache, SharedCache, StalePart
from informer._client.discovery import RESTMapper
from informer._informers.for_each import Child, ForEach, parent_of_this_thread
from informer._informers.informer import Informer
from informer._informers.kinds import KindChoice, Wanted, can_be_cached
from informer._informers.pool import InformerPool
from informer._informers.set_member import Member
from informer._model.delta import Cause
from informer._model.errors import SyncError
from informer._model.object import Object, group_kind
from informer._model.resource import Resource, ResourceName
from informer._runtime.runnable import ControlLoop, join, stopped_on_failure
from informer._runtime.threads import LibraryThread


@dataclass
class _Question:
    """Are the members right, going by discovery and the CRDs' labels as read after a request?"""

    asked_at: float
    crds_match: DoneCheck
    answered: bool = False

    def can_be_answered(self, mapper: RESTMapper) -> bool:
        return mapper.read_at >= self.asked_at and self.crds_match()


def _identity(obj: Object) -> tuple[tuple[str, str], str]:
    return group_kind(obj), obj.key


class ManyKinds:
    def __init__(self, pool: InformerPool, choice: KindChoice, spec: CacheSpec) -> None:
        self.members: dict[str, Member] = {}
        self._pool = pool
        self._choice = choice
        self._spec = spec
        self._loop = ControlLoop("an informer set", set=str(choice))
        self._thread: LibraryThread | None = None
        self._setups: list[ForEach] = []
        self._children: dict[tuple[str, int], Child] = {}
        self._ending: dict[tuple[str, int], Child] = {}
        self._asked: deque[_Question] = deque()
        self._open: list[_Question] = []
        self.cache = SharedCache(self, _identity, pool.settings.sync_timeout, "InformerSet")
        with stopped_on_failure(self.cache), ExitStack() as held:
            self.monitor = held.enter_context(pool.kinds.hold())
            held.enter_context(self.monitor.changes.listening(self._loop.wake))
            # What a shared monitor read before may lack a CRD that the set's maker has just installed.
            self._first = self._ask(CatchUpRequest(Purpose.WAIT))
            self._thread = self._loop.start("set", self._turn, held, self.cache.begin_stop, self._wind_up)

    def informers(self) -> list[Informer]:
        return [each.informer for each in self.members.values() if each.followed]

    def for_each(self, setup: ForEach) -> None:
        self._setups.append(setup)
        self._loop.wake()

    def _ask(self, request: CatchUpRequest) -> _Question:
        by_label = self._choice.crd_selector is not None
        question = _Question(request.at, self.monitor.crds.catch_up(request) if by_label else already_done)
        self._asked.append(question)
        self.monitor.look()
        return question

    def _turn(self) -> float:
        while self._asked:
            self._open.append(self._asked.popleft())
        mapper = self.monitor.mapper
        if mapper is None or not (self._first.answered or self._first.can_be_answered(mapper)):
            return math.inf
        due = [each for each in self._open if each.can_be_answered(mapper)]
        try:
            self._reconcile(mapper)
        except SyncError:  # the factory is stopping
            return math.inf
        for question in due:
            question.answered = True
        self._open = [each for each in self._open if not each.answered]
        self.cache.note_state()
        self._start_children()
        return min((each.next_look() for each in self.members.values()), default=math.inf)

    def _reconcile(self, mapper: RESTMapper) -> None:
        crds = self.monitor.crds.store.snapshot()
        wanted, skipped = self._wanted(mapper, crds), self._choice.missing(mapper, crds)
        for name, member in self.members.items():
            if name not in wanted and self._has_left(name, member, mapper):
                self._drop(name)
                self._loop.wake()  # its spelling may mean another kind now
        self._admit(wanted, mapper, skipped)
        for name, member in self.members.items():
            if member.is_absent():
                self._end_children(name, gone=True)
                member.unfollow()
            elif not member.followed and member.has_list():
                member.follow()
            if (fault := member.own_fault(mapper, self.monitor)) is not None:
                skipped[name] = fault
        if self.informers():  # if no kind has answered, the fault is the server's
            for name, member in self.members.items():
                if name not in skipped and (fault := member.silence(mapper, self.monitor)) is not None:
                    skipped[name] = fault
        self.cache.skip(skipped)

    def _wanted(self, mapper: RESTMapper, crds: list[Object]) -> Wanted:
        wanted = self._choice.wanted(
            mapper, crds, {each.spelling: each.resource for each in self.members.values()}
        )
        return {name: each for name, each in wanted.items() if self._suits_the_namespaces(each[1])}

    def _suits_the_namespaces(self, resource: Resource) -> bool:
        return resource.namespaced or not self._spec.names_namespaces or bool(self._choice.listed)

    def _admit(self, wanted: Wanted, mapper: RESTMapper, skipped: dict[str, str]) -> None:
        # An informer that has found its kind gone has read discovery, perhaps later than the monitor.
        latest = self._pool.settings.client.discovery.cached() or mapper
        for name, (spelling, resource) in wanted.items():
            if not can_be_cached(resource):
                skipped[name] = f"{resource} cannot be listed and watched"
            elif name not in self.members:
                if latest is mapper or latest.versions_of(resource):
                    self._add(name, spelling, resource)
                else:
                    skipped[name] = f"discovery no longer shows {resource}"
            elif (scope := self.members[name].source.scope).kind.prefer(resource, mapper):
                scope.reconnect()

    def _has_left(self, name: str, member: Member, mapper: RESTMapper) -> bool:
        """Whether to drop a member that is no longer wanted, going by discovery and the CRDs."""
        if member.is_absent():
            return True
        crd, versions = self.monitor.crds.store.get(name), mapper.versions_of(member.resource)
        if (crd is not None and not self._choice.selects(crd)) or any(
            map(self._choice.excludes, versions[:1])
        ):
            return True
        if not mapper.knows(member.resource.group):
            return False
        # Discovery alone may be wrong, as while a server starts. The kind's own answer settles it.
        if member.asked_at < mapper.read_at:
            member.asked_at = mapper.read_at
            member.source.scope.reconnect()
        return not member.followed or not member.source.feeders

    def _add(self, name: str, spelling: ResourceName, resource: Resource) -> None:
        spec = self._spec
        if not resource.namespaced:
            spec = replace(spec, selection=replace(spec.selection, namespaces=None), namespace_labels=None)
        member = Member(
            self._pool.acquire(spelling, resource, spec), spelling, resource, self.cache, self._loop.wake
        )
        self.members = {**self.members, name: member}
        self.cache.add({name: member})

    def _drop(self, name: str) -> None:
        member = self.members[name]
        self._end_children(name, gone=member.is_absent())
        self.cache.remove({name: Cause.FILTER})
        self.members = {other: each for other, each in self.members.items() if other != name}
        self._pool.release(member.informer)

    def _start_children(self) -> None:
        self._ending = {key: child for key, child in self._ending.items() if child.is_running()}
        for number, setup in enumerate(self._setups):
            for name, member in self.members.items():
                if member.followed and (key := (name, number)) not in self._children:
                    before = self._ending.get(key)
                    self._children[key] = Child(self._pool, member.informer, setup, before, self._loop.cancel)
                    self._ending.pop(key, None)

    def _end_children(self, name: str, *, gone: bool) -> None:
        for key in [key for key in self._children if key[0] == name]:
            self._ending[key] = self._children.pop(key)
            self._ending[key].end(gone=gone)

    def _wind_up(self) -> None:
        sources = [member.source for member in self.members.values()]
        for name in self.members:
            self._drop(name)
        for child in self._ending.values():
            child.join()
        for source in sources:
            if source.stopped:
                join(source)

    # What the cache asks of its Scope

    @property
    def name(self) -> str:
        return str(self._choice)

    def describe(self) -> str:
        return self.name

    def place_of(self, resource: Resource, namespace: str | None) -> Hashable:
        return str(resource)

    def is_known(self) -> bool:
        return self._first.answered

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        if (resource := request.resource) is not None:
            return lambda: self._has_joined_if_it_should(resource, request.at)
        question = self._ask(request)
        return lambda: question.answered

    def _has_joined_if_it_should(self, resource: Resource, written_at: float) -> bool:
        name, mapper = str(resource), self.monitor.mapper
        if name in self.members:
            return True
        if mapper is not None and mapper.versions_of(resource):
            crd = self.monitor.crds.store.get(name)
            return not can_be_cached(resource) or name not in self._wanted(mapper, [crd] if crd else [])
        # Somebody has just written to this kind, so it is our discovery that is out of date.
        self.monitor.look(written_at)
        return mapper is not None and mapper.read_at > written_at

    def has_seen(self, write: AwaitedWrite) -> bool:
        by_label = self._choice.crd_selector is not None
        namespaces = self._pool.namespaces.running if self._spec.namespace_labels is not None else None
        return (not by_label or self.monitor.crds.has_seen(write)) and (
            namespaces is None or namespaces.has_seen(write)
        )

    def is_settled_in(self, namespace: str) -> bool:
        if self._spec.namespace_labels is None:
            return True
        return all(
            each.source.scope.is_settled_in(namespace) or self._is_dispensable(name, namespace)
            for name, each in self.members.items()
            if each.followed
        )

    def why_unlisted(self, namespace: str) -> str | None:
        """The set goes on without a kind that it shows in `skipped`, unless it can read no kind at all."""
        self._spec.check_covers(namespace, self.name)
        members = [(name, each) for name, each in self.members.items() if each.resource.namespaced]
        by_namespace = [each.source.scope.why_unlisted(namespace) for _, each in members if each.followed]
        is_about_to_follow = any(not each.followed and each.has_list() for _, each in members)
        if JOINING in by_namespace or is_about_to_follow:
            return JOINING
        reasons = [reason for reason in by_namespace if reason is not None]
        if None in by_namespace:
            return reasons[0] if reasons and self._choice.listed else None
        reasons += [self.cache.skipped.get(name, "") for name, each in members if not each.is_absent()]
        return next(filter(None, reasons), None)

    def stale_parts(self) -> list[StalePart]:
        parts = [
            part._replace(is_dispensable=self._is_dispensable(name, part.namespace))
            for name, member in self.members.items()
            for part in member.stale_parts(is_skipped=name in self.cache.skipped)
        ]
        # A kind that is asked for by name, and whose aggregated API is down, is unknown and not absent.
        mapper = self.monitor.mapper
        outages = mapper.unknown.values() if mapper is not None and self._choice.listed else ()
        return parts + [
            StalePart(str(name), None, None, reason)
            for name, reason in self.cache.skipped.items()
            if name not in self.members and reason in outages
        ]

    def _is_dispensable(self, name: str, namespace: str | None) -> bool:
        """Whether the set has found that kind by itself, and has skipped it, or that namespace of it."""
        member = self.members.get(name)
        is_skipped = member is None or name in self.cache.skipped or namespace in member.source.skipped
        return is_skipped and not self._choice.listed

    def statuses(self) -> list[ReflectorStatus]:
        return []

    def origins(self) -> list[AnyCache]:
        return [each._cache for each in self.informers()]

    def problem(self) -> str | None:
        if self._loop.error is not None:
            return str(self._loop.error)
        if self.monitor.error is not None:
            return f"discovery fails: {self.monitor.error}"
        if self._choice.crd_selector is not None and self.monitor.crds.status().last_error:
            return f"the CRDs cannot be read: {self.monitor.crds.why_behind()}"
        return None if self._first.answered else "the server has not answered yet"

    def begin_stop(self) -> None:
        self._loop.end()

    def is_running(self) -> bool:
        # The set's thread waits for its children, so a child that stops the set must not wait for that.
        outside = parent_of_this_thread() is not self._loop.cancel
        return outside and self._thread is not None and self._thread.is_running()
