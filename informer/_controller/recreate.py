"""Deleting a child so that it can be created again, for `ensure(..., if_exists="recreate")`.

1. The server has refused to apply a body to an existing child.
2. A dry run asks whether the server would accept the same body as a new object. If so, the body is valid, and
   only the change is not allowed. This works for any kind, however its errors word "immutable".
3. The child is deleted, unless that would destroy stored data. The caller then creates it again.

If the process dies after step 3, the next `ensure` finds no child and creates it.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from informer._client import verbs
from informer._client.api_call import ApiCall, Outdated
from informer._controller.results import Requeue
from informer._controller.work import current_work
from informer._model.errors import AlreadyExists, ApiError, Conflict, Invalid, NotFound
from informer._model.object import Object, group_kind
from informer._model.resource import Resource
from informer._model.selectors import label_selector

NAMESPACE = ("", "Namespace")
CRD = ("apiextensions.k8s.io", "CustomResourceDefinition")
HOLD_DATA = {("", "PersistentVolumeClaim"), ("", "PersistentVolume"), NAMESPACE, CRD}
# The server gives one of these reasons for a change to an immutable field. An admission policy gives none.
_REASONS_FOR_IMMUTABLE = ("FieldValueInvalid", "FieldValueForbidden")


async def delete_to_recreate(
    call: ApiCall, resource: Resource, seen: Object, body: dict[str, Any], refusal: Invalid
) -> None:
    """Delete the child `seen`, to which the server has refused to apply `body`, or raise the reason not to.

    Raises Outdated if the server's object is no longer `seen`.
    """
    if not any(each.get("reason") in _REASONS_FOR_IMMUTABLE for each in refusal.details.get("causes") or ()):
        raise refusal
    if group_kind(seen) in HOLD_DATA:
        raise _not_recreated(refusal, f"deleting a {seen.kind} destroys the data in it")
    old = await call.find(resource, seen.key) if seen.partial else seen
    if old is None or (old.uid, old.resource_version) != (seen.uid, seen.resource_version):
        raise Outdated(refusal)
    if old.deleting:
        if list(old.finalizers) == ["orphan"]:  # The garbage collector removes this finalizer in a moment.
            raise Outdated(refusal)
        holders = ", ".join(old.finalizers) or "its grace period"
        message = f"{old.kind} {old.key} is still being deleted, and waits for {holders}"
        if current_work() is not None:  # This is no failure, and the child's delete event will wake the key.
            raise Requeue(after=30, reason="Recreating", message=message)
        raise Conflict(f"{message}: call ensure again once it has gone", 409, "Conflict")
    await _check_could_create(replace(call, dry_run=True, fence=None), body, old)
    try:
        await verbs.delete(call, old, _propagation(old, body, refusal), None, False, if_unchanged=True)
    except (NotFound, Conflict) as error:
        raise Outdated(error) from None


async def _check_could_create(dry_run: ApiCall, body: dict[str, Any], old: Object) -> None:
    """Raise the server's error if it would refuse to create `body` even after `old` has gone."""
    while True:
        try:
            await verbs.create(dry_run, body)
        except AlreadyExists:  # The server checks the name last, so everything else was accepted.
            pass
        except ApiError as error:
            # The server stops at the first port or address that is taken, before it validates the body. So
            # ask again without those that the old child will free.
            if (rest := _without_allocations_of(old, body, str(error))) == body:
                raise
            body = rest
            continue
        return


def _without_allocations_of(old: Object, body: dict[str, Any], message: str) -> dict[str, Any]:
    """Copy `body` without the node ports or cluster IPs of `old`, if `message` says that one is taken."""
    body = copy.deepcopy(body)
    spec = body.get("spec") or {}
    if "port is already allocated" in message:
        held = {*old.at("spec.ports[*].nodePort", ()), old.at("spec.healthCheckNodePort")}
        ports = [(each, "nodePort") for each in spec.get("ports") or ()]
        for parent, name in [*ports, (spec, "healthCheckNodePort")]:
            if parent.get(name) in held:
                parent.pop(name, None)
    elif "IP is already allocated" in message:
        wanted = {spec.get("clusterIP"), *(spec.get("clusterIPs") or ())}
        if wanted <= {None, *old.at("spec.clusterIPs", ())}:
            spec.pop("clusterIP", None)
            spec.pop("clusterIPs", None)
    return body


def _propagation(old: Object, body: dict[str, Any], refusal: Invalid) -> str:
    """Choose whether the dependents of `old` are deleted too. A new StatefulSet can adopt the old Pods."""
    if group_kind(old) != ("apps", "StatefulSet"):
        return "Background"
    selector = (body.get("spec") or {}).get("selector")
    if selector and label_selector(selector).matches(old.at("spec.template.metadata.labels", {})):
        return "Orphan"
    if old.at("spec.persistentVolumeClaimRetentionPolicy.whenDeleted") == "Delete":
        raise _not_recreated(refusal, "its persistentVolumeClaimRetentionPolicy would delete its claims too")
    return "Background"


def _not_recreated(refusal: Invalid, why: str) -> Invalid:
    message = f"{refusal}. It was not recreated, since {why}: undo the change, or delete the object yourself"
    return Invalid(message, refusal.status, refusal.reason, details=refusal.details)
