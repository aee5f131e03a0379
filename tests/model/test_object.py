import base64
import copy
import dataclasses
import json
import os
import pickle
import subprocess
import sys

import msgspec
import pydantic
import pytest

from informer import Object, Resource
from informer._client.decoder import ObjectReader
from informer._model import rawjson
from tests.support.packing import listed

PODS = Resource("", "v1", "pods", "Pod")
SECRETS = Resource("", "v1", "secrets", "Secret")


def pod(name="web", **metadata):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": "shop",
            "uid": "u1",
            "resourceVersion": "7",
            "labels": {"a.b/c": "d"},
            "finalizers": ["example.com/f"],
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "rs", "uid": "u0"}],
            **metadata,
        },
        "spec": {
            "nodeName": "n1",
            "priority": 0,
            "containers": [
                {"name": "app", "image": "app:1", "ports": [{"containerPort": 80}, {"containerPort": 443}]},
                {"name": "log", "image": "log:2"},
            ],
        },
    }


def received(body, resource=PODS, reader=None, **options):
    return (reader or ObjectReader(resource, **options)).read(rawjson.members(json.dumps(body).encode()))


def test_metadata_is_read_as_attributes():
    obj = Object.from_dict(pod(generation=3))

    assert (obj.name, obj.namespace, obj.key, obj.uid) == ("web", "shop", "shop/web", "u1")
    assert (obj.resource_version, obj.generation, obj.kind, obj.api_version) == ("7", 3, "Pod", "v1")
    assert (obj.labels, obj.annotations, obj.finalizers) == ({"a.b/c": "d"}, {}, ["example.com/f"])
    assert obj.owner_references[0]["name"] == "rs"
    assert not obj.deleting and not obj.partial
    node = Object.from_dict({"metadata": {"name": "n1", "labels": None, "deletionTimestamp": "2026-01-01"}})
    assert (node.namespace, node.key, node.labels, node.deleting) == (None, "n1", {}, True)


def test_nothing_read_from_an_object_can_change_it():
    obj = Object.from_dict(pod())

    obj["spec"]["containers"].clear()
    obj.at("spec.containers").clear()
    obj.to_dict()["metadata"].clear()
    for change in (lambda: obj.labels.update(x="y"), obj.finalizers.clear, obj.owner_references[0].clear):
        with pytest.raises(TypeError, match="read-only"):
            change()
    with pytest.raises(AttributeError):
        obj.name = "other"

    assert obj.to_dict() == dict(obj) == json.loads(obj.to_json()) == pod()
    assert json.dumps(obj.labels) == '{"a.b/c": "d"}'
    assert type(copy.deepcopy(obj.labels)) is dict


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("spec.nodeName", "n1"),
        ("spec.priority", 0),
        ("kind", "Pod"),
        ("spec.containers[1].image", "log:2"),
        ("spec.containers[*].image", ["app:1", "log:2"]),
        ("spec.containers[*].ports[*].containerPort", [80, 443]),
        (("metadata", "labels", "a.b/c"), "d"),
        ('metadata.labels["a.b/c"]', "d"),
        ("status.phase", "default"),
        ("spec.containers[2]", "default"),
        ("spec.nodeName.deeper", "default"),
    ],
)
def test_at_reads_one_field(path, value):
    assert Object.from_dict(pod()).at(path, "default") == value


def test_attribute_access_shows_the_right_spelling():
    obj = Object.from_dict(pod())
    for name in ("metadata", "spec"):
        with pytest.raises(AttributeError, match=rf'obj\["{name}"\]'):
            getattr(obj, name)


def test_objects_compare_by_content_however_they_are_held():
    held = listed([received(pod(f"web-{n}")) for n in range(400)])
    plain = Object.from_dict(dict(reversed(pod("web-399").items())))

    assert sys.getsizeof(held[-1]) < sys.getsizeof(plain) / 3
    assert held[-1] == plain and hash(held[-1]) == hash(plain)
    assert plain != Object.from_dict({**pod("web-399"), "spec": {}})
    assert [obj.to_dict() for obj in held] == [pod(f"web-{n}") for n in range(400)]
    assert sorted([held[1], held[0]]) == held[:2]


def test_a_pickle_of_a_compressed_object_opens_in_another_process():
    last = listed([received(pod()) for _ in range(400)])[-1]
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).to_json().decode())"

    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(last))

    assert json.loads(output) == pod()


STORED_PICKLE = (
    "gASV0QAAAAAAAABdlCiMCGluZm9ybWVylIwGT2JqZWN0lJOUKYGUKEsBjAJ2MZSMA1BvZJSMBXdob2xllEMoeyJtZXRhZGF0YSI6"
    "eyJuYW1lIjoiYSJ9LCJzcGVjIjp7IngiOjF9fZR0lGJoAymBlChLAWgFaAaMC3RyYW5zZm9ybWVklEMZeyJtZXRhZGF0YSI6eyJu"
    "YW1lIjoiYSJ9fZR0lGJoAymBlChLAWgFaAaMCG1ldGFkYXRhlEMZeyJtZXRhZGF0YSI6eyJuYW1lIjoiYSJ9fZR0lGJlLg=="
)


