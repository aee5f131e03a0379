"""Putting one finalizer on or taking it off, without touching anybody else's."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from informer._client import verbs
from informer._client.api_call import ApiCall
from informer._client.client import Client
from informer._model.body import spelling_of
from informer._model.errors import ApiError, Conflict, NotFound
from informer._model.object import Object
from informer._model.validation import is_qualified_name
from informer._transport.channel import AsyncChannel, BlockingChannel, run_inline


class Edit(NamedTuple):
    finalizers: list[str]
    annotations: Mapping[str, str | None] = {}  # None removes one


Decide: TypeAlias = Callable[[Object], Edit | None]


class _Stale(Exception):
    def __init__(self, cause: ApiError) -> None:
        self.cause = cause


def check_finalizer(name: object) -> str:
    if not isinstance(name, str) or not is_qualified_name(name):
        raise ValueError(f"{name!r} is not a finalizer's name: write it like 'example.com/cleanup'")
    return name


def read_again(client: Client, obj: Object) -> Object | None:
    """The same object as the server has it now, or None if it is gone, even if its name is in use again."""
    return run_inline(_read_again(client._rest.call(BlockingChannel), obj))


async def read_again_async(client: Client, obj: Object) -> Object | None:
    return await _read_again(client._rest.call(AsyncChannel), obj)


async def _read_again(call: ApiCall, obj: Object) -> Object | None:
    resource = await call.resolve(spelling_of(obj, obj.api_version, obj.kind))
    try:
        current = await call.get(resource, obj.name, obj.namespace)
    except NotFound:
        return None
    return current if obj.uid in ("", current.uid) else None


def edit_finalizers(client: Client, obj: Object, decide: Decide) -> Object | None:
    """Make the edit that `decide` wants of the object as it is now. Returns it, or None if it is gone.

    The patch tests what `decide` goes by rather than the resourceVersion, so a busy status cannot starve it.
    """

    async def patch(target: Object, operations: verbs.Patch) -> Object:
        return client.patch(target, operations)  # A subclass's own `patch` sees these too.

    call = client._rest.call(BlockingChannel, namespace=client.namespace)
    return run_inline(_edit_finalizers(call, patch, obj, decide))


async def edit_finalizers_async(client: Client, obj: Object, decide: Decide) -> Object | None:
    call = client._rest.call(AsyncChannel, namespace=client.namespace)
    return await _edit_finalizers(call, partial(verbs.patch, call), obj, decide)


async def _edit_finalizers(
    call: ApiCall, patch: Callable[[Object, verbs.Patch], Awaitable[Object]], obj: Object, decide: Decide
) -> Object | None:
    # A copy is good for a first guess, which the patch tests. That there is nothing to do needs a read.
    trusted = obj.uid and obj.resource_version and not obj.partial and decide(obj) is not None
    current = obj if trusted else await _read_again(call, obj)

    async def attempt() -> Object | None:
        nonlocal current
        if current is None or (edit := decide(current)) is None:
            return current
        before = current
        try:
            return await patch(before, _operations(before, edit))
        except ApiError as error:
            if error.status not in (404, 409, 422):
                raise
            current = await _read_again(call, before)
            if current is not None and current.resource_version == before.resource_version:
                raise  # nothing has changed, so it is the edit itself that the server refuses
            raise _Stale(error) from None

    try:
        return await call.channel.with_retries(
            attempt,
            when=lambda error: isinstance(error, _Stale),
            tries=20,
            first=0.002,
            longest=0.2,
        )
    except _Stale as stale:
        raise Conflict(f"the finalizers of {obj!r} keep changing: {stale.cause}", 409, "Conflict") from None


def _operations(obj: Object, edit: Edit) -> list[dict[str, Any]]:
    # A test for null passes where the field is absent.
    operations: list[dict[str, Any]] = [
        {"op": "test", "path": "/metadata/deletionTimestamp", "value": obj.at("metadata.deletionTimestamp")},
        {"op": "test", "path": "/metadata/finalizers", "value": obj.at("metadata.finalizers")},
        {"op": "add", "path": "/metadata/finalizers", "value": edit.finalizers},
    ]
    if edit.annotations:
        before = obj.at("metadata.annotations")
        after = {
            key: value for key, value in {**(before or {}), **edit.annotations}.items() if value is not None
        }
        operations += [
            {"op": "test", "path": "/metadata/annotations", "value": before},
            {"op": "add", "path": "/metadata/annotations", "value": after},
        ]
    return operations


def without(name: str, obj: Object) -> list[str]:
    return [each for each in obj.finalizers if each != name]
