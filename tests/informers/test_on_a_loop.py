"""The factory's async twins."""

import asyncio

import pytest

from informer import InformerFactory, SyncError, UnknownResource
from tests.support.kinds import kinds_of
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def test_the_twins_give_what_the_plain_calls_give(cluster):
    async def main():
        async with InformerFactory(cluster.client) as factory:
            secrets = await factory.informer_async("secrets", namespace="default")
            assert secrets is factory.informer("Secret", namespace=["default"])
            assert (await factory.informer_async("nonesuch.example.com", optional=True)).namespaces is None
            kinds = await factory.informer_set_async(["secrets"], namespace="default", optional=False)
            await factory.wait_for_sync_async()
            assert kinds_of(kinds) == ["secrets"]
            with pytest.raises(UnknownResource):
                await factory.informer_set_async(["nonesuch"], optional=False)
            with pytest.raises(ValueError, match="cluster-scoped"):
                await factory.informer_async("namespaces", namespace=[f"n{each}" for each in range(30)])

    asyncio.run(main())


@pytest.mark.parametrize("end", ["cancel", "stop"])
def test_the_loop_goes_on_while_discovery_hangs(fake_cluster, end):
    async def main(proxy):
        async with InformerFactory(proxy.client) as factory:
            asking = asyncio.create_task(factory.informer_async("secrets"))
            await asyncio.to_thread(eventually, lambda: proxy.requests)
            asking.cancel() if end == "cancel" else factory.stop()
            await asking

    with (
        FaultProxy(fake_cluster) as proxy,
        pytest.raises(asyncio.CancelledError if end == "cancel" else SyncError),
    ):
        proxy.partition()
        asyncio.run(main(proxy))


def test_an_informer_whose_start_is_cancelled_is_not_left_running(factory, config_maps):
    async def main():
        asking = asyncio.create_task(
            factory.informer_async("secrets", namespace=[f"n{each}" for each in range(30)])
        )
        await asyncio.sleep(0)
        asking.cancel()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
        await asyncio.sleep(0)

    asyncio.run(main())

    assert factory._pool.informers() == [config_maps]
