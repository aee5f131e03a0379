"""`Controller.set_status`: writes a controller's own part of an object's status.

The status is written by a forced server-side apply with preconditions (see _client/guarded.py). Three things
need care.

1. Nothing is sent if nothing would change. That is judged by the last apply, or by the stored status. After
   an apply whose outcome is unknown, neither can be trusted, and the next apply is always sent.
2. If the schema makes `conditions` an atomic list, an apply replaces the whole list. The stored conditions
   of other types are then sent along with ours.
3. Without a status subresource, writing the status raises the generation. So observedGeneration is written as
   the generation that the write will produce. Another writer's status also raises the generation, and leaves
   our observedGeneration behind. We then correct it, but only once. Otherwise two controllers would keep
   correcting it after each other for ever.

There is no lock. Each entry of a StatusWriter's dicts is set in one step, and a race costs only a request.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from informer._cache.shared_cache import AnyCache
from informer._client import guarded, rights, verbs
from informer._client.api_call import ApiCall, Outdated
from informer._controller.applied import (
    Applied,
    ApplyHistory,
    CacheReader,
    FieldManager,
    FieldSet,
    Stamp,
    digest,
    item_field,
    owned_fields,
)
from informer._model.body import Body, as_object, check_cluster, plain_dict, spelling_of
from informer._model.errors import ApiError, Conflict, NotFound
from informer._model.object import Object
from informer._model.resource import Resource
from informer._model.validation import is_before, object_key
from informer._runtime import clock

Status: TypeAlias = dict[str, Any]

# What we have learned about a schema, such as whether `conditions` is an atomic list, expires after this many
# seconds, because a CRD can be upgraded.
SCHEMA_TRUSTED_FOR = 60.0
_MAX_OWN_TYPES = 1000
_MANAGER_SUFFIX = "-status"
_MAX_MANAGER_BYTES = 128  # The server refuses a longer field manager.

_next_number = itertools.count(1).__next__


def check_controller_name(name: str) -> None:
    """Raise unless the server accepts every field manager that is derived from a controller's `name`."""
    most = _MAX_MANAGER_BYTES - len(_MANAGER_SUFFIX)
    if not name.isprintable() or len(name.encode()) > most:
        raise ValueError(
            f"a controller's name is part of its field managers, so it must be printable text of at most "
            f"{most} bytes: choose a shorter or plainer name than {name!r}"
        )


class StatusSubresources:
    """Remembers which resources have a status subresource."""

    def __init__(self) -> None:
        self._known: dict[Resource, bool] = {}

    async def has(self, call: ApiCall, resource: Resource, *, afresh: bool = False) -> bool:
        """Whether the resource has a status subresource. With `afresh`, discovery is read from the server."""
        if not afresh and (known := self._known.get(resource)) is not None:
            return known
        mapper = call.discovery.cached()
        if afresh or mapper is None or resource not in mapper.resources:
            mapper = await call.discovery.refresh_through(call.channel)
        found = self._known[resource] = "status" in mapper.subresources_of(resource)
        return found

    def forget(self, resource: Resource) -> None:
        self._known.pop(resource, None)


