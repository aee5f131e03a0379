"""Which kinds the server has, and which of them belong in an InformerSet.

KindMonitor keeps a recent read of discovery. It watches the CRDs, and reads discovery after each change to
them. It also polls, because aggregated APIs have no CRD, and because the account may not be allowed to watch
CRDs. A factory runs one monitor, and only while it has an InformerSet, or an informer whose kind is not
installed.

KindChoice holds the arguments of `informer_set`, and picks the matching kinds from a read of discovery.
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

# EVERYTHING leaves these kinds out.
_EVENTS = ("events", "events.events.k8s.io")

# Maps each kind's full name to a pair: the name by which its informer is requested (as the caller wrote it,
# if the caller listed the kind), and the resource that discovery found.
Matches: TypeAlias = dict[str, tuple[ResourceName, Resource]]


def can_be_cached(resource: Resource) -> bool:
    return "list" in resource.verbs and "watch" in resource.verbs


class KindChoice:
    """The kinds that `informer_set` was asked for: a list, EVERYTHING, or CRDs with certain labels."""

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
        self.excluded = _spellings("exclude", exclude)
        # The kinds that `exclude` named at the latest call of `matching`.
        self._excluded_kinds: set[Resource] = set()

    def matching(
        self, mapper: RESTMapper, crds: list[Object], in_use: Mapping[ResourceName, Resource]
    ) -> Matches:
        """Return the kinds in `mapper`, a read of discovery, that match this choice.

        `in_use` maps each name, as the caller wrote it, to the kind that it has stood for so far. A name
        keeps that kind, even if a kind of the same name is installed in another group.
        """
        self._excluded_kinds = {kind for each in self.excluded for kind in mapper.best_matches(each)}
        if self.listed:
            found = [(each, kind) for each in self.listed if (kind := _find(mapper, each, in_use.get(each)))]
        else:
            kinds = mapper.preferred()
            if self.crd_selector is None:
                names = [name for name in kinds if name not in _EVENTS]
            else:  # The name of a CRD is the full name of its kind.
                names = [crd.name for crd in crds if crd.name in kinds and self.selects(crd)]
            found = [
                (ResourceName(kinds[name].plural, kinds[name].group), kinds[name])
                for name in names
                if can_be_cached(kinds[name])
            ]
        return {str(kind): (spelling, kind) for spelling, kind in found if not self.excludes(kind)}

    def excludes(self, resource: Resource) -> bool:
        return resource in self._excluded_kinds

    def selects(self, crd: Object) -> bool:
        """Whether the CRD's labels match `crd_selector`. True if there is no such selector."""
        return self.crd_selector is None or self.crd_selector.matches(crd.labels)

    def missing(self, mapper: RESTMapper, crds: list[Object]) -> dict[str, str]:
        """Return the kinds or API groups that may belong in the InformerSet but are not served, and why."""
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


def _find(mapper: RESTMapper, spelling: ResourceName, in_use: Resource | None) -> Resource | None:
    """Look up `spelling`, a kind's name as the caller wrote it, in `mapper`, a read of discovery.

    If the name has stood for the kind `in_use` so far, look only at the versions of that kind.
    """
    if in_use is None:
        return mapper.find(spelling)
    return next((each for each in mapper.versions_of(in_use) if spelling.rank(each) is not None), None)


def _spellings(name: str, resources: Iterable[ResourceLike]) -> list[ResourceName]:
    if isinstance(resources, str) or not isinstance(resources, Iterable):
        raise TypeError(f"`{name}` is a list, such as ['pods', 'services']")
    return [ResourceName.of(resource) for resource in resources]


_CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition", False)
POLL_SECONDS = 30.0
POLL_SECONDS_WITHOUT_CRDS = 10.0
_SHORTEST_PAUSE = 0.05
# Discovery lags a little behind the CRDs. So for this long after a CRD changes, it is read repeatedly.
_FOLLOW_UP_SECONDS = 4.0


