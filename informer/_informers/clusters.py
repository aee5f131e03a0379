"""ManyClusters: the Scope of the InformerSet that `Fleet.informer` returns. Each member is one cluster.

The set's MemberLoop is woken whenever a cluster is added to the Fleet or removed from it. set_members.py says
what happens to a member from then on.

Clusters fail independently. So a cluster's failure never counts as an outage of the whole set, and a
reconcile waits only for the cluster whose objects map to its key.

There is no lock. Only the MemberLoop's thread changes a ManyClusters or a ClusterMember, except that any
thread may append to a member's _catch_ups.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, already_done
from informer._cache.reflector_context import CacheSpec
from informer._cache.reflector_state import ReflectorStatus
from informer._cache.shared_cache import SharedCache, StalePart
from informer._client import rights
from informer._informers.informer import Informer
from informer._informers.members import MemberLoop, Wanted
from informer._informers.pool import InformerPool
from informer._informers.set_members import InformerMember, SetScope
from informer._model.delta import Cause
from informer._model.errors import ApiError, SyncError
from informer._model.object import Object
from informer._model.resource import ResourceName
from informer._runtime import clock
from informer._runtime.log import log
from informer._runtime.runnable import stopped_on_failure

_MOST_REASONS_IN_AN_ERROR = 5
_SILENT = "the server has stopped answering"
_NOT_LISTED = "it has not been listed yet"


def _identity(obj: Object) -> str:
    """Return the key in the set's store. It includes the cluster, as two clusters may have equal keys.

    A cluster's name has no line break. A tuple for each object would make Python collect garbage more often.
    """
    return f"{obj.cluster}\n{obj.key}"


class ClusterMember(InformerMember):
    def __init__(self, name: str, pool: InformerPool, informer: Informer, scope: ManyClusters) -> None:
        self._is_optional = scope.optional
        # When each unfinished catch-up of the whole set was asked for, with its check, oldest first.
        self._catch_ups: deque[tuple[float, DoneCheck]] = deque()
        super().__init__(name, pool, informer, scope)

    def is_listed(self) -> bool:
        return self.is_copying or (self._is_optional and self.is_absent())

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        asked_at, is_done = clock.now(), super().catch_up(request)
        if request.resource is None and self.is_copying:
            self._catch_ups.append((asked_at, is_done))
            self._scope.loop.wake()
        return is_done

    def silent_since(self) -> float | None:
        """If a catch-up waits for this cluster, return since when the cluster has not been heard from."""
        while self._catch_ups and self._catch_ups[0][1]():
            self._catch_ups.popleft()
        if not self._catch_ups:
            return None
        return max([self._catch_ups[0][0], *(each.contact_at for each in self.statuses())])

    def statuses(self) -> list[ReflectorStatus]:
        # If the watch of a cluster's Namespaces fails, that is a fault of this cluster alone.
        return [
            each._replace(is_auxiliary=False) if each.is_auxiliary else each for each in super().statuses()
        ]

    def why_unreadable(self) -> str | None:
        """Return the reason if the informer has died, or if the cluster is down before its first list.

        A cluster is down if it cannot be reached, or if its login fails. The MemberLoop gives other failures,
        such as throttling, a few seconds to pass.
        """
        if self.source.error is not None:
            return self.source.why_behind()
        for each in () if self.is_copying else self.statuses():
            is_down = not isinstance(each.error, ApiError) or each.error.status == 401
            if each.error is not None and each.resource_version is None and is_down:
                return each.explain()
        return None


class ManyClusters(SetScope[ClusterMember]):
    def __init__(
        self,
        pools: Callable[[], Mapping[str, InformerPool]],
        spelling: ResourceName,
        spec: CacheSpec,
        needed: rights.RightsRecord,
        *,
        optional: bool,
        sync_timeout: float | None,
    ) -> None:
        """`pools` returns the Fleet's present clusters. The Fleet wakes `loop` whenever they change."""
        super().__init__(MemberLoop(self, "cluster", "an informer set", set=str(spelling)))
        self._pools = pools
        self._spelling = spelling
        self._spec = spec
        self.optional = optional
        self._not_installed = f"{spelling} is not installed: check the name, or pass optional=True"
        self.cache = SharedCache(self, _identity, sync_timeout, "InformerSet", needed)
        needed.note(rights.INFORMER, spelling)
        if spec.namespace_labels is not None:
            needed.note(rights.NAMESPACE_SELECTOR)
        with stopped_on_failure(self.cache):
            self.loop.start("set", ExitStack(), self.clean_up)

    def uses(self, pool: InformerPool) -> bool:
        """Whether the set still has objects or a `for_each` context of the cluster that `pool` belongs to."""
        # Look at the members first. A member's contexts are listed as ending before the member is removed.
        return any(each.pool is pool for each in self.members.values()) or self.contexts.is_ending(pool)

    def unreadable(self) -> dict[str, str]:
        """Also name each cluster that has been added since the sync, until its objects are in the set.

        No read waits for such a cluster, so the caller must be able to tell that its objects are missing.
        """
        if not self.cache.store.synced:
            return super().unreadable()
        members = self.members
        missing = [
            name
            for name, pool in self._pools().items()
            if (member := members.get(name)) is None or member.pool is not pool or not member.is_listed()
        ]
        return dict.fromkeys(missing, _NOT_LISTED) | super().unreadable()

    # The methods that the MemberLoop calls

    def wanted(self) -> Wanted[InformerPool]:
        pools = self._pools()
        running = {name: pool for name, pool in pools.items() if not pool.closed}
        skipped = dict.fromkeys(pools.keys() - running.keys(), "its factory has been stopped")
        # The loop knows a member only by its name, which may have been given to another cluster meanwhile.
        replaced = [name for name, each in self.members.items() if running.get(name) is not each.pool]
        self.cache.remove(dict.fromkeys(replaced, Cause.FILTER))
        for name, member in self.members.items():
            if member.is_absent() and not self.optional:
                skipped[name] = self._not_installed
                if self.cache.skipped.get(name) != self._not_installed:
                    log.warning("a cluster lacks the kind; going on without it", set=self.name, cluster=name)
            elif (reason := member.why_unreadable()) is not None:
                skipped[name] = reason
            elif (since := member.silent_since()) is not None and self.loop.has_been_silent(since):
                # A new leader's handlers wait for a catch-up, so this cluster would hold up the others.
                skipped[name] = _SILENT
                if self.cache.skipped.get(name) != _SILENT:
                    log.warning("a cluster does not answer; going on without it", set=self.name, cluster=name)
        return Wanted(running, skipped)

    def start_member(self, name: str, pool: InformerPool) -> ClusterMember:
        mapper = pool.settings.client.discovery.cached()
        resource = None if mapper is None else mapper.find(self._spelling)
        try:
            informer = pool.acquire(self._spelling, resource, self._spec, is_looked_up=resource is not None)
        except SyncError:  # The cluster's factory has just been stopped. The next pass leaves it out.
            self.loop.wake()
            raise
        return ClusterMember(name, pool, informer, self)

    def server_answered_at(self, needed: float) -> float:
        """Return the present time, because there is no common server whose outage has to be ruled out."""
        return clock.now()

    # The methods of a Scope

    @property
    def name(self) -> str:
        return str(self._spelling)

    def describe(self) -> str:
        return f"{self.name} in a fleet of clusters"

    def member_name(self, request: CatchUpRequest) -> Hashable:
        return request.cluster

    def is_known(self) -> bool:
        # A set whose clusters are all skipped must not pass for synced and empty.
        skipped = self.cache.skipped
        has_read = any(each.is_listed() and name not in skipped for name, each in self.members.items())
        return self.loop.is_known and (has_read or not (self.members or skipped))

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        return self.loop.after_next_pass(already_done) if request.resource is None else already_done

    def has_seen(self, write: AwaitedWrite) -> bool:
        return True

    def is_settled_in(self, namespace: str) -> bool:
        return True

    def is_always_settled(self) -> bool:
        return True

    def why_unlisted(self, namespace: str) -> str | None:
        """Return a reason only if no cluster has listed `namespace`, so that no cluster holds up another."""
        self._spec.check_covers(namespace, self.name)
        reasons = [each.scope.why_unlisted(namespace) for each in self.origins()]
        return reasons[0] if reasons and all(reasons) else None

    def stale_parts(self) -> list[StalePart]:
        return [
            part._replace(kind=f'{part.kind} in cluster "{name}"', cluster=name, is_dispensable=True)
            for name, member in self.members.items()
            for part in member.stale_parts(is_skipped=name in self.cache.skipped)
        ]

    def problem(self) -> str | None:
        if self.loop.error is not None:
            return str(self.loop.error)
        if self.cache.store.synced:
            return None
        skipped = self.cache.skipped
        reasons = {
            name: each.source.why_behind()
            for name, each in self.members.items()
            if name not in skipped and not each.is_listed()
        } or skipped
        texts = [f'cluster "{name}": {reason.removesuffix(".")}' for name, reason in reasons.items()]
        if (more := len(texts) - _MOST_REASONS_IN_AN_ERROR) > 0:
            texts[-more:] = [f"and {more} more"]
        return "; ".join(texts) or None
