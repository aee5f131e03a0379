"""Authorship: the name under which a controller's children and status fields are recorded.

Two controllers that write under one name are one writer to the API server, and each removes what the other
has set. So the name must be chosen by the program, and two controllers of one process may not share it for
the same objects.

_lock guards _all.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TypeVar

from informer._delivery.cache import AnyCache
from informer._election.elector import LeaderElector
from informer._election.shards.shards import Shards
from informer._runtime import fork
from informer._runtime.fronts import inner

Writer = TypeVar("Writer")

_lock = fork.lock()
_all: weakref.WeakSet[Authorship] = weakref.WeakSet()


class Authorship:
    def __init__(
        self, name: str, is_explicit: bool, cache: AnyCache, leader: object, is_running: Callable[[], bool]
    ) -> None:
        self.name = name
        self.cache = cache  # of the controller's own informer
        self.writers: list[object] = []  # the controller's Children and StatusWriter
        self._is_explicit = is_explicit
        self._leader = leader
        self._is_running = is_running
        with _lock:
            _all.add(self)

    def require_a_name(self, call: str) -> None:
        if not self._is_explicit:
            raise ValueError(
                f"{call} records what it writes under the controller's name, so give the controller one that "
                f'no other program uses, and keep it. If it has run before, pass name="{self.name}", which '
                "it had by default"
            )

    def namesakes(self, kind: type[Writer]) -> list[Writer]:
        """The writers of the other running controllers of this name. Replicas of this one are left out."""
        with _lock:
            others = [each for each in _all if each.name == self.name and each is not self]
        return [
            writer
            for each in others
            if each.is_rival_of(self._leader)
            for writer in each.writers
            if isinstance(writer, kind)
        ]

    def is_rival_of(self, leader: object) -> bool:
        """Whether this controller can work at the same time as one that has that `leader=`."""
        own = self._leader
        are_replicas = own is not None and leader is not None and own is not leader
        leases = {_lease_of(own), _lease_of(leader)} - {None}
        return self._is_running() and not (are_replicas and len(leases) < 2)

    def clash(self, consequence: str) -> ValueError:
        return ValueError(
            f"two controllers in this process have the name {self.name!r}, and would {consequence}: "
            "give each a name= of its own"
        )


def _lease_of(leader: object) -> str | None:
    if isinstance(leader, LeaderElector):
        return inner(leader).config.key
    return inner(leader).config.key if isinstance(leader, Shards) else None
