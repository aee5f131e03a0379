"""SelectedNamespaces: the Scope of an Informer whose namespaces are picked by label.

It goes by a factory's one cache of all namespaces. Selecting them here, not on the server, tells a namespace
that was deleted from one that was relabelled, and lets all informers agree on which are selected.

Only the scope's own thread changes its fields, but for _news, which the namespaces' reflector counts up, and
_why_selection_is_stale, which belongs to those who call `stale_parts`.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck, Purpose
from informer._cache.indexer import Change
from informer._cache.reflector_context import CacheSpec, ServedKind, Settings
from informer._cache.reflector_state import ReflectorStatus, State
from informer._cache.shared_cache import JOINING, SharedCache, StalePart
from informer._informers.one_kind import KindWaiter, OneKind
from informer._model.delta import Cause
from informer._model.errors import ApiError, Forbidden
from informer._model.object import Object
from informer._model.resource import Resource
from informer._runtime import clock
from informer._runtime.log import log
from informer._runtime.runnable import ControlLoop, RefCounted
from informer._runtime.threads import LibraryThread

NAMESPACES = Resource("", "v1", "namespaces", "Namespace", False)

# A busy server fails now and then, and that is no reason to go on without a namespace.
_PATIENCE = 5.0
# A list that hangs would take longer to fail than a sync may last.
_SILENCE = 20.0


@dataclass
class _Tenant:
    uid: str
    joined_at: float
    # When it was first seen to fail while the server was up, and its count of failures then.
    witnessed: tuple[float, int] | None = None


class SelectedNamespaces(OneKind):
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
        self._shared = all_namespaces
        self._loop = ControlLoop("following namespaces", resource=str(kind))
        self._thread: LibraryThread | None = None
        self._tenants: dict[str, _Tenant] = {}
        self._news = self._acted_on = 0
        self._warned_of: object = None
        self._why_selection_is_stale: str | None = None
        super().__init__(settings, kind, spec, waiter)

    def start(self) -> None:
        with ExitStack() as held:
            self._source = source = held.enter_context(self._shared.hold())
            held.enter_context(source.state_changes.listening(self._loop.wake))
            held.enter_context(source.state_changes.listening(self.cache.state_changes.notify))
            source.store.follow(self._on_namespaces)
            held.callback(source.store.unfollow, self._on_namespaces)
            self._thread = self._loop.start(
                f"namespaces {self.name}", self._turn, held, self.cache.begin_stop
            )

    def on_state_change(self, about_a_fault: bool) -> None:
        if about_a_fault or self.cache.skipped:
            self._loop.wake()
        self.cache.note_state()

    def namespaces(self) -> list[str]:
        return sorted(str(name) for name, feeder in self.cache.feeders.items() if feeder.is_listed())

    def selects(self, obj: Object) -> bool:
        return super().selects(obj) and self._matches(self._source.store.get(obj.namespace))

    def has_lost(self, namespace: str | None) -> bool:
        return self._source.store.get(namespace) is None

    def _matches(self, namespace: Object | None) -> bool:
        return namespace is not None and self._selector.matches(namespace.labels)

    def _on_namespaces(self, changes: list[Change], cause: Cause) -> None:
        self._news += 1
        self._loop.wake()

    def _turn(self) -> float:
        self._warn_if_blind()
        if not self._source.store.synced:
            self.cache.note_state()
            return math.inf
        if (news := self._news) != self._acted_on:
            self._follow({each.name: each for each in self._source.store.snapshot()})
        due = self._skip_the_unreadable()
        self._acted_on, self.known = news, True
        self.cache.note_state()
        return due

    def _follow(self, existing: dict[str, Object]) -> None:
        wanted = {name: namespace.uid for name, namespace in existing.items() if self._matches(namespace)}
        leaving = {
            name: Cause.FILTER if name in existing and existing[name].uid == tenant.uid else Cause.RELIST
            for name, tenant in self._tenants.items()
            if name not in wanted and name in self.cache.feeders
        }
        self.cache.remove(leaving)
        # One that was made again keeps its reflector, which sees the old objects go and the new ones come.
        self._tenants = {
            name: replace(self._tenants.get(name) or _Tenant(uid, clock.now()), uid=uid)
            for name, uid in wanted.items()
        }
        self.add_reflectors([name for name in wanted if name not in self.cache.feeders], Cause.REPLAY)

    def _skip_the_unreadable(self) -> float:
        """Returns when time alone may make another one unreadable."""
        server_is_up = self._source.status().state is State.WATCHING
        any_has_answered = any(each.is_listed() for each in self.cache.feeders.values())
        skipped, due, now = {}, math.inf, clock.now()
        for status in self.cache.statuses():
            if status.namespace is None:
                continue
            tenant = self._tenants[status.namespace]
            if status.error is None or not server_is_up:
                tenant.witnessed = None
            elif tenant.witnessed is None:
                tenant.witnessed = now, status.failures
            if _fails_alone(status, tenant):
                skipped[status.namespace] = status.explain()
            elif status.state is State.STARTING and not status.received and server_is_up:
                if now < tenant.joined_at + _SILENCE:
                    due = min(due, tenant.joined_at + _SILENCE)
                elif not any_has_answered:  # so the fault is the server's, until one does
                    due = min(due, now + _PATIENCE)
                else:
                    skipped[status.namespace] = f"the server has not answered the list within {_SILENCE:g} s"
                    if status.namespace not in self.cache.skipped:
                        log.warning(
                            "a namespace does not answer; going on without it",
                            resource=self.name,
                            namespace=status.namespace,
                        )
        self.cache.skip(skipped)
        return due

    def _warn_if_blind(self) -> None:
        """The cache of namespaces logs nothing itself."""
        (status,) = self._source.statuses()
        lasting = status.failures > (1 if isinstance(status.error, ApiError) else 4)
        if status.error is not None and lasting and self._warned_of != status.failing_since:
            self._warned_of = status.failing_since
            log.warning(
                "the namespaces cannot be followed; retrying", resource=self.name, error=status.explain()
            )

    # What the cache asks of its Scope

    def describe(self) -> str:
        return f"{self.name} in the namespaces that match {str(self._selector)!r}"

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        kind_is_known, of_namespaces = super().catch_up(request), replace(request, resource=None)
        if request.resource is None:
            source_matches = self._source.catch_up(of_namespaces)
            return lambda: source_matches() and self.known and self._acted_on == self._news
        if not self.is_kind(request.resource):
            return kind_is_known

        def has_joined_if_it_should() -> bool:
            if request.namespace in self.cache.feeders:
                return kind_is_known()
            # Somebody has just written there, so a namespace that we do not know is news on its way.
            # It may also have been labelled just now, but a reconcile's writes are too many to check that.
            trusted = request.purpose is Purpose.FAILED_WRITE and not self.has_lost(request.namespace)
            known = trusted or self._source.catch_up(of_namespaces)()
            return known and not self._matches(self._source.store.get(request.namespace))

        return has_joined_if_it_should

    def has_seen(self, write: AwaitedWrite) -> bool:
        return self._source.has_seen(write)

    def is_settled_in(self, namespace: str) -> bool:
        feeder = self.cache.feeders.get(namespace)
        if self._matches(self._source.store.get(namespace)):
            return feeder is not None and feeder.is_listed()
        return feeder is None

    def why_unlisted(self, namespace: str) -> str | None:
        feeder = self.cache.feeders.get(namespace)
        if (feeder is not None and feeder.is_listed()) or not self._matches(
            self._source.store.get(namespace)
        ):
            return None
        return self.cache.skipped.get(namespace, JOINING)

    def stale_parts(self) -> list[StalePart]:
        if of_namespaces := self._source.scope.stale_parts():
            self._why_selection_is_stale = f"the namespaces are not known: {of_namespaces[0].reason}"
        elif self._acted_on == self._news:  # those that were labelled during the fault have joined
            self._why_selection_is_stale = None
        if (reason := self._why_selection_is_stale) is not None:
            return [StalePart(self.name, self.kind.resource, None, reason)]
        failing = {part.namespace: part for part in super().stale_parts()}
        joining = [str(name) for name, feeder in self.cache.feeders.items() if not feeder.is_listed()]
        return [*failing.values()] + [
            StalePart(self.name, self.kind.resource, name, JOINING) for name in joining if name not in failing
        ]

    def statuses(self) -> list[ReflectorStatus]:
        (status,) = self._source.statuses()
        if self._loop.error is not None:
            return [status._replace(state=State.RETRYING, error=self._loop.error)]
        return (
            [status] if status.state is not State.WATCHING or status.error or not self.cache.feeders else []
        )

    def begin_stop(self) -> None:
        self._loop.end()

    def is_running(self) -> bool:
        return (self._thread is not None and self._thread.is_running()) or super().is_running()


def _fails_alone(status: ReflectorStatus, tenant: _Tenant) -> bool:
    """One with stale objects gets the benefit of the doubt: a starting server refuses everyone."""
    forbidden = isinstance(status.error, Forbidden)
    if forbidden and status.resource_version is None:
        return True
    if tenant.witnessed is None or (isinstance(status.error, ApiError) and status.error.status == 429):
        return False
    since, failures = tenant.witnessed
    return status.failures > failures + 1 and (forbidden or clock.now() - since >= _PATIENCE)
