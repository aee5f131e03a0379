"""Nothing that the program itself does costs it the Lease."""

import asyncio
import contextlib
import gc
import logging
import threading
import time

import pytest

from informer import ApiError, Client, Controller, InformerFactory, LeaderElector
from informer._transport.admission import admissions_by_server
from informer._transport.channel import BlockingChannel, Download, run_inline
from informer._transport.connections import IO_THREAD
from informer._transport.request import Request
from tests.support.objects import config_map
from tests.support.waiting import eventually
from tests.support.webhooks import allow, webhook_for

# The default timings and a webhook of 5 s, all scaled by 0.4.
TIMINGS = {"lease_duration": 6, "renew_deadline": 4, "retry_period": 0.8}
WEBHOOK_SECONDS = 2
WORKERS = 600  # as many as the requests that a server takes at once by default


def allow_slowly(call):
    time.sleep(WEBHOOK_SECONDS)
    allow(call)


def ordinary_account(cluster):
    """A service account outside kube-system, whose renewals queue with its other requests."""
    cluster.client.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "operator"}})
    cluster.client.create(
        {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": "operator"},
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", "name": "operator", "namespace": "default"}],
        }
    )
    return Client.from_kubeconfig(cluster.kubeconfig_for("default", "operator"))


@pytest.fixture
def _small_heap():
    """A garbage collection over all earlier tests' objects can stop this process for longer than a Term."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("_small_heap")
@pytest.mark.parametrize("style", ["threads", "async"])
def test_a_controllers_own_slow_writes_do_not_cost_it_the_lease(own_cluster, serve, ca, style):
    cluster = own_cluster()
    webhook, written = serve(allow_slowly, ca=ca), []
    for number in range(WORKERS):
        created = cluster.client.create(config_map(f"c{number}"))
    cluster.client.create(webhook_for("UPDATE", "slow", webhook, ca))
    eventually(lambda: cluster.client.patch(created, {"data": {"n": "1"}}, dry_run=True) and webhook.calls)

    class Blocking(Controller):
        def reconcile(self, key, obj):
            written.append(self.client.patch(obj, {"data": {"n": str(time.monotonic())}}))

    class Async(Controller):
        async def reconcile(self, key, obj):
            written.append(await self.client.patch_async(obj, {"data": {"n": str(time.monotonic())}}))

    with (
        ordinary_account(cluster) as client,
        InformerFactory(client) as factory,
        LeaderElector("operator", client=client, **TIMINGS) as elector,
    ):
        elector.wait_until_leader(20)
        term, informer = elector.current(), factory.informer("configmaps", namespace="default")
        kind = Blocking if style == "threads" else Async

        def is_over():
            return len(written) >= WORKERS or elector.current() is not term

        async def main():
            async with kind(informer, name="load", workers=WORKERS, leader=elector):
                await asyncio.to_thread(eventually, is_over, 150)  # The writes are slow on purpose.
                assert elector.current() is term

        asyncio.run(main())


def keeps_the_lease(elector, proxy):
    """Whether the present term lasts through renewals that span more than the Lease's duration."""

    def renewals():
        return sum("/leases" in each.path and each.method != "GET" for each in proxy.requests)

    term, before = elector.current(), renewals()
    eventually(lambda: renewals() > before + 12 or elector.current() is not term)
    return term is not None and elector.current() is term


@pytest.fixture
def elector(proxy, namespace):
    timings = {"lease_duration": 4, "renew_deadline": 3, "retry_period": 0.4}
    return LeaderElector("a", client=proxy.client, namespace=namespace, **timings)


@pytest.mark.parametrize("logged", ["winning", "a failed renewal", "a warning", "a failed list"])
def test_a_blocked_log_handler_does_not_cost_the_lease(elector, proxy, namespace, caplog, logged):
    armed, blocked, resume = threading.Event(), threading.Event(), threading.Event()

    class Blocking(logging.Handler):
        def emit(self, record):
            if armed.is_set():
                blocked.set()
                resume.wait(60)

    def is_renewal(request):
        return "/leases" in request.path and request.method != "GET"

    caplog.set_level(logging.DEBUG, "informer")
    logging.getLogger().addHandler(handler := Blocking())
    if logged == "winning":
        armed.set()
    with InformerFactory(proxy.client) as factory, elector:
        try:
            eventually(lambda: elector.is_leader)
            informer = (
                factory.informer("configmaps", namespace=namespace) if logged == "a failed list" else None
            )
            armed.set()
            if informer is not None:
                proxy.fail_next(500, times=1000, match=lambda request: "/configmaps" in request.path)
                informer.relist()
            elif logged != "winning":
                warning = {"Warning": '299 - "slow down"'} if logged == "a warning" else None
                proxy.fail_next(500, times=1 if warning else 3, match=is_renewal, headers=warning)
            assert blocked.wait(20)

            assert keeps_the_lease(elector, proxy)
        finally:
            resume.set()
            logging.getLogger().removeHandler(handler)


def test_a_blocked_subscriber_does_not_cost_the_lease(elector, proxy):
    blocked, resume = threading.Event(), threading.Event()
    elector.subscribe(lambda *_: elector.is_leader and (blocked.set(), resume.wait(60)))

    with elector:
        try:
            assert blocked.wait(20)

            assert keeps_the_lease(elector, proxy)
        finally:
            resume.set()


@pytest.mark.parametrize(("status", "limit"), [(200, 20), (429, 16), (500, 16)])
def test_only_a_renewal_that_succeeds_lets_more_writes_through(api, connect, status, limit):
    resume = threading.Event()
    server = api(lambda call: call.reply(status, {}) if call.path == "/lease" else resume.wait(60))
    transport = connect(server.url)._rest.transport
    leases = BlockingChannel(transport.sibling(for_leases=True), timeout=100)

    def renew():
        with contextlib.suppress(ApiError):
            run_inline(leases.fetch(Request("PUT", "/lease")))

    async def writes_in_flight():
        return IO_THREAD.shared(admissions_by_server)[transport.host]._in_flight

    renew()
    writes = [Download(BlockingChannel(transport), Request("PUT", "/slow")) for _ in range(30)]
    try:
        eventually(lambda: len(server.calls) == 1 + 16)
        renew()

        assert IO_THREAD.submit(writes_in_flight()).block() == limit
    finally:
        for write in writes:
            write.abandon()
        resume.set()
