"""Once a term is lost, the work that began in it writes nothing, through whichever client."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import Client, EventHandler, InformerFactory, LeaderElector, NotLeader, Requeue, Shards, adopt
from tests.support.controllers import Scripted
from tests.support.objects import Gate, ManualLeadership, config_map
from tests.support.operators import secret
from tests.support.waiting import eventually


@pytest.fixture
def client(real_cluster):
    return real_cluster.client


@pytest.fixture
def maps(factory, client, namespace):
    client.create(config_map("a", namespace))
    return factory.informer("configmaps", namespace=namespace)


@pytest.fixture
def write(namespace):
    """Tries to create a Secret, and notes how that went."""

    def attempt(client):
        try:
            client.create({**secret(""), "metadata": {"generateName": "s-", "namespace": namespace}})
            attempt.outcomes.append("written")
        except NotLeader:
            attempt.outcomes.append("refused")

    attempt.outcomes = []
    return attempt


@pytest.fixture(params=["a leader", "shards"])
def leader(request, client, namespace):
    """Leads now, and has `lose()`."""
    if request.param == "a leader":
        leadership = ManualLeadership()
        leadership.win()
        yield leadership
    else:
        with Shards("test", namespace=namespace, client=client, count=1) as shards:
            shards.lose = lambda: shards.stop(timeout=0)
            eventually(lambda: shards.held)
            yield shards


def test_a_handler_is_refused_once_its_term_is_lost(client, maps, leader, write):
    gate = Gate()
    with maps.add_handler(lambda delta: (write(client), gate(), write(client)), leader=leader):
        gate.wait_until_reached()
        leader.lose()
        gate.open()

    assert write.outcomes == ["written", "refused"]


def test_an_async_handler_and_its_tasks_are_refused_but_no_other_handler(client, maps, leader, write):
    began, lost = asyncio.Event(), asyncio.Event()

    async def of_every_replica(delta):
        await asyncio.to_thread(write, client)

    async def of_the_leader(delta):
        began.set()
        await lost.wait()
        await asyncio.create_task(asyncio.to_thread(write, client))
        with pytest.raises(NotLeader):
            await client.delete_async(delta.object)
        maps.add_handler(of_every_replica)

    async def main():
        maps.add_handler(of_the_leader, leader=leader)
        await began.wait()
        await asyncio.to_thread(leader.lose)
        lost.set()
        await asyncio.to_thread(eventually, lambda: len(write.outcomes) == 2)

    asyncio.run(main())

    assert write.outcomes == ["refused", "written"]


def test_a_reconcile_is_refused_through_any_client(real_cluster, factory, maps, leader, write):
    gate, clients = Gate(), [factory.client, Client.from_kubeconfig(real_cluster.kubeconfig)]

    def reconcile(self, key, obj):
        gate()
        for each in clients:
            write(each)

    with Scripted(maps, reconcile, leader=leader):
        gate.wait_until_reached()
        leader.lose()
        gate.open()

    assert write.outcomes == ["refused", "refused"]


def test_a_thread_that_outlives_its_reconcile_is_refused_while_no_term_is_held(maps, leader, write):
    with Scripted(maps, leader=leader) as controller, ThreadPoolExecutor() as pool:
        controller.wait_idle()
        pool.submit(write, controller.client).result()
        leader.lose()
        pool.submit(write, controller.client).result()

    assert write.outcomes == ["written", "refused"]


def test_events_and_on_shard_lost_are_never_refused(client, maps, namespace, write):
    class Farewell(EventHandler):
        def on_shard_lost(self, shard):
            write(client), write(controller.client)
            controller.record(maps.get("a"), "Lost", "the shard")

    shards = Shards("test", namespace=namespace, client=client, count=1)
    with Scripted(maps, leader=shards) as controller, maps.add_handler(Farewell(), leader=shards) as handler:
        with shards:
            handler.wait_for_sync()
        eventually(lambda: client.list("events", namespace))

    assert write.outcomes == ["written", "written"]


def test_an_elector_and_on_stopped_leading_are_never_refused_but_on_started_leading_is(
    client, maps, namespace, write
):
    has_stopped = threading.Event()
    standby = Scripted(maps, leader=ManualLeadership())

    def in_the_first_term():  # The elector wins again, and the stop could end that term at any moment.
        if not has_stopped.is_set():
            write(client), has_stopped.wait(20), write(client)

    elector = LeaderElector(
        "test",
        namespace=namespace,
        client=standby.client,
        on_started_leading=in_the_first_term,
        on_stopped_leading=lambda: (write(client), write(standby.client), has_stopped.set()),
    )
    with elector:
        eventually(lambda: write.outcomes)
        elector.current().end()
        eventually(lambda: "refused" in write.outcomes)

    assert write.outcomes[:3] == ["written"] * 3 and write.outcomes.count("refused") == 1


@pytest.mark.parametrize("through", ["the factory's client", "a new client"])
def test_a_reconciles_write_through_any_client_of_the_cluster_is_awaited(client, proxy, namespace, through):
    client.create(config_map("owner", namespace))
    with InformerFactory(proxy.client) as factory:
        maps, secrets = (factory.informer(each, namespace=namespace) for each in ("configmaps", "secrets"))
        other = Client.from_kubeconfig(proxy.kubeconfig) if through == "a new client" else factory.client

        def reconcile(self, key, obj):
            if not secrets.list():
                other.create(adopt({**secret(""), "metadata": {"generateName": "child-"}}, obj))
                return Requeue()
            return None

        factory.wait_for_sync()
        proxy.hold_watches()
        with Scripted(maps, reconcile).owns(secrets) as controller:
            controller.wait_for(1)
            controller.drain()
            proxy.heal()
            controller.wait_idle()

    assert len(client.list("secrets", namespace)) == 1
