"""Namespaces that are relabelled, deleted and made again. Two are selected whenever a check runs."""

from tests.chaos.subject import TENANT_KIND, TENANT_LABEL, versions

_TEMPLATE = {"spec": {"containers": [{"name": "app", "image": "app:1"}]}}


class Tenants:
    def __init__(self, cluster, random):
        self.names = [f"tenant-{letter}" for letter in "abcd"]
        self._cluster, self._client, self._random = cluster, cluster.client, random
        for name in self.names:
            self._make(name, selected=name in self.names[:2])

    def change(self):
        self._remake(self._random.choice(self.names))
        # The first always stays, so that the numbers of threads and sockets can be compared over a run.
        other = self._random.choice(self.names[1:])
        for name in self.names[1:]:
            self.select(name, name == other)
            for obj in self._client.list(TENANT_KIND, name)[:1]:
                self._client.patch(obj, {"metadata": {"annotations": {"n": str(self._random.random())}}})

    def select(self, name, selected):
        labels = TENANT_LABEL if selected else dict.fromkeys(TENANT_LABEL)
        self._client.patch(self._client.get("namespaces", name), {"metadata": {"labels": labels}})

    def right_view(self):
        selected = self._client.list("namespaces", label_selector=TENANT_LABEL)
        return versions(obj for each in selected for obj in self._client.list(TENANT_KIND, each.name))

    def _make(self, name, *, selected):
        metadata = {"name": name, "labels": TENANT_LABEL if selected else {}}
        self._client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        for number in range(3):
            metadata = {"name": f"template-{number}", "namespace": name}
            self._client.create(
                {"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": _TEMPLATE}
            )

    def _remake(self, name):
        """Does the namespace controller's work, as this control plane has none."""
        ending = self._client.delete(self._client.get("namespaces", name))
        for obj in self._client.list(TENANT_KIND, name):
            self._client.delete(obj)
        emptied = ending.to_dict() | {"spec": {"finalizers": []}}
        self._cluster._running.apiserver.endpoint.call("PUT", f"/api/v1/namespaces/{name}/finalize", emptied)
        self._make(name, selected=TENANT_LABEL.items() <= ending.labels.items())
