"""How cached Objects hold their bodies, which a user must never notice but by the memory saved."""

import base64
import gc
import json
import os
import pickle
import random
import sys
import threading
import types
import warnings

import pytest

from informer import InformerFactory, Object
from informer._model import compression
from informer._model.compression import Block, Codec
from informer._model.object import held_body
from informer.testing import FakeCluster
from tests.support.packing import PackedStore, listed
from tests.support.waiting import eventually


def noise(seed, size):
    return base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()


def body(number, version=1, kind="ConfigMap", own=24, common=1500):
    """Twenty neighbours have the same `common` text, as the Pods of a workload do."""
    metadata = {"name": f"n{number:05}", "namespace": "default", "resourceVersion": str(version)}
    data = {"common": noise(number // 20, common), "own": noise(f"{number} {version}", own)}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "data": data}


def made(*args, **options):
    return Object.from_dict(body(*args, **options))


def pinned(objects):
    """The bytes of all the bodies and blocks that these keep alive."""
    held = {id(each): each for each in map(held_body, objects)}
    return sum(len(each.frame if isinstance(each, Block) else each) for each in held.values())


def churn(store, count, changes, **options):
    rng, versions = random.Random(0), dict.fromkeys(range(count), 1)
    for version in range(2, 2 + changes):
        versions[number := rng.randrange(count)] = version
        store.change(made(number, version, **options))
    return versions


@pytest.mark.parametrize("in_bulk", [compression._IN_BULK, False])
@pytest.mark.parametrize("whole", [True, False])
def test_objects_read_the_same_after_any_number_of_changes(whole, in_bulk, monkeypatch):
    monkeypatch.setattr(compression, "_IN_BULK", in_bulk)
    first = [made(n) for n in range(300)]
    store = PackedStore(first, whole=whole)

    versions = churn(store, 300, 1500)

    assert [obj.to_dict() for obj in store.indexer.snapshot()] == [body(*each) for each in versions.items()]
    assert [obj.to_dict() for obj in first] == [body(n) for n in range(300)]
    assert pickle.loads(pickle.dumps(first)) == first


def test_neighbours_share_blocks_and_getsizeof_gives_each_its_share():
    objects = listed([made(n) for n in range(400)])
    shells = sum(map(object.__sizeof__, objects))

    assert pinned(objects) < sum(len(obj.to_json()) for obj in objects) / 7
    assert sum(obj.__sizeof__() for obj in objects) - shells == pytest.approx(pinned(objects), rel=0.01)


def test_memory_stays_flat_however_often_the_objects_change():
    store, sizes = PackedStore([made(n) for n in range(600)]), []

    for version in range(2, 8):
        for number in random.Random(version).sample(range(600), 600):
            store.change(made(number, version))
        sizes.append(pinned(store.indexer.snapshot()))

    blocks = [body for body in map(held_body, store.indexer.snapshot()) if isinstance(body, Block)]
    assert len(blocks) > 450 and {block.count for block in blocks} == {1}
    assert max(sizes[1:]) < 1.05 * min(sizes[1:])


@pytest.mark.parametrize("own", [lambda n: 3000, lambda n: 100_000, lambda n: 8000 if n % 4 else 10])
def test_a_kept_object_pins_little_more_than_itself(own):
    for obj in listed([made(n, own=own(n), common=0) for n in range(64)]):
        assert isinstance(held_body(obj), Block)
        assert pinned([obj]) <= max(8192, 4 * len(obj.to_json()))
        assert [each for each in reachable(obj) if isinstance(each, Object)] == [obj]


def reachable(*roots):
    found, todo = {}, list(roots)
    while todo:
        each = todo.pop()
        if id(each) not in found and not isinstance(each, type | types.ModuleType | types.FunctionType):
            found[id(each)] = each
            todo += [each.frame, each.codec] if isinstance(each, Block) else gc.get_referents(each)
            if isinstance(each, Object):
                todo.append(held_body(each))
    return found.values()


def test_nothing_of_a_deleted_secret_is_left():
    store = PackedStore([made(n, kind="Secret") for n in range(200)])
    versions = churn(store, 200, 600, kind="Secret") | {0: 1000}
    store.change(made(0, 1000, "Secret"))
    secrets = [obj.at("data.own").encode() for obj in store.indexer.snapshot()]

    for number in range(0, 200, 2):
        store.change(made(number, versions[number], "Secret"), gone=True)

    left = reachable(store, compression._open)
    texts = [each for each in left if isinstance(each, bytes)]
    texts += [each.codec.decompress(each.frame) for each in left if isinstance(each, Block)]
    everything = b"".join(texts)
    assert [secret in everything for secret in secrets] == [False, True] * 100


@pytest.fixture
def unpackings(monkeypatch):
    """Each one lets go of the GIL."""
    calls = []

    def counted(method):
        return lambda *args: calls.append(1) or method(*args)

    for name in ("decompress", "decompress_all"):
        monkeypatch.setattr(Codec, name, counted(getattr(Codec, name)))
    return calls


@pytest.mark.skipif(not compression._IN_BULK, reason="this build of zstandard opens one frame in a call")
def test_a_scan_opens_several_blocks_in_a_call_and_a_lookup_only_its_own(unpackings):
    objects = listed([made(n) for n in range(960)])

    assert [obj.at("data.own") for obj in objects] == [body(n)["data"]["own"] for n in range(960)]
    assert len(unpackings) <= 16

    compression._open.clear()
    assert objects[500].at("data.own")
    assert list(compression._open) == [held_body(objects[500])]


def test_an_updated_object_shares_the_key_that_the_store_holds():
    store = PackedStore([made(1)])

    store.change(made(1, 2))

    ((key, obj),) = store.indexer.objects.items()
    assert obj.resource_version == "2" and obj.key is key


def test_what_a_watch_has_just_brought_needs_no_unpacking(unpackings):
    store, recent = PackedStore([made(n) for n in range(300)]), []

    for number in range(300):
        recent = [*recent[-10:], made(number, 2)]
        store.change(recent[-1])
        unpackings.clear()
        assert all(obj.at("data.own") for obj in recent) and not unpackings


def test_the_common_metadata_needs_no_unpacking_and_is_shared(unpackings):
    owner = {"kind": "Job", "name": "j", "uid": "u"}
    more = {"labels": {"a": "b"}, "finalizers": ["f"], "ownerReferences": [owner]}
    bodies = [body(n) for n in range(100)]
    for each in bodies:
        each["metadata"] |= more | {"creationTimestamp": "2026-01-02T03:04:05Z"}

    *_, other, last = listed([Object.from_dict(each) for each in bodies])

    assert (last.labels, last.finalizers, last.owner_references) == tuple(more.values())
    assert last.creation_timestamp.isoformat() == "2026-01-02T03:04:05+00:00"
    assert isinstance(held_body(last), Block) and not unpackings
    assert last._labels is other._labels and last._ties is other._ties


def test_threads_read_while_objects_are_being_packed():
    store, done, wrong = PackedStore([made(n) for n in range(200)]), threading.Event(), []

    def read():
        while not done.is_set():
            try:
                for obj in store.indexer.snapshot():
                    assert obj.at("metadata.name") == obj.name
            except Exception as error:
                wrong.append(error)

    readers, interval = [threading.Thread(target=read) for _ in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for reader in readers:
            reader.start()
        for version in range(2, 2000):
            store.change(made(version % 200, version))
    finally:
        done.set()
        sys.setswitchinterval(interval)
        for reader in readers:
            reader.join()

    assert not wrong


def test_a_forked_child_reads_packed_objects():
    objects = listed([made(n) for n in range(200)])

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            os._exit(int([json.loads(obj.to_json()) for obj in objects] != [body(n) for n in range(200)]))
        finally:
            os._exit(2)

    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("kind", "most"), [("ConfigMap", 12), ("Secret", 1)])
def test_an_informer_packs_what_it_lists_and_what_it_watches(kind, most):
    def create(numbers):
        for each in (body(n, kind=kind) for n in numbers):
            del each["metadata"]["resourceVersion"]
            cluster.client.create(each)

    def counts(objects):
        return {getattr(held_body(obj), "count", 0) for obj in objects}

    with FakeCluster() as cluster, InformerFactory(cluster.client) as factory:
        create(range(80))
        informer = factory.informer(f"{kind.lower()}s", namespace="default")
        assert max(counts(informer.list())) == most

        create(range(80, 200))
        eventually(lambda: informer.get("default/n00199") and counts([informer.get("default/n00080")]) != {0})
        assert informer.get("default/n00080")["data"] == body(80)["data"]


def test_the_metadata_of_secrets_is_not_packed_because_that_would_take_more_memory():
    with FakeCluster() as cluster, InformerFactory(cluster.client) as factory:
        for number in range(300):
            metadata = {"name": f"n{number}", "annotations": {"note": "x" * (1000 if number < 10 else 200)}}
            cluster.client.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})
        secrets = factory.informer("secrets", metadata_only=True).list()

    assert {obj.name for obj in secrets if isinstance(held_body(obj), Block)} == {f"n{n}" for n in range(10)}


def test_a_small_store_gets_no_compressor_however_long_it_is_watched():
    store = PackedStore([made(n) for n in range(3)])

    store.change(made(0, 2))
    for version in range(3, 500):
        store.change(made(1, version))

    assert {type(held_body(obj)) for obj in store.indexer.snapshot()} == {bytes}
