"""What every InformerSet does, whether its members are the kinds of one cluster or the clusters of a Fleet.

1. The set's MemberLoop starts an InformerMember for each new kind or cluster. The member takes a reference
   that keeps a factory's informer running.
2. Once that informer has listed, the member copies its objects and its later changes into the set's own
   store. The Objects themselves are shared. The set's indexes and handlers are on its own store, so they do
   not affect other users of the informer.
3. The contexts of `for_each` are started for the members that are being copied.
4. When a member leaves, its contexts are ended, its objects are removed, and its reference is released.

There is no lock. Only the MemberLoop's thread changes a SetScope or an InformerMember.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

from informer._cache.catch_up import AwaitedWrite, CatchUpRequest, DoneCheck
from informer._cache.indexer import Indexer
from informer._cache.reflector_state import ReflectorStatus
from informer._cache.shared_cache import AnyCache, SharedCache, StalePart
from informer._informers.for_each import ForEach, Setup
from informer._informers.informer import Informer
from informer._informers.members import MemberLoop
from informer._informers.pool import InformerPool
from informer._model.delta import Cause
from informer._runtime.runnable import join


class InformerMember:
    """One kind or cluster of an InformerSet. It copies the objects of one informer into the set's store."""

    def __init__(self, name: str, pool: InformerPool, informer: Informer, scope: SetScope[Any]) -> None:
        """The caller has acquired `informer` from `pool`. The member releases it when it leaves `scope`."""
        self.name = name
        self.pool = pool
        self.informer = informer
        self.source = informer._cache
        self.is_copying = False  # The informer's objects are in the set's store.
        self._scope = scope
        self._cache = scope.cache
        self.source.changes.add(self._cache.changes.notify)
        self.source.state_changes.add(self._on_state_change)

    def _on_state_change(self) -> None:
        self._scope.loop.wake()
        self._cache.note_state()

    def start_copying(self) -> None:
        self.source.store.copy_to(self._cache.store)
        self.is_copying = True

    def stop_copying(self) -> None:
        if self.is_copying:
            self.source.store.stop_copying_to(self._cache.store)
            self.is_copying = False

    def has_list(self) -> bool:
        """Whether the informer has stored a list of its kind.

        `synced` alone does not tell, because an informer whose kind is not installed is synced too.
        """
        return self.source.store.synced and all(each.resource_version is not None for each in self.statuses())

    def stale_parts(self, *, is_skipped: bool) -> list[StalePart]:
        """Return the parts of this member that may be behind the server.

        If the member's objects are missing from the InformerSet, the whole member is one such part.

        A member that has just joined is not stale while its first list is going well.
        """
        parts = self.source.scope.stale_parts()
        if self.is_copying or self.is_absent() or not (parts or is_skipped or self.has_list()):
            return parts
        return [StalePart(self.source.scope.name, None, None, self.source.why_behind())]

    # The methods of a Member

    def is_listed(self) -> bool:
        return self.is_copying

    def is_absent(self) -> bool:
        return self.source.scope.is_absent()

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        source_matches = self.source.catch_up(request)
        return lambda: self.is_listed() and source_matches()

    def has_seen(self, write: AwaitedWrite, store: Indexer) -> bool:
        is_copied = self.is_copying or self.is_absent()
        return self.source.has_seen(write, store) and is_copied

    def statuses(self) -> list[ReflectorStatus]:
        return self.source.statuses(skipped=False)

    def retire(self, cause: Cause) -> None:
        self.source.changes.remove(self._cache.changes.notify)
        self.source.state_changes.remove(self._on_state_change)
        self._scope.contexts.end(self.name, gone=self.is_absent())
        self._cache.rights.include(self.source.rights)
        self._cache.rights.look_up_kinds_in(self.source.rights)
        self.stop_copying()
        self.pool.release(self.informer)
        # The name by which the caller asked for this kind may now match a kind of another group.
        self._scope.loop.wake()

    def begin_stop(self) -> None:
        """Do nothing, because the informer is shared. The InformerSet releases it when the set stops."""

    def is_running(self) -> bool:
        return False


M = TypeVar("M", bound=InformerMember)


class SetScope(Generic[M]):
    """The base of the Scope of an InformerSet. A subclass decides which members the set has."""

    cache: SharedCache[Any]

    def __init__(self, loop: MemberLoop[Any]) -> None:
        self.loop = loop
        self.contexts = ForEach(loop.stopping)

    @property
    def members(self) -> Mapping[str, M]:
        return cast("Mapping[str, M]", self.cache.members)

    def informers(self) -> list[Informer]:
        """Return the informers whose objects are in the InformerSet now."""
        return [each.informer for each in self.members.values() if each.is_copying]

    def unreadable(self) -> dict[str, str]:
        """Return the reason for each member that cannot be read in full, for `InformerSet.skipped`.

        A member that has skipped one of its namespaces is included, although the set still waits for it.
        """
        reasons = {str(name): reason for name, reason in self.cache.skipped.items()}
        for name, member in self.members.items():
            for namespace, reason in member.source.skipped.items():
                reasons.setdefault(name, f'the namespace "{namespace}" is skipped: {reason}')
        return reasons

    def for_each(self, setup: Setup, loop: asyncio.AbstractEventLoop | None) -> None:
        self.contexts.add(setup, loop)
        self.loop.wake()

    def after_pass(self) -> None:
        """Begin copying each newly listed member into the InformerSet, and start its `for_each` contexts.

        If a member's kind has been uninstalled, end the contexts and remove the objects.
        """
        for name, member in self.members.items():
            if member.is_absent():
                self.contexts.end(name, gone=True)
                member.stop_copying()
            elif not member.is_copying and member.has_list():
                member.start_copying()
        self.cache.note_state()
        self.contexts.forget_ended()
        for name, member in self.members.items():
            if member.is_copying:
                self.contexts.start_missing(name, member.pool, member.informer)

    def clean_up(self) -> None:
        """Remove every member, and wait for the `for_each` contexts and the informers that this stops."""
        sources = [member.source for member in self.members.values()]
        self.cache.remove(dict.fromkeys(self.members, Cause.FILTER))
        self.contexts.join()
        for source in sources:
            if source.stopped:
                join(source)

    # The methods of a Scope

    def statuses(self) -> list[ReflectorStatus]:
        return []

    def origins(self) -> list[AnyCache]:
        return [each._cache for each in self.informers()]

    def begin_stop(self) -> None:
        self.loop.begin_stop()

    def is_running(self) -> bool:
        # The InformerSet's thread waits for the `for_each` contexts to exit. So a context that stops its own
        # set must not wait for that thread, or neither would ever end.
        return not self.contexts.is_current_thread() and self.loop.is_running()
