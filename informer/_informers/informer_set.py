"""InformerSet: one cache over several kinds, which follows them as they are installed and uninstalled.

1. The factory's KindMonitor wakes the set's MemberLoop after each read of discovery.
2. `ManyKinds.wanted` says which kinds belong in the set. The loop starts a KindMember for each new kind,
   which takes a reference that keeps the factory's informer of that kind running.
3. Once that informer has listed, the member copies its objects and its later changes into the set's own
   store. The Objects themselves are shared. The set's indexes and handlers are on its own store, so they do
   not affect other users of the informer.
4. The contexts of `for_each` are started for the kinds that are being copied.

There is no lock. Only the MemberLoop's thread changes a ManyKinds or a KindMember.
"""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import cast

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, Purpose, already_done
from informer._cache.indexer import Indexer
from informer._cache.reflector_context import CacheSpec
from informer._cache.reflector_state import ReflectorStatus, State
from informer._cache.shared_cache import JOINING, AnyCache, SharedCache, StalePart, worst_of
from informer._cache.view import CacheView
from informer._client import rights
from informer._client.discovery import RESTMapper
from informer._informers.for_each import ForEach, Setup
from informer._informers.informer import Informer
from informer._informers.kinds import KindChoice, Matches, can_be_cached
from informer._informers.members import MemberLoop, Wanted
from informer._informers.pool import InformerPool
from informer._model import validation
from informer._model.delta import Cause
from informer._model.object import Object, group_kind
from informer._model.resource import Resource, ResourceName
from informer._runtime.runnable import STOP_TIMEOUT, Runnable, join, stop, stopped_on_failure
from informer._runtime.waiting import running_loop


class InformerSet(CacheView, Runnable):
    """One cache over several kinds. It follows the kinds as they are installed, uninstalled or upgraded.

    Reads, indexes and handlers cover all its kinds. Get one from `InformerFactory.informer_set`.
    """

    _cache: SharedCache[ManyKinds]

    def __init__(self, cache: SharedCache[ManyKinds]) -> None:
        super().__init__(cache)
        self._cache = cache

    @property
    def resources(self) -> builtins.list[Resource]:
        """The kinds whose objects are in the set now."""
        return sorted((informer.resource for informer in self._cache.scope.informers()), key=str)

    @property
    def skipped(self) -> dict[str, str]:
        """The kinds that match but cannot be read now, by full name, with the reason. Each is retried."""
        return {str(name): reason for name, reason in self._cache.skipped.items()}

    def for_each(self, setup: Setup) -> None:
        """Call `setup(informer)` for each kind, now and later, and enter the context that it returns.

        When the kind is uninstalled, its last deletes are delivered and the context is exited. Each kind has
        a thread for this, but an `async def` setup or an async context runs on the loop that called
        `for_each`. A `setup` that raises is logged and tried again.
        """
        if not callable(setup):
            raise TypeError("setup is a function from an Informer to a context manager")
        if validation.is_async(setup) and running_loop() is None:
            raise TypeError("an async setup runs on the loop that calls for_each: call it from a coroutine")
        self._cache.check_running()
        self._cache.scope.for_each(setup, running_loop())

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Exit the `for_each` contexts, cancel the set's handlers, and stop informers nobody else uses."""
        stop(self._cache, timeout)

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


def _identity(obj: Object) -> tuple[tuple[str, str], str]:
    """Return the key in an InformerSet's store. It includes the kind, as two kinds may share a name."""
    return group_kind(obj), obj.key


