import gc
import subprocess
import sys
import threading
import weakref

import psutil
import pytest

from informer import InformerFactory, LeaderElector
from tests.support.objects import Gate, ManualLeadership, Recorder, config_map
from tests.support.waiting import eventually


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("informer")]


def sockets_to(server):
    port = int(server.url.rpartition(":")[2])
    return [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]


@pytest.mark.parametrize("doing", ["watching", "waiting for headers", "backing off"])
def test_stop_leaves_no_thread_and_no_socket_even_while_requests_hang(proxy, namespace, doing):
    # Every timeout is beyond the test's own, so only an interrupted request lets it end.
    timings = {"lease_duration": 3000, "renew_deadline": 2000, "retry_period": 0.05}
    with (
        InformerFactory(proxy.client, watch_timeout=3000) as factory,
        LeaderElector("lease", namespace=namespace, client=proxy.client, **timings) as elector,
    ):
        informer = factory.informer("configmaps", namespace=namespace)
        # Until the replay, the catch-up's list may be under way, and a relist would wait behind it.
        informer.add_handler(Recorder(), leader=elector).wait_for_sync()
        if doing == "waiting for headers":
            proxy.partition()
            sent = len(proxy.requests)
            informer.relist()
            eventually(lambda: any("configmaps" in each.path for each in proxy.requests[sent:]))
        elif doing == "backing off":
            wait = {"Retry-After": "300"}
            proxy.fail_next(429, match=lambda request: "configmaps" in request.path, headers=wait)
            informer.relist()
            eventually(lambda: informer.status.state == "retrying")

        for part in (elector, factory, elector, factory):
            part.stop(timeout=None)

        assert our_threads() == [] and sockets_to(proxy) == []


def test_two_hundred_watches_leave_threads_and_sockets_flat(fake_cluster, client, config_maps):
    obj = client.create(config_map("a"))
    threads = our_threads()

    for number in range(200):
        config_maps.wait_for_write(client.patch(obj, {"data": {"n": str(number + 1)}}))
        fake_cluster.drop_watches()

    assert sum(request.verb == "watch" for request in fake_cluster.requests) >= 200
    assert len(our_threads()) <= len(threads) + 1 and len(sockets_to(fake_cluster)) <= 3


def test_cancel_waits_for_a_running_call_and_starts_no_other(client, config_maps):
    for name in "ab":
        config_maps.wait_for_write(client.create(config_map(name)))
    gate, order = Gate(), []
    subscription = config_maps.add_handler(lambda delta: (gate(), order.append("call")))
    gate.wait_until_reached()
    canceller = threading.Thread(target=lambda: (subscription.cancel(), order.append("cancelled")))

    canceller.start()
    eventually(lambda: subscription.backlog == 0)
    gate.open()
    canceller.join()

    assert order == ["call", "cancelled"]


def test_two_callbacks_can_stop_the_factory_at_once(client, factory, config_maps):
    both, returned = threading.Barrier(2), []

    def handler(delta):
        both.wait(20)
        factory.stop(timeout=None)
        returned.append(True)

    config_maps.add_handler(handler)
    config_maps.add_handler(handler)
    client.create(config_map("a"))

    eventually(lambda: len(returned) == 2 and not our_threads())


def test_a_stop_gives_up_on_a_stuck_callback_and_says_so(client, factory, config_maps, caplog):
    config_maps.add_handler(gate := Gate())
    client.create(config_map("a"))
    gate.wait_until_reached()

    factory.stop(timeout=0.01)

    assert "gave up waiting for a callback" in caplog.text
    gate.open()


def test_a_cancelled_subscription_is_let_go(config_maps):
    leader, recorder = ManualLeadership(), Recorder()
    leader.win()
    with config_maps.add_handler(recorder, leader=leader) as subscription:
        subscription.wait_for_sync()
    alive = weakref.ref(recorder)

    del recorder, subscription
    gc.collect()

    assert alive() is None


def test_importing_starts_no_thread_configures_no_logging_and_leaves_kubernetes_alone():
    program = """
import logging, sys, threading
from informer import *
import informer.finalizers, informer.predicates, structlog
assert threading.active_count() == 1
assert not logging.root.handlers and not logging.getLogger("informer").handlers
assert not structlog.is_configured()
assert "kubernetes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
