"""The children of a controller's objects: `Controller.ensure` and `children`. prune.py deletes them.

A child is an object whose controlling owner reference points to the owner. Where Kubernetes would not honour
such a reference, the child names its owner by a label instead (see _model/owner_label.py).

`ensure` makes a child match a body:

1. It adds the owner to the body, and an annotation which says that this controller made the child.
2. It refuses to touch an existing object that the owner does not control.
3. It applies the body, unless the ApplyHistory shows that nothing would change. With `if_exists="keep"`, it
   applies only if there is no child yet. With "recreate", a refused apply goes on to recreate.py.

Every write carries preconditions (see _client/guarded.py), so a stale cache cannot cause a wrong write.

There is no lock. `caches` and `unwatched` are replaced and never changed in place, and a race costs only a
repeated warning. Items are only ever added to the two sets.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

from informer._cache.catch_up import CatchUpRequest, Purpose
from informer._cache.index import Index
from informer._cache.shared_cache import AnyCache, SharedCache
from informer._client import guarded, rights, verbs
from informer._client.api_call import ApiCall
from informer._controller import repair
from informer._controller.applied import (
    ApplyHistory,
    CacheReader,
    FieldManager,
    digest,
    freshness,
    owned_fields,
)
from informer._controller.finalizer import FinalizerKeeper
from informer._controller.ownership import MARK_PREFIX
from informer._controller.recreate import HOLD_DATA, NAMESPACE, delete_to_recreate
from informer._controller.take_over import adopt_unchanged, check_take_over
from informer._controller.work import Place, Work, current_work
from informer._informers.one_kind import OneKind
from informer._model.body import Body, adopt, as_object, as_owner, check_cluster, spelling_of, wire_dict
from informer._model.errors import Invalid
from informer._model.object import Object, group_kind
from informer._model.owner_label import (
    OWNER_ANNOTATION,
    OWNER_LABEL,
    controller_uid,
    label_as_child,
    labelled_owner,
)
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.validation import object_key, path_segment
from informer._runtime.log import log

IfExists: TypeAlias = Literal["apply", "keep", "recreate"]

_INDEX = "the UID of the controlling owner"
_SET_BY_THE_SERVER = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")


class Children:
    """Makes and finds the children of one controller."""

    def __init__(
        self, manager: FieldManager, running: Callable[[], list[Work]], finalizer: FinalizerKeeper | None
    ) -> None:
        """`running` returns the controller's reconciles that are in progress."""
        self._manager = manager
        self._running = running
        self._finalizer = finalizer
        # The annotation that `ensure` puts on each child. Its name is a stored format. Each controller has
        # its own annotation, so that two controllers can set different fields of one child.
        self.mark = MARK_PREFIX + hashlib.sha256(manager.name.encode()).hexdigest()[:8]
        self.caches: list[AnyCache] = []  # The caches of the informers that were given to owns().
        self._indexed: set[AnyCache] = set()
        # The group and kind of each child that was seen to name its owner by label.
        self._labelled_kinds: set[tuple[str, str]] = set()
        self.reader = CacheReader(lambda: self.caches, manager.cache.cluster)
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

    async def ensure(
        self, call: ApiCall, body: Body, owner: Body, take_over: bool, if_exists: IfExists
    ) -> Object:
        manager = self._manager
        manager.require_explicit_name("ensure")
        if if_exists not in get_args(IfExists):
            raise ValueError(f"if_exists is 'apply', 'keep' or 'recreate', not {if_exists!r}")
        for each in (body, owner):
            check_cluster(each, call.cluster)
        parent, wire = as_owner(owner), wire_dict(body)
        resource, key = await self.locate(call, body, wire, parent)
        is_labelled = parent.namespace not in (None, key.rpartition("/")[0])
        self._complete(wire, resource, key)
        if is_labelled:
            label_as_child(wire["metadata"], resource.kind, key, parent)
            self._check_can_clean_up(resource, wire, parent)
            self._labelled_kinds.add((resource.group, resource.kind))
        else:
            wire = adopt(wire, parent)
        call.rights.note(rights.ENSURE, resource)
        call.rights.note_owners(wire["metadata"].get("ownerReferences") or ())
        if if_exists != "keep":
            call.rights.note(rights.ENSURE_SCALABLE, resource)
        if is_labelled or (if_exists == "recreate" and (resource.group, resource.kind) not in HOLD_DATA):
            call.rights.note(rights.REPLACE_CHILD, resource)
        if take_over:
            call.rights.note(rights.CHANGE_OWNERS, resource)
        if take_over or is_labelled:
            call.rights.note(rights.CHECK_OWNER, spelling_of(parent, parent.api_version, parent.kind))
        wanted, place = digest(wire), ((resource.group, resource.kind), key)
        reconciles = self.reconciles_of_caller()
        # Record the child as wanted before applying, so that `prune` spares it even if the apply fails.
        for work in reconciles:
            work.ensured.setdefault(place, None)

        async def write(current: Object | None) -> Object:
            if current is None and is_labelled:
                await self._confirm_finalizer(call, parent)
            if current is not None:
                is_ours = controller_uid(current) == parent.uid
                if not is_ours:
                    await check_take_over(call, current, parent, take_over)
                if if_exists == "keep":
                    # Another program may have given the child a reference that Kubernetes does not honour.
                    if is_ours and (not is_labelled or labelled_owner(current)):
                        return current
                    return await adopt_unchanged(call, current, wire["metadata"], self.mark)
                last = self.history.get(resource, key)
                if is_ours and last and last.would_change_nothing(wanted, current):
                    return current
                others = manager.writers_with_same_name(Children)
                if any(each.history.has_applied_to(resource, current) for each in others):
                    raise manager.same_name_error(f"erase each other's fields of {resource.kind} {key}")
            last = self.history.get(resource, key)
            # Forget the last apply first, because the new apply may change the child and still raise.
            self.history.forget(resource, key)
            try:
                child = await repair.apply(call, resource, key, current, wire, manager.name, last)
            except Invalid as refusal:
                if if_exists != "recreate" or current is None:
                    raise
                await delete_to_recreate(call, resource, current, wire, refusal)
                return await write(None)
            self.history.record(resource, wanted, child, owned_fields(call.written_metadata, manager.name))
            return child

        seen = self.reader.latest(resource, key)
        if seen is None:
            # No cache shows the child. If no informer watches it, and we applied it earlier or it is made
            # only once, then it probably exists. So read it from the server first.
            is_likely = if_exists == "keep" or self.history.get(resource, key) is not None
            read_first = resource in self.unwatched and is_likely
        else:
            # If the cache shows another owner, it may be stale. Ask the server before raising NotOwned.
            read_first = controller_uid(seen) != parent.uid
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
        namespace = metadata.get("namespace") or owner.namespace or call.namespace
        return resource, object_key(namespace if resource.namespaced else None, metadata["name"])

    def _complete(self, wire: dict[str, Any], resource: Resource, key: str) -> None:
        """Prepare the body `wire` for an apply: add our annotation, and drop what the server sets."""
        metadata = wire["metadata"]
        for name in (*_SET_BY_THE_SERVER, "namespace"):
            metadata.pop(name, None)
        if resource.namespaced:
            metadata["namespace"] = key.partition("/")[0]
        metadata["annotations"] = {**(metadata.get("annotations") or {}), self.mark: self._manager.name}
        # A body that copies the metadata of another child must not inherit that child's owner.
        metadata["annotations"].pop(OWNER_ANNOTATION, None)
        if isinstance(metadata.get("labels"), dict):
            metadata["labels"].pop(OWNER_LABEL, None)
        wire.update(apiVersion=resource.api_version, kind=resource.kind)
        if wire.get("status") == {}:  # Manifests printed by `kubectl create --dry-run` have an empty status.
            del wire["status"]
        if str(resource) == "secrets":
            verbs.fold_string_data(wire)

    def _check_can_clean_up(self, resource: Resource, wire: dict[str, Any], owner: Object) -> None:
        """Raise unless this controller would delete the child `wire` with `owner`, as Kubernetes will not."""
        child, missing = Object.from_dict(wire), []
        cached = self._manager.cache.store.get(owner.key)
        if cached is not None and cached.uid == owner.uid:
            owner = max(owner, cached, key=freshness)
        if self._finalizer is None:
            missing.append('give the controller a finalizer="your.domain/name"')
        elif not self._finalizer.is_on(owner):
            missing.append(
                "the owner lacks the controller's finalizer, so have needs_finalizer return True for it"
            )
        if not (informers := self.reader.informers_of(resource)):
            missing.append(f'add owns(factory.informer("{resource}"))')
        elif not any(self._would_hold(each, child) for each in informers):
            missing.append("make the child match the selectors and namespaces of an informer given to owns()")
        if missing:
            where = "in another namespace than" if resource.namespaced else "cluster-scoped, unlike"
            raise ValueError(
                f"{resource.kind} {child.key} is {where} its owner {owner.kind} {owner.key}, so only this "
                f"controller can delete it with its owner: {'; and '.join(missing)}"
            )

    def _would_hold(self, informer: SharedCache[OneKind], child: Object) -> bool:
        """Whether `informer` selects `child`, or will once it sees a Namespace that was just ensured."""
        spec = informer.scope.spec
        ensured = (
            work.ensured.get((NAMESPACE, child.namespace or "")) for work in self.reconciles_of_caller()
        )
        if spec.namespace_labels is not None and (namespace := next(filter(None, ensured), None)):
            return spec.namespace_labels.matches(namespace.labels) and spec.selection.includes(child)
        return informer.scope.selects(child)

    async def _confirm_finalizer(self, call: ApiCall, owner: Object) -> None:
        """Raise if `owner` may be finalized before a new child exists, which would leave that child for ever.

        Inside the owner's own reconcile that cannot happen, because a key is in one worker at a time.
        """
        work = current_work()
        if work is not None and work.object is not None and work.object.uid == owner.uid:
            return
        live = await guarded.read_again(call, owner)
        if live is None or live.deleting or self._finalizer is None or not self._finalizer.is_on(live):
            raise ValueError(
                f"{owner.kind} {owner.key} is gone, is being deleted or has lost the controller's finalizer, "
                "so nothing would delete a new child outside its namespace. Ensure such a child in its "
                "owner's reconcile"
            )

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
        check_cluster(owner, self._manager.cache.cluster)
        parent = as_object(owner)
        if not parent.uid:
            raise ValueError(f"the owner {parent.key} has no UID: pass it as the server returned it")
        kinds = None if resource is None else self._kinds_named(ResourceName.of(resource))
        self._check_covers(parent.namespace or "", kinds)
        found = self._lookup(parent.uid)
        newest = {
            place_of(each): each
            for each in sorted(found, key=freshness)
            if (kinds is None or group_kind(each) in kinds)
            and (parent.namespace in (None, each.namespace) or labelled_owner(each))
        }
        return [newest[place] for place in sorted(newest)]

    def has_labelled(self, resource: Resource) -> bool:
        """Whether a child of this kind that names its owner by label has ever been ensured or found here."""
        kind = resource.group, resource.kind
        if kind not in self._labelled_kinds and self._lookup(kind):
            self._labelled_kinds.add(kind)
        return kind in self._labelled_kinds

    def _lookup(self, value: str | tuple[str, str]) -> list[Object]:
        """Return the cached children that `_index_values` has indexed under `value`."""
        found: list[Object] = []
        for cache in self.caches:
            store = cache.read()
            # The index is added at first use, so a controller that never looks for children does not pay for
            # it.
            if cache not in self._indexed:
                store.add_index(Index(_INDEX, _index_values))
                self._indexed.add(cache)
            found += store.by_index(_INDEX, value)
        return found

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
        if not covering and self._finalizer is not None:
            return  # With a finalizer, all of an owner's children may be outside its namespace.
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


def place_of(child: Object) -> Place:
    return group_kind(child), child.key


def _index_values(obj: Object) -> list[object]:
    """Index a child by its owner's UID. A child that names its owner by label is also indexed by kind."""
    if (uid := controller_uid(obj)) is None:
        return []
    return [uid, group_kind(obj)] if labelled_owner(obj) else [uid]


def _is_cached_in(cache: AnyCache, obj: Object) -> bool:
    cached = cache.store.get(obj.key)
    return cached is not None and cached.uid == obj.uid
