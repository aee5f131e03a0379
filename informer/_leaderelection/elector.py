"""LeaderElector: leadership from a Lease.

An elector's two callbacks, each on a thread of its own so that it cannot hold up a renewal.

_lock guards the other fields.

One elector's standing for election, from start() to stop(), on one thread.

Only that thread changes the term. Other threads call begin_stop(), and read `term`, `trouble` and the Lease.

Candidate: what stands behind a LeaderElector, through all its campaigns.

_lock guards `campaign` and _subscribers. No callback runs while it is held.
"""

from __future__ import annotations

import math
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from informer._cache.reflector_context import Settings
from informer._client.client import ApiClient, Client, as_client
from informer._informers.one_kind import private_cache
from informer._leaderelection.candidate import (
    RELEASE_TIMEOUT,
    TIME_TO_RELEASE,
    LeaseConfig,
    Trouble,
    check_candidacy,
)
from informer._leaderelection.lease import LEASES, Lease
from informer._model import validation
from informer._model.errors import InformerError
from informer._model.selectors import Selection
from informer._model.validation import check_namespace, is_at_least
from informer._runtime import clock, fork
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.leadership import START_GRACE_SECONDS, NonBlockingSubscriber, elector_is_missing
from informer._runtime.log import log
from informer._runtime.retry import retry_after
from informer._runtime.runnable import (
    RECHECK_SECONDS,
    STOP_TIMEOUT,
    Startable,
    Stoppable,
    interrupts_deferred,
    join,
    may_block,
    stopped_on_failure,
)
from informer._runtime.term import Fence, Term, current_fence
from informer._runtime.threads import Executor, LibraryThread, endings, log_executor, this_thread
from informer._runtime.timers import Timers, Watchdog
from informer._runtime.waiting import Notifier, Wait, Wakeup

# on_started_leading may last the whole term, and need on_stopped_leading to end it.
_WAIT_FOR_STARTED = 0.25
_START_AGAIN = 0.25


class ElectionCallbacks:
    def __init__(self, lease: str, timers: Timers) -> None:
        self._lease = lease
        self._timers = timers
        self._lock = threading.Lock()
        self._unstarted: deque[tuple[Callable[[], object], Term | None]] = deque()
        self._threads: list[LibraryThread] = []
        # What callbacks have asked to stop. From there a stop only begins, so we wait for it in their place.
        self._stopping: weakref.WeakSet[Stoppable] = weakref.WeakSet()
        self._lacks_a_thread = False

    def started(self, callback: Callable[[], object] | None, term: Term) -> None:
        if callback is not None:
            self._unstarted.append((callback, term))
            self._start_threads()

    def stopped(self, callback: Callable[[], object] | None) -> None:
        if callback is not None:
            self._unstarted.append((callback, None))
            self._start_threads()

    def wait_also_for(self, parts: Iterable[Stoppable]) -> None:
        with self._lock:
            self._stopping.update(parts)

    def is_running(self) -> bool:
        with self._lock:
            unstarted, threads = bool(self._unstarted), list(self._threads)
        if unstarted or any(thread.is_running() for thread in threads):
            return True
        with self._lock:  # read after the threads, which add to it as they end
            stopping = list(self._stopping)
        return any(part.is_running() for part in stopping)

    def _start_threads(self) -> None:
        with self._lock:
            try:
                while self._unstarted:
                    self._start(*self._unstarted[0])
                    self._unstarted.popleft()
                    self._lacks_a_thread = False
            except RuntimeError as error:
                if not self._lacks_a_thread:
                    log.warning(
                        "a leader election callback has no thread yet", lease=self._lease, error=str(error)
                    )
                self._lacks_a_thread = True
                self._timers.set(self._start_threads, clock.after(_START_AGAIN))

    def _start(self, callback: Callable[[], object], term: Term | None) -> None:
        earlier = [each for each in self._threads if each.is_running()]
        watchdog = Watchdog(self._timers, "on_stopped_leading", lease=self._lease)

        def call() -> None:
            if earlier:
                earlier[-1].join(_WAIT_FOR_STARTED if term is None else None)
            current_fence.set(Fence(term))  # with no term, as for on_stopped_leading, it refuses nothing
            try:
                if term is None:
                    watchdog.start()
                if term is None or term.active:
                    callback()
            except BaseException:
                log.exception("a leader election callback failed", lease=self._lease)
            watchdog.stop()
            self.wait_also_for(this_thread.unawaited_stops)

        self._threads = [*earlier, LibraryThread("elector callback", call)]


