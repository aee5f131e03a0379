"""The alerts in docs/running.md, evaluated by Prometheus on the metrics of a program in each fault."""

import pytest

from informer import InformerFactory
from tests.docs import pages
from tests.support import prometheus
from tests.support.controllers import Scripted
from tests.support.kinds import Account
from tests.support.objects import config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


@pytest.fixture(scope="session")
def prometheus_program():
    """Its scope makes it run before the fixture that takes away the proxy, which the download may need."""
    return prometheus.install()


@pytest.fixture
def check_alerts(prometheus_program):
    (rules,) = [each for each in pages.blocks(pages.ROOT / "docs/running.md", "yaml") if "alert:" in each]

    def check(scrapes, expected):
        """Each expected alert fires without a break for the last ten minutes, and no other ever fires."""
        firing = prometheus.firing(prometheus_program, rules, scrapes)
        last_ten = list(range(len(scrapes)))[-10:]
        assert {alert: minutes[-10:] for alert, minutes in firing.items()} == dict.fromkeys(
            expected, last_ten
        )

    return check


class Operator:
    """A controller of ConfigMaps behind a proxy, whose metrics are scraped once in each simulated minute."""

    def __init__(self, clock, cluster, proxy, factory):
        self.clock, self.cluster, self.proxy, self.factory = clock, cluster, proxy, factory
        self.failures_left = 0
        self.maps = factory.informer("configmaps")
        self.controller = Scripted(self.maps, self._reconcile)
        self.scrapes = []

    def _reconcile(self, controller, key, obj):
        if self.failures_left:
            self.failures_left -= 1
            raise ValueError("the reconcile has a bug")

    def run_quietly(self, minutes):
        """No object changes, and the server ends each watch when its time is up."""
        for _ in range(minutes):
            self.controller.drain()
            watches = eventually(self._open_watches)
            self._pass_a_minute()
            with self.cluster._api._store.lock:
                for watch in watches:
                    watch.end()

    def run_with_failing_watches(self, minutes):
        (reflector,) = self.maps._cache.members.values()
        for _ in range(minutes):
            before = self._watch_errors()
            self._pass_a_minute()
            eventually(lambda: self._watch_errors() > before or reflector.end_backoff())  # noqa: B023

    def _pass_a_minute(self):
        self.clock.advance(60)
        self.scrapes.append(prometheus.scrape(self.factory))

    def _open_watches(self):
        store = self.cluster._api._store
        with store.lock:
            return [each for table in store.tables.values() for each in table.watchers if not each._ended]

    def _watch_errors(self):
        return self.maps._cache.scope.error_counts().total()


@pytest.fixture
def operator(frozen_clock, fake_cluster):
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client, sync_timeout=None) as factory:
        operator = Operator(frozen_clock, fake_cluster, proxy, factory)
        with operator.controller:
            operator.run_quietly(3)
            yield operator


def test_no_alert_fires_on_a_healthy_and_quiet_program(operator, check_alerts):
    operator.run_quietly(30)

    check_alerts(operator.scrapes, [])


def test_no_alert_fires_for_a_reconcile_that_succeeds_at_its_third_try(operator, check_alerts):
    operator.failures_left = 2
    operator.cluster.client.create(config_map("a"))
    operator.controller.wait_for(1)
    operator.run_quietly(30)

    assert len(operator.controller.calls) == 3
    check_alerts(operator.scrapes, [])


def test_an_outage_fires_the_alert_for_a_stale_cache(operator, check_alerts):
    operator.proxy.refuse()
    operator.run_with_failing_watches(20)

    check_alerts(operator.scrapes, ["InformerCacheIsStale"])


def test_a_lasting_401_also_fires_the_alert_for_a_refusal(operator, check_alerts):
    eventually(operator._open_watches)
    operator.proxy.fail_next(401, times=10**6)
    operator.proxy.cut()
    operator.run_with_failing_watches(20)

    check_alerts(operator.scrapes, ["InformerCacheIsStale", "InformerIsRefused"])


def test_a_key_that_keeps_failing_fires_its_alert_even_at_the_longest_backoff(operator, check_alerts):
    operator.failures_left = 10**6
    operator.cluster.client.create(config_map("a"))
    operator.controller.wait_for(1)
    operator.run_quietly(50)

    check_alerts(operator.scrapes, ["ReconcilesKeepFailing"])


def test_a_forbidden_tenant_fires_only_the_alert_for_what_is_skipped(
    frozen_clock, real_cluster, check_alerts
):
    account, admin, scrapes = Account(real_cluster), real_cluster.client, []
    allowed, forbidden = new_namespace(admin), new_namespace(admin)
    account.grant("namespaces")
    account.grant("configmaps", allowed)
    with InformerFactory(account.client, sync_timeout=None) as factory:
        selector = f"kubernetes.io/metadata.name in ({allowed},{forbidden})"
        maps = factory.informer("configmaps", namespace_selector=selector)
        maps.wait_for_sync()
        for minute in range(25):
            # The real server ends a watch by its own clock, so an event has to show that the watch works.
            created = admin.create(config_map(f"minute-{minute}", allowed))
            eventually(lambda: created.key in maps)  # noqa: B023
            frozen_clock.advance(60)
            scrapes.append(prometheus.scrape(factory))

    assert prometheus.values(scrapes[-1], "informer_watch_errors_total", "code")["403"] > 0
    check_alerts(scrapes, ["InformerSkipsSomething"])
