"""The verbs of the Client: get, list, create, update, apply, patch and delete.

Each verb is one coroutine, shared by the blocking method and the async method. A write has three steps:

1. The caller's body is copied into plain dicts, and discovery finds its resource.
2. The write is refused if the server would accept it but data would be lost. See the `_refuse` functions.
3. The request is sent. If the caller's object has a UID, a patch or a delete is made to fail on any other
   object of the same name. Such an object, made after the caller's was deleted, is called a successor.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from informer._client import rights
from informer._client.api_call import APPLY_PATCH, JSON_PATCH, MERGE_PATCH, ApiCall, Outdated
from informer._client.rest_mapper import OnlySubresource
from informer._model import models, rawjson, validation, write_checks
from informer._model.body import (
    Body,
    Write,
    as_object,
    check_cluster,
    check_owners_of_cluster_scoped,
    spelling_of,
    wire_dict,
)
from informer._model.errors import ApiError, Conflict, Forbidden, NotFound, Unreachable
from informer._model.object import Object, ends_deletion, is_from_server, wire_copy
from informer._model.rawjson import Members, path_text
from informer._model.resource import Resource, ResourceLike, ResourceName, Subresource, url_path
from informer._model.selectors import Selection

Patch: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_PROPAGATIONS = ("Background", "Foreground", "Orphan")
# An update of a missing object of these kinds creates the object, for which the server demands "create".
_CREATED_BY_UPDATE = {
    *("endpoints", "events", "events.events.k8s.io", "limitranges", "services"),
    *("leases.coordination.k8s.io", "leasecandidates.coordination.k8s.io", "runtimeclasses.node.k8s.io"),
    *(
        f"{each}.rbac.authorization.k8s.io"
        for each in ("roles", "rolebindings", "clusterroles", "clusterrolebindings")
    ),
}
_PARTIAL = (
    "this body was made from a partial Object, and writing it would wipe the fields that it lacks: "
    "use patch, or start from the whole object, which Client.get returns"
)


# Reading


async def get(call: ApiCall, resource: ResourceLike, name: str, namespace: str | None) -> Object:
    validation.path_segment(name, "name")  # Refuse a bad name before discovery sends any request.
    found = await call.resolve(ResourceName.of(resource))
    call.rights.note(rights.GET, found)
    return await call.get(found, name, namespace)


async def list_objects(call: ApiCall, resource: ResourceLike, selection: Selection) -> list[Object]:
    found = await call.resolve(ResourceName.of(resource))
    call.rights.note(rights.LIST, found)
    return await call.list(call.reader(found), selection)


# Writing a whole body


async def create(call: ApiCall, body: Body) -> Object:
    try:
        resource, namespace, wire = await _prepare(call, body, needs_name=False)
    except OnlySubresource as error:
        if len(error.served_as) > 1 or "create" not in error.served_as[0].verbs:
            raise
        return await _create_subresource(call, error.served_as[0], wire_dict(body))
    call.rights.note(rights.CREATE, resource)
    call.rights.note_owners(_owners_in(wire))
    return await call.write("POST", resource, url_path(resource, namespace), wire)


async def _create_subresource(call: ApiCall, subresource: Subresource, wire: dict[str, Any]) -> Object:
    """Post a body such as an Eviction to the subresource of the object that the body names.

    The server does not store such a body, and no cache will ever show it. So unlike other writes, this write
    is not reported to the running controller, which would wait for its caches to show it.
    """
    metadata, parent = wire["metadata"], subresource.parent
    if not metadata.get("name"):
        raise ValueError(f"the {subresource.kind} needs metadata.name, which names its {parent.kind}")
    path = url_path(parent, metadata.get("namespace") or call.namespace, metadata["name"], subresource.name)
    wire.update(apiVersion=f"{subresource.group}/{subresource.version}".lstrip("/"), kind=subresource.kind)
    call.rights.note(rights.CREATE, parent, subresource.name)
    return call.decode(parent, await call.send("POST", parent, path, wire))


async def update(call: ApiCall, body: Body, subresource: str | None) -> Object:
    _refuse_incomplete(body)
    resource, namespace, wire = await _prepare(call, body)
    await _refuse_unedited(call, resource, body, subresource)
    call.rights.note(rights.UPDATE, resource, subresource)
    if subresource is None:
        if not wire["metadata"].get("uid") and str(resource) in _CREATED_BY_UPDATE:
            call.rights.note(rights.UPDATE_CREATES, resource)
        # A body that was read from the server has its old owners too, and those need no rights.
        if added := write_checks.adopted_references(body):
            call.rights.note(rights.CHANGE_OWNERS, resource)
            call.rights.note_owners(added)
    await _refuse_outdated_model(call, resource, namespace, body, wire, subresource)
    path = url_path(resource, namespace, wire["metadata"]["name"], subresource)
    return await call.write("PUT", resource, path, wire, subresource=subresource)


async def apply_by_name(
    call: ApiCall, body: Body, field_manager: str, force: bool, subresource: str | None
) -> Object:
    """Apply `body` to whichever object has its name, as `Client.apply` does.

    A body from `adopt()` is refused, because the apply would give a new owner to any existing object of that
    name. Such a body is allowed if it has a UID, because the server applies it only to the object with that
    UID.
    """
    if (
        isinstance(body, Mapping)
        and write_checks.adopted_references(body)
        and not body["metadata"].get("uid")
    ):
        raise ValueError(
            "apply would hand any object of this name to the owner that adopt() has set, and Kubernetes "
            "would later delete it with that owner: use Controller.ensure(body, owner), which leaves a "
            "stranger's object alone, or Client.create"
        )
    return await apply(call, body, field_manager, force, subresource, notes_rights=True)


async def apply(
    call: ApiCall,
    body: Body,
    field_manager: str,
    force: bool,
    subresource: str | None,
    *,
    notes_rights: bool = False,
) -> Object:
    """Send an apply. Without `notes_rights`, the caller has noted which rights its applies can need."""
    if not isinstance(field_manager, str) or not field_manager:
        raise ValueError("field_manager names your program, such as 'my-operator', and cannot be empty")
    resource, namespace, wire = await _prepare(call, body)
    await _refuse_unedited(call, resource, body, subresource)
    if notes_rights:
        _note_rights_of_apply(call, resource, wire, subresource)
    wire["metadata"].pop("managedFields", None)
    if str(resource) == "secrets":
        fold_string_data(wire)
    path = url_path(resource, namespace, wire["metadata"]["name"], subresource)
    query = {"fieldManager": field_manager, "force": "true" if force else "false"}
    return await call.write("PATCH", resource, path, wire, APPLY_PATCH, query, subresource)


def _note_rights_of_apply(
    call: ApiCall, resource: Resource, wire: dict[str, Any], subresource: str | None
) -> None:
    call.rights.note(rights.APPLY, resource, subresource)
    if subresource is None:
        call.rights.note_owners(owners := _owners_in(wire))
        if not wire["metadata"].get("uid"):  # The server never creates an object from a body that has a UID.
            call.rights.note(rights.APPLY_CREATES, resource)
        elif owners:
            call.rights.note(rights.CHANGE_OWNERS, resource)


def _owners_in(wire: dict[str, Any]) -> list[Any]:
    owners = wire.get("metadata", {}).get("ownerReferences")
    return owners if isinstance(owners, list) else []


def fold_string_data(secret: dict[str, Any]) -> None:
    """Move a Secret's `stringData` into its `data`, before the Secret is applied.

    The server would do the same, but would record the field manager as the owner of `stringData` only, and
    not of `data`. A key that a later apply leaves out would then never be removed.
    """
    strings, data = secret.get("stringData"), secret.get("data") or {}
    if not isinstance(strings, dict) or not isinstance(data, dict):
        return
    for key in [key for key, value in strings.items() if isinstance(value, str)]:
        secret["data"] = data
        data[key] = base64.b64encode(strings.pop(key).encode()).decode()
    if not strings:  # Values that are not strings stay in stringData, so that the server refuses them.
        del secret["stringData"]


async def _prepare(
    call: ApiCall, body: Body, *, needs_name: bool = True
) -> tuple[Resource, str, dict[str, Any]]:
    """Check `body`, and return its resource, its namespace, and a copy that is ready to be sent."""
    check_cluster(body, call.cluster)
    wire = wire_dict(body)
    if write_checks.is_partial_copy(wire):
        raise ValueError(_PARTIAL)
    metadata = wire["metadata"]
    resource = await call.resolve(spelling_of(body, wire.get("apiVersion"), wire.get("kind")))
    # A kind without the verb "get", such as an access review, is not stored and can be created with no name.
    if not metadata.get("name") and (
        needs_name or ("get" in resource.verbs and not metadata.get("generateName"))
    ):
        raise ValueError(f"the object needs metadata.name{'' if needs_name else ' or metadata.generateName'}")
    if not resource.namespaced:
        check_owners_of_cluster_scoped(metadata)
    wire.update(apiVersion=resource.api_version, kind=wire.get("kind") or resource.kind)
    return resource, metadata.get("namespace") or call.namespace, wire


def _refuse_incomplete(body: Body) -> None:
    """Refuse a body that may lack some of the object's fields, because an update would erase those fields."""
    if models.is_own_model(body):
        raise TypeError(
            f"update replaces the whole object, and would wipe the fields that {type(body).__name__} lacks: "
            "use apply or patch"
        )
    if write_checks.has_partial_source(body):
        raise ValueError(_PARTIAL)


