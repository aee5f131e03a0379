"""The Scopes of an Informer. They decide which reflectors fill the cache of one kind.

OneKind has a fixed set of reflectors: one for the whole cluster, or one for each namespace of a list.
SelectedNamespaces has one for each namespace whose labels match, and adds and removes them as the labels
change.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from typing import Any, Protocol

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, Purpose, already_done
from informer._cache.indexer import Change, Partition
from informer._cache.reflector import Reflector
from informer._cache.reflector_context import CacheSpec, CacheTasks, ReflectorConfig, ServedKind, Settings
from informer._cache.reflector_state import ReflectorStatus, State
from informer._cache.shared_cache import JOINING, AnyCache, SharedCache, StalePart
from informer._informers.fetcher import Fetcher
from informer._informers.members import MemberLoop, Wanted
from informer._model.delta import Cause
from informer._model.errors import ApiError
from informer._model.object import Object
from informer._model.resource import Resource, ResourceName
from informer._model.selectors import Selection
from informer._model.validation import object_key
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import log
from informer._runtime.runnable import RefCounted, stopped_on_failure

NAMESPACES = Resource("", "v1", "namespaces", "Namespace", False)

# The library keeps caches of Namespaces and CRDs for its own use. If the server does not serve one of those
# kinds, its cache tries again after this many seconds.
_BUILT_IN_KIND_RETRY = 30.0
# What `member_name` returns for a kind other than the informer's. It is never a key in the cache's `members`,
# so looking it up finds no reflector.
_ANOTHER_KIND = object()


class KindWaiter(Protocol):
    """The methods of the factory's SharedKindMonitor, through which an informer waits for an absent kind."""

    def refresh(self, unless_since: float) -> None: ...
    async def wait_for(
        self, kind: ServedKind, since: float, stop: CancelScope, on_miss: Callable[[], None]
    ) -> None: ...


class OneKind:
    """Runs the reflectors of an Informer whose namespaces never change. It creates and starts the cache."""

    def __init__(
        self, settings: Settings, kind: ServedKind, spec: CacheSpec, waiter: KindWaiter | None
    ) -> None:
        """`waiter` tells when a kind that is not installed appears.

        It is None for the caches of Namespaces and CRDs that the library keeps for itself. Those caches log
        no failures.
        """
        self.settings = settings
        self.kind = kind
        self.spec = spec
        self._has_started = False
        self.cache: SharedCache[OneKind] = SharedCache(
            self,
            attrgetter("key"),
            settings.sync_timeout,
            "Informer",
            settings.client.rights.child(),
            settings.client.cluster,
        )
        self._waiter = waiter
        self.fetcher = Fetcher(self.cache, settings.client, kind, spec) if spec.metadata_only else None
        # A cache with no `waiter` is one that the library keeps for itself. Its transform is not user code,
        # so it needs no worker thread.
        has_transform = spec.transform is not None and waiter is not None
        self._tasks = CacheTasks(
            lambda: has_transform or self.cache.store.runs_user_code(), self.cache.cluster
        )
        self._config = ReflectorConfig(
            settings,
            spec,
            kind,
            self.cache.timers,
            self._tasks,
            quiet=waiter is None,
            on_progress=self.cache.changes.notify,
            on_state_change=self._on_state_change,
            wait_for_kind=self._wait_for_kind,
        )
        with stopped_on_failure(self.cache):
            self._start()

    def _start(self) -> None:
        namespaces, reflectors = self.spec.selection.namespaces or (None,), {}
        try:
            for namespace in namespaces:
                partition = Partition(self.cache.store, whole=len(namespaces) == 1)
                reflectors[namespace] = Reflector(self._config, namespace, partition)
        finally:  # Even if one reflector cannot start, the cache must know the others, so that it stops them.
            self.cache.add(reflectors)
        self._has_started = True
        self.cache.note_state()

    def _on_state_change(self, about_a_fault: bool) -> None:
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

    def error_counts(self) -> Counter[int]:
        """Return how many lists and watches have failed, by HTTP status, or under 0 if there was none."""
        return self._config.errors.copy()

    def key_of(self, name: str, namespace: str | None = None) -> str:
        """Return the cache key for a name or a key. Raises ValueError if a bare name is ambiguous."""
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
        """Whether the namespace of `key` has been listed, so that a missing object really is absent."""
        namespace = key.rpartition("/")[0]
        return not namespace or self.why_unlisted(namespace) is None

    def is_absent(self) -> bool:
        """Whether every reflector has found that the kind is not installed."""
        members = self.cache.members.values()
        return bool(members) and all(each.is_absent() for each in members)

    def is_still_absent(self, since: float) -> bool:
        """Whether a read of discovery that began after `since` lacked the kind.

        If there has been no such read, ask for one and return False.
        """
        if self._waiter is None or self.kind.missing_at > since:
            return True
        self._waiter.refresh(since)
        return False

    def selects(self, obj: Object) -> bool:
        """Whether `obj` matches the informer's namespaces and selectors."""
        return self.spec.selection.includes(obj)

    def has_lost(self, namespace: str | None) -> bool:
        """Whether `namespace` is missing from the factory's cache of Namespaces.

        Only an informer with a `namespace_selector` uses that cache, so here the answer is always False.
        """
        return False

    def _reflectors(self) -> list[Reflector]:
        return [each for each in self.cache.members.values() if isinstance(each, Reflector)]

    async def _wait_for_kind(self, since: float, stop: CancelScope) -> None:
        if self._waiter is None:
            await stop.sleep_async(_BUILT_IN_KIND_RETRY)
        else:
            await self._waiter.wait_for(self.kind, since, stop, self.cache.state_changes.notify)

    # The methods of a Scope

    @property
    def name(self) -> str:
        return str(self.kind)

    def describe(self) -> str:
        namespaces = self.spec.selection.namespaces
        if namespaces is None:
            return self.name + self.settings.in_cluster
        quoted = ", ".join(f'"{name}"' for name in namespaces)
        return f"{self.name} in namespace{'s' * (len(namespaces) > 1)} {quoted}{self.settings.in_cluster}"

    def is_kind(self, resource: Resource) -> bool:
        """Whether `resource` is this informer's kind, at any version."""
        own = self.kind.resource
        if own is None:
            return self.kind.spelling.rank(resource) is not None
        return (own.plural, own.group) == (resource.plural, resource.group)

    def member_name(self, request: CatchUpRequest) -> Hashable:
        if request.resource is None or not self.is_kind(request.resource):
            return _ANOTHER_KIND
        return request.namespace if self.spec.names_namespaces else None

    def is_known(self) -> bool:
        return self._has_started

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        if request.resource is None:
            return already_done
        member = self.cache.members.get(self.member_name(request))
        # The request follows a write to this kind. So if the kind seems absent, read discovery again.
        return lambda: member is None or not member.is_absent() or self.is_still_absent(request.at)

    def has_seen(self, write: AwaitedWrite) -> bool:
        return True

    def is_always_settled(self) -> bool:
        return self.spec.namespace_labels is None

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
        if self.fetcher is not None:
            self.fetcher.begin_stop()

    def is_running(self) -> bool:
        return self._tasks.is_running() or (self.fetcher is not None and self.fetcher.is_running())


