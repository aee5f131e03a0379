"""Writes that hold only if the object is still as it was seen, and are decided afresh if it is not."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from informer._client import verbs
from informer._client.api_call import ApiCall
from informer._model.errors import ApiError, Conflict, NotFound
from informer._model.object import Object
from informer._model.resource import Resource

T = TypeVar("T")

# No stored object has this version, and the server ignores the version of one that it creates.
_ONLY_IF_ABSENT = {"resourceVersion": "1"}


class Outdated(Exception):
    """The write was decided on a state that is no longer the server's."""


async def read(call: ApiCall, resource: Resource, key: str) -> Object | None:
    namespace, _, name = key.rpartition("/")
    try:
        return await call.get(resource, name, namespace or None)
    except NotFound:
        return None


async def decide_and_write(
    call: ApiCall,
    resource: Resource,
    key: str,
    seen: Object | None,
    act: Callable[[Object | None], Awaitable[T]],
    *,
    read_first: bool,
) -> T:
    """Call `act` with what was seen, and then with what the server has, for as long as it is Outdated."""

    async def attempt() -> T:
        nonlocal read_first
        current = await read(call, resource, key) if read_first else seen
        read_first = True
        return await act(current)

    try:
        return await call.channel.with_retries(
            attempt, when=lambda error: isinstance(error, Outdated), tries=40, first=0.002, longest=0.05
        )
    except Outdated as error:
        raise Conflict(
            f"{resource.kind} {key} changed before each try to write it: {error}", 409, "Conflict"
        ) from None


async def apply(
    call: ApiCall,
    resource: Resource,
    key: str,
    current: Object | None,
    body: dict[str, Any],
    manager: str,
    subresource: str | None = None,
    *,
    again: bool = False,
) -> Object:
    """A forced apply to exactly that state, or to nothing. A UID alone would not do: an object can be
    orphaned, and a status update ignores it.
    """
    guards = (
        _ONLY_IF_ABSENT
        if current is None
        else {"uid": current.uid, "resourceVersion": current.resource_version}
    )
    try:
        result = await verbs.apply(
            call, {**body, "metadata": body["metadata"] | guards}, manager, True, subresource
        )
    except Conflict as error:
        raise Outdated(error) from None
    except ApiError as error:
        if error.status != 422:
            raise
        # The server checks the merged object before the version, so a refusal may be about a stranger's.
        live = await read(call, resource, key)
        if (live and (live.uid, live.owner_references)) != (
            current and (current.uid, current.owner_references)
        ):
            raise Outdated(error) from None
        if live is not None and (emptying := _emptying_patch(error, live, body)):
            with suppress(Conflict):
                await verbs.patch(call, live, emptying, subresource, if_unchanged=True)
            raise Outdated(error) from None
        raise
    # Where no schema refuses it, the null is stored. The same apply then puts that right.
    if current is not None and _has_null_for_empty(result.to_dict(), body) and not again:
        return await apply(call, resource, key, result, body, manager, subresource, again=True)
    return result


def _has_null_for_empty(have: Any, want: Any) -> bool:
    if isinstance(have, dict) and isinstance(want, dict):
        return any(_has_null_for_empty(have[name], each) for name, each in want.items() if name in have)
    return have is None and want in ({}, [])


def _emptying_patch(error: ApiError, live: Object, body: dict[str, Any]) -> list[dict[str, Any]]:
    """An apply that takes the last member from a map or list of a custom kind makes it null, and is refused.

    It goes through once this JSON patch has emptied them.
    """
    causes = error.details.get("causes") or ()
    refused = {each.get("field") for each in causes if "must be of type" in each.get("message", "")}

    def operations(have: Any, want: Any, path: tuple[str, ...]) -> Iterator[dict[str, Any]]:
        if have and isinstance(have, dict | list) and want == type(have)() and ".".join(path) in refused:
            pointer = "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)
            yield {"op": "replace", "path": pointer, "value": want}
        elif isinstance(have, dict) and isinstance(want, dict):
            for name, each in have.items():
                absent = type(each)() if isinstance(each, dict | list) else None
                yield from operations(each, want.get(name, absent), (*path, name))

    return list(operations(live.to_dict(), body, ()))
