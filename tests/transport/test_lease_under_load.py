"""Nothing that the program itself does costs it the Lease."""

import asyncio
import contextlib
import gc
import logging
import threading
import time

import pytest

from informer import ApiError, Client, Controller, InformerFactory, LeaderElector
from informer._runtime.cancelling import CancelScope
from informer._transport.admission import WriteAdmission, admissions_by_server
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


@pytest.fixture
def after_renewal(api, connect):
    """Holds 16 writes in flight and 14 waiting, renews a Lease once, and returns the counts after that."""

    def renew_once(status=200, timeout=100, hold_io_thread=0):
        resume = threading.Event()
        server = api(lambda call: call.reply(status, {}) if call.path == "/lease" else resume.wait(60))
        transport = connect(server.url)._rest.transport
        leases = transport.sibling(for_leases=True)

        def renew(timeout, hold_io_thread=0):
            channel = BlockingChannel(leases, timeout=timeout)
            IO_THREAD.submit(be_busy(hold_io_thread))
            with contextlib.suppress(ApiError):
                run_inline(channel.fetch(Request("PUT", "/lease")))

        async def be_busy(seconds):
            time.sleep(seconds)

        async def counts():
            admission = IO_THREAD.shared(admissions_by_server)[transport.host]
            return {"limit": admission._limit, "in_flight": admission._in_flight}

        renew(100)
        writes = [Download(BlockingChannel(transport), Request("PUT", "/slow")) for _ in range(30)]
        try:
            eventually(lambda: len(server.calls) == 1 + 16)
            renew(timeout, hold_io_thread)
            return IO_THREAD.submit(counts()).block()
        finally:
            for write in writes:
                write.abandon()
            resume.set()

    return renew_once


@pytest.mark.parametrize(("status", "limit"), [(200, 20), (429, 16), (500, 16)])
def test_only_a_renewal_that_succeeds_lets_more_writes_through(after_renewal, status, limit):
    assert after_renewal(status) == {"limit": limit, "in_flight": limit}


def test_a_renewal_that_had_to_wait_for_the_io_thread_counts_as_late(after_renewal):
    assert after_renewal(timeout=20, hold_io_thread=2.1) == {"limit": 8, "in_flight": 16}


def test_a_late_renewal_halves_the_limit_even_if_the_loop_was_too_busy_to_run_a_timer():
    async def main():
        admission = WriteAdmission()
        for _ in range(16):
            await admission.enter()
        with admission.lease_write(CancelScope(0.1), lambda: True):
            time.sleep(0.02)
        return admission._limit

    assert asyncio.run(main()) == 8


def test_a_high_limit_grows_by_only_a_few_writes_at_a_time():
    async def main():
        admission = WriteAdmission()
        writes = [asyncio.create_task(admission.enter()) for _ in range(200)]
        await asyncio.gather(*writes)
        with admission.lease_write(CancelScope(1000), lambda: True):
            waiting = [asyncio.create_task(admission.enter()) for _ in range(100)]
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        return sum(each.done() for each in waiting)

    assert asyncio.run(main()) == 8
