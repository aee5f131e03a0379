"""Write: one write that the server has accepted."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from informer._model.object import Object
from informer._model.resource import Resource


@dataclass(frozen=True)
class Write:
    resource: Resource
    object: Object  # as the server replied
    gone: bool = False  # the write removed it
    sent: Any = field(default=None, repr=False)  # the body or the patch, which may hold Secret data
