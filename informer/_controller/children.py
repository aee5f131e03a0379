"""Children: making, finding and deleting the objects that an owner controls.

A cache only ever saves a request here. Each write is guarded by the state on which it was decided.
_lock guards _unmarked. _owned is replaced whole, and a race on the sets costs only a repeated warning.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from cachetools import LRUCache

from informer._client import verbs
from informer._client.api_call import ApiCall
from informer._client.bodies import fold_string_data
from informer._controller import guarded
from informer._controller.applied import AppliedByKey, digest, owned_fields
from informer._controller.sightings import Sightings, freshness
from informer._delivery.cache import AnyCache
from informer._model.body import Body, as_object, spelling_of, wire_dict
from informer._model.errors import Conflict, NotFound, NotOwned
from informer._model.names import object_key, path_segment
from informer._model.object import Object, group_kind
from informer._model.ownership import adopt, check_owners_of_cluster_scoped, controller_of
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._runtime import fork
from informer._runtime.log import log
from informer._store.index import Index

_INDEX = "the UID of the controlling owner"
_SET_BY_THE_SERVER = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")


def child_mark(controller: str) -> str:
    """The annotation that `ensure` puts on a child, with the controller's name as its value. It is stored.

    Each controller has its own, so two that set different fields of one child do not fight over it.
    """
    return f"kube-informer/ensured-by-{hashlib.sha256(controller.encode()).hexdigest()[:8]}"


def _controller_uid(obj: Object) -> str | None:
    return (controller_of(obj) or {}).get("uid")


class Children:
    def __init__(self, controller: str) -> None:
        self._controller = controller
        self._mark = child_mark(controller)
        self._owned: list[AnyCache] = []
        self._indexed: set[AnyCache] = set()
        self._sightings = Sightings(lambda: self._owned)
        self._applied = AppliedByKey(self._sightings)
        self._unwatched: set[Resource] = set()  # the kinds that have been warned of
        self._lock = fork.lock()
        self._unmarked: LRUCache[str, bool] = LRUCache(
            10_000
        )  # UIDs that the server has shown without our mark

    def add_cache(self, cache: AnyCache) -> None:
        self._owned = list(dict.fromkeys([*self._owned, cache]))

    # Making

    async def ensure(self, call: ApiCall, body: Body, owner: Body, take_over: bool) -> Object:
        parent = as_object(owner)
        wire = adopt(body, parent)
        resource, key = await self._locate(call, body, wire, parent)
        self._complete(wire, resource, key)
        wanted = digest(wire)

        async def act(current: Object | None) -> Object:
            if current is not None and _controller_uid(current) != parent.uid:
                await _check_take_over(call, current, parent, take_over)
            elif (
                current
                and (last := self._applied.get(resource, key))
                and last.would_change_nothing(wanted, current)
            ):
                return current
            self._applied.forget(resource, key)  # the apply may take effect and yet fail
            child = await guarded.apply(call, resource, key, current, wire, self._controller)
            self._applied.note(
                resource, wanted, child, owned_fields(call.written_metadata, self._controller, wire)
            )
            self._warn_if_unwatched(resource, child)
            return child

        seen = self._sightings.latest(resource, key)
        if seen is None:
            read_first = resource in self._unwatched and self._applied.get(resource, key) is not None
        else:  # only the server's word is good enough for a refusal
            read_first = _controller_uid(seen) != parent.uid
        return await guarded.decide_and_write(call, resource, key, seen, act, read_first=read_first)

    async def _locate(
        self, call: ApiCall, body: Body, wire: dict[str, Any], owner: Object
    ) -> tuple[Resource, str]:
        metadata = wire["metadata"]
        if not metadata.get("name"):
            raise ValueError(
                "a child needs metadata.name, by which it is found again: derive one from its owner's"
            )
        path_segment(metadata["name"], "name")
        resource = await self._sightings.resolve(
            call, spelling_of(body, wire.get("apiVersion"), wire.get("kind"))
        )
        if not resource.namespaced and owner.namespace is not None:
            check_owners_of_cluster_scoped(metadata)
        namespace = metadata.get("namespace") or owner.namespace or call.namespace
        return resource, object_key(namespace if resource.namespaced else None, metadata["name"])

    def _complete(self, wire: dict[str, Any], resource: Resource, key: str) -> None:
        metadata = wire["metadata"]
        for name in (*_SET_BY_THE_SERVER, "namespace"):
            metadata.pop(name, None)
        if resource.namespaced:
            metadata["namespace"] = key.partition("/")[0]
        metadata["annotations"] = {**(metadata.get("annotations") or {}), self._mark: self._controller}
        wire.update(apiVersion=resource.api_version, kind=resource.kind)
        if wire.get("status") == {}:  # as in what `kubectl create --dry-run` prints
            del wire["status"]
        if str(resource) == "secrets":
            fold_string_data(wire)

    def _warn_if_unwatched(self, resource: Resource, child: Object) -> None:
        informers = self._sightings.of_kind(resource)
        if resource not in self._unwatched and not any(each.scope.selects(child) for each in informers):
            self._unwatched.add(resource)
            remedy = (
                "make it match the selectors and namespaces"
                if informers
                else f'add owns(factory.informer("{resource}"))'
            )
            log.warning(
                f"no informer given to owns() holds this child, so drift stays and prune misses it: {remedy}",
                controller=self._controller,
                kind=child.kind,
                key=child.key,
            )

    # Finding

    def of(self, owner: Body, resource: ResourceLike | None) -> list[Object]:
        parent = as_object(owner)
        if not parent.uid:
            raise ValueError(f"the owner {parent.key} has no UID: pass it as the server returned it")
        kinds = None if resource is None else self._kinds_named(ResourceName.of(resource))
        found = []
        for cache in self._owned:
            if cache not in self._indexed:  # not sooner, so that a controller which never asks pays nothing
                cache.store.add_index(Index(_INDEX, _controller_uid))
                self._indexed.add(cache)
            found += cache.read().by_index(_INDEX, parent.uid)
        newest = {
            (group_kind(each), each.key): each
            for each in sorted(found, key=freshness)
            if (kinds is None or group_kind(each) in kinds) and parent.namespace in (None, each.namespace)
        }
        return [newest[place] for place in sorted(newest)]

    def _kinds_named(self, spelling: ResourceName) -> set[tuple[str, str]]:
        ranked = [
            (rank, each) for each in self._sightings.resources() if (rank := spelling.rank(each)) is not None
        ]
        best = min((rank for rank, _ in ranked), default=None)
        # A set may be joined by that kind later, and an informer may be waiting for its CRD.
        if (
            best is None
            and len(self._sightings.resources()) == len(self._owned)
            and self._sightings.informers() == self._owned
        ):
            raise ValueError(
                f'no informer given to owns() holds {spelling}: add owns(factory.informer("{spelling}"))'
            )
        return {(each.group, each.kind) for rank, each in ranked if rank == best}

    # Deleting

    async def prune(
        self, call: ApiCall, owner: Body, keep: Iterable[Body], resource: ResourceLike | None
    ) -> list[Object]:
        if isinstance(keep, Mapping | str) or not isinstance(keep, Iterable):
            raise TypeError("keep is a list of the children to keep, as ensure returned them or as bodies")
        parent, kept = as_object(owner), set()
        for each in list(keep):
            if isinstance(each, Object) and each.uid:
                kept.add((group_kind(each), each.key))
            else:
                kind, key = await self._locate(call, each, wire_dict(each), parent)
                kept.add(((kind.group, kind.kind), key))
        unwanted = [each for each in self.of(parent, resource) if (group_kind(each), each.key) not in kept]
        return [each for each in unwanted if not each.deleting and await self._delete(call, each, parent)]

    async def _delete(self, call: ApiCall, child: Object, owner: Object) -> bool:
        resource = await self._sightings.resolve(call, spelling_of(child, child.api_version, child.kind))
        is_marked = self._mark in child.annotations
        if not is_marked and not self._may_hide_the_mark(resource, child):
            return False

        async def act(current: Object | None) -> bool:
            if current is None or current.uid != child.uid or current.deleting:
                return False
            if _controller_uid(current) != owner.uid or self._mark not in current.annotations:
                with self._lock:
                    self._unmarked[child.uid] = True
                return False
            try:
                await verbs.delete(call, current, "Background", None, missing_ok=False, if_unchanged=True)
            except NotFound:
                return False
            except Conflict as error:
                raise guarded.Outdated(error) from None
            self._applied.forget(resource, child.key)
            return True

        seen = self._sightings.latest(resource, child.key)
        return await guarded.decide_and_write(call, resource, child.key, seen, act, read_first=not is_marked)

    def _may_hide_the_mark(self, resource: Resource, child: Object) -> bool:
        """A transform may drop annotations. The server is then asked, once for each child."""
        if not child.partial or all(
            each.scope.spec.transform is None for each in self._sightings.of_kind(resource)
        ):
            return False
        with self._lock:
            return child.uid not in self._unmarked or self._applied.get(resource, child.key) is not None


async def _check_take_over(call: ApiCall, child: Object, owner: Object, take_over: bool) -> None:
    if (holder := controller_of(child)) is not None:
        namesake = (holder.get("kind"), holder.get("name")) == (owner.kind, owner.name)
        why = f"it belongs to {'another ' * namesake}{holder.get('kind')} {holder.get('name')}"
        why += f" (UID {holder.get('uid')})" if namesake else ". Give each owner's child a name of its own"
    elif not take_over:
        why = "it exists and has no controller. Choose another name, delete it, or pass take_over=True"
    elif child.deleting:
        why = "it is being deleted"
    else:
        # To adopt for an owner that is gone would hand the object to the garbage collector.
        resource = await call.resolve(spelling_of(owner, owner.api_version, owner.kind))
        live = await guarded.read(call, resource, owner.key)
        if live is not None and live.uid == owner.uid and not live.deleting:
            return
        why = "that owner is gone or being deleted"
    raise NotOwned(
        f"{child.kind} {child.key} was not made a child of {owner.kind} {owner.key}: {why}", 409, "Conflict"
    )
