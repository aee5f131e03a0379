"""InformerSet, and ManyKinds, which makes a set follow kinds as they are installed and uninstalled.

1. The factory's KindMonitor wakes the set's MemberLoop after each read of discovery.
2. `ManyKinds.wanted` says which kinds belong in the set, and the loop starts a KindMember for each new kind.
3. set_members.py says what happens to a member from then on.

There is no lock. Only the MemberLoop's thread changes a ManyKinds or a KindMember.
"""

from __future__ import annotations

import builtins
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, Purpose, already_done
from informer._cache.reflector_context import CacheSpec
from informer._cache.reflector_state import State
from informer._cache.shared_cache import JOINING, SharedCache, StalePart, worst_of
from informer._cache.view import CacheView
from informer._client import rights
from informer._client.discovery import RESTMapper
from informer._informers.for_each import Setup
from informer._informers.informer import Informer
from informer._informers.kinds import KindChoice, Matches, can_be_cached
from informer._informers.members import MemberLoop, Wanted
from informer._informers.pool import InformerPool
from informer._informers.set_members import InformerMember, SetScope
from informer._model import validation
from informer._model.object import Object, group_kind
from informer._model.resource import Resource, ResourceName
from informer._runtime.runnable import STOP_TIMEOUT, Runnable, stop, stopped_on_failure
from informer._runtime.waiting import running_loop


class InformerSet(CacheView, Runnable):
    """One cache over several kinds, or over several clusters. Reads, indexes and handlers cover them all.

    A set from `InformerFactory.informer_set` follows the kinds as they are installed, uninstalled or
    upgraded. A set from `Fleet.informer` follows the clusters as they are added and removed.

    The objects of a kind or cluster that joins arrive as adds with the cause `replay`. When a CRD stops
    matching `crd_selector`, or a cluster is removed, the objects are delivered as deletes with the cause
    `filter`.

    A new leader refreshes the list of kinds before its replay. The set shares its watches with the factory's
    informers that have the same options.
    """

    _cache: SharedCache[Any]

    def __init__(self, cache: SharedCache[Any]) -> None:
        super().__init__(cache)
        self._cache = cache
        self._scope: SetScope[Any] = cache.scope

    @property
    def resources(self) -> builtins.list[Resource]:
        """The kinds whose objects are in the set now."""
        kinds = {each._cache.scope.kind.resource for each in self._scope.informers()}
        return sorted(filter(None, kinds), key=str)

    @property
    def skipped(self) -> dict[str, str]:
        """The kinds or clusters that cannot be read now, each with the reason. They are retried.

        The key for a kind is its full name, such as `deployments.apps`. The rules for skipping a kind are
        those in `Informer.skipped`.

        A cluster is skipped at once if its first list fails because of a network error, a failed login, a
        faulty kubeconfig context or a missing right. After any other failure, the cluster is skipped once it
        has been failing for 5 s. If the cluster or its credential plugin is silent during the first list or a
        catch-up, the cluster is skipped after 20 s. A cluster that you add after the set has synced shows
        here until it is listed.

        With `namespace_selector`, a kind or cluster also shows here if its objects cannot be read in one of
        the selected namespaces. Its objects in the other namespaces stay up to date.
        """
        return self._scope.unreadable()

    def for_each(self, setup: Setup) -> None:
        """Have the set call `setup(informer)` for each kind or cluster, now and later.

        If `setup` returns a context manager, such as a `Controller` or a `Subscription`, the set enters it.
        The context is exited when the kind leaves the set, when the cluster is removed from its `Fleet`, or
        when the set stops. If the kind was uninstalled, its last deletes are delivered first.

        Other code may share the informer, so the informer can outlive the context. If `setup` adds a handler,
        return the `Subscription`, so that the handler is removed when the context is exited.

        A plain `setup` runs on a separate thread for each kind or cluster. An `async def` setup runs on the
        event loop that called `for_each`. An async context manager is entered on that loop too, even if a
        plain `setup` returned it. A `setup` that raises is logged and tried again.
        """
        if not callable(setup):
            raise TypeError("setup is a function from an Informer to a context manager")
        if validation.is_async(setup) and running_loop() is None:
            raise TypeError("an async setup runs on the loop that calls for_each: call it from a coroutine")
        self._cache.check_running()
        self._scope.for_each(setup, running_loop())

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Exit the `for_each` contexts, cancel the set's handlers, and stop its unshared informers."""
        stop(self._cache, timeout)

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


def _identity(obj: Object) -> tuple[tuple[str, str], str]:
    """Return the key in an InformerSet's store. It includes the kind, as two kinds may share a name."""
    return group_kind(obj), obj.key


class KindMember(InformerMember):
    def __init__(
        self,
        pool: InformerPool,
        informer: Informer,
        scope: ManyKinds,
        spelling: ResourceName,
        resource: Resource,
    ) -> None:
        self.spelling = spelling
        self.resource = resource
        # When the latest read of discovery that lacked this kind began. Each such read makes the informer
        # reconnect once.
        self.rechecked_at = 0.0
        super().__init__(str(resource), pool, informer, scope)

    def why_unreadable(self, mapper: RESTMapper) -> str | None:
        """Return the reason if the informer has died, or is not watching and its aggregated API is down."""
        if self.source.error is not None:
            return self.source.why_behind()
        resource = self.source.scope.kind.resource or self.resource
        outage = mapper.unknown.get((resource.group, resource.version))
        return None if outage is None or worst_of(self.statuses())[0] is State.WATCHING else outage


class ManyKinds(SetScope[KindMember]):
    """Decides which kinds an InformerSet covers. It has one KindMember for each kind that matches."""

    def __init__(self, pool: InformerPool, choice: KindChoice, spec: CacheSpec) -> None:
        self._pool = pool
        self._choice = choice
        self._spec = spec
        super().__init__(MemberLoop(self, "kind", "an informer set", set=str(choice)))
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
            held.enter_context(self.monitor.changes.listening(self.loop.wake))
            # The KindMonitor is shared, and its latest read of discovery may lack a CRD that the caller has
            # just installed.
            self._has_first_read = self._read_kinds_again(CatchUpRequest(Purpose.WAIT))
            self.loop.start("set", held, self.clean_up)

    def has_named_its_kinds(self) -> bool:
        """Whether the cache's `rights` name all the kinds that match now."""
        return bool(self._choice.listed) or self.loop.is_known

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
        if self.monitor.death is not None:  # Without discovery, the set would never notice another kind.
            self.cache.begin_stop(self.monitor.death)
            return None
        if not (self.loop.is_known or self._has_first_read()) or (mapper := self.monitor.mapper) is None:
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
        return KindMember(self._pool, informer, self, spelling, resource)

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

    # The methods of a Scope

    @property
    def name(self) -> str:
        return str(self._choice)

    def describe(self) -> str:
        return self.name + self._pool.settings.in_cluster

    def member_name(self, request: CatchUpRequest) -> Hashable:
        return str(request.resource)

    def is_known(self) -> bool:
        return self.loop.is_known

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        if (resource := request.resource) is not None:
            return lambda: self._has_joined_if_it_should(resource, request.at)
        return self.loop.after_next_pass(self._read_kinds_again(request))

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

    def problem(self) -> str | None:
        if self.loop.error is not None:
            return str(self.loop.error)
        if self.monitor.error is not None:
            return f"discovery fails: {self.monitor.error}"
        if self._choice.crd_selector is not None and self.monitor.crds.status().last_error:
            return f"the CRDs cannot be read: {self.monitor.crds.why_behind()}"
        return None if self.loop.is_known else "the server has not answered yet"
