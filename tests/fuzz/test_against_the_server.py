"""The real API server is the judge of selectors, of how deep an object can be, and of what a URL means."""

import itertools
import json
import random

import pytest

from informer import ApiError, InformerFactory, NotFound
from informer._model.selectors import field_selector, label_selector
from tests.support import raw
from tests.support.objects import Recorder, Widgets, config_map

LABELS = [
    {},
    {"a": ""},
    {"a": "b"},
    {"a": "1", "b": "a"},
    {"a": "02", "in": "in"},
    {"b": "b", "x.y/a": "notin"},
]
ODD_NAMES = ["a?watch=true", "a#b", "a&limit=1", "a b+c", "a,b=c", "a\\b", "a;b", "é", "...", "a\r\nHost: b"]


def mutations(seeds, tokens, count):
    """The seeds, and texts a token or two away from them: about half are valid."""
    chance = random.Random(0)
    yield from ("".join(seed.split("|")) for seed in seeds)
    for _ in range(count):
        parts = chance.choice(seeds).split("|")
        for _ in range(chance.randint(1, 2)):
            at = chance.randint(0, len(parts))
            parts[at : at + chance.randint(0, 1)] = chance.choices(tokens, k=chance.randint(0, 1))
        yield "".join(parts)


def served(cluster, namespace, **query):
    """The names that the server selects, or None if it refuses. None of our parsing is on the way."""
    try:
        reply = raw.send(cluster.client, "GET", f"/api/v1/namespaces/{namespace}/configmaps", query)
    except ApiError as error:
        assert error.status == 400
        return None
    return sorted(item["metadata"]["name"] for item in json.loads(reply)["items"])


def parsed(parse, text):
    try:
        return parse(text)
    except ValueError:
        return None


def test_label_selectors_are_accepted_and_matched_as_by_the_server(real_cluster, namespace):
    create = real_cluster.client.create
    objects = [create(config_map(f"n{number}", namespace, labels=each)) for number, each in enumerate(LABELS)]
    seeds = [
        "",
        "a",
        "!|a",
        "a|=|b",
        "a|!=|b|,|b",
        "a|>|1",
        "a|<|2",
        "a| in |(|b|,|1|)",
        "a| notin |(|b|)|,|!|in",
    ]
    seeds += [f"a| in |({''.join(inside)})" for n in range(5) for inside in itertools.product("b,", repeat=n)]
    seeds += [
        "x.y/a|==|notin",
        "a|=|" + "b" * 63,
        "a|>|9223372036854775807",
        "a|>|9223372036854775808",
        "a>-1",
    ]
    tokens = [*"ab1,=!()<>/-_. \t\né*", "in", "notin", "==", "!="]
    wrong = []
    for text in dict.fromkeys(mutations(seeds, tokens, 900)):
        right, selector = served(real_cluster, namespace, labelSelector=text), parsed(label_selector, text)
        ours = selector and [obj.name for obj in objects if selector.matches(obj.labels)]
        rewritten = selector and served(real_cluster, namespace, labelSelector=str(selector))
        if not right == ours == rewritten:
            wrong.append((text, right, ours, str(selector), rewritten))
    assert not wrong, "\n".join(map(repr, wrong))


def test_field_selectors_are_accepted_and_matched_as_by_the_server(real_cluster, namespace):
    objects = [real_cluster.client.create(config_map(name, namespace)) for name in "ab"]
    seeds = [
        "",
        "metadata.name|=|a",
        "metadata.name|!=|a|,|metadata.namespace|!=|b",
        r"metadata.name|!=|a|\,|\=|\\",
    ]
    tokens = [*"ab,=!\\ (", "==", "!=", "metadata.name"]
    wrong = []
    for text in dict.fromkeys(mutations(seeds, tokens, 400)):
        right, selector = served(real_cluster, namespace, fieldSelector=text), parsed(field_selector, text)
        # Which fields a kind has is left to the server.
        known = selector and {each.field for each in selector.requirements} <= {
            "metadata.name",
            "metadata.namespace",
        }
        ours = [obj.name for obj in objects if selector.matches(obj.at)] if known else None
        rewritten = selector and served(real_cluster, namespace, fieldSelector=str(selector))
        if not right == ours == rewritten:
            wrong.append((text, right, ours, str(selector), rewritten))
    assert not wrong, "\n".join(map(repr, wrong))


def test_names_and_selectors_stay_text_in_a_url(real_cluster, namespace):
    client = real_cluster.client
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role"}  # a kind that allows any name
    roles = [
        client.create({**role, "metadata": {"name": name, "namespace": namespace}})
        for name in ["a", *ODD_NAMES]
    ]

    for each in roles[1:]:
        assert client.get("roles", each.name, namespace) == each
        assert client.list("roles", namespace, field_selector={"metadata.name": each.name}) == [each]
        client.delete(each)
        with pytest.raises(NotFound):
            client.get("roles", each.name, namespace)
    for name in ("..", ".", "", "../roles/a", "b/../a", "%61", "a/status"):
        with pytest.raises(ValueError, match="cannot be a name"):
            client.get("roles", name, namespace)
    for other in ("..", f"x/../{namespace}", f"{namespace}?"):
        with pytest.raises(ValueError, match="not the name of a namespace"):
            client.list("roles", other)

    assert client.list("roles", namespace) == roles[:1]


@pytest.mark.usefixtures("no_collections")
def test_an_object_9000_levels_deep_does_not_stop_an_informer(real_cluster, namespace):
    client, widgets = real_cluster.client, Widgets().install(real_cluster.client)

    def create_deep(name):
        text = json.dumps(widgets.body(name, namespace, spec={"deep": "HERE", "size": 1}))
        text = text.replace('"HERE"', "[" * 9000 + "]" * 9000)
        path = f"/apis/{widgets.group}/v1/namespaces/{namespace}/widgets"
        raw.send(client, "POST", path, body=text.encode())

    create_deep("listed")
    with InformerFactory(client) as factory:
        recorders = {}
        for options in ({"metadata_only": True}, {"keep_managed_fields": True}, {}):
            informer = factory.informer(widgets.name, namespace=namespace, **options)
            informer.add_handler(recorders.setdefault(informer, Recorder())).wait_for_sync()
        informer.add_index("size", "spec.size")
        create_deep("watched")
        client.delete(informer.get("listed"))
        client.create(widgets.body("plain", namespace))

        for recorder in recorders.values():
            assert recorder.wait_for(4) == [
                ("ADDED", "listed", "replay"),
                ("ADDED", "watched", "watch"),
                ("DELETED", "listed", "watch"),
                ("ADDED", "plain", "watch"),
            ]
        assert sorted(obj.name for obj in informer.by_index("size", 1)) == ["plain", "watched"]
    client.delete(widgets.crd)
