"""Which kinds belong in an InformerSet."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Final, TypeAlias

from informer._client.discovery import RESTMapper
from informer._model import selectors
from informer._model.object import Object
from informer._model.resource import Resource, ResourceLike, ResourceName
from informer._model.selectors import Selector


class Everything(Enum):
    EVERYTHING = "EVERYTHING"

    def __repr__(self) -> str:
        return "EVERYTHING"


EVERYTHING: Final = Everything.EVERYTHING

_EVENTS = ("events", "events.events.k8s.io")

Wanted: TypeAlias = dict[str, tuple[ResourceName, Resource]]


def can_be_cached(resource: Resource) -> bool:
    return "list" in resource.verbs and "watch" in resource.verbs


class KindChoice:
    def __init__(
        self,
        resources: Iterable[ResourceLike] | Everything | None,
        crd_selector: Selector | None,
        exclude: Iterable[ResourceLike],
    ) -> None:
        if (resources is None) == (crd_selector is None):
            raise ValueError("give exactly one of `resources` (a list, or EVERYTHING) and `crd_selector`")
        self.everything = resources is EVERYTHING
        self.crd_selector = None if crd_selector is None else selectors.label_selector(crd_selector)
        self.listed: list[ResourceName] = []
        if resources is not None and not isinstance(resources, Everything):
            self.listed = _spellings("resources", resources)
            if not self.listed:
                raise ValueError("`resources` is empty: list at least one kind, or pass EVERYTHING")
        self._excluded = _spellings("exclude", exclude)
        self._left_out: set[Resource] = set()  # what those spellings named when `wanted` last looked

    def wanted(
        self, mapper: RESTMapper, crds: list[Object], taken: Mapping[ResourceName, Resource]
    ) -> Wanted:
        """The served kinds that match, by full name, each with the spelling that asks for it.

        A spelling keeps the kind that it has `taken`, even if one of the same name in another group comes.
        """
        self._left_out = {kind for each in self._excluded for kind in mapper.best_matches(each)}
        if self.listed:
            found = [(each, kind) for each in self.listed if (kind := _find(mapper, each, taken.get(each)))]
        else:
            kinds = mapper.preferred()
            if self.crd_selector is None:
                names = [name for name in kinds if name not in _EVENTS]
            else:  # a CRD's name is its kind's full name
                names = [crd.name for crd in crds if crd.name in kinds and self.selects(crd)]
            found = [
                (ResourceName(kinds[name].plural, kinds[name].group), kinds[name])
                for name in names
                if can_be_cached(kinds[name])
            ]
        return {str(kind): (spelling, kind) for spelling, kind in found if not self.excludes(kind)}

    def excludes(self, resource: Resource) -> bool:
        return resource in self._left_out

    def selects(self, crd: Object) -> bool:
        return self.crd_selector is None or self.crd_selector.matches(crd.labels)

    def missing(self, mapper: RESTMapper, crds: list[Object]) -> dict[str, str]:
        """What may belong but is not to be had, with the reason."""
        if self.everything:
            return {f"{group}/{version}": reason for (group, version), reason in mapper.unknown.items()}
        if self.crd_selector is not None:
            kinds = mapper.preferred()
            return {
                crd.name: f"discovery does not show it yet: see the conditions of the CRD {crd.name}"
                for crd in crds
                if crd.name not in kinds and self.selects(crd)
            }
        return {
            str(spelling): next(
                (
                    reason
                    for (group, version), reason in mapper.unknown.items()
                    if spelling.qualifier and spelling.is_in(group, version)
                ),
                str(mapper.not_found(spelling)),
            )
            for spelling in self.listed
            if mapper.find(spelling) is None
        }

    def __str__(self) -> str:
        if self.crd_selector is not None:
            return f"the CRDs that match {str(self.crd_selector)!r}"
        return ", ".join(map(str, self.listed)) or "every kind"


def _find(mapper: RESTMapper, spelling: ResourceName, taken: Resource | None) -> Resource | None:
    if taken is None:
        return mapper.find(spelling)
    return next((each for each in mapper.versions_of(taken) if spelling.rank(each) is not None), None)


def _spellings(name: str, resources: Iterable[ResourceLike]) -> list[ResourceName]:
    if isinstance(resources, str) or not isinstance(resources, Iterable):
        raise TypeError(f"`{name}` is a list, such as ['pods', 'services']")
    return [ResourceName.of(resource) for resource in resources]
