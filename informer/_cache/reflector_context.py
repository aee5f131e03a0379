"""Whether an informer's kind is served, and at which version.

_lock guards changes to all fields, which sets and the reflectors of several namespaces share.
No other lock is taken under it.

What an informer is asked for.

CacheTasks: one informer's work on the reflectors' loop, and what it hands to worker threads.

All informers share that loop, so nothing slow may run on it. An informer that has a transform or an index
function gets a worker whenever it needs one, and uses one at a time. The other informers need workers only
for lists, and share a few.

Assignment: what all the reflectors of one informer have in common.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from informer._client.client import RestClient
from informer._client.decoder import Transform
from informer._client.discovery import RESTMapper
from informer._model.resource import Resource, ResourceName
from informer._model.selectors import LabelSelector, Selection
from informer._runtime import fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import log
from informer._runtime.loop_thread import Job
from informer._runtime.threads import Executor
from informer._runtime.timers import Timers
from informer._transport.channel import AsyncChannel
from informer._transport.connections import REFLECTOR_THREAD
from informer._transport.transport import Transport


@dataclass(frozen=True)
class Settings:
    """The same for all of a factory's informers."""

    client: RestClient
    watch_timeout: float = 60
    page_size: int = 500
    sync_timeout: float | None = 60


@dataclass(frozen=True)
class CacheSpec:
    """What an informer holds of its kind. Callers whose specs are equal share one."""

    selection: Selection
    metadata_only: bool = False
    transform: Transform | None = None
    keep_managed_fields: bool = False
    namespace_labels: LabelSelector | None = None

    @property
    def names_namespaces(self) -> bool:
        """Whether it is for some namespaces, by name or by label, rather than for the whole cluster."""
        return self.selection.namespaces is not None or self.namespace_labels is not None

    def covers(self, namespace: str) -> bool:
        """False for a namespace outside `namespace=`. That of a cluster-scoped object is the empty string."""
        namespaces = self.selection.namespaces
        return namespaces is None or not namespace or namespace in namespaces

    def check_covers(self, namespace: str, kind: str) -> None:
        if not self.covers(namespace):
            raise ValueError(
                f"the namespace {namespace!r} is outside this informer of {kind}, so it is not known what is "
                "there: add it to `namespace=`, or read from the server with the client"
            )


class Verdict(Enum):
    UNCHANGED = auto()
    MOVED = auto()
    GONE = auto()


class ServedKind:
    def __init__(self, spelling: ResourceName, resource: Resource | None) -> None:
        self.spelling = spelling
        self.resource = resource  # the last known, if the kind is gone
        self.missing_at = 0.0  # of the latest discovery that lacked it
        self._lock = fork.lock()
        self._pinned = False  # a caller named the version
        self._follows = False  # a caller named none
        self._reported_gone = False
        self._read_at = 0.0  # of the discovery that last chose the version

    def share(self, spelling: ResourceName, resource: Resource | None) -> bool:
        """Whether a caller who wrote `spelling`, and for whom discovery found `resource`, means this."""
        with self._lock:
            mine = self.resource
            if resource is None:
                same = spelling == self.spelling or (mine is not None and spelling.rank(mine) is not None)
            elif mine is None:
                same = self.spelling.rank(resource) is not None
            elif self._follows and not spelling.fixes_version(resource):
                same = str(mine) == str(resource)
            else:
                same = (str(mine), mine.version) == (str(resource), resource.version)
            if same and (known := resource or mine) is not None:
                self._note(spelling, known)
            return same

    def _note(self, spelling: ResourceName, resource: Resource) -> None:
        self._pinned |= spelling.fixes_version(resource)
        self._follows |= not spelling.fixes_version(resource)

    def judge(self, mapper: RESTMapper, tried: Resource) -> Verdict:
        """What fresh discovery makes of a refusal to serve `tried`."""
        versions = mapper.versions_of(tried)
        with self._lock:
            if tried in versions:
                return Verdict.UNCHANGED
            if (found := self._choose(versions, tried)) is not None:
                self.resource, self._read_at = found, mapper.read_at
                return Verdict.MOVED
            if versions or not mapper.knows(tried.group):
                return Verdict.UNCHANGED
            report, self._reported_gone = not self._reported_gone, True
        if report:
            log.warning("the kind is no longer served; waiting for it to return", resource=str(tried))
        return Verdict.GONE

    def find(self, mapper: RESTMapper) -> bool:
        """Whether a kind that was absent is served now."""
        with self._lock:
            last = self.resource
            found = (
                mapper.find(self.spelling) if last is None else self._choose(mapper.versions_of(last), last)
            )
            if found is not None:
                self.resource, self._read_at = found, mapper.read_at
                self._note(self.spelling, found)
            else:
                self.missing_at = max(self.missing_at, mapper.read_at)
            return found is not None

    def _choose(self, versions: list[Resource], last: Resource) -> Resource | None:
        same = [each for each in versions if each.version == last.version]
        return next(iter((same if self._pinned else []) + (versions if self._follows else [])), None)

    def prefer(self, resource: Resource, mapper: RESTMapper) -> bool:
        """Move to the version that discovery now prefers, unless a caller named the present one."""
        with self._lock:
            # An older reading would send it back to a version that has just been found to be gone.
            moves = self.resource != resource and not self._pinned and mapper.read_at > self._read_at
            if moves:
                self.resource, self._read_at = resource, mapper.read_at
            return moves

    def listed(self) -> None:
        with self._lock:
            self._reported_gone = False

    def __str__(self) -> str:
        return str(self.resource or self.spelling)


