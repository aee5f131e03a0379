"""Create, update and delete: what the server sets, keeps and refuses, whatever the client sent.

A create or an update takes a decoded object whose managedFields are already up to date. It fills in the
fields that belong to the server, validates the result, and stores it unless the request is a dry run.

A delete removes the object at once, unless finalizers or a Pod's grace period delay that. The object then
only gets a deletionTimestamp. The write that later takes its last finalizer away removes the object.
"""

from __future__ import annotations

import secrets
import uuid
from collections.abc import Mapping

import msgspec

from informer.testing._fake import ownership
from informer.testing._fake.decoding import from_stored, to_stored
from informer.testing._fake.kinds import DEFINITIONS, NAME_LABEL, NAMESPACES, PODS, Document, Kind
from informer.testing._fake.messages import (
    Failure,
    StatusCause,
    already_exists,
    bad_value,
    cannot_imitate,
    conflict,
    forbidden,
    invalid,
    invalid_options,
    not_found,
    not_one_of,
    query_flag,
    query_integer,
    status_details,
)
from informer.testing._fake.storage import (
    Store,
    clone,
    copy_keys,
    dig,
    finalizers_of,
    is_deleting,
    owners_of,
    same,
    timestamp,
    with_conditions,
    with_metadata,
    without,
)
from informer.testing._fake.validation import validate

_ETCD_LIMIT = 1536 * 1024
_SUFFIX_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
# The status that a new object of a built-in kind gets, whatever the client sent.
_INITIAL_STATUS: dict[str, Document] = {
    "pods": {"phase": "Pending"},
    "namespaces": {"phase": "Active"},
    "persistentvolumeclaims": {"phase": "Pending"},
    "persistentvolumes": {"phase": "Pending"},
    "services": {"loadBalancer": {}},
    "ingresses.networking.k8s.io": {"loadBalancer": {}},
    # The kubernetes package's models refuse a status that lacks these counts.
    "replicationcontrollers": {"replicas": 0},
    "replicasets.apps": {"replicas": 0},
    "statefulsets.apps": {"replicas": 0, "availableReplicas": 0},
    "daemonsets.apps": dict.fromkeys(
        ("currentNumberScheduled", "numberMisscheduled", "desiredNumberScheduled", "numberReady"), 0
    ),
    "poddisruptionbudgets.policy": dict.fromkeys(
        ("disruptionsAllowed", "currentHealthy", "desiredHealthy", "expectedPods"), 0
    ),
    "horizontalpodautoscalers.autoscaling": {"desiredReplicas": 0, "currentMetrics": None},
    DEFINITIONS.name: {"conditions": None, "acceptedNames": {"plural": "", "kind": ""}},
}


def create(store: Store, kind: Kind, obj: Document, *, dry_run: bool = False) -> Document:
    metadata = obj["metadata"]
    _check_can_create(store, kind, metadata)
    obj = with_metadata(
        obj,
        name=metadata.get("name") or _generated_name(store, kind, metadata),
        uid=str(uuid.uuid4()),
        generation=1 if kind.has_generation else metadata.get("generation"),
        creationTimestamp=timestamp(),
        deletionTimestamp=None,
        deletionGracePeriodSeconds=None,
    )
    if kind.custom and kind.has_status:
        obj.pop("status", None)
    # A Node keeps the status that was sent, because a kubelet sends a status when it registers its Node.
    elif kind.has_status and kind.name != "nodes":
        obj["status"] = clone(_INITIAL_STATUS.get(kind.name, {}))
    if kind is NAMESPACES:
        obj["spec"] = {"finalizers": list(dict.fromkeys([*obj["spec"].get("finalizers", ()), "kubernetes"]))}
    obj = _with_derived_fields(kind, obj)
    validate(kind, obj)
    _refuse_unsupported_crd(store, kind, obj)

    name = obj["metadata"]["name"]
    # On the real server this error comes from the storage layer, which a dry run never reaches.
    if "resourceVersion" in metadata and not dry_run:
        raise Failure(500, "resourceVersion should not be set on objects to be created", reason="")
    if existing := store.find(kind, metadata.get("namespace"), name):
        raise already_exists(kind, name, deleting=is_deleting(existing))
    obj = to_stored(kind, obj)
    return obj if dry_run else store.put(kind, _fit_into_etcd(kind, obj))


