"""Decodes a request's body as the real server does, and converts between the three forms of an object.

- The served form is what clients send and receive.
- The working form is what `decode` returns and the fake's rules work on. It has no kind and apiVersion, and
  an Event has the field names of the core group.
- The stored form of a built-in object is its working form. A custom object is pruned to the schema of its
  CRD's storage version, and is stored with that apiVersion.
"""

from __future__ import annotations

import base64
import re
from datetime import UTC, datetime
from typing import Annotated, Any, TypedDict

import msgspec

from informer._model import models
from informer.testing._fake.kinds import (
    DEFINITIONS,
    NAME_LABEL,
    NAMESPACES,
    NEW_EVENTS,
    SCALE,
    Document,
    Kind,
)
from informer.testing._fake.messages import Failure, bad_value, invalid
from informer.testing._fake.schema import prune_and_default
from informer.testing._fake.storage import without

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


def _from_sent(kind: Kind, body: Document) -> Document:
    """Drop a body's kind and apiVersion, and give an Event the field names of the core API group."""
    if kind is NEW_EVENTS:
        body = {_OLD_EVENT_NAMES.get(key, key): body[key] for key in body if key not in _NEW_EVENT_NAMES}
    return without(body, "apiVersion", "kind")


def to_stored(kind: Kind, obj: Document) -> Document:
    if not kind.custom:
        return obj
    if kind.api_version != kind.storage_version:
        obj = prune_and_default(kind.schemas[kind.storage_version], obj, [], defaults=False)
    return {**obj, "apiVersion": kind.storage_version}


def from_stored(kind: Kind, obj: Document) -> Document:
    """Convert a stored object to the API version that `kind` describes, without kind and apiVersion.

    A custom object gets the defaults of the version that it was stored at. It is then pruned to the schema of
    the requested version. A built-in object is returned as it is.
    """
    if kind.schema is None or "apiVersion" not in obj:
        return obj
    schema = kind.schemas.get(obj["apiVersion"], kind.schema)
    result: Document = prune_and_default(schema, without(obj, "apiVersion"), [])
    return result if schema is kind.schema else prune_and_default(kind.schema, result, [], defaults=False)


def to_served(kind: Kind, obj: Document, *, metadata_only: bool = False, in_list: bool = False) -> Document:
    """Convert an object to what a client receives. In a list, built-in items have no kind or apiVersion."""
    if metadata_only:
        return {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": obj["metadata"]}
    obj = from_stored(kind, obj)
    if kind is NEW_EVENTS:
        obj = {_NEW_EVENT_NAMES.get(key, key): value for key, value in obj.items() if value != ""}
    if in_list and not kind.custom:
        return obj
    return {"kind": kind.kind, "apiVersion": kind.api_version, **obj}


# Decoding a body

_STRING_MAPS = ("labels", "annotations", "matchLabels", "nodeSelector", "data", "binaryData", "stringData")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?P<fraction>\.\d+)?(Z|[+-]\d\d:\d\d)")
_BASE64 = re.compile(r"[A-Za-z0-9+/]*={0,2}")


class Undecodable(Failure):
    """A body has a value of the wrong type. The reply is a 400, or a 422 if the request is a patch."""

    def __init__(self, kind: Kind, why: str) -> None:
        subject = f'{kind.kind} in version "{kind.version}" cannot be handled as a {kind.kind}'
        super().__init__(400, f"{subject}: {why}")


# These types describe the parts of a body whose values the fake checks.


class _Reference(TypedDict, total=False):
    apiVersion: str
    kind: str
    name: str
    uid: str
    controller: bool
    blockOwnerDeletion: bool


class _ManagedFieldsEntry(TypedDict, total=False):
    manager: str
    operation: str
    apiVersion: str
    time: str
    fieldsType: str
    fieldsV1: Any
    subresource: str


class _Metadata(TypedDict, total=False):
    name: str
    generateName: str
    namespace: str
    uid: str
    resourceVersion: str
    generation: int
    creationTimestamp: str
    deletionTimestamp: str
    deletionGracePeriodSeconds: int
    labels: dict[str, str]
    annotations: dict[str, str]
    ownerReferences: list[_Reference]
    managedFields: list[_ManagedFieldsEntry]
    finalizers: list[str]


class _Status(TypedDict, total=False):
    conditions: list[Document] | None


class _Data(TypedDict, total=False):
    data: dict[str, str]
    binaryData: dict[str, str]
    stringData: dict[str, str]
    type: str
    immutable: bool


class _LeaseSpec(TypedDict, total=False):
    holderIdentity: str
    leaseDurationSeconds: int
    acquireTime: str
    renewTime: str
    leaseTransitions: int
    strategy: str
    preferredHolder: str


class _NamespaceSpec(TypedDict, total=False):
    finalizers: list[str]


class _ScaleSpec(TypedDict, total=False):
    replicas: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]


