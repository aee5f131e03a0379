"""Strategic merge patch: a merge patch in which certain lists of built-in kinds merge item by item."""

from __future__ import annotations

from typing import Any

from informer.testing._fake.documents import Document
from informer.testing._fake.status import Failure

BY_VALUE = ""  # in place of a merge key: the items are scalars, and the list is a set

# By the end of the list's path. Every other list is replaced whole.
_MERGE_KEYS = {
    "metadata.finalizers": BY_VALUE,
    "metadata.ownerReferences": "uid",
    "status.conditions": "type",
    "status.addresses": "type",
    "status.podIPs": "ip",
    "status.hostIPs": "ip",
    "status.resourceClaimStatuses": "name",
    "spec.podCIDRs": BY_VALUE,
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
    return _MERGE_KEYS.get(".".join(path[-2:]))


def strategic_merge(current: Any, patch: Document, path: tuple[str, ...] = ()) -> Document:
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
            result[key] = strategic_merge(result.get(key), value, here)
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
    key = merge_key(path)
    if {"$patch": "replace"} in patch:
        return [item for item in patch if item != {"$patch": "replace"}]

    def identify(item: Any) -> str:
        if not key:
            return repr(item)
        if not isinstance(item, dict) or key not in item:
            raise _malformed(f"an item of {'.'.join(path)} does not contain declared merge key: {key}")
        return repr(item[key])

    # A list of pairs, for keys can repeat: one port number may serve two protocols.
    items = [(identify(item), item) for item in current]
    before = [name for name, _ in items]
    named = []
    for change in patch:
        name = identify(change)
        if key and change.get("$patch") == "delete":
            items = [pair for pair in items if pair[0] != name]
            continue
        named.append(name)
        index = next((index for index, pair in enumerate(items) if pair[0] == name), len(items))
        old = items[index][1] if index < len(items) else None
        items[index : index + 1] = [(name, strategic_merge(old, change, path) if key else change)]
    if order is None:
        return _arrange(items, named, before)
    # The real server reuses the slots of deleted items, so the new items in them rank as old ones.
    return _arrange(items, list(map(identify, order)), [name for name, _ in items[: len(current)]])


def _arrange(items: list[tuple[str, Any]], named: list[str], before: list[str]) -> list[Any]:
    """The patch's order wins. An item that it does not name stays ahead only of those it was ahead of."""
    rest = [pair for pair in items if pair[0] not in named and pair[0] in before]
    unplaced = [pair for pair in items if pair[0] not in named and pair[0] not in before]
    arranged = []
    for name, item in sorted((pair for pair in items if pair[0] in named), key=lambda p: named.index(p[0])):
        while rest and name in before and before.index(rest[0][0]) < before.index(name):
            arranged.append(rest.pop(0)[1])
        arranged.append(item)
    return arranged + [item for _, item in rest + unplaced]


def _listed(patch: Document, directive: str) -> list[Any]:
    values = patch[directive]
    if not isinstance(values, list):
        raise Failure(400, f"invalid patch format of {directive}: it must be a list")
    return values


def _malformed(message: str) -> Failure:
    # The real server reports these as its own fault.
    return Failure(500, message, reason="")
