"""What the reflectors of one informer share. ReflectorConfig holds it all.

- Settings and CacheSpec say what the caller has asked for.
- ServedKind says whether the server has the kind, and at which version.
- CacheTasks runs the work that is too slow for the event loop which all reflectors share.
"""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar

from informer._client.client import RestClient
from informer._client.decoder import Transform
from informer._client.discovery import RESTMapper
from informer._model.resource import Resource, ResourceName
from informer._model.selectors import LabelSelector, Selection
from informer._runtime import fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.heap import trim_heap_if_due
from informer._runtime.log import about_cluster, log
from informer._runtime.loop_thread import Job
from informer._runtime.threads import Executor
from informer._runtime.timers import Timers
from informer._transport.channel import AsyncChannel
from informer._transport.connections import REFLECTOR_THREAD
from informer._transport.transport import Transport


@dataclass(frozen=True)
class Settings:
    """The options that are the same for all the informers of a factory."""

    client: RestClient
    watch_timeout: float = 60
    page_size: int = 500
    sync_timeout: float | None = 60

    @property
    def in_cluster(self) -> str:
        """The words that name the cluster at the end of a description, if the factory has a name."""
        return "" if self.client.cluster is None else f' in cluster "{self.client.cluster}"'


@dataclass(frozen=True)
class CacheSpec:
    """Which objects an informer caches, and in what form. Callers with equal specs share an informer."""

    selection: Selection
    metadata_only: bool = False
    transform: Transform | None = None
    keep_managed_fields: bool = False
    namespace_labels: LabelSelector | None = None

    @property
    def names_namespaces(self) -> bool:
        """Whether the informer is limited to some namespaces, by name or by label."""
        return self.selection.namespaces is not None or self.namespace_labels is not None

    def covers(self, namespace: str) -> bool:
        """Whether `namespace=` allows this namespace. Pass the empty string for a cluster-scoped object."""
        namespaces = self.selection.namespaces
        return namespaces is None or not namespace or namespace in namespaces

    def check_covers(self, namespace: str, kind: str) -> None:
        if not self.covers(namespace):
            raise ValueError(
                f"the namespace {namespace!r} is outside this informer of {kind}, so it is not known what is "
                "there: add it to `namespace=`, or read from the server with the client"
            )


class Verdict(Enum):
    """What discovery says of a kind whose list or watch has been refused."""

    UNCHANGED = auto()
    MOVED = auto()
    GONE = auto()


class ServedKind:
    """Tracks the version at which an informer's kind is served, as CRDs come, change and go.

    _lock guards changes to all fields, because several reflectors and InformerSets use one ServedKind. No
    other lock is taken under it.
    """

    def __init__(self, spelling: ResourceName, resource: Resource | None, is_looked_up: bool = True) -> None:
        """`spelling` is the kind's name as the caller wrote it. `resource` is None if it is not installed.

        With `is_looked_up=False`, the server has not been asked about the kind, so the reflectors ask it.
        """
        self.is_looked_up = is_looked_up
        self.spelling = spelling
        self.resource = resource  # None until the kind is first found. It is kept if the kind is uninstalled.
        self.missing_at = 0.0  # when the latest read of discovery that lacked the kind began
        self._lock = fork.lock()
        self._pinned = False  # Some caller has asked for this version in particular.
        self._follows = False  # Some caller has named no version, and accepts any that is served.
        self._reported_gone = False
        self._read_at = 0.0  # when the read of discovery that chose the present version began

    @property
    def best_name(self) -> Resource | ResourceName:
        """The resource if it has been found, and otherwise the kind's name as the caller wrote it."""
        return self.resource or self.spelling

    def share(self, spelling: ResourceName, resource: Resource | None, is_looked_up: bool = True) -> bool:
        """Whether another caller means this same kind and version, and so can share the informer.

        `spelling` is the kind's name as that caller wrote it. `resource` is what discovery found for the
        name, or None if the kind is not installed or was not looked up. If the answer is True, this also
        records whether that caller asked for a particular version.
        """
        with self._lock:
            mine = self.resource
            if not (is_looked_up and self.is_looked_up):  # Only the server can tell what a name stands for.
                same = spelling == self.spelling
                if same and resource is not None:
                    self.resource, self.is_looked_up = resource, True
            elif resource is None:
                same = spelling == self.spelling or (mine is not None and spelling.rank(mine) is not None)
            elif mine is None:
                same = self.spelling.rank(resource) is not None
            elif self._follows and not spelling.fixes_version(resource):
                same = str(mine) == str(resource)
            else:
                same = (str(mine), mine.version) == (str(resource), resource.version)
            if same and (known := resource or mine) is not None:
                self._note_spelling(spelling, known)
            return same

    def note_lookup(self, resource: Resource | None) -> None:
        """Record what a reflector has found in discovery. None means that the kind is not installed."""
        with self._lock:
            if not self.is_looked_up and resource is not None:
                self.resource = resource
                self._note_spelling(self.spelling, resource)
            self.is_looked_up = True

    def _note_spelling(self, spelling: ResourceName, resource: Resource) -> None:
        self._pinned |= spelling.fixes_version(resource)
        self._follows |= not spelling.fixes_version(resource)

    def explain_refusal(self, mapper: RESTMapper, tried: Resource) -> Verdict:
        """Use `mapper`, a fresh read of discovery, to tell why a request for `tried` was refused.

        If the kind has moved to another version that the callers accept, switch to that version. The kind
        counts as gone only if discovery of its group works and shows no version of it.
        """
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
        """If `mapper`, a read of discovery, shows the kind, record its version and return True."""
        with self._lock:
            last = self.resource
            found = (
                mapper.find(self.spelling) if last is None else self._choose(mapper.versions_of(last), last)
            )
            if found is not None:
                self.resource, self._read_at = found, mapper.read_at
                self._note_spelling(self.spelling, found)
            else:
                self.missing_at = max(self.missing_at, mapper.read_at)
            return found is not None

    def _choose(self, versions: list[Resource], last: Resource) -> Resource | None:
        """Pick the version to use from `versions`, or None if the callers accept none of them."""
        same = [each for each in versions if each.version == last.version]
        return next(iter((same if self._pinned else []) + (versions if self._follows else [])), None)

    def prefer(self, resource: Resource, mapper: RESTMapper) -> bool:
        """Switch to `resource`, the kind's preferred version, and return whether that is a change.

        `mapper` is the read of discovery in which `resource` was found.

        Nothing changes if a caller has asked for the present version by name.
        """
        with self._lock:
            # Ignore an older read of discovery. It could name a version that is no longer served.
            moves = self.resource != resource and not self._pinned and mapper.read_at > self._read_at
            if moves:
                self.resource, self._read_at = resource, mapper.read_at
            return moves

    def listed(self) -> None:
        """Record that a list has succeeded, so that the kind's next disappearance is logged again."""
        with self._lock:
            self._reported_gone = False

    def __str__(self) -> str:
        return str(self.resource or self.spelling)


