"""What an object keeps when an index function or a transform raises for its new state."""

import pickle
import threading

import pytest

from informer import Controller, InformerFactory, Object
from informer._client.decoder import ObjectReader
from tests.contract.player import Player, body, event, page
from tests.support.objects import config_map, new_namespace
from tests.support.waiting import eventually


def number(obj):
    return int(obj["data"]["n"])


def parse(body):
    """Raises for a ConfigMap whose `n` is not a number."""
    metadata = body["metadata"]
    metadata["labels"] = {**metadata.get("labels", {}), "size": "small"}
    return {"metadata": metadata, "data": {"n": int(body["data"]["n"]), "secret": body["data"].get("secret")}}


def shown(view, obj):
    eventually(lambda: obj.resource_version in [each.resource_version for each in view.list()])
    return obj


def entries(view, index):
    return {
        value: [each.resource_version for each in view.by_index(index, value)]
        for value in view.index_values(index)
    }


@pytest.fixture(params=["informer", "set"])
def watch(request, cluster):
    """Gives a synced informer or set of the ConfigMaps in one namespace."""
    with InformerFactory(cluster.client) as factory:

        def start(namespace, **options):
            if request.param == "set":
                view = factory.informer_set(["configmaps"], namespace=namespace, **options)
            else:
                view = factory.informer("configmaps", namespace=namespace, **options)
            view.wait_for_sync()
            return view

        yield start


def test_an_object_keeps_its_index_entries_while_the_function_raises(cluster, watch):
    client, namespace = cluster.client, new_namespace(cluster.client)
    view = watch(namespace)
    view.add_index("n", number)
    obj = client.create(config_map("a", namespace, data={"n": "1"}))

    for text in ("one", "uno"):
        obj = shown(view, client.patch(obj, {"data": {"n": text}}))
        assert entries(view, "n") == {1: [obj.resource_version]}

    obj = shown(view, client.patch(obj, {"data": {"n": "2"}}))
    assert entries(view, "n") == {2: [obj.resource_version]}

    client.delete(obj)
    shown(view, client.create(config_map("a", namespace, data={"n": "successor"})))
    assert entries(view, "n") == {}


def state(name, version, n, uid=None):
    return body(name, version, uid=uid, data=b'{"n":"%b"}' % str(n).encode())


@pytest.mark.parametrize("transform", [None, parse])
def test_within_one_batch_an_object_keeps_the_entries_of_its_last_good_state(tmp_path, transform):
    player = Player(tmp_path)
    player.list = lambda call: [page(1, [state("moved", 1, 1), state("reused", 1, 1)])]
    with player.informer(transform=transform) as informer:
        informer.add_index("n", number)
        batch = [
            event("MODIFIED", state("moved", 2, 2)),
            event("MODIFIED", state("moved", 3, "bad")),
            event("DELETED", state("reused", 4, 1)),
            event("ADDED", state("reused", 5, "bad", uid="successor")),
            event("ADDED", state("new", 6, 3)),
            event("MODIFIED", state("new", 7, "bad")),
            event("MODIFIED", state("new", 8, "worse")),
        ]
        player.play([b"".join(batch)])
        informer.wait_until("default/new", lambda obj: obj is not None and obj.resource_version == "8")

        assert entries(informer, "n") == {2: ["3"], 3: ["8"]}


@pytest.mark.parametrize("transform", [None, parse])
def test_a_relist_keeps_an_objects_entries_and_gives_none_to_a_successor(tmp_path, transform):
    player = Player(tmp_path)
    player.list = lambda call: [page(1, [state("kept", 1, 1), state("reused", 1, 2)])]
    with player.informer(transform=transform) as informer:
        informer.add_index("n", number)
        player.list = lambda call: [
            page(3, [state("kept", 2, "bad"), state("reused", 3, "bad", "successor")])
        ]
        informer.relist()
        informer.wait_until("default/kept", lambda obj: obj.resource_version == "2")

        assert entries(informer, "n") == {1: ["2"]}


LOST_WITH_THE_TRANSFORM = {
    "path": ("data.n", 1),
    "function": (number, 1),
    "annotation path": ("metadata.annotations.team", "a"),
    "annotation function": (lambda obj: obj.annotations.get("team"), "a"),
    "annotation with a default": (lambda obj: obj.annotations.get("team", "nobody"), "a"),
    "dict": (lambda obj: obj.to_dict(partial=True).get("data", {}).get("n"), 1),
    "label that the transform adds": ("metadata.labels.size", "small"),
}
STILL_THERE = {
    "label path": "metadata.labels.colour",
    "label function": lambda obj: obj.labels.get("colour"),
    "label in the metadata": lambda obj: obj["metadata"].get("labels", {}).get("colour"),
}