def update(
    store: Store, kind: Kind, stored: Document, new: Document, subresource: str = "", *, dry_run: bool = False
) -> Document:
    """Replace the object `stored` with `new`, but keep the parts that this subresource cannot change."""
    old = from_stored(kind, stored)
    before, name = old["metadata"], old["metadata"]["name"]
    version = new["metadata"].get("resourceVersion")
    if version is None and kind.put_needs_version:
        cause = bad_value("metadata.resourceVersion", "must be specified for an update")
        raise invalid(kind.group, kind.plural, name, [cause])
    if version is not None and not version.isdecimal():
        raise Failure(500, "metadata.resourceVersion must be an unsigned integer", reason="")
    if version not in (None, before["resourceVersion"]):
        why = "the object has been modified; please apply your changes to the latest version and try again"
        raise conflict(kind, name, why)

    new = _keep_unwritable(kind, old, new, subresource)
    changed = kind.has_generation and not subresource and _is_new_generation(kind, old, new)
    new = with_metadata(
        new,
        resourceVersion=before["resourceVersion"],
        creationTimestamp=before["creationTimestamp"],
        generation=before["generation"] + 1 if changed else before.get("generation"),
        deletionTimestamp=before.get("deletionTimestamp", new["metadata"].get("deletionTimestamp")),
        **{
            key: before[key]
            for key in ("uid", "deletionGracePeriodSeconds")
            if key in before and key not in new["metadata"]
        },
    )
    new = _with_derived_fields(kind, new)
    validate(kind, new, old)
    _refuse_unsupported_crd(store, kind, new)
    new = to_stored(kind, new)
    if same(ownership.without_times(stored), ownership.without_times(new)):
        new = stored  # A newer time in managedFields is no reason to store the object again.
    return new if dry_run else replace(store, kind, stored, _fit_into_etcd(kind, new))


def replace(store: Store, kind: Kind, old: Document, new: Document) -> Document:
    """Store `new` in place of `old` without validation, and return the result.

    If `old` is being deleted and `new` has no finalizers left, the object is removed. Watches then never see
    `new`. If `new` equals `old`, nothing is stored.
    """
    if (
        is_deleting(old)
        and not _has_finalizers(kind, new)
        and not old["metadata"].get("deletionGracePeriodSeconds")
    ):
        store.remove(kind, old)
        return new
    return old if same(old, new) else store.put(kind, new)


def replace_as(
    manager: str, store: Store, kind: Kind, old: Document, new: Document, subresource: str = ""
) -> Document:
    """Store a change that one of the cluster's own controllers makes, and record it in managedFields."""
    return replace(store, kind, old, ownership.record_update(kind, old, new, manager, subresource))


def _has_finalizers(kind: Kind, obj: Document) -> bool:
    """Whether finalizers keep the object from being removed. A Namespace also has some in its spec."""
    return bool(finalizers_of(obj) or (kind is NAMESPACES and obj["spec"].get("finalizers")))


def _fit_into_etcd(kind: Kind, obj: Document) -> Document:
    """Refuse a custom object that is too large for etcd, unless dropping its managedFields is enough."""
    # Built-in kinds are stored as protobuf, whose size the fake cannot know.
    if not kind.custom or len(msgspec.json.encode(obj)) <= _ETCD_LIMIT:
        return obj
    obj = with_metadata(obj, managedFields=None)  # The real server also retries without managedFields.
    if len(msgspec.json.encode(obj)) > _ETCD_LIMIT:
        raise Failure(500, "etcdserver: request is too large", reason="")
    return obj


