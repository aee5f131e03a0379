"""Which rights each feature needs, and the record of the features that a part has used.

1. FEATURES is the one table of rights. `monitoring.rbac_rules` and docs/rights.md are both made from it.
2. A call notes its Feature in a RightsRecord before it sends a request. A Feature covers every request that
   the call might send, so the record does not depend on which races or failures have happened.
3. `RightsRecord.rights` turns the notes into Rights.

Each Client, factory, cache, controller and elector has a record. The record of a cache or a controller passes
each note on to the record of its factory.

There is no lock. Each entry of a record is set in one step, and a reader works on a copy.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from informer._client.discovery import Discovery
from informer._client.rest_mapper import RESTMapper
from informer._model.errors import ApiError, InformerError, UnknownResource, Unreachable
from informer._model.resource import Resource, ResourceName

# In a Grant, this stands for the kind on which the feature is used.
KIND = "KIND"
_CRDS = "customresourcedefinitions.apiextensions.k8s.io"
_LEASES = "leases.coordination.k8s.io"


class Grant(NamedTuple):
    resource: str  # a full name such as "deployments.apps/scale", which may contain KIND
    verbs: str  # separated by spaces
    is_named: bool = False  # whether `resourceNames` can limit the rule to one object


@dataclass(frozen=True, eq=False)
class Feature:
    """Something that a program does, and the rights that it needs. `title` is Markdown, for the manual."""

    title: str
    grants: tuple[Grant, ...]
    kind: str  # what the manual writes in place of KIND


FEATURES: list[Feature] = []


def _feature(title: str, *grants: Grant, kind: str = KIND) -> Feature:
    FEATURES.append(feature := Feature(title, grants, kind))
    return feature


INFORMER = _feature("An informer, or each kind of a set", Grant(KIND, "list watch"))
FETCH = _feature("`fetch` on a `metadata_only` informer", Grant(KIND, "get"))
NAMESPACE_SELECTOR = _feature("`namespace_selector=`", Grant("namespaces", "list watch"))
FOLLOWING_KINDS = _feature("`informer_set`, or `optional=True` for a custom kind", Grant(_CRDS, "list watch"))
ELECTOR = _feature(
    "`LeaderElector`", Grant(_LEASES, "create"), Grant(_LEASES, "get list update watch", is_named=True)
)
SHARDS = _feature("`Shards`", Grant(_LEASES, "create delete get list update watch"))
EVENTS = _feature("Every controller, for its Events", Grant("events", "create patch"))
FINALIZER = _feature("`finalizer=`, `finalizers.add` or `finalizers.remove`", Grant(KIND, "get patch"))
STATUS = _feature("`set_status` or `condition=`", Grant(KIND, "get"), Grant(f"{KIND}/status", "patch"))
STATUS_IN_THE_OBJECT = _feature(
    "`set_status` or `condition=`, if the kind has no status subresource", Grant(KIND, "get patch")
)
ENSURE = _feature("`ensure`", Grant(KIND, "create get patch"), kind="CHILD")
ENSURE_SCALABLE = _feature(
    "`ensure` of a custom resource that has a `scale` subresource",
    Grant(_CRDS, "get", is_named=True),
)
REPLACE_CHILD = _feature(
    '`ensure` with `if_exists="recreate"`, or `ensure` of a [child in another namespace]'
    "(children.md#children-in-other-namespaces)",
    Grant(KIND, "delete"),
    kind="CHILD",
)
CHECK_OWNER = _feature(
    "`ensure` with `take_over=True`, or `ensure` of a child in another namespace",
    Grant(KIND, "get"),
    kind="OWNER",
)
PRUNE = _feature("`prune`", Grant(KIND, "delete get"), kind="CHILD")
BLOCK_OWNER = _feature(
    "Setting an owner, as `ensure` and `adopt` do", Grant(f"{KIND}/finalizers", "update"), kind="OWNER"
)
CHANGE_OWNERS = _feature(
    "`take_over=True`, or any other change to a child's `ownerReferences`. Only clusters that run "
    "`OwnerReferencesPermissionEnforcement` require this right.",
    Grant(KIND, "delete"),
    kind="CHILD",
)
GET = _feature("`client.get`", Grant(KIND, "get"))
LIST = _feature("`client.list` or `finalizers.find_stuck`", Grant(KIND, "list"))
CREATE = _feature("`client.create`", Grant(KIND, "create"))
UPDATE = _feature("`client.update`", Grant(KIND, "update"))
UPDATE_CREATES = _feature(
    "Creating an object through `client.update`, which Leases and a few other kinds allow",
    Grant(KIND, "create"),
)
UPDATE_MODEL = _feature(
    "`client.update` with a model such as `V1Pod` "
    "(the client [reads the object first](reference.md#clientupdate))",
    Grant(KIND, "get"),
)
APPLY = _feature("`client.apply`", Grant(KIND, "patch"))
APPLY_CREATES = _feature("`client.apply` that could create the object", Grant(KIND, "create"))
PATCH = _feature("`client.patch`", Grant(KIND, "patch"))
# A patch of an object with a UID may read the object, to learn whether a new object has taken the name. The
# title is the same as that of PATCH, so the manual shows both rights in one row.
PATCH_CHECKS_UID = _feature("`client.patch`", Grant(KIND, "get"))
DELETE = _feature("`client.delete`", Grant(KIND, "delete"))

# A program uses far fewer combinations of a feature and a kind, unless it keeps inventing kinds.
_MOST_NOTES = 20_000


class Right(NamedTuple):
    group: str
    resource: str  # the plural, and after a slash the subresource if there is one
    verb: str
    name: str = ""  # The right covers only the object with this name, or every object if this is empty.


class _Note(NamedTuple):
    feature: Feature
    kind: Resource | ResourceName | None
    subresource: str | None
    name: str


# A kind's full name, such as "deployments.apps", and the names of its subresources. Those are None if
# discovery did not show the kind.
_Served: TypeAlias = tuple[str, frozenset[str] | None]


class RightsRecord:
    """The features that one part has used, and on which kinds."""

    def __init__(self, discovery: Discovery | None = None, parent: RightsRecord | None = None) -> None:
        self._discovery = discovery
        self._parent = parent
        # Each note has what discovery then said of its kind, since the kind may be uninstalled later.
        self._notes: dict[_Note, _Served | None] = {}
        self._has_overflowed = False

    def child(self) -> RightsRecord:
        """Return an empty record that passes each of its notes on to this record."""
        return RightsRecord(self._discovery, self)

    def note(
        self,
        feature: Feature,
        kind: Resource | ResourceName | None = None,
        subresource: str | None = None,
        name: str = "",
    ) -> None:
        """Record a use of `feature`. With a `subresource`, its rights on `kind` apply to that subresource."""
        if (note := _Note(feature, kind, subresource, name)) not in self._notes:
            self._add(note, _look_up(kind, self._cached_discovery()))

    def note_owners(self, references: Iterable[Any]) -> None:
        """Record that a write adds these owner references to an object."""
        for each in references:
            if isinstance(each, Mapping) and each.get("blockOwnerDeletion"):
                # Any version of the kind will do, because a rule names no version.
                group = str(each.get("apiVersion")).rpartition("/")[0]
                self.note(BLOCK_OWNER, ResourceName(str(each.get("kind")), group, means="kind"))

    def note_leader(self, leader: object) -> None:
        """Record the rights of the `leader=` of a handler or a controller. A user's own class has none."""
        if isinstance(record := getattr(getattr(leader, "_candidate", None), "rights", None), RightsRecord):
            self.include(record)

    def include(self, other: RightsRecord) -> None:
        """Copy the notes that `other` has now."""
        for note, served in other._notes.copy().items():
            self._add(note, served)

    def look_up_kinds_in(self, other: RightsRecord) -> None:
        """Complete the names of kinds that are unknown here, with the discovery that `other` has cached.

        A cluster of a Fleet may be down or lack a kind. Another cluster then shows what the name stands for.
        """
        for note, served in self._notes.copy().items():
            if served is None and (found := _look_up(note.kind, other._cached_discovery())) is not None:
                self._add(note, found)

    def clear(self) -> None:
        self._notes, self._has_overflowed = {}, False

    def _cached_discovery(self) -> RESTMapper | None:
        return None if self._discovery is None else self._discovery.cached()

    def _add(self, note: _Note, served: _Served | None) -> None:
        if self._parent is not None:
            self._parent._add(note, served)  # noqa: SLF001 - another instance of this class
        if note in self._notes or len(self._notes) < _MOST_NOTES:
            self._notes[note] = served or self._notes.get(note)
        else:
            self._has_overflowed = True

    def rights(self) -> set[Right]:
        """Return the rights of all the notes. Discovery is read only if a kind has never been seen in it."""
        if self._has_overflowed:
            raise InformerError(
                f"more than {_MOST_NOTES} combinations of a call and a kind were used, and the rest were not "
                "recorded: call rbac_rules after a shorter run"
            )
        mapper = self._cached_discovery()
        notes = {note: _look_up(note.kind, mapper) or then for note, then in self._notes.copy().items()}
        if self._discovery is not None and any(_needs_discovery(*each) for each in notes.items()):
            with suppress(Unreachable, ApiError):  # The name alone is often enough.
                mapper = self._discovery.refresh()
            notes = {note: _look_up(note.kind, mapper) or then for note, then in notes.items()}
        return {
            right
            for note, served in notes.items()
            for right in _rights_of(note, served or (_full_name(note.kind), None))
        }