T = TypeVar("T")

_SHARED_WORKERS = 2
_MOST_CATCH_UP_READS = 16  # at once, for an informer on many namespaces


def _cache_workers() -> Executor:
    return Executor("cache worker", idle_seconds=1, fills_cache=True)


def _shared_workers() -> asyncio.Semaphore:
    return asyncio.Semaphore(_SHARED_WORKERS)


class CacheTasks:
    """_lock guards _jobs."""

    def __init__(self, runs_user_code: Callable[[], bool]) -> None:
        self.runs_user_code = runs_user_code
        self.catch_up_reads = asyncio.Semaphore(_MOST_CATCH_UP_READS)
        self._own_worker = asyncio.Lock()
        self._lock = fork.lock()
        self._jobs: list[Job[None]] = []

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        job = REFLECTOR_THREAD.submit(coroutine)
        with self._lock:
            self._jobs = [*(each for each in self._jobs if not each.done), job]

    def is_running(self) -> bool:
        with self._lock:
            return not all(each.done for each in self._jobs)

    def is_busy(self) -> bool:
        return self._own_worker.locked()

    async def compute(self, work: Callable[[], T]) -> T:
        async with self._own_worker if self.runs_user_code() else REFLECTOR_THREAD.shared(_shared_workers):
            future = REFLECTOR_THREAD.shared(_cache_workers).submit(work)
            try:
                await future.wait().suspend()
            except asyncio.CancelledError:  # A thread cannot be interrupted, so wait for its job.
                await future.wait().suspend()
                raise
            return future.result()


class ReflectorChannel(AsyncChannel):
    """For a reflector, which makes its requests from its own loop, and has a worker parse its lists."""

    thread = REFLECTOR_THREAD
    bytes_at_once = None

    def __init__(self, transport: Transport, cancel: CancelScope, tasks: CacheTasks) -> None:
        super().__init__(transport, cancel)
        self._tasks = tasks

    async def work_through(self, steps: Iterator[None], *, is_light: bool) -> None:
        if is_light:
            await super().work_through(steps, is_light=True)
        else:
            await self._tasks.compute(lambda: deque(steps, maxlen=0))


@dataclass(frozen=True)
class Assignment:
    settings: Settings
    spec: CacheSpec
    kind: ServedKind
    timers: Timers
    tasks: CacheTasks
    quiet: bool  # its faults are somebody else's to log
    on_progress: Callable[[], None]  # the store has moved on
    on_state_change: Callable[[bool], None]  # told whether a fault has begun, gone on or ended
    # Waits until discovery that was read after that moment shows the kind.
    wait_for_kind: Callable[[float, CancelScope], Awaitable[None]]
