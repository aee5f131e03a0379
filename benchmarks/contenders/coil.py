"""cloudcoil's asynchronous informer."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

from cloudcoil.caching import Cache
from cloudcoil.client import Config
from cloudcoil.models.kubernetes.core.v1 import Pod, Secret
from cloudcoil.resources import get_dynamic_resource

from benchmarks.contenders.protocol import Contender, serve, timed
from benchmarks.data import GROUP


class Coil(Contender):
    def connect(self, kubeconfig: str, kind: str) -> None:
        widget = get_dynamic_resource("Widget", f"{GROUP}/v1")
        self.model = {"pods": Pod, "secrets": Secret, "widgets": widget}[kind]
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        cache = Cache(resources=[self.model], max_items_per_resource=0, wait_for_sync=False)
        self.config = Config(kubeconfig, cache=cache)

        async def warm_up() -> None:
            client = await self.config.async_client_for(self.model, cached=False)
            await client.list(all_namespaces=True, limit=1)

        self._run(warm_up())

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def sync(self, count: int, namespace: str | None = None) -> None:
        tally = self.tally(count)

        async def handle(*_: object) -> None:
            tally()

        async def start() -> None:
            self.config.cache.namespaces = [namespace] if namespace else None
            self.informer = self.config.cache.get_informer(self.model)
            self.informer.on_add(handle)
            self.informer.on_update(handle)
            await self.config.cache.async_start()

        self._run(start())
        self.wait()

    def scan(self) -> dict[str, float]:
        pods = self.informer.list
        return {
            "labels": timed(lambda: pods(label_selector="tier=web")),
            "field": timed(lambda: [pod.spec.node_name for pod in pods()]),
            "dict": timed(lambda: sum(1 for p in pods() if p.model_dump(by_alias=True, exclude_none=True))),
            "model": timed(lambda: sum(1 for pod in pods() if pod)),
        }


if __name__ == "__main__":
    serve(Coil())