class _Names(TypedDict, total=False):
    plural: str
    singular: str
    shortNames: list[str]
    kind: str
    listKind: str
    categories: list[str]


class _SelectableField(TypedDict):
    jsonPath: str


class _Version(TypedDict, total=False):
    name: str
    served: bool
    storage: bool
    deprecated: bool
    deprecationWarning: str
    schema: dict[str, Document]
    subresources: dict[str, Document]
    additionalPrinterColumns: list[Document]
    selectableFields: list[_SelectableField]


class _DefinitionSpec(TypedDict, total=False):
    group: str
    names: _Names
    scope: str
    versions: list[_Version]
    conversion: Document


def decode(kind: Kind, body: Document, unknown: list[str], *, applied: bool = False) -> Document:
    """Check the types in a body, and return the object without its kind and apiVersion.

    Fields that the kind does not have are dropped, and their paths are appended to `unknown`. With `applied`,
    a custom object keeps the nulls that its schema forbids, so that validation refuses them.
    """
    _check_kind(kind, body)
    # A CRD's schema does not cover the metadata. Any built-in model can check that part, because all kinds
    # have the same metadata.
    if kind.custom:
        known = _known_fields(models.model_for("v1", "Pod"), {"metadata": body.get("metadata")}, unknown)
        body = {**body, **known}
    else:
        body = _known_fields(models.model_for(kind.api_version, kind.kind), body, unknown)
    metadata = _typed(kind, _as_go_reads(body.get("metadata") or {}), _Metadata)
    if metadata.get("resourceVersion") == "0":
        del metadata["resourceVersion"]
    if metadata.get("managedFields") == [] and not kind.custom:
        metadata["managedFields"] = [{}]  # For a built-in kind, [] clears managedFields as [{}] does.
    for entry in metadata.get("managedFields", ()):
        _normalise_times(kind, entry, "time")
    metadata = {key: value for key, value in metadata.items() if value not in ("", {}, [])}
    content = without(_from_sent(kind, body), "metadata")
    if kind.schema is not None:
        return {"metadata": metadata, **prune_and_default(kind.schema, content, unknown, keep_nulls=applied)}

    content = {key: content[key] for key in kind.fields if content.get(key) not in (None, {}, [])}
    if kind is not DEFINITIONS:  # A CRD keeps its nulls, because null can be a value in a schema.
        content = _as_go_reads(content)
    for key in ("spec", "status"):
        if key in kind.fields:
            content[key] = _typed(kind, content.get(key, {}), Document)
    if conditions := _typed(kind, content.get("status", {}), _Status).get("conditions"):
        content["status"] = {**content["status"], "conditions": conditions}
        for condition in conditions:
            _normalise_times(kind, condition, *(key for key in condition if key.endswith("Time")))
    obj = {"metadata": metadata, **content}
    if finish := _FINISH_BY_TABLE.get(kind.table):
        finish(kind, obj)
    return obj


def _known_fields(model: type | None, value: Any, unknown: list[str], path: str = "") -> Any:
    """Return `value` without the fields, at any depth, that the kubernetes package's `model` lacks.

    The paths of the dropped fields are appended to `unknown`. With no model, the value is kept whole.
    """
    if model is not None and isinstance(value, list):
        return [_known_fields(model, item, unknown, f"{path}[{at}]") for at, item in enumerate(value)]
    if model is None or not isinstance(value, dict):
        return value
    known = {}
    for key, item in value.items():
        place = f"{path}.{key}" if path else key
        try:
            inner, is_map = models.field_model(model, key)
        except KeyError:
            unknown.append(place)
            continue
        if is_map and isinstance(item, dict):
            known[key] = {
                name: _known_fields(inner, each, unknown, f"{place}.{name}") for name, each in item.items()
            }
        else:
            known[key] = _known_fields(inner, item, unknown, place)
    return known


def _as_go_reads(value: Any, name: str = "") -> Any:
    """Drop null fields and empty maps of strings, as Go does. In a map of strings, null becomes ""."""
    if isinstance(value, list):
        return [_as_go_reads(item) for item in value]
    if not isinstance(value, dict):
        return value
    if name in _STRING_MAPS:
        return {key: "" if item is None else item for key, item in value.items()}
    return {
        key: _as_go_reads(item, key)
        for key, item in value.items()
        if item is not None and not (item == {} and key in _STRING_MAPS)
    }


def _check_kind(kind: Kind, body: Document) -> None:
    """Refuse a body whose apiVersion or kind is not the URL's. Only built-in kinds may leave them out."""
    api_version, name = body.get("apiVersion"), body.get("kind")
    if kind.custom and not name:
        raise Undecodable(kind, "Object 'Kind' is missing")
    if api_version != kind.api_version and (api_version or kind.custom):
        raise Failure(
            400,
            f"the API version in the data ({api_version}) does not match the expected API version "
            f"({kind.api_version})",
        )
    if name and name != kind.kind:
        if not kind.custom:
            raise Undecodable(kind, f"its kind is {name}")
        subject = _typed(kind, _as_go_reads(body.get("metadata") or {}), _Metadata).get("name", "")
        raise invalid(kind.group, str(name), subject, [bad_value("kind", f"must be {kind.kind}")])


