"""A controller's finalizer: when it goes on, and when it comes off.

_lock guards _departed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable

from informer._cache.shared_cache import SharedCache
from informer._client.client import Client
from informer._client.finalizer_patch import (
    Edit,
    edit_finalizers,
    edit_finalizers_async,
    read_again,
    read_again_async,
    without,
)
from informer._informers.one_kind import OneKind
from informer._model.body import Write
from informer._model.delta import DELETED, Cause, Delta
from informer._model.errors import InformerError
from informer._model.object import Object
from informer._runtime import fork


def mark_for(finalizer: str) -> str:
    """The annotation that holds the UID of an object once it has been given `finalizer`. It is stored."""
    domain, slash, name = finalizer.rpartition("/")
    if len(name) > 57:  # the part after the slash has 63 characters at most
        name = f"{name[:48]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return f"{domain}{slash}{name}-added"


class FinalizerKeeper:
    def __init__(self, name: str, restore: bool, cache: SharedCache[OneKind], client: Client) -> None:
        self.on_loop = False  # whether its requests suspend; else they block
        self._name = name
        self._mark = mark_for(name)
        self._restore = restore
        self._cache = cache
        self._scope = cache.scope
        self._client = client
        self._has_selectors = bool(cache.scope.spec.selection.query())
        self._lock = fork.lock()
        self._departed: dict[str, Object] = {}

    def is_on(self, obj: Object) -> bool:
        return self._name in obj.finalizers

    def concerns(self, delta: Delta) -> bool:
        """Whether an update must be looked at, whatever the predicate says: the finalizer was taken off."""
        taken_off = delta.old is not None and self.is_on(delta.old) and not self.is_on(delta.object)
        return taken_off and self._addition(delta.object) is not None

    def notice(self, delta: Delta) -> None:
        # Note the object even if it shows no finalizer. A worker that has an older copy may be adding one.
        if delta.type is DELETED and (self._has_selectors or delta.cause is Cause.FILTER):
            with self._lock:
                self._departed[delta.object.key] = delta.object

    async def put_on(self, obj: Object) -> bool:
        """Put the finalizer on a live object. False if the cache has yet to show the outcome."""
        # A transform may have dropped the mark, which we write together with the finalizer.
        if self._addition(obj) is None or (self._scope.spec.transform is not None and self.is_on(obj)):
            return True
        result = await self._edit_while_live(obj, self._addition)
        return result is not None and result.resource_version == obj.resource_version

    async def release(self, obj: Object) -> Object | None:
        """Take the finalizer off unless a deletion has begun, and return the object."""
        return await self._edit_while_live(obj, self._removal) if self.is_on(obj) else obj

    async def remove_after_finalize(self, obj: Object) -> None:
        await self._edit(obj, self._removal)

    def departed(self, key: str) -> Object | None:
        """The last state of an object that left the cache, and may not have left the cluster."""
        with self._lock:
            return self._departed.get(key)

    async def stranded(self, departed: Object) -> Object | None:
        """The live object, if it has the finalizer and no reconcile will come to take that off."""
        cached = self._cache.store.get(departed.key)
        returned = cached is not None and cached.uid == departed.uid
        if returned or self._scope.is_absent() or self._scope.has_lost(departed.namespace):
            return None
        client = self._client
        live = await read_again_async(client, departed) if self.on_loop else read_again(client, departed)
        return live if live is not None and self.is_on(live) and not self._scope.selects(live) else None

    def forget(self, departed: Object) -> None:
        with self._lock:
            if self._departed.get(departed.key) is departed:
                del self._departed[departed.key]

    async def _edit_while_live(self, obj: Object, edit: Callable[[Object], Edit | None]) -> Object | None:
        def decide(current: Object) -> Edit | None:
            return None if current.deleting else edit(current)  # only `finalize` may end a deletion

        result = await self._edit(obj, decide)
        if result is not None and decide(result) is not None:
            raise InformerError(
                f"the server undid the change to the finalizer {self._name}: check its webhooks"
            )
        return result

    def _addition(self, obj: Object) -> Edit | None:
        marked = obj.annotations.get(self._mark) == obj.uid
        if self.is_on(obj) if self._restore else marked:
            return None
        finalizers = list(obj.finalizers) if self.is_on(obj) else [*obj.finalizers, self._name]
        return Edit(finalizers, {} if self._restore else {self._mark: obj.uid})

    def _removal(self, obj: Object) -> Edit | None:
        if not self.is_on(obj):
            return None
        # The mark goes too: it was not a person who took the finalizer off, so it may come back.
        unmark = self._mark in obj.annotations and not obj.deleting
        return Edit(without(self._name, obj), {self._mark: None} if unmark else {})

    async def _edit(self, obj: Object, decide: Callable[[Object], Edit | None]) -> Object | None:
        if self.on_loop:
            result = await edit_finalizers_async(self._client, obj, decide)
        else:
            result = edit_finalizers(self._client, obj, decide)
        # Count the result as a write even if the object was only read again. The next reconcile then waits
        # for the cache to show that state, and does not start from the same stale copy.
        assert self._scope.kind.resource is not None
        self._client._rest.wrote(Write(self._scope.kind.resource, result or obj, gone=result is None))
        return result
