"""Helpers for tests with several clusters."""

import json
from collections import defaultdict

from informer import EventHandler
from tests.support.objects import Recorder


def places(objects):
    return sorted(f"{obj.cluster}:{obj.name}" for obj in objects)


def versions(objects, cluster=None):
    """What identifies the state of each object. `cluster` names the objects of a client that has no name."""
    return sorted((cluster or obj.cluster, obj.key, obj.uid, obj.resource_version) for obj in objects)


class FleetRecorder(EventHandler):
    """Keeps a Recorder for each cluster, so that a delta under the wrong cluster is a fault."""

    def __init__(self):
        self.of = defaultdict(Recorder)

    def on_delta(self, delta):
        self.of[delta.object.cluster].on_delta(delta)

    @property
    def objects(self):
        recorders = list(self.of.copy().values())
        assert [fault for each in recorders for fault in each.faults] == []
        return [obj for each in recorders for obj in each.objects.copy().values()]


def write_kubeconfig(path, **servers):
    """Write a context for each name. Its value is a URL, or a pair of a URL and the user's settings."""
    config = {"apiVersion": "v1", "kind": "Config", "clusters": [], "users": [], "contexts": []}
    for name, value in servers.items():
        url, user = value if isinstance(value, tuple) else (value, {})
        config["clusters"].append({"name": name, "cluster": {"server": url}})
        config["users"].append({"name": name, "user": user})
        config["contexts"].append({"name": name, "context": {"cluster": name, "user": name}})
    path.write_text(json.dumps(config))
    return path