class KindMember:
    """One kind of an InformerSet. It copies the objects of that kind's informer into the set's store."""

    def __init__(
        self,
        informer: Informer,
        spelling: ResourceName,
        resource: Resource,
        cache: AnyCache,
        wake: Callable[[], None],
        on_retire: Callable[[KindMember], None],
    ) -> None:
        """`cache` is the InformerSet's cache. `wake` wakes the thread that adds and removes its kinds."""
        self.informer = informer
        self.source = informer._cache
        self.spelling = spelling
        self.resource = resource
        self.is_copying = False  # The kind's objects are in the set's store.
        # When the latest read of discovery that lacked this kind began. Each such read makes the informer
        # reconnect once.
        self.rechecked_at = 0.0
        self._cache = cache
        self._wake = wake
        self._on_retire = on_retire
        self.source.changes.add(cache.changes.notify)
        self.source.state_changes.add(self._on_state_change)

    def _on_state_change(self) -> None:
        self._wake()
        self._cache.note_state()

    def start_copying(self) -> None:
        self.source.store.copy_to(self._cache.store)
        self.is_copying = True

    def stop_copying(self) -> None:
        if self.is_copying:
            self.source.store.stop_copying_to(self._cache.store)
            self.is_copying = False

    def has_list(self) -> bool:
        """Whether the informer has stored a list of its kind.

        `synced` alone does not tell, because an informer whose kind is not installed is synced too.
        """
        return self.source.store.synced and all(each.resource_version is not None for each in self.statuses())

    def why_unreadable(self, mapper: RESTMapper) -> str | None:
        """Return the reason if the informer has died, or is not watching and its aggregated API is down."""
        if self.source.error is not None:
            return self.source.why_behind()
        resource = self.source.scope.kind.resource or self.resource
        outage = mapper.unknown.get((resource.group, resource.version))
        return None if outage is None or worst_of(self.statuses())[0] is State.WATCHING else outage

    def stale_parts(self, *, is_skipped: bool) -> list[StalePart]:
        """Return the parts of this kind that may be behind the server.

        If the kind's objects are missing from the InformerSet, the whole kind is one such part.

        A kind that has just been installed is not stale while its first list is going well.
        """
        parts = self.source.scope.stale_parts()
        if self.is_copying or self.is_absent() or not (parts or is_skipped or self.has_list()):
            return parts
        return [StalePart(self.source.scope.name, None, None, self.source.why_behind())]

    # The methods of a Member

    def is_listed(self) -> bool:
        return self.is_copying

    def is_absent(self) -> bool:
        return self.source.scope.is_absent()

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        source_matches = self.source.catch_up(request)
        return lambda: self.is_copying and source_matches()

    def has_seen(self, write: AwaitedWrite, store: Indexer) -> bool:
        is_copied = self.is_copying or self.is_absent()
        return self.source.has_seen(write, store) and is_copied

    def statuses(self) -> list[ReflectorStatus]:
        return self.source.statuses(skipped=False)

    def retire(self, cause: Cause) -> None:
        self.source.changes.remove(self._cache.changes.notify)
        self.source.state_changes.remove(self._on_state_change)
        self._on_retire(self)

    def begin_stop(self) -> None:
        """Do nothing, because the informer is shared. The InformerSet releases it when the set stops."""

    def is_running(self) -> bool:
        return False


