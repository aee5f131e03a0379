"""What the status, the probes and a failed first sync say when the server answers, but only with errors."""

import asyncio
import json
import re
import threading

import pytest
import yaml

from informer import Client, Forbidden, InformerFactory, SyncError, monitoring, run, run_async
from tests.manager.test_run import serving, stray_signals  # noqa: F401
from tests.support.controllers import Scripted
from tests.support.kinds import Account
from tests.support.objects import config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

FOR_EVER = 10**6


def is_for_maps(request):
    return request.path.endswith("/configmaps")


@pytest.fixture
def proxied(frozen_clock, fake_cluster):
    """A proxy, and a factory behind it whose waits have no time limit, so that the clock may jump."""
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client, sync_timeout=None) as factory:
        yield proxy, factory


@pytest.fixture
def maps(proxied, fake_cluster):
    """An informer whose watch is open."""
    maps = proxied[1].informer("configmaps")
    maps.wait_for_sync()
    fake_cluster.client.create(config_map("first"))
    eventually(lambda: "default/first" in maps)
    return maps


def error_event(code):
    status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code}
    return json.dumps({"type": "ERROR", "object": status}) + "\n"


FAULTS = {
    "401": (401, None),
    "403": (403, None),
    "429": (429, None),
    "500": (500, None),
    "a watch that is empty": (200, ""),
    "a watch that holds only an error": (200, error_event(429)),
}


@pytest.mark.parametrize(("status", "body"), FAULTS.values(), ids=FAULTS)
def test_an_answer_that_brings_no_objects_is_no_contact(frozen_clock, proxied, maps, status, body):
    proxy, worked_at = proxied[0], frozen_clock.now()
    proxy.fail_next(status, body=body, times=FOR_EVER, match=is_for_maps)
    proxy.cut_watches()

    def is_backing_off():
        """The clock moves only then, so that no watch seems to have stayed open."""
        sleeps = [at for ring, at in frozen_clock.alarms.copy().items() if "_AsyncWakeup" in repr(ring)]
        return any(at > frozen_clock.now() for at in sleeps)

    for _ in range(6):
        eventually(is_backing_off)
        frozen_clock.advance(30)
    eventually(is_backing_off)
    assert maps._cache.statuses()[0].failures >= 6
    assert maps.status.seconds_since_contact == frozen_clock.now() - worked_at == 180

    proxy.forget_faults()
    eventually(lambda: maps.status.state == "watching" or frozen_clock.advance(1))
    eventually(lambda: maps.status.seconds_since_contact < 180)


def test_watches_that_open_and_stay_silent_are_no_contact(frozen_clock, proxied, maps):
    proxy = proxied[0]
    proxy.hold_watches()
    for _ in range(4):
        frozen_clock.advance(63)
        proxy.cut_watches()
        eventually(lambda: maps._cache.members[None]._live_at == frozen_clock.now())  # A watch has opened.

    assert maps.status.seconds_since_contact >= 3 * 63


def test_each_read_of_discovery_is_contact_while_a_kind_is_not_installed(frozen_clock, proxied):
    widgets = proxied[1].informer("widgets.example.com", optional=True)
    eventually(lambda: widgets.status.state == "absent")
    frozen_clock.advance(3600)

    eventually(lambda: widgets.status.seconds_since_contact < 3600 or frozen_clock.advance(1))


@pytest.mark.parametrize("status", [401, 403])
def test_a_lasting_refusal_fails_the_readiness_probe_until_it_ends(frozen_clock, proxied, maps, status):
    proxy, factory = proxied

    def story(get):
        eventually(lambda: get("/readyz")[0] == 200)
        proxy.fail_next(status, times=FOR_EVER, match=is_for_maps)
        proxy.cut_watches()
        eventually(lambda: get("/readyz")[0] == 503 or frozen_clock.advance(5))
        seen = get("/readyz")[1], get("/healthz")[0]
        proxy.forget_faults()
        eventually(lambda: get("/readyz")[0] == 200 or frozen_clock.advance(5))
        return seen

    text, liveness = serving(story, factory, Scripted(maps))

    assert text.startswith("refused: configmaps: ") and f"({status} " in text
    assert liveness == 200


def test_a_set_that_is_refused_everything_with_a_401_is_a_problem(frozen_clock, proxied):
    proxy, factory = proxied
    factory.informer_set(["configmaps", "secrets"]).wait_for_sync()
    proxy.fail_next(401, times=FOR_EVER)
    proxy.cut()

    (problem,) = eventually(lambda: monitoring.problems(factory) or frozen_clock.advance(5))

    assert problem.startswith("refused: configmaps, secrets: ") and "log in again" in problem


