"""The children of a controller's objects: `Controller.ensure`, `children` and `prune`.

A child is an object whose controlling owner reference points to the owner.

`ensure` makes a child match a body:

1. It adds the owner reference to the body, and an annotation which says that this controller made the child.
2. It refuses to touch an existing object that the owner does not control.
3. It applies the body, unless the ApplyHistory shows that nothing would change.

`prune` deletes the children that are no longer wanted:

1. It chooses the cached children that have this controller's annotation, and were neither kept nor ensured.
2. Inside a reconcile, it leaves a PendingPrune in the Work, which is the record of that reconcile. The
   deletes are made after `reconcile` has returned, so a child that the reconcile ensures later is spared.
   Elsewhere the deletes are made at once.

Every write carries preconditions (see _client/guarded.py), so a stale cache cannot cause a wrong write.

Pruner._lock guards its _unmarked. Children has no lock. Its `caches` and `unwatched` are replaced and never
changed in place, and a race costs only a repeated warning.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cachetools import LRUCache

from informer._cache.catch_up import CatchUpRequest, Purpose
from informer._cache.index import Index
from informer._cache.shared_cache import AnyCache
from informer._client import guarded, verbs
from informer._client.api_call import ApiCall, Outdated
from informer._client.client import RestClient
from informer._controller.applied import (
    ApplyHistory,
    CacheReader,
    FieldManager,
    digest,
    freshness,
    owned_fields,
)
from informer._controller.work import PendingPrune, Place, Work, current_work
from informer._model.body import (
    Body,
    adopt,
    as_object,
    check_owners_of_cluster_scoped,
    controller_of,
    spelling_of,
    wire_dict,
)
from informer._model.errors import ApiError, Conflict, NotFound, NotOwned
from informer._model.object import Object, group_kind
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.validation import object_key, path_segment
from informer._runtime import fork
from informer._runtime.log import log
from informer._runtime.waiting import on_event_loop
from informer._transport.channel import AsyncChannel, BlockingChannel

_INDEX = "the UID of the controlling owner"
_SET_BY_THE_SERVER = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")


class Children:
    """Makes and finds the children of one controller."""

    def __init__(self, manager: FieldManager, running: Callable[[], list[Work]]) -> None:
        """`running` returns the controller's reconciles that are in progress."""
        self._manager = manager
        self._running = running
        # The annotation that `ensure` puts on each child. Its name is a stored format. Each controller has
        # its own annotation, so that two controllers can set different fields of one child.
        self.mark = f"kube-informer/ensured-by-{hashlib.sha256(manager.name.encode()).hexdigest()[:8]}"
        self.caches: list[AnyCache] = []  # The caches of the informers that were given to owns().
        self._indexed: set[AnyCache] = set()
        self.reader = CacheReader(lambda: self.caches)
        self.history = ApplyHistory(self.reader)
        # The resources for which `ensure` has made a child that no informer given to owns() watches.
        self.unwatched: frozenset[Resource] = frozenset()
        manager.writers.append(self)

    def add_cache(self, cache: AnyCache) -> None:
        self.caches = list(dict.fromkeys([*self.caches, cache]))

    def manages(self, child: Object, owner: Object) -> bool:
        """Whether this controller reconciles `owner`, and has `child` in an informer given to owns()."""
        return _is_cached_in(self._manager.cache, owner) and any(
            _is_cached_in(each, child) for each in self.reader.informers()
        )

    def reconciles_of_caller(self) -> list[Work]:
        """Return the reconciles to which the calling code may belong.

        A thread that a reconcile has started does not inherit the reconcile's context. Such a thread could
        belong to any running reconcile, so all of them are returned.
        """
        work = current_work()
        return self._running() if work is None else [work]

    # Making a child

    async def ensure(self, call: ApiCall, body: Body, owner: Body, take_over: bool) -> Object:
        manager = self._manager
        manager.require_explicit_name("ensure")
        parent = as_object(owner)
        wire = adopt(body, parent)
        resource, key = await self.locate(call, body, wire, parent)
        self._complete(wire, resource, key)
        wanted, place = digest(wire), ((resource.group, resource.kind), key)
        reconciles = self.reconciles_of_caller()
        # Record the child as wanted before applying, so that `prune` spares it even if the apply fails.
        for work in reconciles:
            work.ensured.setdefault(place, None)

        async def write(current: Object | None) -> Object:
            if current is not None:
                if _controller_uid(current) != parent.uid:
                    await _check_take_over(call, current, parent, take_over)
                elif (last := self.history.get(resource, key)) and last.would_change_nothing(wanted, current):
                    return current
                others = manager.writers_with_same_name(Children)
                if any(each.history.has_applied_to(resource, current) for each in others):
                    raise manager.same_name_error(f"erase each other's fields of {resource.kind} {key}")
            # Forget the last apply first, because the new apply may change the child and still raise.
            self.history.forget(resource, key)
            child = await guarded.apply(call, resource, key, current, wire, manager.name)
            self.history.record(resource, wanted, child, owned_fields(call.written_metadata, manager.name))
            return child

        seen = self.reader.latest(resource, key)
        if seen is None:
            # No cache shows the child. If we applied it earlier and no informer watches it, it probably still
            # exists, so read it from the server first.
            read_first = resource in self.unwatched and self.history.get(resource, key) is not None
        else:
            # If the cache shows another owner, it may be stale. Ask the server before raising NotOwned.
            read_first = _controller_uid(seen) != parent.uid
        child = await guarded.decide_and_write(call, resource, key, seen, write, read_first=read_first)
        if child is not seen:
            self._warn_if_unwatched(resource, child)
        if len(reconciles) == 1:
            reconciles[0].ensured[place] = child
        return child

    async def locate(
        self, call: ApiCall, body: Body, wire: dict[str, Any], owner: Object
    ) -> tuple[Resource, str]:
        """Return the resource and the key of the child that `body` describes. `wire` is `body` as a dict."""
        metadata = wire["metadata"]
        if not metadata.get("name"):
            raise ValueError(
                "a child needs metadata.name, by which it is found again: derive one from its owner's"
            )
        path_segment(metadata["name"], "name")
        resource = await self.reader.resolve(
            call, spelling_of(body, wire.get("apiVersion"), wire.get("kind"))
        )
        if not resource.namespaced and owner.namespace is not None:
            check_owners_of_cluster_scoped(metadata)
        namespace = metadata.get("namespace") or owner.namespace or call.namespace
        return resource, object_key(namespace if resource.namespaced else None, metadata["name"])

    def _complete(self, wire: dict[str, Any], resource: Resource, key: str) -> None:
        """Edit `wire` into the exact body to apply: add our annotation, and drop what the server sets."""
        metadata = wire["metadata"]
        for name in (*_SET_BY_THE_SERVER, "namespace"):
            metadata.pop(name, None)
        if resource.namespaced:
            metadata["namespace"] = key.partition("/")[0]
        metadata["annotations"] = {**(metadata.get("annotations") or {}), self.mark: self._manager.name}
        wire.update(apiVersion=resource.api_version, kind=resource.kind)
        if wire.get("status") == {}:  # Manifests printed by `kubectl create --dry-run` have an empty status.
            del wire["status"]
        if str(resource) == "secrets":
            verbs.fold_string_data(wire)

    def _warn_if_unwatched(self, resource: Resource, child: Object) -> None:
        if resource not in self.unwatched and (remedy := self.remedy_if_unwatched(resource, child)):
            self.unwatched |= {resource}
            log.warning(
                "no informer given to owns() holds this child, so a change to it causes no reconcile: "
                + remedy,
                controller=self._manager.name,
                kind=child.kind,
                key=child.key,
            )

    def remedy_if_unwatched(self, resource: Resource, child: Object | None = None) -> str | None:
        """If no informer given to owns() would cache `child`, return advice for the user. Otherwise None.

        Without a `child`, any informer of `resource` is enough. The result is also None if an informer may
        yet begin to watch the resource or the child's namespace.
        """
        informers = self.reader.informers_of(resource)
        if any(child is None or each.scope.selects(child) for each in informers):
            return None
        request = CatchUpRequest(Purpose.FAILED_WRITE, resource, None if child is None else child.namespace)
        if any(each.may_gain(request) for each in self.caches):
            return None
        if informers:
            return "make the child match the selectors and namespaces of its informer"
        return f'add owns(factory.informer("{resource}"))'

    # Finding children

    def of(self, owner: Body, resource: ResourceLike | None) -> list[Object]:
        """Return the cached children of `owner`, of one resource or of all, sorted by kind and key."""
        parent = as_object(owner)
        if not parent.uid:
            raise ValueError(f"the owner {parent.key} has no UID: pass it as the server returned it")
        kinds = None if resource is None else self._kinds_named(ResourceName.of(resource))
        self._check_covers(parent.namespace or "", kinds)
        found = []
        for cache in self.caches:
            store = cache.read()
            # The index is added at first use, so a controller that never looks for children does not pay for
            # it.
            if cache not in self._indexed:
                store.add_index(Index(_INDEX, _controller_uid))
                self._indexed.add(cache)
            found += store.by_index(_INDEX, parent.uid)
        newest = {
            _place_of(each): each
            for each in sorted(found, key=freshness)
            if (kinds is None or group_kind(each) in kinds) and parent.namespace in (None, each.namespace)
        }
        return [newest[place] for place in sorted(newest)]

    def _check_covers(self, namespace: str, kinds: set[tuple[str, str]] | None) -> None:
        """Raise if no informer given to owns() can be read for `namespace`.

        Without this check, an owner in that namespace would wrongly seem to have no children.
        """
        if not self.caches:
            missing = ", ".join(sorted(map(str, self.unwatched))) or "any kind of child"
            raise ValueError(f"no informer of {missing} was given to owns(): add owns(factory.informer(...))")
        informers = [
            each
            for each in self.reader.informers()
            if kinds is None or ((kind := each.scope.kind.resource) and (kind.group, kind.kind) in kinds)
        ]
        covering = [each for each in informers if each.scope.spec.covers(namespace)]
        for each in covering or informers:
            # read() raises if the informer cannot answer for the namespace. An informer that covers the
            # namespace is not asked if it was given to owns() only as part of an InformerSet, because an
            # InformerSet may skip a kind whose informer fails.
            if not covering or each in self.caches:
                each.read(namespace or None)

    def _kinds_named(self, spelling: ResourceName) -> set[tuple[str, str]]:
        """Return the group and kind of each resource given to owns() that matches the name in `spelling`."""
        resources = self.reader.resources()
        matches = spelling.best_matches(resources)
        # Having no match is an error only if the watched kinds can no longer change. An InformerSet may gain
        # the kind later, and an informer may still be waiting for its CRD.
        if not matches and len(resources) == len(self.caches) and self.reader.informers() == self.caches:
            raise ValueError(
                f'no informer given to owns() holds {spelling}: add owns(factory.informer("{spelling}"))'
            )
        return {(each.group, each.kind) for each in matches}