class ManyKinds:
    """Decides which kinds an InformerSet covers. It has one KindMember for each kind that matches."""

    def __init__(self, pool: InformerPool, choice: KindChoice, spec: CacheSpec) -> None:
        self._pool = pool
        self._choice = choice
        self._spec = spec
        self._loop = MemberLoop(self, "kind", "an informer set", set=str(choice))
        self._contexts = ForEach(pool, self._loop.stopping)
        self.cache = SharedCache(
            self,
            _identity,
            pool.settings.sync_timeout,
            "InformerSet",
            pool.settings.client.rights.child(),
            pool.settings.client.cluster,
        )
        self.cache.rights.note(rights.FOLLOWING_KINDS)
        if spec.namespace_labels is not None:
            self.cache.rights.note(rights.NAMESPACE_SELECTOR)
        for spelling in choice.listed:
            if spelling not in choice.excluded:
                self.cache.rights.note(rights.INFORMER, spelling)
        with stopped_on_failure(self.cache), ExitStack() as held:
            self.monitor = held.enter_context(pool.kinds.hold())
            held.enter_context(self.monitor.changes.listening(self._loop.wake))
            # The KindMonitor is shared, and its latest read of discovery may lack a CRD that the caller has
            # just installed.
            self._has_first_read = self._read_kinds_again(CatchUpRequest(Purpose.WAIT))
            self._loop.start("set", held, self._clean_up)

    @property
    def members(self) -> Mapping[str, KindMember]:
        return cast("Mapping[str, KindMember]", self.cache.members)

    def informers(self) -> list[Informer]:
        """Return the informers whose objects are in the InformerSet now."""
        return [each.informer for each in self.members.values() if each.is_copying]

    def has_named_its_kinds(self) -> bool:
        """Whether the cache's `rights` name all the kinds that match now."""
        return bool(self._choice.listed) or self._loop.is_known

    def for_each(self, setup: Setup, loop: asyncio.AbstractEventLoop | None) -> None:
        self._contexts.add(setup, loop)
        self._loop.wake()

    def _read_kinds_again(self, request: CatchUpRequest) -> DoneCheck:
        """Read discovery again, and the CRDs too if the kinds are selected by the labels of their CRDs.

        Return a check that turns true once those reads are newer than `request`.
        """
        monitor = self.monitor
        crds_match = already_done if self._choice.crd_selector is None else monitor.crds.catch_up(request)
        monitor.refresh()
        return lambda: monitor.mapper is not None and monitor.mapper.read_at >= request.at and crds_match()

    # The methods that the MemberLoop calls

    def wanted(self) -> Wanted[tuple[ResourceName, Resource]] | None:
        """Return the kinds that belong in the InformerSet, or None if that is not known yet.

        This also switches the informer of each present kind to the kind's preferred version.
        """
        if not (self._loop.is_known or self._has_first_read()) or (mapper := self.monitor.mapper) is None:
            return None
        crds, members = self.monitor.crds.store.snapshot(), self.members
        matching, skipped = self._matching(mapper, crds), self._choice.missing(mapper, crds)
        wanted: Matches = {}
        for name, member in members.items():
            if name in matching or not self._has_left(name, member, mapper):
                wanted[name] = member.spelling, member.resource
                if (reason := member.why_unreadable(mapper)) is not None:
                    skipped[name] = reason
        # An informer that finds its kind uninstalled reads discovery itself, and that read may be newer than
        # `mapper`. Check the newest read too, so that such a kind is not added again.
        latest = self._pool.settings.client.discovery.cached() or mapper
        for name, (spelling, resource) in matching.items():
            if not can_be_cached(resource):
                skipped[name] = f"{resource} cannot be listed and watched"
            elif name in members:
                if (scope := members[name].source.scope).kind.prefer(resource, mapper):
                    scope.reconnect()
            elif latest is mapper or latest.versions_of(resource):
                wanted[name] = spelling, resource
            else:
                skipped[name] = f"discovery no longer shows {resource}"
        return Wanted(wanted, skipped)

    def _matching(self, mapper: RESTMapper, crds: list[Object]) -> Matches:
        """Return the served kinds that match the arguments of `informer_set`.

        If those arguments limit the namespaces, a cluster-scoped kind is left out unless it is listed by
        name.
        """
        in_use = {each.spelling: each.resource for each in self.members.values()}
        matching = self._choice.matching(mapper, crds, in_use)
        if self._choice.listed or not self._spec.names_namespaces:
            return matching
        return {name: (spelling, kind) for name, (spelling, kind) in matching.items() if kind.namespaced}

    def _has_left(self, name: str, member: KindMember, mapper: RESTMapper) -> bool:
        """Whether a kind that no longer matches should be removed from the InformerSet now.

        A kind that is only missing from `mapper`, a read of discovery, stays until it is certain to be gone.
        """
        crd, versions = self.monitor.crds.store.get(name), mapper.versions_of(member.resource)
        is_deselected = crd is not None and not self._choice.selects(crd)
        if member.is_absent() or is_deselected or (versions and self._choice.excludes(versions[0])):
            return True
        if not mapper.knows(member.resource.group):  # The kind's aggregated API is down.
            return False
        # Discovery can be incomplete, as while a server starts. So make the informer reconnect, and keep its
        # objects until the server refuses the kind itself.
        if member.rechecked_at < mapper.read_at:
            member.rechecked_at = mapper.read_at
            member.source.scope.reconnect()
        return not member.is_copying or not member.source.members

    def start_member(self, name: str, details: tuple[ResourceName, Resource]) -> KindMember:
        (spelling, resource), spec = details, self._spec
        if not resource.namespaced:
            spec = replace(spec, selection=replace(spec.selection, namespaces=None), namespace_labels=None)
        informer = self._pool.acquire(spelling, resource, spec)
        self.cache.rights.note(rights.INFORMER, resource)
        return KindMember(informer, spelling, resource, self.cache, self._loop.wake, self._release)

    def _release(self, member: KindMember) -> None:
        """Clean up after a kind that is leaving the InformerSet.

        End its `for_each` contexts, remove its objects, and release the reference that keeps its informer
        running.
        """
        self._contexts.end(str(member.resource), gone=member.is_absent())
        self.cache.rights.include(member.source.rights)
        member.stop_copying()
        self._pool.release(member.informer)
        # The name by which the caller asked for this kind may now match a kind of another group.
        self._loop.wake()

    def server_answered_at(self, needed: float) -> float | None:
        """Return when the latest read of discovery began, or None if discovery is not working.

        If that read began before the moment `needed`, ask for a new one.
        """
        mapper = self.monitor.mapper
        if mapper is None or self.monitor.error is not None:
            return None
        if mapper.read_at < needed:
            self.monitor.refresh(unless_since=needed)
        return mapper.read_at

    def after_pass(self) -> None:
        """Begin copying each newly listed kind into the InformerSet, and start its `for_each` contexts.

        For a kind that has been uninstalled, end the contexts and remove the objects.
        """
        for name, member in self.members.items():
            if member.is_absent():
                self._contexts.end(name, gone=True)
                member.stop_copying()
            elif not member.is_copying and member.has_list():
                member.start_copying()
        self.cache.note_state()
        copied = {name: member.informer for name, member in self.members.items() if member.is_copying}
        self._contexts.start_missing(copied)

    def _clean_up(self) -> None:
        """Remove every kind, and wait for the `for_each` contexts and the informers that this stops."""
        sources = [member.source for member in self.members.values()]
        self.cache.remove(dict.fromkeys(self.members, Cause.FILTER))
        self._contexts.join()
        for source in sources:
            if source.stopped:
                join(source)

    # The methods of a Scope

    @property
    def name(self) -> str:
        return str(self._choice)

    def describe(self) -> str:
        return self.name + self._pool.settings.in_cluster

    def member_name(self, resource: Resource, namespace: str | None) -> Hashable:
        return str(resource)

    def is_known(self) -> bool:
        return self._loop.is_known

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        if (resource := request.resource) is not None:
            return lambda: self._has_joined_if_it_should(resource, request.at)
        return self._loop.after_next_pass(self._read_kinds_again(request))

    def _has_joined_if_it_should(self, resource: Resource, written_at: float) -> bool:
        """Whether a kind that was just written to is in the InformerSet, or is known not to belong in it."""
        name, mapper = str(resource), self.monitor.mapper
        if name in self.members:
            return True
        if mapper is not None and mapper.versions_of(resource):
            crd = self.monitor.crds.store.get(name)
            return not can_be_cached(resource) or name not in self._matching(mapper, [crd] if crd else [])
        # The kind exists, since somebody has just written to it. So our read of discovery is out of date.
        self.monitor.refresh(written_at)
        return mapper is not None and mapper.read_at > written_at

    def has_seen(self, write: AwaitedWrite) -> bool:
        by_label = self._choice.crd_selector is not None
        namespaces = self._pool.namespaces.running if self._spec.namespace_labels is not None else None
        return (not by_label or self.monitor.crds.has_seen(write)) and (
            namespaces is None or namespaces.has_seen(write)
        )

    def is_always_settled(self) -> bool:
        return self._spec.namespace_labels is None

    def is_settled_in(self, namespace: str) -> bool:
        if self.is_always_settled():
            return True
        return all(
            each.source.scope.is_settled_in(namespace) or self._is_dispensable(name, namespace)
            for name, each in self.members.items()
            if each.is_copying
        )

    def why_unlisted(self, namespace: str) -> str | None:
        """Return why `namespace` has not been listed for the kinds of this InformerSet, or None.

        A kind that cannot be read at all is ignored, unless that is true of every kind. A kind that is
        unreadable only in this namespace counts as a reason if the caller listed the kinds by name.
        """
        self._spec.check_covers(namespace, self.name)
        members = [(name, each) for name, each in self.members.items() if each.resource.namespaced]
        of_copied_kinds = [
            each.source.scope.why_unlisted(namespace) for _, each in members if each.is_copying
        ]
        is_about_to_copy = any(not each.is_copying and each.has_list() for _, each in members)
        if JOINING in of_copied_kinds or is_about_to_copy:
            return JOINING
        reasons = [reason for reason in of_copied_kinds if reason is not None]
        if None in of_copied_kinds:
            return reasons[0] if reasons and self._choice.listed else None
        reasons += [self.cache.skipped.get(name, "") for name, each in members if not each.is_absent()]
        return next(filter(None, reasons), None)

    def stale_parts(self) -> list[StalePart]:
        parts = [
            part._replace(is_dispensable=self._is_dispensable(name, part.namespace))
            for name, member in self.members.items()
            for part in member.stale_parts(is_skipped=name in self.cache.skipped)
        ]
        # A kind that the caller named has no informer while its aggregated API is down. The kind still counts
        # as stale, because it may have objects.
        mapper = self.monitor.mapper
        outages = mapper.unknown.values() if mapper is not None and self._choice.listed else ()
        return parts + [
            StalePart(str(name), None, None, reason)
            for name, reason in self.cache.skipped.items()
            if name not in self.members and reason in outages
        ]

    def _is_dispensable(self, name: str, namespace: str | None) -> bool:
        """Whether a kind cannot be read, at all or in `namespace`, and the caller did not list it by name."""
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
        return None if self._loop.is_known else "the server has not answered yet"

    def begin_stop(self) -> None:
        self._loop.begin_stop()

    def is_running(self) -> bool:
        # The InformerSet's thread waits for the `for_each` contexts to exit. So a context that stops its own
        # set must not wait for that thread, or neither would ever end.
        return not self._contexts.is_current_thread() and self._loop.is_running()
