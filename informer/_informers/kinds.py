"""Which kinds belong in an InformerSet.

Learns when kinds come and go, for as long as anybody needs to know.

It watches CRDs and reads discovery after each change. It also polls discovery, for aggregated APIs and for
accounts that may not watch CRDs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Final, TypeAlias

from informer._cache.indexer import Change
from informer._cache.reflector_context import ServedKind, Settings
from informer._cache.reflector_state import State
from informer._client.discovery import RESTMapper
from informer._informers.one_kind import private_cache
from informer._model import selectors
from informer._model.delta import Cause
from informer._model.errors import Forbidden
from informer._model.object import Object
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.selectors import Selection, Selector
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.retry import Backoff, FailureTracker, retry_after
from informer._runtime.runnable import RefCounted, stopped_on_failure
from informer._runtime.threads import LibraryThread
from informer._runtime.waiting import Notifier, Wait, Wakeup
from informer._transport.channel import BlockingChannel, run_inline


class Everything(Enum):
    EVERYTHING = "EVERYTHING"

    def __repr__(self) -> str:
        return "EVERYTHING"


EVERYTHING: Final = Everything.EVERYTHING

_EVENTS = ("events", "events.events.k8s.io")

Wanted: TypeAlias = dict[str, tuple[ResourceName, Resource]]


def can_be_cached(resource: Resource) -> bool:
    return "list" in resource.verbs and "watch" in resource.verbs


class KindChoice:
    def __init__(
        self,
        resources: Iterable[ResourceLike] | Everything | None,
        crd_selector: Selector | None,
        exclude: Iterable[ResourceLike],
    ) -> None:
        if (resources is None) == (crd_selector is None):
            raise ValueError("give exactly one of `resources` (a list, or EVERYTHING) and `crd_selector`")
        self.everything = resources is EVERYTHING
        self.crd_selector = None if crd_selector is None else selectors.label_selector(crd_selector)
        self.listed: list[ResourceName] = []
        if resources is not None and not isinstance(resources, Everything):
            self.listed = _spellings("resources", resources)
            if not self.listed:
                raise ValueError("`resources` is empty: list at least one kind, or pass EVERYTHING")
        self._excluded = _spellings("exclude", exclude)
        self._left_out: set[Resource] = set()  # what those spellings named when `wanted` last looked

    def wanted(
        self, mapper: RESTMapper, crds: list[Object], taken: Mapping[ResourceName, Resource]
    ) -> Wanted:
        """The served kinds that match, by full name, each with the spelling that asks for it.

        A spelling keeps the kind that it has `taken`, even if one of the same name in another group comes.
        """
        self._left_out = {kind for each in self._excluded for kind in mapper.best_matches(each)}
        if self.listed:
            found = [(each, kind) for each in self.listed if (kind := _find(mapper, each, taken.get(each)))]
        else:
            kinds = mapper.preferred()
            if self.crd_selector is None:
                names = [name for name in kinds if name not in _EVENTS]
            else:  # a CRD's name is its kind's full name
                names = [crd.name for crd in crds if crd.name in kinds and self.selects(crd)]
            found = [
                (ResourceName(kinds[name].plural, kinds[name].group), kinds[name])
                for name in names
                if can_be_cached(kinds[name])
            ]
        return {str(kind): (spelling, kind) for spelling, kind in found if not self.excludes(kind)}

    def excludes(self, resource: Resource) -> bool:
        return resource in self._left_out

    def selects(self, crd: Object) -> bool:
        return self.crd_selector is None or self.crd_selector.matches(crd.labels)

    def missing(self, mapper: RESTMapper, crds: list[Object]) -> dict[str, str]:
        """What may belong but is not to be had, with the reason."""
        if self.everything:
            return {f"{group}/{version}": reason for (group, version), reason in mapper.unknown.items()}
        if self.crd_selector is not None:
            kinds = mapper.preferred()
            return {
                crd.name: f"discovery does not show it yet: see the conditions of the CRD {crd.name}"
                for crd in crds
                if crd.name not in kinds and self.selects(crd)
            }
        return {
            str(spelling): next(
                (
                    reason
                    for (group, version), reason in mapper.unknown.items()
                    if spelling.qualifier and spelling.is_in(group, version)
                ),
                str(mapper.not_found(spelling)),
            )
            for spelling in self.listed
            if mapper.find(spelling) is None
        }

    def __str__(self) -> str:
        if self.crd_selector is not None:
            return f"the CRDs that match {str(self.crd_selector)!r}"
        return ", ".join(map(str, self.listed)) or "every kind"


def _find(mapper: RESTMapper, spelling: ResourceName, taken: Resource | None) -> Resource | None:
    if taken is None:
        return mapper.find(spelling)
    return next((each for each in mapper.versions_of(taken) if spelling.rank(each) is not None), None)


def _spellings(name: str, resources: Iterable[ResourceLike]) -> list[ResourceName]:
    if isinstance(resources, str) or not isinstance(resources, Iterable):
        raise TypeError(f"`{name}` is a list, such as ['pods', 'services']")
    return [ResourceName.of(resource) for resource in resources]


_CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition", False)
POLL_SECONDS = 30.0
POLL_SECONDS_WITHOUT_CRDS = 10.0
# Discovery follows a CRD with a short lag, so it is read several times after a change, ever more rarely.
_FIRST_LOOK = 0.05
_LAST_LOOK = 4.0


class KindMonitor:
    def __init__(self, settings: Settings) -> None:
        self.mapper: RESTMapper | None = None
        self.error: Exception | None = None
        self.changes = Notifier()
        self._client = settings.client
        self._cancel = CancelScope()
        self._wakeup = Wakeup()
        self._changed_at = clock.now() - _LAST_LOOK
        self._began_at = 0.0  # of the latest reading
        self._asked = False
        self.crds = private_cache(settings, _CRDS, Selection())
        self.crds.store.follow(self._on_crds)
        self.crds.changes.add(self.changes.notify)
        with stopped_on_failure(self.crds):
            self._thread = LibraryThread("discovery", self._run, self._died)

    def look(self, unless_since: float = math.inf) -> None:
        """Read discovery soon, unless a reading has begun since that moment."""
        if self._began_at <= unless_since:
            self._asked = True
            self._wakeup.wake()

    def begin_stop(self) -> None:
        self._cancel.cancel()
        self._wakeup.wake()
        self.crds.begin_stop()

    def is_running(self) -> bool:
        return self._thread.is_running() or self.crds.is_running()

    def _on_crds(self, changes: list[Change], cause: Cause) -> None:
        if changes:
            self._changed_at = clock.now()
            self.look()

    def _died(self, error: Exception) -> None:
        self.error = error
        self.changes.notify()

    def _run(self) -> None:
        faults = FailureTracker("discovery", Backoff(longest=POLL_SECONDS_WITHOUT_CRDS))
        with suppress(Cancelled):
            while True:
                self._asked, self._began_at, rest = False, clock.now(), _FIRST_LOOK
                try:
                    channel = BlockingChannel(self._client.transport, self._cancel)
                    self.mapper, self.error = (
                        run_inline(self._client.discovery.refresh_through(channel)),
                        None,
                    )
                    faults.recovered()
                    # While CRDs change without pause, a large discovery must not be read without pause.
                    pause, rest = self._pause(), max(rest, min(clock.now() - self._began_at, _LAST_LOOK))
                except Cancelled:
                    raise
                except Exception as error:
                    self.error = error
                    pause, rest = faults.failed(error), max(rest, retry_after(error))
                self.changes.notify()
                self._cancel.sleep(rest)
                if not self._asked:
                    self._wakeup.wait_until(clock.after(pause))
                self._cancel.check()
                self._poll_crds()

    def _poll_crds(self) -> None:
        """For an account that may list CRDs but not watch them."""
        if self.crds.store.synced and isinstance(self.crds.status().last_error, Forbidden):
            self.crds.scope.relist()

    def _pause(self) -> float:
        since_change = clock.now() - self._changed_at
        if since_change < _LAST_LOOK:
            return since_change
        return POLL_SECONDS if self.crds.status().state is State.WATCHING else POLL_SECONDS_WITHOUT_CRDS


class SharedKindMonitor(RefCounted[KindMonitor]):
    """One monitor for a factory."""

    def look(self, unless_since: float = math.inf) -> None:
        if (monitor := self.running) is not None:
            monitor.look(unless_since)

    async def wait_for(
        self, kind: ServedKind, since: float, stop: CancelScope, on_look: Callable[[], None]
    ) -> None:
        """Return once discovery that was read after `since` shows the kind."""
        async with self.hold_async() as monitor:

            def served() -> bool:
                stop.check()
                mapper = monitor.mapper
                found = mapper is not None and mapper.read_at > since and kind.find(mapper)
                if not found:
                    on_look()
                return found

            with stop.on_cancel(monitor.changes.notify):
                monitor.look(since)
                await Wait(monitor.changes, served).suspend()