@dataclass(frozen=True)
class ElectionConfig(LeaseConfig):
    on_started_leading: Callable[[], object] | None
    on_stopped_leading: Callable[[], object] | None


class _LeaseTerm(Term):
    awaited = False  # by a stop, which holds the Lease until the term's work has left

    def leave(self) -> None:
        super().leave()
        if self.awaited:
            endings.notify()


class Campaign:
    def __init__(
        self, config: ElectionConfig, announce: Callable[[Term | None], None], before: Campaign | None
    ) -> None:
        """Starts at once, but stands only when the campaign `before` it is over."""
        self.term: _LeaseTerm | None = None
        self.stop_by: float | None = None
        self.trouble = Trouble("leader election", config, '"get", "create" and "update"')
        self.lease: Lease = (
            before.lease
            if before is not None
            else Lease(
                config.client.transport, config.namespace, config.name, config.identity, config.lease_duration
            )
        )
        self._config = config
        self._announce = announce
        self._before = before
        self._wakeup = Wakeup()
        self._attempt_cancel = CancelScope()
        self._held_until = 0.0
        self._terms_at_work: list[_LeaseTerm] = []
        self._watched_version: str | None = None
        # The watch only says when to look. Without the right to it, or while it is silent, we poll.
        selection = Selection.of(config.namespace, None, {"metadata.name": config.name})
        self._watch = private_cache(Settings(config.client), LEASES, selection)
        self._watch.changes.add(self._wakeup.wake)
        self._callbacks = ElectionCallbacks(config.key, self._watch.timers)
        with stopped_on_failure(self._watch):
            self._thread = LibraryThread(f"elector {config.name}", self._run, self._died, must_not_block=True)

    def begin_stop(self, timeout: float | None, also_stopping: Iterable[Stoppable] = ()) -> None:
        """The Lease is held until what is `also_stopping` has ended too."""
        self._callbacks.wait_also_for(also_stopping)
        if self.stop_by is None:
            self.stop_by = clock.after(timeout)
            if (term := self.term) is not None:
                term.close()
            if term is None or term.wait_idle(0):
                self._attempt_cancel.cancel()
            self._wakeup.wake()

    def is_running(self) -> bool:
        return self._thread.is_running() or log_executor.is_ending()

    def join(self) -> None:
        self._thread.join()

    def _died(self, error: Exception) -> None:
        self.trouble.died(error)
        self.begin_stop(0)
        endings.notify()  # so that run() stops the other parts while their work is waited for here
        try:
            for term in self._terms_at_work:
                term.awaited = True
            if self.lease.maybe_ours:  # nobody renews it now, so waiting beyond its expiry is pointless
                Wait(endings, self._is_quiet, min(self._config.lease_duration, STOP_TIMEOUT)).block()
            self._wind_up()
        except Exception:
            log.exception("the Lease is left to expire", lease=self._config.key)

    def _run(self) -> None:
        try:
            if self._before is not None:
                self._before.join()
                self._before = None
            self._stand()
        finally:
            self._end_term()
            self._watch.begin_stop()
        self._wind_up()

    def _wind_up(self) -> None:
        self._release()
        join(self._watch)
        self._config.client.transport.begin_stop()
        join(self._config.client.transport)

    def _stand(self) -> None:
        next_try = 0.0
        with endings.listening(self._ring_if_stopping):
            while True:
                self._attempt_cancel = CancelScope()
                if self.term is not None and not self.term.active:
                    log.warning("lost leadership: the Lease was not renewed in time", lease=self._config.key)
                    self._end_term()
                if self.stop_by is not None and self._may_leave(self.stop_by):
                    return
                if self._has_news() or clock.now() >= next_try:
                    next_try = self._attempt()
                    continue
                wake_at = next_try if self.term is None else min(next_try, self._held_until)
                if self.stop_by is not None:
                    wake_at = min(wake_at, self.stop_by, clock.after(RECHECK_SECONDS))
                self._wakeup.wait_until(wake_at)

    def _ring_if_stopping(self) -> None:
        if self.stop_by is not None:
            self._wakeup.wake()

    def _has_news(self) -> bool:
        watched = self._watch.store.get(self._config.key)
        version = None if watched is None else watched.resource_version
        changed, self._watched_version = version != self._watched_version, version
        return changed and (version is None or not is_at_least(self.lease.version, version))

    def _attempt(self) -> float:
        """Renew, or acquire if it is free. Returns when to try next."""
        config, began = self._config, clock.now()
        left = self._held_until - began
        # Half of what is left, so that one dead connection does not cost the term.
        renew_by = min(self._held_until, began + max(left / 2, config.retry_period))
        try:
            self._renew_or_acquire(renew_by if left > 0 else began + config.renew_deadline)
        except Cancelled:
            return 0.0
        except Exception as error:
            self.trouble.failed(error)
            return max(began + config.retry_period, clock.now() + retry_after(error))
        self.trouble.recovered()
        if self.lease.ours:
            return began + config.retry_period
        pause = config.retry_period * random.uniform(1, 1.2)
        return clock.now() + (pause if self.lease.is_free else min(pause, self.lease.expires_in()))

    def _renew_or_acquire(self, deadline: float) -> None:
        def step_down() -> bool:
            if self.term is not None:
                log.warning(
                    "lost leadership: the Lease was taken", lease=self._config.key, by=self.lease.holder
                )
            self._end_term()
            self._held_until = 0.0
            return self.stop_by is None

        sent_at = self.lease.renew_or_acquire(deadline, self._attempt_cancel, self._held_until, step_down)
        if sent_at is not None:
            self._hold_until(sent_at + self._config.renew_deadline)

    def _hold_until(self, deadline: float) -> None:
        self._held_until = deadline
        if self.term is not None and self.term.extend(deadline):
            return
        self._end_term()
        if self.stop_by is None:
            self.term = term = _LeaseTerm(deadline)
            if self.stop_by is not None:  # begin_stop came too early to see this term
                term.close()
            self._terms_at_work = [each for each in self._terms_at_work if not each.wait_idle(0)] + [term]
            log.info("became the leader", lease=self._config.key, identity=self._config.identity)
            self._announce(term)
            self._callbacks.started(self._config.on_started_leading, term)

    def _end_term(self) -> None:
        term, self.term = self.term, None
        if term is not None:
            term.end()
            self._announce(None)
            self._callbacks.stopped(self._config.on_stopped_leading)

    def _may_leave(self, stop_by: float) -> bool:
        if self.term is not None:
            self.term.close()  # begin_stop may not have come that far
        for term in self._terms_at_work:
            term.awaited = True
        if all(term.wait_idle(0) for term in self._terms_at_work):
            self._end_term()
        return (self.term is None and self._is_quiet()) or clock.now() >= stop_by

    def _is_quiet(self) -> bool:
        working = not all(term.wait_idle(0) for term in self._terms_at_work)
        return not working and not self._callbacks.is_running()

    def _release(self) -> None:
        if not self.lease.maybe_ours:
            return
        if not self._is_quiet():
            log.warning("work outlasted the stop, so the Lease is left to expire", lease=self._config.key)
            return
        try:
            self.lease.release(clock.now() + RELEASE_TIMEOUT)
        except InformerError as error:
            log.warning("the Lease is left to expire", lease=self._config.key, error=str(error))


