"""Writes that the server would accept, but that would lose data or store what the program did not mean."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from informer._client.api_call import ApiCall
from informer._client.reader import ObjectReader
from informer._model import official, origin, own_models
from informer._model.body import Body
from informer._model.errors import Forbidden, NotFound
from informer._model.object import Object, is_from_server
from informer._model.paths import path_text
from informer._model.resource import Resource
from informer._model.selection import Selection

_PARTIAL = (
    "this body was made from a partial Object, and writing it would wipe the fields that it lacks: "
    "use patch, or start from the whole object, which Client.get returns"
)


def refuse_partial_copy(wire: dict[str, Any]) -> None:
    """An apply removes its manager's fields that the body lacks, and a create would store a hollow copy."""
    if origin.is_partial_copy(wire):
        raise ValueError(_PARTIAL)


def refuse_incomplete(body: Body) -> None:
    """An update replaces the whole object, so the body has to be whole."""
    if own_models.is_own_model(body):
        raise TypeError(
            f"update replaces the whole object, and would wipe the fields that {type(body).__name__} lacks: "
            "use apply or patch"
        )
    if origin.has_partial_source(body):
        raise ValueError(_PARTIAL)


def refuse_adopted(body: Body) -> None:
    """A body with a UID is safe, since the server applies it to no other object."""
    if isinstance(body, Mapping) and origin.is_adopted(body) and not body["metadata"].get("uid"):
        raise ValueError(
            "apply would hand any object of this name to the owner that adopt() has set, and Kubernetes "
            "would later delete it with that owner: use Controller.ensure(body, owner), which leaves a "
            "stranger's object alone, or Client.create"
        )


async def refuse_unedited(call: ApiCall, resource: Resource, body: Body, subresource: str | None) -> None:
    """An Object is immutable, so a program that writes back the one it read has lost its edits."""
    if not isinstance(body, Object) or not is_from_server(body):
        return
    if subresource is not None:
        mapper = await call.discovery.refresh_through(call.channel)
        served = {(each.name, each.kind) for each in mapper.subresources_of(resource)}
        if resource in mapper.resources and (subresource, resource.kind) not in served:
            return  # The subresource is the first thing to put right, and the server's refusal says how.
    raise ValueError(
        f"{body!r} is as the server sent it, and writing it back would change nothing, since an edit such as "
        'obj["spec"]["replicas"] = 3 is made to a copy: take body = obj.to_dict(), edit that, and write it'
    )


async def refuse_old_model(
    call: ApiCall,
    resource: Resource,
    namespace: str,
    body: Body,
    wire: dict[str, Any],
    subresource: str | None,
) -> None:
    """Refuse to update with an official model that has dropped fields which are newer than its package.

    A model from `to_model` carries those fields. One from the official client keeps no trace of them, so
    only the stored object can tell. A model that was never read is meant to replace all that there is.
    """
    metadata = wire["metadata"]
    was_read = metadata.get("resourceVersion") or metadata.get("uid")
    if not official.is_model(type(body)) or not was_read or origin.is_from_to_model(body):
        return
    stored = await _read(call, resource, metadata["name"], namespace)
    if stored is None or metadata.get("resourceVersion") not in (None, "", stored.resource_version):
        return  # The server will answer NotFound or Conflict.
    mapper = call.discovery.cached()
    has_status = mapper is not None and any(
        each.name == "status" for each in mapper.subresources_of(resource)
    )
    lost = [
        path_text(path)
        for path in official.fields_lacking_in(type(body), stored.to_dict())
        # The object's own endpoint leaves the status alone, and the status endpoint leaves the rest.
        if not has_status or (path[0] == "status") == (subresource == "status")
    ]
    if lost:
        raise ValueError(
            f"{type(body).__name__} is older than the server, and update would erase "
            f"{', '.join(lost[:5])} from {stored!r}: use patch, update what "
            "Client.get(...).to_model() returns, or upgrade the package that the model comes from"
        )


async def _read(call: ApiCall, resource: Resource, name: str, namespace: str) -> Object | None:
    """None if it is gone, or if this account may not read it and so cannot have made its model from it."""
    with suppress(NotFound, Forbidden):
        try:
            return await call.get(resource, name, namespace)
        except Forbidden:  # An account that watches a kind may have only the right to list it.
            by_name = Selection.of(namespace, None, {"metadata.name": name})
            return next(iter(await call.list(ObjectReader(resource), by_name)), None)
    return None
