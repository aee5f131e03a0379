"""What runs a Controller: its subscriptions, its workers, and the gate that holds them back.

_lock guards _sources, _subscriptions, _running, the counts, and the start and stop. No reconcile or
handler runs under it.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from informer._controller.events import EventRecorder
from informer._controller.expectations import Expectations
from informer._controller.finalizer_keeper import FinalizerKeeper
from informer._controller.histogram import RECONCILE_BOUNDS, Histogram
from informer._controller.reconciler import Interrupted, LoopClosed, Methods, Reconciler
from informer._controller.work import Work, current_work, work_client
from informer._controller.workqueue import WorkQueue
from informer._delivery.subscription import Subscription
from informer._delivery.view import CacheView
from informer._informers.informer import Informer
from informer._model.delta import Cause, Delta
from informer._model.errors import NotLeader, SyncError
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.fronts import inner
from informer._runtime.lifetime import Stoppable, is_alive, spawn
from informer._runtime.log import log
from informer._runtime.term import Leadership, Term
from informer._runtime.waiting import Demand, Notifier, Wait, running_loop

# At a stop, how long our own requests (finalizers, Events) may go on once no callback is running.
_GRACE = 0.5
_STOP_POLL = 0.002

running_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
running_engines_lock = threading.Lock()  # guards running_engines


@dataclass(frozen=True)
class Source:
    view: CacheView
    keys_of: Callable[[Delta], Iterable[str]]
    predicate: Callable[[Delta], object] | None = None
    resync: float | None = None


class Engine(Stoppable):
    def __init__(
        self,
        methods: Methods,
        informer: Informer,
        name: str,
        workers: int,
        leader: Leadership | None,
        finalizer: str | None,
        restore_finalizer: bool,
    ) -> None:
        self.name, self.informer, self.workers, self.leader = name, informer, workers, leader
        self.queue: WorkQueue[str] = WorkQueue()
        self.results: Counter[str] = Counter()
        self.durations = Histogram(RECONCILE_BOUNDS)
        self.started = self.stopped = False
        self._lock = threading.RLock()
        self._changes = Notifier()
        self._abort = Cancellation()
        self._sources: list[Source] = []
        self._subscriptions: tuple[Subscription, ...] = ()
        self._running: list[Work] = []
        self._threads: list[threading.Thread] = []
        client = informer._settings.client
        self.client = work_client(client, self.running_work)
        self.finalizer = None
        if finalizer is not None:
            own_client = work_client(client, self.running_work, self._abort)
            self.finalizer = FinalizerKeeper(finalizer, restore_finalizer, informer, own_client)
        self.reconciler = Reconciler(methods, informer, self.finalizer)
        self.events = EventRecorder(work_client(client, list, self._abort), name, self._changes.notify)
        self._write_wait = Expectations(name, self._release)

    def running_work(self) -> list[Work]:
        with self._lock:
            return list(self._running)

    def views(self) -> list[CacheView]:
        with self._lock:
            return list(dict.fromkeys(source.view for source in self._sources))

    def add_source(self, source: Source) -> None:
        with self._lock:
            self._sources.append(source)
            if self.started and not self.stopped:
                self._subscribe(source)

    def start(self) -> None:
        with self._lock:
            if self.stopped:
                raise RuntimeError(f"the controller {self.name} has been stopped: make a new one")
            if self.started:
                return
            if self.reconciler.is_async:
                self.reconciler.loop = running_loop()
                if self.reconciler.loop is None:
                    raise TypeError(
                        f"{self.name} has async methods: use `async with`, or `await run_async(...)`"
                    )
            self.started = True
            try:
                for source in self._sources:
                    self._subscribe(source)
            except BaseException:
                self._begin_stop()
                raise
            workers = [spawn(f"worker {self.name}", self._work) for _ in range(self.workers)]
            self._threads = [*workers, spawn(f"controller {self.name}", lambda: self._supervise(workers))]
            with running_engines_lock:
                running_engines.add(self)

    def _subscribe(self, source: Source) -> None:
        def enqueue(delta: Delta) -> None:
            fresh = delta.cause is not Cause.REPLAY and delta.cause is not Cause.RESYNC
            for key in source.keys_of(delta):
                self.queue.add(key, fresh=fresh)

        subscription = source.view.add_handler(
            enqueue, leader=self.leader, predicate=source.predicate, resync=source.resync
        )
        subscription._downstream_idle = self.is_idle
        subscription._feed.progress.add(self._on_feed_progress)
        source.view._changes.add(self._write_wait.on_change)
        self._subscriptions += (subscription,)
        self._changes.notify()

    def _on_feed_progress(self) -> None:
        self._changes.notify()
        if any(each._feed.closed for each in self._subscriptions):
            self._write_wait.bell.ring()

    def _is_replayed(self, term: Term | None) -> bool:
        return all(each._feed.replayed(term) for each in self._subscriptions)

    def _admit(self, key: str) -> Work | None:
        """Work that has entered the term, if all informers have replayed for it."""
        term = None if self.leader is None else self.leader.current()
        if (self.leader is not None and term is None) or not self._is_replayed(term):
            return None
        return Work(key, term) if term is None or term.enter() else None

    def _gate_is_open(self) -> bool:
        work = self._admit("")
        if work is not None and work.term is not None:
            work.term.leave()
        return work is not None or self.stopped

    def _work(self) -> None:
        while Wait(self._changes, self._gate_is_open, None).block():
            while True:
                if (key := self.queue.get()) is None:
                    return
                if (work := self._admit(key)) is None:
                    break
                self._process(work)
            self.queue.add(key, fresh=False)
            self._release(key)

    def _process(self, work: Work) -> None:
        with self._lock:
            self._running.append(work)
        began, token = time.monotonic(), current_work.set(work)
        result = self._reconcile(work)
        current_work.reset(token)
        work.finished = True
        with self._lock:
            self._running.remove(work)
            self.results[result] += 1
            self.durations.observe(time.monotonic() - began)
        if work.term is not None:
            work.term.leave()
        self._write_wait.hold(work, self._informers)

    def _reconcile(self, work: Work) -> str:
        """Returns controller-runtime's name for the outcome."""
        try:
            requeue = self.reconciler.run(work)
        except LoopClosed:
            self._begin_stop()
        except Cancelled:
            pass
        except NotLeader:
            log.info("leadership was lost during a reconcile", controller=self.name, key=work.key)
            self.queue.retry(work.key)
        except Interrupted:
            delay = self.queue.retry(work.key)
            log.warning("a reconcile was cancelled", controller=self.name, key=work.key, retry_in=delay)
        except BaseException:
            delay = self.queue.retry(work.key)
            log.exception("reconcile failed", controller=self.name, key=work.key, retry_in=delay)
        else:
            self.queue.forget(work.key)
            if requeue is None:
                return "success"
            self.queue.add_after(work.key, requeue.after)
            return "requeue_after" if requeue.after else "requeue"
        return "error"

    def _informers(self) -> list[Informer]:
        return list(dict.fromkeys(informer for view in self.views() for informer in view._informers()))

    def _release(self, key: str) -> None:
        self.queue.done(key)
        self._changes.notify()

    def _supervise(self, workers: list[threading.Thread]) -> None:
        while not self.stopped:
            if any(each._feed.closed for each in self._subscriptions):
                log.debug("stopping, as one of its informers has", controller=self.name)
                self._begin_stop()
                break
            began = time.monotonic()
            soonest = self._write_wait.sweep()
            time.sleep(min(time.monotonic() - began, 0.05))  # with many keys held, leave the workers some CPU
            self._write_wait.bell.wait(soonest)
        quiet_since = time.monotonic()
        while any(map(is_alive, workers)) or self.events.is_running():
            if any(work.in_callback for work in self.running_work()):
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since > _GRACE:
                self._abort.cancel()
            time.sleep(_STOP_POLL)
        inner(self.client).transport.close_idle()

    def is_idle(self) -> bool:
        """Whether every change in the caches has been reconciled with success. A standby is idle."""
        term = None if self.leader is None else self.leader.current()
        standby = self.leader is not None and term is None
        adds = self.queue._idle_at(count_pending=not standby)
        delivered = standby or (
            self._is_replayed(term) and all(s._feed.is_idle() for s in self._subscriptions)
        )
        return (
            adds is not None
            and delivered
            and adds == self.queue._idle_at(count_pending=not standby)
            and self.events.is_idle()
        )

    def idleness(self, timeout: float | None) -> list[Demand]:
        if not self.started:
            raise RuntimeError(f"the controller {self.name} has not been started: use `with`, or start()")

        def idle() -> bool:
            if self.stopped:
                raise SyncError(f"the controller {self.name} is stopped")
            return self.is_idle()

        def why() -> SyncError:
            failing = self.queue._failing()
            cause = f"{', '.join(failing[:3])} keeps failing; see the log" if failing else "it still has work"
            return SyncError(f"the controller {self.name} was not idle within {timeout:g} s: {cause}")

        caught_up = [
            view._demand(view._catch_up(), timeout, "catch up", view._state_changes) for view in self.views()
        ]
        return [*caught_up, Demand(Wait(self._changes, idle, timeout), why)]

    def _begin_stop(self) -> None:
        with self._lock:
            self.reconciler.stopping = True
            self.stopped = True
            subscriptions = self._subscriptions
        self.queue.shutdown()
        for subscription in subscriptions:
            subscription._begin_stop()
        for view in self.views():
            view._changes.remove(self._write_wait.on_change)
        with running_engines_lock:
            running_engines.discard(self)
        self._write_wait.bell.ring()
        self._changes.notify()

    def _is_running(self) -> bool:
        return any(map(is_alive, self._threads)) or any(each._is_running() for each in self._subscriptions)

    def __repr__(self) -> str:
        return f"<Controller {self.name}>"
