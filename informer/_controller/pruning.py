"""Pruner: deletes the children that a controller made, and no longer wants.

Inside a reconcile, `prune` only chooses the children, and leaves a PendingPrune in the reconcile's Work. The
Reconciler runs that once `reconcile` has returned, when all that the reconcile ensured is known. Each delete
is guarded by the state on which it was decided.

_lock guards _unmarked.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping

from cachetools import LRUCache

from informer._client import verbs
from informer._client.api_call import ApiCall
from informer._client.rest_client import RestClient
from informer._controller import guarded
from informer._controller.children import Children, controller_uid
from informer._controller.guarded import Authorship
from informer._controller.work import PendingPrune, Place, Work, current_work
from informer._model.body import Body, as_object, spelling_of, wire_dict
from informer._model.errors import ApiError, Conflict, NotFound
from informer._model.object import Object, group_kind
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._runtime import fork
from informer._runtime.waiting import on_event_loop
from informer._transport.channel import AsyncChannel, BlockingChannel


class Pruner:
    def __init__(self, authorship: Authorship, children: Children, client: RestClient) -> None:
        self._authorship = authorship
        self._children = children
        self._client = client
        self._lock = fork.lock()
        # The UIDs of the children that the server has shown without our mark.
        self._unmarked: LRUCache[str, bool] = LRUCache(10_000)

    async def prune(
        self, call: ApiCall, owner: Body, keep: Iterable[Body], resource: ResourceLike | None, now: bool
    ) -> list[Object]:
        self._authorship.require_a_name("prune")
        parent = as_object(owner)
        kept = await self._places_of(call, keep, parent)
        candidates = [each for each in self._children.of(parent, resource) if _place_of(each) not in kept]
        reconciles = self._children.reconciles_of_caller()
        self._check_all_are_visible(parent, resource, [*kept.values()], reconciles)
        unwanted = [
            each for each in _not_ensured(candidates, reconciles) if await self._is_ours(call, each, parent)
        ]
        if any(each.looks_after(child, parent) for child in unwanted for each in self._children.namesakes()):
            raise self._authorship.clash(f"delete each other's children of {parent.kind} {parent.key}")
        work = None if now else _reconcile_to_wait_for(parent, reconciles)
        if work is None:
            return await self._delete_all(call, unwanted, parent)

        async def take_effect() -> None:
            self._check_all_are_visible(parent, resource, [], [work])
            if still_unwanted := _not_ensured(unwanted, [work]):
                later = self._client.call(AsyncChannel if on_event_loop() else BlockingChannel)
                await self._delete_all(later, still_unwanted, parent)

        work.pending_prunes.append(PendingPrune(lambda: _not_ensured(unwanted, [work]), take_effect))
        return list(unwanted)

    async def _places_of(
        self, call: ApiCall, keep: Iterable[Body], owner: Object
    ) -> dict[Place, Object | None]:
        if isinstance(keep, Mapping | str) or not isinstance(keep, Iterable):
            raise TypeError("keep is a list of the children to keep, as ensure returned them or as bodies")
        kept: dict[Place, Object | None] = {}
        for each in list(keep):
            if isinstance(each, Object) and each.uid:
                kept[_place_of(each)] = each
            else:
                kind, key = await self._children.locate(call, each, wire_dict(each), owner)
                kept[(kind.group, kind.kind), key] = None
        return kept

    def _check_all_are_visible(
        self,
        owner: Object,
        resource: ResourceLike | None,
        kept: list[Object | None],
        reconciles: list[Work],
    ) -> None:
        """`prune` finds children in the informers of `owns`, so it would never delete one that those lack."""
        for kind in self._children.unwatched:
            if resource is not None and ResourceName.of(resource).rank(kind) is None:
                continue
            children: list[Object | None] = [
                each
                for each in (*kept, *(child for work in reconciles for child in list(work.ensured.values())))
                if each and group_kind(each) == (kind.group, kind.kind) and controller_uid(each) == owner.uid
            ]
            for child in children or [None]:
                if remedy := self._children.remedy_if_unwatched(kind, child):
                    raise ValueError(
                        f"this controller ensures {kind} that no informer given to owns() holds, so prune "
                        f"would never delete them: {remedy}"
                    )

    async def _is_ours(self, call: ApiCall, child: Object, owner: Object) -> bool:
        """Whether this controller's `ensure` made that child, and its deletion has not begun."""
        if child.deleting or self._children.mark in child.annotations:
            return not child.deleting
        resource = await self._resource_of(call, child)
        if not self._may_hide_the_mark(resource, child):
            return False
        live = await guarded.read(call, resource, child.key)
        if live is not None and live.uid == child.uid and self._is_marked_child(live, owner):
            return True
        with self._lock:
            self._unmarked[child.uid] = True
        return False

    def _is_marked_child(self, obj: Object, owner: Object) -> bool:
        return controller_uid(obj) == owner.uid and self._children.mark in obj.annotations

    async def _resource_of(self, call: ApiCall, child: Object) -> Resource:
        return await self._children.sightings.resolve(call, spelling_of(child, child.api_version, child.kind))

    async def _delete_all(self, call: ApiCall, children: list[Object], owner: Object) -> list[Object]:
        """One child that may not be deleted must not keep the others alive, so a refusal is raised last."""
        deleted, refusals = [], []
        for child in children:
            try:
                if await self._delete(call, child, owner):
                    deleted.append(child)
            except ApiError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]
        return deleted

    async def _delete(self, call: ApiCall, child: Object, owner: Object) -> bool:
        resource = await self._resource_of(call, child)

        async def act(current: Object | None) -> bool:
            if current is None or current.uid != child.uid or current.deleting:
                return False
            if not self._is_marked_child(current, owner):
                return False
            self._children.applied.forget(resource, child.key)  # the delete may take effect and yet fail
            try:
                await verbs.delete(call, current, "Background", None, missing_ok=False, if_unchanged=True)
            except NotFound:
                return False
            except Conflict as error:
                raise guarded.Outdated(error) from None
            return True

        seen = self._children.sightings.latest(resource, child.key)
        read_first = self._children.mark not in child.annotations
        return await guarded.decide_and_write(call, resource, child.key, seen, act, read_first=read_first)

    def _may_hide_the_mark(self, resource: Resource, child: Object) -> bool:
        """A transform may drop annotations. The server is then asked, once for each child."""
        if not child.partial or all(
            each.scope.spec.transform is None for each in self._children.sightings.of_kind(resource)
        ):
            return False
        with self._lock:
            return (
                child.uid not in self._unmarked or self._children.applied.get(resource, child.key) is not None
            )


def _place_of(child: Object) -> Place:
    return group_kind(child), child.key


def _not_ensured(children: list[Object], reconciles: list[Work]) -> list[Object]:
    return [each for each in children if not any(_place_of(each) in work.ensured for work in reconciles)]


def _reconcile_to_wait_for(owner: Object, reconciles: list[Work]) -> Work | None:
    """The reconcile from which `prune` was called, if any."""
    if current_work() is None:
        # The caller may be a thread that the owner's reconcile started. The main thread is no such thread.
        # Nor is a task on an event loop, since a task of the reconcile would have inherited its Work.
        if threading.current_thread() is threading.main_thread() or on_event_loop():
            return None
        reconciles = [work for work in reconciles if work.object is not None and work.object.uid == owner.uid]
    return next((work for work in reconciles if work.is_reconciling), None)
