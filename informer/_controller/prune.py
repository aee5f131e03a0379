"""Deleting children: `Controller.prune`, and the clean-up when an owner is deleted.

`prune` deletes the children that are no longer wanted:

1. It chooses the cached children that have this controller's annotation, and were neither kept nor ensured.
2. Inside a reconcile, it leaves a PendingPrune in the Work, which is the record of that reconcile. The
   deletes are made after `reconcile` has returned, so a child that the reconcile ensures later is spared.
   Elsewhere the deletes are made at once.

Kubernetes does not delete the children that name their owner by a label (see _model/owner_label.py). So
`delete_labelled` does, just before the owner's finalizer is removed.

Every delete carries preconditions (see _client/guarded.py), so a stale cache cannot cause a wrong delete.

Pruner._lock guards its _unmarked.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress

from cachetools import LRUCache

from informer._cache.shared_cache import SharedCache
from informer._client import guarded, rights, verbs
from informer._client.api_call import ApiCall, Outdated
from informer._client.client import RestClient
from informer._controller.applied import FieldManager
from informer._controller.children import Children, place_of
from informer._controller.recreate import CRD, NAMESPACE
from informer._controller.work import PendingPrune, Place, Work, current_work
from informer._informers.one_kind import OneKind
from informer._model.body import Body, as_object, check_cluster, spelling_of, wire_dict
from informer._model.errors import ApiError, Conflict, Forbidden, NotFound, UnknownResource
from informer._model.object import Object, group_kind
from informer._model.owner_label import OWNER_LABEL, controller_uid, labelled_owner
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.selectors import Selection
from informer._runtime import fork
from informer._runtime.waiting import on_event_loop
from informer._transport.channel import AsyncChannel, BlockingChannel


class Pruner:
    """Deletes the children that one controller has made and no longer wants."""

    def __init__(self, manager: FieldManager, children: Children, client: RestClient) -> None:
        self._manager = manager
        self._children = children
        self._client = client
        self._lock = fork.lock()
        # The UIDs of children that were read from the server, and turned out not to have our annotation.
        self._unmarked: LRUCache[str, bool] = LRUCache(10_000)

    async def prune(
        self, call: ApiCall, owner: Body, keep: Iterable[Body], resource: ResourceLike | None, now: bool
    ) -> list[Object]:
        self._manager.require_explicit_name("prune")
        check_cluster(owner, call.cluster)
        parent = as_object(owner)
        kept = await self._places_of(call, keep, parent)
        candidates = [each for each in self._children.of(parent, resource) if place_of(each) not in kept]
        self._note_rights(call, resource)
        reconciles = self._children.reconciles_of_caller()
        self._check_all_are_watched(parent, resource, [*kept.values()], reconciles)
        unwanted = [
            each for each in _not_ensured(candidates, reconciles) if await self._is_ours(call, each, parent)
        ]
        others = self._manager.writers_with_same_name(Children) if unwanted else []
        if any(each.manages(child, parent) for child in unwanted for each in others):
            raise self._manager.same_name_error(f"delete each other's children of {parent.kind} {parent.key}")

        async def check_nothing_wanted_is_inside(going: list[Object], call: ApiCall) -> None:
            ensured = [place for work in reconciles for place in list(work.ensured)]
            await _check_none_contains(call, going, [*kept, *ensured])

        await check_nothing_wanted_is_inside(unwanted, call)
        work = None if now else _reconcile_to_wait_for(parent, reconciles)
        if work is None:
            return await self._delete_all(call, unwanted, parent)

        async def take_effect() -> None:
            self._check_all_are_watched(parent, resource, [], [work])
            if still_unwanted := _not_ensured(unwanted, [work]):
                later = self._client.call(AsyncChannel if on_event_loop() else BlockingChannel)
                await check_nothing_wanted_is_inside(still_unwanted, later)
                await self._delete_all(later, still_unwanted, parent)

        work.pending_prunes.append(PendingPrune(lambda: _not_ensured(unwanted, [work]), take_effect))
        return list(unwanted)

    def _note_rights(self, call: ApiCall, resource: ResourceLike | None) -> None:
        """Record the rights for each kind that `prune` covers, even if no child of that kind is unwanted."""
        reader = self._children.reader
        if resource is None:
            kinds = [each.scope.kind.best_name for each in reader.informers()]
        else:
            spelling = ResourceName.of(resource)
            kinds = [*spelling.best_matches(reader.resources())] or [spelling]
        for kind in kinds:
            call.rights.note(rights.PRUNE, kind)

    async def delete_labelled(self, call: ApiCall, owner: Object, *, is_sole_purpose: bool) -> None:
        """Delete the children that this controller made outside the namespace of `owner`.

        They are listed from the server. A cache could lack a child whose create got no reply, or whose labels
        somebody has edited, and nothing would delete that child later. To spare other controllers these
        lists, a kind is listed only if it is known to have such children, or with `is_sole_purpose`, which
        says that the controller has its finalizer for nothing else.
        """
        if owner.namespace is None:
            return
        children = self._children
        found: dict[Place, Object] = {}
        for informer in children.reader.informers():
            resource = informer.scope.kind.resource
            if resource and (
                children.has_labelled(resource) or (is_sole_purpose and informer in children.caches)
            ):
                found |= {
                    place_of(each): each for each in await _list_labelled(call, informer, resource, owner)
                }
        ours = [
            each for each in found.values() if labelled_owner(each) and self._is_marked_child(each, owner)
        ]
        await self._delete_all(call, ours, owner, are_from_server=True)

    async def _places_of(
        self, call: ApiCall, keep: Iterable[Body], owner: Object
    ) -> dict[Place, Object | None]:
        """Map the kind and key of each child in `keep` to its Object, or to None if only a body was given."""
        if isinstance(keep, Mapping | str) or not isinstance(keep, Iterable):
            raise TypeError("keep is a list of the children to keep, as ensure returned them or as bodies")
        kept: dict[Place, Object | None] = {}
        for each in list(keep):
            check_cluster(each, call.cluster)
            if isinstance(each, Object) and each.uid:
                kept[place_of(each)] = each
            else:
                resource, key = await self._children.locate(call, each, wire_dict(each), owner)
                kept[(resource.group, resource.kind), key] = None
        return kept

    def _check_all_are_watched(
        self,
        owner: Object,
        resource: ResourceLike | None,
        kept: list[Object | None],
        reconciles: list[Work],
    ) -> None:
        """Raise if the controller makes children that no informer given to owns() watches.

        `prune` finds children only in those informers, so it would silently never delete such a child.
        """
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
        """Whether this controller's `ensure` made the cached `child`, and its deletion has not begun."""
        if child.deleting or self._children.mark in child.annotations:
            return not child.deleting
        resource = await self._resource_of(call, child)
        if not self._cache_may_hide_mark(resource, child):
            return False
        live = await call.find(resource, child.key)
        if live is not None and live.uid == child.uid and self._is_marked_child(live, owner):
            return True
        with self._lock:
            self._unmarked[child.uid] = True
        return False

    def _cache_may_hide_mark(self, resource: Resource, child: Object) -> bool:
        """Whether `child` may have the annotation of `ensure` on the server, though the cached copy lacks it.

        That can happen if an informer's transform drops annotations. The answer is False if an earlier read
        from the server showed no annotation either, unless we have a record of applying to the child.
        """
        informers = self._children.reader.informers_of(resource)
        if not child.partial or all(each.scope.spec.transform is None for each in informers):
            return False
        with self._lock:
            is_known_unmarked = child.uid in self._unmarked
        return not is_known_unmarked or self._children.history.get(resource, child.key) is not None

    def _is_marked_child(self, obj: Object, owner: Object) -> bool:
        return controller_uid(obj) == owner.uid and self._children.mark in obj.annotations

    async def _resource_of(self, call: ApiCall, child: Object) -> Resource:
        return await self._children.reader.resolve(call, spelling_of(child, child.api_version, child.kind))

    async def _delete_all(
        self, call: ApiCall, children: list[Object], owner: Object, *, are_from_server: bool = False
    ) -> list[Object]:
        """Delete `children`, and return those that were deleted.

        If the server refuses a delete, the other children are still deleted before that error is raised.
        """
        deleted, refusals = [], []
        for child in children:
            try:
                if await self._delete(call, child, owner, are_from_server):
                    deleted.append(child)
            except ApiError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]
        return deleted

    async def _delete(self, call: ApiCall, child: Object, owner: Object, is_from_server: bool) -> bool:
        """Delete `child` if it still belongs to `owner` and to this controller. Return whether we did."""
        resource = await self._resource_of(call, child)

        async def write(current: Object | None) -> bool:
            if current is None or current.uid != child.uid or current.deleting:
                return False
            if not self._is_marked_child(current, owner):
                return False
            # Forget the last apply first, because the delete may remove the child and still raise.
            self._children.history.forget(resource, child.key)
            try:
                await verbs.delete(call, current, "Background", None, missing_ok=False, if_unchanged=True)
            except NotFound:
                return False
            except Conflict as error:
                raise Outdated(error) from None
            return True

        seen = child if is_from_server else self._children.reader.latest(resource, child.key)
        read_first = self._children.mark not in child.annotations
        return await guarded.decide_and_write(call, resource, child.key, seen, write, read_first=read_first)


