"""Run: what a handler or stream is told in one term, from its replay on."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from informer._delivery.delta_queue import DeltaQueue, Item, Marker, MergedSteps
from informer._delivery.filters import Filter
from informer._model import checks
from informer._model.delta import ADDED, DELETED, MODIFIED, Cause, Delta
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.term import Leadership, Sharded, Term, check_leadership


class Hidden(Enum):
    """Something was taken that the handler does not see. It lets an event loop breathe between many."""

    HIDDEN = auto()


@dataclass(frozen=True)
class ListenerOptions:
    leader: Leadership | Sharded | None = None
    where: Callable[[Object], object] | None = None
    predicate: Callable[[Delta], object] | None = None
    resync: float | None = None
    replay: bool = True
    catch_up: bool = True
    replay_deletes_within: float | None = 60
    max_backlog: int | None = 10_000
    replay_leaves: bool = False  # a controller must take its finalizer off what left while it stood by

    def __post_init__(self) -> None:
        check_leadership(self.leader)
        checks.plain_function("where", self.where)
        checks.plain_function("predicate", self.predicate)
        checks.optional_seconds("resync", self.resync)
        checks.optional_seconds("replay_deletes_within", self.replay_deletes_within, zero=True)
        if self.max_backlog is not None:
            checks.count("max_backlog", self.max_backlog, least=0)


@dataclass(eq=False)
class Run:
    term: Term | None
    queue: DeltaQueue
    filter: Filter | None
    options: ListenerOptions
    on_replayed: Callable[[], None]
    markers_left: int = 2
    replayed: bool = False
    resync_at: float = math.inf

    def visible(self, item: Item) -> Delta | Marker | Hidden:
        """What the handler sees of the item at the head of the queue, which the caller then removes."""
        if type(item) is Delta:
            delta = item
            if delta.type is DELETED:
                self.queue.short_lived.release(delta)
        elif isinstance(item, Marker):
            self.markers_left -= 1
            if self.options.replay:
                return item
            if item is Marker.REPLAY_ENDS:
                self.end_replay()
            return Hidden.HIDDEN
        elif type(item) is MergedSteps:
            assert self.filter is not None
            self.queue.unfold(item, self.filter.turning_points(item))
            return Hidden.HIDDEN
        else:
            assert isinstance(item, Object)
            delta = (
                Delta(MODIFIED, item, item, Cause.RESYNC)
                if self.replayed
                else Delta(ADDED, item, None, Cause.REPLAY)
            )
        seen = delta if self.filter is None else self.filter.apply(delta)
        # With replay=False the snapshot is there only to teach `where` what already matches.
        return seen if seen is not None and (self.replayed or self.options.replay) else Hidden.HIDDEN

    def end_replay(self) -> None:
        self.replayed = True
        self.resync_at = clock.after(self.options.resync)
        self.on_replayed()
