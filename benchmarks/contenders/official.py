"""kubernetes.informer.SharedInformer."""

from __future__ import annotations

from kubernetes import client, config
from kubernetes.informer import ADDED, MODIFIED, SharedInformer

from benchmarks.contenders.protocol import Contender, serve, timed


class Official(Contender):
    def connect(self, kubeconfig: str, kind: str) -> None:
        config.load_kube_config(kubeconfig)
        api, singular = client.CoreV1Api(), kind.removesuffix("s")
        self.list_all = getattr(api, f"list_{singular}_for_all_namespaces")
        self.list_in = getattr(api, f"list_namespaced_{singular}")
        self.list_all(limit=1)  # Loads the models.

    def sync(self, count: int, namespace: str | None = None) -> None:
        self.informer = SharedInformer(self.list_in if namespace else self.list_all, namespace=namespace)
        tally = self.tally(count)
        self.informer.add_event_handler(ADDED, tally)
        self.informer.add_event_handler(MODIFIED, tally)
        self.informer.start()
        self.wait()

    def scan(self) -> dict[str, float]:
        pods = self.informer.cache.list
        return {
            "labels": timed(lambda: [pod for pod in pods() if pod.metadata.labels.get("tier") == "web"]),
            "field": timed(lambda: [pod.spec.node_name for pod in pods()]),
            "dict": timed(lambda: sum(1 for pod in pods() if pod.to_dict())),
            "model": timed(lambda: sum(1 for pod in pods() if pod)),
        }


if __name__ == "__main__":
    serve(Official())
