"""Create and update: what the server sets, keeps and refuses, whatever the client sent."""

from __future__ import annotations

import secrets
import uuid

import msgspec

from informer.testing._fake import ownership
from informer.testing._fake.conversion import from_stored, to_stored
from informer.testing._fake.documents import (
    Document,
    carry,
    clone,
    dig,
    finalizers_of,
    is_deleting,
    owners_of,
    same,
    timestamp,
    with_metadata,
    without,
)
from informer.testing._fake.kinds import DEFINITIONS, NAME_LABEL, NAMESPACES, PODS, Kind
from informer.testing._fake.status import (
    Failure,
    StatusCause,
    already_exists,
    bad_value,
    cannot_imitate,
    conflict,
    forbidden,
    invalid,
    not_found,
)
from informer.testing._fake.storage import Store
from informer.testing._fake.validation import validate

_ETCD_LIMIT = 1536 * 1024
_SUFFIX_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
FIRST_STATUS: dict[str, Document] = {
    "pods": {"phase": "Pending"},
    "namespaces": {"phase": "Active"},
    "persistentvolumeclaims": {"phase": "Pending"},
    "persistentvolumes": {"phase": "Pending"},
    "services": {"loadBalancer": {}},
    "ingresses.networking.k8s.io": {"loadBalancer": {}},
    # The official models refuse a status without these counts.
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
    _check_room(store, kind, metadata)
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
    elif kind.has_status and kind.name != "nodes":  # a kubelet registers its node with a status
        obj["status"] = clone(FIRST_STATUS.get(kind.name, {}))
    if kind is NAMESPACES:
        obj["spec"] = {"finalizers": list(dict.fromkeys([*obj["spec"].get("finalizers", ()), "kubernetes"]))}
    obj = _completed(kind, obj)
    validate(kind, obj)
    _refuse_odd_definition(store, kind, obj)

    name = obj["metadata"]["name"]
    if "resourceVersion" in metadata and not dry_run:  # it is the store that objects
        raise Failure(500, "resourceVersion should not be set on objects to be created", reason="")
    if existing := store.find(kind, metadata.get("namespace"), name):
        raise already_exists(kind, name, deleting=is_deleting(existing))
    obj = to_stored(kind, obj)
    return obj if dry_run else store.put(kind, _within_size(kind, obj))


def update(
    store: Store, kind: Kind, stored: Document, new: Document, subresource: str = "", *, dry_run: bool = False
) -> Document:
    """Replace `stored` with as much of `new` as this endpoint may change."""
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

    new = _within_reach(kind, old, new, subresource)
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
    new = _completed(kind, new)
    validate(kind, new, old)
    _refuse_odd_definition(store, kind, new)
    new = to_stored(kind, new)
    if same(ownership.without_times(stored), ownership.without_times(new)):
        new = stored  # A newer time in managedFields is no reason to store the object again.
    return new if dry_run else replace(store, kind, stored, _within_size(kind, new))


def replace(store: Store, kind: Kind, old: Document, new: Document) -> Document:
    """Store a change unchecked. One that lets a deletion finish removes the object, and is never seen."""
    if is_deleting(old) and not is_held(kind, new) and not old["metadata"].get("deletionGracePeriodSeconds"):
        store.remove(kind, old)
        return new
    return old if same(old, new) else store.put(kind, new)


def replace_as(
    manager: str, store: Store, kind: Kind, old: Document, new: Document, subresource: str = ""
) -> Document:
    """Store a change that one of the cluster's own controllers makes, and record it in managedFields."""
    return replace(store, kind, old, ownership.record_update(kind, old, new, manager, subresource))


def is_held(kind: Kind, obj: Document) -> bool:
    return bool(finalizers_of(obj) or (kind is NAMESPACES and obj["spec"].get("finalizers")))


def _within_size(kind: Kind, obj: Document) -> Document:
    # Built-in kinds are stored as protobuf, whose size the fake cannot know.
    if not kind.custom or len(msgspec.json.encode(obj)) <= _ETCD_LIMIT:
        return obj
    obj = with_metadata(obj, managedFields=None)  # The real server also tries again without them.
    if len(msgspec.json.encode(obj)) > _ETCD_LIMIT:
        raise Failure(500, "etcdserver: request is too large", reason="")
    return obj


def _check_room(store: Store, kind: Kind, metadata: Document) -> None:
    name = metadata.get("name", "")
    if kind.terminating:
        raise forbidden(kind, name, "create not allowed while custom resource definition is terminating")
    if not kind.namespaced:
        return
    home = metadata["namespace"]
    namespace = store.find(NAMESPACES, None, home)
    if namespace is None:
        raise not_found(NAMESPACES, home)
    if is_deleting(namespace):
        raise forbidden(
            kind,
            name or metadata.get("generateName", ""),
            f"unable to create new content in namespace {home} because it is being terminated",
            StatusCause(
                "NamespaceTerminating", "metadata.namespace", f"namespace {home} is being terminated"
            ),
        )


def _generated_name(store: Store, kind: Kind, metadata: Document) -> str | None:
    while prefix := metadata.get("generateName"):
        # Not `random`: a test may have seeded that, and count on its sequence.
        name: str = prefix[:58] + "".join(secrets.choice(_SUFFIX_LETTERS) for _ in range(5))
        if store.find(kind, metadata.get("namespace"), name) is None:
            return name
    return None


def _within_reach(kind: Kind, old: Document, new: Document, subresource: str) -> Document:
    """An object's own endpoint leaves its status alone, and the status endpoint leaves its spec."""
    if subresource == "status" and kind.custom:
        # All other metadata is ignored, so a wrong UID in a patch goes unnoticed.
        result = with_metadata(old, managedFields=new["metadata"].get("managedFields"))
        carry(new, result, "status")
        return result
    result = dict(new)
    if subresource == "status":
        carry(old, result, "spec")
        result["status"] = {**_counts(kind), **new["status"]}
        if kind.name == "deployments.apps":
            return with_metadata(result, labels=old["metadata"].get("labels"))
        return with_metadata(result, ownerReferences=owners_of(old)) if kind is PODS else result
    if kind.has_status:
        carry(old, result, "status")
    if kind is NAMESPACES and subresource != "finalize":
        carry(old, result, "spec")
    return result


def _counts(kind: Kind) -> Document:
    return {key: value for key, value in FIRST_STATUS.get(kind.name, {}).items() if value in (0, {})}


def _is_new_generation(kind: Kind, old: Document, new: Document) -> bool:
    also = {"deployments.apps": "annotations", "endpointslices.discovery.k8s.io": "labels"}.get(kind.name, "")
    return not same(without(old, "metadata"), without(new, "metadata")) or (
        old["metadata"].get(also) != new["metadata"].get(also)
    )


def _completed(kind: Kind, obj: Document) -> Document:
    """What the server derives on every write."""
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


def _refuse_odd_definition(store: Store, kind: Kind, crd: Document) -> None:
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
