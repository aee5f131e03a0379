"""Client: reads and writes of single objects and lists."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from informer._auth.login import api_client_login, default_login, kubeconfig_login
from informer._client import bodies
from informer._client.reader import ObjectReader
from informer._client.rest_client import RestClient
from informer._client.rest_mapper import OnlySubresource
from informer._model import checks, rawjson
from informer._model.body import Body, as_object, spelling_of, wire_dict
from informer._model.errors import ApiError, Conflict, NotFound, Unreachable
from informer._model.names import path_segment
from informer._model.object import Object, PartialMetadata, ends_deletion, to_wire_json
from informer._model.ownership import check_owners_of_cluster_scoped
from informer._model.rawjson import Members
from informer._model.resource import Resource, ResourceLike, ResourceName, Subresource, url_path
from informer._model.selection import Selection
from informer._model.selectors import Selector
from informer._model.write import Write
from informer._runtime.retry import with_retries

ApiClient: TypeAlias = Any  # the kubernetes package's, which is not imported until it is needed

_PROPAGATIONS = ("Background", "Foreground", "Orphan")


class Client:
    """Reads and writes objects of any kind. Safe to share between threads.

    With no argument it uses the configuration already loaded into the kubernetes package, else
    `KUBECONFIG`, the Pod's service account, or `~/.kube/config`. Bodies are Objects, dicts or official
    models. A request that the server turns away with `Retry-After` is sent again a few times.
    """

    def __init__(self, api_client: ApiClient | None = None) -> None:
        self._inner_ = RestClient.of(default_login() if api_client is None else api_client_login(api_client))

    @classmethod
    def from_kubeconfig(cls, path: str | os.PathLike[str] | None = None, context: str | None = None) -> Self:
        """Use this kubeconfig file (else `KUBECONFIG` or `~/.kube/config`) and context."""
        client = cls.__new__(cls)
        client._inner_ = RestClient.of(kubeconfig_login(path, context))
        return client

    @property
    def namespace(self) -> str:
        """Where objects go that name no namespace: the context's or service account's, else `default`."""
        return self._inner_.login.namespace

    @property
    def api_client(self) -> ApiClient:
        """An `ApiClient` for the same cluster, to use with the official APIs."""
        return self._inner_.login.api_client

    def get(self, resource: ResourceLike, name: str, namespace: str | None = None) -> Object:
        """Read one object from the server. Raises `NotFound` if there is none."""
        path_segment(name, "name")
        return self._inner_.get(self._inner_.resolve(ResourceName.of(resource)), name, namespace)

    def list(
        self,
        resource: ResourceLike,
        namespace: str | None = None,
        *,
        label_selector: Selector | None = None,
        field_selector: Selector | None = None,
    ) -> builtins.list[Object]:
        """Read a consistent list from the server. `namespace=None` means all namespaces."""
        selection = Selection.of(namespace, label_selector, field_selector)
        return self._inner_.list(ObjectReader(self._inner_.resolve(ResourceName.of(resource))), selection)

    def create(self, body: Body) -> Object:
        """Create an object. Raises `AlreadyExists` if its name is taken.

        An Eviction or a TokenRequest goes to the Pod or ServiceAccount whose name it has.
        """
        try:
            resource, namespace, wire = self._prepare(body, named=False)
        except OnlySubresource as error:
            if len(error.served_as) > 1 or "create" not in error.served_as[0].verbs:
                raise
            return _create_on(self._inner_, error.served_as[0], wire_dict(body))
        return self._inner_.write("POST", resource, url_path(resource, namespace), wire)

    def update(self, body: Body, *, subresource: str | None = None) -> Object:
        """Replace an object. Raises `Conflict` if it has changed since the body's resourceVersion."""
        if isinstance(body, dict) and isinstance(body.get("metadata"), PartialMetadata):
            raise ValueError(
                "this dict was made from a partial Object, and writing it back would wipe the fields that it "
                "lacks: use patch, or update what get returns"
            )
        resource, namespace, wire = self._prepare(body)
        path = url_path(resource, namespace, wire["metadata"]["name"], subresource)
        return self._inner_.write("PUT", resource, path, wire, subresource=subresource)

    def apply(
        self, body: Body, *, field_manager: str, force: bool = False, subresource: str | None = None
    ) -> Object:
        """Server-side apply. `force` takes over fields that other managers own, instead of a `Conflict`."""
        if not isinstance(field_manager, str) or not field_manager:
            raise ValueError("field_manager names your program, such as 'my-operator', and cannot be empty")
        resource, namespace, wire = self._prepare(body)
        wire["metadata"].pop("managedFields", None)
        if str(resource) == "secrets":
            bodies.fold_string_data(wire)
        path = url_path(resource, namespace, wire["metadata"]["name"], subresource)
        query = {"fieldManager": field_manager, "force": "true" if force else "false"}
        return self._inner_.write("PATCH", resource, path, wire, bodies.APPLY_PATCH, query, subresource)

    def patch(
        self,
        obj: Body,
        patch: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        subresource: str | None = None,
        if_unchanged: bool = False,
    ) -> Object:
        """Send a merge patch (a dict) or a JSON patch (a list).

        Raises `Conflict` if `obj` has a UID and its name now belongs to a successor, or with
        `if_unchanged` if it has changed at all.
        """
        change = rawjson.decode(to_wire_json(patch))
        if not isinstance(change, builtins.list) and not (
            isinstance(change, dict) and isinstance(change.get("metadata", {}), dict)
        ):
            raise TypeError(
                "a patch is a dict (merge patch) whose metadata is a dict, or a list (JSON patch)"
            )
        resource, target, path = self._locate(obj, if_unchanged, subresource)
        version = target.resource_version if if_unchanged else None

        def send(version: str | None) -> Object:
            content_type = bodies.MERGE_PATCH if isinstance(change, dict) else bodies.JSON_PATCH
            guarded = bodies.guarded(change, target.uid, version)
            return self._inner_.write("PATCH", resource, path, guarded, content_type, subresource=subresource)

        try:
            if isinstance(change, dict) and subresource and target.uid and not if_unchanged:
                return self._patch_subresource(resource, target, change, send)
            return send(version)
        except ApiError as error:
            if target.uid and error.status == 422 and self._has_successor(resource, target):
                raise _replaced(target) from None
            raise

    def _patch_subresource(
        self, resource: Resource, target: Object, change: dict[str, Any], send: Callable[[str | None], Object]
    ) -> Object:
        """A status update ignores the UID in a merge patch, so a resourceVersion has to stand in for it."""
        if "resourceVersion" in change.get("metadata", {}):
            return send(None)
        versions = [target.resource_version] if target.resource_version else []
        replaced = _replaced(target)

        def attempt() -> Object:
            if not versions:
                current = self._inner_.get(resource, target.name, target.namespace)
                if current.uid != target.uid:
                    raise replaced
                versions.append(current.resource_version)
            return send(versions.pop())

        return with_retries(
            attempt,
            when=lambda error: isinstance(error, Conflict) and error is not replaced,
            tries=40,
            first=0.002,
            longest=0.1,
        )

    def delete(
        self,
        obj: Body,
        *,
        propagation: str = "Background",
        grace_period: int | None = None,
        missing_ok: bool = False,
        if_unchanged: bool = False,
    ) -> Object | None:
        """Delete an object. Returns it while finalizers or a grace period hold it, and None once it is gone.

        If `obj` has a UID and its name now belongs to a successor, that is left alone, and `obj` counts as
        missing: this raises `Conflict` unless `missing_ok`.
        """
        if propagation not in _PROPAGATIONS:
            raise ValueError(f"propagation is one of {', '.join(_PROPAGATIONS)}, not {propagation!r}")
        options: dict[str, Any] = {
            "apiVersion": "v1",
            "kind": "DeleteOptions",
            "propagationPolicy": propagation,
        }
        if grace_period is not None:
            options["gracePeriodSeconds"] = checks.count("grace_period", grace_period, least=0)
        resource, target, path = self._locate(obj, if_unchanged)
        if preconditions := bodies.guards(target.uid, target.resource_version if if_unchanged else None):
            options["preconditions"] = preconditions
        try:
            reply = self._inner_.send("DELETE", resource, path, options)
        except (NotFound, Conflict) as error:
            # The server checks the UID first, and only its message tells which precondition failed.
            if not missing_ok or not (isinstance(error, NotFound) or "UID in" in str(error)):
                raise
        else:
            if not _is_status(reply):
                target = self._inner_.read(resource, reply)
                if target.deleting and not ends_deletion(target):
                    self._inner_.wrote(Write(resource, target))
                    return target
            elif not target.uid and "details" in reply:
                target = _with_metadata(target, uid=rawjson.decode(reply["details"]).get("uid"))
        self._inner_.wrote(Write(resource, target, gone=True))
        return None

    def __repr__(self) -> str:
        return f"<Client {self._inner_.transport.host}>"

    def _prepare(self, body: Body, *, named: bool = True) -> tuple[Resource, str, dict[str, Any]]:
        wire = wire_dict(body)
        metadata = wire["metadata"]
        resource = self._inner_.resolve(spelling_of(body, wire.get("apiVersion"), wire.get("kind")))
        # What is not stored, such as an access review, needs no name.
        if not metadata.get("name") and (
            named or ("get" in resource.verbs and not metadata.get("generateName"))
        ):
            raise ValueError(f"the object needs metadata.name{'' if named else ' or metadata.generateName'}")
        if not resource.namespaced:
            check_owners_of_cluster_scoped(metadata)
        wire.update(apiVersion=resource.api_version, kind=wire.get("kind") or resource.kind)
        return resource, metadata.get("namespace") or self.namespace, wire

    def _locate(
        self, body: Body, if_unchanged: bool, subresource: str | None = None
    ) -> tuple[Resource, Object, str]:
        obj = as_object(body)
        spelling = spelling_of(body, obj.api_version, obj.kind)
        if if_unchanged and not obj.resource_version:
            raise ValueError("if_unchanged needs an object with a resourceVersion: read it first")
        resource = self._inner_.resolve(spelling)
        metadata = obj["metadata"]  # not obj.name: a '/' in a name must be refused, not taken for a key's
        path = url_path(resource, metadata.get("namespace") or self.namespace, metadata["name"], subresource)
        if resource.namespaced and not obj.namespace:
            obj = _with_metadata(obj, namespace=self.namespace)
        return resource, obj, path

    def _has_successor(self, resource: Resource, obj: Object) -> bool:
        try:
            return self._inner_.get(resource, obj.name, obj.namespace).uid != obj.uid
        except (ApiError, Unreachable):
            return False


