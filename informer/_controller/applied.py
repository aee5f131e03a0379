"""What `ensure` and `set_status` have in common: skipping an apply that would change nothing.

1. A CacheReader gives the newest state of the object that is known without a request.
2. An ApplyHistory has a record of the last apply to that object. The apply is skipped if its body is the same
   as last time, and the fields that the last apply owned still have the same values.
3. Otherwise the apply is sent, and the server's reply is recorded.

Step 2 compares the object with the last reply, and not with the body, because the server adds defaults and
rewrites values. A record holds only digests, because the values may be Secret data.

A FieldManager is the name under which a controller applies. It finds other controllers with the same name.

ApplyHistory._lock guards its _entries and _sweep_at. A store's lock may be taken under it.
_managers_lock guards _managers.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgspec

from informer._cache.shared_cache import AnyCache, SharedCache
from informer._client.api_call import ApiCall
from informer._controller.work import current_work
from informer._informers.one_kind import OneKind
from informer._leaderelection.elector import LeaderElector
from informer._leaderelection.shards import Shards
from informer._model import rawjson
from informer._model.object import Object, ends_deletion, group_kind
from informer._model.resource import Resource, ResourceName
from informer._model.validation import is_before, version_order
from informer._runtime import fork
from informer._runtime.term import Term

Writer = TypeVar("Writer")

# A set of fields, in the format of managedFields. The key "f:name" is a field. 'k:{"name":"a"}' is the list
# item that has those keys, and 'v:"a"' is the list item that equals that value. Each key maps to the FieldSet
# of what lies inside. An empty FieldSet stands for the whole value.
FieldSet: TypeAlias = dict[str, Any]

_SMALLEST_SWEEP = 1000

_encode = msgspec.json.Encoder(order="sorted").encode
_managers_lock = fork.lock()
_managers: weakref.WeakSet[FieldManager] = weakref.WeakSet()


class FieldManager:
    """The name under which the API server records what one controller has applied.

    Two controllers with the same name are one manager to the server, so each removes the fields that the
    other has set. So the program must choose the name, and two controllers in one process may not use the
    same name for the same objects.
    """

    def __init__(
        self, name: str, is_explicit: bool, cache: AnyCache, leader: object, is_running: Callable[[], bool]
    ) -> None:
        self.name = name
        self.cache = cache  # The cache of the objects that the controller reconciles.
        self.writers: list[object] = []  # The controller's Children and StatusWriter add themselves here.
        self.leader = leader
        self.is_running = is_running
        self._is_explicit = is_explicit
        with _managers_lock:
            _managers.add(self)

    def require_explicit_name(self, method: str) -> None:
        if not self._is_explicit:
            raise ValueError(
                f"{method} records what it writes under the controller's name, so give the controller one "
                f'that no other program uses, and keep it. If it has run before, pass name="{self.name}", '
                "which it had by default"
            )

    def writers_with_same_name(self, cls: type[Writer]) -> list[Writer]:
        """Return the writers of class `cls` that belong to other running controllers with this name.

        Replicas of this controller are left out, because leader election keeps their writes apart.
        """
        with _managers_lock:
            others = [each for each in _managers if each.name == self.name and each is not self]
        return [
            writer
            for each in others
            if each.is_running() and not _are_replicas(self.leader, each.leader)
            for writer in each.writers
            if isinstance(writer, cls)
        ]

    def same_name_error(self, consequence: str) -> ValueError:
        return ValueError(
            f"two controllers in this process have the name {self.name!r}, and would {consequence}: "
            "give each a name= of its own"
        )


def _are_replicas(first: object, second: object) -> bool:
    """Whether two controllers with these `leader=` arguments are replicas, which never work at the same time.

    Each controller must have an elector of its own. The electors are assumed to compete with each other,
    unless they are known to use different Leases.
    """
    if first is None or second is None or first is second:
        return False
    leases = {
        each._candidate.config.key for each in (first, second) if isinstance(each, LeaderElector | Shards)
    }
    return len(leases) < 2


class CacheReader:
    """Looks objects up without a request, in the given caches and in the current reconcile's writes."""

    def __init__(self, caches: Callable[[], Sequence[AnyCache]], cluster: str | None) -> None:
        """Only the informers of `cluster` are read, as another cluster may have the same keys."""
        self._caches = caches
        self._cluster = cluster

    def informers(self) -> list[SharedCache[OneKind]]:
        """Return the caches, with each InformerSet's cache replaced by the caches of its informers."""
        origins = (each for cache in self._caches() for each in cache.scope.origins())
        return [each for each in origins if each.cluster == self._cluster]

    def resources(self) -> list[Resource]:
        return [resource for each in self.informers() if (resource := each.scope.kind.resource)]

    def informers_of(self, resource: Resource) -> list[SharedCache[OneKind]]:
        return [each for each in self.informers() if each.scope.is_kind(resource)]

    async def resolve(self, call: ApiCall, spelling: ResourceName) -> Resource:
        """Return the resource for a name as the caller wrote it.

        The informers' own resources are tried before discovery, to save requests.
        """
        known = next((each for each in self.resources() if spelling.rank(each) == 0), None)
        return known or await call.resolve(spelling)

    def cached(self, resource: Resource, key: str) -> list[Object]:
        return [obj for each in self.informers_of(resource) if (obj := each.store.get(key)) is not None]

    def latest(self, resource: Resource, key: str, *others: Object) -> Object | None:
        """Return the newest state of an object in the caches, in `others` or in this reconcile's writes.

        An object that this reconcile has deleted counts as absent. The server may have a newer state still.
        """
        states = [*self.cached(resource, key), *others]
        work = current_work()
        for write in reversed(work.writes if work else ()):
            written = write.object
            if written.key == key and group_kind(written) == (resource.group, resource.kind):
                if write.gone or ends_deletion(written):
                    states = [each for each in states if each.uid != written.uid]
                else:
                    states.append(written)
                break
        return max(states, key=freshness, default=None)


