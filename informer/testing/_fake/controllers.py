"""The three controllers that the fake runs: for garbage, for namespaces and for CRDs.

Each controller observes the store, and queues the objects that a change concerns. After every request, `Api`
calls their `step()` methods until all the queues are empty. All of this happens under the store's lock.
"""

from __future__ import annotations

import contextlib
from collections import Counter, OrderedDict
from typing import Literal

from informer.testing._fake.kinds import DEFINITIONS, NAMESPACES, PODS, Document, Kind, kinds_defined_by
from informer.testing._fake.messages import Failure
from informer.testing._fake.storage import (
    Store,
    StoredChange,
    Table,
    finalizers_of,
    is_deleting,
    owners_of,
    with_conditions,
    with_metadata,
)
from informer.testing._fake.writes import (
    CLEANUP,
    FOREGROUND,
    ORPHAN,
    DeleteOptions,
    delete,
    replace,
    replace_as,
)

OwnerState = Literal["present", "absent", "waiting", "unknown"]


def _is_deleting_with(obj: Document | None, finalizer: str) -> bool:
    return obj is not None and is_deleting(obj) and finalizer in finalizers_of(obj)


class GarbageCollector:
    """Deletes objects whose owners are gone, and carries out orphaning and foreground deletion.

    It keeps a graph of owners up to date, so a write costs only as much as the objects that it affects.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._objects: dict[str, tuple[Kind, Document]] = {}  # By UID.
        # For each owner's UID, its dependents' UIDs as an ordered set.
        self._dependents: dict[str, dict[str, None]] = {}
        self._unresolved: dict[str, None] = {}  # The UIDs of objects with an owner that cannot be looked up.
        self._queue: OrderedDict[str, None] = OrderedDict()  # The UIDs to look at, as an ordered set.
        store.observers.append(self._observe)

    def step(self) -> bool:
        """Process the next queued object. Return False if the queue was empty."""
        if not self._queue:
            return False
        uid, _ = self._queue.popitem(last=False)
        self._unresolved.pop(uid, None)
        if uid in self._objects:
            kind, obj = self._objects[uid]
            if _is_deleting_with(obj, ORPHAN):
                self._orphan_dependents(uid)
            elif _is_deleting_with(obj, FOREGROUND):
                if not any(self._blocks(dependent, uid) for dependent in self._dependents.get(uid, ())):
                    self._remove_finalizer(uid, FOREGROUND)
            elif owners_of(obj) and not is_deleting(obj):
                # A delete can be refused, as it is for the namespace "default".
                with contextlib.suppress(Failure):
                    self._check_owners(kind, obj)
        return True

    def _observe(self, table: Table, change: StoredChange) -> None:
        """Update the graph of owners after a change, and queue each object that it may affect."""
        if table.kind is DEFINITIONS:
            self._enqueue(*self._unresolved)
        if table.kind.table == "events":  # The real garbage collector does not watch Events.
            return
        old, new = change.old, change.new
        uid = (new or old or {})["metadata"]["uid"]
        before, after = owners_of(old) if old else [], owners_of(new) if new else []
        if new is None:
            del self._objects[uid]
        else:
            self._objects[uid] = table.kind, new

        if new is None or (_is_deleting_with(new, FOREGROUND) and not _is_deleting_with(old, FOREGROUND)):
            self._enqueue(*self._dependents.get(uid, ()))
        if before != after:
            self._relink(uid, {owner["uid"] for owner in before}, {owner["uid"] for owner in after})
            self._enqueue(uid)
            # An owner in foreground deletion may no longer have to wait for this dependent.
            self._enqueue(
                *(owner["uid"] for owner in before if self._is_waiting_for_dependents(owner["uid"]))
            )
        if _is_deleting_with(new, ORPHAN) or _is_deleting_with(new, FOREGROUND):
            self._enqueue(uid)

    def _relink(self, uid: str, before: set[str], after: set[str]) -> None:
        """Record that the object `uid` now has the owners `after` in place of the owners `before`."""
        for owner in before - after:
            del self._dependents[owner][uid]
            if not self._dependents[owner]:
                del self._dependents[owner]
        for owner in after - before:
            self._dependents.setdefault(owner, {})[uid] = None

    def _enqueue(self, *uids: str) -> None:
        self._queue.update(dict.fromkeys(uids))

    def _is_waiting_for_dependents(self, uid: str) -> bool:
        return uid in self._objects and _is_deleting_with(self._objects[uid][1], FOREGROUND)

    def _blocks(self, dependent: str, owner: str) -> bool:
        references = owners_of(self._objects[dependent][1])
        return any(ref["uid"] == owner and ref.get("blockOwnerDeletion") for ref in references)

    def _state_of(self, reference: Document, dependent: Document) -> OwnerState:
        """Look up the owner that a reference names.

        "waiting" means that the owner is being deleted in the foreground. "unknown" means that it cannot be
        looked up: its kind is not served, or is namespaced while the dependent is not.
        """
        kind = self._store.resolve(reference["apiVersion"], reference["kind"])
        namespace = dependent["metadata"].get("namespace")
        if kind is None or (kind.namespaced and namespace is None):
            return "unknown"
        owner = self._store.find(kind, namespace, reference["name"])
        if owner is None or owner["metadata"]["uid"] != reference["uid"]:
            return "absent"
        return "waiting" if _is_deleting_with(owner, FOREGROUND) else "present"

    def _check_owners(self, kind: Kind, obj: Document) -> None:
        """Delete `obj` if each of its owners is gone or is being deleted in the foreground.

        If some other owner remains, only the references to the departing owners are removed. If an owner
        cannot be looked up, nothing is done until a CRD changes.
        """
        uid, references = obj["metadata"]["uid"], owners_of(obj)
        states = [self._state_of(reference, obj) for reference in references]
        if "unknown" in states:
            self._unresolved[uid] = None
        elif "present" in states:
            kept = [ref for ref, state in zip(references, states, strict=True) if state == "present"]
            self._patch(kind, obj, ownerReferences=kept)
        elif "waiting" in states and uid in self._dependents:
            if any(map(self._is_waiting_for_dependents, self._dependents[uid])):
                # The references may form a cycle, in which each object would wait for the next for ever. So
                # stop this object from blocking its owners.
                unblocked = [
                    {**ref, "blockOwnerDeletion": False} if ref.get("blockOwnerDeletion") else ref
                    for ref in references
                ]
                obj = self._patch(kind, obj, ownerReferences=unblocked)
            delete(self._store, kind, obj, DeleteOptions("Foreground"))
        else:
            finalizers = finalizers_of(obj)
            policy = (
                "Orphan"
                if ORPHAN in finalizers
                else "Foreground"
                if FOREGROUND in finalizers
                else "Background"
            )
            delete(self._store, kind, obj, DeleteOptions(policy))

    def _orphan_dependents(self, uid: str) -> None:
        for dependent in list(self._dependents.get(uid, ())):
            kind, obj = self._objects[dependent]
            kept = [reference for reference in owners_of(obj) if reference["uid"] != uid]
            self._patch(kind, obj, ownerReferences=kept)
        self._remove_finalizer(uid, ORPHAN)

    def _remove_finalizer(self, uid: str, finalizer: str) -> None:
        kind, obj = self._objects[uid]
        kept = [name for name in finalizers_of(obj) if name != finalizer]
        self._patch(kind, obj, finalizers=kept)

    def _patch(self, kind: Kind, obj: Document, **metadata: object) -> Document:
        return replace_as("kube-controller-manager", self._store, kind, obj, with_metadata(obj, **metadata))


_NO_FAILURES = (
    (
        "NamespaceDeletionDiscoveryFailure",
        False,
        "ResourcesDiscovered",
        "All resources successfully discovered",
    ),
    (
        "NamespaceDeletionGroupVersionParsingFailure",
        False,
        "ParsedGroupVersions",
        "All legacy kube types successfully parsed",
    ),
    (
        "NamespaceDeletionContentFailure",
        False,
        "ContentDeleted",
        "All content successfully deleted, may be waiting on finalization",
    ),
)


class NamespaceController:
    """Deletes the contents of a Terminating namespace, and then lets its deletion finish."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue: dict[str, None] = {}  # The names to look at, as an ordered set.
        store.observers.append(self._observe)

    def step(self) -> bool:
        """Process the next queued namespace. Return False if the queue was empty."""
        if not self._queue:
            return False
        name = next(iter(self._queue))
        namespace = self._store.find(NAMESPACES, None, name)
        if namespace is not None and "kubernetes" in namespace["spec"].get("finalizers", ()):
            self._terminate(name, namespace)
        del self._queue[name]  # The name is removed last, so that the writes above do not queue it again.
        return True

    def _observe(self, table: Table, change: StoredChange) -> None:
        metadata = (change.new or change.old or {})["metadata"]
        name = metadata["name"] if table.kind is NAMESPACES else metadata.get("namespace", "")
        namespace = self._store.find(NAMESPACES, None, name)
        if namespace is not None and is_deleting(namespace):
            self._queue[name] = None

    def _terminate(self, name: str, namespace: Document) -> None:
        """Delete a namespace's contents, and report what is left in its conditions.

        If nothing is left, remove the `kubernetes` finalizer from the namespace's spec.
        """
        # Pods are deleted first, so that no Pod outlives the policies that confine it.
        left = self._delete_contents(self._store.tables[PODS.table], name)
        if not left:
            for table in list(self._store.tables.values()):
                left += self._delete_contents(table, name)
        reported = with_conditions(namespace, *_NO_FAILURES, *_remaining_conditions(left))
        namespace = replace_as(
            "kube-controller-manager", self._store, NAMESPACES, namespace, reported, "status"
        )
        if not left:
            others = [finalizer for finalizer in namespace["spec"]["finalizers"] if finalizer != "kubernetes"]
            spec = {"finalizers": others} if others else {}
            replace(self._store, NAMESPACES, namespace, {**namespace, "spec": spec})

    def _delete_contents(self, table: Table, name: str) -> list[tuple[str, Document]]:
        """Delete the table's objects in the namespace `name`.

        Return the objects that are still there afterwards, each with the name of its resource.
        """
        left = []
        for key in sorted(table.by_namespace.get(name, ())):
            obj, gone = table.objects[key], False
            # Deleting an object again has an effect only if it ends a foreground deletion.
            if not is_deleting(obj) or FOREGROUND in finalizers_of(obj):
                obj, gone = delete(self._store, table.kind, obj, DeleteOptions("Background"))
            if not gone:
                left.append((f"{table.kind.plural}.{table.kind.group}", obj))
        return left