def test_a_token_that_the_real_server_no_longer_accepts_is_a_problem(frozen_clock, real_cluster, tmp_path):
    config, token = yaml.safe_load(real_cluster.kubeconfig.read_text()), tmp_path / "token"
    token.write_text(config["users"][0]["user"]["token"])
    config["users"][0]["user"] = {"tokenFile": str(token)}
    (tmp_path / "config").write_text(json.dumps(config))
    with InformerFactory(Client.from_kubeconfig(tmp_path / "config"), sync_timeout=None) as factory:
        maps = factory.informer("configmaps", namespace="default")
        maps.wait_for_sync()
        token.write_text("expired")
        frozen_clock.advance(600)
        maps.relist()

        (problem,) = eventually(lambda: monitoring.problems(factory) or frozen_clock.advance(5))

    assert "(401 Unauthorized)" in problem


def test_one_refusal_at_the_end_of_an_outage_is_no_problem(frozen_clock, proxied, maps):
    proxy, factory = proxied
    proxy.fail_next(503, times=8, match=is_for_maps)
    proxy.fail_next(403, match=is_for_maps)
    release = threading.Event()
    proxy.before_next(is_for_maps, lambda: release.wait(60))
    proxy.cut_watches()

    eventually(lambda: isinstance(maps.status.last_error, Forbidden) or frozen_clock.advance(15))
    frozen_clock.advance(30)

    found = monitoring.problems(factory)
    release.set()
    assert found == []


def test_a_refusal_in_a_skipped_namespace_or_kind_is_no_problem(frozen_clock, real_cluster):
    account, admin = Account(real_cluster), real_cluster.client
    allowed, forbidden = new_namespace(admin), new_namespace(admin)
    account.grant("namespaces")
    account.grant("configmaps", allowed)
    with InformerFactory(account.client, sync_timeout=None) as factory:
        selector = f"kubernetes.io/metadata.name in ({allowed},{forbidden})"
        tenants = factory.informer("configmaps", namespace_selector=selector)
        kinds = factory.informer_set(["configmaps", "secrets"], namespace=allowed)

        def is_refused(view):
            return view.skipped and any(each.is_refused for each in view._cache.statuses())

        eventually(lambda: (is_refused(tenants) and is_refused(kinds)) or frozen_clock.advance(1))
        eventually(lambda: monitoring.problems(factory) == [])

        factory.informer("configmaps", namespace=[allowed, forbidden])  # A named namespace is never skipped.
        eventually(lambda: "Grant" in str(monitoring.problems(factory)) or frozen_clock.advance(5))
        (problem,) = monitoring.problems(factory)
        assert problem.startswith("not synced") and problem.endswith(f'on configmaps in "{forbidden}".')


WAITS = {
    "wait_for_sync": lambda factory: factory.wait_for_sync(),
    "wait_for_sync_async": lambda factory: asyncio.run(factory.wait_for_sync_async()),
    "run": run,
    "run_async": lambda factory: asyncio.run(run_async(factory)),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_first_sync_that_fails_names_every_missing_right(real_cluster, wait):
    account = Account(real_cluster)
    account.grant("services", verbs=["list"])
    with InformerFactory(account.client, sync_timeout=0) as factory:
        informers = [factory.informer(kind) for kind in ("pods", "deployments", "services")]
        secrets = factory.informer("secrets", namespace=["default", "kube-system"])
        caches = [each._cache for each in (*informers, secrets)]
        eventually(lambda: all(status.error for each in caches for status in each.statuses()))

        with pytest.raises(SyncError) as caught:
            wait(factory)

    assert re.findall(r'Grant this account "list" and "watch" on (.*?)\.(?: |$)', str(caught.value)) == [
        "pods across the cluster",
        "deployments.apps across the cluster",
        "services across the cluster",
        'secrets in "default", "kube-system"',
    ]
    assert isinstance(caught.value.__cause__, Forbidden)


READS = {
    "a read": lambda informer: informer.list(),
    "a wait": lambda informer: informer.wait_for_sync(),
    "a handler's wait": lambda informer: informer.add_handler(lambda delta: None).wait_for_sync(),
    "a stream": lambda informer: informer.deltas().get(0),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_whatever_waits_for_a_forbidden_list_has_that_error_as_its_cause(fake_cluster, read):
    fake_cluster.fail_next(403, times=FOR_EVER, resource="secrets")
    with InformerFactory(fake_cluster.client, sync_timeout=0) as factory:
        secrets = factory.informer("secrets")
        eventually(lambda: secrets.status.last_error)

        with pytest.raises(SyncError, match="Grant this account") as caught:
            read(secrets)

    assert isinstance(caught.value.__cause__, Forbidden)
