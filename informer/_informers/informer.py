"""Informer: the public methods of the cache of one kind.

The objects are in a SharedCache, whose reflectors one_kind.py starts. The methods that an InformerSet has too
are in CacheView.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable
from itertools import islice
from typing import Any, overload

from informer._cache.indexer import KeyOrder
from informer._cache.reflector_state import InformerStatus
from informer._cache.shared_cache import SharedCache
from informer._cache.view import CacheView
from informer._client import rights
from informer._informers.fetcher import Fetcher
from informer._informers.one_kind import OneKind
from informer._informers.waiters import UntilDeleted, UntilKey, UntilObject, Waiter, Waiters, write_check
from informer._model import selectors, validation
from informer._model.body import Body, as_object, check_cluster, is_of_another_cluster
from informer._model.errors import UnknownResource
from informer._model.object import Object
from informer._model.resource import Resource
from informer._model.selectors import Selector
from informer._runtime.waiting import Default, Timeout, Wait
from informer._transport.channel import run_inline


class Informer(CacheView):
    """The cache of one kind, and its handlers. Get an Informer from `InformerFactory.informer`.

    A read waits for the first sync. With a `namespace_selector`, a read that names a newly selected namespace
    also waits for that namespace's first list. A read raises `SyncError` in these cases:

    - The wait lasts longer than the factory's `sync_timeout`.
    - The read is made on an event loop, where it must not wait, and the objects have not been listed yet.
    - The informer is stopped.
    - The read names a skipped namespace that has never been listed.
    - A reconcile reads a stale cache, as described under `Controller`.

    If the kind is uninstalled, the cache is emptied. A kind counts as uninstalled when both of these are
    true: discovery no longer shows it, and the informer's requests fail with a 404 (or with 403s for 5 s).
    The 403 counts because uninstalling a kind often removes your rights too.

    One malformed object never stops an informer:

    - Text that is not valid Unicode gets U+FFFD in place of the invalid part, as in Go programs.
    - A metadata field of the wrong type, such as a `generation` that is a string, is dropped.
    - An object with no name is skipped.
    - An object is cached even if it has a number that is too large for a float, or is nested too deeply for
      Python. Reading that field raises ValueError.

    A read that names a namespace outside the informer's `namespace=` raises ValueError. Iterating over the
    informer goes through a snapshot of the cache.
    """

    _cache: SharedCache[OneKind]

    def __init__(self, cache: SharedCache[OneKind]) -> None:
        self._cache = cache
        self._waiters = Waiters(cache)
        self._key_order: KeyOrder | None = None  # This is made when the first page is asked for.

    @property
    def resource(self) -> Resource:
        """The kind, at the version now in use.

        Raises `UnknownResource` if the informer was made with `optional=True` and its kind has never been
        found.
        """
        kind = self._cache.scope.kind
        if kind.resource is None:
            missing = "installed" if kind.is_looked_up else "found on the server"
            raise UnknownResource(f"{kind} has not been {missing} yet: see status.state")
        return kind.resource

    @property
    def cluster(self) -> str | None:
        """The `name` of the informer's factory, or None if the factory has no name."""
        return self._cache.cluster

    @property
    def status(self) -> InformerStatus:
        """How the informer is doing now. This never waits."""
        return self._cache.status()

    @property
    def namespaces(self) -> builtins.list[str] | None:
        """The sorted namespaces that are in the cache now, or None if the cache covers the whole cluster."""
        return self._cache.scope.namespaces()

    @property
    def skipped(self) -> dict[str, str]:
        """The namespaces that match `namespace_selector` but cannot be read, each with the reason.

        A namespace is skipped at once if access to it is forbidden. It is also skipped after its requests
        have failed for 5 s, or if the server sends no data for 20 s during the first list. An outage of the
        whole server does not count towards those times.

        The informer keeps retrying a skipped namespace, and keeps any objects that it has cached from there.
        A sync does not wait for a skipped namespace. A skipped namespace still affects `status`, so its
        `state` can be `retrying`.
        """
        return {str(name): reason for name, reason in self._cache.skipped.items()}

    def get(self, name_or_key: str, namespace: str | None = None) -> Object | None:
        """Return the cached object, or None.

        Pass a key such as `"shop/web"`, or a name and a namespace. A name alone is enough if the kind is
        cluster-scoped, or if the informer has only one namespace.
        """
        key = self._cache.scope.key_of(name_or_key, namespace)
        return self._cache.read(key.rpartition("/")[0] or None).get(key)

    def fetch(self, key: str, namespace: str | None = None) -> Object | None:
        """On a `metadata_only` informer, return the whole object, or None if there is none.

        Name the object as you would for `get`. If the informer is not `metadata_only`, this is the same as
        `get`.

        Callers that ask for the same version of an object share one request. The account needs
        the right to `get` the kind. The result is kept until the cache sees the object change or disappear.
        An informer keeps up to 64 MiB of results, and then drops the least recently used.

        - If the key is not in the cache, the result is None, and no request is sent.
        - If the server is ahead of the cache, the result is the server's newer state, which may have another
          UID. The result is None if the object is gone or no longer matches the selectors.
        - The result is never older than the cached metadata. If the server is behind the cache, as after a
          restore from a backup, the call raises `SyncError`.
        - If the request fails, every waiting caller gets the error that `Client.get` would raise. The next
          call sends a new request.
        - If one caller is cancelled, the request continues for the other callers.
        - While the watch is failing, a kept result can be as out of date as the cache. Inside a reconcile,
          the rules for stale caches apply as they do to `get`.
        - The informer's `transform` is not applied to the result.
        """
        fetcher, cached = self._fetcher(), self.get(key, namespace)
        if cached is None or fetcher is None:
            return cached

        async def block(wait: Wait) -> None:
            self._cache.block(wait)

        return run_inline(fetcher.fetch(cached.key, block))

    async def fetch_async(self, key: str, namespace: str | None = None) -> Object | None:
        """`fetch` for a coroutine. It awaits the first sync if need be."""
        if not self.synced:
            await self.wait_for_sync_async()
        fetcher, cached = self._fetcher(), self.get(key, namespace)
        if cached is None or fetcher is None:
            return cached
        return await fetcher.fetch(cached.key, Wait.suspend)

    def _fetcher(self) -> Fetcher | None:
        """Return the Fetcher of a `metadata_only` informer, and record that the program fetches."""
        if (fetcher := self._cache.scope.fetcher) is not None:
            self._cache.rights.note(rights.FETCH, self._cache.scope.kind.best_name)
        return fetcher

    def list(
        self,
        namespace: str | None = None,
        label_selector: Selector | None = None,
        *,
        after: str | None = None,
        limit: int | None = None,
    ) -> builtins.list[Object]:
        """Return the cached objects, filtered by `namespace` and `label_selector`.

        With `after` or `limit`, the objects are sorted by key, and begin after the key `after`. The first
        such call sorts all keys, and the informer then keeps them sorted. Without `after` and `limit`, the
        objects are in no particular order.
        """
        if after is None and limit is None:
            return super().list(namespace, label_selector)
        if not isinstance(after, str | None):
            raise TypeError(
                f"`after` is the key of the last object of the page before, not {type(after).__name__}"
            )
        if limit is not None:
            validation.count("limit", limit, least=0)
        selector = selectors.label_selector(label_selector)
        prefix = "" if namespace is None else f"{validation.check_namespace(namespace)}/"
        store = self._cache.read(namespace)
        order = self._key_order = self._key_order or KeyOrder(store)
        if not selector.requirements:
            return order.page(prefix, after, limit)
        matching = (obj for obj in order.page(prefix, after, None) if selector.matches(obj.labels))
        return list(islice(matching, limit))

    def __contains__(self, item: object) -> bool:
        """Whether the cache has an object with this key or name, or with the key of this Object."""
        if not isinstance(item, str | Object):
            raise TypeError(f"`in` takes a key or an Object, not {type(item).__name__}")
        if is_of_another_cluster(item, self._cache.cluster):
            return False
        return self.get(item if isinstance(item, str) else item.key) is not None

    def relist(self) -> None:
        """Start a new list from the server. Handlers get only the differences from the cache.

        Call this after etcd has been restored from a backup, because the informer cannot always detect a
        restore. Each time that it reconnects, the informer looks for two signs of a restore, and relists if
        it finds one:

        1. The server's resourceVersion is lower than the informer's. This check works only until new writes
           have raised the server's resourceVersion past the informer's.
        2. The server has lost the newest change that the informer knows of. The informer asks for the object
           that it last saw change, and checks that the server still has that change.

        The second check misses a restore if the only changes since the backup were deletes. The check is
        skipped if etcd has compacted the informer's resourceVersion, or if the kind has no field selector for
        `metadata.name`.
        """
        self._cache.check_running()
        self._cache.scope.relist()

    def wait_for_write(self, written: Body, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until a write of yours has reached the cache. Pass the Object that the write returned.

        If the write removed the object's last finalizer during a deletion, or made the object stop matching
        the informer's selectors, this waits until the object is absent from the cache.
        """
        self._cache.block(self._write_wait(written, timeout))

    async def wait_for_write_async(self, written: Body, timeout: Timeout = Default.TIMEOUT) -> None:
        await self._write_wait(written, timeout).suspend()

    def wait_for_delete(self, obj: Body, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until the object with the UID of `obj` is gone from the cache."""
        with UntilDeleted(self._waiters, *self._object_and_key(obj)).waiting(timeout) as wait:
            self._cache.block(wait)

    async def wait_for_delete_async(self, obj: Body, timeout: Timeout = Default.TIMEOUT) -> None:
        with UntilDeleted(self._waiters, *self._object_and_key(obj)).waiting(timeout) as wait:
            await wait.suspend()

    @overload
    def wait_until(
        self, key: str, test: Callable[[Object | None], object], timeout: Timeout = ...
    ) -> Object | None: ...
    @overload
    def wait_until(self, key: Body, test: Callable[[Object], object], timeout: Timeout = ...) -> Object: ...
    def wait_until(
        self, key: str | Body, test: Callable[[Any], object], timeout: Timeout = Default.TIMEOUT
    ) -> Object | None:
        """Wait until `test` returns true for a state of an object, and return that state.

        `test` is called with the state that is cached now, and then with each later state, in order. It does
        not see the states that the object passed through before this call. It runs in the caller's thread or
        task. A change wakes only the calls that wait for that key, so thousands of calls can wait at once.

        If `key` is a string, `test` gets whichever object has that key, or None while there is no such
        object.

        If `key` is an object, the call follows that object's UID. `test` never gets None. Nor does it get a
        version that is older than the object that you passed. These rules then apply:

        - If the object is deleted or leaves the informer's selection, `test` gets its last state. If that
          state does not pass, the call raises `NotFound`.
        - If the object was deleted before this call, `test` is called once, with the object's last state. The
          informer remembers last states for 60 s, up to 1,024 objects or 8 MiB, and never for Secrets. If the
          last state is not remembered, the call raises `NotFound`.
        - If the object did not yet match the informer's selectors when you passed it, the call waits for a
          later version that does. If the mismatch is in the labels, a warning is logged.
        - The call raises ValueError if the object has no UID or no resourceVersion. It also raises ValueError
          if the informer's `namespace` or field selector rules out the object's namespace or name.

        After an outage, the informer may have to list again, and can miss states. If a Job finishes and is
        deleted during such an outage, `test` never sees the finished state.
        """
        waiter = self._waiter_until(key, test)
        with waiter.waiting(timeout) as wait:
            self._cache.block(wait)
        return waiter.result

    @overload
    async def wait_until_async(
        self, key: str, test: Callable[[Object | None], object], timeout: Timeout = ...
    ) -> Object | None: ...
    @overload
    async def wait_until_async(
        self, key: Body, test: Callable[[Object], object], timeout: Timeout = ...
    ) -> Object: ...
    async def wait_until_async(
        self, key: str | Body, test: Callable[[Any], object], timeout: Timeout = Default.TIMEOUT
    ) -> Object | None:
        waiter = self._waiter_until(key, test)
        with waiter.waiting(timeout) as wait:
            await wait.suspend()
        return waiter.result

    def _write_wait(self, written: Body, timeout: Timeout) -> Wait:
        obj, key = self._object_and_key(written)
        if not obj.resource_version:
            raise ValueError("wait_for_write takes what a write returned, which has a resourceVersion")
        is_shown = write_check(self._cache, obj, key)
        return self._cache.wait_for(is_shown, timeout, f"show the write to {key}", self._cache.changes)

    def _waiter_until(self, target: str | Body, test: Callable[[Any], object]) -> Waiter:
        """Check the arguments of `wait_until`, and return the Waiter for a key or for one object."""
        validation.plain_function("test", test)
        if isinstance(target, str):
            return UntilKey(self._waiters, target, test)
        obj, key = self._object_and_key(target)
        if not obj.uid or not obj.resource_version:
            raise ValueError(
                f"{obj!r} has no UID or no resourceVersion: pass what a create or a read returned, or the key"
            )
        scope = self._cache.scope
        namespaces, fields = scope.spec.selection.namespaces, scope.spec.selection.fields.requirements
        # Only the name and the namespace can rule the object out for good. Its other fields may yet change.
        fixed = {"metadata.name": obj.name, "metadata.namespace": obj.namespace or ""}
        if (namespaces is not None and obj.namespace not in namespaces) or any(
            (fixed[field] == value) != equal for field, equal, value in fields if field in fixed
        ):
            raise ValueError(f"the informer of {scope.describe()} can never select {key}: use one that does")
        return UntilObject(self._waiters, obj, key, test)

    def _object_and_key(self, body: Body) -> tuple[Object, str]:
        """Return `body` as an Object, with its key in this cache. Raises ValueError for another kind."""
        check_cluster(body, self._cache.cluster)
        obj, scope = as_object(body), self._cache.scope
        resource, namespace = scope.kind.resource, obj.namespace
        if resource is not None and obj.kind and obj.kind != resource.kind:
            raise ValueError(f"this is the informer of {resource}, and {obj!r} will never be in it")
        if namespace is None and scope.spec.selection.namespaces is None:
            # The client writes a body that has no namespace to its default namespace.
            namespace = scope.settings.client.login.namespace
        return obj, scope.key_of(obj.name, namespace)
