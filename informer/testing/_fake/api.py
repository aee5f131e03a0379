"""The API server without its sockets.

`Api.answer` handles one request at a time, under the store's lock.

1. If `fail_next` has ordered a failure that matches the request, that failure is the reply.
2. A path that names no resource goes to `discovery`.
3. For any other path, a `ResourceHandler` carries out the verb.
4. The controllers run until they are idle, and the request is added to the log.
"""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from informer.testing._fake import ownership, scale, writes
from informer.testing._fake.controllers import DefinitionController, GarbageCollector, NamespaceController
from informer.testing._fake.decoding import Undecodable, decode, to_served
from informer.testing._fake.discovery import describe, subresources
from informer.testing._fake.kinds import (
    BUILT_IN,
    DEFINITIONS,
    NAME_LABEL,
    NAMESPACES,
    SCALE,
    Document,
    Kind,
    is_lacking,
)
from informer.testing._fake.messages import (
    ApiReply,
    ApiRequest,
    Failure,
    NoSuchPath,
    bad_value,
    cannot_imitate,
    conflict,
    invalid,
    invalid_options,
    not_allowed,
    not_found,
    not_one_of,
    query_flag,
    requested_version,
    required,
    status_details,
    too_long,
)
from informer.testing._fake.patching import APPLY, patch_types, patched
from informer.testing._fake.reads import SelectionPredicate, Watch, as_list, list_objects, require_reached
from informer.testing._fake.schema import UNCHECKED_RULES, has_unchecked_rules, wrong_types
from informer.testing._fake.storage import Store, dig, with_metadata, without
from informer.testing._fake.writes import DeleteOptions, delete, delete_options


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One request that the fake answered. It holds no body and no header."""

    method: str
    path: str
    query: Mapping[str, str]
    verb: str
    resource: str | None
    status: int


@dataclass
class Fault:
    """An instruction from `FakeCluster.fail_next` to fail the next `times` matching requests.

    If `method`, `resource` or `watch` is None, that field matches every request.
    """

    status: int
    times: int
    method: str | None
    resource: str | None
    watch: bool | None
    retry_after: int | None
    reason: str | None

    def matches(self, request: ApiRequest) -> bool:
        return (
            self.method in (None, request.method)
            and self.resource in (None, request.resource)
            and self.watch in (None, request.verb == "watch")
        )

    def failure(self) -> Failure:
        details = None if self.retry_after is None else {"retryAfterSeconds": self.retry_after}
        message = f"FakeCluster.fail_next ordered this {self.status}"
        return Failure(self.status, message, reason=self.reason, details=details)


_MAX_BODY = 3 * 1024 * 1024
_BUILT_IN_APIS = {kind.api_version for kind in BUILT_IN}
_LACKING_SUBRESOURCES = {
    *("binding", "eviction", "ephemeralcontainers", "resize", "token"),
    *("log", "exec", "attach", "portforward", "proxy"),
}


class Api:
    """Routes requests, and runs the controllers after each.

    Each public method takes the store's lock, which also guards `requests` and `_faults`.
    """

    def __init__(self) -> None:
        self.requests: list[RequestRecord] = []
        self._store = store = Store()
        self._faults: list[Fault] = []
        # A controller takes a step only while those before it in this tuple are idle.
        self._controllers = (GarbageCollector(store), NamespaceController(store), DefinitionController(store))
        for name in ("default", "kube-node-lease", "kube-public", "kube-system"):
            # These objects do not go through `decode`, which would slow the start by importing the kubernetes
            # package.
            metadata = {"name": name, "labels": {NAME_LABEL: name}}
            namespace = {"metadata": metadata, "spec": {}, "status": {}}
            writes.create(
                store, NAMESPACES, ownership.record_update(NAMESPACES, None, namespace, "kube-apiserver")
            )

    def answer(self, request: ApiRequest) -> ApiReply:
        with self._store.lock:
            try:
                reply = self._route(request)
                self._settle()
            except NoSuchPath:
                reply = ApiReply(404, b"404 page not found\n", "text/plain; charset=utf-8")
            except Failure as failure:
                reply = _reply_for(failure)
            except Exception as error:
                # The reply leaves out the exception's message, which might quote a Secret.
                place = traceback.extract_tb(error.__traceback__)[-1]
                what = f"this request ({type(error).__name__} in {place.name}, line {place.lineno})"
                reply = _reply_for(cannot_imitate(what, "Check that each field has the right type"))
            query = MappingProxyType(request.query)
            self.requests.append(
                RequestRecord(request.method, request.path, query, request.verb, request.resource, reply.code)
            )
            return reply

    def install(self, manifest: Document) -> None:
        """Create or replace a CRD without a request, and establish it."""
        with self._store.lock:
            crd = with_metadata(decode(DEFINITIONS, manifest, []), uid=None, resourceVersion=None)
            old = self._store.find(DEFINITIONS, None, crd["metadata"].get("name", ""))
            crd = ownership.record_update(DEFINITIONS, old, crd, "kube-informer")
            if old:
                if "deletionTimestamp" in old["metadata"]:
                    raise Failure(409, "it is still being deleted. Remove the finalizers that hold it")
                crd = with_metadata(crd, resourceVersion=old["metadata"]["resourceVersion"])
                writes.update(self._store, DEFINITIONS, old, crd)
            else:
                writes.create(self._store, DEFINITIONS, crd)
            self._settle()

    def settle(self) -> None:
        with self._store.lock:
            self._settle()

    def drop_watches(self) -> None:
        with self._store.lock:
            for table in self._store.tables.values():
                table.end_watches(cut=True)

    def expire_history(self) -> None:
        with self._store.lock:
            self._store.expire_history()

    def add_fault(self, fault: Fault) -> None:
        with self._store.lock:
            self._faults.append(fault)

    def _settle(self) -> None:
        """Run the controllers until none has anything queued. The caller holds the store's lock."""
        while any(controller.step() for controller in self._controllers):
            pass

    def _route(self, request: ApiRequest) -> ApiReply:
        if fault := next((fault for fault in self._faults if fault.matches(request)), None):
            fault.times -= 1
            self._faults = [other for other in self._faults if other.times]
            raise fault.failure()
        if request.resource is None:
            return describe(request, self._store.served.values())
        kind = self._kind_for(request, request.resource)
        if not _allows(kind, request):
            details = (
                status_details("", kind.group, kind.plural) if kind.custom and request.subresource else {}
            )
            raise Failure(
                405, "the server does not allow this method on the requested resource", details=details
            )
        if len(request.body) > _MAX_BODY:
            raise Failure(413, f"Request entity too large: limit is {_MAX_BODY}")
        handler = ScaleHandler if request.subresource == "scale" else ResourceHandler
        reply: ApiReply = getattr(handler(self._store, kind, request), request.verb)()
        return reply

    def _kind_for(self, request: ApiRequest, resource: str) -> Kind:
        """Return the kind that the request's path names, or raise the failure that such a path gets."""
        kind = self._store.served.get((request.api_version, resource))
        if resource == "watch":
            raise cannot_imitate("the deprecated /watch/ paths", "List with watch=true")
        if kind is None and is_lacking(request.api_version, resource):
            raise cannot_imitate(f"{resource} in {request.api_version}")
        if kind is not None:
            if request.subresource.partition("/")[0] in _LACKING_SUBRESOURCES:
                raise cannot_imitate(f"the subresource {resource}/{request.subresource}")
            in_scope = kind.namespaced if request.namespace else not (kind.namespaced and request.name)
            if in_scope and request.subresource in ("", *subresources(kind)):
                return kind
        if request.api_version in _BUILT_IN_APIS:
            raise Failure(404, "the server could not find the requested resource", details={})
        if kind is not None and request.subresource:
            raise not_found(kind, request.name)
        raise NoSuchPath


