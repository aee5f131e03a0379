"""Readiness and metrics, inside run() and in a service's own endpoints."""

import sys

import prometheus_client
import pytest

from informer import Client, ConfigError, Forbidden, InformerFactory, LeaderElector, NotFound, monitoring
from tests.manager.test_run import serving, stray_signals  # noqa: F401
from tests.support.controllers import Scripted, problems
from tests.support.objects import grant
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def test_a_lease_that_the_account_may_not_use_makes_it_unready_until_it_may(
    clock, real_cluster, namespace, caplog
):
    grant(real_cluster.client, namespace, "weak", "", "configmaps", ["list", "watch"])
    client = Client.from_kubeconfig(real_cluster.kubeconfig_for(namespace, "weak"))
    factory, elector = InformerFactory(client), LeaderElector("lock", namespace=namespace, client=client)

    def story(get):
        eventually(lambda: elector.last_error)
        clock.advance(6)
        refused = get("/readyz"), elector.last_error
        verbs = ["get", "create", "update"]
        grant(real_cluster.client, namespace, "weak", "coordination.k8s.io", "leases", verbs)
        eventually(lambda: elector.is_leader or clock.advance(1))
        eventually(lambda: get("/readyz")[0] == 200)
        return refused, elector.last_error

    controller = Scripted(factory.informer("configmaps", namespace=namespace), leader=elector)
    ((status, text), error), error_afterwards = serving(story, factory, controller)

    assert (status, type(error), error_afterwards) == (503, Forbidden, None)
    assert f"the Lease {namespace}/lock" in text and '"get", "create" and "update"' in text
    assert sum("leader election fails" in each and "Grant" in each for each in problems(caplog)) == 1


def test_a_missing_namespace_is_a_problem_once_it_lasts_and_an_outage_is_none(frozen_clock, fake_cluster):
    with (
        FaultProxy(fake_cluster) as proxy,
        LeaderElector("lock", namespace="typo", client=proxy.client) as it,
    ):
        eventually(lambda: isinstance(it.last_error, NotFound))
        assert monitoring.problems(it) == []

        frozen_clock.advance(6)
        assert ['Create the namespace "typo"' in each for each in monitoring.problems(it)] == [True]

        proxy.refuse()
        eventually(lambda: not isinstance(it.last_error, NotFound) or frozen_clock.advance(1))
        frozen_clock.advance(600)
        assert it.last_error is not None and monitoring.problems(it) == []


def test_problems_names_what_is_unsynced_unstarted_or_stopped_and_never_waits(fake_cluster):
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        proxy.fail_next(503, times=10**6, match=lambda request: request.path.endswith("/secrets"))
        controller = Scripted(factory.informer("secrets"))
        assert monitoring.problems(factory, controller) == [
            "not synced: secrets",
            "the controller scripted is not running: not started",
        ]

        proxy.forget_faults()
        with controller:
            eventually(lambda: monitoring.problems(factory, controller) == [])

    assert ["is stopped" in each for each in monitoring.problems(factory)] == [True]


def test_the_collector_serves_a_services_own_registry_and_follows_informers_made_later(factory, maps):
    registry = prometheus_client.CollectorRegistry()
    registry.register(monitoring.collector(factory))
    factory.informer_set(["namespaces"]).wait_for_sync()

    objects = registry.get_sample_value("informer_cache_objects", {"resource": "namespaces"})

    assert objects == len(factory.client.list("namespaces"))


def test_a_collector_without_the_extra_names_it(factory, monkeypatch):
    monkeypatch.delitem(sys.modules, "informer._manager.metrics", raising=False)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)

    with pytest.raises(ConfigError, match=r"kube-informer\[metrics\]"):
        monitoring.collector(factory)
