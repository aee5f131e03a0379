"""An operator that gives each ConfigMap three Secrets, with `ensure` and `prune`."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable

from benchmarks.contenders.protocol import Contender, serve
from informer import Client, Controller, InformerFactory, Object


class Counted(Controller):
    tally: Callable[[], object]


class Parts(Counted):
    def reconcile(self, key: str, obj: Object | None) -> None:
        assert obj is not None
        bodies = (
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": f"{obj.name}-{part}"},
                "stringData": obj["data"],
            }
            for part in "abc"
        )
        self.prune(obj, keep=[self.ensure(body, obj) for body in bodies])
        self.tally()


class Operator(Contender):
    controller: Counted

    def connect(self, kubeconfig: str, kind: str) -> None:
        self.client = Client.from_kubeconfig(kubeconfig)
        self.client.list(kind, "kube-public")

    def keep_children(self, namespace: str) -> None:
        factory = InformerFactory(self.client)
        self.owners, secrets = (
            factory.informer(kind, namespace=namespace) for kind in ("configmaps", "secrets")
        )
        self.controller = Parts(self.owners, name="parts", workers=4).owns(secrets)
        factory.wait_for_sync()

    def converge(self) -> None:
        self.count(len(self.owners))
        self.controller.start()
        self.controller.wait_idle(240)

    def again(self) -> None:
        done = self.count(len(self.owners))
        for owner in self.owners:
            self.controller.enqueue(owner)
        done.wait()

    def count(self, reconciles: int) -> threading.Event:
        """A Tally is for one thread, and there are four workers."""
        numbers, done = itertools.count(1), threading.Event()
        self.controller.tally = lambda: next(numbers) == reconciles and done.set()
        return done


if __name__ == "__main__":
    serve(Operator())
