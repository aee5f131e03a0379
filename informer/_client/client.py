"""Client, the public class that reads and writes objects, and the RestClient that holds its state.

A Client is what users call: a blocking method and an async method for each verb in verbs.py.

A RestClient is what the library passes round: a login, its connections, the cached discovery, and the options
for every call. It is immutable, so `dataclasses.replace` makes a variant that shares the connections.
A controller does that to give its own client a field manager, and a Fence that refuses writes once leadership
is lost.
"""

from __future__ import annotations

import builtins
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

from informer._client import verbs
from informer._client.api_call import ApiCall
from informer._client.discovery import Discovery
from informer._client.rights import RightsRecord
from informer._config.login import Login, api_client_login, default_login, kubeconfig_login
from informer._model import validation
from informer._model.body import Body
from informer._model.object import Object
from informer._model.rawjson import Members
from informer._model.resource import Resource, ResourceLike
from informer._model.selectors import Selection, Selector
from informer._runtime.cancelling import CancelScope
from informer._runtime.runnable import Runnable, stop
from informer._runtime.term import Fence, current_fence
from informer._transport.channel import AsyncChannel, BlockingChannel, Channel, run_inline
from informer._transport.request import JSON
from informer._transport.transport import Transport

# The kubernetes package's ApiClient. It is typed as Any, because that package is slow to import.
ApiClient: TypeAlias = Any


@dataclass(frozen=True, eq=False, repr=False)
class RestClient:
    """The state of a Client that lasts from one call to the next."""

    login: Login
    transport: Transport
    discovery: Discovery
    rights: RightsRecord  # Each call notes here which rights it may need.
    cancel: CancelScope | None = None  # Cancelling this CancelScope ends every call in flight.
    # A Fence refuses writes once leadership is lost. If this field is None, each call uses the Fence in the
    # context variable `current_fence`.
    fence: Fence | None = None
    strict: bool = True
    field_manager: str | None = None

    @classmethod
    def of(cls, login: Login, strict: bool = True) -> Self:
        transport = Transport(login)
        discovery = Discovery(transport)
        return cls(login, transport, discovery, RightsRecord(discovery), strict=strict)

    def sibling(self, *, for_leases: bool = False) -> Self:
        """Return a copy that has its own connections and `rights`, and no `fence` to tie it to a leader.

        An InformerFactory or a LeaderElector uses such a copy, so that stopping it does not close the
        connections of the user's Client.
        """
        transport = self.transport.sibling(for_leases=for_leases)
        return replace(self, transport=transport, rights=RightsRecord(self.discovery), fence=None)

    def call(self, channel: type[Channel], timeout: float | None = None, dry_run: bool = False) -> ApiCall:
        """Begin one call. The class `channel` decides whether its requests block or are awaited.

        The `timeout` counts from now. It is shortened if the current reconcile has less time left.
        """
        timeout = validation.optional_seconds("timeout", timeout)
        fence = self.fence or current_fence.get()
        if fence is not None and (left := fence.time_left()) is not None:
            timeout = min(timeout or left, left)
        return ApiCall(
            channel(self.transport, self.cancel, timeout),
            self.discovery,
            self.rights,
            self.login.namespace,
            None if dry_run else fence,
            dry_run,
            self.strict,
            self.field_manager,
        )

    def send(
        self, method: str, resource: Resource, path: str, body: object = None, content_type: str = JSON
    ) -> Members:
        """Send one request, block until it is answered, and return the top-level fields of the reply."""
        return run_inline(self.call(BlockingChannel).send(method, resource, path, body, content_type))


