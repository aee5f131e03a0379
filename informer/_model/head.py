"""The few fields of the metadata that are parsed for every object, and repairing objects that are odd."""

from __future__ import annotations

import msgspec

from informer._model import rawjson
from informer._model.rawjson import Malformed, Members

_encode = msgspec.json.encode


class Head(msgspec.Struct, rename="camel", gc=False):
    """The part of the metadata that is parsed for every object."""

    name: str = ""
    namespace: str | None = None
    uid: str | None = None
    resource_version: str | None = None
    generation: int | None = None
    deletion_timestamp: str | None = None


decode_head = msgspec.json.Decoder(Head).decode
_FIELD_TYPES = {field.encode_name: field.type for field in msgspec.structs.fields(Head)}


def head_of(metadata: Members) -> Head:
    """Slower than `decode_head`, but it does not look at the other fields, which may be nested too deeply."""
    try:
        return decode_head(_encode({name: metadata[name] for name in _FIELD_TYPES if name in metadata}))
    except (ValueError, RecursionError) as error:
        raise rawjson.malformed(error) from None


def repair(fields: Members) -> tuple[Members, list[str]]:
    """Members of which an Object can be built, and the fields of the metadata that were dropped for that."""
    fields = rawjson.members(rawjson.mend(_encode(fields)))
    if "metadata" not in fields:
        raise Malformed("it has no metadata")
    metadata, dropped = rawjson.members(fields["metadata"]), []
    for name, right_type in _FIELD_TYPES.items():
        try:
            if name in metadata:
                msgspec.json.decode(metadata[name], type=right_type)
        except (ValueError, RecursionError):
            dropped.append(name)
            del metadata[name]
    return {**fields, "metadata": msgspec.Raw(_encode(metadata))}, dropped
