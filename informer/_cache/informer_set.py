"""InformerSet: one informer for each kind that matches, and one cache over them all.

The set has an Indexer of its own, which follows those of its members and holds the same Objects. So its
indexes and handlers leave no trace on informers that other callers share. One thread compares the members
with discovery, and only that thread changes _members, _children and _skipped; the first and the last are
replaced whole, so readers need no lock. The inherited _lock also guards _setups.
"""

from __future__ import annotations

import builtins
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from informer._api.cancellation import Cancellation
from informer._api.discovery import Catalog
from informer._cache.child import Child, Setup
from informer._cache.informer import Informer
from informer._cache.kind_choice import KindChoice, can_be_cached
from informer._cache.kind_monitor import KindMonitor
from informer._cache.lifetime import STOP_TIMEOUT, Stoppable, Stopping, is_alive, spawn
from informer._cache.pool import InformerPool
from informer._cache.reflector import Request
from informer._cache.status import State
from informer._cache.view import CacheView
from informer._cache.waiting import Bell
from informer._model import checks
from informer._model.errors import ApiError, Forbidden, SyncError
from informer._model.log import log
from informer._model.object import Object
from informer._model.resource import Resource, Spelling


@dataclass
class _Member:
    informer: Informer
    followed: bool = False
    asked_at: float = 0.0  # the reading of discovery that last made it look for its kind


def _identity(obj: Object) -> tuple[tuple[str, str], str]:
    return obj._type.group_kind, obj._key