def _look_up(kind: Resource | ResourceName | None, mapper: RESTMapper | None) -> _Served | None:
    if kind is None or mapper is None:
        return None
    found = mapper.find(ResourceName.of(kind) if isinstance(kind, Resource) else kind)
    return None if found is None else (str(found), frozenset(mapper.subresources_of(found)))


def _needs_discovery(note: _Note, served: _Served | None) -> bool:
    return served is None and (
        isinstance(note.kind, ResourceName) or note.feature in (STATUS, ENSURE_SCALABLE)
    )


def _full_name(kind: Resource | ResourceName | None) -> str:
    """Return the plural and group of a kind that is not installed. Raise if its name does not show them."""
    if not isinstance(kind, ResourceName):
        return str(kind or "")
    group = kind.qualifier or ""
    if kind.has_version or re.match(r"v\d+((alpha|beta)\d+)?\.", group):
        group = group.partition(".")[2]
    if kind.means == "plural" or (kind.means == "any" and kind.name.endswith("s") and "." in group):
        return f"{kind.name}.{group}".rstrip(".")
    raise UnknownResource(
        f"a rule needs the plural and the group of {str(kind)!r}, but discovery does not show that kind: "
        "install its CRD first, or name the kind in full, like 'widgets.example.com'"
    )


def _rights_of(note: _Note, served: _Served) -> Iterator[Right]:
    (kind, subresources), grants, name = served, note.feature.grants, note.name
    if note.feature is STATUS and subresources is None:  # The kind may be installed in either form.
        grants += STATUS_IN_THE_OBJECT.grants
    elif note.feature is STATUS and "status" not in (subresources or ()):
        grants = STATUS_IN_THE_OBJECT.grants
    elif note.feature is ENSURE_SCALABLE:
        # The group of a custom kind has a dot, and its CRD has the kind's full name.
        is_scalable_custom_kind = "scale" in (subresources or ()) and kind.count(".") > 1
        grants, name = grants if is_scalable_custom_kind else (), kind
    used_on = f"{kind}/{note.subresource}" if note.subresource else kind
    for grant in grants:
        full_name, slash, subresource = grant.resource.replace(KIND, used_on).partition("/")
        plural, _, group = full_name.partition(".")
        for verb in grant.verbs.split():
            yield Right(group, plural + slash + subresource, verb, name if grant.is_named else "")
