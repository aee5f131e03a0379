"""Delta: one change, as a handler sees it."""

from __future__ import annotations

from enum import StrEnum

import msgspec

from informer._model.object import Object


class DeltaType(StrEnum):
    """What happened: `ADDED`, `MODIFIED` or `DELETED`."""

    ADDED = "ADDED"
    MODIFIED = "MODIFIED"
    DELETED = "DELETED"


class Cause(StrEnum):
    """Why a Delta is delivered: `replay`, `watch`, `relist`, `resync` or `filter`."""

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
