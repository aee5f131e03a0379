"""What LeaderElector and Shards have in common. Each of the two adds its own protocol to these classes.

    LeaseHolder   the base of the two public classes
    Candidate     the state behind a LeaseHolder, which lasts through any number of starts and stops
    Campaign      one run of a Candidate, from a start to a stop, on a thread of its own
    LeaseErrors   what has gone wrong in a Campaign

A Campaign goes through these steps:

1. `start()` opens the watches on the Leases, and starts the thread. If that fails, it closes them again.
2. The thread waits for the Candidate's previous Campaign to end.
3. It runs the protocol until `begin_stop()` has been called and the running work has ended.
4. It ends every Term. If the protocol has raised, it then reports the error.
5. It releases the Leases under which no work runs, and closes the watches and the connections.

Candidate._lock guards changes of `campaign`. No user code runs under it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from typing import ClassVar

from informer._cache.reflector_context import CacheSpec, ServedKind, Settings
from informer._cache.shared_cache import AnyCache
from informer._client.rights import Feature, RightsRecord
from informer._informers.one_kind import OneKind
from informer._leaderelection.lease import LEASES, LeaseBody, LeaseConfig
from informer._model import validation
from informer._model.delta import DELETED, Delta
from informer._model.errors import ApiError, ConfigError, Forbidden, InformerError, NotFound
from informer._model.object import Object
from informer._model.resource import ResourceName
from informer._model.selectors import Selection
from informer._runtime import clock, fork
from informer._runtime.leadership import elector_is_missing
from informer._runtime.log import log
from informer._runtime.retry import LASTING_REFUSAL, Backoff, FailureTracker, drop_locals
from informer._runtime.runnable import (
    STOP_TIMEOUT,
    Startable,
    Stoppable,
    interrupts_deferred,
    join,
    may_block,
)
from informer._runtime.term import Term
from informer._runtime.threads import LibraryThread, endings, log_executor, report_death
from informer._runtime.waiting import Notifier, Wakeup

# stop() waits this much longer than its timeout, so that the Leases can be released after the work has ended.
_TIME_TO_RELEASE = 2.0


class IdentityInUse(ConfigError):
    """Another running process has been given the same identity as this one."""


class LeaseErrors:
    """The errors of one Campaign, for the log, `last_error` and /readyz. Only one thread reports errors."""

    def __init__(self, activity: str, config: LeaseConfig, needed_verbs: str) -> None:
        self.last: Exception | None = None  # None if the latest attempt succeeded
        self.fatal: Exception | None = None  # why the Campaign's thread has died
        self._config = config
        self._needed_verbs = needed_verbs
        self._failures = FailureTracker(activity, Backoff())
        self._refused_since: float | None = None

    def failed(self, error: Exception) -> None:
        is_refusal = isinstance(error, IdentityInUse) or (
            isinstance(error, ApiError) and 400 <= error.status < 500 and error.status not in (408, 429)
        )
        self.last, self._refused_since = error, (self._refused_since or clock.now()) if is_refusal else None
        fields = {"remedy": remedy} if (remedy := self.remedy(error)) else {}
        self._failures.failed(error, lease=self._config.key, **fields)
        drop_locals(error)

    def recovered(self) -> None:
        self.last = self._refused_since = None
        self._failures.recovered(lease=self._config.key)

    def problem(self) -> str | None:
        """A message for /readyz if the thread has died, or the requests keep being refused.

        An outage of the API server gives no message, because replacing this process would not help.
        """
        error, since = self.last, self._refused_since
        if self.fatal is not None or (since is not None and clock.now() - since >= LASTING_REFUSAL):
            return f"cannot use the Lease {self._config.key}: {self.with_remedy(error)}"
        return None

    def with_remedy(self, error: Exception | None) -> str:
        return f"{error}. {remedy}" if (remedy := self.remedy(error)) else str(error)

    def remedy(self, error: Exception | None) -> str | None:
        namespace = self._config.namespace
        if isinstance(error, Forbidden):
            return f'Grant this account {self._needed_verbs} on {LEASES} in "{namespace}".'
        if isinstance(error, NotFound):
            return f'Create the namespace "{namespace}", or name another.'
        return None


class _LeaseEvents:
    """Receives the contents and the changes of a cache of Leases, as a Sink of that cache's store.

    It calls `on_event(lease, is_deleted)` for each cached Lease, and then for each change.
    """

    def __init__(self, on_event: Callable[[LeaseBody, bool], object]) -> None:
        self._on_event = on_event

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        for obj in objects.values():
            self._on_event(obj.to_dict(), False)

    def put(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._on_event(delta.object.to_dict(), delta.type is DELETED)

    def wake(self) -> None:
        pass


class Campaign:
    """One run of a LeaderElector or of Shards, from a start to a stop. A subclass supplies the protocol."""

    thread_name: ClassVar[str]
    errors: LeaseErrors

    def __init__(self, config: LeaseConfig) -> None:
        self.stop_by: float | None = None  # A stop sets this to the moment until which it waits for work.
        self._config = config
        self._wakeup = Wakeup()  # The protocol sleeps on this between its steps.
        self._resources = ExitStack()  # The thread closes these as it ends.

    def start(self, previous: Campaign | None) -> None:
        name = f"{self.thread_name} {self._config.name}"
        try:
            self._resources.callback(_stop_and_join, self._config.client.transport)
            self._open()
            self._thread = LibraryThread(
                name, lambda: self._run(name, previous), self._on_death, must_not_block=True
            )
        except BaseException:
            self._resources.close()
            raise

    def begin_stop(self, timeout: float | None) -> None:
        """Admit no more work, and release the Leases once the running work has ended. This does not block."""
        if self.stop_by is None:
            self.stop_by = clock.after(timeout)
            self._on_stop(self.stop_by)

    def is_running(self) -> bool:
        return self._thread.is_running() or log_executor.is_ending()

    def _run(self, name: str, previous: Campaign | None) -> None:
        with self._resources:
            try:
                try:
                    if previous is not None:
                        previous._thread.join()  # noqa: SLF001 - another instance of this class
                    self._run_protocol()
                finally:
                    self._end_terms()
            except BaseException as error:
                report_death(name, error, self._on_death)
            self._release()

    def _on_death(self, error: Exception) -> None:
        self.errors.last = self.errors.fatal = error
        self.begin_stop(0)
        endings.notify()  # This wakes run(), which then stops the other parts of the process.

    def _watch(self, selection: Selection, on_event: Callable[[LeaseBody, bool], object]) -> AnyCache:
        """Watch the selected Leases until the Campaign ends. `on_event` must not block."""
        kind = ServedKind(ResourceName.of(LEASES), LEASES)
        cache = OneKind(Settings(self._config.client), kind, CacheSpec(selection), None).cache
        self._resources.callback(_stop_and_join, cache)
        cache.store.swap_sink(None, _LeaseEvents(on_event))
        return cache

    def _watch_main_lease(self, on_event: Callable[[LeaseBody, bool], object]) -> AnyCache:
        """Watch the Lease whose name the user gave to LeaderElector or Shards."""
        by_name = {"metadata.name": self._config.name}
        return self._watch(Selection.of(self._config.namespace, None, by_name), on_event)

    # What each protocol supplies

    @abstractmethod
    def terms(self) -> Mapping[int, Term]:
        """Return the Term of each shard that is held. A Term in the result may have expired.

        A LeaderElector counts as holding shard 0 while it leads.
        """

    @abstractmethod
    def _open(self) -> None:
        """Start the watches and the threads that the protocol needs, and add them to `_resources`."""

    @abstractmethod
    def _run_protocol(self) -> None:
        """Acquire and renew Leases. After a stop, return once the work has ended or `stop_by` has come."""

    @abstractmethod
    def _on_stop(self, stop_by: float) -> None:
        """Let no new leader-only work begin, and wake the thread that renews the Leases.

        Any thread may call this.
        """

    @abstractmethod
    def _end_terms(self) -> None:
        """End every Term that this replica holds."""

    @abstractmethod
    def _release(self) -> None:
        """Release the Leases under which no work runs. The others are left to expire."""


def _stop_and_join(part: Stoppable) -> None:
    part.begin_stop()
    join(part)


class Candidate:
    """The state behind a LeaderElector or Shards. Each start after a stop makes a new Campaign."""

    public_name: ClassVar[str]
    feature: ClassVar[Feature]
    not_running_message: ClassVar[str]  # The "{}" in this message stands for the key of the Lease.
    not_started_warning: ClassVar[str]

    def __init__(self, config: LeaseConfig) -> None:
        self.config = config.with_identity()
        self.campaign: Campaign | None = None  # the latest Campaign, which may have ended
        self.expects_start = False  # run() sets this when it is going to start the Candidate.
        self.changes = Notifier()  # This is notified when a Term begins or ends.
        self.rights = RightsRecord()
        self.rights.note(self.feature, name=config.name)
        self._given_config = config
        self._fork_error: Exception | None = None
        self._has_warned = False
        self._lock = fork.lock()
        fork.register(self)

    def __repr__(self) -> str:
        return f"<{self.public_name} {self.config.key} as {self.config.identity}>"

    @abstractmethod
    def _new_campaign(self) -> Campaign:
        """Make the Campaign that runs from one start to the next stop."""

    def start(self) -> None:
        with self._lock:
            if self.campaign is None or self.campaign.stop_by is not None:
                campaign = self._new_campaign()
                campaign.start(self.campaign)
                self.campaign = campaign

    def begin_stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        if (campaign := self._campaign_after_start()) is not None:
            campaign.begin_stop(timeout)

    def is_running(self) -> bool:
        campaign = self._campaign_after_start()
        return campaign is not None and campaign.is_running()

    def _campaign_after_start(self) -> Campaign | None:
        """The latest Campaign. If another thread is inside `start()`, this waits for that call to finish."""
        with self._lock:
            return self.campaign

    def after_fork(self) -> None:
        """End the inherited Terms, because only the parent renews the Leases.

        The child also gets a new identity, unless the program gave one.
        """
        campaign, self.campaign, self.config = self.campaign, None, self._given_config.with_identity()
        if campaign is not None:
            self._fork_error = InformerError("this process was forked, and only the parent holds the Leases")
            for term in campaign.terms().values():
                term.end()

    @property
    def error(self) -> Exception | None:
        """Why the Candidate has stopped without being asked to. It is None otherwise."""
        campaign = self.campaign
        return None if campaign is None else campaign.errors.fatal

    @property
    def last_error(self) -> Exception | None:
        campaign = self.campaign
        return self._fork_error if campaign is None else campaign.errors.last

    def problem(self) -> str | None:
        """Why the Candidate makes this process unready, or None."""
        if (campaign := self.campaign) is not None:
            return campaign.errors.problem()
        return f"{self.not_running_message.format(self.config.key)}: {self._fork_error or 'not started'}"

    def needs_start(self) -> bool:
        """Whether the Candidate has never been started, and no run() is going to start it."""
        return self.campaign is None and not self.expects_start

    def warn_if_not_started(self) -> None:
        if self.needs_start():
            # If run() is active, it reacts by taking on the start of this Candidate, and sets
            # `expects_start`.
            elector_is_missing.notify()
        if self.needs_start() and not self._has_warned:
            self._has_warned = True
            log.warning(self.not_started_warning, lease=self.config.key)


class LeaseHolder(Startable):
    """The public members that LeaderElector and Shards share."""

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        self._candidate = candidate

    @property
    def identity(self) -> str:
        """The name that this process writes into a Lease as its holder."""
        return self._candidate.config.identity

    @property
    def last_error(self) -> Exception | None:
        """Why the latest attempt to read, acquire or renew a Lease failed. None if that attempt succeeded."""
        return self._candidate.last_error

    def start(self) -> None:
        """Begin to compete with the other replicas, in the background. It may be called after `stop()`."""
        with interrupts_deferred():
            self._candidate.start()

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more leader-only work, renew the Lease until the running work ends, and then release it.

        If the work outlasts `timeout`, the Lease is left to expire.
        """
        validation.optional_seconds("timeout", timeout, zero=True)
        with interrupts_deferred():
            self._candidate.begin_stop(timeout)
        if may_block():
            join(self._candidate, None if timeout is None else timeout + _TIME_TO_RELEASE)

    def __repr__(self) -> str:
        return repr(self._candidate)