def test_a_stored_pickle_of_format_1_opens_whole():
    whole, transformed, metadata = pickle.loads(base64.b64decode(STORED_PICKLE))

    assert whole.to_dict() == {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"x": 1}}
    assert transformed.partial and transformed.get("spec") is None
    with pytest.raises(ValueError, match="only its metadata"):
        metadata.get("spec")


def test_managed_fields_are_dropped_unless_asked_for():
    body = pod(managedFields=[{"manager": "kubectl"}], future="kept")

    assert received(body).to_dict() == pod(future="kept")
    assert received(body, keep_managed_fields=True).to_dict() == body


def test_a_field_of_a_metadata_only_object_does_not_pass_for_absent():
    obj = received({**pod(), "kind": "PartialObjectMetadata"}, metadata_only=True)

    assert (obj.kind, obj.partial, obj["metadata"]["name"]) == ("Pod", True, "web")
    for read in (
        lambda: obj["spec"],
        lambda: obj.get("spec"),
        lambda: obj.at("spec.x"),
        lambda: "spec" in obj,
    ):
        with pytest.raises(ValueError, match="only its metadata"):
            read()
    for whole in (obj.to_dict, obj.to_json, obj.to_model):
        with pytest.raises(ValueError, match="partial=True"):
            whole()
    assert obj.to_model(partial=True).metadata.name == "web"


def test_a_transform_changes_only_labels_and_annotations_of_the_metadata():
    def transform(body):
        return {"kind": "Other", "metadata": {"name": "x", "uid": "y", "annotations": {"k": "v"}}, "n": 1}

    obj = received(pod(), transform=transform)

    assert (obj.kind, obj.key, obj.uid, obj.finalizers) == ("Pod", "shop/web", "u1", ["example.com/f"])
    assert (obj.labels, obj.annotations, obj["n"], obj.get("spec"), obj.partial) == (
        {},
        {"k": "v"},
        1,
        None,
        True,
    )


@pytest.mark.parametrize(
    "transform", [lambda body: body["nope"], lambda body: None, lambda body: {"x": object()}]
)
def test_a_failed_transform_leaves_the_metadata_and_is_logged_with_the_key(transform, caplog):
    obj = received(pod(), transform=transform)

    assert obj.labels == {"a.b/c": "d"}
    with pytest.raises(ValueError, match="transform failed"):
        obj.get("spec")
    assert "key=shop/web" in caplog.text


def test_to_model_gives_the_official_model_or_a_class_of_ones_own():
    @dataclasses.dataclass
    class AsDataclass:
        kind: str

    class AsStruct(msgspec.Struct):
        kind: str

    class AsPydantic(pydantic.BaseModel):
        kind: str

    obj = Object.from_dict(pod())

    assert type(obj.to_model()).__name__ == "V1Pod"
    assert obj.to_model().spec.containers[0].ports[1].container_port == 443
    for cls in (AsDataclass, AsStruct, AsPydantic):
        assert obj.to_model(cls) == cls(kind="Pod")


def test_a_custom_kind_with_a_built_in_name_gets_no_official_model():
    with pytest.raises(TypeError, match="no model for Service"):
        Object.from_dict({**pod(), "apiVersion": "serving.knative.dev/v1", "kind": "Service"}).to_model()


def test_a_pod_that_the_official_model_refuses_can_still_be_read():
    obj = received({**pod(), "spec": {"nodeName": "n1"}})

    assert obj.at("spec.nodeName") == "n1"
    with pytest.raises(ValueError, match="containers"):
        obj.to_model()


def test_secret_data_is_in_no_repr_and_no_error():
    class Wrong(pydantic.BaseModel):
        data: dict[str, int]

    obj = received(
        {"metadata": {"name": "s", "resourceVersion": "3"}, "data": {"k": "aHVudGVyMg=="}}, SECRETS
    )

    with pytest.raises(ValueError) as failure:
        obj.to_model(Wrong)

    assert repr(obj) == str(obj) == "<Secret s rv=3>"
    assert "aHVudGVy" not in str(failure.value) and failure.value.__context__ is None


def test_no_compression_dictionary_is_made_from_secrets():
    body = {"metadata": {"name": "s"}, "data": {"k": base64.b64encode(os.urandom(3000)).decode()}}

    last = listed([received(body, SECRETS) for _ in range(100)])[-1]

    # With an earlier copy as the dictionary it would shrink to almost nothing.
    assert 3000 < len(last._body.frame) < 4000


@pytest.mark.parametrize("body", [{}, {"metadata": {}}, {"metadata": "x"}, {"metadata": {"name": 1}}])
def test_from_dict_says_what_a_dict_lacks(body):
    with pytest.raises(ValueError, match="not a Kubernetes object"):
        Object.from_dict(body)