def _check_can_create(store: Store, kind: Kind, metadata: Document) -> None:
    """Refuse a new object if its CRD is being deleted, or its namespace is absent or being deleted."""
    name = metadata.get("name", "")
    if kind.terminating:
        raise forbidden(kind, name, "create not allowed while custom resource definition is terminating")
    if not kind.namespaced:
        return
    namespace_name = metadata["namespace"]
    namespace = store.find(NAMESPACES, None, namespace_name)
    if namespace is None:
        raise not_found(NAMESPACES, namespace_name)
    if is_deleting(namespace):
        raise forbidden(
            kind,
            name or metadata.get("generateName", ""),
            f"unable to create new content in namespace {namespace_name} because it is being terminated",
            StatusCause(
                "NamespaceTerminating",
                "metadata.namespace",
                f"namespace {namespace_name} is being terminated",
            ),
        )


def _generated_name(store: Store, kind: Kind, metadata: Document) -> str | None:
    """Make an unused name from `generateName`. Return None if the metadata has no such prefix."""
    while prefix := metadata.get("generateName"):
        # `random` is not used here, because a test may have seeded it and rely on its sequence.
        name: str = prefix[:58] + "".join(secrets.choice(_SUFFIX_LETTERS) for _ in range(5))
        if store.find(kind, metadata.get("namespace"), name) is None:
            return name
    return None


def _keep_unwritable(kind: Kind, old: Document, new: Document, subresource: str) -> Document:
    """Return `new`, but with the values from `old` in the fields that this request cannot change.

    A write to the object itself cannot change the status, and a write to /status cannot change the spec.
    """
    if subresource == "status" and kind.custom:
        # All other metadata is ignored, so a wrong UID in a patch goes unnoticed.
        result = with_metadata(old, managedFields=new["metadata"].get("managedFields"))
        copy_keys(new, result, "status")
        return result
    result = dict(new)
    if subresource == "status":
        copy_keys(old, result, "spec")
        result["status"] = {**_zero_values_of_status(kind), **new["status"]}
        if kind.name == "deployments.apps":
            return with_metadata(result, labels=old["metadata"].get("labels"))
        return with_metadata(result, ownerReferences=owners_of(old)) if kind is PODS else result
    if kind.has_status:
        copy_keys(old, result, "status")
    if kind is NAMESPACES and subresource != "finalize":
        copy_keys(old, result, "spec")
    return result


def _zero_values_of_status(kind: Kind) -> Document:
    """Return the status fields that the real server serves even when they are 0 or empty."""
    return {key: value for key, value in _INITIAL_STATUS.get(kind.name, {}).items() if value in (0, {})}


def _is_new_generation(kind: Kind, old: Document, new: Document) -> bool:
    """Whether an update raises the generation. Any change outside the metadata raises it.

    A change to a Deployment's annotations or to an EndpointSlice's labels also raises it.
    """
    also = {"deployments.apps": "annotations", "endpointslices.discovery.k8s.io": "labels"}.get(kind.name, "")
    return not same(without(old, "metadata"), without(new, "metadata")) or (
        old["metadata"].get(also) != new["metadata"].get(also)
    )


def _with_derived_fields(kind: Kind, obj: Document) -> Document:
    """Return `obj` with the corrections that the server makes on every write.

    Duplicate owner references are dropped, a Namespace gets its name as a label, and a CRD's storage version
    is added to `status.storedVersions`.
    """
    references = owners_of(obj)
    if len(references) > 1:
        unique = [reference for at, reference in enumerate(references) if reference not in references[:at]]
        obj = with_metadata(obj, ownerReferences=unique)
    if kind is NAMESPACES and (name := obj["metadata"].get("name")):
        labels = {**obj["metadata"].get("labels", {}), NAME_LABEL: name}
        return with_metadata(obj, labels=labels)
    if kind is DEFINITIONS:
        stored = list(obj["status"].get("storedVersions") or ())
        stored += [
            v.get("name") for v in obj["spec"]["versions"] if v["storage"] and v.get("name") not in stored
        ]
        return {**obj, "status": {**obj["status"], "storedVersions": stored}}
    return obj


