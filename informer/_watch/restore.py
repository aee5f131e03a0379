"""The check for a server that was restored from a backup, and so has gone back in time."""

from __future__ import annotations

from dataclasses import replace

from informer._client.lister_watcher import ListerWatcher
from informer._model.errors import ApiError
from informer._model.names import is_before
from informer._model.object import Head, Object, read_head
from informer._model.resource import Resource, url_path
from informer._model.selectors import FieldRequirement

# A request for the past that fails with one of these is worth making again. Others mean it cannot be had.
_PASSING = (429, 502, 503)


async def went_back(lister: ListerWatcher, resource: Resource, version: str, witness: Object | None) -> bool:
    """Whether the server was restored to a state from before `version`.

    It would accept a watch from there all the same. If it has already counted past `version` again, the
    `witness`, the newest cached object, tells: in the same history, the server had that object at `version`.
    """
    if witness is not None:
        by_name = str(FieldRequirement("metadata.name", True, witness.name))
        selector = ",".join(filter(None, [lister.query.get("fieldSelector"), by_name]))
        path = url_path(resource, witness.namespace)
        lister = replace(lister, path=path, query={**lister.query, "fieldSelector": selector})
    lister = replace(lister, metadata_only=True)

    async def read(**query: str) -> tuple[str, bool]:
        heads: list[Head] = []
        page = lister.ask_for_page({"limit": "1", **query})
        meta = await lister.read_page(page, lambda item: heads.append(read_head(item)))
        found = {(head.uid or "", head.resource_version) for head in heads}
        return meta.resource_version, witness is None or (witness.uid, witness.resource_version) in found

    try:
        now_at, agrees = await read()
    except ApiError as error:
        if error.status == 400:  # an aggregated API that cannot select by name
            return False
        raise
    if is_before(now_at, version):
        return True
    try:
        return not agrees and not (await read(resourceVersion=version, resourceVersionMatch="Exact"))[1]
    except ApiError as error:
        if error.status in _PASSING:
            raise
        return False
