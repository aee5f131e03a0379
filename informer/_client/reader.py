"""Turning the members of a received object into an Object."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

from informer._model import rawjson
from informer._model.head import repair
from informer._model.object import Extent, Object, ObjectType, build, object_type, to_wire_json
from informer._model.rawjson import Malformed, Members, Mended
from informer._model.resource import Resource
from informer._model.text import printable
from informer._runtime.log import log, log_user_error

Transform: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]

_METADATA_KIND = msgspec.Raw(b'"PartialObjectMetadata"')


class ObjectReader:
    """Reads the objects of one resource, on one thread."""

    def __init__(
        self,
        resource: Resource,
        *,
        metadata_only: bool = False,
        keep_managed_fields: bool = False,
        transform: Transform | None = None,
    ) -> None:
        self.resource = resource
        self.metadata_only = metadata_only
        self._keep_managed_fields = keep_managed_fields
        self._transform = transform
        self._type = object_type(
            resource.api_version, resource.kind, Extent.METADATA if metadata_only else Extent.WHOLE
        )
        self._kind = msgspec.Raw(msgspec.json.encode(resource.kind))

    def read(self, fields: Members, known: Callable[[str], Object | None] | None = None) -> Object:
        """`known` finds the cached Object of a key, which is returned instead if nothing has changed."""
        kind = self._type
        named = fields.get("kind")
        if named is not None and named != self._kind and named != _METADATA_KIND:
            kind = self._named_type(fields)
        was_mended = type(fields) is Mended
        if self.metadata_only and "metadata" in fields:
            fields = {"metadata": fields["metadata"]}  # an aggregated API may send it all regardless
        transform = self._transform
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
        if transform is None:
            # Contents can change under one resourceVersion: a CRD's new default does it.
            return cached if cached is not None and cached == obj else obj
        if cached is not None and _same_version(cached, obj):
            return cached
        return self._transformed(obj, transform)

    def _named_type(self, fields: Members) -> ObjectType:
        """The type of a subresource's reply, or of a CRD that was installed again under another kind."""
        try:
            api_version, kind = (
                msgspec.json.decode(fields[name], type=str) for name in ("apiVersion", "kind")
            )
        except (KeyError, ValueError):
            return self._type
        return object_type(api_version, kind, self._type.extent) if api_version and kind else self._type

    def _transformed(self, obj: Object, transform: Transform) -> Object:
        extent = Extent.METADATA if self.metadata_only else Extent.TRANSFORMED
        try:
            result = transform(obj.to_dict(partial=True))
            if not isinstance(result, dict):
                raise TypeError(f"a transform returns a dict, not {type(result).__name__}")
            metadata, edited = obj["metadata"], result.get("metadata")
            if edited is not None:
                for field in ("labels", "annotations"):
                    metadata.pop(field, None)
                    if edited.get(field):
                        metadata[field] = msgspec.convert(dict(edited[field]), dict[str, str])
            fields = rawjson.members(to_wire_json({**result, "metadata": metadata}))
        except BaseException:
            log_user_error("transform failed, so only the metadata is kept", kind=obj.kind, key=obj.key)
            extent = Extent.METADATA
            fields = {"metadata": rawjson.members(obj.to_json(partial=True))["metadata"]}
        return build(fields, object_type(obj.api_version, obj.kind, extent))


def _names(obj: Object) -> tuple[str, str, str]:
    return obj.kind, obj.key, obj.uid


@functools.lru_cache(maxsize=4096)  # the cache keeps each later event and relist from saying it again
def _warn_once(repaired: str, kind: str, key: str, uid: str) -> None:
    log.warning("an object was repaired as it was read", kind=kind, key=printable(key, 320), repair=repaired)


def _same_version(cached: Object, obj: Object) -> bool:
    return (cached.resource_version, cached.uid, cached.api_version) == (
        obj.resource_version,
        obj.uid,
        obj.api_version,
    )
