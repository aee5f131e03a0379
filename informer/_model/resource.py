"""Resources, and the names by which callers refer to them.

A Resource is a kind as the API server serves it. A ResourceName is what a caller wrote, such as "deploy",
"widgets.v1.example.com" or the class V1Pod. A ResourceName ranks the Resources that it could mean, in the
same order as kubectl. _client/rest_mapper.py then picks the best of those that the cluster serves.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from informer._model.models import has_models, kind_of_model
from informer._model.validation import check_namespace, is_subdomain, path_segment, split_api_version


@dataclass(frozen=True)
class Resource:
    """One kind at one version, such as `Resource("apps", "v1", "deployments", "Deployment")`.

    The name of the core group is the empty string. `str()` gives the full name that kubectl uses, such as
    `deployments.apps`. When you pass a Resource, the library finds it on the server by its plural, and not by
    its `kind` or its short names.
    """

    group: str
    version: str
    plural: str
    kind: str
    namespaced: bool = True
    _: KW_ONLY
    singular: str = field(default="", compare=False, repr=False)
    short_names: tuple[str, ...] = field(default=(), compare=False, repr=False)
    verbs: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        path_segment(self.version, "version")
        path_segment(self.plural, "resource's plural")
        if self.group and not is_subdomain(self.group):
            raise ValueError(f"{self.group!r} is not an API group: write it like 'apps' or 'example.com'")

    @property
    def api_version(self) -> str:
        """The `apiVersion` of this resource's objects."""
        return f"{self.group}/{self.version}" if self.group else self.version

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


class Subresource(NamedTuple):
    """A subresource, such as a Pod's `status`.

    `group`, `version` and `kind` describe the body that it accepts. That body's kind can differ from the
    parent's. For example, the body of a Pod's `eviction` is an Eviction.
    """

    parent: Resource
    name: str
    group: str
    version: str
    kind: str
    verbs: tuple[str, ...]

    def how_to_write(self) -> str:
        """Return an example of the Client call that writes this subresource, for an error message."""
        if "patch" not in self.verbs:
            return f"client.create(body), where body is the {self.kind} and has the object's name"
        patch = '{"spec": {"replicas": 3}}' if self.kind == "Scale" else "patch"
        return f'client.patch(obj, {patch}, subresource="{self.name}")'


ResourceLike: TypeAlias = str | Resource | type


def url_path(
    resource: Resource, namespace: str | None, name: str | None = None, subresource: str | None = None
) -> str:
    parts = [
        f"/apis/{resource.group}" if resource.group else "/api",
        path_segment(resource.version, "version"),
    ]
    if namespace is not None and resource.namespaced:
        parts += ["namespaces", check_namespace(namespace)]
    parts.append(path_segment(resource.plural, "resource's plural"))
    if name is not None:
        parts.append(path_segment(name, "name"))
    if subresource is not None:
        parts.append(path_segment(subresource, "subresource"))
    return "/".join(parts)


# The ways in which "name.qualifier" can match a resource, in the order that kubectl tries.
# The first of each pair is how the name matches: "full" is the plural or the singular, "short" is a short
# name, and "kind" is a kind that differs from the singular. The second is how the qualifier matches, where
# "prefix" is the beginning of the group's name.
_MATCHES = (
    ("full", "version and group"),
    ("full", "version alone"),
    ("short", "version and group"),
    ("short", "version alone"),
    ("short", "version and prefix"),
    ("full", "group"),
    ("full", "dot alone"),
    ("short", "group"),
    ("short", "prefix"),
    ("full", "prefix"),
    ("kind", "version and group"),
    ("kind", "group"),
)
_RANKS = {match: rank for rank, match in enumerate(_MATCHES)}


