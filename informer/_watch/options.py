"""What an informer is asked for."""

from __future__ import annotations

from dataclasses import dataclass

from informer._client.client import Client
from informer._client.reader import Transform
from informer._model.selection import Selection


@dataclass(frozen=True)
class Settings:
    """The same for all of a factory's informers."""

    client: Client
    watch_timeout: float = 60
    page_size: int = 500
    sync_timeout: float | None = 60


@dataclass(frozen=True)
class Request:
    """What an informer holds of its kind. Callers whose requests are equal share one."""

    selection: Selection
    metadata_only: bool = False
    transform: Transform | None = None
    keep_managed_fields: bool = False
