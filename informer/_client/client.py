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
    cluster: str | None = None  # the `name` of the InformerFactory that this client belongs to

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
            self.cluster,
        )

    def send(
        self, method: str, resource: Resource, path: str, body: object = None, content_type: str = JSON
    ) -> Members:
        """Send one request, block until it is answered, and return the top-level fields of the reply."""
        return run_inline(self.call(BlockingChannel).send(method, resource, path, body, content_type))


class Client(Runnable):
    """Reads and writes objects of any kind. Threads and event loops can share one client.

    With no argument, the client uses the configuration that the program has loaded into `kubernetes`,
    `kubernetes_asyncio` or `kubernetes.aio`. If there is none, the client uses `KUBECONFIG`, `~/.kube/config`
    or the Pod's service account, in that order. Creating a client reads files, so create one client at
    startup.

    With `api_client`, the client uses the address, TLS settings, proxy and headers of that `ApiClient`, but
    opens its own connections. If you filled in the `Configuration` yourself, its `api_key` and
    `refresh_api_key_hook` are consulted for each request.

    **Bodies.** A body is an Object, a dict or a model. The server refuses a body that has an unknown field.
    With `strict=False`, the server drops the field instead, except in an `apply`. Use `strict=False` only to
    send newer fields to older servers on purpose. A string that UTF-8 cannot encode raises ValueError. An
    error about a Secret names fields, and never quotes values.

    **Dry runs.** With `dry_run=True`, the server checks a write, including admission, and stores nothing. The
    call returns what would have been stored, so do not wait for a cache to show that result.

    **Timeouts and retries.**

    - With no `timeout`, each request has 60 s, and each page of a list has 300 s. The time to log in does not
      count. When the time runs out, the call raises `Unreachable`.
    - A `timeout` limits the whole call, including login, discovery, pages and retries. When the time runs
      out, the call raises an `Unreachable` that is also a TimeoutError.
    - A read is retried if the reply has `Retry-After`. A write is retried only after a 429 that has
      `Retry-After`, because after a 5xx the write may have been stored.
    - With no `timeout`, there are at most four retries, and none if `Retry-After` is more than 10 s. The call
      then raises the `ApiError`.
    - With a `timeout`, the retries go on for as long as time remains. If the next wait would pass the
      deadline, the call raises its timeout error at once. The `ApiError` is that error's `__cause__`.
    - A write that times out or is cancelled may still have been stored.

    **asyncio.** An async method has the same results, errors and retries as its blocking version. It never
    blocks your event loop, not even to log in. `get_async` does not call `get`, so to change a call in a
    subclass, override both versions.

    **TLS.** The client uses TLS 1.2 or newer, and follows no redirects. A trusted certificate may be a root,
    an intermediate, or the server's own certificate. A CA without key identifiers is accepted, because older
    EKS and GKE clusters have such CAs. The server's name, or `tls-server-name`, must be among the alternative
    names of the server's certificate. Like kubectl, the client accepts RSA keys of 1024 bits or more. With
    OpenSSL older than version 3, the minimum is 2048 bits.

    **Proxies.** A proxy variable may be in upper or lower case, and upper case wins. `ALL_PROXY` is ignored.
    With a SOCKS proxy, the client leaves the DNS lookup to the proxy. The certificate of an `https://` proxy
    must be signed by the cluster's CA. The client certificate is not sent to the proxy. An `ApiClient` or a
    loaded configuration keeps the proxy settings that the kubernetes package gave it. Version 33 of that
    package reads no proxy variables.

    `NO_PROXY` is a comma-separated list of the servers that are reached directly:

    - `*` matches every server.
    - `corp` matches `corp` and its subdomains. `.corp` and `*.corp` match only the subdomains.
    - `192.0.2.7` and `192.0.2.0/24` match a server whose URL has such an IP address. They never match a
      server that is given by host name.
    - `api.corp:6443` matches that server on that port only.

    **Logins that another package has loaded.** If your program has called `load_kube_config()`, `Client()`
    uses those credentials. The client also needs the kubeconfig context, for the namespace, the impersonation
    settings and the certificate's location. If the login uses a token, the context is known. If it uses a
    client certificate, the client searches the default kubeconfig for a matching context. `from_kubeconfig`
    needs no such search.

    - After `load_kube_config()` with a client certificate, the client looks for a context with the same
      server and certificate. It tries the current context first. If several contexts match and their
      impersonation (`as`) settings differ, the client raises `ConfigError`.
    - If that search finds no context, the namespace is `default`, and impersonation is not used. The client
      then picks up a rotated certificate only if it is written to the file that `load_kube_config()`
      configured. It cannot renew a certificate that an `exec` plugin issued.
    - A login from `kubernetes_asyncio` or `kubernetes.aio` must be the Pod's service account, or a context of
      the default kubeconfig. Any other login raises `ConfigError`. If the login fits several contexts, the
      current context is preferred.

    **Limits.**

    - Each of these steps times out after 10 s: connecting to one address, opening a proxy's tunnel, and a TLS
      handshake.
    - A reply is refused if it exceeds 256 MiB after decompression. This limit does not apply to lists or
      watches.
    - During a list, the client buffers the current page and the next page, with up to 64 MiB of compressed
      data for each.
    - A `Retry-After` of more than 300 s counts as 300 s.
    - Each call in flight uses one connection. All clients together use up to half of `ulimit -n`, and further
      calls wait.
    - An idle connection is kept for up to 50 s. In a program with no informer and no elector, it is closed
      after 2 to 4 s, so that the library's threads can end.
    - While the process holds a Lease, its clients share a limit on concurrent writes, so that those writes
      are unlikely to delay the Lease's renewal. The limit starts at 16. It grows by up to 8 writes when a
      renewal is on time, and halves when a renewal is late. The starting limit suits an API server that
      allows the default of 600 concurrent requests. On a much smaller server, even 16 writes can delay a
      renewal.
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
        """Create a client from a kubeconfig.

        `path` defaults to the files in `KUBECONFIG`, or else to `~/.kube/config`. `context` defaults to the
        current context. The rules below also apply when `Client()` reads a kubeconfig.

        **Files.** Several files are merged as kubectl merges them. Missing files are skipped, and the first
        file that defines a name or `current-context` wins. A relative path starts from the folder of the file
        that contains the path. A file may be YAML or JSON, in UTF-8 or in UTF-16 with a byte order mark.

        **Fields.** `as`, `as-groups`, `as-uid`, `as-user-extra` and `disable-compression` are obeyed. Fields
        that contradict each other raise `ConfigError`, such as a token together with a password. A few things
        that kubectl refuses are accepted, because their meaning is clear:

        - a context, cluster or user whose name YAML reads as a number
        - a path that begins with `~`
        - two identical clusters, users or contexts in one file
        - a plugin with no `interactiveMode`

        The `gcp` auth-provider, which kubectl has removed, still works. So does `azure`, if the installed
        kubernetes package supports it.

        **In a Pod.** The client uses the service account if the default kubeconfig has no `current-context`,
        or if the context names neither a cluster nor a user.

        **Plain HTTP.** Credentials go to an `http://` server only if both the server and any proxy are on a
        loopback address. Otherwise the client raises `ConfigError`. A `server` with no scheme counts as
        `http://`.

        **Rotation.** Before each request, the client reloads its kubeconfig, token and certificate files if
        they have changed. An open watch keeps its connection. If the kubeconfig's server address or
        impersonation settings change, the client logs a warning, and ignores the whole changed file until the
        program restarts.

        **Plugins.** A token or a password takes precedence over an auth-provider and over an `exec` plugin.
        If a plugin has run for 30 s, a warning is logged. If a call times out or is cancelled while the
        plugin runs, the plugin is left to finish, and the next request uses its credentials. `close()` ends a
        running plugin, unless a request is still waiting for it. A plugin's output never appears in an error.
        A forked process runs the plugin itself when it needs new credentials.

        **OIDC.** To renew a token, the client sends the client secret to the identity provider in a header.
        If the provider refuses that, the secret is sent in the request's body. The provider's certificate is
        checked against `idp-certificate-authority`, or else against the system's roots. `~/.netrc` is not
        read. `close()` waits up to half a second for a running token renewal. A renewal that takes longer
        finishes in the background, so that the new tokens are not lost.
        """
        client = cls.__new__(cls)
        client._set_up(RestClient.of(kubeconfig_login(path, context), strict))  # noqa: SLF001 - our own class
        return client

    @property
    def namespace(self) -> str:
        """The namespace that is used for a body or a name that has none.

        It comes from the kubeconfig's context or from the Pod. If neither gives a namespace, it is `default`.
        """
        return self._rest.login.namespace

    @property
    def api_client(self) -> ApiClient:
        """An `ApiClient` for the same cluster, to use with the official APIs.

        The official APIs ignore a kubeconfig's `as` fields, unless you give them this `ApiClient`.
        """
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

        To evict a Pod, create a `policy/v1` Eviction that has the Pod's name. The result is the server's
        Status. To get a token, create a TokenRequest that has the ServiceAccount's name.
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

        Pass an edited result of `obj.to_dict()` or `obj.to_model()`. The following bodies are refused:

        - The Object itself, rather than its `to_dict()` or `to_model()`, raises ValueError. An Object cannot
          be edited, so the update would change nothing.
        - A body that was made from a metadata-only or transformed Object raises ValueError.
        - Your own dataclass, Struct or pydantic model raises TypeError, because the update would erase the
          fields that your class lacks.

        A model class such as `V1Pod` has no attributes for fields that are newer than the `kubernetes`
        package. If you got the model from `to_model`, it remembers such fields, and `update` writes them
        back. A model from a call such as `read_namespaced_pod` does not remember them. For such a model,
        `update` first reads the object from the server, and raises ValueError if the object has a field that
        the model cannot hold. If the account cannot get or list the object, the update is sent unchecked, and
        can erase those fields.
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

        A Secret's `stringData` is sent as `data`, so that a later apply can remove a key by leaving it out.

        Pass a body with only the fields that you manage. An Object that an informer or a client returned
        raises ValueError. So does a dict from `adopt` that lacks the child's `metadata.uid`. To apply a
        child, use `Controller.ensure`.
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

        Raises `Conflict` if `obj` has a UID and its name now belongs to another object. With `if_unchanged`,
        it also raises `Conflict` if the object has changed since `obj` was read.

        In a merge patch, None removes a field. To scale a workload, call `patch(deployment, {"spec":
        {"replicas": 3}}, subresource="scale")`.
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
        """Delete an object. Returns the object if its deletion is still pending, and otherwise None.

        Finalizers or a grace period keep a deletion pending. If the object does not exist, the call raises
        `NotFound`, unless you pass `missing_ok=True`.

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
        """Close the connections. Calls in flight still finish, and a later call opens new connections.

        Closing a client is optional. Informers and electors use separate connections. Stopping a factory or
        an elector never closes the connections of a client that you gave it.
        """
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
