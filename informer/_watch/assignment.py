"""Assignment: what all the reflectors of one informer have in common."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from informer._runtime.cancellation import Cancellation
from informer._runtime.timers import Timers
from informer._watch.options import CacheSpec, Settings
from informer._watch.served_kind import ServedKind
from informer._watch.tasks import CacheTasks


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
    wait_for_kind: Callable[[float, Cancellation], Awaitable[None]]
