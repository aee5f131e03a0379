"""The state of a reflector: what it does next, and how it reports its health. There is no I/O here.

`step` is the state machine. It is a pure function from a state and the outcome of the last action to the next
state.

    LISTING ──> WATCHING ──> WATCHING again, or LISTING if the watch cannot be resumed
       │           │
       └─────┬─────┘
             ├──> BACKING_OFF ──> LISTING or WATCHING
             └──> ABSENT ──> LISTING

ReflectorStatus and InformerStatus are snapshots for other threads to read. WatchMonitor notices a watch that
never fails outright, but works badly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, StrEnum, auto
from typing import NamedTuple, TypeAlias

from informer._client.list_watch import Batch, NotKubernetes
from informer._model.errors import ApiError, Forbidden, InformerError, join_sentences
from informer._runtime import clock
from informer._runtime.log import log

# The reason given for a stale cache whose fault is over, but which has not yet caught up with the server.
CATCHING_UP = "it is catching up after a fault"


class State(StrEnum):
    """What an informer is doing.

    - `starting`: The first list is in progress.
    - `watching`: Changes arrive. If there is a `last_error`, either the informer cannot keep up with the
      events, or a catch-up is being retried.
    - `retrying`: A list or a watch has failed, or a transform or an index function hangs. The cache is kept.
      Retries are up to about 30 s apart.
    - `absent`: The kind is not installed, and the cache is empty.
    - `stopped`: The informer was removed, or its factory has stopped. If there is a `last_error`, either the
      process has forked, or one of the informer's threads has died.
    """

    STARTING = "starting"
    WATCHING = "watching"
    RETRYING = "retrying"
    ABSENT = "absent"
    STOPPED = "stopped"


@dataclass(frozen=True)
class InformerStatus:
    """The status of an informer at one moment.

    If the informer has several namespaces, the status shows the least healthy state among them, the oldest
    resourceVersion, and the longest time since contact.

    `last_error` becomes None again once a watch is open, unless a catch-up is still failing or the informer
    cannot keep up with the events. `seconds_since_contact` is the time since a list or watch last worked. An
    error from the server does not count as contact. If no object changes, that time can reach the factory's
    `watch_timeout` even on a healthy informer.
    """

    state: State
    last_error: Exception | None
    resource_version: str | None
    seconds_since_contact: float


class ReflectorStatus(NamedTuple):
    """How one reflector is doing at one moment."""

    kind: str
    namespace: str | None
    state: State
    error: Exception | None
    resource_version: str | None  # This is None until the reflector's objects are in the store.
    contact_at: float  # when a list or watch last worked, or else when the reflector started
    lists: int  # how many lists have succeeded
    received: int  # how many objects of the latest list have arrived so far
    just_listed: bool  # No watch has been healthy since the latest list.
    failures: int  # how many requests have failed in a row
    failing_since: float  # when the first of those requests failed
    is_refused: bool  # The requests keep failing for lack of a login or of a right.
    # The reflector watches Namespaces, only to learn which ones the cache should cover.
    is_auxiliary: bool = False

    def explain(self, also_in: Sequence[str] = ()) -> str:
        """Return the error as text. For a 403, add which rights to grant, here and in `also_in`."""
        if isinstance(self.error, Forbidden):
            quoted = ", ".join(f'"{name}"' for name in (self.namespace, *also_in))
            where = f"in {quoted}" if self.namespace else "across the cluster"
            return f'{self.error}. Grant this account "list" and "watch" on {self.kind} {where}.'
        return str(self.error)


def explain_all(failing: Sequence[ReflectorStatus], own_kind: str) -> str:
    """Return the errors of several reflectors as one text, which names every right that is missing.

    One error is quoted for each kind and status code. An error about any kind but `own_kind` begins with the
    name of its kind.
    """
    alike: dict[tuple[str, object], list[ReflectorStatus]] = {}
    for each in failing:
        alike.setdefault((each.kind, getattr(each.error, "status", None)), []).append(each)
    texts = []
    for (kind, _), (first, *others) in alike.items():
        text = first.explain([each.namespace for each in others if each.namespace])
        texts.append(text if kind == own_kind else f"{kind}: {text}")
    return join_sentences(texts)


# A watch that breaks within this many seconds, and has delivered nothing, counts as a failure.
_HEALTHY_AFTER = 0.9
# After this many watches have failed to read the same event, the reflector lists again to get past it.
_TRIES_FOR_ONE_EVENT = 3


class Phase(Enum):
    """What the reflector does next. In ABSENT it waits for its kind to be installed."""

    LISTING = auto()
    WATCHING = auto()
    BACKING_OFF = auto()
    ABSENT = auto()


class RestoreCheck(IntEnum):
    """Whether to check that the server was not restored from a backup while no watch was open."""

    NONE = 0
    IF_SILENT = 1  # A check becomes required if the next watch delivers nothing.
    REQUIRED = 2  # Check before storing any event of the next watch.


@dataclass(frozen=True)
class ReflectorState:
    phase: Phase = Phase.LISTING
    must_list: bool = True  # A list has to succeed before the next watch.
    # False after the server was restored from a backup. A cached object may then differ from the server's
    # though both have the same resourceVersion.
    trust_versions: bool = True
    resumable: bool = True  # False where lists have no resourceVersion, as on some aggregated APIs
    just_listed: bool = False  # No watch has been healthy since the latest list.
    restore_check: RestoreCheck = RestoreCheck.NONE
    failed_reads: int = 0  # how many watches have failed to read the event that comes next


class Happened(Enum):
    """The outcomes of a reflector's action that carry no details."""

    LISTED = auto()
    LISTED_WITHOUT_VERSION = auto()
    BACKOFF_OVER = auto()
    RELIST_ASKED = auto()
    SERVER_WENT_BACK = auto()  # The server has been restored from a backup.
    KIND_GONE = auto()
    KIND_FOUND = auto()  # The kind has been installed, or has moved to another version.


