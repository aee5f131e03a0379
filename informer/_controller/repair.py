"""The apply that `ensure` sends, and the repair of a child whose other fields collide with the body.

An apply merges the body into the stored object, and the result can be invalid although both are valid. If
somebody changes a Service's port from 80 to 81, the merge has two ports of one name. The server refuses that,
and would do so for ever. The repair knows nothing about kinds, and lets the server judge:

1. The child is read, and the merge is worked out here (see merging.py). Its "extras" are the values that the
   body does not set. Only extras are ever removed.
2. Dry runs show which extras have to go, so that the server accepts the merge. If no choice of extras helps,
   the body itself is at fault: nothing is written, and the server's error is raised.
3. One patch stores the merge without those extras. It is guarded by the resourceVersion.
4. The body is applied again, which makes us the owner of its fields.

The patch both removes and sets, because the state in between could be invalid, like a Service with no port.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeAlias

from informer._client import guarded, verbs
from informer._client.api_call import JSON_PATCH, ApiCall, Outdated
from informer._controller import ownership
from informer._controller.applied import Applied
from informer._controller.merging import Merge, Path
from informer._controller.ownership import Document, ownable_part
from informer._model import rawjson
from informer._model.errors import ApiError, Invalid, NotFound
from informer._model.object import Object
from informer._model.resource import Resource, url_path
from informer._runtime.log import log

# How often the server made each complaint about an object. It is empty if the server accepted the object.
Complaints: TypeAlias = Counter[tuple[str, ...]]

# Putting extras back in pairs takes many dry runs, so it is tried only among at most this many extras.
_MOST_FOR_PAIRS = 8
_KEYLESS_ITEM = re.compile(
    r"failed to create (?:manager for existing fields|typed live object).*?: (?P<list>(?:\.\w+)+): "
    r"element (?P<position>\d+): associative list with keys has an element that omits"
)


async def apply(
    call: ApiCall,
    resource: Resource,
    key: str,
    current: Object | None,
    body: Document,
    manager: str,
    last: Applied | None,
) -> Object:
    """Apply `body` as `guarded.apply` does, but also remove dropped fields and whatever collides with it.

    `last` is the record of our previous apply to this key, if there is one.
    """
    body = ownership.without_delegated(resource, body)
    if current is not None and ownership.may_drop_fields(last, current, body):
        current = await ownership.release_dropped(call, resource, current, body, manager)
    try:
        return await guarded.apply(call, resource, key, current, body, manager)
    except ApiError as error:
        if current is None or not _may_be_collision(error):
            raise
        await _remove_keyless_item(call, current, error)
        if (repaired := await _repair(call, resource, current, body, manager, error)) is None:
            raise
    return await guarded.apply(call, resource, key, repaired, body, manager)


async def _remove_keyless_item(call: ApiCall, current: Object, refusal: ApiError) -> None:
    """If the stored object has a list item with no key, remove that item and raise Outdated.

    An update can store such an item, and the server then refuses every apply to the object.
    """
    if found := _KEYLESS_ITEM.search(str(refusal)):
        pointer = f"{found['list'].replace('.', '/')}/{found['position']}"
        await ownership.patch_if_unchanged(call, current, [{"op": "remove", "path": pointer}])
        raise Outdated(refusal)


async def _repair(
    call: ApiCall, resource: Resource, current: Object, body: Document, manager: str, refusal: ApiError
) -> Object | None:
    """Store the values of `body` in place of what collides with them. Return None if that cannot be done."""
    live = await ownership.read_with_owners(call, resource, current)
    dry_run = replace(call, dry_run=True, fence=None)
    merge = Merge(live, await _managed_fields(dry_run, live, manager), body, manager)
    path = url_path(resource, current.namespace or "", current.name)

    async def try_without(removed: list[Path]) -> Complaints:
        try:
            await dry_run.send("PATCH", resource, path, _patch(live, merge.without(removed)), JSON_PATCH)
        except NotFound as error:
            raise Outdated(error) from None
        except ApiError as error:
            # An admission webhook can refuse with any of these codes.
            if error.status not in (400, 403, 422) and not _may_be_collision(error):
                raise
            return _complaints(error)
        return Counter()

    suspects = _suspects(merge.extras, [str(each.get("field", "")) for each in _causes(refusal)])
    removed = await _Search(try_without, merge.parts_of).run(suspects)
    # The search takes a while, in which a busy object's status may change. That does not affect the result.
    latest = await ownership.read_with_owners(call, resource, current)
    if ownable_part(latest) != ownable_part(live):
        raise Outdated("it has changed")
    if removed is None:
        return None
    repaired = await ownership.patch_if_unchanged(
        call, Object.from_dict(latest), _patch(live, merge.without(removed))
    )
    log.info(
        "repaired a child whose other fields collided with its body",
        kind=resource.kind,
        child=current.key,
        removed=", ".join(".".join(map(str, each)) for each in removed),
    )
    return repaired


async def _managed_fields(dry_run: ApiCall, live: Document, manager: str) -> list[Document]:
    """Return the managedFields of `live`. If they were cleared, an empty apply makes the server list them."""
    entries: list[Document] | None = live["metadata"].get("managedFields")
    if not entries:
        metadata = {name: each for name, each in live["metadata"].items() if name in ("name", "namespace")}
        empty = {"apiVersion": live["apiVersion"], "kind": live["kind"], "metadata": metadata}
        await verbs.apply(dry_run, empty, manager, True, None)
        entries = rawjson.decode(dry_run.written_metadata).get("managedFields")
    return entries or []


def _patch(live: Document, result: Document) -> list[Document]:
    """Return a JSON patch that turns the ownable part of `live` into `result`."""

    def changes(old: Document, new: Document, prefix: str) -> list[Document]:
        pointers = {name: prefix + name.replace("~", "~0").replace("/", "~1") for name in (*old, *new)}
        return [
            {"op": "add", "path": pointer, "value": new[name]}
            if name in new
            else {"op": "remove", "path": pointer}
            for name, pointer in pointers.items()
            if pointer != "/metadata" and old.get(name) != new.get(name)
        ]

    before = ownable_part(live)
    return changes(before, result, "/") + changes(before["metadata"], result["metadata"], "/metadata/")


# Reading the server's refusal


def _may_be_collision(error: ApiError) -> bool:
    if error.status == 500:
        # A few checks, such as that for a repeated node port, answer with a 500 whose Status has no reason.
        # The error's reason is then the name of the HTTP code.
        return error.reason == "InternalServerError"
    # A refusal by an admission policy has no such causes, and must not be evaded by removing what the policy
    # looks for. Nor is another writer's data removed to make room in an object that has grown too large.
    reasons = [each.get("reason") for each in _causes(error)]
    return isinstance(error, Invalid) and bool(reasons) and "FieldValueTooLong" not in reasons


def _causes(error: ApiError) -> list[dict[str, Any]]:
    """Return the causes of `error` that come from validating the object's fields."""
    causes = error.details.get("causes") or ()
    return [each for each in causes if isinstance(each, dict) and (each.get("field") or each.get("reason"))]


