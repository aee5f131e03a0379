"""Subresources, Secrets and a busy server: the call works, or the error says what would."""

import kubernetes.client as official
import pytest

from informer import ApiError, Client, NotFound, UnknownResource
from tests.support.objects import Widgets, config_map

pytestmark = pytest.mark.usefixtures("either_client")

POD = {"containers": [{"name": "c", "image": "i"}]}


@pytest.fixture
def client(real_cluster):
    return Client.from_kubeconfig(real_cluster.kubeconfig)


def body(api_version, kind, namespace, **fields):
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": "a", "namespace": namespace},
        **fields,
    }


def test_a_write_to_a_subresource_that_the_kind_lacks_says_so(client, namespace):
    widgets = Widgets()
    del widgets.crd["spec"]["versions"][0]["subresources"]
    widget = client.create(widgets.install(client).body("a", namespace))

    for write in (
        lambda: client.patch(widget, {"status": {"a": 1}}, subresource="status"),
        lambda: client.patch(widget, [], subresource="status"),
        lambda: client.update(widget.to_dict(), subresource="status"),
        lambda: client.apply(widget, field_manager="m", subresource="status"),
    ):
        with pytest.raises(NotFound, match=r"has no subresource 'status'.*subresources: \{status: \{\}\}"):
            write()
    with pytest.raises(NotFound, match=r"has no subresource 'stats'.*It has .*status"):
        client.patch(client.get("ns", namespace), {}, subresource="stats")


def test_a_status_write_to_an_object_that_is_gone_blames_no_subresource(client, namespace):
    with pytest.raises(NotFound, match='pods "a" not found') as gone:
        client.patch(body("v1", "Pod", namespace), {}, subresource="status")
    assert "subresource" not in str(gone.value)


def test_the_error_for_a_scale_gives_the_call_that_works(client, namespace):
    template = {"metadata": {"labels": {"a": "b"}}, "spec": POD}
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    deployment = client.create(body("apps/v1", "Deployment", namespace, spec=spec))
    call = r'client\.patch\(obj, \{"spec": \{"replicas": 3\}\}, subresource="scale"\)'

    scale = client.patch(deployment, {"spec": {"replicas": 3}}, subresource="scale")

    assert (scale.kind, client.get("deploy", "a", namespace).at("spec.replicas")) == ("Scale", 3)
    for wrong in (scale, scale.to_model()):
        with pytest.raises(UnknownResource, match=call):
            client.update(wrong, subresource="scale")
    with pytest.raises(ApiError, match=call):
        client.update(deployment, subresource="scale")


def test_an_eviction_and_a_token_request_are_created_on_the_object_that_they_name(client, namespace):
    model = official.V1Eviction(metadata=official.V1ObjectMeta(name="a", namespace=namespace))
    for eviction in (body("policy/v1", "Eviction", namespace), model):
        client.create(body("v1", "Pod", namespace, spec=POD))

        assert client.create(eviction)["status"] == "Success"
        assert client.list("pods", namespace) == []
    with pytest.raises(NotFound, match='pods "a" not found'):
        client.create(model)
    with pytest.raises(UnknownResource, match=r"client\.create"):
        client.update(model, subresource="eviction")

    client.create(body("v1", "ServiceAccount", namespace))
    assert client.create(body("authentication.k8s.io/v1", "TokenRequest", namespace)).at("status.token")


def test_a_key_that_an_apply_of_string_data_no_longer_has_is_removed(client, namespace):
    def apply(**fields):
        return client.apply(body("v1", "Secret", namespace, **fields), field_manager="m").get("data")

    assert apply(stringData={"a": "1", "b": "2"}, data={"a": "", "c": "Mw=="}) == {
        "a": "MQ==",
        "b": "Mg==",
        "c": "Mw==",
    }
    assert apply(stringData={"a": "1"}) == {"a": "MQ=="}
    assert apply() is None


@pytest.mark.parametrize("call", ["create", "update", "apply", "patch"])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"data": {"good": "aHVudGVyMg==", "password": "hunter2!"}}, "data.password"),
        ({"data": {"pin": 271828}}, "data.pin"),
        ({"stringData": {"good": "hunter2", "pin": 271828}}, "stringData.pin"),
        ({"stringData": "hunter2"}, "stringData"),
        ({"immutable": "hunter2"}, "immutable"),
        (
            {
                "type": 271828,
                "stringData": {"a": "json: cannot unmarshal a into Go struct field A.hunter2 of"},
            },
            "type",
        ),
    ],
)
def test_a_refused_secret_names_the_field_and_never_a_value(client, namespace, call, fields, named):
    secret = body("v1", "Secret", namespace, **fields)
    stored = client.create(body("v1", "Secret", namespace))
    write = {
        "create": lambda: client.create(secret),
        "update": lambda: client.update(secret),
        "apply": lambda: client.apply(secret, field_manager="m"),
        "patch": lambda: client.patch(stored, fields),
    }[call]

    with pytest.raises(ApiError, match=rf"\b{named}: ") as refusal:
        write()

    said = f"{refusal.value!r} {refusal.value.details} {refusal.value.__context__!r}"
    assert not any(value in said for value in ("hunter2", "aHVudGVy", "271828"))


def test_a_long_retry_after_is_raised_at_once_by_a_call_with_no_timeout(proxy, namespace):
    client = proxy.client
    client.list("configmaps", namespace)
    for call in (
        lambda: client.create(config_map("a", namespace)),
        lambda: client.list("configmaps", namespace),
    ):
        proxy.fail_next(429, headers={"Retry-After": "30"})
        with pytest.raises(ApiError) as busy:
            call()
        assert (busy.value.status, busy.value.retry_after) == (429, 30)
