"""The verbs of a resource: from one request to its reply."""

from __future__ import annotations

from informer.testing._fake import ownership, writes
from informer.testing._fake.conversion import to_served
from informer.testing._fake.decoding import Undecodable, decode
from informer.testing._fake.deletion import DeleteOptions, delete, delete_options
from informer.testing._fake.documents import Document, dig, with_metadata, without
from informer.testing._fake.kinds import DEFINITIONS, Kind
from informer.testing._fake.listing import as_list, list_objects, require_reached
from informer.testing._fake.messages import ApiReply, ApiRequest
from informer.testing._fake.patching import APPLY, patch_types, patched
from informer.testing._fake.query import flag, requested_version
from informer.testing._fake.schema import UNCHECKED_RULES, has_unchecked_rules, misfits
from informer.testing._fake.selection import SelectionPredicate
from informer.testing._fake.status import (
    Failure,
    about,
    bad_value,
    cannot_imitate,
    conflict,
    invalid,
    invalid_options,
    not_allowed,
    not_found,
    not_one_of,
    required,
    too_long,
)
from informer.testing._fake.storage import Store
from informer.testing._fake.watch import Watch


class ResourceHandler:
    """Serves one request, under the store's lock. Each public method is a verb."""

    def __init__(self, store: Store, kind: Kind, request: ApiRequest) -> None:
        self._store, self._kind, self._request = store, kind, request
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
        return self._reply(201, self._create(self._tracked(None, self._decode(self._request.document()))))

    def update(self) -> ApiReply:
        self._check_options("UpdateOptions")
        new, old = self._decode(self._request.document()), self._find()
        if old is None and (not self._kind.put_creates or self._request.subresource):
            raise not_found(self._kind, self._request.name)
        self._check_uid(new, old)
        new = self._tracked(old, new)
        if old is None:
            return self._reply(201, self._create(with_metadata(new, resourceVersion=None)))
        return self._reply(200, self._update(old, new))

    def patch(self) -> ApiReply:
        content_type, accepted = self._request.content_type, patch_types(self._kind)
        if content_type not in accepted:
            message = f"the patch is of an unknown type; accepted are {', '.join(accepted)}"
            raise Failure(415, message, details=None if self._kind.custom else {})
        self._check_options("PatchOptions")
        if content_type == APPLY:
            return self._apply()
        old = self._existing()
        body = patched(content_type, to_served(self._kind, old), self._request.decoded())
        try:
            new = self._decode(body)
        except Undecodable as error:
            raise invalid("", "", "", [bad_value("patch", str(error))]) from None
        return self._reply(200, self._update(old, self._tracked(old, new)))

    def delete(self) -> ApiReply:
        kind, options = self._kind, self._delete_options()
        obj, gone = delete(self._store, kind, self._existing(), options)
        if gone and not kind.delete_returns_object:
            details = {**about(self._request.name, kind.group, kind.plural), "uid": obj["metadata"]["uid"]}
            success = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success"}
            return ApiReply(200, {**success, "details": details})
        return self._reply(202 if not gone and options.orphan_dependents is False else 200, obj)

    def deletecollection(self) -> ApiReply:
        store, kind, options = self._store, self._kind, self._delete_options()
        if self._query.get("limit") or self._query.get("continue"):
            raise cannot_imitate("deleting a collection page by page", "Leave out limit and continue")
        version, selection = store.version, self._selection()
        keys, objects = store.tables[kind.table].as_of(version)
        doomed = [objects[key] for key in keys if selection.matches(objects[key])]
        for obj in doomed:
            delete(store, kind, obj, options)
        metadata = {"resourceVersion": str(version)}
        return ApiReply(200, as_list(kind, doomed, metadata, metadata_only=self._metadata_only))

    def _apply(self) -> ApiReply:
        kind, subresource, old = self._kind, self._request.subresource, self._find()
        if old is None and subresource:
            raise not_found(kind, self._request.name)
        wanted = self._applied()
        if subresource:
            wanted = {
                key: wanted[key] for key in ("apiVersion", "kind", "metadata", "status") if key in wanted
            }
        elif kind.has_status:
            wanted = without(wanted, "status")

        manager, force = self._request.field_manager, flag(self._query, "force")
        new = self._decode(
            ownership.apply(kind, old, wanted, manager, subresource, force=force), applied=True
        )
        if old is None:
            self._check_uid(new, None)
            return self._reply(201, self._create(with_metadata(new, resourceVersion=None)))
        return self._reply(200, self._update(old, new))

    def _tracked(self, old: Document | None, new: Document) -> Document:
        """Return `new` with this request recorded in its managedFields. Not for an apply."""
        request = self._request
        return ownership.record_update(self._kind, old, new, request.field_manager, request.subresource)

    def _applied(self) -> Document:
        """The body of an apply. The real server takes the blame for one that does not fit the kind."""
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
        if misfit := next(misfits(kind.schema or {}, wanted), None):
            raise Failure(500, f".{misfit}: not of the type that the schema declares", reason="")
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
            # For this verb alone, the real server takes the blame for a body that it cannot parse.
            raise (Failure(500, str(failure), reason="") if failure.code == 400 else failure) from None
        return delete_options(body, self._query)

    def _decode(self, body: Document, *, applied: bool = False) -> Document:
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
            raise conflict(self._kind, self._request.name, why)

    def _check_options(self, options: str) -> None:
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
