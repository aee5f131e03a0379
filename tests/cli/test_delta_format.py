"""What `informer watch` prints for a change."""

import json

import pytest

from informer import Cause, Delta, DeltaType, Object
from informer._cli.watch import as_json, as_text
from informer._model import rawjson
from informer._model.object import Extent, build, object_type

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def thing(kind="Widget", name="a", api_version="v1", metadata=None, **fields):
    metadata = {"name": name, "namespace": "shop", **(metadata or {})}
    return Object.from_dict({"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields})


def update(old, new):
    return Delta(DeltaType.MODIFIED, new, old, Cause.WATCH)


def fields(old, new):
    return [line.strip() for line in as_text(update(old, new)).split("\n")[1:]]


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ({"a": {"b": 1, "c": 1}}, {"a": {"b": 2, "c": 1}}, ["spec.a.b: 1 -> 2"]),
        ({"a": "x"}, {"b": None}, ['spec.a: "x" -> (none)', "spec.b: (none) -> null"]),
        ({}, {"a": {"b.c/d": "é"}}, ['spec.a["b.c/d"]: (none) -> "é"']),
        ({}, {"a": {}}, ["spec.a: (none) -> {}"]),
        ({"a": [{"b": 1}, {"b": 1}]}, {"a": [{"b": 1}, {"b": 2}]}, ["spec.a[1].b: 1 -> 2"]),
        ({"a": ["x"]}, {"a": ["x", "y"]}, ['spec.a: ["x"] -> ["x","y"]']),
        ({"a": 1}, {"a": True}, ["spec.a: 1 -> true"]),
        ({"a": {"b": 1}}, {"a": 1}, ['spec.a: {"b":1} -> 1']),
    ],
)
def test_an_update_shows_each_changed_field(old, new, lines):
    assert fields(thing(spec=old), thing(spec=new, metadata={"resourceVersion": "2"})) == lines


def test_long_values_are_cut_to_where_they_differ():
    [line] = fields(*(thing(spec="x" * 5000 + word + "y" * 5000) for word in ("before", "after")))

    assert "xbeforey" in line
    assert "xaftery" in line
    assert len(line) < 250


def test_json_has_the_object_and_its_changes():
    new = thing(spec={"b": 2})

    assert json.loads(as_json(update(thing(spec={"a": 1}), new))) == {
        "type": "MODIFIED",
        "cause": "watch",
        "object": new.to_dict(),
        "changes": [{"path": "spec.a", "old": 1}, {"path": "spec.b", "new": 2}],
    }


@pytest.mark.parametrize("render", [as_text, as_json])
def test_no_value_of_a_secret_is_printed(render):
    def secret(value):
        annotations = {LAST_APPLIED: json.dumps({"data": {"password": value}}), "other.tool/copy": value}
        data = {"password": value, "same": "hunter0"}
        return thing("Secret", metadata={"annotations": annotations}, data=data, stringData={"raw": value})

    bare, old, new = thing("Secret"), secret("hunter1"), secret("hunter2")
    deltas = [update(old, new), update(bare, new), update(old, bare)]
    deltas += [Delta(type, new, None, Cause.WATCH) for type in (DeltaType.ADDED, DeltaType.DELETED)]

    printed = [render(delta) for delta in deltas]

    assert "hunter" not in "".join(printed)
    assert all("data.password" in text for text in printed[:3])
    assert "data.same" not in printed[0]


def test_a_kind_of_another_group_that_is_called_secret_is_shown():
    old, new = (thing("Secret", api_version="example.com/v1", data={"a": value}) for value in "xy")

    assert fields(old, new) == ['data.a: "x" -> "y"']


@pytest.mark.parametrize("render", [as_text, as_json])
@pytest.mark.parametrize("control", "\x00\x07\r\n\x1b\x7f\x85\x9b\u200f\u2028\u202e\u2066", ids=ord)
def test_control_characters_are_escaped_in_names_keys_and_values(render, control):
    old, new = (thing(name=f"a{control}", spec={f"k{control}": f"{n}{control}"}) for n in (1, 2))

    lines = render(update(old, new)).split("\n")

    assert len(lines) == (2 if render is as_text else 1)
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("render", [as_text, as_json])
@pytest.mark.usefixtures("no_collections")
def test_an_object_that_is_nested_too_deeply_is_still_named(render):
    def deep(leaf):
        text = b'{"metadata":{"name":"abyss"},"spec":%b%b%b}' % (b'{"a":' * 9000, leaf, b"}" * 9000)
        return build(rawjson.members(text), object_type("v1", "Widget", Extent.WHOLE))

    printed = render(update(deep(b"1"), deep(b"2")))

    assert "abyss" in printed
    assert "too deeply" in printed
