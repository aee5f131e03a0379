"""Reflector: lists and watches one kind, in one namespace or in all, and keeps its Partition up to date.

1. `_list` reads all the objects, and replaces the contents of the Partition in one step.
2. `_watch` opens a watch from the list's resourceVersion.
3. `_apply` decodes each batch of events, and hands the changes to the Partition. indexer.py takes them from
   there to the handlers' delta queues.
4. When a list or watch ends, `step` in reflector_state.py decides what comes next: another watch, a list, a
   backoff, or waiting for the kind to be installed. A reflector never gives up.

A reflector is a task on one event loop that all reflectors share, so it must not block or run user code
there. A worker thread handles every list, and any events that need a transform or an index function. The task
waits for that worker, so a Reflector's own code never runs on two threads at once.

There is no lock. Other threads only read the fields, or set a flag and then cancel _interrupt.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from informer._cache.catch_up import AwaitedWrite, CatchUp, CatchUpRequest, DoneCheck, Purpose, went_back
from informer._cache.indexer import Change, Indexer, Partition
from informer._cache.packer import Packer
from informer._cache.reflector_context import ReflectorChannel, ReflectorConfig, Verdict
from informer._cache.reflector_state import (
    CATCHING_UP,
    Failed,
    Happened,
    Outcome,
    Phase,
    ReflectorState,
    ReflectorStatus,
    RestoreCheck,
    State,
    WatchEnded,
    WatchMonitor,
    step,
)
from informer._client.decoder import ObjectReader
from informer._client.list_watch import Event, ListerWatcher, Pager
from informer._model import rawjson
from informer._model.delta import Cause
from informer._model.errors import (
    ApiError,
    ConfigError,
    Forbidden,
    InformerError,
    NotFound,
    UnknownResource,
    Unreachable,
)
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

# If a reflector was out of contact for at most this many seconds, it assumes that the server was not restored
# from a backup meanwhile.
_BRIEF_BREAK = 3.0
# The first watch after a broken connection lasts only this many seconds. A server that was restored from a
# backup sends no events, and the reflector checks for that when the watch ends.
_WATCH_AFTER_A_BREAK = 5
# The server sends a bookmark 2 s before a watch ends, and none on a shorter watch. Without bookmarks, the
# resourceVersion of an informer whose objects do not change would expire.
_SHORTEST_WATCH = 4
# If a batch of events is slow to decode, as with a slow transform, the part done so far is stored this often.
_STORE_EVERY = 0.1
_IS_GONE = {"ADDED": False, "MODIFIED": False, "DELETED": True}


class _Chunk(NamedTuple):
    """Watch events that have been decoded, and are stored together. It is usually a whole batch."""

    changes: list[Change]
    version: str  # the store's resourceVersion after these changes
    moves_version: bool  # `version` differs from the store's version before these changes.
    is_last: bool  # The batch has no more events.
    error: Exception | None  # why the event after these changes could not be decoded


class Reflector:
    def __init__(
        self,
        config: ReflectorConfig,
        namespace: str | None,
        partition: Partition,
        first_cause: Cause = Cause.RELIST,
    ) -> None:
        """Start listing and watching. Raises RuntimeError if the reflectors' thread cannot be started.

        The deltas of the first list get `first_cause` as their cause.
        """
        self._config = config
        self._client = config.settings.client
        self._kind = config.kind
        self.namespace = namespace
        self._partition = partition
        self._list_cause = first_cause
        self._state = ReflectorState()
        self._status: tuple[State, Exception | None] = State.STARTING, None
        self._faults = FailureTracker("the informer's list or watch", Backoff(), quiet=config.quiet)
        self._watchdog = Watchdog(config.timers, "a transform or index function", **self.log_fields())
        self._catch_up = CatchUp(self, partition, config)
        self._watchdog.on_overdue_change = self._distrust_the_store
        self._monitor = WatchMonitor(self.log_fields)
        self._pager = Pager(config.settings.page_size)
        self._reader: ObjectReader | None = None
        self._packer = Packer(partition, confidential=True)  # This is replaced once the kind is known.
        # _stop ends the reflector. _interrupt ends only the present watch or backoff, and is then replaced.
        self._stop, self._interrupt = CancelScope(), CancelScope()
        self._requested: set[Happened] = set()  # the relists that other threads have asked for
        self._listed = False
        self._key_in_first_list: str | None = None
        self._is_cut_off = False  # A list or watch has failed, and no watch has opened since.
        self._was_resumed_at_once = True  # There has been no backoff and no list since a watch last opened.
        self._lists = self._received = 0
        self._progress = 0  # how many times watch events have moved the store's resourceVersion on
        self._live_at = 0.0  # when a list or watch last got a reply that was not an error
        self._contact_at = clock.now()  # when a list or watch was last seen to keep the store up to date
        # When the open watch began, or 0. That moment counts as contact unless the watch turns out to fail.
        self._opened_at = 0.0
        self._was_silent = False  # The latest watch delivered nothing, and the server never ended it.
        self._delay = 0.0  # the length of the next backoff, in seconds
        self._job = REFLECTOR_THREAD.submit(self._run())

    def is_listed(self) -> bool:
        # A handler can get the first list, and read the cache, a moment before _listed is set. So also look
        # for one object of that list in the store.
        return self._listed or self._partition.get(self._key_in_first_list) is not None

    def is_absent(self) -> bool:
        return self._status[0] is State.ABSENT

    def why_stale(self) -> str | None:
        """Return why the cached objects may be behind the server after a fault, or None if they are not.

        If the fault is over, this call begins a check of the cached objects against the server. The answer
        becomes None once they match.
        """
        is_working = self._status[0] in (State.STARTING, State.WATCHING) and not self._is_cut_off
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
        return absent or write.is_shown(version, cached, self._config.spec.selection)

    def statuses(self) -> list[ReflectorStatus]:
        state, error = self._status
        if error is not None:
            is_refused = self._faults.is_refused
        else:
            is_refused = self._catch_up.error is not None and self._catch_up.faults.is_refused
        if (hang := self._watchdog.overdue) is not None:
            state, error = State.RETRYING, InformerError(hang)
        # While the kind is not installed, each read of discovery that lacks it confirms the empty store.
        confirmed_at = self._kind.missing_at if state is State.ABSENT else self._opened_at
        return [
            ReflectorStatus(
                str(self._kind),
                self.namespace,
                state,
                error or self._catch_up.error or self._monitor.lag(),
                self._partition.version,
                max(self._contact_at, confirmed_at),
                self._lists,
                self._received,
                self._state.just_listed,
                self._faults.count + self._catch_up.faults.count,
                (self._faults if self._faults.count else self._catch_up.faults).since,
                is_refused,
            )
        ]

    def reconnect(self) -> None:
        """End the present watch or backoff, so that the next request is made at once."""
        self._interrupt.cancel()

    def end_backoff(self) -> None:
        """If the reflector is backing off, make it retry at once. An open watch is left alone."""
        interrupt = self._interrupt
        if self._state.phase is Phase.BACKING_OFF:
            interrupt.cancel()

    def relist(self, *, restored: bool = False) -> None:
        """Ask for a new list. With `restored`, no cached object is reused, whatever its resourceVersion."""
        self._requested.add(Happened.SERVER_WENT_BACK if restored else Happened.RELIST_ASKED)
        self.reconnect()

    def retire(self, cause: Cause) -> None:
        """Stop, and take this reflector's objects out of the store."""
        self.begin_stop()
        self._partition.retire(cause)
        self._watchdog.close()

    def begin_stop(self) -> None:
        self._stop.cancel()
        self.reconnect()

    def is_running(self) -> bool:
        return not self._job.done or REFLECTOR_THREAD.is_ending() or log_executor.is_ending()

    def lister(self) -> ListerWatcher:
        settings, spec, reader = self._config.settings, self._config.spec, self._reader
        resource = self._kind.resource if reader is None else reader.resource
        assert resource is not None
        # Allow more time after each failure, in case the server is only slow.
        idle_timeout = (settings.watch_timeout + 3) * min(1 + self._faults.count, 10)
        path, query = url_path(resource, self.namespace), spec.selection.query()
        return ListerWatcher(self._channel(), path, query, spec.metadata_only, idle_timeout)

    def _channel(self) -> ReflectorChannel:
        return ReflectorChannel(self._client.transport, self._stop, self._config.tasks)

    def log_fields(self) -> dict[str, str]:
        return {"resource": str(self._kind)} | ({"namespace": self.namespace} if self.namespace else {})

    async def _run(self) -> None:
        try:
            while await self._take_step():
                await asyncio.sleep(0)  # Let other reflectors run, even if each step fails without waiting.
        except BaseException as error:
            report_death(f"reflector {self._kind}", error, partial(self._set_status, State.STOPPED))
        await self._client.transport.close_idle_on(REFLECTOR_THREAD)

    async def _take_step(self) -> bool:
        """Do one list, watch or wait, and advance the state machine. Return False once stopped."""
        # A backoff keeps the failed request's CancelScope, so that a reconnect() during that request ends the
        # backoff too.
        if self._state.phase is not Phase.BACKING_OFF:
            self._interrupt = CancelScope()
        if self._stop.cancelled:
            return False
        while self._requested:
            self._state = step(self._state, self._requested.pop())
        if not self._state.trust_versions:  # The server has been restored from a backup.
            self._note_cut_off()
        with suppress(Cancelled):
            self._advance(await self._act())
        return True

    async def _act(self) -> Outcome:
        """Do what the present phase calls for, and return the outcome."""
        try:
            if self._state.phase is Phase.BACKING_OFF:
                return await self._back_off()
            if not self._kind.is_looked_up:
                await self._look_up_kind()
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

    async def _on_worker(self, work: Callable[[], T]) -> T:
        """Run `work` on a worker thread, because it may wait for the store's write lock or run user code."""
        tasks = self._config.tasks
        # Let the watchdog time the wait for the worker too. The informer's namespaces share one worker, so
        # user code that hangs for another namespace holds up this reflector.
        if tasks.is_busy():
            self._watchdog.start()
        try:
            return await tasks.run_on_worker(work)
        finally:
            self._watchdog.stop()

    def _advance(self, outcome: Outcome) -> None:
        """Move the state machine on. If the outcome is an error, also log it and show it in the status."""
        self._state = step(self._state, outcome)
        if isinstance(outcome, WatchEnded) and outcome.healthy:
            self._contact_at = max(self._contact_at, self._opened_at)
            self._recover()
        self._opened_at = 0.0
        if isinstance(outcome, Happened) or (error := outcome.error) is None:
            return
        self._note_cut_off()
        self._config.errors[error.status if isinstance(error, ApiError) else 0] += 1
        if self._state.phase is Phase.BACKING_OFF:
            self._was_resumed_at_once = False
            self._delay = self._faults.failed(error, **self.log_fields())
            drop_locals(error)
            self._set_status(State.RETRYING, error)
        elif isinstance(error, ApiError):
            log.info(
                "the server no longer has the events to resume from; listing afresh", **self.log_fields()
            )
        elif not self._config.quiet:
            self._monitor.broke(error)

    async def _back_off(self) -> Happened:
        """Sleep before a retry. `reconnect()` ends the sleep early, but not before Retry-After has passed."""
        required = retry_after(self._status[1])
        await self._stop.sleep_async(required)
        with suppress(Cancelled):
            await self._interrupt.sleep_async(max(self._delay - required, required * random.random() / 10))
        return Happened.BACKOFF_OVER

    async def _look_up_kind(self) -> None:
        """Find the kind in discovery, for a caller that could not wait for the server."""
        try:
            found = await self._client.discovery.resolve_through(
                self._channel(), self._kind.spelling, wait=False, tries=1
            )
        except UnknownResource:
            found = None
        self._kind.note_lookup(found)

    def _new_reader(self) -> ObjectReader:
        resource, spec = self._kind.resource, self._config.spec
        assert resource is not None
        if self.namespace is not None and not resource.namespaced:
            raise ConfigError(f"{resource} are cluster-scoped: ask for them with no namespace")
        return ObjectReader(
            resource,
            metadata_only=spec.metadata_only,
            keep_managed_fields=spec.keep_managed_fields,
            transform=spec.transform,
            cluster=self._client.cluster,
        )

    async def _list(self, reader: ObjectReader) -> Outcome:
        number = self._catch_up.list_begins()
        # A relist reuses each cached Object whose resourceVersion is unchanged.
        known = self._partition.get if self._lists and self._state.trust_versions else None
        objects: dict[str, Object] = {}

        def read_with_transform(item: Members, known: Callable[[str], Object | None] | None) -> Object:
            self._watchdog.start()
            try:
                return reader.read(item, known)
            finally:
                self._watchdog.stop()

        read = read_with_transform if self._config.spec.transform else reader.read

        def take(item: Members) -> None:
            obj = read(item, known)
            if not (key := obj.key):
                raise Malformed("an item has no name")
            objects[key] = obj
            self._received = len(objects)
            self._packer.listed(obj)

        def start() -> Callable[[Members], None]:  # The pager calls this again if it has to start over.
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
        return await self._on_worker(partial(self._store_list, objects, version, number))

    def _store_list(self, objects: dict[str, Object], version: str, number: int) -> Outcome:
        """Replace the partition's contents with a finished list. `number` is from `CatchUp.list_begins`."""
        self._packer.list_ends()
        self._watchdog.start()
        self._partition.replace(objects, self._list_cause, version)
        self._watchdog.stop()
        self._listed, self._lists, self._list_cause = True, self._lists + 1, Cause.RELIST
        self._contact_at = self._note_live()
        self._kind.listed()
        self._catch_up.listed(number)
        self._was_resumed_at_once = False  # The next watch has yet to deliver what changed during the list.
        # After earlier failures, the state stays RETRYING until a watch has opened too.
        self._set_status(State.RETRYING if self._faults.count else State.WATCHING, self._status[1])
        return Happened.LISTED if version else Happened.LISTED_WITHOUT_VERSION

    async def _watch(self, reader: ObjectReader) -> Outcome:
        """Open one watch, and store its events until it ends."""
        start, progress_before, lister = self._partition.version or "", self._progress, self.lister()
        # Add jitter, so that informers which started together do not reconnect together.
        seconds = max(_SHORTEST_WATCH, round(self._config.settings.watch_timeout * random.uniform(0.8, 1)))
        if self._state.restore_check is RestoreCheck.IF_SILENT:
            seconds = min(seconds, _WATCH_AFTER_A_BREAK)
        asked_at, opened_at, must_check = clock.now(), None, False

        def ended(error: Exception | None = None, *, interrupted: bool = False) -> WatchEnded:
            """Describe how this watch has ended, for the state machine."""
            open_for = None if opened_at is None else clock.now() - opened_at
            checked = must_check and opened_at is not None
            made_progress = self._progress > progress_before
            self._was_silent = error is not None and not made_progress and (open_for or 0) > seconds
            return WatchEnded(error, open_for, made_progress, checked, interrupted)

        try:
            async with lister.watch(start, seconds, self._interrupt) as batches:
                must_check = (
                    self._state.restore_check is RestoreCheck.REQUIRED
                    or clock.now() - self._live_at > _BRIEF_BREAK
                )
                # A watch with no resourceVersion begins at the present, and misses changes since the list. So
                # ask for a check of the store against the server.
                if not start:
                    self._catch_up.ask(CatchUpRequest(Purpose.WAIT))
                elif must_check and await went_back(
                    lister, reader.resource, start, await self._on_worker(self._newest)
                ):
                    log.warning("the server has gone back in time; listing afresh", **self.log_fields())
                    return Happened.SERVER_WENT_BACK
                opened_at = self._note_watch_opened()
                async for events in batches:
                    self._monitor.batch_begins(events)
                    try:
                        await self._apply(reader, events)
                    finally:
                        self._monitor.batch_ends()
        except Cancelled:
            return ended(interrupted=True)
        except (ApiError, Unreachable) as error:
            return ended(error)
        if self._note_live() - asked_at < seconds * 0.9:
            return ended(Unreachable(f"the watch of {lister.path} ends as soon as it begins"))
        self._contact_at = self._live_at
        return ended()

    def _newest(self) -> Object | None:
        """Return the cached object with the highest resourceVersion, or None if there are no objects."""
        with self._partition.locked() as objects:
            return max(objects.values(), key=lambda obj: version_order(obj.resource_version), default=None)

    async def _apply(self, reader: ObjectReader, batch: list[Event]) -> None:
        """Decode a batch of watch events and store them. A worker does the parts that may run user code."""
        decode = partial(self._decode, reader, iter(batch))
        while True:
            if self._config.tasks.runs_user_code():
                chunk = await self._on_worker(partial(self._decode_and_store, decode))
            else:
                chunk = decode()
                if self._partition.try_apply(chunk.changes, Cause.WATCH, chunk.version):
                    self._note_stored(chunk)
                else:  # Another thread is writing, or has just added an index function.
                    await self._on_worker(partial(self._store, chunk))
            if chunk.error is not None:
                raise chunk.error
            if chunk.is_last:
                return
            self._interrupt.check()
            self._monitor.warn_if_behind(clock.now())

    def _decode(self, reader: ObjectReader, events: Iterator[Event]) -> _Chunk:
        """Turn events into changes, until the events run out, one is bad, or _STORE_EVERY has passed."""
        store_at = clock.now() + _STORE_EVERY
        changes: list[Change] = []
        version = before = self._partition.version or ""
        is_last, failure = True, None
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
                if clock.now() > store_at:
                    is_last = False
                    break
        except Exception as error:  # The events before the bad one must still be stored.
            failure = error
        # A watch that began with no resourceVersion first repeats the existing objects. The versions of its
        # events do not say how current the store is, so the store's version stays empty.
        version = before and version
        return _Chunk(changes, version, version != before, is_last, failure)

    def _decode_and_store(self, decode: Callable[[], _Chunk]) -> _Chunk:
        self._watchdog.start()  # Decoding runs the transform.
        chunk = decode()
        self._watchdog.stop()
        self._store(chunk)
        return chunk

    def _store(self, chunk: _Chunk) -> None:
        self._watchdog.start()  # Storing runs the index functions.
        self._partition.apply(chunk.changes, Cause.WATCH, chunk.version)
        self._watchdog.stop()
        self._note_stored(chunk)

    def _note_stored(self, chunk: _Chunk) -> None:
        self._note_live()
        if chunk.changes or chunk.error is None:
            self._contact_at = self._live_at
        if chunk.moves_version:
            self._progress += 1
            self._recover()
        if self._catch_up.watched(chunk.changes, chunk.version):
            self._config.on_state_change(False)
        else:
            self._config.on_progress()
        self._packer.watched(chunk.changes)

    def _note_cut_off(self) -> None:
        if not self._is_cut_off:
            self._is_cut_off = True
            self._config.on_state_change(False)

    def _note_watch_opened(self) -> float:
        """Update the status for a watch that has just opened, and return the time."""
        was_cut_off = self._is_cut_off
        # After a fault, the missed events are still on their way, so the store counts as stale until it has
        # been checked against the server. The exception is a watch that was resumed at once after a brief
        # break, which has missed very little.
        was_brief = self._was_resumed_at_once and clock.now() - self._live_at <= _BRIEF_BREAK
        if (was_cut_off or self._status[0] is State.RETRYING) and not was_brief:
            self._catch_up.distrust()
        self._is_cut_off, self._was_resumed_at_once = False, True
        opened_at = self._note_live()
        # Behind a proxy that holds events back, every watch opens and then stays silent. So after one such
        # watch, only an event or an orderly end counts as contact.
        self._opened_at = 0.0 if self._was_silent else opened_at
        if was_cut_off or self._status != (State.WATCHING, None):
            self._set_status(State.WATCHING, None)
        return opened_at

    def _distrust_the_store(self) -> None:
        self._catch_up.distrust()
        self._config.on_state_change(False)

    def _note_live(self) -> float:
        self._live_at = clock.now()
        return self._live_at

    def _recover(self) -> None:
        if self._faults.count:
            self._faults.recovered(**self.log_fields())

    async def _follow_kind(self, reader: ObjectReader, outcome: Outcome) -> Outcome:
        """After a 404 or a lasting 403, ask discovery whether the kind has gone or moved to another version.

        Return KIND_GONE or KIND_FOUND if it has. In every other case, return `outcome` unchanged.
        """
        error = None if isinstance(outcome, Happened) else outcome.error
        if isinstance(error, Forbidden):
            # Uninstalling a kind often removes our rights to it too. The server then answers 403, never 404.
            # A server that is starting answers 403 too, and has incomplete discovery, so wait that out.
            if not self._listed or not self._faults.would_refusal_be_lasting():
                return outcome
        elif not isinstance(error, NotFound):
            return outcome
        verdict = self._kind.explain_refusal(
            await self._client.discovery.refresh_through(self._channel()), reader.resource
        )
        return {Verdict.GONE: Happened.KIND_GONE, Verdict.MOVED: Happened.KIND_FOUND}.get(verdict, outcome)

    async def _stay_absent(self) -> Happened:
        """Empty the partition, and wait until discovery shows that the kind is served."""
        since = clock.now()
        self._catch_up.list_begins()
        await self._on_worker(lambda: self._partition.replace({}, Cause.RELIST, None))
        self._listed, self._reader = True, None
        self._faults.reset()
        self._is_cut_off = False
        self._set_status(State.ABSENT, None)
        await self._config.wait_for_kind(since, self._stop)
        self._contact_at = clock.now()
        self._received = 0
        self._set_status(State.STARTING, None)
        return Happened.KIND_FOUND

    def _set_status(self, state: State, error: Exception | None) -> None:
        before, self._status = self._status, (state, error)
        self._config.on_state_change(error is not None or before[1] is not None)