def _refuse_unsupported_crd(store: Store, kind: Kind, crd: Document) -> None:
    """Answer 501 for a CRD that has a conversion webhook, or a name that another kind has."""
    if kind is not DEFINITIONS:
        return
    spec, name = crd["spec"], crd["metadata"]["name"]
    if dig(spec, "conversion", "strategy") == "Webhook":
        raise cannot_imitate("conversion webhooks", "Set spec.conversion.strategy to None")
    names = spec["names"]
    kinds = {names["kind"], names["listKind"]}
    resources = {names["plural"], names["singular"], *names.get("shortNames", ())}
    for table in store.tables.values():
        other = table.kind
        if other.group != spec["group"] or (other.name == name and other.custom):
            continue
        if kinds & {other.kind, other.list_kind} or resources & {
            other.plural,
            other.singular,
            *other.short_names,
        }:
            raise cannot_imitate(f"a CRD whose names clash with those of {other.name}", "Choose other names")


# Deletion

ORPHAN = "orphan"
FOREGROUND = "foregroundDeletion"
CLEANUP = "customresourcecleanup.apiextensions.k8s.io"

_POLICIES = {"Foreground": [FOREGROUND], "Background": [], "Orphan": [ORPHAN]}


class Preconditions(msgspec.Struct, rename="camel"):
    uid: str | None = None
    resource_version: str | None = None


class DeleteOptions(msgspec.Struct, rename="camel"):
    propagation_policy: str | None = None
    orphan_dependents: bool | None = None
    grace_period_seconds: int | None = None
    preconditions: Preconditions | None = None
    dry_run: list[str] | None = None


def delete_options(body: Document | None, query: Mapping[str, str]) -> DeleteOptions:
    """Read and check the options of a delete. If there is a body, even `{}`, the query is ignored."""
    if body is None:
        options = DeleteOptions(
            query.get("propagationPolicy"),
            query_flag(query, "orphanDependents") if "orphanDependents" in query else None,
            query_integer(query, "gracePeriodSeconds") if "gracePeriodSeconds" in query else None,
            dry_run=[query["dryRun"]] if "dryRun" in query else None,
        )
    else:
        try:
            options = msgspec.convert(body, DeleteOptions)
        except msgspec.ValidationError as error:
            raise Failure(400, f"the body is no DeleteOptions: {error}") from None
    if options.propagation_policy is not None:
        if options.orphan_dependents is not None:
            why = "orphanDependents and deletionPropagation cannot be both set"
            raise invalid_options("DeleteOptions", bad_value("propagationPolicy", why))
        if options.propagation_policy not in _POLICIES:
            raise invalid_options("DeleteOptions", not_one_of("propagationPolicy", [*_POLICIES, "nil"]))
    if set(options.dry_run or ()) - {"All"}:
        raise invalid_options("DeleteOptions", not_one_of("dryRun", ["All"]))
    return options


def delete(store: Store, kind: Kind, obj: Document, options: DeleteOptions) -> tuple[Document, bool]:
    """Remove an object, or set its deletionTimestamp. Return its last state, and whether it is gone."""
    _check_preconditions(kind, obj, options.preconditions or Preconditions())
    if kind is DEFINITIONS:
        marked = obj if is_deleting(obj) else _mark_definition(obj)
    else:
        marked = with_metadata(obj, finalizers=_finalizers_for(kind, obj, options))
        if kind is NAMESPACES:
            marked = obj if is_deleting(obj) else _mark_namespace(marked)
        elif kind is PODS:
            marked = _mark_pod(obj, marked, options.grace_period_seconds)
        elif finalizers_of(marked):
            marked = _mark_deleting(marked, 0)

    stays = _has_finalizers(kind, marked) or bool(marked["metadata"].get("deletionGracePeriodSeconds"))
    if options.dry_run:
        return marked, not stays
    if (stays or kind is PODS) and not same(obj, marked):
        obj = store.put(kind, marked)
    if stays:
        return obj, False
    store.remove(kind, obj)
    return with_metadata(obj, resourceVersion=str(store.version)), True