class KindMonitor:
    """Reads discovery on a thread of its own, and notifies `changes` after each read and each CRD event.

    There is no lock. Only that thread sets `mapper`, which is the latest read, `error` and `death`.
    """

    def __init__(self, settings: Settings) -> None:
        self.mapper: RESTMapper | None = None
        self.error: Exception | None = None
        # The error with which the thread has died, if it has. Discovery is then never read again, so every
        # set and informer must stop using this KindMonitor.
        self.death: Exception | None = None
        self.changes = Notifier()
        self._client = settings.client
        self._cancel = CancelScope()
        self._wakeup = Wakeup()
        self._changed_at = clock.now() - _FOLLOW_UP_SECONDS  # when a CRD last changed
        self._began_at = 0.0  # when the latest read of discovery began
        self._is_requested = False
        self.crds = private_cache(settings, _CRDS, Selection())
        self.crds.store.follow(self._on_crds)
        self.crds.changes.add(self.changes.notify)
        with stopped_on_failure(self.crds):
            self._thread = LibraryThread("discovery", self._run, self._died)

    def refresh(self, unless_since: float = math.inf) -> None:
        """Ask for a read of discovery soon, unless one has begun after the moment `unless_since`."""
        if self._began_at <= unless_since:
            self._is_requested = True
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
            self.refresh()

    def _died(self, error: Exception) -> None:
        self.error = self.death = error
        self.changes.notify()

    def _run(self) -> None:
        failures = FailureTracker("discovery", Backoff(longest=POLL_SECONDS_WITHOUT_CRDS))
        with suppress(Cancelled):
            while True:
                self._is_requested, self._began_at = False, clock.now()
                try:
                    channel = BlockingChannel(self._client.transport, self._cancel)
                    self.mapper = run_inline(self._client.discovery.refresh_through(channel))
                    self.error = None
                    failures.recovered()
                    pause = self._seconds_to_next_read()
                    # Pause as long as the read took, so that constant changes cannot cause constant reads.
                    least_pause = min(clock.now() - self._began_at, _FOLLOW_UP_SECONDS)
                except Cancelled:
                    raise
                except Exception as error:
                    self.error = error
                    pause, least_pause = failures.failed(error), retry_after(error)
                self.changes.notify()
                # A call of refresh() ends the second of these two pauses, but not the first.
                self._cancel.sleep(max(least_pause, _SHORTEST_PAUSE))
                if not self._is_requested:
                    self._wakeup.wait_until(clock.after(pause))
                self._cancel.check()
                self._poll_crds()

    def _poll_crds(self) -> None:
        """List the CRDs again if the account may list them, but is forbidden to watch them."""
        if self.crds.store.synced and isinstance(self.crds.status().last_error, Forbidden):
            self.crds.scope.relist()

    def _seconds_to_next_read(self) -> float:
        """Return the pause before the next read of discovery.

        Just after a CRD has changed, the pause is short and doubles each time. Later it is the poll interval.
        """
        since_change = clock.now() - self._changed_at
        if since_change < _FOLLOW_UP_SECONDS:
            return since_change
        return POLL_SECONDS if self.crds.status().state is State.WATCHING else POLL_SECONDS_WITHOUT_CRDS


class SharedKindMonitor(RefCounted[KindMonitor]):
    """A factory's one KindMonitor, which runs only while an InformerSet or an informer is using it."""

    def refresh(self, unless_since: float = math.inf) -> None:
        if (monitor := self.running) is not None:
            monitor.refresh(unless_since)

    async def wait_for(
        self, kind: ServedKind, since: float, stop: CancelScope, on_miss: Callable[[], None]
    ) -> None:
        """Return once a read of discovery that began after `since` shows `kind`.

        Call `on_miss` whenever the kind is still not found. Raises Cancelled when `stop` is cancelled.
        """
        async with self.hold_async() as monitor:

            def served() -> bool:
                stop.check()
                if monitor.death is not None:  # The caller's retry starts a new KindMonitor.
                    raise monitor.death
                mapper = monitor.mapper
                found = mapper is not None and mapper.read_at > since and kind.find(mapper)
                if not found:
                    on_miss()
                return found

            with stop.on_cancel(monitor.changes.notify):
                monitor.refresh(since)
                await Wait(monitor.changes, served).suspend()
