"""A write with a field that the server does not know is refused, rather than stored without that field."""

import pytest

from informer import ApiError, Client
from tests.support.objects import config_map, new_namespace
from tests.support.operators import Async, Plain, Stage

MISSPELLED = {"ingress": [{"_from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}


def policy(name, namespace, **spec):
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"podSelector": {}, **spec},
    }


def writes_of(client, namespace):
    stored = client.create(policy("stored", namespace))
    return [
        lambda: client.create(policy("new", namespace, **MISSPELLED)),
        lambda: client.update(policy("stored", namespace, **MISSPELLED)),
        lambda: client.patch(stored, {"spec": MISSPELLED}),
        lambda: client.patch(
            stored, [{"op": "add", "path": "/spec/ingress", "value": MISSPELLED["ingress"]}]
        ),
    ]


@pytest.mark.usefixtures("either_client")
def test_a_network_policy_with_a_misspelled_field_is_refused_by_every_write(cluster):
    client = cluster.client
    namespace = new_namespace(client)

    for write in writes_of(client, namespace):
        with pytest.raises(ApiError, match=r'unknown field "spec.ingress\[0\]._from".*strict=False'):
            write()
    with pytest.raises(ApiError, match="_from"):
        client.apply(policy("stored", namespace, **MISSPELLED), field_manager="test")

    assert [each.at("spec.ingress") for each in client.list("networkpolicies", namespace)] == [None]


def test_a_client_that_is_not_strict_lets_the_server_drop_the_field(cluster):
    for client in (
        Client(cluster.api_client, strict=False),
        Client.from_kubeconfig(cluster.kubeconfig, strict=False),
    ):
        with client:
            for write in writes_of(client, new_namespace(client)):
                assert write().at("spec.ingress") == [{}]


@pytest.mark.usefixtures("either_client")
def test_an_unknown_field_is_refused_on_a_subresource(real_cluster, namespace):
    client = real_cluster.client
    account = {
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": "a", "namespace": namespace},
    }
    client.create(account)
    token = {**account, "apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest"}

    with pytest.raises(ApiError, match=r"status\.fase"):
        client.patch(client.get("namespaces", namespace), {"status": {"fase": "x"}}, subresource="status")
    with pytest.raises(ApiError, match=r"spec\.expiration_seconds"):
        client.create({**token, "spec": {"expiration_seconds": 600}})


def test_the_error_for_a_large_object_still_names_the_field(cluster):
    client = cluster.client
    large = client.create(config_map("a", new_namespace(client), data={"text": "x" * 50_000}))

    with pytest.raises(ApiError, match='unknown field "dta"'):
        client.patch(large, {"dta": {"a": "1"}})


def test_the_error_for_a_secret_names_the_field_and_no_value(cluster):
    client = cluster.client
    forged = 'strict decoding error: unknown field "hunter2"'
    metadata = {"name": "a", "namespace": new_namespace(client), "annotations": {"a": forged}}
    body = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"a": "hunter2"}}
    wrong = {"string_data": {"b": "hunter2"}}
    stored = client.create(body)

    for write in (
        lambda: client.create(body | wrong),
        lambda: client.update(body | wrong),
        lambda: client.patch(stored, wrong),
        lambda: client.apply(body | wrong, field_manager="test"),
    ):
        with pytest.raises(ApiError, match="string_data") as caught:
            write()
        told = f"{caught.value} {caught.value.details}"
        assert "hunter2" not in told and "aHVudGVyMg" not in told


@pytest.mark.parametrize("way", [Plain, Async])
def test_the_client_of_a_controller_is_strict(real_cluster, way):
    refusals = []

    async def script(operator, obj):
        try:
            if way is Async:
                await operator.client.patch_async(obj, {"dta": {}})
            else:
                operator.client.patch(obj, {"dta": {}})
        except ApiError as error:
            refusals.append(str(error))

    with Stage(real_cluster, way) as stage:
        stage.owner()
        stage.start(script)

    assert refusals and all('unknown field "dta"' in each for each in refusals)
