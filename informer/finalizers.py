"""Adding and removing finalizers safely, and finding the objects whose deletion they block."""

from __future__ import annotations

import asyncio
from datetime import UTC, datetime

from informer._client import rights
from informer._client.client import ApiClient, Client, as_client
from informer._client.guarded import Decide, Edit, edit_finalizers, finalizers_without
from informer._model import validation
from informer._model.body import Body, as_object
from informer._model.errors import ApiError, NotFound
from informer._model.object import Object, ends_deletion
from informer._model.selectors import Selection
from informer._runtime.log import log
from informer._transport.channel import AsyncChannel, BlockingChannel, run_inline

__all__ = ["add", "add_async", "find_stuck", "remove", "remove_async"]


def add(client: Client | ApiClient, obj: Body, name: str) -> Object:
    """Add the finalizer `name` to the object, unless it is there already, and return the object.

    `obj` may be an outdated copy, and other finalizers are never lost or restored. An object that is being
    deleted can take no new finalizer, and is returned unchanged. Raises `NotFound` if the object is gone,
    even if another object now has its name.
    """
    decide, target = _adding(name), as_object(obj)
    return _require_found(target, _edit(client, target, decide))


async def add_async(client: Client | ApiClient, obj: Body, name: str) -> Object:
    """The async version of `add`."""
    decide, target = _adding(name), as_object(obj)
    return _require_found(target, await _edit_async(client, target, decide))


def remove(client: Client | ApiClient, obj: Body, name: str) -> Object | None:
    """Remove the finalizer `name` from the object, and leave all other finalizers. `obj` may be stale.

    Returns the object, or None if it is gone, whether through this call or earlier. Another object that now
    has the same name is never touched.
    """
    decide = _removing(name)
    return _unless_gone(_edit(client, as_object(obj), decide))


async def remove_async(client: Client | ApiClient, obj: Body, name: str) -> Object | None:
    """The async version of `remove`."""
    decide = _removing(name)
    return _unless_gone(await _edit_async(client, as_object(obj), decide))


def _adding(name: str) -> Decide:
    validation.check_finalizer(name)
    return lambda obj: None if obj.deleting or name in obj.finalizers else Edit([*obj.finalizers, name])


def _removing(name: str) -> Decide:
    if not isinstance(name, str) or not name:
        raise ValueError("name the finalizer to remove, such as 'example.com/cleanup'")
    return lambda obj: Edit(finalizers_without(name, obj)) if name in obj.finalizers else None


def _require_found(target: Object, result: Object | None) -> Object:
    if result is None:
        raise NotFound(f"{target.kind} {target.key} is gone, so it cannot take a finalizer", 404, "NotFound")
    return result


def _unless_gone(result: Object | None) -> Object | None:
    return None if result is None or ends_deletion(result) else result


def _edit(client: Client | ApiClient, obj: Object, decide: Decide) -> Object | None:
    return run_inline(edit_finalizers(as_client(client)._rest.call(BlockingChannel), obj, decide))


async def _edit_async(client: Client | ApiClient, obj: Object, decide: Decide) -> Object | None:
    if isinstance(client, Client):
        return await edit_finalizers(client._rest.call(AsyncChannel), obj, decide)
    # Making a Client reads the kubeconfig from disk, which must not block the event loop.
    with await asyncio.to_thread(Client, client) as own_client:
        return await _edit_async(own_client, obj, decide)


def find_stuck(
    client: Client | ApiClient, namespace: str | None = None, *, older_than: float = 300
) -> list[Object]:
    """Find objects of every kind that finalizers have kept from deletion for at least `older_than` seconds.

    The objects have only their metadata, and the oldest deletion comes first. A kind that cannot be listed
    is logged and left out. If no kind can be listed, the first error is raised.
    """
    validation.seconds("older_than", older_than, zero=True)
    selection, api = Selection.of(namespace, None, None), as_client(client)
    mapper, now = api._rest.discovery.refresh(), datetime.now(UTC)
    stuck: dict[str, Object] = {}  # Keyed by UID, because two API groups serve the same Events.
    failures: dict[str, ApiError] = {}
    kinds = [
        each
        for each in mapper.preferred().values()
        if "list" in each.verbs and (each.namespaced or not namespace)
    ]
    for resource in kinds:
        try:
            call = api._rest.call(BlockingChannel)
            reader = call.reader(resource, metadata_only=True)
            call.rights.note(rights.LIST, resource)
            listed = run_inline(call.list(reader, selection, lambda obj: obj.deleting))
        except NotFound:
            continue
        except ApiError as error:
            failures[str(resource)] = error
            continue
        for obj in listed:
            if obj.finalizers and (not older_than or (now - _deleted_at(obj)).total_seconds() >= older_than):
                stuck.setdefault(obj.uid, obj)
    if failures and len(failures) == len(kinds):
        raise next(iter(failures.values()))
    if unread := [*failures, *(f"{group}/{version}" for group, version in mapper.unknown)]:
        log.warning("some kinds could not be searched for stuck objects", kinds=",".join(unread))
    return sorted(stuck.values(), key=lambda obj: (_deleted_at(obj), obj.kind, obj.key))


def _deleted_at(obj: Object) -> datetime:
    return datetime.fromisoformat(obj.at("metadata.deletionTimestamp"))
