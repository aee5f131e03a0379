"""JSON patch, merge patch and strategic merge patch. Server-side apply is in `ownership`.

A strategic merge patch is a merge patch in which certain lists of built-in kinds merge item by item. It may
also hold directives, whose keys start with "$".
"""

from __future__ import annotations

from typing import Any

import jsonpatch
import jsonpointer

from informer.testing._fake.kinds import Document, Kind
from informer.testing._fake.messages import Failure
from informer.testing._fake.storage import clone, same

JSON = "application/json-patch+json"
MERGE = "application/merge-patch+json"
APPLY = "application/apply-patch+yaml"
STRATEGIC = "application/strategic-merge-patch+json"


def patch_types(kind: Kind) -> tuple[str, ...]:
    return (JSON, MERGE, APPLY) if kind.custom else (JSON, MERGE, APPLY, STRATEGIC)


def patched(content_type: str, current: Document, patch: Any) -> Document:
    """Return the result of any patch other than an apply. `current` is not changed."""
    if content_type == JSON:
        result = _json_patch(current, patch)
    elif not isinstance(patch, dict):
        raise Failure(400, "a merge patch must be an object")
    else:
        result = _merge_patch(current, patch) if content_type == MERGE else _strategic_merge(current, patch)
    if not isinstance(result, dict):
        raise _rejected()
    return result