def _allows(kind: Kind, request: ApiRequest) -> bool:
    """Whether the request's verb can be used on its path."""
    if request.subresource:
        return request.verb in subresources(kind)[request.subresource]
    if request.name:
        return request.verb in ("get", "update", "patch", "delete")
    if kind.namespaced and not request.namespace:
        return request.verb in ("list", "watch")
    return request.verb in ("list", "watch", "create") or (
        request.verb == "deletecollection" and kind is not NAMESPACES
    )


def _reply_for(failure: Failure) -> ApiReply:
    wait = dig(failure.status, "details", "retryAfterSeconds")
    return ApiReply(
        failure.code, failure.status, headers=() if wait is None else (("Retry-After", str(wait)),)
    )


class ResourceHandler:
    """Serves one request for a resource, under the store's lock. Each public method is a verb."""

    def __init__(self, store: Store, kind: Kind, request: ApiRequest) -> None:
        self._store, self._kind, self._request = store, kind, request
        self._resource = kind  # The kind that the path names. `_kind` is that of the bodies.
        self._query = request.query
        self._metadata_only = request.wants_metadata_only()
        self._dry_run = "dryRun" in request.query
        self._warnings: list[str] = []

    def get(self) -> ApiReply:
        require_reached(self._store, requested_version(self._query))
        return self._reply(200, self._existing())

    def list(self) -> ApiReply:
        found = list_objects(
            self._store, self._kind, self._selection(), self._query, metadata_only=self._metadata_only
        )
        return ApiReply(200, found)

    def watch(self) -> ApiReply:
        watch = Watch(
            self._store, self._kind, self._selection(), self._query, metadata_only=self._metadata_only
        )
        return ApiReply(200, watch)

    def create(self) -> ApiReply:
        self._check_options("CreateOptions")
        return self._reply(
            201, self._create(self._with_managed_fields(None, self._decode(self._request.document())))
        )

    def update(self) -> ApiReply:
        self._check_options("UpdateOptions")
        new, old = self._decode(self._request.document()), self._find()
        if old is None and (not self._kind.put_creates or self._request.subresource):
            raise not_found(self._kind, self._request.name)
        self._check_uid(new, old)
        new = self._with_managed_fields(old, new)
        if old is None:
            return self._reply(201, self._create(with_metadata(new, resourceVersion=None)))
        return self._reply(200, self._update(old, new))

    def patch(self) -> ApiReply:
        content_type, accepted = self._request.content_type, patch_types(self._resource)
        if content_type not in accepted:
            message = f"the patch is of an unknown type; accepted are {', '.join(accepted)}"
            raise Failure(415, message, details=None if self._resource.custom else {})
        self._check_options("PatchOptions")
        if content_type == APPLY:
            return self._apply()
        old = self._existing()
        body = patched(content_type, to_served(self._kind, old), self._request.decoded())
        try:
            new = self._decode(body)
        except Undecodable as error:
            raise invalid("", "", "", [bad_value("patch", str(error))]) from None
        return self._reply(200, self._update(old, self._with_managed_fields(old, new)))

    def delete(self) -> ApiReply:
        kind, options = self._kind, self._delete_options()
        obj, gone = delete(self._store, kind, self._existing(), options)
        if gone and not kind.delete_returns_object:
            details = {
                **status_details(self._request.name, kind.group, kind.plural),
                "uid": obj["metadata"]["uid"],
            }
            success = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success"}
            return ApiReply(200, {**success, "details": details})
        return self._reply(202 if not gone and options.orphan_dependents is False else 200, obj)

    def deletecollection(self) -> ApiReply:
        store, kind, options = self._store, self._kind, self._delete_options()
        if self._query.get("limit") or self._query.get("continue"):
            raise cannot_imitate("deleting a collection page by page", "Leave out limit and continue")
        version, selection = store.version, self._selection()
        keys, objects = store.tables[kind.table].as_of(version)
        selected = [objects[key] for key in keys if selection.matches(objects[key])]
        for obj in selected:
            delete(store, kind, obj, options)
        metadata = {"resourceVersion": str(version)}
        return ApiReply(200, as_list(kind, selected, metadata, metadata_only=self._metadata_only))

    def _apply(self) -> ApiReply:
        kind, subresource, old = self._kind, self._request.subresource, self._find()
        if old is None and subresource:
            raise not_found(kind, self._request.name)
        wanted = self._apply_body()
        if subresource == "status":
            wanted = {
                key: wanted[key] for key in ("apiVersion", "kind", "metadata", "status") if key in wanted
            }
        elif kind.has_status:
            wanted = without(wanted, "status")

        manager, force = self._request.field_manager, query_flag(self._query, "force")
        new = self._decode(
            ownership.apply(kind, old, wanted, manager, subresource, force=force), applied=True
        )
        if old is None:
            self._check_uid(new, None)
            return self._reply(201, self._create(with_metadata(new, resourceVersion=None)))
        return self._reply(200, self._update(old, new))

    def _with_managed_fields(self, old: Document | None, new: Document) -> Document:
        """Record this create, update or patch in the managedFields of `new`."""
        request = self._request
        return ownership.record_update(self._kind, old, new, request.field_manager, request.subresource)

    def _apply_body(self) -> Document:
        """Parse and check the body of an apply.

        A body with an unknown field or a wrong type gets a 500 and not a 400, as on the real server.
        """
        kind, wanted, unknown = self._kind, self._request.decoded(), list[str]()
        if not isinstance(wanted, dict) or not isinstance(wanted.get("metadata") or {}, dict):
            raise Failure(400, "an apply patch must be an object")
        if (wanted.get("apiVersion"), wanted.get("kind")) != (kind.api_version, kind.kind):
            raise Failure(400, f"an apply patch must have apiVersion {kind.api_version} and kind {kind.kind}")
        wanted["metadata"] = wanted.get("metadata") or {}
        if wanted["metadata"].get("managedFields") is not None:
            raise Failure(400, "metadata.managedFields must be nil")
        failed = f"failed to create typed patch object ({kind.api_version}, Kind={kind.kind})"
        try:
            decode(kind, wanted, unknown)
        except Undecodable as error:
            raise Failure(500, str(error), reason="") from None
        if unknown:
            raise Failure(500, f"{failed}: .{unknown[0]}: field not declared in schema", reason="")
        if path := next(wrong_types(kind.schema or {}, wanted), None):
            raise Failure(500, f".{path}: not of the type that the schema declares", reason="")
        return wanted

    def _create(self, obj: Document) -> Document:
        created = writes.create(self._store, self._kind, obj, dry_run=self._dry_run)
        if self._kind is DEFINITIONS and has_unchecked_rules(obj):
            self._warnings.append(UNCHECKED_RULES)
        return created

    def _update(self, old: Document, new: Document) -> Document:
        return writes.update(
            self._store, self._kind, old, new, self._request.subresource, dry_run=self._dry_run
        )

    def _find(self) -> Document | None:
        return self._store.find(self._kind, self._request.namespace, self._request.name)

    def _existing(self) -> Document:
        obj = self._find()
        if obj is None:
            raise not_found(self._kind, self._request.name)
        return obj

    def _selection(self) -> SelectionPredicate:
        return SelectionPredicate(self._kind, self._request.namespace, self._query)

    def _delete_options(self) -> DeleteOptions:
        try:
            body = self._request.document() if self._request.body else None
        except Failure as failure:
            # The real server answers 500, and not 400, if it cannot parse the body of a delete.
            raise (Failure(500, str(failure), reason="") if failure.code == 400 else failure) from None
        return delete_options(body, self._query)

    def _decode(self, body: Document, *, applied: bool = False) -> Document:
        """Decode a body, and check that its name and namespace are those of the URL.

        Unknown fields are refused, warned of or ignored, as the fieldValidation parameter asks.
        """
        request = self._request
        unknown: list[str] = []
        obj = decode(self._kind, body, unknown, applied=applied)
        complaints = [f'unknown field "{field}"' for field in unknown]
        strictness = self._query.get("fieldValidation")
        if unknown and strictness == "Strict":
            raise Undecodable(self._kind, f"strict decoding error: {', '.join(complaints)}")
        if strictness != "Ignore":
            self._warnings += complaints

        name, namespace = obj["metadata"].get("name", ""), obj["metadata"].get("namespace")
        if self._kind.namespaced and namespace not in (None, request.namespace):
            raise Failure(
                400, "the namespace of the provided object does not match the namespace sent on the request"
            )
        if request.name and name != request.name:
            raise Failure(
                400, f"the name of the object ({name}) does not match the name on the URL ({request.name})"
            )
        return with_metadata(obj, namespace=request.namespace)

    def _check_uid(self, new: Document, old: Document | None) -> None:
        wanted, actual = new["metadata"].get("uid"), dig(old, "metadata", "uid")
        if wanted not in (None, actual):
            why = f"Precondition failed: UID in precondition: {wanted}, UID in object meta: {actual or ''}"
            raise conflict(self._resource, self._request.name, why)

    def _check_options(self, options: str) -> None:
        """Check the query of a write. `options`, such as "CreateOptions", is the kind that a 422 names."""
        query, causes = self._query, []
        if self._request.content_type == APPLY:
            if not query.get("fieldManager"):
                causes.append(required("fieldManager", "is required for apply patch"))
        elif options == "PatchOptions" and "force" in query:
            causes.append(not_allowed("force", "may not be specified for non-apply patch"))
        if len(query.get("fieldManager", "").encode()) > 128:
            causes.append(too_long("fieldManager", 128))
        if not query.get("fieldManager", "").isprintable():
            causes.append(bad_value("fieldManager", "must hold only printable characters"))
        if query.get("dryRun", "All") != "All":
            causes.append(not_one_of("dryRun", ["All"]))
        if query.get("fieldValidation", "") not in (choices := ("", "Ignore", "Strict", "Warn")):
            causes.append(not_one_of("fieldValidation", choices))
        if causes:
            raise invalid_options(options, *causes)

    def _reply(self, code: int, obj: Document) -> ApiReply:
        quoted = (text.encode("unicode_escape").decode().replace('"', '\\"') for text in self._warnings[:20])
        headers = tuple(("Warning", f'299 - "{text}"') for text in quoted)
        return ApiReply(code, to_served(self._kind, obj, metadata_only=self._metadata_only), headers=headers)


