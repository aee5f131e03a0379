"""Delete: remove an object, or mark it and leave the rest to finalizers and the controllers."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec

from informer.testing._fake.documents import (
    Document,
    finalizers_of,
    is_deleting,
    same,
    timestamp,
    with_conditions,
    with_metadata,
)
from informer.testing._fake.kinds import DEFINITIONS, NAMESPACES, PODS, Kind
from informer.testing._fake.query import flag, integer
from informer.testing._fake.status import Failure, about, bad_value, forbidden, invalid_options, not_one_of
from informer.testing._fake.storage import Store
from informer.testing._fake.writes import is_held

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
    """A body, even an empty object, puts the query out of force."""
    if body is None:
        options = DeleteOptions(
            query.get("propagationPolicy"),
            flag(query, "orphanDependents") if "orphanDependents" in query else None,
            integer(query, "gracePeriodSeconds") if "gracePeriodSeconds" in query else None,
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
    """Return the object's last state, and whether it is gone."""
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
            marked = _mark(marked, 0)

    stays = is_held(kind, marked) or bool(marked["metadata"].get("deletionGracePeriodSeconds"))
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
                details=about(metadata["name"], kind.group, subject),
            )


def _finalizers_for(kind: Kind, obj: Document, options: DeleteOptions) -> list[str]:
    """The request's policy counts first, then one that the object carries, then the kind's default."""
    current = finalizers_of(obj)
    if kind.table == "events":  # they take no part in garbage collection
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


def _mark(obj: Document, grace: int) -> Document:
    if is_deleting(obj):
        return with_metadata(obj, deletionGracePeriodSeconds=grace)
    generation = obj["metadata"].get("generation")
    return with_metadata(
        obj,
        deletionTimestamp=timestamp(grace),
        deletionGracePeriodSeconds=grace,
        generation=generation and generation + 1,
    )


def _mark_pod(obj: Document, marked: Document, asked: int | None) -> Document:
    """A pod on a node has a grace period, which a later request can only shorten."""
    if asked is not None and asked < 0:
        asked = 1
    if is_deleting(obj):
        running = obj["metadata"]["deletionGracePeriodSeconds"]
        if not running:
            return marked
        if asked is None or asked >= running:
            return obj
        ends = timestamp(asked - running, than=obj["metadata"]["deletionTimestamp"])
        return with_metadata(marked, deletionTimestamp=ends, deletionGracePeriodSeconds=asked)
    if not obj["spec"].get("nodeName") or obj["status"].get("phase") in ("Succeeded", "Failed"):
        return _mark(marked, 0)
    own = obj["spec"].get("terminationGracePeriodSeconds")
    return _mark(marked, asked if asked is not None else own if isinstance(own, int) else 30)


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
