"""Lists that take longer than the API server allows for one reply."""

import base64
import random
import threading
import time

import pytest

from informer import InformerFactory
from informer.testing import ControlPlane
from informer.testing._plugin import start_or_skip
from tests.support.objects import config_map
from tests.support.waiting import eventually

NAMES = [f"s{number:03}" for number in range(200)]


@pytest.fixture(scope="module")
def hasty_cluster():
    """Has 20 MB of Secrets that do not compress, and cuts every reply after 2 s instead of 60 s."""
    flags = ["--request-timeout=2s", "--watch-cache=false"]
    with start_or_skip(ControlPlane(controller_manager=False, apiserver_args=flags)) as cluster:
        for name in NAMES:
            data = {"k": base64.b64encode(random.randbytes(100_000)).decode()}
            cluster.client.create({**config_map(name, data=data), "kind": "Secret"})
        yield cluster


def synced_names(client, transform=None, **settings):
    with InformerFactory(client, **settings) as factory:
        informer = factory.informer("secrets", namespace="default", transform=transform)
        informer.wait_for_sync(45)
        return [obj.name for obj in informer.list()]


def test_an_informer_syncs_over_a_link_too_slow_for_a_whole_page(hasty_cluster, link_to):
    _, client = link_to(hasty_cluster, bytes_per_second=4_000_000)

    assert synced_names(client) == NAMES


def test_a_client_lists_over_a_link_too_slow_for_a_whole_page(hasty_cluster, link_to, either_client):
    _, client = link_to(hasty_cluster, bytes_per_second=4_000_000)

    assert [obj.name for obj in client.list("secrets", "default", timeout=45)] == NAMES


@pytest.mark.parametrize("tokens_expire", [False, True], ids=["one page", "tokens expire"])
def test_a_slow_transform_does_not_hold_a_reply_open_until_it_is_cut(hasty_cluster, link_to, tokens_expire):
    def transform(body):
        if tokens_expire and body["metadata"]["name"] == NAMES[0]:
            hasty_cluster.compact()
        time.sleep(0.04)
        return {}

    _, client = link_to(hasty_cluster)

    assert synced_names(client, transform, page_size=10 if tokens_expire else 500) == NAMES


def test_a_list_asks_for_its_next_page_while_the_present_one_is_being_parsed(real_cluster, proxy, namespace):
    for number in range(20):
        real_cluster.client.create(config_map(f"c{number}", namespace))
    parsing, resume = threading.Event(), threading.Event()

    def transform(body):
        parsing.set()
        resume.wait(60)
        return body

    with InformerFactory(proxy.client, page_size=2) as factory:
        informer = factory.informer("configmaps", namespace=namespace, transform=transform)
        try:
            assert parsing.wait(20)
            eventually(lambda: any("continue" in request.query for request in proxy.requests), 10)
        finally:
            resume.set()

        informer.wait_for_sync()
        assert len(informer) == 20
