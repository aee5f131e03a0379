"""A kind as the API server serves it, and the ways in which people spell one."""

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

    The core group is "". `str()` gives kubectl's full name for it: `deployments.apps`.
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
        """The `apiVersion` of its objects."""
        return f"{self.group}/{self.version}" if self.group else self.version

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


class Subresource(NamedTuple):
    """Such as a Pod's `status`. Its body may be of another kind: that of `eviction` is an Eviction."""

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


# The order in which kubectl tries the readings of a spelling. A full name is the plural or the singular, a
# prefix is the start of a group's name, and a kind counts apart only where it is not also the singular.
_READINGS = (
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
_ORDER = {reading: rank for rank, reading in enumerate(_READINGS)}


@dataclass(frozen=True)
class ResourceName:
    """What a caller wrote to name a kind. It may name none, or several, of those that a cluster has."""

    name: str
    qualifier: str | None = None  # a group, or a version and a group
    model_prefix: str | None = None  # set for a model class, whose name has only a hint of its group
    # What `name` is. With "any" it is as typed for kubectl, and so is the qualifier, which may be cut short.
    means: Literal["plural", "kind", "any"] = "plural"
    has_version: bool = False  # the qualifier is known to begin with one; a group's name may also begin "v1."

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
        """None if this does not name `resource`. Otherwise, the lower the better it does."""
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
        places = self._places(resource.group, resource.version)
        return min((_ORDER[name, place] for place in places if (name, place) in _ORDER), default=None)

    def rank_kind(self, group: str, version: str, kind: str) -> int | None:
        """As `rank`, for a body or a model class."""
        if self.means != "kind" or self.name.lower() != kind.lower() or not self.is_in(group, version):
            return None
        if self.name == kind:
            return 0
        # Two CRDs may differ only in case. A group with no dot has no CRDs, and kubectl takes lower case.
        return 1 if "." not in group or self.name.islower() else None

    def is_in(self, group: str, version: str) -> bool:
        """Whether the qualifier allows this group and version."""
        if self.model_prefix is not None:
            fits = version == self.qualifier and (group or "core").startswith(self.model_prefix)
            return fits and has_models(group)
        if self.means == "any":
            return bool(self._places(group, version))
        return self.qualifier in (None, f"{version}.{group}" if self.has_version else group)

    def _places(self, group: str, version: str) -> list[str]:
        """The ways in which the qualifier can be read as this group and version."""
        if self.qualifier is None:
            return ["group"]
        first, dot, rest = self.qualifier.partition(".")
        readings = {
            "version and group": (first, rest) == (version, group),
            "version alone": (first, dot, rest) == (version, ".", ""),
            "version and prefix": first == version and bool(rest) and group.startswith(rest),
            "group": self.qualifier == group,
            "dot alone": self.qualifier == "",
            "prefix": group.startswith(self.qualifier),
        }
        return [reading for reading, fits in readings.items() if fits]

    def fixes_version(self, resource: Resource) -> bool:
        return self.has_version or not resource.group.startswith(self.qualifier or "")

    def __str__(self) -> str:
        name = self.name.lower()
        return f"{name}.{self.qualifier}".rstrip(".") if self.qualifier else name
