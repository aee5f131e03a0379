import pytest

from informer import InformerFactory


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
