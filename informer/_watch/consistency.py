"""Two cheap checks of a cache against the server: is it behind, and has the server gone back in time?"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from informer._client.lister_watcher import ListerWatcher
from informer._model.errors import ApiError
from informer._model.names import is_at_least, is_before, object_key, version_order
from informer._model.object import Head, Object, read_head
from informer._model.rawjson import Members
from informer._model.resource import Resource, url_path
from informer._model.selectors import FieldRequirement
from informer._store.indexer import Change

# A request for the past that fails with one of these is worth making again. Others mean it cannot be had.
_PASSING = (429, 502, 503)


class Gap:
    """How a cache differs from a consistent list, until watch events have closed the difference.

    The list has only metadata. Going on with the watch, rather than taking the list's word, means that
    handlers which were already running still see every step.
    """

    def __init__(self, collection: ListerWatcher, page_size: int, cached: list[Object]) -> None:
        unlisted = {obj._key: obj._version for obj in cached}
        self._listed: dict[str, str | None] = {}  # where they differ: the server's version, None if absent

        def compare(item: Members) -> None:
            head = read_head(item)
            key = object_key(head.namespace, head.name)
            if unlisted.pop(key, None) != head.resource_version:
                self._listed[key] = head.resource_version

        self.version = replace(collection, metadata_only=True).read_all(page_size, compare)
        self._listed.update(dict.fromkeys(unlisted))
        self._open = set(self._listed)

    def contradicts(self, cursor: str) -> bool:
        """Whether the server lacks, or differs in, a past that the watch has already reported."""
        return (
            is_before(self.version, cursor)
            or (bool(self._open) and self.version == cursor)
            or any(version and is_at_least(cursor, version) for version in self._listed.values())
        )

    def narrow(self, changes: list[Change], cursor: str) -> None:
        if is_at_least(cursor, self.version):
            self._open.clear()
            return
        for obj, gone in changes:
            if self._listed.get(obj._key) == (None if gone else obj._version):
                self._open.discard(obj._key)
            else:
                self._open.add(obj._key)

    @property
    def closed(self) -> bool:
        return not self._open


def is_from_the_future(error: Exception) -> bool:
    """Whether the server says outright that it has not reached the resourceVersion that was asked for."""
    if not isinstance(error, ApiError) or error.status != 504:
        return False
    return "Too large resource version" in str(error) or "ResourceVersionTooLarge" in str(error.details)


def went_back(
    collection: ListerWatcher, resource: Resource, cursor: str, cached: Callable[[], list[Object]]
) -> bool:
    """Whether the server was restored to a state from before `cursor`.

    It would accept a watch from there all the same. If it has already counted past `cursor` again, the
    newest cached object is the witness: in the same history, the server had that very object at `cursor`.
    """
    witness = max(cached(), key=lambda obj: version_order(obj._version), default=None)
    if witness is not None:
        by_name = str(FieldRequirement("metadata.name", True, witness.name))
        selector = ",".join(filter(None, [collection.query.get("fieldSelector"), by_name]))
        path = url_path(resource, witness.namespace)
        collection = replace(collection, path=path, query={**collection.query, "fieldSelector": selector})
    collection = replace(collection, metadata_only=True)

    def read(**query: str) -> tuple[str, bool]:
        heads: list[Head] = []
        meta = collection.read_page({"limit": "1", **query}, lambda item: heads.append(read_head(item)))
        found = {(head.uid or "", head.resource_version) for head in heads}
        return meta.resource_version, witness is None or (witness.uid, witness.resource_version) in found

    try:
        version, agrees = read()
    except ApiError as error:
        if error.status == 400:  # an aggregated API that cannot select by name
            return False
        raise
    if is_before(version, cursor):
        return True
    try:
        return not agrees and not read(resourceVersion=cursor, resourceVersionMatch="Exact")[1]
    except ApiError as error:
        if error.status in _PASSING:
            raise
        return False
