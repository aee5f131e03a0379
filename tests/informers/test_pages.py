"""A page of the cache, and the replay of a stream as one list."""

import asyncio
import random

import pytest

from informer import Object, StreamClosed, SyncError
from informer._cache.indexer import Indexer, KeyOrder
from informer._model.delta import Cause
from tests.support.objects import ManualLeadership, config_map


def keys(objects):
    return [obj.key for obj in objects]


def test_pages_come_in_the_order_of_the_keys_and_follow_the_cache(client, factory):
    informer = factory.informer("configmaps")
    for key in ("kube-public/a", "default/c", "default/a", "default/b"):
        namespace, name = key.split("/")
        informer.wait_for_write(client.create(config_map(name, namespace, labels={"name": name})))

    assert keys(informer.list(limit=2)) == ["default/a", "default/b"]
    client.delete(informer.get("default/b"))
    informer.wait_for_write(client.create(config_map("bb")))

    assert keys(informer.list(after="default/b", limit=2)) == ["default/bb", "default/c"]
    assert keys(informer.list(after="default/c")) == ["kube-public/a"]
    assert keys(informer.list("default", after="default/bb", limit=9)) == ["default/c"]
    assert keys(informer.list("kube-public", after="default/a")) == ["kube-public/a"]
    assert keys(informer.list(label_selector="name=a", after="default/a", limit=1)) == ["kube-public/a"]
    assert informer.list(limit=0) == informer.list("default", after="z") == []


def test_the_order_of_keys_equals_a_sort_through_small_and_large_changes():
    dice, indexer = random.Random(1), Indexer(lambda obj: obj.key)
    indexer.mark_synced()
    order = KeyOrder(indexer)

    def change(version):
        metadata = {"namespace": dice.choice(["a", "a-b", "b"]), "name": str(dice.randrange(900))}
        metadata |= {"uid": dice.choice("xy"), "resourceVersion": str(version)}
        return Object.from_dict({"metadata": metadata}), dice.random() < 0.3

    for version, size in enumerate([1, 3000, 5, 50, 3000, 1, 1, 500]):
        indexer.apply([change(version) for _ in range(size)], Cause.WATCH)
        for prefix in ("", "a/", "a-b/"):
            right = [obj for obj in sorted(indexer.snapshot()) if obj.key.startswith(prefix)]
            assert order.page(prefix, None, None) == right
            assert order.page(prefix, "a/5", 7) == [obj for obj in right if obj.key > "a/5"][:7]


@pytest.mark.parametrize(
    ("options", "error"),
    [({"limit": -1}, ValueError), ({"limit": "9"}, TypeError), ({"after": 9}, TypeError)],
)
def test_a_bad_page_is_refused(config_maps, options, error):
    with pytest.raises(error, match=next(iter(options))):
        config_maps.list(**options)


@pytest.mark.parametrize("read", ["snapshot", "snapshot_async"])
def test_a_snapshot_is_the_replay_and_the_stream_goes_on_after_it(client, factory, read):
    objects = [client.create(config_map(name)) for name in ("a", "b", "hidden")]
    informer = factory.informer("configmaps", namespace="default")
    with informer.deltas(where=lambda obj: obj.name != "hidden") as stream:
        informer.wait_for_sync()
        informer.wait_for_write(changed := client.patch(objects[0], {"data": {"n": "1"}}))

        found = stream.snapshot() if read == "snapshot" else asyncio.run(stream.snapshot_async())

        assert sorted(found) == objects[:2]
        assert ((delta := stream.get()).old, delta.object) == (objects[0], changed)
        with pytest.raises(ValueError, match="has not been read yet"):
            stream.snapshot()


def test_a_snapshot_that_times_out_can_be_asked_for_again(fake_cluster, factory):
    fake_cluster.fail_next(429, resource="secrets", retry_after=1)
    with factory.informer("secrets").deltas() as stream:
        with pytest.raises(SyncError, match="no replay"):
            stream.snapshot(0)
        assert stream.snapshot() == []


def test_a_stream_with_no_plain_replay_to_give_has_no_snapshot(client, config_maps):
    client.create(config_map("a"))
    (read := config_maps.deltas()).get()
    (closed := config_maps.deltas()).close()

    for stream in (read, config_maps.deltas(replay=False), config_maps.deltas(leader=ManualLeadership())):
        with pytest.raises(ValueError, match="snapshot"):
            stream.snapshot()
    with pytest.raises(StreamClosed):
        closed.snapshot()
