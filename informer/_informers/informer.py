"""Informer: the cache of one kind, kept up by one reflector for each of its namespaces."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from operator import attrgetter
from time import monotonic

from informer._delivery.view import CacheView
from informer._model import checks
from informer._model.body import Body, as_object
from informer._model.errors import Forbidden, UnknownResource
from informer._model.names import is_at_least, object_key, version_order
from informer._model.object import Object, ends_deletion
from informer._model.resource import Resource
from informer._runtime.cancellation import Cancellation
from informer._runtime.lifetime import is_alive
from informer._runtime.waiting import Default, Demand, Timeout
from informer._watch.options import Request, Settings
from informer._watch.reflector import Reflector
from informer._watch.served_kind import ServedKind
from informer._watch.status import InformerStatus, State

_WORST_FIRST = (State.RETRYING, State.STARTING, State.WATCHING, State.ABSENT)

WaitForKind = Callable[[ServedKind, float, Cancellation], None]


class Informer(CacheView):
    """The cache of one kind, and the handlers on it. Get one from `InformerFactory.informer`.

    Reads wait for the first sync. They raise `SyncError` if that does not come, if waiting would block an
    event loop, or if the informer is stopped.
    """

    def __init__(
        self, settings: Settings, kind: ServedKind, request: Request, wait_for_kind: WaitForKind | None = None
    ) -> None:
        """With no `wait_for_kind` this is the library's own, of a built-in kind, and logs no faults."""
        super().__init__(attrgetter("_key"), settings.sync_timeout)
        self._settings = settings
        self._kind = kind
        self._request = request
        self._kind_waiter = wait_for_kind
        self._quiet = wait_for_kind is None
        namespaces: tuple[str | None, ...] = request.selection.namespaces or (None,)
        self._reflectors = {namespace: Reflector(self, namespace) for namespace in namespaces}
        for reflector in self._reflectors.values():
            reflector.start()

    @property
    def resource(self) -> Resource:
        """The kind, at the version now in use. Raises `UnknownResource` if an optional one never came."""
        if self._kind.resource is None:
            raise UnknownResource(f"{self._kind} has not been installed yet: see status.state")
        return self._kind.resource

    @property
    def status(self) -> InformerStatus:
        """How the informer is doing now. This never waits."""
        reflectors = self._reflectors.values()
        worst = min(reflectors, key=lambda each: _WORST_FIRST.index(each.state))
        state, error = worst.state, worst.last_error
        versions = [each.cursor or "" for each in reflectors]
        return InformerStatus(
            State.STOPPED if self._stopped else state,
            error,
            min(versions, key=version_order) or None,
            monotonic() - min(each.contact_at for each in reflectors),
        )

    def get(self, name_or_key: str, namespace: str | None = None) -> Object | None:
        """The cached object, or None. A bare name will do where it can be in only one namespace."""
        key = self._key(name_or_key, namespace)
        return self._readable().get(key)

    def __contains__(self, item: object) -> bool:
        """Whether a key, a name or an Object's key is cached."""
        if not isinstance(item, str | Object):
            raise TypeError(f"`in` takes a key or an Object, not {type(item).__name__}")
        return self.get(item if isinstance(item, str) else item.key) is not None

    def relist(self) -> None:
        """Begin to list afresh. Handlers get only the differences."""
        self._check_running()
        for reflector in self._reflectors.values():
            reflector.relist()

    def wait_for_write(self, written: Body, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until the cache shows the write that returned `written`, or a later one.

        A write that ends a deletion, or takes the object out of the selection, shows as its absence.
        """
        self._block(self._write(written, timeout))

    async def wait_for_write_async(self, written: Body, timeout: Timeout = Default.TIMEOUT) -> None:
        await self._write(written, timeout).suspend()

    def wait_for_delete(self, obj: Body, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until the object with this UID is gone from the cache."""
        self._block(self._delete(obj, timeout))

    async def wait_for_delete_async(self, obj: Body, timeout: Timeout = Default.TIMEOUT) -> None:
        await self._delete(obj, timeout).suspend()

    def wait_until(
        self, key: str, test: Callable[[Object | None], object], timeout: Timeout = Default.TIMEOUT
    ) -> Object | None:
        """Wait until `test` is true of the cached object (None if absent), and return that.

        It is asked about the latest state, and may never see one that passes quickly.
        """
        demand, seen = self._until(key, test, timeout)
        self._block(demand)
        return seen[0]

    async def wait_until_async(
        self, key: str, test: Callable[[Object | None], object], timeout: Timeout = Default.TIMEOUT
    ) -> Object | None:
        demand, seen = self._until(key, test, timeout)
        await demand.suspend()
        return seen[0]

    def _key(self, name: str, namespace: str | None) -> str:
        if not isinstance(name, str):
            raise TypeError(f"expected a name or a 'namespace/name' key, not {type(name).__name__}")
        if "/" in name:
            if namespace is not None and not name.startswith(f"{namespace}/"):
                raise ValueError(f"the key {name!r} is not in the namespace {namespace!r}: give only one")
            return name
        resource, namespaces = self._kind.resource, self._request.selection.namespaces
        if resource is not None and not resource.namespaced:
            return name
        if namespace is None and namespaces is not None and len(namespaces) == 1:
            namespace = namespaces[0]
        if not namespace and resource is not None:
            raise ValueError(f"{name!r} could be in several namespaces: write 'namespace/{name}'")
        return object_key(namespace, name)

    def _write(self, written: Body, timeout: Timeout) -> Demand:
        obj, key = self._own(written)
        if not obj.resource_version:
            raise ValueError("wait_for_write takes what a write returned, which has a resourceVersion")
        return self._demand(self._shows(obj, key), timeout, f"show the write to {key}", self._changes)

    def _delete(self, deleted: Body, timeout: Timeout) -> Demand:
        obj, key = self._own(deleted)
        return self._demand(self._shows(obj, key, gone=True), timeout, f"lose {key}", self._changes)

    def _own(self, body: Body) -> tuple[Object, str]:
        obj, resource = as_object(body), self._kind.resource
        if resource is not None and obj.kind and obj.kind != resource.kind:
            raise ValueError(f"this is the informer of {resource}, and {obj!r} will never be in it")
        if obj.namespace is None and self._request.selection.namespaces is None:
            return obj, self._key(obj.name, self._settings.client.namespace)
        return obj, self._key(obj.name, obj.namespace)

    def _shows(self, obj: Object, key: str, *, gone: bool = False) -> Callable[[], bool]:
        """A test of whether the cache has come as far as `obj`, or with `gone`, as far as its removal."""
        reflector = self._reflectors.get(None) or self._reflectors.get(key.rpartition("/")[0])
        if reflector is None:
            return lambda: True
        uid, version = obj.uid, obj.resource_version
        gone = gone or ends_deletion(obj)  # that reply has the old resourceVersion
        selected = self._request.selection.includes(obj)

        def shown() -> bool:
            # The cursor is read first, since it moves after the cache does.
            passed = reflector.state is State.ABSENT or is_at_least(reflector.cursor, version)
            cached = self._indexer.get(key)
            if cached is not None and (not uid or cached.uid == uid):
                return not gone and (passed or is_at_least(cached.resource_version, version))
            # Absent: removed, or its add is still to come. Nothing is to come of what is not selected.
            return passed or not selected or not version.isdecimal()

        return shown

    def _until(
        self, key: str, test: Callable[[Object | None], object], timeout: Timeout
    ) -> tuple[Demand, builtins.list[Object | None]]:
        checks.plain_function("test", test)
        self._key(key, None)
        seen: list[Object | None] = []

        def passes() -> bool:
            obj = self._indexer.get(self._key(key, None))
            if seen and seen[0] is obj:
                return False
            seen[:] = [obj]
            return bool(test(obj))

        return self._demand(passes, timeout, f"show {key} in the awaited state", self._changes), seen

    def _catch_up(self) -> Callable[[], bool]:
        tickets = [reflector.catch_up() for reflector in self._reflectors.values()]
        return lambda: all(done() for done in tickets)

    def _informers(self) -> builtins.list[Informer]:
        return [self]

    def _reconnect(self) -> None:
        for reflector in self._reflectors.values():
            reflector.reconnect()

    def _on_progress(self) -> None:
        self._changes.notify()

    def _on_state_change(self) -> None:
        if not self._indexer.synced and all(each.listed for each in self._reflectors.values()):
            self._indexer.mark_synced()
        self._state_changes.notify()

    def _wait_for_kind(self, since: float, stop: Cancellation) -> None:
        if self._kind_waiter is None:
            stop.sleep(30)
        else:
            self._kind_waiter(self._kind, since, stop)

    def _describe(self) -> str:
        namespaces = self._request.selection.namespaces
        if namespaces is None:
            return str(self._kind)
        return f"{self._kind} in namespace{'s' * (len(namespaces) > 1)} {_quoted(namespaces)}"

    def _why_behind(self) -> str:
        for reflector in self._reflectors.values():
            error = reflector.last_error
            if isinstance(error, Forbidden):
                where = f'in "{reflector.namespace}"' if reflector.namespace else "across the cluster"
                return f'{error}. Grant this account "list" and "watch" on {self._kind} {where}.'
            if error is not None:
                return str(error)
        if not self.synced:
            return "the server has not finished the list. Allow more time, or select fewer objects."
        status = self.status
        return f"the informer is {status.state}, last heard from {status.seconds_since_contact:.1f} s ago"

    def _begin_stop(self) -> None:
        for reflector in self._reflectors.values():
            reflector.stop()
        super()._begin_stop()

    def _is_running(self) -> bool:
        return any(is_alive(each.thread) for each in self._reflectors.values()) or super()._is_running()


def _quoted(names: tuple[str, ...]) -> str:
    return ", ".join(f'"{name}"' for name in names)
