"""The CRD controller: it serves a definition's kinds, and deletes their objects before it lets it go."""

from __future__ import annotations

from informer.testing._fake.deletion import CLEANUP, DeleteOptions, delete
from informer.testing._fake.documents import (
    Document,
    finalizers_of,
    is_deleting,
    with_conditions,
    with_metadata,
)
from informer.testing._fake.kinds import DEFINITIONS, kinds_defined_by
from informer.testing._fake.storage import Store, StoredChange, Table
from informer.testing._fake.writes import replace_as


class DefinitionController:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._due: dict[str, None] = {}  # an ordered set of names
        self._emptied: set[str] = set()  # names whose objects have all been told to go
        store.observers.append(self._observe)

    def step(self) -> bool:
        """Look at one definition. False if none was waiting."""
        if not self._due:
            return False
        name = next(iter(self._due))
        del self._due[name]
        crd = self._store.find(DEFINITIONS, None, name)
        if crd is None:
            self._withdraw(name)
        elif not is_deleting(crd):
            self._establish(crd)
        elif CLEANUP in finalizers_of(crd):
            self._clean_up(name, crd)
        return True

    def _observe(self, table: Table, change: StoredChange) -> None:
        if table.kind is DEFINITIONS:
            self._due[change.key] = None
            if change.new is not None:
                self._serve(change.key, change.old, change.new)
        elif table.kind.terminating and not table.objects:
            self._due[table.kind.name] = None

    def _serve(self, name: str, old: Document | None, crd: Document) -> None:
        store = self._store
        versions = list(zip(kinds_defined_by(crd), crd["spec"]["versions"], strict=True))
        storage = next(kind for kind, version in versions if version["storage"])
        table = store.tables.setdefault(name, Table(storage, store.version))
        table.kind = storage
        store.serve(name, [kind for kind, version in versions if version["served"]])
        if old is not None and old["spec"] != crd["spec"]:
            # The real server builds a new watch cache, which knows nothing of the past.
            table.end_watches()
            table.forget_history(store.version)

    def _establish(self, crd: Document) -> None:
        named = {**crd, "status": {**crd["status"], "acceptedNames": crd["spec"]["names"]}}
        named = with_conditions(named, ("NamesAccepted", True, "NoConflicts", "no conflicts found"))
        accepted = "the initial names have been accepted"
        if not crd["status"].get("conditions"):
            installing = with_conditions(named, ("Established", False, "Installing", accepted))
            crd = named = self._write_status(crd, installing)
        established = with_conditions(named, ("Established", True, "InitialNamesAccepted", accepted))
        self._write_status(crd, established)

    def _clean_up(self, name: str, crd: Document) -> None:
        table = self._store.tables[name]
        if name not in self._emptied:
            self._emptied.add(name)
            busy = (
                "Terminating",
                True,
                "InstanceDeletionInProgress",
                "CustomResource deletion is in progress",
            )
            self._write_status(crd, with_conditions(crd, busy))
            for key in sorted(table.objects):
                delete(self._store, table.kind, table.objects[key], DeleteOptions())
            # Come back after the garbage collector, which can only miss an owner whose kind is served.
            self._due[name] = None
        elif not table.objects:
            done = ("Terminating", False, "InstanceDeletionCompleted", "removed all instances")
            kept = [finalizer for finalizer in finalizers_of(crd) if finalizer != CLEANUP]
            self._write_status(crd, with_metadata(with_conditions(crd, done), finalizers=kept))

    def _withdraw(self, name: str) -> None:
        self._emptied.discard(name)
        self._store.serve(name, [])
        table = self._store.tables[name]
        # Objects are left only if somebody took the clean-up finalizer off. They come back with their kind.
        table.end_watches()
        table.forget_history(self._store.version)
        if not table.objects:
            del self._store.tables[name]

    def _write_status(self, old: Document, new: Document) -> Document:
        return replace_as("kube-apiserver", self._store, DEFINITIONS, old, new, "status")
