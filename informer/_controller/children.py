"""Children: making and finding the objects that an owner controls.

A cache only ever saves a request here. Each write is guarded by the state on which it was decided.

There is no lock. `owned` and `unwatched` are replaced whole, and a race costs only a repeated warning.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from informer._cache.catch_up import CatchUpRequest, Purpose
from informer._cache.index import Index
from informer._cache.shared_cache import AnyCache
from informer._client.api_call import ApiCall, fold_string_data
from informer._controller import guarded
from informer._controller.applied import AppliedByKey, Sightings, digest, freshness, owned_fields
from informer._controller.guarded import Authorship
from informer._controller.work import Work, current_work
from informer._model.body import (
    Body,
    adopt,
    as_object,
    check_owners_of_cluster_scoped,
    controller_of,
    spelling_of,
)
from informer._model.errors import NotOwned
from informer._model.object import Object, group_kind
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.validation import object_key, path_segment
from informer._runtime.log import log

_INDEX = "the UID of the controlling owner"
_SET_BY_THE_SERVER = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")


def child_mark(controller: str) -> str:
    """The annotation that `ensure` puts on a child, with the controller's name as its value. It is stored.

    Each controller has its own, so two that set different fields of one child do not fight over it.
    """
    return f"kube-informer/ensured-by-{hashlib.sha256(controller.encode()).hexdigest()[:8]}"


def controller_uid(obj: Object) -> str | None:
    return (controller_of(obj) or {}).get("uid")


class Children:
    def __init__(self, authorship: Authorship, running: Callable[[], list[Work]]) -> None:
        """`running` gives the controller's reconciles that are under way."""
        self._authorship = authorship
        self._controller = authorship.name
        self._running = running
        self.mark = child_mark(authorship.name)
        self.owned: list[AnyCache] = []
        self._indexed: set[AnyCache] = set()
        self.sightings = Sightings(lambda: self.owned)
        self.applied = AppliedByKey(self.sightings)
        self.unwatched: frozenset[Resource] = frozenset()  # kinds with a child that no informer holds
        authorship.writers.append(self)

    def add_cache(self, cache: AnyCache) -> None:
        self.owned = list(dict.fromkeys([*self.owned, cache]))

    def looks_after(self, child: Object, owner: Object) -> bool:
        """Whether this controller reconciles that owner, and an informer of its `owns` has that child."""
        return _has(self._authorship.cache, owner) and any(
            _has(each, child) for each in self.sightings.informers()
        )

    def has_ensured(self, resource: Resource, child: Object) -> bool:
        last = self.applied.get(resource, child.key, in_any_term=True)
        return last is not None and last.uid == child.uid

    def reconciles_of_caller(self) -> list[Work]:
        """A thread that a reconcile started has no context of ours, so it counts for all that are running."""
        work = current_work()
        return self._running() if work is None else [work]

    # Making

    async def ensure(self, call: ApiCall, body: Body, owner: Body, take_over: bool) -> Object:
        self._authorship.require_a_name("ensure")
        parent = as_object(owner)
        wire = adopt(body, parent)
        resource, key = await self.locate(call, body, wire, parent)
        self._complete(wire, resource, key)
        wanted, place = digest(wire), ((resource.group, resource.kind), key)
        reconciles = self.reconciles_of_caller()
        for work in reconciles:  # before the apply: a child is wanted even if the apply fails
            work.ensured.setdefault(place, None)

        async def act(current: Object | None) -> Object:
            if current is not None and controller_uid(current) != parent.uid:
                await _check_take_over(call, current, parent, take_over)
            elif (
                current
                and (last := self.applied.get(resource, key))
                and last.would_change_nothing(wanted, current)
            ):
                return current
            if current and any(each.has_ensured(resource, current) for each in self.namesakes()):
                raise self._authorship.clash(f"erase each other's fields of {resource.kind} {key}")
            self.applied.forget(resource, key)  # the apply may take effect and yet fail
            child = await guarded.apply(call, resource, key, current, wire, self._controller)
            self.applied.note(resource, wanted, child, owned_fields(call.written_metadata, self._controller))
            return child

        seen = self.sightings.latest(resource, key)
        if seen is None:
            read_first = resource in self.unwatched and self.applied.get(resource, key) is not None
        else:  # only the server's word is good enough for a refusal
            read_first = controller_uid(seen) != parent.uid
        child = await guarded.decide_and_write(call, resource, key, seen, act, read_first=read_first)
        if child is not seen:
            self._warn_if_unwatched(resource, child)
        if len(reconciles) == 1:
            reconciles[0].ensured[place] = child
        return child

    def namesakes(self) -> list[Children]:
        return self._authorship.namesakes(Children)

    async def locate(
        self, call: ApiCall, body: Body, wire: dict[str, Any], owner: Object
    ) -> tuple[Resource, str]:
        metadata = wire["metadata"]
        if not metadata.get("name"):
            raise ValueError(
                "a child needs metadata.name, by which it is found again: derive one from its owner's"
            )
        path_segment(metadata["name"], "name")
        resource = await self.sightings.resolve(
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
        metadata["annotations"] = {**(metadata.get("annotations") or {}), self.mark: self._controller}
        wire.update(apiVersion=resource.api_version, kind=resource.kind)
        if wire.get("status") == {}:  # as in what `kubectl create --dry-run` prints
            del wire["status"]
        if str(resource) == "secrets":
            fold_string_data(wire)

    def _warn_if_unwatched(self, resource: Resource, child: Object) -> None:
        if resource not in self.unwatched and (remedy := self.remedy_if_unwatched(resource, child)):
            self.unwatched |= {resource}
            log.warning(
                "no informer given to owns() holds this child, so a change to it causes no reconcile: "
                + remedy,
                controller=self._controller,
                kind=child.kind,
                key=child.key,
            )

    def remedy_if_unwatched(self, resource: Resource, child: Object | None = None) -> str | None:
        """None if the informers of `owns` hold that child, or with no child that kind, or may be about to."""
        informers = self.sightings.of_kind(resource)
        if any(child is None or each.scope.selects(child) for each in informers):
            return None
        request = CatchUpRequest(Purpose.FAILED_WRITE, resource, None if child is None else child.namespace)
        if any(each.may_gain(request) for each in self.owned):
            return None
        if informers:
            return "make the child match the selectors and namespaces of its informer"
        return f'add owns(factory.informer("{resource}"))'

    # Finding

    def of(self, owner: Body, resource: ResourceLike | None) -> list[Object]:
        parent = as_object(owner)
        if not parent.uid:
            raise ValueError(f"the owner {parent.key} has no UID: pass it as the server returned it")
        kinds = None if resource is None else self._kinds_named(ResourceName.of(resource))
        self._check_covers(parent.namespace or "", kinds)
        found = []
        for cache in self.owned:
            store = cache.read()
            if cache not in self._indexed:  # not sooner, so that a controller which never asks pays nothing
                store.add_index(Index(_INDEX, controller_uid))
                self._indexed.add(cache)
            found += store.by_index(_INDEX, parent.uid)
        newest = {
            (group_kind(each), each.key): each
            for each in sorted(found, key=freshness)
            if (kinds is None or group_kind(each) in kinds) and parent.namespace in (None, each.namespace)
        }
        return [newest[place] for place in sorted(newest)]

    def _check_covers(self, namespace: str, kinds: set[tuple[str, str]] | None) -> None:
        """An owner must not seem to have no children just because no informer could hold them."""
        if not self.owned:
            missing = ", ".join(sorted(map(str, self.unwatched))) or "any kind of child"
            raise ValueError(f"no informer of {missing} was given to owns(): add owns(factory.informer(...))")
        informers = [
            each
            for each in self.sightings.informers()
            if kinds is None or ((kind := each.scope.kind.resource) and (kind.group, kind.kind) in kinds)
        ]
        covering = [each for each in informers if each.scope.spec.covers(namespace)]
        for each in covering or informers:
            if not covering or each in self.owned:  # a set may go on without one of its kinds
                each.read(namespace or None)

    def _kinds_named(self, spelling: ResourceName) -> set[tuple[str, str]]:
        ranked = [
            (rank, each) for each in self.sightings.resources() if (rank := spelling.rank(each)) is not None
        ]
        best = min((rank for rank, _ in ranked), default=None)
        # A set may be joined by that kind later, and an informer may be waiting for its CRD.
        if (
            best is None
            and len(self.sightings.resources()) == len(self.owned)
            and self.sightings.informers() == self.owned
        ):
            raise ValueError(
                f'no informer given to owns() holds {spelling}: add owns(factory.informer("{spelling}"))'
            )
        return {(each.group, each.kind) for rank, each in ranked if rank == best}


def _has(cache: AnyCache, obj: Object) -> bool:
    cached = cache.store.get(obj.key)
    return cached is not None and cached.uid == obj.uid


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
