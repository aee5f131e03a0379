"""Sharder: what stands behind Shards, through all its starts and stops.

_lock guards `driver`.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from informer._election.shards import formats
from informer._election.shards.driver import Driver
from informer._election.shards.settings import ShardsConfig
from informer._model.errors import InformerError
from informer._runtime import clock, fork
from informer._runtime.log import log
from informer._runtime.stopping import STOP_TIMEOUT
from informer._runtime.term import Sharding, ShardTerm, elector_is_missing
from informer._runtime.waiting import Notifier


class Sharder(Sharding):
    def __init__(self, config: ShardsConfig) -> None:
        self._given = config
        self.config = config.with_identity()
        self.driver: Driver | None = None
        self.changes = Notifier()
        self.debtors = {}
        self.expects_start = False  # run() will start it
        self._has_warned = False
        self._forked: Exception | None = None
        self._lock = fork.lock()
        fork.tell(self)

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
        return formats.shard_of(key, self.config.count, self.config.by)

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
        return {(debtor, each) for debtor in self.debtors.copy() for each in debtor(shard)}

    def _announce(self) -> None:
        with self._lock:  # waits for start() to have noted the driver that is calling
            pass
        self.changes.notify()
