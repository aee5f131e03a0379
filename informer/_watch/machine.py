"""The reflector's decisions: from its state and what has just happened, to its next state. No I/O.

LISTING ──> WATCHING ──> WATCHING again, or LISTING if the watch cannot be resumed
   │           │
   └─────┬─────┘
         ├──> BACKING_OFF ──> LISTING or WATCHING
         └──> ABSENT ──> LISTING
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import TypeAlias

from informer._client.lister_watcher import NotKubernetes
from informer._model.errors import ApiError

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
        at_once = not state.just_listed  # if even a fresh list has expired, do not list in a loop
    elif isinstance(error, NotKubernetes) or (opened and status not in (None, 429)):
        breaks = state.breaks_here + 1
        state = replace(
            state, breaks_here=breaks, must_list=state.must_list or breaks >= _TRIES_FOR_ONE_EVENT
        )
        at_once = False
    else:
        at_once = status is None and watch.healthy
    return _go_on(state) if at_once else replace(state, phase=Phase.BACKING_OFF)


def _is_from_the_future(error: Exception) -> bool:
    """Whether the server says outright that it has not reached the resourceVersion that was asked for."""
    if not isinstance(error, ApiError) or error.status != 504:
        return False
    return "Too large resource version" in str(error) or "ResourceVersionTooLarge" in str(error.details)
