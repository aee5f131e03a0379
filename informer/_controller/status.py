"""StatusWriter: a controller's own part of an object's status.

The status is written by a forced apply that is guarded by the resourceVersion. Three things need care.

1. Nothing is sent if nothing would change. That is judged by the last apply, or by the stored status. After
   an apply whose outcome is unknown, neither can be trusted, and the next apply is always sent.
2. If the schema makes `conditions` a plain list, an apply replaces it whole. The stored conditions of other
   types are then sent along with ours.
3. Without a status subresource, writing the status raises the generation. So observedGeneration is written
   as the generation that the write will produce. Another writer's status raises the generation too, and
   leaves ours behind. We then stamp it again, but only once, or two controllers would chase each other.

There is no lock. Each entry of the tables is set in one step, and a race costs only a repeated request.

What `set_status` has to send, given what is stored: others' conditions, and observedGeneration. No I/O.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from informer._cache.shared_cache import AnyCache
from informer._client import verbs
from informer._client.api_call import ApiCall
from informer._controller import guarded
from informer._controller.applied import (
    Applied,
    AppliedByKey,
    FieldSet,
    Sightings,
    Stamp,
    digest,
    item_field,
    owned_fields,
)
from informer._controller.guarded import Authorship
from informer._model.body import Body, as_object, plain_dict, spelling_of
from informer._model.errors import ApiError, Conflict, NotFound
from informer._model.object import Object
from informer._model.resource import Resource
from informer._model.validation import is_before, object_key
from informer._runtime import clock

Status: TypeAlias = dict[str, Any]


def conditions_by_type(status: Any) -> dict[str, dict[str, Any]]:
    """Items with no type are left out: they are not conditions that can be told apart."""
    conditions = status.get("conditions") if isinstance(status, dict) else None
    return {
        each["type"]: each
        for each in (conditions if isinstance(conditions, list) else ())
        if isinstance(each, dict) and isinstance(each.get("type"), str)
    }


def with_other_conditions(wanted: Status, stored: Any) -> Status:
    """`wanted` with the stored conditions of all other types. Each type keeps its place in the list."""
    ours = conditions_by_type(wanted)
    untyped = [each for each in wanted.get("conditions") or () if each not in ours.values()]
    return {**wanted, "conditions": [*(conditions_by_type(stored) | ours).values(), *untyped]}


def with_conditions_as_stored(wanted: Status, stored: Any, types: Container[str]) -> Status:
    """`wanted`, but its conditions of those types are as stored, or are left out if they are not stored."""
    now, passed = conditions_by_type(stored), conditions_by_type(wanted)
    conditions = [now.get(name) if name in types else each for name, each in passed.items()]
    return {**wanted, "conditions": [each for each in conditions if each is not None]}


def stamped(status: Status, observed: range, generation: int | None) -> Status:
    """`status` with `generation` in each observedGeneration whose value is in `observed`. None removes them.

    That is the status's own field and those of its conditions. One that lies deeper may be another object's.
    """

    def stamp(fields: Any) -> Any:
        value = fields.get("observedGeneration") if isinstance(fields, dict) else None
        if not isinstance(value, int | str) or not str(value).isdecimal() or int(value) not in observed:
            return fields
        if generation is None:
            return {name: each for name, each in fields.items() if name != "observedGeneration"}
        return {**fields, "observedGeneration": str(generation) if isinstance(value, str) else generation}

    result: Status = stamp(status)
    if isinstance(conditions := status.get("conditions"), list):
        return {**result, "conditions": [stamp(each) for each in conditions]}
    return result


def holds(stored: Any, wanted: Any) -> bool:
    """Whether `stored` has all of `wanted`. It may have more fields, and conditions of more types."""
    if isinstance(wanted, Mapping):
        fields = stored if isinstance(stored, dict) else {}
        return all(holds(fields.get(name), each) for name, each in wanted.items())
    if not isinstance(wanted, list) or not isinstance(stored, list):
        return bool(stored == wanted)
    if len(stored) == len(wanted) and all(map(holds, stored, wanted)):
        return True
    return all(
        isinstance(each, dict) and "type" in each and any(holds(item, each) for item in stored)
        for each in wanted
    )


_SCHEMA_TRUSTED_FOR = 60.0  # seconds; a CRD can be upgraded while the controller runs
_MOST_OWN_TYPES = 1000

_next_number = itertools.count(1).__next__


class StatusWriter:
    def __init__(self, authorship: Authorship, caches: Callable[[], Sequence[AnyCache]]) -> None:
        self.authorship = authorship
        self.first_use = 0  # of two writers with one name, the one that was used first may go on
        self._manager = f"{authorship.name}-status"
        self._sightings = Sightings(caches)
        self._applied = AppliedByKey(self._sightings)
        self._subresources: dict[Resource, bool] = {}  # whether each kind has a status subresource
        # For each kind: whether `conditions` is a plain list, and until when that answer is trusted.
        self._plain_lists: dict[Resource, tuple[bool, float]] = {}
        self._own_types: set[str] = set()  # of the conditions that the controller has been seen to change
        authorship.writers.append(self)

    async def set(self, call: ApiCall, obj: Body, status: Body) -> Object:
        self.authorship.require_a_name("set_status")
        target, wanted = as_object(obj), plain_dict(status, "the status")
        resource = await self._sightings.resolve(call, spelling_of(obj, target.api_version, target.kind))
        key = object_key((target.namespace or call.namespace) if resource.namespaced else None, target.name)

        async def act(current: Object | None) -> Object:
            if current is None:
                raise NotFound(f"{resource.kind} {key} is gone, so it has no status to set", 404, "NotFound")
            if target.uid not in ("", current.uid):
                raise Conflict(
                    f"{resource.kind} {key} was deleted, and its name now belongs to another object",
                    409,
                    "Conflict",
                )
            self._check_namesakes(resource, current)
            return await self._write(call, resource, target if target is obj else None, current, wanted)

        # A dict or a model may have been edited, so it does not show what the server has.
        seen = self._sightings.latest(resource, key, *([target] if target is obj and target.uid else []))
        read_first = seen is None or not seen.resource_version or target.uid not in ("", seen.uid)
        return await guarded.decide_and_write(call, resource, key, seen, act, read_first=read_first)

    def has_written(self, resource: Resource, obj: Object) -> bool:
        last = self._applied.get(resource, obj.key, in_any_term=True)
        return last is not None and last.uid == obj.uid

    def _check_namesakes(self, resource: Resource, obj: Object) -> None:
        self.first_use = self.first_use or _next_number()
        for other in self.authorship.namesakes(StatusWriter):
            if 0 < other.first_use < self.first_use and (
                other.authorship.cache is self.authorship.cache or other.has_written(resource, obj)
            ):
                raise self.authorship.clash(f"erase each other's status of {obj.kind} {obj.key}")

    async def _write(
        self, call: ApiCall, resource: Resource, given: Object | None, current: Object, wanted: Status
    ) -> Object:
        """`given` is the state that the caller went by, if known, and `current` the newest that we know."""
        if self._is_stored(resource, current, wanted):
            return current
        has_subresource = await self._has_subresource(call, resource)
        if current.partial and (not has_subresource or self._known_plain_list(resource) is not False):
            whole = await guarded.read(call, resource, current.key)
            if whole is None or whole.uid != current.uid:
                raise guarded.Outdated("it is gone")
            current = whole
        if given is not None and not given.partial and not current.partial:
            wanted = self._without_stale_copies(resource, given, current, wanted)
        if not has_subresource:
            return await self._write_and_stamp(call, resource, given, current, wanted)
        if self._is_stored(resource, current, wanted):
            return current
        try:
            return await self._apply(call, resource, current, wanted, "status")
        except NotFound:
            self._subresources.pop(resource, None)  # it may be the subresource that is gone
            raise

    # Telling that there is nothing to write

    def _last(self, resource: Resource, obj: Object) -> Applied | None:
        last = self._applied.get(resource, obj.key)
        return last if last is not None and last.uid == obj.uid else None

    def _is_stored(self, resource: Resource, current: Object, status: Status) -> bool:
        last, wanted = self._last(resource, current), digest(status)
        if last is not None and last.would_change_nothing(wanted, current):
            return True
        if (
            current.partial
            or not _shows_our_writes(current, last)
            or digest(current.at("status") or {}) != wanted
        ):
            return False
        self._remember(resource, current, status)  # so that it stays quiet once others add their fields
        return True

    def _remember(
        self, resource: Resource, obj: Object, status: Status, fields: FieldSet | None = None
    ) -> None:
        last = self._last(resource, obj)
        fields = _with_conditions_by_type(fields or _status_fields(status), status)
        self._applied.note(resource, digest(status), obj, fields).stamp = None if last is None else last.stamp

    # Others' conditions

    def _without_stale_copies(
        self, resource: Resource, given: Object, current: Object, wanted: Status
    ) -> Status:
        """A caller may hand back every condition that it read, and must not undo others' later changes."""
        read, passed = conditions_by_type(given.at("status")), conditions_by_type(wanted)
        if len(self._own_types) < _MOST_OWN_TYPES:
            self._own_types.update(name for name, each in passed.items() if each != read.get(name))
        copies = {name for name, each in passed.items() if each == read.get(name)} - self._own_types
        if not copies or given == current or not _shows_our_writes(given, self._last(resource, given)):
            return wanted
        return with_conditions_as_stored(wanted, current.at("status"), copies)

    async def _with_what_would_be_erased(
        self, call: ApiCall, resource: Resource, current: Object, status: Status, subresource: str | None
    ) -> Status:
        stored = None if current.partial else current.at("status")
        if conditions_by_type(stored).keys() <= conditions_by_type(status).keys():
            return status
        if not isinstance(status.get("conditions") or [], list):  # the server will say what is wrong with it
            return status

        async def keeps_conditions(trial: Status, manager: str) -> bool:
            body = _body(resource, current, trial)
            body["metadata"] |= {"uid": current.uid, "resourceVersion": current.resource_version}
            try:
                result = await verbs.apply(
                    replace(call, dry_run=True, fence=None), body, manager, True, subresource
                )
            except Conflict as error:
                raise guarded.Outdated(error) from None
            except ApiError as error:
                if error.status != 422:  # which is how a schema refuses to lose them
                    raise
                return False
            return bool(conditions_by_type(result.at("status")))

        if (is_plain := self._known_plain_list(resource)) is None:
            # A manager that owns nothing applies an empty list. Only a plain list is emptied by that.
            is_plain = not await keeps_conditions({"conditions": []}, "kube-informer-dry-run")
            self._plain_lists[resource] = is_plain, clock.after(_SCHEMA_TRUSTED_FOR)
        # If `status` has no conditions, the apply removes the stored list only if we own that list. If we
        # do not, sending the list along would make us its owner for no reason.
        if not is_plain or ("conditions" not in status and await keeps_conditions(status, self._manager)):
            return status
        return with_other_conditions(status, stored)

    def _known_plain_list(self, resource: Resource) -> bool | None:
        is_plain, until = self._plain_lists.get(resource, (False, 0.0))
        return is_plain if clock.now() < until else None

    # A kind with no status subresource

    async def _write_and_stamp(
        self, call: ApiCall, resource: Resource, given: Object | None, current: Object, wanted: Status
    ) -> Object:
        last, generation, spec = self._last(resource, current), current.generation or 0, _spec_digest(current)
        before = (
            last.stamp if last is not None and last.stamp is not None and last.stamp.spec == spec else None
        )
        # The generations that had the present spec. A caller that observed any of them is up to date.
        since = generation if before is None else min(before.since, generation)
        if given is not None and not given.partial and _spec_digest(given) == spec:
            since = min(given.generation or since, since)
        observed, stored = range(since, generation + 1), current.at("status")
        standing, unstamped = stamped(wanted, observed, generation), stamped(wanted, observed, None)
        if self._is_stored(resource, current, standing):
            return current
        has_stamps, content = standing != unstamped, digest(unstamped)
        is_repeat = (
            has_stamps and before is not None and before.status == content and holds(stored, unstamped)
        )
        if is_repeat and before is not None and before.was_repeated and _shows_our_writes(current, last):
            self._remember(resource, current, standing)
            return current

        result = current
        # The write may change nothing, and then it raises no generation. Only the server can tell.
        if holds(stored, standing) or not has_stamps:
            result = await self._apply(call, resource, current, standing)
        if has_stamps and (result.generation != generation or not holds(stored, standing)):
            following = stamped(wanted, observed, (result.generation or 0) + 1)
            result = await self._apply(call, resource, result, following)
        if (applied := self._last(resource, result)) is not None:
            applied.stamp = Stamp(spec, since, content, is_repeat and result.generation != generation)
        # A kind that has gained the subresource ignores a status that is sent this way.
        is_ignored = result.generation == current.generation and not holds(result.at("status"), standing)
        if is_ignored and await self._has_subresource(call, resource, afresh=True):
            self._applied.forget(resource, current.key)
            raise guarded.Outdated("its kind has gained a status subresource")
        return result

    # Requests

    async def _apply(
        self,
        call: ApiCall,
        resource: Resource,
        current: Object,
        status: Status,
        subresource: str | None = None,
    ) -> Object:
        sent = await self._with_what_would_be_erased(call, resource, current, status, subresource)
        body = _body(resource, current, sent)
        try:
            result = await guarded.apply(
                call, resource, current.key, current, body, self._manager, subresource
            )
        except guarded.Outdated:
            raise
        except BaseException:
            self._applied.note_unknown_outcome(resource, current)
            raise
        self._remember(resource, result, status, owned_fields(call.written_metadata, self._manager))
        return result

    async def _has_subresource(self, call: ApiCall, resource: Resource, *, afresh: bool = False) -> bool:
        if not afresh and (known := self._subresources.get(resource)) is not None:
            return known
        mapper = call.discovery.cached()
        if afresh or mapper is None or resource not in mapper.resources:
            mapper = await call.discovery.refresh_through(call.channel)
        found = self._subresources[resource] = any(
            each.name == "status" for each in mapper.subresources_of(resource)
        )
        return found