class StatusWriter:
    def __init__(
        self, manager: FieldManager, caches: Callable[[], Sequence[AnyCache]], condition: str | None
    ) -> None:
        """`condition` is the type of the condition that condition.py keeps for the controller, if any."""
        self._condition = condition
        self.manager = manager
        # Writers are numbered in the order of their first use. The number is 0 before that use.
        self.first_use = 0
        self._reader = CacheReader(caches, manager.cache.cluster)
        self._own_reader = CacheReader(lambda: [manager.cache], manager.cache.cluster)
        self.history = ApplyHistory(self._reader)
        self._field_manager = manager.name + _MANAGER_SUFFIX
        self._subresources = StatusSubresources()
        # For each resource: whether `conditions` is an atomic list, and the time at which the answer expires.
        self._atomic_lists: dict[Resource, tuple[bool, float]] = {}
        self._own_types: set[str] = set()  # The types of the conditions that this controller has changed.
        manager.writers.append(self)

    async def set(self, call: ApiCall, obj: Body, status: Body) -> Object:
        self.manager.require_explicit_name("set_status")
        check_cluster(obj, call.cluster)
        target, wanted = as_object(obj), plain_dict(status, "the status")
        resource = await self._reader.resolve(call, spelling_of(obj, target.api_version, target.kind))
        call.rights.note(rights.STATUS, resource)
        key = object_key((target.namespace or call.namespace) if resource.namespaced else None, target.name)
        # Only an Object is sure to show a state that the server had. A dict or a model may have been edited.
        given = target if target is obj else None

        async def write(current: Object | None) -> Object:
            if current is None:
                raise NotFound(f"{resource.kind} {key} is gone, so it has no status to set", 404, "NotFound")
            if target.uid not in ("", current.uid):
                raise verbs.replaced_error(resource.kind, key)
            self._check_for_same_name(resource, current)
            if self._keeps_condition_of(resource):
                self._check_condition_is_a_copy(wanted, target, current)
            own_part = self._without_kept_condition(resource, wanted)
            return await self._write(call, resource, given, current, own_part)

        seen = self._reader.latest(resource, key, *([given] if given and given.uid else []))
        read_first = seen is None or not seen.resource_version or target.uid not in ("", seen.uid)
        return await guarded.decide_and_write(call, resource, key, seen, write, read_first=read_first)

    def _check_for_same_name(self, resource: Resource, obj: Object) -> None:
        """Raise if another controller with the same name also writes the status of `obj`.

        Only the controller that began to write statuses later gets the error, so the first keeps working.
        """
        self.first_use = self.first_use or _next_number()
        for other in self.manager.writers_with_same_name(StatusWriter):
            if 0 < other.first_use < self.first_use and (
                other.manager.cache is self.manager.cache or other.history.has_applied_to(resource, obj)
            ):
                raise self.manager.same_name_error(f"erase each other's status of {obj.kind} {obj.key}")

    async def _write(
        self, call: ApiCall, resource: Resource, given: Object | None, current: Object, wanted: Status
    ) -> Object:
        """Write the status `wanted` unless it is already stored, and return the object.

        `given` is the Object that the caller passed, if any. `current` is the newest state that we know.
        """
        if self._is_stored(resource, current, wanted):
            return current
        has_subresource = await self._subresources.has(call, resource)
        # A partial Object may lack the spec and the conditions. Read the whole object if either matters.
        if current.partial and (not has_subresource or self._is_known_atomic(resource) is not False):
            whole = await call.find(resource, current.key)
            if whole is None or whole.uid != current.uid:
                raise Outdated("it is gone")
            current = whole
        if given is not None and not given.partial and not current.partial:
            wanted = self._refresh_copied_conditions(resource, given, current, wanted)
        if not has_subresource:
            return await self._write_without_subresource(call, resource, given, current, wanted)
        if self._is_stored(resource, current, wanted):
            return current
        try:
            return await self._apply(call, resource, current, wanted, "status")
        except NotFound:
            # The 404 may mean that the CRD has lost its status subresource, so look that up again next time.
            self._subresources.forget(resource)
            raise

    # Leaving the condition of `Controller(condition=...)` alone

    def _keeps_condition_of(self, resource: Resource) -> bool:
        return self._condition is not None and bool(self._own_reader.informers_of(resource))

    def _check_condition_is_a_copy(self, status: Status, *read: Object) -> None:
        """Raise if `status` has the controller's own condition, unless as a copy from an Object in `read`."""
        name = self._condition or ""
        if (passed := _conditions_by_type(status).get(name)) is None or any(each.partial for each in read):
            return
        if not any(
            all(
                passed.get(field) == (each.condition(name) or {}).get(field) for field in ("status", "reason")
            )
            for each in read
        ):
            raise ValueError(
                f"set_status cannot set the condition {name}, because the controller keeps it: to make it "
                "False, use Requeue(reason=...) or TerminalError. To set it yourself, leave out condition="
            )

    def _without_kept_condition(self, resource: Resource, status: Status) -> Status:
        """Return `status` without the controller's own condition. A list that this empties is left out."""
        if not self._keeps_condition_of(resource) or self._condition not in _conditions_by_type(status):
            return status
        rest = {name: value for name, value in status.items() if name != "conditions"}
        ours = _conditions_by_type(status)[self._condition]
        others = [each for each in status["conditions"] if each is not ours]
        return {**rest, "conditions": others} if others else rest

    # Skipping a write that would change nothing

    def _last_apply(self, resource: Resource, obj: Object) -> Applied | None:
        last = self.history.get(resource, obj.key)
        return last if last is not None and last.uid == obj.uid else None

    def _is_stored(self, resource: Resource, current: Object, status: Status) -> bool:
        """Whether `current` is known to have `status` already, so that no request is needed."""
        last, wanted = self._last_apply(resource, current), digest(status)
        if last is not None and last.would_change_nothing(wanted, current):
            return True
        if (
            current.partial
            or not _includes_last_apply(current, last)
            or digest(self._without_kept_condition(resource, current.at("status") or {})) != wanted
        ):
            return False
        # Record the status as if we had applied it. The next call can then skip its request even if other
        # writers have added fields to the status by then.
        self._record(resource, current, status)
        return True

    def _record(
        self, resource: Resource, obj: Object, status: Status, fields: FieldSet | None = None
    ) -> None:
        """Record in the history that `obj` has our `status`.

        The previous record's Stamp, which tracks our writes of observedGeneration, is carried over.
        """
        last = self._last_apply(resource, obj)
        fields = _narrow_to_own_conditions(fields or _status_fields(status), status)
        self.history.record(resource, digest(status), obj, fields).stamp = (
            None if last is None else last.stamp
        )

    # Keeping other writers' conditions

    def _refresh_copied_conditions(
        self, resource: Resource, given: Object, current: Object, wanted: Status
    ) -> Status:
        """Return `wanted`, with each condition that was only copied from `given` taken from `current`.

        A caller often passes back all the conditions that it read, including those of other writers. If
        `given` is stale, writing those copies would undo the other writers' later changes.
        """
        read, passed = _conditions_by_type(given.at("status")), _conditions_by_type(wanted)
        if len(self._own_types) < _MAX_OWN_TYPES:
            self._own_types.update(name for name, each in passed.items() if each != read.get(name))
        copied = {name for name, each in passed.items() if each == read.get(name)} - self._own_types
        if (
            not copied
            or given == current
            or not _includes_last_apply(given, self._last_apply(resource, given))
        ):
            return wanted
        stored = _conditions_by_type(current.at("status"))
        conditions = [stored.get(name) if name in copied else each for name, each in passed.items()]
        return {**wanted, "conditions": [each for each in conditions if each is not None]}

    async def _add_conditions_at_risk(
        self, call: ApiCall, resource: Resource, current: Object, status: Status, subresource: str | None
    ) -> Status:
        """Return `status`, plus the stored conditions of other types if the apply would erase them."""
        stored = _conditions_by_type(None if current.partial else current.at("status"))
        ours = _conditions_by_type(status)
        if stored.keys() <= ours.keys():
            return status
        if not isinstance(status.get("conditions") or [], list):
            return status  # The conditions are invalid. Send them unchanged, so that the server refuses them.

        async def keeps_conditions(trial: Status, manager: str) -> bool:
            """Apply the status `trial` as a dry run, and return whether any condition would be left."""
            body = _body(resource, current, trial)
            body["metadata"] |= verbs.preconditions(current.uid, current.resource_version)
            dry_run = replace(call, dry_run=True, fence=None)
            try:
                result = await verbs.apply(dry_run, body, manager, True, subresource)
            except Conflict as error:
                raise Outdated(error) from None
            except ApiError as error:
                if error.status != 422:
                    raise
                return False  # The conditions would be erased, and the schema does not allow that.
            return bool(_conditions_by_type(result.at("status")))

        if (is_atomic := self._is_known_atomic(resource)) is None:
            # Find out by a dry run, in which a field manager that owns nothing applies an empty list. That
            # erases the stored conditions only if the list is atomic.
            is_atomic = not await keeps_conditions({"conditions": []}, "kube-informer-dry-run")
            self._atomic_lists[resource] = is_atomic, clock.after(SCHEMA_TRUSTED_FOR)
        # If `status` has no conditions, the apply removes the stored list only if we own that list. If we do
        # not own it, sending the list along would make us its owner for no reason.
        if not is_atomic or (
            "conditions" not in status and await keeps_conditions(status, self._field_manager)
        ):
            return status
        without_type = [each for each in status.get("conditions") or () if each not in ours.values()]
        return {**status, "conditions": [*(stored | ours).values(), *without_type]}

    def _is_known_atomic(self, resource: Resource) -> bool | None:
        """Whether the resource's `conditions` is an atomic list. None if we have no recent answer."""
        is_atomic, expires_at = self._atomic_lists.get(resource, (False, 0.0))
        return is_atomic if clock.now() < expires_at else None

    # A kind with no status subresource

    async def _write_without_subresource(
        self, call: ApiCall, resource: Resource, given: Object | None, current: Object, wanted: Status
    ) -> Object:
        """Write the status of a kind whose generation rises with every change, even to the status.

        If the caller's observedGeneration is a generation that had the current spec, it is replaced with the
        generation that the object will have after this write. The status then reads as up to date.
        """
        last, spec = self._last_apply(resource, current), spec_digest(current)
        generation = current.generation or 0
        stamp = last.stamp if last and last.stamp and last.stamp.spec == spec else None
        # Find the earliest generation that is known to have had the current spec.
        since = generation if stamp is None else min(stamp.since, generation)
        if given is not None and not given.partial and spec_digest(given) == spec:
            since = min(given.generation or since, since)
        up_to_date = range(since, generation + 1)

        stored = current.at("status")
        for_this_generation = with_observed_generation(wanted, up_to_date, generation)
        if self._is_stored(resource, current, for_this_generation):
            return current
        without_generation = with_observed_generation(wanted, up_to_date, None)
        has_generation, content = for_this_generation != without_generation, digest(without_generation)
        # A repeat is a write that would change only observedGeneration. A second repeat in a row is skipped.
        is_repeat = (
            has_generation
            and stamp is not None
            and stamp.status == content
            and _contains(stored, without_generation)
        )
        if is_repeat and stamp is not None and stamp.was_repeated and _includes_last_apply(current, last):
            self._record(resource, current, for_this_generation)
            return current

        result = current
        # If the stored status has all of our values, the apply may change nothing, and then the generation
        # does not rise. Only the server can tell, so first send the status with the current generation.
        if _contains(stored, for_this_generation) or not has_generation:
            result = await self._apply(call, resource, current, for_this_generation)
        if has_generation and (result.generation != generation or not _contains(stored, for_this_generation)):
            for_next_generation = with_observed_generation(wanted, up_to_date, (result.generation or 0) + 1)
            result = await self._apply(call, resource, result, for_next_generation)
        if (applied := self._last_apply(resource, result)) is not None:
            applied.stamp = Stamp(spec, since, content, is_repeat and result.generation != generation)

        # If the CRD has gained a status subresource since we looked, the server has ignored our status.
        was_ignored = result.generation == current.generation and not _contains(
            result.at("status"), for_this_generation
        )
        if was_ignored and await self._subresources.has(call, resource, afresh=True):
            self.history.forget(resource, current.key)
            raise Outdated("its kind has gained a status subresource")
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
        """Apply `status` to the state `current`, and record the outcome in the history."""
        sent = await self._add_conditions_at_risk(call, resource, current, status, subresource)
        body, manager = _body(resource, current, sent), self._field_manager
        try:
            result = await guarded.apply(call, resource, current.key, current, body, manager, subresource)
        except Outdated:
            raise
        except BaseException:
            self.history.record_unknown_outcome(resource, current)
            raise
        self._record(resource, result, status, owned_fields(call.written_metadata, manager, subresource))
        return result