class SelectedNamespaces(OneKind):
    """Runs the reflectors of an Informer whose namespaces are picked by label, through a MemberLoop.

    It reads the factory's one cache of all Namespaces, and matches the labels itself. A selector on the
    server could not tell a deleted namespace from a relabelled one, and two informers could disagree on which
    namespaces are selected.
    """

    def __init__(
        self,
        settings: Settings,
        kind: ServedKind,
        spec: CacheSpec,
        waiter: KindWaiter,
        all_namespaces: RefCounted[SharedCache[OneKind]],
    ) -> None:
        assert spec.namespace_labels is not None
        self._selector = spec.namespace_labels
        self._shared_namespaces = all_namespaces
        self._loop = MemberLoop(self, "namespace", "following namespaces", resource=str(kind))
        self._wanted: Wanted[str] = Wanted({})  # Its `members` maps each selected namespace to its UID.
        self._namespaces_changed = True  # _wanted has to be computed again.
        self._warned_of: float | None = None  # the `failing_since` of the last failure that was logged
        # Why the cache of Namespaces was last stale, and a check that is true once reflectors have been added
        # and removed to match the recovered cache.
        self._selection_fault: tuple[str, DoneCheck] = "", already_done
        super().__init__(settings, kind, spec, waiter)

    def _start(self) -> None:
        with ExitStack() as held:
            self._namespaces = namespaces = held.enter_context(self._shared_namespaces.hold())
            held.enter_context(namespaces.state_changes.listening(self._loop.wake))
            held.enter_context(namespaces.state_changes.listening(self.cache.state_changes.notify))
            namespaces.store.follow(self._on_namespace_events)
            held.callback(namespaces.store.unfollow, self._on_namespace_events)
            self._loop.start(f"namespaces {self.name}", held)

    def _on_namespace_events(self, changes: list[Change], cause: Cause) -> None:
        self._namespaces_changed = True
        self._loop.wake()

    def _on_state_change(self, about_a_fault: bool) -> None:
        if about_a_fault or self.cache.skipped:
            self._loop.wake()
        self.cache.note_state()

    def namespaces(self) -> list[str]:
        return sorted(str(name) for name, member in self.cache.members.items() if member.is_listed())

    def error_counts(self) -> Counter[int]:
        return super().error_counts() + self._namespaces.scope.error_counts()

    def selects(self, obj: Object) -> bool:
        return super().selects(obj) and self._is_selected(obj.namespace)

    def has_lost(self, namespace: str | None) -> bool:
        return self._namespaces.store.get(namespace) is None

    def _matches(self, namespace: Object | None) -> bool:
        return namespace is not None and self._selector.matches(namespace.labels)

    def _is_selected(self, namespace: str | None) -> bool:
        return self._matches(self._namespaces.store.get(namespace))

    # The methods that the MemberLoop calls

    def wanted(self) -> Wanted[str] | None:
        self._warn_if_namespaces_fail()
        if not self._namespaces.store.synced:
            return None
        if self._namespaces_changed:
            self._namespaces_changed = False
            existing = self._namespaces.store.snapshot()
            # A namespace that was deleted and created again keeps its reflector if it is selected again.
            uids = {each.uid for each in existing}
            deleted = {name for name, uid in self._wanted.members.items() if uid not in uids}
            selected = {each.name: each.uid for each in existing if self._matches(each)}
            self._wanted = Wanted(selected, deleted=deleted)
        return self._wanted

    def start_member(self, name: str, details: str) -> Reflector:
        return Reflector(self._config, name, Partition(self.cache.store, whole=False), Cause.REPLAY)

    def server_answered_at(self, needed: float) -> float | None:
        """Return the present time if the watch of Namespaces is open, which shows that the server works."""
        return clock.now() if self._namespaces.status().state is State.WATCHING else None

    def after_pass(self) -> None:
        pass

    def _warn_if_namespaces_fail(self) -> None:
        """Log a lasting failure of the cache of Namespaces once, because that cache logs nothing itself."""
        (status,) = self._namespaces.statuses()
        is_lasting = status.failures > (1 if isinstance(status.error, ApiError) else 4)
        if status.error is not None and is_lasting and self._warned_of != status.failing_since:
            self._warned_of = status.failing_since
            log.warning(
                "the namespaces cannot be followed; retrying", resource=self.name, error=status.explain()
            )

    # The methods of a Scope

    def describe(self) -> str:
        return f"{self.name} in the namespaces that match {str(self._selector)!r}{self.settings.in_cluster}"

    def is_known(self) -> bool:
        return self._loop.is_known

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        kind_is_known, for_namespaces = super().catch_up(request), replace(request, resource=None)
        if request.resource is None:
            return self._loop.after_next_pass(self._namespaces.catch_up(for_namespaces))
        if not self.is_kind(request.resource):
            return kind_is_known

        def has_joined_if_it_should() -> bool:
            if request.namespace in self.cache.members:
                return kind_is_known()
            # The request follows a write in this namespace, which may be new or newly labelled. So wait for a
            # fresh read of the Namespaces. Reconciles write too often for such a read each time, so for their
            # requests the namespace's cached labels are trusted, if the namespace is cached at all.
            trusted = request.purpose is Purpose.FAILED_WRITE and not self.has_lost(request.namespace)
            is_current = trusted or self._namespaces.catch_up(for_namespaces)()
            return is_current and not self._is_selected(request.namespace)

        return has_joined_if_it_should

    def has_seen(self, write: AwaitedWrite) -> bool:
        return self._namespaces.has_seen(write)

    def is_settled_in(self, namespace: str) -> bool:
        member = self.cache.members.get(namespace)
        if self._is_selected(namespace):
            return member is not None and member.is_listed()
        return member is None

    def why_unlisted(self, namespace: str) -> str | None:
        member = self.cache.members.get(namespace)
        if (member is not None and member.is_listed()) or not self._is_selected(namespace):
            return None
        return self.cache.skipped.get(namespace, JOINING)

    def stale_parts(self) -> list[StalePart]:
        # While the cache of Namespaces is stale, any namespace may be missing, so this whole cache is stale.
        # It stays stale until the namespaces that were labelled during the fault have reflectors.
        (reason, has_recovered), stale_namespaces = self._selection_fault, self._namespaces.scope.stale_parts
        if parts := stale_namespaces():
            reason = f"the namespaces are not known: {parts[0].reason}"
            if has_recovered():
                has_recovered = self._loop.after_next_pass(lambda: not stale_namespaces())
            self._selection_fault = reason, has_recovered
        if parts or not has_recovered():
            return [StalePart(self.name, self.kind.resource, None, reason)]
        failing = {part.namespace: part for part in super().stale_parts()}
        joining = [str(name) for name, member in self.cache.members.items() if not member.is_listed()]
        return [*failing.values()] + [
            StalePart(self.name, self.kind.resource, name, JOINING) for name in joining if name not in failing
        ]

    def statuses(self) -> list[ReflectorStatus]:
        """Return the status of the watch of Namespaces, unless it is healthy and a namespace is selected."""
        (status,) = self._namespaces.statuses()
        if self._loop.error is not None:
            status = status._replace(state=State.RETRYING, error=self._loop.error)
        if status.state is State.WATCHING and status.error is None and self.cache.members:
            return []
        return [status._replace(is_auxiliary=True)]

    def begin_stop(self) -> None:
        super().begin_stop()
        self._loop.begin_stop()

    def is_running(self) -> bool:
        return self._loop.is_running() or super().is_running()


def private_cache(settings: Settings, resource: Resource, selection: Selection) -> SharedCache[OneKind]:
    """Start a cache that holds only the names and labels of a built-in kind, for the library's own use."""
    kind = ServedKind(ResourceName.of(resource), resource)
    return OneKind(settings, kind, CacheSpec(selection, True, _labels_only), None).cache


def _labels_only(obj: dict[str, Any]) -> dict[str, Any]:
    """Drop the annotations, because `kubectl apply` keeps a copy of the whole object in one of them."""
    return {"metadata": {"labels": obj["metadata"].get("labels")}}