def _remaining_conditions(left: list[tuple[str, Document]]) -> list[tuple[str, bool, str, str]]:
    """Build the two conditions of a namespace that count its remaining objects and finalizers."""
    resources = sorted(Counter(resource for resource, _ in left).items())
    finalizers = sorted(Counter(name for _, obj in left for name in finalizers_of(obj)).items())
    content = False, "ContentRemoved", "All content successfully removed"
    held = False, "ContentHasNoFinalizers", "All content-preserving finalizers finished"
    if resources:
        listed = ", ".join(f"{resource} has {count} resource instances" for resource, count in resources)
        content = True, "SomeResourcesRemain", f"Some resources are remaining: {listed}"
    if finalizers:
        listed = ", ".join(f"{name} in {count} resource instances" for name, count in finalizers)
        held = (
            True,
            "SomeFinalizersRemain",
            f"Some content in the namespace has finalizers remaining: {listed}",
        )
    return [("NamespaceContentRemaining", *content), ("NamespaceFinalizersRemaining", *held)]


class DefinitionController:
    """Serves the kinds of each CRD. When a CRD is deleted, it first deletes the CRD's objects."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue: dict[str, None] = {}  # The names to look at, as an ordered set.
        self._emptied: set[str] = set()  # The names of the CRDs whose objects have all been sent a delete.
        store.observers.append(self._observe)

    def step(self) -> bool:
        """Process the next queued CRD. Return False if the queue was empty."""
        if not self._queue:
            return False
        name = next(iter(self._queue))
        del self._queue[name]
        crd = self._store.find(DEFINITIONS, None, name)
        if crd is None:
            self._stop_serving(name)
        elif not is_deleting(crd):
            self._establish(crd)
        elif CLEANUP in finalizers_of(crd):
            self._clean_up(name, crd)
        return True

    def _observe(self, table: Table, change: StoredChange) -> None:
        if table.kind is DEFINITIONS:
            self._queue[change.key] = None
            if change.new is not None:
                self._serve(change.key, change.old, change.new)
        elif table.kind.terminating and not table.objects:  # The last object of a deleted CRD is gone.
            self._queue[table.kind.name] = None

    def _serve(self, name: str, old: Document | None, crd: Document) -> None:
        store = self._store
        versions = list(zip(kinds_defined_by(crd), crd["spec"]["versions"], strict=True))
        storage = next(kind for kind, version in versions if version["storage"])
        table = store.tables.setdefault(name, Table(storage, store.version))
        table.kind = storage
        store.serve(name, [kind for kind, version in versions if version["served"]])
        if old is not None and old["spec"] != crd["spec"]:
            # When a CRD's spec changes, the real server builds a new watch cache, which has no history.
            table.end_watches()
            table.forget_history(store.version)

    def _establish(self, crd: Document) -> None:
        """Accept a CRD's names and mark it as Established.

        A new CRD first passes through the state Installing, so that watches see the real server's events.
        """
        named = {**crd, "status": {**crd["status"], "acceptedNames": crd["spec"]["names"]}}
        named = with_conditions(named, ("NamesAccepted", True, "NoConflicts", "no conflicts found"))
        accepted = "the initial names have been accepted"
        if not crd["status"].get("conditions"):
            installing = with_conditions(named, ("Established", False, "Installing", accepted))
            crd = named = self._write_status(crd, installing)
        established = with_conditions(named, ("Established", True, "InitialNamesAccepted", accepted))
        self._write_status(crd, established)

    def _clean_up(self, name: str, crd: Document) -> None:
        """Take the next step for a CRD that is being deleted.

        The first call deletes all of the CRD's objects. A later call removes the clean-up finalizer, once no
        object is left.
        """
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
            # Queue the CRD again, so that the garbage collector runs before the CRD goes. The collector can
            # only find that an owner is absent while the owner's kind is served.
            self._queue[name] = None
        elif not table.objects:
            done = ("Terminating", False, "InstanceDeletionCompleted", "removed all instances")
            kept = [finalizer for finalizer in finalizers_of(crd) if finalizer != CLEANUP]
            self._write_status(crd, with_metadata(with_conditions(crd, done), finalizers=kept))

    def _stop_serving(self, name: str) -> None:
        self._emptied.discard(name)
        self._store.serve(name, [])
        table = self._store.tables[name]
        table.end_watches()
        table.forget_history(self._store.version)
        # Objects remain only if a client removed the CRD's clean-up finalizer. They are kept, and are served
        # again if the CRD is created again.
        if not table.objects:
            del self._store.tables[name]

    def _write_status(self, old: Document, new: Document) -> Document:
        return replace_as("kube-apiserver", self._store, DEFINITIONS, old, new, "status")
