"""kopf's in-memory index, holding whole objects as the others do. The index function is its handler."""

from __future__ import annotations

import asyncio
import logging
import threading
from typing import Any

import kopf

from benchmarks.contenders.protocol import Contender, login, serve, timed


class KopfIndex(Contender):
    def connect(self, kubeconfig: str, kind: str) -> None:
        logging.getLogger("kopf").setLevel(logging.ERROR)  # It warns that a thread gets no signals.
        self.kind = kind
        server, ca_path, token = login(kubeconfig)

        @kopf.on.login()
        async def log_in(**_: Any) -> kopf.ConnectionInfo:
            return kopf.ConnectionInfo(server=server, ca_path=ca_path, token=token)

    def sync(self, count: int, namespace: str | None) -> None:
        tally = self.tally(count)

        @kopf.index(self.kind, id="objects")
        async def objects(namespace: str, name: str, body: kopf.Body, **_: Any) -> dict[Any, Any]:
            tally()
            return {(namespace, name): dict(body)}

        @kopf.on.startup()
        async def keep(objects: kopf.Index[Any, Any], settings: kopf.OperatorSettings, **_: Any) -> None:
            settings.posting.enabled = False
            self.index = objects

        namespaces = [namespace] if namespace else []
        operator = kopf.operator(standalone=True, namespaces=namespaces, clusterwide=not namespaces)
        threading.Thread(target=asyncio.run, args=(operator,), daemon=True).start()
        self.wait()

    def scan(self) -> dict[str, float]:
        def pods() -> list[Any]:
            return [pod for store in self.index.values() for pod in store]

        return {
            "labels": timed(
                lambda: [pod for pod in pods() if pod["metadata"]["labels"].get("tier") == "web"]
            ),
            "field": timed(lambda: [pod["spec"]["nodeName"] for pod in pods()]),
            "dict": timed(lambda: sum(1 for pod in pods() if pod)),
        }


if __name__ == "__main__":
    serve(KopfIndex())
