"""The checks behind a 422: all of the metadata, and the few of a built-in body that tests trip over."""

from __future__ import annotations

import re
from collections.abc import Iterator

from informer._model.validation import is_label_value, is_qualified_name
from informer.testing._fake.documents import Document, dig, finalizers_of, is_deleting, owners_of, without
from informer.testing._fake.fixed_fields import IMMUTABLE, forbidden_changes
from informer.testing._fake.kinds import DEFINITIONS, EVENTS, NEW_EVENTS, PODS, Kind
from informer.testing._fake.schema import untyped_parts, violations
from informer.testing._fake.status import (
    StatusCause,
    bad_value,
    invalid,
    not_allowed,
    not_one_of,
    required,
    too_long,
)

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_DATA_KEY = re.compile(r"(?!\.$|\.\.)[-._a-zA-Z0-9]{1,253}")
_NAME_RULES = {
    "subdomain": (re.compile(rf"(?=.{{1,253}}$){_SUBDOMAIN}"), "a lowercase RFC 1123 subdomain"),
    "label": (re.compile(rf"(?=.{{1,63}}$){_LABEL}"), "a lowercase RFC 1123 label"),
    "service": (re.compile(rf"(?=[a-z].{{0,62}}$){_LABEL}"), "a DNS-1035 label"),
    "segment": (re.compile(r"(?!\.\.?$)[^/%]+"), "usable as one step of a path"),
}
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
    causes = [*_name(kind, obj["metadata"]), *_metadata(kind, obj)]
    if old is not None:
        causes += [*_metadata_change(obj, old), *forbidden_changes(kind, obj, old)]
    if kind.schema is not None:
        typed = {"apiVersion": kind.api_version, "kind": kind.kind}
        causes += violations(kind.schema, typed | obj, old and typed | old)
    elif check := _BODY_CHECKS.get(kind.name):
        causes += check(obj, old)
    if causes:
        group = EVENTS.group if kind is NEW_EVENTS else kind.group
        raise invalid(group, kind.kind, obj["metadata"].get("name", ""), causes)


def _name(kind: Kind, metadata: Document) -> Iterator[StatusCause]:
    pattern, rule = _NAME_RULES[kind.name_rule]
    # A prefix may end in a dash. The real server checks it with one letter in place of its last two.
    if "generateName" in metadata and not pattern.fullmatch(re.sub(".-$", "a", metadata["generateName"])):
        yield bad_value("metadata.generateName", f"must begin {rule}")
    if "name" not in metadata:
        yield required("metadata.name", "name or generateName is required")
    elif not pattern.fullmatch(metadata["name"]):
        yield bad_value("metadata.name", f"must be {rule}")


def _metadata(kind: Kind, obj: Document) -> Iterator[StatusCause]:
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


def _metadata_change(obj: Document, old: Document) -> Iterator[StatusCause]:
    if is_deleting(old) and (added := sorted({*finalizers_of(obj)} - {*finalizers_of(old)})):
        why = f"no new finalizers can be added if the object is being deleted, found new finalizers {added}"
        yield not_allowed("metadata.finalizers", why)
    for key in ("uid", "deletionTimestamp", "deletionGracePeriodSeconds"):
        if obj["metadata"].get(key) != old["metadata"].get(key):
            yield bad_value(f"metadata.{key}", IMMUTABLE)


