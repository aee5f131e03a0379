"""A cluster that is down, silent or refuses its login is skipped, and holds up no other."""

import json
import sys

import psutil
import pytest

from informer import ConfigError, Controller, Fleet, InformerFactory, SyncError, Unreachable
from tests.support.fleets import FleetRecorder, places, write_kubeconfig
from tests.support.objects import ManualLeadership, config_map
from tests.support.waiting import eventually


def reading(informer, seconds, clock):
    """Move the clock on, and return the clusters that are skipped."""
    clock.advance(seconds)
    return set(informer.skipped)


def test_a_cluster_that_is_down_delays_neither_the_sync_nor_an_event(frozen_clock, fleet, join):
    # The library's clock stands still, so anything that waited for a timeout or a retry would never happen.
    join("asia", "a").proxy.refuse()
    europe = join("europe", "a")
    maps = fleet.informer("configmaps", namespace="default")
    maps.add_handler(seen := FleetRecorder())
    europe.client.create(config_map("b"))

    eventually(lambda: places(seen.objects) == ["europe:a", "europe:b"])
    assert list(maps.skipped) == ["asia"]


def test_silent_clusters_delay_no_event_of_another(frozen_clock, fleet, join, new_cluster):
    europe, asia, africa = join("europe"), join("asia", "a"), new_cluster("a")
    maps = fleet.informer("configmaps", namespace="default")
    maps.add_handler(seen := FleetRecorder()).wait_for_sync()
    asia.proxy.partition()
    africa.proxy.partition()
    fleet.add("africa", africa.proxy.client)
    eventually(lambda: africa.proxy.requests)

    europe.client.create(config_map("b"))
    join("america", "c")

    eventually(lambda: places(seen.objects) == ["america:c", "asia:a", "europe:b"])
    # The first request to africa is still unanswered, so the events have not waited for it to time out.
    assert (len(africa.proxy.requests), africa.proxy.statuses) == (1, [])
    africa.proxy.heal()
    eventually(lambda: "africa:a" in places(seen.objects))


def test_a_cluster_that_is_added_after_the_sync_is_skipped_until_it_is_listed(
    frozen_clock, fleet, join, new_cluster
):
    join("europe", "a")
    maps, asia = fleet.informer("configmaps", namespace="default"), new_cluster("a")
    maps.wait_for_sync()
    asia.proxy.partition()

    fleet.add("asia", asia.proxy.client)

    assert (places(maps), maps.skipped) == (["europe:a"], {"asia": "it has not been listed yet"})
    asia.proxy.heal()
    eventually(lambda: not maps.skipped)
    assert places(maps) == ["asia:a", "europe:a"]


def test_the_first_sync_gives_up_on_a_silent_cluster_and_for_each_never_waits_for_it(clock, fleet, join):
    join("asia", "a").proxy.partition()
    join("europe", "a")
    maps, started = fleet.informer("configmaps", namespace="default"), []
    maps.for_each(lambda informer: started.append(informer.cluster))
    eventually(lambda: started == ["europe"])

    clock.advance(20)

    assert places(maps) == ["europe:a"]
    assert list(maps.skipped) == ["asia"]


@pytest.mark.usefixtures("_short_backoffs")
@pytest.mark.parametrize("options", [{"namespace": "default"}, {"namespace_selector": "!nothing"}])
def test_a_set_whose_clusters_are_all_down_has_not_synced_and_says_why(fleet, join, options):
    clusters = [join("europe", "a"), join("asia", "a")]
    for each in clusters:
        each.proxy.refuse()
    maps = fleet.informer("configmaps", field_selector="metadata.name=a", **options)
    eventually(lambda: len(maps.skipped) == 2)

    with pytest.raises(SyncError, match=r'cluster "europe": .*127\.0\.0\.1.*; cluster "asia": '):
        maps.wait_for_sync(0)
    clusters[1].proxy.heal()
    assert places(maps) == ["asia:a"]
    assert list(maps.skipped) == ["europe"]


@pytest.mark.usefixtures("_short_backoffs")
def test_a_cluster_that_goes_down_keeps_its_objects_and_does_not_hold_up_a_new_leader(clock, fleet, join):
    join("europe", "a")
    asia, leader = join("asia", "a"), ManualLeadership()
    maps = fleet.informer("configmaps", namespace="default")
    maps.wait_for_sync()
    maps.add_handler(seen := FleetRecorder(), leader=leader)
    asia.proxy.refuse()
    asia.client.delete(config_map("a"))
    eventually(lambda: reading(maps, 1, clock) == {"asia"})

    leader.win()

    eventually(lambda: places(seen.objects) == ["asia:a", "europe:a"])
    asia.proxy.heal()
    eventually(lambda: places(seen.objects) == ["europe:a"] and not maps.skipped)


def test_a_new_leader_gives_up_on_a_cluster_that_has_gone_silent(clock, fleet, join, caplog):
    join("europe", "a")
    asia, leader = join("asia", "a"), ManualLeadership()
    maps = fleet.informer("configmaps", namespace="default")
    maps.wait_for_sync()
    maps.add_handler(seen := FleetRecorder(), leader=leader)
    eventually(lambda: any(each.is_watch for each in asia.proxy.requests))
    asia.proxy.partition()

    leader.win()
    eventually(lambda: "asia" in reading(maps, 2, clock))

    assert "a cluster does not answer; going on without it set=configmaps cluster=asia" in caplog.text
    eventually(lambda: places(seen.objects) == ["asia:a", "europe:a"])
    asia.proxy.heal()
    eventually(lambda: not maps.skipped)


