"""The metrics that tell of faults. test_run.py has those of a program that works."""

import pytest

from informer import Client, InformerFactory, NotFound, TerminalError, Unreachable
from tests.support.controllers import Scripted
from tests.support.objects import config_map, new_namespace
from tests.support.prometheus import scrape, values
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


@pytest.fixture
def proxied(frozen_clock, fake_cluster):
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client, sync_timeout=None) as factory:
        yield proxy, factory


def up(factory):
    return values(scrape(factory), "informer_up", "resource")


def watch_errors(factory):
    return values(scrape(factory), "informer_watch_errors_total", "resource", "code")


def test_an_informer_is_down_while_it_fails_and_each_failure_is_counted_by_its_code(
    frozen_clock, fake_cluster, proxied
):
    proxy, factory = proxied
    for status in (403, 403, 401):
        proxy.fail_next(status, match=lambda request: request.path.endswith("/configmaps"))
    maps = factory.informer("configmaps")
    eventually(lambda: maps.status.last_error)
    assert (up(factory), watch_errors(factory)) == ({"configmaps": 0}, {"configmaps/403": 1})

    eventually(lambda: up(factory) == {"configmaps": 1} or frozen_clock.advance(1))
    assert watch_errors(factory) == {"configmaps/403": 2, "configmaps/401": 1}

    proxy.refuse()
    eventually(lambda: up(factory) == {"configmaps": 0})
    assert watch_errors(factory)["configmaps/<error>"] >= 1


def test_an_optional_kind_that_is_not_installed_is_up(factory):
    factory.informer("widgets.example.com", optional=True).wait_for_sync()

    eventually(lambda: up(factory) == {"widgets.example.com": 1})


def test_a_refused_watch_of_namespaces_counts_for_the_informer_that_needs_it(proxied):
    proxy, factory = proxied
    proxy.fail_next(403, match=lambda request: request.path.endswith("/namespaces"))
    maps = factory.informer("configmaps", namespace_selector="tenant")
    eventually(lambda: maps.status.last_error)

    assert (up(factory), watch_errors(factory)) == ({"configmaps": 0}, {"configmaps/403": 1})


def test_skipped_namespaces_and_kinds_are_counted_until_they_can_be_read(frozen_clock, client, proxied):
    proxy, factory = proxied
    _, *forbidden = names = [new_namespace(client) for _ in range(3)]
    paths = ("/secrets", *(f"/{name}/configmaps" for name in forbidden))
    proxy.fail_next(403, times=10**6, match=lambda request: request.path.endswith(paths))
    selector = f"kubernetes.io/metadata.name in ({','.join(names)})"
    factory.informer("configmaps", namespace_selector=selector)
    factory.informer_set(["pods", "secrets"])
    factory.wait_for_sync()

    def skipped():
        return values(scrape(factory), "informer_skipped", "resource")

    assert skipped() == {"configmaps": 2, "pods": 0, "pods, secrets": 1}
    eventually(lambda: up(factory)["configmaps"] == 1)
    assert not any(name in str(scrape(factory)) for name in names)

    proxy.forget_faults()
    eventually(lambda: not any(skipped().values()) or frozen_clock.advance(1))


def test_terminal_errors_and_timeouts_are_counted_and_no_label_names_an_object(
    frozen_clock, client, factory, maps
):
    def reconcile(self, key, obj):
        if obj.name.startswith("hopeless"):
            raise TerminalError("the spec is wrong")
        if obj.name == "sluggish":
            frozen_clock.advance(11)

    for name in ("hopeless-1", "hopeless-2", "sluggish", "punctual"):
        client.create(config_map(name))
    # An object that arrives while the controller starts could be reconciled twice.
    eventually(lambda: maps.synced and len(maps) == 4)

    def count(metric):
        return values(scrape(factory), f"controller_runtime_{metric}", "controller")["scripted"]

    with Scripted(maps, reconcile, reconcile_timeout=10):
        eventually(lambda: count("reconcile_time_seconds_count") == 4)

        assert count("terminal_reconcile_errors_total") == 2
        assert count("reconcile_timeouts_total") == 1
        assert count("reconcile_errors_total") == 3
        labels = str([sample.labels for sample in scrape(factory)])
        assert [name for name in ("hopeless", "sluggish", "punctual", "default") if name in labels] == []


def test_requests_are_counted_by_code_method_and_host(real_cluster, namespace):
    with FaultProxy(real_cluster) as proxy, Client.from_kubeconfig(proxy.kubeconfig) as client:

        def counts():
            host = proxy.url.removeprefix("http://")
            return values(scrape(client), "rest_client_requests_total", "method", "code", host=host)

        client.list("configmaps", namespace=namespace)  # Discovery is read now.
        before = counts()
        for name in "ab":
            client.create(config_map(name, namespace))
        with pytest.raises(NotFound):
            client.get("configmaps", "missing", namespace=namespace)
        proxy.refuse()
        with pytest.raises(Unreachable):
            client.create(config_map("c", namespace))

        added = {series: count - before.get(series, 0) for series, count in counts().items()}

    assert added.pop("POST/<error>") >= 1
    assert {series: count for series, count in added.items() if count} == {"POST/201": 2, "GET/404": 1}
