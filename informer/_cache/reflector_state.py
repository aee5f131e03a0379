"""The reflector's decisions: from its state and what has just happened, to its next state. No I/O.

LISTING ──> WATCHING ──> WATCHING again, or LISTING if the watch cannot be resumed
   │           │
   └─────┬─────┘
         ├──> BACKING_OFF ──> LISTING or WATCHING
         └──> ABSENT ──> LISTING

How an informer is doing, and each of its reflectors.

Notices a watch that works, but badly: it falls behind its events, or breaks again and again.

Only the reflector changes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, StrEnum, auto
from typing import NamedTuple, TypeAlias

from informer._client.list_watch import Batch, NotKubernetes
from informer._model.errors import ApiError, Forbidden, InformerError
from informer._runtime import clock
from informer._runtime.log import log

# Why a cache is stale once its fault is over.
CATCHING_UP = "it is catching up after a fault"


class State(StrEnum):
    """`starting`, `watching`, `retrying` (the cache is kept), `absent` (no such kind) or `stopped`."""

    STARTING = "starting"
    WATCHING = "watching"
    RETRYING = "retrying"
    ABSENT = "absent"
    STOPPED = "stopped"


@dataclass(frozen=True)
class InformerStatus:
    """An informer at one moment. With several namespaces, each field is that of the one doing worst.

    `last_error` is None again once a watch is open and no catch-up is failing. `seconds_since_contact`
    reaches `watch_timeout` on a healthy informer whose objects do not change.
    """

    state: State
    last_error: Exception | None
    resource_version: str | None
    seconds_since_contact: float


class ReflectorStatus(NamedTuple):
    kind: str
    namespace: str | None
    state: State
    error: Exception | None
    resource_version: str | None  # None until its objects are in the store
    contact_at: float
    lists: int
    received: int  # of the latest list, so far
    just_listed: bool  # no watch has been healthy since the latest list
    failures: int  # in a row
    failing_since: float

    def explain(self) -> str:
        """Its error, with the remedy where there is one."""
        if isinstance(self.error, Forbidden):
            where = f'in "{self.namespace}"' if self.namespace else "across the cluster"
            return f'{self.error}. Grant this account "list" and "watch" on {self.kind} {where}.'
        return str(self.error)


# A watch that ends sooner than this, with no news, has failed.
_HEALTHY_AFTER = 0.9
# After so many watches have broken at the same event, a list steps over it.
_TRIES_FOR_ONE_EVENT = 3


class Phase(Enum):
    LISTING = auto()
    WATCHING = auto()
    BACKING_OFF = auto()
    ABSENT = auto()


class Doubt(IntEnum):
    """How likely it is that the server was restored from a backup while we were not watching."""

    NONE = 0
    SLIGHT = 1  # check if the next watch brings no news
    GRAVE = 2  # check before believing the next watch


@dataclass(frozen=True)
class ReflectorState:
    phase: Phase = Phase.LISTING
    must_list: bool = True  # before the next watch
    # False after a restore, when the same resourceVersion may stand for other contents.
    trust_versions: bool = True
    resumable: bool = True  # False where lists have no resourceVersion, as on some aggregated APIs
    just_listed: bool = False  # until a watch after the list has been healthy
    doubt: Doubt = Doubt.NONE
    breaks_here: int = 0  # how many watches have failed to read the event that comes next


class Happened(Enum):
    LISTED = auto()
    LISTED_WITHOUT_VERSION = auto()
    RESTED = auto()  # the backoff is over
    RELIST_ASKED = auto()
    SERVER_WENT_BACK = auto()
    KIND_GONE = auto()
    KIND_FOUND = auto()  # it has come, come back, or moved to another version


@dataclass(frozen=True)
class Failed:
    """A list failed, or anything else but a watch."""

    error: Exception


@dataclass(frozen=True)
class WatchEnded:
    error: Exception | None = None  # None if it ran its time, or if we ended it
    open_for: float | None = None  # None if it never opened
    brought_news: bool = False
    checked: bool = False  # for a restore, as it opened
    interrupted: bool = False

    @property
    def healthy(self) -> bool:
        ran_its_time = self.error is None and not self.interrupted
        return ran_its_time or self.brought_news or (self.open_for or 0) >= _HEALTHY_AFTER


Outcome: TypeAlias = Happened | Failed | WatchEnded


def step(state: ReflectorState, outcome: Outcome) -> ReflectorState:
    match outcome:
        case WatchEnded():
            return _after_watch(state, outcome)
        case Failed():
            return replace(state, phase=Phase.BACKING_OFF)
        case Happened.LISTED | Happened.LISTED_WITHOUT_VERSION:
            resumable = outcome is Happened.LISTED
            return ReflectorState(Phase.WATCHING, must_list=False, resumable=resumable, just_listed=True)
        case Happened.RESTED:
            return _go_on(state)
        case Happened.RELIST_ASKED | Happened.SERVER_WENT_BACK:
            trust = state.trust_versions and outcome is Happened.RELIST_ASKED
            state = replace(state, must_list=True, trust_versions=trust)
            return _go_on(state) if state.phase is Phase.WATCHING else state
        case Happened.KIND_GONE:
            return ReflectorState(Phase.ABSENT)
        case Happened.KIND_FOUND:
            return ReflectorState(Phase.LISTING, trust_versions=state.trust_versions)


def _go_on(state: ReflectorState) -> ReflectorState:
    return replace(state, phase=Phase.LISTING if state.must_list else Phase.WATCHING)


def _after_watch(state: ReflectorState, watch: WatchEnded) -> ReflectorState:
    state = replace(
        state,
        must_list=state.must_list or not state.resumable,
        just_listed=state.just_listed and not watch.healthy,
        doubt=Doubt.NONE if watch.brought_news or watch.checked else state.doubt,
        breaks_here=0 if watch.brought_news else state.breaks_here,
    )
    if watch.error is not None:
        return _after_break(state, watch, watch.error)
    if state.doubt and not watch.interrupted:  # a restored server's watch is silent, just like this one
        state = replace(state, doubt=Doubt.GRAVE)
    return _go_on(state)


def _after_break(state: ReflectorState, watch: WatchEnded, error: Exception) -> ReflectorState:
    status = error.status if isinstance(error, ApiError) else None
    opened = watch.open_for is not None
    outage = not opened and (status is None or status >= 500)
    state = replace(state, doubt=max(state.doubt, Doubt.GRAVE if outage else Doubt.SLIGHT))
    from_the_future = _is_from_the_future(error)
    if status == 410 or from_the_future:
        state = replace(state, must_list=True, trust_versions=state.trust_versions and not from_the_future)
        already_done = not state.just_listed  # if even a fresh list has expired, do not list in a loop
    elif isinstance(error, NotKubernetes) or (opened and status not in (None, 429)):
        breaks = state.breaks_here + 1
        state = replace(
            state, breaks_here=breaks, must_list=state.must_list or breaks >= _TRIES_FOR_ONE_EVENT
        )
        already_done = False
    else:
        already_done = status is None and watch.healthy
    return _go_on(state) if already_done else replace(state, phase=Phase.BACKING_OFF)


def _is_from_the_future(error: Exception) -> bool:
    """Whether the server says outright that it has not reached the resourceVersion that was asked for."""
    if not isinstance(error, ApiError) or error.status != 504:
        return False
    return "Too large resource version" in str(error) or "ResourceVersionTooLarge" in str(error.details)


_BEHIND_FOR = 10.0
_SLOWEST_READ = 2.0
_MANY_BREAKS, _WITHIN = 10, 60.0
_SPELL_ENDS_AFTER = 60.0  # with no sign of the trouble


class Pace:
    def __init__(self, log_fields: Callable[[], dict[str, str]]) -> None:
        self._log_fields = log_fields
        self._applying = False
        self._began_at = self._ended_at = 0.0  # of the latest batch
        self._behind_since = math.inf
        self._breaks: tuple[float, ...] = ()
        self._last_seen = {"behind": -math.inf, "breaks": -math.inf}

    def batch_begins(self, events: Batch) -> None:
        now = clock.now()
        waited, worked = now - self._ended_at, self._ended_at - self._began_at
        # Events that were already there cost less to read than the last ones did to apply.
        # Beside a thread that computes, reading is the slower part, and only their amount tells.
        if waited >= max(worked if len(events) > 1 else worked / 10, _SLOWEST_READ * events.is_backlog):
            self._behind_since = now
        self._applying, self._began_at = True, now

    def batch_ends(self) -> None:
        self._ended_at, self._applying = clock.now(), False
        self.warn_if_behind(self._ended_at)

    def warn_if_behind(self, now: float) -> None:
        if now - self._behind_since >= _BEHIND_FOR and self._begins_a_spell("behind"):
            log.warning(
                "events come faster than the informer takes them, so its cache is behind; "
                "select fewer objects, or let transforms, index functions and other threads compute less",
                **self._log_fields(),
            )

    def lag(self) -> Exception | None:
        now = clock.now()
        if now - self._behind_since < _BEHIND_FOR or not (self._applying or now - self._ended_at < 0.5):
            return None
        return InformerError(
            f"events have been coming faster than it takes them for {now - self._behind_since:.0f} s"
        )

    def broke(self, error: Exception) -> None:
        """For a watch that is resumed at once, and so never counts as a fault."""
        self._breaks = (*self._breaks[1 - _MANY_BREAKS :], clock.now())
        many = len(self._breaks) == _MANY_BREAKS and clock.now() - self._breaks[0] < _WITHIN
        if many and self._begins_a_spell("breaks"):
            log.warning(
                "the informer's watch keeps breaking; resuming each time",
                error=str(error),
                **self._log_fields(),
            )

    def _begins_a_spell(self, trouble: str) -> bool:
        before, self._last_seen[trouble] = self._last_seen[trouble], clock.now()
        return clock.now() - before > _SPELL_ENDS_AFTER
