"""What runs a Controller: its listeners, its workers, and the gate that holds them back.

_lock guards _sources, _listeners, _running, the counts, and the start and stop. No reconcile or handler runs
under it.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import cast

from informer._cache.catch_up import CatchUpRequest, Purpose
from informer._cache.handlers import Callbacks
from informer._cache.listener import Listener, ListenerOptions
from informer._cache.shared_cache import AnyCache
from informer._cache.subscription import ThreadListener
from informer._client.client import client_over
from informer._controller.expectations import Expectations
from informer._controller.finalizer import FinalizerKeeper
from informer._controller.gate import ShardGate, StaleGate, warn_if_foreign
from informer._controller.hot_loops import HotLoops
from informer._controller.options import ControllerOptions, Source
from informer._controller.outcomes import Outcomes
from informer._controller.reconciler import Methods, Reconciler
from informer._controller.recorder import EventRecorder
from informer._controller.triggers import Triggers
from informer._controller.work import ControllerFence, Work
from informer._controller.workers import LoopEnded, LoopRunner, TimeLimit, TurnResult, run_here
from informer._controller.workqueue import RECONCILE_BOUNDS, Histogram, KeyQueue
from informer._informers.informer import Informer
from informer._model.delta import Delta
from informer._model.errors import InformerError, SyncError
from informer._runtime import clock, fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.leadership import Leadership, sharding_of
from informer._runtime.log import log
from informer._runtime.runnable import RECHECK_SECONDS, ControlLoop, stop, stop_at_exit
from informer._runtime.term import NO_FENCE, Term
from informer._runtime.threads import Executor, LibraryThread, endings, this_thread
from informer._runtime.timers import Timers, Watchdog
from informer._runtime.waiting import NeedsEventLoop, Notifier, Wait, running_loop

# At a stop, how long our own requests (finalizers, Events) may go on once no callback is running.
_GRACE = 0.5

_running_lock = fork.lock()  # guards _running_engines
_running_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def running_engines() -> list[Engine]:
    with _running_lock:
        return [each for each in _running_engines if not each.stopped]


def _as_field_manager(name: str) -> str:
    """The server takes up to 128 bytes of printable text."""
    return "".join(filter(str.isprintable, name)).encode()[:128].decode(errors="ignore")


class Engine:
    def __init__(self, methods: Methods, informer: Informer, name: str, options: ControllerOptions) -> None:
        self.name, self.informer, self.options = name, informer, options
        self.workers, self.leader = options.workers, options.leader
        self.cache = informer._cache
        self.queue: KeyQueue[str] = KeyQueue(interval=options.interval)
        self.results: Counter[str] = Counter()
        self.durations = Histogram(RECONCILE_BOUNDS)
        self.started = self.stopped = False
        self.error: Exception | None = None  # why it stopped, unless it was asked to
        self.on_loop: LoopRunner | None = None
        self._sharding = sharding_of(options.leader)
        self._elector = None if self._sharding else cast(Leadership | None, options.leader)
        self._shard_gate: ShardGate | None = None
        self._has_warned_of_a_foreign_key = False
        self._lock = threading.RLock()
        self._changes = Notifier()
        self._abort = CancelScope()
        self._sources: list[Source] = []
        self._caches: list[AnyCache] = []
        self._listeners: tuple[Listener, ...] = ()
        self._running: dict[Work, None] = {}
        self._threads: list[LibraryThread] = []
        self._timers: Timers | None = None
        self._loop = ControlLoop("a controller", controller=name)
        self._time_limit: TimeLimit | None = None
        self._expectations = Expectations(name, self.caches, self._release, self._loop.wake)
        self._stale_gate = StaleGate(name, self._sources, self.caches, self._loop.wake)
        client = replace(self.cache.scope.settings.client, field_manager=_as_field_manager(name))
        fence = ControllerFence(self.running_work, self._may_work)
        self.client = client_over(replace(client, fence=fence))
        self._host = client.transport.host
        self.finalizer = None
        if options.finalizer is not None:
            own_client = client_over(replace(client, cancel=self._abort, fence=fence))
            self.finalizer = FinalizerKeeper(
                options.finalizer, options.restore_finalizer, self.cache, own_client
            )
        self.reconciler = Reconciler(name, methods, self.cache.store, self.finalizer, self._stale_gate.holds)
        background_client = client_over(replace(client, cancel=self._abort, fence=NO_FENCE))
        self.events = EventRecorder(background_client, name, self._note_progress)
        self._hot_loops = HotLoops(name, background_client, options.debounce, self._loop.wake)
        self._outcomes = Outcomes(name, self.queue, self.events)
        self.triggers = Triggers(self.queue, self._hot_loops, options.debounce)
        fork.register(self)

    def __repr__(self) -> str:
        return f"<Controller {self.name}>"

    def running_work(self) -> list[Work]:
        with self._lock:
            return list(self._running)

    def _may_work(self) -> bool:
        """Whether it holds a term, or needs none."""
        if self._sharding is not None:
            return any(term.active for term in self._sharding.terms().values())
        return self._elector is None or ((term := self._elector.current()) is not None and term.active)

    def caches(self) -> list[AnyCache]:
        return self._caches

    def add_source(self, source: Source) -> None:
        with self._lock:
            if self.started and not self.stopped:
                self._subscribe(source)
            self._sources.append(source)
            self._caches = list(dict.fromkeys([*self._caches, source.cache]))
        self._stale_gate.on_state_change()

    def enqueue(self, key: str) -> None:
        self.triggers.on_enqueue(key)
        sharding = self._sharding
        if sharding is not None and not self._has_warned_of_a_foreign_key:
            self._has_warned_of_a_foreign_key = warn_if_foreign(self.name, sharding, key)

    # Starting

    def start(self) -> None:
        with self._lock:
            if self.stopped:
                raise RuntimeError(f"the controller {self.name} has been stopped: make a new one")
            if self.started:
                return
            if self.reconciler.is_async and running_loop() is None:
                raise NeedsEventLoop(
                    f"{self.name} has async methods: use `async with`, or `await run_async(...)`"
                )
            try:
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
        if self._sharding is not None:
            self._shard_gate = ShardGate(
                self.name, self._sharding, self.queue, self.triggers.failing, self._note_progress
            )
        for source in self._sources:
            self._subscribe(source)
        for _ in range(1 if self.on_loop else self.workers):
            work = functools.partial(self._work, timers, new_watchdog())
            self._threads.append(LibraryThread(f"worker {self.name}", work, self._fail))
        if self._shard_gate is not None:
            self._threads.append(self._shard_gate.start(self._fail))
        workers = list(self._threads)
        self._threads.append(
            self._loop.start(
                f"controller {self.name}",
                self._supervise,
                ExitStack(),
                self._fail,
                lambda: self._wind_up(workers),
            )
        )

    def _undo_start(self) -> None:
        """No reconcile has begun, so the controller can be started again."""
        timers, self._timers = self._timers, None  # which tells this attempt's workers to leave
        self._changes.notify()
        self._unsubscribe()
        for listener in self._listeners:
            stop(listener)
        for thread in self._threads:
            thread.join()
        self._listeners, self._threads, self.on_loop = (), [], None
        if timers is not None:
            timers.close()

    def _subscribe(self, source: Source) -> None:
        if self._shard_gate is None:
            self._listen(source, source.keys_of)
        else:
            self._shard_gate.add_source(source, functools.partial(self._listen, source))

    def _listen(self, source: Source, keys_of: Callable[[Delta], Iterable[str]]) -> None:
        def enqueue(delta: Delta) -> None:
            keys = tuple(keys_of(delta))
            self._stale_gate.note(source.cache, delta, keys)
            for key in keys:
                self.triggers.on_delta(key, delta, source.cache is self.cache and key == delta.object.key)

        options = ListenerOptions(
            self._elector,
            predicate=source.predicate,
            resync=source.resync,
            replay=self._sharding is None,
            replay_leaves=source.replay_leaves,
        )
        callbacks = Callbacks(enqueue, lambda: None, lambda: None, False, f"the controller {self.name}")
        listener = source.cache.subscribe(ThreadListener(source.cache, options, callbacks))
        listener.downstream_idle = self.is_idle
        listener.progress.add(self._on_listener_progress)
        source.cache.changes.add(self._expectations.on_change)
        source.cache.state_changes.add(self._stale_gate.on_state_change)
        self._stale_gate.on_state_change()
        self._listeners += (listener,)
        self._on_listener_progress()

    def _on_listener_progress(self) -> None:
        self._changes.notify()
        if not self.stopped and any(each.closed for each in self._listeners):
            this_thread.unawaited_stops.add(
                self
            )  # whoever stops its informer stops the controller, and does not wait
            self._loop.wake()

    def _note_progress(self) -> None:
        self._changes.notify()
        for listener in self._listeners:
            listener.settling.notify()

    # Working

    def _is_replayed(self, term: Term | None) -> bool:
        return all(each.replayed(term) for each in self._listeners)

    def _admit(self, key: str) -> Work | None:
        """Work that has entered the term, if all informers have replayed for it."""
        term = None if self._elector is None else self._elector.current()
        if (self._elector is not None and term is None) or not self._is_replayed(term):
            return None
        return Work(key, term, clock.now()) if term is None or term.enter() else None

    def gate_is_open(self) -> bool:
        work = self._admit("") if self.started and len(self._running) < self.workers else None
        if work is not None and work.term is not None:
            work.term.leave()
        return work is not None

    def _work(self, attempt: Timers, watchdog: Watchdog) -> None:
        def is_over() -> bool:
            return self.stopped or self._timers is not attempt

        while Wait(self._changes, lambda: is_over() or self.gate_is_open()).block() and not is_over():
            while len(self._running) < self.workers and (key := self.queue.get()) is not None:
                if self._stale_gate.park_if_held(key):
                    continue
                work = self._admit(key) if self._shard_gate is None else self._shard_gate.admit(key)
                if work is None:
                    self.queue.refund(key)
                    if self._shard_gate is not None:  # which keeps the key until its shard opens
                        self.triggers.forget(key)
                        self._outcomes.forget(key)
                        self._release(key)
                        continue
                    self._put_back(key)
                    break
                work.host, work.caches = self._host, self._caches
                work.is_stale_in = self._stale_gate.is_stale_in
                with self._lock:
                    self._running[work] = None
                try:
                    self.triggers.begin(work)
                    if self._time_limit is not None:
                        self._time_limit.begin(work)
                    if self.on_loop is None:
                        run_here(self.reconciler, work, watchdog, self._finish)
                    else:
                        self.on_loop.begin(work)
                        if len(self._running) == 1:
                            self._loop.wake()
                except BaseException:
                    self._leave(work)
                    raise

    def _put_back(self, key: str) -> None:
        self.queue.add(key, self.queue.lane_of(key))
        self._release(key)

    def _finish(self, work: Work, result: TurnResult) -> None:
        try:
            self._settle(work, result)
        except BaseException as error:  # on an event loop, no thread would die of it
            self._fail(InformerError(f"the reconcile of {work.key} was not settled: {type(error).__name__}"))
            self._leave(work)
            raise

    def _leave(self, work: Work) -> None:
        """Work that never left its term would keep the Lease from being released. It leaves only once."""
        with self._lock:
            if work not in self._running:
                return
            del self._running[work]
        if work.term is not None:
            work.term.leave()

    def _settle(self, work: Work, result: TurnResult) -> None:
        work.finished = True
        if self._time_limit is not None:
            result = self._time_limit.end(work, result)
        if isinstance(result, LoopEnded):
            self._fail(InformerError("its event loop has ended"))
        outcome = self._outcomes.settle(work, result)
        self.triggers.end(work, outcome)
        work.object = None
        work.writes_elsewhere.clear()
        work.ensured.clear()
        work.pending_prunes.clear()
        with self._lock:
            self.results[outcome.label] += 1
            self.durations.observe(clock.now() - work.began)
        self._leave(work)
        self._expectations.hold(work)
        self._changes.notify()

    def _release(self, key: str) -> None:
        self.queue.done(key)
        self._note_progress()

    def _supervise(self) -> float:
        for listener in self._listeners:
            if listener.closed and listener.error is None and listener.cache.factory_is_stopped:
                self.begin_stop()
            elif listener.closed:
                self._fail(listener.error or InformerError(f"{listener.cache!r} was stopped"))
        due = min(self._expectations.sweep(), self._stale_gate.sweep(self._put_back), self._hot_loops.sweep())
        if self.on_loop is not None and self._running:
            self.on_loop.abandon_if_halted(stopping=False)
            return min(due, clock.after(RECHECK_SECONDS))
        return due

    def stuck(self) -> list[str]:
        """What only a restart can cure."""
        keys = [] if self._time_limit is None else self._time_limit.stuck()
        return [f"the controller {self.name} is stuck on {key}, past its reconcile_timeout" for key in keys]

    # Being idle

    def is_idle(self) -> bool:
        """Whether every change in the caches has been reconciled with success. A standby is idle."""
        if self._shard_gate is not None and not self._shard_gate.is_idle():
            return False
        term = None if self._elector is None else self._elector.current()
        standby = self._elector is not None and term is None
        adds = self.queue.idle_at(count_pending=not standby)
        delivered = standby or (self._is_replayed(term) and all(each.is_idle() for each in self._listeners))
        return (
            adds is not None
            and delivered
            and adds == self.queue.idle_at(count_pending=not standby)
            and self.events.is_idle()
        )

    def idleness(self, timeout: float | None) -> list[Wait]:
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
        endings.notify()  # for run(), as every worker may be in a long reconcile
        log.warning("a controller has stopped unasked", controller=self.name, reason=str(error))

    def begin_stop(self) -> None:
        with self._lock:
            self.reconciler.stopping = self.stopped = True
        self.queue.shutdown()
        self._unsubscribe()
        self._loop.end()
        self._changes.notify()

    def _unsubscribe(self) -> None:
        if self._shard_gate is not None:
            self._shard_gate.begin_stop()
        for listener in self._listeners:
            listener.begin_stop()
            listener.cache.changes.remove(self._expectations.on_change)
            listener.cache.state_changes.remove(self._stale_gate.on_state_change)

    def _wind_up(self, workers: list[LibraryThread]) -> None:
        abort_at = clock.after(_GRACE)

        def has_ended() -> bool:
            nonlocal abort_at
            if self.on_loop is not None:
                self.on_loop.abandon_if_halted(stopping=True)
            if any(work.in_callback for work in self.running_work()):
                abort_at = math.inf
            elif clock.now() >= (abort_at := min(abort_at, clock.after(_GRACE))):
                self._abort.cancel()
            helpers = self.on_loop, self.events, self._hot_loops
            return not any(each is not None and each.is_running() for each in (*workers, *helpers))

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
