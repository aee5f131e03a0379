"""What the cluster serves: read from discovery, cached, and searched by the names that people use.

_lock guards _cache, and is never held during a request.
"""

from __future__ import annotations

import difflib
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from informer._http.transport import Transport
from informer._model import rawjson
from informer._model.errors import InformerError, NotFound, UnknownResource, Unreachable
from informer._model.resource import Resource, ResourceName
from informer._runtime import clock, fork
from informer._runtime.cancellation import Cancellation
from informer._runtime.retry import is_passing, with_retries

_AGGREGATED = (
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,"
    "application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList,application/json"
)
_CACHE_SECONDS = 600
_TIMEOUT = 10.0


@dataclass
class RESTMapper:
    """One reading of discovery, in the server's order of preference."""

    read_at: float  # when the reading began
    resources: list[Resource] = field(default_factory=list)
    # The groups and versions of which the server could not say what they serve.
    unknown: dict[tuple[str, str], str] = field(default_factory=dict)
    _found: dict[ResourceName, Resource] = field(default_factory=dict)

    def find(self, spelling: ResourceName) -> Resource | None:
        found = self._found.get(spelling)
        if found is None:
            ranked = [(rank, each) for each in self.resources if (rank := spelling.rank(each)) is not None]
            if ranked:
                found = self._found[spelling] = min(ranked, key=lambda pair: pair[0])[1]
        return found

    def versions_of(self, resource: Resource) -> list[Resource]:
        return [
            each for each in self.resources if (each.group, each.plural) == (resource.group, resource.plural)
        ]

    def preferred(self) -> dict[str, Resource]:
        """Each kind at its preferred version, by its full name."""
        kinds: dict[str, Resource] = {}
        for resource in self.resources:
            kinds.setdefault(str(resource), resource)
        return kinds

    def knows(self, group: str) -> bool:
        """Whether a kind of this group that is not listed is really not served."""
        return all(group != unknown for unknown, _ in self.unknown)

    def not_found(self, spelling: ResourceName) -> UnknownResource:
        names = {
            name: str(each)
            for each in reversed(self.resources)
            for name in (str(each), each.plural, each.kind.lower())
        }
        near = list(dict.fromkeys(names[name] for name in difflib.get_close_matches(str(spelling), names)))
        versions = [
            each.api_version for each in self.resources if ResourceName(spelling.name).rank(each) == 0
        ]
        if versions:
            hint = f"It has that kind only in {', '.join(versions)}"
        elif near:
            hint = f"Did you mean {' or '.join(near)}?"
        else:
            hint = "Check the spelling, or install its CRD"
        if self.unknown:
            silent = ", ".join(f"{group}/{version}" for group, version in self.unknown)
            hint += f" (discovery has no answer from {silent})"
        return UnknownResource(f"the cluster serves no resource {str(spelling)!r}. {hint}")


class Discovery:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._lock = threading.Lock()
        self._cache: TTLCache[None, RESTMapper] = TTLCache(1, _CACHE_SECONDS, lambda: clock.now())
        fork.tell(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()  # a thread of the parent may have held it

    def resolve(
        self, spelling: ResourceName, cancel: Cancellation | None = None, *, wait: bool = True
    ) -> Resource:
        """With `wait`, allow for a CRD that was made a moment ago, which discovery shows a little late."""
        cached = self.cached()
        if cached is not None and (found := cached.find(spelling)) is not None:
            return found
        return with_retries(
            lambda: self._resolve_afresh(spelling, cancel),
            when=lambda error: is_passing(error) or (wait and isinstance(error, UnknownResource)),
            tries=4,
            cancel=cancel,
        )

    def _resolve_afresh(self, spelling: ResourceName, cancel: Cancellation | None) -> Resource:
        mapper = self.refresh(cancel)
        if (found := mapper.find(spelling)) is not None:
            return found
        if spelling.qualifier is not None:
            for group, version in mapper.unknown:
                if spelling.is_in(group, version):  # asking the group itself gives its real error
                    with suppress(NotFound):
                        for resource in self._read_group(group, version, cancel):
                            if spelling.rank(resource) is not None:
                                return resource
        raise mapper.not_found(spelling)

    def cached(self) -> RESTMapper | None:
        with self._lock:
            return self._cache.get(None)

    def refresh(self, cancel: Cancellation | None = None) -> RESTMapper:
        mapper = RESTMapper(clock.now())
        try:
            for root in ("/api", "/apis"):
                document = self._get(root, cancel, _AGGREGATED)
                if document["kind"] == "APIGroupDiscoveryList":
                    _add_aggregated(mapper, document)
                else:
                    self._add_legacy(mapper, document, cancel)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._not_discovery() from None
        with self._lock:
            cached = self._cache.get(None)
            if cached is None or cached.read_at < mapper.read_at:
                self._cache[None] = mapper
        return mapper

    def forget(self) -> None:
        with self._lock:
            self._cache.clear()

    def _add_legacy(self, mapper: RESTMapper, document: Any, cancel: Cancellation | None) -> None:
        if document["kind"] == "APIVersions":
            for version in document["versions"]:
                mapper.resources += self._read_group("", version, cancel)
            return
        for group in document["groups"]:
            preferred = group.get("preferredVersion", {}).get("version")
            for version in sorted(
                (each["version"] for each in group["versions"]), key=lambda v: v != preferred
            ):
                try:
                    mapper.resources += self._read_group(group["name"], version, cancel)
                except InformerError as error:  # a 404 too: while it is listed, it is not uninstalled
                    mapper.unknown[group["name"], version] = str(error)

    def _read_group(self, group: str, version: str, cancel: Cancellation | None) -> list[Resource]:
        path = f"/apis/{group}/{version}" if group else f"/api/{version}"
        try:
            return [
                Resource(
                    group,
                    version,
                    each["name"],
                    each["kind"],
                    each["namespaced"],
                    singular=each.get("singularName") or "",
                    short_names=tuple(each.get("shortNames") or ()),
                    verbs=tuple(each.get("verbs") or ()),
                )
                for each in self._get(path, cancel)["resources"] or ()
                if "/" not in each["name"]
            ]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._not_discovery() from None

    def _get(self, path: str, cancel: Cancellation | None, accept: str = "application/json") -> Any:
        return rawjson.decode(
            self._transport.request("GET", path, accept=accept, server_timeout=_TIMEOUT, cancel=cancel)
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
                mapper.resources += list(_aggregated_resources(group, version, served.get("resources") or []))
            except (ValueError, LookupError, TypeError):  # one odd aggregated API must not hide all others
                mapper.unknown[group, version] = f"discovery of {group}/{version} is malformed"


def _aggregated_resources(group: str, version: str, listed: list[Any]) -> Iterator[Resource]:
    for each in listed:
        if kind := (each.get("responseKind") or {}).get("kind"):  # some have only subresources
            yield Resource(
                group,
                version,
                each["resource"],
                kind,
                each["scope"] == "Namespaced",
                singular=each.get("singularResource") or "",
                short_names=tuple(each.get("shortNames") or ()),
                verbs=tuple(each.get("verbs") or ()),
            )
