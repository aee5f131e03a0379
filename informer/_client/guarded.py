"""Guarded writes: writes that take effect only if the object is still as the writer saw it.

1. The writer decides what to write from a state that it already has, usually from a cache.
2. The request carries preconditions, so the server refuses it if that state is out of date.
3. After such a refusal, the object is read from the server, and the writer decides again.

So a stale cache can cost a request, but cannot cause a wrong write. `ensure`, `prune` and `set_status` use
`decide_and_write`. Finalizers are changed with `edit_finalizers`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

from informer._client import rights, verbs
from informer._client.api_call import ApiCall, Outdated
from informer._model.body import check_cluster, spelling_of
from informer._model.errors import ApiError, Conflict
from informer._model.object import Object
from informer._model.resource import Resource

T = TypeVar("T")

# This precondition lets an apply create an object, but not change one. The server ignores the
# resourceVersion when it creates an object, and no stored object has version 1.
_ONLY_IF_ABSENT = {"resourceVersion": "1"}


async def decide_and_write(
    call: ApiCall,
    resource: Resource,
    key: str,
    seen: Object | None,
    write: Callable[[Object | None], Awaitable[T]],
    *,
    read_first: bool,
) -> T:
    """Call `write` with `seen`, the object as the caller last saw it, and return the result.

    Each time that `write` raises Outdated, the object is read from the server and passed to `write` again.
    None stands for an object that does not exist. With `read_first`, even the first call gets a fresh read.
    """

    async def attempt() -> T:
        nonlocal read_first
        current = await call.find(resource, key) if read_first else seen
        read_first = True
        return await write(current)

    return await call.retry_while_outdated(
        attempt, f"{resource.kind} {key} changed before each try to write it"
    )


async def read_again(call: ApiCall, obj: Object) -> Object | None:
    """Read `obj` from the server. Return None if it is gone, even if another object now has its name."""
    resource = await call.resolve(spelling_of(obj, obj.api_version, obj.kind))
    current = await call.find(resource, obj.key)
    return current if current is not None and obj.uid in ("", current.uid) else None


# Applying


async def apply(
    call: ApiCall,
    resource: Resource,
    key: str,
    current: Object | None,
    body: dict[str, Any],
    manager: str,
    subresource: str | None = None,
    *,
    is_repeat: bool = False,
) -> Object:
    """Force-apply `body`, or raise Outdated if the server's object is not exactly `current`.

    If `current` is None, the object must not exist yet. Otherwise both its UID and its resourceVersion must
    match. The UID alone would not be enough: the object could have lost its owner since it was seen, and the
    status subresource ignores the UID.
    """
    required = (
        _ONLY_IF_ABSENT if current is None else verbs.preconditions(current.uid, current.resource_version)
    )
    try:
        result = await verbs.apply(
            call, {**body, "metadata": body["metadata"] | required}, manager, True, subresource
        )
    except Conflict as error:
        raise Outdated(error) from None
    except ApiError as error:
        if error.status != 422:
            raise
        # The server validates the merged object before it checks the resourceVersion. So a 422 may only
        # mean that the name now belongs to another object, or that the object has other owners.
        live = await call.find(resource, key)
        if _uid_and_owners(live) != _uid_and_owners(current):
            raise Outdated(error) from None
        if live is not None and (emptying := _emptying_patch(error, live, body)):
            with suppress(Conflict):
                await verbs.patch(call, live, emptying, subresource, if_unchanged=True)
            raise Outdated(error) from None
        raise
    # When an apply empties a map or a list, the server can store null in its place. Sending the same apply
    # once more turns the null into the empty value.
    if current is not None and not is_repeat and _has_null_for_empty(result.to_dict(), body):
        return await apply(call, resource, key, result, body, manager, subresource, is_repeat=True)
    return result


def _uid_and_owners(obj: Object | None) -> object:
    return None if obj is None else (obj.uid, obj.owner_references)


def _has_null_for_empty(stored: Any, wanted: Any) -> bool:
    """Whether `stored` has null at some place where `wanted` has an empty map or list."""
    if isinstance(stored, dict) and isinstance(wanted, dict):
        return any(_has_null_for_empty(stored[name], each) for name, each in wanted.items() if name in stored)
    return stored is None and wanted in ({}, [])


def _emptying_patch(error: ApiError, live: Object, body: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a JSON patch that empties the maps and lists which the refused apply of `body` failed to empty.

    When an apply removes the last member of a map or a list of a custom resource, the server makes the
    field null. The schema then refuses the null. The apply succeeds once this patch has emptied the field.
    """
    causes = error.details.get("causes") or ()
    refused = {each.get("field") for each in causes if "must be of type" in each.get("message", "")}

    def operations(stored: Any, wanted: Any, path: tuple[str, ...]) -> Iterator[dict[str, Any]]:
        is_emptied = stored and isinstance(stored, dict | list) and wanted == type(stored)()
        if is_emptied and ".".join(path) in refused:
            pointer = "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)
            yield {"op": "replace", "path": pointer, "value": wanted}
        elif isinstance(stored, dict) and isinstance(wanted, dict):
            for name, each in stored.items():
                if_absent = type(each)() if isinstance(each, dict | list) else None
                yield from operations(each, wanted.get(name, if_absent), (*path, name))

    return list(operations(live.to_dict(), body, ()))


# Editing finalizers


class Edit(NamedTuple):
    """An object's whole new list of finalizers, and the annotations to change in the same request."""

    finalizers: list[str]
    annotations: Mapping[str, str | None] = {}  # A value of None removes the annotation.


# Given the state of an object, returns the Edit to make, or None if the object needs no change.
Decide: TypeAlias = Callable[[Object], Edit | None]


async def edit_finalizers(call: ApiCall, obj: Object, decide: Decide) -> Object | None:
    """Make the edit that `decide` returns for the current state of `obj`, which may be a stale copy.

    Returns the object as it is afterwards, or None if it is gone.
    """
    check_cluster(obj, call.cluster)
    call.rights.note(rights.FINALIZER, await call.resolve(spelling_of(obj, obj.api_version, obj.kind)))
    # A stale copy is safe to start from, because the patch fails if the copy is wrong. But if the copy needs
    # no edit, no patch would be sent to reveal that the copy is wrong. The object is then read first.
    can_start_from_copy = obj.uid and obj.resource_version and not obj.partial and decide(obj) is not None
    current = obj if can_start_from_copy else await read_again(call, obj)

    async def attempt() -> Object | None:
        nonlocal current
        if current is None or (edit := decide(current)) is None:
            return current
        before = current
        try:
            return await verbs.patch(call, before, _finalizer_patch(before, edit))
        except ApiError as error:
            if error.status not in (404, 409, 422):
                raise
            current = await read_again(call, before)
            if current is not None and current.resource_version == before.resource_version:
                raise  # The object has not changed, so the server refuses the edit itself.
            raise Outdated(error) from None

    return await call.retry_while_outdated(attempt, f"the finalizers of {obj!r} keep changing")


def _finalizer_patch(obj: Object, edit: Edit) -> list[dict[str, Any]]:
    """Return a JSON patch that makes `edit`, and fails if the fields that the edit depends on have changed.

    The patch does not test the resourceVersion, which frequent status updates would keep making stale.
    """
    # A `test` for null passes if the field is absent.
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


def finalizers_without(name: str, obj: Object) -> list[str]:
    return [each for each in obj.finalizers if each != name]