def freshness(obj: Object) -> tuple[object, bool]:
    """A sort key that puts newer states of an object last.

    At equal resourceVersions, a whole Object comes after a partial one, which lacks some fields.
    """
    return version_order(obj.resource_version), not obj.partial


class Stamp(NamedTuple):
    """What `set_status` remembers about writing observedGeneration to a kind with no status subresource."""

    spec: bytes  # The digest of the object's spec at the time of the write.
    since: int  # The earliest generation that is known to have had the same spec.
    status: bytes  # The digest of the status that was written, without its observedGeneration.
    was_repeated: bool  # Whether the write changed only observedGeneration, with the same spec and status.


@dataclass(slots=True)
class Applied:
    """The record of the last apply to one object."""

    body: bytes  # The digest of the body that was sent. It is empty if the apply's outcome is unknown.
    uid: str
    version: str  # The latest resourceVersion at which the owned fields are known to be as applied.
    generation: int | None
    fields: FieldSet  # The fields that the apply owns.
    values: bytes  # The digest of the owned fields' values in the server's reply.
    metadata: bytes  # Like `values`, but only of the owned fields that are in the metadata.
    term: Term | None  # The term of leadership in which the apply was sent.
    stamp: Stamp | None = None

    @property
    def is_outcome_unknown(self) -> bool:
        return not self.body

    def would_change_nothing(self, body: bytes, obj: Object) -> bool:
        """Whether applying a body with the digest `body` is known to leave `obj` as it is."""
        if body != self.body or obj.uid != self.uid or is_before(obj.resource_version, self.version):
            return False
        if obj.resource_version == self.version:
            return True
        content = obj.to_dict(partial=True)
        unchanged = digest(_pick(content, self.fields)) == self.values
        if not unchanged and obj.partial and self.fields and self.fields.keys() <= {"f:metadata", "f:spec"}:
            # A partial Object, such as one with only metadata, may lack the fields that the apply owns. But
            # any change to the spec raises the generation. So it is enough to compare the generation and the
            # owned fields of the metadata. Other fields, such as a PriorityClass's, may not raise it.
            same_spec = obj.generation is not None and obj.generation == self.generation
            unchanged = same_spec and _metadata_digest(content, self.fields) == self.metadata
        if unchanged:
            self.version = obj.resource_version
        return unchanged


