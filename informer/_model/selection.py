"""Which objects of a kind an informer holds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from informer._model import selectors
from informer._model.names import check_namespace
from informer._model.object import Object, group_kind
from informer._model.selectors import FieldSelector, LabelSelector, Selector

# The selectable fields of built-in kinds that are not spelled as their paths, or are not "" when absent.
_PATHS = {
    ("", "Pod", "spec.host"): "spec.nodeName",
    ("batch", "Job", "status.successful"): "status.succeeded",
    ("", "Event", "source"): "source.component",
}
_WHEN_ABSENT = {
    ("", "Pod", "spec.hostNetwork"): "false",
    ("", "Node", "spec.unschedulable"): "false",
    ("batch", "Job", "status.successful"): "0",
    ("apps", "ReplicaSet", "status.replicas"): "0",
    ("", "ReplicationController", "status.replicas"): "0",
}


@dataclass(frozen=True)
class Selection:
    namespaces: tuple[str, ...] | None = None
    labels: LabelSelector = LabelSelector()  # noqa: RUF009 - frozen
    fields: FieldSelector = FieldSelector()  # noqa: RUF009 - frozen

    @classmethod
    def of(
        cls, namespace: str | Iterable[str] | None, labels: Selector | None, fields: Selector | None
    ) -> Selection:
        namespaces = None
        if namespace is not None:
            several = isinstance(namespace, Iterable) and not isinstance(namespace, str)
            namespaces = tuple(sorted(set(map(check_namespace, namespace if several else [namespace]))))
            if not namespaces:
                raise ValueError("an empty list of namespaces could mean all or none: pass None for all")
        return cls(namespaces, selectors.label_selector(labels), selectors.field_selector(fields))

    def query(self) -> dict[str, str]:
        given = {"labelSelector": str(self.labels), "fieldSelector": str(self.fields)}
        return {name: text for name, text in given.items() if text}

    def includes(self, obj: Object) -> bool:
        """Whether the server would send `obj`. Fields of a partial Object are taken to match."""
        if self.namespaces is not None and obj.namespace not in self.namespaces:
            return False
        if not self.labels.matches(obj.labels):
            return False
        return obj.partial or self.fields.matches(lambda field: _field_value(obj, field))


def _field_value(obj: Object, field: str) -> str:
    value = obj.at(_PATHS.get((*group_kind(obj), field), field))
    if value is None:
        return _WHEN_ABSENT.get((*group_kind(obj), field), "")
    return str(value).lower() if isinstance(value, bool) else str(value)