_CUSTOM_SCALE_APPLY = (
    "as on a real server, an apply to the scale of a custom object fails if it changes the replicas, or if "
    "no manager owns them: use a patch"
)


class ScaleHandler(ResourceHandler):
    """Serves the scale subresource. The inherited verbs work on a Scale that stands for the stored object."""

    def __init__(self, store: Store, kind: Kind, request: ApiRequest) -> None:
        super().__init__(store, kind, request)
        self._kind = replace(SCALE, namespaced=kind.namespaced)

    def get(self) -> ApiReply:
        if self._existing()["spec"].get("replicas") == scale.UNSET:
            path = ".".join(self._resource.scale["specReplicasPath"])
            message = f'the spec replicas field ".{path}" does not exist'
            raise Failure(
                500, f"Internal error occurred: {message}", details={"causes": [{"message": message}]}
            )
        return super().get()

    def _apply(self) -> ApiReply:
        if self._resource.custom and "managedFields" not in self._existing()["metadata"]:
            raise Failure(500, _CUSTOM_SCALE_APPLY, reason="")
        return super()._apply()

    def _stored(self) -> Document:
        obj = self._store.find(self._resource, self._request.namespace, self._request.name)
        if obj is None:
            raise not_found(self._resource, self._request.name)
        return obj

    def _find(self) -> Document:
        return scale.to_scale(self._resource, self._stored())

    def _update(self, old: Document, new: Document) -> Document:
        kind, stored = self._resource, self._stored()
        if kind.custom and self._request.content_type == APPLY and new["spec"] != old["spec"]:
            raise Failure(500, _CUSTOM_SCALE_APPLY, reason="")
        scaled = scale.from_scale(kind, stored, new)
        return scale.to_scale(kind, writes.update(self._store, kind, stored, scaled, dry_run=self._dry_run))

    def _reply(self, code: int, obj: Document) -> ApiReply:
        return super()._reply(code, with_metadata(obj, managedFields=None))
