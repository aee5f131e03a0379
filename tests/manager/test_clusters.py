"""Metrics, probes and rights of a program that watches several clusters."""

import pytest

from informer import InformerFactory, LeaderElector
from informer.testing import FakeCluster
from tests.support.controllers import Scripted
from tests.support.objects import config_map
from tests.support.prometheus import scrape, values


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
