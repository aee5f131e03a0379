"""The reflector: lists, then watches, and is the only writer of its Partition. It never gives up.

It is a task on the reflectors' loop, which does what the state machine says and reports what happened.
Events are stored on the loop itself, unless that would run user code. Those events, and every list, go to a
worker thread, and the task waits for it. So a Reflector's own code never runs on two threads at once.

It needs no lock: other threads only read its fields, or set a flag and then cancel _interrupt.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from informer._cache.catch_up import AwaitedWrite, CatchUp, CatchUpRequest, DoneCheck, Purpose, went_back
from informer._cache.indexer import Change, Indexer, Partition
from informer._cache.packer import Packer
from informer._cache.reflector_context import Assignment, ReflectorChannel, Verdict
from informer._cache.reflector_state import (
    CATCHING_UP,
    Doubt,
    Failed,
    Happened,
    Outcome,
    Pace,
    Phase,
    ReflectorState,
    ReflectorStatus,
    State,
    WatchEnded,
    step,
)
from informer._client.decoder import ObjectReader
from informer._client.list_watch import Event, ListerWatcher, Pager
from informer._model import rawjson
from informer._model.delta import Cause
from informer._model.errors import ApiError, ConfigError, Forbidden, InformerError, NotFound, Unreachable
from informer._model.object import Object, read_head
from informer._model.rawjson import Malformed, Members
from informer._model.resource import url_path
from informer._model.validation import version_order
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.log import log
from informer._runtime.retry import Backoff, FailureTracker, drop_locals, retry_after
from informer._runtime.threads import log_executor, report_death
from informer._runtime.timers import Watchdog
from informer._transport.connections import REFLECTOR_THREAD
from informer._transport.errors import status_error

T = TypeVar("T")

# No server is restored from a backup this quickly.
_BRIEF_BREAK = 3.0
_DOUBTFUL_WATCH = 5
# The server sends a bookmark 2 s before a watch ends, and none on a shorter watch. Without bookmarks, the
# resourceVersion of an informer whose objects do not change would expire.
_SHORTEST_WATCH = 4
# A starting API server refuses everyone for a moment, and its discovery is not yet whole.
_LASTING_REFUSAL = 5.0
# Events that are slow to read, as with a slow transform, reach the store this often and not only as a batch.
_COMMIT_EVERY = 0.1
_IS_GONE = {"ADDED": False, "MODIFIED": False, "DELETED": True}


class Reflector:
    def __init__(
        self,
        assignment: Assignment,
        namespace: str | None,
        partition: Partition,
        first_cause: Cause = Cause.RELIST,
    ) -> None:
        """Starts at once. Raises RuntimeError if the reflectors' thread is needed, and cannot be had."""
        self._assignment = assignment
        self._client = assignment.settings.client
        self._kind = assignment.kind
        self.namespace = namespace
        self._partition = partition
        self._list_cause = first_cause
        self._state = ReflectorState()
        self._shown: tuple[State, Exception | None] = State.STARTING, None
        self._faults = FailureTracker("the informer's list or watch", Backoff(), quiet=assignment.quiet)
        self._watchdog = Watchdog(assignment.timers, "a transform or index function", **self.log_fields())
        self._catch_up = CatchUp(self, partition, assignment)
        self._watchdog.on_overdue_change = self._doubt_the_store
        self._pace = Pace(self.log_fields)
        self._pager = Pager(assignment.settings.page_size)
        self._reader: ObjectReader | None = None
        self._packer = Packer(partition, confidential=True)  # made again once the kind is known
        self._stop, self._interrupt = CancelScope(), CancelScope()
        self._asked: set[Happened] = set()
        self._listed = False
        self._key_in_first_list: str | None = None
        self._is_cut_off = False  # a list or watch has failed, and no watch has opened since
        self._was_resumed_at_once = True  # since then there has been neither a backoff nor a list
        self._lists = self._received = self._news = 0
        self._contact_at = clock.now()
        self._live_at = 0.0  # when a list or watch last worked; an error from the server does not count
        self._refused_since: float | None = None
        self._delay = 0.0  # of the next backoff
        self._job = REFLECTOR_THREAD.submit(self._run())

    def is_listed(self) -> bool:
        # Handlers can be given the first list, and read the cache, a moment before _listed is set.
        return self._listed or self._partition.get(self._key_in_first_list) is not None

    def is_absent(self) -> bool:
        return self._shown[0] is State.ABSENT

    def why_stale(self) -> str | None:
        """None unless a fault may have left its objects behind the server. Asking may begin a catch-up."""
        is_working = self._shown[0] in (State.STARTING, State.WATCHING) and not self._is_cut_off
        if self.is_absent() or (is_working and not self._watchdog.overdue and self._catch_up.is_trusted()):
            return None
        (status,) = self.statuses()
        return CATCHING_UP if status.error is None else status.explain()

    def catch_up(self, request: CatchUpRequest) -> DoneCheck:
        matched = self._catch_up.ask(request)
        return lambda: matched() or self.is_absent()

    def has_seen(self, write: AwaitedWrite, store: Indexer) -> bool:
        absent, version = self.is_absent(), self._partition.version
        cached = store.get(write.key or store.identity(write.object))
        return absent or write.is_shown(version, cached, self._assignment.spec.selection)

    def statuses(self) -> list[ReflectorStatus]:
        state, error = self._shown
        if (hang := self._watchdog.overdue) is not None:
            state, error = State.RETRYING, InformerError(hang)
        return [
            ReflectorStatus(
                str(self._kind),
                self.namespace,
                state,
                error or self._catch_up.error or self._pace.lag(),
                self._partition.version,
                self._contact_at,
                self._lists,
                self._received,
                self._state.just_listed,
                self._faults.count + self._catch_up.faults.count,
                (self._faults if self._faults.count else self._catch_up.faults).since,
            )
        ]

    def reconnect(self) -> None:
        self._interrupt.cancel()

    def end_backoff(self) -> None:
        interrupt = self._interrupt
        if self._state.phase is Phase.BACKING_OFF:
            interrupt.cancel()

    def relist(self, *, restored: bool = False) -> None:
        self._asked.add(Happened.SERVER_WENT_BACK if restored else Happened.RELIST_ASKED)
        self.reconnect()

    def retire(self, cause: Cause) -> None:
        """Stop, and take its objects out of the store."""
        self.begin_stop()
        self._partition.retire(cause)
        self._watchdog.close()

    def begin_stop(self) -> None:
        self._stop.cancel()
        self.reconnect()

    def is_running(self) -> bool:
        return not self._job.done or REFLECTOR_THREAD.is_ending() or log_executor.is_ending()

    def lister(self) -> ListerWatcher:
        settings, spec, reader = self._assignment.settings, self._assignment.spec, self._reader
        resource = self._kind.resource if reader is None else reader.resource
        assert resource is not None
        # A server that is slow rather than silent gets longer with each try.
        patience = (settings.watch_timeout + 3) * min(1 + self._faults.count, 10)
        path, query = url_path(resource, self.namespace), spec.selection.query()
        return ListerWatcher(self._channel(), path, query, spec.metadata_only, patience)

    def _channel(self) -> ReflectorChannel:
        return ReflectorChannel(self._client.transport, self._stop, self._assignment.tasks)

    def log_fields(self) -> dict[str, str]:
        return {"resource": str(self._kind)} | ({"namespace": self.namespace} if self.namespace else {})

    async def _run(self) -> None:
        try:
            while await self._take_step():
                await asyncio.sleep(0)  # a step that fails before it waits must not keep the loop to itself
        except BaseException as error:
            report_death(f"reflector {self._kind}", error, lambda cause: self._show(State.STOPPED, cause))
        await self._client.transport.close_idle_on(REFLECTOR_THREAD)

    async def _take_step(self) -> bool:
        # An interrupt that came during the failed request also ends the backoff after it.
        if self._state.phase is not Phase.BACKING_OFF:
            self._interrupt = CancelScope()
        if self._stop.cancelled:
            return False
        while self._asked:
            self._state = step(self._state, self._asked.pop())
        if not self._state.trust_versions:  # the server was restored from a backup
            self._note_cut_off()
        with suppress(Cancelled):
            self._advance(await self._act())
        return True

    async def _act(self) -> Outcome:
        try:
            if self._state.phase is Phase.BACKING_OFF:
                return await self._rest()
            if self._state.phase is Phase.ABSENT or self._kind.resource is None:
                return await self._stay_absent()
            if self._reader is None or self._reader.resource != self._kind.resource:
                self._reader = self._new_reader()
                self._packer = Packer(self._partition, confidential=self._reader.resource.kind == "Secret")
                return Happened.KIND_FOUND
            outcome = await (self._list if self._state.phase is Phase.LISTING else self._watch)(self._reader)
            return await self._follow_kind(self._reader, outcome)
        except Cancelled:
            raise
        except Exception as error:
            self._watchdog.stop()
            return Failed(error)

    async def _write(self, work: Callable[[], T]) -> T:
        """Run, on a worker, what takes the store's write lock or may run user code."""
        tasks = self._assignment.tasks
        if tasks.is_busy():  # the transform or index function of another namespace may be hanging
            self._watchdog.start()
        try:
            return await tasks.compute(work)
        finally:
            self._watchdog.stop()

    def _advance(self, outcome: Outcome) -> None:
        self._state = step(self._state, outcome)
        if isinstance(outcome, WatchEnded) and outcome.healthy:
            self._recover()
        if isinstance(outcome, Happened) or (error := outcome.error) is None:
            return
        self._note_cut_off()
        if isinstance(error, ApiError):
            self._contact_at = clock.now()
        if self._state.phase is Phase.BACKING_OFF:
            self._was_resumed_at_once = False
            self._delay = self._faults.failed(error, **self.log_fields())
            drop_locals(error)
            self._show(State.RETRYING, error)
        elif isinstance(error, ApiError):
            log.info(
                "the server no longer has the events to resume from; listing afresh", **self.log_fields()
            )
        elif not self._assignment.quiet:
            self._pace.broke(error)

    async def _rest(self) -> Happened:
        asked = retry_after(self._shown[1])
        await self._stop.sleep_async(asked)
        with suppress(Cancelled):
            await self._interrupt.sleep_async(max(self._delay - asked, asked * random.random() / 10))
        return Happened.RESTED

    def _new_reader(self) -> ObjectReader:
        resource, spec = self._kind.resource, self._assignment.spec
        assert resource is not None
        if self.namespace is not None and not resource.namespaced:
            raise ConfigError(f"{resource} are cluster-scoped: ask for them with no namespace")
        return ObjectReader(
            resource,
            metadata_only=spec.metadata_only,
            keep_managed_fields=spec.keep_managed_fields,
            transform=spec.transform,
        )

    async def _list(self, reader: ObjectReader) -> Outcome:
        number = self._catch_up.list_begins()
        known = self._partition.get if self._lists and self._state.trust_versions else None
        objects: dict[str, Object] = {}

        def read_with_transform(item: Members, known: Callable[[str], Object | None] | None) -> Object:
            self._watchdog.start()
            try:
                return reader.read(item, known)
            finally:
                self._watchdog.stop()

        read = read_with_transform if self._assignment.spec.transform else reader.read

        def take(item: Members) -> None:
            obj = read(item, known)
            if not (key := obj.key):
                raise Malformed("an item has no name")
            objects[key] = obj
            self._received = len(objects)
            self._packer.listed(obj)

        def start() -> Callable[[Members], None]:
            objects.clear()
            return take

        try:
            version = await self._pager.read_all(self.lister(), start)
        except BaseException as error:
            self._packer.list_ends()
            if isinstance(error, InformerError):
                return Failed(error)
            raise
        self._key_in_first_list = self._key_in_first_list or next(iter(objects), None)
        return await self._write(partial(self._store_list, objects, version, number))

    def _store_list(self, objects: dict[str, Object], version: str, number: int) -> Outcome:
        self._packer.list_ends()
        self._watchdog.start()
        self._partition.replace(objects, self._list_cause, version)
        self._watchdog.stop()
        self._listed, self._lists, self._list_cause = True, self._lists + 1, Cause.RELIST
        self._note_live()
        self._kind.listed()
        self._catch_up.listed(number)
        self._was_resumed_at_once = False  # the watch has yet to bring what changed during the list
        # A watch is opened next. Until one holds, a fault that went before is not over.
        self._show(State.RETRYING if self._faults.count else State.WATCHING, self._shown[1])
        return Happened.LISTED if version else Happened.LISTED_WITHOUT_VERSION

    async def _watch(self, reader: ObjectReader) -> Outcome:
        start, news_before, lister = self._partition.version or "", self._news, self.lister()
        # Spread out, so that informers which started together do not reconnect together.
        seconds = max(
            _SHORTEST_WATCH, round(self._assignment.settings.watch_timeout * random.uniform(0.8, 1))
        )
        if self._state.doubt is Doubt.SLIGHT:
            seconds = min(seconds, _DOUBTFUL_WATCH)
        asked_at, opened_at, must_check = clock.now(), None, False

        def ended(error: Exception | None = None, *, interrupted: bool = False) -> WatchEnded:
            open_for = None if opened_at is None else clock.now() - opened_at
            checked = must_check and opened_at is not None
            return WatchEnded(error, open_for, self._news > news_before, checked, interrupted)

        try:
            async with lister.watch(start, seconds, self._interrupt) as batches:
                must_check = self._state.doubt is Doubt.GRAVE or clock.now() - self._live_at > _BRIEF_BREAK
                if not start:  # such a watch begins now, and may have missed a change since the list
                    self._catch_up.ask(CatchUpRequest(Purpose.WAIT))
                elif must_check and await went_back(
                    lister, reader.resource, start, await self._write(self._newest)
                ):
                    log.warning("the server has gone back in time; listing afresh", **self.log_fields())
                    return Happened.SERVER_WENT_BACK
                opened_at = self._note_watch_opened()
                async for events in batches:
                    self._pace.batch_begins(events)
                    try:
                        if self._assignment.tasks.runs_user_code() or self._partition.is_being_written():
                            await self._write(partial(self._apply_all, reader, events))
                        else:
                            self._apply_all(reader, events)
                    finally:
                        self._pace.batch_ends()
        except Cancelled:
            return ended(interrupted=True)
        except (ApiError, Unreachable) as error:
            return ended(error)
        if self._note_live() - asked_at < seconds * 0.9:
            return ended(Unreachable(f"the watch of {lister.path} ends as soon as it begins"))
        return ended()

    def _newest(self) -> Object | None:
        with self._partition.held_still() as objects:
            return max(objects.values(), key=lambda obj: version_order(obj.resource_version), default=None)

    def _apply_all(self, reader: ObjectReader, events: list[Event]) -> None:
        rest = iter(events)
        while self._apply(reader, rest):
            self._interrupt.check()
            self._pace.warn_if_behind(clock.now())

    def _apply(self, reader: ObjectReader, events: Iterator[Event]) -> bool:
        """True if it stopped short, to let the store have what was read so far."""
        commit_at = clock.now() + _COMMIT_EVERY
        changes: list[Change] = []
        version = before = self._partition.version or ""
        self._watchdog.start()
        try:
            for event in events:
                gone = _IS_GONE.get(event.type)
                if gone is not None:
                    obj = reader.read(event.object)
                    if not obj.key or (before and not obj.resource_version):
                        raise Malformed("its object has no name or no resourceVersion")
                    changes.append((obj, gone))
                    version = obj.resource_version
                elif event.type == "BOOKMARK":
                    version = read_head(event.object).resource_version or version
                elif event.type == "ERROR":
                    status = {name: rawjson.decode(value) for name, value in event.object.items()}
                    raise status_error(status, f"WATCH {url_path(reader.resource, self.namespace)}")
                else:
                    raise Malformed("it has an unknown type")
                if clock.now() > commit_at:
                    return True
            return False
        finally:
            # With no version to begin at, a watch first repeats the objects, so its events prove nothing.
            version = before and version
            self._partition.apply(changes, Cause.WATCH, version)
            self._watchdog.stop()
            self._note_live()
            if version != before:
                self._news += 1
                self._recover()
            if self._catch_up.watched(changes, version):
                self._assignment.on_state_change(False)
            else:
                self._assignment.on_progress()
            self._packer.watched(changes)

    def _note_cut_off(self) -> None:
        if not self._is_cut_off:
            self._is_cut_off = True
            self._assignment.on_state_change(False)

    def _note_watch_opened(self) -> float:
        was_cut_off = self._is_cut_off
        # The events of the break are still on their way. A watch that broke while it was delivering, and was
        # resumed at once, is no further behind than any watch may be.
        was_brief = self._was_resumed_at_once and clock.now() - self._live_at <= _BRIEF_BREAK
        if (was_cut_off or self._shown[0] is State.RETRYING) and not was_brief:
            self._catch_up.doubt()
        self._is_cut_off, self._was_resumed_at_once = False, True
        opened_at, self._refused_since = self._note_live(), None
        if was_cut_off or self._shown != (State.WATCHING, None):
            self._show(State.WATCHING, None)
        return opened_at

    def _doubt_the_store(self) -> None:
        self._catch_up.doubt()
        self._assignment.on_state_change(False)

    def _note_live(self) -> float:
        self._contact_at = self._live_at = clock.now()
        return self._live_at

    def _recover(self) -> None:
        if self._faults.count:
            self._faults.recovered(**self.log_fields())

    async def _follow_kind(self, reader: ObjectReader, outcome: Outcome) -> Outcome:
        """A refusal may have an explanation: the kind has gone, or moved to another version."""
        error = None if isinstance(outcome, Happened) else outcome.error
        if isinstance(error, Forbidden):
            # An uninstall often takes our rights along, and then there is never a 404.
            self._refused_since = self._refused_since or clock.now()
            if not self._listed or clock.now() - self._refused_since < _LASTING_REFUSAL:
                return outcome
        elif not isinstance(error, NotFound):
            if error is not None:
                self._refused_since = None
            return outcome
        verdict = self._kind.judge(
            await self._client.discovery.refresh_through(self._channel()), reader.resource
        )
        return {Verdict.GONE: Happened.KIND_GONE, Verdict.MOVED: Happened.KIND_FOUND}.get(verdict, outcome)

    async def _stay_absent(self) -> Happened:
        since = clock.now()
        self._catch_up.list_begins()
        await self._write(lambda: self._partition.replace({}, Cause.RELIST, None))
        self._listed, self._reader = True, None
        self._faults.reset()
        self._is_cut_off = False
        self._show(State.ABSENT, None)
        await self._assignment.wait_for_kind(since, self._stop)
        self._show(State.STARTING, None)
        return Happened.KIND_FOUND

    def _show(self, state: State, error: Exception | None) -> None:
        before, self._shown = self._shown, (state, error)
        self._assignment.on_state_change(error is not None or before[1] is not None)
