"""Bodies for tests, and a handler that checks what it is told."""

import threading
import uuid

from informer import EventHandler, NotFound, Term, UnknownResource
from tests.support.waiting import eventually


def config_map(name, namespace="default", *, labels=None, data=None, **metadata):
    metadata = {"name": name, "namespace": namespace, **metadata, **({"labels": labels} if labels else {})}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data or {"n": "0"}}


def new_namespace(client):
    name = f"test-{uuid.uuid4().hex[:10]}"
    client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    return name


class Widgets:
    """A custom resource in a group of its own, so that tests can share a cluster."""

    def __init__(self, *, versions=("v1",), labels=None, scope="Namespaced"):
        self.group = f"g{uuid.uuid4().hex[:10]}.example.com"
        self.name = f"widgets.{self.group}"
        self.version = versions[0]
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        served = {"served": True, "schema": schema, "subresources": {"status": {}}}
        self.crd = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": self.name, "labels": labels or {}},
            "spec": {
                "group": self.group,
                "scope": scope,
                "names": {"plural": "widgets", "singular": "widget", "kind": "Widget"},
                "versions": [{"name": each, "storage": each == self.version, **served} for each in versions],
            },
        }

    def install(self, client):
        client.create(self.crd)

        def is_served():
            try:
                return client.list(self.name) is not None
            except (UnknownResource, NotFound):
                return False

        eventually(is_served)
        return self

    def body(self, name, namespace="default", *, spec=None, **metadata):
        return {
            "apiVersion": f"{self.group}/{self.version}",
            "kind": "Widget",
            "metadata": {"name": name, "namespace": namespace, **metadata},
            "spec": spec or {"size": 1},
        }


class Recorder(EventHandler):
    """Keeps what it is told, and notes in `faults` whatever breaks the order of add, updates, delete."""

    def __init__(self):
        self.deltas = []
        self.objects = {}
        self.faults = []
        self.replays = self.syncs = 0

    def on_replay(self):
        self.objects = {}
        self.replays += 1

    def on_synced(self):
        self.syncs += 1

    def on_delta(self, delta):
        obj = delta.object
        before = self.objects.get(obj.key)
        if delta.type == "ADDED":
            right = before is None
        elif delta.type == "MODIFIED":
            right = before is not None and before == delta.old and before.uid == obj.uid
        else:
            right = before is None if delta.cause == "replay" else before and before.uid == obj.uid
        if not right:
            self.faults.append((before, delta))
        if delta.type == "DELETED":
            self.objects.pop(obj.key, None)
        else:
            self.objects[obj.key] = obj
        self.deltas.append(delta)

    @property
    def story(self):
        return [(delta.type, delta.object.name, delta.cause) for delta in self.deltas]

    def wait_for(self, count):
        eventually(lambda: len(self.deltas) >= count)
        assert self.faults == []
        return self.story


class Gate:
    """A place at which a callback stays until the test opens it."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()

    def __call__(self, *args):
        self._reached.set()
        assert self._open.wait(120)

    def wait_until_reached(self):
        assert self._reached.wait(20)

    def open(self):
        self._open.set()


class ManualLeadership:
    """A Leadership that the test wins and loses."""

    def __init__(self):
        self.term = None
        self.callbacks = []

    def current(self):
        return self.term

    def subscribe(self, callback):
        self.callbacks.append(callback)
        return lambda: self.callbacks.remove(callback)

    def win(self):
        self._change(Term())

    def lose(self):
        self._change(None)

    def _change(self, term):
        if self.term is not None:
            self.term.end()
        self.term = term
        for callback in list(self.callbacks):
            callback(term)


def grant(client, namespace, account, group, resource, verbs):
    """Give a service account these rights in its own namespace."""
    rbac, name = "rbac.authorization.k8s.io", f"{account}-{resource}"
    common = {"apiVersion": f"{rbac}/v1", "metadata": {"name": name, "namespace": namespace}}
    rules = [{"apiGroups": [group], "resources": [resource], "verbs": verbs}]
    subjects = [{"kind": "ServiceAccount", "name": account, "namespace": namespace}]
    client.create({**common, "kind": "Role", "rules": rules})
    role = {"apiGroup": rbac, "kind": "Role", "name": name}
    client.create({**common, "kind": "RoleBinding", "roleRef": role, "subjects": subjects})