@dataclass(frozen=True)
class Failed:
    """An action other than a watch has failed, such as a list or a read of discovery."""

    error: Exception


@dataclass(frozen=True)
class WatchEnded:
    error: Exception | None = None  # None if the watch ran until its timeout, or was interrupted
    open_for: float | None = None  # in seconds, or None if the watch never opened
    made_progress: bool = False  # An event or a bookmark moved the resourceVersion on.
    checked: bool = False  # The check for a restored server was made when this watch opened.
    interrupted: bool = False  # The library ended the watch itself.

    @property
    def healthy(self) -> bool:
        """Whether the watch worked well enough to end a series of failures."""
        ran_its_time = self.error is None and not self.interrupted
        return ran_its_time or self.made_progress or (self.open_for or 0) >= _HEALTHY_AFTER


Outcome: TypeAlias = Happened | Failed | WatchEnded


def step(state: ReflectorState, outcome: Outcome) -> ReflectorState:
    """Return the state that follows `state` after this outcome."""
    match outcome:
        case WatchEnded():
            return _after_watch(state, outcome)
        case Failed():
            return replace(state, phase=Phase.BACKING_OFF)
        case Happened.LISTED | Happened.LISTED_WITHOUT_VERSION:
            resumable = outcome is Happened.LISTED
            return ReflectorState(Phase.WATCHING, must_list=False, resumable=resumable, just_listed=True)
        case Happened.BACKOFF_OVER:
            return _list_or_watch(state)
        case Happened.RELIST_ASKED | Happened.SERVER_WENT_BACK:
            trust = state.trust_versions and outcome is Happened.RELIST_ASKED
            state = replace(state, must_list=True, trust_versions=trust)
            return _list_or_watch(state) if state.phase is Phase.WATCHING else state
        case Happened.KIND_GONE:
            return ReflectorState(Phase.ABSENT)
        case Happened.KIND_FOUND:
            return ReflectorState(Phase.LISTING, trust_versions=state.trust_versions)


def _list_or_watch(state: ReflectorState) -> ReflectorState:
    return replace(state, phase=Phase.LISTING if state.must_list else Phase.WATCHING)


def _after_watch(state: ReflectorState, watch: WatchEnded) -> ReflectorState:
    state = replace(
        state,
        must_list=state.must_list or not state.resumable,
        just_listed=state.just_listed and not watch.healthy,
        restore_check=RestoreCheck.NONE if watch.made_progress or watch.checked else state.restore_check,
        failed_reads=0 if watch.made_progress else state.failed_reads,
    )
    if watch.error is not None:
        return _after_break(state, watch, watch.error)
    # A server that was restored from a backup sends no events. So if a watch after a break has timed out with
    # no event, the next watch must check for a restore.
    if state.restore_check and not watch.interrupted:
        state = replace(state, restore_check=RestoreCheck.REQUIRED)
    return _list_or_watch(state)