async def _refuse_unedited(call: ApiCall, resource: Resource, body: Body, subresource: str | None) -> None:
    """Refuse to write back an Object that came from the server.

    An Object is immutable, so any edit that the program tried to make to it has been lost.
    """
    if not isinstance(body, Object) or not is_from_server(body):
        return
    if subresource is not None:
        mapper = await call.discovery.refresh_through(call.channel)
        found = mapper.subresources_of(resource).get(subresource)
        if resource in mapper.resources and (found is None or found.kind != resource.kind):
            return  # The subresource is missing or takes another kind. The server's error says more.
    raise ValueError(
        f"{body!r} is as the server sent it, and writing it back would change nothing, since an edit such as "
        'obj["spec"]["replicas"] = 3 is made to a copy: take body = obj.to_dict(), edit that, and write it'
    )


async def _refuse_outdated_model(
    call: ApiCall,
    resource: Resource,
    namespace: str,
    body: Body,
    wire: dict[str, Any],
    subresource: str | None,
) -> None:
    """Refuse an update that would erase fields which the class of an official model is too old to have.

    The official client silently drops such fields when it reads an object. So the stored object is read
    again here, and compared with the class. Two kinds of model need no check. A model from `to_model`
    carries the newer fields with it. A model that was not read from the server is meant to replace the whole
    object.
    """
    metadata = wire["metadata"]
    was_read = metadata.get("resourceVersion") or metadata.get("uid")
    if not models.is_model(type(body)) or not was_read or write_checks.is_from_to_model(body):
        return
    call.rights.note(rights.UPDATE_MODEL, resource)
    stored = await _read_if_allowed(call, resource, metadata["name"], namespace)
    if stored is None or metadata.get("resourceVersion") not in (None, "", stored.resource_version):
        return  # The server will answer the update with NotFound or Conflict.
    mapper = call.discovery.cached()
    has_status = mapper is not None and "status" in mapper.subresources_of(resource)
    lost = [
        path_text(path)
        for path in models.fields_lacking_in(type(body), stored.to_dict())
        # With a status subresource, an update changes either the status or the other fields, never both.
        if not has_status or (path[0] == "status") == (subresource == "status")
    ]
    if lost:
        raise ValueError(
            f"{type(body).__name__} is older than the server, and update would erase "
            f"{', '.join(lost[:5])} from {stored!r}: use patch, update what "
            "Client.get(...).to_model() returns, or upgrade the package that the model comes from"
        )


