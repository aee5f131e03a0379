"""From a request's body to an object in working form, as the real server's typed decoding does it."""

from __future__ import annotations

import base64
import re
from datetime import UTC, datetime
from typing import Any, TypedDict

import msgspec

from informer._model import models
from informer.testing._fake.conversion import from_sent
from informer.testing._fake.documents import Document, without
from informer.testing._fake.kinds import DEFINITIONS, NAME_LABEL, NAMESPACES, Kind
from informer.testing._fake.schema import conform
from informer.testing._fake.status import Failure, bad_value, invalid

_STRING_MAPS = ("labels", "annotations", "matchLabels", "nodeSelector", "data", "binaryData", "stringData")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?P<fraction>\.\d+)?(Z|[+-]\d\d:\d\d)")
_BASE64 = re.compile(r"[A-Za-z0-9+/]*={0,2}")


class Undecodable(Failure):
    """A value of the wrong type. A patch that leads to one gets another Status than a body that has one."""

    def __init__(self, kind: Kind, why: str) -> None:
        subject = f'{kind.kind} in version "{kind.version}" cannot be handled as a {kind.kind}'
        super().__init__(400, f"{subject}: {why}")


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
    """Fields that are dropped because the kind does not have them join `unknown`."""
    _check_type(kind, body)
    if kind.custom:  # Its schema covers all but the metadata, which is the same for every kind.
        known = _known_fields(models.model_for("v1", "Pod"), {"metadata": body.get("metadata")}, unknown)
        body = {**body, **known}
    else:
        body = _known_fields(models.model_for(kind.api_version, kind.kind), body, unknown)
    metadata = _typed(kind, _as_go_reads(body.get("metadata") or {}), _Metadata)
    if metadata.get("resourceVersion") == "0":
        del metadata["resourceVersion"]
    if metadata.get("managedFields") == [] and not kind.custom:
        metadata["managedFields"] = [{}]  # For a built-in kind, both spellings clear the managedFields.
    for entry in metadata.get("managedFields", ()):
        _times(kind, entry, "time")
    metadata = {key: value for key, value in metadata.items() if value not in ("", {}, [])}
    content = without(from_sent(kind, body), "metadata")
    if kind.schema is not None:
        return {"metadata": metadata, **conform(kind.schema, content, unknown, keep_nulls=applied)}

    content = {key: content[key] for key in kind.fields if content.get(key) not in (None, {}, [])}
    if kind is not DEFINITIONS:  # in a schema, null can be a value
        content = _as_go_reads(content)
    for key in ("spec", "status"):
        if key in kind.fields:
            content[key] = _typed(kind, content.get(key, {}), Document)
    if conditions := _typed(kind, content.get("status", {}), _Status).get("conditions"):
        content["status"] = {**content["status"], "conditions": conditions}
        for condition in conditions:
            _times(kind, condition, *(key for key in condition if key.endswith("Time")))
    obj = {"metadata": metadata, **content}
    if finish := _FINISH.get(kind.table):
        finish(kind, obj)
    return obj


def _known_fields(model: type | None, value: Any, unknown: list[str], path: str = "") -> Any:
    """`value` without the fields, at any depth, that the official model lacks. Those join `unknown`."""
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
    """A null field is an absent one, but in a map of strings it is an empty string."""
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


def _check_type(kind: Kind, body: Document) -> None:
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
    try:
        converted: Document = msgspec.convert(value, type_)
    except msgspec.ValidationError as error:  # it names types and places, never values
        raise Undecodable(kind, str(error)) from None
    return converted


def _data(kind: Kind, obj: Document) -> None:
    _typed(kind, obj, _Data)
    encoded = obj.get("data" if kind.kind == "Secret" else "binaryData", {})
    for key, value in encoded.items():
        value = value.replace("\n", "").replace("\r", "")
        if len(value) % 4 or not _BASE64.fullmatch(value):
            raise Undecodable(kind, f'illegal base64 data under the key "{key}"')
        encoded[key] = base64.b64encode(base64.b64decode(value)).decode()  # the server keeps only the bytes
    if kind.kind == "Secret":
        for key, text in obj.pop("stringData", {}).items():
            obj.setdefault("data", {})[key] = base64.b64encode(text.encode()).decode()
        obj["type"] = obj.get("type") or "Opaque"


def _times(kind: Kind, holder: Document, *keys: str, micro: bool = False) -> None:
    """Rewrite them in UTC. A Time drops its fraction; a MicroTime must come with exactly six digits."""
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


def _lease(kind: Kind, obj: Document) -> None:
    obj["spec"] = _typed(kind, obj["spec"], _LeaseSpec)
    _times(kind, obj["spec"], "acquireTime", "renewTime", micro=True)


def _event(kind: Kind, obj: Document) -> None:
    _times(kind, obj, "firstTimestamp", "lastTimestamp")
    _times(kind, obj, "eventTime", micro=True)
    if "series" in obj:
        obj["series"] = _typed(kind, obj["series"], Document)
        _times(kind, obj["series"], "lastObservedTime", micro=True)
    for key in ("involvedObject", "source"):
        obj[key] = _typed(kind, obj.get(key, {}), Document)
    for key in ("firstTimestamp", "lastTimestamp", "eventTime"):
        obj.setdefault(key, None)
    for key in ("reportingComponent", "reportingInstance"):
        obj.setdefault(key, "")


def _namespace(kind: Kind, obj: Document) -> None:
    obj["spec"] = {key: value for key, value in _typed(kind, obj["spec"], _NamespaceSpec).items() if value}
    obj["status"].setdefault("phase", "Active")
    if name := obj["metadata"].get("name"):
        obj["metadata"].setdefault("labels", {})[NAME_LABEL] = name


def _definition(kind: Kind, obj: Document) -> None:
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


_FINISH = {
    "configmaps": _data,
    "secrets": _data,
    "events": _event,
    "leases.coordination.k8s.io": _lease,
    NAMESPACES.table: _namespace,
    DEFINITIONS.table: _definition,
}
