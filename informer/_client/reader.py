"""Turning the members of a received object into an Object."""

from __future__ import annotations

import functools
from collections.abc import Callable

import msgspec

from informer._client.transform import Transform as Transform
from informer._client.transform import transformed, without_secret_copy
from informer._model.head import repair
from informer._model.object import Extent, Object, ObjectType, build, object_type
from informer._model.rawjson import Malformed, Members, Mended
from informer._model.resource import Resource
from informer._model.text import printable
from informer._runtime.log import log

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
            return transformed(obj, self._transform, cached)
        if self.metadata_only:
            obj = without_secret_copy(obj, Extent.METADATA)
        # Contents can change under one resourceVersion: a CRD's new default does it.
        return cached if cached is not None and cached == obj else obj

    def _named_type(self, fields: Members) -> ObjectType:
        """The type of a subresource's reply, or of a CRD that was installed again under another kind."""
        try:
            api_version, kind = (
                msgspec.json.decode(fields[name], type=str) for name in ("apiVersion", "kind")
            )
        except (KeyError, ValueError):
            return self._type
        return object_type(api_version, kind, self._type.extent) if api_version and kind else self._type


def _names(obj: Object) -> tuple[str, str, str]:
    return obj.kind, obj.key, obj.uid


@functools.lru_cache(maxsize=4096)  # the cache keeps each later event and relist from saying it again
def _warn_once(repaired: str, kind: str, key: str, uid: str) -> None:
    log.warning("an object was repaired as it was read", kind=kind, key=printable(key, 320), repair=repaired)
