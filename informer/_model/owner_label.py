"""How a child names an owner that no owner reference can reach.

Kubernetes honours a reference to a namespaced owner only inside that owner's namespace. A child in another
namespace, or a cluster-scoped child, gets a label and an annotation instead. Both are stored formats.

- The label holds the owner's UID, so that the server can select an owner's children.
- The annotation says where the owner is. It also names the child itself, because people and tools copy
  objects together with their metadata. Such a copy is nobody's child.
"""

from __future__ import annotations

from typing import Any

import msgspec

from informer._model.body import controller_of
from informer._model.object import Object

OWNER_LABEL = "kube-informer/owner-uid"
OWNER_ANNOTATION = "kube-informer/owner"


class OwnerAnnotation(msgspec.Struct, frozen=True, rename="camel"):
    """The JSON in the annotation. The first three fields describe the owner."""

    api_version: str
    kind: str
    key: str
    child_kind: str
    child_key: str


def label_as_child(metadata: dict[str, Any], kind: str, key: str, owner: Object) -> None:
    """Add the label and the annotation for `owner` to the `metadata` of the child with this kind and key."""
    for each in metadata.get("ownerReferences") or ():
        if each.get("controller") or each.get("uid") == owner.uid:
            raise ValueError(
                f"{kind} {key} is outside the namespace of {owner!r}, and can have neither a reference to "
                "that owner nor another controller: "
                f"remove the reference to {each.get('kind')} {each.get('name')}"
            )
    value = msgspec.json.encode(OwnerAnnotation(owner.api_version, owner.kind, owner.key, kind, key)).decode()
    metadata["labels"] = {**(metadata.get("labels") or {}), OWNER_LABEL: owner.uid}
    metadata["annotations"] = {**(metadata.get("annotations") or {}), OWNER_ANNOTATION: value}


def labelled_owner(obj: Object) -> OwnerAnnotation | None:
    """Return the owner that the label and the annotation of `obj` name.

    The result is None if either is missing or malformed, if they were copied from another object, or if a
    controlling owner reference names another owner.
    """
    uid = obj.labels.get(OWNER_LABEL)
    if not uid or (controller_of(obj) or {}).get("uid", uid) != uid:
        return None
    try:
        found = msgspec.json.decode(obj.annotations.get(OWNER_ANNOTATION, ""), type=OwnerAnnotation)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    namespace, _, name = found.key.partition("/")
    is_valid = namespace and name and (found.child_kind, found.child_key) == (obj.kind, obj.key)
    return found if is_valid else None


def controller_uid(obj: Object) -> str | None:
    """Return the UID of the owner that controls `obj`, by reference or by label. None if no owner does."""
    if (reference := controller_of(obj)) is not None:
        return reference.get("uid")
    return obj.labels[OWNER_LABEL] if labelled_owner(obj) else None
