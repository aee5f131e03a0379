"""Parts: the arguments of `run()`, sorted by kind. It tells which of them are not ready, or have failed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, TypeAlias

from informer._cache.listener import Listener
from informer._cache.reflector_state import ReflectorStatus, State, explain_all
from informer._cache.shared_cache import AnyCache
from informer._cache.stream import DeltaStream
from informer._cache.subscription import Subscription
from informer._cache.view import CacheView
from informer._controller.controller import Controller, engine_of
from informer._controller.engine import Engine, running_engines
from informer._informers.clusters import ManyClusters
from informer._informers.factory import InformerFactory
from informer._informers.fleet import Fleet
from informer._informers.informer import Informer
from informer._informers.pool import InformerPool
from informer._leaderelection.candidate import Candidate
from informer._leaderelection.elector import LeaderElector
from informer._leaderelection.shards import Shards
from informer._model.errors import InformerError, SyncError

Part: TypeAlias = AbstractContextManager[Any] | AbstractAsyncContextManager[Any] | Informer
Leader: TypeAlias = LeaderElector | Shards


class Parts:
    def __init__(self, caller: str, parts: tuple[Part, ...]) -> None:
        if not parts:
            raise ValueError(f"name the parts to run, such as {caller}(factory, controller, elector)")
        for part in parts:
            if not isinstance(part, AbstractContextManager | AbstractAsyncContextManager | Informer):
                raise TypeError(
                    f"{caller} takes factories, controllers, electors and context managers, not {part!r}"
                )
        self.engines = [engine_of(part) for part in parts if isinstance(part, Controller)]
        self.factories = [part._pool for part in parts if isinstance(part, InformerFactory)]
        self.fleets = [part._pool for part in parts if isinstance(part, Fleet)]
        leaders = (*parts, *(engine.leader for engine in self.engines))
        self.electors = list(dict.fromkeys(each for each in leaders if isinstance(each, LeaderElector)))
        self.shards = list(dict.fromkeys(each for each in leaders if isinstance(each, Shards)))
        self._named_caches: list[AnyCache] = [part._cache for part in parts if isinstance(part, CacheView)]
        self.listeners: list[Listener] = [
            each._listener for each in parts if isinstance(each, Subscription | DeltaStream)
        ]

    def leaders(self) -> list[Leader]:
        return [*self.electors, *self.shards]

    def candidates(self) -> list[Candidate]:
        return [leader._candidate for leader in self.leaders()]

    def add_leader(self, leader: Leader) -> None:
        """Add an elector or Shards. The list is replaced whole, as probes read it on other threads."""
        if isinstance(leader, Shards):
            self.shards = [*self.shards, leader]
        else:
            self.electors = [*self.electors, leader]

    def awaited_leaders(self) -> list[Leader]:
        """The electors and Shards that any handler, stream or controller on these parts' caches waits for."""
        caches = self._all_caches()
        subscribers = (each for cache in caches for each in cache.subscribers())
        listeners = (each for each in subscribers if isinstance(each, Listener) and not each.closed)
        engines = (each for each in running_engines() if each.cache in caches)
        return _leaders_among([*(each.leader for each in listeners), *(each.leader for each in engines)])

    def _all_caches(self) -> dict[AnyCache, None]:
        """`caches()`, and also the caches of the listeners and of the informers inside each InformerSet."""
        caches = [*self.caches(), *(each.cache for each in self.listeners if not each.closed)]
        return dict.fromkeys([*caches, *(origin for cache in caches for origin in cache.scope.origins())])

    def failures(self) -> Iterator[InformerError]:
        """An error for each controller, elector, handler and stream that has stopped by itself."""
        for engine in self.engines:
            if (cause := _why_failed(engine)) is not None:
                yield _stopped(f"the controller {engine.name}", cause)
        of_listeners = _leaders_among(each.leader for each in self.listeners if not each.closed)
        for candidate in (*self.candidates(), *(leader._candidate for leader in of_listeners)):
            if (cause := candidate.error) is not None:
                yield _stopped(repr(candidate), cause)
        for listener in self.listeners:
            if listener.error is not None:
                yield _stopped(repr(listener), listener.error)

    def cache_failures(self) -> Iterator[InformerError]:
        """An error for each informer and InformerSet that has stopped without being asked to.

        This looks at every watch, so it is slow with many namespaces or kinds.
        """
        for cache in self._all_caches():
            died = (each.error for each in cache.statuses() if each.state is State.STOPPED)
            if (cause := cache.error or next(died, None)) is not None:
                yield _stopped(f"the informer of {cache.scope.describe()}", cause, SyncError)

    def caches(self) -> list[AnyCache]:
        """The caches of the informers, factories, fleets and controllers, unless the program stopped them."""
        caches = [*self._named_caches, *(cache for each in self.factories for cache in each.caches())]
        caches += [cache for each in self.fleets for cache in each.caches()]
        caches += [cache for engine in self.engines for cache in engine.caches()]
        return [cache for cache in dict.fromkeys(caches) if not cache.stopped or cache.error]

    def cluster_pools(self) -> list[InformerPool]:
        """The pool of each cluster that is in one of the fleets now."""
        return [pool for fleet in self.fleets for pool in fleet.pools().values()]

    def cluster_caches(self) -> list[AnyCache]:
        """The caches of the fleets' single clusters, including the clusters that have never been read.

        They are kept apart from `caches()`, so that one cluster holds up neither run() nor /readyz.
        """
        scopes = [cache.scope for cache in self.caches() if isinstance(cache.scope, ManyClusters)]
        caches: list[AnyCache] = [member.source for scope in scopes for member in scope.members.values()]
        caches += [cache for pool in self.cluster_pools() for cache in pool.caches()]
        return [cache for cache in caches if not cache.stopped or cache.error]

    def problems(self) -> list[str]:
        """A sentence for each part that keeps the process from being ready.

        An outage of the API server does not count, because every replica would see the outage, and the cache
        can still be read. A lasting 401 or 403 does count, unless the cache has skipped the part that has it.
        """
        found = [f"{each!r} is stopped" for each in self.factories if each.closed]
        found += [f"{each!r} is stopped" for each in self.fleets if each.closed]
        for cache in self.caches():
            if cache.stopped or any(each.state is State.STOPPED for each in cache.statuses()):
                found.append(f"stopped: {cache.scope.describe()}: {cache.why_behind()}")
            elif refused := _lasting_refusals(cache):
                state = "refused" if cache.store.synced else "not synced"
                found.append(f"{state}: {cache.scope.describe()}: {explain_all(refused, cache.scope.name)}")
            elif not cache.store.synced:
                found.append(f"not synced: {cache.scope.describe()}")
        for engine in self.engines:
            if engine.error is not None or not engine.started:
                found.append(f"the controller {engine.name} is not running: {engine.error or 'not started'}")
        found += [f"{each!r} has ended: {each.error}" for each in self.listeners if each.error is not None]
        return found + [problem for each in self.candidates() if (problem := each.problem())]


