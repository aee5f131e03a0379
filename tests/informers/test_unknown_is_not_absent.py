"""A namespace that an informer has not listed never reads as empty."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import InformerFactory, SyncError
from tests.support.kinds import Account, own_label
from tests.support.objects import Gate, config_map, new_namespace
from tests.support.waiting import eventually

READS = {
    "get by key": lambda maps, namespace: maps.get(f"{namespace}/a"),
    "get by name": lambda maps, namespace: maps.get("a", namespace),
    "in": lambda maps, namespace: f"{namespace}/a" in maps,
    "list": lambda maps, namespace: maps.list(namespace),
    "page": lambda maps, namespace: maps.list(namespace, limit=5),
}


def tenant(client, label):
    namespace = new_namespace(client)
    client.create(config_map("a", namespace))
    client.patch(client.get("namespaces", namespace), {"metadata": {"labels": label}})
    return namespace


def test_a_forbidden_namespace_raises_until_it_has_been_listed(real_cluster):
    client, label, account = real_cluster.client, own_label(), Account(real_cluster)
    allowed, forbidden = tenant(client, label), tenant(client, label)
    account.grant("namespaces")
    account.grant("configmaps", allowed)
    with InformerFactory(account.client) as factory:
        maps = factory.informer("configmaps", namespace_selector=label)
        kinds = factory.informer_set(["configmaps"], namespace_selector=label)
        for read in READS.values():
            assert read(maps, allowed)
            assert not read(maps, "default")  # which is not selected
            with pytest.raises(SyncError, match=f'"{forbidden}" have not been listed.*Grant this account'):
                read(maps, forbidden)
        assert kinds.list(allowed)
        with pytest.raises(SyncError, match="have not been listed"):
            kinds.list(forbidden)
        with pytest.raises(SyncError):
            maps.wait_until(f"{forbidden}/a", lambda obj: obj is None, timeout=0.1)
        with pytest.raises(SyncError):
            maps.wait_for_delete(client.get("configmaps", "a", forbidden), timeout=0.1)

        account.grant("configmaps", forbidden)
        maps.relist()

        assert maps.wait_until(f"{forbidden}/a", lambda obj: True).name == "a"
        assert all(read(maps, forbidden) for read in READS.values())


@pytest.mark.parametrize("namespaces", ["default", ["default", "kube-public"]])
def test_a_namespace_outside_the_informers_is_a_value_error(real_cluster, namespace, namespaces):
    obj = real_cluster.client.create(config_map("a", namespace))
    with InformerFactory(real_cluster.client) as factory:
        maps = factory.informer("configmaps", namespace=namespaces)
        for read in (
            *READS.values(),
            lambda maps, namespace: maps.wait_until(obj.key, lambda obj: obj is None),
            lambda maps, namespace: maps.wait_for_delete(obj),
            lambda maps, namespace: factory.informer_set(["configmaps"], namespace=namespaces).list(
                namespace
            ),
        ):
            with pytest.raises(ValueError, match=f"'{namespace}' is outside this informer.*namespace="):
                read(maps, namespace)


def test_a_read_waits_for_a_namespace_that_is_joining_and_on_a_loop_raises(real_cluster, proxy):
    label, gate = own_label(), Gate()

    async def read_on_a_loop():
        return maps.get("a", namespace)

    with InformerFactory(proxy.client) as factory, ThreadPoolExecutor() as pool:
        maps = factory.informer("configmaps", namespace_selector=label)
        maps.wait_for_sync()
        proxy.before_next(lambda request: request.path.endswith("/configmaps"), gate)
        namespace = tenant(real_cluster.client, label)
        gate.wait_until_reached()
        try:
            reading = pool.submit(maps.get, "a", namespace)
            eventually(reading.running)
            with pytest.raises(SyncError, match="would block the event loop"):
                asyncio.run(read_on_a_loop())
        finally:
            gate.open()

        assert reading.result(20).name == "a"
