"""What an informer is asked for."""

from __future__ import annotations

from dataclasses import dataclass

from informer._client.reader import Transform
from informer._client.rest_client import RestClient
from informer._model.selection import Selection
from informer._model.selectors import LabelSelector


@dataclass(frozen=True)
class Settings:
    """The same for all of a factory's informers."""

    client: RestClient
    watch_timeout: float = 60
    page_size: int = 500
    sync_timeout: float | None = 60


@dataclass(frozen=True)
class CacheSpec:
    """What an informer holds of its kind. Callers whose specs are equal share one."""

    selection: Selection
    metadata_only: bool = False
    transform: Transform | None = None
    keep_managed_fields: bool = False
    namespace_labels: LabelSelector | None = None

    @property
    def names_namespaces(self) -> bool:
        """Whether it is for some namespaces, by name or by label, rather than for the whole cluster."""
        return self.selection.namespaces is not None or self.namespace_labels is not None

    def covers(self, namespace: str) -> bool:
        """False for a namespace outside `namespace=`. That of a cluster-scoped object is the empty string."""
        namespaces = self.selection.namespaces
        return namespaces is None or not namespace or namespace in namespaces

    def check_covers(self, namespace: str, kind: str) -> None:
        if not self.covers(namespace):
            raise ValueError(
                f"the namespace {namespace!r} is outside this informer of {kind}, so it is not known what is "
                "there: add it to `namespace=`, or read from the server with the client"
            )
