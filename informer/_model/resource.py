"""A kind as the API server serves it, and the ways in which people spell one."""

from __future__ import annotations

import re
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeAlias

from informer._model.names import check_namespace, is_subdomain, path_segment, split_api_version
from informer._model.official import is_built_in_group, kind_of_model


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


@dataclass(frozen=True)
class ResourceName:
    """What a caller wrote to name a kind. It may name none, or several, of those that a cluster has."""

    name: str
    qualifier: str | None = None  # a group, or a version and a group
    model_prefix: str | None = None  # set for a model class, whose name has only a hint of its group

    @classmethod
    def of(cls, resource: ResourceLike) -> ResourceName:
        if isinstance(resource, Resource):
            return cls(resource.plural, f"{resource.version}.{resource.group}")
        if isinstance(resource, type):
            prefix, version, kind = kind_of_model(resource)
            return cls(kind.lower(), version, prefix.lower())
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
        return cls(name, qualifier if dot else None)

    @classmethod
    def of_kind(cls, api_version: str, kind: str) -> ResourceName:
        group, version = split_api_version(api_version)
        return cls(kind.lower(), f"{version}.{group}")

    def rank(self, resource: Resource) -> int | None:
        """None if this does not name `resource`. Otherwise, the lower the better it does."""
        if not self.is_in(resource.group, resource.version):
            return None
        if self.name in (resource.plural, resource.singular, resource.kind.lower()):
            return 0
        return 1 if self.name in resource.short_names else None

    def is_in(self, group: str, version: str) -> bool:
        if self.model_prefix is not None:
            in_group = is_built_in_group(group) and (group or "core").startswith(self.model_prefix)
            return in_group and version == self.qualifier
        return self.qualifier in (None, group, f"{version}.{group}") or (self.qualifier, "") == (
            version,
            group,
        )

    def fixes_version(self, resource: Resource) -> bool:
        return self.qualifier not in (None, resource.group)

    def __str__(self) -> str:
        return f"{self.name}.{self.qualifier}".rstrip(".") if self.qualifier else self.name
