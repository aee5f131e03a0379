import logging

import pytest

from informer import Client, InformerFactory
from informer._client import discovery
from informer._informers import kinds


@pytest.fixture
def factory_for():
    """Makes factories, each with a client and a discovery cache of its own, and stops them."""
    made = []

    def make(source, **options):
        client = source if isinstance(source, Client) else Client(source.api_client)
        made.append(InformerFactory(client, **{"sync_timeout": 40, **options}))
        return made[-1]

    yield make
    for factory in made:
        factory.stop()


@pytest.fixture
def factory(fake_cluster, factory_for):
    return factory_for(fake_cluster)


@pytest.fixture
def complaints(caplog):
    """The library's warnings and errors that mention a text."""
    return lambda about="": [
        record.getMessage()
        for record in caplog.records
        if record.name == "informer" and record.levelno >= logging.WARNING and about in record.getMessage()
    ]


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(kinds, "POLL_SECONDS", 0.3)
    monkeypatch.setattr(kinds, "POLL_SECONDS_WITHOUT_CRDS", 0.3)


@pytest.fixture(params=["aggregated", "legacy"])
def either_discovery(request, monkeypatch):
    """Asked for plain JSON, a server answers as one that has no aggregated discovery does."""
    if request.param == "legacy":
        monkeypatch.setattr(discovery, "_AGGREGATED", "application/json")
