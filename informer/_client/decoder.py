"""ObjectReader: turns the JSON of one received object into the Object that is cached or returned.

1. The Object is built from the JSON. Invalid Unicode and metadata of the wrong type are repaired and logged.
2. If the informer has a transform, the transform is applied. If the transform raises, only the object's
   metadata is kept, so that the failure does not look like a delete.
3. If the cache already has an equal Object, that Object is returned in place of the new one.

A metadata-only or transformed Secret also loses kubectl's last-applied annotation, because that annotation
repeats the data.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeAlias, TypeVar

import msgspec

from informer._model import rawjson
from informer._model.errors import printable
from informer._model.object import (
    Extent,
    Object,
    ObjectType,
    build,
    group_kind,
    object_type,
    raw_labels,
    to_wire_json,
)
from informer._model.owner_label import OWNER_ANNOTATION, OWNER_LABEL
from informer._model.rawjson import Malformed, Members, Mended, repair
from informer._model.resource import Resource
from informer._runtime.log import log, log_user_error

Transform: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]

AnyObject = TypeVar("AnyObject", bound=Object)

# `kubectl apply` keeps the whole manifest in this annotation. For a Secret, that includes the data.
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_METADATA_KIND = msgspec.Raw(b'"PartialObjectMetadata"')


class ObjectReader:
    """Makes Objects from the JSON that the server sends for one resource. It is for use on one thread."""

    def __init__(
        self,
        resource: Resource,
        *,
        metadata_only: bool = False,
        keep_managed_fields: bool = False,
        transform: Transform | None = None,
        cluster: str | None = None,
    ) -> None:
        self.resource = resource
        self.metadata_only = metadata_only
        self._keep_managed_fields = keep_managed_fields
        self._transform = transform
        self._type = object_type(
            resource.api_version, resource.kind, Extent.METADATA if metadata_only else Extent.WHOLE, cluster
        )
        self._kind = msgspec.Raw(msgspec.json.encode(resource.kind))

    def read(self, fields: Members, known: Callable[[str], Object | None] | None = None) -> Object:
        """Make an Object from the top-level `fields` of its JSON.

        `known` looks a key up in the cache. If the cached Object is still current, that Object is returned.
        """
        kind = self._type
        named = fields.get("kind")
        if named is not None and named != self._kind and named != _METADATA_KIND:
            kind = self._named_type(fields)
        was_mended = type(fields) is Mended
        if self.metadata_only and "metadata" in fields:
            # An aggregated API may send the whole object although we asked only for the metadata.
            fields = {"metadata": fields["metadata"]}
        try:
            obj = build(fields, kind, self._keep_managed_fields)
        except Malformed:
            fields, dropped = repair(fields)
            obj = build(fields, kind, self._keep_managed_fields)
            was_mended |= not dropped
            if dropped:
                _warn_once(f"dropped for having the wrong type: metadata.{', '.join(dropped)}", *_names(obj))
        if was_mended:
            _warn_once("text that is not valid Unicode was replaced with U+FFFD", *_names(obj))
        cached = known(obj.key) if known else None
        if self._transform is not None:
            return _apply_transform(obj, self._transform, cached)
        if self.metadata_only:
            obj = _without_last_applied(obj, Extent.METADATA)
        # Compare the contents, and not only the resourceVersions. When a CRD gains a default, its objects
        # change without getting a new resourceVersion.
        return cached if cached is not None and cached == obj else obj

    def _named_type(self, fields: Members) -> ObjectType:
        """Return the type that the object itself names, for an object whose kind is not the expected one.

        That happens in the reply from a subresource, and after a CRD is reinstalled with another kind.
        """
        try:
            api_version, kind = (
                msgspec.json.decode(fields[name], type=str) for name in ("apiVersion", "kind")
            )
        except (KeyError, ValueError):
            return self._type
        if not api_version or not kind:
            return self._type
        return object_type(api_version, kind, self._type.extent, self._type.cluster)


def _names(obj: Object) -> tuple[str, str, str]:
    return obj.kind, obj.key, obj.uid


@functools.lru_cache(maxsize=4096)  # The cache stops later events and relists from logging the same warning.
def _warn_once(repaired: str, kind: str, key: str, uid: str) -> None:
    log.warning("an object was repaired as it was read", kind=kind, key=printable(key, 320), repair=repaired)


# Transforms


class _Transformed(Object):
    """The result of a transform. It also has a hash of the server's JSON, and the original labels.

    These two fields are in a subclass, so that Objects without a transform do not pay for them in memory.
    """

    __slots__ = ("_source_hash", "_source_labels")

    _source_hash: int
    _source_labels: bytes

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A pickle must name the class Object, and not this subclass. So pickle a plain Object, and use
        # pickle's protocol 1 for it. Later protocols refuse a result whose class differs from that of the
        # original.
        return _copy_as(Object, self).__reduce_ex__(1)


class _TransformFailed(_Transformed):
    """The metadata that is cached in place of an object whose transform raised."""

    __slots__ = ()


def _apply_transform(source: Object, transform: Transform, cached: Object | None) -> Object:
    """Return the transformed `source`. If `cached` was made from the same JSON, return `cached` instead.

    The JSON is compared by its hash. Comparing resourceVersions would miss a CRD's new default, which changes
    an object but not its resourceVersion. Comparing the transformed objects would find false changes, because
    a transform need not give the same result twice.
    """
    text = source.to_json(partial=True)
    source_hash = hash(text)
    if isinstance(cached, _Transformed) and cached._source_hash == source_hash:  # noqa: SLF001 - our class
        return cached
    obj: _Transformed
    try:
        fields = _fields_after(transform, source, text)
    except BaseException:
        log_user_error("transform failed, so only the metadata is kept", kind=source.kind, key=source.key)
        obj = _copy_as(_TransformFailed, as_if_transform_failed(source))
    else:
        extent = Extent.METADATA if source.partial else Extent.TRANSFORMED
        result = build(fields, _type_of(source, extent))
        obj = _copy_as(_Transformed, _without_last_applied(result, extent))
    obj._source_hash, obj._source_labels = source_hash, raw_labels(source)  # noqa: SLF001 - our class
    return obj


def _fields_after(transform: Transform, source: Object, text: bytes) -> Members:
    """Run the transform. Of the metadata, it may change only the labels and the annotations.

    The label and the annotation that name a child's owner stay as they are, just as owner references do.
    """
    result = transform(rawjson.decode(text))
    if not isinstance(result, dict):
        raise TypeError(f"a transform returns a dict, not {type(result).__name__}")
    metadata, edited = dict(source["metadata"]), result.get("metadata")
    if edited is not None:
        for field, name in (("labels", OWNER_LABEL), ("annotations", OWNER_ANNOTATION)):
            before = metadata.pop(field, None) or {}
            after = msgspec.convert(dict(edited.get(field) or {}), dict[str, str])
            if name in before:
                after[name] = before[name]
            if after:
                metadata[field] = after
    return rawjson.members(to_wire_json({**result, "metadata": metadata}))


def transform_failed(obj: Object) -> bool:
    return type(obj) is _TransformFailed


def as_if_transform_failed(obj: Object) -> Object:
    """Return what would have been cached for `obj` if its transform had raised.

    That is the metadata, with the labels that the server sent. Annotations and managedFields are left out,
    because removing those is often the purpose of a transform. Only the annotation that names a child's owner
    stays.
    """
    metadata = rawjson.members(rawjson.members(obj.to_json(partial=True))["metadata"])
    for field in ("annotations", "managedFields", "labels"):
        metadata.pop(field, None)
    labels = obj._source_labels if isinstance(obj, _Transformed) else raw_labels(obj)  # noqa: SLF001 - our class
    if labels != b"{}":
        metadata["labels"] = msgspec.Raw(labels)
    if OWNER_LABEL.encode() in labels and (owner := obj.annotations.get(OWNER_ANNOTATION)):
        metadata["annotations"] = msgspec.Raw(to_wire_json({OWNER_ANNOTATION: owner}))
    return build({"metadata": _join(metadata)}, _type_of(obj, Extent.METADATA))


def _without_last_applied(obj: Object, extent: Extent) -> Object:
    """Remove kubectl's last-applied annotation from a Secret. Any other Object is returned unchanged."""
    if group_kind(obj) != ("", "Secret") or _LAST_APPLIED.encode() not in (text := obj.to_json(partial=True)):
        return obj
    fields = rawjson.members(text)
    metadata = rawjson.members(fields["metadata"])
    if not bytes(metadata.get("annotations", b"")).startswith(b"{"):
        return obj
    annotations = rawjson.members(metadata.pop("annotations"))
    annotations.pop(_LAST_APPLIED, None)
    if annotations:
        metadata["annotations"] = _join(annotations)
    return build({**fields, "metadata": _join(metadata)}, _type_of(obj, extent))


def _type_of(obj: Object, extent: Extent) -> ObjectType:
    return object_type(obj.api_version, obj.kind, extent, obj.cluster)


def _join(members: Members) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(members))


def _copy_as(cls: type[AnyObject], obj: Object) -> AnyObject:
    copy = object.__new__(cls)
    for slot in Object.__slots__:
        setattr(copy, slot, getattr(obj, slot))
    return copy
