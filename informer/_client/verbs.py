"""What each of Client's verbs does, written once for the plain method and its async twin.

Writes that the server would accept, but that would lose data or store what the program did not mean.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from informer._client import api_call
from informer._client.api_call import ApiCall
from informer._client.decoder import ObjectReader
from informer._client.rest_mapper import OnlySubresource
from informer._model import models, rawjson, validation, write_checks
from informer._model.body import (
    Body,
    Write,
    as_object,
    check_owners_of_cluster_scoped,
    spelling_of,
    wire_dict,
)
from informer._model.errors import ApiError, Conflict, Forbidden, NotFound, Unreachable
from informer._model.object import Object, ends_deletion, is_from_server, wire_copy
from informer._model.rawjson import Members, path_text
from informer._model.resource import Resource, ResourceLike, ResourceName, Subresource, url_path
from informer._model.selectors import Selection
from informer._model.validation import path_segment

_PARTIAL = (
    "this body was made from a partial Object, and writing it would wipe the fields that it lacks: "
    "use patch, or start from the whole object, which Client.get returns"
)


def refuse_partial_copy(wire: dict[str, Any]) -> None:
    """An apply removes its manager's fields that the body lacks, and a create would store a hollow copy."""
    if write_checks.is_partial_copy(wire):
        raise ValueError(_PARTIAL)


def refuse_incomplete(body: Body) -> None:
    """An update replaces the whole object, so the body has to be whole."""
    if models.is_own_model(body):
        raise TypeError(
            f"update replaces the whole object, and would wipe the fields that {type(body).__name__} lacks: "
            "use apply or patch"
        )
    if write_checks.has_partial_source(body):
        raise ValueError(_PARTIAL)


def refuse_adopted(body: Body) -> None:
    """A body with a UID is safe, since the server applies it to no other object."""
    if isinstance(body, Mapping) and write_checks.is_adopted(body) and not body["metadata"].get("uid"):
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
    if not models.is_model(type(body)) or not was_read or write_checks.is_from_to_model(body):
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
        for path in models.fields_lacking_in(type(body), stored.to_dict())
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


Patch: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_PROPAGATIONS = ("Background", "Foreground", "Orphan")


async def get(call: ApiCall, resource: ResourceLike, name: str, namespace: str | None) -> Object:
    path_segment(name, "name")
    return await call.get(await call.resolve(ResourceName.of(resource)), name, namespace)


async def list_objects(call: ApiCall, resource: ResourceLike, selection: Selection) -> list[Object]:
    return await call.list(ObjectReader(await call.resolve(ResourceName.of(resource))), selection)


async def create(call: ApiCall, body: Body) -> Object:
    try:
        resource, namespace, wire = await _prepare(call, body, named=False)
    except OnlySubresource as error:
        if len(error.served_as) > 1 or "create" not in error.served_as[0].verbs:
            raise
        return await _create_on(call, error.served_as[0], wire_dict(body))
    return await call.write("POST", resource, url_path(resource, namespace), wire)


async def _create_on(call: ApiCall, subresource: Subresource, wire: dict[str, Any]) -> Object:
    """Nothing of this kind is stored, so there is no write for a cache to show."""
    metadata, parent = wire["metadata"], subresource.parent
    if not metadata.get("name"):
        raise ValueError(f"the {subresource.kind} needs metadata.name, which names its {parent.kind}")
    path = url_path(parent, metadata.get("namespace") or call.namespace, metadata["name"], subresource.name)
    wire.update(apiVersion=f"{subresource.group}/{subresource.version}".lstrip("/"), kind=subresource.kind)
    return call.read(parent, await call.send("POST", parent, path, wire))


async def update(call: ApiCall, body: Body, subresource: str | None) -> Object:
    refuse_incomplete(body)
    resource, namespace, wire = await _prepare(call, body)
    await refuse_unedited(call, resource, body, subresource)
    await refuse_old_model(call, resource, namespace, body, wire, subresource)
    path = url_path(resource, namespace, wire["metadata"]["name"], subresource)
    return await call.write("PUT", resource, path, wire, subresource=subresource)


async def apply_by_name(
    call: ApiCall, body: Body, field_manager: str, force: bool, subresource: str | None
) -> Object:
    """`apply` for a Client, which has not looked at what has the body's name, as a controller has."""
    refuse_adopted(body)
    return await apply(call, body, field_manager, force, subresource)


async def apply(
    call: ApiCall, body: Body, field_manager: str, force: bool, subresource: str | None
) -> Object:
    if not isinstance(field_manager, str) or not field_manager:
        raise ValueError("field_manager names your program, such as 'my-operator', and cannot be empty")
    resource, namespace, wire = await _prepare(call, body)
    await refuse_unedited(call, resource, body, subresource)
    wire["metadata"].pop("managedFields", None)
    if str(resource) == "secrets":
        api_call.fold_string_data(wire)
    path = url_path(resource, namespace, wire["metadata"]["name"], subresource)
    query = {"fieldManager": field_manager, "force": "true" if force else "false"}
    return await call.write("PATCH", resource, path, wire, api_call.APPLY_PATCH, query, subresource)