def _body(resource: Resource, obj: Object, status: Status) -> dict[str, Any]:
    metadata = {"name": obj.name, **({"namespace": obj.namespace} if obj.namespace else {})}
    body = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata}
    return {**body, "status": status} if status else body


def _includes_last_apply(obj: Object, last: Applied | None) -> bool:
    """Whether `obj` is sure to be at least as new as the apply `last`. True if there was no apply."""
    return last is None or not (last.is_outcome_unknown or is_before(obj.resource_version, last.version))


def _conditions_by_type(status: Any) -> dict[str, dict[str, Any]]:
    """Return the conditions in `status`, keyed by their type. Items that have no type are left out."""
    conditions = status.get("conditions") if isinstance(status, dict) else None
    return {
        each["type"]: each
        for each in (conditions if isinstance(conditions, list) else ())
        if isinstance(each, dict) and isinstance(each.get("type"), str)
    }


def with_observed_generation(status: Status, replaceable: range, generation: int | None) -> Status:
    """Return a copy of `status` in which each observedGeneration within `replaceable` is set to `generation`.

    If `generation` is None, those fields are removed. Only the status itself and its conditions are changed,
    because an observedGeneration that lies deeper may describe another object.
    """

    def change(fields: Any) -> Any:
        value = fields.get("observedGeneration") if isinstance(fields, dict) else None
        if not isinstance(value, int | str) or not str(value).isdecimal() or int(value) not in replaceable:
            return fields
        if generation is None:
            return {name: each for name, each in fields.items() if name != "observedGeneration"}
        return {**fields, "observedGeneration": str(generation) if isinstance(value, str) else generation}

    result: Status = change(status)
    if isinstance(conditions := status.get("conditions"), list):
        return {**result, "conditions": [change(each) for each in conditions]}
    return result