async def _list_labelled(
    call: ApiCall, informer: SharedCache[OneKind], resource: Resource, owner: Object
) -> list[Object]:
    """List the metadata of the objects that have the label of `owner`, in the namespaces of `informer`."""

    async def list_in(namespaces: Iterable[str] | None) -> list[Object]:
        others = None if namespaces is None else [each for each in namespaces if each != owner.namespace]
        if others == []:
            return []
        selection = Selection.of(others, {OWNER_LABEL: owner.uid}, None)
        return await call.list(call.reader(resource, metadata_only=True), selection)

    try:
        return await list_in(informer.scope.spec.selection.namespaces)
    except NotFound:  # The kind has been uninstalled, and its objects have gone with it.
        return []
    except Forbidden:
        if informer.scope.spec.namespace_labels is None:
            raise
        # The account may have its rights only in the namespaces that the informer selects.
        return await list_in(str(each) for each in informer.members)


async def _check_none_contains(call: ApiCall, going: list[Object], wanted: list[Place]) -> None:
    """Raise if a Namespace or a CRD in `going` would take a child at one of the `wanted` places with it."""
    for container in going:
        inside = []
        if group_kind(container) == NAMESPACE:
            inside = [(kind, key) for kind, key in wanted if key.startswith(f"{container.name}/")]
        elif group_kind(container) == CRD:
            # The cached CRD may have only its metadata, so discovery is asked which kind it defines.
            with suppress(UnknownResource):
                defined = await call.resolve(ResourceName.of(container.name))
                inside = [(kind, key) for kind, key in wanted if kind == (defined.group, defined.kind)]
        for (_, kind_name), key in inside:
            raise ValueError(
                f"prune deleted nothing, because deleting {container.kind} {container.name} would destroy "
                f"{kind_name} {key}, which is still wanted: keep both, or neither"
            )


def _reconcile_to_wait_for(owner: Object, reconciles: list[Work]) -> Work | None:
    """Return the reconcile from which `prune` was called, or None if it was called from elsewhere."""
    if current_work() is None:
        # The caller's context names no reconcile, but the caller may be a thread that the owner's reconcile
        # started. The main thread cannot be such a thread. An asyncio task cannot either, because a task
        # inherits the context of the reconcile that starts it.
        if threading.current_thread() is threading.main_thread() or on_event_loop():
            return None
        reconciles = [work for work in reconciles if work.object is not None and work.object.uid == owner.uid]
    return next((work for work in reconciles if work.is_reconciling), None)


def _not_ensured(children: list[Object], reconciles: list[Work]) -> list[Object]:
    return [each for each in children if not any(place_of(each) in work.ensured for work in reconciles)]
