import pytest

from informer import InformerFactory
from tests.support.objects import config_map
from tests.support.operators import Async, Plain, Stage
from tests.support.waiting import eventually


@pytest.fixture
def client(fake_cluster):
    return fake_cluster.client


@pytest.fixture
def factory(client):
    with InformerFactory(client) as factory:
        yield factory


@pytest.fixture
def maps(factory):
    return factory.informer("configmaps")


@pytest.fixture
def obj(client, maps):
    """The ConfigMap "a", once it is in the cache of `maps`."""
    obj = client.create(config_map("a"))
    eventually(lambda: maps.synced and obj.key in maps)
    return obj


@pytest.fixture
def one_replay(monkeypatch):
    """Makes a controller's start reconcile each key exactly once, however long a thread is paused."""
    monkeypatch.setattr("informer._controller.gate._WAIT_FOR_LISTENER", 10**6)


@pytest.fixture(params=[Plain, Async], ids=["plain", "async"])
def stage(request, cluster):
    with Stage(cluster, request.param) as stage:
        yield stage
