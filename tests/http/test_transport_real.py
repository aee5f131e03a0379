"""The transport against a real API server."""

import base64
import contextlib
import json
from datetime import datetime

import pytest
from kubernetes import client

from informer._auth.login import default_login, kubeconfig_login
from informer._http.transport import Transport
from informer._model.errors import AlreadyExists, ApiError, Forbidden, NotFound
from informer._runtime.cancellation import Cancellation, Cancelled
from tests.support.scripted import Call, Server, SocksProxy, document, replace, transport_for
from tests.support.twins import blocking_only

pytestmark = pytest.mark.usefixtures("either_transport")

VALUE = base64.b64encode(b"hunter2-hunter2").decode()
REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
MERGE = "application/merge-patch+json"


@pytest.fixture
def transport(real_cluster):
    return Transport(default_login())


@pytest.fixture
def config_for(real_cluster, tmp_path):
    cluster = {"certificate-authority": str(real_cluster._ca_file)}
    return lambda user: replace(tmp_path / "config", document(real_cluster.url, user, cluster=cluster))


def create(transport, path, name, **fields):
    return transport.request("POST", path, body=json.dumps({"metadata": {"name": name}, **fields}).encode())


@blocking_only
def test_writes_reach_a_watch_and_a_gzip_list(transport, namespace):
    path, cancel = f"/api/v1/namespaces/{namespace}/configmaps", Cancellation()
    query = {
        "watch": "1",
        "resourceVersion": json.loads(transport.request("GET", path))["metadata"]["resourceVersion"],
    }

    with transport.stream(path, query=query, timeout=30, cancel=cancel) as pieces:
        create(transport, path, "big", data={"a": "b" * 900_000})
        event = b""
        while not event.endswith(b"\n"):
            event += next(pieces)
        cancel.cancel()
        with pytest.raises(Cancelled):
            next(pieces)
    with transport.stream(path, timeout=30, gzip=True) as pieces:
        page = json.loads(b"".join(pieces))

    assert json.loads(event)["object"]["data"] == page["items"][0]["data"] == {"a": "b" * 900_000}


def test_the_servers_refusals_and_warnings_come_through(transport, namespace, caplog):
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    create(transport, path, "a", typo=1)

    with pytest.raises(AlreadyExists, match='configmaps "a" already exists'):
        create(transport, path, "a")
    with pytest.raises(NotFound, match="page not found"), transport.stream("/apis/no.test/v1/x", timeout=30):
        pass
    with pytest.raises(ApiError) as too_large:
        create(transport, path, "b", data={"a": "b" * 20_000_000})

    assert too_large.value.status == 413
    assert [record.fields["warning"] for record in caplog.records] == ['unknown field "typo"']


@pytest.mark.parametrize(
    ("patch", "kept"),
    [
        ({"data": {"b": 1}}, "patch: FieldValueInvalid"),
        ({"type": "other"}, "type: FieldValueInvalid; field is immutable"),
    ],
)
def test_the_server_cannot_echo_a_secret_into_an_error(transport, namespace, patch, kept):
    path = f"/api/v1/namespaces/{namespace}/secrets"
    create(transport, path, "db", data={"password": VALUE})

    with pytest.raises(ApiError, match=kept) as caught:
        transport.request("PATCH", f"{path}/db", body=json.dumps(patch).encode(), content_type=MERGE)

    assert VALUE not in f"{caught.value!r} {caught.value.details}"


def test_impersonation_narrows_the_rights_and_the_refusal_says_which(real_cluster, config_for):
    transport = transport_for(
        config_for({"token": real_cluster._token, "as": "ann", "as-groups": ["a", "b"]})
    )

    who = json.loads(transport.request("POST", REVIEWS, body=b"{}"))["status"]["userInfo"]

    assert (who["username"], who["groups"][:2]) == ("ann", ["a", "b"])
    with pytest.raises(Forbidden, match='User "ann" cannot list resource "secrets"'):
        transport.request("GET", "/api/v1/secrets")


def test_a_plugins_revoked_token_is_replaced_for_us_and_for_the_official_api(
    real_cluster, config_for, plugin
):
    login = kubeconfig_login(config_for(plugin.user), None)
    transport = Transport(login)
    login.api_client.configuration.auth_settings()
    plugin.issue(token=real_cluster._token)

    assert b"default" in transport.request("GET", "/api/v1/namespaces/default")
    assert client.CoreV1Api(login.api_client).read_namespace("default").metadata.name == "default"
    assert len(plugin.runs) == 2


def test_a_client_certificate_that_the_server_refuses_is_replaced(own_cluster, plugin, ca, tmp_path):
    trusted = replace(tmp_path / "clients.pem", ca.cert_pem.bytes())
    cluster = own_cluster(apiserver_args=[f"--client-ca-file={trusted}"])
    settings = {"certificate-authority": str(cluster._ca_file)}
    transport = transport_for(
        replace(tmp_path / "config", document(cluster.url, plugin.user, cluster=settings))
    )
    expired = {"not_before": datetime(2020, 1, 1), "not_after": datetime(2020, 1, 2)}
    plugin.issue(ca.issue_cert("ann", common_name="ann", **expired))
    transport._login.api_client.configuration.auth_settings()
    plugin.issue(ca.issue_cert("bob", common_name="bob"))

    who = json.loads(transport.request("POST", REVIEWS, body=b"{}"))["status"]["userInfo"]
    official = client.AuthenticationV1Api(transport._login.api_client).create_self_subject_review({})

    assert (who["username"], official.status.user_info.username, len(plugin.runs)) == ("bob", "bob", 2)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_real_server_is_reached_through_a_proxy(real_cluster, kubeconfig, scheme):
    with contextlib.closing(Server(Call.tunnel) if scheme == "http" else SocksProxy()) as proxy:
        cluster = {
            "certificate-authority": str(real_cluster._ca_file),
            "proxy-url": f"{scheme}://ann:pw@127.0.0.1:{proxy.port}",
        }
        transport = transport_for(
            kubeconfig(real_cluster.url, {"token": real_cluster._token}, cluster=cluster)
        )

        replies = [transport.request("GET", "/api/v1/namespaces/default") for _ in range(2)]

    assert [json.loads(reply)["kind"] for reply in replies] == ["Namespace"] * 2
    assert len(proxy.calls) == 1