class Candidate:
    def __init__(self, config: ElectionConfig) -> None:
        """With no identity in `config`, each process makes up its own."""
        self._given = config
        self.config = config.with_identity()
        self.campaign: Campaign | None = None
        self.expects_start = False  # run() will start it
        self._has_warned = False
        self._forked: Exception | None = None
        self._lock = fork.lock()
        self._subscribers: dict[object, Callable[[Term | None], None]] = {}
        self._changes = Notifier()
        self._subscriber_thread = Executor("elector subscribers", 1)
        fork.register(self)

    def __repr__(self) -> str:
        return f"<LeaderElector {self.config.key} as {self.config.identity}>"

    def after_fork(self) -> None:
        campaign, self.campaign, self.config = self.campaign, None, self._given.with_identity()
        if campaign is not None:
            self._forked = InformerError("this process was forked, and the elector runs only in the parent")
            if (term := campaign.term) is not None:
                term.end()

    def current(self) -> Term | None:
        campaign = self.campaign
        term = None if campaign is None else campaign.term
        return term if term is not None and term.active else None

    def last_error(self) -> Exception | None:
        campaign = self.campaign
        return self._forked if campaign is None else campaign.trouble.error

    def failure(self) -> Exception | None:
        """Why it has stopped unasked."""
        campaign = self.campaign
        return None if campaign is None else campaign.trouble.death

    def problem(self) -> str | None:
        if (campaign := self.campaign) is not None:
            return campaign.trouble.problem()
        return f"the elector of the Lease {self.config.key} is not running: {self._forked or 'not started'}"

    def subscribe(self, callback: Callable[[Term | None], None]) -> Callable[[], None]:
        token = object()
        with self._lock:
            self._subscribers[token] = callback

        def unsubscribe() -> None:
            with self._lock:
                self._subscribers.pop(token, None)

        return unsubscribe

    def start(self) -> None:
        with self._lock:
            if self.campaign is None or self.campaign.stop_by is not None:
                self.campaign = Campaign(self.config, self._announce, self.campaign)

    def win(self, timeout: float | None) -> Wait:
        warn_at = clock.after(START_GRACE_SECONDS)

        def settled() -> bool:
            nonlocal warn_at
            if clock.now() >= warn_at:
                warn_at = math.inf
                self.warn_if_not_started()
            campaign = self.campaign
            stopped = self._forked is not None if campaign is None else campaign.stop_by is not None
            return stopped or self.current() is not None

        return Wait(
            self._changes,
            settled,
            validation.optional_seconds("timeout", timeout, zero=True),
            lambda: warn_at,
        )

    def is_forgotten(self) -> bool:
        """Whether it has never been started, and no run() is about to start it."""
        return self.campaign is None and not self.expects_start

    def warn_if_not_started(self) -> None:
        if self.is_forgotten():
            elector_is_missing.notify()
        if self.is_forgotten() and not self._has_warned:
            self._has_warned = True
            log.warning(
                "something waits for an elector that has not been started, and can do no work until it is; "
                "use `with elector:` or elector.start(), or pass it to run()",
                lease=self.config.key,
            )

    def begin_stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        with self._lock:
            campaign = self.campaign
        if campaign is not None:
            campaign.begin_stop(timeout, this_thread.unawaited_stops)
        self._changes.notify()

    def is_running(self) -> bool:
        with self._lock:
            campaign = self.campaign
        return (campaign is not None and campaign.is_running()) or self._subscriber_thread.is_running()

    def _announce(self, term: Term | None) -> None:
        with self._lock:  # also waits for start() to have noted the campaign that is calling
            subscribers = list(self._subscribers.values())
        self._tell([each for each in subscribers if isinstance(each, NonBlockingSubscriber)], term)
        if others := [each for each in subscribers if not isinstance(each, NonBlockingSubscriber)]:
            self._subscriber_thread.hand_off(lambda: self._tell(others, term))
        self._changes.notify()

    def _tell(self, subscribers: Sequence[Callable[[Term | None], None]], term: Term | None) -> None:
        for subscriber in subscribers:
            try:
                subscriber(term)
            except BaseException:
                log.exception("a subscriber to leadership failed", lease=self.config.key)


