"""Owner references."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from informer._model import origin
from informer._model.body import Body, as_object, wire_dict
from informer._model.object import Object


def adopt(body: Body, owner: Body) -> dict[str, Any]:
    """A copy of `body` that `owner` controls: it is deleted with `owner`, and `Controller.owns` sees it.

    It gets the owner's namespace if it has none. What Kubernetes would not honour is a ValueError: an
    owner with no UID or in another namespace, or a second controller. Pass the result to `create`.
    `apply` refuses it, since that would take over any object of the same name: use `Controller.ensure`.
    """
    parent, child = as_object(owner), wire_dict(body)
    metadata = child["metadata"]
    if not parent.uid:
        raise ValueError(f"the owner {parent.key} has no UID: pass it as the server returned it")
    if not parent.api_version or not parent.kind:
        raise ValueError(f"the owner {parent.key} needs its apiVersion and kind")
    if parent.namespace is not None:
        if not metadata.get("namespace") and metadata.get("uid"):
            raise ValueError(f"a cluster-scoped object cannot belong to {parent!r}: use a finalizer instead")
        metadata["namespace"] = metadata.get("namespace") or parent.namespace
        if metadata["namespace"] != parent.namespace:
            raise ValueError(
                f"an object in {metadata['namespace']!r} cannot belong to {parent!r}, which is in another "
                "namespace: Kubernetes would delete it as an orphan. Use a finalizer instead"
            )
    others = [each for each in metadata.get("ownerReferences") or () if each.get("uid") != parent.uid]
    for each in others:
        if each.get("controller"):
            raise ValueError(
                f"it is already controlled by {each.get('kind')} {each.get('name')}, and an object can have "
                "only one controller: remove that reference first"
            )
    reference = {
        "apiVersion": parent.api_version,
        "kind": parent.kind,
        "name": parent.name,
        "uid": parent.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    metadata["ownerReferences"] = [*others, origin.ADOPTED.put_on(reference)]
    return child


def controller_of(obj: Object) -> Mapping[str, Any] | None:
    """The reference to the owner that controls it."""
    return next((each for each in obj.at("metadata.ownerReferences") or () if each.get("controller")), None)


def check_owners_of_cluster_scoped(metadata: dict[str, Any]) -> None:
    """`adopt` cannot know a kind's scope, and the server would drop the namespace and keep the reference."""
    if metadata.get("namespace") and metadata.get("ownerReferences"):
        raise ValueError(
            f"{metadata.get('name') or 'the object'} is cluster-scoped, so it cannot belong to an owner in "
            f"namespace {metadata['namespace']!r} and would never be collected: use a finalizer instead"
        )
