"""Users' own models as bodies."""

from dataclasses import dataclass
from typing import Any

import msgspec
import pydantic
import pytest
from pydantic.alias_generators import to_camel

from informer import Object, adopt
from tests.support.objects import new_namespace


class StructMeta(msgspec.Struct, rename="camel"):
    name: str
    namespace: str | None = None
    generate_name: str | None = None


class StructMap(msgspec.Struct, rename="camel", omit_defaults=True):
    metadata: StructMeta
    data: dict[str, Any]
    binary_data: dict[str, str] | None = None
    api_version: str = "v1"
    kind: str = "ConfigMap"


@dataclass
class DataMeta:
    name: str
    namespace: str | None = None
    generateName: str | None = None


@dataclass
class DataMap:
    metadata: DataMeta
    data: dict[str, Any]
    binaryData: dict[str, str] | None = None
    apiVersion: str = "v1"
    kind: str = "ConfigMap"


class Camel(pydantic.BaseModel, alias_generator=to_camel):
    pass


class PydanticMeta(Camel):
    name: str
    namespace: str | None = None
    generate_name: str | None = None


class PydanticMap(Camel):
    metadata: PydanticMeta
    data: dict[str, Any]
    binary_data: dict[str, str] | None = None
    api_version: str = "v1"
    kind: str = "ConfigMap"


MODELS = pytest.mark.parametrize(
    ("cls", "meta"), [(StructMap, StructMeta), (DataMap, DataMeta), (PydanticMap, PydanticMeta)]
)
OWNER = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a", "uid": "1"}}


@MODELS
def test_a_model_is_a_body_for_all_but_update(cluster, cls, meta, caplog):
    client = cluster.client
    model = cls(metadata=meta(name="a", namespace=new_namespace(client)), data={"a": "1"})

    assert client.create(model).to_model(cls) == model
    assert client.apply(model, field_manager="test")["data"] == {"a": "1"}
    assert client.patch(model, {"data": {"a": "2"}})["data"] == {"a": "2"}
    with pytest.raises(TypeError, match=f"wipe the fields that {cls.__name__} lacks"):
        client.update(model)
    assert client.delete(model) is None
    assert not caplog.records


@MODELS
def test_none_is_left_out_of_a_whole_body_but_is_null_inside_a_dict(cls, meta):
    model = cls(metadata=meta(name="a"), data={"none": None, "list": [None, {"deep": meta(name="b")}]})

    body = adopt(model, OWNER)

    del body["metadata"]["ownerReferences"]
    data = {"none": None, "list": [None, {"deep": {"name": "b"}}]}
    assert body == {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": data}
    inside = Object.from_dict({"metadata": {"name": "a"}, "spec": meta(name="b")})
    assert inside["spec"] == {"name": "b", "namespace": None, "generateName": None}


def test_a_class_in_place_of_a_model_is_refused():
    with pytest.raises(TypeError, match="expected an Object, a dict or a model"):
        adopt(DataMap, OWNER)
