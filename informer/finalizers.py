"""Adding and removing finalizers safely, and finding the objects that they have trapped."""

from __future__ import annotations

import asyncio as _asyncio
from datetime import UTC, datetime

from informer._client import finalizer_patch as _patch
from informer._client.client import ApiClient, Client
from informer._client.client import as_client as _as_client
from informer._client.decoder import ObjectReader as _ObjectReader
from informer._model import validation
from informer._model.body import Body
from informer._model.body import as_object as _as_object
from informer._model.errors import ApiError, NotFound
from informer._model.object import Object
from informer._model.object import ends_deletion as _ends_deletion
from informer._model.selectors import Selection as _Selection
from informer._runtime.log import log as _log
from informer._transport.channel import BlockingChannel as _BlockingChannel
from informer._transport.channel import run_inline as _run_inline

__all__ = ["add", "add_async", "find_stuck", "remove", "remove_async"]


def add(client: Client | ApiClient, obj: Body, name: str) -> Object:
    """Put the finalizer `name` on the object, unless it is there, and return the object.

    `obj` may be stale. One that is being deleted is returned unchanged, as it can take no new finalizer.
    Raises `NotFound` if it is gone, even if a successor has its name.
    """
    decide, target = _adding(name), _as_object(obj)
    return _still_there(target, _patch.edit_finalizers(_as_client(client), target, decide))


async def add_async(client: Client | ApiClient, obj: Body, name: str) -> Object:
    """`add` for a coroutine."""
    decide, target = _adding(name), _as_object(obj)
    return _still_there(target, await _edit_async(client, target, decide))


def _adding(name: str) -> _patch.Decide:
    _patch.check_finalizer(name)

    def decide(current: Object) -> _patch.Edit | None:
        return (
            None
            if current.deleting or name in current.finalizers
            else _patch.Edit([*current.finalizers, name])
        )

    return decide


def _still_there(target: Object, result: Object | None) -> Object:
    if result is None:
        raise NotFound(f"{target.kind} {target.key} is gone, so it cannot take a finalizer", 404, "NotFound")
    return result


def remove(client: Client | ApiClient, obj: Body, name: str) -> Object | None:
    """Take the finalizer `name` off the object, and leave all others. `obj` may be stale.

    Returns the object, or None if it is gone, by this call or before. A successor is never touched.
    """
    decide = _removing(name)
    return _unless_gone(_patch.edit_finalizers(_as_client(client), _as_object(obj), decide))


async def remove_async(client: Client | ApiClient, obj: Body, name: str) -> Object | None:
    """`remove` for a coroutine."""
    decide = _removing(name)
    return _unless_gone(await _edit_async(client, _as_object(obj), decide))


def _removing(name: str) -> _patch.Decide:
    if not isinstance(name, str) or not name:
        raise ValueError("name the finalizer to remove, such as 'example.com/cleanup'")

    def decide(current: Object) -> _patch.Edit | None:
        return _patch.Edit(_patch.without(name, current)) if name in current.finalizers else None

    return decide


def _unless_gone(result: Object | None) -> Object | None:
    return None if result is None or _ends_deletion(result) else result


async def _edit_async(client: Client | ApiClient, obj: Object, decide: _patch.Decide) -> Object | None:
    if isinstance(client, Client):
        return await _patch.edit_finalizers_async(client, obj, decide)
    own = await _asyncio.to_thread(Client, client)  # Making one reads the kubeconfig.
    try:
        return await _patch.edit_finalizers_async(own, obj, decide)
    finally:
        own.close()


def find_stuck(
    client: Client | ApiClient, namespace: str | None = None, *, older_than: float = 300
) -> list[Object]:
    """The objects of every kind that `metadata.finalizers` have held in deletion for `older_than` seconds.

    They have only their metadata, and the longest held comes first. Kinds that cannot be listed are logged
    and left out; if none can, this raises.
    """
    validation.seconds("older_than", older_than, zero=True)
    selection, api = _Selection.of(namespace, None, None), _as_client(client)
    mapper, now = api._rest.discovery.refresh(), datetime.now(UTC)
    stuck: dict[str, Object] = {}  # by UID, as Events are served in two groups
    failures: dict[str, ApiError] = {}
    kinds = [
        each
        for each in mapper.preferred().values()
        if "list" in each.verbs and (each.namespaced or not namespace)
    ]
    for resource in kinds:
        try:
            call, reader = api._rest.call(_BlockingChannel), _ObjectReader(resource, metadata_only=True)
            listed = _run_inline(call.list(reader, selection, lambda obj: obj.deleting))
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
        _log.warning("some kinds could not be searched for stuck objects", kinds=",".join(unread))
    return sorted(stuck.values(), key=lambda obj: (_deleted_at(obj), obj.kind, obj.key))


def _deleted_at(obj: Object) -> datetime:
    return datetime.fromisoformat(obj.at("metadata.deletionTimestamp"))
