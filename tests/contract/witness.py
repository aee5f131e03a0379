"""The model of the server, and a handler that judges what it is told against it."""

import contextlib
import threading
from collections import Counter

from informer import Cause, Delta, EventHandler, SyncError


def version(obj):
    return int(obj.resource_version)


def is_red(obj):
    return obj.labels["colour"] == "red"


class Model:
    """What the writes returned. Only the test's thread uses it."""

    def __init__(self):
        self.objects = {}
        self.clock = 0
        self.previous = {}  # of each version, the one that it replaced
        self.outdated_at = {}  # of each version, the clock when it was replaced or deleted
        self.latest_uid = {}
        self.relabelled_at = {}  # of each namespace that has ever joined or left, the clock when it last did

    def record(self, key, obj):
        self.clock += 1
        if old := self.objects.pop(key, None):
            self.outdated_at[version(old)] = self.clock
        if obj:
            self.objects[key], self.latest_uid[key] = obj, obj.uid
            self.previous[version(obj)] = old and version(old)


class Witness(EventHandler):
    def __init__(self, options, known=(), *, namespaces_join=False):
        self._namespaces_join = namespaces_join
        self.options = options
        self._hides = options["predicate"] is not None
        self.objects = {obj.key: obj for obj in known}
        self.terms = [] if options["replay"] else [[]]
        self.faults = []
        self.calls = 0
        self.unmerged = None  # a stream that began just after it, with the same filter, and never merges
        self._due = Counter()
        self.free = threading.Event()
        self.free.set()
        self.replaying = False
        self._in_call = threading.Lock()  # held for each call, so that an overlap shows

    def on_replay(self):
        self.calls += 1
        self.replaying = True
        self.objects = {}
        self.terms.append([])

    def on_synced(self):
        self.calls += 1
        self.replaying = False

    def on_delta(self, delta):
        self.calls += 1
        if not self._in_call.acquire(blocking=False):
            self.faults.append(("calls overlap", delta))
        self.free.wait()
        if self._namespaces_join and not self.replaying and (delta.type, delta.cause) == ("ADDED", "replay"):
            delta = Delta(delta.type, delta.object, delta.old, Cause.RELIST)  # no part of the term's replay
        before = self.objects.get(delta.object.key)
        if not self._follows(before, delta) or self.replaying != (delta.cause == "replay"):
            self.faults.append((before, delta))
        self.terms[-1].append(delta)
        if delta.type == "DELETED":
            self.objects.pop(delta.object.key, None)
        else:
            self.objects[delta.object.key] = delta.object
        self._in_call.release()

    def _follows(self, before, delta):
        obj = delta.object
        if delta.type == "ADDED":
            return before is None and delta.old is None
        if delta.type == "DELETED" and delta.cause == "replay":
            return not self.objects  # these come before the adds
        if before is None or before.uid != obj.uid or version(obj) < version(before):
            return False
        if delta.type == "DELETED":
            return True
        if self._hides and delta.cause != "resync" and delta.old.labels == obj.labels:
            return False
        joins = version(delta.old) >= version(before) if self._hides else delta.old == before
        return joins and (delta.old is obj if delta.cause == "resync" else version(obj) > version(delta.old))

    def agrees_with(self, objects):
        def essence(obj):  # the predicate hides all but a change of labels
            return (obj.uid, dict(obj.labels)) if self._hides else obj.resource_version

        right = {obj.key: essence(obj) for obj in filter(self.options["where"], objects)}
        return {key: essence(obj) for key, obj in self.objects.copy().items()} == right

    def judge_history(self, model, wins):
        """`wins` has the model's clock at each win that this handler may have heard of."""
        assert self.faults == []
        assert len(self.terms) <= (len(wins) if self.options["leader"] else 1)
        for number, deltas in enumerate(self.terms):
            replay = [delta for delta in deltas if delta.cause == "replay"]
            added = {delta.object.key: delta.object for delta in replay if delta.type == "ADDED"}
            assert not any(delta.type == "DELETED" and delta.object.key in added for delta in replay)
            if self.options["leader"] and self.options["catch_up"]:
                # A term may pass with no call, so this replay is of that win or of a later one.
                for obj in added.values():
                    assert model.outdated_at.get(version(obj), float("inf")) > wins[number], f"{obj} is stale"
            for delta in deltas:
                if (delta.type, delta.cause, self.options["max_backlog"]) == ("MODIFIED", "watch", None):
                    assert model.previous[version(delta.object)] == version(delta.old), f"a gap in {delta}"

    def lost_to_merging(self):
        """The adds and deletes that the unmerged stream has had, and this handler has not."""

        def count(deltas):
            return Counter((delta.type, delta.object.uid) for delta in deltas if delta.type != "MODIFIED")

        with contextlib.suppress(SyncError):
            while True:
                self._due += count([self.unmerged.get(0)])
        return self._due - count(list(self.terms[-1]))

    def missed_deletes(self, model):
        """What it was told of, in any term, that has gone with no successor and no word."""
        deltas = [delta for term in self.terms for delta in term]
        told = {delta.object.uid for delta in deltas if delta.type == "DELETED"}
        gone = {uid for key, uid in model.latest_uid.items() if key not in model.objects}
        # A standby is not told afterwards of what left the cache with its namespace.
        stayed = {delta.object.uid for delta in deltas if delta.object.namespace not in model.relabelled_at}
        return stayed & gone - told


class CatchUp:
    """Asks a cache to catch up, and notes what it holds at the first notice that it has."""

    def __init__(self, cache, request, model, selected):
        self.held = None
        self._cache, self._asked_at = cache, model.clock
        self._covers = lambda obj: (
            request.namespace in (None, obj.namespace) and request.cluster in (None, obj.cluster)
        )
        self._wanted = [obj for obj in model.objects.values() if selected(obj) and self._covers(obj)]
        self._is_done = cache.catch_up(request)
        cache.state_changes.add(self._look)
        self._look()

    def _look(self):
        if self.held is None and self._is_done():
            self.held = list(filter(self._covers, self._cache.store.snapshot()))

    def judge(self, model):
        for obj in self.held:
            assert model.outdated_at.get(version(obj), float("inf")) > self._asked_at, f"{obj} is stale"
        for obj in self._wanted:
            undisturbed = model.relabelled_at.get(obj.namespace, 0) <= self._asked_at
            assert obj in self.held or version(obj) in model.outdated_at or not undisturbed, f"no {obj}"
