"""Decides what becomes of the fields that a child's body no longer has, by editing its managedFields.

The server removes a field that an apply leaves out, but only if no other manager owns the field too. That
rule is wrong for `ensure` in two ways, so the owners are corrected just before such an apply.

- Whoever created the child owns its fields for ever, even an operator that is long gone. So other managers
  lose their share of each dropped field, and the apply removes it. Another controller's `ensure` keeps its
  share, because that controller would only set the field again.
- A few fields are dropped so that somebody else can set them, such as `replicas` for an autoscaler. Such a
  field moves from our Apply entry to an Update entry with the same name, and the apply leaves it alone.

The edit changes no value, and is guarded by the resourceVersion. A crash after it does no harm.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from informer._client import verbs
from informer._client.api_call import ApiCall, Outdated
from informer._controller.applied import Applied, FieldSet, is_apply_by, item_matcher
from informer._model import rawjson
from informer._model.errors import Conflict, Forbidden, NotFound
from informer._model.object import Object
from informer._model.resource import Resource, ResourceName, url_path

Document: TypeAlias = dict[str, Any]
# The keys that lead to one field in a FieldSet, such as ("f:spec", "f:replicas").
Steps: TypeAlias = tuple[str, ...]

# The start of the annotation that `ensure` puts on a child. The annotation holds the controller's name.
MARK_PREFIX = "kube-informer/ensured-by-"
# The parts of the metadata that a manager can own, and that can change.
OWNABLE_METADATA = ("labels", "annotations", "ownerReferences", "finalizers")

_REPLICAS: Steps = ("f:spec", "f:replicas")
_ABSENT = object()


def without_delegated(resource: Resource, body: Document) -> Document:
    """Return `body` without the placeholders that would wipe a value which Kubernetes itself maintains."""
    if _is_aggregated_role(resource, body):
        return {name: value for name, value in body.items() if name != "rules"}
    if isinstance(spec := body.get("spec"), dict) and spec.get("replicas", _ABSENT) is None:
        return {**body, "spec": {name: value for name, value in spec.items() if name != "replicas"}}
    return body


def _is_aggregated_role(resource: Resource, body: Document) -> bool:
    return str(resource) == "clusterroles.rbac.authorization.k8s.io" and bool(body.get("aggregationRule"))


def may_drop_fields(last: Applied | None, current: Object, body: Document) -> bool:
    """Whether `body` may lack a field that our previous apply to `current` had. This makes no request."""
    if last is not None and last.uid == current.uid and last.fields:
        return any(_dropped(last.fields, body))
    return current.partial or not _has_all_fields(body, ownable_part(current.to_dict()))


def _has_all_fields(wanted: Any, stored: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(stored, dict):
        return all(name in wanted and _has_all_fields(wanted[name], each) for name, each in stored.items())
    return wanted == stored or not isinstance(stored, dict | list)


def ownable_part(obj: Document) -> Document:
    """Return `obj` without its status, and without the metadata that names it or that the server sets."""
    metadata = {name: obj["metadata"][name] for name in OWNABLE_METADATA if name in obj["metadata"]}
    return {name: value for name, value in obj.items() if name != "status"} | {"metadata": metadata}


async def read_with_owners(call: ApiCall, resource: Resource, seen: Object) -> Document:
    """Read the object `seen` from the server, with its managedFields, which caches do not keep.

    Raises Outdated if the object is gone, or if the metadata that shows whose child it is has changed.
    """
    try:
        reply = await call.send("GET", resource, url_path(resource, seen.namespace or "", seen.name))
    except NotFound as error:
        raise Outdated(error) from None
    live = call.reader(resource, keep_managed_fields=True).read(reply)

    def identity(obj: Object) -> object:
        return obj.uid, obj.deleting, obj.owner_references, obj.labels, obj.annotations

    if live.resource_version != seen.resource_version and identity(live) != identity(seen):
        raise Outdated("its metadata has changed")
    return live.to_dict()


async def patch_if_unchanged(call: ApiCall, seen: Object, operations: list[Document]) -> Object:
    """Send a JSON patch, or raise Outdated if the server's object is no longer exactly `seen`."""
    try:
        return await verbs.patch(call, seen, operations, if_unchanged=True)
    except (Conflict, NotFound) as error:
        raise Outdated(error) from None


async def release_dropped(
    call: ApiCall, resource: Resource, current: Object, body: Document, manager: str
) -> Object:
    """Correct the owners of the fields that `body` drops, and return the state to which to apply `body`."""
    live = await read_with_owners(call, resource, current)
    entries: list[Document] = live["metadata"].get("managedFields") or []
    ours = next((each for each in entries if is_apply_by(each, manager)), {})
    dropped = set(_dropped(ours.get("fieldsV1") or {}, body))
    delegated = await _delegated(call, resource, live, body, dropped)
    annotations = live["metadata"].get("annotations") or {}
    controllers = [value for name, value in annotations.items() if name.startswith(MARK_PREFIX)]

    def corrected(entry: Document) -> Document:
        if entry is not ours and any(is_apply_by(entry, each) for each in controllers):
            return entry
        lost = delegated if entry is ours else dropped - delegated
        return {**entry, "fieldsV1": _without(entry.get("fieldsV1") or {}, lost)}

    edited = [corrected(each) for each in entries]
    if delegated:
        _add_to_update_entry(edited, {**ours, "operation": "Update", "fieldsV1": {}}, delegated)
    if edited == entries:
        return Object.from_dict(live)
    value = [each for each in edited if each.get("fieldsV1")]
    return await patch_if_unchanged(
        call, Object.from_dict(live), [{"op": "add", "path": "/metadata/managedFields", "value": value}]
    )


