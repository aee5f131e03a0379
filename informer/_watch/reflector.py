"""The reflector: lists, then watches, and is the only writer of its namespace in the cache.

It runs on one thread and never gives up. Other threads read its fields, and ask for a relist or a catch-up
by counting up and then cancelling _interrupt. _asked_lock guards those two counters.
"""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Protocol

from informer._client.lister_watcher import Event, ListerWatcher, NotKubernetes, Pager, PageTooLarge
from informer._client.reader import ObjectReader
from informer._http.status import status_error
from informer._model import rawjson
from informer._model.delta import Cause
from informer._model.errors import ApiError, ConfigError, Forbidden, NotFound, Unreachable
from informer._model.object import Object, read_head
from informer._model.rawjson import Malformed, Members
from informer._model.resource import Resource, url_path
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.fronts import inner
from informer._runtime.lifetime import spawn
from informer._runtime.log import log
from informer._runtime.retry import Backoff, retry_after
from informer._store.indexer import Change, Indexer
from informer._watch.consistency import Gap, is_from_the_future, went_back
from informer._watch.options import Request, Settings
from informer._watch.served_kind import ServedKind, Verdict
from informer._watch.status import Faults, State, drop_locals

# A watch that ends sooner than this, with no news, has failed.
_HEALTHY_AFTER = 0.9
# No server is restored from a backup this quickly.
_BRIEF_BREAK = 3.0
_DOUBTFUL_WATCH = 5
# A starting API server refuses everyone for a moment, and its discovery is not yet whole.
_LASTING_REFUSAL = 5.0
_IS_GONE = {"ADDED": False, "MODIFIED": False, "DELETED": True}


class Owner(Protocol):
    _settings: Settings
    _request: Request
    _kind: ServedKind
    _indexer: Indexer
    _quiet: bool

    def _on_progress(self) -> None: ...
    def _on_state_change(self) -> None: ...
    def _wait_for_kind(self, since: float, stop: Cancellation) -> None: ...


class _Doubt(IntEnum):
    """How likely it is that the server was restored from a backup while we were not watching."""

    NONE = 0
    SLIGHT = 1  # check if the next watch brings no news
    GRAVE = 2  # check before believing the next watch


