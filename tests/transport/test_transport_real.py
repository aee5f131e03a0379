"""Requests, refusals and logins against a real API server."""

import base64
import contextlib
from datetime import datetime

import pytest
from kubernetes.client import AuthenticationV1Api, CoreV1Api

from informer import AlreadyExists, ApiError, Client, Forbidden, InformerFactory, NotFound
from tests.support.control_plane import admin_token, ca_path
from tests.support.objects import config_map
from tests.support.scripted import Call, Server, SocksProxy, document, replace

pytestmark = pytest.mark.usefixtures("either_client")

VALUE = base64.b64encode(b"hunter2-hunter2").decode()
REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview", "metadata": {}}


@pytest.fixture
def config_for(real_cluster, tmp_path):
    cluster = {"certificate-authority": str(ca_path(real_cluster))}
    return lambda user: replace(tmp_path / "config", document(real_cluster.url, user, cluster=cluster))


def test_a_large_write_reaches_a_watch_and_a_compressed_list(real_cluster, namespace):
    client, data = real_cluster.client, {"a": "b" * 900_000}

    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        informer.wait_for_sync()
        informer.wait_for_write(client.create(config_map("big", namespace, data=data)))
        [listed] = client.list("configmaps", namespace, field_selector="metadata.name=big")

        assert informer.get("big", namespace)["data"] == listed["data"] == data


def test_the_servers_refusals_and_warnings_come_through(real_cluster, namespace, caplog):
    client = Client(strict=False)
    created = client.create({**config_map("a", namespace), "typo": 1})

    with pytest.raises(AlreadyExists, match='configmaps "a" already exists'):
        client.create(config_map("a", namespace))
    with pytest.raises(NotFound, match="could not find the requested resource"):
        client.patch(created, [], subresource="nothing")
    with pytest.raises(ApiError) as too_large:
        client.create(config_map("b", namespace, data={"a": "b" * 20_000_000}))

    assert too_large.value.status == 413
    assert [record.fields["warning"] for record in caplog.records] == ['unknown field "typo"']


@pytest.mark.parametrize(
    ("patch", "kept"),
    [
        ({"data": {"b": 1}}, "patch: FieldValueInvalid"),
        ({"type": "other"}, "type: FieldValueInvalid; field is immutable"),
    ],
)
def test_the_server_cannot_echo_a_secret_into_an_error(real_cluster, namespace, patch, kept):
    secret = {**config_map("db", namespace, data={"password": VALUE}), "kind": "Secret"}
    real_cluster.client.create(secret)

    with pytest.raises(ApiError, match=kept) as caught:
        real_cluster.client.patch(secret, patch)

    assert VALUE not in f"{caught.value!r} {caught.value.details}"


def test_impersonation_narrows_the_rights_and_the_refusal_says_which(real_cluster, config_for):
    client = Client.from_kubeconfig(
        config_for({"token": admin_token(real_cluster), "as": "ann", "as-groups": ["a", "b"]})
    )

    who = client.create(REVIEW)["status"]["userInfo"]

    assert (who["username"], who["groups"][:2]) == ("ann", ["a", "b"])
    with pytest.raises(Forbidden, match='User "ann" cannot list resource "secrets"'):
        client.list("secrets")


def test_a_plugins_revoked_token_is_replaced_for_us_and_for_the_official_api(
    real_cluster, config_for, plugin
):
    client = Client.from_kubeconfig(config_for(plugin.user))
    client.api_client.configuration.auth_settings()
    plugin.issue(token=admin_token(real_cluster))

    assert client.get("namespaces", "default").name == "default"
    assert CoreV1Api(client.api_client).read_namespace("default").metadata.name == "default"
    assert len(plugin.runs) == 2


def test_a_client_certificate_that_the_server_refuses_is_replaced(own_cluster, plugin, ca, tmp_path):
    trusted = replace(tmp_path / "clients.pem", ca.cert_pem.bytes())
    cluster = own_cluster(apiserver_args=[f"--client-ca-file={trusted}"])
    settings = {"certificate-authority": str(ca_path(cluster))}
    client = Client.from_kubeconfig(
        replace(tmp_path / "config", document(cluster.url, plugin.user, cluster=settings))
    )
    expired = {"not_before": datetime(2020, 1, 1), "not_after": datetime(2020, 1, 2)}
    plugin.issue(ca.issue_cert("ann", common_name="ann", **expired))
    client.api_client.configuration.auth_settings()
    plugin.issue(ca.issue_cert("bob", common_name="bob"))

    who = client.create(REVIEW)["status"]["userInfo"]
    official = AuthenticationV1Api(client.api_client).create_self_subject_review({})

    assert (who["username"], official.status.user_info.username, len(plugin.runs)) == ("bob", "bob", 2)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_real_server_is_reached_through_a_proxy(real_cluster, kubeconfig, scheme):
    with contextlib.closing(Server(Call.tunnel) if scheme == "http" else SocksProxy()) as proxy:
        cluster = {
            "certificate-authority": str(ca_path(real_cluster)),
            "proxy-url": f"{scheme}://ann:pw@127.0.0.1:{proxy.port}",
        }
        client = Client.from_kubeconfig(
            kubeconfig(real_cluster.url, {"token": admin_token(real_cluster)}, cluster=cluster)
        )

        replies = [client.get("namespaces", "default") for _ in range(2)]

    assert [reply.kind for reply in replies] == ["Namespace"] * 2
    assert len(proxy.calls) == 1
