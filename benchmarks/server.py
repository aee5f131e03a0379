"""The real API server, and the objects in it. Each kind is loaded once, when first needed."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import urllib3

from benchmarks import data
from benchmarks.contenders.protocol import login
from benchmarks.progress import say
from benchmarks.sizes import Sizes
from informer.testing import ControlPlane

_WRITERS = 8
FLAGS = ["--enable-priority-and-fairness=false"]


class Server:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.cluster = ControlPlane(controller_manager=False, apiserver_args=FLAGS).start()
        _, ca_file, token = login(str(self.cluster.kubeconfig))
        self.pool = urllib3.PoolManager(maxsize=_WRITERS, ca_certs=ca_file, timeout=120)
        self.authorization = {"Authorization": f"Bearer {token}"}
        for name in data.NAMESPACES:
            self.send("POST", "/api/v1/namespaces", {"metadata": {"name": name}})

    def close(self) -> None:
        self.pool.clear()
        self.cluster.stop()

    def send(self, method: str, path: str, body: Any = None) -> bytes:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self.pool.request(
            method,
            self.cluster.url + path,
            body=None if body is None else msgspec.json.encode(body),
            headers=self.authorization | {"Content-Type": kind},
        )
        if response.status >= 400:
            raise RuntimeError(f"{method} {path} gave {response.status}: {response.data[:500]!r}")
        return response.data

    def requests_about(self, plurals: Collection[str]) -> int:
        """How many requests about these kinds the server has answered so far, except lists and watches."""
        total = 0
        metrics = self.send("GET", "/metrics").decode()
        for text, count in re.findall(r"^apiserver_request_total\{(.*)\} (\S+)$", metrics, re.MULTILINE):
            labels = dict(re.findall(r'(\w+)="([^"]*)"', text))
            if labels["resource"] in plurals and labels["verb"] not in ("LIST", "WATCH"):
                total += int(float(count))
        return total

    def fill(self, what: str, count: int, create: Callable[[int], object]) -> None:
        with ThreadPoolExecutor(_WRITERS) as writers:
            for done, _ in enumerate(writers.map(create, range(count)), 1):
                if done % 2000 == 0 or done == count:
                    say(f"  loaded {done:,} of {count:,} {what}")

    def _create(self, prefix: str, plural: str, body: data.Json, manager: str) -> str:
        path = f"{prefix}/namespaces/{body['metadata']['namespace']}/{plural}"
        self.send("POST", f"{path}?fieldManager={manager}&fieldValidation=Ignore", body)
        return f"{path}/{body['metadata']['name']}"

    @functools.cached_property
    def pods(self) -> list[data.Json]:
        """The Pods as the server gives them, with its defaults and its own managedFields."""

        def create(number: int) -> None:
            body, status = data.pod(number, self._sizes.pods)
            path = self._create("/api/v1", "pods", body, "kube-controller-manager")
            self.send(
                "PATCH", f"{path}/status?fieldManager=kubelet&fieldValidation=Ignore", {"status": status}
            )

        self.fill("Pods", self._sizes.pods, create)
        items: list[data.Json] = msgspec.json.decode(self.send("GET", "/api/v1/pods"))["items"]
        return items

    @functools.cached_property
    def few_pods(self) -> list[str]:
        """The names of the Pods in the first namespace: a tenth of all."""
        return [p["metadata"]["name"] for p in self.pods if p["metadata"]["namespace"] == data.NAMESPACES[0]]

    def load_secrets(self, count: int) -> None:
        self.fill(
            "Secrets",
            count,
            lambda n: self._create("/api/v1", "secrets", data.secret(n), "helm"),
        )

    def load_widgets(self) -> None:
        self.install([data.crd("Widget")])
        prefix = f"/apis/{data.GROUP}/v1"
        self.fill(
            "Widgets", self._sizes.others, lambda n: self._create(prefix, "widgets", data.widget(n), "helm")
        )

    def install(self, crds: list[data.Json]) -> None:
        """Return once each is served."""
        home = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self.fill("CRDs", len(crds), lambda number: self.send("POST", home, crds[number]))
        deadline = time.monotonic() + 120
        for crd in crds:
            # resourceVersion=0 is refused until the server's own cache of the kind is ready.
            path = f"/apis/{crd['spec']['group']}/v1/{crd['spec']['names']['plural']}?resourceVersion=0"
            url = self.cluster.url + path
            while self.pool.request("GET", url, headers=self.authorization, retries=False).status != 200:
                if time.monotonic() > deadline:
                    raise RuntimeError(f"{crd['metadata']['name']} was never served")
                time.sleep(0.01)
