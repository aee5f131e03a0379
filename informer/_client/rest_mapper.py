"""RESTMapper: what a cluster serves, searched by the names that people use. No I/O.

What we can add to a refusal whose message does not name the cause. No I/O.
"""

from __future__ import annotations

import base64
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from informer._model.errors import ApiError, UnknownResource, printable
from informer._model.resource import Resource, ResourceName, Subresource


def add(error: ApiError, advice: str) -> None:
    if advice:
        error.args = (f"{error}. {advice}",)


def call_for(subresource: Subresource) -> str:
    """The call that writes a subresource whose body is of another kind than its object."""
    if "patch" not in subresource.verbs:
        return f"client.create(body), where body is the {subresource.kind} and has the object's name"
    patch = '{"spec": {"replicas": 3}}' if subresource.kind == "Scale" else "patch"
    return f'client.patch(obj, {patch}, subresource="{subresource.name}")'


def on_subresource(resource: Resource, name: str, served: Sequence[Subresource], status: int) -> str:
    found = next((each for each in served if each.name == name), None)
    if found is not None:
        is_wrong_call = status != 404 and found.kind != resource.kind and {"create", "patch"} & {*found.verbs}
        return f"The way to write {resource}/{name} is {call_for(found)}" if is_wrong_call else ""
    if status != 404:
        return ""
    cause = f"The object may well exist, but {resource} has no subresource {name!r} in {resource.version}"
    if name == "status":
        return f"{cause}. Leave out `subresource`, or give its CRD `subresources: {{status: {{}}}}`"
    return f"{cause}. It has {', '.join(sorted(each.name for each in served)) or 'none'}"


def on_secret(sent: Any) -> str:
    """Name the keys that the server cannot decode. Its own message gives only an offset, or the values."""
    return printable("; ".join(_faults_of_secret(sent)), 1000) if isinstance(sent, dict) else ""


def _faults_of_secret(sent: dict[str, Any]) -> Iterator[str]:
    for part in ("data", "stringData"):
        values = sent.get(part)
        for key, value in values.items() if isinstance(values, dict) else ():
            if not isinstance(value, str | None):
                yield f"{part}.{key}: must be a string"
            elif part == "data" and value and not _is_base64(value):
                yield f"data.{key}: must be base64, or else go in stringData"


def _is_base64(text: str) -> bool:
    try:
        base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError:
        return False
    return True


class OnlySubresource(UnknownResource):
    """The kind is only ever the body of other kinds' subresources, as an Eviction or a Scale is."""

    served_as: tuple[Subresource, ...] = ()


@dataclass
class RESTMapper:
    """One reading of discovery, in the server's order of preference."""

    read_at: float  # when the reading began
    resources: list[Resource] = field(default_factory=list)
    # The groups and versions of which the server could not say what they serve.
    unknown: dict[tuple[str, str], str] = field(default_factory=dict)
    subresources: list[Subresource] = field(default_factory=list)
    _found: dict[ResourceName, Resource] = field(default_factory=dict)

    def find(self, spelling: ResourceName) -> Resource | None:
        found = self._found.get(spelling)
        if found is None:
            best = self.best_matches(spelling)
            if best:
                # Two resources of one group can share a kind, as OpenShift's templates and processedtemplates
                # do. The one that stores objects is meant; of equals, kubectl takes the last.
                rivals = [each for each in best if each.api_version == best[0].api_version]
                found = self._found[spelling] = max(reversed(rivals), key=_stores_objects)
        return found

    def best_matches(self, spelling: ResourceName) -> list[Resource]:
        """All that `spelling` names equally well, such as both kinds of `events`."""
        ranked = [(rank, each) for each in self.resources if (rank := spelling.rank(each)) is not None]
        best = min((rank for rank, _ in ranked), default=None)
        return [each for rank, each in ranked if rank == best]

    def subresources_of(self, resource: Resource) -> list[Subresource]:
        return [each for each in self.subresources if each.parent == resource]

    def only_subresource(self, spelling: ResourceName) -> OnlySubresource | None:
        """For a kind that `find` does not find, the error that says how it is written instead."""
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
            f"Write it with {call_for(found[0])}"
        )
        error.served_as = tuple(found)
        return error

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
