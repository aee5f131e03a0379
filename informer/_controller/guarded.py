"""Writes that hold only if the object is still as it was seen, and are decided afresh if it is not.

Authorship: the name under which a controller's children and status fields are recorded.

Two controllers that write under one name are one writer to the API server, and each removes what the other
has set. So the name must be chosen by the program, and two controllers of one process may not share it for
the same objects.

_lock guards _all.
"""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from informer._cache.shared_cache import AnyCache
from informer._client import verbs
from informer._client.api_call import ApiCall
from informer._leaderelection.elector import LeaderElector
from informer._leaderelection.shards import Shards
from informer._model.errors import ApiError, Conflict, NotFound
from informer._model.object import Object
from informer._model.resource import Resource
from informer._runtime import fork

Writer = TypeVar("Writer")

_lock = fork.lock()
_all: weakref.WeakSet[Authorship] = weakref.WeakSet()


class Authorship:
    def __init__(
        self, name: str, is_explicit: bool, cache: AnyCache, leader: object, is_running: Callable[[], bool]
    ) -> None:
        self.name = name
        self.cache = cache  # of the controller's own informer
        self.writers: list[object] = []  # the controller's Children and StatusWriter
        self._is_explicit = is_explicit
        self._leader = leader
        self._is_running = is_running
        with _lock:
            _all.add(self)

    def require_a_name(self, call: str) -> None:
        if not self._is_explicit:
            raise ValueError(
                f"{call} records what it writes under the controller's name, so give the controller one that "
                f'no other program uses, and keep it. If it has run before, pass name="{self.name}", which '
                "it had by default"
            )

    def namesakes(self, kind: type[Writer]) -> list[Writer]:
        """The writers of the other running controllers of this name. Replicas of this one are left out."""
        with _lock:
            others = [each for each in _all if each.name == self.name and each is not self]
        return [
            writer
            for each in others
            if each.is_rival_of(self._leader)
            for writer in each.writers
            if isinstance(writer, kind)
        ]

    def is_rival_of(self, leader: object) -> bool:
        """Whether this controller can work at the same time as one that has that `leader=`."""
        own = self._leader
        are_replicas = own is not None and leader is not None and own is not leader
        leases = {_lease_of(own), _lease_of(leader)} - {None}
        return self._is_running() and not (are_replicas and len(leases) < 2)

    def clash(self, consequence: str) -> ValueError:
        return ValueError(
            f"two controllers in this process have the name {self.name!r}, and would {consequence}: "
            "give each a name= of its own"
        )


def _lease_of(leader: object) -> str | None:
    if isinstance(leader, LeaderElector):
        return leader._candidate.config.key
    return leader._candidate.config.key if isinstance(leader, Shards) else None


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