async def _read_if_allowed(call: ApiCall, resource: Resource, name: str, namespace: str) -> Object | None:
    """Read an object. Return None if it is gone, or if this account may neither get nor list it."""
    with suppress(NotFound, Forbidden):
        try:
            return await call.get(resource, name, namespace)
        except Forbidden:  # An account that watches a kind may have the right to list, but not to get.
            by_name = Selection.of(namespace, None, {"metadata.name": name})
            return next(iter(await call.list(call.reader(resource), by_name)), None)
    return None


# Patching and deleting


async def patch(
    call: ApiCall, obj: Body, patch: Patch, subresource: str | None = None, if_unchanged: bool = False
) -> Object:
    change = wire_copy(patch)
    is_merge_patch = isinstance(change, dict) and isinstance(change.get("metadata", {}), dict)
    if not is_merge_patch and not isinstance(change, list):
        raise TypeError("a patch is a dict (merge patch) whose metadata is a dict, or a list (JSON patch)")
    resource, target, path = await _locate(call, obj, if_unchanged, subresource)
    _note_rights_of_patch(call, resource, target, change, subresource)

    async def send(version: str | None) -> Object:
        body = _with_preconditions(change, preconditions(target.uid, version))
        content_type = MERGE_PATCH if is_merge_patch else JSON_PATCH
        return await call.write("PATCH", resource, path, body, content_type, subresource=subresource)

    known_version = target.resource_version

    async def send_to_latest_version() -> Object:
        nonlocal known_version
        if not known_version:
            current = await call.get(resource, target.name, target.namespace)
            if current.uid != target.uid:
                raise replaced_error(target.kind, target.key)
            known_version = current.resource_version
        try:
            return await send(known_version)
        except Conflict as error:
            known_version = ""
            raise Outdated(error) from None

    try:
        if if_unchanged:
            return await send(target.resource_version)
        # A subresource ignores the UID in a merge patch. So the patch could reach a newer object of the same
        # name. To prevent that, send a resourceVersion that is known to belong to the caller's object.
        ignores_uid = is_merge_patch and subresource and target.uid
        if ignores_uid and "resourceVersion" not in change.get("metadata", {}):
            return await call.retry_while_outdated(send_to_latest_version, f"{target!r} keeps changing")
        return await send(None)
    except ApiError as error:
        # The server reports a wrong UID as 422 Invalid, just as it reports an invalid patch.
        if target.uid and error.status == 422 and await _has_successor(call, resource, target):
            raise replaced_error(target.kind, target.key) from None
        raise


