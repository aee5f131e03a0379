import contextlib

import pytest

from informer import InformerFactory, Shards
from tests.support.waiting import eventually

# Terms that outlast a busy machine's hiccups, and quick rounds.
TIMINGS = {"lease_duration": 15, "renew_deadline": 10, "retry_period": 0.1}


@pytest.fixture
def client(fake_cluster):
    return fake_cluster.client


@pytest.fixture
def stack(client):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def factory(client, stack):
    return stack.enter_context(InformerFactory(client))


@pytest.fixture
def maps(factory):
    return factory.informer("configmaps", namespace="default")


@pytest.fixture
def new_shards(client, stack):
    """Makes Shards that are stopped after the test. They are not started."""

    def make(identity=None, name="app", **options):
        shards = Shards(name, **{"count": 4, "identity": identity, "client": client, **TIMINGS, **options})
        stack.callback(shards.stop)
        return shards

    return make


def wait_for_shares(replicas, *shares):
    eventually(lambda: sorted(len(each.held) for each in replicas) == sorted(shares))


def name_in(shards, wanted, prefix="map"):
    """The name of an object in "default" that belongs to one of the `wanted` shards."""
    names = (f"{prefix}-{number}" for number in range(10_000))
    return next(name for name in names if shards.shard_of(f"default/{name}") in wanted)
