"""The namespace controller: it empties a Terminating namespace, and lets it go once it is empty."""

from __future__ import annotations

from collections import Counter

from informer.testing._fake.deletion import FOREGROUND, DeleteOptions, delete
from informer.testing._fake.documents import Document, finalizers_of, is_deleting, with_conditions
from informer.testing._fake.kinds import NAMESPACES, PODS
from informer.testing._fake.storage import Store, StoredChange, Table
from informer.testing._fake.writes import replace, replace_as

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
    def __init__(self, store: Store) -> None:
        self._store = store
        self._due: dict[str, None] = {}  # an ordered set of names
        store.observers.append(self._observe)

    def step(self) -> bool:
        """Look at one namespace. False if none was waiting."""
        if not self._due:
            return False
        name = next(iter(self._due))
        namespace = self._store.find(NAMESPACES, None, name)
        if namespace is not None and "kubernetes" in namespace["spec"].get("finalizers", ()):
            self._terminate(name, namespace)
        del self._due[name]  # only now, so that its own writes do not bring it back
        return True

    def _observe(self, table: Table, change: StoredChange) -> None:
        metadata = (change.new or change.old or {})["metadata"]
        name = metadata["name"] if table.kind is NAMESPACES else metadata.get("namespace", "")
        namespace = self._store.find(NAMESPACES, None, name)
        if namespace is not None and is_deleting(namespace):
            self._due[name] = None

    def _terminate(self, name: str, namespace: Document) -> None:
        # Pods go first, so that none outlives the policies that confine it.
        left = self._empty(self._store.tables[PODS.table], name)
        if not left:
            for table in list(self._store.tables.values()):
                left += self._empty(table, name)
        reported = with_conditions(namespace, *_NO_FAILURES, *_remaining(left))
        namespace = replace_as(
            "kube-controller-manager", self._store, NAMESPACES, namespace, reported, "status"
        )
        if not left:
            others = [finalizer for finalizer in namespace["spec"]["finalizers"] if finalizer != "kubernetes"]
            spec = {"finalizers": others} if others else {}
            replace(self._store, NAMESPACES, namespace, {**namespace, "spec": spec})

    def _empty(self, table: Table, name: str) -> list[tuple[str, Document]]:
        """Delete what the namespace has in this table, and return what is held."""
        left = []
        for key in sorted(table.by_namespace.get(name, ())):
            obj, gone = table.objects[key], False
            if not is_deleting(obj) or FOREGROUND in finalizers_of(obj):  # else a delete changes nothing
                obj, gone = delete(self._store, table.kind, obj, DeleteOptions("Background"))
            if not gone:
                left.append((f"{table.kind.plural}.{table.kind.group}", obj))
        return left


def _remaining(left: list[tuple[str, Document]]) -> list[tuple[str, bool, str, str]]:
    resources = sorted(Counter(resource for resource, _ in left).items())
    finalizers = sorted(Counter(name for _, obj in left for name in finalizers_of(obj)).items())
    content = False, "ContentRemoved", "All content successfully removed"
    holds = False, "ContentHasNoFinalizers", "All content-preserving finalizers finished"
    if resources:
        listed = ", ".join(f"{resource} has {count} resource instances" for resource, count in resources)
        content = True, "SomeResourcesRemain", f"Some resources are remaining: {listed}"
    if finalizers:
        listed = ", ".join(f"{name} in {count} resource instances" for name, count in finalizers)
        holds = (
            True,
            "SomeFinalizersRemain",
            f"Some content in the namespace has finalizers remaining: {listed}",
        )
    return [("NamespaceContentRemaining", *content), ("NamespaceFinalizersRemaining", *holds)]
