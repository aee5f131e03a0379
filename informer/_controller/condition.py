"""`Controller(condition=...)`: keeps one condition on each object, which shows how its last reconcile ended.

1. The result of the reconcile gives the condition's status, reason and message.
2. Nothing is sent if the newest known state of the object already has that condition.
3. Otherwise the list of conditions is sent in a merge patch, which requires that state's resourceVersion. So
   the conditions of other writers stay, whatever type of list the schema gives them.
4. The reply shows whether the schema has dropped the condition or some of its fields.

Without a status subresource, the patch raises the generation although the spec stays the same. So the patch
also raises each observedGeneration in the status that was up to date. Otherwise it would make the rest of the
status look stale, and the writers would keep correcting their values after each other.

There is no lock. Each attribute is set in one step, and a race costs only a request or a repeated warning.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, NamedTuple

from informer._cache.shared_cache import SharedCache
from informer._client import guarded
from informer._client.api_call import MERGE_PATCH, ApiCall, Outdated
from informer._client.client import RestClient
from informer._controller.applied import ApplyHistory, CacheReader, digest
from informer._controller.results import (
    NOT_RECONCILED_YET,
    RECONCILE_FAILED,
    VALID_REASON,
    Requeue,
    Result,
    describe,
    leaves_of,
    terminal_in,
)
from informer._controller.status import (
    SCHEMA_TRUSTED_FOR,
    Status,
    StatusSubresources,
    spec_digest,
    with_observed_generation,
)
from informer._controller.work import Work
from informer._informers.one_kind import OneKind
from informer._model.body import set_condition
from informer._model.errors import Conflict, NotFound, NotLeader, NotOwned
from informer._model.object import Object
from informer._model.resource import Resource, url_path
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import log
from informer._runtime.retry import Backoff, FailureTracker
from informer._runtime.waiting import on_event_loop
from informer._transport.channel import AsyncChannel, BlockingChannel

# A Conflict usually means only that the cache was behind. It shows once a key has failed this often in a row.
_LASTING_CONFLICT = 8
_FIELDS = ("status", "reason", "message", "observedGeneration")


class _ConditionValue(NamedTuple):
    status: bool
    reason: str
    message: str = ""


_DELETING = _ConditionValue(False, "Deleting", "The object is being deleted")


def _wanted_after(result: Result, failures: int) -> _ConditionValue | None:
    """Return the condition for `result`, or None if the result says nothing about the object.

    `failures` is how many reconciles in a row had failed before this one.
    """
    if result is NOT_RECONCILED_YET or isinstance(result, Cancelled):
        return None
    if result is None:
        return _ConditionValue(True, "Reconciled")
    if isinstance(result, Requeue):
        return _ConditionValue(result.reason is None, result.reason or "Reconciled", result.message)
    if (terminal := terminal_in(result)) is not None:
        return _ConditionValue(False, _as_reason(terminal.reason), str(terminal))
    may_pass = all(
        isinstance(each, Conflict | NotLeader | Requeue) and not isinstance(each, NotOwned)
        for each in leaves_of(result)
    )
    if may_pass and failures + 1 < _LASTING_CONFLICT:
        return None
    return _ConditionValue(False, RECONCILE_FAILED, describe(result))


def _as_reason(text: str) -> str:
    """Make a TerminalError's reason, which can be any text, valid for a condition: "no db" gives "NoDb"."""
    if not VALID_REASON.fullmatch(text):
        text = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", text))
    return text if VALID_REASON.fullmatch(text) else f"Failed{text}"