def _add_to_update_entry(entries: list[Document], blank: Document, fields: set[Steps]) -> None:
    """Add `fields` to the entry that has the same identity as `blank`. If there is none, append `blank`."""
    identity = ("manager", "operation", "apiVersion", "subresource")
    entry = next(
        (each for each in entries if all(each.get(key) == blank.get(key) for key in identity)), blank
    )
    if entry is blank:
        entries.append(blank)
    for steps in fields:
        branch = entry["fieldsV1"]
        for step in steps[:-1]:
            branch = branch.setdefault(step, {})
            branch["."] = {}  # The entry owns each enclosing map too, or the apply could remove the map.
        branch[steps[-1]] = {}


# Sets of fields


def _dropped(fields: FieldSet, wanted: Any, above: Steps = ()) -> Iterator[Steps]:
    """Yield the fields that `wanted` lacks. A list item is yielded whole, and a map member by member."""
    for step, inside in fields.items():
        if step == ".":
            continue
        value = _member(wanted, step, inside)
        if value is _ABSENT and not (inside and step.startswith("f:")):
            yield (*above, step)
        else:
            yield from _dropped(inside, value, (*above, step))


def _member(value: Any, step: str, inside: FieldSet) -> Any:
    """Return the member of `value` that the FieldSet's entry `step: inside` names, or else _ABSENT."""
    if step.startswith("f:"):
        return value.get(step[2:], _ABSENT) if isinstance(value, dict) else _ABSENT
    matches = item_matcher(step)
    items = [each for at, each in enumerate(value if isinstance(value, list) else ()) if matches(at, each)]
    if step.startswith("k:"):
        # An item may omit a key that has a default, such as a port's protocol. Such an item is the same item
        # as before only if the previous apply omitted that key too.
        keys = rawjson.decode(step[2:].encode()).keys()
        items = [each for each in items if not any(f"f:{key}" in inside for key in keys - each.keys())]
        items.sort(key=lambda each: len(keys - each.keys()))
    return items[0] if items else _ABSENT


def _without(fields: FieldSet, lost: set[Steps], above: Steps = ()) -> FieldSet:
    """Return a copy of `fields` without the `lost` ones, and without the maps and lists that this empties."""
    kept = {}
    for step, inside in fields.items():
        steps = (*above, step)
        if steps in lost and not (inside and step.startswith("f:")):
            continue
        rest = _without(inside, lost, steps)
        if rest == inside or rest.keys() - {"."}:
            kept[step] = rest
    return kept


# Fields that are dropped so that somebody else can set them


async def _delegated(
    call: ApiCall, resource: Resource, live: Document, body: Document, dropped: set[Steps]
) -> set[Steps]:
    """Return those of the `dropped` fields that must keep their values."""
    if _is_aggregated_role(resource, body):
        return dropped & {("f:rules",)}
    numbers = {}
    for steps in dropped:
        value: Any = live
        for step in steps:
            value = _member(value, step, {}) if step.startswith("f:") else None
        if steps[0] == "f:spec" and type(value) is int:
            numbers[steps] = value
    if not numbers:
        return set()
    mapper = await call.discovery.refresh_through(call.channel)  # A CRD can gain the subresource at any time.
    if "scale" not in mapper.subresources_of(resource):
        return set()
    return numbers.keys() & await _fields_behind_scale(call, resource, live, numbers)


async def _fields_behind_scale(
    call: ApiCall, resource: Resource, live: Document, numbers: dict[Steps, int]
) -> set[Steps]:
    """Return the field that the `scale` subresource sets. `numbers` are the dropped fields that it may be.

    Only a kind's CRD names that field. An account that may not read the CRD gets the best answer that its
    rights allow, which may be several fields.
    """
    if "." not in resource.group:  # The group of a custom resource always has a dot.
        return {_REPLICAS}
    try:
        crds = await call.resolve(ResourceName.of("customresourcedefinitions.apiextensions.k8s.io"))
        crd = await call.find(crds, str(resource))
    except Forbidden as error:
        if "replicas" in live["spec"]:
            return {_REPLICAS}
        metadata = live["metadata"]
        with suppress(Forbidden):
            path = url_path(resource, metadata.get("namespace", ""), metadata["name"], "scale")
            scale = rawjson.decode((await call.send("GET", resource, path))["spec"])
            return {steps for steps, value in numbers.items() if value == scale.get("replicas", 0)}
        names = ", ".join(sorted(".".join(step[2:] for step in steps) for steps in numbers))
        raise Forbidden(
            f"the body of {resource.kind} {metadata['name']} no longer has {names}, and removing that may "
            f'scale it down. To let ensure find out, grant this account "get" on the CRD {resource}',
            error.status,
            error.reason,
        ) from None
    for version in crd["spec"]["versions"] if crd else ():
        if version["name"] == resource.version and (scale := version.get("subresources", {}).get("scale")):
            return {tuple(f"f:{name}" for name in scale["specReplicasPath"].split(".")[1:])}
    return {_REPLICAS}
