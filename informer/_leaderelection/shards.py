"""Shards: the public front of a Sharder.

A few threads that make a replica's requests side by side.

One after another, the renewals of 256 shards could take longer than a Term lasts: on a distant server, or
beside workers that compute and so keep the interpreter to themselves.

Driver: gives a Replica its threads and its two watches, from one start() to stop().

Sharder: what stands behind Shards, through all its starts and stops.

_lock guards `driver`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Literal

from informer._cache.reflector_context import CacheSpec, ServedKind, Settings
from informer._cache.shared_cache import AnyCache
from informer._client.client import ApiClient, Client, as_client
from informer._informers.one_kind import OneKind
from informer._leaderelection import shard_leases
from informer._leaderelection.candidate import TIME_TO_RELEASE, check_candidacy
from informer._leaderelection.lease import LEASES
from informer._leaderelection.membership import LeaseView
from informer._leaderelection.replica import DeletesOwed, Replica
from informer._leaderelection.shard_leases import ShardsConfig
from informer._model import validation
from informer._model.body import Body, as_object
from informer._model.delta import DELETED, Delta
from informer._model.errors import Forbidden, InformerError
from informer._model.object import Object
from informer._model.resource import ResourceName
from informer._model.selectors import Selection
from informer._model.validation import check_namespace
from informer._runtime import clock, fork
from informer._runtime.leadership import Sharding, elector_is_missing
from informer._runtime.log import log
from informer._runtime.runnable import STOP_TIMEOUT, Startable, interrupts_deferred, join, may_block
from informer._runtime.term import ShardTerm, Term
from informer._runtime.threads import Executor, LibraryThread, log_executor, this_thread
from informer._runtime.waiting import Wakeup

_THREADS = 4


def _run_all(executor: Executor, jobs: Sequence[Callable[[], None]]) -> None:
    """Run the jobs side by side. If any raises, the first error is raised once all have ended."""
    futures = [executor.submit_or_run(job) for job in jobs]
    for future in futures:
        future.wait().block()
    for future in futures:
        future.result()


class Driver:
    def __init__(
        self, config: ShardsConfig, announce: Callable[[], object], owed: DeletesOwed, before: Driver | None
    ) -> None:
        """Starts at once, but takes part only when the one `before` it is over."""
        self.has_tried = False
        self._config = config
        self._announce = announce
        self._before = before
        self._wakeup = Wakeup()
        self._watches: list[AnyCache] = []
        self._has_warned_of_the_watch = False
        with ExitStack() as held:
            executor = Executor(
                f"shard Leases {config.name}", _THREADS, idle_seconds=3600, must_not_block=True
            )
            held.callback(join, config.client.transport)
            held.callback(config.client.transport.begin_stop)
            held.callback(executor.close)
            held.callback(self._stop_watching)
            executor.start_threads()
            self.replica = Replica(
                config, functools.partial(_run_all, executor), self._wakeup.wake, announce, owed
            )
            # A LeaderElector may have made the Lease of that name, and then it has no label.
            self._watch(Selection.of(config.namespace, None, {"metadata.name": config.name}))
            self._watch(Selection.of(config.namespace, shard_leases.group_selector(config.name), None))
            taken_over = held.pop_all()
            try:
                self._thread = LibraryThread(
                    f"shards {config.name}", lambda: self._run(taken_over), self._died, must_not_block=True
                )
            except BaseException:
                taken_over.close()
                raise

    def is_running(self) -> bool:
        return self._thread.is_running() or log_executor.is_ending()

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
            self._wakeup.wait_until(due)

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


class Sharder(Sharding):
    def __init__(self, config: ShardsConfig) -> None:
        super().__init__(config.count)
        self._given = config
        self.config = config.with_identity()
        self.driver: Driver | None = None
        self.expects_start = False  # run() will start it
        self._has_warned = False
        self._forked: Exception | None = None
        self._lock = fork.lock()
        fork.register(self)

    def __repr__(self) -> str:
        return f"<Shards {self.config.key} as {self.config.identity}>"

    def after_fork(self) -> None:
        driver, self.driver, self.config = self.driver, None, self._given.with_identity()
        if driver is not None:
            self._forked = InformerError(
                "this process was forked, and the shards are held only in the parent"
            )
            for term in driver.replica.terms.values():
                term.end()

    def terms(self) -> Mapping[int, ShardTerm]:
        driver = self.driver
        return {} if driver is None else driver.replica.terms

    def shard_of(self, key: str) -> int:
        return shard_leases.shard_of(key, self.config.count, self.config.by)

    def held(self) -> frozenset[int]:
        return frozenset(shard for shard, term in self.terms().items() if term.active)

    def members(self) -> list[str]:
        driver = self.driver
        return [] if driver is None else list(driver.replica.members)

    def last_error(self) -> Exception | None:
        driver = self.driver
        return self._forked if driver is None else driver.replica.trouble.error

    def failure(self) -> Exception | None:
        """Why it has stopped unasked."""
        driver = self.driver
        return None if driver is None else driver.replica.trouble.death

    def problem(self) -> str | None:
        key, driver = self.config.key, self.driver
        if driver is None:
            return f"the shards of the Lease {key} are not running: {self._forked or 'not started'}"
        trouble = driver.replica.trouble
        if (problem := trouble.problem()) is not None or driver.replica.has_rights:
            return problem
        cause = "" if (error := trouble.error) is None else f": {error}{trouble.remedy(error)}"
        return f"the rights to the Leases of {key} are not proved yet{cause}"

    def is_starting(self) -> bool:
        driver = self.driver
        return driver is not None and not driver.has_tried

    def has_tried(self) -> bool:
        driver = self.driver
        return driver is not None and driver.has_tried

    def is_forgotten(self) -> bool:
        """Whether it has never been started, and no run() is about to start it."""
        return self.driver is None and not self.expects_start

    def warn_if_not_started(self) -> None:
        if self.is_forgotten():
            elector_is_missing.notify()
        if self.is_forgotten() and not self._has_warned:
            self._has_warned = True
            log.warning(
                "something waits for Shards that have not been started, and can do no work until they are; "
                "use `with shards:` or shards.start(), or pass them to run()",
                lease=self.config.key,
            )

    def start(self) -> None:
        with self._lock:
            if self.driver is None or self.driver.replica.stop_by is not None:
                self.driver = Driver(self.config, self._announce, self._deletes_owed, self.driver)

    def begin_stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        with self._lock:
            driver = self.driver
        if driver is not None:
            driver.replica.begin_stop(clock.after(timeout))

    def is_running(self) -> bool:
        with self._lock:
            driver = self.driver
        return driver is not None and driver.is_running()

    def _deletes_owed(self, shard: int) -> set[Hashable]:
        return {(debtor, each) for debtor in self.pending_deletes.copy() for each in debtor(shard)}

    def _announce(self) -> None:
        with self._lock:  # waits for start() to have noted the driver that is calling
            pass
        self.changes.notify()


class Shards(Startable):
    """Spreads the keys over all replicas. Pass it as `leader=` in place of a LeaderElector. `with` starts it.

    A key belongs to one of `count` shards, by a hash of the key or, with `by="namespace"`, of its namespace.
    Each shard is a Lease, under the rules and timings of `LeaderElector`, and replicas hold even shares.
    """

    _candidate: Sharder

    def __init__(
        self,
        name: str,
        *,
        count: int = 16,
        by: Literal["key", "namespace"] = "key",
        namespace: str | None = None,
        identity: str | None = None,
        client: Client | ApiClient | None = None,
        lease_duration: float = 15,
        renew_deadline: float = 10,
        retry_period: float = 2,
    ) -> None:
        check_candidacy(name, identity, lease_duration, renew_deadline, retry_period)
        if len(name) > shard_leases.LONGEST_NAME:
            raise ValueError(
                f"the name has {len(name)} characters, which leaves no room for the suffixes of its Leases: "
                f"use at most {shard_leases.LONGEST_NAME}"
            )
        if validation.count("count", count) > shard_leases.MOST_SHARDS:
            raise ValueError(f"count must be at most {shard_leases.MOST_SHARDS}, not {count}")
        if by not in ("key", "namespace"):
            raise ValueError(f"by is 'key' or 'namespace', not {by!r}")
        api = as_client(client)
        config = ShardsConfig(
            api._rest.sibling(for_leases=True),
            check_namespace(api.namespace if namespace is None else namespace),
            name,
            identity or "",
            lease_duration,
            renew_deadline,
            retry_period,
            count,
            by,
        )
        self._candidate = Sharder(config)
        super().__init__(self._candidate)

    @property
    def identity(self) -> str:
        """What this replica writes as the holder."""
        return self._candidate.config.identity

    @property
    def held(self) -> frozenset[int]:
        """The shards whose Terms are active here. It shrinks on time even while a request hangs."""
        return self._candidate.held()

    @property
    def members(self) -> list[str]:
        """The identities of the replicas that share the work, sorted. Empty while standing by."""
        return self._candidate.members()

    @property
    def last_error(self) -> Exception | None:
        """Why its last try to read, take or renew the Leases failed. None if that worked."""
        return self._candidate.last_error()

    def shard_of(self, key_or_obj: str | Body) -> int:
        """The shard of a key such as "namespace/name", or of an object. It is the same in every replica."""
        return self._candidate.shard_of(_key_of(key_or_obj))

    def term_of(self, key_or_obj: str | Body) -> Term | None:
        """The Term in which this replica holds the shard of that key or object, or None."""
        term = self._candidate.terms().get(self._candidate.shard_of(_key_of(key_or_obj)))
        return term if term is not None and term.active else None

    def start(self) -> None:
        """Join the other replicas, in the background. After `stop()` it can be started again."""
        with interrupts_deferred():
            self._candidate.start()

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more work, and hand over each shard as soon as what runs in it has finished.

        A shard whose work outlasts `timeout` is left to expire.
        """
        validation.optional_seconds("timeout", timeout, zero=True)
        with interrupts_deferred():
            self._candidate.begin_stop(timeout)
        if may_block():
            join(self._candidate, None if timeout is None else timeout + TIME_TO_RELEASE)
        else:
            this_thread.unawaited_stops.add(self._candidate)

    def __repr__(self) -> str:
        return repr(self._candidate)


def _key_of(key_or_obj: str | Body) -> str:
    if key := key_or_obj if isinstance(key_or_obj, str) else as_object(key_or_obj).key:
        return key
    raise ValueError("pass a key such as 'namespace/name', or an object that has a name")
