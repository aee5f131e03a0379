"""Async clients that create ConfigMaps: ours and two peers. A process imports only the one that it uses."""

from __future__ import annotations

import asyncio
import threading
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.contenders.protocol import Contender, serve

Create = Callable[[str], Awaitable[object]]
_DATA = {"colour": "blue"}


def _body(name: str) -> dict[str, Any]:
    metadata = {"name": name, "namespace": "kube-public"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": _DATA}


async def ours(kubeconfig: str) -> Create:
    from informer import Client

    client = Client.from_kubeconfig(kubeconfig)
    return lambda name: client.create_async(_body(name))


async def lightkube(kubeconfig: str) -> Create:
    from lightkube import AsyncClient, KubeConfig
    from lightkube.models.meta_v1 import ObjectMeta
    from lightkube.resources.core_v1 import ConfigMap

    client = AsyncClient(KubeConfig.from_file(kubeconfig))
    return lambda name: client.create(
        ConfigMap(metadata=ObjectMeta(name=name, namespace="kube-public"), data=_DATA)
    )


async def kubernetes_asyncio(kubeconfig: str) -> Create:
    from kubernetes_asyncio import client, config

    api = client.CoreV1Api(await config.new_client_from_config(kubeconfig))
    return lambda name: api.create_namespaced_config_map("kube-public", _body(name))


class Writer(Contender):
    def connect(self, kubeconfig: str, kind: str) -> None:
        """`kind` names the client."""
        self.run = asyncio.Runner().run
        self.create = self.run(globals()[kind](kubeconfig))
        self.one_by_one(3)

    def one_by_one(self, count: int) -> None:
        async def write() -> None:
            for _ in range(count):
                await self.create(uuid.uuid4().hex)

        self.run(write())

    def all_at_once(self, count: int) -> dict[str, float]:
        threads = [threading.active_count()]

        async def write() -> None:
            await self.create(uuid.uuid4().hex)
            threads.append(threading.active_count())

        async def write_all() -> None:
            await asyncio.gather(*(write() for _ in range(count)))

        began = time.perf_counter()
        self.run(write_all())
        return {"seconds": time.perf_counter() - began, "threads": max(threads)}


if __name__ == "__main__":
    serve(Writer())
