"""Between the form in which an object is stored and the forms in which it is served."""

from __future__ import annotations

from informer.testing._fake.documents import Document, without
from informer.testing._fake.kinds import NEW_EVENTS, Kind

_NEW_EVENT_NAMES = {
    "involvedObject": "regarding",
    "message": "note",
    "reportingComponent": "reportingController",
    "source": "deprecatedSource",
    "firstTimestamp": "deprecatedFirstTimestamp",
    "lastTimestamp": "deprecatedLastTimestamp",
    "count": "deprecatedCount",
}
_OLD_EVENT_NAMES = {new: old for old, new in _NEW_EVENT_NAMES.items()}


def to_stored(kind: Kind, body: Document) -> Document:
    """Objects are stored without kind and apiVersion, and Events with the core group's field names."""
    if kind is NEW_EVENTS:
        body = {_OLD_EVENT_NAMES.get(key, key): body[key] for key in body if key not in _NEW_EVENT_NAMES}
    return without(body, "apiVersion", "kind")


def to_served(kind: Kind, obj: Document, *, metadata_only: bool = False, in_list: bool = False) -> Document:
    if metadata_only:
        return {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": obj["metadata"]}
    if kind is NEW_EVENTS:
        obj = {_NEW_EVENT_NAMES.get(key, key): value for key, value in obj.items() if value != ""}
    if in_list and not kind.custom:
        return obj
    return {"kind": kind.kind, "apiVersion": kind.api_version, **obj}
