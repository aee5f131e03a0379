"""RESTMapper: the resources that a cluster serves, looked up by the names that people use for them.

discovery.py fills a RESTMapper, and nothing changes its resources afterwards. This module does no I/O.
"""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field

from informer._model.errors import UnknownResource
from informer._model.resource import Resource, ResourceName, Subresource


class OnlySubresource(UnknownResource):
    """The kind is not a resource, but only the body of a subresource. Eviction and Scale are examples."""

    served_as: tuple[Subresource, ...] = ()


@dataclass
class RESTMapper:
    """The result of reading discovery once. Resources are listed in the server's order of preference."""

    read_at: float  # The time on the library's clock at which the first request was sent.
    resources: list[Resource] = field(default_factory=list)
    # Each group and version whose discovery failed, with the reason. `resources` lacks their resources.
    unknown: dict[tuple[str, str], str] = field(default_factory=dict)
    subresources: list[Subresource] = field(default_factory=list)
    _found: dict[ResourceName, Resource] = field(default_factory=dict)

    def find(self, spelling: ResourceName) -> Resource | None:
        """Return the resource that kubectl would choose for the name `spelling`, or None if none matches."""
        found = self._found.get(spelling)
        if found is None and (best := self.best_matches(spelling)):
            # Two resources of one group can share a kind, as OpenShift's templates and processedtemplates do.
            # Prefer the resource that stores objects. In a tie take the last resource, as kubectl does.
            candidates = [each for each in best if each.api_version == best[0].api_version]
            found = self._found[spelling] = max(reversed(candidates), key=_stores_objects)
        return found

    def best_matches(self, spelling: ResourceName) -> list[Resource]:
        return spelling.best_matches(self.resources)

    def subresources_of(self, resource: Resource) -> dict[str, Subresource]:
        return {each.name: each for each in self.subresources if each.parent == resource}

    def only_subresource(self, spelling: ResourceName) -> OnlySubresource | None:
        """If `spelling` names a kind that is only sent to a subresource, as Eviction is, return an error.

        The error says how to write that kind. For any other name, return None.
        """
        found = [
            each
            for each in self.subresources
            if spelling.rank_kind(each.group, each.version, each.kind) is not None
        ]
        if not found:
            return None
        parents = ", ".join(dict.fromkeys(f"{each.parent}/{each.name}" for each in found[:5]))
        error = OnlySubresource(
            f"{found[0].kind} is no resource of its own, but the body of a subresource ({parents}). "
            f"Write it with {found[0].how_to_write()}"
        )
        error.served_as = tuple(found)
        return error

    def versions_of(self, resource: Resource) -> list[Resource]:
        return [
            each for each in self.resources if (each.group, each.plural) == (resource.group, resource.plural)
        ]

    def preferred(self) -> dict[str, Resource]:
        """Return each resource at its preferred version, keyed by a name such as `deployments.apps`."""
        kinds: dict[str, Resource] = {}
        for resource in self.resources:
            kinds.setdefault(str(resource), resource)
        return kinds

    def knows(self, group: str) -> bool:
        """Whether discovery succeeded for every version of `group`, so that no resource of it is missing."""
        return all(group != unknown for unknown, _ in self.unknown)

    def not_found(self, spelling: ResourceName) -> UnknownResource:
        """Return the error for a name that matches no resource, with a hint at what the caller meant."""
        if error := self.only_subresource(spelling):
            return error
        names = {
            name: str(each)
            for each in reversed(self.resources)
            for name in (str(each), each.plural, each.kind.lower())
        }
        near = list(dict.fromkeys(names[name] for name in difflib.get_close_matches(str(spelling), names)))
        name = spelling.name.lower()
        versions = dict.fromkeys(
            each.api_version
            for each in self.resources
            if (spelling.means == "any" and name in (each.plural, each.singular, each.kind.lower()))
            or spelling.name in (each.plural, each.kind)
        )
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


def _stores_objects(resource: Resource) -> tuple[bool, bool]:
    return "list" in resource.verbs, "get" in resource.verbs
