"""Delta: one change, as a handler sees it."""

from __future__ import annotations

from enum import StrEnum

import msgspec

from informer._model.object import Object


class DeltaType(StrEnum):
    """What happened to the object of a Delta."""

    ADDED = "ADDED"
    MODIFIED = "MODIFIED"
    DELETED = "DELETED"


class Cause(StrEnum):
    """Why a Delta is delivered.

    - `replay`: The handler is getting the objects that already exist. This happens when the handler is added.
      With `leader=`, it happens when the replica becomes the leader. The objects of a namespace, kind or
      cluster that joins the cache have this cause too, although `on_replay` is not called for them.
    - `watch`: The server sent an event.
    - `relist`: A new list differed from the cache. This cause is also used when a namespace that matches
      `namespace_selector` is deleted. Its remaining cached objects arrive as deletes.
    - `resync`: The handler's `resync` interval has passed.
    - `filter`: The object started or stopped matching `where`. This cause is also used when a namespace stops
      matching `namespace_selector`, a CRD stops matching `crd_selector`, or a cluster is removed from a
      fleet.
    """

    REPLAY = "replay"
    WATCH = "watch"
    RELIST = "relist"
    RESYNC = "resync"
    FILTER = "filter"


class Delta(msgspec.Struct, frozen=True, gc=False):
    """One change to one object. `old` is the state before an update, and None for adds and deletes."""

    type: DeltaType
    object: Object
    old: Object | None = None
    cause: Cause = Cause.WATCH


# The library uses these aliases, because looking up `DeltaType.ADDED` makes each event measurably slower.
ADDED, MODIFIED, DELETED = DeltaType.ADDED, DeltaType.MODIFIED, DeltaType.DELETED