def _note_rights_of_patch(
    call: ApiCall, resource: Resource, target: Object, change: Any, subresource: str | None
) -> None:
    call.rights.note(rights.PATCH, resource, subresource)
    if target.uid:
        call.rights.note(rights.PATCH_CHECKS_UID, resource)
    if subresource is None and (owners := _owners_set_by(change)) is not None:
        before = list(target.owner_references)
        if owners != before or not target.uid:
            call.rights.note(rights.CHANGE_OWNERS, resource)
            call.rights.note_owners(each for each in owners if each not in before)


def _owners_set_by(change: Any) -> list[Any] | None:
    """Return the owner references that a patch writes, or None if the patch leaves the owners alone."""
    if isinstance(change, dict):
        return _owners_in(change) if "ownerReferences" in change.get("metadata", {}) else None
    values = [
        each.get("value")
        for each in change
        if isinstance(each, dict)
        and each.get("op") != "test"
        and str(each.get("path")).startswith("/metadata/ownerReferences")
    ]
    return (
        [each for value in values for each in (value if isinstance(value, list) else [value])]
        if values
        else None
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
    call.rights.note(rights.DELETE, resource)
    if required := preconditions(target.uid, target.resource_version if if_unchanged else None):
        options["preconditions"] = required
    try:
        reply = await call.send("DELETE", resource, path, options)
    except (NotFound, Conflict) as error:
        # A Conflict about the UID means that the caller's object is gone. Only the server's message tells
        # such a Conflict from one about the resourceVersion.
        if not missing_ok or not (isinstance(error, NotFound) or "UID in" in str(error)):
            raise
    else:
        if not _is_status(reply):
            target = call.decode(resource, reply)
            if target.deleting and not ends_deletion(target):
                call.wrote(Write(resource, target))
                return target
        elif not target.uid and "details" in reply:
            target = _with_metadata(target, uid=rawjson.decode(reply["details"]).get("uid"))
    call.wrote(Write(resource, target, gone=True))
    return None


def preconditions(uid: str, version: str | None) -> dict[str, str]:
    """Return the metadata that limits a write to this UID and resourceVersion. Empty values are left out."""
    return {name: value for name, value in (("uid", uid), ("resourceVersion", version)) if value}


def _with_preconditions(change: dict[str, Any] | list[Any], required: dict[str, str]) -> object:
    """Return the patch `change`, made to fail unless the object's metadata has the `required` values."""
    if isinstance(change, dict):
        return {**change, "metadata": {**change.get("metadata", {}), **required}} if required else change
    # The resourceVersion is replaced and not tested. The server then reports a stale version as 409 Conflict,
    # whereas it reports a failed test as a 422 with no explanation.
    operations = {"uid": "test", "resourceVersion": "replace"}
    return [
        {"op": operations[name], "path": f"/metadata/{name}", "value": value}
        for name, value in required.items()
    ] + change


async def _locate(
    call: ApiCall, body: Body, if_unchanged: bool, subresource: str | None = None
) -> tuple[Resource, Object, str]:
    """Return the resource of `body`, the body as an Object with its namespace filled in, and its URL path."""
    check_cluster(body, call.cluster)
    obj = as_object(body)
    spelling = spelling_of(body, obj.api_version, obj.kind)
    if if_unchanged and not obj.resource_version:
        raise ValueError("if_unchanged needs an object with a resourceVersion: read it first")
    resource = await call.resolve(spelling)
    # Take the name from the metadata, so that a name with a '/' is refused. obj.name would cut it there.
    metadata = obj["metadata"]
    path = url_path(resource, metadata.get("namespace") or call.namespace, metadata["name"], subresource)
    if resource.namespaced and not obj.namespace:
        obj = _with_metadata(obj, namespace=call.namespace)
    return resource, obj, path


async def _has_successor(call: ApiCall, resource: Resource, obj: Object) -> bool:
    """Whether the server is known to have another object under the name of `obj`."""
    try:
        return (await call.get(resource, obj.name, obj.namespace)).uid != obj.uid
    except (ApiError, Unreachable):
        return False


def _is_status(reply: Members) -> bool:
    """Whether the reply is Kubernetes' own Status message, and not a custom object whose kind is "Status"."""
    kind, api_version = (bytes(reply.get(name, b"")) for name in ("kind", "apiVersion"))
    # Some aggregated APIs send a Status with their own apiVersion. Such a Status is known by having no name.
    return kind == b'"Status"' and (
        api_version == b'"v1"' or "metadata" not in reply or "name" not in rawjson.members(reply["metadata"])
    )


def _with_metadata(obj: Object, **metadata: str | None) -> Object:
    body = obj.to_dict(partial=True)
    body["metadata"].update(metadata)
    return Object.from_dict(body)


def replaced_error(kind: str, key: str) -> Conflict:
    return Conflict(
        f"{kind} {key} was deleted, and its name now belongs to another object: read it again",
        409,
        "Conflict",
    )
