"""The contract's model, played on a Fleet's set while clusters join and leave.

Both clusters of the fleet are the same server, so every object has a twin with an equal key, UID and
resourceVersion. The witnesses judge the deltas of "europe", which any mix-up with "asia" would disturb.
"""

import math
from types import SimpleNamespace

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import rule

from informer import EventHandler, Fleet, InformerFactory
from tests.contract import test_model
from tests.support.fleets import versions
from tests.support.waiting import eventually


def is_european(obj):
    return obj.cluster == "europe"


class EuropeanDeltas(EventHandler):
    def __init__(self, witness):
        self._witness = witness

    def on_replay(self):
        self._witness.on_replay()

    def on_synced(self):
        self._witness.on_synced()

    def on_delta(self, delta):
        if is_european(delta.object):
            self._witness.on_delta(delta)


class Europe:
    """Shows one cluster's share of a set as the Informer that the model expects."""

    def __init__(self, whole, resource):
        self._whole, self._cache, self.resource, self.add_index = (
            whole,
            whole._cache,
            resource,
            whole.add_index,
        )

    def __iter__(self):
        return filter(is_european, self._whole)

    def by_index(self, name, value):
        return list(filter(is_european, self._whole.by_index(name, value)))

    def index_values(self, name):
        return [value for value in self._whole.index_values(name) if self.by_index(name, value)]

    def add_handler(self, witness, **options):
        return self._whole.add_handler(EuropeanDeltas(witness), **options)

    def deltas(self, **options):
        stream = self._whole.deltas(**options)

        def get(timeout):
            while not is_european((delta := stream.get(timeout)).object):
                pass
            return delta

        return SimpleNamespace(get=get)

    def relist(self):
        for each in self._cache.scope.informers():
            each.relist()

    def wait_for_write(self, obj, timeout):
        eventually(lambda: obj in list(self), timeout)

    def wait_for_delete(self, obj, timeout):
        eventually(lambda: obj not in list(self), timeout)


class FleetContract(test_model.Contract):
    cluster_name = "europe"

    def __init__(self, cluster, proxy):
        super().__init__(cluster, proxy)
        self.factory = self.fleet = Fleet(page_size=2)
        self.writer = InformerFactory(cluster.client, name="europe")
        self.client = self.writer.client
        self.members_join = True

    def start_informer(self, selector, by_label):
        for name in ("europe", "asia"):
            self.fleet.add(name, self.proxy.client)
        self.whole = self.fleet.informer("configmaps", label_selector=selector, namespace=self.namespaces)
        resource = self.writer.informer("configmaps", namespace="default").resource
        return Europe(self.whole, resource)

    @rule(name=st.sampled_from(["europe", "europe", "asia"]), writes=test_model.writes)
    def cluster_joins_or_leaves(self, name, writes):
        if name in self.fleet:
            self.fleet.remove(name)
        else:
            self.fleet.add(name, self.proxy.client)
        if name == "europe":
            self.joined ^= set(self.namespaces)
            self.model.clock += 1
            self.model.relabelled_at |= dict.fromkeys(self.namespaces, self.model.clock)
        self.write(writes)

    def cut_connections(self):
        # A cluster that is cut off before its first list is skipped, and the model knows no skipping.
        eventually(lambda: {each.cluster for each in self.whole._cache.scope.origins()} == set(self.fleet))
        super().cut_connections()

    def settle_cache(self):
        european = super().settle_cache()
        right = versions(filter(self.matches, self.model.objects.values()), "asia") * ("asia" in self.fleet)
        eventually(lambda: versions(obj for obj in self.whole if not is_european(obj)) == right)
        return european

    def teardown(self):
        with self.writer:
            super().teardown()


@pytest.mark.timeout(0 if test_model.LONG else 600)
def test_the_contract_holds_while_clusters_join_and_leave(fake_cluster, monkeypatch):
    # The model knows no skipping, so a pause of the machine must not get a cluster skipped.
    for name in ("_FAILING_SECONDS", "_SILENT_SECONDS"):
        monkeypatch.setattr(f"informer._informers.members.{name}", math.inf)
    test_model.play(FleetContract, fake_cluster, monkeypatch, examples=10)
