"""The checks behind a 422 Invalid.

All metadata is checked, and a custom object is checked against its schema. Of the rules for the body of a
built-in kind, the fake has only those that tests commonly run into. Each check yields what it finds wrong.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from informer._model.validation import is_label_value, is_qualified_name
from informer.testing._fake.kinds import DEFINITIONS, EVENTS, NEW_EVENTS, PODS, Document, Kind
from informer.testing._fake.messages import (
    StatusCause,
    bad_value,
    invalid,
    not_allowed,
    not_one_of,
    required,
    too_long,
)
from informer.testing._fake.schema import unfit_defaults, untyped_parts, violations
from informer.testing._fake.storage import dig, finalizers_of, is_deleting, owners_of, without

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_DATA_KEY = re.compile(r"(?!\.$|\.\.)[-._a-zA-Z0-9]{1,253}")
_NAME_RULES = {
    "subdomain": (re.compile(rf"(?=.{{1,253}}$){_SUBDOMAIN}"), "a lowercase RFC 1123 subdomain"),
    "label": (re.compile(rf"(?=.{{1,63}}$){_LABEL}"), "a lowercase RFC 1123 label"),
    "service": (re.compile(rf"(?=[a-z].{{0,62}}$){_LABEL}"), "a DNS-1035 label"),
    "segment": (re.compile(r"(?!\.\.?$)[^/%]+"), "usable as one step of a path"),
}
_IMMUTABLE = "field is immutable"
_WORD_RULE = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"
_KEY_RULE = f"must be {_WORD_RULE}, after an optional DNS subdomain and '/'"
_STANDARD_FINALIZERS = ("kubernetes", "orphan", "foregroundDeletion")
_BARE_FINALIZERS_ALLOWED = ("coordination.k8s.io", "apiextensions.k8s.io", "policy")
_MUTABLE_IN_A_POD = (
    "containers",
    "initContainers",
    "activeDeadlineSeconds",
    "tolerations",
    "terminationGracePeriodSeconds",
)
_REASON = re.compile(r"[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?")


def validate(kind: Kind, obj: Document, old: Document | None = None) -> None:
    """Raise a 422 that lists all that is wrong with `obj`. For an update, `old` is the stored state."""
    causes = [*_check_name(kind, obj["metadata"]), *_check_metadata(kind, obj)]
    if old is not None:
        causes += [*_check_metadata_change(obj, old), *_check_immutable_fields(kind, obj, old)]
    if kind.schema is not None:
        typed = {"apiVersion": kind.api_version, "kind": kind.kind}
        causes += violations(kind.schema, typed | obj, old and typed | old)
        causes += _check_scaled_fields(kind, obj)
    elif check := _BODY_CHECKS.get(kind.name):
        causes += check(obj, old)
    if causes:
        group = EVENTS.group if kind is NEW_EVENTS else kind.group
        raise invalid(group, kind.kind, obj["metadata"].get("name", ""), causes)


def _check_name(kind: Kind, metadata: Document) -> Iterator[StatusCause]:
    pattern, rule = _NAME_RULES[kind.name_rule]
    # generateName may end in a dash. The real server then replaces its last two characters with one letter,
    # and checks the result as a name.
    if "generateName" in metadata and not pattern.fullmatch(re.sub(".-$", "a", metadata["generateName"])):
        yield bad_value("metadata.generateName", f"must begin {rule}")
    if "name" not in metadata:
        yield required("metadata.name", "name or generateName is required")
    elif not pattern.fullmatch(metadata["name"]):
        yield bad_value("metadata.name", f"must be {rule}")


def _check_metadata(kind: Kind, obj: Document) -> Iterator[StatusCause]:
    metadata = obj["metadata"]
    for key, value in metadata.get("labels", {}).items():
        if not is_qualified_name(key):
            yield bad_value("metadata.labels", f'the key "{key}" {_KEY_RULE}')
        if not is_label_value(value):
            yield bad_value("metadata.labels", f'the value of "{key}" must be empty or {_WORD_RULE}')
    annotations = metadata.get("annotations", {})
    for key in annotations:
        if not is_qualified_name(key.lower()):
            yield bad_value("metadata.annotations", f'the key "{key}" {_KEY_RULE}')
    if sum(len(key) + len(value.encode()) for key, value in annotations.items()) > 256 * 1024:
        yield too_long("metadata.annotations", 256 * 1024)

    for reference in owners_of(obj):
        for key in ("apiVersion", "kind", "name", "uid"):
            if not reference.get(key):
                yield bad_value(f"metadata.ownerReferences.{key}", "must not be empty")
        if (reference.get("apiVersion"), reference.get("kind")) == ("v1", "Event"):
            yield bad_value("metadata.ownerReferences", "an Event is disallowed from being an owner")
    if sum(reference.get("controller", False) for reference in owners_of(obj)) > 1:
        yield bad_value("metadata.ownerReferences", "Only one reference can have Controller set to true")

    finalizers = finalizers_of(obj)
    for name in finalizers:
        if not is_qualified_name(name):
            yield bad_value("metadata.finalizers", f'"{name}" {_KEY_RULE}')
    if "orphan" in finalizers and "foregroundDeletion" in finalizers:
        yield bad_value("metadata.finalizers", "finalizer orphan and foregroundDeletion cannot be both set")
    if not kind.custom and kind.group not in _BARE_FINALIZERS_ALLOWED:
        for index, name in enumerate(finalizers):
            if "/" not in name and name not in _STANDARD_FINALIZERS:
                why = f'"{name}" is neither a standard finalizer name nor is it fully qualified'
                yield bad_value(f"metadata.finalizers[{index}]", why)


def _check_metadata_change(obj: Document, old: Document) -> Iterator[StatusCause]:
    if is_deleting(old) and (added := sorted({*finalizers_of(obj)} - {*finalizers_of(old)})):
        why = f"no new finalizers can be added if the object is being deleted, found new finalizers {added}"
        yield not_allowed("metadata.finalizers", why)
    for key in ("uid", "deletionTimestamp", "deletionGracePeriodSeconds"):
        if obj["metadata"].get(key) != old["metadata"].get(key):
            yield bad_value(f"metadata.{key}", _IMMUTABLE)


def _check_data(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    """Check the keys and the size of a ConfigMap or Secret, and that an immutable one stays unchanged."""
    for field in ("data", "binaryData"):
        for key in obj.get(field, ()):
            if not _DATA_KEY.fullmatch(key):
                yield bad_value(f"{field}[{key}]", "a key must consist of letters, digits, '-', '_' or '.'")
    for key in obj.get("data", {}).keys() & obj.get("binaryData", {}).keys():
        yield bad_value(f"data[{key}]", "duplicate of key present in binaryData")
    # Of the two kinds, only a Secret has `type`. Base64 is used in a Secret's `data` and a ConfigMap's
    # `binaryData`, and counts with its decoded size.
    encoded = "data" if "type" in obj else "binaryData"
    size = sum(
        len(value.rstrip("=")) * 3 // 4 if field == encoded else len(value.encode())
        for field in ("data", "binaryData")
        for value in obj.get(field, {}).values()
    )
    if size > 1024 * 1024:
        place = "data" if "type" in obj else "[]"
        yield too_long(place, 1024 * 1024)
    if old is None:
        return
    if obj.get("type") != old.get("type"):
        yield bad_value("type", _IMMUTABLE)
    if old.get("immutable"):
        for field in ("immutable", "data", "binaryData"):
            if obj.get(field) != old.get(field):
                yield not_allowed(field, f"{_IMMUTABLE} when `immutable` is set")


def _check_pod(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    if not obj["spec"].get("containers"):
        yield required("spec.containers")
    if old is None or old["spec"].get("schedulingGates"):
        return
    if without(obj["spec"], *_MUTABLE_IN_A_POD) != without(old["spec"], *_MUTABLE_IN_A_POD):
        yield not_allowed("spec", "pod updates may change little more than images and tolerations")


def _check_job(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    if len(obj["metadata"].get("name", "")) > 63 and not obj["spec"].get("manualSelector"):
        yield bad_value(
            "spec.template.labels", "a Job's name becomes a label, so it has at most 63 characters"
        )


def _check_cron_job(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    if len(obj["metadata"].get("name", "")) > 52:
        yield bad_value("metadata.name", "must be no more than 52 characters")


def _check_conditions(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    """Check `status.conditions` against the rules of metav1.Condition."""
    seen = set()
    for index, condition in enumerate(obj["status"].get("conditions") or ()):
        place, name, reason = (
            f"status.conditions[{index}]",
            condition.get("type", ""),
            condition.get("reason"),
        )
        if name in seen:
            yield StatusCause("FieldValueDuplicate", f"{place}.type", "Duplicate value")
        seen.add(name)
        if not is_qualified_name(name):
            yield bad_value(f"{place}.type", _KEY_RULE)
        if condition.get("status") not in (statuses := ("False", "True", "Unknown")):
            yield not_one_of(f"{place}.status", statuses)
        if condition.get("observedGeneration", 0) < 0:
            yield bad_value(f"{place}.observedGeneration", "must be greater than or equal to zero")
        yield from (
            required(f"{place}.{key}") for key in ("lastTransitionTime", "reason") if not condition.get(key)
        )
        if reason and not _REASON.fullmatch(reason):
            yield bad_value(f"{place}.reason", f"must match {_REASON.pattern}")
        for key, limit in (("reason", 1024), ("message", 32768)):
            if len(condition.get(key, "").encode()) > limit:
                yield too_long(f"{place}.{key}", limit)


def _check_lease(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    if obj["spec"].get("leaseDurationSeconds", 1) <= 0:
        yield bad_value("spec.leaseDurationSeconds", "must be greater than 0")
    if obj["spec"].get("leaseTransitions", 0) < 0:
        yield bad_value("spec.leaseTransitions", "must be greater than or equal to 0")


def _check_event(
    obj: Document, old: Document | None, reporter: str = "reportingComponent"
) -> Iterator[StatusCause]:
    """Check an Event. `reporter` is the name of its reportingComponent field in the client's API group."""
    object_namespace, namespace = obj["involvedObject"].get("namespace"), obj["metadata"]["namespace"]
    if obj["eventTime"] is None:
        misplaced = namespace != (object_namespace or "default")
    else:
        misplaced = not object_namespace and namespace not in ("default", "kube-system")
    if misplaced:
        yield bad_value("involvedObject.namespace", "does not match event.namespace")
    if obj["eventTime"] is not None:
        for key in ("reportingComponent", "reportingInstance", "action", "reason"):
            if not obj.get(key):
                yield required(reporter if key == "reportingComponent" else key)
        if not is_qualified_name(obj["reportingComponent"]):
            yield bad_value(reporter, _KEY_RULE)
        for key, limit in (("reportingInstance", 128), ("action", 128), ("reason", 128), ("message", 1024)):
            if len(str(obj.get(key, "")).encode()) > limit:
                yield bad_value(key, f"can have at most {limit} bytes")


