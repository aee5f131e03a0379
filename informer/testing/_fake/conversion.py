"""Between the forms of an object: as it is sent and served, as the fake works on it, and as it is stored.

The working form has no kind and apiVersion, and an Event has the core group's field names. That is also how
a built-in object is stored. A custom one is stored with the apiVersion whose schema it was pruned to.
"""

from __future__ import annotations

from informer.testing._fake.documents import Document, without
from informer.testing._fake.kinds import NEW_EVENTS, Kind
from informer.testing._fake.schema import conform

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


def from_sent(kind: Kind, body: Document) -> Document:
    if kind is NEW_EVENTS:
        body = {_OLD_EVENT_NAMES.get(key, key): body[key] for key in body if key not in _NEW_EVENT_NAMES}
    return without(body, "apiVersion", "kind")


def to_stored(kind: Kind, obj: Document) -> Document:
    if not kind.custom:
        return obj
    if kind.api_version != kind.storage_version:
        obj = conform(kind.schemas[kind.storage_version], obj, [], defaults=False)
    return {**obj, "apiVersion": kind.storage_version}


def from_stored(kind: Kind, obj: Document) -> Document:
    """Each read of a custom object adds its stored version's defaults, and prunes it to the one asked for."""
    if kind.schema is None or "apiVersion" not in obj:
        return obj
    schema = kind.schemas.get(obj["apiVersion"], kind.schema)
    result: Document = conform(schema, without(obj, "apiVersion"), [])
    return result if schema is kind.schema else conform(kind.schema, result, [], defaults=False)


def to_served(kind: Kind, obj: Document, *, metadata_only: bool = False, in_list: bool = False) -> Document:
    if metadata_only:
        return {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": obj["metadata"]}
    obj = from_stored(kind, obj)
    if kind is NEW_EVENTS:
        obj = {_NEW_EVENT_NAMES.get(key, key): value for key, value in obj.items() if value != ""}
    if in_list and not kind.custom:
        return obj
    return {"kind": kind.kind, "apiVersion": kind.api_version, **obj}
