"""An operator that reads the Secret which each ConfigMap names, with `references` and `fetch`."""

from __future__ import annotations

from benchmarks.contenders.children import Counted, Operator
from benchmarks.contenders.protocol import serve
from informer import Informer, InformerFactory, Object


class Readers(Counted):
    secrets: Informer

    def reconcile(self, key: str, obj: Object | None) -> None:
        assert obj is not None
        secret = self.secrets.fetch(obj["data"]["secret"], obj.namespace)
        assert secret is not None
        assert secret["data"]["key"]
        self.tally()


class Follower(Operator):
    def follow_secrets(self, metadata_only: bool) -> None:
        factory = InformerFactory(self.client)
        self.owners = factory.informer("configmaps", label_selector="uses=secret")
        readers = Readers(self.owners, workers=4)
        readers.secrets = factory.informer("secrets", metadata_only=metadata_only)
        self.controller = readers.references(readers.secrets, "data.secret")
        factory.wait_for_sync()


if __name__ == "__main__":
    serve(Follower())