async def _check_take_over(call: ApiCall, child: Object, owner: Object, take_over: bool) -> None:
    """Raise NotOwned unless `owner` may adopt `child`, an existing object that `owner` does not control."""
    if (holder := controller_of(child)) is not None:
        same_name = (holder.get("kind"), holder.get("name")) == (owner.kind, owner.name)
        why = f"it belongs to {'another ' * same_name}{holder.get('kind')} {holder.get('name')}"
        why += f" (UID {holder.get('uid')})" if same_name else ". Give each owner's child a name of its own"
    elif not take_over:
        why = "it exists and has no controller. Choose another name, delete it, or pass take_over=True"
    elif child.deleting:
        why = "it is being deleted"
    else:
        # Check that the owner still exists. Otherwise the garbage collector would delete the adopted child.
        live = await guarded.read_again(call, owner)
        if live is not None and not live.deleting:
            return
        why = "that owner is gone or being deleted"
    raise NotOwned(
        f"{child.kind} {child.key} was not made a child of {owner.kind} {owner.key}: {why}", 409, "Conflict"
    )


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
        parent = as_object(owner)
        kept = await self._places_of(call, keep, parent)
        candidates = [each for each in self._children.of(parent, resource) if _place_of(each) not in kept]
        reconciles = self._children.reconciles_of_caller()
        self._check_all_are_watched(parent, resource, [*kept.values()], reconciles)
        unwanted = [
            each for each in _not_ensured(candidates, reconciles) if await self._is_ours(call, each, parent)
        ]
        others = self._manager.writers_with_same_name(Children) if unwanted else []
        if any(each.manages(child, parent) for child in unwanted for each in others):
            raise self._manager.same_name_error(f"delete each other's children of {parent.kind} {parent.key}")
        work = None if now else _reconcile_to_wait_for(parent, reconciles)
        if work is None:
            return await self._delete_all(call, unwanted, parent)

        async def take_effect() -> None:
            self._check_all_are_watched(parent, resource, [], [work])
            if still_unwanted := _not_ensured(unwanted, [work]):
                later = self._client.call(AsyncChannel if on_event_loop() else BlockingChannel)
                await self._delete_all(later, still_unwanted, parent)

        work.pending_prunes.append(PendingPrune(lambda: _not_ensured(unwanted, [work]), take_effect))
        return list(unwanted)

    async def _places_of(
        self, call: ApiCall, keep: Iterable[Body], owner: Object
    ) -> dict[Place, Object | None]:
        """Map the kind and key of each child in `keep` to its Object, or to None if only a body was given."""
        if isinstance(keep, Mapping | str) or not isinstance(keep, Iterable):
            raise TypeError("keep is a list of the children to keep, as ensure returned them or as bodies")
        kept: dict[Place, Object | None] = {}
        for each in list(keep):
            if isinstance(each, Object) and each.uid:
                kept[_place_of(each)] = each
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
                if each and group_kind(each) == (kind.group, kind.kind) and _controller_uid(each) == owner.uid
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
        return _controller_uid(obj) == owner.uid and self._children.mark in obj.annotations

    async def _resource_of(self, call: ApiCall, child: Object) -> Resource:
        return await self._children.reader.resolve(call, spelling_of(child, child.api_version, child.kind))

    async def _delete_all(self, call: ApiCall, children: list[Object], owner: Object) -> list[Object]:
        """Delete `children`, and return those that were deleted.

        If the server refuses a delete, the other children are still deleted before that error is raised.
        """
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

        seen = self._children.reader.latest(resource, child.key)
        read_first = self._children.mark not in child.annotations
        return await guarded.decide_and_write(call, resource, child.key, seen, write, read_first=read_first)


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
    return [each for each in children if not any(_place_of(each) in work.ensured for work in reconciles)]


def _place_of(child: Object) -> Place:
    return group_kind(child), child.key


def _controller_uid(obj: Object) -> str | None:
    """Return the UID of the owner that controls `obj`, or None if no owner does."""
    return (controller_of(obj) or {}).get("uid")


def _is_cached_in(cache: AnyCache, obj: Object) -> bool:
    cached = cache.store.get(obj.key)
    return cached is not None and cached.uid == obj.uid
