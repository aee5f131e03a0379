"""OneKind: the Scope of an Informer. It has one reflector for all namespaces, or one for each of a list."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any, Protocol

from informer._delivery.cache import AnyCache, SharedCache
from informer._model.delta import Cause
from informer._model.object import Object
from informer._model.resource import Resource, ResourceName
from informer._model.selection import Selection
from informer._runtime.cancellation import Cancellation
from informer._runtime.stopping import stopped_on_failure
from informer._runtime.threads import OnDemandThreads
from informer._store.partition import Partition
from informer._watch.assignment import Assignment
from informer._watch.awaited import AwaitedWrite, CatchUpRequest, Ticket, at_once
from informer._watch.options import CacheSpec, Settings
from informer._watch.reflector import Reflector
from informer._watch.served_kind import ServedKind
from informer._watch.status import ReflectorStatus

_MOST_CATCH_UP_READS = 16  # at once, for an informer on many namespaces
_BUILT_IN_KIND_RETRY = 30.0
_ANOTHER_KIND = object()


class KindWaiter(Protocol):
    def look(self, unless_since: float) -> None: ...
    def wait_for(
        self, kind: ServedKind, since: float, stop: Cancellation, on_look: Callable[[], None]
    ) -> None: ...


class OneKind:
    def __init__(
        self, settings: Settings, kind: ServedKind, spec: CacheSpec, waiter: KindWaiter | None
    ) -> None:
        """With no `waiter` this is the library's own, of a built-in kind, and logs no faults."""
        self.settings = settings
        self.kind = kind
        self.spec = spec
        self.known = False
        self.cache: SharedCache[OneKind] = SharedCache(
            self, attrgetter("key"), settings.sync_timeout, "Informer"
        )
        self._waiter = waiter
        self._readers = OnDemandThreads(f"catch-up {kind}", _MOST_CATCH_UP_READS)
        self._assignment = Assignment(
            settings,
            spec,
            kind,
            self.cache.timers,
            self._readers,
            waiter is None,
            self.cache.changes.notify,
            self.on_state_change,
            self._wait_for_kind,
        )
        with stopped_on_failure(self.cache):
            self.start()

    def start(self) -> None:
        self.add_reflectors(self.spec.selection.namespaces or [None], Cause.RELIST)
        self.known = True
        self.cache.note_state()

    def add_reflectors(self, namespaces: Iterable[str | None], first_cause: Cause) -> None:
        alone = self.spec.namespace_labels is None and len(self.spec.selection.namespaces or ()) <= 1
        reflectors = {}
        try:
            for namespace in namespaces:
                partition = Partition(self.cache.store, whole=alone)
                reflectors[namespace] = Reflector(self._assignment, namespace, partition, first_cause)
        finally:
            self.cache.add(reflectors)

    def on_state_change(self, about_a_fault: bool) -> None:
        self.cache.note_state()

    def relist(self) -> None:
        for reflector in self._reflectors():
            reflector.relist()

    def reconnect(self) -> None:
        for reflector in self._reflectors():
            reflector.reconnect()

    def namespaces(self) -> list[str] | None:
        namespaces = self.spec.selection.namespaces
        return None if namespaces is None else list(namespaces)

    def is_absent(self) -> bool:
        feeders = self.cache.feeders.values()
        return bool(feeders) and all(each.is_absent() for each in feeders)

    def is_still_absent(self, since: float) -> bool:
        """Whether discovery that was read after `since` lacks the kind. If need be, it asks for that."""
        if self._waiter is None or self.kind.missing_at > since:
            return True
        self._waiter.look(since)
        return False

    def selects(self, obj: Object) -> bool:
        return self.spec.selection.includes(obj)

    def has_lost(self, namespace: str | None) -> bool:
        """Whether that namespace is known to be deleted."""
        return False

    def _reflectors(self) -> list[Reflector]:
        return [each for each in self.cache.feeders.values() if isinstance(each, Reflector)]

    def _wait_for_kind(self, since: float, stop: Cancellation) -> None:
        if self._waiter is None:
            stop.sleep(_BUILT_IN_KIND_RETRY)
        else:
            self._waiter.wait_for(self.kind, since, stop, self.cache.state_changes.notify)

    # What the cache asks of its Scope

    @property
    def name(self) -> str:
        return str(self.kind)

    def describe(self) -> str:
        namespaces = self.spec.selection.namespaces
        if namespaces is None:
            return self.name
        quoted = ", ".join(f'"{name}"' for name in namespaces)
        return f"{self.name} in namespace{'s' * (len(namespaces) > 1)} {quoted}"

    def is_kind(self, resource: Resource) -> bool:
        own = self.kind.resource
        if own is None:
            return self.kind.spelling.rank(resource) is not None
        return (own.plural, own.group) == (resource.plural, resource.group)

    def place_of(self, resource: Resource, namespace: str | None) -> Hashable:
        return (
            _ANOTHER_KIND if not self.is_kind(resource) else namespace if self.spec.names_namespaces else None
        )

    def is_known(self) -> bool:
        return self.known

    def catch_up(self, request: CatchUpRequest) -> Ticket:
        if request.resource is None:
            return at_once
        feeder = self.cache.feeders.get(self.place_of(request.resource, request.namespace))
        # Somebody has just written to the kind, so an informer that takes it for absent must look again.
        return lambda: feeder is None or not feeder.is_absent() or self.is_still_absent(request.at)

    def has_seen(self, write: AwaitedWrite) -> bool:
        return True

    def is_settled_in(self, namespace: str) -> bool:
        return True

    def statuses(self) -> list[ReflectorStatus]:
        return []

    def origins(self) -> list[AnyCache]:
        return [self.cache]

    def problem(self) -> str | None:
        return None

    def begin_stop(self) -> None:
        pass

    def is_running(self) -> bool:
        return self._readers.is_running()


def private_cache(settings: Settings, resource: Resource, selection: Selection) -> SharedCache[OneKind]:
    """A cache of names and labels for the library's own use."""
    kind = ServedKind(ResourceName.of(resource), resource)
    return OneKind(settings, kind, CacheSpec(selection, True, _labels_only), None).cache


def _labels_only(obj: dict[str, Any]) -> dict[str, Any]:
    """`kubectl apply` leaves a copy of the whole object in an annotation."""
    return {"metadata": {"labels": obj["metadata"].get("labels")}}
