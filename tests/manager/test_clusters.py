"""Metrics, probes and rights of a program that watches several clusters."""

import pytest

from informer import Fleet, InformerFactory, LeaderElector, UnknownResource, monitoring
from informer.testing import FakeCluster
from tests.manager.test_run import serving, stray_signals  # noqa: F401
from tests.support.controllers import Scripted
from tests.support.objects import Gate, Widgets, config_map
from tests.support.prometheus import scrape, values
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

READ = ["list", "watch"]
CONTROLLERS = {"oslo/scripted", "lima/scripted"}


@pytest.fixture
def oslo(fake_cluster):
    fake_cluster.client.create(config_map("a"))
    return fake_cluster


@pytest.fixture
def lima():
    with FakeCluster() as cluster:
        for name in "ab":
            cluster.client.create(config_map(name))
        yield cluster


def clusters_in(samples):
    """Requests are reported for the whole process, so this leaves out the clusters of other tests."""
    return {each.labels.get("cluster") for each in samples} & {"oslo", "lima"}


def test_every_metric_of_a_named_factory_has_its_cluster_and_no_number(oslo, lima):
    with (
        InformerFactory(oslo.client, name="oslo") as first,
        InformerFactory(lima.client, name='li"m\\a') as second,
        LeaderElector("lock", client=first.client) as one,
        LeaderElector("lock", client=second.client) as other,
        Scripted(first.informer("configmaps"), leader=one) as in_oslo,
        Scripted(second.informer("configmaps"), leader=other) as in_lima,
    ):
        in_oslo.wait_idle()
        in_lima.wait_idle()
        samples = scrape(first, second, in_oslo, in_lima)

    def both(name, in_oslo, in_lima):
        return {f"oslo/{name}": in_oslo, f'li"m\\a/{name}': in_lima}

    assert values(samples, "informer_cache_objects", "cluster", "resource") == both("configmaps", 1, 2)
    assert values(samples, "workqueue_depth", "cluster", "name") == both("scripted", 0, 0)
    assert values(samples, "leader_election_master_status", "cluster", "name") == both("lock", 1, 1)
    for name in ("oslo", 'li"m\\a'):
        assert values(samples, "rest_client_requests_total", "code", method="POST", cluster=name) == {
            "201": 1
        }
    assert {each.name for each in samples if "cluster" not in each.labels} == {"rest_client_requests_total"}


def test_a_named_factory_that_has_stopped_leaves_no_series_behind(oslo, lima):
    with InformerFactory(oslo.client, name="oslo") as staying:
        staying.informer("configmaps").wait_for_sync()
        with InformerFactory(lima.client, name="lima") as leaving:
            leaving.informer("configmaps").wait_for_sync()
            assert clusters_in(scrape(staying, leaving)) == {"oslo", "lima"}

        assert clusters_in(scrape(staying, leaving)) == {"oslo"}


@pytest.fixture
def proxy(lima):
    with FaultProxy(lima) as proxy:
        yield proxy


@pytest.fixture
def fleet(oslo, proxy):
    """A fleet that has Oslo so far. Its waits have no time limit, so that the clock may jump."""
    with Fleet(sync_timeout=None) as fleet:
        fleet.add("oslo", oslo.client)
        yield fleet


def test_one_collector_follows_clusters_that_join_and_leave(fleet, lima):
    collector = monitoring.collector(fleet)
    fleet.informer("configmaps").for_each(Scripted)

    def collected():
        return [sample for metric in collector.collect() for sample in metric.samples]

    for _ in range(2):
        fleet.add("lima", lima.client).informer("secrets").wait_for_sync()
        eventually(lambda: values(collected(), "workqueue_depth", "cluster", "name").keys() == CONTROLLERS)
        assert values(collected(), "informer_cache_objects", "cluster", "resource") == {
            "oslo/configmaps": 1,
            "lima/configmaps": 2,
            "lima/secrets": 0,
        }
        assert values(collected(), "rest_client_requests_total", "code", cluster="lima")["200"] > 0

        fleet.remove("lima")
        assert clusters_in(collected()) == {"oslo"}
        assert monitoring.problems(fleet) == []


