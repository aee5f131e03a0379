"""A factory with a `name`: the name is on its Objects and its log lines, and its client refuses strangers."""

import asyncio
import pickle
import sys

import pytest

from informer import Controller, InformerFactory, finalizers
from tests.support.objects import config_map
from tests.support.waiting import eventually


@pytest.fixture
def europe(client):
    with InformerFactory(client, name="europe") as factory:
        yield factory


def broken(body):
    raise RuntimeError("broken on purpose")


def test_every_object_from_a_named_factory_has_its_name(cluster):
    with InformerFactory(cluster.client, name="europe") as factory:
        client = factory.client
        created = client.create(config_map(None, generateName="named-"))
        found = [created, client.get("configmaps", created.name), client.patch(created, {"data": {"n": "1"}})]
        found += [*client.list("configmaps"), asyncio.run(client.get_async("configmaps", created.name))]
        for options in ({}, {"metadata_only": True}, {"transform": dict}, {"transform": broken}):
            informer = factory.informer(
                "configmaps", field_selector=f"metadata.name={created.name}", **options
            )
            found += [informer.get(created.key), informer.fetch(created.key)]

        assert {obj.cluster for obj in found} == {"europe"}
        assert {pickle.loads(pickle.dumps(obj)).cluster for obj in found} == {"europe"}
        assert cluster.client.get("configmaps", created.name).cluster is None
        client.delete(created)


def test_the_name_takes_no_memory_in_an_object_but_tells_it_from_its_twin(client, europe):
    plain = client.create(config_map("a"))
    with InformerFactory(client, name="asia") as asia:
        twins = [each.client.get("configmaps", "a") for each in (europe, asia)]

    assert sys.getsizeof(twins[0]) == sys.getsizeof(plain)
    assert len({*twins, plain}) == 3
    assert [obj.cluster for obj in sorted([*twins, plain])] == [None, "asia", "europe"]


def test_an_object_of_another_cluster_is_refused_before_any_request(fake_cluster, client, europe):
    class Idle(Controller):
        def reconcile(self, key, obj):
            pass

    own = europe.client.create(config_map("a"))
    with InformerFactory(client, name="asia") as asia:
        twin, others = asia.client.get("configmaps", "a"), asia.informer("configmaps")
    informer, writer = europe.informer("configmaps"), europe.client
    controller = Idle(informer, name="idle").owns(informer)
    uses = [
        writer.create,
        writer.update,
        writer.delete,
        lambda obj: writer.apply(obj, field_manager="me"),
        lambda obj: writer.patch(obj, {"data": {"n": "1"}}),
        lambda obj: asyncio.run(writer.delete_async(obj)),
        lambda obj: finalizers.add(writer, obj, "example.com/f"),
        lambda obj: finalizers.remove(writer, obj, "example.com/f"),
        informer.wait_for_write,
        informer.wait_for_delete,
        lambda obj: informer.wait_until(obj, bool),
        controller.client.delete,
        controller.children,
        lambda obj: controller.ensure(config_map("child"), obj),
        lambda obj: controller.prune(obj, keep=[]),
        lambda obj: controller.set_status(obj, {}),
        lambda obj: controller.record(obj, "Seen", "seen"),
    ]
    fake_cluster.requests.clear()

    for use in uses:
        with pytest.raises(ValueError, match=r'cluster=asia> is from another cluster than "europe"'):
            use(twin)
    with pytest.raises(ValueError, match="use watches"):
        controller.owns(others)

    assert [each for each in fake_cluster.requests if each.method != "GET"] == []
    assert own in informer and twin not in informer
    assert client.patch(twin, {"data": {"n": "2"}})["data"] == {"n": "2"}  # This client has no name.


@pytest.mark.parametrize("is_async", [False, True])
def test_log_lines_name_the_cluster_whichever_thread_writes_them(
    fake_cluster, client, europe, caplog, is_async
):
    class Failing(Controller):
        def reconcile(self, key, obj):
            broken(obj)

    class AsyncFailing(Controller):
        async def reconcile(self, key, obj):
            broken(obj)

    def clusters_of(text):
        return {each.fields.get("cluster") for each in caplog.records if text in each.getMessage()}

    async def main():
        informer = await europe.informer_async("configmaps", namespace="default", transform=broken)
        informer.add_index("broken", broken)
        informer.add_handler(broken)
        async with (AsyncFailing if is_async else Failing)(informer):
            for text in ("list or watch fails", "transform failed", "handler failed", "reconcile failed"):
                assert await asyncio.to_thread(eventually, lambda text=text: clusters_of(text)) == {"europe"}

    client.create(config_map("a"))
    fake_cluster.fail_next(403, resource="configmaps", method="GET")
    asyncio.run(main())
    europe.stop()

    caplog.clear()
    with InformerFactory(client) as unnamed:
        unnamed.informer("configmaps", transform=broken).wait_for_sync()
    assert clusters_of("transform failed") == {None}


@pytest.mark.parametrize(("name", "error"), [("", ValueError), ("a\nb", ValueError), (3, TypeError)])
def test_a_name_is_printable_text(client, name, error):
    with pytest.raises(error, match="a cluster's name"):
        InformerFactory(client, name=name)
