"""Fetcher: reads whole objects for a metadata-only informer, and holds each for as long as it is current.

1. A caller looks its key up in the cache. If the key is absent, so is the object, and nothing is sent.
2. If a reply is held for the key, the caller gets the object in that reply.
3. Otherwise the caller joins the request that is in flight for the key, or starts one. The request runs on
   the library's loop, so it does not depend on the thread, the event loop or the deadline of any caller. It
   is cancelled when its last caller has left.
4. The reply is held, unless the cache has meanwhile moved past it. In that case the callers ask again.
5. The Fetcher is a Sink of the cache's Indexer. So a reply is dropped in the very step in which the cache
   learns that the object has changed or gone.

The server may be ahead of the cache. A reply can therefore hold a later version, another object of the same
name, or no object.

_lock is the Indexer's read lock. It guards _held, _held_bytes, _flights and _jobs. A caller that leaves takes
no lock, because the garbage collector may close its coroutine on a thread that holds _lock.
"""

from __future__ import annotations

import copy
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from informer._cache.reflector_context import CacheSpec, ServedKind
from informer._cache.shared_cache import AnyCache
from informer._client.client import RestClient
from informer._model.delta import Delta
from informer._model.errors import Forbidden, NotFound, SyncError, TimedOut
from informer._model.object import Object
from informer._model.validation import is_at_least, is_before
from informer._runtime import clock, fork
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._runtime.loop_thread import Job
from informer._runtime.term import NO_FENCE, current_fence
from informer._runtime.tracing import Span, is_tracing
from informer._runtime.waiting import Notifier, Wait
from informer._transport.channel import AsyncChannel
from informer._transport.connections import IO_THREAD

# When the held replies take more than this, those that were used longest ago are dropped.
_MAX_HELD_BYTES = 64 * 1024 * 1024
_BYTES_BESIDE_THE_BODY = 600  # about what a reply's key, UID, version and place in the table take
# How often one call asks, if the object changes each time before the reply arrives.
_MAX_REQUESTS = 3


class _Fetched(NamedTuple):
    """What the server answered when it was asked for one key."""

    obj: Object | None  # None if the object is gone, or no longer matches the informer's selectors.
    version: str | None  # The resourceVersion in the answer, or None for a 404.
    relists: int  # How often the cache had relisted when the request was sent.

    @property
    def size(self) -> int:
        return sys.getsizeof(self.obj) + _BYTES_BESIDE_THE_BODY

    def is_current(self, asked: Object, cached: Object) -> bool:
        """Whether the reply is no older than `cached`. The request was sent when `asked` was cached."""
        if self.version is None:
            return cached.uid == asked.uid
        if cached.resource_version == asked.resource_version:
            return not is_before(self.version, cached.resource_version)
        return is_at_least(self.version, cached.resource_version)


@dataclass(eq=False, repr=False)
class _Flight:
    """A request that is in flight, and its outcome once it is `done`."""

    asked: Object  # the metadata that was cached when the request began
    scope: CancelScope
    callers: set[object] = field(default_factory=set)
    finished: Notifier = field(default_factory=Notifier)
    trace_headers: Mapping[str, str] | None = None  # from the span of the caller that began the request
    done: bool = False
    reply: _Fetched | None = None  # This and `error` both stay None if the request is cancelled.
    error: Exception | None = None


