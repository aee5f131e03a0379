"""Lists. All pages of one list show the same moment."""

from __future__ import annotations

import base64
from bisect import bisect_left, bisect_right
from collections.abc import Mapping

import msgspec

from informer.testing._fake.conversion import to_served
from informer.testing._fake.documents import Document
from informer.testing._fake.kinds import Kind
from informer.testing._fake.query import integer, requested_version
from informer.testing._fake.selection import SelectionPredicate
from informer.testing._fake.status import Failure, invalid_options, not_allowed, not_one_of
from informer.testing._fake.storage import Store, key_of

_LATEST = -1  # in a continue token: go on with whatever is there now


def require_reached(store: Store, version: int) -> None:
    if version > store.version:
        cause = {"reason": "ResourceVersionTooLarge", "message": "Too large resource version"}
        raise Failure(
            504,
            f"Timeout: Too large resource version: {version}, current: {store.version}",
            details={"causes": [cause], "retryAfterSeconds": 1},
        )


def list_objects(
    store: Store, kind: Kind, selection: SelectionPredicate, query: Mapping[str, str], *, metadata_only: bool
) -> Document:
    table = store.tables[kind.table]
    # The real server answers version 0 from its cache, whole.
    limit = 0 if query.get("resourceVersion") == "0" else max(integer(query, "limit"), 0)
    version, after = _starting_point(store, query, limit)
    if version < table.floor:
        if not after:
            raise Failure(410, "The resourceVersion for the provided list is too old.")
        raise Failure(
            410,
            "The provided continue parameter is too old to display a consistent list result. Start a new "
            "list, or go on inconsistently with the token in this reply.",
            metadata={"continue": _token(_LATEST, after)},
        )

    keys, objects = table.as_of(version)
    start, end = bisect_right(keys, after), len(keys)
    if selection.namespace:  # "0" is the character after "/"
        start = max(start, bisect_left(keys, f"{selection.namespace}/"))
        end = bisect_left(keys, f"{selection.namespace}0")
    items: list[Document] = []
    metadata: Document = {"resourceVersion": str(version)}
    for position in range(start, end):
        if limit and len(items) == limit and not selection.is_one_object:
            metadata["continue"] = _token(version, key_of(items[-1]))
            if not selection.has_selectors:
                metadata["remainingItemCount"] = end - position
            break
        if selection.matches(objects[keys[position]]):
            items.append(objects[keys[position]])
    return as_list(kind, items, metadata, metadata_only=metadata_only)


def as_list(kind: Kind, items: list[Document], metadata: Document, *, metadata_only: bool) -> Document:
    if kind.custom and not metadata_only:
        metadata = {"continue": "", **metadata}
    served = [to_served(kind, item, metadata_only=metadata_only, in_list=True) for item in items]
    return {
        "kind": "PartialObjectMetadataList" if metadata_only else kind.list_kind,
        "apiVersion": "meta.k8s.io/v1" if metadata_only else kind.api_version,
        "metadata": metadata,
        "items": (served or None) if metadata_only else served,
    }


def _starting_point(store: Store, query: Mapping[str, str], limit: int) -> tuple[int, str]:
    """The version to list at, and the key to start after."""
    _check_options(query)
    version, match = requested_version(query), query.get("resourceVersionMatch")
    if token := query.get("continue"):
        if version:
            raise Failure(400, "specifying resource version is not allowed when using continue")
        try:
            version, after = msgspec.json.decode(base64.urlsafe_b64decode(token), type=tuple[int, str])
        except ValueError:
            raise Failure(400, "invalid continue token: this server did not issue it") from None
        require_reached(store, version)
        return store.version if version == _LATEST else version, after
    require_reached(store, version)
    exact = match == "Exact" or (version and limit and not match)
    return version if exact else store.version, ""


def _check_options(query: Mapping[str, str]) -> None:
    field, causes = "resourceVersionMatch", []
    if match := query.get(field):
        if not query.get("resourceVersion"):
            causes.append(not_allowed(field, f"{field} is forbidden unless resourceVersion is provided"))
        if query.get("continue"):
            causes.append(not_allowed(field, f"{field} is forbidden when continue is provided"))
        if match not in ("Exact", "NotOlderThan"):
            causes.append(not_one_of(field, ("Exact", "NotOlderThan", "")))
        if match == "Exact" and query.get("resourceVersion") == "0":
            causes.append(not_allowed(field, f'{field} "exact" is forbidden for resourceVersion "0"'))
    if "sendInitialEvents" in query:
        causes.append(not_allowed("sendInitialEvents", "sendInitialEvents is forbidden for list"))
    if causes:
        raise invalid_options("ListOptions", *causes)


def _token(version: int, after: str) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode((version, after))).decode()