def _data(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    for field in ("data", "binaryData"):
        for key in obj.get(field, ()):
            if not _DATA_KEY.fullmatch(key):
                yield bad_value(f"{field}[{key}]", "a key must consist of letters, digits, '-', '_' or '.'")
    for key in obj.get("data", {}).keys() & obj.get("binaryData", {}).keys():
        yield bad_value(f"data[{key}]", "duplicate of key present in binaryData")
    # Only a Secret has a type. Its data is in base64, as binary data is.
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
        yield bad_value("type", IMMUTABLE)
    if old.get("immutable"):
        for field in ("immutable", "data", "binaryData"):
            if obj.get(field) != old.get(field):
                yield not_allowed(field, f"{IMMUTABLE} when `immutable` is set")


def _pod(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    if not obj["spec"].get("containers"):
        yield required("spec.containers")
    if old is None or old["spec"].get("schedulingGates"):
        return
    if without(obj["spec"], *_MUTABLE_IN_A_POD) != without(old["spec"], *_MUTABLE_IN_A_POD):
        yield not_allowed("spec", "pod updates may change little more than images and tolerations")


def _job(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    if len(obj["metadata"].get("name", "")) > 63 and not obj["spec"].get("manualSelector"):
        yield bad_value(
            "spec.template.labels", "a Job's name becomes a label, so it has at most 63 characters"
        )


def _cron_job(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    if len(obj["metadata"].get("name", "")) > 52:
        yield bad_value("metadata.name", "must be no more than 52 characters")


def _conditions(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    """The rules of metav1.Condition. The other kinds that the fake serves take any condition."""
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


def _lease(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    if obj["spec"].get("leaseDurationSeconds", 1) <= 0:
        yield bad_value("spec.leaseDurationSeconds", "must be greater than 0")
    if obj["spec"].get("leaseTransitions", 0) < 0:
        yield bad_value("spec.leaseTransitions", "must be greater than or equal to 0")


def _event(
    obj: Document, old: Document | None, reporter: str = "reportingComponent"
) -> Iterator[StatusCause]:
    about, home = obj["involvedObject"].get("namespace"), obj["metadata"]["namespace"]
    if obj["eventTime"] is None:
        misplaced = home != (about or "default")
    else:
        misplaced = not about and home not in ("default", "kube-system")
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


def _new_event(obj: Document, old: Document | None) -> Iterator[StatusCause]:
    yield from _event(obj, old, "reportingController")
    if "series" in obj and obj["series"] != dig(old, "series"):
        if obj["series"].get("count", 0) < 2:
            yield bad_value("series.count", "should be at least 2")
        if "lastObservedTime" not in obj["series"]:
            yield required("series.lastObservedTime")
    if old is not None:
        for key in NEW_EVENTS.fields:
            if key != "series" and obj.get(key) != old.get(key):
                yield bad_value(key, IMMUTABLE)
        return
    if obj["eventTime"] is None:
        yield required("eventTime")
    if obj.get("type") not in ("Normal", "Warning"):
        yield bad_value("type", "must be Normal or Warning")
    for key in ("firstTimestamp", "lastTimestamp", "count", "source"):
        if obj.get(key):
            yield bad_value(key, "needs to be unset")


def _definition(obj: Document, old: Document | None) -> Iterator[StatusCause]:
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
        yield bad_value("spec.scope", IMMUTABLE)
    yield from (required(f"spec.names.{key}") for key in ("plural", "kind") if key not in names)
    if old is not None and names.get("kind") != old["spec"]["names"]["kind"]:
        yield bad_value("spec.names.kind", IMMUTABLE)
    for index, version in enumerate(versions):
        if not _NAME_RULES["service"][0].fullmatch(version.get("name", "")):
            yield bad_value(f"spec.versions[{index}].name", "must be a DNS-1035 label")
        schema, place = dig(version, "schema", "openAPIV3Schema"), f"spec.versions[{index}].schema"
        if not isinstance(schema, dict):
            yield required(f"{place}.openAPIV3Schema")
            continue
        if all(other.get("schema") == version["schema"] for other in versions):
            place = "spec.validation"  # the real server's name for a schema that all versions share
        for part in untyped_parts(schema, f"{place}.openAPIV3Schema"):
            yield required(f"{part}.type", "must not be empty")
    listed = [version.get("name") for version in versions]
    if len(set(listed)) != len(listed):
        yield bad_value("spec.versions", "must contain unique version names")
    if sum(version["storage"] for version in versions) != 1:
        yield bad_value("spec.versions", "must have exactly one version marked as storage version")
    for index, name in enumerate(obj["status"].get("storedVersions") or ()):
        if name not in listed:
            why = f"{name} was once the storage version, so it must stay in spec.versions"
            yield bad_value(f"status.storedVersions[{index}]", why)


_BODY_CHECKS = {
    "configmaps": _data,
    "secrets": _data,
    "events": _event,
    "cronjobs.batch": _cron_job,
    "poddisruptionbudgets.policy": _conditions,
    "jobs.batch": _job,
    "leases.coordination.k8s.io": _lease,
    PODS.name: _pod,
    NEW_EVENTS.name: _new_event,
    DEFINITIONS.name: _definition,
}