@dataclass(frozen=True)
class ResourceName:
    """What a caller wrote to name a resource. It may match none of a cluster's resources, or several."""

    name: str
    qualifier: str | None = None  # What follows the name: a group, or a version and a group.
    # Set only if the caller passed a model class. It is the start of the API group, as the class's name gives
    # it: "core" for CoreV1Event, and "" for V1Pod.
    model_prefix: str | None = None
    # Whether `name` is a plural or a kind. "any" means that the name and the qualifier follow kubectl's
    # rules. So the name may be a short name, and the qualifier may be only the start of a group.
    means: Literal["plural", "kind", "any"] = "plural"
    # True if the qualifier is known to begin with a version. The text alone does not show that, because the
    # name of a group may also begin with "v1.".
    has_version: bool = False

    @classmethod
    def of(cls, resource: ResourceLike) -> ResourceName:
        if isinstance(resource, Resource):
            return cls(resource.plural, f"{resource.version}.{resource.group}", has_version=True)
        if isinstance(resource, type):
            prefix, version, kind = kind_of_model(resource)
            return cls(kind, version, prefix.lower(), "kind")
        if not isinstance(resource, str):
            raise TypeError(
                f"a resource is a name like 'pods', a model class or a Resource, not {type(resource)}"
            )
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?", resource, re.ASCII):
            raise ValueError(
                f"{resource!r} is not a resource: spell it as for kubectl, "
                "like 'pods', 'deployments.apps' or 'widgets.v1.example.com'"
            )
        name, dot, qualifier = resource.lower().partition(".")
        return cls(name, qualifier if dot else None, means="any")

    @classmethod
    def of_kind(cls, api_version: str, kind: str) -> ResourceName:
        group, version = split_api_version(api_version)
        return cls(kind, f"{version}.{group}", means="kind", has_version=True)

    def best_matches(self, resources: Iterable[Resource]) -> list[Resource]:
        """Return the resources that match best. There can be several, as two groups serve `events`."""
        ranked = [(rank, each) for each in resources if (rank := self.rank(each)) is not None]
        best = min((rank for rank, _ in ranked), default=None)
        return [each for rank, each in ranked if rank == best]

    def rank(self, resource: Resource) -> int | None:
        """Return how well this name matches `resource`, where 0 is best. Return None for no match."""
        if self.means == "kind":
            return self.rank_kind(resource.group, resource.version, resource.kind)
        if self.means == "plural":
            return (
                0 if self.name == resource.plural and self.is_in(resource.group, resource.version) else None
            )
        if self.name in (resource.plural, resource.singular or resource.kind.lower()):
            name = "full"
        elif self.name in resource.short_names:
            name = "short"
        elif self.name == resource.kind.lower():
            name = "kind"
        else:
            return None
        ways = self._qualifier_matches(resource.group, resource.version)
        return min((_RANKS[name, way] for way in ways if (name, way) in _RANKS), default=None)

    def rank_kind(self, group: str, version: str, kind: str) -> int | None:
        """Like `rank`, but only for a name that is a kind, as taken from a body or from a model class."""
        if self.means != "kind" or self.name.lower() != kind.lower() or not self.is_in(group, version):
            return None
        if self.name == kind:
            return 0
        # The kinds differ only in case, which could mean two different CRDs. So accept the match only in a
        # group without a dot, which cannot have CRDs, or for a name in lower case, as kubectl does.
        return 1 if "." not in group or self.name.islower() else None

    def is_in(self, group: str, version: str) -> bool:
        """Whether this group and version fit the part of the name after the first dot, if there is one."""
        if self.model_prefix is not None:
            fits = version == self.qualifier and (group or "core").startswith(self.model_prefix)
            return fits and has_models(group)
        if self.means == "any":
            return bool(self._qualifier_matches(group, version))
        return self.qualifier in (None, f"{version}.{group}" if self.has_version else group)

    def _qualifier_matches(self, group: str, version: str) -> list[str]:
        """Return each way in which the text after the name's first dot matches this group and version.

        The ways have the names that _MATCHES uses to rank them.
        """
        if self.qualifier is None:
            return ["group"]
        first, dot, rest = self.qualifier.partition(".")
        ways = {
            "version and group": (first, rest) == (version, group),
            "version alone": (first, dot, rest) == (version, ".", ""),
            "version and prefix": first == version and bool(rest) and group.startswith(rest),
            "group": self.qualifier == group,
            "dot alone": self.qualifier == "",
            "prefix": group.startswith(self.qualifier),
        }
        return [way for way, fits in ways.items() if fits]

    def fixes_version(self, resource: Resource) -> bool:
        """Whether the caller asked for one version of `resource`, and not for the preferred version."""
        return self.has_version or not resource.group.startswith(self.qualifier or "")

    def __str__(self) -> str:
        name = self.name.lower()
        return f"{name}.{self.qualifier}".rstrip(".") if self.qualifier else name