@pytest.mark.usefixtures("_short_backoffs")
def test_only_the_keys_that_a_stale_clusters_objects_map_to_wait_for_it(clock, fleet, join):
    class Summary(Controller):
        def reconcile(self, key, obj):
            reconciled.append(key)

    reconciled, _, asia = [], join("europe", "a"), join("asia", "a")
    maps = fleet.informer("configmaps", namespace="default")
    own = fleet["europe"].informer("namespaces", label_selector="nothing")
    with Summary(own).watches(maps, lambda obj: obj.cluster) as controller:
        eventually(lambda: sorted(reconciled) == ["asia", "europe"])
        asia.proxy.refuse()
        eventually(lambda: reading(maps, 1, clock))

        controller.enqueue("asia")
        controller.enqueue("europe")

        eventually(lambda: reconciled[2:])
        assert reconciled[2:] == ["europe"]
        asia.proxy.heal()
        eventually(lambda: reconciled[2:] == ["europe", "asia"])


@pytest.mark.usefixtures("_short_backoffs")
def test_a_cluster_with_a_forbidden_namespace_does_not_pass_for_complete(fleet, join):
    join("europe", "a")
    asia = join("asia", "a")
    asia.proxy.fail_next(403, times=10**6, match=lambda each: each.path.endswith("/default/configmaps"))
    maps = fleet.informer("configmaps", namespace_selector="!nothing", field_selector="metadata.name=a")

    assert places(maps) == ["europe:a"]
    assert list(maps.skipped) == ["asia"] and '"default"' in maps.skipped["asia"]
    asia.proxy.forget_faults()
    eventually(lambda: places(maps) == ["asia:a", "europe:a"] and not maps.skipped)


def plugin(code):
    command = {"command": sys.executable, "args": ["-c", code], "interactiveMode": "Never"}
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", **command}}


def test_bad_contexts_and_broken_logins_are_skipped_with_their_reasons(clock, new_cluster, tmp_path):
    url, started = new_cluster("a").url, tmp_path / "pid"
    hangs = f"import os, signal; open({str(started)!r}, 'w').write(str(os.getpid())); signal.pause()"
    path = write_kubeconfig(
        tmp_path / "config",
        hanging=(url, plugin(hangs)),
        failing=(url, plugin("raise SystemExit(3)")),
        tokenless=(url, {"tokenFile": str(tmp_path / "missing")}),
        ambiguous=(url, {"token": "secret-token", "username": "me"}),
        orphan=url,
        good=url,
    )
    config = json.loads(path.read_text())
    del config["clusters"][-2]
    path.write_text(json.dumps(config))

    with Fleet.from_kubeconfig(path) as fleet:
        maps = fleet.informer("configmaps", namespace="default")
        eventually(lambda: started.exists() and started.read_text())
        fleet["good"].informer("configmaps", namespace="default").wait_for_sync()
        eventually(lambda: {"failing", "tokenless", "ambiguous", "orphan"} <= set(maps.skipped))
        reasons = maps.skipped
        clock.advance(20)

        assert places(maps) == ["good:a"]
        assert set(maps.skipped) == set(fleet) - {"good"}
        assert 'has no cluster "orphan"' in reasons["orphan"] and "missing" in reasons["tokenless"]
        assert "secret-token" not in str(reasons)
        with pytest.raises(ConfigError, match='has no cluster "orphan"'):
            fleet["orphan"].client.list("pods")

        pid = int(started.read_text())
        fleet.remove("hanging")
        assert "hanging" not in maps.skipped
        eventually(lambda: not psutil.pid_exists(pid))


def test_from_kubeconfig_takes_the_named_contexts_and_refuses_mistakes(new_cluster, tmp_path, caplog):
    cluster = new_cluster()
    path = write_kubeconfig(tmp_path / "config", **dict.fromkeys(["a", "b", "c", "d\n"], cluster.url))

    assert list(Fleet.from_kubeconfig(path)) == ["a", "b", "c"] and "is left out" in caplog.text
    assert list(Fleet.from_kubeconfig(path, iter(["c", "a", "c"]), page_size=1)) == ["c", "a"]
    assert cluster.requests == []
    for contexts, error, text in [
        (["a", "x"], ConfigError, 'has no context "x". Its contexts are: a, b'),
        ("a", TypeError, "is a list"),
        ([], ValueError, "is empty"),
    ]:
        with pytest.raises(error, match=text):
            Fleet.from_kubeconfig(path, contexts)
    with pytest.raises(ConfigError, match="has no contexts"):
        Fleet.from_kubeconfig(write_kubeconfig(tmp_path / "empty"))


@pytest.mark.usefixtures("_short_backoffs")
def test_an_optional_informer_waits_for_a_server_that_is_away_and_does_not_pass_for_empty(new_cluster):
    cluster = new_cluster("a")
    cluster.proxy.refuse()
    with InformerFactory(cluster.proxy.client) as factory:
        with pytest.raises(Unreachable):
            factory.informer("configmaps")
        maps = factory.informer("configmaps", namespace="default", optional=True)
        missing = factory.informer("widgets", optional=True)
        eventually(lambda: maps.status.state == missing.status.state == "retrying")
        assert not maps.synced and not missing.synced

        cluster.proxy.heal()

        assert maps.get("a").name == "a" and missing.list() == []
        assert factory.informer("cm", namespace="default") is maps
