"""Which kinds belong in an InformerSet."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import Final

from informer._api.discovery import Catalog
from informer._model import selectors
from informer._model.object import Object
from informer._model.resource import Resource, ResourceLike, Spelling
from informer._model.selectors import Selector


class Everything(Enum):
    EVERYTHING = "EVERYTHING"

    def __repr__(self) -> str:
        return "EVERYTHING"


EVERYTHING: Final = Everything.EVERYTHING

_EVENTS = ("events", "events.events.k8s.io")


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
        self.listed: list[Spelling] = []
        if resources is not None and not isinstance(resources, Everything):
            self.listed = _spellings("resources", resources)
            if not self.listed:
                raise ValueError("`resources` is empty: list at least one kind, or pass EVERYTHING")
        self._excluded = _spellings("exclude", exclude)

    def wanted(self, catalog: Catalog, crds: list[Object]) -> dict[str, tuple[Spelling, Resource]]:
        """The served kinds that match, by full name, each with the spelling that asks for it."""
        if self.listed:
            found = [(each, resource) for each in self.listed if (resource := catalog.find(each))]
        else:
            kinds = catalog.preferred()
            if self.crd_selector is None:
                names = [name for name in kinds if name not in _EVENTS]
            else:  # a CRD's name is its kind's full name
                names = [crd.name for crd in crds if crd.name in kinds and self.selects(crd)]
            found = [
                (Spelling(kinds[name].plural, kinds[name].group), kinds[name])
                for name in names
                if can_be_cached(kinds[name])
            ]
        return {
            str(resource): (spelling, resource)
            for spelling, resource in found
            if all(each.rank(resource) is None for each in self._excluded)
        }

    def selects(self, crd: Object) -> bool:
        return self.crd_selector is None or self.crd_selector.matches(crd.labels)

    def missing(self, catalog: Catalog) -> dict[str, str]:
        """What may belong but is not to be had, with the reason."""
        if self.everything:
            return {f"{group}/{version}": reason for (group, version), reason in catalog.unknown.items()}
        return {
            str(spelling): next(
                (
                    reason
                    for (group, version), reason in catalog.unknown.items()
                    if spelling.qualifier and spelling.is_in(group, version)
                ),
                str(catalog.not_found(spelling)),
            )
            for spelling in self.listed
            if catalog.find(spelling) is None
        }

    def __str__(self) -> str:
        if self.crd_selector is not None:
            return f"the CRDs that match {str(self.crd_selector)!r}"
        return ", ".join(map(str, self.listed)) or "every kind"


def _spellings(name: str, resources: Iterable[ResourceLike]) -> list[Spelling]:
    if isinstance(resources, str) or not isinstance(resources, Iterable):
        raise TypeError(f"`{name}` is a list, such as ['pods', 'services']")
    return [Spelling.of(resource) for resource in resources]