T = TypeVar("T")

# All the informers that run no user code share this many worker threads.
_SHARED_WORKERS = 2
# An informer on many namespaces runs at most this many lists of metadata at once, when it checks its cache
# against the server.
_MOST_CATCH_UP_READS = 16


def _cache_workers() -> Executor:
    return Executor("cache worker", idle_seconds=1, fills_cache=True)


def _shared_workers() -> asyncio.Semaphore:
    return asyncio.Semaphore(_SHARED_WORKERS)


class CacheTasks:
    """Runs one informer's background tasks, and hands its slow work to worker threads.

    An informer with a transform or an index function uses one worker at a time, and never waits for another
    informer's work. The other informers need a worker only for lists, and share two.

    _lock guards _jobs.
    """

    def __init__(self, runs_user_code: Callable[[], bool], cluster: str | None) -> None:
        self._cluster = cluster
        self.runs_user_code = runs_user_code
        self.catch_up_reads = asyncio.Semaphore(_MOST_CATCH_UP_READS)
        self._own_worker = asyncio.Lock()
        self._lock = fork.lock()
        self._jobs: list[Job[None]] = []

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine` as a task on the reflectors' loop. `is_running` is true until the task ends."""
        with about_cluster(self._cluster):
            job = REFLECTOR_THREAD.submit(coroutine)
        with self._lock:
            self._jobs = [*(each for each in self._jobs if not each.done), job]

    def is_running(self) -> bool:
        with self._lock:
            return not all(each.done for each in self._jobs)

    def is_busy(self) -> bool:
        """Whether a worker is running this informer's user code now, so that further work has to wait."""
        return self._own_worker.locked()

    async def run_on_worker(self, work: Callable[[], T]) -> T:
        """Run `work` on a worker thread, and return its result. Call this on the reflectors' loop."""

        def job() -> T:
            trim_heap_if_due()  # Workers handle the lists, whose buffers are what fragments the heap.
            return work()

        async with self._own_worker if self.runs_user_code() else REFLECTOR_THREAD.shared(_shared_workers):
            future = REFLECTOR_THREAD.shared(_cache_workers).submit(job)
            try:
                await future.wait().suspend()
            except asyncio.CancelledError:  # A thread cannot be interrupted, so wait for its job.
                await future.wait().suspend()
                raise
            return future.result()


class ReflectorChannel(AsyncChannel):
    """A Channel that sends its requests from the reflectors' loop, and parses lists on a worker."""

    thread = REFLECTOR_THREAD
    # A worker parses the list, so there is no need to parse it in small portions to keep the loop responsive.
    bytes_at_once = None

    def __init__(self, transport: Transport, cancel: CancelScope, tasks: CacheTasks) -> None:
        super().__init__(transport, cancel)
        self._tasks = tasks

    async def work_through(self, steps: Iterator[None], *, is_light: bool) -> None:
        if is_light:
            await super().work_through(steps, is_light=True)
        else:
            await self._tasks.run_on_worker(lambda: deque(steps, maxlen=0))


@dataclass(frozen=True)
class ReflectorConfig:
    """Everything that the reflectors of one informer have in common."""

    settings: Settings
    spec: CacheSpec
    kind: ServedKind
    timers: Timers
    tasks: CacheTasks
    quiet: bool  # The reflectors log no failures, because the code that started the cache reports them.
    on_progress: Callable[[], None]  # Called after each batch of watch events has been stored.
    # Called when a reflector's status changes. The argument is True if a failure began, recurred or ended.
    on_state_change: Callable[[bool], None]
    # Waits until a read of discovery that began after the given moment shows the kind.
    wait_for_kind: Callable[[float, CancelScope], Awaitable[None]]
    # How many lists and watches have failed, by HTTP status. A failure with no status is counted under 0.
    # Only the reflectors' thread changes the counts.
    errors: Counter[int] = field(default_factory=Counter)