class LeaderElector(Startable):
    """Stands for a `coordination.k8s.io` Lease, which client-go candidates can share. `with` starts it.

    The leader renews every `retry_period`, and steps down if it has not managed to for `renew_deadline`.
    Others take over once the Lease has not changed for `lease_duration`. After a loss it stands again.
    The two callbacks take no arguments and run on threads of their own.
    """

    _candidate: Candidate

    def __init__(
        self,
        name: str,
        *,
        namespace: str | None = None,
        identity: str | None = None,
        client: Client | ApiClient | None = None,
        lease_duration: float = 15,
        renew_deadline: float = 10,
        retry_period: float = 2,
        on_started_leading: Callable[[], object] | None = None,
        on_stopped_leading: Callable[[], object] | None = None,
    ) -> None:
        check_candidacy(name, identity, lease_duration, renew_deadline, retry_period)
        validation.plain_function("on_started_leading", on_started_leading)
        validation.plain_function("on_stopped_leading", on_stopped_leading)
        api = as_client(client)
        config = ElectionConfig(
            api._rest.sibling(for_leases=True),
            check_namespace(api.namespace if namespace is None else namespace),
            name,
            identity or "",
            lease_duration,
            renew_deadline,
            retry_period,
            on_started_leading,
            on_stopped_leading,
        )
        self._candidate = Candidate(config)
        super().__init__(self._candidate)

    @property
    def identity(self) -> str:
        """What this candidate writes as the holder."""
        return self._candidate.config.identity

    @property
    def is_leader(self) -> bool:
        """A deadline on the monotonic clock: it turns false on time even while a request hangs."""
        return self.current() is not None

    @property
    def leader(self) -> str | None:
        """The identity of the leader as last seen, or None if there is none or it is not known."""
        campaign = self._candidate.campaign
        if self.is_leader:
            return self.identity
        return None if campaign is None or campaign.lease.ours else campaign.lease.holder

    @property
    def last_error(self) -> Exception | None:
        """Why its last try to read, take or renew the Lease failed. None if that worked."""
        return self._candidate.last_error()

    def current(self) -> Term | None:
        """The Term that this process leads in, or None."""
        return self._candidate.current()

    def subscribe(self, callback: Callable[[Term | None], None], /) -> Callable[[], None]:
        """Call `callback(term or None)` after each change, and return what unsubscribes.

        An elector's subscribers run one at a time, on a thread that does not renew the Lease.
        """
        validation.plain_function("callback", callback)
        return self._candidate.subscribe(callback)

    def start(self) -> None:
        """Stand for election, in the background. After `stop()` it can be started again."""
        with interrupts_deferred():
            self._candidate.start()

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more leader-only work, renew while what runs finishes, and then release the Lease.

        If the work outlasts `timeout`, the Lease is left to expire.
        """
        validation.optional_seconds("timeout", timeout, zero=True)
        with interrupts_deferred():
            self._candidate.begin_stop(timeout)
        if may_block():
            join(self._candidate, None if timeout is None else timeout + TIME_TO_RELEASE)

    def wait_until_leader(self, timeout: float | None = None) -> bool:
        """True once leading; False if the time runs out or the elector stops."""
        self._candidate.win(timeout).block()
        return self.is_leader

    async def wait_until_leader_async(self, timeout: float | None = None) -> bool:
        await self._candidate.win(timeout).suspend()
        return self.is_leader

    def __repr__(self) -> str:
        return repr(self._candidate)