class Fetcher:
    def __init__(self, cache: AnyCache, client: RestClient, kind: ServedKind, spec: CacheSpec) -> None:
        self._cache = cache
        self._lock = cache.store.read_lock
        self._client = client
        self._kind = kind
        self._spec = spec
        self._held: OrderedDict[str, _Fetched] = OrderedDict()  # The reply that was used last is at the end.
        self._held_bytes = 0
        self._flights: dict[str, _Flight] = {}
        self._jobs: list[Job[None]] = []  # A stop waits for these. The list may include finished ones.
        self._stop = CancelScope()
        cache.store.swap_sink(None, self)
        fork.register(self)

    async def fetch(self, key: str, wait_for: Callable[[Wait], Awaitable[object]]) -> Object | None:
        """Return the whole object with this key, or None. `wait_for` blocks or suspends on a Wait."""
        store, requests = self._cache.store, 0
        while True:
            self._cache.check_running()
            if (cached := store.get(key)) is None:
                return None
            if (reply := self._held_reply(key, cached)) is not None:
                return reply.obj
            flight = await self._take_part(key, wait_for)
            if flight is None or (reply := flight.reply) is None:
                continue
            requests += 1
            if (cached := store.get(key)) is None:
                return None
            if reply.is_current(flight.asked, cached):
                return reply.obj
            if requests < _MAX_REQUESTS:
                continue
            # This request began after the call did. So the reply is no older than anything that the caller
            # can have read from the cache, unless the server itself has gone back in time.
            if reply.is_current(flight.asked, flight.asked):
                return reply.obj
            raise SyncError(
                f"the server has {self._kind} {key} at an older resourceVersion than the cache, as after "
                "etcd is restored from a backup: try again once the informer has relisted, or call relist()"
            )

    def _held_reply(self, key: str, cached: Object) -> _Fetched | None:
        """Return the reply that is held for `key`, and mark it as the one that was used last."""
        with self._lock:
            if (reply := self._held.get(key)) is None:
                return None
            self._held.move_to_end(key)
        # If a relist has not brought the cache up to the reply, the server may have been restored from a
        # backup. No event would then tell us that the reply is void.
        if reply.version == cached.resource_version or reply.relists == self._cache.relists():
            return reply
        with self._lock:
            if self._held.get(key) is reply:
                self._forget(key)
        return None

    async def _take_part(self, key: str, wait_for: Callable[[Wait], Awaitable[object]]) -> _Flight | None:
        """Wait for the request for `key`, after starting one if none is in flight. Raises if it fails.

        Return None at once if no request is needed any more.
        """

        def too_late() -> Exception:
            return TimedOut(f"{self._kind} {key} was not fetched within this reconcile's reconcile_timeout")

        cache, caller = self._cache, object()
        if (seconds := (current_fence.get() or NO_FENCE).deadline - clock.now()) <= 0:
            raise too_late()
        with self._lock:
            if (cached := cache.store.objects.get(key)) is None or key in self._held:
                return None
            joined = self._flights.get(key)
            if joined is None or joined.scope.cancelled:
                flight = self._flights[key] = _Flight(cached, CancelScope(parent=self._stop))
            else:
                flight = joined
            flight.callers.add(caller)

        def is_over() -> bool:
            cache.check_running()
            return flight.done

        # The request runs on the I/O thread, where no span can be made. So each caller's wait gets a span.
        span = None
        try:
            if is_tracing():
                span = Span(f"fetch {self._kind}", {"informer.key": key}, is_request=True)
            if flight is not joined:
                flight.trace_headers = span.headers() if span else None
                self._start(key, flight)
            await wait_for(Wait([flight.finished, cache.state_changes], is_over, seconds, error=too_late))
        except BaseException as error:
            if span is not None:
                span.end({}, error)
            raise
        finally:
            flight.callers.discard(caller)
            if not flight.callers:
                flight.scope.cancel()
        if span is not None:
            span.end({}, flight.error)
        if flight.error is not None:
            raise copy.copy(flight.error)  # Each caller raises a copy, so that they do not share a traceback.
        return flight

    def _start(self, key: str, flight: _Flight) -> None:
        try:
            job = IO_THREAD.submit(self._run(key, flight))
        except BaseException:
            self._finish(key, flight)  # The other callers must not wait for a request that was never sent.
            raise
        with self._lock:
            if len(self._jobs) > 2 * len(self._flights):
                self._jobs = [each for each in self._jobs if not each.done]
            self._jobs.append(job)

    # On the library's loop

    async def _run(self, key: str, flight: _Flight) -> None:
        try:
            flight.reply = await self._read(flight)
        except Cancelled:
            pass
        except Exception as error:
            if isinstance(error, Forbidden):
                error.args = (f'{error}. For fetch, grant this account "get" on {self._kind}',)
            flight.error = error.with_traceback(None)
        finally:
            self._finish(key, flight)

    async def _read(self, flight: _Flight) -> _Fetched:
        resource, asked, relists = self._kind.resource, flight.asked, self._cache.relists()
        assert resource is not None  # The cache has an object of this kind.
        call = replace(self._client, cancel=flight.scope).call(AsyncChannel)
        call.channel.trace_headers = flight.trace_headers
        reader = call.reader(resource, keep_managed_fields=self._spec.keep_managed_fields)
        try:
            obj = await call.get(resource, asked.name, asked.namespace, reader)
        except NotFound as error:
            if not error.details:  # The path is not served, which says nothing about the object.
                raise
            return _Fetched(None, None, relists)
        is_selected = obj.resource_version == asked.resource_version or self._spec.selection.includes(obj)
        return _Fetched(obj if is_selected else None, obj.resource_version, relists)

    def _finish(self, key: str, flight: _Flight) -> None:
        """Hold the flight's reply if it is still current, and wake the callers."""
        with self._lock:
            if self._flights.get(key) is flight:
                del self._flights[key]
                cached, reply = self._cache.store.objects.get(key), flight.reply
                if cached is not None and reply is not None and reply.is_current(flight.asked, cached):
                    self._hold(key, reply)
            flight.done = True
        flight.finished.notify()

    # Under _lock

    def _hold(self, key: str, reply: _Fetched) -> None:
        self._held[key] = reply
        self._held_bytes += reply.size
        while self._held_bytes > _MAX_HELD_BYTES:
            self._forget(next(iter(self._held)))

    def _forget(self, key: str) -> None:
        self._held_bytes -= self._held.pop(key).size

    def start(self, objects: Mapping[Hashable, Object]) -> None:
        pass

    def put(self, deltas: list[Delta]) -> None:
        """Drop the reply for each changed key, unless the cache is only catching up with that reply."""
        for delta in deltas if self._held else ():
            if (reply := self._held.get(delta.object.key)) is not None:
                version = delta.object.resource_version
                advances = delta.old is not None and is_before(delta.old.resource_version, version)
                if not (advances and reply.obj is not None and is_at_least(reply.version, version)):
                    self._forget(delta.object.key)

    def wake(self) -> None:
        pass

    # Stopping

    def begin_stop(self) -> None:
        self._stop.cancel()
        with self._lock:
            self._forget_all()

    def is_running(self) -> bool:
        return not all(job.done for job in self._jobs)

    def after_fork(self) -> None:
        flights, self._jobs = list(self._flights.values()), []
        self._forget_all()
        for flight in flights:  # Their callers wake, and find that the informer is stopped in this process.
            flight.finished.notify()

    def _forget_all(self) -> None:
        self._held, self._held_bytes, self._flights = OrderedDict(), 0, {}