def _merge_patch(current: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    result = dict(current) if isinstance(current, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = _merge_patch(result.get(key), value)
    return result


def _json_patch(current: Document, operations: Any) -> Any:
    if not isinstance(operations, list) or not all(isinstance(step, dict) for step in operations):
        raise Failure(400, "a JSON patch must be a list of operations")
    document = clone(current)
    try:
        for step in operations:
            document = _operate(document, step)
    except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException, LookupError, TypeError):
        raise _rejected() from None
    return document


def _operate(document: Any, step: Document) -> Any:
    """Carry out one operation of a JSON patch.

    Unlike RFC 6902, the real server accepts a key that is missing from a map: "test" compares with null, and
    "replace" adds the key.
    """
    if step["op"] in ("test", "replace") and step["path"]:
        parent, last = jsonpointer.JsonPointer(step["path"]).to_last(document)
        if step["op"] == "test":
            if not same(parent.get(last) if isinstance(parent, dict) else parent[last], step.get("value")):
                raise _rejected()
            return document
        if isinstance(parent, dict):
            step = {**step, "op": "add"}
    return jsonpatch.apply_patch(document, [step], in_place=True)


def _rejected() -> Failure:
    return Failure(422, "the server rejected our request due to an error in our request", details={})


# Strategic merge patch

_BY_VALUE = ""  # Stands in for the merge key of a list of scalars, which is merged like a set.

# The merge key of each list that merges, by the last two names in the list's path.
_MERGE_KEYS = {
    "metadata.finalizers": _BY_VALUE,
    "metadata.ownerReferences": "uid",
    "status.conditions": "type",
    "status.addresses": "type",
    "status.podIPs": "ip",
    "status.hostIPs": "ip",
    "status.resourceClaimStatuses": "name",
    "spec.podCIDRs": _BY_VALUE,
    "spec.ports": "port",
    "spec.containers": "name",
    "spec.initContainers": "name",
    "spec.ephemeralContainers": "name",
    "spec.volumes": "name",
    "spec.imagePullSecrets": "name",
    "spec.hostAliases": "ip",
    "spec.topologySpreadConstraints": "topologyKey",
    "spec.schedulingGates": "name",
    "spec.resourceClaims": "name",
    "secrets": "name",
} | {
    f"{containers}.{field}": key
    for containers in ("containers", "initContainers", "ephemeralContainers")
    for field, key in (
        ("env", "name"),
        ("ports", "containerPort"),
        ("volumeMounts", "mountPath"),
        ("volumeDevices", "devicePath"),
    )
}

_ORDER = "$setElementOrder/"
_DELETE = "$deleteFromPrimitiveList/"


def merge_key(path: tuple[str, ...]) -> str | None:
    """Return the field that identifies the items of the list at `path` in a built-in kind.

    The result is "" if the items are scalars, and None if a patch replaces the whole list.
    """
    return _MERGE_KEYS.get(".".join(path[-2:]))


def _strategic_merge(current: Any, patch: Document, path: tuple[str, ...] = ()) -> Document:
    directive = patch.get("$patch")
    if directive == "delete":
        return {}
    if directive not in (None, "replace"):
        raise _malformed(f"unknown patch type: {directive}")
    result = dict(current) if isinstance(current, dict) and not directive else {}
    if "$retainKeys" in patch:
        result = {key: result[key] for key in result if key in _listed(patch, "$retainKeys")}

    ordered = [key.removeprefix(_ORDER) for key in patch if key.startswith(_ORDER)]
    for key, value in {**{key: [] for key in ordered if key in result}, **patch}.items():
        if key.startswith("$"):
            continue
        here = (*path, key)
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = _strategic_merge(result.get(key), value, here)
        elif isinstance(value, list) and merge_key(here) is not None:
            order = _listed(patch, _ORDER + key) if key in ordered else None
            result[key] = _merge_list(result.get(key) or [], value, order, here)
        elif key in patch:
            result[key] = value
    for key in patch:
        if key.startswith(_DELETE) and (field := key.removeprefix(_DELETE)) in result:
            result[field] = [item for item in result[field] if item not in _listed(patch, key)]
    return result


def _merge_list(current: list[Any], patch: list[Any], order: list[Any] | None, path: tuple[str, ...]) -> Any:
    """Merge a patch into a list item by item. `order` is the patch's $setElementOrder, if it has one."""
    key = merge_key(path)
    if {"$patch": "replace"} in patch:
        return [item for item in patch if item != {"$patch": "replace"}]

    def identify(item: Any) -> str:
        if not key:
            return repr(item)
        if not isinstance(item, dict) or key not in item:
            raise _malformed(f"an item of {'.'.join(path)} does not contain declared merge key: {key}")
        return repr(item[key])

    # This is a list of pairs and not a dict, because a key can repeat: one port number may serve two
    # protocols.
    items = [(identify(item), item) for item in current]
    old_order = [name for name, _ in items]
    patch_order = []
    for change in patch:
        name = identify(change)
        if key and change.get("$patch") == "delete":
            items = [pair for pair in items if pair[0] != name]
            continue
        patch_order.append(name)
        index = next((index for index, pair in enumerate(items) if pair[0] == name), len(items))
        old = items[index][1] if index < len(items) else None
        items[index : index + 1] = [(name, _strategic_merge(old, change, path) if key else change)]
    if order is None:
        return _arrange(items, patch_order, old_order)
    # The real server puts new items into the slots of deleted ones, and then orders them as if they were old.
    # So the first len(current) items count as the old order.
    return _arrange(items, list(map(identify, order)), [name for name, _ in items[: len(current)]])


def _arrange(items: list[tuple[str, Any]], patch_order: list[str], old_order: list[str]) -> list[Any]:
    """Order the (key, item) pairs of a merged list as the real server does, and return the items.

    The items whose keys are in `patch_order` come in that order. Any other item is put ahead of one of those
    only if `old_order` had it ahead. Items that are in neither order come last.
    """
    kept = [pair for pair in items if pair[0] not in patch_order and pair[0] in old_order]
    unplaced = [pair for pair in items if pair[0] not in patch_order and pair[0] not in old_order]
    arranged = []
    for name, item in sorted(
        (pair for pair in items if pair[0] in patch_order), key=lambda p: patch_order.index(p[0])
    ):
        while kept and name in old_order and old_order.index(kept[0][0]) < old_order.index(name):
            arranged.append(kept.pop(0)[1])
        arranged.append(item)
    return arranged + [item for _, item in kept + unplaced]


def _listed(patch: Document, directive: str) -> list[Any]:
    values = patch[directive]
    if not isinstance(values, list):
        raise Failure(400, f"invalid patch format of {directive}: it must be a list")
    return values


def _malformed(message: str) -> Failure:
    # The real server answers a malformed strategic merge patch with a 500, and not with a 400.
    return Failure(500, message, reason="")
