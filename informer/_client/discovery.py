"""Discovery: asks the server which resources it serves, and caches the answer as a RESTMapper.

1. A lookup first tries the cached RESTMapper, which is kept for ten minutes.
2. If that has no match, discovery is read again. A newer server sends aggregated discovery, which takes two
   requests in all. An older server needs one more request for each version of each group.
3. A group whose discovery fails is recorded in `RESTMapper.unknown`, and the other groups stay usable.

_lock guards _cache, and is never held during a request.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from cachetools import TTLCache

from informer._client.rest_mapper import OnlySubresource
from informer._client.rest_mapper import RESTMapper as RESTMapper
from informer._model import rawjson
from informer._model.errors import InformerError, NotFound, TimedOut, UnknownResource, Unreachable
from informer._model.resource import Resource, ResourceName, Subresource
from informer._runtime import clock, fork
from informer._runtime.retry import is_transient
from informer._transport.channel import BlockingChannel, Channel, run_inline
from informer._transport.request import JSON, Request
from informer._transport.transport import Transport

_AGGREGATED = (
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,"
    "application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList,application/json"
)
_CACHE_SECONDS = 600
_TIMEOUT = 10.0
# The errors that come from reading a document which is not shaped like discovery.
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError)


class Discovery:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._lock = fork.lock()
        self._cache: TTLCache[None, RESTMapper] = TTLCache(1, _CACHE_SECONDS, lambda: clock.now())

    async def resolve_through(
        self, channel: Channel, spelling: ResourceName, *, wait: bool = True, tries: int = 4
    ) -> Resource:
        """Return the resource that `spelling` names, or raise UnknownResource.

        With `wait`, an unknown name is looked up a few more times, because a new CRD takes a moment to
        appear in discovery.
        """

        def may_appear(error: BaseException) -> bool:
            return wait and isinstance(error, UnknownResource) and not isinstance(error, OnlySubresource)

        if (found := self._resolve_cached(spelling)) is not None:
            return found
        async with channel.behind_first(self):
            return self._resolve_cached(spelling) or await channel.with_retries(
                lambda: self._resolve_afresh(channel, spelling),
                when=lambda error: is_transient(error) or may_appear(error),
                tries=tries,
            )

    def _resolve_cached(self, spelling: ResourceName) -> Resource | None:
        if (cached := self.cached()) is None:
            return None
        found = cached.find(spelling)
        if found is None and (error := cached.only_subresource(spelling)):
            raise error
        return found

    async def _resolve_afresh(self, channel: Channel, spelling: ResourceName) -> Resource:
        mapper = await self.refresh_through(channel)
        if (found := mapper.find(spelling)) is not None:
            return found
        if spelling.qualifier is not None:
            for group, version in mapper.unknown:
                if spelling.is_in(group, version):
                    # Discovery of this group failed. Ask the group directly, so that the caller gets
                    # either the resource or the group's own error.
                    with suppress(NotFound):
                        await self._add_group(channel, alone := RESTMapper(mapper.read_at), group, version)
                        if (found := alone.find(spelling)) is not None:
                            return found
        raise mapper.not_found(spelling)

    def cached(self) -> RESTMapper | None:
        with self._lock:
            return self._cache.get(None)

    def refresh(self) -> RESTMapper:
        return run_inline(self.refresh_through(BlockingChannel(self._transport)))

    async def refresh_through(self, channel: Channel) -> RESTMapper:
        """Read discovery from the server. The result is cached, unless a later read has finished first."""
        mapper = RESTMapper(clock.now())
        try:
            for root in ("/api", "/apis"):
                document = await self._get(channel, root, _AGGREGATED)
                if document["kind"] == "APIGroupDiscoveryList":
                    _add_aggregated(mapper, document)
                else:
                    await self._add_legacy(channel, mapper, document)
        except _WRONG_SHAPE:
            raise self._not_discovery() from None
        with self._lock:
            cached = self._cache.get(None)
            if cached is None or cached.read_at < mapper.read_at:
                self._cache[None] = mapper
        return mapper

    def forget(self) -> None:
        with self._lock:
            self._cache.clear()

    async def _add_legacy(self, channel: Channel, mapper: RESTMapper, document: Any) -> None:
        """Add the groups of a document that is not aggregated. Each version of a group takes a request."""
        if document["kind"] == "APIVersions":
            for version in document["versions"]:
                await self._add_group(channel, mapper, "", version)
            return
        for group in document["groups"]:
            preferred = group.get("preferredVersion", {}).get("version")
            for version in sorted(
                (each["version"] for each in group["versions"]), key=lambda v: v != preferred
            ):
                try:
                    await self._add_group(channel, mapper, group["name"], version)
                except TimedOut:  # The caller's own timeout ran out, so do not record the group as failed.
                    raise
                except InformerError as error:
                    # Even a 404 counts as a failure. The group is still listed, so it was not uninstalled.
                    mapper.unknown[group["name"], version] = str(error)

    async def _add_group(self, channel: Channel, mapper: RESTMapper, group: str, version: str) -> None:
        path = f"/apis/{group}/{version}" if group else f"/api/{version}"
        try:
            _add_listed(mapper, group, version, (await self._get(channel, path))["resources"] or [])
        except _WRONG_SHAPE:
            raise self._not_discovery() from None

    async def _get(self, channel: Channel, path: str, accept: str = JSON) -> Any:
        return rawjson.decode(
            await channel.fetch(Request("GET", path, accept=accept, server_timeout=_TIMEOUT))
        )

    def _not_discovery(self) -> Unreachable:
        return Unreachable(
            f"{self._transport.host} answered discovery with something else: check that it is a Kubernetes "
            "API server, and that no proxy or login page stands in front of it"
        )


def _add_aggregated(mapper: RESTMapper, document: Any) -> None:
    for item in document["items"] or ():
        group = item["metadata"].get("name", "")
        for served in item.get("versions") or ():
            version = served["version"]
            if served.get("freshness") == "Stale":
                mapper.unknown[group, version] = (
                    f"discovery of {group}/{version} is stale: its API server is unavailable (503). "
                    f"See `kubectl get apiservice {version}.{group}`"
                )
                continue
            try:
                _add_aggregated_version(mapper, group, version, served.get("resources") or [])
            except _WRONG_SHAPE:  # One malformed group must not make the other groups unusable.
                mapper.unknown[group, version] = f"discovery of {group}/{version} is malformed"


def _add_aggregated_version(mapper: RESTMapper, group: str, version: str, listed: list[Any]) -> None:
    resources, subresources = [], []
    for each in listed:
        # An entry without a kind only holds subresources, and is skipped.
        if kind := (each.get("responseKind") or {}).get("kind"):
            namespaced, singular = each["scope"] == "Namespaced", each.get("singularResource")
            resources.append(
                parent := _resource(group, version, each["resource"], kind, namespaced, singular, each)
            )
            for sub in each.get("subresources") or ():
                subresources.append(
                    _subresource(parent, sub["subresource"], sub.get("responseKind") or {}, sub)
                )
    mapper.resources += resources
    mapper.subresources += subresources


def _add_listed(mapper: RESTMapper, group: str, version: str, listed: list[Any]) -> None:
    """Add the entries of an APIResourceList. There, a subresource is an entry named like `pods/status`."""
    parents = {
        name: _resource(
            group, version, name, each["kind"], each["namespaced"], each.get("singularName"), each
        )
        for each in listed
        if "/" not in (name := each["name"])
    }
    for each in listed:
        plural, _, name = each["name"].partition("/")
        if name and plural in parents:
            mapper.subresources.append(_subresource(parents[plural], name, each, each))
    mapper.resources += parents.values()


def _resource(
    group: str, version: str, plural: str, kind: str, namespaced: bool, singular: str | None, entry: Any
) -> Resource:
    short_names, verbs = tuple(entry.get("shortNames") or ()), tuple(entry.get("verbs") or ())
    return Resource(
        group,
        version,
        plural,
        kind,
        namespaced,
        singular=singular or "",
        short_names=short_names,
        verbs=verbs,
    )


def _subresource(parent: Resource, name: str, body: Any, entry: Any) -> Subresource:
    """Make a Subresource from its discovery `entry`.

    `body` gives the kind that the subresource accepts. It gives a group and a version only if they differ
    from the parent's.
    """
    group, version = (
        (body.get("group", ""), body["version"]) if body.get("version") else (parent.group, parent.version)
    )
    return Subresource(parent, name, group, version, body.get("kind", ""), tuple(entry.get("verbs") or ()))
