"""A chaos run: faults strike a real control plane and the way to it, and the informer must stay right."""

import contextlib
import random
import statistics
import time
from collections import Counter, defaultdict

from tests.chaos.faults import PATIENCE, Faults
from tests.chaos.hail import NAMESPACES as HAIL_NAMESPACES
from tests.chaos.hail import Hail
from tests.chaos.one_informer_fails import create_marks
from tests.chaos.subject import (
    HAIL_KIND,
    INDEXES,
    KINDS,
    NAMESPACE,
    ODD_KIND,
    TENANT_KIND,
    Subject,
    is_red,
    states,
)
from tests.chaos.writers import Writers
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

# One kind comes from the server's watch cache. The other comes from etcd, where a compaction bites.
APISERVER_ARGS = ["--watch-cache-sizes=secrets#0"]

# What may be gained over a run. A leak of one thread, socket or cache for each fault is far more.
ALLOWED_GROWTH = {"resident KiB": 6000, "heap blocks": 6000, "threads": 1, "sockets and files": 4}


def right_views(objects):
    views = dict.fromkeys(("cache", "plain", "slow", "leader"), states(objects))
    views["red"] = states(filter(is_red, objects))
    for name, by in INDEXES.items():
        buckets = views[f"index {name}"] = defaultdict(dict)
        for obj in objects:
            buckets[str(by(obj))] |= states([obj])
    return views


def differences(right, found):
    return [
        f"{kind}, {name}, {key}: {view.get(key)}, but the server has {right[kind][name].get(key)}"
        for kind, views in found.items()
        for name, view in views.items()
        for key in view.keys() | right[kind][name].keys()
        if view.get(key) != right[kind][name].get(key)
    ]


class Run:
    def __init__(self, cluster, seed, modes=()):
        self.hail, self._modes = None, modes
        self.random = random.Random(seed)
        self.struck = Counter()
        self.samples = []
        self.slowest_check = 0
        self._cluster, self._seed = cluster, seed
        self._unchecked = []

    def __enter__(self):
        client = self._cluster.client
        client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
        create_marks(client)
        with contextlib.ExitStack() as stack:
            self._proxy = stack.enter_context(FaultProxy(self._cluster))
            if "dense" in self._modes:
                self.hail = Hail(client, self._proxy, random.Random(self._seed))
            self._subject = stack.enter_context(
                contextlib.closing(Subject(self._proxy.kubeconfig, self._cluster.kubeconfig, self._modes))
            )
            writers = Writers(client, self._seed, HAIL_NAMESPACES if self.hail else ())
            self.writers = stack.enter_context(contextlib.closing(writers))
            self._faults = Faults(self._cluster, self._proxy, self._subject, self.writers, self.random)
            self.check()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, error_type, *_):
        with self._cleanup:
            if error_type is None:
                self._subject.finish()

    def strike(self, fault):
        if self.hail:
            self.hail.fall()
        with self._quiet_namespaces_spared() if fault == "restore_etcd" else contextlib.nullcontext():
            self._strike(fault)

    @contextlib.contextmanager
    def _quiet_namespaces_spared(self):
        """A watch whose own objects lost nothing cannot always tell a restore: see docs/guarantees.md."""
        with self.writers.paused(self.writers.in_the_hail):
            self.check()
            yield
            self._proxy.forget_faults()
            eventually(lambda: self._subject.ask("all_watch"), PATIENCE)

    def _strike(self, fault):
        if fault == "failing_creates":
            self.check()  # the recovery from another fault would spoil its timings and counts
        self._unchecked.append(fault)
        getattr(self._faults, fault)()
        self.struck[fault] += 1
        self.writers.wait_for(2)
        self._proxy.requests.clear()
        if fault == "odd_objects":
            self.check()  # they came by the watch, and now they come in a list
            self._faults.list_odd_objects()
        if fault == "restore_etcd":
            self.check()  # before another fault's relist can hide that it went unnoticed
            self._subject.ask("restoring", False)
            self.check()

    def check(self):
        """With the writers held, the cache, its indexes and every handler must come to equal the server."""
        began = time.monotonic()
        if self.hail:
            self.hail.let_up()
        with self.writers.paused():
            while wrong := self._differences():
                assert time.monotonic() - began < PATIENCE, "\n".join(
                    [f"wrong after {self._unchecked}: {self._subject.ask('status')}", *wrong[:20]]
                )
                time.sleep(0.2)
            self.slowest_check = max(self.slowest_check, time.monotonic() - began)
            self.samples.append(figures := self._subject.ask("figures"))
        assert not figures["faults"], f"faults of order after {self._unchecked}: {figures['faults'][:20]}"
        # These come and go with the work: one for each informer with an index function, and two for the rest.
        assert figures["cache workers"] <= len(KINDS) + bool(self.hail) + 2
        assert figures["idle connections"] <= (150 if self.hail else 50)
        assert not figures["sweeps"]["violations"], (
            f"reconciles began on a stale cache after {self._unchecked}: {figures['sweeps']}"
        )
        self._unchecked.clear()
        if self.hail:
            self.hail.fall()

    def _differences(self):
        right = {kind: right_views(self._cluster.client.list(kind, NAMESPACE)) for kind in KINDS}
        if self.hail:
            everywhere = self._cluster.client.list(HAIL_KIND)
            right["hail"] = right_views([obj for obj in everywhere if obj.namespace in HAIL_NAMESPACES])
        right[ODD_KIND] = dict.fromkeys(("cache", "plain"), self._faults.odd.right_view())
        right[TENANT_KIND] = dict.fromkeys(("cache", "plain", "leader"), self._faults.tenants.right_view())
        found = self._subject.ask("views") | {TENANT_KIND: self._subject.ask("tenants")["views"]}
        return differences(right, found)

    def sweeps(self):
        """How much the check for stale caches has had to go by. With a zero here, it has proved nothing."""
        counts = self.samples[-1]["sweeps"]["counts"]
        names = "reconciles", "reconciles asked for during a failure", "failures of one informer"
        return {name: counts.get(name, 0) for name in names}

    def levels(self):
        """Each measure, typical of the second quarter of the run and of the last. The first is a warm-up."""
        quarter = max(len(self.samples) // 4, 1)
        parts = self.samples[quarter : 2 * quarter], self.samples[-quarter:]
        return {
            measure: [statistics.median_low(sample[measure] for sample in part) for part in parts]
            for measure in ALLOWED_GROWTH
        }

    def growth(self):
        return {
            measure: (early, late)
            for measure, (early, late) in self.levels().items()
            if late - early > ALLOWED_GROWTH[measure]
        }
