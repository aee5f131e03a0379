"""How an informer is doing, and each of its reflectors."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from informer._model.errors import Forbidden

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
