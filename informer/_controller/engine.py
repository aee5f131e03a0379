"""Engine: what runs a Controller. A key goes through these steps:

1. gate.py maps a delta to keys, and triggers.py queues each of them.
2. A worker takes the key from the queue. The key waits in stale_gate.py if a cache that it depends on is
   stale, and in gate.py if this replica does not lead, or does not hold the key's shard.
3. workers.py runs reconciler.py for the key, on the worker's thread or on the event loop. condition.py
   writes the result to the object, if the controller keeps a condition.
4. outcomes.py decides from the result whether and when the key comes again.
5. expectations.py holds the key until the caches show what the reconcile wrote. Only then is the queue told
   that the key is done.

One more thread, the supervisor, releases waiting keys, notices informers that have stopped, and cleans up at
the end.

_lock guards _sources, _listeners, _running, the metrics, and the start and stop. No reconcile or handler runs
under it.
"""

from __future__ import annotations

import functools
import math
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from informer._cache.catch_up import CatchUpRequest, Purpose
from informer._cache.listener import Listener
from informer._cache.shared_cache import AnyCache
from informer._client import rights
from informer._client.client import client_over
from informer._controller.condition import ConditionKeeper
from informer._controller.expectations import Expectations
from informer._controller.explanations import Explanations, report_begin, report_end
from informer._controller.finalizer import FinalizerKeeper
from informer._controller.gate import TermGate
from informer._controller.hot_loops import HotLoops
from informer._controller.key_record import KeyRecords
from informer._controller.outcomes import Outcome, Outcomes
from informer._controller.reconciler import Methods, Reconciler
from informer._controller.recorder import EventRecorder
from informer._controller.results import Result
from informer._controller.sources import Source
from informer._controller.stale_gate import StaleGate
from informer._controller.triggers import Triggers
from informer._controller.work import ControllerFence, Work
from informer._controller.workers import LoopEnded, LoopRunner, TimeLimit, run_on_this_thread
from informer._controller.workqueue import RECONCILE_BOUNDS, ControllerQueue, Histogram
from informer._informers.informer import Informer
from informer._model import validation
from informer._model.errors import InformerError, SyncError, printable
from informer._model.resource import Resource, ResourceName
from informer._runtime import clock, fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.leadership import Leadership, Sharded, Sharding, check_leadership, term_source_of
from informer._runtime.log import about_cluster, is_debugging, log
from informer._runtime.runnable import RECHECK_SECONDS, ControlLoop, stop, stop_at_exit
from informer._runtime.term import NO_FENCE
from informer._runtime.threads import Executor, LibraryThread, endings, this_thread
from informer._runtime.timers import Timers, Watchdog
from informer._runtime.tracing import is_tracing
from informer._runtime.waiting import NeedsEventLoop, Notifier, Wait, running_loop

# When a controller stops, its requests for finalizers, conditions and Events may go on for this many seconds
# after the last reconcile has ended.
_GRACE_SECONDS = 0.5

# What Kubernetes accepts as the type of a standard condition.
_CONDITION_TYPE = re.compile(
    r"([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII
)

_running_lock = fork.lock()  # guards _running_engines
_running_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def running_engines() -> list[Engine]:
    with _running_lock:
        return [each for each in _running_engines if not each.stopped]


@dataclass(frozen=True)
class ControllerOptions:
    workers: int
    leader: Leadership | Sharded | None
    finalizer: str | None
    restore_finalizer: bool
    reconcile_timeout: float | None
    debounce: float
    max_per_second: float | None
    condition: str | None

    def __post_init__(self) -> None:
        validation.count("workers", self.workers)
        check_leadership(self.leader)
        if self.finalizer is not None:
            validation.check_finalizer(self.finalizer)
        validation.optional_seconds("reconcile_timeout", self.reconcile_timeout)
        validation.seconds("debounce", self.debounce, zero=True)
        if not isinstance(self.condition, str | None):
            raise TypeError(f"condition is a type such as 'Ready', not {type(self.condition).__name__}")
        if self.condition is not None and not _CONDITION_TYPE.fullmatch(self.condition):
            raise ValueError(
                f"condition is a type such as 'Ready' or 'example.com/Ready', not {self.condition!r}"
            )
        rate = self.max_per_second
        if isinstance(rate, bool) or not isinstance(rate, int | float | None):
            raise TypeError(f"max_per_second is a number, or None for no limit, not {type(rate).__name__}")
        if rate is not None and not rate > 0:
            raise ValueError(f"max_per_second must be above 0, or None for no limit, not {rate}")

    def note_rights(self, record: rights.RightsRecord, kind: Resource | ResourceName) -> None:
        """Record what a controller of `kind` needs for these options, even if it never reconciles."""
        record.note(rights.EVENTS)
        record.note_leader(self.leader)
        if self.finalizer is not None:
            record.note(rights.FINALIZER, kind)
        if self.condition is not None:
            record.note(rights.STATUS, kind)


