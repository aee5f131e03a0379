"""Remembers each apply, to tell without a request whether the same one would change anything.

A body cannot be compared with the object, since the server adds defaults and respells values. So it is the
server's reply that is compared with, and only in the fields that the apply owns. Just digests are kept, as
the fields may be Secret data.

_lock guards _entries and _sweep_at. A store's lock is taken under it.

Sightings: what is known of an object without a request, from caches and the reconcile's own writes.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import msgspec

from informer._cache.shared_cache import AnyCache, SharedCache
from informer._client.api_call import ApiCall
from informer._controller.work import current_work
from informer._informers.one_kind import OneKind
from informer._model import rawjson
from informer._model.object import Object, ends_deletion, group_kind
from informer._model.resource import Resource, ResourceName
from informer._model.validation import is_before, version_order
from informer._runtime import fork
from informer._runtime.term import Term


class Sightings:
    def __init__(self, caches: Callable[[], Sequence[AnyCache]]) -> None:
        self._caches = caches

    def informers(self) -> list[SharedCache[OneKind]]:
        """With each set taken apart into its kinds."""
        return [each for cache in self._caches() for each in cache.scope.origins()]

    def resources(self) -> list[Resource]:
        return [resource for each in self.informers() if (resource := each.scope.kind.resource)]

    def of_kind(self, resource: Resource) -> list[SharedCache[OneKind]]:
        return [each for each in self.informers() if each.scope.is_kind(resource)]

    async def resolve(self, call: ApiCall, spelling: ResourceName) -> Resource:
        """Discovery is read again now and then, which a kind that an informer knows can do without."""
        known = next((each for each in self.resources() if spelling.rank(each) == 0), None)
        return known or await call.resolve(spelling)

    def cached(self, resource: Resource, key: str) -> list[Object]:
        return [obj for each in self.of_kind(resource) if (obj := each.store.get(key)) is not None]

    def latest(self, resource: Resource, key: str, *others: Object) -> Object | None:
        """The newest state under that key. The server may have a newer one still."""
        found, work, kind = (
            [*self.cached(resource, key), *others],
            current_work(),
            (resource.group, resource.kind),
        )
        for write in reversed(work.writes if work else ()):
            written = write.object
            if written.key == key and group_kind(written) == kind:
                if write.gone or ends_deletion(written):
                    found = [each for each in found if each.uid != written.uid]
                else:
                    found.append(written)
                break
        return max(found, key=freshness, default=None)


def freshness(obj: Object) -> tuple[object, bool]:
    return version_order(obj.resource_version), not obj.partial


# A set of fields, as managedFields write it: "f:name" is a field, 'k:{"name":"a"}' the item of a list that
# has those keys, and 'v:"a"' the item that is that value. One with nothing inside stands for the whole value.
FieldSet: TypeAlias = dict[str, Any]

_encode = msgspec.json.Encoder(order="sorted").encode


def digest(value: object) -> bytes:
    return hashlib.blake2b(_encode(value), digest_size=16).digest()


class Stamp(NamedTuple):
    """For a kind with no status subresource: what observedGeneration was last written for."""

    spec: bytes  # the digest of the object's spec
    since: int  # the earliest generation that is known to have had that spec
    status: bytes  # the digest of our status, without observedGeneration
    was_repeated: bool  # it has been written once more since the spec or our status last changed


@dataclass(slots=True)
class Applied:
    body: bytes  # its digest; empty if the apply's outcome is unknown
    uid: str
    version: str  # the latest that is known to be as the apply left it
    generation: int | None
    fields: FieldSet
    values: bytes  # the digest of those fields
    metadata: bytes  # of those of them that are in the metadata
    term: Term | None
    stamp: Stamp | None = None

    @property
    def is_outcome_unknown(self) -> bool:
        return not self.body

    def would_change_nothing(self, body: bytes, obj: Object) -> bool:
        if body != self.body or obj.uid != self.uid or is_before(obj.resource_version, self.version):
            return False
        if obj.resource_version == self.version:
            return True
        content = obj.to_dict(partial=True)
        unchanged = digest(_pick(content, self.fields)) == self.values
        if not unchanged and obj.partial and self.fields and "f:status" not in self.fields:
            # The cache lacks the fields, but a change to any of them would have raised the generation.
            same_spec = obj.generation is not None and obj.generation == self.generation
            unchanged = same_spec and _metadata_digest(content, self.fields) == self.metadata
        if unchanged:
            self.version = obj.resource_version
        return unchanged


class AppliedByKey:
    def __init__(self, sightings: Sightings) -> None:
        self._sightings = sightings
        self._lock = fork.lock()
        self._entries: dict[tuple[Resource, str], Applied] = {}
        self._sweep_at = 1000

    def get(self, resource: Resource, key: str, *, in_any_term: bool = False) -> Applied | None:
        """Not from an earlier term: the leader in between applied under the same name, and may own more."""
        with self._lock:
            found = self._entries.get((resource, key))
        return found if found is not None and (in_any_term or found.term is _term()) else None

    def forget(self, resource: Resource, key: str) -> None:
        with self._lock:
            self._entries.pop((resource, key), None)

    def note(self, resource: Resource, body: bytes, result: Object, fields: FieldSet) -> Applied:
        content = result.to_dict()
        values, metadata = digest(_pick(content, fields)), _metadata_digest(content, fields)
        entry = Applied(
            body,
            result.uid,
            result.resource_version,
            result.generation,
            _shared(_encode(fields)),
            values,
            metadata,
            _term(),
        )
        self._put(resource, result.key, entry)
        return entry

    def note_unknown_outcome(self, resource: Resource, obj: Object) -> None:
        """An apply to that state has failed, and may have taken effect all the same."""
        self._put(resource, obj.key, Applied(b"", obj.uid, obj.resource_version, None, {}, b"", b"", _term()))

    def _put(self, resource: Resource, key: str, entry: Applied) -> None:
        with self._lock:
            if len(self._entries) >= self._sweep_at:
                self._sweep()
            self._entries[resource, key] = entry

    def _sweep(self) -> None:
        """Drop what no cache holds. The newest entries stay, as their objects may be on their way."""
        places = list(self._entries)
        for place in places[: len(places) * 3 // 4]:
            if not self._sightings.cached(*place):
                del self._entries[place]
        self._sweep_at = max(1000, 2 * len(self._entries))


def _term() -> Term | None:
    work = current_work()
    return None if work is None else work.term


@functools.lru_cache(maxsize=256)
def _shared(text: bytes) -> FieldSet:
    """Most children of one kind have the same fields."""
    fields: FieldSet = rawjson.decode(text)
    return fields


def owned_fields(reply_metadata: Any, manager: str) -> FieldSet:
    """Return the fields that `manager` owns by apply, as the reply's managedFields list them.

    The result is empty if the reply has no such entry. An empty FieldSet stands for the whole object, so
    any later change to the object then leads to another apply.
    """
    for entry in rawjson.decode(reply_metadata).get("managedFields") or ():
        if (entry.get("manager"), entry.get("operation")) == (manager, "Apply") and entry.get("fieldsV1"):
            fields: FieldSet = entry["fieldsV1"]
            return fields
    return {}


def item_field(key: str, item: dict[str, Any]) -> str:
    return f"k:{_encode({key: item.get(key)}).decode()}"


def _metadata_digest(content: dict[str, Any], fields: FieldSet) -> bytes:
    return digest(_pick(content["metadata"], fields["f:metadata"]) if "f:metadata" in fields else None)


def _pick(value: Any, fields: FieldSet) -> Any:
    if fields and isinstance(value, dict):
        return {name: _pick(value.get(name[2:]), inside) for name, inside in fields.items() if name != "."}
    if fields and isinstance(value, list):
        wanted = [
            (name[0], rawjson.decode(name[2:].encode()), inside)
            for name, inside in fields.items()
            if name != "."
        ]
        return [
            _pick(item, inside)
            for position, item in enumerate(value)
            for way, mark, inside in wanted
            if _is_item(way, mark, position, item)
        ]
    return value


def _is_item(way: str, mark: Any, position: int, item: Any) -> bool:
    if way == "k":  # a key that the item lacks has its default in the mark
        return isinstance(item, dict) and all(item.get(name, value) == value for name, value in mark.items())
    return bool(mark == (item if way == "v" else position))
