"""This library, with default options unless a part varies one."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.contenders.protocol import Contender, Tally, best, serve, timed
from informer import Client, Controller, Delta, Fleet, InformerFactory, LeaderElector, Object


class Ours(Contender):
    def connect(self, kubeconfig: str, kind: str) -> None:
        self.kubeconfig, self.kind = kubeconfig, kind
        self.client = Client.from_kubeconfig(kubeconfig)
        self.client.list(kind, "kube-public")

    def sync(
        self, count: int, namespace: str | list[str] | None = None, handlers: int = 1, **options: Any
    ) -> None:
        self.count = count
        self.factory = InformerFactory(self.client, **options)
        self.informer = self.factory.informer(self.kind, namespace=namespace)
        self.tallies = [Tally(count) for _ in range(handlers)]
        self.subscriptions = [self.informer.add_handler(tally) for tally in self.tallies]
        self.wait()

    def sync_crds(self, count: int, selector: str) -> None:
        self.factory = InformerFactory(self.client)
        kinds = self.factory.informer_set(crd_selector=selector)
        kinds.add_handler(self.tally(count))
        kinds.wait_for_sync()
        self.wait()

    def sync_fleet(self, count: int, contexts: list[str]) -> int:
        """Return the most threads that ran at once. That number can rise only when a thread starts."""
        counts, start = [0], threading.Thread.start

        def start_and_count(thread: threading.Thread) -> None:
            start(thread)
            counts.append(threading.active_count())

        with mock.patch.object(threading.Thread, "start", start_and_count):
            self.fleet = Fleet.from_kubeconfig(self.kubeconfig, contexts)
            self.fleet.informer(self.kind, namespace="tenant").add_handler(self.tally(count))
            self.wait()
        return max(counts)

    def scan(self) -> dict[str, float]:
        pods = self.informer
        next(iter(pods)).to_model()  # The first call imports the models.
        return {
            "labels": timed(lambda: pods.list(label_selector="tier=web")),
            "field": timed(lambda: [pod.at("spec.nodeName") for pod in pods]),
            "dict": timed(lambda: sum(1 for pod in pods if pod.to_dict())),
            "model": timed(lambda: sum(1 for pod in pods if pod.to_model())),
        }

    def compute(self, switch_interval: float) -> None:
        """From now on, keep another thread busy with pure Python."""

        def spin() -> None:
            while True:
                sum(number * number for number in range(1000))

        sys.setswitchinterval(switch_interval)
        threading.Thread(target=spin, daemon=True).start()

    def timed_sync(self, count: int, namespace: str) -> float:
        return timed(lambda: self.sync(count, namespace))

    def scan_one_field(self) -> float:
        return timed(lambda: sum(1 for pod in self.informer if pod.at("spec.nodeName"))) / self.count

    def read(self) -> dict[str, float]:
        """Seconds for each read."""
        pods = self.informer
        keys = random.Random(0).choices([pod.key for pod in pods], k=self.count)
        reads: dict[str, Callable[[], int]] = {
            "field": lambda: sum(1 for pod in pods if pod.at("spec.nodeName")),
            "random": lambda: sum(1 for key in keys if (pod := pods.get(key)) and pod.at("spec.nodeName")),
            "owners": lambda: sum(1 for pod in pods if pod.owner_references),
        }
        return {name: best(partial(timed, read)) / self.count for name, read in reads.items()}

    def expect_and_read(self, count: int) -> None:
        """Put in a handler that reads a field of each of the next `count` objects."""
        self.subscriptions.pop().cancel()
        tally, self.reading, self.reads = self.tally(count), 0.0, count

        def handle(delta: Delta) -> None:
            began = time.perf_counter()
            delta.object.at("spec.nodeName")
            self.reading += time.perf_counter() - began
            tally()

        self.informer.add_handler(handle, replay=False, max_backlog=None).wait_for_sync()

    def time_of_reads(self) -> float:
        self.wait()
        return self.reading / self.reads

    def look_up(self, rounds: int) -> list[dict[str, float]]:
        """Seconds for each result, with keys from all over, so that the CPU's caches cannot hide the size."""
        pods, rng = self.informer, random.Random(0)
        pods.add_index("node", "spec.nodeName")
        every_key, every_node = [pod.key for pod in pods], list(pods.index_values("node"))

        def one_round() -> dict[str, float]:
            # Fresh strings laid out in order of use, as a caller's own would be.
            keys = [key.encode().decode() for key in rng.choices(every_key, k=50_000)]
            nodes = rng.choices(every_node, k=5_000)
            found: list[int] = []
            by_index = timed(lambda: found.extend(len(pods.by_index("node", node)) for node in nodes))
            get = timed(lambda: sum(pods.get(key) is None for key in keys))
            return {"get": get / len(keys), "by_index": by_index / sum(found)}

        return [one_round() for _ in range(rounds)]

    def relist(self) -> None:
        # A list is at least as new as any earlier write, so its resourceVersion shows when it is done.
        marker = {"generateName": "marker-", "namespace": "default"}
        written = self.client.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": marker})
        self.informer.relist()
        while int(self.informer.status.resource_version or 0) < int(written.resource_version):
            time.sleep(0.02)

    def best_of(self, measure: str) -> float:
        return best(getattr(self, measure))

    def replay(self) -> float:
        tally, began = Tally(self.count), time.perf_counter()
        with self.informer.add_handler(tally):
            tally.wait()
            return time.perf_counter() - began

    def lead(self) -> float:
        """From standing for a free Lease until the last add."""
        tally, elector = Tally(self.count), LeaderElector(f"bench-{uuid.uuid4()}", client=self.client)
        with self.informer.add_handler(tally, leader=elector):
            began = time.perf_counter()
            with elector:
                tally.wait()
                return time.perf_counter() - began

    def reconcile(self) -> float:
        tally = Tally(self.count)

        class Counting(Controller):
            def reconcile(self, key: str, obj: Object | None) -> None:
                tally()

        began = time.perf_counter()
        with Counting(self.informer):
            tally.wait()
            return time.perf_counter() - began

    def reconcile_and_compute(self, workers: int, switch_interval: float) -> float:
        done = threading.Semaphore(0)

        class Computing(Controller):
            def reconcile(self, key: str, obj: Object | None) -> None:
                sum(number * number for number in range(20_000))
                done.release()

        sys.setswitchinterval(switch_interval)
        with Computing(self.informer, workers=workers):
            return timed(lambda: [done.acquire() for _ in range(self.count)])

    def hand_over(self) -> float:
        """From the leader's stop() until the standby leads."""
        name = f"bench-{uuid.uuid4()}"
        with contextlib.ExitStack() as stack:
            leader = stack.enter_context(LeaderElector(name, client=self.client))
            assert leader.wait_until_leader(30)
            standby = stack.enter_context(LeaderElector(name, client=Client.from_kubeconfig(self.kubeconfig)))
            while standby.leader is None:
                time.sleep(0.01)
            time.sleep(0.2)  # A real standby has long had its watch open.
            began = time.perf_counter()
            leader.stop()
            assert standby.wait_until_leader(30)
            return time.perf_counter() - began


if __name__ == "__main__":
    serve(Ours())
