"""Client: reads and writes of single objects and lists."""

from __future__ import annotations

import builtins
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

from informer._client import verbs
from informer._client.api_call import ApiCall
from informer._client.rest_client import RestClient
from informer._config.login import api_client_login, default_login, kubeconfig_login
from informer._model.body import Body
from informer._model.object import Object
from informer._model.resource import ResourceLike
from informer._model.selectors import Selection, Selector
from informer._runtime.runnable import Runnable, stop
from informer._transport.channel import AsyncChannel, BlockingChannel, Channel, run_inline

ApiClient: TypeAlias = Any  # the kubernetes package's, which is not imported until it is needed


class Client(Runnable):
    """Reads and writes objects of any kind. Safe to share between threads and event loops.

    With no argument it uses the configuration already loaded into the kubernetes package, else
    `KUBECONFIG`, `~/.kube/config`, or the Pod's service account. Bodies are Objects, dicts or
    models. A request that the server turns away with `Retry-After` is sent again a few times.

    `timeout` is for a whole call, retries included. Past it the call raises an `Unreachable` that is also a
    TimeoutError. With `dry_run` the server checks a write and stores nothing.

    The server refuses a write that has a field which it does not know. With `strict=False` it drops that
    field instead, for a program that sends newer fields to older servers on purpose.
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
        """Use this kubeconfig file (else `KUBECONFIG` or `~/.kube/config`) and context."""
        client = cls.__new__(cls)
        client._set_up(RestClient.of(kubeconfig_login(path, context), strict))  # noqa: SLF001 - our own class
        return client

    @property
    def namespace(self) -> str:
        """Where objects go that name no namespace: the context's or service account's, else `default`."""
        return self._rest.login.namespace

    @property
    def api_client(self) -> ApiClient:
        """An `ApiClient` for the same cluster, to use with the official APIs."""
        return self._rest.login.api_client

    def get(
        self, resource: ResourceLike, name: str, namespace: str | None = None, *, timeout: float | None = None
    ) -> Object:
        """Read one object from the server. Raises `NotFound` if there is none."""
        call = _begin(self, BlockingChannel, timeout)
        return run_inline(verbs.get(call, resource, name, namespace))

    async def get_async(
        self, resource: ResourceLike, name: str, namespace: str | None = None, *, timeout: float | None = None
    ) -> Object:
        """`get` for a coroutine."""
        call = _begin(self, AsyncChannel, timeout)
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
        call = _begin(self, BlockingChannel, timeout)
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
        """`list` for a coroutine."""
        selection = Selection.of(namespace, label_selector, field_selector)
        call = _begin(self, AsyncChannel, timeout)
        return await verbs.list_objects(call, resource, selection)

    def create(self, body: Body, *, timeout: float | None = None, dry_run: bool = False) -> Object:
        """Create an object. Raises `AlreadyExists` if its name is taken.

        An Eviction or a TokenRequest goes to the Pod or ServiceAccount whose name it has.
        """
        call = _begin(self, BlockingChannel, timeout, dry_run)
        return run_inline(verbs.create(call, body))

    async def create_async(
        self, body: Body, *, timeout: float | None = None, dry_run: bool = False
    ) -> Object:
        """`create` for a coroutine."""
        call = _begin(self, AsyncChannel, timeout, dry_run)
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

        Pass an edited `obj.to_dict()`. An Object as it was read, and any partial body, is a ValueError.
        """
        call = _begin(self, BlockingChannel, timeout, dry_run)
        return run_inline(verbs.update(call, body, subresource))

    async def update_async(
        self,
        body: Body,
        *,
        subresource: str | None = None,
        timeout: float | None = None,
        dry_run: bool = False,
    ) -> Object:
        """`update` for a coroutine."""
        call = _begin(self, AsyncChannel, timeout, dry_run)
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
        """Server-side apply. `force` takes over fields that other managers own, instead of a `Conflict`."""
        call = _begin(self, BlockingChannel, timeout, dry_run)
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
        """`apply` for a coroutine."""
        call = _begin(self, AsyncChannel, timeout, dry_run)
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

        Raises `Conflict` if `obj` has a UID and its name now belongs to a successor, or with
        `if_unchanged` if it has changed at all.
        """
        call = _begin(self, BlockingChannel, timeout, dry_run)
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
        """`patch` for a coroutine."""
        call = _begin(self, AsyncChannel, timeout, dry_run)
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
        """Delete an object. Returns it while finalizers or a grace period hold it, and None once it is gone.

        If `obj` has a UID and its name now belongs to a successor, that is left alone, and `obj` counts as
        missing: this raises `Conflict` unless `missing_ok`.
        """
        call = _begin(self, BlockingChannel, timeout, dry_run)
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
        """`delete` for a coroutine."""
        call = _begin(self, AsyncChannel, timeout, dry_run)
        return await verbs.delete(call, obj, propagation, grace_period, missing_ok, if_unchanged)

    def close(self) -> None:
        """Close its connections. Calls in flight finish, and a later one opens new connections."""
        stop(self._rest.transport)

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client {self._rest.transport.host}>"


def _begin(client: Client, way: type[Channel], timeout: float | None, dry_run: bool = False) -> ApiCall:
    return client._rest.call(way, timeout, dry_run, client.namespace)


def as_client(client: Client | ApiClient | None) -> Client:
    return client if isinstance(client, Client) else Client(client)


def client_over(rest: RestClient) -> Client:
    client = Client.__new__(Client)
    client._set_up(rest)  # noqa: SLF001 - this is a constructor
    return client
