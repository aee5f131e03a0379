"""Replicas as processes on a real server, each behind a proxy of its own, while objects churn."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

from informer import InformerError
from informer._leaderelection.shard_leases import shard_of
from tests.support.objects import config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

FAULTS = ["kill", "freeze", "partition", "wake_into_a_partition", "restart_the_server", "replace"]
TIMINGS = {"lease_duration": 4, "renew_deadline": 3, "retry_period": 0.5}
PATIENCE = 120
_OBJECTS, _SHARDS = 40, 10


class Process:
    def __init__(self, fleet, identity, count, library):
        self.identity, self.count, self.calls = identity, count, []
        self.proxy = fleet.enter_context(FaultProxy(fleet.cluster))
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env["PYTHONPATH"] = str(library or Path(__file__).parents[2])
        arguments = self.proxy.kubeconfig, fleet.namespace, identity, str(count), json.dumps(fleet.timings)
        command = [sys.executable, "-P", Path(__file__).with_name("process.py"), *arguments]
        path = fleet.folder / identity
        with path.open("w") as diary:
            self.popen = fleet.enter_context(subprocess.Popen(command, env=env, stdout=diary))
        fleet.callback(self.popen.kill)
        self._diary, self._rest = fleet.enter_context(path.open()), ""

    def read(self):
        *lines, self._rest = (self._rest + self._diary.read()).split("\n")
        self.calls += map(json.loads, lines)
        return self.calls

    def keys_since(self, moment):
        recent = itertools.takewhile(lambda call: call[2] > moment, reversed(self.read()))
        return {key for key, term, *_ in recent if term}

    def wait_until_standing(self):
        eventually(
            lambda: any(each.path.endswith("/leases/copier") for each in self.proxy.requests), PATIENCE
        )

    def stop(self):
        self.popen.terminate()
        assert self.popen.wait(PATIENCE) == 0


class Fleet(contextlib.ExitStack):
    def __init__(self, cluster, namespace, seed, timings=TIMINGS):
        super().__init__()
        self.cluster, self.namespace, self.timings, self.random = (
            cluster,
            namespace,
            timings,
            random.Random(seed),
        )
        self.running, self.everyone = [], []
        self._churning, self._done = threading.Lock(), threading.Event()
        self._strikes = 0

    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        for number in range(_OBJECTS):
            self._create(number)
        writer = threading.Thread(target=self._churn, args=(random.Random(self.random.random()),))
        writer.start()
        self.callback(writer.join)
        self.callback(self._done.set)
        return self

    def _create(self, number):
        body = config_map(f"map-{number}", self.namespace, labels={"copy": "yes"}, data={"wanted": "new"})
        self.cluster.client.create(body)

    def _churn(self, choose):
        client = self.cluster.client
        while not self._done.wait(0.1):
            number = choose.randrange(_OBJECTS)
            obj = config_map(f"map-{number}", self.namespace)
            with self._churning:
                with contextlib.suppress(InformerError):  # the server is down at times
                    client.patch(obj, {"data": {"wanted": str(choose.random())}})
                    if choose.random() < 0.1:
                        client.delete(obj)
                with contextlib.suppress(InformerError):
                    self._create(number)

    def start(self, replicas, count=_SHARDS, library=None):
        started = [
            Process(self, f"replica-{len(self.everyone) + n}", count, library) for n in range(replicas)
        ]
        self.running += started
        self.everyone += started
        return started

    def stop(self, process):
        self.running.remove(process)
        process.stop()

    def _objects(self):
        return self.cluster.client.list("configmaps", self.namespace, label_selector="copy")

    def wait_for_work_on_every_key(self, among):
        """Also on those that one which is not `among` them had."""
        since = time.monotonic()

        def missing():
            worked_on = {key for each in among for key in each.keys_since(since)}
            return {obj.key for obj in self._objects()} - worked_on

        eventually(lambda: time.sleep(0.2) or not missing(), PATIENCE)

    def strike(self, fault):
        self._strikes += 1
        since = time.monotonic()
        victim = self.random.choice(
            eventually(lambda: [e for e in self.running if e.keys_since(since)], PATIENCE)
        )
        others = [each for each in self.running if each is not victim]
        if fault == "restart_the_server":
            self.cluster.restart(kill=self.random.random() < 0.5)
        elif fault in ("kill", "replace"):
            self.running.remove(victim)
            victim.popen.kill() if fault == "kill" else victim.stop()
            self.start(1)
        else:
            if fault != "partition":
                victim.popen.send_signal(signal.SIGSTOP)
            if fault != "freeze":
                victim.proxy.partition()
            self.wait_for_work_on_every_key(others)
            victim.popen.send_signal(signal.SIGCONT)
            self.wait_for_work_on_every_key(others if fault != "freeze" else self.running)
            victim.proxy.heal()

    def holders(self):
        leases = self.cluster.client.list("leases", self.namespace)
        names = {f"copier-shard-{number}" for number in range(self.running[0].count)}
        return Counter(each.at("spec.holderIdentity") for each in leases if each.name in names)

    def check(self):
        """Returns how many Terms there have been."""

        def is_even():
            holders = self.holders()
            shares = [holders[each.identity] for each in self.running]
            return sum(shares) == self.running[0].count and max(shares) - min(shares) <= 1

        if self.running[0].count != "released":
            eventually(lambda: time.sleep(0.2) or is_even(), PATIENCE)
        with self._churning:
            eventually(
                lambda: all(e.at("data.done") == e.at("data.wanted") for e in self._objects()), PATIENCE
            )
        return self._check_terms()

    def _check_terms(self):
        spans = defaultdict(list)
        for process in self.everyone:
            calls = process.read()
            # A Term can end between the start of a call and its first line, but only once for each worker.
            assert sum(not term for _, term, *_ in calls) <= 2 * self._strikes, "calls began outside a Term"
            for key, term, before, after in calls:
                if term:
                    shard = None if process.count == "released" else shard_of(key, process.count, "key")
                    spans[process.identity, term, process.count, shard].append((before, after))
        # For each Term, a time by which it had begun, and one at which it was not yet over.
        bounds = {term: (min(a for _, a in calls), max(b for b, _ in calls)) for term, calls in spans.items()}
        for (one, (began, last)), (other, (other_began, other_last)) in itertools.combinations(
            bounds.items(), 2
        ):
            if one[2] != other[2] or one[3] == other[3]:  # another layout, or the same shard
                assert last < other_began or other_last < began, f"{one} and {other} overlap"
        return len(bounds)


def roll_from_the_released_elector_and_back(cluster, namespace, released, *, replicas, counts):
    """Replace the replicas one by one: with Shards of each count in turn, and then with the release again."""
    # No Lease expires within PATIENCE, so each step also shows that the Lease was released.
    timings = {"lease_duration": 2 * PATIENCE, "renew_deadline": PATIENCE, "retry_period": 0.5}
    with Fleet(cluster, namespace, 1, timings) as fleet:
        fleet.start(replicas, "released", released)
        for count, library in [*((count, None) for count in counts), ("released", released)]:
            fleet.wait_for_work_on_every_key(fleet.running)
            for old in list(fleet.running):
                (new,) = fleet.start(1, count, library)
                old.wait_until_standing()
                new.wait_until_standing()
                fleet.stop(old)
            fleet.wait_for_work_on_every_key(fleet.running)
            fleet.check()
