"""What a cache can be asked to come as far as: a consistent read, or one write."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

from informer._model.names import is_at_least
from informer._model.object import Object, ends_deletion
from informer._model.resource import Resource
from informer._model.selection import Selection
from informer._runtime import clock

# Tells whether what was asked for has come. It is cheap, never blocks, and stays true once it is.
Ticket: TypeAlias = Callable[[], bool]

# Numbers the requests for a catch-up and the reads that serve them, to tell which came first.
next_number = itertools.count(1).__next__


def at_once() -> bool:
    """The Ticket of what is there already."""
    return True


class Purpose(IntEnum):
    FAILED_WRITE = 0  # or any other of a reconcile's. These can come without end, so reads are rationed
    WAIT = 1
    NEW_LEADER = 2


@dataclass(frozen=True)
class CatchUpRequest:
    """Asks that a cache match a consistent read begun after now: all of it, or one kind in one namespace."""

    purpose: Purpose
    resource: Resource | None = None
    namespace: str | None = None
    number: int = field(default_factory=next_number)
    at: float = field(default_factory=lambda: clock.now())


class AwaitedWrite:
    def __init__(
        self,
        resource: Resource,
        obj: Object,
        *,
        gone: bool = False,
        key: str | None = None,
        purpose: Purpose = Purpose.FAILED_WRITE,
    ) -> None:
        """`key` is for a body that lacks its namespace."""
        self.resource = resource
        self.object = obj
        self.key = key
        self.gone = gone or ends_deletion(obj)  # the reply to that write has the old resourceVersion
        # For a cache that has to ask the server whether the kind or the namespace belongs in it.
        self.request = CatchUpRequest(purpose, resource, (key or obj.key).rpartition("/")[0] or None)
        self._selected: dict[Selection, bool] = {}

    def is_shown(self, version: str | None, cached: Object | None, selection: Selection) -> bool:
        """Whether a store shows it. Read its `version` before `cached`: it moves after the objects."""
        written = self.object
        passed = is_at_least(version, written.resource_version)
        if cached is not None and (not written.uid or cached.uid == written.uid):
            return not self.gone and (
                passed or is_at_least(cached.resource_version, written.resource_version)
            )
        # It is absent: removed already, or its add is still to come. If versions cannot tell, assume removed.
        if passed or not written.resource_version.isdecimal() or (self.gone and version == ""):
            return True
        if selection not in self._selected:
            self._selected[selection] = selection.includes(written)
        return not self._selected[selection]
