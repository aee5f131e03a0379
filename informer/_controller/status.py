"""StatusWriter: a controller's own part of an object's status.

There is no lock: a race on _subresources costs only a repeated look at discovery.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from informer._client.api_call import ApiCall
from informer._controller import guarded
from informer._controller.applied import Applied, AppliedByKey, digest, fields_in, owned_fields
from informer._controller.sightings import Sightings
from informer._delivery.cache import AnyCache
from informer._model.body import Body, as_object, plain_dict, spelling_of
from informer._model.errors import Conflict, NotFound
from informer._model.names import is_before, object_key
from informer._model.object import Object
from informer._model.resource import Resource


class StatusWriter:
    def __init__(self, controller: str, caches: Callable[[], Sequence[AnyCache]]) -> None:
        self._manager = f"{controller}-status"
        self._sightings = Sightings(caches)
        self._applied = AppliedByKey(self._sightings)
        self._subresources: dict[Resource, bool] = {}  # whether the kind has one for its status

    async def set(self, call: ApiCall, obj: Body, status: Body) -> Object:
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
            return await self._write(call, resource, current, wanted)

        # A dict or a model may have been edited, so it does not show what the server has.
        seen = self._sightings.latest(resource, key, *([target] if target is obj and target.uid else []))
        read_first = seen is None or not seen.resource_version or target.uid not in ("", seen.uid)
        return await guarded.decide_and_write(call, resource, key, seen, act, read_first=read_first)

    async def _write(
        self, call: ApiCall, resource: Resource, current: Object, wanted: dict[str, Any]
    ) -> Object:
        last = self._applied.get(resource, current.key)
        if self._is_so(resource, current, wanted, last):
            return current
        if await self._has_subresource(call, resource):
            try:
                return (await self._apply(call, resource, current, wanted, "status"))[0]
            except NotFound:
                self._subresources.pop(resource, None)  # it may be the subresource that is gone
                raise

        # Here each write of the status raises the generation. To report that in turn would never end.
        if current.partial:
            whole = await guarded.read(call, resource, current.key)
            if whole is None or whole.uid != current.uid:
                raise guarded.Outdated("it is gone")
            current = whole
        generation, stored = current.generation or 0, current.at("status")
        own_since = (
            last.own_since if last and (last.uid, last.generation) == (current.uid, generation) else None
        )
        # A stored generation that is one behind shows by itself that its own write raised the last.
        ours = range(generation - 1 if own_since is None else own_since, generation + 1)
        standing = _with_stored_generations(wanted, stored, ours)
        if self._is_so(resource, current, standing, last):
            return current
        result, applied = await self._apply(
            call, resource, current, standing if _holds(stored, standing) else wanted
        )
        applied.own_since = generation if own_since is None else own_since
        if result.generation == current.generation:
            applied.own_since = own_since
            # A kind that has gained the subresource ignores a status that is sent this way.
            if not _holds(result.at("status"), standing) and await self._has_subresource(
                call, resource, afresh=True
            ):
                self._applied.forget(resource, current.key)
                raise guarded.Outdated("its kind has gained a status subresource")
        return result

    def _is_so(
        self, resource: Resource, current: Object, status: dict[str, Any], last: Applied | None
    ) -> bool:
        wanted = digest(status)
        if last is not None and last.would_change_nothing(wanted, current):
            return True
        is_stale = last is not None and is_before(current.resource_version, last.version)
        if is_stale or current.partial or digest(current.at("status") or {}) != wanted:
            return False
        if last is None or last.own_since is None:  # so that it stays quiet once others add their fields
            self._applied.note(resource, wanted, current, fields_in(_body(resource, current, status)))
        return True

    async def _apply(
        self,
        call: ApiCall,
        resource: Resource,
        current: Object,
        status: dict[str, Any],
        subresource: str | None = None,
    ) -> tuple[Object, Applied]:
        body = _body(resource, current, status)
        try:
            result = await guarded.apply(
                call, resource, current.key, current, body, self._manager, subresource
            )
        except guarded.Outdated:
            raise
        except BaseException:
            self._applied.forget(resource, current.key)  # it may have taken effect all the same
            raise
        fields = owned_fields(call.written_metadata, self._manager, body)
        return result, self._applied.note(resource, digest(status), result, fields)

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


def _body(resource: Resource, obj: Object, status: dict[str, Any]) -> dict[str, Any]:
    metadata = {"name": obj.name, **({"namespace": obj.namespace} if obj.namespace else {})}
    body = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata}
    return {**body, "status": status} if status else body


def _with_stored_generations(wanted: Any, stored: Any, ours: range, name: str = "") -> Any:
    """`wanted`, but each field such as `observedGeneration` stays as it is if both values are in `ours`."""
    if isinstance(wanted, dict) and isinstance(stored, dict):
        return {
            key: _with_stored_generations(each, stored.get(key), ours, key) for key, each in wanted.items()
        }
    if isinstance(wanted, list) and isinstance(stored, list):
        return [
            _with_stored_generations(each, _counterpart(each, at, stored), ours)
            for at, each in enumerate(wanted)
        ]
    return (
        stored
        if "generation" in name.lower() and _is_among(wanted, ours) and _is_among(stored, ours)
        else wanted
    )


def _is_among(value: object, generations: range) -> bool:
    return isinstance(value, int | str) and str(value).isdecimal() and int(value) in generations


def _counterpart(item: Any, position: int, stored: list[Any]) -> Any:
    """Conditions go by their type, since others' may stand between ours."""
    if isinstance(item, dict) and "type" in item:
        return next(
            (each for each in stored if isinstance(each, dict) and each.get("type") == item["type"]), None
        )
    return stored[position] if position < len(stored) else None


def _holds(stored: Any, wanted: Any) -> bool:
    if isinstance(wanted, Mapping):
        return all(
            _holds(stored.get(key) if isinstance(stored, dict) else None, each)
            for key, each in wanted.items()
        )
    if isinstance(wanted, list) and isinstance(stored, list):
        same_kind = len(stored) == len(wanted) or all(
            isinstance(each, dict) and "type" in each for each in wanted
        )
        return same_kind and all(
            _holds(_counterpart(each, at, stored), each) for at, each in enumerate(wanted)
        )
    return bool(stored == wanted)
