"""No single object can stop the rest, whatever is odd about it."""

import asyncio
import json
import pickle
import uuid

import pytest

from informer import InformerFactory, Object
from informer._model import rawjson
from tests.contract.player import Player, body, event, page
from tests.support import raw
from tests.support.objects import config_map

DEEP = b"[" * 5000 + b"]" * 5000


def repairs(caplog):
    return [record.fields["key"] for record in caplog.records if "was repaired" in record.message]


@pytest.mark.parametrize(
    ("stored", "read"),
    [
        (rb'{"a":"\ud83d"}', {"a": "\ufffd"}),
        (rb'{"\uDC00":"\ud83d\ud83d\ude00 \\ud83d"}', {"\ufffd": "\ufffd\U0001f600 \\ud83d"}),
        (b'{"a\xff":"\xed\xa0\xbd\xc3\xa9"}', {"a\ufffd": "\ufffd\ufffd\ufffd\xe9"}),
    ],
)
def test_bad_unicode_that_the_server_stores_is_cached_as_go_reads_it(
    real_cluster, namespace, caplog, stored, read
):
    client = real_cluster.client

    def store(name, data):
        text = b'{"metadata":{"name":"%b"},"revision":1,"data":%b}' % (name.encode(), data)
        path = f"/apis/apps/v1/namespaces/{namespace}/controllerrevisions"
        raw.send(client, "POST", path, body=text)

    store("listed", stored)
    store("plain", b'{"a":"b"}')
    with InformerFactory(client) as factory:
        revisions = factory.informer("controllerrevisions", namespace=namespace)
        revisions.wait_for_sync(10)
        store("watched", stored)

        assert revisions.wait_until("watched", bool, 10)["data"] == read
        assert revisions.get("listed")["data"] == read
        assert client.get("controllerrevisions", "listed", namespace) == revisions.get("listed")
        assert sorted(client.list("controllerrevisions", namespace)) == sorted(revisions)
    assert repairs(caplog) == [f"{namespace}/listed", f"{namespace}/watched"]


ODD = {
    "half a pair in a top-level key": (b"", rb',"\ud83d":1', True),
    "a bad byte in a top-level key": (b"", b',"\xff":1', True),
    "half a pair in a label": (rb',"labels":{"\ud83d":"\udfff"}', b"", True),
    "a bad byte in a key of the metadata": (b',"\xff":1', b"", True),
    "half a pair after deep nesting": (b"", rb',"deep":%b,"z":"\ud83d"' % DEEP, True),
    "a generation that is text": (b',"generation":"1"', b"", True),
    "a huge generation": (b',"generation":1e999', b"", True),
    "a deletion time that is a number": (b',"deletionTimestamp":5', b"", True),
    "huge numbers": (b"", b',"a":1e999,"b":%b' % (b"9" * 5000), False),
    "labels that are not text": (b',"labels":{"a":1e999,"b":%b,"n":[]}' % DEEP, b"", False),
    "labels that are a list": (b',"labels":[1]', b"", False),
    "a kind that is a number": (b"", b',"apiVersion":null,"kind":1e999', False),
}


@pytest.mark.parametrize(("metadata", "members", "repaired"), ODD.values(), ids=ODD)
@pytest.mark.usefixtures("no_collections")
def test_an_odd_object_is_cached_with_the_rest(tmp_path, caplog, metadata, members, repaired):
    def odd(name, version):
        plain = body(name, version, uid=uid)
        return plain.replace(b'},"data":{}', metadata + b'},"data":{"k":"v"}' + members)

    uid, player = uuid.uuid4().hex, Player(tmp_path)
    player.list = lambda call: [page(3, [body("a", 1), odd("listed", 2), body("z", 3)])]
    with player.informer() as informer:
        player.play([event("ADDED", odd("watched", 4)), event("MODIFIED", odd("watched", 5))])
        player.play([event("ADDED", body("last", 6))])
        informer.wait_until("default/last", bool, 10)

        assert [obj.name for obj in sorted(informer)] == ["a", "last", "listed", "watched", "z"]
        assert informer.list(label_selector="n>1") == []
        for obj in (informer.get("default/listed"), informer.get("default/watched")):
            assert (obj.kind, obj.at("data.k"), obj.deleting) == ("ConfigMap", "v", False)
            assert pickle.loads(pickle.dumps(obj)) == obj
    assert repairs(caplog) == (["default/listed", "default/watched"] if repaired else [])


@pytest.mark.parametrize("item", [b"null", b"7", b"{}", b'{"metadata":[]}', b'{"metadata":{"name":5}}'])
def test_an_item_that_is_no_object_is_left_out_of_a_list_with_a_warning(tmp_path, caplog, item):
    player = Player(tmp_path)
    player.list = lambda call: [page(3, [body("a", 1), item, item, body("z", 3)])]
    with player.informer() as informer:
        assert [obj.name for obj in sorted(informer)] == ["a", "z"]
    assert caplog.text.count("is left out") == 1


def test_valid_text_is_never_mended():
    text = json.dumps(["\U0001f600", "\\ud83d", "\\\U0001f600", "\ufffd"]).encode()
    assert rawjson.mend(text) == text


def test_half_a_pair_in_a_body_is_refused_without_being_quoted():
    with pytest.raises(ValueError, match="half a surrogate pair") as refusal:
        Object.from_dict(config_map("a", data={"k": "hunter2\ud83d"}))
    assert "hunter2" not in repr(refusal.value) and refusal.value.__context__ is None


@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt, GeneratorExit, BaseException])
def test_whatever_a_transform_raises_costs_only_that_objects_body(fake_cluster, caplog, error):
    def transform(body):
        if body["metadata"]["name"] == "bad":
            raise error
        return body

    with InformerFactory(fake_cluster.client) as factory:
        informer = factory.informer("configmaps", namespace="default", transform=transform)
        for name in ("bad", "good"):
            fake_cluster.client.create(config_map(name))

        assert informer.wait_until("good", bool, 10)["data"] == {"n": "0"}
        with pytest.raises(ValueError, match="transform failed"):
            informer.get("bad")["data"]
    assert "key=default/bad" in caplog.text
