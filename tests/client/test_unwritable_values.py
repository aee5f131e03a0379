"""A value that JSON would turn into something else is refused, with its field and without itself."""

import base64
import copy
import dataclasses
import enum
import traceback
from decimal import Decimal
from typing import Any

import msgspec
import pydantic
import pytest
from kubernetes import client as official
from kubernetes_asyncio import client as asyncio_models

from informer import Object, adopt
from tests.support.objects import Widgets, config_map, new_namespace
from tests.support.operators import Async, Plain, Stage

ENCODED = base64.b64encode(b"hunter2")
OWNER = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a", "uid": "1"}}
VALUES = {
    "bytes": (ENCODED, TypeError, r"\.decode\(\)"),
    "bytearray": (bytearray(b"hunter2"), TypeError, r"\.decode\(\)"),
    "memoryview": (memoryview(b"hunter2"), TypeError, r"\.decode\(\)"),
    "binary": (b"\xffhunter2", TypeError, r"\.decode\(\)"),
    "SecretStr": (pydantic.SecretStr("hunter2"), TypeError, "get_secret_value"),
    "SecretBytes": (pydantic.SecretBytes(b"hunter2"), TypeError, "get_secret_value"),
    "Secret": (pydantic.Secret[str]("hunter2"), TypeError, "get_secret_value"),
    "inf": (float("-inf"), ValueError, "finite"),
    "nan": (float("nan"), ValueError, "finite"),
    "Decimal": (Decimal("NaN"), ValueError, "finite"),
    "huge": (2**64 + 1, ValueError, "pass a string"),
}


@dataclasses.dataclass
class AsDataclass:
    inner: Any


class AsStruct(msgspec.Struct):
    renamed: Any = msgspec.field(name="inner")


class AsPydantic(pydantic.BaseModel):
    renamed: Any = pydantic.Field(alias="inner")


class WithExtras(pydantic.BaseModel, extra="allow"):
    pass


# The models of newer versions of the package would refuse such a value themselves.
unchecked_secret = getattr(official.V1Secret, "model_construct", official.V1Secret)
HOLDERS = {
    "dict": (lambda value: {"inner": value}, "inner"),
    "list": (lambda value: {"inner": [None, (value,)]}, r"inner\[1\]\[0\]"),
    "dataclass": (AsDataclass, "inner"),
    "Struct": (AsStruct, "inner"),
    "pydantic": (lambda value: AsPydantic(inner={"a": AsDataclass(value)}), r"inner\.a\.inner"),
    "extra": (lambda value: WithExtras(inner=value), "inner"),
    "root": (lambda value: pydantic.RootModel[dict[str, Any]]({"inner": value}), "inner"),
    "official": (lambda value: unchecked_secret(data={"a": value}), r"data\.a"),
    "asyncio": (lambda value: asyncio_models.V1Secret(string_data={"a": value}), r"stringData\.a"),
}


def assert_refused(write, error, match):
    with pytest.raises(error, match=match) as caught:
        write()
    told = "".join(traceback.format_exception(caught.value.with_traceback(None)))
    assert "hunter2" not in told and ENCODED.decode() not in told and caught.value.__context__ is None


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("name", VALUES)
def test_such_a_value_is_refused_at_any_depth_of_any_body(name, holder):
    (value, error, remedy), (hold, path) = VALUES[name], HOLDERS[holder]
    body = {"metadata": {"name": "a"}, "spec": hold(value)}

    for write in (lambda: adopt(body, OWNER), lambda: Object.from_dict(body)):
        assert_refused(write, error, rf"^spec\.{path} .*{remedy}")


@pytest.mark.parametrize("way", [Plain, Async])
def test_every_write_refuses_such_a_value(cluster, way, either_client):
    with Stage(cluster, way) as stage:
        client, owner, operator = stage.client, stage.owner(a="1"), stage.start()
        for value, error, _ in (VALUES[name] for name in ("bytes", "SecretStr", "nan")):
            data = {"data": {"a": value}}
            body, operation = {**owner, **data}, {"op": "add", "path": "/data", "value": data}
            for write, *args in (
                (client.create, stage.body("Secret", "new", **data)),
                (client.update, body),
                (lambda body: client.apply(body, field_manager="test", force=True), body),
                (client.patch, owner, data),
                (client.patch, owner, [operation]),
                (operator.call, "ensure", stage.body("Secret", "new", **data), owner),
                (operator.call, "set_status", owner, data),
            ):
                assert_refused(lambda write=write, args=args: write(*args), error, r"data\.a ")

        assert stage.get("configmaps", "owner") == owner and stage.names() == []


def test_bytes_are_refused_as_a_key_and_inside_an_enum():
    for data in ({b"hunter2": "a"}, {"a": enum.Enum("Key", {"A": b"hunter2"}).A}):
        assert_refused(lambda data=data: adopt(config_map("a", data=data), OWNER), TypeError, "^data.*bytes")


def secret_class(way, hint, key="data"):
    fields = {"apiVersion": str, "kind": str, "metadata": dict[str, Any], key: dict[str, hint]}
    if way == "pydantic":
        return pydantic.create_model("Secret", **{name: (each, ...) for name, each in fields.items()})
    return (msgspec.defstruct if way == "Struct" else dataclasses.make_dataclass)("Secret", [*fields.items()])


def head(namespace="default"):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a", "namespace": namespace}}


@pytest.mark.parametrize("way", ["dataclass", "Struct", "pydantic"])
def test_a_field_that_is_declared_as_bytes_is_written_back_as_it_was_read(cluster, way):
    client, cls = cluster.client, secret_class(way, bytes)
    strings = {"a": "hunter2", "b": "password", "c": ""}
    stored = client.create({**head(new_namespace(client)), "stringData": strings})

    assert client.apply(copy.deepcopy(stored.to_model(cls)), field_manager="test")["data"] == stored["data"]
    assert_refused(lambda: client.create(cls(**head(), data={"a": ENCODED})), TypeError, r"^data\.a ")
    as_text = secret_class(way, bytes, "stringData")(**head(), stringData={"a": b"hunter2"})
    assert_refused(lambda: client.create(as_text), TypeError, r"^stringData\.a ")


def test_a_pydantic_model_that_says_how_to_write_such_a_value_is_obeyed():
    class Spec(pydantic.BaseModel):
        password: pydantic.SecretStr
        key: pydantic.Base64Bytes
        limit: float
        private: pydantic.SecretStr = pydantic.Field(exclude=True)

        @pydantic.field_serializer("password", when_used="json")
        def reveal(self, value):
            return value.get_secret_value()

        @pydantic.field_serializer("limit")
        def in_words(self, value):
            return "unlimited"

    spec = Spec(password="hunter2", key=ENCODED, limit=float("inf"), private="a")

    written = adopt({"spec": spec}, OWNER)["spec"]

    assert written == {"password": "hunter2", "key": ENCODED.decode(), "limit": "unlimited"}


def test_numbers_that_the_server_keeps_are_written(real_cluster, namespace):
    client = real_cluster.client
    spec = {"most": 2**63 - 1, "float": 1.2345678901234567e19, "digits": "9" * 30, "cpu": Decimal("0.5")}
    stored = client.create(Widgets().install(client).body("a", namespace, spec=spec))

    assert client.update(stored.to_dict()) == stored
    assert (stored.at("spec.most"), stored.at("spec.cpu")) == (2**63 - 1, "0.5")
