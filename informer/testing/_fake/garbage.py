"""The garbage collector. It follows changes, so a write costs only as much as the objects it touches."""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Literal

from informer.testing._fake.deletion import FOREGROUND, ORPHAN, DeleteOptions, delete
from informer.testing._fake.documents import Document, finalizers_of, is_deleting, owners_of, with_metadata
from informer.testing._fake.kinds import DEFINITIONS, Kind
from informer.testing._fake.status import Failure
from informer.testing._fake.storage import Store, StoredChange, Table
from informer.testing._fake.writes import replace_as

OwnerState = Literal["present", "absent", "waiting", "unknown"]


def _awaits(obj: Document | None, finalizer: str) -> bool:
    return obj is not None and is_deleting(obj) and finalizer in finalizers_of(obj)


class GarbageCollector:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._objects: dict[str, tuple[Kind, Document]] = {}  # by UID
        self._dependents: dict[str, dict[str, None]] = {}  # an owner's UID -> an ordered set of UIDs
        self._unresolved: dict[str, None] = {}  # those with an owner whose kind is not served
        self._queue: deque[str] = deque()
        self._queued: set[str] = set()
        store.observers.append(self._observe)

    def step(self) -> bool:
        """Look at one object. False if none was waiting."""
        if not self._queue:
            return False
        uid = self._queue.popleft()
        self._queued.remove(uid)
        self._unresolved.pop(uid, None)
        if uid in self._objects:
            kind, obj = self._objects[uid]
            if _awaits(obj, ORPHAN):
                self._orphan_dependents(uid)
            elif _awaits(obj, FOREGROUND):
                if not any(self._blocks(dependent, uid) for dependent in self._dependents.get(uid, ())):
                    self._release(uid, FOREGROUND)
            elif owners_of(obj) and not is_deleting(obj):
                with contextlib.suppress(Failure):  # such as a namespace that may not be deleted
                    self._check_owners(kind, obj)
        return True

    def _observe(self, table: Table, change: StoredChange) -> None:
        if table.kind is DEFINITIONS:
            self._enqueue(*self._unresolved)
        if table.kind.table == "events":  # the real collector does not watch them
            return
        old, new = change.old, change.new
        uid = (new or old or {})["metadata"]["uid"]
        before, after = owners_of(old) if old else [], owners_of(new) if new else []
        if new is None:
            del self._objects[uid]
        else:
            self._objects[uid] = table.kind, new

        if new is None or (_awaits(new, FOREGROUND) and not _awaits(old, FOREGROUND)):
            self._enqueue(*self._dependents.get(uid, ()))
        if before != after:
            self._relink(uid, {owner["uid"] for owner in before}, {owner["uid"] for owner in after})
            self._enqueue(uid)
            # One that waited for this dependent may be free now.
            self._enqueue(*(owner["uid"] for owner in before if self._is_waiting(owner["uid"])))
        if _awaits(new, ORPHAN) or _awaits(new, FOREGROUND):
            self._enqueue(uid)

    def _relink(self, uid: str, before: set[str], after: set[str]) -> None:
        for owner in before - after:
            del self._dependents[owner][uid]
            if not self._dependents[owner]:
                del self._dependents[owner]
        for owner in after - before:
            self._dependents.setdefault(owner, {})[uid] = None

    def _enqueue(self, *uids: str) -> None:
        for uid in uids:
            if uid not in self._queued:
                self._queued.add(uid)
                self._queue.append(uid)

    def _is_waiting(self, uid: str) -> bool:
        return uid in self._objects and _awaits(self._objects[uid][1], FOREGROUND)

    def _blocks(self, dependent: str, owner: str) -> bool:
        references = owners_of(self._objects[dependent][1])
        return any(ref["uid"] == owner and ref.get("blockOwnerDeletion") for ref in references)

    def _state_of(self, reference: Document, dependent: Document) -> OwnerState:
        kind = self._store.resolve(reference["apiVersion"], reference["kind"])
        namespace = dependent["metadata"].get("namespace")
        if kind is None or (kind.namespaced and namespace is None):
            return "unknown"
        owner = self._store.find(kind, namespace, reference["name"])
        if owner is None or owner["metadata"]["uid"] != reference["uid"]:
            return "absent"
        return "waiting" if _awaits(owner, FOREGROUND) else "present"

    def _check_owners(self, kind: Kind, obj: Document) -> None:
        uid, references = obj["metadata"]["uid"], owners_of(obj)
        states = [self._state_of(reference, obj) for reference in references]
        if "unknown" in states:
            self._unresolved[uid] = None
        elif "present" in states:
            kept = [ref for ref, state in zip(references, states, strict=True) if state == "present"]
            self._patch(kind, obj, ownerReferences=kept)
        elif "waiting" in states and uid in self._dependents:
            if any(map(self._is_waiting, self._dependents[uid])):
                # Perhaps a cycle, in which each would wait for the next for ever.
                unblocked = [
                    {**ref, "blockOwnerDeletion": False} if ref.get("blockOwnerDeletion") else ref
                    for ref in references
                ]
                obj = self._patch(kind, obj, ownerReferences=unblocked)
            delete(self._store, kind, obj, DeleteOptions("Foreground"))
        else:
            own = finalizers_of(obj)
            policy = "Orphan" if ORPHAN in own else "Foreground" if FOREGROUND in own else "Background"
            delete(self._store, kind, obj, DeleteOptions(policy))

    def _orphan_dependents(self, uid: str) -> None:
        for dependent in list(self._dependents.get(uid, ())):
            kind, obj = self._objects[dependent]
            kept = [reference for reference in owners_of(obj) if reference["uid"] != uid]
            self._patch(kind, obj, ownerReferences=kept)
        self._release(uid, ORPHAN)

    def _release(self, uid: str, finalizer: str) -> None:
        kind, obj = self._objects[uid]
        kept = [name for name in finalizers_of(obj) if name != finalizer]
        self._patch(kind, obj, finalizers=kept)

    def _patch(self, kind: Kind, obj: Document, **metadata: object) -> Document:
        return replace_as("kube-controller-manager", self._store, kind, obj, with_metadata(obj, **metadata))