class InformerSet(CacheView, Stoppable):
    """The informers of several kinds, which follows installs, uninstalls and changes of version.

    Reads, indexes and handlers cover all its kinds. Get one from `InformerFactory.informer_set`.
    """

    def __init__(self, pool: InformerPool, choice: KindChoice, request: Request) -> None:
        super().__init__(_identity, pool.settings.sync_timeout)
        self._made_at = time.monotonic()
        self._pool = pool
        self._choice = choice
        self._request = request
        self._cancel = Cancellation()
        self._bell = Bell()
        self._monitor: KindMonitor | None = None
        self._members: dict[str, _Member] = {}
        self._skipped: dict[str, str] = {}
        self._setups: tuple[Setup, ...] = ()
        self._children: dict[tuple[str, int], Child] = {}
        self._ending: dict[tuple[str, int], Child] = {}
        self._thread = spawn("set", self._run, fills_cache=True)

    @property
    def resources(self) -> builtins.list[Resource]:
        """The kinds whose objects are in the set now."""
        return sorted((each.informer.resource for each in self._members.values() if each.followed), key=str)

    @property
    def skipped(self) -> dict[str, str]:
        """The kinds that match but cannot be read now, by full name, with the reason. Each is retried."""
        return dict(self._skipped)

    def for_each(self, setup: Setup) -> None:
        """Call `setup(informer)` for each kind, now and later, and enter the context that it returns.

        When the kind goes, its last deletes are delivered and the context is exited. Each kind has a thread
        for this. A `setup` that raises is logged and tried again.
        """
        checks.plain_function("setup", setup)
        with self._lock:
            self._check_running()
            self._setups += (setup,)
        self._bell.ring()

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Exit the contexts, cancel the set's handlers, and stop the informers that nobody else holds."""
        self._stop(timeout)

    def _run(self) -> None:
        with self._pool.monitors.hold() as monitor, monitor.changes.listening(self._bell.ring):
            self._monitor = monitor
            while not self._cancel.cancelled:
                catalog = monitor.catalog
                # One that was read before the set was made may lack a CRD that its maker has just installed.
                if catalog is not None and catalog.read_at >= self._made_at:
                    self._reconcile_safely(catalog, monitor.crds)
                self._bell.wait()
            self._wind_up()

    def _reconcile_safely(self, catalog: Catalog, crds: Informer) -> None:
        try:
            if self._choice.crd_selector is None or crds.synced:
                self._reconcile(catalog, crds)
        except SyncError:
            pass  # the factory is stopping
        except Exception:
            log.exception("unexpected error in an informer set", set=self._describe())

    def _reconcile(self, catalog: Catalog, crds: Informer) -> None:
        wanted = self._choice.wanted(catalog, crds._indexer.snapshot())
        skipped = self._choice.missing(catalog)
        for name, member in self._members.items():
            if self._has_left(name, member, wanted, catalog, crds):
                self._drop(name)
        for name, (spelling, resource) in wanted.items():
            if not can_be_cached(resource):
                skipped[name] = f"{resource} cannot be listed and watched"
            elif name not in self._members:
                self._add(name, spelling, resource)
            elif (informer := self._members[name].informer)._kind.prefer(resource):
                informer._reconnect()
        waiting = False
        for name, member in self._members.items():
            synced = member.informer.synced and member.informer.status.state is not State.ABSENT
            if synced and not member.followed:
                member.informer._indexer.follow(self._indexer.apply)
                member.followed = True
            elif not synced:
                self._retire(name)
            if _is_skipped(member.informer, catalog):
                skipped[name] = member.informer._why_behind()
            else:
                waiting |= not member.informer.synced
        self._skipped = skipped
        self._start_children()
        if not waiting:
            self._indexer.mark_synced()
        self._state_changes.notify()

    def _has_left(
        self,
        name: str,
        member: _Member,
        wanted: dict[str, tuple[Spelling, Resource]],
        catalog: Catalog,
        crds: Informer,
    ) -> bool:
        informer = member.informer
        if informer.status.state is State.ABSENT:
            # If discovery lists the kind, it is back or the listing is old: the informer will find out.
            return name not in wanted
        if name in wanted:
            return False
        crd = crds._indexer.get(name)
        if crd is not None and not self._choice.selects(crd):
            return True
        if not catalog.knows(informer.resource.group):
            return False
        # Discovery alone may be wrong, as while a server starts. The kind's own answer settles it.
        if member.asked_at < catalog.read_at:
            member.asked_at = catalog.read_at
            informer._reconnect()
        return not informer.synced

    def _add(self, name: str, spelling: Spelling, resource: Resource) -> None:
        request = self._request
        if not resource.namespaced and request.selection.namespaces is not None:
            if not self._choice.listed:
                return
            request = replace(request, selection=replace(request.selection, namespaces=None))
        informer = self._pool.acquire(spelling, resource, request)
        informer._state_changes.add(self._bell.ring)
        self._members = {**self._members, name: _Member(informer)}

    def _retire(self, name: str) -> None:
        member = self._members[name]
        if member.followed:
            member.informer._indexer.unfollow(self._indexer.apply)
            member.followed = False
            for key in [key for key in self._children if key[0] == name]:
                self._ending[key] = self._children.pop(key)
                self._ending[key].end()

    def _drop(self, name: str) -> None:
        self._retire(name)
        informer = self._members[name].informer
        self._members = {other: each for other, each in self._members.items() if other != name}
        informer._state_changes.remove(self._bell.ring)
        self._pool.release(informer)

    def _start_children(self) -> None:
        self._ending = {key: child for key, child in self._ending.items() if child.is_running()}
        for number, setup in enumerate(self._setups):
            for name, member in self._members.items():
                if member.followed and (name, number) not in self._children:
                    before = self._ending.pop((name, number), None)
                    self._children[name, number] = Child(
                        self._pool, member.informer, setup, before, self._cancel
                    )

    def _wind_up(self) -> None:
        informers = [member.informer for member in self._members.values()]
        for name in self._members:
            self._drop(name)
        for child in self._ending.values():
            child.join()
        for informer in informers:
            if informer._stopped:
                Stopping(informer)._join()

    def _catch_up(self) -> Callable[[], bool]:
        tickets = {name: each.informer._catch_up() for name, each in self._members.items()}
        return lambda: all(
            done() or name in self._skipped or name not in self._members for name, done in tickets.items()
        )

    def _informers(self) -> builtins.list[Informer]:
        return [each.informer for each in self._members.values() if each.followed]

    def _describe(self) -> str:
        return str(self._choice)

    def _why_behind(self) -> str:
        monitor = self._monitor
        if monitor is not None and monitor.error is not None:
            return f"discovery fails: {monitor.error}"
        if monitor is not None and self._choice.crd_selector is not None and not monitor.crds.synced:
            return f"the CRDs cannot be read: {monitor.crds._why_behind()}"
        for name, member in self._members.items():
            if name not in self._skipped and member.informer.status.state is not State.WATCHING:
                return f"{name}: {member.informer._why_behind()}"
        return "the server has not answered yet"

    def _begin_stop(self) -> None:
        super()._begin_stop()  # first, or the handlers would see every object leave
        self._cancel.cancel()
        self._bell.ring()

    def _is_running(self) -> bool:
        return is_alive(self._thread) or super()._is_running()


def _is_skipped(informer: Informer, catalog: Catalog) -> bool:
    """Whether a kind has a fault of its own, as against a hiccup or an outage of the whole server."""
    for reflector in informer._reflectors.values():
        error, faults = reflector.last_error, reflector.faults
        if isinstance(error, Forbidden):
            return True
        if error is not None and faults.count > 1:
            refused = isinstance(error, ApiError) and error.status != 429
            if refused or catalog.read_at > faults.since:
                return True
    return False