def _typed(kind: Kind, value: Any, type_: Any) -> Document:
    """Check `value` against a type, and return it without the fields that the type lacks."""
    try:
        converted: Document = msgspec.convert(value, type_)
    # msgspec's message names types and paths, and never quotes a value.
    except msgspec.ValidationError as error:
        raise Undecodable(kind, str(error)) from None
    return converted


def _finish_data(kind: Kind, obj: Document) -> None:
    """Check and normalise the base64 of a ConfigMap or Secret, and fold `stringData` into `data`."""
    _typed(kind, obj, _Data)
    encoded = obj.get("data" if kind.kind == "Secret" else "binaryData", {})
    for key, value in encoded.items():
        value = value.replace("\n", "").replace("\r", "")
        if len(value) % 4 or not _BASE64.fullmatch(value):
            raise Undecodable(kind, f'illegal base64 data under the key "{key}"')
        # The real server stores the decoded bytes, so it always serves canonical base64.
        encoded[key] = base64.b64encode(base64.b64decode(value)).decode()
    if kind.kind == "Secret":
        for key, text in obj.pop("stringData", {}).items():
            obj.setdefault("data", {})[key] = base64.b64encode(text.encode()).decode()
        obj["type"] = obj.get("type") or "Opaque"


def _normalise_times(kind: Kind, holder: Document, *keys: str, micro: bool = False) -> None:
    """Rewrite the times under these keys of `holder` in UTC, or raise if one is malformed.

    With `micro`, a time must have exactly six digits after the seconds. Otherwise its fraction is dropped.
    """
    for key in keys:
        if (text := holder.get(key)) is None:
            continue
        try:
            found = _TIME.fullmatch(text)
            if not found or (micro and len(found["fraction"] or "") != 7):
                raise ValueError
            moment = datetime.fromisoformat(text).astimezone(UTC).replace(tzinfo=None)
        except (TypeError, ValueError, OverflowError):
            digits = "six fraction digits and " if micro else ""
            raise Undecodable(kind, f"{key} must be an RFC 3339 time with {digits}a zone") from None
        holder[key] = moment.isoformat(timespec="microseconds" if micro else "seconds") + "Z"


def _finish_lease(kind: Kind, obj: Document) -> None:
    obj["spec"] = _typed(kind, obj["spec"], _LeaseSpec)
    _normalise_times(kind, obj["spec"], "acquireTime", "renewTime", micro=True)


def _finish_event(kind: Kind, obj: Document) -> None:
    _normalise_times(kind, obj, "firstTimestamp", "lastTimestamp")
    _normalise_times(kind, obj, "eventTime", micro=True)
    if "series" in obj:
        obj["series"] = _typed(kind, obj["series"], Document)
        _normalise_times(kind, obj["series"], "lastObservedTime", micro=True)
    for key in ("involvedObject", "source"):
        obj[key] = _typed(kind, obj.get(key, {}), Document)
    for key in ("firstTimestamp", "lastTimestamp", "eventTime"):
        obj.setdefault(key, None)
    for key in ("reportingComponent", "reportingInstance"):
        obj.setdefault(key, "")


def _finish_namespace(kind: Kind, obj: Document) -> None:
    obj["spec"] = {key: value for key, value in _typed(kind, obj["spec"], _NamespaceSpec).items() if value}
    obj["status"].setdefault("phase", "Active")
    if name := obj["metadata"].get("name"):
        obj["metadata"].setdefault("labels", {})[NAME_LABEL] = name


def _finish_scale(kind: Kind, obj: Document) -> None:
    obj["spec"] = {key: value for key, value in _typed(kind, obj["spec"], _ScaleSpec).items() if value}


def _finish_crd(kind: Kind, obj: Document) -> None:
    given = {key: value for key, value in obj["spec"].items() if value is not None}
    spec = obj["spec"] = _typed(kind, given, _DefinitionSpec)
    names = spec["names"] = {key: value for key, value in spec.get("names", {}).items() if value}
    if "kind" in names:
        names.setdefault("singular", names["kind"].lower())
        names.setdefault("listKind", names["kind"] + "List")
    spec["versions"] = [
        {"served": False, "storage": False, **version} for version in spec.get("versions", ())
    ]
    spec.setdefault("conversion", {"strategy": "None"})


# The last step of decoding, for the kinds that have one. Each function edits the object in place.
_FINISH_BY_TABLE = {
    "configmaps": _finish_data,
    "secrets": _finish_data,
    "events": _finish_event,
    "leases.coordination.k8s.io": _finish_lease,
    NAMESPACES.table: _finish_namespace,
    SCALE.table: _finish_scale,
    DEFINITIONS.table: _finish_crd,
}
