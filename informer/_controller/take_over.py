"""What `ensure` does with an existing object that is not the owner's child: refuse it, or adopt it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from informer._client import guarded, verbs
from informer._client.api_call import ApiCall, Outdated
from informer._model.body import controller_of
from informer._model.errors import Conflict, Forbidden, NotFound, NotOwned, UnknownResource
from informer._model.object import Object
from informer._model.owner_label import (
    OWNER_ANNOTATION,
    OWNER_LABEL,
    OwnerAnnotation,
    controller_uid,
    labelled_owner,
)
from informer._model.resource import ResourceName
from informer._model.validation import split_api_version


async def check_take_over(call: ApiCall, child: Object, owner: Object, take_over: bool) -> None:
    """Raise NotOwned unless `owner` may adopt `child`, an existing object that `owner` does not control."""
    if (holder := controller_of(child)) is not None:
        same_name = (holder.get("kind"), holder.get("name")) == (owner.kind, owner.name)
        why = f"it belongs to {'another ' * same_name}{holder.get('kind')} {holder.get('name')}"
        why += f" (UID {holder.get('uid')})" if same_name else ". Give each owner's child a name of its own"
    elif (labelled := labelled_owner(child)) and await _may_exist(call, labelled, controller_uid(child)):
        why = f"it belongs to {labelled.kind} {labelled.key}. Give each owner's child a name of its own"
    elif not take_over:
        why = (
            f"its owner {labelled.kind} {labelled.key} is gone"
            if labelled
            else "it exists and has no controller"
        )
        why += ". Choose another name, delete it, or pass take_over=True"
    elif child.deleting:
        why = "it is being deleted"
    else:
        # Check that the owner still exists. Otherwise the garbage collector would delete the adopted child.
        live = await guarded.read_again(call, owner)
        if live is not None and not live.deleting:
            return
        why = "that owner is gone or being deleted"
    raise NotOwned(
        f"{child.kind} {child.key} was not made a child of {owner.kind} {owner.key}: {why}", 409, "Conflict"
    )


async def _may_exist(call: ApiCall, owner: OwnerAnnotation, uid: str | None) -> bool:
    """Whether the owner with this UID may still exist. It does, unless the server shows otherwise."""
    group, _ = split_api_version(owner.api_version)
    # The version in which the owner was recorded may no longer be served, so the kind alone is tried too.
    for name in (
        ResourceName.of_kind(owner.api_version, owner.kind),
        ResourceName(owner.kind, group, means="kind"),
    ):
        with suppress(UnknownResource, Forbidden, ValueError):
            live = await call.find(await call.resolve(name), owner.key)
            return live is not None and live.uid == uid
    return True


async def adopt_unchanged(call: ApiCall, child: Object, wanted: dict[str, Any], mark: str) -> Object:
    """Give `child` the owner, the annotation `mark` and the labels from the metadata `wanted`, and no more.

    The labels are included because the informers given to owns() may select by them.
    """
    ours = {name: value for name, value in wanted["annotations"].items() if name in (mark, OWNER_ANNOTATION)}
    references = {each["uid"]: each for each in (*child.owner_references, *wanted.get("ownerReferences", ()))}
    metadata = {
        "labels": {OWNER_LABEL: None, **(wanted.get("labels") or {})},
        "annotations": {OWNER_ANNOTATION: None, **ours},
        "ownerReferences": list(references.values()) or None,
    }
    try:
        return await verbs.patch(call, child, {"metadata": metadata}, if_unchanged=True)
    except (NotFound, Conflict) as error:
        raise Outdated(error) from None