async def patch(
    call: ApiCall, obj: Body, patch: Patch, subresource: str | None = None, if_unchanged: bool = False
) -> Object:
    change = wire_copy(patch)
    if not isinstance(change, list) and not (
        isinstance(change, dict) and isinstance(change.get("metadata", {}), dict)
    ):
        raise TypeError("a patch is a dict (merge patch) whose metadata is a dict, or a list (JSON patch)")
    resource, target, path = await _locate(call, obj, if_unchanged, subresource)

    def send(version: str | None) -> Awaitable[Object]:
        content_type = api_call.MERGE_PATCH if isinstance(change, dict) else api_call.JSON_PATCH
        guarded = api_call.guarded(change, target.uid, version)
        return call.write("PATCH", resource, path, guarded, content_type, subresource=subresource)

    try:
        if isinstance(change, dict) and subresource and target.uid and not if_unchanged:
            return await _patch_subresource(call, resource, target, change, send)
        return await send(target.resource_version if if_unchanged else None)
    except ApiError as error:
        if target.uid and error.status == 422 and await _has_successor(call, resource, target):
            raise _replaced(target) from None
        raise


async def _patch_subresource(
    call: ApiCall,
    resource: Resource,
    target: Object,
    change: dict[str, Any],
    send: Callable[[str | None], Awaitable[Object]],
) -> Object:
    """A status update ignores the UID in a merge patch, so a resourceVersion has to stand in for it."""
    if "resourceVersion" in change.get("metadata", {}):
        return await send(None)
    versions = [target.resource_version] if target.resource_version else []
    replaced = _replaced(target)

    async def attempt() -> Object:
        if not versions:
            current = await call.get(resource, target.name, target.namespace)
            if current.uid != target.uid:
                raise replaced
            versions.append(current.resource_version)
        return await send(versions.pop())

    return await call.channel.with_retries(
        attempt,
        when=lambda error: isinstance(error, Conflict) and error is not replaced,
        tries=40,
        first=0.002,
        longest=0.1,
    )


async def delete(
    call: ApiCall, obj: Body, propagation: str, grace_period: int | None, missing_ok: bool, if_unchanged: bool
) -> Object | None:
    if propagation not in _PROPAGATIONS:
        raise ValueError(f"propagation is one of {', '.join(_PROPAGATIONS)}, not {propagation!r}")
    options: dict[str, Any] = {"apiVersion": "v1", "kind": "DeleteOptions", "propagationPolicy": propagation}
    if grace_period is not None:
        options["gracePeriodSeconds"] = validation.count("grace_period", grace_period, least=0)
    if call.dry_run:
        options["dryRun"] = ["All"]  # The server ignores the query of a DELETE that has a body.
    resource, target, path = await _locate(call, obj, if_unchanged)
    if preconditions := api_call.guards(target.uid, target.resource_version if if_unchanged else None):
        options["preconditions"] = preconditions
    try:
        reply = await call.send("DELETE", resource, path, options)
    except (NotFound, Conflict) as error:
        # The server checks the UID first, and only its message tells which precondition failed.
        if not missing_ok or not (isinstance(error, NotFound) or "UID in" in str(error)):
            raise
    else:
        if not _is_status(reply):
            target = call.read(resource, reply)
            if target.deleting and not ends_deletion(target):
                call.wrote(Write(resource, target))
                return target
        elif not target.uid and "details" in reply:
            target = _with_metadata(target, uid=rawjson.decode(reply["details"]).get("uid"))
    call.wrote(Write(resource, target, gone=True))
    return None


async def _prepare(call: ApiCall, body: Body, *, named: bool = True) -> tuple[Resource, str, dict[str, Any]]:
    wire = wire_dict(body)
    refuse_partial_copy(wire)
    metadata = wire["metadata"]
    resource = await call.resolve(spelling_of(body, wire.get("apiVersion"), wire.get("kind")))
    # What is not stored, such as an access review, needs no name.
    if not metadata.get("name") and (named or ("get" in resource.verbs and not metadata.get("generateName"))):
        raise ValueError(f"the object needs metadata.name{'' if named else ' or metadata.generateName'}")
    if not resource.namespaced:
        check_owners_of_cluster_scoped(metadata)
    wire.update(apiVersion=resource.api_version, kind=wire.get("kind") or resource.kind)
    return resource, metadata.get("namespace") or call.namespace, wire


async def _locate(
    call: ApiCall, body: Body, if_unchanged: bool, subresource: str | None = None
) -> tuple[Resource, Object, str]:
    obj = as_object(body)
    spelling = spelling_of(body, obj.api_version, obj.kind)
    if if_unchanged and not obj.resource_version:
        raise ValueError("if_unchanged needs an object with a resourceVersion: read it first")
    resource = await call.resolve(spelling)
    metadata = obj["metadata"]  # not obj.name: a '/' in a name must be refused, not taken for a key's
    path = url_path(resource, metadata.get("namespace") or call.namespace, metadata["name"], subresource)
    if resource.namespaced and not obj.namespace:
        obj = _with_metadata(obj, namespace=call.namespace)
    return resource, obj, path


async def _has_successor(call: ApiCall, resource: Resource, obj: Object) -> bool:
    try:
        return (await call.get(resource, obj.name, obj.namespace)).uid != obj.uid
    except (ApiError, Unreachable):
        return False


def _is_status(reply: Members) -> bool:
    """Whether it is the protocol's Status, as against an object of a custom kind with that name."""
    kind, api_version = (bytes(reply.get(name, b"")) for name in ("kind", "apiVersion"))
    # A Status has no name, and some aggregated APIs send theirs under their own group.
    return kind == b'"Status"' and (
        api_version == b'"v1"' or "metadata" not in reply or "name" not in rawjson.members(reply["metadata"])
    )


def _with_metadata(obj: Object, **metadata: str | None) -> Object:
    body = obj.to_dict(partial=True)
    body["metadata"].update(metadata)
    return Object.from_dict(body)


def _replaced(obj: Object) -> Conflict:
    return Conflict(
        f"{obj.kind} {obj.key} was deleted, and its name now belongs to another object: read it again",
        409,
        "Conflict",
    )
