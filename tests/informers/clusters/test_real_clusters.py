"""One fleet of two real control planes and three fakes, with faults while objects keep changing."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from informer import ApiError, Controller, Fleet, Unreachable
from tests.support.fleets import FleetRecorder, versions
from tests.support.kinds import Account, own_label
from tests.support.objects import config_map
from tests.support.waiting import eventually


class Writer:
    """Creates, changes and deletes ConfigMaps that have the same keys in every cluster."""

    def __init__(self, clusters, label):
        self.clusters, self.label = clusters, label
        self.prefix = next(iter(label.values()))
        self._numbers = itertools.count()

    def write_everywhere(self):
        number = next(self._numbers)
        body = config_map(f"{self.prefix}-{number % 4}", labels=self.label, data={"n": str(number % 3)})
        for cluster in self.clusters.values():
            with contextlib.suppress(ApiError, Unreachable):  # The cluster may be down.
                if number % 7 == 6:
                    cluster.client.delete(body)
                else:
                    cluster.client.apply(body, field_manager="writer")

    @contextlib.contextmanager
    def writing(self):
        def keep_writing():
            while not done.wait(0.02):
                self.write_everywhere()

        done = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            self.write_everywhere()
            writes = thread.submit(keep_writing)
            try:
                yield
            finally:
                done.set()
            writes.result()
        self.write_everywhere()


def test_the_cache_an_index_a_handler_and_the_controllers_follow_the_servers(
    real_cluster, own_cluster, new_cluster, monkeypatch
):
    monkeypatch.setattr("informer._runtime.retry.Backoff.next", lambda self: 0.2)
    monkeypatch.setattr("informer._informers.members._FAILING_SECONDS", 0.5)
    restarted, account, label = own_cluster(), Account(real_cluster), own_label()
    down, removed, late = new_cluster(), new_cluster(), new_cluster()
    clusters = {
        "forbidden": real_cluster,
        "restarted": restarted,
        "down": down,
        "removed": removed,
        "late": late,
    }
    writer, seen, reconciled = Writer(clusters, label), FleetRecorder(), {}

    class Copier(Controller):
        def reconcile(self, key, obj):
            reconciled[self.informer.cluster][key] = obj

    @contextlib.contextmanager
    def controller_for(informer):
        reconciled[informer.cluster] = {}
        with Copier(informer):
            yield
        del reconciled[informer.cluster]

    def check(*names):
        def on_servers(wanted=lambda obj: True):
            lists = {
                name: clusters[name].client.list("configmaps", "default", label_selector=label)
                for name in names
            }
            return sorted(each for name in names for each in versions(filter(wanted, lists[name]), name))

        def known_to_controllers():
            return [obj for each in reconciled.copy().values() for obj in each.copy().values() if obj]

        assert on_servers()
        for view in (maps.list, lambda: seen.objects, known_to_controllers):
            eventually(lambda view=view: versions(view()) == on_servers(), timeout=90)
        for value in "012":
            assert versions(maps.by_index("n", value)) == on_servers(lambda o, n=value: o["data"]["n"] == n)
        eventually(lambda: set(reconciled) == set(names) and set(maps.skipped) == set(fleet) - set(names))

    down.proxy.refuse()
    with Fleet() as fleet:
        with writer.writing():
            fleet.add("down", down.proxy.client)
            fleet.add("forbidden", account.client)
            fleet.add("restarted", restarted.client)
            fleet.add("removed", removed.client)
            maps = fleet.informer("configmaps", namespace="default", label_selector=label)
            maps.add_index("n", "data.n")
            maps.add_handler(seen)
            maps.for_each(controller_for)
            eventually(lambda: 'Grant this account "list"' in maps.skipped.get("forbidden", ""))
        check("restarted", "removed")

        with writer.writing():
            restarted.stop_apiserver(kill=True)
            fleet.remove("removed")
            fleet.add("late", late.client)
            down.proxy.heal()
            binding = account.grant("configmaps", "default")
            eventually(lambda: set(maps.skipped) == {"restarted"})
            assert any(obj.cluster == "restarted" for obj in maps) and "restarted" in reconciled
            restarted.start_apiserver()
        check("forbidden", "restarted", "down", "late")

        with writer.writing():
            real_cluster.client.delete(binding)
            eventually(lambda: not account.may("list", "configmaps", "default"))
            fleet["forbidden"].informer("configmaps", namespace="default", label_selector=label).relist()
            eventually(lambda: "forbidden" in maps.skipped)
            fleet.remove("restarted")
            fleet.add("removed", removed.client)
            account.grant("configmaps", "default")
        check("forbidden", "down", "late", "removed")

    assert reconciled == {}