def _check_preconditions(kind: Kind, obj: Document, expected: Preconditions) -> None:
    metadata = obj["metadata"]
    for label, wanted, actual in (
        ("UID", expected.uid, metadata["uid"]),
        ("ResourceVersion", expected.resource_version, metadata["resourceVersion"]),
    ):
        if wanted not in (None, actual):
            subject = kind.plural if kind in (NAMESPACES, DEFINITIONS) else kind.kind
            raise Failure(
                409,
                f'Operation cannot be fulfilled on {subject} "{metadata["name"]}": the {label} in the '
                f"precondition ({wanted}) does not match the {label} in record ({actual})",
                details=status_details(metadata["name"], kind.group, subject),
            )


def _finalizers_for(kind: Kind, obj: Document, options: DeleteOptions) -> list[str]:
    """Return the object's finalizers, with `orphan` or `foregroundDeletion` as the policy requires.

    The request's propagation policy decides. If the request has none, either of those two finalizers stays if
    the object has it. Otherwise the kind's default applies.
    """
    current = finalizers_of(obj)
    if kind.table == "events":  # Events take no part in garbage collection.
        wanted = []
    elif options.orphan_dependents is not None:
        wanted = [ORPHAN] if options.orphan_dependents else []
    elif options.propagation_policy is not None:
        wanted = _POLICIES[options.propagation_policy]
    else:
        wanted = [name for name in current if name in (ORPHAN, FOREGROUND)]
        wanted = wanted or ([ORPHAN] if kind.orphans_by_default else [])
    changed = [name for name in current if name not in (ORPHAN, FOREGROUND)] + wanted
    return current if set(changed) == set(current) else changed


def _mark_deleting(obj: Document, grace: int) -> Document:
    """Set the grace period. The first delete also sets deletionTimestamp and raises the generation."""
    if is_deleting(obj):
        return with_metadata(obj, deletionGracePeriodSeconds=grace)
    generation = obj["metadata"].get("generation")
    return with_metadata(
        obj,
        deletionTimestamp=timestamp(grace),
        deletionGracePeriodSeconds=grace,
        generation=generation and generation + 1,
    )


def _mark_pod(obj: Document, marked: Document, requested: int | None) -> Document:
    """Return a Pod's state after a delete. `marked` is the stored Pod `obj` with its finalizers updated.

    Only a Pod that is on a node and has not finished gets a grace period. A later delete can shorten that
    period, but cannot extend it.
    """
    if requested is not None and requested < 0:
        requested = 1
    if is_deleting(obj):
        current_grace = obj["metadata"]["deletionGracePeriodSeconds"]
        if not current_grace:
            return marked
        if requested is None or requested >= current_grace:
            return obj
        ends = timestamp(requested - current_grace, than=obj["metadata"]["deletionTimestamp"])
        return with_metadata(marked, deletionTimestamp=ends, deletionGracePeriodSeconds=requested)
    if not obj["spec"].get("nodeName") or obj["status"].get("phase") in ("Succeeded", "Failed"):
        return _mark_deleting(marked, 0)
    pod_grace = obj["spec"].get("terminationGracePeriodSeconds")
    return _mark_deleting(
        marked, requested if requested is not None else pod_grace if isinstance(pod_grace, int) else 30
    )


def _mark_namespace(obj: Document) -> Document:
    name = obj["metadata"]["name"]
    if name in ("default", "kube-system", "kube-public"):
        raise forbidden(NAMESPACES, name, "this namespace may not be deleted")
    status = {**obj["status"], "phase": "Terminating"}
    return {**with_metadata(obj, deletionTimestamp=timestamp()), "status": status}


def _mark_definition(obj: Document) -> Document:
    finalizers = list(dict.fromkeys([*finalizers_of(obj), CLEANUP]))
    why = "CustomResourceDefinition marked for deletion; CustomResource deletion will begin soon"
    marked = with_metadata(obj, deletionTimestamp=timestamp(), finalizers=finalizers)
    return with_conditions(marked, ("Terminating", True, "InstanceDeletionPending", why))