class ApplyHistory:
    """The last apply of one field manager to each object."""

    def __init__(self, reader: CacheReader) -> None:
        self._reader = reader
        self._lock = fork.lock()
        self._entries: dict[tuple[Resource, str], Applied] = {}
        self._sweep_at = _SMALLEST_SWEEP

    def get(self, resource: Resource, key: str) -> Applied | None:
        """Return the last apply to an object, if it was sent in the current term of leadership.

        A record from an earlier term is not reliable. Another replica may have led in between, and applied
        other fields under the same name.
        """
        with self._lock:
            found = self._entries.get((resource, key))
        return found if found is not None and found.term is _current_term() else None

    def has_applied_to(self, resource: Resource, obj: Object) -> bool:
        """Whether there is a record of an apply to the object with this UID, from any term of leadership."""
        with self._lock:
            found = self._entries.get((resource, obj.key))
        return found is not None and found.uid == obj.uid

    def forget(self, resource: Resource, key: str) -> None:
        with self._lock:
            self._entries.pop((resource, key), None)

    def record(self, resource: Resource, body: bytes, result: Object, fields: FieldSet) -> Applied:
        """Record that applying the body with the digest `body` gave `result`, and that it owns `fields`."""
        content = result.to_dict()
        entry = Applied(
            body,
            result.uid,
            result.resource_version,
            result.generation,
            _shared_field_set(_encode(fields)),
            digest(_pick(content, fields)),
            _metadata_digest(content, fields),
            _current_term(),
        )
        self._put(resource, result.key, entry)
        return entry

    def record_unknown_outcome(self, resource: Resource, obj: Object) -> None:
        """Record that an apply to `obj` raised an error, but may still have changed the object."""
        entry = Applied(b"", obj.uid, obj.resource_version, None, {}, b"", b"", _current_term())
        self._put(resource, obj.key, entry)

    def _put(self, resource: Resource, key: str, entry: Applied) -> None:
        with self._lock:
            if len(self._entries) >= self._sweep_at:
                self._sweep()
            self._entries[resource, key] = entry

    def _sweep(self) -> None:
        """Drop the records of objects that are in no cache, so that deleted objects do not use up memory.

        The newest quarter of the records is kept, because their objects may not have reached a cache yet.
        """
        places = list(self._entries)
        for place in places[: len(places) * 3 // 4]:
            if not self._reader.cached(*place):
                del self._entries[place]
        self._sweep_at = max(_SMALLEST_SWEEP, 2 * len(self._entries))


def _current_term() -> Term | None:
    work = current_work()
    return None if work is None else work.term


# Digests and sets of fields


def digest(value: object) -> bytes:
    return hashlib.blake2b(_encode(value), digest_size=16).digest()


@functools.lru_cache(maxsize=256)
def _shared_field_set(text: bytes) -> FieldSet:
    """Decode a FieldSet. The cache saves memory, because most children of a kind have the same fields."""
    fields: FieldSet = rawjson.decode(text)
    return fields


def is_apply_by(entry: dict[str, Any], manager: str, subresource: str | None = None) -> bool:
    """Whether this entry of managedFields records what `manager` applied to the object or `subresource`."""
    found = entry.get("manager"), entry.get("operation"), entry.get("subresource") or None
    return found == (manager, "Apply", subresource)


def owned_fields(reply_metadata: Any, manager: str, subresource: str | None = None) -> FieldSet:
    """Return the fields that `manager` owns by apply, as the reply's managedFields list them.

    The result is empty if the reply has no such entry. An empty FieldSet stands for the whole object, so
    any later change to the object then leads to another apply.
    """
    for entry in rawjson.decode(reply_metadata).get("managedFields") or ():
        if is_apply_by(entry, manager, subresource) and entry.get("fieldsV1"):
            fields: FieldSet = entry["fieldsV1"]
            return fields
    return {}


def item_field(key: str, item: dict[str, Any]) -> str:
    """Return the name that managedFields give to `item`, in a list whose items are identified by `key`."""
    return f"k:{_encode({key: item.get(key)}).decode()}"


def _metadata_digest(content: dict[str, Any], fields: FieldSet) -> bytes:
    return digest(_pick(content["metadata"], fields["f:metadata"]) if "f:metadata" in fields else None)


def _pick(value: Any, fields: FieldSet) -> Any:
    """Return only those parts of `value` that `fields` names. If `fields` is empty, return all of `value`."""
    if fields and isinstance(value, dict):
        return {name: _pick(value.get(name[2:]), inside) for name, inside in fields.items() if name != "."}
    if fields and isinstance(value, list):
        wanted = [(item_matcher(name), inside) for name, inside in fields.items() if name != "."]
        return [
            _pick(item, inside)
            for position, item in enumerate(value)
            for matches, inside in wanted
            if matches(position, item)
        ]
    return value


def item_matcher(name: str) -> Callable[[int, Any], bool]:
    """Return a test of whether a list item, given with its position, is the one that a FieldSet calls `name`.

    A FieldSet names an item by its keys ("k:"), its value ("v:") or its position ("i:").
    """
    if name.startswith("f:"):  # The value was a map when the FieldSet was made, and is now a list.
        return lambda position, item: False
    identity = rawjson.decode(name[2:].encode())
    if name.startswith("k:"):
        # managedFields fill in the default of a key that the item omits, so a missing key matches.
        return lambda position, item: (
            isinstance(item, dict) and all(item.get(key, value) == value for key, value in identity.items())
        )
    return lambda position, item: bool(identity == (item if name.startswith("v:") else position))
