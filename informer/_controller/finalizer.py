"""A controller's finalizer: when it is added to an object, and when it is removed.

The Reconciler calls a FinalizerKeeper at these points:

1. Before `reconcile`, `put_on` adds the finalizer to an object that needs it.
2. After `reconcile`, `release` removes the finalizer from an object that no longer needs it.
3. After `finalize`, `remove_after_finalize` deletes the children that Kubernetes would leave behind. It then
   removes the finalizer, so that the deletion can finish.
4. An object can stop matching the informer's selector and still exist. No reconcile would then remove its
   finalizer. So `notice` remembers each such departed object, and `look_up` asks the server whether it still
   exists.
5. The server looks for finalizers only when a delete begins. If `put_on` adds the finalizer just after that
   moment, the server still removes the object. We say that the delete has overtaken the finalizer. `notice`
   remembers such an object too, and the Reconciler cleans up after that object.

With `restore_finalizer=False`, an annotation records that the finalizer was added. If an object has that
annotation but not the finalizer, a person has removed the finalizer, and it is not added again.

_lock guards _departed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Awaitable, Callable

from informer._cache.shared_cache import SharedCache
from informer._client.api_call import ApiCall
from informer._client.client import Client
from informer._client.guarded import Decide, Edit, edit_finalizers, finalizers_without, read_again
from informer._informers.one_kind import OneKind
from informer._model.body import Write
from informer._model.delta import DELETED, Cause, Delta
from informer._model.errors import InformerError
from informer._model.object import Object
from informer._runtime import fork
from informer._transport.channel import AsyncChannel, BlockingChannel


def mark_for(finalizer: str) -> str:
    """Return the name of the annotation which records that `finalizer` was added. This is a stored format."""
    domain, slash, name = finalizer.rpartition("/")
    if len(name) > 57:  # With "-added", the part after the slash must fit Kubernetes' limit of 63 characters.
        name = f"{name[:48]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return f"{domain}{slash}{name}-added"


class FinalizerKeeper:
    def __init__(self, name: str, restore: bool, cache: SharedCache[OneKind], client: Client) -> None:
        self.on_loop = False  # True if reconciles run on an event loop, where requests must not block.
        # Deletes the children of an object that no owner reference can reach. The Controller sets this.
        self.delete_children: Callable[[ApiCall, Object], Awaitable[None]] | None = None
        self._name = name
        self._mark = mark_for(name)
        self._restore = restore
        self._cache = cache
        self._scope = cache.scope
        self._client = client
        self._has_selectors = bool(cache.scope.spec.selection.query())
        self._lock = fork.lock()
        self._departed: dict[str, Delta] = {}

    def is_on(self, obj: Object) -> bool:
        return self._name in obj.finalizers

    def concerns(self, delta: Delta) -> bool:
        """Whether this update removed our finalizer, and the finalizer must be added again.

        Such an update causes a reconcile even if the user's predicate rejects it.
        """
        was_removed = delta.old is not None and self.is_on(delta.old) and not self.is_on(delta.object)
        return was_removed and self._addition(delta.object) is not None

    # Adding and removing the finalizer

    async def put_on(self, obj: Object) -> bool:
        """Add the finalizer to `obj` if it is missing. Return whether `obj` can be reconciled now.

        False means that the server's object is newer than `obj`, or gone, so the cache must catch up first.
        """
        # With `restore_finalizer=False`, an annotation records that the finalizer was added. A transform may
        # have dropped that annotation from the cached copy. The two are written together, so with a transform
        # it is enough that the finalizer is there.
        if self._addition(obj) is None or (self._scope.spec.transform is not None and self.is_on(obj)):
            return True
        result = await self._edit_unless_deleting(obj, self._addition)
        return result is not None and result.resource_version == obj.resource_version

    async def release(self, obj: Object) -> Object | None:
        """Remove the finalizer unless a deletion has begun. Return the object, or None if it is gone."""
        return await self._edit_unless_deleting(obj, self._removal) if self.is_on(obj) else obj

    async def remove_after_finalize(self, obj: Object) -> None:
        await self.delete_children_of(obj)
        await self._edit(obj, self._removal)

    async def delete_children_of(self, obj: Object) -> None:
        if self.delete_children is not None:
            await self.delete_children(self._call(), obj)

    def _addition(self, obj: Object) -> Edit | None:
        """Return the edit that adds the finalizer to `obj`, or None if no edit is needed."""
        # The annotation records that the finalizer was added once. Its value is the object's UID, so a copy
        # of the annotation on a new object, made from this one's manifest, does not count.
        is_marked = obj.annotations.get(self._mark) == obj.uid
        if self.is_on(obj) if self._restore else is_marked:
            return None
        finalizers = list(obj.finalizers) if self.is_on(obj) else [*obj.finalizers, self._name]
        return Edit(finalizers, {} if self._restore else {self._mark: obj.uid})

    def _removal(self, obj: Object) -> Edit | None:
        """Return the edit that removes the finalizer from `obj`, or None if `obj` does not have it."""
        if not self.is_on(obj):
            return None
        # Also remove the annotation which records that the finalizer was added. If it stayed, it would look
        # as if a person had removed the finalizer, and the finalizer would never be added again.
        unmark = self._mark in obj.annotations and not obj.deleting
        return Edit(finalizers_without(self._name, obj), {self._mark: None} if unmark else {})

    async def _edit_unless_deleting(self, obj: Object, edit: Decide) -> Object | None:
        def decide(current: Object) -> Edit | None:
            # Once a deletion has begun, the finalizer must stay until the user's `finalize` has run.
            return None if current.deleting else edit(current)

        result = await self._edit(obj, decide)
        if result is not None and decide(result) is not None:
            raise InformerError(
                f"the server undid the change to the finalizer {self._name}: check its webhooks"
            )
        return result

    async def _edit(self, obj: Object, decide: Decide) -> Object | None:
        call = self._call()
        result = await edit_finalizers(call, obj, decide)
        # Count the result as a write even if the object was only read again. The next reconcile then waits
        # for the cache to show that state, and does not start from the same stale copy.
        assert self._scope.kind.resource is not None
        call.wrote(Write(self._scope.kind.resource, result or obj, gone=result is None))
        return result

    def _call(self) -> ApiCall:
        return self._client._rest.call(AsyncChannel if self.on_loop else BlockingChannel)

    # Objects that have left the cache

    def notice(self, delta: Delta) -> None:
        """Remember a delete event if its object may still exist, or may have gone without `finalize`."""
        # Remember the object even if it shows no finalizer. A worker with an older copy may be adding ours.
        may_exist = self._has_selectors or delta.cause is Cause.FILTER
        if delta.type is DELETED and (may_exist or self._left_with_finalizer(delta)):
            with self._lock:
                self._departed[delta.object.key] = delta

    def _left_with_finalizer(self, departure: Delta) -> bool:
        # Only a watch event has the object's last state. After a relist, the state may be an older one.
        return (
            departure.cause is Cause.WATCH and self.is_on(departure.object) and not departure.object.deleting
        )

    def departure(self, key: str) -> Delta | None:
        """Return the delete event that `notice` has remembered for `key`."""
        with self._lock:
            return self._departed.get(key)

    async def look_up(self, departure: Delta) -> tuple[Object | None, bool]:
        """Ask the server what has become of an object that has left the cache. Return two answers.

        The first is the object, if it still has our finalizer but no longer matches the informer's selectors
        or namespaces. No ordinary reconcile will come for it, so the caller has to remove the finalizer.

        The second is whether the object is gone because a delete has overtaken our finalizer.
        """
        departed = departure.object
        cached = self._cache.store.get(departed.key)
        has_returned = cached is not None and cached.uid == departed.uid
        if has_returned or self._scope.is_absent() or self._scope.has_lost(departed.namespace):
            return None, False
        if (live := await read_again(self._call(), departed)) is None:
            return None, self._left_with_finalizer(departure)
        is_stranded = self.is_on(live) and not self._scope.selects(live)
        return (live if is_stranded else None), False

    def forget(self, departure: Delta) -> None:
        with self._lock:
            if self._departed.get(departure.object.key) is departure:
                del self._departed[departure.object.key]