def test_a_cluster_that_has_never_been_listed_shows_in_the_metrics_and_fails_no_probe(fleet, proxy):
    fleet.add("lima", proxy.client).informer("secrets").wait_for_sync()
    proxy.refuse()
    maps = fleet.informer("configmaps")

    def story(get):
        eventually(lambda: get("/readyz")[0] == 200)
        eventually(lambda: values(scrape(fleet), "informer_up", "cluster", resource="secrets") == {"lima": 0})
        eventually(lambda: values(scrape(maps), "informer_up", "cluster")["oslo"])
        return get("/metrics")[1].splitlines(), scrape(maps)

    lines, of_the_set_alone = serving(story, fleet)

    assert 'informer_skipped{resource="configmaps"} 1.0' in lines
    assert 'informer_up{cluster="lima",resource="configmaps"} 0.0' in lines
    assert 'informer_up{cluster="lima",resource="secrets"} 0.0' in lines
    assert values(of_the_set_alone, "informer_up", "cluster") == {"oslo": 1, "lima": 0}
    assert values(of_the_set_alone, "informer_watch_errors_total", "cluster", "code").keys() == {
        "lima/<error>"
    }


@pytest.mark.parametrize("status", [401, 403])
def test_a_cluster_that_begins_to_refuse_is_no_problem_even_before_it_is_skipped(
    frozen_clock, fleet, proxy, status
):
    fleet.add("lima", proxy.client)
    maps = fleet.informer("configmaps")
    maps.wait_for_sync()
    # The set's own thread runs its index functions, so this one keeps that thread from skipping a cluster.
    gate = Gate()
    maps.add_index("gate", lambda obj: gate() if obj.cluster == "third" else None)
    try:
        fleet.add("third", fleet["oslo"].client)
        gate.wait_until_reached()
        proxy.fail_next(status, times=10**6)
        proxy.cut()
        eventually(lambda: any(each.is_refused for each in maps._cache.statuses()) or frozen_clock.advance(1))
        assert (maps.skipped, monitoring.problems(fleet)) == ({"third": "it has not been listed yet"}, [])
    finally:
        gate.open()

    eventually(lambda: "lima" in maps.skipped or frozen_clock.advance(1))
    assert monitoring.problems(fleet) == []
    assert values(scrape(fleet), "informer_skipped", "cluster")[""] == 1


def test_a_fleet_is_not_ready_until_one_cluster_has_been_read(frozen_clock, fleet, proxy):
    proxy.refuse()
    fleet.remove("oslo")
    fleet.add("lima", proxy.client)
    maps = fleet.informer("configmaps")
    eventually(lambda: maps.skipped)
    assert monitoring.problems(fleet) == ["not synced: configmaps in a fleet of clusters"]

    proxy.heal()
    eventually(lambda: monitoring.problems(fleet) == [] or frozen_clock.advance(1))


def rights(*parts):
    return {name: rule["verbs"] for rule in monitoring.rbac_rules(*parts) for name in rule["resources"]}


def test_a_fleets_rules_cover_its_sets_and_each_present_clusters_factory(fleet, oslo, lima):
    maps = fleet.informer("cm")
    assert rights(fleet) == {"configmaps": READ}

    fleet.add("lima", lima.client).client.list("secrets")
    assert rights(fleet) == {"configmaps": READ, "secrets": ["list"]}

    fleet.remove("lima")
    with LeaderElector("lock", client=oslo.client) as elector:
        maps.add_handler(lambda delta: None, leader=elector)
    fleet.stop()
    assert rights(fleet).keys() == rights(maps).keys() == {"configmaps", "leases"}


def test_a_skipped_cluster_gets_the_rules_that_another_cluster_shows(fleet, oslo, proxy):
    widgets = Widgets().install(oslo.client)
    proxy.refuse()
    fleet.add("lima", proxy.client)
    both = fleet.informer("widgets")

    assert monitoring.rbac_rules(fleet) == [
        {"apiGroups": [widgets.name.partition(".")[2]], "resources": ["widgets"], "verbs": READ}
    ]
    fleet.stop()
    assert rights(fleet) == rights(both) == rights(fleet, both) == {"widgets": READ}


def test_a_kind_that_no_cluster_has_needs_its_full_name(fleet):
    fleet.informer("gadgets.example.com", optional=True)
    assert rights(fleet)["gadgets"] == READ

    fleet.informer("gizmos", optional=True)
    with pytest.raises(UnknownResource, match="name the kind in full"):
        monitoring.rbac_rules(fleet)