def _as_field_manager(name: str) -> str:
    """Cut a controller's name to what the server accepts as a field manager: 128 bytes of printable text."""
    return "".join(filter(str.isprintable, name)).encode()[:128].decode(errors="ignore")


class Engine:
    def __init__(self, methods: Methods, informer: Informer, name: str, options: ControllerOptions) -> None:
        self.name, self.informer, self.options = name, informer, options
        self.workers, self.leader = options.workers, options.leader
        self.cache = informer._cache
        self.queue = ControllerQueue(1 / options.max_per_second if options.max_per_second else 0)
        self.results: Counter[str] = Counter()
        self.terminal_errors = self.timeouts = 0  # how many reconciles have ended in each of these ways
        self.durations = Histogram(RECONCILE_BOUNDS)
        self.started = self.stopped = False
        self.error: Exception | None = None  # why the controller stopped, unless it was asked to stop
        self.on_loop: LoopRunner | None = None  # set at the start, if the controller has async methods
        self.check_setup: Callable[[], None] = lambda: None  # raises if the controller may not start yet
        self._terms = term_source_of(options.leader)
        self._has_warned_of_a_foreign_key = self._has_lost_an_informer = False
        self._lock = threading.RLock()
        self._changes = Notifier()
        self._abort = CancelScope()  # ends the requests for finalizers and Events at a stop
        self._sources: list[Source] = []
        self._caches: list[AnyCache] = []
        self._listeners: tuple[Listener, ...] = ()
        self._running: dict[Work, None] = {}
        self._threads: list[LibraryThread] = []
        self._timers: Timers | None = None
        self._time_limit: TimeLimit | None = None
        self._supervisor = ControlLoop("a controller", controller=name)
        self._expectations = Expectations(name, self._caches_of_cluster, self._release, self._supervisor.wake)
        self._stale_gate = StaleGate(name, self._sources, self.caches, self._supervisor.wake)

        client = self.cache.scope.settings.client
        client = replace(client, field_manager=_as_field_manager(name), rights=client.rights.child())
        options.note_rights(client.rights, self.cache.scope.kind.best_name)
        fence = ControllerFence(self.running_work, self._terms)
        self.client = client_over(replace(client, fence=fence))
        self._host = client.transport.host
        self.finalizer = None
        if options.finalizer is not None:
            own_client = client_over(replace(client, cancel=self._abort, fence=fence))
            self.finalizer = FinalizerKeeper(
                options.finalizer, options.restore_finalizer, self.cache, own_client
            )
        background_client = client_over(replace(client, cancel=self._abort, fence=NO_FENCE))
        self.events = EventRecorder(background_client, name, self._note_progress)

        condition = None
        if options.condition is not None:
            condition = ConditionKeeper(
                options.condition, name, self.cache, replace(client, cancel=self._abort, fence=None)
            )
        self.reconciler = Reconciler(
            name, methods, self.cache.store, self.finalizer, condition, self._stale_gate.holds
        )
        self._hot_loops = HotLoops(name, background_client, options.debounce, self._supervisor.wake)
        self._outcomes = Outcomes(name, self.queue, self.events, self.cache.store)
        records = KeyRecords()
        self._triggers = Triggers(name, records, self.queue, self._hot_loops, options.debounce)
        self._gate = self._new_gate()
        # The TermGate is looked up at each call, because a failed start replaces it.
        obstacles = (
            lambda key: self._gate.why_held(key),
            self._stale_gate.why_held,
            self._expectations.why_held,
        )
        self._explanations = Explanations(name, self.cache, records, self.queue, obstacles)
        fork.register(self)

    def __repr__(self) -> str:
        return f"<Controller {self.name}>"

    def running_work(self) -> list[Work]:
        with self._lock:
            return list(self._running)

    def caches(self) -> list[AnyCache]:
        return self._caches

    def _caches_of_cluster(self, name: str | None) -> list[AnyCache]:
        """Return the caches that can show a write to the cluster `name`. The other caches never will."""
        return [
            cache
            for cache in self._caches
            if cache.cluster == name or any(each.cluster == name for each in cache.scope.origins())
        ]

    def add_source(self, source: Source) -> None:
        with self._lock:
            if self.started and not self.stopped:
                self._listen_to(source)
            self._sources.append(source)
            self._caches = list(dict.fromkeys([*self._caches, source.cache]))
        self._stale_gate.on_state_change()

    def enqueue(self, key: str) -> None:
        self._triggers.on_enqueue(key)
        terms = self._terms
        if self._has_warned_of_a_foreign_key or not isinstance(terms, Sharding) or not terms.has_tried():
            return
        if (shard := terms.shard_of(key)) not in terms.terms():
            self._has_warned_of_a_foreign_key = True
            log.warning(
                "enqueue() was given a key of a shard that this replica does not hold, so it waits until it "
                "does; to reach the replica that holds it, change the object",
                controller=self.name,
                key=key,
                shard=shard,
            )

    def explain(self, key: str) -> str:
        if self.started and not self.stopped:
            return self._explanations.explain(key, sum(each.backlog() for each in self._listeners))
        if not self.stopped:
            why = "has not been started. Use `with`, start() or run()"
        else:
            why = f"is stopped: {self.error}" if self.error else "is stopped"
        return printable(f"No reconcile of {key} will begin, because the controller {self.name} {why}.", 2000)

    # Starting

    def start(self) -> None:
        with self._lock:
            if self.stopped:
                raise RuntimeError(f"the controller {self.name} has been stopped: make a new one")
            if self.started:
                return
            self.check_setup()
            if self.reconciler.is_async and running_loop() is None:
                raise NeedsEventLoop(
                    f"{self.name} has async methods: use `async with`, or `await run_async(...)`"
                )
            try:
                with about_cluster(self.cache.cluster):
                    self._start()
            except BaseException:
                self._undo_start()
                raise
            self.started = True
        with _running_lock:
            _running_engines.add(self)
        stop_at_exit(self)
        self._changes.notify()

    def _start(self) -> None:
        self._timers = timers = Timers()
        new_watchdog = functools.partial(Watchdog, timers, "a reconcile", controller=self.name)
        if self.reconciler.is_async and (loop := running_loop()) is not None:
            threads = Executor(f"worker {self.name}", self.workers)
            self.on_loop = LoopRunner(self.reconciler, loop, threads, self._finish, new_watchdog)
        if self.finalizer is not None:
            self.finalizer.on_loop = self.on_loop is not None
        if (seconds := self.options.reconcile_timeout) is not None:
            cancel = self.on_loop.cancel if self.on_loop else lambda work: None
            self._time_limit = TimeLimit(self.name, seconds, timers, cancel)
        for source in self._sources:
            self._listen_to(source)
        # Async reconciles need only one thread, which takes keys and starts a task for each.
        for _ in range(1 if self.on_loop else self.workers):
            work = functools.partial(self._work, timers, new_watchdog())
            self._threads.append(LibraryThread(f"worker {self.name}", work, self._fail))
        self._gate.start(timers)
        clean_up = functools.partial(self._clean_up, list(self._threads))
        self._threads.append(
            self._supervisor.start(
                f"controller {self.name}", self._supervise, ExitStack(), self._fail, clean_up
            )
        )

    def _undo_start(self) -> None:
        """End what a failed start has begun. No reconcile has run, so the controller can be started again."""
        timers, self._timers = self._timers, None  # This tells the workers of the failed start to leave.
        self._changes.notify()
        self._stop_listening()
        for listener in self._listeners:
            stop(listener)
        for thread in self._threads:
            thread.join()
        self._listeners, self._threads, self.on_loop = (), [], None
        self._gate, self._has_lost_an_informer = self._new_gate(), False
        if timers is not None:
            timers.close()

    def _new_gate(self) -> TermGate:
        return TermGate(
            self.name,
            self._terms,
            self.queue,
            self._triggers,
            self._stale_gate,
            self._supervisor.wake,
            self._note_progress,
        )

    def _listen_to(self, source: Source) -> None:
        listener = self._gate.add_source(source)
        listener.downstream_idle = self.is_idle
        listener.progress.add(self._on_listener_progress)
        source.cache.changes.add(self._expectations.on_change)
        source.cache.state_changes.add(self._stale_gate.on_state_change)
        self._stale_gate.on_state_change()
        self._listeners += (listener,)
        self._on_listener_progress()

    def _on_listener_progress(self) -> None:
        if not self.stopped and any(each.closed for each in self._listeners):
            self._has_lost_an_informer = True
            # The thread that stopped the informer has thereby stopped this controller too, and does not wait
            # for it. Record that, so that an elector can keep its Lease until the controller has ended.
            this_thread.unawaited_stops.add(self)
            self._supervisor.wake()
        self._changes.notify()

    def _note_progress(self) -> None:
        self._changes.notify()
        for listener in self._listeners:
            listener.settling.notify()

    # Working

    def _may_take_a_key(self) -> bool:
        return self.started and not self._has_lost_an_informer and len(self._running) < self.workers

    def _work(self, timers: Timers, watchdog: Watchdog) -> None:
        def is_over() -> bool:
            return self.stopped or self._timers is not timers

        while Wait(self._changes, lambda: is_over() or self._may_take_a_key()).block() and not is_over():
            while self._may_take_a_key() and (key := self.queue.get()) is not None:
                if self._has_lost_an_informer:
                    self._put_back(key)
                elif self._stale_gate.park_if_held(key):
                    self._explanations.log_if_held(key)
                elif (work := self._gate.admit(key)) is not None:
                    self._begin(work, watchdog)
                else:
                    # This replica may not work on the key now. The TermGate has set the key aside, and will
                    # queue it again when work in the key's shard is allowed.
                    self.queue.refund(key)
                    if not self._gate.holds_shard_of(key):
                        self.queue.forget(key)
                        self._triggers.forget(key)
                    self._explanations.log_if_held(key)
                    self._release(key)

    def _begin(self, work: Work, watchdog: Watchdog) -> None:
        work.host, work.caches, work.is_stale_in = self._host, self._caches, self._stale_gate.is_stale_in
        work.cluster = self.cache.cluster
        with self._lock:
            self._running[work] = None
        try:
            self._triggers.begin(work)
            if is_debugging() or is_tracing():
                report_begin(work)
            if self._time_limit is not None:
                self._time_limit.begin(work)
            if self.on_loop is None:
                run_on_this_thread(self.reconciler, work, watchdog, self._finish)
            else:
                self.on_loop.begin(work)
                if len(self._running) == 1:  # The supervisor now has to check that the event loop still runs.
                    self._supervisor.wake()
        except BaseException:
            self._leave_term(work)
            raise

    def _finish(self, work: Work, result: Result) -> None:
        try:
            self._settle(work, result)
        except (
            BaseException
        ) as error:  # A bug here would kill no thread on an event loop, so stop the controller explicitly.
            self._fail(InformerError(f"the reconcile of {work.key} was not settled: {type(error).__name__}"))
            self._leave_term(work)
            raise

    def _settle(self, work: Work, result: Result) -> None:
        work.finished = True
        if self._time_limit is not None:
            result = self._time_limit.end(work, result)
        if isinstance(result, LoopEnded):
            self._fail(InformerError("its event loop has ended"))
        outcome = self._outcomes.settle(work, result)
        # If only the condition was written again, the error is an earlier one and has been counted.
        is_terminal = outcome is Outcome.TERMINAL and work.unshown is None
        if work.is_reported:
            report_end(work, result, outcome)
        self._triggers.end(work, result, outcome)
        work.drop_objects()
        with self._lock:
            self.results[outcome.label] += 1
            self.terminal_errors += is_terminal
            self.timeouts += work.deadline < math.inf  # A reconcile that ends in time loses its deadline.
            self.durations.observe(clock.now() - work.began)
        self._leave_term(work)
        self._expectations.hold(work)
        if work.is_reported:
            self._explanations.log_if_held(work.key)
        self._changes.notify()

    def _leave_term(self, work: Work) -> None:
        """Count the reconcile `work` as ended, so that it no longer keeps the Lease from being released.

        A second call does nothing.
        """
        with self._lock:
            if work not in self._running:
                return
            del self._running[work]
        work.term.leave()

    def _put_back(self, key: str) -> None:
        self.queue.add_now(key, self.queue.priority_of(key))
        self._release(key)

    def _release(self, key: str) -> None:
        self.queue.done(key)
        self._note_progress()

    def _supervise(self) -> float:
        """Notice stopped informers, and release the keys that no longer have to wait.

        The supervisor thread calls this repeatedly. Returns the moment by which it must be called again.
        """
        for listener in self._listeners:
            if listener.closed and listener.error is None and listener.cache.factory_is_stopped:
                self.begin_stop()
            elif listener.closed:
                self._fail(listener.error or InformerError(f"{listener.cache!r} was stopped"))
        due = min(
            self._expectations.sweep(),
            self._stale_gate.sweep(self._put_back),
            self._hot_loops.sweep(),
            self._gate.sweep(),
        )
        if self.on_loop is not None and self._running:
            self.on_loop.abandon_if_halted(stopping=False)
            return min(due, clock.after(RECHECK_SECONDS))
        return due

    def stuck(self) -> list[str]:
        """For /healthz: a sentence for each reconcile that has run a minute past its `reconcile_timeout`."""
        keys = [] if self._time_limit is None else self._time_limit.stuck()
        return [f"the controller {self.name} is stuck on {key}, past its reconcile_timeout" for key in keys]

    # Being idle

    def is_idle(self) -> bool:
        """Whether every change in the caches has been reconciled with success.

        A controller that is not leading counts as idle.
        """
        # Keys move between the listeners, the gate and the queue while we look. So check the queue both
        # before and after the others, and require that nothing was added to it in between.
        is_standby = not self._terms.terms()
        adds = self.queue.adds_if_idle(is_standby)
        return (
            adds is not None
            and self._gate.is_idle()
            and all(each.is_idle() for each in self._listeners)
            and adds == self.queue.adds_if_idle(is_standby)
            and self.events.is_idle()
        )

    def idleness(self, timeout: float | None) -> list[Wait]:
        """Return the Waits that `Controller.wait_idle` goes through, in order.

        First each cache must catch up with the server, and then the controller must finish its work.
        """
        if not self.started and not self.stopped:
            raise RuntimeError(f"the controller {self.name} has not been started: use `with`, or start()")

        def idle() -> bool:
            if self.stopped:
                raise SyncError(
                    f"the controller {self.name} is stopped" + (f": {self.error}" if self.error else "")
                )
            return self.is_idle()

        def why() -> SyncError:
            failing = self.queue.failing()
            cause = f"{', '.join(failing[:3])} keeps failing; see the log" if failing else "it still has work"
            cause = self._stale_gate.why_waiting() or cause
            return SyncError(f"the controller {self.name} was not idle within {timeout:g} s: {cause}")

        request = CatchUpRequest(Purpose.WAIT)
        caches = [] if self.stopped else self._caches
        caught_up = [
            each.wait_for(each.catch_up(request), timeout, "catch up", each.state_changes) for each in caches
        ]
        return [*caught_up, Wait(self._changes, idle, timeout, error=why)]

    # Stopping

    def _fail(self, error: Exception) -> None:
        with self._lock:
            if self.stopped:
                return
            self.error = error
            self.begin_stop()
        endings.notify()  # Tell run() now, because no thread may end until a long reconcile has returned.
        log.warning("a controller has stopped unasked", controller=self.name, reason=str(error))

    def begin_stop(self) -> None:
        with self._lock:
            self.reconciler.stopping = self.stopped = True
        self.queue.shutdown()
        self._stop_listening()
        self._supervisor.end()
        self._changes.notify()

    def _stop_listening(self) -> None:
        self._gate.begin_stop()
        for listener in self._listeners:
            listener.cache.changes.remove(self._expectations.on_change)
            listener.cache.state_changes.remove(self._stale_gate.on_state_change)

    def _clean_up(self, workers: list[LibraryThread]) -> None:
        """Wait for the workers and the background requests to end, and then close timers and indexes.

        The supervisor thread calls this as its last step.
        """
        abort_at = clock.after(_GRACE_SECONDS)

        def has_ended() -> bool:
            nonlocal abort_at
            if self.on_loop is not None:
                self.on_loop.abandon_if_halted(stopping=True)
            if any(work.in_callback for work in self.running_work()):
                abort_at = math.inf
            elif clock.now() >= (abort_at := min(abort_at, clock.after(_GRACE_SECONDS))):
                self._abort.cancel()
            background = self.on_loop, self.events, self._hot_loops, self._gate
            return not any(each is not None and each.is_running() for each in (*workers, *background))

        self.begin_stop()
        Wait([endings, self._changes], has_ended, due=lambda: clock.after(RECHECK_SECONDS / 2)).block()
        if self._timers is not None:
            self._timers.close()
        for source in self._sources:
            source.close()
        self._hot_loops.close()

    def is_running(self) -> bool:
        parts: list[LibraryThread | Listener | Timers | None] = [
            *self._threads,
            *self._listeners,
            self._timers,
        ]
        return any(each is not None and each.is_running() for each in parts)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        if self.started and not self.stopped:
            self.error = InformerError("this process was forked, and the controller runs only in the parent")
            self.reconciler.stopping = self.stopped = True