def _after_break(state: ReflectorState, watch: WatchEnded, error: Exception) -> ReflectorState:
    """Decide what follows a watch that ended with `error`: a new watch, a list, or a backoff."""
    status = error.status if isinstance(error, ApiError) else None
    opened = watch.open_for is not None
    outage = not opened and (status is None or status >= 500)
    check = RestoreCheck.REQUIRED if outage else RestoreCheck.IF_SILENT
    state = replace(state, restore_check=max(state.restore_check, check))
    from_the_future = _is_from_the_future(error)
    if status == 410 or from_the_future:
        state = replace(state, must_list=True, trust_versions=state.trust_versions and not from_the_future)
        # If even the version of a fresh list is refused, back off rather than list in a tight loop.
        retry_at_once = not state.just_listed
    elif isinstance(error, NotKubernetes) or (opened and status not in (None, 429)):
        # The next event may be one that can never be read, or that the server can never send.
        breaks = state.failed_reads + 1
        state = replace(
            state, failed_reads=breaks, must_list=state.must_list or breaks >= _TRIES_FOR_ONE_EVENT
        )
        retry_at_once = False
    else:
        # If a healthy watch has only lost its connection, resume without a backoff.
        retry_at_once = status is None and watch.healthy
    return _list_or_watch(state) if retry_at_once else replace(state, phase=Phase.BACKING_OFF)


def _is_from_the_future(error: Exception) -> bool:
    """Whether the server says outright that it has not reached the resourceVersion that was asked for."""
    if not isinstance(error, ApiError) or error.status != 504:
        return False
    return "Too large resource version" in str(error) or "ResourceVersionTooLarge" in str(error.details)


# A watch is reported as behind once events have been waiting for it for this many seconds.
_BEHIND_FOR = 10.0
# Reading one batch from the socket can take this many seconds while another thread competes for the GIL.
_SLOWEST_READ = 2.0
# One step counts as at most this many seconds of being behind. A single long step is a pause of the process,
# or user code that hangs, and says nothing about the rate of events.
_LONGEST_STEP = 2.5
# A warning is logged if a watch breaks this many times within this many seconds.
_MANY_BREAKS, _WITHIN = 10, 60.0
# A problem is logged again only after it has been absent for this many seconds.
_QUIET_SECONDS = 60.0


class WatchMonitor:
    """Warns of a watch that falls behind its events, or that breaks again and again.

    There is no lock. Only the reflector changes the fields, and other threads only call `lag`.
    """

    def __init__(self, log_fields: Callable[[], dict[str, str]]) -> None:
        self._log_fields = log_fields
        self._applying = False
        self._began_at = self._ended_at = 0.0  # when storing the latest batch began and ended
        self._behind_for = 0.0  # the seconds since the reflector last had to wait for events
        self._counted_until = 0.0  # the moment up to which _behind_for has been counted
        self._breaks: tuple[float, ...] = ()
        self._last_seen = {"behind": -math.inf, "breaks": -math.inf}

    def batch_begins(self, events: Batch) -> None:
        now = clock.now()
        waited, worked = now - self._ended_at, self._ended_at - self._began_at
        # The reflector is keeping up if it had to wait for this batch. Events that were already in the socket
        # take less time to read than the last batch took to store, so a longer gap counts as a wait. But if
        # the batch filled a whole read, the gap may only be contention for the GIL, and must be far longer.
        if waited >= max(worked if len(events) > 1 else worked / 10, _SLOWEST_READ * events.is_backlog):
            self._behind_for, self._counted_until = 0.0, now
        self._applying, self._began_at = True, now

    def batch_ends(self) -> None:
        self._ended_at, self._applying = clock.now(), False
        self.warn_if_behind(self._ended_at)

    def warn_if_behind(self, now: float) -> None:
        self._behind_for += min(now - self._counted_until, _LONGEST_STEP)
        self._counted_until = now
        if self._behind_for >= _BEHIND_FOR and self._is_new_problem("behind"):
            log.warning(
                "events come faster than the informer takes them, so its cache is behind; "
                "select fewer objects, or let transforms, index functions and other threads compute less",
                **self._log_fields(),
            )

    def lag(self) -> Exception | None:
        """Return an error for the informer's status if the watch is behind now, and otherwise None."""
        seconds = self._behind_for
        if seconds < _BEHIND_FOR or not (self._applying or clock.now() - self._ended_at < 0.5):
            return None
        return InformerError(f"events have been coming faster than it takes them for {seconds:.0f} s")

    def broke(self, error: Exception) -> None:
        """Count a break after which the watch was resumed at once, and warn if there have been many."""
        self._breaks = (*self._breaks[1 - _MANY_BREAKS :], clock.now())
        many = len(self._breaks) == _MANY_BREAKS and clock.now() - self._breaks[0] < _WITHIN
        if many and self._is_new_problem("breaks"):
            log.warning(
                "the informer's watch keeps breaking; resuming each time",
                error=str(error),
                **self._log_fields(),
            )

    def _is_new_problem(self, problem: str) -> bool:
        """Record that `problem` occurs now. Return True if it had been absent long enough to log it again."""
        before, self._last_seen[problem] = self._last_seen[problem], clock.now()
        return clock.now() - before > _QUIET_SECONDS