def _lasting_refusals(cache: AnyCache) -> list[ReflectorStatus]:
    # A fleet skips a cluster whose requests keep being refused, but only a moment after `is_refused` turns
    # true. Ignore a fleet's refusals here, or /readyz would fail during that moment.
    if isinstance(cache.scope, ManyClusters):
        return []
    return [each for each in cache.statuses(skipped=False) if each.is_refused]


def _leaders_among(candidates: Iterable[object]) -> list[Leader]:
    return list(dict.fromkeys(each for each in candidates if isinstance(each, LeaderElector | Shards)))


def _why_failed(engine: Engine) -> Exception | None:
    """Why a controller has stopped, or is about to stop, without being asked to. Otherwise None.

    An informer of the controller that was stopped counts as a cause. That is checked here because the Engine
    notices a stopped informer only once the controller has started, and then a moment late.
    """
    removed = [cache for cache in engine.caches() if cache.stopped and not cache.factory_is_stopped]
    if engine.stopped or not removed:
        return engine.error
    return removed[0].error or SyncError(f"{removed[0]!r} was stopped")


def _stopped(part: str, cause: Exception, kind: type[InformerError] = InformerError) -> InformerError:
    error = (SyncError if isinstance(cause, SyncError) else kind)(f"{part} has stopped unasked: {cause}")
    error.__cause__ = cause
    return error