def _contains(stored: Any, wanted: Any) -> bool:
    """Whether `stored` has every value of `wanted`. `stored` may have more fields and more conditions."""
    if isinstance(wanted, Mapping):
        fields = stored if isinstance(stored, dict) else {}
        return all(_contains(fields.get(name), each) for name, each in wanted.items())
    if not isinstance(wanted, list) or not isinstance(stored, list):
        return bool(stored == wanted)
    if len(stored) == len(wanted) and all(map(_contains, stored, wanted)):
        return True
    return all(
        isinstance(each, dict) and "type" in each and any(_contains(item, each) for item in stored)
        for each in wanted
    )


def spec_digest(obj: Object) -> bytes:
    """Return a digest of everything that raises the generation when it changes, apart from the status.

    The start of a deletion also raises the generation, so it is part of the digest.
    """
    content = {name: value for name, value in obj.to_dict().items() if name not in ("metadata", "status")}
    return digest([content, obj.deleting])


def _status_fields(status: Status) -> FieldSet:
    """Return the fields that `status` sets, for when there is no reply whose managedFields list them.

    Each list counts as one value, which at worst costs a needless apply.
    """

    def fields_of(value: Any) -> FieldSet:
        return {f"f:{key}": fields_of(each) for key, each in value.items()} if isinstance(value, dict) else {}

    # An empty FieldSet would stand for the whole object. So for an empty status, return the field `kind`,
    # which never changes.
    return {"f:status": fields_of(status)} if status else {"f:kind": {}}


def _narrow_to_own_conditions(fields: FieldSet, status: Status) -> FieldSet:
    """If `fields` includes the whole list of conditions, narrow it to the condition types in `status`.

    The server records that we own all of an atomic list. But when another writer changes its own condition
    in that list, we have no reason to apply again.
    """
    ours = _conditions_by_type(status)
    owns_whole_list = fields.get("f:status", {}).get("f:conditions") == {}
    if not owns_whole_list or len(ours) != len(status.get("conditions") or ()):
        return fields
    items: FieldSet = {".": {}} | {item_field("type", each): {} for each in ours.values()}
    return {**fields, "f:status": {**fields["f:status"], "f:conditions": items}}
