"""Which objects a list, watch or delete-collection is about."""

from __future__ import annotations

from collections.abc import Mapping

from informer._model.selectors import field_selector, label_selector
from informer.testing._fake.conversion import from_stored
from informer.testing._fake.documents import Document, dig
from informer.testing._fake.kinds import Kind
from informer.testing._fake.status import Failure

# What a field selector sees in a built-in object that leaves the field out.
_WHEN_ABSENT = {
    "spec.hostNetwork": "false",
    "spec.restartPolicy": "Always",
    "spec.schedulerName": "default-scheduler",
    "spec.type": "ClusterIP",
    "spec.unschedulable": "false",
    "status.replicas": "0",
    "status.successful": "0",
}


class SelectionPredicate:
    def __init__(self, kind: Kind, namespace: str | None, query: Mapping[str, str]) -> None:
        labels, fields = query.get("labelSelector", ""), query.get("fieldSelector", "")
        try:
            self._labels = label_selector(labels)
            self._fields = field_selector(fields)
        except ValueError as error:
            raise Failure(400, str(error)) from None
        self._kind = kind
        self._paths = {"metadata.name": "metadata.name", **kind.selectable}
        if kind.namespaced or not (kind.custom or kind.selectable):
            self._paths["metadata.namespace"] = "metadata.namespace"
        for requirement in self._fields.requirements:
            if requirement.field not in self._paths:
                raise Failure(400, f"field label not supported: {requirement.field}")
        self.namespace = namespace
        by_name = any(r.field == "metadata.name" and r.equal for r in self._fields.requirements)
        self.is_one_object = by_name and bool(namespace or not kind.namespaced)
        self.has_selectors = bool(labels or fields)

    def matches(self, obj: Document) -> bool:
        metadata = obj["metadata"]
        if self.namespace and metadata.get("namespace") != self.namespace:
            return False
        return not self.has_selectors or (
            self._labels.matches(metadata.get("labels", {}))
            and self._fields.matches(lambda field: self._value(obj, field))
        )

    def _value(self, obj: Document, field: str) -> str:
        if not field.startswith("metadata."):
            obj = from_stored(self._kind, obj)
        value = dig(obj, *self._paths[field].split("."))
        if value is None:
            if self._kind.custom:
                return ""
            value = obj["reportingComponent"] if field == "source" else _WHEN_ABSENT.get(field, "")
        return str(value).lower() if isinstance(value, bool) else str(value)
