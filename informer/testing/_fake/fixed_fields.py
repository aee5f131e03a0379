"""The fields of built-in kinds that an update may not change."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from informer.testing._fake.documents import Document, dig, without
from informer.testing._fake.kinds import Kind
from informer.testing._fake.status import StatusCause, bad_value, not_allowed

IMMUTABLE = "field is immutable"

_FIXED = {
    "clusterrolebindings.rbac.authorization.k8s.io": ["roleRef"],
    "controllerrevisions.apps": ["data"],
    "daemonsets.apps": ["spec.selector"],
    "deployments.apps": ["spec.selector"],
    "endpointslices.discovery.k8s.io": ["addressType"],
    "ingressclasses.networking.k8s.io": ["spec.controller"],
    "jobs.batch": ["spec.completionMode"],
    "replicasets.apps": ["spec.selector"],
    "resourcequotas": ["spec.scopes"],
    "rolebindings.rbac.authorization.k8s.io": ["roleRef"],
    "storageclasses.storage.k8s.io": ["volumeBindingMode"],
}
# The fake fills in no defaults, so writing one out must not count as a change.
_DEFAULTS = {
    "apiGroup": "rbac.authorization.k8s.io",
    "apiVersion": "v1",
    "completionMode": "NonIndexed",
    "kind": "PersistentVolumeClaim",
    "phase": "Pending",
    "podManagementPolicy": "OrderedReady",
    "reclaimPolicy": "Delete",
    "volumeBindingMode": "Immediate",
    "volumeMode": "Filesystem",
}
_FIXED_IN_A_STATEFUL_SET = ("selector", "serviceName", "podManagementPolicy", "volumeClaimTemplates")


def forbidden_changes(kind: Kind, obj: Document, old: Document) -> Iterator[StatusCause]:
    def changed(path: str) -> bool:
        steps = path.split(".")
        return bool(_essence(dig(obj, *steps), steps[-1]) != _essence(dig(old, *steps), steps[-1]))

    yield from (bad_value(path, IMMUTABLE) for path in _FIXED.get(kind.name, ()) if changed(path))
    spec, before = obj.get("spec", {}), old.get("spec", {})
    match kind.name:
        case "jobs.batch":
            if (
                before.get("template")
                and not before.get("suspend")
                and spec.get("template") != before["template"]
            ):
                yield bad_value("spec.template", IMMUTABLE)
            # With neither completions nor parallelism, the real server sets both to 1.
            completions = [
                each.get("completions", None if "parallelism" in each else 1) for each in (spec, before)
            ]
            if (
                "completions" in spec
                and len(set(completions)) > 1
                and spec.get("completionMode") != "Indexed"
            ):
                yield bad_value("spec.completions", IMMUTABLE)
        case "statefulsets.apps":
            if fields := [field for field in _FIXED_IN_A_STATEFUL_SET if changed(f"spec.{field}")]:
                yield not_allowed("spec", f"updates to a StatefulSet's {', '.join(fields)} are forbidden")
        case "persistentvolumeclaims":
            free = [field for field in ("volumeName", "storageClassName") if not before.get(field)]
            if dig(old, "status", "phase") == "Bound":
                free += ["resources", "volumeAttributesClassName"]
            if _essence(without(spec, *free)) != _essence(without(before, *free)):
                yield not_allowed("spec", "spec is immutable, except the resources of a bound claim")
        case "services":
            if spec.get("clusterIP") and before.get("clusterIP") and changed("spec.clusterIP"):
                yield bad_value("spec.clusterIPs[0]", "may not change once set")
        case "storageclasses.storage.k8s.io":
            for field in filter(changed, ("parameters", "provisioner", "reclaimPolicy")):
                yield not_allowed(field, f"updates to {field} are forbidden")


def _essence(value: Any, name: str = "") -> Any:
    """A value without what is empty or a default. None if that leaves nothing."""
    if isinstance(value, dict):
        value = {key: kept for key, item in value.items() if (kept := _essence(item, key)) is not None}
    elif isinstance(value, list):
        value = list(map(_essence, value))
    return None if value in ("", {}, [], _DEFAULTS.get(name)) else value
