import contextlib

import pytest

from informer import Fleet
from informer.testing import FakeCluster
from tests.support.objects import config_map
from tests.support.proxy import FaultProxy


@pytest.fixture
def new_cluster():
    """Starts a fake cluster that has the named ConfigMaps. Its `proxy` is a FaultProxy in front of it."""
    with contextlib.ExitStack() as stack:

        def start(*names):
            cluster = stack.enter_context(FakeCluster())
            cluster.proxy = stack.enter_context(FaultProxy(cluster))
            for name in names:
                cluster.client.create(config_map(name))
            return cluster

        yield start


@pytest.fixture
def fleet(new_cluster):
    with Fleet(sync_timeout=30) as fleet:
        yield fleet


@pytest.fixture
def join(fleet, new_cluster):
    """Adds a new fake cluster to the fleet, behind its proxy."""

    def join(name, *config_maps):
        cluster = new_cluster(*config_maps)
        fleet.add(name, cluster.proxy.client)
        return cluster

    return join


@pytest.fixture
def _short_backoffs(monkeypatch):
    monkeypatch.setattr("informer._runtime.retry.Backoff.next", lambda self: 0.05)