class Reflector:
    def __init__(self, owner: Owner, namespace: str | None) -> None:
        self.namespace = namespace
        self.state = State.STARTING
        self.last_error: Exception | None = None
        self.cursor: str | None = None  # the cache shows every write up to this resourceVersion
        self.listed = False
        self.lists = 0
        self.just_listed = False  # until a watch after the list has been healthy
        self.received = 0  # of the latest list, so far
        self.contact_at = time.monotonic()
        self.faults = Faults("the informer's list or watch", Backoff(), quiet=owner._quiet)
        self.thread: threading.Thread | None = None
        self._owner = owner
        self._client = owner._settings.client
        self._stop = Cancellation()
        self._interrupt = Cancellation()
        self._asked_lock = threading.Lock()
        self._relists_asked = self._relists_done = 0
        self._catch_ups_asked = self._catch_ups_done = 0
        self._reader: ObjectReader | None = None
        self._absent_since = None if owner._kind.resource else time.monotonic()
        self._must_list = True
        self._trust_versions = True
        self._pager = Pager(owner._settings.page_size)
        self._doubt = _Doubt.NONE
        self._live_at = 0.0  # when a list or watch last worked; a refusal is contact, but not this
        self._gap: tuple[Gap, int] | None = None
        self._broke_at: tuple[str | None, int] = None, 0
        self._refused_since: float | None = None

    def start(self) -> None:
        self.thread = spawn(f"reflector {self._owner._kind}", self._run, fills_cache=True)

    def stop(self) -> None:
        self._stop.cancel()
        self.reconnect()

    def reconnect(self) -> None:
        self._interrupt.cancel()

    def relist(self) -> None:
        with self._asked_lock:
            self._relists_asked += 1
        self.reconnect()

    def catch_up(self) -> Callable[[], bool]:
        with self._asked_lock:
            ticket = self._catch_ups_asked = self._catch_ups_asked + 1
        self.reconnect()
        return lambda: self._catch_ups_done >= ticket or self.state is State.ABSENT

    def _run(self) -> None:
        try:
            while True:
                self._interrupt = Cancellation()
                self._stop.check()
                try:
                    self._step()
                except Cancelled:
                    continue
                except Exception as error:
                    self._back_off(error)
        except Cancelled:
            inner(self._client).transport.close_idle()

    def _step(self) -> None:
        if self._absent_since is not None:
            self._stay_absent(self._absent_since)
        reader = self._current_reader()
        try:
            self._gap = None
            relist = self._must_list or self._relists_asked > self._relists_done
            if relist or (self._catch_ups_asked > self._catch_ups_done and not self._begin_catch_up(reader)):
                self._list(reader)
            self._watch(reader)
        except (NotFound, Forbidden) as error:
            if not self._follow_kind(reader.resource, error):
                raise

    def _back_off(self, error: Exception) -> None:
        if isinstance(error, ApiError):
            self.contact_at = time.monotonic()
        else:
            inner(self._client).transport.close_idle()  # what broke one connection has often broken them all
        if not isinstance(error, Forbidden):
            self._refused_since = None
        delay, asked = self.faults.failed(error, **self._log_fields()), retry_after(error)
        drop_locals(error)
        self._set_state(State.RETRYING, error)
        try:
            self._stop.sleep(asked)
            self._interrupt.sleep(max(delay - asked, asked * random.random() / 10))
        except Cancelled:
            pass

    def _current_reader(self) -> ObjectReader:
        resource, request = self._owner._kind.resource, self._owner._request
        assert resource is not None
        if self.namespace is not None and not resource.namespaced:
            raise ConfigError(f"{resource} are cluster-scoped: ask for them with no namespace")
        if self._reader is None or self._reader.resource != resource:
            self._must_list = True
            self._reader = ObjectReader(
                resource,
                metadata_only=request.metadata_only,
                keep_managed_fields=request.keep_managed_fields,
                transform=request.transform,
                compress=True,
            )
        return self._reader

    def _collection(self, reader: ObjectReader) -> ListerWatcher:
        # A server that is slow rather than silent gets longer with each try.
        patience = (self._owner._settings.watch_timeout + 3) * min(1 + self.faults.count, 10)
        path, query = url_path(reader.resource, self.namespace), self._owner._request.selection.query()
        return ListerWatcher(
            inner(self._client).transport, path, query, reader.metadata_only, self._stop, patience
        )

    def _cached(self) -> list[Object]:
        objects = self._owner._indexer.snapshot()
        return (
            objects if self.namespace is None else [obj for obj in objects if obj.namespace == self.namespace]
        )

    def _list(self, reader: ObjectReader) -> None:
        self._must_list = True
        asked = self._relists_asked, self._catch_ups_asked
        known = self._owner._indexer.get if self.listed and self._trust_versions else None
        objects: dict[str, Object] = {}

        def take(item: Members) -> None:
            obj = reader.read(item, known)
            if not obj._key:
                raise Malformed("an item has no name")
            objects[obj._key] = obj
            self.received = len(objects)

        def start() -> Callable[[Members], None]:
            objects.clear()
            return take

        version = self._pager.read_all(self._collection(reader), start)
        if not version:
            raise NotKubernetes(f"the list of {reader.resource} has no resourceVersion to watch from")
        self._owner._indexer.replace(objects, self.namespace)
        self.cursor, self.listed = version, True
        self._note_live()
        self.lists += 1
        self.just_listed = True
        self._relists_done, self._catch_ups_done = asked
        self._must_list, self._trust_versions, self._doubt = False, True, _Doubt.NONE
        self._owner._kind.listed()
        # A watch is opened next. Until one holds, a fault that went before is not over.
        self._set_state(State.RETRYING if self.faults.count else State.WATCHING, self.last_error)

    def _begin_catch_up(self, reader: ObjectReader) -> bool:
        """False if it will take a full list."""
        assert self.cursor is not None
        ticket = self._catch_ups_asked
        try:
            gap = Gap(self._collection(reader), self._owner._settings.page_size, self._cached())
        except PageTooLarge:
            return False
        self._note_live()
        if gap.contradicts(self.cursor):
            self._trust_versions = False
            return False
        self._gap = gap, ticket
        self._narrow_gap([])
        return True

    def _narrow_gap(self, changes: list[Change]) -> None:
        assert self._gap is not None and self.cursor is not None
        gap, ticket = self._gap
        gap.narrow(changes, self.cursor)
        if gap.closed:
            self._gap, self._catch_ups_done = None, ticket
            self._owner._on_state_change()

    def _watch(self, reader: ObjectReader) -> None:
        """Returns after a healthy watch, however it ended, or when a list is due."""
        start, seconds, collection = self.cursor, self._watch_seconds(), self._collection(reader)
        assert start is not None
        asked_at, opened_at = time.monotonic(), None
        try:
            with collection.watch(start, seconds, self._interrupt) as batches:
                if self._was_restored(collection, reader.resource, start):
                    return
                opened_at = self._note_live()
                self._refused_since = None
                self._set_state(State.WATCHING, None)
                for events in batches:
                    self._apply(reader, events)
            if self._note_live() - asked_at < seconds * 0.9:
                raise Unreachable(f"the watch of {collection.path} ends as soon as it begins")
            if self._doubt:
                self._doubt = _Doubt.GRAVE
        except (ApiError, Unreachable) as error:
            if not self._can_go_on(error, start, opened_at):
                raise
        else:
            self._recover()
        self._must_list |= self._gap is not None

    def _watch_seconds(self) -> int:
        # Spread out, so that informers which started together do not reconnect together.
        seconds = max(1, round(self._owner._settings.watch_timeout * random.uniform(0.8, 1)))
        return 1 if self._gap else min(seconds, _DOUBTFUL_WATCH) if self._doubt is _Doubt.SLIGHT else seconds

    def _was_restored(self, collection: ListerWatcher, resource: Resource, cursor: str) -> bool:
        if self._doubt is _Doubt.GRAVE or time.monotonic() - self._live_at > _BRIEF_BREAK:
            self._doubt = _Doubt.GRAVE
            if went_back(collection, resource, cursor, self._cached):
                log.warning("the server has gone back in time; listing afresh", **self._log_fields())
                self._must_list, self._trust_versions = True, False
                return True
            self._doubt = _Doubt.NONE
        return False

    def _can_go_on(self, error: Exception, start: str, opened_at: float | None) -> bool:
        """Decide what follows a watch that broke. False if that includes backing off."""
        status = error.status if isinstance(error, ApiError) else None
        lasted = opened_at is not None and time.monotonic() - opened_at >= _HEALTHY_AFTER
        healthy = lasted or self.cursor != start
        if healthy:
            self._recover()
        outage = opened_at is None and (status is None or status >= 500)
        self._doubt = max(self._doubt, _Doubt.GRAVE if outage else _Doubt.SLIGHT)
        self._must_list |= self._gap is not None
        if is_from_the_future(error):
            status, self._trust_versions = 410, False
        unreadable = isinstance(error, NotKubernetes) or (opened_at is not None and status not in (None, 429))
        if status == 410 or unreadable:
            cursor, times = self._broke_at
            times = times + 1 if cursor == self.cursor else 1
            self._broke_at = self.cursor, times
            # The same event would break the next watch too; a list steps over it.
            self._must_list |= status == 410 or times >= 3
        if status == 410:
            return not self.just_listed  # if even a fresh list has expired, do not list in a loop
        if status is None and not unreadable and healthy:
            inner(self._client).transport.close_idle()
            return True
        return False

    def _apply(self, reader: ObjectReader, events: list[Event]) -> None:
        changes: list[Change] = []
        cursor = self.cursor
        try:
            for event in events:
                gone = _IS_GONE.get(event.type)
                if gone is not None:
                    obj = reader.read(event.object)
                    if not obj._key or not obj._version:
                        raise Malformed("its object has no name or no resourceVersion")
                    changes.append((obj, gone))
                    cursor = obj._version
                elif event.type == "BOOKMARK":
                    cursor = read_head(event.object).resource_version or cursor
                elif event.type == "ERROR":
                    status = {name: rawjson.decode(value) for name, value in event.object.items()}
                    raise status_error(status, f"WATCH {url_path(reader.resource, self.namespace)}")
                else:
                    raise Malformed("it has an unknown type")
        finally:
            self._note_live()
            if changes:
                self._owner._indexer.apply(changes, Cause.WATCH)
            if cursor != self.cursor:
                self.cursor, self._doubt = cursor, _Doubt.NONE
                if self._gap is not None:
                    self._narrow_gap(changes)
                self._recover()
                self._owner._on_progress()

    def _note_live(self) -> float:
        self.contact_at = self._live_at = time.monotonic()
        return self._live_at

    def _recover(self) -> None:
        self.just_listed = False
        if self.faults.count:
            self.faults.recovered(**self._log_fields())

    def _follow_kind(self, tried: Resource, error: ApiError) -> bool:
        """Whether a refusal is explained: the kind has gone, or moved to another version."""
        now = time.monotonic()
        if isinstance(error, Forbidden):
            # An uninstall often takes our rights along, and then there is never a 404.
            self._refused_since = self._refused_since or now
            if not self.listed or now - self._refused_since < _LASTING_REFUSAL:
                return False
        verdict = self._owner._kind.judge(inner(self._client).discovery.refresh(self._stop), tried)
        if verdict is Verdict.GONE:
            self._absent_since = now
        return verdict is not Verdict.UNCHANGED

    def _stay_absent(self, since: float) -> None:
        self._owner._indexer.replace({}, self.namespace)
        self.listed, self.cursor, self._reader = True, None, None
        self.faults.reset()
        self._set_state(State.ABSENT, None)
        self._owner._wait_for_kind(since, self._stop)
        self._absent_since, self._catch_ups_done = None, self._catch_ups_asked
        self._set_state(State.STARTING, None)

    def _set_state(self, state: State, error: Exception | None) -> None:
        self.last_error, self.state = error, state
        self._owner._on_state_change()

    def _log_fields(self) -> dict[str, str]:
        return {"resource": str(self._owner._kind)} | (
            {"namespace": self.namespace} if self.namespace else {}
        )