def _complaints(error: ApiError) -> Complaints:
    """Count the causes of `error`, without list positions and quoted objects, which vary between tries."""
    return Counter(
        (
            re.sub(r"\[\d+\]", "", str(each.get("field"))),
            str(each.get("reason")),
            str(each.get("message")).rpartition(": ")[2],
        )
        for each in _causes(error) or [{"message": error}]
    )


def _suspects(extras: list[Path], fields: list[str]) -> list[Path]:
    """Return the extras that may be removed, beginning with those nearest to the refused `fields`.

    Finalizers and owner references are never removed. The object's labels and annotations are removed only
    if the server complains about them.
    """
    refused = [re.findall(r"[^.\[\]]+", re.sub(r"\[\d+\]", "", each)) for each in fields]
    in_metadata = {("metadata", "labels"), ("metadata", "annotations")} & {
        tuple(each[:2]) for each in refused
    }

    def distance(path: Path) -> int:
        names = [step for step in path if isinstance(step, str)]
        shared = [end for each in refused for end in range(1, len(names) + 1) if names[:end] == each[:end]]
        return -max(shared, default=0)

    return sorted((each for each in extras if each[0] != "metadata" or each[:2] in in_metadata), key=distance)


class _Search:
    """Finds extras whose removal makes the server accept the merge, and of which none could be spared.

    Removing more is not always better, because an extra may be required, or immutable, or be needed by
    another extra, as a volume is by a sidecar.
    """

    def __init__(
        self,
        try_without: Callable[[list[Path]], Awaitable[Complaints]],
        parts_of: Callable[[Path], list[Path]],
    ) -> None:
        self._try_without = try_without
        self._parts_of = parts_of
        self._answers: dict[frozenset[Path], Complaints] = {}

    async def run(self, extras: list[Path]) -> list[Path] | None:
        """Return what to remove, or None if nothing helps. Given a choice, earlier `extras` are removed."""
        if not (original := await self._complaints([])):
            return []
        if original & await self._complaints(extras):
            return None  # A complaint that remains when all extras are gone is about the body.
        if (enough := await self._find_enough(extras, original)) is None:
            return None
        needed = await self._narrow([], enough)
        # Ask once more whether each is needed, so that a passing failure of a dry run costs nobody a field.
        self._answers.clear()
        return await self._put_back([], needed)

    async def _complaints(self, removed: list[Path]) -> Complaints:
        if (key := frozenset(removed)) not in self._answers:
            self._answers[key] = await self._try_without(removed)
        return self._answers[key]

    async def _find_enough(self, extras: list[Path], original: Complaints) -> list[Path] | None:
        """Remove every extra whose removal brings no new complaint, until the server accepts the result."""
        removed: list[Path] = []
        while True:
            count, groups = len(removed), [extras]
            while groups:
                group = [each for each in groups.pop() if each not in removed]
                if not (complaints := await self._complaints(removed + group)):
                    return removed + group
                if complaints <= original:
                    removed += group
                elif len(group) > 1:
                    groups += [group[len(group) // 2 :], group[: len(group) // 2]]
                else:
                    groups.append(self._parts_of(group[0]))
            if len(removed) == count:
                return None

    async def _narrow(self, removed: list[Path], group: list[Path]) -> list[Path]:
        """Given that removing `removed` and `group` is enough, return the least of `group` that is enough."""
        needed = await self._put_back(removed, await self._bisect(removed, group))
        for path in list(needed):
            others, parts = [each for each in needed if each != path], self._parts_of(path)
            if parts and not await self._complaints(removed + others + parts):
                inner = await self._narrow(removed + others, parts)
                if inner != parts or isinstance(path[-1], int):  # A map that would be left empty goes whole.
                    needed = others + inner
        return needed

    async def _bisect(self, removed: list[Path], group: list[Path]) -> list[Path]:
        """Shrink `group` by halves, which takes few dry runs even if there are many extras."""
        if not await self._complaints(removed):
            return []
        if len(group) == 1:
            return group
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        second = await self._bisect(removed + first, second)
        return await self._bisect(removed + second, first) + second

    async def _put_back(self, removed: list[Path], group: list[Path]) -> list[Path]:
        """Spare each extra or pair of extras that is in `group` only because another extra needs it."""
        for size in (1, 2) if len(group) <= _MOST_FOR_PAIRS else (1,):
            for spared in itertools.combinations(group, size):
                rest = [each for each in group if each not in spared]
                if not await self._complaints(removed + rest):
                    return await self._put_back(removed, rest)
        return group
