import pytest

from informer import InformerFactory


@pytest.fixture
def client(fake_cluster):
    return fake_cluster.client


@pytest.fixture
def factory(client):
    with InformerFactory(client, sync_timeout=20) as factory:
        yield factory


@pytest.fixture
def config_maps(factory):
    informer = factory.informer("configmaps", namespace="default")
    informer.wait_for_sync()
    return informer
