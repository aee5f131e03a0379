"""The scale subresource, which shows the number of replicas of any scalable kind as a Scale object.

1. `to_scale` makes a Scale from the stored object. Whoever owns the object's replicas owns the Scale's.
2. The request is carried out on that Scale, as on any other object.
3. `from_scale` copies the replicas and their owners back, and the result is stored as an ordinary update.
"""

from __future__ import annotations

from typing import Any

from informer.testing._fake import ownership
from informer.testing._fake.decoding import from_stored
from informer.testing._fake.kinds import SCALE, Document, Kind
from informer.testing._fake.messages import Failure, bad_value, invalid
from informer.testing._fake.storage import dig, with_metadata

_REPLICAS = ("spec", "replicas")
# Stands for the replicas of a custom object that has none, as on the real server.
UNSET = -(2**31)
_REQUIREMENTS = {
    "In": "{} in ({})",
    "NotIn": "{} notin ({})",
    "Exists": "{}",
    "DoesNotExist": "!{}",
}


def to_scale(kind: Kind, stored: Document) -> Document:
    """Return the Scale of a stored object. As in Go, a `spec.replicas` of 0 is left out."""
    obj, paths = from_stored(kind, stored), kind.scale
    metadata = {key: obj["metadata"].get(key) for key in ("name", "namespace", "uid", "resourceVersion")}
    replicas = _replicas(kind, obj)
    status = {"replicas": dig(obj, *paths["statusReplicasPath"]) or 0}
    if "labelSelectorPath" in paths and (selector := dig(obj, *paths["labelSelectorPath"])):
        status["selector"] = selector if kind.custom else _selector_text(kind, selector)
    return with_metadata(
        {"metadata": {}, "spec": {"replicas": replicas} if replicas else {}, "status": status},
        **metadata,
        creationTimestamp=obj["metadata"]["creationTimestamp"],
        managedFields=ownership.owners_of_view(obj, paths["specReplicasPath"], _REPLICAS),
    )


def from_scale(kind: Kind, stored: Document, scale: Document) -> Document:
    """Return the stored object with the replicas of `scale`, ready to be passed to an update."""
    obj, path = from_stored(kind, stored), kind.scale["specReplicasPath"]
    replicas = scale["spec"].get("replicas", 0)
    if kind.custom and replicas == UNSET:
        raise Failure(400, f'the spec replicas field ".{".".join(path)}" cannot be empty')
    if replicas < 0 and not kind.custom:
        cause = bad_value("spec.replicas", "must be greater than or equal to 0")
        raise invalid(SCALE.group, SCALE.kind, obj["metadata"]["name"], [cause])
    return with_metadata(
        obj if replicas == _replicas(kind, obj) else _with_value(obj, path, replicas),
        resourceVersion=scale["metadata"].get("resourceVersion", obj["metadata"]["resourceVersion"]),
        managedFields=ownership.owners_from_view(kind, obj, path, scale, _REPLICAS),
    )


def _replicas(kind: Kind, obj: Document) -> Any:
    """Return the replicas that an object asks for. A built-in kind has 1 by default."""
    found = dig(obj, *kind.scale["specReplicasPath"])
    return found if found is not None else UNSET if kind.custom else 1


def _with_value(obj: Document, path: tuple[str, ...], value: object) -> Document:
    return {**obj, path[0]: _with_value(obj.get(path[0]) or {}, path[1:], value) if path[1:] else value}


def _selector_text(kind: Kind, selector: Document) -> str:
    """Write a workload's selector as in a query, sorted by key. A ReplicationController's is a plain map."""
    if kind.kind == "ReplicationController":
        selector = {"matchLabels": selector}
    terms = [(key, f"{key}={value}") for key, value in selector.get("matchLabels", {}).items()]
    for each in selector.get("matchExpressions", ()):
        values = ",".join(sorted(each.get("values", ())))
        terms.append((each["key"], _REQUIREMENTS[each["operator"]].format(each["key"], values)))
    return ",".join(text for _, text in sorted(terms, key=lambda term: term[0]))
