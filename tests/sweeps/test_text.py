"""Any string that the server can store survives every way of writing and reading it."""

import base64
import pickle
import random

import pytest

from informer import InformerFactory
from informer._client.guarded import Edit, edit_finalizers
from informer._transport.channel import BlockingChannel, run_inline
from tests.support.objects import Widgets, config_map

# What JSON, YAML or Go treats specially: controls, line breaks, marks, non-characters, and syntax.
CHARACTERS = [
    *map(chr, range(0xA2)),
    *"\xad\u200b\u2028\u2029\u202e\ud7ff\ue000\ufdd0\ufeff\ufffd\ufffe\uffff\U00010000\U0001f600\U0010ffff",
]
WORDS = [
    *(
        "",
        "<<",
        "=",
        "~",
        "null",
        "true",
        "no",
        "1e3",
        "0x1F",
        "1:30",
        "2026-01-01",
        "---",
        "...",
        "? ",
        ": ",
    ),
    *(
        "\r\n",
        " #",
        "&a",
        "*a",
        "!!binary",
        "$patch",
        "\\u2028",
        "\\ud83d",
        "\\uFFFD",
        "\\/",
        '":',
        "e\u0301",
    ),
]


def texts(seed):
    """Each awkward piece alone and between spaces, long runs of some, and random mixtures."""
    pieces, rng = CHARACTERS + WORDS, random.Random(seed)
    if seed == 0:
        return [*pieces, *(f"a {piece} b" for piece in pieces), "k" * 1100, "\x7f" * 200, 'é" ' * 700]
    return [
        "".join(rng.choice([rng.choice(pieces), " ", chr(rng.randrange(0xE000, 0x110000))]) for _ in range(n))
        for n in rng.choices(range(1, 12), k=200)
    ]


def written_every_way(client, body, field):
    """The replies to writing `body[field]` by each call, each to an object of its own."""

    def named(name, content):
        return {**body, "metadata": {**body["metadata"], "name": name}, field: content}

    value = body[field]
    yield client.create(named("created", value))
    yield client.apply(named("applied", value), field_manager="sweep")
    yield client.update({**client.create(named("updated", {})), field: value})
    yield client.patch(client.create(named("merged", {})), {field: value})
    add, test = ({"op": op, "path": f"/{field}", "value": value} for op in ("add", "test"))
    yield client.patch(client.patch(client.create(named("patched", {})), [add]), [test])


def check(client, resource, body, field):
    with InformerFactory(client) as factory:
        watched = factory.informer(resource, namespace=body["metadata"]["namespace"])
        watched.wait_for_sync()
        replies = list(written_every_way(client, body, field))
        watched.wait_for_write(replies[-1])
        copies = [*replies, *watched, *client.list(resource, body["metadata"]["namespace"])]
    assert len(copies) == 15
    for obj in copies:
        assert obj[field] == pickle.loads(pickle.dumps(obj))[field] == body[field], obj.name
    return replies[0]


@pytest.mark.parametrize("seed", range(3))
def test_text_survives_in_a_built_in_kind_and_its_model(real_cluster, namespace, seed):
    client, data = real_cluster.client, {f"k{n}": text for n, text in enumerate(texts(seed))}

    model = check(client, "configmaps", config_map("a", namespace, data=data), "data").to_model()

    assert model.data == data
    assert client.update(model)["data"] == data


def test_text_survives_as_keys_and_values_of_a_custom_kind(real_cluster, namespace):
    widgets = Widgets().install(real_cluster.client)
    spec = {text: [text] for seed in range(3) for text in texts(seed)}
    spec["numbers"] = [2**63 - 1, -1.5e-7, True]
    check(real_cluster.client, widgets.name, widgets.body("a", namespace, spec=spec), "spec")


def test_text_survives_as_a_secrets_string_data(real_cluster, namespace):
    strings = {f"k{n}": text for n, text in enumerate(texts(0))}
    body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a", "namespace": namespace}}

    stored = real_cluster.client.apply({**body, "stringData": strings}, field_manager="sweep")["data"]

    assert {key: base64.b64decode(value).decode() for key, value in stored.items()} == strings


def test_no_annotation_keeps_a_finalizer_and_its_mark_from_going_on(real_cluster, namespace):
    client, notes = real_cluster.client, {f"k{n}": text for n, text in enumerate(texts(0))}
    obj = client.create(config_map("a", namespace, annotations=notes))

    call = client._rest.call(BlockingChannel)
    marked = run_inline(edit_finalizers(call, obj, lambda _: Edit(["example.com/f"], {"mark": "1"})))

    assert (marked.finalizers, marked.annotations) == (["example.com/f"], {**notes, "mark": "1"})
