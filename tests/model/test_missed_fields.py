"""to_model refuses a class that would give a default although the object has the value."""

from dataclasses import dataclass, field, make_dataclass
from typing import Any

import msgspec
import pydantic
import pytest
from kubernetes import client as official
from pydantic import AliasChoices, AliasPath, Field

from informer import Object


def as_dataclass(name, /, **fields):
    made = [(key, hint, field(default=None)) for key, hint in fields.items()]
    return make_dataclass(name, made, frozen=True)


def as_struct(name, /, **fields):
    return msgspec.defstruct(name, [(key, hint, None) for key, hint in fields.items()], frozen=True)


def as_pydantic(name, /, **fields):
    made = {key: (hint, None) for key, hint in fields.items()}
    return pydantic.create_model(name, __config__={"frozen": True}, **made)


REMEDIES = {
    as_dataclass: "name the field podIP",
    as_struct: 'msgspec.field(name="podIP")',
    as_pydantic: 'Field(alias="podIP")',
}
each_kind_of_class = pytest.mark.parametrize("make", REMEDIES)


def site(**content):
    return Object.from_dict({"apiVersion": "a.b/v1", "kind": "Site", "metadata": {"name": "a"}, **content})


@each_kind_of_class
@pytest.mark.parametrize(
    ("hint", "wrap"),
    [
        (lambda item: item, lambda item: item),
        (lambda item: item | None, lambda item: item),
        (lambda item: dict[str, list[item]], lambda item: {"a": [{}, item]}),
        (lambda item: dict[int, item], lambda item: {"1": item}),
        (lambda item: tuple[item, ...], lambda item: [item]),
        (lambda item: frozenset[item], lambda item: [{}, item]),
    ],
)
def test_a_field_that_is_missed_by_its_spelling_is_refused_every_time(make, hint, wrap):
    cls = make("Site", spec=hint(make("Item", pod_ip=str)))
    site(spec=wrap({"other": 1})).to_model(cls)

    for _ in range(2):
        with pytest.raises(ValueError, match=r"Item\.pod_ip") as caught:
            site(spec=wrap({"podIP": "hidden"})).to_model(cls)
        assert REMEDIES[make] in str(caught.value) and "hidden" not in str(caught.value)


@each_kind_of_class
@pytest.mark.parametrize("others", [{}, {"kind": str}, {"metadata": dict}])
@pytest.mark.parametrize("name", ["volumeNames", "volume_names"])
def test_a_class_that_describes_the_spec_is_refused(make, others, name):
    with pytest.raises(ValueError, match="a field `spec: Spec`"):
        site(spec={"volumeNames": ["a"]}).to_model(make("Spec", **{name: list[str]}, **others))


@each_kind_of_class
def test_a_class_that_describes_the_status_or_skips_an_inner_spec_is_refused(make):
    with pytest.raises(ValueError, match="a field `status: Status`"):
        site(spec={}, status={"phase": "Up"}).to_model(make("Status", phase=str))
    cls = make("Site", spec=make("Spec", template=make("PodSpec", nodeName=str)))
    with pytest.raises(ValueError, match="a field `spec: PodSpec`"):
        site(spec={"template": {"spec": {"nodeName": "a"}}}).to_model(cls)


def test_the_official_model_of_a_spec_is_refused():
    with pytest.raises(ValueError, match="a field `spec: V1ServiceSpec`"):
        site(spec={"type": "NodePort"}).to_model(official.V1ServiceSpec)


def test_the_error_for_a_required_field_gives_the_remedy():
    @dataclass
    class Spec:
        volume_names: list[str]

    with pytest.raises(ValueError, match=r"(?s)volume_names.*describes the whole object"):
        site(spec={"volumeNames": []}).to_model(Spec)


@each_kind_of_class
def test_a_field_that_is_simply_absent_takes_its_default(make):
    obj = site(spec={"scaling": {"replicas": 3}, "status": "on", "size": 1})

    assert obj.to_model(make("Site", spec=make("Spec", replicas=int))).spec.replicas is None
    assert obj.to_model(make("Site", status=dict)).status is None
    assert obj.to_model(make("Site", spec=dict, size=int)).size is None


def test_the_other_ways_in_which_pydantic_fills_a_field_are_respected():
    class Item(pydantic.BaseModel):
        pod_ip: str = ""

    class Flat(pydantic.BaseModel):
        node_name: str = Field("", validation_alias=AliasPath("spec", "nodeName"))
        replicas: int = Field(0, validation_alias=AliasPath("status", "replicas"))
        item: Item | None = Field(None, validation_alias=AliasChoices("entry", "theItem"))

    class Unwrapped(pydantic.BaseModel):
        replicas: int = 0

        @pydantic.model_validator(mode="before")
        @classmethod
        def unwrap(cls, data: Any):
            return data["spec"]

    obj = site(spec={"nodeName": "a", "replicas": 3})
    assert obj.to_model(Flat) == Flat.model_construct(node_name="a")
    assert obj.to_model(Unwrapped).replicas == 3
    with pytest.raises(ValueError, match=r"Item\.pod_ip"):
        site(theItem={"podIP": "a"}).to_model(Flat)
