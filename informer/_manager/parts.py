"""Parts: what a process is made of, sorted by kind, and what keeps it from being ready."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, TypeAlias

from informer._controller.controller import Controller, engine_of
from informer._delivery.cache import AnyCache
from informer._delivery.listener import Listener
from informer._delivery.stream import DeltaStream
from informer._delivery.subscription import Subscription
from informer._delivery.view import CacheView
from informer._election.candidate import Candidate
from informer._election.elector import LeaderElector
from informer._election.shards.sharder import Sharder
from informer._election.shards.shards import Shards
from informer._informers.factory import InformerFactory
from informer._informers.informer import Informer
from informer._runtime.fronts import inner
from informer._watch.status import State

Part: TypeAlias = AbstractContextManager[Any] | AbstractAsyncContextManager[Any] | Informer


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
        self.factories = [inner(part) for part in parts if isinstance(part, InformerFactory)]
        leaders = (*parts, *(engine.leader for engine in self.engines))
        self.electors = list(dict.fromkeys(each for each in leaders if isinstance(each, LeaderElector)))
        self.shards = list(dict.fromkeys(each for each in leaders if isinstance(each, Shards)))
        self._named_caches: list[AnyCache] = [inner(part) for part in parts if isinstance(part, CacheView)]
        self._listeners: list[Listener] = [
            inner(each) for each in parts if isinstance(each, Subscription | DeltaStream)
        ]

    def candidacies(self) -> list[Candidate | Sharder]:
        return [*map(inner, self.electors), *map(inner, self.shards)]

    def caches(self) -> list[AnyCache]:
        """Not those that the program has stopped itself."""
        caches = [*self._named_caches, *(cache for each in self.factories for cache in each.caches())]
        caches += [cache for engine in self.engines for cache in engine.caches()]
        return [cache for cache in dict.fromkeys(caches) if not cache.stopped or cache.error]

    def problems(self) -> list[str]:
        """An outage is none: a restart would not bring the API server back, and would cost the warm cache."""
        found = [f"{each!r} is stopped" for each in self.factories if each.pool.closed]
        for cache in self.caches():
            if cache.stopped or any(each.state is State.STOPPED for each in cache.statuses()):
                found.append(f"stopped: {cache.scope.describe()}: {cache.why_behind()}")
            elif not cache.store.synced:
                found.append(f"not synced: {cache.scope.describe()}")
        for engine in self.engines:
            if engine.error is not None or not engine.started:
                found.append(f"the controller {engine.name} is not running: {engine.error or 'not started'}")
        found += [f"{each!r} has ended: {each.error}" for each in self._listeners if each.error is not None]
        return found + [problem for each in self.candidacies() if (problem := each.problem())]