def _body(resource: Resource, obj: Object, status: Status) -> dict[str, Any]:
    metadata = {"name": obj.name, **({"namespace": obj.namespace} if obj.namespace else {})}
    body = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata}
    return {**body, "status": status} if status else body


def _shows_our_writes(obj: Object, last: Applied | None) -> bool:
    """False if our last apply is newer than that state, or may be."""
    return last is None or not (last.is_outcome_unknown or is_before(obj.resource_version, last.version))


def _spec_digest(obj: Object) -> bytes:
    """A digest of all that raises the generation, such as the start of a deletion, except the status."""
    content = {name: value for name, value in obj.to_dict().items() if name not in ("metadata", "status")}
    return digest([content, obj.deleting])


def _status_fields(status: Status) -> FieldSet:
    """Return the fields that `status` sets, for when there is no reply whose managedFields list them.

    Each list counts as one value, which at worst costs a needless apply.
    """

    def fields_of(value: Any) -> FieldSet:
        return {f"f:{key}": fields_of(each) for key, each in value.items()} if isinstance(value, dict) else {}

    # An empty FieldSet would stand for the whole object. So an empty status names a field that never changes.
    return {"f:status": fields_of(status)} if status else {"f:kind": {}}


def _with_conditions_by_type(fields: FieldSet, status: Status) -> FieldSet:
    """The server records a plain list as one value, but only a change to our own conditions is drift."""
    ours = conditions_by_type(status)
    if fields.get("f:status", {}).get("f:conditions") != {} or len(ours) != len(
        status.get("conditions") or ()
    ):
        return fields
    items: FieldSet = {".": {}} | {item_field("type", each): {} for each in ours.values()}
    return {**fields, "f:status": {**fields["f:status"], "f:conditions": items}}