def as_client(client: Client | ApiClient | None) -> Client:
    return client if isinstance(client, Client) else Client(client)


def client_over(rest: RestClient) -> Client:
    client = Client.__new__(Client)
    client._inner_ = rest
    return client


def _create_on(rest: RestClient, subresource: Subresource, wire: dict[str, Any]) -> Object:
    """Nothing of this kind is stored, so there is no write for a cache to show."""
    metadata, parent = wire["metadata"], subresource.parent
    if not metadata.get("name"):
        raise ValueError(f"the {subresource.kind} needs metadata.name, which names its {parent.kind}")
    path = url_path(
        parent, metadata.get("namespace") or rest.login.namespace, metadata["name"], subresource.name
    )
    wire.update(apiVersion=f"{subresource.group}/{subresource.version}".lstrip("/"), kind=subresource.kind)
    return rest.read(parent, rest.send("POST", parent, path, wire))


def _is_status(reply: Members) -> bool:
    """Whether it is the protocol's Status, as against an object of a custom kind with that name."""
    kind, api_version = (bytes(reply.get(name, b"")) for name in ("kind", "apiVersion"))
    # A Status has no name, and some aggregated APIs send theirs under their own group.
    return kind == b'"Status"' and (
        api_version == b'"v1"' or "metadata" not in reply or "name" not in rawjson.members(reply["metadata"])
    )


def _with_metadata(obj: Object, **metadata: str | None) -> Object:
    body = obj.to_dict(partial=True)
    body["metadata"].update(metadata)
    return Object.from_dict(body)


def _replaced(obj: Object) -> Conflict:
    return Conflict(
        f"{obj.kind} {obj.key} was deleted, and its name now belongs to another object: read it again",
        409,
        "Conflict",
    )
