"""The faults. Each returns once it has struck, which may be before the informer has got over it."""

import itertools
import shutil

from tests.chaos.failing_creates import fail_creates
from tests.chaos.odd_objects import OddObjects
from tests.chaos.one_informer_fails import fail_one_informer
from tests.chaos.subject import KINDS, NAMESPACE, ODD_KIND
from tests.chaos.sweeper import is_for_the_sweeper
from tests.chaos.tenants import Tenants
from tests.support.control_plane import restore_etcd, snapshot_etcd
from tests.support.waiting import eventually

HTML = "<html><head><title>Oops</title></head><body><h1>The upstream is unwell</h1></body></html>"
PATIENCE = 120  # several times the longest backoff

ONE_SIDED = ["sweepers_config_maps_fail", "sweepers_secrets_fail"]

# How often each comes in a long run. Those that restart the server cost seconds of CPU.
WEIGHTS = {
    "cut_connections": 4,
    "cut_in_mid_event": 4,
    "cut_in_mid_page": 4,
    "junk": 4,
    "html_page": 4,
    "too_many_requests": 3,
    "server_error": 4,
    "silent_watches": 3,
    "compaction": 3,
    "partition": 2,
    "resignation": 2,
    "odd_objects": 2,
    "tenants_change": 3,
    "tenants_change_in_an_outage": 2,
    "tenants_change_with_the_leader": 2,
    "tenant_forbidden": 1,
    "failing_creates": 2,
    **dict.fromkeys(ONE_SIDED, 4),
    "kill_api_server": 1,
    "restore_etcd": 1,
}


class Target:
    """Matches one kind's watches, pages or later pages. The proxy asks only while it has a fault to give."""

    def __init__(self, kind, what):
        self.kind, self.what, self.hits = kind, what, 0

    def __call__(self, request):
        right = request.is_watch == (self.what == "watch") and request.path.endswith(f"/{self.kind}")
        right = right and not is_for_the_sweeper(request)  # which has faults of its own
        hit = right and (self.what != "later page" or "continue" in request.query)
        self.hits += hit
        return hit


class Faults:
    def __init__(self, cluster, proxy, subject, writers, random):
        self._cluster, self._proxy, self._subject, self._writers = cluster, proxy, subject, writers
        self._random = random
        self.odd, self.tenants = OddObjects(cluster), Tenants(cluster, random)
        # After a long way back the server stays behind the informer's cursor. After a short one it passes it.
        self._versions_lost = itertools.cycle([300, 30, 0, 60])

    def cut_connections(self):
        self._proxy.cut()

    def cut_in_mid_event(self):
        target = self._target("watch")
        self._proxy.cut_next(self._random.randrange(1, 6000), target)
        self._provoke(target)
        self._writers.wait_for(4)

    def cut_in_mid_page(self):
        target = self._target("page", "later page")
        self._proxy.cut_next(self._random.randrange(1, 20_000), target)
        self._provoke(target)

    def junk(self):
        target = self._target()
        self._proxy.junk_next(target)
        self._provoke(target)

    def html_page(self):
        self._fail(self._random.choice([200, 403, 404, 502, 503]), body=HTML)

    def too_many_requests(self):
        self._fail(429, headers={"Retry-After": "1"})

    def server_error(self):
        self._fail(self._random.choice([500, 502, 503, 504]))

    def silent_watches(self):
        silenced = []

        def note(request):
            silenced.append(request)
            return request.path.endswith(KINDS)

        def some_are_silent():
            self._proxy.silence_watches(note)
            return any(each.path.endswith(KINDS) and not is_for_the_sweeper(each) for each in silenced)

        eventually(some_are_silent, PATIENCE)
        self._writers.wait_for(5)

    def compaction(self):
        self._proxy.refuse()
        self._writers.wait_for(3)
        self._cluster.compact()
        self._proxy.heal()

    def partition(self):
        self._proxy.partition()
        self._writers.wait_for(self._random.randrange(3, 50))  # the longer ones cost the leader its term
        self._proxy.heal()

    def resignation(self):
        self._subject.ask("resign")

    def tenants_change(self):
        self.tenants.change()

    def tenants_change_in_an_outage(self):
        self._proxy.refuse()
        self.tenants.change()
        self._proxy.heal()

    def tenants_change_with_the_leader(self):
        self._proxy.silence_watches()
        self.tenants.change()
        self.resignation()

    def tenant_forbidden(self):
        name = self.tenants.names[0]
        self.tenants.select(name, False)
        eventually(lambda: name not in self._subject.ask("tenants")["namespaces"], PATIENCE)
        self._proxy.fail_next(403, times=10**6, match=lambda request: f"/{name}/" in request.path)
        self.tenants.select(name, True)
        self.resignation()
        eventually(lambda: self._subject.ask("tenants")["skipped"] == [name], PATIENCE)
        self._proxy.forget_faults()

    def odd_objects(self):
        self.odd.replace()

    def list_odd_objects(self):
        target = Target(ODD_KIND, "page")
        self._subject.ask("relist", ODD_KIND)
        eventually(lambda: any(map(target, list(self._proxy.requests))), PATIENCE)

    def failing_creates(self):
        fail_creates(self._cluster, self._proxy, self._subject, self._random, PATIENCE)

    def sweepers_config_maps_fail(self):
        fail_one_informer("configmaps", self._cluster, self._proxy, self._subject, PATIENCE)

    def sweepers_secrets_fail(self):
        fail_one_informer("secrets", self._cluster, self._proxy, self._subject, PATIENCE)

    def kill_api_server(self):
        self._cluster.restart(kill=True)

    def restore_etcd(self):
        snapshot = snapshot_etcd(self._cluster)
        namespace = self._cluster.client.get("namespaces", NAMESPACE)
        for number in range(next(self._versions_lost)):
            self._cluster.client.patch(namespace, {"metadata": {"annotations": {"lost": str(number)}}})
        self._writers.wait_for(self._random.randrange(3, 20))
        self._subject.ask("restoring", True)
        restore_etcd(self._cluster, snapshot)
        shutil.rmtree(snapshot)

    def _target(self, *choices):
        what = self._random.choice(choices or ("watch", "watch", "page", "later page"))
        return Target(self._random.choice(KINDS), what)

    def _fail(self, status, **reply):
        target = self._target()
        self._proxy.fail_next(status, match=target, **reply)
        self._provoke(target)

    def _provoke(self, target):
        if target.what == "watch":
            self._proxy.cut()
        else:
            self._subject.ask("relist", target.kind)
        eventually(lambda: target.hits, PATIENCE)
