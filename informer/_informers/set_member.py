"""Member: the feeder of one kind in an InformerSet, which also tells whose fault it is if that fails.

Only the set's thread changes a Member.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck
from informer._cache.indexer import Indexer
from informer._cache.reflector_state import ReflectorStatus, State
from informer._cache.shared_cache import AnyCache, StalePart, worst_of
from informer._client.discovery import RESTMapper
from informer._informers.informer import Informer
from informer._informers.kinds import KindMonitor
from informer._model.delta import Cause
from informer._model.errors import ApiError, Forbidden
from informer._model.resource import Resource, ResourceName
from informer._runtime import clock
from informer._runtime.log import log

# A busy server throttles and drops connections, and that is no reason to sync without a kind.
_PATIENCE = 5.0
# A list that hangs, as on a dead conversion webhook, would take longer to fail than a sync may last.
_SILENCE = 20.0


class Member:
    def __init__(
        self,
        informer: Informer,
        spelling: ResourceName,
        resource: Resource,
        cache: AnyCache,
        wake: Callable[[], None],
    ) -> None:
        self.informer = informer
        self.source = informer._cache
        self.spelling = spelling
        self.resource = resource
        self.followed = False  # its objects are in the set
        self.asked_at = 0.0  # the reading of discovery that last made it look for its kind
        self._cache = cache
        self._wake = wake
        self._joined_at = clock.now()
        self._warned_of_silence = False
        # By namespace: when a fault began, and its count of failures when discovery showed the server up.
        self._witnessed: dict[str | None, tuple[float, int]] = {}
        self.source.changes.add(self._on_change)
        self.source.state_changes.add(self._on_state_change)

    def _on_change(self) -> None:
        self._cache.changes.notify()

    def _on_state_change(self) -> None:
        self._wake()
        self._cache.note_state()

    def follow(self) -> None:
        self.source.store.copy_to(self._cache.store)
        self.followed = True

    def unfollow(self) -> None:
        if self.followed:
            self.source.store.stop_copying_to(self._cache.store)
            self.followed = False

    def has_list(self) -> bool:
        """Unlike `synced`, this is false for a kind that is back and has not been read yet."""
        return self.source.store.synced and all(each.resource_version is not None for each in self.statuses())

    def stale_parts(self, *, is_skipped: bool) -> list[StalePart]:
        """The first list of a kind that has just been installed is no fault, as long as it goes well."""
        parts = self.source.scope.stale_parts()
        if self.followed or self.is_absent() or not (parts or is_skipped or self.has_list()):
            return parts
        return [StalePart(self.source.scope.name, None, None, self.source.why_behind())]

    def own_fault(self, mapper: RESTMapper, monitor: KindMonitor) -> str | None:
        """What is wrong with this kind, as against a hiccup or an outage of the whole server."""
        statuses = self.statuses()
        if self.source.error or any(self._fails_alone(each, mapper, monitor) for each in statuses):
            return self.source.why_behind()
        if worst_of(statuses)[0] is State.WATCHING:
            return None
        resource = self.source.scope.kind.resource or self.resource
        return mapper.unknown.get((resource.group, resource.version))

    def silence(self, mapper: RESTMapper, monitor: KindMonitor) -> str | None:
        """Says so if its first list has long brought nothing, and the server still answers discovery."""
        waiting = [] if self.followed else [each for each in self.statuses() if each.resource_version is None]
        if not waiting or any(each.received or each.error for each in waiting):
            return None
        if not _has_answered_since(self._joined_at + _SILENCE, mapper, monitor):
            return None
        if not self._warned_of_silence:
            self._warned_of_silence = True
            log.warning("a kind does not answer; its set goes on without it", resource=str(self.resource))
        return f"the server has not answered the list of {self.resource} within {_SILENCE:g} s"

    def next_look(self) -> float:
        """When time alone may make it count as failing or silent."""
        moments = [each.failing_since + _PATIENCE for each in self.statuses() if each.error is not None]
        moments += [] if self.followed else [self._joined_at + _SILENCE]
        return min((each for each in moments if each > clock.now()), default=math.inf)

    def _fails_alone(self, status: ReflectorStatus, mapper: RESTMapper, monitor: KindMonitor) -> bool:
        """Whether it was forbidden, or else failed both before and after the server answered discovery."""
        error, since = status.error, status.failing_since
        if error is None or isinstance(error, Forbidden):
            # If the namespaces are forbidden, to skip every kind would look like a set with no objects.
            return error is not None and status.kind == self.source.scope.name
        witnessed = self._witnessed.get(status.namespace)
        if witnessed is not None and witnessed[0] == since:
            return status.failures > witnessed[1]
        lasting_at = since if isinstance(error, ApiError) and error.status != 429 else since + _PATIENCE
        if _has_answered_since(lasting_at, mapper, monitor):
            self._witnessed[status.namespace] = since, status.failures
        return False

    # What the cache asks of a Feeder

    def is_listed(self) -> bool:
        return self.followed

    def is_absent(self) -> bool:
        return self.source.scope.is_absent()

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        source_matches = self.source.catch_up(request)
        return lambda: self.followed and source_matches()

    def has_seen(self, write: AwaitedWrite, store: Indexer) -> bool:
        copied = self.followed or self.is_absent()
        return self.source.has_seen(write, store) and copied

    def statuses(self) -> list[ReflectorStatus]:
        return self.source.statuses(skipped=False)

    def retire(self, cause: Cause) -> None:
        self.unfollow()
        self.source.changes.remove(self._on_change)
        self.source.state_changes.remove(self._on_state_change)

    def begin_stop(self) -> None:
        """The set's thread gives the informer back."""

    def is_running(self) -> bool:
        return False


def _has_answered_since(moment: float, mapper: RESTMapper, monitor: KindMonitor) -> bool:
    """Whether discovery shows that the server is up. If it is too old to tell, it is read again."""
    if monitor.error is None and mapper.read_at <= moment < clock.now():
        monitor.look()
    return monitor.error is None and mapper.read_at > moment
