"""One replica of a sharded controller."""

from __future__ import annotations

import threading
import time
from typing import Any

from benchmarks.contenders.ours import Ours
from benchmarks.contenders.protocol import serve
from informer import Controller, InformerFactory, Object, Shards, Term


class Replica(Ours):
    def join(self, name: str, namespace: str, count: int, workers: int, resync: float | None = None) -> None:
        self.shards = shards = Shards(name, count=count, namespace=namespace, client=self.client)
        self.informer = InformerFactory(self.client).informer(self.kind, namespace=namespace)
        self.informer.wait_for_sync()
        self.work, self.last_call = "", 0.0
        self.calls: dict[
            Term, dict[str, list[float]]
        ] = {}  # each key's first call in a Term, its last, its pause
        replica = self

        class Timed(Controller):
            def reconcile(self, key: str, obj: Object | None) -> None:
                replica.reconcile_one(key)

        self.controller = Timed(self.informer, leader=shards, workers=workers, resync=resync)
        self.controller.start()
        shards.start()

    def reconcile_one(self, key: str) -> None:
        now = time.monotonic()
        if self.work == "wait":
            time.sleep(0.02)
        elif self.work == "compute":
            sum(number * number for number in range(60_000))
        elif (term := self.shards.term_of(key)) is not None:
            times = self.calls.setdefault(term, {}).setdefault(key, [now, now, 0])
            times[1:] = now, max(times[2], now - times[1])
        self.last_call = time.monotonic()

    def held(self) -> int:
        return len(self.shards.held)

    def settle(self) -> None:
        self.controller.wait_idle()

    def begin(self, work: str, at: float) -> None:
        """All replicas are given the same moment, so that none has a head start."""
        self.work, self.last_call = work, at
        own = [obj.key for obj in self.informer if self.shards.term_of(obj)]
        threading.Timer(at - time.monotonic(), lambda: list(map(self.controller.enqueue, own))).start()

    def end(self) -> float:
        """When its last reconcile ended. All processes share the monotonic clock."""
        while time.monotonic() - self.last_call < 0.3:  # wait_idle would list every object meanwhile
            time.sleep(0.1)
        self.controller.wait_idle()
        self.work = ""
        return self.last_call

    def forget_pauses(self) -> None:
        for keys in list(self.calls.values()):
            for times in list(keys.values()):
                times[2] = 0

    def spells(self) -> list[Any]:
        """For each key and Term: the key, its shard, its first call, its last, and its longest pause."""
        return [
            [key, self.shards.shard_of(key), *times]
            for keys in list(self.calls.values())
            for key, times in list(keys.items())
        ]

    def leave(self) -> None:
        self.shards.stop()


if __name__ == "__main__":
    serve(Replica())
