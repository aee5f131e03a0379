"""Write: one write that the server has accepted."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from informer._model.object import Object, ends_deletion
from informer._model.resource import Resource


@dataclass(frozen=True)
class Write:
    resource: Resource
    object: Object  # as the server replied
    gone: bool = False  # the write removed it
    sent: Any = field(default=None, repr=False)  # the body or the patch, which may hold Secret data

    @property
    def mark(self) -> Hashable:
        return echo_mark(self.object, self.gone or ends_deletion(self.object))


def echo_mark(obj: Object, gone: bool) -> Hashable:
    """What a write and its echo have in common. A delete's reply need not have the final resourceVersion."""
    return obj.uid, None if gone else obj.resource_version
