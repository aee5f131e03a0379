"""OneKind: the Scope of an Informer. It has one reflector for all namespaces, or one for each of a list."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any, Protocol

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, already_done
from informer._cache.indexer import Partition
from informer._cache.reflector import Reflector
from informer._cache.reflector_context import Assignment, CacheSpec, CacheTasks, ServedKind, Settings
from informer._cache.reflector_state import ReflectorStatus
from informer._cache.shared_cache import AnyCache, SharedCache, StalePart
from informer._model.delta import Cause
from informer._model.object import Object
from informer._model.resource import Resource, ResourceName
from informer._model.selectors import Selection
from informer._model.validation import object_key
from informer._runtime.cancelling import CancelScope
from informer._runtime.runnable import stopped_on_failure

_BUILT_IN_KIND_RETRY = 30.0
_ANOTHER_KIND = object()


class KindWaiter(Protocol):
    def look(self, unless_since: float) -> None: ...
    async def wait_for(
        self, kind: ServedKind, since: float, stop: CancelScope, on_look: Callable[[], None]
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
        has_transform = spec.transform is not None and waiter is not None
        self._tasks = CacheTasks(lambda: has_transform or self.cache.store.runs_user_code())
        self._assignment = Assignment(
            settings,
            spec,
            kind,
            self.cache.timers,
            self._tasks,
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

    def key_of(self, name: str, namespace: str | None = None) -> str:
        """The key that a caller means by a name or a key."""
        if not isinstance(name, str):
            raise TypeError(f"expected a name or a 'namespace/name' key, not {type(name).__name__}")
        if "/" in name:
            if namespace is not None and not name.startswith(f"{namespace}/"):
                raise ValueError(f"the key {name!r} is not in the namespace {namespace!r}: give only one")
            return name
        resource, namespaces = self.kind.resource, self.spec.selection.namespaces
        if resource is not None and not resource.namespaced:
            return name
        if namespace is None and namespaces is not None and len(namespaces) == 1:
            namespace = namespaces[0]
        if not namespace and resource is not None:
            raise ValueError(f"{name!r} could be in several namespaces: write 'namespace/{name}'")
        return object_key(namespace, name)

    def has_listed(self, key: str) -> bool:
        """Whether the namespace of that key has been listed, so that the object's absence means something."""
        namespace = key.rpartition("/")[0]
        return not namespace or self.why_unlisted(namespace) is None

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

    async def _wait_for_kind(self, since: float, stop: CancelScope) -> None:
        if self._waiter is None:
            await stop.sleep_async(_BUILT_IN_KIND_RETRY)
        else:
            await self._waiter.wait_for(self.kind, since, stop, self.cache.state_changes.notify)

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

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        if request.resource is None:
            return already_done
        feeder = self.cache.feeders.get(self.place_of(request.resource, request.namespace))
        # Somebody has just written to the kind, so an informer that takes it for absent must look again.
        return lambda: feeder is None or not feeder.is_absent() or self.is_still_absent(request.at)

    def has_seen(self, write: AwaitedWrite) -> bool:
        return True

    def is_settled_in(self, namespace: str) -> bool:
        return True

    def why_unlisted(self, namespace: str) -> str | None:
        self.spec.check_covers(namespace, self.name)
        return None

    def stale_parts(self) -> list[StalePart]:
        return [
            StalePart(self.name, self.kind.resource, reflector.namespace, reason)
            for reflector in self._reflectors()
            if (reason := reflector.why_stale()) is not None
        ]

    def statuses(self) -> list[ReflectorStatus]:
        return []

    def origins(self) -> list[AnyCache]:
        return [self.cache]

    def problem(self) -> str | None:
        return None

    def begin_stop(self) -> None:
        pass

    def is_running(self) -> bool:
        return self._tasks.is_running()


def private_cache(settings: Settings, resource: Resource, selection: Selection) -> SharedCache[OneKind]:
    """A cache of names and labels for the library's own use."""
    kind = ServedKind(ResourceName.of(resource), resource)
    return OneKind(settings, kind, CacheSpec(selection, True, _labels_only), None).cache


def _labels_only(obj: dict[str, Any]) -> dict[str, Any]:
    """`kubectl apply` leaves a copy of the whole object in an annotation."""
    return {"metadata": {"labels": obj["metadata"].get("labels")}}