def test_a_failed_transform_keeps_index_entries_and_those_of_the_metadata_stay_right(cluster, watch):
    client, namespace = cluster.client, new_namespace(cluster.client)
    view = watch(namespace, transform=parse)
    for name, (by, _) in LOST_WITH_THE_TRANSFORM.items():
        view.add_index(name, by)
    for name, by in STILL_THERE.items():
        view.add_index(name, by)
    metadata = {"labels": {"colour": "red"}, "annotations": {"team": "a"}}
    obj = shown(view, client.create(config_map("a", namespace, data={"n": "1"}, **metadata)))

    for colour in ("blue", None, "green"):
        patch = {"data": {"n": "bad"}, "metadata": {"labels": {"colour": colour}}}
        obj = shown(view, client.patch(obj, patch))

        for name, (_, value) in LOST_WITH_THE_TRANSFORM.items():
            assert entries(view, name) == {value: [obj.resource_version]}, name
        for name in STILL_THERE:
            assert entries(view, name) == ({colour: [obj.resource_version]} if colour else {}), name


def test_a_failed_transform_leaves_no_annotations_and_no_managed_fields(cluster, watch):
    namespace = new_namespace(cluster.client)
    metadata = {"labels": {"colour": "red"}, "annotations": {"password": "hunter2"}}
    cluster.client.create(config_map("a", namespace, data={"n": "bad"}, **metadata))

    [obj] = watch(namespace, transform=parse, keep_managed_fields=True).list()

    assert (obj.labels, obj.annotations, obj.at("metadata.managedFields")) == ({"colour": "red"}, {}, None)
    assert b"hunter2" not in pickle.dumps(obj)


@pytest.mark.parametrize("n", ["1", "bad"])
def test_a_transformed_object_is_pickled_as_any_other(fake_cluster, n):
    fake_cluster.client.create(config_map("a", data={"n": n}))
    with InformerFactory(fake_cluster.client) as factory:
        obj = factory.informer("configmaps", transform=parse).get("default/a")

    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        copy = pickle.loads(pickle.dumps(obj, protocol))
        assert (type(copy), copy, copy.partial) == (Object, obj, True)


def test_a_failed_transform_neither_ends_nor_begins_a_match_of_where(cluster, watch):
    client, namespace = cluster.client, new_namespace(cluster.client)
    view = watch(namespace, transform=parse)
    metadata = {"labels": {"colour": "red"}, "annotations": {"team": "a"}}
    obj = shown(view, client.create(config_map("a", namespace, data={"n": "1"}, **metadata)))
    tests = {
        "annotated": lambda obj: "team" in obj.annotations,
        "not annotated": lambda obj: "team" not in obj.annotations,
        "red": lambda obj: obj.labels.get("colour") == "red",
    }
    streams = {
        name: view.deltas(where=lambda o, test=test: o.name == "z" or test(o)) for name, test in tests.items()
    }

    client.patch(obj, {"data": {"n": "bad"}})
    client.patch(obj, {"metadata": {"labels": {"colour": "blue"}}})
    client.create(config_map("z", namespace))

    def until_the_last(stream):
        seen = []
        while (delta := stream.get()).object.name != "z":
            seen.append(delta.type)
        return seen

    assert {name: until_the_last(stream) for name, stream in streams.items()} == {
        "annotated": ["ADDED", "MODIFIED", "MODIFIED"],
        "not annotated": [],
        "red": ["ADDED", "MODIFIED", "DELETED"],
    }


@pytest.mark.parametrize("by", ["data.secret", lambda obj: obj.annotations.get("secret")])
def test_an_object_whose_transform_failed_is_still_woken_by_what_it_references(cluster, by):
    client, namespace, seen = cluster.client, new_namespace(cluster.client), []

    class Reloader(Controller):
        def reconcile(self, key, obj):
            seen.append(key)

    data, annotations = {"n": "1", "secret": "tls"}, {"secret": "tls"}
    obj = client.create(config_map("a", namespace, data=data, annotations=annotations))
    with InformerFactory(client) as factory:
        maps = factory.informer("configmaps", namespace=namespace, transform=parse)
        secrets = factory.informer("secrets", namespace=namespace)
        with Reloader(maps, name="reloader").references(secrets, by) as controller:
            controller.wait_idle()
            maps.wait_for_write(client.patch(obj, {"data": {"n": "bad"}}))
            controller.wait_idle()
            seen.clear()

            metadata = {"name": "tls", "namespace": namespace}
            secrets.wait_for_write(
                client.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})
            )
            controller.wait_idle()

    assert seen == [obj.key]


@pytest.mark.parametrize("holder", ["informer", "informer_set"])
def test_a_function_added_while_an_event_is_decoded_never_runs_on_the_shared_loop(
    fake_cluster, monkeypatch, holder
):
    threads, read = [], ObjectReader.read

    def note_thread(obj):
        threads.append(threading.current_thread().name)

    def read_while_an_index_is_added(reader, *args):
        if threading.current_thread().name == "informer reflectors":
            adding = threading.Thread(target=view.add_index, args=("thread", note_thread))
            adding.start()
            adding.join()
        return read(reader, *args)

    with InformerFactory(fake_cluster.client) as factory:
        view = getattr(factory, holder)("secrets" if holder == "informer" else ["secrets"])
        view.wait_for_sync()
        monkeypatch.setattr(ObjectReader, "read", read_while_an_index_is_added)

        fake_cluster.client.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}})

        assert eventually(lambda: threads) == ["informer cache worker"]
