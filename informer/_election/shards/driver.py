"""Driver: gives a Replica its threads and its two watches, from one start() to stop()."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack

from informer._delivery.cache import AnyCache
from informer._election.lease import LEASES
from informer._election.shards import formats
from informer._election.shards.crew import Crew
from informer._election.shards.replica import DeletesOwed, Replica
from informer._election.shards.settings import ShardsConfig
from informer._election.shards.view import LeaseView
from informer._informers.one_kind import OneKind
from informer._model.delta import DELETED, Delta
from informer._model.errors import Forbidden
from informer._model.object import Object
from informer._model.resource import ResourceName
from informer._model.selection import Selection
from informer._runtime import clock
from informer._runtime.log import log
from informer._runtime.stopping import join
from informer._runtime.threads import OwnThread, log_sideline
from informer._runtime.waiting import Bell
from informer._watch.options import CacheSpec, Settings
from informer._watch.served_kind import ServedKind


class Driver:
    def __init__(
        self, config: ShardsConfig, announce: Callable[[], object], owed: DeletesOwed, before: Driver | None
    ) -> None:
        """Starts at once, but takes part only when the one `before` it is over."""
        self.has_tried = False
        self._config = config
        self._announce = announce
        self._before = before
        self._bell = Bell()
        self._watches: list[AnyCache] = []
        self._has_warned_of_the_watch = False
        with ExitStack() as held:
            crew = Crew(f"shard Leases {config.name}")
            held.callback(join, config.client.transport)
            held.callback(config.client.transport.begin_stop)
            held.callback(crew.close)
            held.callback(self._stop_watching)
            self.replica = Replica(config, crew.run_all, self._bell.ring, announce, owed)
            # A LeaderElector may have made the Lease of that name, and then it has no label.
            self._watch(Selection.of(config.namespace, None, {"metadata.name": config.name}))
            self._watch(Selection.of(config.namespace, formats.group_selector(config.name), None))
            taken_over = held.pop_all()
            try:
                self._thread = OwnThread(
                    f"shards {config.name}", lambda: self._run(taken_over), self._died, cannot_wait=True
                )
            except BaseException:
                taken_over.close()
                raise

    def is_running(self) -> bool:
        return self._thread.is_running() or log_sideline.is_ending()

    def join(self) -> None:
        self._thread.join()

    def _watch(self, selection: Selection) -> None:
        kind = ServedKind(ResourceName.of(LEASES), LEASES)
        cache = OneKind(Settings(self._config.client), kind, CacheSpec(selection), None).cache
        self._watches.append(cache)
        cache.store.swap_sink(None, _Relay(self.replica.view))

    def _stop_watching(self) -> None:
        for cache in self._watches:
            cache.begin_stop()
        for cache in self._watches:
            join(cache)

    def _died(self, error: Exception) -> None:
        self.replica.trouble.died(error)
        self.replica.begin_stop(clock.now())

    def _run(self, held: ExitStack) -> None:
        with held:
            try:
                if self._before is not None:
                    self._before.join()
                    self._before = None
                self._take_turns()
            except BaseException:
                self.replica.leave_now()
                raise
            finally:
                self.has_tried = True
                self.replica.end_terms()

    def _take_turns(self) -> None:
        while True:
            due = self.replica.turn()
            if self.replica.is_over:
                return
            if not self.has_tried:
                self.has_tried = True
                self._announce()
            self._warn_if_the_watch_is_refused()
            self._bell.wait_until(due)

    def _warn_if_the_watch_is_refused(self) -> None:
        if self._has_warned_of_the_watch or not self.replica.has_rights:
            return
        if isinstance(error := self._watches[-1].status().last_error, Forbidden):
            self._has_warned_of_the_watch = True
            log.warning(
                "the shards' Leases cannot be watched, so they are polled and handovers are slow",
                lease=self._config.key,
                remedy=self.replica.trouble.remedy(error).removeprefix(". "),
            )


class _Relay:
    """A Sink that passes what a watch brings to the replica."""

    def __init__(self, view: LeaseView) -> None:
        self._view = view

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        for obj in objects.values():
            self._view.hear(obj.to_dict(), gone=False)

    def put(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._view.hear(delta.object.to_dict(), gone=delta.type is DELETED)

    def wake(self) -> None:
        pass