def _check_new_event(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    """Check an Event of events.k8s.io, which has stricter rules than the core group."""
    yield from _check_event(obj, old, "reportingController")
    if "series" in obj and obj["series"] != dig(old, "series"):
        if obj["series"].get("count", 0) < 2:
            yield bad_value("series.count", "should be at least 2")
        if "lastObservedTime" not in obj["series"]:
            yield required("series.lastObservedTime")
    if old is not None:
        for key in NEW_EVENTS.fields:
            if key != "series" and obj.get(key) != old.get(key):
                yield bad_value(key, _IMMUTABLE)
        return
    if obj["eventTime"] is None:
        yield required("eventTime")
    if obj.get("type") not in ("Normal", "Warning"):
        yield bad_value("type", "must be Normal or Warning")
    for key in ("firstTimestamp", "lastTimestamp", "count", "source"):
        if obj.get(key):
            yield bad_value(key, "needs to be unset")


def _check_definition(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    spec, names = obj["spec"], obj["spec"]["names"]
    group, versions = spec.get("group", ""), spec["versions"]
    if obj["metadata"].get("name") != f"{names.get('plural', '')}.{group}":
        yield bad_value("metadata.name", 'must be spec.names.plural+"."+spec.group')
    if "." not in group:
        yield bad_value("spec.group", "should be a domain with at least one dot")
    approval = "api-approved.kubernetes.io"
    if group.endswith((".k8s.io", ".kubernetes.io")) and not dig(obj, "metadata", "annotations", approval):
        yield required(f"metadata.annotations[{approval}]", "protected groups must have approval annotation")
    if "scope" not in spec:
        yield required("spec.scope")
    elif spec["scope"] not in ("Cluster", "Namespaced"):
        yield not_one_of("spec.scope", ("Cluster", "Namespaced"))
    elif old is not None and spec["scope"] != old["spec"]["scope"]:
        yield bad_value("spec.scope", _IMMUTABLE)
    yield from (required(f"spec.names.{key}") for key in ("plural", "kind") if key not in names)
    if old is not None and names.get("kind") != old["spec"]["names"]["kind"]:
        yield bad_value("spec.names.kind", _IMMUTABLE)
    for index, version in enumerate(versions):
        if not _NAME_RULES["service"][0].fullmatch(version.get("name", "")):
            yield bad_value(f"spec.versions[{index}].name", "must be a DNS-1035 label")
        schema, place = dig(version, "schema", "openAPIV3Schema"), f"spec.versions[{index}].schema"
        if not isinstance(schema, dict):
            yield required(f"{place}.openAPIV3Schema")
            continue
        if all(other.get("schema") == version["schema"] for other in versions):
            # The real server reports this path if all versions have the same schema.
            place = "spec.validation"
        untyped = list(untyped_parts(schema, f"{place}.openAPIV3Schema"))
        yield from (required(f"{part}.type", "must not be empty") for part in untyped)
        if not untyped:
            yield from unfit_defaults(schema, f"{place}.openAPIV3Schema")
        if (paths := dig(version, "subresources", "scale")) is not None:
            alike = all(other.get("subresources") == version["subresources"] for other in versions)
            yield from _check_scale_paths(paths, "spec" if alike else f"spec.versions[{index}]")
    listed = [version.get("name") for version in versions]
    if len(set(listed)) != len(listed):
        yield bad_value("spec.versions", "must contain unique version names")
    if sum(version["storage"] for version in versions) != 1:
        yield bad_value("spec.versions", "must have exactly one version marked as storage version")
    for index, name in enumerate(obj["status"].get("storedVersions") or ()):
        if name not in listed:
            why = f"{name} was once the storage version, so it must stay in spec.versions"
            yield bad_value(f"status.storedVersions[{index}]", why)


def _check_scale_paths(paths: Document, place: str) -> Iterator[StatusCause]:
    """Check the paths with which a CRD declares its scale subresource."""
    for name, roots in (
        ("specReplicasPath", (".spec.",)),
        ("statusReplicasPath", (".status.",)),
        ("labelSelectorPath", (".spec.", ".status.")),
    ):
        field = f"{place}.subresources.scale.{name}"
        if paths.get(name) and not paths[name].startswith(roots):
            yield bad_value(field, f"should be a json path under {' or '.join(roots)}")
        elif not paths.get(name) and name != "labelSelectorPath":
            yield required(field)


def _check_scaled_fields(kind: Kind, obj: Document) -> Iterator[StatusCause]:
    """Check the fields of a custom object that its scale subresource reads."""
    for name, path in kind.scale.items():
        value, field = dig(obj, *path), "." + ".".join(path)
        if name == "labelSelectorPath":
            if not isinstance(value, str | None):
                yield bad_value(field, "should be a string")
        elif value is not None and not (type(value) is int and 0 <= value < 2**31):
            yield bad_value(field, "should be a non-negative integer of 32 bits")


_BODY_CHECKS = {
    "configmaps": _check_data,
    "secrets": _check_data,
    "events": _check_event,
    "cronjobs.batch": _check_cron_job,
    "poddisruptionbudgets.policy": _check_conditions,
    "jobs.batch": _check_job,
    "leases.coordination.k8s.io": _check_lease,
    PODS.name: _check_pod,
    NEW_EVENTS.name: _check_new_event,
    DEFINITIONS.name: _check_definition,
}


# Fields that an update may not change

_IMMUTABLE_FIELDS = {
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
# The defaults of immutable fields and of their parts, by field name. The fake does not fill in defaults, so
# an update that only writes out a default must not count as a change.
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
_IMMUTABLE_IN_A_STATEFUL_SET = ("selector", "serviceName", "podManagementPolicy", "volumeClaimTemplates")


def _check_immutable_fields(kind: Kind, obj: Document, old: Document) -> Iterator[StatusCause]:
    def changed(path: str) -> bool:
        steps = path.split(".")
        return bool(
            _without_defaults(dig(obj, *steps), steps[-1]) != _without_defaults(dig(old, *steps), steps[-1])
        )

    yield from (bad_value(path, _IMMUTABLE) for path in _IMMUTABLE_FIELDS.get(kind.name, ()) if changed(path))
    spec, before = obj.get("spec", {}), old.get("spec", {})
    match kind.name:
        case "jobs.batch":
            if (
                before.get("template")
                and not before.get("suspend")
                and spec.get("template") != before["template"]
            ):
                yield bad_value("spec.template", _IMMUTABLE)
            # With neither completions nor parallelism, the real server sets both to 1.
            completions = [
                each.get("completions", None if "parallelism" in each else 1) for each in (spec, before)
            ]
            if (
                "completions" in spec
                and len(set(completions)) > 1
                and spec.get("completionMode") != "Indexed"
            ):
                yield bad_value("spec.completions", _IMMUTABLE)
        case "statefulsets.apps":
            if fields := [field for field in _IMMUTABLE_IN_A_STATEFUL_SET if changed(f"spec.{field}")]:
                yield not_allowed("spec", f"updates to a StatefulSet's {', '.join(fields)} are forbidden")
        case "persistentvolumeclaims":
            mutable = [field for field in ("volumeName", "storageClassName") if not before.get(field)]
            if dig(old, "status", "phase") == "Bound":
                mutable += ["resources", "volumeAttributesClassName"]
            if _without_defaults(without(spec, *mutable)) != _without_defaults(without(before, *mutable)):
                yield not_allowed("spec", "spec is immutable, except the resources of a bound claim")
        case "services":
            if spec.get("clusterIP") and before.get("clusterIP") and changed("spec.clusterIP"):
                yield bad_value("spec.clusterIPs[0]", "may not change once set")
        case "storageclasses.storage.k8s.io":
            for field in filter(changed, ("parameters", "provisioner", "reclaimPolicy")):
                yield not_allowed(field, f"updates to {field} are forbidden")


def _without_defaults(value: Any, name: str = "") -> Any:
    """Return `value` without its empty and default parts, or None if nothing else is left.

    `name` is the name of the field that holds the value.
    """
    if isinstance(value, dict):
        value = {
            key: kept for key, item in value.items() if (kept := _without_defaults(item, key)) is not None
        }
    elif isinstance(value, list):
        value = list(map(_without_defaults, value))
    return None if value in ("", {}, [], _DEFAULTS.get(name)) else value