class Client(Runnable):
    """Reads and writes objects of any kind. Safe to share between threads and event loops.

    With no argument, the client uses the first of these that exists: the configuration already loaded into
    the kubernetes package, `KUBECONFIG`, `~/.kube/config`, or the Pod's service account. Bodies are Objects,
    dicts or models. A request that the server answers with `Retry-After` is sent again a few times.

    `timeout` limits a whole call, retries included. When it runs out, the call raises an `Unreachable` that
    is also a TimeoutError. With `dry_run`, the server checks a write and stores nothing.

    The server refuses a write that has an unknown field. With `strict=False`, the server drops the field
    instead. That is for a program that sends newer fields to older servers on purpose.
    """

    def __init__(self, api_client: ApiClient | None = None, *, strict: bool = True) -> None:
        login = default_login() if api_client is None else api_client_login(api_client)
        self._set_up(RestClient.of(login, strict))

    def _set_up(self, rest: RestClient) -> None:
        Runnable.__init__(self, rest.transport)
        self._rest = rest

    @classmethod
    def from_kubeconfig(
        cls, path: str | os.PathLike[str] | None = None, context: str | None = None, *, strict: bool = True
    ) -> Self:
        """Make a client from a kubeconfig file. `path` defaults to `KUBECONFIG`, or `~/.kube/config`."""
        client = cls.__new__(cls)
        client._set_up(RestClient.of(kubeconfig_login(path, context), strict))  # noqa: SLF001 - our own class
        return client

    @property
    def namespace(self) -> str:
        """The namespace for objects that name none: the context's or service account's, or `default`."""
        return self._rest.login.namespace

    @property
    def api_client(self) -> ApiClient:
        """An `ApiClient` for the same cluster, to use with the official APIs."""
        return self._rest.login.api_client

    def get(
        self, resource: ResourceLike, name: str, namespace: str | None = None, *, timeout: float | None = None
    ) -> Object:
        """Read one object from the server. Raises `NotFound` if the object does not exist."""
        call = self._rest.call(BlockingChannel, timeout)
        return run_inline(verbs.get(call, resource, name, namespace))

    async def get_async(
        self, resource: ResourceLike, name: str, namespace: str | None = None, *, timeout: float | None = None
    ) -> Object:
        """The async version of `get`."""
        call = self._rest.call(AsyncChannel, timeout)
        return await verbs.get(call, resource, name, namespace)

    def list(
        self,
        resource: ResourceLike,
        namespace: str | None = None,
        *,
        label_selector: Selector | None = None,
        field_selector: Selector | None = None,
        timeout: float | None = None,
    ) -> builtins.list[Object]:
        """Read a consistent list from the server. `namespace=None` means all namespaces."""
        selection = Selection.of(namespace, label_selector, field_selector)
        call = self._rest.call(BlockingChannel, timeout)
        return run_inline(verbs.list_objects(call, resource, selection))

    async def list_async(
        self,
        resource: ResourceLike,
        namespace: str | None = None,
        *,
        label_selector: Selector | None = None,
        field_selector: Selector | None = None,
        timeout: float | None = None,
    ) -> builtins.list[Object]:
        """The async version of `list`."""
        selection = Selection.of(namespace, label_selector, field_selector)
        call = self._rest.call(AsyncChannel, timeout)
        return await verbs.list_objects(call, resource, selection)

    def create(self, body: Body, *, timeout: float | None = None, dry_run: bool = False) -> Object:
        """Create an object. Raises `AlreadyExists` if its name is taken.

        An Eviction or a TokenRequest is sent to the Pod or ServiceAccount that has the same name.
        """
        call = self._rest.call(BlockingChannel, timeout, dry_run)
        return run_inline(verbs.create(call, body))

    async def create_async(
        self, body: Body, *, timeout: float | None = None, dry_run: bool = False
    ) -> Object:
        """The async version of `create`."""
        call = self._rest.call(AsyncChannel, timeout, dry_run)
        return await verbs.create(call, body)

    def update(
        self,
        body: Body,
        *,
        subresource: str | None = None,
        timeout: float | None = None,
        dry_run: bool = False,
    ) -> Object:
        """Replace an object. Raises `Conflict` if it has changed since the body's resourceVersion.

        Pass an edited `obj.to_dict()`. Passing an Object as the server sent it raises ValueError. So does a
        body that was made from a metadata-only or transformed Object.
        """
        call = self._rest.call(BlockingChannel, timeout, dry_run)
        return run_inline(verbs.update(call, body, subresource))

    async def update_async(
        self,
        body: Body,
        *,
        subresource: str | None = None,
        timeout: float | None = None,
        dry_run: bool = False,
    ) -> Object:
        """The async version of `update`."""
        call = self._rest.call(AsyncChannel, timeout, dry_run)
        return await verbs.update(call, body, subresource)

    def apply(
        self,
        body: Body,
        *,
        field_manager: str,
        force: bool = False,
        subresource: str | None = None,
        timeout: float | None = None,
        dry_run: bool = False,
    ) -> Object:
        """Send a server-side apply.

        Changing a field that another manager owns raises `Conflict`. With `force`, the field is taken over.
        """
        call = self._rest.call(BlockingChannel, timeout, dry_run)
        return run_inline(verbs.apply_by_name(call, body, field_manager, force, subresource))

    async def apply_async(
        self,
        body: Body,
        *,
        field_manager: str,
        force: bool = False,
        subresource: str | None = None,
        timeout: float | None = None,
        dry_run: bool = False,
    ) -> Object:
        """The async version of `apply`."""
        call = self._rest.call(AsyncChannel, timeout, dry_run)
        return await verbs.apply_by_name(call, body, field_manager, force, subresource)

    def patch(
        self,
        obj: Body,
        patch: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        subresource: str | None = None,
        if_unchanged: bool = False,
        timeout: float | None = None,
        dry_run: bool = False,
    ) -> Object:
        """Send a merge patch (a dict) or a JSON patch (a list).

        Raises `Conflict` if `obj` has a UID and its name now belongs to another object. With
        `if_unchanged`, it also raises `Conflict` if the object has changed since `obj` was read.
        """
        call = self._rest.call(BlockingChannel, timeout, dry_run)
        return run_inline(verbs.patch(call, obj, patch, subresource, if_unchanged))

    async def patch_async(
        self,
        obj: Body,
        patch: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        subresource: str | None = None,
        if_unchanged: bool = False,
        timeout: float | None = None,
        dry_run: bool = False,
    ) -> Object:
        """The async version of `patch`."""
        call = self._rest.call(AsyncChannel, timeout, dry_run)
        return await verbs.patch(call, obj, patch, subresource, if_unchanged)

    def delete(
        self,
        obj: Body,
        *,
        propagation: Literal["Background", "Foreground", "Orphan"] = "Background",
        grace_period: int | None = None,
        missing_ok: bool = False,
        if_unchanged: bool = False,
        timeout: float | None = None,
        dry_run: bool = False,
    ) -> Object | None:
        """Delete an object. Returns None if it is gone, or the object if its deletion is still pending.

        Finalizers or a grace period keep a deletion pending.

        If `obj` has a UID and its name now belongs to another object, that other object is left alone. The
        call then raises `Conflict`, or returns None with `missing_ok`.
        """
        call = self._rest.call(BlockingChannel, timeout, dry_run)
        return run_inline(verbs.delete(call, obj, propagation, grace_period, missing_ok, if_unchanged))

    async def delete_async(
        self,
        obj: Body,
        *,
        propagation: Literal["Background", "Foreground", "Orphan"] = "Background",
        grace_period: int | None = None,
        missing_ok: bool = False,
        if_unchanged: bool = False,
        timeout: float | None = None,
        dry_run: bool = False,
    ) -> Object | None:
        """The async version of `delete`."""
        call = self._rest.call(AsyncChannel, timeout, dry_run)
        return await verbs.delete(call, obj, propagation, grace_period, missing_ok, if_unchanged)

    def close(self) -> None:
        """Close the connections. Calls in flight still finish, and a later call opens new connections."""
        stop(self._rest.transport)

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client {self._rest.transport.host}>"


def as_client(client: Client | ApiClient | None) -> Client:
    return client if isinstance(client, Client) else Client(client)


def client_over(rest: RestClient) -> Client:
    """Make a Client that uses an existing RestClient."""
    client = Client.__new__(Client)
    client._set_up(rest)  # noqa: SLF001 - this is a constructor
    return client