class ConditionKeeper:
    def __init__(self, type: str, controller: str, cache: SharedCache[OneKind], client: RestClient) -> None:
        """`client` must have no Fence of its own, so that it uses the one of the running reconcile."""
        self._type = type
        self._controller = controller
        self._cache = cache
        self._client = replace(client, strict=False)
        self._reader = CacheReader(lambda: [cache], cache.cluster)
        # What the condition was when last seen. It is used only if the cached Objects are partial.
        self._history = ApplyHistory(self._reader)
        self._subresources = StatusSubresources()
        # The fields of the condition that the schema drops, and until when we do not try to write them again.
        self._dropped: frozenset[str] = frozenset()
        self._dropped_until = 0.0
        self._reported: frozenset[str] = frozenset()  # The dropped fields that a warning has named.
        self._failures = FailureTracker(f"writing the condition {type}", Backoff())

    async def show(self, work: Work, seen: Object, result: Result) -> bool:
        """Make the condition show `result`, which is from a reconcile of `seen`.

        Returns False if the write has failed and should be tried again. The error is logged and not raised.
        """
        wanted = _wanted_after(result, work.record.streak.failures if work.record.streak else 0)
        return wanted is None or await self._try_to_set(work, seen, wanted)

    async def before_finalize(self, work: Work, obj: Object) -> Object:
        """Make a True condition False, since `finalize` may take long. Return the object for `finalize`."""
        if not obj.partial and (obj.condition(self._type) or {}).get("status") != "True":
            return obj
        await self._try_to_set(work, obj, _DELETING, only_if_true=True)
        written = work.writes[-1].object if work.writes else obj
        return written if written.uid == obj.uid and not obj.partial else obj

    async def _try_to_set(
        self, work: Work, seen: Object, wanted: _ConditionValue, only_if_true: bool = False
    ) -> bool:
        try:
            await self._set(work, seen, wanted, only_if_true)
        except (Cancelled, NotLeader):
            pass  # Whoever works on the key next begins with a reconcile.
        except Exception as error:
            self._failures.failed(error, controller=self._controller, key=work.key)
            return False
        return True

    async def _set(self, work: Work, seen: Object, wanted: _ConditionValue, only_if_true: bool) -> None:
        resource = self._cache.scope.kind.resource
        if resource is None or (latest := self._reader.latest(resource, seen.key)) is None:
            return
        if "status" in self._dropped and clock.now() < self._dropped_until:
            return
        last = self._history.get(resource, seen.key) if latest.partial else None
        if last is not None and (last.body, last.version) == (
            digest([wanted, seen.generation]),
            latest.resource_version,
        ):
            return
        call = self._client.call(AsyncChannel if on_event_loop() else BlockingChannel)

        async def write(current: Object | None) -> None:
            if current is None or current.uid != seen.uid:
                return
            if only_if_true and (current.condition(self._type) or {}).get("status") != "True":
                return
            shown = _DELETING if current.deleting and wanted.status else wanted
            stored = await self._write(call, work, resource, seen, current, shown)
            if seen.partial:
                observed = (stored.condition(self._type) or {}).get("observedGeneration", seen.generation)
                self._history.record(resource, digest([wanted, observed]), stored, {})

        await guarded.decide_and_write(call, resource, seen.key, latest, write, read_first=latest.partial)

    async def _write(
        self,
        call: ApiCall,
        work: Work,
        resource: Resource,
        seen: Object,
        current: Object,
        wanted: _ConditionValue,
    ) -> Object:
        """Give the condition to `current`, which is `seen` or a later state, and return the stored object."""
        is_current = seen.generation == current.generation or (
            not await self._subresources.has(call, resource) and _has_same_spec(work, seen, current)
        )
        status = self._status_with(current, wanted, current.generation if is_current else seen.generation)
        dropped = self._dropped if clock.now() < self._dropped_until else frozenset()
        if self._differences(current, status) <= dropped:
            return current

        has_subresource = await self._subresources.has(call, resource)
        if not has_subresource and (generation := current.generation) is not None:
            if current.at("status.observedGeneration") == generation:
                status["observedGeneration"] = generation
            status = with_observed_generation(status, range(generation, generation + 1), generation + 1)
        subresource = "status" if has_subresource else None
        path = url_path(resource, current.namespace, current.name, subresource)
        patch = {"metadata": {"resourceVersion": current.resource_version}, "status": status}
        query = {"fieldValidation": "Ignore"}  # Unknown fields are reported below, with the remedy.
        try:
            stored = await call.write("PATCH", resource, path, patch, MERGE_PATCH, query, subresource)
        except (Conflict, NotFound) as error:
            if isinstance(error, NotFound):  # Either the object is gone, or the CRD has lost its subresource.
                self._subresources.forget(resource)
            raise Outdated(error) from None
        if stored.resource_version != current.resource_version:
            work.condition_writes.append((current.resource_version, stored.resource_version))
        self._failures.recovered(controller=self._controller)

        # The server also ignores the status in our patch if the CRD has gained a subresource since we looked.
        differences = self._differences(stored, status)
        if differences and not has_subresource and await self._subresources.has(call, resource, afresh=True):
            raise Outdated("its kind has gained a status subresource")
        self._note_dropped(resource, frozenset(differences - (stored.condition(self._type) or {}).keys()))
        return stored

    def _status_with(self, obj: Object, wanted: _ConditionValue, generation: int | None) -> Status:
        """Return a status that holds only the conditions of `obj`, with ours set to `wanted`."""
        conditions = obj.at("status.conditions")
        return {"conditions": set_condition(conditions, self._type, *wanted, observed_generation=generation)}

    def _differences(self, obj: Object, status: Status) -> set[str]:
        """Return the fields in which our condition on `obj` differs from our condition in `status`."""
        stored = obj.condition(self._type) or {}
        ours: dict[str, Any] = next(each for each in status["conditions"] if each.get("type") == self._type)
        return {name for name in _FIELDS if (stored.get(name) or None) != (ours.get(name) or None)}

    def _note_dropped(self, resource: Resource, fields: frozenset[str]) -> None:
        """Remember which fields of the condition the server has dropped, and warn the first time."""
        self._dropped, self._dropped_until = fields, clock.after(SCHEMA_TRUSTED_FOR)
        if not fields <= self._reported:
            self._reported |= fields
            log.warning(
                "the server drops the controller's condition, or a part of it, so `kubectl wait` cannot rely "
                "on it: in the CRD's schema, give status.conditions items with the fields type, status, "
                "reason, message, lastTransitionTime and observedGeneration, or leave out condition=",
                controller=self._controller,
                resource=str(resource),
                dropped="status.conditions" if "status" in fields else ", ".join(sorted(fields)),
            )


def _has_same_spec(work: Work, seen: Object, current: Object) -> bool:
    """Whether only writes of the status have raised the generation between `seen` and `current`."""
    if not seen.partial:
        return spec_digest(seen) == spec_digest(current)
    # A partial Object may lack the spec. So require that this reconcile's status writes made each generation.
    ours = {
        each.object.generation
        for each in work.writes
        if each.object.uid == seen.uid
        and isinstance(each.sent, dict)
        and each.sent.keys() <= {"apiVersion", "kind", "metadata", "status"}
        and each.sent.get("metadata", {}).get("resourceVersion") not in (None, each.object.resource_version)
    }
    return ours.issuperset(range((seen.generation or 0) + 1, (current.generation or 0) + 1))
